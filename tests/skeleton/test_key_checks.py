"""An undeclared integer key is accepted in any order, and rejected if it is repeated or NULL anywhere."""

import duckdb
import pytest

import prmdb

# More than two of DuckDB's row groups, which hold 122,880 rows and are scanned in parallel.
ROW_COUNT = 300_000


def check_keys(tmp_path, key_sql):
    (tmp_path / "model.yaml").write_text("classes: {Part: {table: part}}")
    connection = duckdb.connect().execute(f"CREATE TABLE part AS SELECT {key_sql} AS id FROM range({ROW_COUNT}) t(n)")
    return prmdb.open(tmp_path / "model.yaml", db=connection).check()


@pytest.mark.parametrize("key_sql", ["n", "-n", f"n * 7 % {ROW_COUNT}"])
def test_unique_keys_are_accepted(tmp_path, key_sql):
    assert check_keys(tmp_path, key_sql).rows.tolist() == [ROW_COUNT]


@pytest.mark.parametrize(
    ("key_sql", "message"),
    [
        ("if(n = 122880, n - 1, n)", "122879 is repeated, in 2 rows"),
        ("if(n = 2048, n - 1, n)", "2047 is repeated, in 2 rows"),
        ("n % 245760", "0 is repeated, in 2 rows"),
        ("nullif(n, 0)", "is NULL in 1 of its rows"),
        ("nullif(n, 5000)", "is NULL in 1 of its rows"),
    ],
)
def test_repeated_or_null_key_is_an_error(tmp_path, key_sql, message):
    with pytest.raises(prmdb.PrmdbError, match=message):
        check_keys(tmp_path, key_sql)
