"""Results, reports and samples are replaced only while unedited, or with --overwrite. Sources never are."""

import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

import prmdb as library
from prmdb_sql.atomic_write import write_atomically

MODEL = "classes: {Coin: {table: coin, attributes: {heads: {p: %s}}}}\ndatabase: source.duckdb\n"
FILE_COMMANDS = {
    **{f"r.{suffix}": ["query", "m.yaml", "Coin.heads"] for suffix in ("csv", "json", "parquet", "txt")},
    **{f"r.{suffix}": ["report", "m.yaml"] for suffix in ("html", "svg")},
}
DATABASE_COMMANDS = {"query": ["query", "m.yaml", "Coin.heads"], "coin": ["sample", "m.yaml"]}
TABLE_EDITS = [
    "ALTER TABLE {0} ADD COLUMN notes VARCHAR",
    "DELETE FROM {0} WHERE rowid = 0",
    "INSERT INTO {0} FROM {0} LIMIT 1",
    "CREATE INDEX mine ON {0} ({1})",
    "COMMENT ON COLUMN {0}.{1} IS 'mine'",
    "UPDATE {0} SET {1} = NULL WHERE rowid = 1",
]


def run_sql(path, sql):
    with duckdb.connect(path) as connection:
        return connection.execute(sql).fetchall()


def set_probability(probability):
    Path("m.yaml").write_text(MODEL % probability)


@pytest.fixture(autouse=True)
def project(lawns):
    run_sql("source.duckdb", "CREATE TABLE coin AS SELECT range AS id FROM range(3); CREATE TABLE other AS SELECT 1")
    set_probability(0.3)


@pytest.mark.parametrize("name", FILE_COMMANDS)
def test_file_is_replaced_while_unedited_or_with_overwrite(prmdb, name):
    arguments, path = [*FILE_COMMANDS[name], "--out", name], Path(name)
    assert prmdb(*arguments).code == 0
    path.chmod(0o600)
    set_probability(0.4)
    assert prmdb(*arguments).code == 0
    path.write_bytes(edited := (written := path.read_bytes()) + b"\n")
    assert "--overwrite" in prmdb(*arguments).err
    assert path.read_bytes() == edited
    assert prmdb(*arguments, "--overwrite").code == 0
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (written, 0o600)


@pytest.mark.parametrize("name", FILE_COMMANDS)
def test_file_without_checksum_is_replaced_only_by_identical_output(prmdb, name):
    arguments = [*FILE_COMMANDS[name], "--out", name]
    prmdb(*arguments)
    Path(f".{name}.prmdb").unlink()
    assert prmdb(*arguments).code == 0
    Path(f".{name}.prmdb").unlink()
    Path(name).write_bytes(edited := Path(name).read_bytes() + b"\n")
    assert "--overwrite" in prmdb(*arguments).err
    assert Path(name).read_bytes() == edited


@pytest.mark.parametrize(("table", "edit"), [*(("query", edit) for edit in TABLE_EDITS), ("coin", TABLE_EDITS[-1])])
def test_table_is_replaced_while_unedited_or_with_overwrite(prmdb, table, edit):
    arguments = [*DATABASE_COMMANDS[table], "--out", "r.duckdb"]
    prmdb(*arguments)
    run_sql("r.duckdb", "CHECKPOINT")
    set_probability(1)
    assert prmdb(*arguments).code == 0
    rows = run_sql("r.duckdb", f"FROM {table}")
    run_sql("r.duckdb", edit.format(table, "heads" if table == "coin" else "state"))
    edited = Path("r.duckdb").read_bytes()
    assert "--overwrite" in prmdb(*arguments).err
    assert Path("r.duckdb").read_bytes() == edited
    assert prmdb(*arguments, "--overwrite").code == 0
    assert run_sql("r.duckdb", f"FROM {table}") == rows


@pytest.mark.parametrize("definition", ["VIEW v AS SELECT 1", "MACRO f() AS 1", "SEQUENCE s", "TYPE t AS INT"])
def test_sample_with_an_added_object_is_kept(prmdb, definition):
    prmdb("sample", "m.yaml", "--out", "r.duckdb")
    run_sql("r.duckdb", f"CREATE {definition}")
    assert "--overwrite" in prmdb("sample", "m.yaml", "--out", "r.duckdb").err


def test_edit_during_the_run_is_kept():
    model = library.open("m.yaml")
    model.report("r.html")
    with pytest.raises(library.QuestionError, match="overwrite=True"):
        model.report("r.html", progress=lambda stage, fraction: Path("r.html").write_text("mine"))
    assert Path("r.html").read_text() == "mine"


@pytest.mark.parametrize(
    "arguments",
    [
        ["query", "m.yaml", "Coin.heads", "--out", "source.duckdb", "--table", "COIN"],
        ["query", "m.yaml", "Coin.heads", "--out", "source.duckdb", "--table", "other"],
        ["sample", "m.yaml", "--out", "source.duckdb"],
        ["iconize", "m.yaml", "Coin", "--out", "source.duckdb"],
        ["iconize", "m.yaml", "Coin", "--out", "m.yaml"],
        ["init", "--db", "source.duckdb", "--out", "source.duckdb"],
        ["init", "--db", "data", "--out", "data/lawn.csv"],
    ],
)
def test_overwrite_never_replaces_an_input(prmdb, arguments):
    inputs = {path: path.read_bytes() for path in map(Path, ["source.duckdb", "m.yaml", "data/lawn.csv"])}
    assert prmdb(*arguments, "--overwrite").code == 1
    assert {path: path.read_bytes() for path in inputs} == inputs


def test_overwrite_never_replaces_a_source_of_a_connection():
    with duckdb.connect("source.duckdb") as connection:
        Path("m.yaml").write_text("classes: {Coin: {table: coin, attributes: {heads: {p: 0.5}}}}")
        model = library.open("m.yaml", db=connection)
        with pytest.raises(library.QuestionError, match="source"):
            model.query("Coin.heads", out="source.duckdb", table="other", overwrite=True)
        with pytest.raises(library.QuestionError, match="source"):
            model.iconize("Coin", "source.duckdb", overwrite=True)


def test_overwrite_never_replaces_a_result_that_the_model_reads_through_views(prmdb):
    arguments = ("query", "m.yaml", "Coin.heads", "--out", "source.duckdb", "--table", "earlier", "--overwrite")
    assert prmdb(*arguments).code == 0
    run_sql("source.duckdb", "CREATE VIEW a AS SELECT DISTINCT variable AS id FROM earlier; CREATE VIEW b AS FROM a")
    expected = run_sql("source.duckdb", "FROM earlier")
    Path("m.yaml").write_text("database: source.duckdb\nclasses: {Coin: {table: b, attributes: {heads: {p: 0.9}}}}")
    assert "earlier is a source table" in prmdb(*arguments).err
    assert run_sql("source.duckdb", "FROM earlier") == expected


def test_infer_overwrite_replaces_views_but_no_source_table(prmdb):
    Path("other.yaml").write_text(MODEL % 1)
    prmdb("infer", "other.yaml")
    run_sql("source.duckdb", "CREATE OR REPLACE VIEW posterior.coin AS SELECT 1; CREATE VIEW posterior.v AS SELECT 7")
    assert "--overwrite" in prmdb("infer", "m.yaml").err
    assert prmdb("infer", "m.yaml", "--overwrite").code == 0
    assert run_sql("source.duckdb", "SELECT DISTINCT heads_true, v.* FROM posterior.coin, posterior.v") == [
        (pytest.approx(0.3), 7)
    ]
    run_sql("source.duckdb", "DROP VIEW posterior.coin; CREATE TABLE posterior.coin AS SELECT 8")
    assert prmdb("infer", "m.yaml", "--overwrite").code == 1
    assert run_sql("source.duckdb", "FROM posterior.coin") == [(8,)]


def test_orphaned_temp_file_is_removed_and_active_one_is_kept(prmdb):
    script = (
        "import os, pathlib\nfrom prmdb_sql.atomic_write import write_atomically\n"
        "with write_atomically(pathlib.Path('killed.csv')) as draft: draft.write_text('partial'); os._exit(9)"
    )
    Path(".prmdb-settings").mkdir()
    Path(".prmdb-settings/notes").write_text("mine")
    with write_atomically(Path("active.csv")) as temp_path:
        temp_path.write_text("active")
        subprocess.run([sys.executable, "-c", script], check=False)
        assert list(Path().glob(".prmdb-*/killed.csv"))
        assert prmdb("query", "m.yaml", "Coin.heads", "--out", "r.csv").code == 0
    assert Path("active.csv").read_text() == "active"
    assert list(Path().glob(".prmdb-*")) == [Path(".prmdb-settings")]
