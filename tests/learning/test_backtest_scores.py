"""AUC, RMSE, coverage, rival forecasts, refit schedules and `--keep 'Class.*'` match their definitions."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import prmdb

FIXED = """
classes:
  T:
    table: t
    attributes:
      won: {p: chance}
      stars: {states: [1, 2, 3, 9], p: {1: 0.02, 2: 0.48, 3: 0.49, 9: 0.01}}
"""


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    chance = rng.integers(1, 6, 40) / 6
    rival = np.where(np.arange(40) % 10 == 9, np.nan, rng.uniform(0.2, 0.8, 40))
    columns = {"day": np.arange(40) // 10, "chance": chance, "rival": rival, "stars": rng.choice([1, 2, 3, 9], 40)}
    return pd.DataFrame({"id": range(40), "won": rng.random(40) < chance, **columns})


def test_auc_and_paired_interval_match_scipy(open_model, table):
    scores = open_model(FIXED, t=table).backtest("T.won", by="day", against="rival")
    rows, total = table[table.day > 0], scores.iloc[-1]
    statistic = stats.mannwhitneyu(rows.chance[rows.won], rows.chance[~rows.won]).statistic
    assert total.auc == pytest.approx(statistic / rows.won.sum() / (~rows.won).sum())
    rows = rows.dropna()
    losses, rival_losses = (-stats.bernoulli.logpmf(rows.won, rows[name]) for name in ("chance", "rival"))
    assert total.against_log_loss == pytest.approx(rival_losses.mean())
    assert total.difference == pytest.approx((losses - rival_losses).mean())
    expected_interval = tuple(stats.ttest_rel(losses, rival_losses).confidence_interval())
    assert (total.difference_lower, total.difference_upper) == pytest.approx(expected_interval)
    assert scores.attrs["notes"] == ["`against` is NULL on 3 of the rows, which the comparison leaves out."]


def test_numeric_states_get_rmse_and_coverage(open_model, table):
    total, stars = open_model(FIXED, t=table).backtest("T.stars", by="day").iloc[-1], table.stars[table.day > 0]
    assert total.rmse == pytest.approx(np.sqrt(((stars - 2.54) ** 2).mean()))
    assert total.coverage == pytest.approx(stars.isin([2, 3]).mean())


@pytest.mark.parametrize(
    ("target", "options", "problem"),
    [
        ("T.stars", {"against": "rival"}, "T.stars is not boolean"),
        ("T.won", {"against": "id"}, r"it is 2 on T\[2\], outside 0 to 1"),
        ("T.won", {"against": "NULL"}, "NULL on every row"),
        ("T.won", {"refit_every": 2}, "fitted to its outcomes"),
        ("T.won", {"refit_every": 0, "by": "day"}, "whole number of at least 1"),
        ("T.won", {"keep": "U.*"}, "there is no class U"),
    ],
)
def test_invalid_options_are_rejected(open_model, table, target, options, problem):
    with pytest.raises(prmdb.PrmdbError, match=problem):
        open_model(FIXED, t=table).backtest(target, **options)


def test_refit_every_reuses_the_last_fit(open_model, table):
    model = open_model("classes: {T: {table: t, attributes: {won: {parents: []}}}}", t=table)
    model.backtest("T.won", by="day", refit_every=2, predictions="predictions.csv")
    forecasts = pd.read_csv("predictions.csv").query("state").groupby("fold").probability.first()
    assert list(forecasts) == pytest.approx([(table.won[:count].sum() + 0.5) / (count + 1) for count in (10, 10, 30)])


def test_keep_wildcard_keeps_all_but_the_outcome(open_model):
    text = """
classes:
  T:
    table: t
    attributes:
      cause: {p: 0.5}
      won: {p: [cause: 0.9, else: 0.2]}
      lost: {value: NOT won}
"""
    rows = {"id": range(3), "day": [1, 2, 2], "cause": [True, True, False], "won": [True, True, False]}
    model = open_model(text, t={**rows, "lost": [False, False, True]})
    assert model.backtest("T.won", by="day", keep="T.*").log_loss[0] == pytest.approx(-np.log(0.9 * 0.8) / 2)
