"""`whatif` on models with reals, against dense linear algebra and quadrature."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from oracle.linear_normal import generate_linear_normal_case
from oracle.runner import get_seeds
from oracle.two_teams import COLUMNS, GAPS, LEAGUE, compute_expectation, make_line
from prmdb.scenarios.reevaluation import ScenarioEvaluator


@pytest.fixture
def reevaluated_ids(monkeypatch):
    ids, evaluate = [], ScenarioEvaluator.evaluate_scenarios

    def record_ids(self, scenario_ids):
        ids.extend(self.scenarios.names[scenario_ids])
        evaluate(self, scenario_ids)

    monkeypatch.setattr(ScenarioEvaluator, "evaluate_scenarios", record_ids)
    return ids


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(3))
def test_evidence_changes_match_dense_posterior(seed, open_model, reevaluated_ids):
    case, rng = generate_linear_normal_case(seed), np.random.default_rng(seed)
    names = [name for name in case.variables if name.endswith(("margin", "skill", "budget")) and "mean" not in name]
    hidden = [name for name in names if name not in case.observations]
    changes = {f"observe {name}": {name: round(rng.normal(0, 3), 2)} for name in names}
    changes |= {f"forget {name}": {name: None} for name in names if name in case.observations}
    changes["pair"] = {hidden[0]: 1.5, hidden[-1]: -2.0}
    lines = [
        make_line(scenario, "forget" if value is None else "observe", name, value)
        for scenario, values in changes.items()
        for name, value in values.items()
    ]
    result = open_model(case.text).whatif(pd.DataFrame(lines, columns=COLUMNS), ["Team.skill", "Game[1].edge > 0.5"])
    assert set(result.scenario) == set(changes) and set(result.method) == {"exact"}
    assert not [name for name in reevaluated_ids if name == "pair" or name.split()[1] in hidden]
    for row in result[result.state != "false"].itertuples():
        observations = {k: v for k, v in (case.observations | changes[row.scenario]).items() if v is not None}
        vector = case.variables[row.variable.split(" >")[0]]
        mean, sd = case._replace(observations=observations).compute_posterior(vector)
        if ">" in row.variable:
            assert row.probability == pytest.approx(stats.norm.sf(0.5, mean, max(sd, 1e-12)), abs=1e-7)
        else:
            expected = mean, sd, mean + 1.959964 * sd, mean - case.compute_posterior(vector)[0]
            assert (row.mean, row.sd, row.upper, row.delta) == pytest.approx(expected, abs=1e-5)


SCORES = """
classes:
  Student:
    rows: [{id: 1}, {id: 2}]
    attributes:
      ability: {p: {normal: 0, sd: 3}}
      total: {value: sum(results.score)}
  Result:
    rows:
      - {id: 1, student_id: 1, hours: 0, score: 5}
      - {id: 2, student_id: 1, hours: 0}
      - {id: 3, student_id: 2, hours: 1}
    references: {student: {to: Student, via: student_id, inverse: results}}
    attributes:
      score: {p: {normal: student.ability + 2 * hours, sd: 4}}
"""


def test_structural_changes_are_exact(open_model, reevaluated_ids):
    lines = [
        make_line("study", "set", "Result[2].hours", 3),
        make_line("forced", "do", "Result[2].score", 10),
        make_line("resit", "add", "Result[9].student_id", 1),
        make_line("resit", "add", "Result[9].hours", 1),
        make_line("studied", "set", "Result[1].hours", 1),
        ("annulled", "remove", "Result", 1, None, None),
        make_line("gifted", "do", "Student[1].ability", 7),
    ]
    result = open_model(SCORES).whatif(pd.DataFrame(lines, columns=COLUMNS), "Student.total")
    first, second = (result[result.variable == f"Student[{key}].total"].set_index("scenario") for key in (1, 2))
    gain = 9 / 25
    means = {"study": 11 + 5 * gain, "forced": 15, "resit": 7 + 10 * gain, "studied": 5 + 3 * gain}
    assert first["mean"].to_dict() == pytest.approx(means | {"annulled": 0, "gifted": 12})
    assert first.sd[["forced", "annulled", "gifted", "resit"]].tolist() == pytest.approx(
        [0, 5, 4, (32 + 4 * 16 * gain) ** 0.5]
    )
    assert second.delta.tolist() == [0] * 6 and set(result.method) == {"exact"}
    assert sorted(reevaluated_ids) == ["annulled", "studied"]


def test_policy_ask_and_group_by(open_model):
    model = open_model(SCORES)
    policy = pd.DataFrame(
        [("all", "set", "Result", "id > 1", "hours", 2), ("all", "ask", "Result", "id = 3", "score", None)],
        columns=["scenario", "action", "class", "where", "attribute", "value"],
    )
    result = model.whatif(policy, "avg(Result.score)", group_by="student_id", summary=True)
    assert result.delta.tolist() == pytest.approx([2, 2, 2])
    assert result.sd.tolist() == pytest.approx([(16 + 16 * 9 / 25) ** 0.5 / 2, 5, 5])


def test_sampled_scenarios_are_within_their_errors(open_model, reevaluated_ids):
    lines = [make_line(f"goals {goals}", "observe", "Game[3].goals", goals) for goals in (0, 1, 2, 3, 25)]
    lines += [make_line("boost", "set", "Game[4].boost", 0.5), ("neutral", "set", None, None, "advantage", 0)]
    targets = ["Game[4].scored", "Game[4].goals"]
    result = open_model(LEAGUE).whatif(pd.DataFrame(lines, columns=COLUMNS), targets, tolerance=0.03, seed=1)
    # No baseline world has 25 goals.
    assert sorted(reevaluated_ids) == ["goals 25", "neutral"]
    evidence = {f"goals {goals}": {"home_goals": (3, goals)} for goals in (0, 1, 2, 3, 25)}
    evidence |= {"boost": {}, "neutral": {"advantage": 0}}
    rows = result[result.state != "false"]
    assert len(rows) == 14
    for row in rows.itertuples():
        transform = (lambda rates: 1 - np.exp(-rates)) if row.state == "true" else (lambda rates: rates)
        rates = np.exp(GAPS + {"boost": 0.8, "neutral": 0}.get(row.scenario, 0.3))
        expected = compute_expectation(transform(rates), **evidence[row.scenario])
        expected -= compute_expectation(transform(np.exp(GAPS + 0.3)))
        assert row.method == "sampled" and abs(row.delta - expected) <= 2 * row.error
        assert row.error <= (0.031 if row.state == "true" else 0.2 * max(row.sd, 2))


def test_errors_hold_if_worlds_share_trajectories(open_model, monkeypatch, reevaluated_ids):
    monkeypatch.setattr("prmdb.engines.continuous.worlds._FACTORS_PER_WORLD", 1)
    lines = pd.DataFrame([make_line(n, "observe", "Game[3].goals", n) for n in range(4)], columns=COLUMNS)
    result = open_model(LEAGUE).whatif(lines, "Team[a].strength", tolerance=0.03)
    expected = np.array([compute_expectation(GAPS / 2, home_goals=(3, goals)) for goals in range(4)])
    assert not reevaluated_ids and (abs(result["mean"] - expected) <= 2 * result.error).all()
    assert (result.error > result.sd / 100).all()


def test_discrete_target_ignores_intervention_on_unread_real(open_single_class):
    model = open_single_class("coin: {p: 0.3}", "size: {p: {normal: 0, sd: 1}}", rows="[{id: 1}, {id: 2}]")
    lines = [make_line("large", "do", "T[1].size", 3), make_line("heads", "do", "T[1].coin", "true")]
    result = model.whatif(pd.DataFrame(lines, columns=COLUMNS), "T[1].coin", summary=True)
    assert result.delta.tolist() == pytest.approx([0, 0.7])


def test_hidden_boolean_above_real_is_updated(open_single_class):
    model = open_single_class("sick: {p: 0.5}", "heat: {p: {normal: 2 * sick::INT, sd: 1}}", rows="[{id: 1}, {id: 2}]")
    lines = pd.DataFrame([make_line("hot", "observe", "T[1].heat", 2)], columns=COLUMNS)
    expected = 1 / (1 + np.exp(-2))
    assert model.whatif(lines, "T[1].sick", summary=True)["mean"].tolist() == pytest.approx([expected])
    (row,) = model.simulate("SELECT id FROM T WHERE id = 1 AND sick", scenarios=lines, worlds=2_000).itertuples()
    assert abs(row.delta - (expected - 0.5)) <= 2 * row.error


def test_independent_discrete_part_and_impossible_scenario(open_model):
    lines = [
        make_line("dry", "observe", "Lawn[1].wet", "false"),
        make_line("never", "observe", "Game[1].scored", "false"),
    ]
    result = open_model(LEAGUE).whatif(pd.DataFrame(lines, columns=COLUMNS), "Lawn[1].rain")
    (row,) = result[result.state == "true"].itertuples()
    assert (row.baseline, row.probability) == pytest.approx((0.18 / 0.26, 0.02 / 0.74))
    assert result[result.scenario == "never"].method.tolist() == ["impossible"]
