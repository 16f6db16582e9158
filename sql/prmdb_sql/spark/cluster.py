"""The Spark session wrapper: renders statements, translates errors and drops temporary views."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from typing import Any

from sqlglot import exp
lazy from pyspark.errors import PySparkException

from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.deadline import check_deadline
from prmdb_sql.errors import DatabaseError, StatementError
from prmdb_sql.option_names import format_option
from prmdb_sql.spark.values import (
    CONVERSION_ERROR_DELIMITER,
    OPAQUE_TYPE,
    SPARK_TYPES,
    TIMESTAMPTZ_TYPE,
    UnsupportedOnSparkError,
)
from prmdb_sql.statement_log import log_statement

EXAMPLE_URL = "sc://HOST:15002"
# What follows the host may hold a token.
_URL_PATTERN = re.compile(r"sc://((?:[\w.-]+|\[[0-9a-f:]+\])(?::\d{1,5})?)(/(?:;.*)?)?", re.IGNORECASE)
# With any other value, overflows would go undetected, or backslashes would change their meaning.
_REQUIRED_SETTINGS = {"spark.sql.ansi.enabled": "true", "spark.sql.parser.escapedStringLiterals": "false"}
_DUCKDB_TYPES = {spark_name: duckdb_type for duckdb_type, spark_name in SPARK_TYPES.items()} | {
    "TIMESTAMP": TIMESTAMPTZ_TYPE,
    "VOID": "VARCHAR",
}
_MAX_PROJECTION_CHAIN = 3
_UNLIMITED_PARTITIONS = 1_000_000
_CONNECT_RETRY_OPTIONS = {"max_retries": 3, "initial_backoff": 100}


def render_spark(expression: SqlExpr) -> str:
    return build.rewrite_tree(expression, _remove_identity_alias).sql(dialect="spark", copy=False, comments=False)


def _remove_identity_alias(node: SqlExpr) -> SqlExpr | None:
    """Replace `t.x AS x` by `t.x`. Spark treats the alias as a new column, which every planner rule tracks through
    every layer.
    """
    is_identity = isinstance(node, exp.Alias) and isinstance(node.this, exp.Column) and node.this.name == node.alias
    return build.column(node.alias, node.this.table) if is_identity else None


@contextmanager
def open_cluster(db: Any) -> Iterator[SparkCluster]:
    """Yield the cluster for `db`: a Spark Connect URL, or a session, which keeps its settings and stays open."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module="pyspark")
        warnings.filterwarnings("ignore", message=".*pandas >= 3")
        cluster = (
            stack.enter_context(_connect_to_url(db)) if isinstance(db, str) else SparkCluster(db, "the Spark session")
        )
        stack.enter_context(cluster.temp_view_scope())
        cluster.check_settings()
        yield cluster


@contextmanager
def _connect_to_url(url: str) -> Iterator[SparkCluster]:
    if not (address := _URL_PATTERN.fullmatch(url.strip())):
        raise DatabaseError(
            format_option("db"), "the address cannot be read", f"write it as {EXAMPLE_URL}, or {EXAMPLE_URL}/;token=…"
        )
    description = f"sc://{address[1]}"
    try:
        from pyspark.sql.connect.client.retries import DefaultPolicy
        from pyspark.sql.connect.session import SparkSession
    except ImportError:
        raise DatabaseError(description, "Spark's client is not installed", "pip install 'prmdb[spark]'") from None
    try:
        # The builder would make this the default session of the whole process.
        session = SparkSession(description + (address[2] or ""))
    except Exception:
        fix = f"write them as in {EXAMPLE_URL}/;use_ssl=true;token=…"
        raise DatabaseError(description, "the address's port or options cannot be read", fix) from None
    try:
        # By default, the client retries an unreachable address for ten minutes.
        default_retry_policies = session.client.get_retry_policies()
        session.client.set_retry_policies([DefaultPolicy(**_CONNECT_RETRY_OPTIONS)])
        cluster = SparkCluster(session, description)
        with cluster.translate_errors():
            for name, value in _REQUIRED_SETTINGS.items():
                session.conf.set(name, value)
        session.client.set_retry_policies(default_retry_policies)
        yield cluster
    finally:
        session.client.set_retry_policies([])
        with suppress(Exception):
            session.client.release_session()
        session.client.close()


class SparkCluster:
    """A Spark session and the temporary views that prmdb created in it. `description` never contains a token."""

    def __init__(self, session: Any, description: str) -> None:
        self.description = description
        self._session = session
        self._prefix = f"prmdb_{os.urandom(3).hex()}_"
        self._name_counter = count()
        # Spark frees a checkpoint when its DataFrame is garbage-collected.
        self._temp_views: dict[str, Any] = {}

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert the exceptions of PySpark, Py4J and gRPC to `DatabaseError` or one of its subclasses."""

        try:
            yield
        except Exception as error:
            if not isinstance(error, PySparkException) and not type(error).__module__.startswith(("py4j", "grpc")):
                raise
            message = str(getattr(error, "java_exception", error)).strip()
            if "UNAVAILABLE" in message or "RETRIES_EXCEEDED" in message:
                fix = "check the address, and that Spark Connect is running there"
                raise DatabaseError(self.description, "Spark does not answer", fix) from None
            if conversion_match := re.search(f"{CONVERSION_ERROR_DELIMITER}(.*?){CONVERSION_ERROR_DELIMITER}", message):
                raise UnsupportedOnSparkError(conversion_match[1]) from None
            details = re.search(r'details = "(.*)"', message)
            problem = (details[1] if details else message).split("\n")[0].split(" SQLSTATE")[0][:500]
            # Omit Spark's suggestion to disable ANSI mode or to use a try_ function.
            problem = re.split(r" (?:If necessary set|Use .try_|Use `try_)", problem)[0]
            is_data_error = re.search(r"SQLSTATE: (22|P0)", message)
            raise (StatementError if is_data_error else DatabaseError)(self.description, problem) from None

    def check_settings(self) -> None:
        """Raise `DatabaseError` if a session setting would make expressions differ from DuckDB's."""
        for name, value in _REQUIRED_SETTINGS.items():
            with self.translate_errors():
                actual = str(self._session.conf.get(name)).lower()
            if actual != value:
                problem = f"{name} is {actual}, with which expressions would not mean what they do in DuckDB"
                raise DatabaseError(self.description, problem, f"call spark.conf.set('{name}', '{value}')")

    @contextmanager
    def _open_frame(self, statement: SqlExpr) -> Iterator[Any]:
        """Yield the DataFrame of `statement`. Spark evaluates it lazily, so the logged duration is the block's."""
        with self.translate_errors(), log_statement("Spark", render_spark(statement)) as sql:
            yield self._session.sql(sql)

    def execute(self, statement: SqlExpr) -> None:
        with self._open_frame(statement):
            pass

    def fetch_arrow(self, query: SqlExpr) -> Any:
        """Return the result of `query` as an Arrow table. All rows that reach this process pass through this method."""
        with self._open_frame(query) as frame:
            return frame.toArrow()

    def fetch_rows(self, query: SqlExpr) -> list[tuple[Any, ...]]:
        return list(zip(*(column.to_pylist() for column in self.fetch_arrow(query).columns), strict=True))

    def get_column_types(self, table: exp.Table) -> dict[str, str]:
        """Return the DuckDB type name of each column of `table`."""
        with self.translate_errors():
            fields = self._session.table(render_spark(table)).schema.fields
        types = {field.name: field.dataType.simpleString().upper() for field in fields}
        return {name: _to_duckdb_type(spark_type) for name, spark_type in types.items()}

    def list_table_names(self) -> list[str]:
        """Return the names of the current schema's tables and views, and of the session's temporary views."""
        return [row[1] for row in self.fetch_rows(exp.Command(this="SHOW", expression="TABLES"))]

    def has_table(self, table: exp.Table) -> bool:
        with self.translate_errors():
            return self._session.catalog.tableExists(render_spark(table))

    def list_objects(self, schema: str) -> list[tuple[str, str, str | None]]:
        """Return the name, the kind and the comment of each persistent table and view in `schema`."""
        with self.translate_errors():
            quoted_schema = render_spark(build.identifier(schema))
            tables = (
                self._session.catalog.listTables(quoted_schema)
                if self._session.catalog.databaseExists(quoted_schema)
                else []
            )
        persistent_tables = (table for table in tables if not table.isTemporary)
        return [
            (table.name, "VIEW" if table.tableType == "VIEW" else "TABLE", table.description)
            for table in persistent_tables
        ]

    def checkpoint_query(self, query: SqlExpr) -> exp.Table:
        """Materialize `query` on the executors as a temporary view.

        The checkpoint truncates the lineage, so that later statements do not plan all the earlier ones again.
        """
        check_deadline("running statements on Spark")
        with self.translate_errors(), _activate_session(self._session), self._open_frame(query) as frame:
            return self._create_temp_view(self.generate_name(), frame.localCheckpoint())

    def upload_arrow(self, arrow_table: Any) -> exp.Table:
        with self.translate_errors():
            return self._create_temp_view(self.generate_name(), self._session.createDataFrame(arrow_table))

    def define_views(self, queries: Mapping[str, SqlExpr]) -> None:
        """Create a temporary view for each of `queries`, which is analysed once and not executed.

        From each projection, Spark's planner traverses all the projections below it. A no-op `coalesce` ends the
        traversal.
        """
        with self.translate_errors():
            for index, (name, query) in enumerate(queries.items()):
                with self._open_frame(query) as frame:
                    self._create_temp_view(
                        name, frame if index % _MAX_PROJECTION_CHAIN else frame.coalesce(_UNLIMITED_PARTITIONS)
                    )

    def generate_name(self) -> str:
        return f"{self._prefix}{next(self._name_counter)}"

    def _create_temp_view(self, name: str, frame: Any) -> exp.Table:
        frame.createTempView(name)
        self._temp_views[name] = frame
        return build.table(name)

    @contextmanager
    def temp_view_scope(self) -> Iterator[None]:
        """On exit, drop the temporary views that were created inside the block."""
        initial_count = len(self._temp_views)
        try:
            yield
        finally:
            with suppress(DatabaseError), self.translate_errors():
                while len(self._temp_views) > initial_count:
                    self._session.catalog.dropTempView(self._temp_views.popitem()[0])


@contextmanager
def _activate_session(session: Any) -> Iterator[None]:
    """Make `session` the thread's active session, to which Spark Connect's client binds a checkpoint. It has no public
    setter.
    """
    if not type(session).__module__.startswith("pyspark.sql.connect"):
        yield
        return
    thread_state = type(session)._active_session
    previous_session, thread_state.session = getattr(thread_state, "session", None), session
    try:
        yield
    finally:
        thread_state.session = previous_session


def _to_duckdb_type(spark_type: str) -> str:
    if spark_type.startswith(("STRING", "CHAR(", "VARCHAR(")):
        return "VARCHAR"
    return spark_type if spark_type.startswith("DECIMAL") else _DUCKDB_TYPES.get(spark_type, OPAQUE_TYPE)
