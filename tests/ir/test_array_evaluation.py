"""The NumPy evaluator must give DuckDB's values and types, or decline."""

import math
import random
from decimal import Decimal

import numpy as np
import pytest
import sqlglot
from sqlglot import exp

from oracle.runner import get_seeds
from prmdb.ir.array_evaluation import encode_numbers, evaluate_in_arrays
from prmdb.ir.templates import DiscreteDomain
from prmdb.model.expressions import parse_expression
from prmdb.skeleton.rows import make_symbol
from prmdb_sql import build
from prmdb_sql.collations import CollatedVarchar
from prmdb_sql.connect import open_memory_database

ROW_COUNT = 24
DOMAINS = {
    "flag": DiscreteDomain((False, True), "BOOLEAN"),
    "other_flag": DiscreteDomain((False, True, None), "BOOLEAN"),
    "small": DiscreteDomain((-3, 0, 1, 2, 7), "INTEGER"),
    "size": DiscreteDomain((1, 2, 3, 40000), "BIGINT"),
    "large": DiscreteDomain((-(2**31) + 1, 2**31 - 1), "INTEGER"),
    "price": DiscreteDomain((Decimal("-0.25"), Decimal("0.1"), 0.3, 2), "DECIMAL(4,2)"),
    "ratio": DiscreteDomain((-1.5, 0.1, 0.1 + 0.2, 0.3, 2.0, 1e-9), "DOUBLE"),
    "grade": DiscreteDomain(("", "1", "A", "a", "it's"), "VARCHAR"),
}
NUMBERS = ["0", "1", "2", "3", "100000", "0.1", "0.3", "0.30", ".5", "2.", "0.999999", "0.123456789012", "1e-1", "3e0"]
LEAVES = {
    "boolean": ["flag", "other_flag", "true", "false"],
    "number": ["small", "size", "large", "price", "ratio"] * 3 + NUMBERS,
    "text": ["grade", "grade", "'A'", "'1'", "'it''s'", "'b'"],
}
# A field is the kind of an operand: `same` is the kind of the result, and `any` is one kind throughout the form.
COMMON_FORMS = [
    "CASE WHEN {boolean} THEN {same} END",
    "CASE WHEN {boolean} THEN {same} WHEN {boolean} THEN {same} ELSE {same} END",
    "CASE {any} WHEN {any} THEN {same} WHEN {any} THEN {same} ELSE {same} END",
    "CASE WHEN {boolean} AND {boolean} AND {boolean} THEN error('invalid') ELSE {same} END",
    "coalesce({same}, {same})",
]
FORMS = {
    "boolean": [
        *("{boolean} AND {boolean}", "{boolean} OR {boolean}", "NOT {boolean}", "CAST({any} AS BOOLEAN)"),
        *(f"{{any}} {operator} {{any}}" for operator in ("=", "<>", "<", "<=", ">", ">=")),
        *("{any} IS NULL", "{any} IS NOT NULL", "{boolean} IS TRUE", "{any} IN ({any}, {any})", "{any} NOT IN ({any})"),
        *("{any} IS DISTINCT FROM {any}", "{any} IS NOT DISTINCT FROM {any}"),
    ],
    "number": [
        *(f"{{number}} {operator} {{number}}" for operator in "+-*/+-*"),
        *("-{number}", "abs({number})", "floor({number})", "greatest({number}, {number})", "least({number}, {number})"),
        *("CAST({any} AS DOUBLE)", "CAST({any} AS BIGINT)", "CAST({boolean} AS INTEGER)"),
    ],
    "text": ["CAST({any} AS VARCHAR)"],
}


def generate_expression(rng, kind, depth):
    """Return random SQL whose value is mostly of `kind`. A few operands are NULL, or of another kind."""
    if rng.random() < 0.04:
        return "NULL"
    kind = rng.choice(list(LEAVES)) if rng.random() < 0.02 else kind
    if not depth or rng.random() < 0.15:
        return rng.choice(LEAVES[kind])
    kinds = {"same": kind, "any": rng.choice([*LEAVES, "number"])}
    pieces = rng.choice(FORMS[kind] + COMMON_FORMS).replace("}", "{").split("{")
    pieces[1::2] = [f"({generate_expression(rng, kinds.get(field, field), depth - 1)})" for field in pieces[1::2]]
    return "".join(pieces)


def parse_model_expression(text):
    """Parse `text` as a model's expression is parsed. Only the compiler can call error()."""
    if "error(" in text:
        return parse_template(text)
    parsed = parse_expression(text, "test")
    return build.rewrite_tree(
        parsed.tree,
        lambda node: make_symbol(parsed.chains[node.name][0].name) if isinstance(node, exp.Placeholder) else None,
    )


def parse_template(text):
    """Parse `text` as the compiler's own SQL is parsed, where functions have node types."""
    tree = sqlglot.parse_one(text, dialect="duckdb")
    return build.rewrite_tree(tree, lambda node: make_symbol(node.name) if isinstance(node, exp.Column) else None)


@pytest.fixture(scope="module")
def inputs():
    rng = np.random.default_rng(0)
    return {name: (domain, rng.integers(-1, len(domain.values), ROW_COUNT)) for name, domain in DOMAINS.items()}


@pytest.fixture(scope="module")
def connection(inputs):
    columns = [
        [None if (value := (*domain.values, None)[index]) is None else str(value) for index in indices]
        for domain, indices in inputs.values()
    ]
    with open_memory_database(threads=1) as database:
        casts = ", ".join(f"unnest(?)::{domain.sql_type} AS {name}" for name, domain in DOMAINS.items())
        database.connection.execute(f"CREATE TABLE inputs AS SELECT {casts}", columns)
        yield database.connection


def compare_with_duckdb(connection, inputs, text, parse):
    """Assert that the value and the type of `text` are DuckDB's. Return False if the evaluator declines it."""
    if not (evaluated := evaluate_in_arrays({"value": parse(text)}, inputs.get, (ROW_COUNT,))):
        return False
    result = connection.execute(f"SELECT {text} FROM inputs")
    assert evaluated[1]["value"] == str(result.description[0][1]), text
    assert evaluated[0]["value"].tolist() == [value for (value,) in result.fetchall()], text
    return True


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(4))
def test_random_expressions_equal_duckdb(connection, inputs, seed):
    rng, evaluated_count = random.Random(seed), 0
    for index in range(120):
        text = generate_expression(rng, kind := rng.choice(["boolean", "number", "number", "text"]), rng.randint(1, 3))
        text = f"CAST({text} AS DOUBLE)" if kind == "number" and rng.random() < 0.5 else text
        evaluated_count += compare_with_duckdb(
            connection, inputs, text, parse_template if index % 3 else parse_model_expression
        )
    assert evaluated_count > 40


@pytest.mark.parametrize(
    "text",
    [
        "0.1 + 0.2 = 0.3",
        "0.1e0 + 0.2 = ratio",
        "CAST(1 - 0.9 AS DOUBLE)",
        "CAST(-size * price AS DOUBLE)",
        "price * 3 = 0.3",
        "small / 2",
        "2 * coalesce(small, 0) >= size",
        "grade = 'a' OR NOT flag",
        "CASE grade WHEN 'A' THEN 'top' WHEN 'a' THEN grade END",
        "CASE WHEN size IS NULL OR size = floor(size) THEN greatest(size - 2, 0) ELSE error('invalid') END",
    ],
)
@pytest.mark.parametrize("parse", [parse_template, parse_model_expression])
def test_common_rules_need_no_statement(connection, inputs, text, parse):
    assert compare_with_duckdb(connection, inputs, text, parse)


@pytest.mark.parametrize(
    "text",
    [
        "large + 2",
        "size * size * size * size",
        "1 / small",
        "1e308 * size",
        "price + 1",
        "CAST(0.12345678901234567 AS DOUBLE)",
        "CAST(ratio AS INTEGER)",
        "CAST(price AS BIGINT)",
        "CAST(ratio AS FLOAT)",
        "TRY_CAST(grade AS INTEGER)",
        "small = '1'",
        "flag + 1",
        "grade < 'a'",
        "exp(ratio)",
        "NULL",
        "CASE WHEN flag THEN error('invalid') ELSE 1 END",
    ],
)
def test_overflow_rounding_and_errors_are_left_to_duckdb(inputs, text):
    assert evaluate_in_arrays({"value": parse_model_expression(text)}, inputs.get, (ROW_COUNT,)) is None


@pytest.mark.parametrize("text", ["abs(small)", "-small"])
def test_overflow_of_minimum_integer_is_left_to_duckdb(text):
    inputs = {"small": encode_numbers(np.array([-(2**31)]), "INTEGER")}
    assert evaluate_in_arrays({"value": parse_model_expression("small")}, inputs.get, (1,))
    assert evaluate_in_arrays({"value": parse_model_expression(text)}, inputs.get, (1,)) is None


@pytest.mark.parametrize(
    "domain",
    [
        DiscreteDomain(("a", "A"), CollatedVarchar.from_collation("nocase")),
        DiscreteDomain((1.0, math.nan), "DOUBLE"),
        DiscreteDomain((1.0, math.inf), "DOUBLE"),
        DiscreteDomain((2**53, 2**53 + 1), "BIGINT"),
        DiscreteDomain((1, 2), "TINYINT"),
        DiscreteDomain(("2024-01-01", "2024-01-02"), "DATE"),
        DiscreteDomain((None, None), ""),
    ],
)
def test_inputs_that_floats_cannot_represent_are_left_to_duckdb(domain):
    inputs = {"first": (domain, np.array([0])), "second": (domain, np.array([1]))}
    assert evaluate_in_arrays({"value": build.equal(*map(make_symbol, inputs))}, inputs.get, (1,)) is None


@pytest.mark.parametrize(
    "text",
    [
        "exp(-pow(small - price, 2) / 2.25)",
        "pow(size, 0) + power(1, small) + pow(small, 3)",
        "least(ratio, 0) - ln(1 + exp(-abs(ratio)))",
        "CASE WHEN flag THEN sqrt(size) ELSE coalesce(ln(size), 0.5) END",
    ],
)
@pytest.mark.parametrize("parse", [parse_template, parse_model_expression])
def test_transcendental_functions_equal_duckdb_to_rounding(connection, inputs, text, parse):
    arrays, types = evaluate_in_arrays({"value": parse(text)}, inputs.get, (ROW_COUNT,), allow_rounding=True)
    result = connection.execute(f"SELECT {text} FROM inputs")
    assert types["value"] == str(result.description[0][1])
    assert arrays["value"].tolist() == pytest.approx([value for (value,) in result.fetchall()], abs=1e-11)


@pytest.mark.parametrize(
    "text",
    ["floor(ln(size))", "CASE WHEN pow(size, 3) = 27 THEN 1 ELSE 0 END", "ln(small)", "exp(size)", "sqrt(small)"],
)
def test_rounded_conditions_and_nonfinite_results_are_left_to_duckdb(inputs, text):
    expressions = {"value": parse_model_expression(text)}
    assert evaluate_in_arrays(expressions, inputs.get, (ROW_COUNT,), allow_rounding=True) is None
