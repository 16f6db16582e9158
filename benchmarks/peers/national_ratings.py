"""Forecasters of international football.

kickscore has a constant plus an exponential kernel for each team, and a home advantage. Elo weights a win by its
margin, as the public national ratings do.
"""

import importlib
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.peers.forecasters import compute_log_losses, forecast_from_differences

_HOME = "at home"
_ELO_K_FACTOR, _ELO_HOME, _ELO_FITTED_GAMES = 30, 100, 10_000


def read_games(path: Path) -> pd.DataFrame:
    games = pd.read_csv(path, parse_dates=["date"]).dropna(subset="home_score")
    return games.assign(
        outcome=(np.sign(games.home_score - games.away_score) + 1).astype(int),
        year=games.date.dt.year,
        time=games.date.dt.year + games.date.dt.day_of_year / 367,
        hosts=[
            [team] if neutral else [team, _HOME] for team, neutral in zip(games.home_team, games.neutral, strict=True)
        ],
    )


def score_kickscore(path: Path, year: int) -> tuple[np.ndarray, float]:
    """Forecast the games of `year` from those before it. Return the log losses and the seconds."""
    kickscore = importlib.import_module("kickscore")
    games = read_games(path)
    past, fold = games[games.year < year].sort_values("date"), games[games.year == year]

    def forecast_fold(past: pd.DataFrame) -> np.ndarray:
        model = kickscore.TernaryModel(margin=0.38)
        kernel = kickscore.kernel.Constant(var=0.75) + kickscore.kernel.Exponential(var=0.25, lscale=40.0)
        for team in {*past.home_team, *past.away_team, *fold.home_team, *fold.away_team}:
            model.add_item(team, kernel=kernel)
        model.add_item(_HOME, kernel=kickscore.kernel.Constant(var=0.1))
        for hosts, guest, outcome, date in zip(past.hosts, past.away_team, past.outcome, past.time, strict=True):
            winners, losers = (hosts, [guest]) if outcome else ([guest], hosts)
            model.observe(winners, losers, t=date, tie=outcome == 1)
        model.fit(lr=0.8, tol=1e-2, max_iter=200)
        fixtures = zip(fold.hosts, fold.away_team, fold.time, strict=True)
        return np.array([model.probabilities(hosts, [guest], t=date)[::-1] for hosts, guest, date in fixtures])

    # Numba's compilation is not timed.
    forecast_fold(past.head(100))
    start_time = time.perf_counter()
    return compute_log_losses(forecast_fold(past), fold.outcome.to_numpy()), time.perf_counter() - start_time


def score_elo(path: Path, first_year: int) -> tuple[np.ndarray, float]:
    """Forecast each year from `first_year` on from the games before it. Return the log losses and the seconds."""
    start_time, games = time.perf_counter(), read_games(path)
    losses = [
        compute_log_losses(_forecast_elo(games[games.year < year], fold), fold.outcome.to_numpy())
        for year, fold in games[games.year >= first_year].groupby("year")
    ]
    return np.concatenate(losses), time.perf_counter() - start_time


def _forecast_elo(past: pd.DataFrame, fold: pd.DataFrame) -> np.ndarray:
    ratings, differences = defaultdict[str, float](float), []

    def get_difference(game: Any) -> float:
        return (ratings[game.home_team] - ratings[game.away_team] + _ELO_HOME * (not game.neutral)) / 400

    for game in past.itertuples():
        differences.append(get_difference(game))
        margin = abs(game.home_score - game.away_score)
        weight = 1 if margin < 2 else 1.5 if margin == 2 else (11 + margin) / 8
        change = _ELO_K_FACTOR * weight * (game.outcome / 2 - 1 / (1 + 10 ** -differences[-1]))
        ratings[game.home_team] += change
        ratings[game.away_team] -= change
    return forecast_from_differences(
        np.array(differences[-_ELO_FITTED_GAMES:]),
        past.outcome.to_numpy()[-_ELO_FITTED_GAMES:],
        np.array([get_difference(game) for game in fold.itertuples()]),
    )
