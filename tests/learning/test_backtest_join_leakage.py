"""A predicate or a sort key that selects rows by the outcome does not pass the outcome to a feature."""

import numpy as np
import pandas as pd
import pytest

import prmdb

ROW_COUNT = 24
MODEL = """
classes:
  Sale:
    sql: SQL
    attributes:
      won: {p: "0.2 + 0.6 * coalesce(score, 0.5)"}
"""
COLUMNS = "SELECT id, month, won, score FROM"
LOOKUP = "(VALUES (true, 1), (false, 0)) lookup(outcome, score)"


def compute_forecasts(open_model, sql, is_flipped):
    ids = np.arange(ROW_COUNT)
    is_won = (np.random.default_rng(0).random(ROW_COUNT) < 0.5) ^ (is_flipped & (ids >= 16))
    model = open_model(
        MODEL.replace("SQL", sql),
        sale={"id": ids, "shop_id": ids % 2, "month": ids // 8, "won": is_won},
        grade={"outcome": [True, False], "score": [1, 0]},
        shop={"code": [0, 1], "score": [0, 1]},
    )
    model.backtest("Sale.won", by="month", from_="2", predictions=f"{is_flipped}.csv")
    return pd.read_csv(f"{is_flipped}.csv").query("state").probability.tolist()


@pytest.mark.parametrize(
    "sql",
    [
        f"{COLUMNS} sale, grade WHERE grade.outcome = sale.won",
        f"{COLUMNS} sale, {LOOKUP} WHERE outcome = won",
        f"{COLUMNS} grade JOIN sale ON outcome = won",
        f"{COLUMNS} (SELECT outcome AS won, score FROM grade) JOIN (FROM sale) USING (won)",
        f"{COLUMNS} (FROM sale, grade) WHERE outcome = won",
        f"{COLUMNS} (SELECT *, unnest([0, 1]) AS score FROM sale) WHERE score = won::INT",
    ],
)
def test_inner_join_on_the_outcome_is_refused(open_model, sql):
    with pytest.raises(prmdb.ModelError, match=r"sale\.won cannot be hidden"):
        compute_forecasts(open_model, sql, False)


@pytest.mark.parametrize(
    "sql",
    [
        f"{COLUMNS} sale, grade QUALIFY row_number() OVER (PARTITION BY id ORDER BY outcome <> won, score) = 1",
        "SELECT DISTINCT ON (id) id, month, won, score FROM sale, grade ORDER BY id, outcome <> won, score",
    ],
)
def test_row_selected_by_the_outcome_is_masked(open_model, sql):
    assert compute_forecasts(open_model, sql, False) == compute_forecasts(open_model, sql, True)


@pytest.mark.parametrize(
    "sql",
    [
        f"{COLUMNS} sale, shop WHERE code = shop_id AND won IS NOT NULL",
        f"{COLUMNS} shop JOIN sale ON code = shop_id WHERE won IS NOT NULL",
        "SELECT DISTINCT ON (id) id, month, won, score FROM sale JOIN shop ON code = shop_id ORDER BY id, month",
    ],
)
def test_join_on_another_column_keeps_its_feature(open_model, sql):
    assert sorted(compute_forecasts(open_model, sql, False)) == pytest.approx([0.2] * 4 + [0.8] * 4)


def test_limit_after_sorting_by_the_outcome_is_masked(open_model):
    text = """
    classes:
      Sale: {table: sale, attributes: {won: {p: 0.2 + 0.6 * count(entries)}}}
      Entry:
        sql: SELECT id FROM sale ORDER BY won DESC, id LIMIT 12
        references: {owner: {to: Sale, via: id, inverse: entries}}
    """
    ids = np.arange(ROW_COUNT)
    model = open_model(text, sale={"id": ids, "month": ids // 8, "won": ids % 2 == 0})
    scores = model.backtest("Sale.won", by="month", from_="2")
    assert scores.log_loss.iloc[-1] == pytest.approx(-np.log([0.2, 0.8]).mean())
