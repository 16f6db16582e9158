"""Belief propagation on open-world models: fills, counts, choices and recursion."""

import pytest

import prmdb
from engines.test_bp_enumeration import compute_max_error
from oracle.open_world.families import FAMILIES
from oracle.open_world.problems import generate_problem
from oracle.runner import EXACT_TOLERANCE, CaseRunner, get_comparable_marginals, get_seeds

ANCESTRY = """
classes:
  Person:
    rows: [{id: 1, shows: true}]
    references: {mother: {to: Person}}
    attributes:
      carries: {p: CASE WHEN mother.carries THEN 0.7 ELSE 0.1 END}
      shows: {p: CASE WHEN carries THEN 0.9 ELSE 0.2 END}
"""


@pytest.mark.seeded
def test_bp_matches_unrolling_on_trees_and_preserves_support(tmp_path):
    tree_count = failure_count = 0
    trial_cases = [(family, seed) for family in FAMILIES for seed in get_seeds(1)]
    for family, seed in trial_cases:
        problem = generate_problem(family, seed, for_infer=True)
        with CaseRunner(problem.case, tmp_path / f"{family}{seed}", f"{family} {seed}").annotate_failures() as trial:
            try:
                result = prmdb.open(trial.model).infer(out=trial.results, method="bp", **problem.edits.to_keywords())
            except prmdb.ToleranceError:
                # Loopy belief propagation need not converge.
                failure_count += 1
                continue
            answers, expected = get_comparable_marginals(trial, problem.expected)
            for name, distribution in expected.items():
                assert all(
                    answers[name][state].probability > 0
                    for state in distribution
                    if distribution[state] > EXACT_TOLERANCE
                ), name
            if "met no loop" in result.attrs["notes"][0]:
                tree_count += 1
                assert compute_max_error(answers, expected) < EXACT_TOLERANCE
    assert tree_count >= len(trial_cases) / 4
    assert failure_count <= len(trial_cases) // 10


def test_infinite_recursion_uses_stationary_distribution(tmp_path):
    (tmp_path / "m.yaml").write_text(ANCESTRY)
    result = prmdb.open(tmp_path / "m.yaml").query("Person[1].carries", method="bp")
    assert result.probability.tolist() == pytest.approx([0.4, 0.6], abs=1e-5)
    assert set(result.method) == {"approximate"}
