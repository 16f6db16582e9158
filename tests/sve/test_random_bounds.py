"""On random recursive models, the posterior bounds contain the true value at every tolerance."""

import pytest

from oracle.open_world.recursive import RECURSIVE_FAMILIES, generate_recursive_problem
from oracle.runner import CaseRunner, assert_bounded, get_comparable_marginals, get_seeds

TOLERANCES = (0.3, 0.03, 1e-3, 1e-9)
DEFAULT_TOLERANCE = 1e-6


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(2))
@pytest.mark.parametrize("family", RECURSIVE_FAMILIES)
def test_bounds_hold_at_each_tolerance(family, seed, tmp_path):
    problem = generate_recursive_problem(family, seed)
    with CaseRunner(problem.case, tmp_path, f"{family} {seed}").annotate_failures() as trial:
        assert_bounded(trial.query(problem.targets, problem.edits), problem.expected, DEFAULT_TOLERANCE)
        for tolerance in TOLERANCES:
            answers = trial.query(problem.targets, problem.edits, tolerance=tolerance)
            assert_bounded(answers, problem.expected, tolerance)


@pytest.mark.seeded
@pytest.mark.parametrize("tolerance", [0.03, DEFAULT_TOLERANCE])
@pytest.mark.parametrize("seed", get_seeds(2))
def test_stored_bounds_hold(seed, tolerance, tmp_path):
    problem = generate_recursive_problem("pedigree", seed, for_infer=True)
    with CaseRunner(problem.case, tmp_path, f"pedigree {seed}").annotate_failures() as trial:
        trial.infer(problem.edits, tolerance=tolerance)
        assert_bounded(*get_comparable_marginals(trial, problem.expected), tolerance)
