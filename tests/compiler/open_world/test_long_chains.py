"""Slot chains through many generic instances, against powers of the transition matrix."""

import numpy as np
import pytest

from fixtures.result_helpers import assert_bounds, get_distribution, get_probability

STEPS = """
    Step:
      references:
        last: {to: Step, inverse: next}
        next: {to: Step, inverse: last%(fill)s}
      attributes:
        on: {p: CASE WHEN last.on THEN 0.999 ELSE 0.002 END}
        seen: {p: CASE WHEN on THEN 0.9 ELSE 0.3 END}
        continues: {p: 0.99}
    Start:
      extends: Step
      attributes: {on: {p: 0.05}}
"""
TRANSITION, INITIAL = np.array([[0.998, 0.002], [0.001, 0.999]]), np.array([0.95, 0.05])


def format_chain(length, member):
    return f"s{'.next' * length}.{member}"


def compute_marginal(length, initial=INITIAL):
    return initial @ np.linalg.matrix_power(TRANSITION, length)


@pytest.mark.parametrize("length", [40, 1_100])
def test_forward_chain_is_exact(open_classes, length):
    frame = open_classes(STEPS % {"fill": ""}).query(format_chain(length, "on"), new="s=Start")
    assert set(frame.method) == {"exact"}
    assert get_probability(frame) == pytest.approx(compute_marginal(length)[1], rel=1e-11)


def test_evidence_and_intervention_apply_along_chain(open_classes):
    model = open_classes(STEPS % {"fill": ""})
    weights = compute_marginal(5) * (np.linalg.matrix_power(TRANSITION, 115) @ [0.3, 0.9])
    frame = model.query(format_chain(5, "on"), new="s=Start", given=format_chain(120, "seen"))
    assert get_probability(frame) == pytest.approx(weights[1] / weights.sum())
    frame = model.query(format_chain(60, "on"), new="s=Start", do=f"{format_chain(45, 'on')} = true")
    assert get_probability(frame) == pytest.approx(compute_marginal(15, np.array([0, 1]))[1])


def test_chain_with_uncertain_length_is_null_beyond_its_end(open_classes):
    model = open_classes(STEPS % {"fill": ", fill: [continues: generic, else: none]"})
    off, on = compute_marginal(32) * 0.99**32
    assert get_distribution(model.query(format_chain(32, "on"), new="s=Start")) == pytest.approx(
        {"false": off, "true": on, "NULL": 1 - 0.99**32}
    )


def test_chain_from_row_reaches_stationary_past(open_classes):
    model = open_classes("""
        Day:
          rows: [{id: 1, wet: true}]
          references: {before: {to: Day}}
          attributes:
            wet: {p: CASE WHEN before.wet THEN 0.99 ELSE 0.01 END}
    """)
    assert_bounds(model.query(f"Day[1]{'.before' * 50}.wet"), "true", 0.5 + 0.5 * 0.98**50)


def test_chain_with_uncertain_classes_is_exact(open_classes):
    model = open_classes("""
        Link:
          references: {next: {to: Link, fill: [flips: generic Odd, else: generic]}}
          attributes: {flips: {p: 0.25}}
        Odd: {extends: Link, attributes: {flips: {p: 0.5}}}
    """)
    frame = model.query(f"x{'.next' * 150}.flips", new="x=Link")
    assert (set(frame.method), get_probability(frame)) == ({"exact"}, pytest.approx(1 / 3))


def test_forty_nested_classes_are_exact(open_classes):
    classes = [
        f"C{level}: {{references: {{part: {{to: C{level + 1}}}}}, attributes: {{ok: {{p: 0.99 * part.ok::INT}}}}}}\n"
        for level in range(40)
    ]
    frame = open_classes("".join(classes) + "C40: {attributes: {ok: {p: 1}}}").query("x.ok", new="x=C0")
    assert (set(frame.method), get_probability(frame)) == ({"exact"}, pytest.approx(0.99**40))
