"""On random models, the summaries of totals in `whatif` and `query` match enumeration of the edited data."""

import math
from collections import Counter

import pytest
from pytest import approx

from oracle.features import FAMILIES
from oracle.generator import CaseGenerator
from oracle.runner import CaseRunner, get_seeds
from prmdb.tuning import override_tuning
from scenarios.batches import ScenarioBatch
from scenarios.random_scenarios import EVIDENCE_MOVES, ROW_MOVES

BARREN_MOVES = ("set_column", "set_cohort", "set_reference", "add", "do", "do_cohort", "demote")
INTERVAL = 0.7071


def generate_batch(family, seed):
    generator = CaseGenerator(seed, FAMILIES[family])
    targets = {str(target): target for target in generator.totals(4)}
    moves = [BARREN_MOVES, BARREN_MOVES, EVIDENCE_MOVES + ROW_MOVES]
    return generator.case, ScenarioBatch(generator, list(targets.values()), generator.edits(), moves, 8)


def parse_distribution(probabilities):
    """Return the probability of each number, given that it is not NULL, in ascending order; None if it is text."""
    distribution = Counter()
    for label, probability in probabilities.items():
        if label != "NULL" and probability:
            try:
                distribution[float({"true": 1, "false": 0}.get(label, label))] += float(probability)
            except ValueError:
                return None
    return {value: distribution[value] / distribution.total() for value in sorted(distribution)}


def compute_summary(distribution):
    if not distribution:
        return (math.nan,) * 4
    mean = sum(value * probability for value, probability in distribution.items())
    variance = sum((value - mean) ** 2 * probability for value, probability in distribution.items())
    limits = (
        next(value for value in distribution if compute_cdf(distribution, value) >= level)
        for level in ((1 - INTERVAL) / 2, (1 + INTERVAL) / 2)
    )
    return mean, math.sqrt(variance), *limits


def compute_cdf(distribution, limit):
    return sum(probability for value, probability in distribution.items() if value <= limit)


def iter_comparisons(family, seed, directory, **options):
    """Yield each summary row of a target, with the exact distributions in the baseline and in its scenario."""
    case, batch = generate_batch(family, seed)
    with CaseRunner(case, directory, seed).annotate_failures() as trial:
        rows = batch.run_whatif(trial, batch.scenarios, summary=True, interval=INTERVAL, **options)
        baselines = batch.baseline.query(batch.targets)
        for name, scenario in batch.scenarios.items():
            scenario_rows = [row for row in rows if row.scenario == name]
            if (expected := scenario.compute_expected()) is None:
                assert [row.method for row in scenario_rows] == ["impossible"], scenario.lines
                continue
            for variable in baselines:
                (row,) = (row for row in scenario_rows if row.variable == variable)
                yield row, parse_distribution(baselines[variable]), parse_distribution(expected[variable])


@pytest.mark.seeded
@pytest.mark.parametrize("seed", [f"totals{seed}" for seed in get_seeds(1)])
@pytest.mark.parametrize("family", ["zeros", "subclasses"])
def test_exact_summaries_equal_enumeration(family, seed, tmp_path):
    for row, baseline, distribution in iter_comparisons(family, seed, tmp_path):
        summary, baseline_mean = compute_summary(distribution), compute_summary(baseline)[0]
        expected = approx((baseline_mean, summary[0] - baseline_mean, *summary, 0), abs=1e-7, nan_ok=True)
        assert (row.baseline, row.delta, row.mean, row.sd, row.lower, row.upper, row.error) == expected, row
        assert row.method == "exact"


@pytest.mark.seeded
@pytest.mark.parametrize("seed", [f"sampled totals{seed}" for seed in get_seeds(1)])
@pytest.mark.parametrize("method", ["auto", "sample"])
def test_sampled_summaries_are_within_reported_errors(method, seed, tmp_path):
    with override_tuning(max_exact_interval_cells=0):
        comparisons = iter_comparisons("chains", seed, tmp_path, method=method, tolerance=0.02)
        defined_comparisons = [comparison for comparison in comparisons if comparison[2]]
    assert defined_comparisons
    for row, baseline, distribution in defined_comparisons:
        mean, sd, _, _ = compute_summary(distribution)
        span = max(distribution) - min(distribution)
        assert row.delta == approx(mean - compute_summary(baseline)[0], abs=3 * row.error + 1e-7, nan_ok=True), row
        assert row.sd == approx(sd, abs=1e-7 if row.method == "exact" else 0.06 * span + 1e-7), row
        for limit, level in ((row.lower, (1 - INTERVAL) / 2), (row.upper, (1 + INTERVAL) / 2)):
            assert (
                compute_cdf(distribution, limit - 1e-9) - 0.05 < level < compute_cdf(distribution, limit + 1e-9) + 0.05
            )
