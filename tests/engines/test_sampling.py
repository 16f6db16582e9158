"""Sampled posteriors are close to enumeration, and their confidence intervals have the nominal coverage."""

import pytest

from oracle import loopy
from oracle.case import Edits
from oracle.enumeration import EnumerationOracle
from oracle.features import FAMILIES
from oracle.generator import CaseGenerator
from oracle.runner import CaseRunner, assert_within_errors, get_seeds
from prmdb import RefusedError

TOLERANCE = 0.02


@pytest.mark.seeded
@pytest.mark.parametrize("family", FAMILIES)
def test_sampling_matches_enumeration_within_error_bounds(family, tmp_path):
    refusals, seed_numbers = [], get_seeds(5)
    for seed_number in seed_numbers:
        seed = f"sample{seed_number}"
        generator = CaseGenerator(seed, FAMILIES[family])
        targets, modifiers = generator.targets(), generator.edits()
        enumeration = EnumerationOracle(generator.case, modifiers)
        with CaseRunner(generator.case, tmp_path / seed, seed).annotate_failures() as trial:
            try:
                answers = trial.query(
                    targets, modifiers, method="sample", tolerance=TOLERANCE, seed=seed_number, max_seconds=30
                )
            except RefusedError as error:
                if not enumeration.has_hard_zeros:
                    raise
                refusals.append(f"{trial.report()}\n{error}")
            else:
                assert_within_errors(answers, enumeration.query(targets), TOLERANCE)
    assert len(refusals) <= max(1, len(seed_numbers) // 10), "\n\n".join(refusals)


@pytest.mark.seeded
@pytest.mark.parametrize("build_case", [loopy.build_league_case, loopy.build_ratings_case])
def test_95_percent_intervals_have_nominal_coverage(build_case, tmp_path):
    case, targets = build_case()
    expected = EnumerationOracle(case).query(targets)
    is_covered, seed_numbers = [], get_seeds(40)
    with CaseRunner(case, tmp_path, f"0 to {seed_numbers[-1]}").annotate_failures() as trial:
        for seed in seed_numbers:
            answers = trial.query(targets, Edits(), method="sample", tolerance=TOLERANCE, seed=seed)
            assert_within_errors(answers, expected, TOLERANCE)
            is_covered += [
                abs(answer.probability - expected[variable][state]) <= answer.error
                for variable, states in answers.items()
                for state, answer in states.items()
                if answer.method == "sampled"
            ]
        assert len(is_covered) >= 10 * len(seed_numbers), "too little was sampled to judge the intervals"
        assert 0.91 <= sum(is_covered) / len(is_covered) <= 0.99
