"""Backtests of models with reals agree with dense Gaussian conditioning, and no forecast sees its own outcome."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import prmdb
from prmdb.engines.gaussian.sampler import HamiltonianSampler
from prmdb.learning.backtest import continuous_forecaster, reweighting

GAMES = """
{parameters}
classes:
  Form:
    sql: SELECT t.range AS team, d.range AS day, nullif(d.range - 1, -1) AS previous_day FROM range(4) t, range(14) d
    key: [team, day]
    references: {{previous: {{to: Form, via: [team, previous_day], fill: none}}}}
    attributes:
      strength: {{p: [day = 0: {{normal: 0, sd: 2}}, else: {{normal: previous.strength, sd: 0.5}}]}}
  Game:
    table: game
    references: {{first: {{to: Form, via: [home, day]}}, second: {{to: Form, via: [away, day]}}}}
    attributes:
      margin: {{p: {distribution}}}
      won: {{value: margin > 0}}
"""
GAP = "first.strength - second.strength"
FIXED = GAMES.format(parameters="", distribution=f"{{normal: 1 + {GAP}, sd: 1.5}}")
FREE = GAMES.format(parameters="parameters: {a: 0, noise: 1}", distribution=f"{{normal: a + {GAP}, sd: noise}}")
HEAVY = GAMES.format(parameters="parameters: {a: 0}", distribution=f"{{student_t: a + {GAP}, scale: 2, df: 8}}")
LAGGED = """
parameters: {a: 0, b: 0, noise: 1}
classes:
  Game:
    sql: SELECT *, nullif(id - 1, -1) AS previous_id FROM game
    references: {previous: {to: Game, via: previous_id, fill: none}}
    attributes:
      margin: {p: {normal: "a + b * coalesce(previous.margin, 0)", sd: noise}}
"""
FEATURE = """
parameters: {a: 0, b: 0, noise: 1}
classes:
  Game:
    sql: SELECT *, coalesce(lag(margin) OVER (ORDER BY id), 0) AS last_margin FROM game
    attributes:
      margin: {p: {normal: a + b * last_margin, sd: noise}}
"""


@pytest.fixture
def games():
    rng, ids = np.random.default_rng(0), np.arange(42)
    home = rng.integers(4, size=42)
    away = (home + rng.integers(1, 4, size=42)) % 4
    margin = 1 + home - away + 2 * rng.normal(size=42)
    return pd.DataFrame({"id": ids, "day": ids // 3, "home": home, "away": away, "margin": margin, "won": margin > 0})


def run_backtest(model, target, **options):
    scores = model.backtest(target, predictions="predictions.csv", **options)
    predictions = pd.read_csv("predictions.csv", dtype={"fold": str})
    return scores, predictions.set_index(predictions.variable.str.extract(r"(\d+)")[0].astype(int))


def compute_dense_forecasts(games, folds):
    """Return the mean and the sd of each game of `folds`, pairs of a training mask and a test mask, under FIXED."""
    design, days = np.eye(4)[games.home] - np.eye(4)[games.away], games.day.to_numpy()
    covariance = design @ design.T * (4 + 0.25 * np.minimum.outer(days, days)) + 1.5**2 * np.eye(len(games))
    means, sds = np.full((2, len(games)), np.nan)
    for is_training, is_test in folds:
        cross = covariance[np.ix_(is_training, is_test)]
        gains = np.linalg.solve(covariance[np.ix_(is_training, is_training)], cross)
        means[is_test] = 1 + (games.margin[is_training] - 1) @ gains
        sds[is_test] = np.sqrt(covariance.diagonal()[is_test] - (gains * cross).sum(axis=0))
    return means, sds


@pytest.mark.parametrize("max_observations", [0, 7])
def test_walk_forward_forecasts_match_dense_conditioning(open_model, games, monkeypatch, max_observations):
    monkeypatch.setattr(continuous_forecaster, "_MAX_SEQUENTIAL_OBSERVATIONS", max_observations)
    model, rows = open_model(FIXED, game=games), games.day >= 8
    means, sds = compute_dense_forecasts(games, [(games.day < day, games.day == day) for day in range(8, 14)])
    scores, predictions = run_backtest(model, "Game.margin", by="day", from_=8)
    assert pytest.approx(np.array([means, sds])[:, rows]) == predictions[["mean", "sd"]].to_numpy().T
    total, errors = scores.iloc[-1], (games.margin - means)[rows]
    assert total.log_loss == pytest.approx(-stats.norm.logpdf(errors, scale=sds[rows]).mean())
    assert (total.rmse, total.coverage) == pytest.approx(
        ((errors**2).mean() ** 0.5, (abs(errors) < 1.96 * sds[rows]).mean())
    )
    assert scores.baseline_log_loss[0] == pytest.approx(
        -stats.norm.logpdf(games.margin[games.day == 8], *stats.norm.fit(games.margin[~rows])).mean()
    )
    predictions = run_backtest(model, "Game.won", by="day", from_=8)[1].query("state")
    assert list(predictions.probability) == pytest.approx(stats.norm.cdf(means / sds)[rows])
    assert set(predictions.method) == {"exact"}


def test_random_folds_match_dense_conditioning(open_model, games):
    predictions = run_backtest(open_model(FIXED, game=games), "Game.margin")[1].sort_index()
    folds = predictions.fold.to_numpy()
    means, sds = compute_dense_forecasts(games, [(folds != fold, folds == fold) for fold in set(folds)])
    assert pytest.approx(np.array([means, sds])) == predictions[["mean", "sd"]].to_numpy().T


def test_sampled_forecasts_of_conditioned_folds_are_within_their_errors(open_model, games):
    predictions = run_backtest(open_model(FIXED, game=games), "Game.won", by="day", from_=11, method="sample")[1]
    means, sds = compute_dense_forecasts(games, [(games.day < day, games.day == day) for day in range(11, 14)])
    predictions = predictions.query("state")
    assert (abs(predictions.probability - stats.norm.cdf(means / sds)[33:]) < 2 * predictions.error).all()


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (FREE, {"by": "day", "from_": 11}),
        (FREE, {"by": "day", "from_": 10, "refit_every": 9}),
        (FREE, {}),
        (HEAVY, {"by": "day", "from_": 11, "method": "laplace", "tolerance": 0.1}),
        (LAGGED, {"by": "day", "from_": 11, "refit_every": 9}),
        (LAGGED, {}),
        (FEATURE, {"by": "day", "from_": 11}),
    ],
    ids=["refitted", "conditioned", "random", "laplace", "lagged", "lagged random", "feature"],
)
def test_changing_held_out_outcomes_changes_no_forecast(open_model, games, text, options):
    first = run_backtest(open_model(text, game=games), "Game.margin", **options)[1]
    is_fold = first.fold == ("12" if options else "4")
    games.loc[games.day >= 12 if options else first.index[is_fold], "margin"] += 10
    second = run_backtest(open_model(text, game=games.assign(won=games.margin > 0)), "Game.margin", **options)[1]
    assert (first.outcome != second.outcome)[is_fold].all()
    assert first[is_fold].drop(columns="outcome").equals(second[is_fold].drop(columns="outcome"))
    assert (first["mean"] != second["mean"])[~is_fold].any()


def test_refit_schedule_uses_parameters_of_the_last_fitted_fold(open_model, games):
    text = "parameters: {a: 0}\nclasses: {Game: {table: game, attributes: {margin: {p: {normal: a, sd: 2}}}}}"
    table = pd.concat([games] * 3, ignore_index=True).assign(id=range(126), day=np.arange(126) // 2)
    model = open_model(text, game=table)
    means = run_backtest(model, "Game.margin", by="day", from_=58, refit_every=3)[1].groupby("fold")["mean"].first()
    assert list(means) == pytest.approx([table.margin[: 2 * day].mean() for day in (58, 58, 58, 61, 61)])
    scores, predictions = run_backtest(model, "Game.margin", by="day", from_=51)
    assert list(predictions["mean"].unique()) == pytest.approx([table.margin[: 2 * day].mean() for day in (51, 57, 62)])
    assert scores.attrs["notes"][0].startswith("The parameters were fitted on 3 of the 12 folds")


def test_count_forecast_matches_quadrature(open_model):
    text = """
classes:
  Shop: {rows: [{id: 1}], attributes: {level: {p: {normal: 1, sd: 0.5}}}}
  Day:
    table: day
    references: {shop: {to: Shop, via: shop_id}}
    attributes: {sales: {p: {poisson: exp(shop.level)}}}
"""
    model = open_model(text, day={"id": range(4), "shop_id": 1, "sales": [4, 6, 3, 9]})
    total = model.backtest("Day.sales", by="id", from_=3).iloc[-1]

    def compute_evidence(counts):
        return integrate.quad(lambda x: stats.norm.pdf(x, 1, 0.5) * stats.poisson.pmf(counts, np.exp(x)).prod(), -2, 4)[
            0
        ]

    assert total.log_loss == pytest.approx(
        np.log(compute_evidence([4, 6, 3]) / compute_evidence([4, 6, 3, 9])), abs=0.15
    )
    assert total.baseline_log_loss == pytest.approx(-np.log(0.5 / 3.5))


def test_covariate_without_distribution_must_be_kept(open_model, games):
    attributes = "x: {type: real}, y: {p: {logit: a * x}}, kind: {parents: []}"
    text = f"parameters: {{a: 0}}\nclasses: {{Game: {{table: game, attributes: {{{attributes}}}}}}}"
    model = open_model(text, game=games.assign(x=games.home - games.away, y=games.won, kind=games.home == 0))
    with pytest.raises(prmdb.QuestionError, match=r"Game\.x is hidden on held-out rows, and has no distribution"):
        model.backtest("Game.y")
    assert model.backtest("Game.y", keep="Game.*").auc.iloc[-1] > 0.55
    # The table is independent of the reals, and is fitted by EM.
    predictions = run_backtest(model, "Game.kind", by="day", from_=13)[1].query("state")
    assert list(predictions.probability) == pytest.approx([((games.home[:39] == 0).sum() + 0.5) / 40] * 3)


def test_report_charts_the_scores_of_a_real_target(open_model, games, tmp_path):
    open_model(FIXED, game=games).report(tmp_path / "report.html", backtest="Game.margin", by="day", from_=12)
    assert "Log loss on 6 held-out rows" in (tmp_path / "report.html").read_text()


def test_result_over_two_scores_matches_quadrature(open_model):
    text = """
classes:
  Team: {rows: [{id: 1}], attributes: {edge: {p: {normal: 0, sd: 0.3}}}}
  Game:
    table: game
    references: {team: {to: Team, via: team_id}}
    attributes:
      scored: {states: {from: 0, to: 3}, p: {poisson: exp(0.5 + team.edge)}}
      conceded: {states: {from: 0, to: 2}, p: {poisson: exp(-team.edge)}}
      result: {states: [-1, 0, 1], value: sign(scored - conceded)}
"""
    game = {"id": range(4), "team_id": 1, "scored": [3, 1, 0, 2], "conceded": [0, 2, 1, 1]}
    predictions = run_backtest(open_model(text, game=game), "Game.result", by="id", from_=3)[1]
    edges = np.linspace(-2, 2, 401)
    scored, conceded = (
        np.diff(stats.poisson.cdf(np.arange(top)[:, None], means), axis=0, prepend=0, append=1)
        for top, means in ((3, np.exp(0.5 + edges)), (2, np.exp(-edges)))
    )
    weights = stats.norm.pdf(edges, 0, 0.3) * scored[[3, 1, 0]].prod(axis=0) * conceded[[0, 2, 1]].prod(axis=0)
    joint, signs = scored * weights @ conceded.T / weights.sum(), np.sign(np.arange(4)[:, None] - np.arange(3))
    assert list(predictions.probability) == pytest.approx(
        [joint[signs == sign].sum() for sign in (-1, 0, 1)], abs=0.015
    )


GOALS = GAMES.format(parameters="", distribution=f"{{logit: {GAP}}}").replace("      won: {value: margin > 0}", "")
STREAKS = (
    GOALS.replace("table: game", "sql: SELECT *, if(id >= 3, id - 3, NULL) AS previous_id FROM game")
    .replace("references: {first", "references: {previous: {to: Game, via: previous_id, fill: none}, first")
    .replace(f"logit: {GAP}", f'logit: "{GAP} + if(coalesce(previous.margin, false), 2, 0)"')
)


@pytest.mark.parametrize(
    ("text", "method", "expected_count"),
    [(GOALS, "laplace", 3), (GOALS, "auto", 3), (STREAKS, "laplace", 0)],
    ids=["laplace", "sampled", "lagged"],
)
def test_folds_that_share_a_density_match_separate_folds(open_model, games, monkeypatch, text, method, expected_count):
    model, options = open_model(text, game=games.assign(margin=games.won)), {"by": "day", "from_": 11, "method": method}
    get_posterior, shared_posteriors = reweighting.ReweightedPosterior.get_posterior, []

    def record_posterior(*arguments):
        shared_posteriors.append(get_posterior(*arguments))
        return shared_posteriors[-1]

    monkeypatch.setattr(reweighting.ReweightedPosterior, "get_posterior", record_posterior)
    actual = run_backtest(model, "Game.margin", **options)[1]
    monkeypatch.setattr(continuous_forecaster, "_MAX_REWEIGHTED_FOLDS", 1)
    expected = run_backtest(model, "Game.margin", **options)[1]
    assert len(shared_posteriors) == expected_count
    assert list(actual.probability) == pytest.approx(list(expected.probability), abs=0.025)


def test_large_walk_forward_split_is_refitted_as_its_training_rows_grow(open_model, games, monkeypatch):
    monkeypatch.setattr(continuous_forecaster, "_MAX_REFITTED_ROWS", 41)
    model = open_model(FREE, game=games)
    assert "fitted on 1 of the 2 folds" in model.backtest("Game.margin", by="day", from_=12).attrs["notes"][0]
    assert not model.backtest("Game.margin").attrs["notes"]


def test_value_over_a_comparison_is_forecast_exactly(open_model, games):
    text = (
        FIXED
        + """\
      result: {states: [away, close, home], value: "if(margin > 1, 'home', if(margin < -1, 'away', 'close'))"}
      is_decided: {value: result <> 'close'}
"""
    )
    predictions = run_backtest(open_model(text, game=games), "Game.is_decided", by="day", from_=12)[1].query("state")
    means, sds = compute_dense_forecasts(games, [(games.day < day, games.day == day) for day in (12, 13)])
    expected = stats.norm.sf(1, means[36:], sds[36:]) + stats.norm.cdf(-1, means[36:], sds[36:])
    assert list(predictions.probability) == pytest.approx(expected)
    assert set(predictions.method) == {"exact"}


def test_warm_started_chains_match_quadrature_within_their_errors(open_model, monkeypatch):
    text = """
        classes:
          Coin: {sql: SELECT 1 AS id, attributes: {bias: {p: {normal: 0, sd: 1}}}}
          Toss:
            table: toss
            references: {coin: {to: Coin, via: coin_id}}
            attributes:
              heads: {p: {logit: coin.bias * weight}}"""
    rng, days = np.random.default_rng(0), np.arange(600) // 100
    weights = rng.uniform(0, 1, 600)
    heads = rng.random(600) < special.expit(3 * weights)
    create_successor, successors = HamiltonianSampler.create_successor, []
    monkeypatch.setattr(
        HamiltonianSampler, "create_successor", lambda *arguments: successors.append(1) or create_successor(*arguments)
    )
    model = open_model(text, toss={"id": range(600), "coin_id": 1, "day": days, "weight": weights, "heads": heads})
    predictions = run_backtest(model, "Toss.heads", by="day", from_=2)[1].query("state")
    assert len(successors) == 3
    grid = np.linspace(-6, 8, 701)
    log_likelihoods = special.log_expit(np.where(heads, weights, -weights)[:, None] * grid)
    posteriors = special.softmax((np.arange(6)[:, None] > days) @ log_likelihoods - grid**2 / 2, axis=1)
    expected = (posteriors[days] * special.expit(weights[:, None] * grid)).sum(axis=1)[days >= 2]
    assert (abs(predictions.probability - expected) <= 2 * predictions.error + 1e-6).all()
    assert predictions.error.max() < 0.002


def test_laplace_method_solves_an_ill_conditioned_gaussian_in_a_shared_density(open_model, games):
    text = """
        classes:
          Team:
            sql: SELECT range AS id FROM range(4)
            key: id
            attributes: {talent: {p: {normal: 0, sd: 2}}, strength: {p: {normal: talent, sd: 1e-7}}}
          Game:
            table: game
            references: {first: {to: Team, via: home}, second: {to: Team, via: away}}
            attributes: {margin: {p: {lognormal: first.strength - second.strength, sd: 0.5}}}"""
    model = open_model(text, game=games.assign(margin=np.exp(games.margin)))
    predictions = run_backtest(model, "Game.margin", by="day", from_=12, method="laplace")[1]
    # A strength equals its talent to seven digits, so each forecast is that of a Bayesian linear regression.
    design, expected = np.eye(4)[games.home] - np.eye(4)[games.away], []
    for row, day in zip(design[games.day >= 12], games.day[games.day >= 12], strict=True):
        earlier = design[games.day < day]
        covariances = np.linalg.solve(np.eye(4) / 2**2 + earlier.T @ earlier / 0.5**2, row)
        log_mean = covariances @ earlier.T @ games.margin[games.day < day] / 0.5**2
        expected.append(np.exp(log_mean + (0.5**2 + covariances @ row) / 2))
    assert (abs(predictions["mean"] - expected) <= 2 * predictions.error).all()
