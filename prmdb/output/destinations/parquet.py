"""Publishes results as a directory of Parquet files, which no reader locks."""

import os
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from prmdb.errors import QuestionError, format_list
from prmdb.model.spec import ModelSpec
from prmdb.output.destinations.base import DEFAULT_SCHEMA, Destination, Run
from prmdb.output.overwrite import (
    check_not_input_path,
    check_not_source_file,
    check_parent_directory,
    compute_file_checksum,
    refuse_replacement,
    translate_write_errors,
)
from prmdb.source.base import Source
from prmdb.source.file_listing import is_same_file
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.file_set import FileSet
from prmdb_sql.files import build_parquet_scan
from prmdb_sql.option_names import format_option, quote_option
from prmdb_sql.parquet_publish import ParquetPublisher, ParquetSchemas, get_file_name
from prmdb_sql.posterior import ClassPosterior, LivePlan
from prmdb_sql.publish import MARGINALS_VIEW, RUN_VIEW, PublishedView
from prmdb_sql.result_tables import ResultTable


class ParquetDestination(Destination):
    """Publishes in `directory`. The files there that are not results of `model` stay as they are."""

    is_source = False

    def __init__(self, source: Source, model: ModelSpec, directory: Path, schema: str) -> None:
        self._location = format_option("out", directory)
        if schema != DEFAULT_SCHEMA:
            fix = f"leave out {quote_option('schema')}, and give each set of results a directory of its own"
            raise QuestionError(format_option("schema"), f"the directory {directory} has no schemas", fix)
        super().__init__(source, model.identity_path, schema, reserved_pattern="")
        self.schemas, self.description = ParquetSchemas("", schema), str(directory)
        self._directory, self._files = directory, FileSet(directory, compute_file_checksum)
        self._source_paths = [path for path in (source.path, model.database) if path]

    def get_portable_model_path(self) -> str:
        """Return the model's path relative to the directory, which is unchanged when both move together."""
        return Path(os.path.relpath(self._model_path, self._directory.resolve())).as_posix()

    def check_replaceable(self) -> None:
        check_parent_directory(self._directory)
        if any(is_same_file(self._directory, path) for path in self._source_paths):
            raise QuestionError(self._location, "the files would become tables of the source", "name another directory")
        with translate_write_errors(self._location):
            self._check_files([MARGINALS_VIEW, RUN_VIEW])

    def _check_files(self, view_names: Iterable[str]) -> None:
        """Raise unless the files of `view_names` may be written, and those of the last run removed."""
        unedited_names = self._files.list_unedited_names()
        names = {*map(get_file_name, view_names), *self._files.list_linked_names(), *unedited_names}
        for path in (paths := [self._directory / name for name in sorted(names)]):
            check_not_input_path(path, self._model_path)
            check_not_source_file(path, *self._source_paths)
            if path.exists() and not path.is_file():
                raise QuestionError(self._location, f"{path} is not a regular file", "name another directory")
        if self._overwrite:
            return
        if foreign_paths := [
            path for path in paths if path.name not in unedited_names and path.exists() and path.stat().st_size
        ]:
            refuse_replacement(self._location, format_list(foreign_paths))
        self._read_run(unedited_names)

    def _read_run(self, unedited_names: Sequence[str]) -> Run | None:
        """Return the recorded run, if there is one. Raise if it has another format version, or is of another model."""
        if get_file_name(RUN_VIEW) not in unedited_names:
            return None
        scan = build_parquet_scan([self._directory / get_file_name(RUN_VIEW)])
        columns = {name: build.column(name) for name in Run._fields}
        (values,) = self._source.database.fetch_rows(build.select(columns, scan))
        record: dict[str, Any] = dict(zip(columns, values, strict=True))
        fix = f"choose another directory with {quote_option('out')}, or add {format_option('overwrite', True)}"
        return self._parse_run(record | {"created_at": str(record["created_at"])}, "the directory", fix)

    def fetch_last_run(self) -> tuple[Run | None, list[str]]:
        with translate_write_errors(self._location):
            unedited_names = self._files.list_unedited_names()
            run = self._read_run(unedited_names)
            return run, [name for name in sorted(self._files.read_checksums()) if name not in unedited_names]

    def publish_results(
        self,
        classes: Sequence[ClassPosterior],
        log_evidence: SqlExpr,
        run: Run,
        tables: Sequence[ResultTable] = (),
        live_plan: LivePlan | None = None,
    ) -> list[PublishedView]:
        with translate_write_errors(self._location), self._files.open_version() as version:
            publisher = ParquetPublisher(self._source.database, self.schemas, version)
            views = publisher.publish_run(classes, run.method, log_evidence, run._asdict(), tables)
            # The directory may have changed during the run.
            self._check_files(view.name for view in views)
        return views

    def format_view_name(self, name: str) -> str:
        return get_file_name(name)

    def describe_results(self) -> str:
        return f"the directory {self.description}"

    def format_read_command(self) -> str:
        path = build.render(build.literal(str(self._directory / get_file_name(MARGINALS_VIEW))))
        return f"duckdb -c {shlex.quote(f'FROM {path} LIMIT 20')}"
