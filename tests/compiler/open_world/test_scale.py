"""Models too large to unroll, checked against closed-form results."""

import math

import pytest
from scipy.stats import binom

from fixtures.result_helpers import get_distribution, get_error_message, get_probabilities, get_probability

CROWD = """
    Crowd:
      rows: [{id: 1}]
      references: {people: {to: Person, count: %d, inverse: crowd}}
      attributes:
        hot: {p: 0.5}
    Person:
      attributes:
        faints: {p: CASE WHEN crowd.hot THEN %g ELSE %g END}
"""


def test_billion_fillers_use_repeated_squaring(open_classes):
    result = open_classes(CROWD % (10**9, 2e-9, 1e-9)).query("count_if(Crowd[1].people.faints) >= 2")
    assert get_probability(result) == pytest.approx(1 - (3 * math.exp(-2) + 2 * math.exp(-1)) / 2, abs=1e-6)


def test_count_evidence_in_extreme_tail_keeps_precision(open_classes):
    result = open_classes(CROWD % (2000, 0.9, 0.8999)).query(
        "Crowd[1].hot", given="sum(Crowd[1].people.faints::INT) = 3"
    )
    odds = math.exp(binom.logpmf(3, 2000, 0.9) - binom.logpmf(3, 2000, 0.8999))
    assert get_probability(result) == pytest.approx(odds / (1 + odds), rel=1e-9)


def test_deep_part_hierarchy_is_solved_per_class(open_classes):
    class_template = """
    Part%d:
      references: {a: {to: Part%d, bind: {on: on}}, b: {to: Part%d, bind: {on: on}}}
      attributes: {on: {}, works: {value: a.works AND b.works}}"""
    leaf_class = "\n    Part20: {attributes: {on: {}, works: {p: CASE WHEN on THEN 1 - 1e-6 ELSE 0 END}}}"
    model = open_classes("".join(class_template % (index, index + 1, index + 1) for index in range(20)) + leaf_class)
    assert get_probability(model.query("x.works", new="x=Part0", do="x.on = true")) == pytest.approx(
        (1 - 1e-6) ** 2**20
    )


@pytest.mark.parametrize("executor", ["duckdb", "numpy"])
def test_both_executors_support_marginalized_instance(open_classes, executor):
    model = open_classes("""
        Advisor:
          attributes: {keen: {}, busy: {p: 0.5}, helps: {p: CASE WHEN keen AND NOT busy THEN 1 ELSE 0.2 END}}
        Student:
          rows: [{id: 1, passed: true}, {id: 2}]
          references: {advisor: {to: Advisor, bind: {keen: smart}}}
          attributes: {smart: {p: 0.5}, passed: {value: advisor.helps}}
    """)
    result = get_probabilities(model.query("Student.smart", executor=executor))
    assert result == pytest.approx({"Student[1].smart": 0.75, "Student[2].smart": 0.5})


def test_among_scales_to_two_thousand_candidates(open_classes):
    model = open_classes("""
        Card: {sql: "SELECT range AS id, range % 4 AS suit FROM range(2000)"}
        Draw:
          rows: [{id: 1}]
          references: {card: {to: Card, fill: {among: Card, weight: candidate.suit}}}
    """)
    assert get_distribution(model.query("Draw[1].card.suit")) == pytest.approx({"1": 1 / 6, "2": 1 / 3, "3": 1 / 2})


def test_a_count_with_too_many_values_is_refused(open_classes):
    assert "cells" in get_error_message(
        open_classes(CROWD % (10**9, 0.5, 0.5)).query, "count_if(Crowd[1].people.faints)"
    )


def test_distinct_constraint_uses_rejection_sampling(open_classes):
    model = open_classes("""
        Card: {sql: "SELECT range AS id, range % 4 AS suit FROM range(52)"}
        Slot:
          sql: SELECT range AS id FROM range(5)
          references: {card: {to: Card, fill: {among: Card, distinct: true}}}
    """)
    result = model.query("Slot[0].card.id < 26 AND Slot[1].card.id < 26", "Slot[0].card = Slot[4].card")
    assert list(get_probabilities(result).values()) == [pytest.approx(25 / 102, abs=0.02), 0]


def test_avg_over_uncertain_count_fits_memory_limit(open_classes):
    model = open_classes("""
        Egg: {attributes: {size: {states: {from: 0, to: 4}, p: {weights: 1}}}}
        Nest:
          sql: SELECT range AS id, true AS hatched FROM range(200)
          references: {eggs: {to: Egg, count: n}}
          attributes:
            n: {states: {from: 1, to: 60}, p: {weights: 1}}
            hatched: {p: "pow(least(avg(eggs.size), 4) / 4, 2)"}
    """)
    result = model.query("Nest.n", method="exact", memory_limit="200MB").query("variable == 'Nest[7].n'")
    # A size has mean 2 and variance 2.
    squares = [4 + 2 / n for n in range(1, 61)]
    assert list(result.probability) == pytest.approx([square / sum(squares) for square in squares], rel=1e-9)
