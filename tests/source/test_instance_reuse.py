"""The DuckDB instance that stays open between runs keeps nothing of them."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import pytest

from prmdb.source.open_source import open_source
from prmdb_sql import build, catalog, instances
from prmdb_sql.connect import open_memory_database


@pytest.fixture(autouse=True)
def start_calls(monkeypatch):
    """Start each test with no shared instance, and return the arguments of each start."""
    calls, start_instance = [], instances._start_instance
    monkeypatch.setattr(instances, "_shared_instances", [instances._SharedInstance()])
    monkeypatch.setattr(instances, "_start_instance", lambda limits: calls.append(limits) or start_instance(limits))
    monkeypatch.setattr(instances, "MAX_REUSABLE_RUN_SECONDS", float("inf"))
    return calls


def fetch_value(database, sql):
    return database.connection.execute(sql).fetchone()[0]


def test_reused_instance_has_no_tables_or_settings_of_earlier_run(start_calls):
    setting_sql = "SELECT current_setting('pandas_analyze_sample')"
    with open_memory_database() as database:
        default_sample_size = fetch_value(database, setting_sql)
        database.set_option("pandas_analyze_sample", 7)
        database.create_temp_table(build.template("SELECT 1 AS x"))
        database.connection.execute("CREATE TABLE kept AS SELECT 1; ATTACH ':memory:' AS other; USE other")
    with open_memory_database() as database:
        assert catalog.list_entries(database) == []
        assert catalog.get_current_schema(database) == ("memory", "main")
        assert "other" not in [attached.catalog for attached in catalog.list_attached_databases(database)]
        assert fetch_value(database, setting_sql) == default_sample_size
    assert len(start_calls) == 1


def test_file_is_checkpointed_unlocked_and_read_again(tmp_path, start_calls):
    duckdb.connect(path := tmp_path / "data.duckdb").close()
    with open_source(path, write=True) as source:
        source.database.connection.execute("CREATE TABLE t AS SELECT 1 AS x")
    assert list(tmp_path.iterdir()) == [path]
    script = "import duckdb, sys; duckdb.connect(sys.argv[1]).execute('UPDATE t SET x = 2').close()"
    subprocess.run([sys.executable, "-c", script, path], check=True)
    with open_source(path) as source:
        assert fetch_value(source.database, "FROM t") == 2
    assert len(start_calls) == 1


def test_rewritten_parquet_file_is_read_again(tmp_path):
    for value in (1, 2):
        duckdb.connect().execute(f"COPY (SELECT {value} AS x) TO '{tmp_path}/t.parquet'").close()
        os.utime(tmp_path / "t.parquet", (0, 0))
        with open_memory_database() as database:
            assert fetch_value(database, f"FROM '{tmp_path}/t.parquet'") == value


def test_nested_and_concurrent_runs_are_isolated():
    def list_entries():
        with open_memory_database() as other:
            return catalog.list_entries(other)

    with open_memory_database() as database, ThreadPoolExecutor() as executor:
        database.connection.execute("CREATE TABLE t AS SELECT 1")
        assert list_entries() == executor.submit(list_entries).result() == []
        assert fetch_value(database, "FROM t") == 1


def test_instance_is_closed_after_error_or_spill(start_calls):
    with pytest.raises(ZeroDivisionError), open_memory_database():
        raise ZeroDivisionError
    for _ in range(2):
        with open_memory_database() as database:
            database.set_option("memory_limit", "8MB")
            database.create_temp_table(build.template("SELECT hash(range) AS x FROM range(1500000)"))
            assert any(Path(fetch_value(database, "SELECT current_setting('temp_directory')")).iterdir())
    assert len(start_calls) == 3


def test_writing_uses_no_slow_compression_and_merges_no_row_groups(tmp_path):
    duckdb.connect(path := tmp_path / "data.duckdb").close()
    for table in ("first_run", "second_run"):
        with open_source(path, write=True) as source:
            create_sql = f"CREATE TABLE {table} AS SELECT sqrt(range) AS x FROM range(3000); CHECKPOINT"
            source.database.connection.execute(create_sql)
            storage_sql = f"SELECT compression FROM pragma_storage_info('{table}') WHERE segment_type = 'DOUBLE'"
            assert fetch_value(source.database, storage_sql) != "ALPRD"
            assert fetch_value(source.database, "SELECT current_setting('max_vacuum_tasks')") == 0


def test_column_with_the_disabled_compression_is_readable(tmp_path):
    with duckdb.connect(path := tmp_path / "data.duckdb", config={"force_compression": "alprd"}) as connection:
        connection.execute("CREATE TABLE t AS SELECT sqrt(range) AS x FROM range(3000); CHECKPOINT")
        assert ("ALPRD",) in connection.sql("SELECT compression FROM pragma_storage_info('t')").fetchall()
    with open_source(path) as source:
        assert fetch_value(source.database, "SELECT max(x) FROM t") == 2999**0.5
