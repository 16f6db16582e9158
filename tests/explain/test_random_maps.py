"""On random models, `map` returns an assignment of maximum probability, as checked by enumeration."""

import re
from collections import Counter

import pytest
from pytest import approx

import prmdb
from explain.test_random_explanations import format_variable_name
from oracle import loopy
from oracle.case import Edits
from oracle.enumeration import EnumerationOracle, expand_target
from oracle.expressions import AttributeRead
from oracle.features import FAMILIES
from oracle.generator import CaseGenerator
from oracle.runner import CaseRunner, get_seeds
from oracle.values import format_label


def compute_assignment_probabilities(case, targets, edits, frame):
    """Return the probability of the assignment in `frame`, and the maximum over all assignments."""
    oracle = EnumerationOracle(case, edits)
    if targets:
        expressions = [
            expression for target in targets for expression in expand_target(oracle.network.instances, target)
        ]
        evaluators = {str(expression): oracle.network.ground(expression) for expression in expressions}
    else:
        evaluators = {
            format_variable_name(variable): oracle.network.ground(AttributeRead.of(*variable))
            for variable in oracle.network.nodes
        }
    assert sorted(frame.variable) == sorted(evaluators)
    totals = Counter()
    for world, weight in oracle.worlds:
        totals[tuple(format_label(evaluators[name](world)) for name in frame.variable)] += weight / oracle.evidence
    return totals[tuple(frame.state)], max(totals.values())


def generate_map_results(family, seed, directory):
    generator = CaseGenerator(seed, FAMILIES[family])
    edits = generator.edits()
    with CaseRunner(generator.case, directory, seed).annotate_failures() as trial:
        for targets in ([], generator.targets(generator.rng.choice([1, 2, 4]))):
            frame = prmdb.open(trial.model).map(*map(str, targets), **edits.to_keywords())
            yield frame, *compute_assignment_probabilities(generator.case, targets, edits, frame)


def assert_exact_map(family, seed, directory):
    for frame, probability, max_probability in generate_map_results(family, seed, directory):
        assert probability == approx(max_probability, rel=1e-9)
        assert set(frame.method) <= {"exact"}
        assert float(re.search(r"probability (\S+)\.$", frame.attrs["notes"][0])[1]) == approx(
            max_probability, rel=1e-3
        )


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(1))
@pytest.mark.parametrize("family", FAMILIES)
def test_exact_assignments_are_the_most_probable(family, seed, tmp_path):
    assert_exact_map(family, seed, tmp_path)


@pytest.mark.seeded
@pytest.mark.parametrize("seed", [f"large{seed}" for seed in get_seeds(2)])
def test_map_is_exact_with_substitution_and_deferred_values(seed, tmp_path, monkeypatch, set_tuning):
    for name in ("_MAX_TABULATED_MERGE_CELLS", "_MAX_TABULATED_FUNCTION_CELLS", "_MAX_TABULATED_STATES"):
        monkeypatch.setattr(f"prmdb.ground.aggregates.decomposition.{name}", 0)
    set_tuning(max_cheap_map_cells=2)
    assert_exact_map("everything", seed, tmp_path)


@pytest.fixture
def limit_factor_size(set_tuning):
    """A function that lowers the factor size limits, so that an enumerable model is too large for exact elimination."""

    def set_limit(max_cells):
        set_tuning(max_factor_size=max_cells, max_cheap_map_cells=max_cells)

    return set_limit


@pytest.mark.seeded
@pytest.mark.parametrize("seed", [f"narrow{seed}" for seed in get_seeds(1)])
@pytest.mark.parametrize("family", ["chains", "everything"])
def test_approximate_assignment_is_feasible_and_labeled(family, seed, tmp_path, limit_factor_size):
    limit_factor_size(4)
    for frame, probability, max_probability in generate_map_results(family, seed, tmp_path):
        assert probability > 0
        assert probability == approx(max_probability, rel=1e-9) or set(frame.method) == {"approximate"}


@pytest.mark.parametrize("example", [loopy.build_league_case, loopy.build_ratings_case])
def test_local_search_finds_optimum_of_small_loopy_model(example, tmp_path, limit_factor_size, monkeypatch):
    limit_factor_size(16)
    monkeypatch.setattr("prmdb.engines.map_search.local_search._MAX_CELLS", 16)
    case, _ = example()
    model = prmdb.open(CaseRunner(case, tmp_path, 0).model)
    frame = model.map()
    probability, max_probability = compute_assignment_probabilities(case, [], Edits(), frame)
    assert probability == approx(max_probability, rel=1e-9)
    assert set(frame.method) == {"approximate"}
    assert "may not be the most probable" in frame.attrs["notes"][0]
    with pytest.raises(prmdb.RefusedError, match="method='auto'"):
        model.map(method="exact")
