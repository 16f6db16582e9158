"""Frame source: copies each pandas frame or Arrow-compatible table of a dict into a DuckDB table on demand."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

lazy import pandas as pd
lazy import pyarrow as pa

from prmdb.errors import DataError, translate_sql_errors
from prmdb.source.base import Source, materialize_table
from prmdb.source.tables import SourceTable
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.catalog import get_columns
from prmdb_sql.database import Database
from prmdb_sql.types import format_enum_type, is_enum


def is_frame(value: object) -> bool:
    """Return whether `value` is a table that can be read repeatedly. A stream would be empty on the second call."""
    return hasattr(value, "__arrow_c_stream__") and not hasattr(value, "read_next_batch")


def create_frame_source(database: Database, frames: Mapping[str, Any]) -> Source:
    for name, frame in frames.items():
        if not isinstance(name, str) or not is_frame(frame):
            problem = f"db must map names to pandas frames, Polars frames or Arrow tables, not a {type(frame).__name__}"
            fix = "write it like db={'student': frame}, after collect() on a lazy frame or read_all() on a stream"
            raise DataError(f"db[{name!r}]", problem, fix)
    _check_unique_names("db", "frames", frames)
    # DuckDB types a column of Python objects by a sample, and would round a 1.6 that the sample missed.
    database.set_option("pandas_analyze_sample", 2**62)
    loaders = {name: partial(_load_table, database, name, frame) for name, frame in frames.items()}
    return Source(database, "the frames given", loaders)


def _check_unique_names(location: str, plural_noun: str, names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if name.lower() in seen:
            raise DataError(location, f"two {plural_noun} are named {name}", "rename one of them; names ignore case")
        seen.add(name.lower())


def _load_table(database: Database, name: str, frame: Any) -> SourceTable:
    location, fix = f"db[{name!r}]", "give its columns plain types: numbers, text, booleans or dates"
    if isinstance(frame, pd.DataFrame):
        frame = _prepare_pandas_frame(frame)
        column_names = list(map(str, frame.columns))
    else:
        try:
            frame = pa.RecordBatchReader.from_stream(frame).read_all()
        except pa.ArrowException as error:
            raise DataError(location, f"it cannot be read as an Arrow table: {error}", fix) from None
        column_names = frame.column_names
    if not column_names:
        raise DataError(location, "the frame has no columns", "give it at least a key column")
    _check_unique_names(location, "columns", column_names)
    with translate_sql_errors(location, fix, DataError):
        registered = database.register_frame(frame)
        columns = {
            column: _build_ordered_column(frame, index, column, sql_type) or _normalize_column(column, sql_type)
            for index, (column, sql_type) in enumerate(get_columns(database, registered).items())
        }
        return materialize_table(database, name, build.select(columns, registered))


def _prepare_pandas_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with its named index levels as columns, and its intervals and periods as categories of text."""
    levels = [level for level in frame.index.names if level is not None and level not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame.copy(deep=False)
    for index, dtype in enumerate(frame.dtypes):
        value_dtype = dtype.categories.dtype if isinstance(dtype, pd.CategoricalDtype) else dtype
        if isinstance(value_dtype, pd.IntervalDtype | pd.PeriodDtype):
            values = pd.Categorical(frame.iloc[:, index], ordered=getattr(dtype, "ordered", True))
            frame.isetitem(index, values.rename_categories(str))
    return frame


def _build_ordered_column(frame: Any, index: int, name: str, sql_type: str) -> SqlExpr | None:
    """Build SQL for the column at `index` as an ENUM if it has ordered text categories. Otherwise return None."""
    column = build.column(name, "t")
    if isinstance(frame, pd.DataFrame):
        return column if getattr(frame.dtypes.iloc[index], "ordered", False) and is_enum(sql_type) else None
    if sql_type != "VARCHAR" or not getattr(frame.schema.types[index], "ordered", False):
        return None
    labels = dict.fromkeys(label for chunk in frame.column(index).chunks for label in chunk.dictionary.to_pylist())
    return build.cast(column, format_enum_type([label for label in labels if label is not None])) if labels else None


def _normalize_column(name: str, sql_type: str) -> SqlExpr:
    """Build SQL for the column `name`, with NaN converted to NULL, and ENUM and untyped columns cast to VARCHAR."""
    column = build.column(name, "t")
    if sql_type in ("FLOAT", "DOUBLE"):
        return build.call("nullif", column, build.literal(math.nan))
    return build.cast(column, "VARCHAR") if sql_type.startswith(("ENUM", '"NULL"')) else column
