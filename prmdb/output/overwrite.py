"""The rule for replacing an existing output, for every command that writes.

An output is replaced if it matches the checksum recorded when it was written, or if the new output is identical to it.
Anything else needs `--overwrite`. An input is never replaced.
"""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, NoReturn

from sqlglot import exp

from prmdb.errors import QuestionError, format_list
from prmdb.output.checksum_footer import ChecksumFooter
from prmdb.output.model_dependencies import may_read_through_definitions
from prmdb.session import Project, list_table_names
from prmdb.source.file_listing import is_same_file, list_source_files, would_join_table
from prmdb.source.open_source import DbArgument, is_spark
from prmdb_sql import build, catalog, results
from prmdb_sql.address import is_postgres_address
from prmdb_sql.atomic_write import write_atomically
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Connection, Database
from prmdb_sql.option_names import format_option, quote_option

_CHECKSUM_SUFFIX = ".prmdb"


def refuse_replacement(location: str, output_name: object, keyword: str = "out") -> NoReturn:
    problem = f"this would replace {output_name}, which prmdb did not write, or cannot verify as an unedited output"
    raise QuestionError(
        location,
        problem,
        f"choose another name with {quote_option(keyword)}, or replace it with {format_option('overwrite', True)}",
    )


def compute_file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class OutputFile(NamedTuple):
    """A file whose checksum is stored beside it, in the hidden file `.NAME.prmdb`.

    Attributes:
        may_be_output: Whether a file with no stored checksum has the layout of an output. Only such a file is compared
            with the new output; any other is refused before the work starts.
        compute_checksum: Hashes a file's content.
    """

    path: Path
    overwrite: bool
    may_be_output: Callable[[Path], bool]
    compute_checksum: Callable[[Path], str] = compute_file_checksum

    @property
    def _checksum_path(self) -> Path:
        target = self.path.resolve()
        return target.with_name(f".{target.name}{_CHECKSUM_SUFFIX}")

    def check_replaceable(self, new_checksum: str | None = None) -> None:
        """Raise unless the file may be replaced. `new_checksum` is None until the new output has been computed."""
        with translate_write_errors(location := format_option("out", self.path)):
            if self.overwrite or not self.path.exists() or not self.path.stat().st_size:
                return
            if self._checksum_path.is_file():
                checksums = [self._checksum_path.read_text(errors="replace").strip(), new_checksum]
                is_replaceable = self.compute_checksum(self.path) in checksums
            elif new_checksum is None:
                is_replaceable = self.may_be_output(self.path)
            else:
                is_replaceable = self.compute_checksum(self.path) == new_checksum
        if not is_replaceable:
            refuse_replacement(location, self.path)

    @contextmanager
    def open_temp_path(self) -> Iterator[Path]:
        """Yield a temporary path that atomically replaces the file if the block succeeds."""
        with translate_write_errors(format_option("out", self.path)):
            with write_atomically(self.path) as temp_path:
                yield temp_path
                # The file may have been edited during the work.
                self.check_replaceable(checksum := self.compute_checksum(temp_path))
                self._checksum_path.unlink(missing_ok=True)
            self._checksum_path.write_text(f"{checksum}\n")


def check_footer_files_replaceable(footer: ChecksumFooter, location: str, overwrite: bool) -> None:
    """Raise unless the files that the checksum `footer` covers may be replaced."""
    paths = [path for path in (footer.path, *footer.companion_paths) if os.path.lexists(path)]
    if irregular_paths := [path for path in paths if not path.is_file()]:
        raise QuestionError(
            location, f"{format_list(irregular_paths)} is not a regular file", f"choose another {quote_option('out')}"
        )
    if overwrite or not any(path.stat().st_size for path in paths):
        return
    if not all(os.access(path, os.R_OK) for path in paths) or not footer.matches_files():
        refuse_replacement(location, format_list(paths))


class OutputTable(NamedTuple):
    """A table of the DuckDB file `path`, whose checksum is stored in its comment."""

    path: Path
    relation: exp.Table
    overwrite: bool

    def check_not_source_table(self, database: Database, project: Project) -> None:
        """Raise if the file is a source, and the table is one that the model reads or that prmdb did not create."""
        entry = results.find_entry(database, self.relation)
        if entry is None or not any(is_same_file(self.path, file) for file in _list_source_files(project)):
            return
        is_read = entry.name.lower() in {
            name.lower().rpartition("main.")[2] for name in list_table_names(project.model)
        }
        is_read = is_read or may_read_through_definitions(database, project.model.text, entry.name)
        if is_read or not (entry.comment or "").startswith(results.RESULT_MARKER):
            problem = f"{entry.name} is a source table, which is never replaced"
            raise QuestionError(
                format_option("out", self.path), problem, f"choose another name with {quote_option('table')}"
            )

    def check_replaceable(self, database: Database, new_rows: SqlExpr | None = None) -> None:
        """Raise unless the table may be replaced. `new_rows` is None until the new output has been computed."""
        if self.overwrite or (entry := results.find_entry(database, self.relation)) is None:
            return
        if entry.kind == "TABLE" and (entry.comment or "").startswith(results.RESULT_MARKER):
            comment = results.compute_comment(database, entry.relation)
            if entry.comment == comment or (entry.comment == results.RESULT_MARKER and new_rows is None):
                return
            if new_rows is not None:
                with database.temp_table_scope():
                    temp_table = build.table(database.materialize_query(new_rows).name, "main", catalog.TEMP_CATALOG)
                    if results.compute_comment(database, temp_table) == comment:
                        return
        refuse_replacement(format_option("out", self.path), f"the table {entry.name}", "table")


@contextmanager
def translate_write_errors(location: str) -> Iterator[None]:
    """Re-raise an `OSError` as a `QuestionError` at `location`."""
    try:
        yield
    except OSError as error:
        raise QuestionError(location, str(error.strerror), "choose a writable path") from None


def check_parent_directory(path: Path) -> None:
    if not path.resolve().parent.is_dir():
        raise QuestionError(
            format_option("out", path), "there is no such directory", f"create {path.resolve().parent} first"
        )


def check_output_path(project: Project, path: Path) -> None:
    """Raise unless `path` can be a regular file other than the model."""
    location = format_option("out", path)
    check_parent_directory(path)
    if path.exists() and not path.is_file():
        raise QuestionError(location, "this is not a regular file", "name a file")
    if is_same_file(path, project.model.path):
        raise QuestionError(location, "this would overwrite the model", "name another file")


def check_not_project_input(project: Project, path: Path, *inputs: object) -> None:
    """Raise if replacing the whole file `path` would replace the model, a source, or one of the paths in `inputs`."""
    check_not_input_path(path, *inputs)
    check_output_path(project, path)
    check_not_source_file(path, project.db, project.model.database)


def check_not_input_path(path: Path, *inputs: object) -> None:
    """Raise if `path` is the same file as one of `inputs`."""
    if any(is_same_file(input_path, path) for input_path in inputs):
        raise QuestionError(format_option("out", path), "this would overwrite an input", "name another file")


def check_not_source_file(path: Path, *sources: DbArgument) -> None:
    """Raise if `path` is one of the files that hold the tables of `sources`."""
    if any(is_same_file(path, file) for source in sources for file in _list_files(source)):
        problem = "this would overwrite a source of tables"
        raise QuestionError(format_option("out", path), problem, "name a file that is not a source of tables")
    if any(would_join_table(source_path, path) for source_path in filter(None, map(_get_source_path, sources))):
        problem = "this file would be read as rows of a source table"
        raise QuestionError(format_option("out", path), problem, "write it to another directory")


def _list_source_files(project: Project) -> list[Path]:
    return [*_list_files(project.db), *_list_files(project.model.database)]


def _list_files(source: DbArgument) -> list[Path]:
    if isinstance(source, Connection):
        with Database(source, owned=False) as database:
            return [attached.path for attached in catalog.list_attached_databases(database) if attached.path]
    return list_source_files(path) if (path := _get_source_path(source)) else []


def _get_source_path(source: DbArgument) -> Path | None:
    if not isinstance(source, str | os.PathLike) or is_postgres_address(source) or is_spark(source):
        return None
    return Path(source).expanduser()
