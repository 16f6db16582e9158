"""The sampler's error bounds cover multimodal posteriors, and its exceptions state their cause."""

import random

import numpy as np
import pytest

import prmdb
from oracle.hard_models import BUILDERS, build_hard_model, build_label_switching, format_communities
from oracle.runner import get_seeds
from prmdb.engines.gibbs import blocks, chains, mode_search

TOLERANCE = 0.03


@pytest.fixture
def open_model(tmp_path):
    def open_text(text):
        (path := tmp_path / "model.yaml").write_text(text)
        return prmdb.open(path)

    return open_text


def query_true(model, queries, **options):
    """Return the probability and the error of `true` for each of `queries`."""
    frame = model.query(*queries, method="sample", **options)
    rows = frame[frame.state == "true"]
    assert len(rows) == len(queries)
    return rows.probability.to_numpy(), rows.error.to_numpy()


@pytest.mark.seeded
def test_intervals_cover_closed_forms(open_model):
    scores, refusals, cases = [], [], [(family, seed) for family in BUILDERS for seed in get_seeds(4)]
    for family, seed in cases:
        text, expected = build_hard_model(family, seed)
        try:
            probabilities, errors = query_true(open_model(text), expected, tolerance=TOLERANCE, seed=seed)
        except (prmdb.ToleranceError, prmdb.RefusedError) as refusal:
            refusals.append(f"{family} {seed}: {refusal}")
            continue
        assert errors.max() <= TOLERANCE
        scores.append(abs(probabilities - list(expected.values())) / errors)
        assert scores[-1].max() < 5, (family, seed, probabilities, errors, expected)
    assert len(refusals) <= len(cases) // 20, "\n".join(refusals)
    assert (np.concatenate(scores) <= 1).mean() >= 0.93


@pytest.mark.parametrize(
    ("family", "sql"),
    [
        ("rare_cause", "SELECT fault AS answer FROM Plant"),
        ("derived_cause", "SELECT fault AS answer FROM Plant"),
        ("phase_transition", "SELECT count(DISTINCT camp) = 1 AS answer FROM Person WHERE id < 2"),
        ("biased_order", "SELECT camp = 1 AS answer FROM Person WHERE id = 0"),
    ],
)
def test_simulate_weights_modes_correctly(open_model, family, sql):
    text, expected = build_hard_model(family, 0)
    row = open_model(text).simulate(sql, worlds=2000).set_index("answer").loc[True]
    assert row.error < 0.04
    assert row.probability == pytest.approx(next(iter(expected.values())), abs=2 * row.error)


def test_modes_do_not_depend_on_threads(open_model):
    text, expected = build_label_switching(random.Random(0), label_count=3)
    results = [query_true(open_model(text), expected, tolerance=TOLERANCE, threads=threads) for threads in (1, 3)]
    np.testing.assert_array_equal(*results)


@pytest.fixture
def many_modes(open_model, monkeypatch):
    """A model with 5,040 equivalent modes, which is more than the search can enumerate."""
    monkeypatch.setattr(mode_search, "_MAX_MIXING_WINDOW", 64)
    return open_model(format_communities(size=21, label_count=7, affinity=0.999))


@pytest.mark.parametrize("query", ["Person[0].camp = 1", "Person[0].camp"])
def test_unenumerated_modes_raise_tolerance_error(many_modes, query):
    with pytest.raises(prmdb.ToleranceError, match=r"the chains disagree about .*Person\[0\].camp") as raised:
        many_modes.query(query, method="sample")
    assert "max_seconds" not in str(raised.value)


def test_query_invariant_across_modes_succeeds(open_model, monkeypatch):
    monkeypatch.setattr(mode_search, "_MAX_MIXING_WINDOW", 64)
    model = open_model(format_communities(size=36, label_count=6, affinity=0.75))
    probabilities, errors = query_true(model, ["Person[0].camp = Person[6].camp"], tolerance=TOLERANCE)
    assert probabilities[0] + errors[0] > 0.999


def test_oversized_aggregate_error_reports_dependent_count(open_model, monkeypatch):
    monkeypatch.setattr(blocks, "_MAX_DERIVED_UPDATES", 10)
    text, expected = build_hard_model("threshold_count", 0)
    with pytest.raises(prmdb.RefusedError, match=r"too many computed values and probabilities depend on Coin\.up"):
        open_model(text).query(*expected, method="sample")


def set_seconds_per_sweep(monkeypatch, seconds):
    monkeypatch.setattr(chains.GibbsChains, "get_elapsed_seconds", lambda self: self.sweeps * seconds)


@pytest.mark.parametrize("command", ["query", "simulate"])
def test_timeout_in_warmup_reports_warmup(open_model, monkeypatch, command):
    set_seconds_per_sweep(monkeypatch, 1)
    model = open_model(build_hard_model("rare_cause", 0).text)
    with pytest.raises(prmdb.ToleranceError, match="warm-up did not finish within max_seconds 10") as raised:
        if command == "query":
            model.query("Plant[0].fault", tolerance=0.5, max_seconds=10)
        else:
            model.simulate("SELECT fault FROM Plant", max_seconds=10)
    assert "tolerance" not in str(raised.value)


@pytest.mark.parametrize(
    ("tolerance", "message"),
    [
        (0.5, "the planned number of sweeps does not fit in max_seconds 60"),
        (0.002, r"tolerance 0.002 was not met: max_seconds 60 expired. .* P\(Plant\[0\].fault = "),
        (1e-6, "tolerance 1e-06 was not met: it would take about"),
    ],
)
def test_timeout_after_warmup_reports_tolerance_only_if_unmet(open_model, monkeypatch, tolerance, message):
    extend = chains._extend_run

    def extend_after_deadline(*arguments):
        set_seconds_per_sweep(monkeypatch, 100)
        return extend(*arguments)

    set_seconds_per_sweep(monkeypatch, 0.001)
    monkeypatch.setattr(chains, "_extend_run", extend_after_deadline)
    model = open_model(build_hard_model("rare_cause", 0).text)
    with pytest.raises(prmdb.ToleranceError, match=message):
        model.query("Plant[0].fault", tolerance=tolerance, max_seconds=60)
