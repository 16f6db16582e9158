"""Calls of the DuckDB table functions that scan Parquet and CSV files."""

import glob
from collections.abc import Sequence
from pathlib import Path

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr


def _build_scan(function: str, paths: Sequence[Path], **options: SqlExpr) -> exp.Table:
    # DuckDB treats a path as a glob pattern, and a directory named `a=1` as a Hive partition column.
    options["hive_partitioning"] = build.literal(False)
    named_arguments = [exp.PropertyEQ(this=exp.Var(this=name), expression=value) for name, value in options.items()]
    patterns = build.array(build.literal(glob.escape(str(path.resolve()))) for path in paths)
    return exp.Table(this=build.call(function, patterns, *named_arguments))


def build_parquet_scan(paths: Sequence[Path]) -> exp.Table:
    """Build a scan of the files `paths`, in order, with their columns matched by name."""
    return _build_scan("read_parquet", paths, union_by_name=build.literal(len(paths) > 1))


def build_csv_scan(
    path: Path, separator: str, columns: Sequence[str], *, parallel: bool, has_large_buffers: bool
) -> exp.Table:
    """Build a scan of the rows after the header, with every column as VARCHAR.

    Auto-detection is disabled, because it can drop rows and round values.
    """
    column_types = [
        exp.PropertyEQ(this=build.identifier(name), expression=build.literal("VARCHAR")) for name in columns
    ]
    # Each thread reads one buffer at a time, and the default is so large that a single thread would read most files.
    buffer_size = 2**24 if has_large_buffers else min(max(path.stat().st_size // 8, 2**18), 2**23)
    options: dict[str, build.Scalar] = {"auto_detect": False, "header": True, "strict_mode": True}
    options |= {"delim": separator, "quote": '"', "escape": '"', "comment": "", "allow_quoted_nulls": False}
    options |= {"parallel": parallel, "buffer_size": buffer_size, "max_line_size": buffer_size // 2}
    if columns[1:]:
        # DuckDB would ignore an extra cell that equals `nullstr`. With this value, such a row is an error.
        options["nullstr"] = "\uffff"
    literals = {name: build.literal(value) for name, value in options.items()}
    return _build_scan("read_csv", [path], columns=build.call("struct_pack", *column_types), **literals)
