"""Fixed points that iteration approaches too slowly: Newton's method against closed forms."""

import math
import re
from decimal import Decimal, localcontext

import numpy as np
import pytest

from fixtures.result_helpers import assert_bounds, get_error_message, get_probability
from oracle.runner import get_seeds
from prmdb.engines.tabling.polynomials import bound_probabilities
from prmdb.sve.fixed_point import bound_by_contraction, compute_least_fixed_point

BRANCHING = """
    Cell:
      references: {children: {to: Cell, count: splits}}
      attributes:
        splits: {states: [0, 2], p: {0: 1 - %(split)s, 2: %(split)s}}
        mutates: {p: %(mutation)s}
        has_mutant: {value: mutates OR bool_or(children.has_mutant)}
"""


def solve_branching(split, mutation):
    """Return the least root of q = (1 - mutation) (1 - split + split q²), computed to 50 digits."""
    with localcontext(prec=50):
        square, constant = ((1 - Decimal(mutation)) * weight for weight in (Decimal(split), 1 - Decimal(split)))
        return float((1 - (1 - 4 * square * constant).sqrt()) / (2 * square))


@pytest.mark.parametrize(("split", "mutation"), [("0.5", "0"), ("0.49999", "1e-9"), ("0.50001", "1e-9")])
def test_critical_branching_process_matches_closed_form(open_classes, split, mutation):
    model = open_classes(BRANCHING % {"split": split, "mutation": mutation})
    frame = model.query("x.has_mutant", new="x=Cell")
    expected = solve_branching(split, mutation)
    assert_bounds(frame, "false", expected)


def test_subcritical_process_stops_once_its_survival_provably_vanishes(open_classes, monkeypatch):
    levels = []
    monkeypatch.setattr("prmdb.sve.bounds.check_deadline", levels.append)
    model = open_classes(BRANCHING % {"split": "0.499", "mutation": "0"})
    assert get_probability(model.query("NOT x.has_mutant", new="x=Cell")) == pytest.approx(1)
    assert 0 < len(levels) < 5_000


def test_supercritical_process_that_depends_on_its_leaves_reports_extinction_probability(open_classes):
    model = open_classes(BRANCHING % {"split": "0.6", "mutation": "0"})
    message = get_error_message(model.query, "x.has_mutant", new="x=Cell")
    assert "tolerance" in message
    assert re.search(r"between (0\.666666667 and 1|0 and 0\.333333333)", message)


def test_rare_mutation_reaches_equilibrium(open_classes):
    model = open_classes("""
        Person:
          references: {mother: {to: Person}, father: {to: Person}}
          attributes:
            left: {p: "1e-6 + (1 - 4e-6) * (mother.left::INT + mother.right::INT) / 2"}
            right: {p: "1e-6 + (1 - 4e-6) * (father.left::INT + father.right::INT) / 2"}
    """)
    assert_bounds(model.query("x.left AND x.right", new="x=Person"), "true", 1 / 16)


@pytest.mark.parametrize("split", [0.3, 0.499999, 0.5, 0.500001, 0.9])
def test_bound_probabilities_encloses_extinction_probability(split):
    (lower,), (upper,), is_cyclic = bound_probabilities([[(1 - split, ()), (split, (0, 0))]])
    assert is_cyclic
    assert lower <= min((1 - split) / split, 1) <= upper <= lower + 1e-6


def test_bound_probabilities_keeps_relative_precision_of_small_variables():
    bounds = bound_probabilities([[(1e-40, ()), (0.5, (0,))], [(0.5, (0, 0)), (0.9, (1,))], [(0.3, (2, 2))]])
    for side in bounds[:2]:
        assert side == pytest.approx([2e-40, 2e-79, 0], rel=1e-11, abs=1e-270)


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(10))
def test_direct_bounds_contain_limit_of_iteration(seed):
    rng, size = np.random.default_rng(seed), 2 + seed % 3
    table = np.moveaxis(0.8 * rng.dirichlet(np.ones(size)) + 0.2 * rng.dirichlet(np.ones(size), (size, size)), -1, 0)
    limit = np.eye(size)[0]
    for _ in range(200):
        limit = table @ limit @ limit
        limit /= math.fsum(limit)
    ((lower,),) = compute_least_fixed_point([(table.reshape(1, size, 1, size, 1, size), (0, 0))], 0)
    basis = np.linalg.svd(np.eye(size) - 1 / size)[0][:, :-1]
    ((low, high),) = bound_by_contraction([(table, (0, 0))], [basis], 1e-14)
    assert (np.maximum(lower, low) <= limit).all() and (limit <= high).all()
    assert max((limit - lower).max(), (high - low).max()) < 1e-10
