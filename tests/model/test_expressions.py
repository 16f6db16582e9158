import random

import duckdb
import pytest
from sqlglot import exp

from prmdb.errors import ModelError, QuestionError
from prmdb.model import limits
from prmdb.model.expressions import is_aggregate, parse_expression
from prmdb.model.functions import AGGREGATES, FORBIDDEN_FUNCTIONS
from prmdb.model.spec import NameSegment
from prmdb_sql import build


def parse_text(text):
    return parse_expression(text, "here")


def render_with_columns(text):
    """Render the expression `text` as SQL, with a quoted column for each slot chain."""
    expression = parse_text(text)

    def replace_placeholder(node):
        if isinstance(node, exp.Placeholder):
            return build.column(".".join(segment.name for segment in expression.chains[node.name]))

    return build.render(build.rewrite_tree(expression.tree, replace_placeholder))


@pytest.fixture(scope="module")
def connection():
    with duckdb.connect() as connection:
        connection.execute(
            "CREATE TABLE t AS SELECT 7 a, -2 b, 2.5e0 x, true p, false q, NULL::BOOLEAN n, 'Hello' s,"
            " DATE '2024-02-29' d"
        )
        yield connection


def evaluate_sql(connection, sql):
    return connection.execute(f"SELECT v::VARCHAR, typeof(v) FROM (SELECT ({sql}) AS v FROM t)").fetchall()


@pytest.mark.parametrize(
    ("text", "chain"),
    [
        ("smart", [("smart", None)]),
        ("course . Professor.age", [("course", None), ("Professor", None), ("age", None)]),
        ("Student[jane].smart", [("Student", ("jane",)), ("smart", None)]),
        ("Team['Man City'].strength", [("Team", ("Man City",)), ("strength", None)]),
        ("Team[Man City]", [("Team", ("Man City",))]),
        ("Team['O''Neil, [2]', \"x y\", '']", [("Team", ("O'Neil, [2]", "x y", ""))]),
        ("Game[2026-01-01, 007]", [("Game", ("2026-01-01", "007"))]),
        ("Student[-1]", [("Student", ("-1",))]),
        ("Student[1_000, 1.50, null, a@b.org]", [("Student", ("1_000", "1.50", "null", "a@b.org"))]),
        ('"odd name".x', [("odd name", None), ("x", None)]),
        ("Студент[Оля].विद्या", [("Студент", ("Оля",)), ("विद्या", None)]),
        ("group.order", [("group", None), ("order", None)]),
        ("Case[1].not.null", [("Case", ("1",)), ("not", None), ("null", None)]),
    ],
)
def test_chain_becomes_one_placeholder(text, chain):
    expression = parse_text(text)
    assert isinstance(expression.tree, exp.Placeholder)
    assert expression.chains == {expression.tree.name: tuple(NameSegment(*segment_fields) for segment_fields in chain)}


def test_equal_chains_share_a_placeholder():
    expression = parse_text("a.b + c * a.b")
    assert len(expression.chains) == 2
    assert len(list(expression.tree.find_all(exp.Placeholder))) == 3


def test_keywords_parse_as_names_in_operand_position(connection):
    keywords = {word for (word,) in connection.execute("SELECT keyword_name FROM duckdb_keywords()").fetchall()}
    for word in sorted(keywords - {"not", "null", "true", "false", *FORBIDDEN_FUNCTIONS}):
        assert render_with_columns(word) == f'"{word}"'
        assert render_with_columns(f"{word} + abs({word}) * 2") == f'"{word}" + ABS("{word}") * 2'
        assert render_with_columns(f"CASE WHEN {word} THEN {word} END") == f'CASE WHEN "{word}" THEN "{word}" END'
        assert render_with_columns(f"{word} IS NULL OR {word}::INT") == f'"{word}" IS NULL OR CAST("{word}" AS INT)'


DUCKDB_EQUIVALENT_EXPRESSIONS = """
    a / b ; a // b ; -a ** 2 ; 2 ** -1 ; 2 ^ 3 ^ 2 ; a - -1 ; - -a ; a % 3 ; log(100) ; log(2, 8) ; pow(a, b)
    1_000 ; 1e3
    x::INT ; x::FLOAT ; x::DECIMAL(5, 2) + a ; x::DOUBLE PRECISION + a ; CAST(x AS INT) + a ; try_cast(s AS INT)
    [1, 2, 3][a - 5] ; [1, 2, 3][-1] ; [1, 2, 3][0] ; [1, 2, 3][b:] ; ARRAY[1, a][2] ; [1, 2]::DOUBLE[] ; (s)[2]
    MAP {'a': 1, 'Hello': 2}[s] ; {'u': a}.u ; struct_pack(u := a).u ; (a, b) = (7, -2)
    greatest(a, NULL) ; least(a, b, x) ; coalesce(n, p) ; nullif(a, 7) ; ifnull(n, q) ; IF(n, 1, 2)
    n IS TRUE ; n IS NOT FALSE ; n ISNULL ; a IS NOT DISTINCT FROM b ; a NOT IN (1, b) ; a IN [1, 7] ; a = ANY([1, 7])
    a NOT IN (1, 2) < p ; a NOT BETWEEN b AND 9 ; CASE -a WHEN -7 THEN s END ; CASE NOT p WHEN q THEN 1 END
    s LIKE 'H%' ; s NOT ILIKE 'h%' ; s LIKE 'H!%' ESCAPE '!' ; s SIMILAR TO 'H.*' ; s GLOB 'H*' ; s ~ 'ell' ; 'a\\b'
    s COLLATE nocase = 'hello' ; left(s, 2) ; substring(s FROM 2 FOR a) ; trim(BOTH 'H' FROM s) ; position('l' IN s)
    trim(TRAILING FROM s) ; d + INTERVAL 1 DAY ; d + INTERVAL (a + 1) MONTH - INTERVAL '2 years' ; d - DATE '2024-01-01'
    extract(dow FROM d) ; year(d) ; date_diff('month', d, DATE '2025-01-01') ; date_trunc('month', d)
    strftime(d, '%Y')
    d::TIMESTAMP WITH TIME ZONE ; d::TIMESTAMP AT TIME ZONE 'UTC' ; a /* seven */ + 1
"""


@pytest.mark.parametrize(
    "text", [case.strip() for case in DUCKDB_EQUIVALENT_EXPRESSIONS.strip().replace("\n", ";").split(";")]
)
def test_rendered_expression_matches_duckdb(connection, text):
    assert evaluate_sql(connection, render_with_columns(text)) == evaluate_sql(connection, text)
    tree = parse_text(text).tree
    assert not tree.find(exp.Column)
    assert not any(literal.is_number and literal.name.startswith("-") for literal in tree.find_all(exp.Literal))


def test_operator_precedence_matches_duckdb(connection):
    rng = random.Random(1)
    infixes = ["+", "-", "*", "/", "//", "%", "**", "^", "=", "<>", "<", ">=", "AND", "OR", "IS DISTINCT FROM"]
    suffixes = [" IS NULL", " IS NOT NULL", "::INT", " IN (1, 2)", " NOT IN (1, 2)", " NOT BETWEEN 1 AND 3"]

    def draw_operand():
        return rng.choice(["", "", "- ", "NOT "]) + rng.choice(["a", "b", "x", "p", "q", "n", "2"])

    compared_count = 0
    for _ in range(400):
        suffix = rng.choice([f" {rng.choice(infixes)} {draw_operand()}", rng.choice(suffixes)])
        text = f"{draw_operand()} {rng.choice(infixes)} {draw_operand()}{suffix}"
        try:
            expected = evaluate_sql(connection, text)
        except duckdb.Error:
            continue
        assert evaluate_sql(connection, render_with_columns(text)) == expected, text
        compared_count += 1
    assert compared_count > 100


@pytest.mark.parametrize("name", AGGREGATES)
def test_aggregates_parse_to_uniform_tree(name):
    tree = parse_text(f"{name.upper()}(marks.points) FILTER (WHERE NOT marks.late)").tree
    assert isinstance(tree, exp.Filter)
    assert isinstance(tree.expression, exp.Where)
    assert is_aggregate(tree.this)
    assert tree.this.this == name
    assert [type(argument) for argument in tree.this.expressions] == [exp.Placeholder]


def test_node_types_of_calls_and_tuples():
    assert parse_text("COALESCE(a, 1)").tree.this == "coalesce"
    assert isinstance(parse_text("if(a, 1, 2)").tree, exp.Case)
    assert isinstance(parse_text("(a, b)").tree, exp.Tuple)


def test_every_other_aggregate_and_volatile_function_of_duckdb_is_refused(connection):
    listed = connection.execute(
        "SELECT function_name FROM duckdb_functions()"
        " WHERE function_type IN ('aggregate', 'window') OR stability = 'VOLATILE'"
    ).fetchall()
    assert {name for (name,) in listed} - set(FORBIDDEN_FUNCTIONS) == set(AGGREGATES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" ", "empty"),
        ("least(a", "unbalanced"),
        ("a]", "unbalanced"),
        ("'open", "not closed"),
        ("a +", "syntax error"),
        ("a IN", "no values"),
        ("1e", "not a number"),
        ("a ELSE 1", "syntax error"),
        ("CASE WHEN a THEN 1 END ELSE 2", "syntax error"),
        ("{: 1}", "syntax error"),
        ("a b", "near `b`"),
        ("abs(a b)", "syntax error"),
        ("a IN ('x' 'y')", "comma"),
        ("least(a,, b)", "missing"),
        ("()", "empty parentheses"),
        ("a.", "must follow"),
        ("Student[]", "key is missing"),
        ("name.lower()", "lower(…)"),
        ("~smart", "NOT"),
        ("stddev(a.b)", "bool_and"),
        ("count(DISTINCT a.b)", "DISTINCT"),
        ("count(*)", "count(registration)"),
        ("count()", "one argument"),
        ("min(a, b)", "least"),
        ("max(a, b)", "greatest"),
        ("if(a, b)", "three"),
        ("sum(a ORDER BY b)", "clause"),
        ("abs(a) FILTER (WHERE b)", "FILTER"),
        ("sum(a) OVER ()", "window"),
        ("a IN (SELECT 1)", "query"),
        ("(SELECT * FROM t)", "query"),
        ("(FROM t)", "query"),
        ("a; b", "one expression"),
        ("a = ?", "placeholder"),
        ("$c0 + a", "placeholder"),
        (":c0 + a", "here"),
        ("random() < 0.5", "volatile"),
        ('"RANDOM"()', "volatile"),
        ("current_date - born", "clock"),
        ("unnest([1, 2])", "a single value"),
        ("'a\0'", "NUL or lone surrogate"),
        ("(" * 21 + "1" + ")" * 21, "20 deep"),
        ("+".join("a" * 5000), "150 deep"),
        ("NOT " * 5000 + "a", "deep"),
        ("1" * 100_001, "100,000"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_invalid_expression_reports_cause(text, message):
    with pytest.raises(ModelError) as caught:
        parse_text(text)
    assert caught.value.place == "here"
    assert caught.value.fix
    assert message in str(caught.value)


def test_expressions_at_the_limits_parse_and_render():
    assert (
        render_with_columns("abs(" * limits.MAX_BRACKET_DEPTH + "a" + ")" * limits.MAX_BRACKET_DEPTH).count("ABS") == 20
    )
    assert (
        render_with_columns("+".join("a" * (limits.MAX_OPERATOR_DEPTH - 2))).count("+") == limits.MAX_OPERATOR_DEPTH - 3
    )


def test_parse_expression_raises_requested_error_type():
    with pytest.raises(QuestionError):
        parse_expression("a +", "--given", QuestionError)
