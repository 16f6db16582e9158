"""Rewrites decimal commas as points, where one column has numbers from sources with different conventions."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from prmdb.source.csv.formats import DECIMAL_COMMA, iter_matching_formats
from prmdb.source.csv.records import CsvRecord, TextTable


def _get_conventions(cells: Sequence[str]) -> set[str | None]:
    """Return the decimal conventions under which `cells` are numbers. None is for integers that need neither."""
    return {column_format.convention for column_format in iter_matching_formats(cells) if not column_format.is_date}


def requires_decimal_comma(cells: Sequence[str]) -> bool:
    """Return whether `cells` are numbers that are valid only with a decimal comma."""
    return _get_conventions(cells) == {DECIMAL_COMMA}


def replace_decimal_comma(cell: str) -> str:
    return cell.replace(".", "").replace(",", ".")


def unify_decimal_marks(parts: Sequence[TextTable]) -> list[TextTable]:
    """Return `parts` with decimal points only, if their separators differ, since their locales then may too."""
    if len({part.separator for part in parts}) == 1:
        return list(parts)
    return [part if part.separator == "," else _rewrite_part(part) for part in parts]


def _rewrite_part(part: TextTable) -> TextTable:
    columns = list(zip_longest(*(row.cells for row in part.iter_rows()), fillvalue=""))
    conventions = list(map(_get_conventions, columns))
    if {DECIMAL_COMMA} not in conventions:
        return part
    indices = {index for index, column in enumerate(conventions) if DECIMAL_COMMA in column}

    def rewrite_row(row: CsvRecord) -> CsvRecord:
        if row.line_number <= part.header.line_number:
            return row
        cells = [replace_decimal_comma(cell) if index in indices else cell for index, cell in enumerate(row.cells)]
        return row._replace(cells=cells)

    def iter_records() -> Iterator[CsvRecord]:
        return map(rewrite_row, part.iter_records())

    return part._replace(
        separator=",", sample=list(map(rewrite_row, part.sample)), iter_records=iter_records, path=None
    )
