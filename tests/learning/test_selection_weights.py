"""`learn` fits the weights of an `among` as independent implementations of the conditional logit do."""

from itertools import product

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax, logsumexp, softmax

RACES = """
parameters: {PARAMETERS}
classes:
  Runner: {table: runner, attributes: {pace: PACE}}
  Race:
    table: race
    references: {winner: {to: Entry, via: winner_id, inverse: wins, fill: {among: entries, weight: "exp(SCORE)"}}}
  Entry:
    table: entry
    references: {race: {to: Race, via: race_id, inverse: entries}, runner: {to: Runner, via: runner_id}}
"""


def format_model(parameters, pace, score):
    return RACES.replace("PARAMETERS", parameters).replace("PACE", pace).replace("SCORE", score)


def simulate_races(rng, runner_ids, paces):
    """Return each entry's covariate, each race's winning position, and the tables. `runner_ids` has a row per race."""
    race_count, field_size = runner_ids.shape
    covariates = rng.integers(0, 2, runner_ids.shape)
    winners = (paces[runner_ids] + 0.7 * covariates + rng.gumbel(size=runner_ids.shape)).argmax(axis=1)
    tables = {
        "runner": {"id": range(len(paces))},
        "race": {"id": range(race_count), "winner_id": np.arange(race_count) * field_size + winners},
        "entry": {
            "id": range(runner_ids.size),
            "race_id": np.arange(race_count).repeat(field_size),
            "runner_id": runner_ids.ravel(),
            "x": covariates.ravel(),
        },
    }
    return covariates, winners, tables


def compute_log_likelihoods(scores, winners):
    """Return each race's log probability of its winner. The last two axes of `scores` are races and entries."""
    return log_softmax(scores, axis=-1)[..., np.arange(len(winners)), winners]


def test_plain_weights_match_conditional_logit(learn_model):
    covariates, winners, tables = simulate_races(np.random.default_rng(0), np.zeros((400, 6), int), np.zeros(1))
    expected = minimize(lambda edge: -compute_log_likelihoods(edge * covariates, winners).sum(), [0.0]).x[0]
    shares = (softmax(expected * covariates, axis=1) * covariates).sum(axis=1)
    result = learn_model(format_model("edge: 0", "{p: 0.5}", "edge * candidate.x"), **tables)
    # The weak prior counts as one more race.
    assert result.value["edge"] == pytest.approx(expected, rel=0.005)
    assert result.standard_error["edge"] == pytest.approx((shares * (1 - shares)).sum() ** -0.5, rel=0.005)


@pytest.mark.parametrize("field_size", [3, 12], ids=["total", "exponential race"])
def test_real_strengths_match_laplace_approximation(learn_model, field_size):
    rng, runner_count = np.random.default_rng(1), 15
    runner_ids = np.array([rng.choice(runner_count, field_size, replace=False) for _ in range(100)])
    covariates, winners, tables = simulate_races(rng, runner_ids, rng.normal(size=runner_count))
    design = np.eye(runner_count)[runner_ids]

    def compute_loss(parameters):
        (spread, edge), paces = parameters, np.zeros(runner_count)
        for _ in range(8):
            scores = paces[runner_ids] + edge * covariates
            means = np.einsum("re,ren->rn", softmax(scores, axis=1), design)
            precision = np.diag(means.sum(axis=0) + spread**-2) - means.T @ means
            gradient = (design[np.arange(len(winners)), winners] - means).sum(axis=0) - paces / spread**2
            paces = paces + np.linalg.solve(precision, gradient)
        penalty = paces @ paces / spread**2 + np.linalg.slogdet(precision * spread**2)[1]
        return penalty / 2 - compute_log_likelihoods(scores, winners).sum()

    expected = minimize(compute_loss, [1.0, 0.0])
    text = format_model(
        "spread: 0.5, edge: 0", "{p: {normal: 0, sd: spread}}", "candidate.runner.pace + edge * candidate.x"
    )
    result = learn_model(text, **tables)
    assert list(result.value) == pytest.approx(expected.x, abs=2e-3)
    assert f"{-expected.fun:.2f}"[:-1] in result.attrs["notes"][0]


def test_discrete_strengths_match_enumeration(learn_model):
    rng, group_count = np.random.default_rng(2), 6
    runner_ids = np.arange(3 * group_count).reshape(-1, 3).repeat(25, axis=0)
    covariates, winners, tables = simulate_races(rng, runner_ids, 1.5 * rng.integers(0, 2, 3 * group_count))
    states = np.array(list(product([0, 1], repeat=3)))[:, None]

    def compute_loss(parameters):
        logs = compute_log_likelihoods(parameters[0] * states + parameters[1] * covariates, winners)
        return -logsumexp(logs.reshape(len(states), group_count, -1).sum(axis=2), axis=0, b=1 / len(states)).sum()

    score = "spread * candidate.runner.pace::INT + edge * candidate.x"
    result = learn_model(format_model("spread: 1, edge: 0", "{p: 0.5}", score), **tables)
    assert list(result.value) == pytest.approx(minimize(compute_loss, [1.0, 0.0]).x, abs=0.02)
    assert f"{-compute_loss(result.value.to_numpy()):.3f}" in result.attrs["notes"][0]


@pytest.mark.parametrize("feature", ["candidate.id", "candidate.good::INT"])
def test_hidden_choices_are_fitted_from_their_effects(learn_model, feature):
    result = learn_model(f"""
        parameters: {{pull: 0.9}}
        classes:
          Shop:
            rows: [{{id: 0, good: false}}, {{id: 1, good: true}}]
            attributes: {{good: {{p: 0.5}}}}
          Order:
            sql: SELECT range AS id, range % 10 < 7 AS prompt FROM range(300)
            references: {{shop: {{to: Shop, fill: {{among: Shop, weight: "exp(pull * {feature})"}}}}}}
            attributes: {{prompt: {{p: CASE WHEN shop.good THEN 0.9 ELSE 0.1 END}}}}
    """)
    # 0.9 * share + 0.1 * (1 - share) = 0.7, so the good shop has odds of 3.
    assert result.value["pull"] == pytest.approx(np.log(3), abs=0.02)
