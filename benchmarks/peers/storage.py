"""DuckDB input and output for the peers."""

from collections.abc import Mapping
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd


def read_columns(db: Path, query: str) -> dict[str, np.ndarray]:
    with duckdb.connect(db, read_only=True) as connection:
        return {name: np.asarray(column) for name, column in connection.execute(query).fetchnumpy().items()}


def store_marginals(path: Path, probabilities: Mapping[str, np.ndarray]) -> None:
    """Write each array of `probabilities` as a table with a column per state."""
    with duckdb.connect(path) as connection:
        for index, array in enumerate(probabilities.values()):
            connection.from_df(pd.DataFrame(array).rename(columns=str)).create(f"answers_{index}")
