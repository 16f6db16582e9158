"""`simulate`, `sample` and `infer --draws` on models with reals."""

import json

import duckdb
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import prmdb
from oracle.linear_normal import generate_linear_normal_case
from oracle.runner import get_seeds
from oracle.two_teams import COLUMNS, GAPS, LEAGUE, compute_expectation, make_line


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(2))
def test_joint_event_matches_dense_posterior(seed, open_model):
    case = generate_linear_normal_case(seed)
    sql = "SELECT g.id FROM Game g JOIN Team t ON t.id = g.home_id WHERE g.margin > t.skill"
    result = open_model(case.text).simulate(sql, worlds=2_000, seed=seed)
    games = next(line for line in case.text.splitlines() if "home_id" in line).split("rows:")[1]
    home_ids = pd.Series([game["home_id"] for game in json.loads(games)])
    assert len(result) > 3
    for row in result.itertuples():
        gap = case.variables[f"Game[{row.id}].margin"] - case.variables[f"Team[{home_ids[row.id]}].skill"]
        mean, sd = case.compute_posterior(gap)
        assert abs(row.probability - stats.norm.sf(0, mean, max(sd, 1e-12))) <= 2 * row.error + 1e-9


def test_shared_trajectories_and_discrete_part_are_within_errors(open_model, monkeypatch):
    monkeypatch.setattr("prmdb.engines.continuous.worlds._FACTORS_PER_WORLD", 1)
    monkeypatch.setattr("prmdb.simulation.row_counts.MAX_BATCH_CELLS", 25_000)
    sql = "SELECT rain, typeof(goals) AS type FROM Game, Lawn WHERE Game.id = 4 AND goals >= 2"
    result = open_model(LEAGUE).simulate(sql, worlds=4_000).set_index("rain")
    expected = compute_expectation(stats.poisson.sf(1, np.exp(0.3 + GAPS))) * np.array([0.08, 0.18]) / 0.26
    assert set(result.type) == {"BIGINT"}
    assert (abs(result.probability.sort_index().to_numpy() - expected) <= 2 * result.error.max()).all()


def test_scenarios_are_compared_with_one_baseline(open_model):
    lines = [make_line("rout", "observe", "Game[3].goals", 8), make_line("blank", "do", "Game[4].goals", 0)]
    sql = "SELECT id FROM Game WHERE id = 4 AND goals >= 3"
    result = open_model(LEAGUE).simulate(sql, scenarios=pd.DataFrame(lines, columns=COLUMNS), worlds=2_000)
    chances = stats.poisson.sf(2, np.exp(0.3 + GAPS))
    expected = np.array([compute_expectation(chances, home_goals=(3, 8)), 0]) - compute_expectation(chances)
    assert result.baseline.nunique() == 1 and (abs(result.delta - expected) <= 2 * result.error).all()


TYPED = """
classes:
  Item:
    table: item
    attributes:
      size: {p: {normal: 50, sd: 5}}
      price: {p: {lognormal: size / 50, sd: 1}}
      sold: {p: {poisson: 1000}}
      visits: {p: {poisson: 3}}
      label: {value: "CASE WHEN size > 50 THEN 'large' ELSE 'small' END"}
"""


def test_sample_fills_numeric_gaps_without_loss(open_model, tmp_path):
    with duckdb.connect(tmp_path / "data.duckdb") as connection:
        connection.execute("CREATE TABLE item (id INT PRIMARY KEY, size INT, price DECIMAL(6, 2), sold SMALLINT)")
        connection.execute("INSERT INTO item VALUES (1, 60, 1.25, 990), (2, NULL, NULL, NULL)")
    model = open_model(TYPED, db=tmp_path / "data.duckdb")
    model.sample(out=tmp_path / "world.duckdb")
    model.infer(out=tmp_path / "results.duckdb", draws=3)
    with duckdb.connect(tmp_path / "world.duckdb") as connection:
        rows = connection.sql("FROM item ORDER BY id")
        assert list(map(str, rows.types)) == ["INTEGER", "DOUBLE", "DOUBLE", "SMALLINT", "BIGINT", "VARCHAR"]
        stored, drawn = rows.fetchall()
    assert (*stored[:4], stored[5]) == (1, 60, 1.25, 990, "large")
    assert drawn[1] % 1 and 850 < drawn[3] < 1150 and drawn[5] == ("large" if drawn[1] > 50 else "small")
    with duckdb.connect(tmp_path / "results.duckdb") as connection:
        sql = "SELECT count(DISTINCT size), typeof(min(visits)), bool_and((size > 50) = (label = 'large'))"
        assert connection.sql(f"{sql} FROM posterior.item_draws").fetchall() == [(4, "BIGINT", True)]


def test_undefined_draw_is_an_error_and_a_guarded_one_is_null(open_classes):
    classes = "Unit: {rows: [{id: 1}], attributes: {x: {p: {normal: 0, sd: 1}}, root: {value: '%s'}}}"
    sql = "SELECT id FROM Unit WHERE root IS NULL"
    with pytest.raises(prmdb.ModelError, match=r"Unit\[1\].root is undefined"):
        open_classes(classes % "sqrt(x)").simulate(sql)
    result = open_classes(classes % "CASE WHEN x > 0 THEN sqrt(x) END").simulate(sql)
    assert result.probability.tolist() == pytest.approx([0.5], abs=0.03)
