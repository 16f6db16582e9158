"""The SQLite connection wrapper: opens a file read-only and reads it in one transaction.

It uses Python's `sqlite3`, because a second copy of the SQLite library in the process would release the caller's locks.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from sqlglot import exp

from prmdb_sql import build, external_tables
from prmdb_sql.build import SqlExpr
from prmdb_sql.errors import DatabaseError, StatementError
from prmdb_sql.statement_log import log_statement

LOCK_TIMEOUT_SECONDS = 5.0
CHUNK_CELLS = 2**19
_STEPS_BETWEEN_SIGNALS = 10**6


def _log_sqlite_statement(statement: SqlExpr) -> AbstractContextManager[str]:
    return log_statement("SQLite", external_tables.render_in_dialect(statement, "sqlite"))


class SqliteFile:
    """A read-only connection to the SQLite file `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._translate_errors():
            uri = f"{path.resolve().as_uri()}?mode=ro"
            self._connection = sqlite3.connect(uri, timeout=LOCK_TIMEOUT_SECONDS, isolation_level=None, uri=True)
            # Python sees Ctrl-C only while its own code runs.
            self._connection.set_progress_handler(lambda: None, _STEPS_BETWEEN_SIGNALS)
        self.fetch_rows(exp.Transaction())

    def close(self) -> None:
        self._connection.close()

    def fetch_rows(self, statement: SqlExpr) -> list[tuple[Any, ...]]:
        with self._translate_errors(), _log_sqlite_statement(statement) as sql:
            return self._connection.execute(sql).fetchall()

    def fetch_chunks(self, table: str, columns: Sequence[str]) -> Iterator[list[list[Any]]]:
        """Yield the rows of `table` in chunks, each with a list of values for each column. Only the last may be
        empty.
        """
        column_count = len(columns)
        chunk_size = CHUNK_CELLS // column_count * column_count
        query = build.select({name: build.column(name, "t") for name in columns}, build.table(table))
        # A covering index would return the rows in index order.
        query.args["from_"].this.set("indexed", False)
        with (
            self._translate_errors(),
            _log_sqlite_statement(query) as sql,
            closing(self._connection.execute(sql)) as cursor,
        ):
            stream = chain.from_iterable(cursor)
            while True:
                cells = list(islice(stream, chunk_size))
                yield [cells[index::column_count] for index in range(column_count)]
                if len(cells) < chunk_size:
                    return

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise self._convert_error(error) from None

    def _convert_error(self, error: sqlite3.Error) -> BaseException:
        location, code = str(self.path), getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
        match code:
            case sqlite3.SQLITE_INTERRUPT:
                return KeyboardInterrupt()
            case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_LOCKED:
                problem = "the file is locked by a program that is writing to it"
                return DatabaseError(location, problem, "let that program commit, then try again")
            case sqlite3.SQLITE_CANTOPEN | sqlite3.SQLITE_READONLY | sqlite3.SQLITE_PERM:
                problem = "the file cannot be read, or its journal needs a write that is not allowed"
                fix = "check the permissions of the file and its directory; after a crash, open it once with sqlite3"
                return DatabaseError(location, problem, fix)
            case sqlite3.SQLITE_FULL:
                return DatabaseError(
                    location, "the disk for SQLite's temporary files is full", "free some space in TMPDIR"
                )
            case sqlite3.SQLITE_ERROR:
                return StatementError(location, str(error))
        return DatabaseError(location, str(error), "check that it is an intact SQLite file, and not encrypted")
