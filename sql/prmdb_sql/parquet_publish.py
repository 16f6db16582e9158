"""Publishing posteriors as one Parquet file for each view."""

import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from prmdb_sql import build, views
from prmdb_sql.atomic_write import write_parquet
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.posterior import ClassPosterior
from prmdb_sql.publish import OutputSchemas, Publisher, StoredClass, ViewName
from prmdb_sql.result_tables import ResultTable

# DuckDB would write these as DOUBLE, which merges distinct keys.
_LOSSLESS_TYPES = {"HUGEINT": "DECIMAL(38, 0)", "UHUGEINT": "DECIMAL(38, 0)"}


def get_file_name(view_name: str) -> str:
    return f"{view_name}.parquet"


class ParquetSchemas(OutputSchemas):
    """Names the views so that each is a file name, which is also no glob pattern."""

    def adapt_names(self, view_names: list[str]) -> list[str]:
        return views.deduplicate_names([re.sub(r'^\.|[\0/\\:*?"<>|\[\]]', "_", name) for name in view_names])


class ParquetPublisher(Publisher):
    """Writes the rows of each view of the view schema to a file in `directory`."""

    def __init__(self, database: Database, schemas: OutputSchemas, directory: Path) -> None:
        super().__init__(database, schemas)
        self._directory = directory

    def _write_scope(self) -> AbstractContextManager[None]:
        return self.database.temp_table_scope()

    def _store_class(self, name: str, posterior: ClassPosterior) -> StoredClass:
        return StoredClass(*self.database.create_temp_table(posterior.query), *views.build_class_columns(posterior))

    def _store_table(self, name: str, table: ResultTable) -> tuple[SqlExpr, int | None]:
        rows, row_count = self.database.create_temp_table(table.query)
        return build.select({}, rows, star=True), row_count

    def _create_views(self, queries: Mapping[ViewName, SqlExpr]) -> Mapping[ViewName, Sequence[str]]:
        for (schema, name), query in queries.items():
            if schema == self.schemas.view_schema:
                columns = {
                    column: build.cast(build.column(column), _LOSSLESS_TYPES.get(sql_type, sql_type))
                    for column, sql_type in self.database.get_column_types(query).items()
                }
                write_parquet(self.database, build.select(columns, query), self._directory / get_file_name(name))
        return {}
