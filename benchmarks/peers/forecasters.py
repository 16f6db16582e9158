"""Specialized forecasters: Elo and Dixon-Coles for a league, and a ridge-penalized ordered logit for ratings."""

import importlib
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import expit

_ELO_K_FACTOR, _ELO_HOME, _ELO_NEWCOMER = 20, 60, -100.0
_DAILY_DECAY, _YEARS = 0.0018, 4


def compute_ordered_logit(scores: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    return np.diff(expit(cuts - scores[:, None]), prepend=0, append=1)


def compute_log_losses(forecasts: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    return -np.log(forecasts[np.arange(len(outcomes)), outcomes])


def read_dated_games(path: Path) -> pd.DataFrame:
    games = pd.read_csv(path, parse_dates=["date"])
    return games.assign(outcome=np.sign(games.home_goals - games.away_goals) + 1, month=games.date.dt.strftime("%Y-%m"))


def score_walk_forward(
    forecast: Callable[[pd.DataFrame, pd.DataFrame], np.ndarray], path: Path, first_month: str
) -> tuple[np.ndarray, float]:
    """Forecast each month from `first_month` on from the games before it. Return the log losses and the seconds."""
    start_time, games = time.perf_counter(), read_dated_games(path)
    test_games, losses = games[games.month >= first_month], np.zeros(len(games))
    for month, fold in test_games.groupby("month"):
        losses[fold.index] = compute_log_losses(forecast(games[games.month < month], fold), fold.outcome.to_numpy())
    return losses[test_games.index], time.perf_counter() - start_time


def score_dixon_coles(path: Path, first_month: str) -> tuple[np.ndarray, float]:
    """Run `score_walk_forward` for `forecast_dixon_coles`, excluding the import of penaltyblog from the time."""
    importlib.import_module("penaltyblog.models")
    return score_walk_forward(forecast_dixon_coles, path, first_month)


def forecast_elo(past: pd.DataFrame, games: pd.DataFrame) -> np.ndarray:
    """Forecast `games` from the Elo ratings after `past`, with an ordered logit (away, draw, home) fitted to `past`."""
    initial_teams = set(past.home[past.season == past.season.iloc[0]])
    teams = {*past.home, *past.away, *games.home, *games.away}
    rating, rating_differences = {team: 0.0 if team in initial_teams else _ELO_NEWCOMER for team in teams}, []
    for home, away, outcome in zip(past.home, past.away, past.outcome, strict=True):
        rating_differences.append((rating[home] - rating[away]) / 400)
        change = _ELO_K_FACTOR * (outcome / 2 - 1 / (1 + 10 ** -(rating_differences[-1] + _ELO_HOME / 400)))
        rating[home] += change
        rating[away] -= change

    return forecast_from_differences(
        np.array(rating_differences),
        past.outcome.to_numpy(),
        (games.home.map(rating) - games.away.map(rating)).to_numpy() / 400,
    )


def forecast_from_differences(
    past_differences: np.ndarray, past_outcomes: np.ndarray, differences: np.ndarray
) -> np.ndarray:
    """Forecast games from their rating `differences`, with an ordered logit that is fitted to the past games."""

    def predict_outcomes(x: np.ndarray, differences: np.ndarray) -> np.ndarray:
        return compute_ordered_logit(x[0] * differences, x[1] + np.array([0, np.exp(x[2])]))

    fit = minimize(
        lambda x: compute_log_losses(predict_outcomes(x, past_differences), past_outcomes).mean(), [2, -0.8, 0]
    )
    return predict_outcomes(fit.x, differences)


def forecast_dixon_coles(past: pd.DataFrame, games: pd.DataFrame) -> np.ndarray:
    """Forecast `games` with penaltyblog, fitted to the last four years. A game with an unknown team gets the base
    rates.
    """
    from penaltyblog import models  # type: ignore[import-untyped]

    recent = past[past.date >= games.date.min() - pd.Timedelta(days=_YEARS * 365)]
    columns = (np.array(recent[name]) for name in ("home_goals", "away_goals", "home", "away"))
    model = models.DixonColesGoalModel(*columns, weights=models.dixon_coles_weights(recent.date, _DAILY_DECAY))
    model.fit()
    known_teams, average = {*recent.home, *recent.away}, np.bincount(past.outcome) / len(past)
    pairs = zip(games.home, games.away, strict=True)
    return np.array(
        [model.predict(*pair).home_draw_away[::-1] if set(pair) <= known_teams else average for pair in pairs]
    )


def forecast_ridge_logit(
    raters: np.ndarray, items: np.ndarray, outcomes: np.ndarray, is_held_out: np.ndarray, ridges: tuple[float, float]
) -> np.ndarray:
    """Forecast the held-out rows with rater and item effects, penalized by the two `ridges`. Ids and outcomes start at
    0.
    """
    first_item, first_cut = raters.max() + 1, raters.max() + items.max() + 2
    penalties = np.repeat(ridges, [first_item, first_cut - first_item])
    rater, item, training_outcomes = raters[~is_held_out], first_item + items[~is_held_out], outcomes[~is_held_out]
    # With the unknowns scaled by their counts, L-BFGS needs far fewer steps.
    counts = np.bincount(np.r_[rater, item], minlength=first_cut) / 3 + penalties
    scales = np.sqrt(np.r_[counts, np.full(training_outcomes.max(), len(training_outcomes) / 3)])

    def compute_loss_and_gradient(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        effects, cuts = np.split(scaled / scales, [first_cut])
        boundaries, scores = np.r_[-np.inf, cuts, np.inf], effects[rater] + effects[item]
        low, high = expit(boundaries[training_outcomes] - scores), expit(boundaries[training_outcomes + 1] - scores)
        likelihoods = np.maximum(high - low, 1e-12)
        low_gradient, high_gradient = low * (1 - low) / likelihoods, high * (1 - high) / likelihoods
        effect_gradient = (
            np.bincount(np.r_[rater, item], np.tile(high_gradient - low_gradient, 2), first_cut) + penalties * effects
        )
        cut_gradient = (
            np.bincount(training_outcomes, low_gradient)[1:] - np.bincount(training_outcomes, high_gradient)[:-1]
        )
        return penalties @ effects**2 / 2 - np.log(likelihoods).sum(), np.r_[effect_gradient, cut_gradient] / scales

    cumulative = np.cumsum(np.bincount(training_outcomes))[:-1] / len(training_outcomes)
    start = np.r_[np.zeros(first_cut), np.log(cumulative / (1 - cumulative))] * scales
    effects, cuts = np.split(
        minimize(compute_loss_and_gradient, start, jac=True, method="L-BFGS-B").x / scales, [first_cut]
    )
    return compute_ordered_logit(effects[raters[is_held_out]] + effects[first_item + items[is_held_out]], cuts)
