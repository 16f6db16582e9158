"""Belief propagation matches enumeration on trees, and approximates it on graphs with weak loops."""

import pytest

import prmdb
from oracle import loopy
from oracle.case import Edits
from oracle.enumeration import EnumerationOracle
from oracle.expressions import AGGREGATES
from oracle.features import FAMILIES, TREE
from oracle.generator import CaseGenerator
from oracle.runner import EXACT_TOLERANCE, CaseRunner, get_comparable_marginals, get_seeds


def compute_max_error(actual, expected):
    assert actual.keys() == expected.keys()
    assert {estimate.method for states in actual.values() for estimate in states.values()} == {"approximate"}
    return max(
        abs((actual[name][state].probability if state in actual[name] else 0) - distribution.get(state, 0))
        for name, distribution in expected.items()
        for state in {*distribution, *actual[name]}
    )


@pytest.mark.seeded
@pytest.mark.parametrize("features", [TREE, TREE._replace(aggregates=tuple(AGGREGATES))], ids=["ranks", "aggregates"])
def test_trees_equal_enumeration(features, tmp_path):
    """Rows that form a tree can still have loops among their attributes; the result's notes report them."""
    tree_count, trial_seeds = 0, get_seeds(12)
    for seed in trial_seeds:
        generator = CaseGenerator(f"bp{seed}", features)
        edits = generator.edits()
        with CaseRunner(generator.case, tmp_path / str(seed), seed).annotate_failures() as trial:
            result = prmdb.open(trial.model).infer(out=trial.results, method="bp", **edits.to_keywords())
            if "met no loop" in result.attrs["notes"][0]:
                tree_count += 1
                assert (
                    compute_max_error(
                        *get_comparable_marginals(trial, EnumerationOracle(generator.case, edits).compute_marginals())
                    )
                    < EXACT_TOLERANCE
                )
    assert tree_count >= len(trial_seeds) / 3


@pytest.mark.parametrize("model", [loopy.build_league_case, loopy.build_ratings_case])
def test_weak_loops_approximate_enumeration(model, tmp_path):
    case, targets = model()
    answers = CaseRunner(case, tmp_path, 0).query(targets[:-1], Edits(), method="bp")
    assert 1e-6 < compute_max_error(answers, EnumerationOracle(case).query(targets[:-1])) < 0.03


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(4))
@pytest.mark.parametrize("family", ["tree", "everything"])
def test_impossible_given_is_an_error(family, seed, tmp_path):
    generator = CaseGenerator(f"impossible{seed}", FAMILIES[family])
    with (
        CaseRunner(generator.case, tmp_path, seed).annotate_failures() as trial,
        pytest.raises(prmdb.ImpossibleEvidenceError),
    ):
        trial.query(generator.targets(1), generator.generate_impossible_edits(), method="bp")
