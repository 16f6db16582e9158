"""Every DuckDB file that prmdb creates has the storage format of DuckDB 1.0, and no index."""

from pathlib import Path

import duckdb
import pytest

import prmdb

DUCKDB_1_0_STORAGE_VERSION = 64
UAI = "MARKOV\n2\n2 2\n1\n2 0 1\n4\n1 2 3 4\n"


def test_created_files_have_the_format_of_duckdb_1_0(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = prmdb.demo("printers", size=2)
    model.sample("sample.duckdb")
    model.infer()
    model.infer(out="posterior.duckdb")
    model.query("Power.live", out="query.duckdb")
    Path("network.uai").write_text(UAI)
    prmdb.import_model("network.uai", "imported", as_rows=True)
    paths = list(Path().rglob("*.duckdb"))
    assert len(paths) == 5
    for path in paths:
        header = path.read_bytes()[8:20]
        assert (header[:4], int.from_bytes(header[4:], "little")) == (b"DUCK", DUCKDB_1_0_STORAGE_VERSION), path
        with duckdb.connect(path, read_only=True) as connection:
            assert connection.execute("SELECT sum(index_count) FROM duckdb_tables()").fetchall() == [(0,)], path


def test_keys_in_comments_are_checked_against_the_rows(tmp_path):
    model = prmdb.demo("printers", tmp_path, size=2)
    with duckdb.connect(tmp_path / "printers.duckdb") as connection:
        connection.execute("INSERT INTO printer VALUES (9999, 404)")
    with pytest.raises(prmdb.DataError, match="404"):
        model.check()
    with duckdb.connect(tmp_path / "printers.duckdb") as connection:
        connection.execute("UPDATE printer SET id = 1, room_id = 1 WHERE id = 9999")
    with pytest.raises(prmdb.DataError, match="printer"):
        model.check()
