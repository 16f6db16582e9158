"""A backtest over PostgreSQL views, which cannot be run again on masked tables."""

import math

import pytest

import prmdb

TABLES = """
CREATE TABLE sale AS SELECT id, id % 3 AS shop, id % 2 = 0 AS won FROM generate_series(1, 10) AS id;
CREATE VIEW rated AS SELECT *, avg(won::int) OVER (PARTITION BY shop) AS rate FROM sale;
CREATE VIEW outer_view AS SELECT * FROM rated;
"""


def test_view_is_refused_only_if_a_feature_reads_the_outcome(postgres, tmp_path):
    def run_backtest(feature):
        path = tmp_path / "model.yaml"
        path.write_text(f"classes: {{Sale: {{table: outer_view, attributes: {{won: {{p: 0.2 + {feature} / 4}}}}}}}}")
        return prmdb.open(path, db=postgres.db).backtest("Sale.won")

    postgres.sql(TABLES)
    assert run_backtest("shop").rows.iloc[-1] == 10
    with pytest.raises(prmdb.ModelError, match=r"Sale\.rate reads it through outer_view"):
        run_backtest("rate")


def test_generated_column_does_not_reveal_the_outcome(postgres, tmp_path):
    postgres.sql(f"{TABLES} ALTER TABLE sale ADD COLUMN hint int GENERATED ALWAYS AS (won::int) STORED")
    path = tmp_path / "model.yaml"
    path.write_text("classes: {Sale: {table: sale, attributes: {won: {p: '0.2 + 0.6 * coalesce(hint, 0.5)'}}}}")
    scores = prmdb.open(path, db=postgres.db).backtest("Sale.won")
    assert scores.log_loss.iloc[-1] == pytest.approx(math.log(2))
