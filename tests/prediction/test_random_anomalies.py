"""On random models, `anomalies` matches enumeration without each observation, and `predict` matches it with all."""

from dataclasses import replace

import pytest
from pytest import approx

import prmdb
from oracle import loopy
from oracle.case import Edits
from oracle.enumeration import EnumerationOracle, OracleNetwork
from oracle.expressions import AttributeRead
from oracle.features import FAMILIES
from oracle.generator import CaseGenerator
from oracle.runner import EXACT_TOLERANCE, CaseRunner, get_seeds
from oracle.values import format_label

TOLERANCE = 0.02


def generate_case(family, seed):
    """Return a case, its edits, and a class and an attribute of it that is observed on some row."""
    for attempt in range(100):
        generator = CaseGenerator(f"{seed}-{attempt}", FAMILIES[family]._replace(most_worlds=100))
        case, edits = generator.case, generator.edits()
        names = [
            (root, name)
            for (root, _, name), node in OracleNetwork(case, edits).nodes.items()
            if node.observed is not None and name in case.classes[root].attributes
        ]
        if names:
            return case, edits, *generator.rng.choice(names)
    raise AssertionError("no case has an observation")


def get_keys(frame, first_column):
    return [", ".join(map(str, row)) for row in frame.loc[:, :first_column].iloc[:, :-1].itertuples(index=False)]


def assert_matches_enumeration(case, edits, root, name, runner, get_tolerance, **options):
    frame = prmdb.open(runner.model).anomalies(f"{root}.{name}", **edits.to_keywords(), **options)
    rows = dict(zip(get_keys(frame, "observed"), frame.itertuples(), strict=True))
    for variable, node in OracleNetwork(case, edits).nodes.items():
        if variable[::2] == (root, name) and node.observed is not None:
            read, row = AttributeRead.of(*variable), rows.pop(", ".join(map(format_label, variable[1])))
            expected = EnumerationOracle(case, replace(edits, forget=[*edits.forget, read])).compute_distribution(read)
            # A boolean may be stored as 0 or 1.
            probability = expected[
                format_label(bool(node.observed) if "true" in expected or "false" in expected else node.observed)
            ]
            assert row.probability == approx(probability, abs=get_tolerance(row)), row
            if row.method == "exact":
                assert row.p_value == approx(sum(mass for mass in expected.values() if mass <= probability + 1e-12))
    assert not rows
    assert (frame["p_value"].diff().dropna() >= -1e-9).all()
    return frame


def get_exact_tolerance(row):
    assert (row.method, row.error) == ("exact", 0)
    return EXACT_TOLERANCE


def get_sampled_tolerance(row):
    assert row.error <= TOLERANCE
    return 2 * row.error + EXACT_TOLERANCE


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(1))
@pytest.mark.parametrize("family", ["zeros", "pedigrees", "aggregates", "subclasses"])
def test_exact_anomalies_equal_enumeration_in_one_run(family, seed, tmp_path, monkeypatch):
    monkeypatch.delattr("prmdb.prediction.anomalies.record_separate_runs")
    case, edits, root, name = generate_case(family, seed)
    with CaseRunner(case, tmp_path, seed).annotate_failures() as runner:
        assert_matches_enumeration(case, edits, root, name, runner, get_exact_tolerance)


@pytest.mark.seeded
@pytest.mark.parametrize("seed", [f"sql{seed}" for seed in get_seeds(1)])
@pytest.mark.parametrize("family", ["zeros"])
def test_anomalies_in_duckdb_equal_enumeration(family, seed, tmp_path):
    case, edits, root, name = generate_case(family, seed)
    with CaseRunner(case, tmp_path, seed).annotate_failures() as runner:
        assert_matches_enumeration(case, edits, root, name, runner, get_exact_tolerance, executor="duckdb")


@pytest.mark.seeded
@pytest.mark.parametrize("seed", [f"sampled{seed}" for seed in get_seeds(1)])
@pytest.mark.parametrize("family", ["pedigrees"])
def test_sampled_anomalies_match_enumeration_within_error(family, seed, tmp_path, monkeypatch):
    monkeypatch.setattr("prmdb.prediction.anomalies._MAX_SEPARATE_RUNS", 0)
    case, edits, root, name = generate_case(family, seed)
    with CaseRunner(case, tmp_path, seed).annotate_failures() as runner:
        assert_matches_enumeration(
            case, edits, root, name, runner, get_sampled_tolerance, method="sample", tolerance=TOLERANCE
        )


def test_sampled_league_needs_no_run_per_observation(tmp_path, monkeypatch):
    monkeypatch.delattr("prmdb.prediction.anomalies.record_separate_runs")
    model = prmdb.open(CaseRunner(loopy.build_league_case()[0], tmp_path, 0).model)
    exact, sampled = (
        model.anomalies("Game.result", method=method, tolerance=TOLERANCE).sort_values(by=list(keys), ignore_index=True)
        for keys in [model.predict("Game.result").columns[:2]]
        for method in ("exact", "sample")
    )
    assert (len(sampled), set(sampled["method"])) == (19, {"sampled"})
    assert (abs(sampled["probability"] - exact["probability"]) <= 2 * sampled["error"]).all()
    assert sampled["error"].max() <= TOLERANCE


@pytest.mark.seeded
@pytest.mark.parametrize("seed", [f"predict{seed}" for seed in get_seeds(1)])
@pytest.mark.parametrize("family", ["subclasses"])
def test_predictions_equal_enumeration(family, seed, tmp_path):
    case, _, root, _ = generate_case(family, seed)
    oracle = EnumerationOracle(case, Edits())
    with CaseRunner(case, tmp_path, seed).annotate_failures() as runner:
        for name in (name for name, attribute in case.classes[root].attributes.items() if attribute.value is None):
            frame = prmdb.open(runner.model).predict(f"{root}.{name}")
            rows = dict(zip(get_keys(frame, name), frame.to_dict("records"), strict=True))
            for variable, node in oracle.network.nodes.items():
                if variable[::2] == (root, name) and node.observed is None:
                    row = rows.pop(", ".join(map(format_label, variable[1])))
                    expected = oracle.compute_distribution(AttributeRead.of(*variable))
                    assert {state: row[f"{name}_{state}"] for state in expected} == approx(expected)
            assert not rows
