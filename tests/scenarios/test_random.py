"""On random models, `whatif` matches enumeration of the edited data."""

import pytest
from pytest import approx

from oracle.features import FAMILIES
from oracle.generator import CaseGenerator
from oracle.runner import EXACT_TOLERANCE, CaseRunner, get_seeds
from prmdb import QuestionError, RefusedError
from scenarios.batches import ScenarioBatch
from scenarios.random_scenarios import EVIDENCE_MOVES, OBSERVATION_MOVES, ROW_MOVES

TOLERANCE = 0.02


def generate_batch(family, seed, move_sets, count):
    generator = CaseGenerator(seed, FAMILIES[family])
    targets = generator.targets(generator.rng.choice([1, 1, 2, 4]))
    return generator.case, ScenarioBatch(generator, targets, generator.edits(), move_sets, count)


def check_exact(family, seed, directory):
    case, batch = generate_batch(
        family, seed, [OBSERVATION_MOVES, EVIDENCE_MOVES, ROW_MOVES, EVIDENCE_MOVES + ROW_MOVES], 14
    )
    with CaseRunner(case, directory, seed).annotate_failures() as trial:
        for row, baseline, probability in batch.iter_comparisons(trial):
            expected = approx((baseline, probability, probability - baseline, 0), abs=EXACT_TOLERANCE, nan_ok=True)
            lines = batch.scenarios[row.scenario].lines
            assert (row.baseline, row.probability, row.delta, row.error) == expected, (row, lines)
            assert row.method == "exact"


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(1))
@pytest.mark.parametrize("family", FAMILIES)
def test_exact_answers_equal_enumeration(family, seed, tmp_path):
    check_exact(family, seed, tmp_path)


@pytest.mark.seeded
@pytest.mark.parametrize("seed", [f"small{seed}" for seed in get_seeds(1)])
@pytest.mark.parametrize("family", ["chains", "tree"])
def test_small_batches_give_the_same_answers(family, seed, tmp_path, monkeypatch):
    monkeypatch.setattr("prmdb.scenarios.reevaluation._MAX_BATCH_ROWS", 15)
    monkeypatch.setattr("prmdb.engines.elimination.incremental._BATCH_CELLS", 100)
    check_exact(family, seed, tmp_path)


@pytest.mark.seeded
@pytest.mark.parametrize("seed", [f"twin{seed}" for seed in get_seeds(1)])
@pytest.mark.parametrize("family", ["aggregates", "pedigrees"])
def test_twin_networks_give_the_same_answers(family, seed, tmp_path, monkeypatch):
    monkeypatch.setattr("prmdb.scenarios.run._MIN_TWIN_GAIN", 1e-9)
    check_exact(family, seed, tmp_path)


@pytest.mark.seeded
@pytest.mark.parametrize("seed", [f"one{seed}" for seed in get_seeds(1)])
@pytest.mark.parametrize("family", ["zeros", "pedigrees", "subclasses"])
def test_invalid_scenario_is_reported_by_name(family, seed, tmp_path):
    case, batch = generate_batch(family, seed, [("remove", "set_reference")], 30)
    with CaseRunner(case, tmp_path, seed).annotate_failures() as trial:
        if not batch.invalid_scenarios:
            pytest.skip("no edit breaks this case")
        with pytest.raises(QuestionError, match="scenario broken"):
            batch.run_whatif(trial, dict(list(batch.scenarios.items())[:2]) | {"broken": batch.invalid_scenarios[0]})


@pytest.mark.seeded
@pytest.mark.parametrize("seed", [f"sampled{seed}" for seed in get_seeds(1)])
@pytest.mark.parametrize("family", FAMILIES)
def test_sampled_deltas_are_within_reported_errors(family, seed, tmp_path):
    case, batch = generate_batch(family, seed, [OBSERVATION_MOVES, OBSERVATION_MOVES, EVIDENCE_MOVES, ROW_MOVES], 8)
    with CaseRunner(case, tmp_path, seed).annotate_failures() as trial:
        try:
            compared = list(batch.iter_comparisons(trial, method="sample", tolerance=TOLERANCE, max_seconds=20))
        except RefusedError:
            assert FAMILIES[family].hard_zeros or FAMILIES[family].values
            pytest.skip("the sampler refuses these hard zeros")
        for row, baseline, probability in compared:
            assert row.error <= TOLERANCE
            assert row.probability == approx(probability, abs=3 * TOLERANCE), row
            assert row.delta == approx(probability - baseline, abs=3 * row.error + TOLERANCE / 10, nan_ok=True), row
