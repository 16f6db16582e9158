"""The destination and the format of a result."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prmdb_cli.terminal import escape_lines, print_stderr, print_stdout
lazy from prmdb.budget import require_memory
lazy from prmdb.output import formats
lazy from prmdb.output.files import OutputTarget
lazy from prmdb.output.result import Result, count_result_rows, slice_columns
lazy from prmdb.session import Project
lazy from prmdb_cli.table import format_table

MAX_PRINTED_ROWS = 250
_BYTES_PER_TABLE_CELL = 150

# Evaluated on use, so that defining `Output` does not import the library.
type _OutputTarget = OutputTarget


def _format_full_table(result: Result) -> Iterator[str]:
    byte_count = _BYTES_PER_TABLE_CELL * count_result_rows(result) * len(result.columns)
    require_memory(byte_count, "--out", f"aligning {count_result_rows(result):,} rows as a table", "write a .csv file")
    yield format_table(slice_columns(result, slice(None))) + "\n"


def _get_formatters() -> dict[str, Callable[[Result], Iterator[str]]]:
    return {"table": _format_full_table, "csv": formats.format_csv, "json": formats.format_json}


@dataclass(frozen=True)
class Output:
    """Writes a result to `target`, or to standard output if that is None. `overwrite` covers all written files."""

    format: str = "table"
    target: _OutputTarget | None = None
    overwrite: bool = False

    def check_writable(self, project: Project, *inputs: object) -> None:
        if self.target:
            self.target.check_writable(project, *inputs)

    def write(self, result: Result) -> None:
        if self.target:
            print_stderr(self.target.save_result(result, formatters=_get_formatters()))
        elif self.format == "table":
            _print_table(result)
        else:
            texts = _get_formatters()[self.format](result)
            sys.stdout.writelines(map(escape_lines, texts) if sys.stdout.isatty() else texts)
            sys.stdout.flush()
        for note in result.notes:
            print_stderr(note)


def _print_table(result: Result) -> None:
    total = count_result_rows(result)
    shown = total if total <= MAX_PRINTED_ROWS else _count_printed_rows(result)
    print_stdout(format_table(slice_columns(result, slice(shown))))
    if shown < total:
        print_stderr(f"These are the first {shown:,} of {total:,} rows. To see all, use --format csv or --out FILE.")


def _count_printed_rows(result: Result) -> int:
    """Return how many rows to print, ending between two variables or scenarios if possible."""
    names = [name for name in ("scenario", "variable") if name in result.columns]
    groups = list(zip(*(result.columns[name][: MAX_PRINTED_ROWS + 1] for name in names), strict=True))
    return (groups.index(groups[-1]) if groups else 0) or MAX_PRINTED_ROWS
