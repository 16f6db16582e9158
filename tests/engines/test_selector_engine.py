"""Several choices among the same candidates, against closed forms and the enumeration of all worlds."""

import itertools
from functools import reduce

import numpy as np
import pytest

from fixtures.result_helpers import get_probability
from oracle.runner import get_seeds
from prmdb import ImpossibleEvidenceError
from prmdb.engines.elimination.selector_engine import SelectorEngine

MODEL = """
    Site:
      rows: [{id: 1}]
      attributes:
        storm: {p: %(storm)s}
    Server:
      sql: SELECT range AS id, 1 + range %% 3 AS size, %(stored)s AS up FROM range(%(count)s)
      attributes:
        up: {p: "0.4 + size / 10 - 0.3 * Site[1].storm::INT"}
    Job:
      sql: SELECT range + 1 AS id, NULL::INT AS a_id, NULL::INT AS b_id FROM range(%(jobs)s)
      references:
        a: {to: Server, via: a_id, fill: {among: Server, weight: "%(weight)s"}}
        b: {to: Server, via: b_id, fill: {among: Server}}
      attributes:
        ok: {p: CASE WHEN a.up AND b.up THEN 0.9 ELSE 0.2 END}
        fast: {p: CASE WHEN a.up THEN a.size / 4 ELSE 0.1 END}
"""
DEFAULTS = {"storm": 0, "stored": "NULL::BOOLEAN", "jobs": 1, "weight": "candidate.size"}


@pytest.fixture
def executed_plans(monkeypatch):
    plans, run_plan = [], SelectorEngine.run_plan
    monkeypatch.setattr(SelectorEngine, "run_plan", lambda engine, plan: plans.append(plan) or run_plan(engine, plan))
    return plans


def test_two_references_have_closed_form_at_constant_width(open_classes, executed_plans):
    for count in (70, 274):
        sizes = 1 + np.arange(count) % 3
        up, weights = 0.4 + sizes / 10, sizes / sizes.sum()
        # P(ok | a = i), in which b is the same server with probability 1 / count.
        likelihoods = 0.2 + 0.7 * up * (up.sum() - up + 1) / count
        model = open_classes(MODEL % (DEFAULTS | {"count": count}))
        frame = model.query("Job[1].a", given="Job[1].ok")
        assert set(frame.method) == {"exact"}
        posterior = frame.set_index(frame.state.astype(int)).probability.sort_index().to_numpy()
        assert posterior == pytest.approx(weights * likelihoods / (weights @ likelihoods), rel=1e-10)
    small, large = (plan.costed_order.cost.max_bucket_cells for plan in executed_plans)
    assert large <= 2 * small
    assert "with an indicator for each candidate" in model.explain("Job[1].ok", plan=True)


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(3))
def test_posteriors_match_enumeration(open_classes, set_tuning, executed_plans, seed):
    rng = np.random.default_rng(seed)
    set_tuning(max_unblocked_candidates=0, max_candidate_block_size=int(rng.integers(2, 4)))
    count, stored_id, is_across_rows = int(rng.integers(4, 7)), int(rng.integers(6)), seed % 2
    weight, get_weight = [
        ("candidate.size", lambda size, up: size),
        ("candidate.size - 1", lambda size, up: size - 1),
        ("1 + candidate.up::INT", lambda size, up: 1 + up),
    ][seed % 3]
    stored = f"CASE WHEN range = {stored_id} THEN true END"
    model = open_classes(MODEL % {"storm": 0.3, "stored": stored, "jobs": 2, "weight": weight, "count": count})
    sizes = 1 + np.arange(count) % 3
    totals = dict.fromkeys(["true", "Site[1].storm", "Server[1].up", "Job[1].a.up", "Job[1].a.size = 3"], 0.0)
    for storm, *states in itertools.product([0, 1], repeat=count + 1):
        up, priors = np.array(states), 0.4 + sizes / 10 - 0.3 * storm
        if stored_id < count and not up[stored_id]:
            continue
        choices = get_weight(sizes, up) / get_weight(sizes, up).sum()
        fast = np.where(up, sizes / 4, 0.1)
        other = 1 - choices @ fast if is_across_rows else 0.2 + 0.7 * up * up.mean()
        masses = (0.3 if storm else 0.7) * np.where(up, priors, 1 - priors).prod() * choices * fast * other
        for name, indicator in zip(totals, [1, storm, up[1], up, sizes == 3], strict=True):
            totals[name] += (masses * indicator).sum()
    evidence = totals.pop("true")
    frame = model.query(*totals, given=["Job[1].fast", "NOT Job[2].fast" if is_across_rows else "Job[1].ok"])
    assert len(executed_plans) == 1
    for name, total in totals.items():
        assert get_probability(frame[frame.variable == name]) == pytest.approx(total / evidence, abs=1e-12)


def test_exponential_race_beside_a_second_reference_has_closed_form(open_classes, executed_plans):
    count, states = 66, np.arange(67)
    model = open_classes(MODEL % (DEFAULTS | {"count": count, "weight": "1 + candidate.up::INT"}))
    # Both choices depend only on the number of servers that are up.
    distribution = reduce(np.convolve, ([0.6 - size / 10, 0.4 + size / 10] for size in 1 + np.arange(count) % 3))
    expected = 0.2 + 0.7 * distribution @ (2 * states / (count + states) * states / count)
    assert get_probability(model.query("Job[1].ok")) == pytest.approx(expected, rel=1e-10)
    assert executed_plans


def test_direct_plan_is_chosen_if_indicators_need_more_memory(open_classes):
    model = open_classes("""
        Site: {rows: [{id: 1}], attributes: {storm: {p: 0.3}}}
        Server:
          sql: SELECT range AS id, CASE WHEN range % 23 <> 5 THEN range % 3 = 0 END AS up FROM range(70)
          attributes:
            up: {p: "0.5 - 0.1 * Site[1].storm::INT"}
        Job:
          rows: [{id: 1}]
          references:
            a: {to: Server, fill: {among: Server}}
            b: {to: Server, fill: ["Site[1].storm": {among: Server}, else: "Server[0]"]}
          attributes:
            ok: {p: CASE WHEN b.up IS NULL OR a.up THEN 0.9 ELSE 0.2 END}
    """)
    assert "with an indicator" not in model.explain("Job[1].a", given="Job[1].ok", plan=True)


def test_impossible_evidence_is_reported(open_classes, set_tuning, executed_plans):
    set_tuning(max_unblocked_candidates=0)
    model = open_classes(MODEL % (DEFAULTS | {"count": 5}))
    with pytest.raises(ImpossibleEvidenceError):
        model.query("Job[1].ok", given=["Job[1].a.up", "NOT bool_or(Server.up)"])
    assert executed_plans
