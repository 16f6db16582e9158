"""Each template, as `init` writes it, recovers the numbers that generated its data."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import prmdb
from prmdb_datasets import ready

TEAM_COUNT, GAME_COUNT = 30, 3000


def fit_template(db, template, **column):
    """Run `init` and `learn`, and return the fitted model and the table of its parameters."""
    prmdb.init(db, template, column=column)
    estimates = prmdb.open("model.yaml", db=db).learn("fitted.yaml").set_index("parameter")
    return prmdb.open("fitted.yaml", db=db), estimates


def assert_recovered(estimates, expected_values):
    for name, expected in expected_values.items():
        assert estimates.value[name] == pytest.approx(expected, abs=3 * estimates.standard_error[name]), name
        assert estimates.standard_error[name] < (0.2 if name.startswith("cut") else abs(expected)), name


def generate_games(rng, spread):
    """Return two years of games between random sides of constant strength, each game's gap, and the strengths."""
    strengths = rng.normal(0, spread, TEAM_COUNT)
    home = rng.integers(TEAM_COUNT, size=GAME_COUNT)
    away = (home + rng.integers(1, TEAM_COUNT, size=GAME_COUNT)) % TEAM_COUNT
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(GAME_COUNT) // 5, "D")
    return pd.DataFrame({"date": dates, "home": home, "away": away}), strengths[home] - strengths[away], strengths


@pytest.mark.parametrize(
    ("template", "generate", "expected_values"),
    [
        ("league", ready.generate_results, ready.LEAGUE_PARAMETERS),
        ("ratings", ready.generate_ratings, ready.RATINGS_PARAMETERS),
        ("items", ready.generate_answers, ready.ITEMS_PARAMETERS),
    ],
)
def test_demo_template_recovers_generating_parameters(template, generate, expected_values):
    assert_recovered(fit_template(generate("data.duckdb"), template)[1], expected_values)


def test_margins_recovers_home_advantage_and_covariates():
    rng = np.random.default_rng(0)
    games, gap, _ = generate_games(rng, 5)
    games["neutral"], games["rest"] = rng.random(GAME_COUNT) < 0.5, rng.normal(size=GAME_COUNT)
    games["away_points"] = 100
    games["home_points"] = rng.normal(100 + gap + 4 * ~games.neutral + 1.5 * games.rest, 10)
    _, estimates = fit_template({"games": games}, "margins", covariates="rest")
    assert_recovered(estimates, {"home_advantage": 4, "rest_effect": 1.5, "noise": 10, "spread": 5})


def test_matches_ranks_winners_and_losers():
    rng = np.random.default_rng(0)
    games, gap, strengths = generate_games(rng, 1)
    is_home_win = gap + rng.logistic(size=GAME_COUNT) > 0
    sides = {"winner": games.home.where(is_home_win, games.away), "loser": games.away.where(is_home_win, games.home)}
    model, estimates = fit_template({"games": pd.DataFrame({"date": games.date, **sides})}, "matches")
    assert_recovered(estimates, {"spread": 1})
    assert np.corrcoef(model.query("Player.strength")["mean"], strengths)[0, 1] > 0.95


def generate_coin_flip_matches():
    rng = np.random.default_rng(0)
    games, _, _ = generate_games(rng, 1)
    ages = {name: rng.normal(25, 3, GAME_COUNT) for name in ("winner_age", "loser_age")}
    losers = games.away.astype("Int64").mask(games.index == 3)
    return {"games": pd.DataFrame({"date": games.date, "winner": games.home, "loser": losers, **ages})}


@pytest.mark.parametrize("column", [{}, {"covariates": "winner_age - loser_age AS age"}])
def test_backtest_of_winners_and_losers_does_not_reveal_the_result(column):
    db = generate_coin_flip_matches()
    prmdb.init(db, "matches", column=column)
    scores = prmdb.open("model.yaml", db=db).backtest("Game.result", by="id > 200", from_="true", method="laplace")
    assert scores.log_loss.iloc[-1] == pytest.approx(np.log(2), abs=0.03)


def test_backtest_refuses_a_feature_that_reads_the_order_of_winner_and_loser():
    db = generate_coin_flip_matches()
    prmdb.init(db, "matches", column={"covariates": "winner - loser AS gap"})
    with pytest.raises(prmdb.ModelError, match="gap reads their order"):
        prmdb.open("model.yaml", db=db).backtest("Game.result")


def test_covariate_of_the_winner_alone_is_refused():
    with pytest.raises(prmdb.QuestionError, match="winner_age never changes sign"):
        prmdb.init(generate_coin_flip_matches(), "matches", column={"covariates": "winner_age"})


def test_real_ratings_recover_the_effects_of_a_text_covariate():
    rng, row_count = np.random.default_rng(0), 2000
    rater, item, shop = (rng.integers(count, size=row_count) for count in (100, 50, 3))
    mean = 60 + rng.normal(0, 4, 100)[rater] + rng.normal(0, 8, 50)[item] + np.array([-5, 0, 5])[shop]
    ratings = {"rater": rater, "item": item, "rating": rng.normal(mean, 6), "shop": np.array(["a", "b", "c"])[shop]}
    model, estimates = fit_template({"ratings": pd.DataFrame(ratings)}, "ratings", covariates="shop")
    assert_recovered(estimates, {"leniency_spread": 4, "quality_spread": 8, "noise": 6})
    assert model.query("ShopLevel[c].effect - ShopLevel[a].effect")["mean"][0] == pytest.approx(10, abs=1)


@pytest.mark.parametrize("template", ["league", "margins", "matches"])
def test_neutral_venue_removes_the_home_advantage(template):
    played = "".join(f"2024-01-{day:02},{'AB'[day % 2]},{'BA'[day % 2]},3,{day % 3},false\n" for day in range(1, 21))
    fixtures = "2024-01-22,C,D,,,true\n2024-01-22,E,F,,,false\n"
    Path("games.csv").write_text(f"date,home,away,home_score,away_score,neutral\n{played}{fixtures}")
    prmdb.init("games.csv", template)
    Path("model.yaml").write_text(Path("model.yaml").read_text().replace("  advantage: 0.0", "  advantage: 0.5"))
    model = prmdb.open("model.yaml")
    neutral, at_home = (model.query(f"Game[{key}].result").probability.tolist() for key in (21, 22))
    assert neutral[0] == pytest.approx(neutral[-1], abs=0.03)
    assert at_home[-1] > at_home[0] + 0.08


def test_ranking_omits_teams_that_no_longer_play():
    Path("games.csv").write_text("date,home,away,hg,ag\n1990-01-01,Old,A,9,0\n2024-01-01,A,B,2,0\n")
    prmdb.init("games.csv", "league")
    ranking = prmdb.open("model.yaml").query("Team.strength", top=5)
    assert ranking.variable.tolist() == ["Team[A].strength", "Team[B].strength"]
