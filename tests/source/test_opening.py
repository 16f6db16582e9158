"""`open_source` for each source type, and its errors."""

import subprocess
import sys
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest

from prmdb.errors import DataError, PrmdbError
from prmdb.output.fingerprints import compute_fingerprints
from prmdb.source.open_source import open_source
from prmdb.source.tables import ForeignKey
from prmdb_sql import build

CUP = """
    CREATE TABLE Game (season INT, number INT, venue TEXT NOT NULL, PRIMARY KEY (season, number));
    CREATE TABLE bet (id INT PRIMARY KEY, n INT, s INT, FOREIGN KEY (s, n) REFERENCES game (season, number));
    CREATE VIEW "late games" AS FROM game WHERE number > 1;
    CREATE SCHEMA staff;
    CREATE TABLE staff.coach (id INT PRIMARY KEY, boss INT REFERENCES staff.coach);
    INSERT INTO game VALUES (2026, 2, 'b'), (2026, 1, 'a')
"""


@pytest.fixture
def cup(tmp_path):
    with duckdb.connect(tmp_path / "cup.duckdb") as connection:
        connection.execute(CUP)
    return tmp_path / "cup.duckdb"


def fetch_rows(source, name):
    return source.database.fetch_rows(build.select({}, source.get_table(name).relation, star=True))


def get_setting(source, name):
    return source.database.connection.execute("SELECT current_setting(?)", [name]).fetchone()[0]


def get_open_error(db, table="game", **options):
    with pytest.raises(PrmdbError) as raised, open_source(db, **options) as source:
        source.get_table(table)
    return str(raised.value)


def test_duckdb_file_exposes_tables_and_keys(cup):
    with open_source(cup) as source:
        assert source.list_table_names() == ["Game", "bet", "late games", "staff.coach"]
        game = source.get_table("GAME")
        assert (game.primary_key, game.not_null) == (("season", "number"), {"season", "number", "venue"})
        assert source.get_table("main.bet").foreign_keys == (ForeignKey(("s", "n"), "Game", ("season", "number")),)
        assert source.get_table("Staff.Coach").foreign_keys == (ForeignKey(("boss",), "staff.coach", ("id",)),)
        assert source.get_table("coach") is None
        assert [table.name for table in source.loaded_tables] == ["Game", "bet", "staff.coach"]
        assert fetch_rows(source, "late games") == [(2026, 2, "b")]
        assert (source.catalog, source.path) == ("cup", cup)


@pytest.mark.parametrize("name", ["memory.duckdb", "main.db", "staff.duckdb", "it's a.b.c", "temp"])
def test_any_file_name_is_accepted(cup, name):
    with open_source(cup.rename(cup.with_name(name))) as source:
        assert (len(fetch_rows(source, "game")), fetch_rows(source, "staff.coach")) == (2, [])


def test_file_is_read_only_by_default(cup):
    delete = build.template("DELETE FROM bet")
    with open_source(cup) as source, pytest.raises(PrmdbError, match="read-only"):
        source.database.execute(delete)
    with open_source(cup, write=True) as source:
        assert source.database.fetch_rows(delete) == [(0,)]


def test_readers_in_one_process_coexist(cup):
    with duckdb.connect(cup, read_only=True), open_source(cup) as first, open_source(cup) as second:
        assert fetch_rows(first, "game") == fetch_rows(second, "game") != []


def test_internal_connection_is_configured_and_cleaned_up():
    with open_source(None, memory_limit="128MiB", threads=1) as source:
        assert (get_setting(source, "memory_limit"), get_setting(source, "threads")) == ("128.0 MiB", 1)
        for name in ("autoinstall_known_extensions", "autoload_known_extensions", "enable_progress_bar"):
            assert get_setting(source, name) is False
        spill_directory = Path(get_setting(source, "temp_directory"))
        assert spill_directory.is_dir()
        assert source.list_table_names() == []
    assert not spill_directory.exists()


@pytest.mark.parametrize("limit", ["lots", "2", "-1GB", "0GB", "99999999999999TB"])
def test_invalid_memory_limit(limit):
    assert "memory_limit" in get_open_error(None, memory_limit=limit)


def test_invalid_thread_count():
    assert "threads: " in get_open_error(None, threads=0)


def test_caller_connection_is_unchanged(cup):
    with duckdb.connect(cup) as connection:
        connection.execute("BEGIN; CREATE TEMP TABLE game AS SELECT 7 AS x; INSERT INTO bet VALUES (1, 1, 2026)")
        state = "SELECT name, value FROM duckdb_settings() UNION ALL SELECT table_name, '' FROM duckdb_tables()"
        before = connection.execute(state).fetchall()
        with open_source(connection, memory_limit="1GB", threads=1) as source:
            assert (fetch_rows(source, "game"), fetch_rows(source, "bet")) == ([(7,)], [(1, 1, 2026)])
            assert source.get_table("bet").foreign_keys[0].target == "main.Game"
            source.database.create_temp_table(build.select({"x": build.literal(1)}))
        assert connection.execute(state).fetchall() == before
        assert connection.execute("ROLLBACK; FROM bet").fetchall() == []
    assert "closed" in get_open_error(connection)


def test_broken_view_raises_only_when_used(cup):
    with duckdb.connect(cup) as connection:
        connection.execute("CREATE TABLE gone (x INT); CREATE VIEW broken AS FROM gone; DROP TABLE gone")
    with open_source(cup) as source:
        assert len(fetch_rows(source, "game")) == 2
    assert get_open_error(cup, "broken").startswith("view broken: ")


def test_directory_loads_tables_lazily(tmp_path):
    (directory := tmp_path / "year=2026").mkdir()
    (directory / "Team [1].csv").write_text("name\nb\na\n")
    (directory / "Team 1.csv").write_text("name\ndecoy\n")
    (directory / "broken.parquet").write_text("not Parquet")
    duckdb.connect().execute(f"COPY (SELECT 1 AS id) TO '{directory / 'game.parquet'}'").close()
    with open_source(directory) as source:
        assert (fetch_rows(source, "team [1]"), fetch_rows(source, "game")) == ([("b",), ("a",)], [(1,)])
        assert source.catalog is None
    assert "broken.parquet" in get_open_error(directory, "broken")
    (directory / "game.csv").write_text("id\n1\n")
    assert "game.csv, game.parquet would both be" in get_open_error(directory)


def test_frames():
    frame = pd.DataFrame(
        {
            "score": [1.5, np.nan],
            "passed": [True, np.nan],
            "grade": pd.Categorical(["A", None]),
            "name": ["Ann", None],
            "unseen": [None, None],
        },
        index=pd.Index([7, 3], name="id"),
    )
    late = pd.DataFrame({"x": pd.Series([1] * 50_001 + [1.6] + [1] * 7, dtype=object)})
    with open_source({"Student": frame, "late": late}) as source:
        assert fetch_rows(source, "student") == [(7, 1.5, True, "A", "Ann", None), (3, None, None, None, None, None)]
        assert list(source.get_table("student").columns.values()) == ["BIGINT", "DOUBLE", "BOOLEAN", *["VARCHAR"] * 3]
        assert fetch_rows(source, "late")[50_001] == (1.6,)


@pytest.mark.parametrize(
    ("db", "message"),
    [
        ({"game": [1]}, "pandas frames"),
        ({"game": pd.DataFrame({"a": [1], "A": [2]})}, "two columns are named A"),
        ({"game": pd.DataFrame({"a": [1j]})}, "plain types"),
        (pd.DataFrame({"a": [1]}), "frames by name"),
    ],
)
def test_invalid_dataframes(db, message):
    assert message in get_open_error(db)


def test_invalid_source_paths(tmp_path):
    assert "no such file" in get_open_error(tmp_path / "missing.duckdb", write=True)
    assert "no CSV, Parquet or Excel files" in get_open_error(tmp_path)
    assert list(tmp_path.iterdir()) == []
    for name, message in {
        "notes.duckdb": "not a DuckDB database",
        "notes.pdf": "format is not one",
        "a.json": "format is not one",
    }.items():
        (tmp_path / name).write_text("hello")
        assert message in get_open_error(tmp_path / name)
    assert "matches no CSV" in get_open_error(tmp_path / "*.csv")


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("mysql://ann:s3cret@db.invalid/shop", "mysql:// addresses are not supported"),
        ("Server=db.invalid;Pwd=s3cret", "write it as postgresql://"),
        ("sqlite:///s3cret.db", "the file's path alone"),
    ],
)
def test_unsupported_address_error_redacts_password(tmp_path, address, message):
    for db in (address, Path(address), tmp_path / address):
        assert message in get_open_error(db)
        assert "s3cret" not in get_open_error(db)


def test_a_locked_file(cup):
    with duckdb.connect(cup):
        assert "locked by another connection in this process" in get_open_error(cup)
    lock_script = f"import duckdb; held = duckdb.connect({str(cup)!r}); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", lock_script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as lock_process:
        lock_process.stdout.readline()
        message = get_open_error(cup)
        lock_process.communicate(b"\n")
    assert "locked by" in message
    assert f"PID {lock_process.pid}" in message


def test_fingerprint_depends_on_row_order_only_without_primary_key():
    def compute_fingerprint(columns, values):
        with duckdb.connect() as connection:
            connection.execute(f"CREATE TABLE t ({columns}); INSERT INTO t VALUES {values}")
            with open_source(connection) as source:
                return compute_fingerprints(source.database, [source.get_table("t")])

    keyed, plain = "a INT PRIMARY KEY, b INT", "a INT, b INT"
    assert compute_fingerprint(keyed, "(1, 0), (2, 1)") == compute_fingerprint(keyed, "(2, 1), (1, 0)")
    assert compute_fingerprint(keyed, "(1, 0), (2, 1)") != compute_fingerprint(keyed, "(1, 1), (2, 0)")
    assert compute_fingerprint(keyed, "(1, 0)") != compute_fingerprint(keyed, "(1, NULL)")
    assert compute_fingerprint(plain, "(1, 0), (2, 1)") != compute_fingerprint(plain, "(2, 1), (1, 0)")


def test_a_view_that_fails_when_read_is_named():
    with duckdb.connect() as connection:
        connection.execute("CREATE VIEW v AS SELECT x::INT AS x FROM (VALUES ('one')) t(x)")
        with open_source(connection) as source, pytest.raises(DataError, match="table v"):
            compute_fingerprints(source.database, [source.get_table("v")])


def test_column_types_equal_those_of_describe():
    with duckdb.connect() as connection:
        connection.execute("CREATE TABLE t AS SELECT *, '1'::JSON AS j, 'a' COLLATE nocase AS c FROM test_all_types()")
        expected = {name: sql_type for name, sql_type, *_ in connection.execute("DESCRIBE t").fetchall()}
        with open_source(connection) as source:
            assert source.get_table("t").columns == expected
