"""Publishing posteriors to Spark, which has no transactions.

The new tables are written beside the old ones, under new names. The `run` view is then dropped, the other views are
redirected to the new tables, and `run` is created last. If it exists, all the views therefore belong to one run.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from sqlglot import exp

from prmdb_sql import build, packing, publish, views
from prmdb_sql.build import SqlExpr
from prmdb_sql.catalog import CatalogEntry
from prmdb_sql.errors import DatabaseError
from prmdb_sql.posterior import ClassPosterior
from prmdb_sql.publish import RUN_VIEW, Publisher, StoredClass, ViewName
from prmdb_sql.result_tables import ResultTable
from prmdb_sql.spark.cluster import SparkCluster
from prmdb_sql.spark.database import SparkDatabase
from prmdb_sql.spark.queries import SparkRelation


class SparkSchemas(publish.OutputSchemas):
    """Output schemas whose view names are valid in Spark's catalog."""

    def adapt_names(self, view_names: list[str]) -> list[str]:
        """Restrict `view_names` to ASCII letters, digits and underscores, as Spark's catalog requires."""
        return views.deduplicate_names([re.sub(r"\W", "_", name.lower(), flags=re.ASCII) for name in view_names])


def list_objects(cluster: SparkCluster, schemas: SparkSchemas) -> list[CatalogEntry]:
    """Return the tables and views in the two output schemas."""
    return [
        CatalogEntry("", schema, *fields)
        for schema in (schemas.view_schema, schemas.storage_schema)
        for fields in cluster.list_objects(schema)
    ]


def read_run_record(cluster: SparkCluster, schemas: SparkSchemas) -> dict[str, Any]:
    return cluster.fetch_arrow(build.select({}, build.table(RUN_VIEW, schemas.storage_schema), star=True)).to_pylist()[
        0
    ]


class SparkPublisher(Publisher):
    """Publishes a run as Parquet tables and views in Spark's catalog."""

    database: SparkDatabase

    def __init__(self, database: SparkDatabase, schemas: SparkSchemas) -> None:
        super().__init__(database, schemas)
        self._cluster = database.cluster
        self._previous_entries = [
            entry for entry in list_objects(self._cluster, schemas) if entry.comment == schemas.marker
        ]
        # New tables that no view reads yet.
        self._unreferenced_tables: list[exp.Table] = []

    @contextmanager
    def _write_scope(self) -> Iterator[None]:
        for schema in (self.schemas.view_schema, self.schemas.storage_schema):
            self._cluster.execute(exp.Create(this=build.table(schema), kind="SCHEMA", exists=True))
        try:
            yield
        finally:
            with suppress(DatabaseError):
                for table in self._unreferenced_tables:
                    self._drop_relation("TABLE", table)

    def _store_class(self, name: str, posterior: ClassPosterior) -> StoredClass:
        stub = self._store_rows(name, packing.pack_posterior(posterior))
        return StoredClass(
            packing.unpack_posterior(posterior, stub),
            self.database.count_rows(stub),
            *views.build_class_columns(posterior),
        )

    def _store_table(self, name: str, table: ResultTable) -> tuple[SqlExpr, int | None]:
        stub = self._store_rows(name, table.query)
        return build.select({}, stub, star=True), self.database.count_rows(stub)

    def _store_rows(self, name: str, rows: SqlExpr) -> exp.Table:
        """Write `rows` to a new table for the view `name`, and return its stub."""
        query, columns, _ = self.database.translate_query(rows)
        self._unreferenced_tables.append(
            table := build.table(f"{name}_{os.urandom(4).hex()}", self.schemas.storage_schema)
        )
        self._create_relation("TABLE", table, query)
        return self.database.create_stub(SparkRelation(table, columns))

    def _create_views(self, queries: Mapping[ViewName, SqlExpr]) -> Mapping[ViewName, Sequence[str]]:
        # Translate every query first, so that an unsupported one leaves the earlier results intact.
        spark_queries = {
            view_name: self.database.translate_query(query).expression for view_name, query in queries.items()
        }
        self._drop_relation("VIEW", build.table(RUN_VIEW, self.schemas.view_schema))
        self._unreferenced_tables.clear()
        for (schema, name), query in spark_queries.items():
            self._create_relation("VIEW", build.table(name, schema), query)
        for entry in self._previous_entries:
            if (entry.schema, entry.name) not in queries:
                self._drop_relation(entry.kind, entry.relation)
        return {}

    def _create_relation(self, kind: str, relation: exp.Table, query: SqlExpr) -> None:
        format_properties = [exp.FileFormatProperty(this=exp.Var(this="PARQUET"))] if kind == "TABLE" else []
        marker = exp.SchemaCommentProperty(this=build.literal(self.schemas.marker))
        properties = exp.Properties(expressions=[*format_properties, marker])
        self._cluster.execute(
            exp.Create(this=relation, kind=kind, expression=query, properties=properties, replace=kind == "VIEW")
        )

    def _drop_relation(self, kind: str, relation: exp.Table) -> None:
        self._cluster.execute(exp.Drop(tables=[relation], kind=kind, exists=True))
