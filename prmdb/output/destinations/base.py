"""The base classes of destinations, in which `infer` publishes results and records the run that produced them."""

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

from prmdb.errors import DatabaseError, QuestionError, format_list
from prmdb.output.fingerprints import Fingerprint, compute_digest
from prmdb.source.base import Source
from prmdb.source.file_listing import is_same_file
from prmdb.source.transactions import get_catalog_database
from prmdb_sql import build, publish
from prmdb_sql.build import SqlExpr
from prmdb_sql.catalog import CatalogEntry
from prmdb_sql.option_names import format_option, quote_option
from prmdb_sql.posterior import ClassPosterior, LivePlan
from prmdb_sql.publish import OutputSchemas, PublishedView, Publisher
from prmdb_sql.result_tables import ResultTable

FORMAT_VERSION = 1
DEFAULT_SCHEMA = "posterior"


class Run(NamedTuple):
    """The stored record of one run: the columns of the `run` view except `log_evidence`. The last four fields are JSON.

    `model_from_here` is the model's path as `Destination.get_portable_model_path` returns it.
    """

    created_at: str
    model: str
    method: str
    variables: int
    live: bool
    format_version: int
    duckdb_version: str
    model_from_here: str
    model_fingerprint: str
    options: str
    edits: str
    table_fingerprints: str
    views: str

    @property
    def tables(self) -> dict[str, Fingerprint]:
        return {name: Fingerprint(**fields) for name, fields in json.loads(self.table_fingerprints).items()}


class Destination(ABC):
    """Where the results of a model are published. Use it as a context manager.

    `is_source` is true if that is in the source database.
    """

    schemas: OutputSchemas
    description: str
    is_source: bool

    def __init__(self, source: Source, model_path: Path, schema: str, reserved_pattern: str) -> None:
        if not schema.strip() or "\0" in schema or re.fullmatch(reserved_pattern, schema.lower()):
            raise QuestionError(
                format_option("schema"),
                f"results cannot go in the schema {schema!r}",
                f"choose a dedicated schema with {quote_option('schema')}",
            )
        self._source = source
        self._database = get_catalog_database(source)
        self._overwrite = False
        self.notes: list[str] = []
        self._model_path = model_path.resolve()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        return None

    @abstractmethod
    def format_read_command(self) -> str:
        """Return a command that shows the results in the database's standard client."""

    def get_view_names(self, results: Sequence[ClassPosterior | ResultTable]) -> list[str]:
        return self.schemas.get_view_names(results)

    def get_portable_model_path(self) -> str:
        """Return the model path that identifies this model's runs. By default it is absolute."""
        return str(self._model_path)

    def enable_overwrite(self) -> None:
        """Allow a run to replace another model's results, and objects that prmdb did not make but no source table."""
        self._overwrite = True

    @abstractmethod
    def check_replaceable(self) -> None:
        """Raise if publishing would replace something that it may not."""

    @abstractmethod
    def fetch_last_run(self) -> tuple[Run | None, list[str]]:
        """Return this model's last run, and the names of its views that have since been dropped or replaced."""

    @abstractmethod
    def publish_results(
        self,
        classes: Sequence[ClassPosterior],
        log_evidence: SqlExpr,
        run: Run,
        tables: Sequence[ResultTable] = (),
        live_plan: LivePlan | None = None,
    ) -> list[PublishedView]:
        """Atomically replace the results of the last run, and return the new views."""

    def format_view_name(self, name: str) -> str:
        return f"{self.schemas.view_schema}.{name}"

    def describe_results(self) -> str:
        return f"the schema {self.schemas.view_schema} of {self.description}"

    def _parse_run(self, record: dict[str, Any], location: str, fix: str) -> Run:
        """Return the run that `location` holds. Raise if it has another format version, or is of another model."""
        if record.get("format_version") != FORMAT_VERSION:
            problem = (
                f"the results in {location} have format {record.get('format_version')}, from another version of prmdb"
            )
            raise DatabaseError(self.description, problem, fix)
        run = Run(**record)
        if not self._is_same_model(run):
            raise DatabaseError(self.description, f"{location} holds the results of another model, {run.model}", fix)
        return run

    def _is_same_model(self, run: Run) -> bool:
        is_same_path = (
            is_same_file(run.model, self._model_path) or run.model_from_here == self.get_portable_model_path()
        )
        return is_same_path or self._has_model_moved(run)

    def _has_model_moved(self, run: Run) -> bool:
        return Path(run.model).name == self._model_path.name and not os.path.exists(run.model)  # noqa: PTH110  (never raises)

    def fetch_duckdb_version(self) -> str:
        return self._database.fetch_rows(build.select({"version": build.call("version")}))[0][0]


class SchemaDestination(Destination):
    """A pair of database schemas, one for the result views and one for their storage."""

    @abstractmethod
    def _list_entries(self) -> list[CatalogEntry]:
        """Return the catalog entries of the tables and views in the two schemas."""

    @abstractmethod
    def _read_run_record(self, entries: Sequence[CatalogEntry]) -> dict[str, Any]: ...

    @abstractmethod
    def _open_publisher(self, live_plan: LivePlan | None) -> AbstractContextManager[Publisher]: ...

    def publish_results(
        self,
        classes: Sequence[ClassPosterior],
        log_evidence: SqlExpr,
        run: Run,
        tables: Sequence[ResultTable] = (),
        live_plan: LivePlan | None = None,
    ) -> list[PublishedView]:
        """Atomically replace the results of the last run, and return the new views."""
        with self._open_publisher(live_plan) as publisher:
            return publisher.publish_run(classes, run.method, log_evidence, run._asdict(), tables)

    def check_replaceable(self) -> None:
        """Raise if publishing would replace a source table or, unless overwriting is enabled, anything but this model's
        run.
        """
        entries = self._list_entries()
        foreign_entries = [entry for entry in entries if entry.comment != self.schemas.marker]
        if source_entries := list(filter(self._is_source_table, foreign_entries)):
            self._raise_conflict(source_entries, f"choose another schema with {quote_option('schema')}, or move those")
        if self._overwrite:
            return
        if foreign_entries:
            self._raise_conflict(
                foreign_entries,
                f"choose another schema with {quote_option('schema')}, or add {format_option('overwrite', True)}",
            )
        self._read_last_run(entries)

    def _is_source_table(self, entry: CatalogEntry) -> bool:
        """Return whether `entry` is a table of the source database, or a view there that the model reads."""
        origins = (table.stored_relation for table in self._source.loaded_tables)
        is_read = any((origin.db, origin.name) == (entry.schema, entry.name) for origin in origins)
        return self.is_source and (entry.kind == "TABLE" or is_read)

    def _raise_conflict(self, entries: Sequence[CatalogEntry], fix: str) -> NoReturn:
        names = format_list(f"{entry.schema}.{entry.name}" for entry in entries)
        raise DatabaseError(self.description, f"the results' schemas hold what prmdb did not make there: {names}", fix)

    def fetch_last_run(self) -> tuple[Run | None, list[str]]:
        """Return this model's last run, and the names of its views that have since been dropped or replaced."""
        entries = [entry for entry in self._list_entries() if entry.comment == self.schemas.marker]
        run = self._read_last_run(entries)
        expected_views = [publish.MARGINALS_VIEW, *json.loads(run.views), publish.RUN_VIEW] if run else []
        existing_views = {entry.name for entry in entries if entry.schema.lower() == self.schemas.view_schema.lower()}
        return run, [f"{self.schemas.view_schema}.{name}" for name in expected_views if name not in existing_views]

    def _read_last_run(self, entries: list[CatalogEntry]) -> Run | None:
        """Return the recorded run, if there is one. Raise if it has another format version, or is of another model."""
        view_schema, storage_schema = self.schemas.view_schema, self.schemas.storage_schema
        if not any(
            entry.schema.lower() == storage_schema.lower() and entry.name == publish.RUN_VIEW for entry in entries
        ):
            return None
        record = self._read_run_record(entries)
        fix = (
            f"choose another schema with {quote_option('schema')}, drop {view_schema} and {storage_schema}, or run "
            f"infer with {format_option('overwrite', True)}"
        )
        return self._parse_run(record, view_schema, fix)


class ServerDestination(SchemaDestination):
    """A destination in the source database, where that is a shared server."""

    is_source = True

    def __init__(self, source: Source, model_path: Path, model_text: str, schema: str, reserved_pattern: str) -> None:
        super().__init__(source, model_path, schema, reserved_pattern)
        self._model_fingerprint = compute_digest(model_text)

    def _has_model_moved(self, run: Run) -> bool:
        # A path that does not exist here may exist on another user's machine.
        return super()._has_model_moved(run) and run.model_fingerprint == self._model_fingerprint
