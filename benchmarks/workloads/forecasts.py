"""forecast-*: the held-out log loss of the template models, against specialized forecasters on the same rows.

The model is the one that `init --template` writes, and prmdb's time is that of `open` and `backtest`. Every side must
forecast the outcomes that the file has, in its order.

forecast-league: a month at a time from August 2022, each month from the preceding games.

forecast-insteval: five random folds. The peer gets the pair of ridge penalties that scores best on those same folds,
and is charged the time of that pair alone.

forecast-international: a year at a time from 2023. kickscore takes over a minute a fold, so it forecasts only the first
year and is charged as much for each other. The target is its recorded log loss over all the years.

forecast-nba: the home win, a day at a time from October 2021. The peer's loss is that of the file's own Elo, and its
time that of one `query`.
"""

import time
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import prmdb
from benchmarks import prmdb_side
from benchmarks.clock import Clock
from benchmarks.isolated import call_isolated
from benchmarks.peers import forecasters, national_ratings
from benchmarks.peers.football import RESULTS
from benchmarks.workload import (
    Answers,
    Comparison,
    Job,
    JobConfig,
    Measurement,
    Side,
    Target,
    Workload,
    allow_slowdown,
    require_speedup,
)

LEAGUES = {"England": "data/football/premier_league.csv", "Germany": "data/football/bundesliga.csv"}
FIRST_MONTH, FIRST_YEAR, FIRST_NBA_MONTH = "2022-08", 2023, "2021-10"
KICKSCORE_LOG_LOSS, MAX_NBA_LOG_LOSS = 0.8633, 0.635
RIDGES = list(product((2.0, 3.0, 4.0, 6.0), (1.5, 2.0, 3.0)))
PREDICTIONS_FILE = "predictions.csv"
MAX_SECONDS = 300


class Backtest(NamedTuple):
    """The arguments of `init` and `backtest` for one kind of file.

    Attributes:
        states: The states of `target`, by which the outcomes are numbered.
        read_outcomes: Returns the outcome of each row that is to be forecast.
        tiny_filter: Selects the rows of the warm-up, as an argument of `DataFrame.query`.
    """

    template: str
    columns: dict[str, str]
    target: str
    options: dict[str, str]
    states: tuple[object, ...]
    read_outcomes: Callable[[Job], pd.Series]
    tiny_filter: str


def prepare_job(config: JobConfig, backtest: Backtest, file: str) -> Job:
    job = Job(config, config.directory / "model.yaml", config.data_directory / file)
    if config.tiny:
        rows = pd.read_csv(job.db).query(backtest.tiny_filter)
        job = job._replace(db=job.get_temp_path(job.db.name))
        rows.to_csv(job.db, index=False)
    prmdb.init(job.db, backtest.template, out=job.model, column=backtest.columns)
    return job


def _read_predictions(job: Job) -> pd.DataFrame:
    """Return prmdb's latest prediction of each actual outcome, in the order of the file."""
    predictions = pd.read_csv(job.get_temp_path(PREDICTIONS_FILE)).query("state == outcome")
    return predictions.sort_values("variable", key=lambda names: names.str.extract(r"(\d+)", expand=False).astype(int))


def _build_answers(log_losses: np.ndarray, **checked: np.ndarray) -> Answers:
    return Answers(checked, log_loss=float(log_losses.mean()), row_log_losses=log_losses)


def _build_peer_answers(log_losses: np.ndarray) -> Answers:
    return _build_answers(log_losses, row_count=np.array([len(log_losses)]))


def run_backtest(job: Job, clock: Clock, backtest: Backtest, **options: Any) -> Answers:
    with clock.measure_run():
        prmdb_side.open_model(job).backtest(
            backtest.target,
            predictions=job.get_temp_path(PREDICTIONS_FILE),
            overwrite=True,
            **backtest.options,
            **options,
        )
    predictions = _read_predictions(job)
    outcomes = predictions.outcome.map(backtest.states.index).to_numpy()
    return _build_answers(
        -np.log(predictions.probability.to_numpy()),
        outcomes=outcomes,
        row_count=np.array([len(outcomes)]),
        first_fold=(predictions.fold == predictions.fold.iloc[0]).to_numpy(int),
    )


def compute_expected(job: Job, backtest: Backtest) -> Answers:
    return Answers({"outcomes": backtest.read_outcomes(job).to_numpy(int)})


def _read_league_outcomes(job: Job) -> pd.Series:
    return forecasters.read_dated_games(job.db).query("month >= @FIRST_MONTH").outcome


def _read_ratings(job: Job) -> pd.Series:
    return pd.read_csv(job.db).y - 1


def _read_international_games(job: Job) -> pd.DataFrame:
    return national_ratings.read_games(job.db).query("year >= @FIRST_YEAR")


def _read_international_outcomes(job: Job) -> pd.Series:
    return _read_international_games(job).outcome


def _read_nba_games(job: Job) -> pd.DataFrame:
    return pd.read_csv(job.db).query("date >= @FIRST_NBA_MONTH")


def _read_home_wins(job: Job) -> pd.Series:
    return _read_nba_games(job).eval("home_points > away_points")


def run_timed_peer(job: Job, clock: Clock, score: Callable[..., tuple[np.ndarray, float]], start: object) -> Answers:
    log_losses, seconds = score(job.db, start)
    clock.durations.append(seconds)
    return _build_peer_answers(log_losses)


def run_kickscore(job: Job, clock: Clock) -> Answers:
    log_losses, seconds = call_isolated("kickscore", national_ratings.score_kickscore, job.db, FIRST_YEAR)
    years = _read_international_games(job).year
    clock.set_estimate(seconds * years.nunique(), f"its loss is for {FIRST_YEAR} alone, which took {seconds:.3g} s")
    return _build_answers(log_losses, first_fold=(np.arange(len(years)) < len(log_losses)).astype(int))


def run_ridge_logit(job: Job, clock: Clock) -> Answers:
    table, folds = pd.read_csv(job.db), _read_predictions(job).fold.to_numpy()
    raters, items, outcomes = pd.factorize(table.s)[0], pd.factorize(table.d)[0], table.y.to_numpy() - 1
    scores = []
    for ridges in RIDGES:
        start_time, log_losses = time.perf_counter(), np.zeros(len(table))
        for is_held_out in (folds == fold for fold in np.unique(folds)):
            forecasts = forecasters.forecast_ridge_logit(raters, items, outcomes, is_held_out, ridges)
            log_losses[is_held_out] = forecasters.compute_log_losses(forecasts, outcomes[is_held_out])
        scores.append((log_losses, time.perf_counter() - start_time, ridges))
    log_losses, seconds, ridges = min(scores, key=lambda score: score[0].mean())
    clock.set_estimate(seconds, f"the best ridge penalties were {ridges[0]:g} and {ridges[1]:g}")
    return _build_peer_answers(log_losses)


def run_nba_baseline(job: Job, clock: Clock) -> Answers:
    for _ in range(3):
        with clock.measure_run():
            prmdb_side.open_model(job).query("Team.strength")
    probabilities = _read_nba_games(job).elo_home_win.to_numpy()
    return _build_peer_answers(-np.log(np.where(_read_home_wins(job), probabilities, 1 - probabilities)))


def _has_lower_loss(ours: Measurement, peer: Measurement) -> bool:
    return ours.log_loss < peer.log_loss


def _make_side(backtest: Backtest, method: str = "auto") -> Side:
    name = "prmdb" if method == "auto" else f"prmdb, `{method}`"
    run, expected = (
        partial(run_backtest, backtest=backtest, method=method),
        partial(compute_expected, backtest=backtest),
    )
    return Side(name, run, expected, max_seconds=MAX_SECONDS)


def _make_workload(
    number: int, name: str, backtest: Backtest, file: str, *comparisons: Comparison, size: str = ""
) -> Workload:
    prepare = partial(prepare_job, backtest=backtest, file=file)
    return Workload(number, f"forecast-{name}", prepare, comparisons, size, (file,), max_seeds=1)


LOWER_LOSS = Target("a lower loss", condition=_has_lower_loss)


def _make_league_workload(country: str, file: str) -> Workload:
    options = {"by": "strftime(date, '%Y-%m')", "from_": FIRST_MONTH}
    backtest = Backtest(
        "league", {}, "Game.result", options, RESULTS, _read_league_outcomes, "'2022-01' <= date < '2022-10'"
    )
    score_elo = partial(forecasters.score_walk_forward, forecasters.forecast_elo)
    score_dixon_coles = partial(call_isolated, "penaltyblog", forecasters.score_dixon_coles)
    elo = Side("Elo", partial(run_timed_peer, score=score_elo, start=FIRST_MONTH))
    dixon_coles = Side(
        "Dixon-Coles", partial(run_timed_peer, score=score_dixon_coles, start=FIRST_MONTH), isolated_peer="penaltyblog"
    )
    side, target = _make_side(backtest), allow_slowdown(2).add_condition("and a lower loss", _has_lower_loss)
    comparisons = Comparison(side, elo, LOWER_LOSS), Comparison(side, dixon_coles, target)
    return _make_workload(17, "league", backtest, file, *comparisons, size=country)


def _make_insteval_workload() -> Workload:
    columns = {"rater": "s", "item": "d", "rating": "y"}
    backtest = Backtest("ratings", columns, "Rating.rating", {}, (1, 2, 3, 4, 5), _read_ratings, "s <= 60")
    target = Target("no higher loss", condition=lambda ours, peer: ours.log_loss <= peer.log_loss)
    comparison = Comparison(_make_side(backtest), Side("ridge ordered logit", run_ridge_logit), target)
    return _make_workload(18, "insteval", backtest, "data/insteval/InstEval.csv", comparison)


def _make_international_workload() -> Workload:
    options = {"by": "year(date)", "from_": str(FIRST_YEAR)}
    backtest = Backtest(
        "league", {}, "Game.result", options, RESULTS, _read_international_outcomes, "'2022-06' <= date < '2023-04'"
    )
    elo = Side("Elo", partial(run_timed_peer, score=national_ratings.score_elo, start=FIRST_YEAR))
    kickscore = Side(
        "kickscore, scaled up", run_kickscore, slow=True, max_seconds=MAX_SECONDS, isolated_peer="kickscore"
    )
    condition = f"and a loss under its {KICKSCORE_LOG_LOSS}", lambda ours, _: ours.log_loss < KICKSCORE_LOG_LOSS
    comparisons = (
        Comparison(side := _make_side(backtest), elo, LOWER_LOSS),
        Comparison(side, kickscore, require_speedup(5).add_condition(*condition)),
        Comparison(_make_side(backtest, "laplace"), kickscore, require_speedup(20).add_condition(*condition)),
    )
    return _make_workload(27, "international", backtest, "data/international/results.csv", *comparisons)


def _make_nba_workload() -> Workload:
    options = {"by": "date", "from_": FIRST_NBA_MONTH}
    backtest = Backtest(
        "margins", {}, "Game.home_win", options, (False, True), _read_home_wins, "'2021-04' <= date < '2021-10-22'"
    )
    target = allow_slowdown(60).add_condition(
        f"and a loss under {MAX_NBA_LOG_LOSS}", lambda ours, _: ours.log_loss < MAX_NBA_LOG_LOSS
    )
    comparison = Comparison(_make_side(backtest), Side("one `query`; the file's Elo", run_nba_baseline), target)
    return _make_workload(28, "nba", backtest, "data/nba/games.csv", comparison)


WORKLOADS = [
    *(_make_league_workload(country, file) for country, file in LEAGUES.items()),
    _make_insteval_workload(),
    _make_international_workload(),
    _make_nba_workload(),
]
