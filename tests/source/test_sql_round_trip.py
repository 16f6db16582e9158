"""User SQL keeps its DuckDB semantics after a round trip through sqlglot."""

import duckdb
import pytest

from prmdb.errors import ModelError
from prmdb.model.expressions import parse_expression
from prmdb.model.queries import parse_query
from prmdb.skeleton.queries import check_query, substitute_tables
from prmdb_sql import build

TABLE = """
    CREATE TABLE t AS FROM (VALUES (1, 7, [4, 5], [6, 7], 3), (2, NULL, [8, 9], [], 4), (3, 9, [], [1, 2], 5))
    AS v(id, n, "array", list, "interval")
"""
COLUMNS = [
    "ARRAY(SELECT id FROM t ORDER BY id DESC)[1], ARRAY(FROM t SELECT id ORDER BY id)[2:3], ARRAY[1, id][2]",
    '"array"[2], t.array[2], list[2], "list"[1:1], (SELECT list(id ORDER BY id)[2] FROM t)',
    "last_value(n IGNORE NULLS) OVER (ORDER BY id), lag(n, 1, 0 IGNORE NULLS) OVER (ORDER BY id)",
    "(SELECT percentile_cont(0.25) WITHIN GROUP (ORDER BY id DESC) FROM t)",
    "coalesce(*COLUMNS(['n', 'id'])), id * COLUMNS('^n$')",
    "interval + 1, interval - 1 AS day, INTERVAL '1 mon', INTERVAL '1.5 hours', INTERVAL 2 DAY",
]


def round_trip_sql(text):
    check_query(query := parse_query(text, str), "sql", ModelError)
    return build.render(substitute_tables(query, build.table))


@pytest.mark.parametrize("columns", COLUMNS)
def test_round_trip_preserves_query_result(columns):
    text = f"SELECT {columns} FROM t ORDER BY id"
    with duckdb.connect() as connection:
        connection.execute(TABLE)
        assert connection.sql(round_trip_sql(text)).fetchall() == connection.sql(text).fetchall()


def test_an_expression_keeps_the_unit_of_an_interval():
    tree = parse_expression("DATE '2021-01-31' + INTERVAL '1 mon' = DATE '2021-02-28'", "p").tree
    assert duckdb.sql(f"SELECT {build.render(tree)}").fetchall() == [(True,)]


@pytest.mark.parametrize(
    ("columns", "problem"),
    [("ARRAY(FROM read_csv('a.csv'))[1]", "not read_csv")],
)
def test_lossy_or_disallowed_sql_is_refused(columns, problem):
    with pytest.raises(ModelError, match=problem):
        round_trip_sql(f"SELECT {columns} FROM t")
