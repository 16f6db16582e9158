"""`infer` stores the posteriors of equivalent rows once if a class is large, and publishes the same marginals."""

import duckdb
import pandas as pd

import prmdb
from prmdb_datasets import printers


def test_marginals_are_equal_with_and_without_shared_storage(tmp_path, set_tuning):
    printers.generate(path := tmp_path / "printers.duckdb", 3, 4, 12, 0.3, 0)
    results = []
    for min_row_count, shared_table_count in ((37, 0), (36, 1)):
        set_tuning(min_rows_for_shared_posteriors=min_row_count, min_variables_for_sql=0)
        prmdb.open(printers.MODEL, db=path).infer()
        with duckdb.connect(path, read_only=True) as connection:
            tables = connection.sql("FROM duckdb_tables() WHERE table_name LIKE '%(distinct posteriors)'").fetchall()
            assert len(tables) == shared_table_count
            results.append(connection.sql("FROM posterior.marginals ORDER BY ALL").df())
    pd.testing.assert_frame_equal(*results, rtol=1e-12)
