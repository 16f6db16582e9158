"""Detects files that are copies of one another, so that a table of many files has each row once."""

import re
from collections.abc import Mapping
from itertools import combinations
from pathlib import Path

from prmdb.errors import DataError
from prmdb.source.csv.records import TextTable
from prmdb.source.file_listing import get_stem

# What a browser or a file manager appends to a name that is taken.
_COPY_SUFFIX = re.compile(r"(( -)? copy( \d+)?)?( ?\(\d{1,3}\))?$", re.IGNORECASE)


def get_original_stem(path: Path) -> str:
    """Return the stem of `path` without a suffix such as ` (1)` or ` - Copy`."""
    return _COPY_SUFFIX.sub("", get_stem(path))


def find_copies(tables: Mapping[Path, TextTable]) -> dict[Path, Path]:
    """Map each redundant file of `tables` to the file that has its rows.

    A file is redundant beside one of the same stem and row count in a plainer format, or if its rows are the first
    rows of a file whose name differs only by its format or a copy suffix.

    Raises:
        DataError: If two such files have most rows in common, and neither contains the other.
    """
    groups: dict[tuple[Path, str], list[Path]] = {}
    for path in sorted(tables, key=lambda path: path.suffix.lower() not in (".csv", ".tsv")):
        groups.setdefault((path.parent, get_original_stem(path)), []).append(path)
    originals: dict[Path, Path] = {}
    for paths in (paths for paths in groups.values() if paths[1:]):
        rows = {path: _read_named_rows(tables[path]) for path in paths}
        for first, second in combinations(paths, 2):
            if first in originals or second in originals:
                continue
            longer, shorter = sorted((first, second), key=lambda path: -len(rows[path]))
            equal_count = sum(
                left <= right or right <= left for left, right in zip(rows[shorter], rows[longer], strict=False)
            )
            if get_stem(first) == get_stem(second) and len(rows[first]) == len(rows[second]):
                originals[second] = first
            elif all(left <= right for left, right in zip(rows[shorter], rows[longer], strict=False)):
                originals[shorter] = longer
            elif 2 * equal_count >= len(rows[shorter]):
                problem = f"it is another version of {first.name}, so a table of both would repeat rows"
                raise DataError(str(second), problem, "remove the outdated file, or move it to another directory")
    return originals


def _read_named_rows(table: TextTable) -> list[set[tuple[str, str]]]:
    """Return the non-empty cells of each row, as pairs of column name and text."""
    return [
        {(name, cell) for name, cell in zip(table.header.cells, row.cells, strict=True) if cell}
        for row in table.iter_rows()
        if row.nonempty_count
    ]
