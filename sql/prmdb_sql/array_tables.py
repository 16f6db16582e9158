"""Creating a persistent table from NumPy arrays."""

from collections.abc import Mapping

import numpy as np
from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.database import Database


def create_table_from_arrays(database: Database, name: str, columns: Mapping[str, np.ndarray]) -> None:
    """Create the table `name` with one column for each array in `columns`.

    An object array holds strings and None. It is cast to VARCHAR, because DuckDB would infer its type from its non-NULL
    values, and there may be none.
    """
    arrays = {f"c{index}": array for index, array in enumerate(columns.values())}
    typed_columns = {
        label: build.cast(build.column(key), "VARCHAR") if array.dtype == object else build.column(key)
        for label, (key, array) in zip(columns, arrays.items(), strict=True)
    }
    with database.temp_table_scope():
        rows = build.select(typed_columns, database.register_arrays(arrays))
        database.execute(exp.Create(this=build.table(name), kind="TABLE", expression=rows))
