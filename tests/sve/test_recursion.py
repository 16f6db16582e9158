"""Recursive models: bounds around closed-form posteriors, and errors when the bounds do not converge."""

import itertools
import re

import numpy as np
import pytest

from fixtures.result_helpers import assert_bounds, get_distribution, get_error_message, get_probability
from prmdb import ToleranceError
from prmdb.sve.bounds import FactorEquation, iterate_bounds

GENES = """
    Person:
      references: {mother: {to: Person}, father: {to: Person}}
      attributes:
        left: {p: "%(up)s + (1 - %(up)s - %(down)s) * (mother.left::INT + mother.right::INT) / 2"}
        right: {p: "%(up)s + (1 - %(up)s - %(down)s) * (father.left::INT + father.right::INT) / 2"}
"""


@pytest.mark.parametrize("seed", range(12))
def test_bounds_contain_factor_at_every_depth_for_any_boundary(seed):
    rng = np.random.default_rng(seed)
    size, call_count = 2 + seed % 3, 1 + seed % 2
    input_count = 1 + seed // 6
    # The inputs of each recursive call are random and independent of the calls' outputs.
    input_distributions = rng.dirichlet(np.ones(input_count**call_count), input_count).reshape(
        input_count, 1, *[input_count, 1] * call_count
    )
    output_distributions = rng.dirichlet(np.full(size, 0.5), (input_count, *[input_count, size] * call_count))
    coefficients = np.moveaxis(output_distributions, -1, 1) * input_distributions
    tables = [np.eye(size)[rng.integers(size, size=input_count)] for _ in range(4)]
    depth, gaps = 0, []
    for bounds in itertools.islice(iterate_bounds([FactorEquation(coefficients, (0,) * call_count)]), 6):
        while depth < bounds.depth:
            depth, previous_tables, tables = depth + 1, tables, []
            for _ in previous_tables:
                table = coefficients
                for _ in range(call_count):
                    table = (table * previous_tables[rng.integers(len(previous_tables))]).sum(axis=(-2, -1))
                tables.append(table)
        assert all(
            (bounds.lower[0] - 1e-12 <= factor).all() and (factor <= bounds.upper[0] + 1e-12).all() for factor in tables
        )
        gaps.append((bounds.upper[0] - bounds.lower[0]).max())
    assert gaps[-1] < gaps[0]


def test_allele_frequency_converges_to_mutation_equilibrium(open_classes):
    model = open_classes(GENES % {"up": 0.001, "down": 0.009})
    assert_bounds(model.query("x.left AND x.right", new="x=Person"), "true", 0.01)
    assert_bounds(model.query("x.mother.left", new="x=Person", given="x.left"), "true", 0.001 + 0.99 * 0.55)


def test_slow_convergence_raises_at_timeout(open_classes):
    with pytest.raises(ToleranceError, match=r"tolerance 1e-06 .* at depth .* between 0\.\d+ and 0\.\d+|e-0"):
        open_classes(GENES % {"up": 1e-9, "down": 1e-9}).query("x.left", new="x=Person", max_seconds=0.01)


def test_slowly_mixing_chain_converges(open_classes):
    model = open_classes("""
        Day:
          references: {before: {to: Day}}
          attributes:
            on: {p: CASE WHEN before.on THEN 1 - 3e-12 ELSE 1e-12 END}
    """)
    assert get_probability(model.query("x.on", new="x=Day")) == pytest.approx(0.25, abs=1e-4)


def test_random_walk_with_multi_step_mixing_converges(open_classes):
    model = open_classes("""
        Step:
          references: {last: {to: Step}}
          attributes:
            place: {states: {from: 0, to: 9}, p: {weights: (abs(state - last.place) <= 1)::INT}}
    """)
    assert_bounds(model.query("x.place", new="x=Step"), "0", 2 / 28)
    assert "can only be bounded" in get_error_message(model.query, "x.place", new="x=Step", method="exact")


def test_transient_state_has_zero_probability(open_classes):
    model = open_classes("""
        Day:
          references: {before: {to: Day}}
          attributes:
            alive: {p: CASE WHEN before.alive THEN 0.9 ELSE 0 END}
    """)
    assert get_distribution(model.query("x.alive", new="x=Day")) == {"false": 1}
    assert "impossible" in get_error_message(model.query, "x.before.alive", new="x=Day", given="x.alive")


def test_a_branching_process_with_an_uncertain_count(open_classes):
    model = open_classes("""
        Cell:
          references: {children: {to: Cell, count: splits}}
          attributes:
            splits: {states: [0, 2], p: {0: 0.6, 2: 0.4}}
            mutates: {p: 0.1}
            has_mutant: {value: mutates OR bool_or(children.has_mutant)}
    """)
    # q = 0.9 (0.6 + 0.4 q²)
    assert_bounds(model.query("x.has_mutant", new="x=Cell"), "false", (1 - (1 - 4 * 0.36 * 0.54) ** 0.5) / 0.72)


def test_bound_depth_input_terminates_recursion(open_classes):
    model = open_classes("""
        Link:
          references:
            next: {to: Link, bind: {depth: depth + 1}, fill: [depth < 3: generic, else: none]}
          attributes:
            depth: {states: [0, 1, 2, 3]}
            holds: {p: "CASE WHEN coalesce(next.holds, true) THEN 0.5 ELSE 0 END"}
    """)
    assert get_probability(model.query("x.holds", new="x=Link", do="x.depth = 0")) == pytest.approx(1 / 16, abs=1e-12)


def test_periodic_chain_fails_only_for_dependent_queries(open_classes):
    model = open_classes("""
        Day:
          rows: [{id: 1, odd: true}, {id: 2, before_id: 1}, {id: 3}]
          references: {before: {to: Day, via: before_id, fill: generic}}
          attributes:
            odd: {value: NOT before.odd}
            rain: {p: 0.3}
    """)
    assert list(model.query("Day[3].rain").method) == ["exact"] * 2
    assert re.search(r"tolerance.*P\(odd = \w+\).*between 0 and 1", get_error_message(model.query, "Day[3].odd"))
    assert "tolerance" in get_error_message(model.simulate, "SELECT odd FROM Day", worlds=10)


def test_whatif_reports_bounds(open_classes):
    model = open_classes("""
        Day:
          rows: [{id: 1}, {id: 2, before_id: 1}]
          references: {before: {to: Day, via: before_id, fill: generic}}
          attributes:
            rain: {p: CASE WHEN before.rain THEN 0.7 ELSE 0.1 END}
    """)
    lines = "('seen', 'observe', 'Day', '1', 'rain', 'true'), ('cut', 'set', 'Day', '2', 'before', NULL)"
    result = model.whatif(f"FROM (VALUES {lines}) t(scenario, action, class, key, attribute, value)", "Day[2].rain")
    assert_bounds(result[result.scenario == "seen"], "true", 0.7)
    assert_bounds(result[result.scenario == "cut"], "true", 0.25)


def test_unbounded_recursive_value_requires_declared_states(open_classes):
    model = open_classes("""
        Post:
          references: {parent: {to: Post, fill: [is_reply: generic, else: none]}}
          attributes:
            is_reply: {p: 0.5}
            depth: {value: "coalesce(parent.depth + 1, 0)"}
            capped: {value: "least(coalesce(parent.capped + 1, 0), 2)", states: [0, 1, 2]}
    """)
    assert "declare its `states`" in get_error_message(model.query, "x.depth", new="x=Post")
    assert_bounds(model.query("x.capped", new="x=Post"), "2", 0.25)
