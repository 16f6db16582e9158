"""`infer` into a directory: Parquet files that equal the views, and are replaced together or not at all."""

import hashlib
import json
import shutil
from pathlib import Path

import duckdb
import pytest

import prmdb
from prmdb_sql import parquet_publish

MODEL = "database: source.duckdb\nclasses: {Coin: {table: coin, attributes: {heads: {p: 0.25}}}}"
HEADS_QUERY = "SELECT heads_true FROM 'out/coin.parquet' ORDER BY id"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with duckdb.connect("source.duckdb") as connection:
        connection.execute("CREATE TABLE coin AS FROM (VALUES (1, true), (2, NULL)) t(id, heads)")
    Path("model.yaml").write_text(MODEL)
    return prmdb.open("model.yaml")


def list_files():
    return sorted(path.name for path in Path("out").glob("[!.]*"))


def test_files_equal_views_and_stale_files_are_removed(model):
    names = model.infer(out="out/", factors=True, draws=5).view.tolist()
    assert list_files() == sorted(names)
    assert {"coin_draws.parquet", "coin_heads_factor.parquet"} < set(names)
    model.infer(out="views", factors=True, draws=5)
    with duckdb.connect("views", read_only=True) as connection:
        for name in set(names) - {"run.parquet"}:
            expected_rows = connection.sql(f"FROM posterior.{Path(name).stem} ORDER BY ALL").fetchall()
            assert connection.sql(f"FROM 'out/{name}' ORDER BY ALL").fetchall() == list(
                map(pytest.approx, expected_rows)
            )

    Path("out/notes.txt").write_text("mine")
    with Path("out/coin.parquet").open("rb") as open_file:
        old_bytes = Path("out/coin.parquet").read_bytes()
        model.infer(out=Path("out"), do="Coin[2].heads = false")
        assert open_file.read() == old_bytes
    assert list_files() == ["coin.parquet", "marginals.parquet", "notes.txt", "run.parquet"]
    assert duckdb.sql(HEADS_QUERY).fetchall() == [(1,), (0,)]
    assert model.status(out="out").status[0] == "current"
    Path("out/coin.parquet").unlink()
    with pytest.raises(prmdb.StaleError, match=r"coin\.parquet"):
        model.status(out="out")


def test_failed_refresh_keeps_every_file(model, monkeypatch):
    model.infer(out="out/")
    expected_bytes = {name: Path("out", name).read_bytes() for name in list_files()}
    write_parquet = parquet_publish.write_parquet

    def fail_on_last_file(database, query, path):
        if path.name == "run.parquet":
            raise OSError(28, "No space left on device")
        write_parquet(database, query, path)

    monkeypatch.setattr(parquet_publish, "write_parquet", fail_on_last_file)
    with pytest.raises(prmdb.QuestionError, match="No space left"):
        model.infer(out="out/", do="Coin[2].heads = false")
    assert {name: Path("out", name).read_bytes() for name in list_files()} == expected_bytes


def test_only_unedited_results_of_same_model_are_replaced(model):
    Path("out").mkdir()
    Path("out/coin.parquet").write_text("mine")
    with pytest.raises(prmdb.QuestionError, match=r"coin\.parquet, which prmdb did not write"):
        model.infer(out="out")
    assert (list_files(), Path("out/coin.parquet").read_text()) == (["coin.parquet"], "mine")
    model.infer(out="out", overwrite=True)

    shutil.copytree("out", "copy")
    model.infer(out="copy")
    Path("other.yaml").write_text(MODEL)
    with pytest.raises(prmdb.DatabaseError, match="another model"):
        prmdb.open("other.yaml").infer(out="copy")
    Path("out/coin.parquet").write_text("edited")
    with pytest.raises(prmdb.QuestionError, match="unedited"):
        model.infer(out="out")


def test_refresh_deletes_only_its_own_files(model):
    model.infer(out="out/")
    Path("out/.prmdb/version-backup").mkdir()
    Path("mine.txt").write_bytes(b"mine")
    for manifest in ({"../mine.txt": hashlib.sha256(b"mine").hexdigest()}, []):
        Path("out/.prmdb/current/checksums.json").write_text(json.dumps(manifest))
        model.infer(out="out/", overwrite=True)
    assert Path("mine.txt").exists()
    assert Path("out/.prmdb/version-backup").exists()
    assert len(list(Path("out/.prmdb").glob("version-*"))) == 3


@pytest.mark.parametrize("db", ["out", "out/coin.parquet"])
def test_source_file_is_never_replaced(model, db):
    Path("out").mkdir()
    duckdb.sql("COPY (SELECT 1 AS id) TO 'out/coin.parquet'")
    with pytest.raises(prmdb.QuestionError, match="source"):
        prmdb.open("model.yaml", db=db).infer(out="out/", overwrite=True)
    assert duckdb.sql("FROM 'out/coin.parquet'").fetchall() == [(1,)]
