import math

import pytest
from pytest import approx

from fixtures.result_helpers import get_error_message, get_probability
from prmdb.errors import QuestionError

LEVEL = "level: {value: \"CASE WHEN a THEN 'high' ELSE 'low' END\"}"


@pytest.mark.parametrize(
    ("attribute", "message"),
    [
        ("a: {p: y / 4}", "a probability is NULL for T[1].a"),
        ("a: {p: x}", "the probability is 2 for T[1].a"),
        ("a: {p: -x}", "the probability is -2 for T[1].a"),
        ("a: {p: [{x = 1: 0.5}]}", "no case applies for T[1].a when x = 2"),
        ("a: {value: NOT a}", "T[1].a → T[1].a"),
        ("a: {}", "has neither `p` nor `value`"),
        ("a: {p: 0.5, observed: x}", "2 is not a state of T.a, whose states are false, true"),
    ],
)
def test_error_names_row_and_cause(open_single_class, attribute, message):
    assert message in get_error_message(open_single_class(attribute, rows="[{id: 1, x: 2, y: null}]").query, "T.a")


@pytest.mark.filterwarnings("error")
def test_infinite_probability_is_reported_as_inf(open_single_class):
    message = get_error_message(open_single_class("a: {p: 1 / x}", rows="[{id: 1, x: 0}]").query, "T.a")
    assert "the probability is inf" in message


def test_check_reports_every_invalid_distribution(open_single_class):
    message = get_error_message(
        open_single_class("a: {p: x}", "b: {p: -x}", "c: {p: [{x = 1: 0.5}]}", rows="[{id: 1, x: 2}]").check
    )
    assert all(name in message for name in ("T[1].a", "T[1].b", "T[1].c"))


def test_check_reports_unknown_name_and_duplicate_key_together(open_single_class):
    message = get_error_message(open_single_class("a: {p: nope}", rows="[{id: 1}, {id: 1}]").check)
    assert "nope" in message and "repeated" in message


def test_check_reports_stored_value_outside_expression_range(open_single_class):
    assert "HIGH" in get_error_message(open_single_class("a: {p: 0.5}", LEVEL, rows="[{id: 1, level: HIGH}]").check)


@pytest.mark.parametrize(
    "modifier",
    [
        {"likelihood": "T[1].level = hgh: 0.9, low: 0.1"},
        {"do": "T[1].level = hgh"},
        {"given": "T[1].level <> hgh"},
    ],
    ids=lambda modifier: next(iter(modifier)),
)
def test_misspelled_state_of_deterministic_attribute_raises(open_single_class, modifier):
    message = get_error_message(open_single_class("a: {p: 0.5}", LEVEL).query, "T.a", **modifier)
    assert "hgh" in message and "high" in message


def test_stored_value_contradicting_expression_raises(open_single_class):
    loaded_model = open_single_class("n: {value: x}", "c: {p: n / 9}", rows="[{id: 1, x: 2, n: 1}]")
    assert "T[1].n = 1" in get_error_message(loaded_model.query, "T.n")


def test_given_equal_to_impossible_stored_value_raises(open_single_class):
    loaded_model = open_single_class("a: {p: 0}", "b: {p: 0.5}", rows="[{id: 1, a: true}]")
    assert "impossible evidence" in get_error_message(loaded_model.query, "T.b", given="T[1].a")


def test_conflicting_interventions_raise(open_single_class):
    assert "T[1].a" in get_error_message(
        open_single_class("a: {p: 0.5}").query, "T.a", do=["T[1].a = true", "T[1].a = false"]
    )


@pytest.mark.parametrize("cpd", ["value: room.power", "p: room.power::INT"])
def test_impossible_evidence_error_names_only_conflicting_rows(open_model, cpd):
    loaded_model = open_model(f"""
        classes:
          Room: {{sql: SELECT range AS id FROM range(100), attributes: {{power: {{p: 0.9}}}}}}
          Lamp:
            sql: SELECT range AS id, range // 5 AS r, range <> 212 AS lit FROM range(500)
            references: {{room: {{to: Room, via: r}}}}
            attributes: {{lit: {{{cpd}}}}}
    """)
    message = get_error_message(loaded_model.query, "Room[42].power")
    assert "Lamp[212].lit = false" in message and message.count("Lamp[") == 2


def test_count_far_below_poisson_rate_does_not_underflow(open_single_class):
    calls = "calls: {states: {from: 0, to: 1000}, p: {poisson: CASE WHEN busy THEN 801 ELSE 800 END}}"
    result = open_single_class("busy: {p: 0.5}", calls, rows="[{id: 1, calls: 0}]").query("T.busy")
    assert get_probability(result) == approx(1 / (1 + math.e))


@pytest.mark.parametrize("executor", ["numpy", "duckdb"])
def test_missing_cpd_case_raises_only_if_reachable(open_single_class, executor):
    attributes = "n: {states: [0, 1, 2], p: {weights: 1}}", "a: {p: [{n > 0: 1 / n}]}"
    fully_observed = open_single_class(*attributes, rows="[{id: 1, n: 2}]")
    assert get_probability(fully_observed.query("T.a", executor=executor)) == approx(0.5)
    partly_observed = open_single_class(*attributes, rows="[{id: 1, n: 2}, {id: 2}]")
    assert "no case applies" in get_error_message(partly_observed.query, "T.a", executor=executor)


@pytest.mark.parametrize("key_template", ["x{}4321", "{}43q21", "{}4321 "])
def test_mistyped_long_key_gets_suggestion_among_many_rows(open_model, key_template):
    prefix = "urn:school:" + "x" * 200
    loaded_model = open_model(f"classes:\n  T:\n    sql: SELECT '{prefix}' || range AS id FROM range(5000)")
    with pytest.raises(QuestionError, match=f"did you mean {prefix}4321"):
        loaded_model.query(f"T['{key_template.format(prefix)}'].id")
