"""Logs each SQL statement with its database and its duration, at DEBUG level of the `prmdb.sql` logger."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from prmdb_sql.errors import mask_passwords

_LOGGER = logging.getLogger("prmdb.sql")


class _Statement(NamedTuple):
    database_name: str
    sql: str
    start_time: float


_streaming_statements: ContextVar[list[_Statement] | None] = ContextVar("streaming_statements", default=None)


def _emit_record(statement: _Statement, has_failed: bool) -> None:
    milliseconds = 1000 * (time.perf_counter() - statement.start_time)
    status = ", failed" if has_failed else ""
    _LOGGER.debug("[%s %.1f ms%s] %s", statement.database_name, milliseconds, status, mask_passwords(statement.sql))


@contextmanager
def log_statement(database_name: str, sql: str, is_streamed: bool = False) -> Iterator[str]:
    """Yield `sql`, and log it with the duration of the block, even if the block raises.

    If `is_streamed` and the block is inside `include_fetch_time`, the duration runs to the end of that outer block.
    """
    if not _LOGGER.isEnabledFor(logging.DEBUG):
        yield sql
        return
    statement = _Statement(database_name, sql, time.perf_counter())
    try:
        yield sql
    except Exception, KeyboardInterrupt:
        _emit_record(statement, has_failed=True)
        raise
    if is_streamed and (pending := _streaming_statements.get()) is not None:
        pending.append(statement)
    else:
        _emit_record(statement, has_failed=False)


@contextmanager
def include_fetch_time() -> Iterator[None]:
    """Log a streamed statement at the end of the block, which fetches its result."""
    pending: list[_Statement] = []
    has_failed = True
    try:
        with _streaming_statements.set(pending):
            yield
        has_failed = False
    finally:
        for statement in pending:
            _emit_record(statement, has_failed)
