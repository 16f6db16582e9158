"""Writing of a result to the target of `--out`: a file, a stream, or one table of a DuckDB file."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from prmdb.errors import QuestionError, format_list
from prmdb.output import formats
from prmdb.output.earlier_results import may_be_result
from prmdb.output.overwrite import (
    OutputFile,
    OutputTable,
    check_not_input_path,
    check_not_project_input,
    check_output_path,
    translate_write_errors,
)
from prmdb.output.result import Result, convert_to_frame, count_result_rows
from prmdb.session import Project
from prmdb.source.file_listing import is_same_file
from prmdb.source.open_source import DbArgument
from prmdb_sql import build, catalog, connect, results
from prmdb_sql.atomic_write import create_file, write_parquet
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Connection, Database
from prmdb_sql.option_names import format_option, quote_option
lazy from prmdb.output.workbook import write_workbook

TextFormatters = Mapping[str, Callable[[Result], Iterable[str]]]

FORMAT_BY_SUFFIX = {
    ".csv": "csv",
    ".json": "json",
    ".parquet": "parquet",
    ".xlsx": "xlsx",
    ".duckdb": "duckdb",
    ".ddb": "duckdb",
    ".db": "duckdb",
}
TEXT_FORMATTERS: TextFormatters = {"csv": formats.format_csv, "json": formats.format_json}


class OutputTarget(NamedTuple):
    """Where and in which format a result is written. `table_name` names a DuckDB table or a worksheet."""

    path: Path
    format: str
    table_name: str = ""
    overwrite: bool = False

    @property
    def is_stream(self) -> bool:
        """Whether text is written to a pipe, a terminal or another device, where there is no file to replace."""
        is_text = self.format in ("csv", "json", "table")
        return is_text and (self.path == Path("/dev/stdout") or self.path.is_fifo() or self.path.is_char_device())

    def check_writable(self, project: Project, *inputs: object) -> None:
        """Raise if the target cannot be written, or would replace one of `inputs` or the user's data.

        Call before computing.
        """
        if self.is_stream:
            return
        if self.format != "duckdb":
            check_not_project_input(project, self.path, *inputs)
            self._file.check_replaceable()
            return
        check_not_input_path(self.path, *inputs)
        check_output_path(project, self.path)
        if not self.table_name.strip():
            raise QuestionError(
                format_option("table"), "the name is empty", f"pass a table name, or omit {quote_option('table')}"
            )
        if self.path.exists():
            with _attach_output_file(project.table_source, self.path, write=False) as (database, catalog_name):
                table = self._get_table(catalog_name)
                table.check_not_source_table(database, project)
                table.check_replaceable(database)

    @property
    def _file(self) -> OutputFile:
        return OutputFile(self.path, self.overwrite, may_be_result)

    def _get_table(self, catalog_name: str) -> OutputTable:
        return OutputTable(self.path, build.table(self.table_name, "main", catalog_name), self.overwrite)

    def save_result(self, result: Result, db: DbArgument = None, formatters: TextFormatters = TEXT_FORMATTERS) -> str:
        """Write `result` atomically, and return a message that says where it was written.

        Args:
            db: The caller's source, which is reused if it is a connection that has the output file attached.
            formatters: The function that serializes each text format.
        """
        with translate_write_errors(format_option("out", self.path)):
            if self.format == "duckdb":
                with _attach_output_file(db, self.path, write=True) as (database, catalog_name):
                    table, rows = self._get_table(catalog_name), _register_result(database, result)
                    table.check_replaceable(database, rows)
                    results.replace_table(database, table.relation, rows)
            elif self.is_stream:
                self._write_file(result, self.path, formatters)
            else:
                with self._file.open_temp_path() as temp_path:
                    self._write_file(result, temp_path, formatters)
        description = f"the table {self.table_name} of {self.path}" if self.format == "duckdb" else self.path
        return f"Wrote {count_result_rows(result):,} rows to {description}."

    def _write_file(self, result: Result, path: Path, formatters: TextFormatters) -> None:
        if self.format == "parquet":
            with connect.open_memory_database() as database:
                write_parquet(database, _register_result(database, result), path)
        elif self.format == "xlsx":
            write_workbook(result, path, self.table_name)
        else:
            with path.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
                file.writelines(formatters[self.format](result))


def resolve_output_target(
    command: str,
    out: Path | None,
    table: str | None = None,
    overwrite: bool = False,
    format: str | None = None,
    format_by_suffix: Mapping[str, str] = FORMAT_BY_SUFFIX,
) -> OutputTarget | None:
    """Validate the options `out`, `table` and `format`, and return their target, or None if `out` is None.

    Args:
        command: The command's name, which is the default of `table`.
        format: The format that the user chose explicitly. It is required if `out` has no known suffix.
        format_by_suffix: The formats that the front end can write.
    """
    suffix_format = format_by_suffix.get(out.suffix.lower()) if out else None
    if table is not None and suffix_format != "duckdb":
        fix = f"give one, as in {format_option('out', 'results.duckdb')}"
        raise QuestionError(format_option("table"), "it names a table of a DuckDB file", fix)
    if out is None:
        return None
    if suffix_format and format and suffix_format != format:
        problem = f"it does not suit a {out.suffix} file"
        raise QuestionError(format_option("format", format), problem, f"leave out {format_option('format')}")
    if not (chosen_format := suffix_format or format):
        fix = f"end it in one of {format_list(format_by_suffix)}"
        raise QuestionError(format_option("out"), f"{out} is of no known format", fix)
    return OutputTarget(out, chosen_format, command if table is None else table, overwrite)


def _register_result(database: Database, result: Result) -> SqlExpr:
    """Register `result` with `database`, and return a SELECT of its rows."""
    if database.owned:
        # By default, DuckDB infers the type of a column of Python objects from only a sample of its rows.
        database.set_option("pandas_analyze_sample", 2**62)
    frame = convert_to_frame(result)
    rows = database.register_frame(frame)
    if {"state", "mean"} <= set(frame.columns) and frame["state"].isna().all():
        # The states of reals are all NULL, from which DuckDB would not infer a text column.
        columns: dict[str, SqlExpr] = {name: build.column(name) for name in frame.columns}
        return build.select({**columns, "state": build.cast(columns["state"], "VARCHAR")}, rows)
    return build.select({}, rows, star=True)


@contextmanager
def _attach_output_file(db: DbArgument, path: Path, write: bool) -> Iterator[tuple[Database, str]]:
    """Yield a database with `path` attached, and its catalog name there.

    A connection `db` that has it attached is reused.
    """
    if isinstance(db, Connection):
        with Database(db, owned=False) as database:
            for attachment in catalog.list_attached_databases(database):
                if is_same_file(attachment.path, path):
                    if attachment.read_only:
                        raise QuestionError(
                            format_option("out", path), "the connection is read-only", "name another file"
                        )
                    yield database, attachment.catalog
                    return
    with connect.open_memory_database() as database:
        if write and not path.exists():
            create_file(database, path.resolve())
        connect.attach_database(database, path, catalog_name := database.generate_name(), write)
        yield database, catalog_name
