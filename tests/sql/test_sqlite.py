"""Reading SQLite: keys, dynamic typing, snapshots and locks."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import prmdb
from fixtures.school import TABLES, fetch_rows, read_column
from prmdb.errors import DatabaseError, DataError, PrmdbError
from prmdb.source.open_source import open_source
from prmdb.source.tables import ForeignKey
from prmdb_sql.sqlite import file

CHINOOK = Path(__file__).parents[3] / "shared/data/chinook/Chinook_Sqlite.sqlite"


def test_keys_come_from_the_catalog(sqlite):
    sqlite.sql("""
        CREATE TABLE Game (number INT, season INT, code TEXT UNIQUE, venue TEXT NOT NULL, PRIMARY KEY (season, number));
        CREATE TABLE bet (
            id INTEGER PRIMARY KEY AUTOINCREMENT, s INT, n INT, c TEXT REFERENCES GAME (CODE), twice INT AS (2 * id),
            v TEXT REFERENCES game (venue), g INT REFERENCES gone, FOREIGN KEY (S, n) REFERENCES game
        );
        CREATE VIEW "late games" AS SELECT * FROM game WHERE number > 1;
        CREATE VIRTUAL TABLE words USING fts5(word);
        CREATE TABLE words_seen (x PRIMARY KEY) WITHOUT ROWID;
        INSERT INTO game VALUES (2, 2026, 'b', 'here'), (1, 2026, 'a', 'here');
    """)
    with open_source(sqlite.db) as source:
        assert source.list_table_names() == ["Game", "bet", "late games", "words", "words_seen"]
        assert (source.get_table("GAME").primary_key, source.get_table("game").not_null) == (
            ("season", "number"),
            {"venue"},
        )
        assert source.get_table("main.bet").foreign_keys == (
            ForeignKey(("s", "n"), "Game", ("season", "number")),
            ForeignKey(("c",), "Game", ("code",)),
        )
        assert "twice" in source.get_table("bet").columns
        assert fetch_rows(source, "late games") == [(2, 2026, "b", "here")]
        assert (list(source.get_table("words").columns), fetch_rows(source, "words_seen")) == (["word"], [])


@pytest.mark.parametrize("chunk_cells", [1, 1000])
@pytest.mark.parametrize(
    ("declared", "values", "sql_type", "texts"),
    [
        ("INT", "NULL; 9223372036854775807", "BIGINT", [None, "9223372036854775807"]),
        ("INT", "1; 1.6", "DOUBLE", ["1.0", "1.6"]),
        ("INT", "1; 'n/a'; ''; 0.1 + 0.2", "DOUBLE", ["1.0", None, None, "0.30000000000000004"]),
        ("INT", "9; ''; ' '; 9007199254740993", "BIGINT", ["9", None, None, "9007199254740993"]),
        ("INT", "''; NULL", "BIGINT", [None, None]),
        ("INT", "1; ''; 'many'", "VARCHAR", ["1", "", "many"]),
        ("", "9; ''", "BIGINT", ["9", None]),
        ("", "'a'; ''", "VARCHAR", ["a", ""]),
        ("TEXT", "9; ''; 'NA'", "VARCHAR", ["9", "", "NA"]),
        ("TEXT", "''", "VARCHAR", [""]),
        ("BOOLEAN", "1; ''; 'f'", "BOOLEAN", ["true", None, "false"]),
        ("NUMERIC(10,2)", "0.99; ''", "DECIMAL(10,2)", ["0.99", None]),
        ("DATE", "'2021-04-03'; ''", "DATE", ["2021-04-03", None]),
        ("", "9007199254740993; 0.5", "VARCHAR", ["9007199254740993", "0.5"]),
        ("", "X'00FF'; 'a'", "VARCHAR", ["X'00FF'", "a"]),
        ("BLOB", "X'00FF'; NULL", "BLOB", [r"\x00\xFF", None]),
        ("TEXT", "'007'; 'a' || char(0) || 'ж'", "VARCHAR", ["007", "a\0ж"]),
        ("TEXT", "NULL", "VARCHAR", [None]),
        ("REAL", "9e999; 5e-324; 1", "DOUBLE", ["inf", "5e-324", "1.0"]),
        ("BOOLEAN", "1; 'FALSE'; NULL", "BOOLEAN", ["true", "false", None]),
        ("BOOLEAN", "NULL", "BOOLEAN", [None]),
        ("BOOLEAN", "1; 2", "BIGINT", ["1", "2"]),
        ("NUMERIC(10,2)", "0.99; 2", "DECIMAL(10,2)", ["0.99", "2.00"]),
        ("NUMERIC(10,2)", "0.995; 2", "DOUBLE", ["0.995", "2.0"]),
        ("NUMERIC(3,2)", "1000", "BIGINT", ["1000"]),
        ("DATE", "'2021-04-03'; NULL", "DATE", ["2021-04-03", None]),
        ("DATE", "'2021-04-03'; '2021-04-03T10:30'", "TIMESTAMP", ["2021-04-03 00:00:00", "2021-04-03 10:30:00"]),
        ("DATE", "'2021-04-03'; '2021-02-30'", "VARCHAR", ["2021-04-03", "2021-02-30"]),
        ("DATETIME", "'2021-04-03 10:30:00.1234567'", "VARCHAR", ["2021-04-03 10:30:00.1234567"]),
        ("DATETIME", "'2021-04-03'; '2021-04-03 10:30+02'", "VARCHAR", ["2021-04-03", "2021-04-03 10:30+02"]),
        ("DATETIME", "1617445800", "BIGINT", ["1617445800"]),
    ],
)
def test_column_type_is_inferred_from_all_values(sqlite, monkeypatch, chunk_cells, declared, values, sql_type, texts):
    monkeypatch.setattr(file, "CHUNK_CELLS", chunk_cells)
    sqlite.sql(f"CREATE TABLE t (x {declared}); INSERT INTO t VALUES ({values.replace(';', '), (')})")
    assert read_column(sqlite.db) == (sql_type, texts)


def test_row_order_and_column_names_are_preserved(sqlite, monkeypatch):
    monkeypatch.setattr(file, "CHUNK_CELLS", 6)
    sqlite.sql("""
        CREATE TABLE t (c1 INT, c0 BOOL, "" TEXT); CREATE INDEX every ON t (c1, c0, "");
        WITH n(i) AS (SELECT 40 UNION ALL SELECT i - 1 FROM n WHERE i > 0) INSERT INTO t SELECT i, i % 2, i FROM n
    """)
    with open_source(sqlite.db) as source:
        assert list(source.get_table("t").columns) == ["c1", "c0", "column"]
        assert fetch_rows(source, "t") == [(i, bool(i % 2), str(i)) for i in range(40, -1, -1)]


def test_unreadable_table_raises_only_when_used(sqlite):
    sqlite.sql(f"""{TABLES} CREATE VIEW broken AS SELECT * FROM gone;
        CREATE TABLE latin (x TEXT); INSERT INTO latin VALUES (CAST(X'E9' AS TEXT))""")
    with open_source(sqlite.db) as source:
        with pytest.raises(DataError, match="table broken: no such table"):
            source.get_table("broken")
        with pytest.raises(DataError, match=r"table latin: .*UTF-8 column 'x'"):
            source.get_table("latin")
        assert len(fetch_rows(source, "exam")) == 2


def test_foreign_key_violation_is_reported(sqlite, model):
    sqlite.sql(f"{TABLES} INSERT INTO exam VALUES (3, 99, true)")
    with pytest.raises(DataError, match="table exam, row 3: reference student points at 99"):
        prmdb.open(model, db=sqlite.db).query("Student.smart")


def test_null_primary_key_is_reported_and_copied_by_sample(sqlite, model, tmp_path):
    sqlite.sql(f"{TABLES} CREATE TABLE club (name TEXT PRIMARY KEY); INSERT INTO club VALUES ('chess'), (NULL)")
    assert prmdb.open(model, db=sqlite.db).sample(tmp_path / "world.duckdb").rows.tolist() == [2, 2, 2]
    model.write_text("classes: {Club: {table: club, attributes: {open: {p: 0.5}}}}")
    with pytest.raises(DataError, match=r"the key \(name\) is NULL"):
        prmdb.open(model, db=sqlite.db).query("Club.open")


def test_all_tables_come_from_one_snapshot(sqlite):
    sqlite.sql(f"PRAGMA journal_mode = WAL; {TABLES}")
    with open_source(sqlite.db) as source:
        assert len(fetch_rows(source, "student")) == 2
        sqlite.sql("INSERT INTO student VALUES (3, 'Cy'); INSERT INTO exam VALUES (3, 3, true)")
        assert len(fetch_rows(source, "exam")) == 2


@pytest.mark.parametrize("name", ["school.db", "school.sqlite"])
def test_locked_file_raises_database_error(sqlite, monkeypatch, name):
    monkeypatch.setattr(file, "LOCK_TIMEOUT_SECONDS", 0.01)
    sqlite.sql(TABLES)
    path = sqlite.db.rename(sqlite.db.with_name(name))
    lock_script = (
        f"import sqlite3; c = sqlite3.connect({str(path)!r}); c.execute('BEGIN EXCLUSIVE'); print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", lock_script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as lock_process:
        lock_process.stdout.readline()
        with pytest.raises(DatabaseError, match="locked by a program that is writing"):
            read_column(path)
        lock_process.communicate(b"\n")


def test_caller_lock_is_not_released(sqlite):
    sqlite.sql(TABLES)
    write_script = f"import sqlite3; sqlite3.connect({str(sqlite.db)!r}, timeout=0).execute('BEGIN IMMEDIATE')"
    with closing(sqlite3.connect(sqlite.db)) as connection:
        connection.execute("DELETE FROM exam")
        with open_source(sqlite.db) as source:
            assert len(fetch_rows(source, "exam")) == 2
        assert b"locked" in subprocess.run([sys.executable, "-c", write_script], capture_output=True).stderr


@pytest.mark.parametrize("name", ["it's ?a=1#%41 школа", "model.duckdb"])
def test_source_file_is_never_written(sqlite, model, name):
    sqlite.sql(TABLES)
    path = sqlite.db.rename(sqlite.db.with_name(name))
    before, loaded_model = path.read_bytes(), prmdb.open(model, db=path)
    assert loaded_model.query("Student[1].smart").probability.tolist() == pytest.approx([0.4, 0.6])
    for write in (loaded_model.infer, loaded_model.sample, lambda out: loaded_model.query("Student.smart", out=out)):
        with pytest.raises(PrmdbError):
            write(out=path)
    assert path.read_bytes() == before


def test_truncated_file_raises_database_error(sqlite):
    sqlite.sql(TABLES)
    sqlite.db.write_bytes(sqlite.db.read_bytes()[:5000])
    with pytest.raises(DatabaseError, match="intact SQLite file"):
        read_column(sqlite.db, "exam")


@pytest.mark.skipif(not CHINOOK.exists(), reason="the Chinook file is absent")
def test_chinook():
    with (
        open_source(CHINOOK) as source,
        closing(sqlite3.connect(f"{CHINOOK.as_uri()}?mode=ro", uri=True)) as connection,
    ):
        assert len(source.list_table_names()) == 11
        for name in source.list_table_names():
            assert len(fetch_rows(source, name)) == connection.execute(f"SELECT count(*) FROM {name}").fetchone()[0]
        assert sum(len(table.foreign_keys) for table in source.loaded_tables) == 11
        assert source.get_table("PlaylistTrack").primary_key == ("PlaylistId", "TrackId")
        invoice = source.get_table("Invoice").columns
        assert (invoice["InvoiceDate"], invoice["Total"]) == ("TIMESTAMP", "DECIMAL(10,2)")
