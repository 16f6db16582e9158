"""The PostgreSQL connection wrapper: renders statements and translates server errors."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
from adbc_driver_manager import Error, dbapi
from adbc_driver_postgresql import dbapi as postgresql  # type: ignore[import-untyped]
from sqlglot import exp

from prmdb_sql import build, external_tables
from prmdb_sql.address import PostgresAddress
from prmdb_sql.build import SqlExpr
from prmdb_sql.errors import DatabaseError, StatementError
from prmdb_sql.option_names import format_option
from prmdb_sql.statement_log import log_statement

_CONNECT_TIMEOUT_SECONDS = "10"
# Where Linux distributions' builds of psql look for a local server. The driver's own libpq looks only in /tmp.
_SYSTEM_SOCKET_DIRECTORY = Path("/var/run/postgresql")
# The first five fix how text is read and written, and the next two keep a table's rows in their stored order.
_SET_CONFIG_QUERY = """
    SELECT set_config('standard_conforming_strings', 'on', true), set_config('DateStyle', 'ISO', true),
        set_config('extra_float_digits', '3', true), set_config('client_min_messages', 'error', true),
        set_config('bytea_output', 'hex', true),
        set_config('synchronize_seqscans', 'off', true), set_config('max_parallel_workers_per_gather', '0', true),
        set_config('lock_timeout', coalesce(nullif(current_setting('lock_timeout'), '0'), '10s'), true)
"""
_TIMEOUT_QUERY = "SELECT CAST(setting AS INTEGER) FROM pg_catalog.pg_settings WHERE name = 'statement_timeout'"
_RETRY_FIX = "try again; nothing was changed"


def format_write_to_file_fix() -> str:
    return f"write the results to a file with {format_option('out', 'results.duckdb')}"


def _describe_sqlstate(sqlstate: str) -> tuple[str, str] | None:
    """Return the problem and the fix for `sqlstate`, or else for its two-character class."""
    file_fix = format_write_to_file_fix()
    descriptions = {
        "55P03": ("a table or view is locked by another session", "let that session finish, then try again"),
        "25006": ("the database is read-only", file_fix),
        "53100": ("the server's disk is full", f"free some disk space, or {file_fix}; earlier results are intact"),
        "2BP01": ("something else depends on prmdb's own tables", "build it on the views, and not on their store"),
        "57014": ("the server cancelled the statement", _RETRY_FIX),
        "53": ("the server has run out of a resource", _RETRY_FIX),
        "54": ("the statement exceeds one of PostgreSQL's limits", file_fix),
        "40": ("the transaction conflicted with another session", _RETRY_FIX),
        "57": ("the server ended the connection", _RETRY_FIX),
        "08": ("the connection was lost", _RETRY_FIX),
        "": ("the connection was lost", _RETRY_FIX),
    }
    return descriptions.get(sqlstate) or descriptions.get(sqlstate[:2])


class PostgresServer:
    """A connection that runs all statements in one transaction, which is rolled back unless `commit` is called."""

    def __init__(self, address: PostgresAddress, write: bool = False) -> None:
        self.address = address
        self._timeout_seconds = 0.0
        self._connection = _open_connection(address)
        modes = ["ISOLATION LEVEL READ COMMITTED"] if write else ["ISOLATION LEVEL REPEATABLE READ", "READ ONLY"]
        try:
            self.execute(exp.Transaction(modes=modes))
            self.fetch_rows(build.template(_SET_CONFIG_QUERY))
            self._timeout_seconds = self.fetch_rows(build.template(_TIMEOUT_QUERY))[0][0] / 1000
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with suppress(Error):
            self._connection.close()

    def commit(self) -> None:
        self.execute(exp.Commit())

    def execute(self, statement: SqlExpr) -> None:
        with self._open_cursor() as cursor, log_statement("PostgreSQL", render_postgres(statement)) as sql:
            cursor.executemany(sql, None)

    def fetch_rows(self, query: SqlExpr) -> list[tuple[Any, ...]]:
        with self._open_cursor() as cursor, log_statement("PostgreSQL", render_postgres(query)) as sql:
            return cursor.execute(sql).fetchall()

    def fetch_record(self, query: SqlExpr) -> dict[str, Any]:
        """Return the first row of `query` by column name, or an empty dict if there is none."""
        with self._open_cursor() as cursor, log_statement("PostgreSQL", render_postgres(query)) as sql:
            return next(iter(cursor.execute(sql).fetch_arrow_table().to_pylist()), {})

    @contextmanager
    def fetch_batches(self, query: SqlExpr) -> Iterator[pa.RecordBatchReader]:
        with self._open_cursor() as cursor, log_statement("PostgreSQL", render_postgres(query)) as sql:
            yield cursor.execute(sql).fetch_record_batch()

    def append_rows(self, schema: str, table: str, rows: pa.RecordBatch) -> None:
        with (
            self._open_cursor() as cursor,
            log_statement("PostgreSQL", f"COPY {build.render(build.table(table, schema))} FROM STDIN"),
        ):
            cursor.adbc_ingest(table, rows, mode="append", db_schema_name=schema)

    @contextmanager
    def savepoint_scope(self) -> Iterator[None]:
        """Run the block in a savepoint, so that a failed statement leaves the transaction usable."""
        self.execute(exp.Command(this="SAVEPOINT", expression="attempt"))
        try:
            yield
        except DatabaseError:
            with suppress(DatabaseError):
                self.execute(exp.Rollback(savepoint=build.identifier("attempt")))
            raise
        self.execute(exp.Command(this="RELEASE", expression="attempt"))

    @contextmanager
    def _open_cursor(self) -> Iterator[dbapi.Cursor]:
        start_time = time.monotonic()
        try:
            with self._connection.cursor() as cursor:
                yield cursor
        except (Error, OSError, pa.ArrowException) as error:
            raise self._convert_error(error, time.monotonic() - start_time) from None

    def _convert_error(self, error: Exception, elapsed_seconds: float) -> BaseException:
        location, sqlstate, message = (
            self.address.description,
            getattr(error, "sqlstate", None) or "",
            _extract_server_message(error),
        )
        if sqlstate == "57014" and "user request" in message:
            return KeyboardInterrupt()
        # An error in a streamed result has no SQLSTATE, and its message is in the server's language.
        if sqlstate in ("", "57014") and 0 < self._timeout_seconds <= elapsed_seconds:
            problem = f"the statement timeout of {self._timeout_seconds:g} s expired ({message})"
            fix = "raise statement_timeout for this role, or for one run with PGOPTIONS='-c statement_timeout=0'"
            return DatabaseError(location, problem, fix)
        if not sqlstate and "ERROR:" in str(error):
            return StatementError(location, message)
        if cause := _describe_sqlstate(sqlstate):
            return DatabaseError(location, f"{cause[0]} ({message})", cause[1])
        return StatementError(location, message)


def render_postgres(statement: SqlExpr) -> str:
    return external_tables.render_in_dialect(statement, "postgres")


def _open_connection(address: PostgresAddress) -> dbapi.Connection:
    keywords = {"connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", _CONNECT_TIMEOUT_SECONDS)}
    keywords |= {"fallback_application_name": "prmdb", **address.keywords, "client_encoding": "UTF8"}
    has_host = any(key in keywords or f"PG{key.upper()}" in os.environ for key in ("host", "hostaddr", "service"))
    port = keywords.get("port") or os.environ.get("PGPORT", "5432")
    if not has_host and (_SYSTEM_SOCKET_DIRECTORY / f".s.PGSQL.{port}").is_socket():
        keywords["host"] = str(_SYSTEM_SOCKET_DIRECTORY)
    escaped = {key: re.sub(r"['\\]", r"\\\g<0>", value) for key, value in keywords.items()}
    try:
        return postgresql.connect(" ".join(f"{key}='{value}'" for key, value in escaped.items()), autocommit=True)
    except Error as error:
        message = _extract_server_message(error)
    except UnicodeError:
        message = "the address is not UTF-8 text"
    fix = "check the address, and that the server is running"
    if "password" in message:
        fix = "check the user, and give the password in PGPASSWORD, ~/.pgpass or the address"
    raise DatabaseError(address.description, f"cannot connect: {message}", fix)


def _extract_server_message(error: Exception) -> str:
    """Return the server's message in `error`, without the driver's prefix."""
    message = re.split(r"(?:ERROR|FATAL):\s+|\[libpq\] (?:Failed to [\w ]+: )?", str(error).split("\n")[0])[-1]
    return message.strip()
