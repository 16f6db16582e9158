"""Long counts and sums by tilted convolution, against a log-space recurrence and the binomial closed form."""

import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import binom

import prmdb
from oracle.runner import get_seeds
from prmdb.engines.problem import GroundProblem

COUNT, PLAN_LABEL = "count_if(Coin.heads)", "by tilted convolution"


def format_coins(coin_count, probability, extra_attributes="", extra_classes=""):
    return f"""
classes:
  Mint:
    rows: [{{id: 0}}, {{id: 1}}]
    attributes:
      worn: {{p: 0.3}}
  Coin:
    sql: SELECT range AS id, 0 AS mint_id, range % 2 AS side_id, range // 3 AS roll_id FROM range({coin_count})
    references:
      mint: {{to: Mint, via: mint_id}}
      side: {{to: Mint, via: side_id, inverse: coins}}
      roll: {{to: Roll, via: roll_id}}
    attributes:
      heads: {{p: "{probability}"}}
      {extra_attributes}
  Roll:
    sql: SELECT range AS id FROM range({coin_count})
    attributes:
      bent: {{p: 0.4}}
  {extra_classes}
"""


def compute_log_totals(log_weights, values):
    """Return the log weight of each total of the rows of `log_weights`, whose columns have `values`."""
    log_totals = np.full(len(log_weights) * max(values) + 1, -np.inf)
    log_totals[0] = 0
    for row in log_weights:
        shifted = [np.roll(log_totals, value) + weight for value, weight in zip(values, row, strict=True)]
        log_totals = np.logaddexp.reduce(shifted)
    return log_totals


def compute_log_counts(biases):
    return compute_log_totals(np.log([1 - biases, biases]).T, (0, 1))


def get_true_probabilities(frame):
    return frame[frame.state == "true"].probability.to_numpy()


@pytest.fixture
def log_evidences(monkeypatch):
    """The log evidence of each run of an exact engine."""
    recorded, check_bound = [], GroundProblem.check_posterior_error_bound

    def record_log_evidence(problem, log_evidence):
        recorded.append(log_evidence)
        return check_bound(problem, log_evidence)

    monkeypatch.setattr(GroundProblem, "check_posterior_error_bound", record_log_evidence)
    return recorded


@pytest.mark.parametrize("count", [5, 50, 10_000])
def test_count_of_fair_coins_in_any_tail_equals_binomial(open_model, log_evidences, count):
    model, given = open_model(format_coins(10_000, "0.5")), f"{COUNT} = {count}"
    actual = get_true_probabilities(model.query("Coin.heads", given=given, method="exact"))
    np.testing.assert_allclose(actual, count / 10_000, rtol=1e-10)
    assert log_evidences[-1] == pytest.approx(binom.logpmf(count, 10_000, 0.5), abs=1e-8)


def test_infer_publishes_log_evidence_of_observed_count(open_model, connection):
    total_class = f"Tally: {{rows: [{{id: 0}}], attributes: {{total: {{value: {COUNT}, observed: 5}}}}}}"
    open_model(format_coins(2000, "0.5", extra_classes=total_class)).infer()
    ((log_evidence,),) = connection.sql("SELECT log_evidence FROM posterior.run").fetchall()
    assert log_evidence == pytest.approx(binom.logpmf(5, 2000, 0.5), abs=1e-8)


def test_prior_of_count_keeps_relative_precision_in_both_tails(open_model):
    model = open_model(format_coins(5000, "0.3"))
    assert PLAN_LABEL in model.explain(COUNT, plan=True)
    frame, expected = model.query(COUNT), binom.pmf(np.arange(5001), 5000, 0.3)
    counts = frame.state.astype(int).to_numpy()
    assert set(np.flatnonzero(expected > 1e-300)) <= set(counts)
    np.testing.assert_allclose(frame.probability, expected[counts], rtol=1e-9, atol=1e-305)


@pytest.mark.parametrize(
    ("condition", "is_allowed"),
    [("> 1100", lambda count: count > 1100), ("IN (50, 1150)", lambda count: np.isin(count, (50, 1150)))],
)
def test_unlike_coins_given_condition_on_tails_equal_recurrence(open_model, log_evidences, condition, is_allowed):
    model, given = open_model(format_coins(1200, "(id + 100) / 1399")), f"{COUNT} {condition}"
    biases, is_allowed = (np.arange(1200) + 100) / 1399, is_allowed(np.arange(1201))
    log_evidence = logsumexp(compute_log_counts(biases)[is_allowed])
    expected = biases[7] * np.exp(logsumexp(compute_log_counts(np.delete(biases, 7))[is_allowed[1:]]) - log_evidence)
    assert get_true_probabilities(model.query("Coin[7].heads", given=given)) == pytest.approx([expected], rel=1e-9)
    assert log_evidences[-1] == pytest.approx(log_evidence, abs=1e-8)


def test_hidden_shared_parent_given_count_in_tail_equals_binomial_mixture(open_model, log_evidences):
    model, given = open_model(format_coins(4000, "CASE WHEN mint.worn THEN 0.51 ELSE 0.5 END")), f"{COUNT} = 50"
    assert "shared variables: up to 2" in model.explain("Mint[0].worn", given=given, plan=True)
    log_joints = np.log([0.7, 0.3]) + binom.logpmf(50, 4000, [0.5, 0.51])
    actual = model.query("Mint[0].worn", "Coin[0].heads", given=given)
    expected = [np.exp(log_joints[1] - logsumexp(log_joints)), 50 / 4000]
    np.testing.assert_allclose(get_true_probabilities(actual), expected, rtol=1e-9)
    assert log_evidences[-1] == pytest.approx(logsumexp(log_joints), abs=1e-8)


def test_sum_of_terms_with_gaps_given_total_in_tail_equals_recurrence(open_model, log_evidences):
    model = open_model(format_coins(400, "0.5", "face: {states: [0, 2, 7], p: {0: 0.2, 2: 0.3, 7: 0.5}}"))
    values, log_weights, given = (0, 2, 7), np.log([[0.2, 0.3, 0.5]] * 400), "sum(Coin.face) = 23"
    assert PLAN_LABEL in model.explain("Coin[0].face", given=given, plan=True)
    log_evidence = compute_log_totals(log_weights, values)[23]
    expected = np.exp(log_weights[0] + compute_log_totals(log_weights[1:], values)[[23, 21, 16]] - log_evidence)
    np.testing.assert_allclose(model.query("Coin[0].face", given=given).probability, expected, rtol=1e-9)
    assert log_evidences[-1] == pytest.approx(log_evidence, abs=1e-8)


def test_total_that_no_tilt_resolves_is_left_to_ground_elimination(open_model, log_evidences, set_tuning):
    set_tuning(min_convolution_states=16)
    model = open_model(format_coins(20, "0.5", "face: {states: [0, 1, 2], p: {0: 0.5, 1: 1e-200, 2: 0.5}}"))
    given = "sum(Coin.face) = 19"
    assert model.query("Coin[0].face", given=given).probability[1] == pytest.approx(1 / 20)
    assert log_evidences[-1] == pytest.approx(np.log(20e-200 * binom.pmf(9, 19, 0.5)))


def test_count_that_other_evidence_excludes_is_impossible(open_model, set_tuning):
    set_tuning(min_convolution_states=16)
    model = open_model(format_coins(60, "CASE WHEN mint.worn THEN 0 ELSE 0.5 END"))
    with pytest.raises(prmdb.ImpossibleEvidenceError, match=r"Mint\[0\].worn"):
        model.query("Coin[0].heads", given=[f"{COUNT} = 50", "Mint[0].worn"])


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(1))
@pytest.mark.parametrize(
    ("probability", "total"),
    [
        ("0.2 + 0.3 * roll.bent::INT", COUNT),
        ("0.2 + 0.3 * roll.bent::INT + 0.4 * side.worn::INT", COUNT),
        ("CASE WHEN side.worn THEN 1 ELSE (1 + id) / 100 END", "sum(Coin.heads::INT * (1 + Coin.id % 3))"),
        ("0.2 + 0.4 * mint.worn::INT", "count_if(Mint[1].coins.heads)"),
        ("0.2 + 0.4 * mint.worn::INT", "count_if(Mint[0].coins.heads) + count_if(Mint[1].coins.heads)"),
    ],
)
def test_blocks_and_contexts_equal_ground_elimination(open_model, log_evidences, set_tuning, seed, probability, total):
    reading = "seen: {observed: 'nullif(id % 3, 2) = 1', p: 0.3 + 0.5 * heads::INT}"
    model, rng = open_model(format_coins(90, probability, reading)), np.random.default_rng(seed)
    targets = ["Coin.heads", "Roll.bent", "Mint.worn", total]
    given = [f"{total} < {rng.integers(41, 60)}", f"Coin[{rng.integers(90)}].heads"]
    set_tuning(min_convolution_states=10**9)
    expected, expected_log_evidence = model.query(*targets, given=given), log_evidences[-1]
    set_tuning(min_convolution_states=20 if "]" in total else 64)
    assert PLAN_LABEL in model.explain(total, given=given, plan=True)
    actual = model.query(*targets, given=given)
    assert actual.state.tolist() == expected.state.tolist()
    np.testing.assert_allclose(actual.probability, expected.probability, rtol=1e-9)
    assert log_evidences[-1] == pytest.approx(expected_log_evidence, abs=1e-9)
