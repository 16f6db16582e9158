"""On random open-world models, queries and stored posteriors equal those of the unrolled model."""

import math

import pytest

from oracle.expressions import AttributeRead
from oracle.open_world.families import FAMILIES
from oracle.open_world.problems import generate_problem
from oracle.runner import (
    EXACT_TOLERANCE,
    CaseRunner,
    assert_exact,
    assert_within_errors,
    get_comparable_marginals,
    get_seeds,
)
from oracle.values import format_label
from prmdb import RefusedError

TOLERANCE = 0.02


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(6))
@pytest.mark.parametrize("family", FAMILIES)
def test_queries_equal_unrolling(family, seed, tmp_path):
    problem = generate_problem(family, seed)
    with CaseRunner(problem.case, tmp_path, f"{family} {seed}").annotate_failures() as trial:
        assert_exact(trial.query(problem.targets, problem.edits), problem.expected)


@pytest.mark.seeded
@pytest.mark.parametrize("seed", [f"alone{seed}" for seed in get_seeds(1)])
@pytest.mark.parametrize("family", FAMILIES)
def test_single_target_query_matches_unrolling(family, seed, tmp_path):
    """Each query unrolls and prunes a different part of the model."""
    problem = generate_problem(family, seed)
    with CaseRunner(problem.case, tmp_path, f"{family} {seed}").annotate_failures() as trial:
        answers = {}
        for target in problem.targets:
            answers |= trial.query([target], problem.edits)
        assert_exact(answers, problem.expected)


@pytest.mark.seeded
def test_sampled_queries_are_within_reported_errors(tmp_path):
    refusals, cases = [], [(family, f"sampled{seed}") for family in FAMILIES for seed in get_seeds(1)]
    for family, seed in cases:
        problem = generate_problem(family, seed)
        with CaseRunner(problem.case, tmp_path / f"{family}_{seed}", f"{family} {seed}").annotate_failures() as trial:
            try:
                answers = trial.query(problem.targets, problem.edits, method="sample", tolerance=TOLERANCE)
            except RefusedError as refusal:
                # A RefusedError unrelated to sampling would also be raised by this exact query.
                assert_exact(trial.query(problem.targets, problem.edits, method="exact"), problem.expected)
                refusals.append(f"{family} {seed}: {refusal}")
            else:
                assert_within_errors(answers, problem.expected, TOLERANCE)
    assert len(refusals) <= max(1, len(cases) // 10), "\n".join(refusals)


def test_each_occurrence_of_an_aggregate_that_reads_its_owner_is_one_variable(tmp_path):
    problem = generate_problem("newcomers", "sampled3")
    trial = CaseRunner(problem.case, tmp_path, "newcomers sampled3")
    assert_exact(trial.query(problem.targets, problem.edits, method="exact"), problem.expected)


def test_an_impossible_start_is_not_impossible_evidence(tmp_path):
    problem = generate_problem("races", "sampled9")
    trial = CaseRunner(problem.case, tmp_path, "races sampled9")
    answers = trial.query(problem.targets, problem.edits, method="sample", tolerance=TOLERANCE)
    assert_within_errors(answers, problem.expected, TOLERANCE)


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(2))
@pytest.mark.parametrize("family", FAMILIES)
def test_stored_posteriors_equal_unrolling(family, seed, tmp_path):
    problem = generate_problem(family, seed, for_infer=True)
    with CaseRunner(problem.case, tmp_path, f"{family} {seed}").annotate_failures() as trial:
        trial.infer(problem.edits)
        assert_exact(*get_comparable_marginals(trial, problem.expected))
        # Listed fillers and `distinct` count as evidence.
        assert trial.read_published()[1] == pytest.approx(math.log(problem.truth.evidence), abs=EXACT_TOLERANCE)


@pytest.mark.seeded
@pytest.mark.parametrize("seed", [f"views{seed}" for seed in get_seeds(3)])
def test_an_uncertain_reference_is_stored_like_an_attribute(seed, tmp_path):
    problem = generate_problem("among", seed, for_infer=True)
    problem.truth.search.budget, keys = math.inf, [row["id"] for row in problem.case.get_table("Course").rows]
    expected = {
        ("Course", format_label(key), "teacher"): problem.truth.compute_distribution(
            AttributeRead(None, AttributeRead.of("Course", (key,), None).path.append_links("teacher"))
        )
        for key in keys
    }
    with CaseRunner(problem.case, tmp_path, f"among {seed}").annotate_failures() as trial:
        trial.infer(problem.edits)
        assert_exact(*get_comparable_marginals(trial, expected))
