"""Symbolic derivatives against finite differences, and three-valued logic against DuckDB."""

import itertools

import duckdb
import numpy as np
import pytest
from scipy import stats

from prmdb.density.bounds import compute_bounds
from prmdb.density.derivatives import STEP_OPERATORS, differentiate_expression
from prmdb.density.evaluation import Evaluator
from prmdb.density.expressions import apply_operator, make_column, make_predictor, substitute_expressions
from prmdb.density.finite_families import build_probabilities
from prmdb.operators import OPERATORS

X, Y = make_predictor(0), make_predictor(1)
BINARY_OPERATORS = ("add", "subtract", "multiply", "divide", "power")


def evaluate_at(expression, *values):
    return Evaluator([expression])(lambda leaf: values[leaf.value])[0]


def build_example(operator):
    if operator == "where":
        return apply_operator("where", apply_operator("less", X, Y), X * X * Y, Y / X)
    if operator == "gammainc":
        return apply_operator("gammainc", 3, X * Y)
    if operator == "logaddexp":
        return apply_operator("logaddexp", X * Y, X + Y)
    if operator == "polygamma":
        return apply_operator("polygamma", 0, X * Y)
    return apply_operator(operator, *((X * Y, X + Y) if operator in BINARY_OPERATORS else (X * Y,)))


@pytest.mark.parametrize("operator", sorted(OPERATORS.keys() - STEP_OPERATORS))
def test_derivatives_equal_finite_differences(operator):
    x, y, step = np.array([0.3, 1.7]), np.array([0.9, 0.6]), 1e-6
    expression = build_example(operator)
    for _ in range(3):
        expected = (evaluate_at(expression, x + step, y) - evaluate_at(expression, x - step, y)) / (2 * step)
        expression = differentiate_expression(expression, X)
        assert evaluate_at(expression, x, y) + 0 * x == pytest.approx(expected, rel=1e-6, abs=1e-7)


@pytest.mark.parametrize(
    ("operator", "sql"), [("and", "AND"), ("or", "OR"), ("less", "<"), ("less_equal", "<="), ("equal", "=")]
)
def test_logic_equals_duckdb(operator, sql):
    pairs = list(itertools.product([False, True, None], repeat=2))
    with duckdb.connect() as connection:
        expected = [connection.execute(f"SELECT ?::BOOLEAN {sql} ?::BOOLEAN", pair).fetchall()[0][0] for pair in pairs]
    actual = evaluate_at(apply_operator(operator, X, Y), *np.array(pairs, float).T)
    np.testing.assert_array_equal(actual, np.array(expected, float))


def test_substitution_simplifies_to_the_same_object():
    column = make_column(0)
    log_rate = substitute_expressions(apply_operator("log", column), {column: apply_operator("exp", X + Y)})
    assert log_rate is X + Y


@pytest.mark.parametrize("operator", BINARY_OPERATORS)
def test_bounds_contain_every_value(operator):
    sigmoid = apply_operator("sigmoid", X)
    operands = (X, Y, -Y, apply_operator("exp", X), sigmoid * (1 - sigmoid))
    values = np.meshgrid(np.linspace(-3, 1, 9), np.linspace(0.5, 2, 4))
    for left, right in itertools.product(operands, repeat=2):
        expression = apply_operator(operator, left, right)
        low, high = compute_bounds(expression, {X: (-3, 1), Y: (0.5, 2)}.get)
        actual = evaluate_at(expression, *values)
        assert not ((actual < low) | (actual > high)).any()
    assert compute_bounds(operands[-1] * operands[-2], lambda _: (-np.inf, np.inf)) == (0, np.inf)


@pytest.mark.parametrize("last_count", [0, 1, 9, 99, 150])
def test_censored_poisson_probabilities_match_scipy(last_count):
    means, labels = np.array([1e-9, 0.3, 4, 90, 2000]), [str(count) for count in range(last_count + 1)]
    masses = [evaluate_at(mass, means) + 0 * means for mass in build_probabilities("censored_poisson", [X], labels)]
    expected = [*stats.poisson.pmf(np.arange(last_count)[:, None], means), stats.poisson.sf(last_count - 1, means)]
    np.testing.assert_allclose(masses, expected, rtol=1e-10, atol=1e-13)
    assert np.min(masses) >= 0
