"""No held-out outcome reaches a forecast through SQL, views or other classes."""

import sqlite3
from contextlib import closing

import duckdb
import numpy as np
import pandas as pd
import pytest

import prmdb

ROW_COUNT = 24
WON = "result = 'won'"
SHOP_RATE = f"avg(({WON})::INT) OVER (PARTITION BY shop)"
MODEL = """
classes:
  OTHER_CLASSES
  Sale:
    SALE_ROWS
    attributes:
      won: {p: "0.2 + 0.6 * coalesce(FEATURE, 0.5)"}
"""


def build_sales(is_flipped=False):
    ids = np.arange(ROW_COUNT)
    is_won = (np.random.default_rng(0).random(ROW_COUNT) < 0.5) ^ (is_flipped & (ids >= 16))
    return pd.DataFrame({"id": ids, "shop": ids % 3, "month": ids // 8, "result": np.where(is_won, "won", "lost")})


def build_model(sql, feature="r", other_classes="", references=""):
    rows = f'sql: "{sql}"\n    references: {{{references}}}'
    return MODEL.replace("SALE_ROWS", rows).replace("FEATURE", feature).replace("OTHER_CLASSES", other_classes)


@pytest.fixture
def forecast(tmp_path):
    def run_backtest(text, db, **options):
        (tmp_path / "model.yaml").write_text(text)
        path = tmp_path / "predictions.csv"
        path.unlink(missing_ok=True)
        prmdb.open(tmp_path / "model.yaml", db=db).backtest("Sale.won", predictions=path, **options)
        return pd.read_csv(path).query("state")

    return run_backtest


def connect_duckdb(sales, setup=""):
    connection = duckdb.connect()
    connection.register("frame", sales)
    return connection.execute(f"CREATE TABLE sale AS FROM frame; {setup}")


PLAIN_SALE = f"SELECT id, shop, month, {WON} AS won FROM sale"
LEAKS = {
    "window": (build_model(f"SELECT id, month, {WON} AS won, {SHOP_RATE} AS r FROM sale"), ""),
    "star and copy": (build_model(f"SELECT *, {WON} AS won, won::INT AS r FROM sale"), ""),
    "keyless": (build_model(f"SELECT month, {WON} AS won, {SHOP_RATE} AS r FROM sale"), ""),
    "subquery": (
        build_model(f"SELECT *, {WON} AS won, (SELECT count(*) / 24 FROM sale WHERE {WON}) AS r FROM sale"),
        "",
    ),
    "inner join": (
        build_model(
            f"WITH w AS (SELECT shop, count(*) / 8 AS r FROM sale WHERE {WON} GROUP BY 1) "
            f"SELECT id, month, {WON} AS won, r FROM sale JOIN w USING (shop)"
        ),
        "",
    ),
    "outer join": (
        build_model(
            f"SELECT s.id, month, {WON} AS won, r FROM sale s "
            f"LEFT JOIN (SELECT id, 1 AS r FROM sale WHERE {WON}) w ON w.id = s.id"
        ),
        "",
    ),
    "second class": (
        build_model(PLAIN_SALE, f"(copy.{WON})::INT", "Copy: {table: sale}", "copy: {to: Copy, via: id}"),
        "",
    ),
    "aggregated class": (
        build_model(
            PLAIN_SALE,
            "store.rate",
            f'Shop: {{sql: "SELECT shop AS id, avg(({WON})::INT) AS rate FROM sale GROUP BY ALL"}}',
            "store: {to: Shop, via: shop}",
        ),
        "",
    ),
    "input class": (
        build_model(
            "SELECT row AS id, month, y AS won, avg(y::INT) OVER () AS r FROM Input",
            other_classes=f'Input: {{sql: "SELECT month, {WON} AS y FROM sale"}}',
        ),
        "",
    ),
    "views": (
        build_model("FROM outer_view"),
        f"CREATE VIEW inner_view(id, month, won, r) AS SELECT id, month, {WON}, {SHOP_RATE} FROM sale;"
        "CREATE VIEW outer_view AS FROM inner_view",
    ),
    "view with joins": (
        build_model("FROM v"),
        f"CREATE VIEW v AS SELECT a.id, a.month, a.{WON} AS won, (c.{WON})::INT AS r "
        "FROM sale a JOIN sale b ON a.id = b.id LEFT JOIN sale c ON b.id = c.id",
    ),
    "generated name": (
        build_model(f"SELECT id, month, {WON} AS won, (result_1 = 'won')::INT AS r FROM (SELECT *, result FROM sale)"),
        "",
    ),
    "generated column": (
        build_model(f"SELECT id, month, {WON} AS won, flag AS r FROM stored"),
        f"CREATE TABLE stored (id INT, month INT, result TEXT, flag INT AS (({WON})::INT));"
        "INSERT INTO stored SELECT id, month, result FROM sale",
    ),
    "macro": (
        build_model(f"SELECT id, month, {WON} AS won, encode_result(result) AS r FROM sale"),
        "CREATE MACRO encode_result(x) AS (x = 'won')::INT",
    ),
}


@pytest.mark.parametrize("name", LEAKS)
def test_flipping_held_out_outcomes_changes_no_forecast(forecast, name):
    text, setup = LEAKS[name]
    first, second = (
        forecast(text, connect_duckdb(build_sales(is_flipped), setup), by="month", from_="2")
        for is_flipped in (False, True)
    )
    assert (first.outcome != second.outcome).all()
    assert list(first.probability) == list(second.probability)


def test_view_is_masked_inside_a_transaction(forecast):
    text, setup = LEAKS["views"]
    expected = forecast(text, connect_duckdb(build_sales(), setup), by="month", from_="2")
    actual = forecast(text, connect_duckdb(build_sales(True), f"BEGIN; {setup}"), by="month", from_="2")
    assert list(actual.probability) == list(expected.probability)


def test_lagged_feature_reads_training_outcomes(forecast):
    sales = build_sales()
    sql = f"SELECT id, month, {WON} AS won, lag(won::INT, 8) OVER (ORDER BY id) AS r FROM sale"
    predictions = forecast(build_model(sql), {"sale": sales}, by="month")
    assert list(predictions.probability) == pytest.approx(list(0.2 + 0.6 * (sales.result[:16] == "won")))


def test_masked_outcome_is_not_a_false_observation(forecast):
    text = f"""
    classes:
      Copy:
        sql: SELECT id, CASE WHEN {WON} THEN true ELSE false END AS echo FROM sale
        references: {{twin: {{to: Sale, via: id}}}}
        attributes: {{echo: {{p: 0.1 + 0.8 * twin.coin::INT}}}}
      Sale:
        sql: {PLAIN_SALE}
        attributes: {{coin: {{p: 0.5}}, won: {{p: 0.1 + 0.8 * coin::INT}}}}
    """
    assert list(forecast(text, {"sale": build_sales()}).probability) == pytest.approx([0.5] * ROW_COUNT)


def test_subclass_table_does_not_reveal_the_outcome(forecast):
    text = f"""
    classes:
      Sale: {{sql: "{PLAIN_SALE}", attributes: {{won: {{p: 0.25}}}}}}
      Winner: {{extends: Sale, sql: "SELECT id FROM sale WHERE {WON}", attributes: {{won: {{p: 0.99}}}}}}
    """
    assert list(forecast(text, {"sale": build_sales()}).probability) == pytest.approx([0.25] * ROW_COUNT)


def test_filter_on_the_outcome_is_allowed_without_derived_features(forecast):
    text = build_model(
        f"SELECT id, shop, {WON} AS won FROM Known",
        "store.id / 2",
        'Known: {sql: "FROM sale WHERE result IS NOT NULL"}\n  Shop: {sql: "SELECT DISTINCT shop AS id FROM Known"}',
        "store: {to: Shop, via: shop}",
    )
    assert len(forecast(text, {"sale": build_sales()})) == ROW_COUNT


@pytest.mark.parametrize(
    ("sql", "setup", "message"),
    [
        (
            f"SELECT id, {WON} AS won, read_result(id) AS r FROM sale",
            f"CREATE MACRO read_result(k) AS (SELECT ({WON})::INT FROM sale s WHERE s.id = k)",
            r"Sale.r reads it through read_result\(\)",
        ),
        (f"SELECT id, {WON} AS won, {SHOP_RATE} AS r FROM sale WHERE result IS NOT NULL", "", "drops rows"),
        (
            f"SELECT id, {WON} AS won, r FROM sale JOIN v USING (id)",
            f"CREATE VIEW v AS SELECT id, {SHOP_RATE} AS r FROM query_table('sale')",
            "Sale.r reads it through v",
        ),
        (f"SELECT shop, {WON} AS won, {SHOP_RATE} AS r FROM sale WHERE id > 0", "", "cannot be told apart"),
        (f"SELECT row_number() OVER (ORDER BY result) AS id, {WON} AS won, won::INT AS r FROM sale", "", "the key"),
    ],
)
def test_outcome_that_cannot_be_masked_is_refused(forecast, sql, setup, message):
    with pytest.raises(prmdb.ModelError, match=rf"sale\.result cannot be hidden.*{message}"):
        forecast(build_model(sql), connect_duckdb(build_sales(), setup))


def test_sqlite_view_is_refused_only_if_a_feature_reads_the_outcome(forecast, tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "sales.sqlite")) as connection:
        build_sales().to_sql("sale", connection, index=False)
        connection.execute(f"CREATE VIEW v AS SELECT id, shop, {WON} AS won, avg({WON}) OVER () AS r FROM sale")
    assert len(forecast(build_model("FROM v", "shop / 2"), path)) == ROW_COUNT
    assert len(forecast(build_model("SELECT *, lag(won) OVER (ORDER BY id) AS l FROM v", "l"), path)) == ROW_COUNT
    with pytest.raises(prmdb.ModelError, match=r"Sale\.r reads it through v"):
        forecast(build_model("FROM v"), path)


def test_generated_columns_of_sqlite_do_not_reveal_the_outcome(forecast, tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "sales.sqlite")) as connection:
        build_sales().to_sql("sale", connection, index=False)
        connection.executescript(f"""
            ALTER TABLE sale ADD COLUMN [is won] DECIMAL(3, 1) AS ({WON});
            ALTER TABLE sale ADD COLUMN r AS (`is won`);
            ALTER TABLE sale ADD COLUMN fair AS (coalesce(0.25, 'result'));
            CREATE VIEW v AS SELECT id, {WON} AS won, r FROM sale""")
    for feature, expected in (("r", 0.5), ("fair", 0.35)):
        predictions = forecast(build_model(f"SELECT *, {WON} AS won FROM sale", feature), path)
        assert list(predictions.probability) == pytest.approx([expected] * ROW_COUNT)
    with pytest.raises(prmdb.ModelError, match=r"Sale\.r reads it through v"):
        forecast(build_model("FROM v"), path)
