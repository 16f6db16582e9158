"""The tabular result of a command.

It is independent of pandas and of the terminal: the API converts it to a frame and the CLI prints it, so neither
imports the other's dependencies.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd


class Result(NamedTuple):
    """Columns of equal length, in which None or NaN is NULL, and notes for the user."""

    columns: Mapping[str, list[Any] | np.ndarray]
    notes: tuple[str, ...] = ()


def count_result_rows(result: Result) -> int:
    return max(map(len, result.columns.values()), default=0)


def slice_columns(result: Result, rows: slice) -> dict[str, list[Any]]:
    """Return the slice `rows` of each column, as a list of Python values with None for NULL."""
    columns = {name: np.asarray(column[rows], dtype=object) for name, column in result.columns.items()}
    return {name: np.where(column == column, column, np.array(None)).tolist() for name, column in columns.items()}


def convert_to_frame(result: Result) -> pd.DataFrame:
    """Return `result` as a pandas frame, with its notes in `attrs["notes"]`."""

    def convert_column(values: Any) -> Any:
        """Give integers and booleans with NULLs a nullable dtype, since pandas would use floats or objects."""
        has_nulls = isinstance(values, list) and None in values
        needs_nullable_dtype = has_nulls and pd.api.types.infer_dtype(values, skipna=True) in ("integer", "boolean")
        return pd.Series(values, dtype=object).convert_dtypes() if needs_nullable_dtype else values

    frame = pd.DataFrame({name: convert_column(values) for name, values in result.columns.items()})
    frame.attrs["notes"] = list(result.notes)
    return frame
