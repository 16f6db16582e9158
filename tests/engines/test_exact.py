"""Exact answers equal enumeration on random models, through both executors."""

import re

import pytest

from oracle.enumeration import EnumerationOracle
from oracle.features import FAMILIES
from oracle.generator import CaseGenerator
from oracle.runner import CaseRunner, assert_exact, assert_published, assert_within_errors, get_seeds
from prmdb import ImpossibleEvidenceError, RefusedError

EXECUTORS = [*((family, "numpy") for family in FAMILIES), ("tree", "duckdb")]


def check_query(generator, trial, **options):
    targets, modifiers = generator.targets(), generator.edits()
    expected = EnumerationOracle(generator.case, modifiers).query(targets)
    try:
        answers = trial.query(targets, modifiers, method="exact", **options)
    except RefusedError as error:
        # An exact mode is exponential in its distinct values. Past that documented limit, the sampler must answer.
        if not re.search(r"mode\(.* can take too many different values", error.problem):
            raise
        assert_within_errors(trial.query(targets, modifiers, tolerance=0.02, **options), expected, 0.02)
    else:
        assert_exact(answers, expected)


def check_infer(generator, trial, **options):
    modifiers = generator.edits()
    trial.infer(modifiers, method="exact", **options)
    assert_published(trial, EnumerationOracle(generator.case, modifiers))


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(12))
@pytest.mark.parametrize(("family", "executor"), EXECUTORS)
def test_query_equals_enumeration(family, executor, seed, tmp_path):
    generator = CaseGenerator(seed, FAMILIES[family])
    with CaseRunner(generator.case, tmp_path, seed).annotate_failures() as trial:
        check_query(generator, trial, executor=executor)


@pytest.mark.seeded
@pytest.mark.parametrize("seed", [f"infer{seed}" for seed in get_seeds(5)])
@pytest.mark.parametrize(("family", "executor"), EXECUTORS)
def test_infer_equals_enumeration(family, executor, seed, tmp_path):
    generator = CaseGenerator(seed, FAMILIES[family])
    with CaseRunner(generator.case, tmp_path, seed).annotate_failures() as trial:
        check_infer(generator, trial, executor=executor)


@pytest.mark.seeded
@pytest.mark.parametrize("seed", [f"any{seed}" for seed in get_seeds(3)])
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "tree"])
def test_duckdb_equals_enumeration(family, seed, tmp_path, monkeypatch):
    monkeypatch.setattr("prmdb.engines.elimination.sql.layout._MIN_COMPARED_BUCKETS", 2)
    generator = CaseGenerator(seed, FAMILIES[family])
    with CaseRunner(generator.case, tmp_path, seed).annotate_failures() as trial:
        check_infer(generator, trial, executor="duckdb")


@pytest.mark.seeded
@pytest.mark.parametrize("seed", [f"impossible{seed}" for seed in get_seeds(5)])
@pytest.mark.parametrize(("family", "executor"), [("zeros", "numpy"), ("everything", "numpy"), ("tree", "duckdb")])
def test_impossible_given_is_an_error(family, executor, seed, tmp_path):
    generator = CaseGenerator(seed, FAMILIES[family])
    with (
        CaseRunner(generator.case, tmp_path, seed).annotate_failures() as trial,
        pytest.raises(ImpossibleEvidenceError),
    ):
        trial.query(generator.targets(1), generator.generate_impossible_edits(), executor=executor)
