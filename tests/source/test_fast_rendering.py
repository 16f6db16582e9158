"""The fast path of `build.render` gives the text of sqlglot's generator."""

import random

import pytest
import sqlglot

from oracle.runner import get_seeds
from prmdb_sql import build

ATOMS = ['"a"', '"t"."b ""c"""', "a", '"select"', "1", "2.5e-3", "'it''s \\ \n é'", "''", "NULL", "TRUE", "FALSE"]
FORMS = [
    *(f"{{}} {operator} {{}}" for operator in ("+", "-", "*", "/", "//", "=", "<>", "<", "<=", ">", ">=", "AND", "OR")),
    *("({})", "- {}", "(NOT {})", "({} IS NULL)", "({} IS NOT NULL)", "({} IS TRUE)", "exp({})", "ln({})", "f()"),
    *("greatest({}, {})", "least({}, {})", "my_macro({}, {})", "s.my_macro({})", "CAST({} AS INT)", "[{}][1]"),
    *("CASE WHEN {} THEN {} END", "CASE {} WHEN {} THEN {} ELSE {} END", "(SELECT {})", "sum({}) OVER ()"),
]
QUERIES = [
    'SELECT {} AS "x", {} FROM t WHERE {}',
    'WITH "c" AS (SELECT {} AS "x") SELECT DISTINCT {} FROM c JOIN (SELECT {}) AS u ON TRUE ORDER BY 1',
    "CREATE TABLE t AS (SELECT {}) UNION ALL (SELECT {} GROUP BY {}) LIMIT 1",
]


def generate_expression(rng, depth):
    if not depth:
        return rng.choice(ATOMS)
    return rng.choice(FORMS).format(*(generate_expression(rng, rng.randrange(depth)) for _ in range(4)))


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(1))
def test_rendered_text_equals_that_of_generator(seed):
    rng = random.Random(seed)
    for _ in range(200):
        text = rng.choice(QUERIES).format(*(generate_expression(rng, 3) for _ in range(3)))
        statement = sqlglot.parse_one(text, dialect="duckdb")
        assert build.render(statement) == statement.sql(dialect="duckdb"), text


def test_built_cast_and_division_equal_those_of_generator():
    ratio = build.binary(sqlglot.exp.Div, build.literal(-1.5), build.cast(build.column("a"), "DECIMAL(9, 2)"))
    query = build.select({"ratio": ratio, "other": build.try_cast(ratio, "INTEGER")})
    assert build.render(query) == query.sql(dialect="duckdb")
