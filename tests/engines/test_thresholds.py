"""With lowered size thresholds, small models exercise the code paths for large ones and must equal enumeration."""

import pytest

from oracle.enumeration import EnumerationOracle
from oracle.features import FAMILIES, TREE
from oracle.generator import CaseGenerator
from oracle.runner import CaseRunner, assert_exact, assert_published, assert_within_errors, get_seeds
from prmdb import RefusedError

TOLERANCE = 0.02

SUBSTITUTED = {
    "ground.aggregates.decomposition._MAX_TABULATED_MERGE_CELLS": 0,
    "ground.aggregates.decomposition._MAX_TABULATED_FUNCTION_CELLS": 0,
    "ground.aggregates.decomposition._MAX_TABULATED_STATES": 1,
    "ground.aggregates.monoids._MAX_BLOCK_SIZE": 2,
    "compiler.aggregates._MAX_CAP": 0,
}
MIN_FILL = {"max_cheap_bucket_log2_cells": -1}
ROUNDS = {"max_cheap_bucket_log2_cells": -1, "max_min_fill_variables": 0}
BATCHED = {
    "engines.elimination.plan.MAX_STEP_CELLS": 32,
    "engines.elimination.zeros._BATCH_CELLS": 4,
    "output.views._MAX_DENSE_STATES": 1,
}
DEEP = {
    "ground.recursive_domains._MAX_SHARED_ITERATIONS": 0,
    "arrays._MAX_NUMPY_PASSES": 0,
    "compiler.decomposition._MAX_PARENTS": 1,
    "compiler.noisy_products._MAX_UNKNOWN_PARENTS": 1,
    "compiler.decomposition._MAX_CONFIGURATIONS": 2,
    "compiler.decomposition._MAX_STEP_CONFIGURATIONS": 2,
}
NOTHING_ELIMINATED = {"engines.gibbs.schedule._MAX_CELLS": 1}
LITTLE_ELIMINATED = {"engines.gibbs.schedule._MAX_CELLS": 6}
NARROW_BLOCKS = {"engines.gibbs.blocks._MAX_CELLS": 4}

EXACT_PATHS = {
    "min-fill": SUBSTITUTED | MIN_FILL,
    "rounds": SUBSTITUTED | ROUNDS | BATCHED,
    "deep": DEEP | BATCHED,
    "narrowed": {"min_variables_for_subgraph": 0},
}
SAMPLED_PATHS = {
    "blocks": NOTHING_ELIMINATED,
    "substituted": SUBSTITUTED | LITTLE_ELIMINATED | BATCHED,
    "rejection": NOTHING_ELIMINATED | NARROW_BLOCKS,
}


@pytest.fixture
def set_thresholds(monkeypatch, set_tuning):
    """A function that sets fields of `TuningConfig` by name, and the sizes inside one algorithm by dotted path."""

    def set_values(thresholds):
        for name, value in thresholds.items():
            if "." in name:
                monkeypatch.setattr(f"prmdb.{name}", value)
            else:
                set_tuning(**{name: value})

    return set_values


@pytest.mark.seeded
@pytest.mark.parametrize("seed_number", get_seeds(2))
@pytest.mark.parametrize("family", ["aggregates", "everything"])
@pytest.mark.parametrize("path", EXACT_PATHS)
def test_ground_variable_elimination_equals_enumeration(path, family, seed_number, tmp_path, set_thresholds):
    set_thresholds(EXACT_PATHS[path])
    generator = CaseGenerator(seed := f"{path}{seed_number}", FAMILIES[family])
    targets, modifiers = generator.targets(), generator.edits()
    enumeration = EnumerationOracle(generator.case, modifiers)
    with CaseRunner(generator.case, tmp_path, seed).annotate_failures() as trial:
        assert_exact(trial.query(targets, modifiers, method="exact", executor="numpy"), enumeration.query(targets))
        if seed_number % 3 == 0:
            trial.infer(modifiers, method="exact", executor="numpy")
            assert_published(trial, enumeration)


@pytest.mark.seeded
@pytest.mark.parametrize("seed_number", get_seeds(3))
@pytest.mark.parametrize(
    "features", [TREE, TREE._replace(optional_references=True, subclasses=True)], ids=["plain", "optional"]
)
def test_hierarchical_plan_with_component_filter_equals_enumeration(features, seed_number, tmp_path, set_thresholds):
    set_thresholds({"min_component_count": 1, "min_variables_for_sql": 0})
    generator = CaseGenerator(seed := f"focus{seed_number}", features)
    targets, modifiers = generator.targets(), generator.edits()
    enumeration = EnumerationOracle(generator.case, modifiers)
    with CaseRunner(generator.case, tmp_path, seed).annotate_failures() as trial:
        # The component filter applies only to queries about a few rows, so query each target separately.
        for target in targets:
            assert_exact(trial.query([target], modifiers, method="exact"), enumeration.query([target]))


@pytest.mark.seeded
@pytest.mark.parametrize("path", SAMPLED_PATHS)
def test_gibbs_schedules_match_enumeration_within_error_bounds(path, tmp_path, set_thresholds):
    set_thresholds(SAMPLED_PATHS[path])
    success_count, seed_numbers = 0, get_seeds(6)
    for seed_number in seed_numbers:
        generator = CaseGenerator(seed := f"{path}{seed_number}", FAMILIES["everything"])
        targets, modifiers = generator.targets(), generator.edits()
        with CaseRunner(generator.case, tmp_path / seed, seed).annotate_failures() as trial:
            try:
                answers = trial.query(targets, modifiers, method="sample", tolerance=TOLERANCE, seed=seed_number)
            except RefusedError:
                continue
            assert_within_errors(answers, EnumerationOracle(generator.case, modifiers).query(targets), TOLERANCE)
            success_count += 1
    assert success_count >= len(seed_numbers) / 2
