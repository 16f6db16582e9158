"""DuckDB's errors about a user's SQL are reworded."""

import pandas as pd
import pytest

import prmdb


@pytest.mark.parametrize(
    ("column_sql", "message"),
    [
        ("name / 100", "`/` is not defined for the types (VARCHAR, INTEGER)"),
        ("name > 3", "VARCHAR cannot be compared with INTEGER without a cast"),
        ("CASE WHEN id = 1 THEN name ELSE 1 END", "this CASE expression mixes the types INTEGER and VARCHAR"),
        ("lenght(name)", "there is no function lenght"),
        ("nmae", "there is no column nmae"),
        ("other.id", "there is no table other"),
        ("month(NULL)", "`month` has several meanings for the types (NULL)"),
        ("sum(id)", 'column "id" must appear in the GROUP BY clause'),
    ],
)
def test_binder_error_is_reworded(tmp_path, column_sql, message):
    (path := tmp_path / "model.yaml").write_text(f"classes:\n  S:\n    sql: SELECT id, {column_sql} AS x FROM s")
    with pytest.raises(prmdb.PrmdbError) as raised:
        prmdb.open(path, {"s": pd.DataFrame({"id": [1], "name": ["a"]})}).check()
    assert raised.value.problem.startswith(message)
