"""Spark source: tables and views stay in Spark, and DuckDB has only a schema stub for each."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from sqlglot import exp

from prmdb.errors import DataError, RefusedError
from prmdb.source.base import Source
from prmdb.source.tables import SourceTable
from prmdb_sql import build
from prmdb_sql.database import Database
from prmdb_sql.spark.cluster import open_cluster
from prmdb_sql.spark.database import SparkDatabase
from prmdb_sql.spark.values import UnsupportedOnSparkError


class SparkSource(Source):
    """Lists the tables of the current schema. Others are loaded as `schema.table` or `catalog.schema.table`."""

    is_remote = True
    database: SparkDatabase

    def __init__(self, database: SparkDatabase) -> None:
        names = database.cluster.list_table_names()
        loaders = {name: partial(_load_table, database, name, build.table(name)) for name in names}
        super().__init__(database, database.cluster.description, loaders)

    def get_table(self, name: str) -> SourceTable | None:
        name, parts = name.lower(), name.split(".")
        if name not in self._names and 1 < len(parts) <= 3 and all(parts) and "${" not in name:
            relation = build.table(*reversed(parts))
            if self.database.cluster.has_table(relation):
                self._loaders = {**self._loaders, name: partial(_load_table, self.database, name, relation)}
                self._names[name] = name
        return super().get_table(name)


@contextmanager
def open_spark_source(database: Database, db: object) -> Iterator[Source]:
    """Open `db`, which is an `sc://` URL or a Spark session."""
    try:
        with open_cluster(db) as cluster:
            yield SparkSource(SparkDatabase(database, cluster))
    except UnsupportedOnSparkError as error:
        raise RefusedError(error.place, error.problem, error.fix) from None


def _load_table(database: SparkDatabase, name: str, relation: exp.Table) -> SourceTable:
    columns = database.cluster.get_column_types(relation)
    if len(set(map(str.lower, columns))) < max(len(columns), 1) or any("${" in column for column in columns):
        problem = "it has no columns, two whose names differ only in case, or one with ${ in its name"
        raise DataError(f"table {name}", problem, "rename the columns in a Spark view, and read that in the model")
    schema_stub = database.create_source_stub(relation, columns)
    return SourceTable(name, schema_stub, columns, checksum=partial(database.compute_checksum, schema_stub))
