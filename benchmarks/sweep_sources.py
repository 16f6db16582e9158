"""The tables of a shape in DuckDB, SQLite or PostgreSQL, with an unmodified copy for each run of the sweep."""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path

import duckdb
import pyarrow as pa
from adbc_driver_postgresql import dbapi

from benchmarks import private_postgres, shapes

DATABASES = ("duckdb", "sqlite", "postgres")
_RUN_DATABASE = "school"
_SQLITE_TYPES = {
    pa.bool_(): "BOOLEAN",
    pa.int32(): "INTEGER",
    pa.int64(): "INTEGER",
    pa.float64(): "REAL",
    pa.string(): "TEXT",
}


class SourceFactory:
    """Generates each set of tables once, in `directory`. `exit_stack` stops the PostgreSQL server, if one started."""

    def __init__(self, directory: Path, exit_stack: ExitStack) -> None:
        self._directory, self._exit_stack, self._postgres_templates = directory, exit_stack, set[str]()

    @cached_property
    def server(self) -> private_postgres.PostgresServer:
        return self._exit_stack.enter_context(private_postgres.run_server())

    def copy_source(self, shape: str, row_count: int, database: str, output_directory: Path) -> str:
        """Copy the tables to `output_directory`, or to a new database of the server, and return their address."""
        path = self._directory / f"{shape}_{row_count}.duckdb"
        if not path.exists():
            shapes.write_tables(shapes.SHAPES[shape], row_count, path)
        if database == "postgres":
            return self._copy_to_postgres(path)
        if database == "sqlite":
            path = _convert_to_sqlite(path)
        return str(shutil.copy(path, output_directory / f"school{path.suffix}"))

    def _copy_to_postgres(self, path: Path) -> str:
        with open_postgres_cursor(self.server.get_url()) as cursor:
            if path.stem not in self._postgres_templates:
                cursor.executemany(f'CREATE DATABASE "{path.stem}"', None)
                with open_postgres_cursor(self.server.get_url(path.stem)) as template_cursor:
                    for name, table in _iter_tables(path):
                        template_cursor.adbc_ingest(name, table)
                    template_cursor.executemany("VACUUM ANALYZE", None)
                self._postgres_templates.add(path.stem)
            cursor.executemany(f"DROP DATABASE IF EXISTS {_RUN_DATABASE} WITH (FORCE)", None)
            cursor.executemany(f'CREATE DATABASE {_RUN_DATABASE} TEMPLATE "{path.stem}"', None)
        return self.server.get_url(_RUN_DATABASE)


@contextmanager
def open_postgres_cursor(url: str) -> Iterator[dbapi.Cursor]:
    with dbapi.connect(url, autocommit=True) as connection, connection.cursor() as cursor:
        yield cursor


def get_server_cpu_seconds(server: private_postgres.PostgresServer) -> float:
    """Return the CPU time that all the processes of `server` have used, including those that have exited."""
    pid = (server.socket_directory / "data" / "postmaster.pid").read_text().split()[0]
    tick_count = 0
    for process_id in [pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]:
        with suppress(FileNotFoundError, ProcessLookupError):
            # The fields are utime, stime, cutime and cstime.
            tick_count += sum(map(int, Path(f"/proc/{process_id}/stat").read_text().split()[13:17]))
    return tick_count / os.sysconf("SC_CLK_TCK")


def _iter_tables(path: Path) -> Iterator[tuple[str, pa.Table]]:
    with duckdb.connect(path, read_only=True) as connection:
        for (name,) in connection.execute("SHOW TABLES").fetchall():
            yield name, connection.table(name).to_arrow_table()


def _convert_to_sqlite(path: Path) -> Path:
    if not (sqlite_path := path.with_suffix(".sqlite")).exists():
        with closing(sqlite3.connect(sqlite_path)) as connection, connection:
            for name, table in _iter_tables(path):
                types = {field.name: _SQLITE_TYPES[field.type] for field in table.schema}
                table.to_pandas(integer_object_nulls=True).to_sql(name, connection, index=False, dtype=types)
    return sqlite_path
