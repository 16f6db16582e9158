import numpy as np
import pandas as pd
import pytest
from pytest import approx

from fixtures.result_helpers import get_distribution, get_error_message, get_probabilities, get_probability

# P(rain | one wet lawn) = 0.2 * 0.9 / (0.2 * 0.9 + 0.8 * 0.1)
RAIN_POSTERIOR = 9 / 13
LAWNS = """
classes:
  Day: {table: day, attributes: {rain: {p: 0.2}}}
  Lawn:
    table: lawn
    references: {day: {to: Day, via: seen, fill: none}}
    attributes: {wet: {p: CASE WHEN day.rain THEN 0.9 ELSE 0.1 END}}
"""
GAMES = "CREATE TABLE game AS FROM (VALUES (1, 'a', 'b'), (2, 'b', 'c')) t (id, home, away)"


def build_lawn_sql(key_type, foreign_key_type, value):
    return f"""
        CREATE TABLE day (id {key_type}); INSERT INTO day VALUES ({value});
        CREATE TABLE lawn (id INT, seen {foreign_key_type}, wet BOOLEAN); INSERT INTO lawn VALUES (1, {value}, true)
    """


@pytest.mark.parametrize(
    ("key_type", "foreign_key_type", "value"),
    [
        ("DATE", "VARCHAR", "'2020-01-02'"),
        ("UUID", "UUID", "'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'"),
        ("DECIMAL(5, 2)", "DECIMAL(6, 1)", "1.5"),
        ("INT", "VARCHAR", "-7"),
        ("UBIGINT", "BIGINT", "9007199254740993"),
        ("VARCHAR", "VARCHAR", "'a, ''b'']'"),
        ("VARCHAR", "VARCHAR", "''"),
    ],
)
def test_keys_of_any_type_join_and_identify_rows(open_model, connection, key_type, foreign_key_type, value):
    loaded_model = open_model(LAWNS, build_lawn_sql(key_type, foreign_key_type, value))
    result = loaded_model.query("Day.rain", executor="duckdb")
    assert get_probability(result) == approx(RAIN_POSTERIOR)
    assert get_probability(loaded_model.query(result.variable[0])) == approx(RAIN_POSTERIOR)
    loaded_model.infer()
    assert connection.sql("SELECT rain_true FROM posterior.day JOIN day USING (id)").fetchall() == [
        (approx(RAIN_POSTERIOR),)
    ]


def test_integer_does_not_match_string_key_with_leading_zeros(open_model):
    assert "points at 7" in get_error_message(
        open_model(LAWNS, build_lawn_sql("VARCHAR", "INT", "'007'")).query, "Day.rain"
    )


def test_decimal_key_lookup_does_not_round(open_model):
    assert "no row 1.504" in get_error_message(
        open_model(LAWNS, build_lawn_sql("DECIMAL(5, 2)", "DECIMAL(5, 2)", "1.5")).query, "Day[1.504].rain"
    )


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"seen": [1, np.nan], "wet": [1, np.nan]}, RAIN_POSTERIOR),
        ({"seen": pd.array([1, None], "Int64"), "wet": pd.array([True, None], "boolean")}, RAIN_POSTERIOR),
        ({"seen": [None, None], "wet": [None, None]}, 0.2),
        ({"seen": [], "wet": []}, 0.2),
    ],
    ids=["nan", "nullable", "all null", "empty"],
)
def test_frames_with_missing_values(open_model, columns, expected):
    loaded_model = open_model(LAWNS, db={"day": pd.DataFrame({"id": [1]}), "lawn": pd.DataFrame(columns)})
    assert get_probability(loaded_model.query("Day.rain")) == approx(expected)


def test_caller_temp_tables_and_open_transaction_are_visible(open_model, connection):
    loaded_model = open_model(
        LAWNS, "BEGIN;" + build_lawn_sql("INT", "INT", "1").replace("TABLE day", "TEMP TABLE day")
    )
    assert get_probability(loaded_model.query("Day.rain")) == approx(RAIN_POSTERIOR)
    connection.execute("ROLLBACK")
    assert connection.sql("SHOW ALL TABLES").fetchall() == []


def test_identifiers_with_spaces_quotes_and_reserved_words(open_model):
    loaded_model = open_model(
        """
        classes:
          Order Line:
            table: 'my "odd" table'
            key: select
            attributes:
              left: {p: 0.2}
              is wet: {p: 'CASE WHEN left THEN 0.9 ELSE "base rate" END'}
              group: {states: ["it's", "x,y"], p: {"it's": 0.25, "x,y": 0.75}}
        """,
        'CREATE TABLE "my ""odd"" table" AS SELECT 1 AS "select", true AS "is wet", 0.1 AS "base rate"',
    )
    assert get_probability(loaded_model.query('"Order Line"[1].left')) == approx(RAIN_POSTERIOR)
    result = loaded_model.query('"Order Line".group', likelihood="\"Order Line\"[1].group = 'it''s': 3, 'x,y': 1")
    assert get_distribution(result) == approx({"it's": 0.5, "x,y": 0.5})


@pytest.mark.parametrize(
    ("sql", "keys"),
    [
        ("WITH game AS (SELECT home AS id FROM game) FROM game", "ab"),
        ("WITH a AS (FROM game), game AS (SELECT 5 AS id) SELECT id FROM a", "12"),
        ("WITH RECURSIVE r(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM r WHERE id < 3) FROM r", "123"),
        ("SELECT x.id FROM game x JOIN game y ON x.away = y.home", "1"),
        ("SELECT DISTINCT t AS id FROM (UNPIVOT game ON home, away INTO NAME n VALUE t)", "abc"),
        ("SELECT main.game.id FROM main.game", "12"),
    ],
)
def test_class_sql_accepts_any_select(open_model, sql, keys):
    loaded_model = open_model(f'classes: {{T: {{sql: "{sql}", attributes: {{a: {{p: 1}}}}}}}}', GAMES)
    assert list(get_probabilities(loaded_model.query("T.a"))) == [f"T[{key}].a" for key in keys]


def test_where_and_top_filter_rows(open_single_class):
    loaded_model = open_single_class("a: {p: x / 10}", rows="[{id: 1, x: 2}, {id: 2, x: 9}, {id: 3, x: 5}]")
    assert list(get_probabilities(loaded_model.query("T.a", top=2))) == ["T[2].a", "T[3].a"]
    assert list(get_probabilities(loaded_model.query("T.a", top=1, where="x < 9"))) == ["T[3].a"]
    assert loaded_model.query("T.a", top=1, where="x > 9").empty
    assert "only plain columns" in get_error_message(loaded_model.query, "T.a", where="a")


def test_all_null_csv_column_supports_arithmetic(open_model, tmp_path):
    (tmp_path / "game.csv").write_text("id,ours,theirs\n1,,\n2,,\n")
    text = "classes: {Game: {table: game, attributes: {won: {p: 0.4, observed: ours - theirs > 0}}}}"
    assert get_probability(open_model(text, db=tmp_path / "game.csv").query("Game[1].won")) == approx(0.4)
