"""Parsed and re-rendered SQL gives the same result as the original text does in DuckDB."""

import random

import duckdb
import pytest
from sqlglot import exp

from prmdb.errors import ModelError
from prmdb.model.expressions import parse_expression
from prmdb.model.queries import parse_query
from prmdb.skeleton.queries import check_query, substitute_tables
from prmdb_sql import build

TABLE = """
CREATE TABLE t AS FROM (VALUES
    (1, 5, true, 'ab', 2.5e0, DATE '2024-02-29', [1, 2], '{"k": 1}'),
    (2, NULL, false, 'Ab', -1.5e0, DATE '2023-01-01', [3], '{"k": [2]}'),
    (3, 7, NULL, 'b%', 0e0, DATE '2024-12-31', [], NULL),
    (4, 2, true, NULL, 4e0, NULL, NULL, '{}')
) v(id, x, y, s, r, d, l, j)
"""
SCALARS = r"""
x NOT IN (5, 2) <> y ; x NOT IN (5, 2) IS NULL ; s ^@ 'a' || 'b' ; 'a' || s ^@ 'aa' ; x IS NOT NULL = y
x IS NOT NULL IS NULL ; x NOT BETWEEN 1 AND 5 < y ; s NOT LIKE 'a%' IS NULL ; y = x IS NULL ; y IS NOT TRUE <> y
x = 5 IS DISTINCT FROM y ; x > 2 IN (true) ; x & 3 | 4 << 1 ; x + 1 << 2 ; -x ^ 2 ; 2 * x ^ 2 ; x ** 2 ** 0.5
x // 2 * 3 ; s ~ 'a' || '.' ; s ~~ 'a%' ; s !~~* 'A%' ; s ~~~ 'a*' ; s NOT SIMILAR TO 'a.' = y
s LIKE 'b!%' ESCAPE '!' ; s NOT LIKE 'b!%' ESCAPE '!' IS NULL ; l && [1] ; l || [2] @> [1] ; l <@ [1, 2, 3]
[r, 1] <-> [0, 0] ; [r, 1] <=> [1, 1] ; j ->> 'k' ; j -> 'k' ->> 0 ; j ->> '$.k' || 'z' ; r::DECIMAL ; r::FLOAT4
r::NUMERIC(4) ; x::INT1 ; x::INT8 ; r::FLOAT(40) ; s::CHAR(1) ; d::DATETIME ; d::TIMESTAMP(3) ; x::UINT16 ; s::BYTEA
d + INTERVAL '1' MONTH ; d + INTERVAL '1 mon' ; d + INTERVAL (x) DAYS ; d - INTERVAL 1 QUARTER ; 1e2 + .5 + 5.
E'a\tb' ; $$it's$$ || s ; s COLLATE nocase = 'ab' ; x NOTNULL = y ; y IS UNKNOWN ; NOT x IS NULL = y ; x IN l
x NOT IN l = y ; extract(epoch FROM d) ; overlay(s PLACING 'z' FROM 1 FOR 1) ; trim(LEADING 'a' FROM s)
substring(s FOR 1) ; (l)[1:1] ; (l)[-1] ; {'a': x}['a'] ; y = NOT y AND y ; x BETWEEN 1 AND 5 = y ; +x - -x
"""
QUERY_SCALARS = """
last(x IGNORE NULLS) OVER (ORDER BY id) ; first(x IGNORE NULLS) OVER (ORDER BY id DESC) ; ~x + 1 ; @(-x) + 1 ; x!
lag(x, 1, 0 IGNORE NULLS) OVER (ORDER BY id) ; nth_value(x, 2 RESPECT NULLS) OVER (ORDER BY id) ; s.upper().len()
sum(x) OVER (ORDER BY id ROWS BETWEEN 1 PRECEDING AND 1 FOLLOWING EXCLUDE CURRENT ROW) ; [v + 1 FOR v IN l IF v > 1]
sum(x) FILTER (y) OVER () ; list_transform(l, lambda v: v * x) ; string_agg(s ORDER BY id DESC) ; string_agg(DISTINCT y)
percentile_cont(0.25) WITHIN GROUP (ORDER BY r DESC) ; mode() WITHIN GROUP (ORDER BY y) ; arg_max(id, r, 2)
count(DISTINCT (x, y)) ; row_number(ORDER BY r) OVER () ; ceil(r) + floor(r) ; TRY(s::INT) ; x > ALL (SELECT 3)
x NOT IN (SELECT 5) <> y ; ARRAY(SELECT id FROM t ORDER BY id DESC) ; l[1:2:1] ; greatest(*COLUMNS('^(id|x)$'))
current_date > d ; ifnull(x, 0) ; nullif(x, 5) ; trim(s) ; d::TIMESTAMP AT TIME ZONE 'UTC' IS NULL ; count()
rank() OVER (ORDER BY x DESC NULLS FIRST) ; date_part(['year'], d) ; #1 + 1 ; IF(y, 1, 2) ; chr(96 + id) ; s !~ 'a.'
"""
QUERIES = """
FROM t SELECT DISTINCT ON (y) id ORDER BY y, r ; SELECT * EXCLUDE (l) REPLACE (x NOT IN (5) <> y AS y) FROM t
SELECT * RENAME (x AS z) FROM t ; SELECT * LIKE 'i%' FROM t ; SELECT total: x + 1 FROM t ; VALUES (1, 2), (3, 4)
SELECT y, count(*) FROM t GROUP BY ROLLUP (y) ; SELECT y, sum(x) FROM t GROUP BY ALL ORDER BY ALL DESC
SELECT id FROM t QUALIFY rank() OVER (ORDER BY r) = 1 ; SELECT sum(x) OVER w FROM t WINDOW w AS (ORDER BY id)
SELECT 1 UNION SELECT 2 INTERSECT SELECT 3 ; SELECT 1 AS a UNION ALL BY NAME SELECT 2 AS b
FROM t ORDER BY id LIMIT 50%
FROM t ORDER BY id OFFSET 1 ROWS FETCH FIRST 2 ROWS ONLY ; SELECT a.id, b.id FROM t a ASOF JOIN t b ON a.r > b.r
SELECT a.id FROM t a ANTI JOIN t b ON a.x = b.id ; SELECT a.id, c.id FROM t a, t b RIGHT JOIN t c ON b.x = c.id
SELECT id, v FROM t, unnest(l) u(v) ; FROM range(3) WITH ORDINALITY ; PIVOT t ON y USING sum(x::INT) GROUP BY id
WITH p AS (PIVOT t ON y USING count(*) GROUP BY s) FROM p ; UNPIVOT (SELECT id, x FROM t) ON x INTO NAME n VALUE v
FROM (SELECT id, x FROM t) PIVOT (count(*) FOR x IN (5, 7)) ; FROM t a POSITIONAL JOIN t b ; FROM (VALUES (1)) v(a)
WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c WHERE n NOT IN (3) = true) FROM c
WITH c AS MATERIALIZED (FROM t) SELECT s ^@ 'a' || 'b', [x], d + INTERVAL 1 DAY FROM c JOIN t USING (id, s, x, d)
"""


def split_cases(text):
    return [case.strip() for case in text.strip().replace("\n", ";").split(";")]


@pytest.fixture(scope="module")
def connection():
    with duckdb.connect() as connection:
        yield connection.execute(TABLE)


def fetch_result(connection, sql):
    rows = connection.execute(sql).fetchall()
    return [str(column[1]) for column in connection.description], sorted(map(repr, rows))


def render_query(text):
    tree = parse_query(text, str)
    check_query(tree, "sql", ModelError)
    return build.render(substitute_tables(tree, build.table))


def render_expression(text):
    expression = parse_expression(text, "p")

    def replace_placeholder(node):
        return build.column(expression.chains[node.name][0].name) if isinstance(node, exp.Placeholder) else None

    return f"SELECT id, {build.render(build.rewrite_tree(expression.tree, replace_placeholder))} FROM t"


@pytest.mark.parametrize(
    "sql",
    [*(f"SELECT {text} AS v FROM t" for text in split_cases(SCALARS.rstrip() + QUERY_SCALARS)), *split_cases(QUERIES)],
)
def test_query_matches_duckdb(connection, sql):
    assert fetch_result(connection, render_query(sql)) == fetch_result(connection, sql)


@pytest.mark.parametrize("text", split_cases(SCALARS))
def test_expression_matches_duckdb(connection, text):
    assert fetch_result(connection, render_expression(text)) == fetch_result(connection, f"SELECT id, ({text}) FROM t")


def test_random_operator_sequences_match_duckdb(connection):
    generator = random.Random(0)
    infixes = ["+", "*", "^", "=", "<>", "<", "AND", "OR", "||", "^@", "&", "<<", "NOT LIKE", "IS DISTINCT FROM"]
    suffixes = ["IS NULL", "IS NOT NULL", "IS NOT TRUE", "NOT IN (5, 1)", "NOT BETWEEN 1 AND 5", "::VARCHAR"]
    operands = ["x", "y", "s", "id", "NOT y", "- x"]
    compared_count = 0
    for _ in range(300):
        parts = [*generator.choices(suffixes, k=2)]
        parts += [f"{generator.choice(infixes)} {generator.choice(operands)}" for _ in range(3)]
        text = " ".join([generator.choice(operands), *generator.sample(parts, 3)])
        sql = f"SELECT id, ({text}) FROM t"
        try:
            expected = fetch_result(connection, sql)
        except duckdb.Error:
            continue
        assert fetch_result(connection, render_query(sql)) == expected, text
        try:
            rendered = render_expression(text)
        except ModelError:
            # An expression needs parentheses in `x IS NULL || s`.
            continue
        assert fetch_result(connection, rendered) == expected, text
        compared_count += 1
    assert compared_count > 30


def test_pivot_statement_with_changed_meaning_is_refused():
    with pytest.raises(ModelError, match="PIVOT"):
        parse_query("PIVOT t ON id USING bool_or(x NOT IN (5, 2) <> y)", str)
