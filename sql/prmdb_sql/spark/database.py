"""A database whose tables are in Spark.

DuckDB holds a schema stub (an empty table with the same columns) for each, so it binds and types every statement as
usual. A statement that reads no stub runs in DuckDB. Any other is translated and runs in Spark.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from sqlglot import exp, parse_one
lazy import pyarrow as pa

from prmdb_sql import build
from prmdb_sql.build import SqlExpr, call
from prmdb_sql.database import Connection, Database, translate_duckdb_errors
from prmdb_sql.spark.cluster import SparkCluster
from prmdb_sql.spark.queries import SparkRelation, StatementTranslator
from prmdb_sql.spark.scalars import ConstantEvaluator
from prmdb_sql.spark.values import OPAQUE_TYPE, UnsupportedOnSparkError, build_cast
from prmdb_sql.statement_log import log_statement
from prmdb_sql.types import is_integer

_HASH_SUMS_BY_SHIFT = {
    0: "sum(bits & 2097151)",
    21: "sum(shiftright(bits, 21) & 2097151)",
    42: "sum(shiftright(bits, 42))",
}


class SparkDatabase(Database):
    """Routes statements to `cluster` or to `local`. It shares the connection of `local`, and must not outlive it."""

    is_distributed = True

    def __init__(self, local: Database, cluster: SparkCluster) -> None:
        super().__init__(local.connection, owned=True)
        self.cluster = cluster
        self._local = local
        self._constants = ConstantEvaluator(local)
        self._stubs: dict[str, SparkRelation] = {}
        self._uploads: dict[str, SparkRelation] = {}
        # The tables do not change during a run, and each query or scenario repeats many checks of the previous one.
        self.has_rows_cache: dict[str, bool] = {}

    def create_stub(self, relation: SparkRelation) -> exp.Table:
        """Create the schema stub through which statements read the Spark `relation`."""
        null_columns = {name: build.cast(exp.Null(), sql_type) for name, sql_type in relation.columns.items()}
        table, _ = self._local.create_temp_table(build.select(null_columns, where=build.literal(False)))
        self._stubs[table.name] = relation
        return table

    def create_source_stub(self, table: exp.Table, columns: Mapping[str, str]) -> exp.Table:
        """Create the schema stub of a source `table`. Text columns are cast, to remove their collation and padding
        rules.
        """
        projections: dict[str, SqlExpr] = {name: build.column(name, "t") for name in columns}
        projections |= {
            name: build_cast(projections[name], sql_type).expression
            for name, sql_type in columns.items()
            if sql_type == "VARCHAR"
        }
        return self.create_stub(SparkRelation(build.select(projections, table), columns))

    def _is_remote(self, statement: SqlExpr) -> bool:
        return any(table.name in self._stubs for table in statement.find_all(exp.Table))

    def _resolve_relation(self, from_item: SqlExpr) -> SparkRelation | None:
        """Return the Spark relation for `from_item`, or None if it is a query that has to be translated.

        Rows that the model itself lists or generates are computed in DuckDB and uploaded.
        """
        if isinstance(from_item, exp.Table) and from_item.name in self._stubs:
            return self._stubs[from_item.name]
        if self._is_remote(from_item) or not from_item.find(exp.Table, exp.Func, exp.Values):
            return None
        query = build.select({}, from_item.this if isinstance(from_item, exp.Subquery) else from_item, star=True)
        if (key := build.render(query)) not in self._uploads:
            types = self._local.get_column_types(query)
            columns = {name: "BIGINT" if is_integer(sql_type) else sql_type for name, sql_type in types.items()}
            null_columns = {name: build_cast(exp.Null(), sql_type).expression for name, sql_type in columns.items()}
            cast_query = build.select(
                {name: build.cast(build.column(name), sql_type) for name, sql_type in columns.items()}, query
            )
            with translate_duckdb_errors(), log_statement("DuckDB", build.render(cast_query)) as sql:
                arrow_table: Any = self.connection.sql(sql).to_arrow_table()
            rows = (
                self.cluster.upload_arrow(arrow_table)
                if len(arrow_table)
                else build.select(null_columns, where=build.literal(False))
            )
            self._uploads[key] = SparkRelation(rows, columns)
        return self._uploads[key]

    def translate_query(self, query: SqlExpr, is_fetched: bool = False) -> SparkRelation:
        """Translate `query` to Spark SQL. `is_fetched` says that its result is returned to this process."""
        return StatementTranslator(
            self.cluster, self._constants, self._resolve_relation, is_fetched
        ).translate_statement(query)

    def execute(self, statement: SqlExpr) -> Connection:
        if isinstance(statement, exp.Describe | exp.Drop) or not self._is_remote(statement):
            return self._local.execute(statement)
        return self._local.execute(self._fetch_to_local(statement))

    def has_rows(self, query: SqlExpr) -> bool:
        if (sql := build.render(query)) not in self.has_rows_cache:
            self.has_rows_cache[sql] = super().has_rows(query)
        return self.has_rows_cache[sql]

    def materialize_locally(self, relation: SqlExpr) -> SqlExpr:
        return self._fetch_to_local(build.select({}, relation, star=True)) if self._is_remote(relation) else relation

    def _fetch_to_local(self, query: SqlExpr) -> SqlExpr:
        """Execute `query` on Spark, and return a local query of its result with the types that DuckDB would
        have given.
        """
        types = self._local.fetch_rows(exp.Describe(this=query))
        arrow_table = self.cluster.fetch_arrow(self.translate_query(query, is_fetched=True).expression)
        local_table = self._local.register_frame(
            arrow_table.rename_columns([f"c{index}" for index in range(len(types))])
        )
        columns = {row[0]: build.cast(build.column(f"c{index}"), row[1]) for index, row in enumerate(types)}
        return build.select(columns, local_table)

    def materialize_query(self, query: SqlExpr) -> exp.Table:
        if not self._is_remote(query):
            return self._local.materialize_query(query)
        types = self._local.get_column_types(query)
        expression, columns, canonical_names = self.translate_query(query)
        for duckdb_type, spark_type in zip(types.values(), columns.values(), strict=True):
            if _get_type_family(duckdb_type) != _get_type_family(spark_type):
                raise UnsupportedOnSparkError(f"a value that is {duckdb_type} in DuckDB and {spark_type} in Spark")
        if canonical_names:
            expression.set(
                "expressions",
                [
                    projection
                    for projection in expression.expressions
                    if canonical_names[projection.alias] == projection.alias
                ],
            )
        checkpoint = self.cluster.checkpoint_query(expression)
        # Decimals may be wider in Spark, and a column with no name gets another, so each side keeps its own.
        stub = self.create_stub(SparkRelation(checkpoint, types))
        names = {
            duckdb_name: canonical_names.get(spark_name, spark_name)
            for duckdb_name, spark_name in zip(types, columns, strict=True)
        }
        self._stubs[stub.name] = SparkRelation(checkpoint, dict(zip(types, columns.values(), strict=True)), names)
        return stub

    @contextmanager
    def load_arrays(self, columns: Mapping[str, np.ndarray]) -> Iterator[exp.Table]:
        """Upload `columns`, so that a statement which reads them runs in Spark. They last as long as their scope."""
        types = {name: "DOUBLE" if array.dtype.kind == "f" else "BIGINT" for name, array in columns.items()}
        yield self.create_stub(SparkRelation(self.cluster.upload_arrow(pa.table(dict(columns))), types))

    def wrap_generated_query(self, sql: str) -> SqlExpr:
        return parse_one(sql, dialect="duckdb")

    def create_temp_table(self, query: SqlExpr) -> tuple[exp.Table, int]:
        table = self.materialize_query(query)
        return table, self.count_rows(table)

    def count_rows(self, table: exp.Table) -> int:
        return self.fetch_rows(build.select({"rows": call("count")}, table))[0][0]

    @contextmanager
    def temp_table_scope(self) -> Iterator[None]:
        uploads = dict(self._uploads)
        with self._local.temp_table_scope(), self.cluster.temp_view_scope():
            try:
                yield
            finally:
                self._uploads = uploads

    def compute_checksum(self, stub: exp.Table) -> tuple[int, int]:
        """Return the row count and the sum of the row hashes of the Spark relation behind `stub`."""
        expression, columns, _ = self._stubs[stub.name]
        cells = [
            build.cast(build.column(name), "STRING") if sql_type == OPAQUE_TYPE else build.column(name)
            for name, sql_type in columns.items()
        ]
        # Spark's hash skips a NULL, so a value could move to another column undetected.
        hashes = build.select({"bits": call("xxhash64", *cells, *map(build.is_null, cells))}, expression)
        # Sums of a third of the bits each fit a BIGINT, and are far quicker than one sum of decimals.
        totals = {f"from{shift}": build.template(sum_template) for shift, sum_template in _HASH_SUMS_BY_SHIFT.items()}
        ((row_count, *sums),) = self.cluster.fetch_rows(
            build.select({"rows": build.template("count(*)"), **totals}, hashes)
        )
        return row_count, sum(
            (partial_sum or 0) << shift for shift, partial_sum in zip(_HASH_SUMS_BY_SHIFT, sums, strict=True)
        )


def _get_type_family(sql_type: str) -> str:
    return "INTEGER" if is_integer(sql_type) or sql_type == '"NULL"' else sql_type.split("(")[0]
