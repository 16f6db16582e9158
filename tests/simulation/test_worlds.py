"""Rejection sampling of worlds, and error estimates of row frequencies."""

import numpy as np
import pytest

import prmdb
from prmdb.engines.gibbs import preparation, schedule
from prmdb.engines.intervals import REPLICATE_COUNT
from prmdb.simulation.frequencies import ReplicateRowCounts, estimate_frequencies


@pytest.fixture
def rejection_sampling(monkeypatch):
    """Make the sampler apply query evidence by rejection, as it does when that evidence couples too many variables."""
    monkeypatch.setattr(preparation, "build_schedule", schedule._build_rejection_schedule)


def test_rejection_keeps_only_worlds_matching_evidence(lawns, rejection_sampling):
    frame = lawns.simulate("SELECT wet, rain FROM lawn WHERE id = 2", given="Garden[2].wet", method="sample")
    assert frame[["wet", "rain"]].to_numpy().tolist() == [[True, True], [True, False]]
    assert frame.probability[0] == pytest.approx(9 / 13, abs=2 * frame.error[0])


def test_rejecting_every_world_raises_tolerance_error(lawns, rejection_sampling):
    with pytest.raises(prmdb.ToleranceError):
        lawns.simulate("SELECT rain FROM lawn", given="Garden[2].flooded", method="sample", max_seconds=0.2)


def estimate_single_row(replicate_counts):
    zeros, totals = np.zeros(REPLICATE_COUNT, int), np.full((1, REPLICATE_COUNT), 100)
    return estimate_frequencies(
        ReplicateRowCounts(zeros, zeros, np.arange(REPLICATE_COUNT), replicate_counts, totals, 1), np.array([False])
    )


def test_error_is_estimated_across_replicates():
    estimate = estimate_single_row(np.tile([40, 60], REPLICATE_COUNT // 2))
    assert (estimate.frequencies[0, 0], estimate.has_poor_mixing) == (0.5, False)
    assert estimate.errors[0, 0] == pytest.approx(2.04 * 0.1 / 31**0.5, rel=0.01)
    assert estimate_single_row(np.tile([0, 100], REPLICATE_COUNT // 2)).has_poor_mixing


def test_ancestral_sampling_is_exact_at_any_treewidth(build_model):
    model = """
    classes:
      Team: {table: team, attributes: {strong: {p: 0.5}}}
      Game:
        sql: SELECT a.id AS a_id, b.id AS b_id FROM team a, team b WHERE a.id < b.id
        key: [a_id, b_id]
        references: {a: {to: Team, via: a_id}, b: {to: Team, via: b_id}}
        attributes: {close: {p: CASE WHEN a.strong = b.strong THEN 0.9 ELSE 0.2 END}}
    """
    league = build_model(model, "CREATE TABLE team AS SELECT range AS id FROM range(40)")
    sql = "SELECT count_if(close) AS n FROM Game WHERE b_id < 3"
    frame = league.simulate(sql, method="exact", worlds=2000).set_index("n")
    assert frame.probability[3] == pytest.approx(0.25 * 0.9**3 + 0.75 * 0.9 * 0.2**2, abs=2 * frame.error[3])
