"""Publishes results in the catalog of the Spark session that contains the source tables."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prmdb.errors import RefusedError
from prmdb.output.destinations.base import ServerDestination
from prmdb.source.base import Source
from prmdb_sql.catalog import CatalogEntry
from prmdb_sql.option_names import format_option, quote_option
from prmdb_sql.posterior import LivePlan
from prmdb_sql.publish import MARGINALS_VIEW, Publisher
from prmdb_sql.spark import publish
from prmdb_sql.spark.database import SparkDatabase

# The last alternative matches any name that Spark's catalog would reject.
_RESERVED_SCHEMA_PATTERN = r"default|global_temp|information_schema|(?s:.*[^a-z0-9_].*)"


class SparkDestination(ServerDestination):
    schemas: publish.SparkSchemas
    _database: SparkDatabase

    def __init__(self, source: Source, model_path: Path, model_text: str, out: Path | None, schema: str) -> None:
        if out is not None:
            problem = "results stay in Spark, since a file would bring every row to this machine"
            raise RefusedError(
                format_option("out"), problem, f"omit {quote_option('out')}, and write the views to files from Spark"
            )
        super().__init__(source, model_path, model_text, schema, _RESERVED_SCHEMA_PATTERN)
        self.schemas = publish.SparkSchemas("", schema.lower())
        self.description = source.description

    def _list_entries(self) -> list[CatalogEntry]:
        return publish.list_objects(self._database.cluster, self.schemas)

    def _read_run_record(self, entries: Sequence[CatalogEntry]) -> dict[str, Any]:
        return publish.read_run_record(self._database.cluster, self.schemas)

    @contextmanager
    def _open_publisher(self, live_plan: LivePlan | None) -> Iterator[Publisher]:
        # The schemas may have changed during the run.
        self.check_replaceable()
        yield publish.SparkPublisher(self._database, self.schemas)

    def format_read_command(self) -> str:
        return f'spark.table("{self.schemas.view_schema}.{MARGINALS_VIEW}").show()'
