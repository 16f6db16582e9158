"""Publishes results in DuckDB."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from prmdb.errors import DatabaseError, QuestionError
from prmdb.output.destinations.base import Run, SchemaDestination
from prmdb.source.base import Source
from prmdb.source.file_listing import TABLE_FILE_SUFFIXES, is_same_file
from prmdb.source.transactions import IsolatedSource
from prmdb_sql import build, catalog, connect, publish
from prmdb_sql.atomic_write import create_file
from prmdb_sql.build import SqlExpr
from prmdb_sql.catalog import AttachedDatabase, CatalogEntry
from prmdb_sql.option_names import format_option, quote_option
from prmdb_sql.posterior import ClassPosterior, LivePlan
from prmdb_sql.publish import MARGINALS_VIEW, OutputSchemas, PublishedView, Publisher
from prmdb_sql.result_tables import ResultTable
lazy from prmdb_sql.live_publish import LivePublisher


class DuckdbDestination(SchemaDestination):
    """Publishes in the file `out`; without it, in the source if that is DuckDB, or else in a file next to the model."""

    def __init__(self, source: Source, model_path: Path, out: Path | None, schema: str, write: bool) -> None:
        super().__init__(source, model_path, schema, reserved_pattern="main|temp|system|information_schema|pg_catalog")
        self._source_path = source.path
        self._write = write
        self._needs_detaching = False
        attached = catalog.list_attached_databases(self._database)
        if out is None and source.catalog is not None:
            self._existing_attachment: AttachedDatabase | None = next(
                attachment for attachment in attached if attachment.catalog == source.catalog
            )
            self.path = source.path or self._existing_attachment.path
        else:
            self.path = model_path.with_suffix(".duckdb") if out is None else Path(out).expanduser()
            self._existing_attachment = next(
                (attachment for attachment in attached if is_same_file(attachment.path, self.path)), None
            )
        self.schemas = OutputSchemas(
            self._existing_attachment.catalog if self._existing_attachment else source.database.generate_name(), schema
        )
        self.is_source = self.schemas.catalog == source.catalog
        self.description = str(self.path or source.description)

    def __enter__(self) -> Self:
        if self._existing_attachment and self._existing_attachment.read_only and self._write:
            fix = f"open it for writing, or send the results to another file with {quote_option('out')}"
            raise DatabaseError(self.description, "the connection is read-only", fix)
        if self.path and connect.get_catalog_name(self.path).lower() == self.schemas.storage_schema.lower():
            problem = f"DuckDB could not tell this file's name from the schema {self.schemas.storage_schema}"
            raise QuestionError(
                self.description, problem, f"rename the file, or choose another schema with {quote_option('schema')}"
            )
        if not self._existing_attachment and self.path:
            self._check_file(self.path)
            if self.path.exists():
                self._attach_file(self.path)
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        if self._needs_detaching:
            with suppress(*([DatabaseError] if exception_type else [])):
                connect.detach_database(self._database, self.schemas.catalog)

    def _check_file(self, path: Path) -> None:
        if self._database.has_caller_transaction():
            problem = "another file cannot be used while the connection is in a transaction"
            raise DatabaseError(str(path), problem, "commit or roll back first")
        if (
            path.is_dir()
            or path.suffix.lower() in (*TABLE_FILE_SUFFIXES, ".json")
            or is_same_file(path, self._source_path)
        ):
            raise QuestionError(
                format_option("out"),
                f"{path} cannot be a DuckDB file",
                "name a file such as results.duckdb, or a directory such as results/",
            )
        if self._write and not path.exists() and not os.access(path.parent, os.W_OK):
            problem = "cannot be written to" if path.parent.is_dir() else "does not exist"
            raise DatabaseError(
                str(path), f"the directory {path.parent} {problem}", f"choose another path with {quote_option('out')}"
            )

    def _attach_file(self, path: Path) -> None:
        connect.attach_database(self._database, path, self.schemas.catalog, self._write)
        self._needs_detaching = True

    def _create_file_if_missing(self) -> None:
        """Create and attach the output file. This is deferred until there are results to write."""
        if self.path and not self._existing_attachment and not self._needs_detaching:
            create_file(self._database, self.path.resolve())
            self._attach_file(self.path)

    def get_portable_model_path(self) -> str:
        """Return the model's path relative to the database's directory, which is unchanged when both move together."""
        if self.path:
            with suppress(ValueError):
                return Path(os.path.relpath(self._model_path, self.path.resolve().parent)).as_posix()
        return super().get_portable_model_path()

    def _list_entries(self) -> list[CatalogEntry]:
        return publish.list_objects(self._database, self.schemas)

    def _read_run_record(self, entries: Sequence[CatalogEntry]) -> dict[str, Any]:
        return publish.read_run_record(self._database, self.schemas)

    def publish_results(
        self,
        classes: Sequence[ClassPosterior],
        log_evidence: SqlExpr,
        run: Run,
        tables: Sequence[ResultTable] = (),
        live_plan: LivePlan | None = None,
    ) -> list[PublishedView]:
        if isinstance(source := self._source, IsolatedSource):
            classes = [source.export_posterior(posterior, run.live) for posterior in classes]
            log_evidence = source.export_scalar(log_evidence, run.live)
            tables = [table._replace(query=source.export_rows(table.query)) for table in tables]
            live_plan = live_plan and source.export_plan(live_plan)
        return super().publish_results(classes, log_evidence, run, tables, live_plan)

    @contextmanager
    def _open_publisher(self, live_plan: LivePlan | None) -> Iterator[Publisher]:
        self._create_file_if_missing()
        # The schemas may have changed during the run.
        self.check_replaceable()
        if live_plan:
            yield LivePublisher(self._database, self.schemas, live_plan)
        else:
            yield publish.DuckdbPublisher(self._database, self.schemas)

    def format_read_command(self) -> str:
        schema = self.schemas.view_schema
        prefix = schema if re.fullmatch(r"[A-Za-z_]\w*", schema) else build.render(build.identifier(schema))
        if self.path and connect.get_catalog_name(self.path).lower() == schema.lower():
            # A client names the catalog after the file, so the unqualified schema name would be ambiguous.
            prefix = f"{prefix}.{prefix}"
        query = f"FROM {prefix}.{MARGINALS_VIEW} LIMIT 20"
        return shlex.join(["duckdb", str(self.path), query]) if self.path else query
