"""DuckDB instances in memory. An empty one stays open between runs, as starting it takes longer than a small query.

It keeps no data, file, lock or setting of a run. Whenever that is in doubt, it is closed instead.
"""

import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import duckdb

from prmdb_sql import build
from prmdb_sql.database import Connection, Database, translate_duckdb_errors

# After a run that takes more CPU time, the instance is closed, which returns its memory to the operating system.
MAX_REUSABLE_RUN_SECONDS = 2.0
_SETTINGS: dict[str, str | int] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    # Threads leave partly filled row groups. To merge them, a checkpoint would write the table a second time.
    "max_vacuum_tasks": 0,
    "python_enable_replacements": False,
    "temp_directory": "",
}
# This method saves a tenth of the size of a column of probabilities, and takes as long as the rest of writing it.
# DuckDB ignores the setting in the `config` of a new instance.
_START_SQL = "SET disabled_compression_methods = 'alprd'"
# The default catalog is replaced by an empty one. The SET fails if the run has spilled to its `temp_directory`.
_RESET_SQL = """
    ATTACH ':memory:' AS placeholder; USE placeholder; DETACH memory;
    ATTACH ':memory:' AS memory; USE memory; DETACH placeholder;
    SET temp_directory = ''
"""
_ATTACHED_SQL = "SELECT database_name FROM duckdb_databases() WHERE database_name NOT IN ('memory', 'system', 'temp')"


def _start_instance(limits: Mapping[str, str | int]) -> Connection:
    with translate_duckdb_errors():
        return duckdb.connect(config={**_SETTINGS, **limits}).execute(_START_SQL)


class _SharedInstance:
    """The instance that is reused. One run at a time holds `run_lock`, and has a connection of its own to it."""

    def __init__(self) -> None:
        self.run_lock = threading.Lock()
        self._connection_lock = threading.Lock()
        self._connection: Connection | None = None

    @contextmanager
    def borrow_connection(self) -> Iterator[Connection]:
        with self._connection_lock, translate_duckdb_errors():
            self._connection = self._connection or _start_instance({})
            yield self._connection

    @contextmanager
    def open_database(self) -> Iterator[Database]:
        is_empty, start_time = False, time.process_time()
        try:
            with self.borrow_connection() as connection:
                database = Database(connection.cursor(), owned=True)
            with database:
                yield database
            if time.process_time() - start_time < MAX_REUSABLE_RUN_SECONDS:
                with self.borrow_connection() as connection, suppress(duckdb.Error):
                    _reset_instance(connection, database)
                    is_empty = True
        finally:
            if not is_empty:
                self._close_instance()

    def _close_instance(self) -> None:
        with self._connection_lock:
            connection, self._connection = self._connection, None
            if connection:
                connection.close()


def _reset_instance(connection: Connection, database: Database) -> None:
    """Detach the files, drop the tables and reset the settings that the closed `database` has left in the instance."""
    attached = connection.execute(_ATTACHED_SQL).fetchall()
    statements = [f"DETACH {build.render(build.identifier(catalog))}" for (catalog,) in attached]
    statements += [f"RESET {name}" for name in database.changed_settings - _SETTINGS.keys()]
    connection.execute("; ".join([*statements, _RESET_SQL]))


# Only the last is used. A forked process lacks the threads of its parent's instance, so it must not even close that.
_shared_instances = [_SharedInstance()]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _shared_instances.append(_SharedInstance()))


@contextmanager
def open_instance(limits: Mapping[str, str | int]) -> Iterator[Database]:
    """Yield an empty database with the settings `limits`, which no other run uses until the block exits."""
    shared = _shared_instances[-1]
    if limits or not shared.run_lock.acquire(blocking=False):
        with Database(_start_instance(limits), owned=True) as database:
            yield database
        return
    try:
        with shared.open_database() as database:
            yield database
    finally:
        shared.run_lock.release()


@contextmanager
def borrow_parser_connection() -> Iterator[Connection]:
    """Yield a connection for statements that read no table or file. A model is parsed before its source is opened."""
    with _shared_instances[-1].borrow_connection() as connection:
        yield connection
