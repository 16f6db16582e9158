"""Tests of the oracle: enumeration matches closed forms, and the random model generator covers the language."""

import math
import re
from fractions import Fraction
from itertools import product

import duckdb
import pytest

from oracle.case import Attribute, Case, Class, Edits, Reference, Table
from oracle.distributions import Bernoulli, Categorical, OrderedLogit, Poisson
from oracle.enumeration import EnumerationOracle
from oracle.expressions import (
    AGGREGATES,
    Aggregate,
    AttributeRead,
    Constant,
    Path,
    apply_operator,
    if_else,
    make_joint,
    parse_chain,
)
from oracle.features import FAMILIES
from oracle.generator import CaseGenerator
from oracle.runner import Answer, assert_exact
from oracle.serialization import write_case
from oracle.values import format_label, make_decimals, make_levels


def make_stochastic_attribute(distribution, states=(False, True)):
    return Attribute(states, ((None, distribution),))


def make_bernoulli_attribute(probability):
    return make_stochastic_attribute(Bernoulli(Constant(probability)))


def make_item_case(rows, **attributes):
    """Return a case with the single class Item, whose `rows` are numbered from 1."""
    return Case({"Item": Class("item", (), attributes=attributes)}, {"item": Table({}, rows)})


def read_item(key, name):
    return AttributeRead.of("Item", (key,), name)


def aggregate_items(function, name, where=None):
    return Aggregate(function, Path(start="Item"), AttributeRead.of("Item", None, name), where)


def make_screening_case(test=True):
    return make_item_case(
        [{"test": test}],
        ill=make_bernoulli_attribute(0.01),
        test=make_stochastic_attribute(Bernoulli(if_else(parse_chain("ill"), 0.9, 0.05))),
    )


def test_bayes_rule():
    enumeration = EnumerationOracle(make_screening_case())
    assert enumeration.evidence == pytest.approx(0.009 + 0.0495)
    assert enumeration.compute_distribution(read_item(1, "ill"))["true"] == pytest.approx(0.009 / 0.0585)


@pytest.mark.parametrize(
    ("stored", "modifiers", "expected"),
    [
        (True, Edits(forget=[read_item(1, "test")]), 0.01),
        (False, Edits(do={read_item(1, "test"): True}), 0.01),
        (None, Edits(given=[apply_operator("not", read_item(1, "test"))]), 0.001 / (0.001 + 0.9405)),
        (None, Edits(likelihood={read_item(1, "ill"): {True: 0.8, False: 0.2}}), 0.008 / (0.008 + 0.198)),
    ],
)
def test_query_modifiers(stored, modifiers, expected):
    assert EnumerationOracle(make_screening_case(stored), modifiers).compute_distribution(read_item(1, "ill"))[
        "true"
    ] == pytest.approx(expected)


def test_given_contradicting_observation_has_zero_probability():
    assert (
        EnumerationOracle(make_screening_case(), Edits(given=[apply_operator("not", read_item(1, "test"))])).evidence
        == 0
    )


def test_count_is_binomial():
    actual = EnumerationOracle(make_item_case([{}] * 6, up=make_bernoulli_attribute(0.3))).compute_distribution(
        aggregate_items("count_if", "up")
    )
    assert actual == pytest.approx({str(k): math.comb(6, k) * 0.3**k * 0.7 ** (6 - k) for k in range(7)})


def test_markov_chain_converges_geometrically():
    up_probability = if_else(apply_operator("coalesce", parse_chain("previous.up"), True), 0.9, 0.1)
    case = make_item_case(
        [{"previous_id": index or None} for index in range(5)], up=make_stochastic_attribute(Bernoulli(up_probability))
    )
    case.classes["Item"].references["previous"] = Reference("Item", ("previous_id",), optional=True)
    assert EnumerationOracle(case).compute_distribution(read_item(5, "up"))["true"] == pytest.approx((1 + 0.8**5) / 2)


def test_last_poisson_state_is_right_censored():
    case = make_item_case([{"goals": 7}], goals=make_stochastic_attribute(Poisson(Constant(2)), (0, 1, 2)))
    assert EnumerationOracle(case).evidence == pytest.approx(1 - 3 * math.exp(-2))


def test_ordered_logit():
    logit = OrderedLogit(Constant(math.log(3)), (Constant(0), Constant(math.log(3))))
    actual = EnumerationOracle(
        make_item_case([{}], grade=make_stochastic_attribute(logit, make_levels("C", "B", "A")))
    ).compute_distribution(read_item(1, "grade"))
    assert actual == pytest.approx({"C": 0.25, "B": 0.25, "A": 0.5})


def test_subclass_overrides_and_adds_attributes():
    case = make_item_case([{"size": 1, "extra": True}, {"size": 5}], up=make_bernoulli_attribute(0.2))
    attributes = {
        "up": make_bernoulli_attribute(0.6),
        "extra": Attribute(None, value=apply_operator("not", parse_chain("up"))),
    }
    case.classes["Big"] = Class(
        extends="Item", where=apply_operator(">", parse_chain("size"), 2), attributes=attributes
    )
    actual = EnumerationOracle(case).compute_distribution(
        make_joint(read_item(1, "up"), read_item(1, "extra"), read_item(2, "extra"))
    )
    assert actual["(true, NULL, false)"] == pytest.approx(0.2 * 0.6)


@pytest.mark.parametrize(
    ("function", "cells", "expected"),
    [
        ("avg", make_decimals("3.3", "3.3", "2.4"), "3"),
        ("avg", (0, 1, None, 1), "0.666666666666667"),
        ("median", (4, 1, 2, 3), "2.5"),
        ("mode", (3, 3, 2, 2, 1), "2"),
        ("count", (1, None), "1"),
        *((function, (), "0") for function in ("count", "count_if", "sum")),
        *((function, (None,), "NULL") for function in ("avg", "min", "max", "median", "mode")),
        ("bool_or", (), "false"),
        ("bool_and", (), "true"),
    ],
)
def test_aggregates(function, cells, expected):
    enumeration = EnumerationOracle(make_item_case([{"x": cell} for cell in cells]))
    assert enumeration.compute_distribution(aggregate_items(function, "x")) == {expected: 1}


def test_text_states_rank_in_declared_order():
    states = make_levels("C", "B", "A")
    uniform = make_stochastic_attribute(Categorical(dict.fromkeys(states, Constant(Fraction(1, 3)))), states)
    enumeration = EnumerationOracle(make_item_case([{"grade": "A"}, {"grade": "C"}], grade=uniform))
    passed = apply_operator(">", AttributeRead.of("Item", None, "grade"), states[0])
    target = make_joint(
        aggregate_items("max", "grade"), aggregate_items("median", "grade"), aggregate_items("min", "grade", passed)
    )
    assert enumeration.compute_distribution(target) == {"(A, C, A)": 1}


def test_null_semantics_match_duckdb():
    booleans, numbers = (True, False, None), (-1, 2, None)
    expressions = [
        *(
            apply_operator(name, *pair)
            for name in ("and", "or", "=", "<>", "coalesce")
            for pair in product(booleans, booleans)
        ),
        *(apply_operator(name, value) for name in ("not", "is null", "is not null", "int") for value in booleans),
        *(
            apply_operator(name, *pair)
            for name in ("<", "-", "/", "least", "greatest")
            for pair in product(numbers, numbers)
        ),
        *(apply_operator(name, value, 0, 2) for name in ("in", "between") for value in numbers),
        *(if_else(Constant(value), 1, 2) for value in booleans),
    ]
    with duckdb.connect() as connection:
        expected = connection.execute(f"SELECT {', '.join(map(str, expressions))}").fetchone()
    assert [format_label(expression.ground(None)({})) for expression in expressions] == list(
        map(format_label, expected)
    )


def test_seed_determines_case_and_queries():
    first, second = (CaseGenerator(3, FAMILIES["everything"]) for _ in range(2))
    assert (first.case, first.targets(), first.edits()) == (second.case, second.targets(), second.edits())


def test_random_models_cover_language_features(tmp_path):
    cases = [CaseGenerator(seed, FAMILIES["everything"]).case for seed in range(60)]
    text = "".join(write_case(case, tmp_path / str(seed)).read_text() for seed, case in enumerate(cases))
    keys = ["rows", "key", "extends", "where", "fill", "parameters", "observed", "value", "weights", "on", "poisson"]
    expected_patterns = [
        *(rf"\b{name}\(" for name in AGGREGATES),
        *(f"{key}'?:" for key in keys),
        "ordered_logit",
        "FILTER",
    ]
    assert [pattern for pattern in expected_patterns if not re.search(pattern, text)] == []


@pytest.mark.parametrize(
    "incorrect",
    [{"A": 0.25 + 1e-8, "B": 0.75, "C": 0}, {"A": math.nan, "B": 0.75, "C": 0}, {"A": 0.25, "B": 0.75}],
)
def test_assert_exact_detects_incorrect_or_missing_state(incorrect):
    def make_answers(states):
        return {"x": {state: Answer(probability, 0, "exact") for state, probability in states.items()}}

    expected = {"A": 0.25, "B": 0.75, "C": 0}
    assert_exact(make_answers(expected), {"x": expected})
    with pytest.raises(AssertionError):
        assert_exact(make_answers(incorrect), {"x": expected})
