"""`infer --factors` and `infer --draws`, read back with plain SQL."""

import itertools
import math

import pytest

import prmdb

GAMES = [(0, 1, True), (1, 2, True), (2, 0, False), (0, 2, None)]
TABLES = f"""
CREATE TABLE team (id INTEGER PRIMARY KEY);
INSERT INTO team VALUES (0), (1), (2);
CREATE TABLE game (id INTEGER PRIMARY KEY, home_id INTEGER, away_id INTEGER, edge DOUBLE PRECISION, won BOOLEAN);
INSERT INTO game VALUES
{", ".join(f"({index}, {home}, {away}, {index / 20}, {won})" for index, (home, away, won) in enumerate(GAMES))};
""".replace("None", "NULL")
MODEL = """
classes:
  Team:
    table: team
    attributes:
      strong: {p: 0.4}
      weight: {value: CASE WHEN strong THEN 'heavy' ELSE 'light' END}
  Game:
    table: game
    references: {home: {to: Team, via: home_id}, away: {to: Team, via: away_id}}
    attributes:
      won: {p: 0.5 + edge + 0.3 * (home.strong::INT - away.strong::INT)}
"""
BOTH_STRONG_QUERY = """
SELECT avg((a.strong AND b.strong)::INT) FROM posterior.team_draws AS a JOIN posterior.team_draws AS b USING (draw)
WHERE a.id = 0 AND b.id = 1
"""
FACTOR_QUERY = 'SELECT id, "home.strong", "away.strong", won, weight FROM posterior.game_won_factor ORDER BY 1, 2, 3, 4'


def compute_weight(game_index, is_home_strong, is_away_strong, won):
    probability = 0.5 + game_index / 20 + 0.3 * (is_home_strong - is_away_strong)
    return probability if won else 1 - probability


def compute_both_strong():
    weights = {
        strong: math.prod(0.4 if is_strong else 0.6 for is_strong in strong)
        * math.prod(compute_weight(index, strong[a], strong[b], won) for index, (a, b, won) in enumerate(GAMES[:3]))
        for strong in itertools.product([False, True], repeat=3)
    }
    return sum(weight for strong, weight in weights.items() if strong[0] and strong[1]) / sum(weights.values())


def test_factor_has_the_weight_of_every_row_and_state(open_model, connection):
    open_model(MODEL, TABLES).infer(factors=True)
    rows = connection.execute(FACTOR_QUERY).fetchall()
    assert [row[:4] for row in rows] == list(itertools.product(range(4), *[[False, True]] * 3))
    assert [row[4] for row in rows] == pytest.approx([compute_weight(*row[:4]) for row in rows], abs=1e-14)
    computed = connection.sql("FROM posterior.team_weight_factor WHERE id = 1 ORDER BY strong")
    assert computed.columns == ["id", "strong", "weight", "weight_2"]
    assert computed.fetchall() == [(1, False, "light", 1), (1, True, "heavy", 1)]


@pytest.mark.parametrize("keywords", [{"executor": "duckdb"}, {"method": "sample"}])
def test_one_draw_is_one_joint_world(open_model, connection, monkeypatch, keywords):
    monkeypatch.setattr("prmdb.simulation.draw_tables._BATCH_VALUES", 30_000)
    summary = open_model(MODEL, TABLES).infer(draws=4000, **keywords).set_index("view")
    assert summary.rows["posterior.game_draws"] == 16_000
    assert connection.execute(BOTH_STRONG_QUERY).fetchone()[0] == pytest.approx(compute_both_strong(), abs=0.025)
    draws_query = "SELECT min(draw), max(draw), bool_and(strong = (weight = 'heavy')) FROM posterior.team_draws"
    assert connection.execute(draws_query).fetchone() == (1, 4000, True)
    observed_query = "SELECT DISTINCT id, won FROM posterior.game_draws WHERE id < 3 ORDER BY id"
    assert connection.execute(observed_query).fetchall() == [(0, True), (1, True), (2, False)]


def test_real_attribute_has_draws_and_no_factor(open_single_class, connection):
    model = open_single_class(
        "coin: {p: 0.3}", "x: {p: {normal: 0, sd: 2}}", "y: {p: {normal: x, sd: 1}}", "big: {value: y > 0}"
    )
    summary = model.infer(factors=True, draws=4000)
    assert [view for view in summary.view if view.endswith("factor")] == ["posterior.t_coin_factor"]
    assert any("no factor table of T.x, T.y" in note for note in summary.attrs["notes"])
    query = "SELECT corr(x, y), avg(coin::INT), avg((big = (y > 0))::INT) FROM posterior.t_draws"
    assert connection.execute(query).fetchone() == pytest.approx((2 / math.sqrt(5), 0.3, 1), abs=0.025)


def test_run_without_the_options_drops_their_views(open_model, connection):
    model = open_model(MODEL, TABLES)
    model.infer(factors=True, draws=2)
    connection.execute("DROP VIEW posterior.team_draws")
    with pytest.raises(prmdb.api.StaleError, match="team_draws"):
        model.status()
    model.infer()
    assert not connection.execute(
        "FROM information_schema.tables WHERE regexp_matches(table_name, 'factor|draws')"
    ).fetchall()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"draws": 0}, "at least 1"), ({"draws": 5, "live": True}, "stores rows"), ({"draws": 5, "method": "bp"}, "bp")],
)
def test_invalid_options_are_rejected(open_model, keywords, message):
    with pytest.raises(prmdb.PrmdbError, match=message):
        open_model(MODEL, TABLES).infer(**keywords)


def test_postgres_gets_factors_and_draws(open_model, postgres):
    postgres.sql(TABLES)
    model = open_model(MODEL, db=postgres.db)
    model.infer(factors=True, draws=10)
    model.infer(factors=True, draws=4000)
    assert postgres.sql(FACTOR_QUERY)[5] == ["0", "t", "f", "t", "0.8"]
    assert float(postgres.sql(BOTH_STRONG_QUERY)[0][0]) == pytest.approx(compute_both_strong(), abs=0.025)
    model.infer()
    assert postgres.sql("SELECT count(*) FROM pg_class WHERE relname ~ '_(factor|draws)$'") == [["0"]]


def test_factor_of_uncertain_reference_has_probability_of_each_candidate(open_model, connection):
    model = """
    classes:
      Team: {table: team}
      Game:
        table: game
        references: {away: {to: Team, via: away_id, fill: {among: Team, weight: candidate.id + 1}}}
    """
    open_model(model, f"{TABLES} UPDATE game SET away_id = NULL WHERE id = 0").infer(factors=True)
    rows = connection.sql("SELECT id, away::INT, weight FROM posterior.game_away_factor WHERE id < 2 ORDER BY ALL")
    expected = [(0, 0, 1 / 6), (0, 1, 2 / 6), (0, 2, 3 / 6), (1, 2, 1)]
    assert rows.fetchall() == [pytest.approx(row) for row in expected]
