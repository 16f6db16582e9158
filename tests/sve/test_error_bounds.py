"""The error bounds of structured variable elimination, when solutions are reused and when bounds are combined."""

import math
from itertools import count

import pytest

from prmdb.ir.templates import FactorErrorBound
from prmdb.sve import recursion, solver
from prmdb.sve.class_network import ClassNetwork

SLOW_MODEL = """
    Person:
      references: {mother: {to: Person}, father: {to: Person}}
      attributes:
        left: {p: "0.001 + 0.99 * (mother.left::INT + mother.right::INT) / 2"}
        right: {p: "0.001 + 0.99 * (father.left::INT + father.right::INT) / 2"}
"""


def test_loose_solution_is_not_reused_for_a_tighter_tolerance(open_classes, monkeypatch):
    get_solution = solver.SveSolver._get_solution
    loose_bounds = []

    def solve_loosely_first(self, *arguments):
        loose_criteria = arguments[-1]._replace(tolerance=float("inf"))
        loose_bounds.append(get_solution(self, *arguments[:-1], loose_criteria).error_bound)
        return get_solution(self, *arguments)

    # A direct solution would be tight at any tolerance.
    monkeypatch.setattr("prmdb.sve.bounds._DIRECT_SOLUTION_DEPTH", math.inf)
    monkeypatch.setattr(solver.SveSolver, "_get_solution", solve_loosely_first)
    frame = open_classes(SLOW_MODEL).query("x.left", new="x=Person")
    assert loose_bounds[0].log_ratio + loose_bounds[0].residual_mass > 1e-5
    assert frame.error.max() <= 1e-6
    assert frame[frame.state == "true"].probability.item() == pytest.approx(0.1, abs=1e-6)


def test_bound_on_coefficients_covers_both_components_of_every_equation(open_classes, monkeypatch):
    bounds = [FactorErrorBound(2e-13, 0, "ratio"), FactorErrorBound(1e-13, 3e-13, "mass")]
    compute_joint, compute_bounds, call_numbers, used_bounds = (
        ClassNetwork.compute_joint,
        recursion.compute_bounds,
        count(),
        [],
    )

    def compute_inexact_joint(*arguments):
        return compute_joint(*arguments)._replace(error_bound=bounds[next(call_numbers) % 2])

    def record_bound(equations, error_bound, stopping_criteria):
        used_bounds.append(error_bound)
        return compute_bounds(equations, FactorErrorBound(), stopping_criteria)

    monkeypatch.setattr(ClassNetwork, "compute_joint", compute_inexact_joint)
    monkeypatch.setattr(recursion, "compute_bounds", record_bound)
    open_classes("""
        Day:
          references: {before: {to: Night}}
          attributes:
            on: {p: CASE WHEN before.on THEN 0.6 ELSE 0.1 END}
        Night:
          references: {before: {to: Day}}
          attributes:
            on: {p: CASE WHEN before.on THEN 0.7 ELSE 0.2 END}
    """).query("x.on", new="x=Day")
    assert used_bounds[0] == FactorErrorBound(2e-13, 3e-13, "mass")
