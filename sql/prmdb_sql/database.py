"""The DuckDB connection wrapper: renders statements, translates driver errors and drops temporary tables."""

import os
import re
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial, wraps
from itertools import count
from typing import Any, Concatenate

import duckdb
import numpy as np
from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.deadline import check_deadline, current_deadline, interrupt_at_deadline
from prmdb_sql.error_messages import reword_duckdb_message
from prmdb_sql.errors import DatabaseError, OutOfMemoryError, StatementError
from prmdb_sql.option_names import format_option, quote_option
from prmdb_sql.statement_log import include_fetch_time, log_statement

Connection = duckdb.DuckDBPyConnection

_DISK_FULL_MESSAGES = ("No space left", "File too large", "quota exceeded")
# DuckDB reports a lack of memory in a commit, which it then rolls back, or in an Arrow stream only as text.
_OUT_OF_MEMORY_PATTERN = re.compile(r"Out of Memory Error|TransactionContext Error: Failed to commit: .* used\)")
_ACTIVITY = "running a statement in DuckDB"
# These also run after the deadline, because they release resources or complete finished work.
_CLEANUP_STATEMENTS = (exp.Drop, exp.Detach, exp.Use, exp.Set, exp.Commit)


@contextmanager
def translate_duckdb_errors() -> Iterator[None]:
    """Convert DuckDB's exceptions to `DatabaseError` or `StatementError`, and an interrupt to its cause."""
    try:
        yield
    except duckdb.InterruptException:
        check_deadline(_ACTIVITY)
        raise KeyboardInterrupt from None
    except (duckdb.ProgrammingError, duckdb.DataError, duckdb.NotSupportedError) as error:
        raise classify_statement_error(_get_first_line(error)) from None
    except duckdb.Error as error:
        raise _classify_database_error(error) from None
    except RuntimeError as error:
        if "interrupted" in str(error).lower():
            raise KeyboardInterrupt from None
        raise


def _classify_database_error(error: Exception) -> DatabaseError:
    """Return the error for a failure that no statement is the cause of, such as a lack of memory or disk space."""
    problem, fix = _get_first_line(error), ""
    if isinstance(error, duckdb.OutOfMemoryException) or _OUT_OF_MEMORY_PATTERN.match(problem):
        fix = f"raise {format_option('memory_limit')}, or lower {format_option('threads')}"
        return OutOfMemoryError("DuckDB", problem, fix)
    if any(cause in str(error) for cause in _DISK_FULL_MESSAGES):
        fix = f"free some disk space, or write elsewhere with {quote_option('out')}; earlier results are intact"
    return DatabaseError("DuckDB", problem, fix)


def classify_statement_error(message: str) -> StatementError:
    """Return the error for DuckDB's `message`. DuckDB reports these causes only as text, so they are parsed here."""
    error = StatementError("DuckDB", reword_duckdb_message(message))
    error.is_text_mismatch = "VARCHAR" in message or "convert string" in message
    error.is_correlation_unsupported = "correlated" in message
    if column_match := re.search(r'column (?:named )?"([^"]+)"', message, re.IGNORECASE):
        error.unknown_column = column_match[1]
    return error


def _get_first_line(error: Exception) -> str:
    return str(error).split("\n")[0]


def retry_if_out_of_memory[**P, T](
    function: Callable[Concatenate[Database, P], T],
) -> Callable[Concatenate[Database, P], T]:
    """Decorate `function`, which is atomic and takes a `Database` first, to run through its `run_within_memory`."""

    @wraps(function)
    def run_function(database: Database, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return database.run_within_memory(partial(function, database, *arguments, **keywords))

    return run_function


class Database:
    """A DuckDB connection, opened by prmdb or supplied by the caller.

    Use it as a context manager. On exit it closes a connection that it owns, and otherwise drops the temporary objects
    that it created.
    """

    # Whether statements run on a cluster, where rows have no order.
    is_distributed = False

    def __init__(self, connection: Connection, owned: bool) -> None:
        self.connection = connection
        self.owned = owned
        # The settings of the whole instance that `set_option` has changed.
        self.changed_settings: set[str] = set()
        self._prefix = f"prmdb_{os.urandom(3).hex()}_"
        self._name_counter = count()
        self._temp_table_names: list[str] = []
        self._registered_names: list[str] = []
        self._previous_handler: Any = None
        self._is_interruptible = owned
        self._is_in_transaction = False
        # DuckDB's memory limit, and the most that it may be raised to. Both are 0 without `limit_memory`.
        self._memory_bytes = self._max_memory_bytes = 0

    def __enter__(self) -> Database:
        if current_deadline.get():
            self._is_interruptible = not self.has_caller_transaction()
        # With several threads, DuckDB does not return on Ctrl-C until the connection is interrupted.
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            self._previous_handler = signal.signal(signal.SIGINT, self._handle_sigint)
        return self

    def __exit__(self, *_: object) -> None:
        if self._previous_handler:
            signal.signal(signal.SIGINT, self._previous_handler)
        if self.owned:
            self.connection.close()
            return
        self._drop_temp_objects(0, 0)

    @contextmanager
    def temp_table_scope(self) -> Iterator[None]:
        """On exit, drop the temporary tables that were created and the data that was registered inside the block."""
        initial_counts = len(self._temp_table_names), len(self._registered_names)
        try:
            yield
        finally:
            self._drop_temp_objects(*initial_counts)

    def _drop_temp_objects(self, table_count: int, registered_count: int) -> None:
        """Drop all but the first `table_count` temporary tables and the first `registered_count` registered objects."""
        # A caller's aborted transaction rejects every statement; its rollback drops the tables.
        with suppress(duckdb.Error):
            while self._temp_table_names[table_count:]:
                table_name = build.render(build.table(self._temp_table_names.pop()))
                with log_statement("DuckDB", f"DROP TABLE IF EXISTS {table_name}") as sql:
                    self.connection.execute(sql)
            while self._registered_names[registered_count:]:
                self.connection.unregister(self._registered_names.pop())

    def _handle_sigint(self, *_: object) -> None:
        self.connection.interrupt()
        raise KeyboardInterrupt

    def generate_name(self) -> str:
        """Return a unique name for a temporary object."""
        return f"{self._prefix}{next(self._name_counter)}"

    def limit_memory(self, byte_count: int, max_byte_count: int) -> None:
        """Make DuckDB spill above `byte_count`. Work that cannot spill raises that limit, up to `max_byte_count`."""
        self._memory_bytes, self._max_memory_bytes = byte_count, max_byte_count
        self.run_within_memory(lambda: self.set_option("memory_limit", f"{self._memory_bytes}B"))

    def run_within_memory[T](self, run: Callable[[], T]) -> T:
        """Call the atomic `run`, and again with a higher limit each time that DuckDB runs out of memory.

        The error aborts a transaction, so inside one it is left to the call that covers the whole transaction.
        """
        while True:
            try:
                return run()
            except OutOfMemoryError:
                if self._is_in_transaction or self._memory_bytes >= self._max_memory_bytes:
                    raise
            self.limit_memory(min(self._memory_bytes * 3 // 2, self._max_memory_bytes), self._max_memory_bytes)

    def execute(self, statement: SqlExpr) -> Connection:
        """Execute `statement` within the run's deadline, and return the connection from which to fetch its result."""
        run = partial(self._execute_once, statement)
        return run() if isinstance(statement, _CLEANUP_STATEMENTS) else self.run_within_memory(run)

    def _execute_once(self, statement: SqlExpr) -> Connection:
        with (
            translate_duckdb_errors(),
            nullcontext() if isinstance(statement, _CLEANUP_STATEMENTS) else self._limit_time(),
            log_statement("DuckDB", build.render(statement), is_streamed=True) as sql,
        ):
            return self.connection.execute(sql)

    def _limit_time(self) -> AbstractContextManager[None]:
        """Return a context that ends its statement at the run's deadline. A result streams, so it must cover the fetch.

        An interrupt would abort a caller's transaction, so inside one the deadline is only checked beforehand.
        """
        check_deadline(_ACTIVITY)
        return interrupt_at_deadline(self.connection.interrupt) if self._is_interruptible else nullcontext()

    @retry_if_out_of_memory
    def fetch_rows(self, query: SqlExpr) -> list[tuple[Any, ...]]:
        with translate_duckdb_errors(), self._limit_time(), include_fetch_time():
            return self.execute(query).fetchall()

    def has_rows(self, query: SqlExpr) -> bool:
        return bool(self.fetch_rows(build.select({"found": build.literal(1)}, query, limit=1)))

    @retry_if_out_of_memory
    def fetch_arrays(self, query: SqlExpr) -> dict[str, Any]:
        """Return the columns of `query` as NumPy arrays, masked where they are NULL."""
        with translate_duckdb_errors(), self._limit_time(), include_fetch_time():
            return self.execute(query).fetchnumpy()

    @retry_if_out_of_memory
    def fetch_typed_arrays(
        self, query: SqlExpr, is_fetchable: Callable[[str], bool]
    ) -> tuple[dict[str, Any] | None, dict[str, str]]:
        """Return the arrays and the SQL types of the columns. The arrays are None unless every type `is_fetchable`."""
        with translate_duckdb_errors(), self._limit_time(), include_fetch_time():
            result = self.execute(query)
            types = {column[0]: str(column[1]) for column in result.description}
            return result.fetchnumpy() if all(map(is_fetchable, types.values())) else None, types

    def fetch_batches(self, query: SqlExpr, batch_size: int) -> Iterator[Any]:
        """Yield the result as Arrow record batches. No other statement may run until the last one is consumed."""
        with translate_duckdb_errors(), self._limit_time(), log_statement("DuckDB", build.render(query)) as sql:
            reader: Any = self.connection.sql(sql).to_arrow_reader(batch_size)
            try:
                yield from reader
            except OSError as error:
                # Arrow raises this for any error in DuckDB, an interrupt too.
                check_deadline(_ACTIVITY)
                raise _classify_database_error(error) from None

    def get_column_types(self, query: SqlExpr) -> dict[str, str]:
        """Return the SQL type of each column of `query`, without executing it."""
        return {row[0]: row[1] for row in self.fetch_rows(exp.Describe(this=query))}

    def describe_relation(self, relation: exp.Table) -> dict[str, str]:
        """Return the SQL type of each column of a table or view. Binding it takes a quarter of the time of DESCRIBE."""
        query = build.render(build.select({}, relation, star=True))
        with translate_duckdb_errors(), self._limit_time(), log_statement("DuckDB", f"DESCRIBE {query}"):
            bound_query = self.connection.sql(query)
            return dict(zip(bound_query.columns, map(str, bound_query.types), strict=True))

    def create_temp_table(self, query: SqlExpr) -> tuple[exp.Table, int]:
        """Store the rows of `query` in a temporary table. Return the table and its row count."""
        return self.fill_temp_table(self.reserve_temp_table(), query)

    def reserve_temp_table(self) -> str:
        """Return the name of a temporary table that belongs to the current scope, whenever it is created."""
        self._temp_table_names.append(table_name := self.generate_name())
        return table_name

    def fill_temp_table(self, table_name: str, query: SqlExpr) -> tuple[exp.Table, int]:
        """Create the reserved table `table_name` from the rows of `query`. Return the table and its row count."""
        temporary = exp.Properties(expressions=[exp.TemporaryProperty()])
        create = exp.Create(this=build.table(table_name), kind="TABLE", expression=query, properties=temporary)
        return build.table(table_name), self.fetch_rows(create)[0][0]

    def materialize_query(self, query: SqlExpr) -> exp.Table:
        """Store the rows of `query` in a temporary table and return it, for callers that need no row count."""
        return self.create_temp_table(query)[0]

    def materialize_locally(self, relation: SqlExpr) -> SqlExpr:
        """Return `relation` as a relation in DuckDB, where any SQL can read it. A remote database fetches it first."""
        return relation

    def drop_temp_table(self, table: exp.Table) -> None:
        """Drop a temporary table before the end of its scope."""
        self.execute(exp.Drop(tables=[table], kind="TABLE"))

    @contextmanager
    def register_arrow(self, arrow_data: object) -> Iterator[exp.Table]:
        """Expose `arrow_data` as a table for the duration of the block."""
        with translate_duckdb_errors():
            self.connection.register(name := self.generate_name(), arrow_data)
        try:
            yield build.table(name)
        finally:
            with suppress(duckdb.Error):
                self.connection.unregister(name)

    def register_arrays(self, columns: Mapping[str, np.ndarray]) -> exp.Table:
        """Expose numeric arrays of equal length as a table, without copying those that are contiguous."""
        return self.register_frame({key: np.ascontiguousarray(array) for key, array in columns.items()})

    def load_arrays(self, columns: Mapping[str, np.ndarray]) -> AbstractContextManager[exp.Table]:
        """Expose numeric arrays as a table for the duration of the block, in the database that runs the statements."""
        return self.register_arrow({key: np.ascontiguousarray(array) for key, array in columns.items()})

    def wrap_generated_query(self, sql: str) -> SqlExpr:
        """Return the query `sql` as an expression that this database can run. It must contain no text of the user's."""
        return exp.Var(this=sql)

    def set_option(self, setting: str, value: build.Scalar) -> None:
        """Execute `SET setting = value`. Use it only on a connection that prmdb owns, or restore the setting
        afterwards.
        """
        if not setting.startswith("SESSION "):
            self.changed_settings.add(setting)
        assignment = exp.EQ(this=exp.Var(this=setting), expression=build.literal(value))
        self.execute(exp.Set(expressions=[exp.SetItem(this=assignment)]))

    def register_frame(self, frame: object) -> exp.Table:
        """Expose a pandas DataFrame as a table, without copying it. NaN is read as NULL."""
        self._registered_names.append(table_name := self.generate_name())
        with translate_duckdb_errors():
            self.connection.register(table_name, frame)
        return build.table(table_name)

    def has_caller_transaction(self) -> bool:
        """Return whether the connection is the caller's and has an open transaction."""
        # Probing with BEGIN would abort an open transaction. In autocommit mode each query has a new transaction id.
        id_query = build.select({"number": build.call("txid_current")})
        return not self.owned and self.fetch_rows(id_query) == self.fetch_rows(id_query)

    @contextmanager
    def transaction_scope(self) -> Iterator[None]:
        """Run the block atomically. Inside the caller's open transaction, the caller commits or rolls back."""
        if self.has_caller_transaction():
            yield
            return
        self.execute(exp.Transaction())
        self._is_in_transaction = True
        try:
            yield
            self.execute(exp.Commit())
        except BaseException:
            with suppress(duckdb.Error):
                self.connection.rollback()
            raise
        finally:
            self._is_in_transaction = False
