"""`summary`, `interval` and `with_`: the columns that they add to a result, in frames, files and the terminal."""

import datetime

import duckdb
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from fixtures.result_helpers import get_error_message
from prmdb_cli.table import format_table

LEAGUE = """
classes:
  Team:
    rows: [{id: Ash, name: Ash United}, {id: Red Oak, name: Red Oak City}]
    attributes:
      strong: {p: 0.3}
      form: {states: [bad, good], p: {bad: 0.5, good: 0.5}}
  Game:
    table: game
    key: [season, round]
    references: {home: {to: Team, via: home_id, fill: none}}
    attributes:
      won: {p: CASE WHEN home.strong THEN 0.8 ELSE 0.4 END}
      points: {value: "CASE WHEN home IS NOT NULL THEN 3 * won::INT END"}
"""
GAMES = """
CREATE TABLE game AS FROM (VALUES
    (2026, 1, 'Ash', DATE '2026-08-01', 'TX', true),
    (2026, 2, 'Red Oak', DATE '2026-08-08', 'OH', false),
    (2026, 3, NULL, DATE '2026-08-15', NULL, NULL)
) AS t(season, round, home_id, date, state, won)
"""
COINS = "classes: {Coin: {sql: 'SELECT range AS id FROM range(20)', attributes: {heads: {p: 0.3}}}}"


@pytest.fixture
def league(open_model):
    return open_model(LEAGUE, GAMES)


@pytest.mark.parametrize("interval", [0.5, 0.95])
def test_summary_of_a_count_matches_binomial(open_model, interval):
    answer = open_model(COINS).query("count_if(Coin.heads)", summary=True, interval=interval)
    binomial = stats.binom(20, 0.3)
    assert list(answer) == ["variable", "state", "probability", "mean", "sd", "lower", "upper", "error", "method"]
    assert answer[["state", "probability"]].isna().all(axis=None)
    assert_allclose(answer.loc[0, "mean":"error"].astype(float), [6, binomial.std(), *binomial.interval(interval), 0])


@pytest.mark.parametrize("executor", ["numpy", "duckdb"])
def test_summary_keeps_top_order_and_text_states(league, executor):
    answer = league.query("Team.strong", "Team[Ash].form", summary=True, top=2, executor=executor)
    assert answer.variable.tolist() == ["Team[Ash].strong", "Team['Red Oak'].strong", *["Team[Ash].form"] * 2]
    assert_allclose(answer["mean"], [0.24 / 0.52, 0.06 / 0.48, float("nan"), float("nan")])
    assert answer.state.tolist()[2:] == ["bad", "good"]


def test_summary_of_null_is_null(league):
    assert_allclose(league.query("Game.points", summary=True)["mean"], [3, 0, float("nan")])


@pytest.mark.parametrize("interval", [0, 1, 95, "wide"])
def test_invalid_interval_is_rejected(league, interval):
    assert "interval" in get_error_message(league.query, "Team.strong", interval=interval)


def test_summary_is_saved_with_a_text_state_column(league, tmp_path):
    league.query("Team.strong", summary=True, out=(path := tmp_path / "teams.parquet"))
    types = duckdb.sql(f"SELECT state, probability, mean FROM '{path}'").types
    assert list(map(str, types)) == ["VARCHAR", "DOUBLE", "DOUBLE"]


def test_with_adds_columns_along_references(league):
    answer = league.query("Game.won", "Team[Ash].strong", with_=["date", "home.name", "round", "state"])
    assert list(answer)[:6] == ["variable", "date", "home.name", "round", "row.state", "state"]
    rows = answer[answer.state == "true"].iloc[:, 1:5].astype(object)
    assert rows.where(rows.notna(), None).to_numpy().tolist() == [
        [datetime.date(2026, 8, 1), "Ash United", 1, "TX"],
        [datetime.date(2026, 8, 8), "Red Oak City", 2, "OH"],
        [datetime.date(2026, 8, 15), None, 3, None],
        [None, None, None, None],
    ]


@pytest.mark.parametrize("expression", ["Game[2026,2].won", "NOT game['2026', 02].won", "Game[2026, 2].home.strong"])
def test_with_finds_a_row_however_its_key_is_typed(league, expression):
    assert set(league.query(expression, with_="home").home) == {"Red Oak"}


def test_with_applies_to_other_commands(league, tmp_path):
    assert league.map("Team.strong", with_="name").name.tolist() == ["Ash United", "Red Oak City"]
    effects = league.explain("Team[Ash].strong", with_="date").query("kind == 'without'")
    assert set(effects.date) == {datetime.date(2026, 8, 1)}
    scenarios = (
        "SELECT 's' AS scenario, 'do' AS action, 'Team' AS class, 'Ash' AS key, 'strong' AS attribute, true AS value"
    )
    assert set(league.whatif(scenarios, "Team.strong", with_="name").name) == {"Ash United", "Red Oak City"}
    league.backtest("Game.won", predictions=(path := tmp_path / "forecasts.csv"), with_="date")
    assert set(pd.read_csv(path).date) == {"2026-08-01", "2026-08-08"}


@pytest.mark.parametrize(
    ("expression", "column", "expected"),
    [
        ("Game.won", "dte", "did you mean date?"),
        ("Game.won", "home.strong", "only plain columns"),
        ("Game.won", "date + home_id", "correct the expression"),
        ("count_if(Game.won)", "date", "no expression refers to a row"),
    ],
)
def test_invalid_with_column_is_rejected(league, expression, column, expected):
    assert expected in get_error_message(league.query, expression, with_=column)


def test_table_rounds_a_real_to_its_spread_beside_states():
    columns = ["variable", "state", "probability", "mean", "sd", "lower", "upper", "error", "method"]
    rows = [
        ("a", None, None, 1234.5678, 45.678, 1145.04, 1324.1, 1.234, "sampled"),
        ("b", None, None, -0.00001, 0.012345, -0.0242, 0.0242, 0.0004, "sampled"),
        ("c", None, None, 2.5, 0.0, 2.5, 2.5, 0.0, "sampled"),
        ("d", "true", 0.25, None, None, None, None, 0.01, "sampled"),
    ]
    assert [
        line.split() for line in format_table(dict(zip(columns, zip(*rows, strict=True), strict=True))).split("\n")[2:]
    ] == [
        ["a", "1234.6", "45.7", "1145.0", "1324.1", "±", "1.2", "sampled"],
        ["b", "0.0000", "0.0123", "-0.0242", "0.0242", "±", "0.0004", "sampled"],
        ["c", "2.5", "0", "2.5", "2.5", "sampled"],
        ["d", "true", "0.2500", "±", "0.0100", "█████", "sampled"],
    ]
