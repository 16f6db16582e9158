"""File source: decides which tables a file, a workbook, a directory or a glob pattern holds, and names them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from prmdb.errors import DataError, format_list
from prmdb.source.base import Source, TableLoader
from prmdb.source.file_copies import find_copies, get_original_stem
from prmdb.source.file_listing import get_stem, get_table_name, is_dataset, is_glob, list_directory, sort_naturally
from prmdb.source.file_tables import FileReader, TablePart, are_headers_alike
from prmdb.source.notes import add_source_note
from prmdb.source.tables import SourceTable
from prmdb.source.workbooks import is_default_sheet_name, is_workbook, list_sheets

# A year, a date or a sequence number in a file name. One digit after a letter, as in the division E0, is not one.
_SERIES_NUMBER = re.compile(r"[-_. (]*(\d{2,}|(?<![^\W_])\d)\)?")


def create_file_source(reader: FileReader, path: Path) -> Source:
    """Return a source for the file, directory or glob pattern `path`."""
    tables = _TableRegistry(reader)
    if is_glob(path) or is_dataset(path):
        tables.add_table(name := get_table_name(path), partial(reader.load_dataset, name, path))
    elif not (entries := list_directory(path) if path.is_dir() else [path]):
        fix = "specify the directory of the files, a pattern such as 'DIR/*/*.csv' for one table, or a DuckDB file"
        raise DataError(str(path), "this directory has no CSV, Parquet or Excel files", fix)
    else:
        tables.add_files([entry for entry in entries if not is_workbook(entry)])
        # Workbooks come second, so that game.csv keeps its name beside the game.xlsx that it was exported from.
        for entry in filter(is_workbook, entries):
            tables.add_workbook(entry)
        if path.is_dir():
            tables.add_series(get_table_name(path))
    return Source(
        reader.database, str(path), tables.loaders, aliases=tables.aliases, path=path, unlisted=tables.unlisted
    )


class _TableRegistry:
    """Collects the tables of a file source. The first table to take a name keeps it."""

    def __init__(self, reader: FileReader) -> None:
        self.loaders: dict[str, TableLoader] = {}
        self.aliases: dict[str, str] = {}
        self.unlisted: set[str] = set()
        self._reader = reader
        self._lowercase_names: set[str] = set()
        self._whole_files: dict[Path, tuple[str, TablePart]] = {}

    def _is_free(self, name: str) -> bool:
        return name.lower() not in self._lowercase_names

    def add_table(self, name: str, loader: TableLoader, *aliases: str) -> None:
        self.loaders[name] = loader
        self._lowercase_names.add(name.lower())
        self.aliases = dict.fromkeys(aliases, name) | self.aliases

    def add_files(self, entries: Sequence[Path]) -> None:
        """Add a table for each file or dataset directory in `entries`."""
        entries_by_name: dict[str, list[Path]] = {}
        for entry in entries:
            entries_by_name.setdefault(_get_entry_name(entry).lower(), []).append(entry)
        for duplicates in entries_by_name.values():
            # A directory or an archive does not displace the plain file of the same name.
            duplicates = [entry for entry in duplicates if entry.is_file() and entry.suffix != ".gz"] or duplicates
            name = _get_entry_name(duplicates[0])
            self.add_table(name, partial(self._load_entry, name, duplicates), *(entry.name for entry in duplicates))
            if not duplicates[1:] and not duplicates[0].is_dir():
                self._whole_files[duplicates[0]] = name, TablePart(duplicates[0])

    def _load_entry(self, name: str, entries: Sequence[Path]) -> SourceTable:
        if entries[1:]:
            problem = f"{format_list(entry.name for entry in entries)} would both be the table {name}"
            raise DataError(str(entries[0].parent), problem, "rename or remove one of them")
        if entries[0].is_dir():
            return self._reader.load_dataset(name, entries[0])
        return self._reader.load_table(name, [TablePart(entries[0])])

    def add_workbook(self, path: Path) -> None:
        """Add a table for each sheet. A workbook's only sheet is also known by the file's stem."""
        try:
            is_used_by_sheet = list_sheets(path)
        except DataError:
            # The error is raised again if a model reads this table.
            if self._is_free(path.stem):
                self.add_table(path.stem, partial(self._load_entry, path.stem, [path]))
            return
        used_names = [sheet_name for sheet_name, is_used in is_used_by_sheet.items() if is_used]
        for sheet_name in is_used_by_sheet:
            names = [sheet_name, f"{path.stem}.{sheet_name}", f"{path.name}.{sheet_name}"]
            if is_only_sheet := used_names == [sheet_name]:
                names.insert(0 if is_default_sheet_name(sheet_name) else 1, path.stem)
            name, part = next(filter(self._is_free, names), names[-1]), TablePart(path, sheet_name)
            is_copy = not self._is_free(path.stem if is_only_sheet else sheet_name) and name != path.stem
            self.add_table(name, partial(self._reader.load_table, name, [part]), *names)
            if is_copy or sheet_name not in used_names:
                self.unlisted.add(name)
            elif is_only_sheet:
                self._whole_files[path] = name, part

    def add_series(self, directory_name: str) -> None:
        """Add one table for each series: files with similar columns, whose names differ only in their numbers.

        Each of those files can still be read under its own name.
        """
        series: dict[tuple[str, bool], list[Path]] = {}
        for path in sort_naturally(list(self._whole_files)):
            series.setdefault((_get_series_name(path).lower(), self._whole_files[path][1].is_parquet), []).append(path)
        for paths in series.values():
            name = _get_series_name(paths[0]) or directory_name
            member_names, parts = zip(*map(self._whole_files.__getitem__, paths), strict=True)
            if not paths[1:]:
                self.aliases.setdefault(name, member_names[0])
            elif self._is_free(name) and self._are_one_table(parts):
                self.add_table(name, partial(self._reader.load_table, name, parts))
                self.unlisted.update(member_names)
            elif member_names[0] == name and self._are_distinct_downloads(parts):
                # The first file has the table's name, so it remains readable only by its full name.
                file_name = paths[0].name
                self.add_table(file_name, self.loaders[name])
                self.add_table(name, partial(self._load_downloads, name, parts))
                self.unlisted.update([file_name, *member_names[1:]])
        if len(listed_names := self.loaders.keys() - self.unlisted) == 1:
            self.aliases.setdefault(directory_name, *listed_names)

    def _are_distinct_downloads(self, parts: Sequence[TablePart]) -> bool:
        """Return whether `parts` are named like `E0.csv` and `E0 (1).csv`, and are not versions of one file."""
        if parts[0].is_parquet or len({get_original_stem(part.path) for part in parts}) > 1:
            return False
        try:
            tables = {part.path: self._reader.open_text_table(part) for part in parts}
            samples = {path: table._replace(iter_records=table.sample.__iter__) for path, table in tables.items()}
            return len(parts) - len(find_copies(samples)) > 1 and self._are_one_table(parts)
        except DataError:
            return False

    def _load_downloads(self, name: str, parts: Sequence[TablePart]) -> SourceTable:
        file_names = [part.path.name for part in parts]
        add_source_note(f"Read {format_list(file_names, 3)} as one table, {name}.")
        return self._reader.load_table(name, parts)

    def _are_one_table(self, parts: Sequence[TablePart]) -> bool:
        headers = []
        for part in parts:
            # An unreadable file raises its error when the table is loaded.
            with suppress(DataError):
                headers.append(self._reader.read_column_names(part))
        return all(are_headers_alike([headers[0], header]) for header in headers[1:])


def _get_entry_name(entry: Path) -> str:
    return get_table_name(entry) if entry.is_dir() else get_stem(entry)


def _get_series_name(path: Path) -> str:
    return _SERIES_NUMBER.sub("", get_stem(path)).strip("-_. ")
