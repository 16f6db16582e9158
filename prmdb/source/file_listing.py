"""Finds the files that a path or a glob pattern refers to. No file is opened."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from prmdb.errors import DataError
from prmdb.source.text_files import strip_gzip_suffix
from prmdb.source.workbooks import WORKBOOK_SUFFIXES

TABLE_FILE_SUFFIXES = (".csv", ".tsv", ".parquet", *WORKBOOK_SUFFIXES)
# These are tables only when they are named explicitly, since in a directory they are usually prose.
_EXPLICIT_SUFFIXES = (".txt", ".tab", ".psv")
_WILDCARD = re.compile(r"[*?]|\[.+\]")
_PARTITION_NAME = re.compile(r"([^=]+)=(.*)")
_PART_FILE_NAME = re.compile(r"part[-.]\d")
_NULL_PARTITION_VALUES = ("__HIVE_DEFAULT_PARTITION__", "NULL", "")


def is_same_file(first: object, second: object) -> bool:
    if not isinstance(first, str | os.PathLike) or not isinstance(second, str | os.PathLike):
        return False
    try:
        return Path(first).expanduser().samefile(Path(second).expanduser())
    except OSError:
        return False


def get_format_suffix(path: Path) -> str:
    return strip_gzip_suffix(path).suffix.lower()


def get_stem(path: Path) -> str:
    return strip_gzip_suffix(path).stem


def is_table_file(path: Path) -> bool:
    return get_format_suffix(path) in (*TABLE_FILE_SUFFIXES, *_EXPLICIT_SUFFIXES) and not path.is_dir()


def is_glob(path: Path) -> bool:
    """Return whether `path` is a pattern. A path that exists is literal, whatever its characters."""
    return not os.path.lexists(path) and _WILDCARD.search(str(_split_glob(path)[1])) is not None


def _split_glob(pattern: Path) -> tuple[Path, Path]:
    """Return the deepest directory of `pattern` that exists, and the rest of the pattern."""
    root = next(filter(os.path.isdir, pattern.parents), Path())
    return root, pattern.relative_to(root)


def get_table_name(path: Path) -> str:
    """Return the name of the table that all the files of the directory or glob `path` form."""
    if is_glob(path):
        if prefix := _WILDCARD.split(get_stem(path))[0].rstrip("-_. ("):
            return prefix
        path = _split_glob(path)[0]
    directory = Path(os.path.abspath(path))  # noqa: PTH100  (a symlink keeps its own name)
    return get_stem(directory) if get_format_suffix(directory) in TABLE_FILE_SUFFIXES else directory.name


def _is_hidden(name: str) -> bool:
    """Editors and file managers leave auxiliary files such as `._game.csv` and `~$game.xlsx`."""
    return name.startswith((".", "~$"))


def sort_naturally(paths: list[Path]) -> list[Path]:
    """Sort `paths` so that part 2 precedes part 10, and `a.csv` precedes `a (1).csv`."""

    def get_sort_key(path: Path) -> tuple[str, Path]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path.parent / get_stem(path))), path

    return sorted(paths, key=get_sort_key)


def list_directory(directory: Path) -> list[Path]:
    """Return the table files of `directory`, and its subdirectories that are datasets."""
    if not os.access(directory, os.R_OK | os.X_OK):
        raise DataError(str(directory), "the directory cannot be read", "check its permissions")
    entries = (entry for entry in directory.iterdir() if not _is_hidden(entry.name))
    return sorted(entry for entry in entries if (is_dataset(entry) if entry.is_dir() else _has_table_suffix(entry)))


def _has_table_suffix(path: Path) -> bool:
    return get_format_suffix(path) in TABLE_FILE_SUFFIXES


def is_dataset(path: Path) -> bool:
    """Return whether `path` is a directory that holds one table, as Hive partitions or as part files like Spark's."""
    if not path.is_dir() or not os.access(path, os.R_OK | os.X_OK):
        return False
    entries = [entry for entry in path.iterdir() if not _is_hidden(entry.name)]
    files = [entry.name for entry in entries if _has_table_suffix(entry) and not entry.name.startswith("_")]
    if _has_table_suffix(path) or (files and all(map(_PART_FILE_NAME.match, files))):
        return True
    return not files and any(_PARTITION_NAME.fullmatch(entry.name) and entry.is_dir() for entry in entries)


def list_parts(path: Path) -> dict[Path, dict[str, str | None]]:
    """Return each file of the dataset or glob `path`, in order, with the values of its Hive partition columns."""
    root, pattern = _split_glob(path) if is_glob(path) else (path, Path("**/*"))
    partitions = {}
    for file in sort_naturally(list(root.glob(str(pattern)))):
        names = file.relative_to(root).parts
        is_auxiliary = any(_is_hidden(name) or (name.startswith("_") and "=" not in name) for name in names)
        is_table = _has_table_suffix(file) or (file.suffix == pattern.suffix and is_table_file(file))
        if is_table and file.is_file() and not is_auxiliary:
            matches = filter(None, map(_PARTITION_NAME.fullmatch, names[:-1]))
            partitions[file] = {
                unquote(match[1]): None if match[2] in _NULL_PARTITION_VALUES else unquote(match[2])
                for match in matches
            }
    return partitions


def list_source_files(path: Path) -> list[Path]:
    """Return every file from which the source `path` may read a table."""
    if is_glob(path) or is_dataset(path):
        return list(list_parts(path))
    return [file for entry in list_directory(path) for file in list_source_files(entry)] if path.is_dir() else [path]


def would_join_table(path: Path, new_file: Path) -> bool:
    """Return whether the source `path` would read `new_file`, once written, as rows of a table of many files."""
    new_file = new_file.resolve()
    if not is_table_file(new_file) or _is_hidden(new_file.name):
        return False
    if is_glob(path):
        root, pattern = _split_glob(path)
        return new_file.is_relative_to(root.resolve()) and new_file.relative_to(root.resolve()).full_match(pattern)
    directories = [path] if is_dataset(path) else filter(Path.is_dir, list_directory(path)) if path.is_dir() else []
    return _has_table_suffix(new_file) and any(new_file.is_relative_to(entry.resolve()) for entry in directories)
