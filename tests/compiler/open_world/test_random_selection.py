"""On random models, every way to compile an `among` gives the posteriors of the unrolled model."""

import math

import pytest

from oracle.open_world.problems import generate_problem
from oracle.open_world.selection_families import SELECTION_FAMILIES
from oracle.runner import EXACT_TOLERANCE, CaseRunner, assert_exact, get_comparable_marginals, get_seeds

LARGE_MODEL_TUNING = {
    "max_unblocked_candidates": 0,
    "max_candidate_block_size": 2,
    "max_weight_totals": 0,
    "max_shared_weight_totals": 0,
}


def assert_query_equals_unrolling(family, seed, directory):
    problem = generate_problem(family, seed)
    with CaseRunner(problem.case, directory, f"{family} {seed}").annotate_failures() as trial:
        assert_exact(trial.query(problem.targets, problem.edits), problem.expected)


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(2))
@pytest.mark.parametrize("family", SELECTION_FAMILIES)
def test_generic_candidates_and_owners_equal_unrolling(family, seed, tmp_path):
    assert_query_equals_unrolling(family, seed, tmp_path)


@pytest.mark.seeded
@pytest.mark.parametrize("seed", [f"large{seed}" for seed in get_seeds(1)])
@pytest.mark.parametrize("family", ["races", "among", *SELECTION_FAMILIES])
def test_blocks_and_exponential_race_equal_unrolling(family, seed, tmp_path, set_tuning):
    set_tuning(**LARGE_MODEL_TUNING)
    assert_query_equals_unrolling(family, seed, tmp_path)


@pytest.mark.seeded
@pytest.mark.parametrize("seed", [f"large{seed}" for seed in get_seeds(1)])
@pytest.mark.parametrize("family", ["races", "counted_candidates"])
def test_exponential_race_preserves_evidence_probability(family, seed, tmp_path, set_tuning):
    set_tuning(**LARGE_MODEL_TUNING)
    problem = generate_problem(family, seed, for_infer=True)
    with CaseRunner(problem.case, tmp_path, f"{family} {seed}").annotate_failures() as trial:
        trial.infer(problem.edits)
        assert_exact(*get_comparable_marginals(trial, problem.expected))
        assert trial.read_published()[1] == pytest.approx(math.log(problem.truth.evidence), abs=EXACT_TOLERANCE)
