"""Small tables are filtered, sorted, joined and checked in NumPy, with the results and errors that DuckDB gives."""

import logging
import random

import duckdb
import pandas as pd
import pytest

import prmdb
from oracle.runner import get_seeds
from prmdb.skeleton import small_tables

MODEL = """
classes:
  Room: {table: room, key: [wing, number], attributes: {lit: {p: [{area > 2: 0.6}, {else: 0.25}]}}}
  Desk:
    table: desk
    references: {room: {to: Room, via: [wing, number], fill: none}}
    attributes:
      used: {p: [{room.lit: 0.5}, {else: 0.1}]}
      wear: {states: [low, high], p: [{used: {low: 0.3, high: 0.7}}, {else: {low: 0.8, high: 0.2}}]}
  Lectern: {extends: Desk, where: "wing = 'a'", attributes: {used: {p: 0.9}}}
"""
TEXTS = ["'a'", "'A'", "'B'", "''", "'é'", "'😀'", "'\uff5e'", "'a '"]
KEY_TYPES = [
    ("VARCHAR", "INTEGER", "INTEGER"),
    ("VARCHAR", "BIGINT", "INTEGER"),
    ("VARCHAR COLLATE NOCASE", "INTEGER", "INTEGER"),
    ("VARCHAR", "DOUBLE", "BIGINT"),
]


def generate_tables(rng, case_index):
    """Return the SQL of two shuffled tables. Every third case has one invalid value."""
    wing_type, number_type, reference_type = KEY_TYPES[case_index % len(KEY_TYPES)]
    keys = rng.sample([(wing, number) for wing in TEXTS for number in (-3, 0, 10, 2)], 7)
    rooms = [[*key, rng.choice([1.5, 3, "NULL"])] for key in keys]
    references = [*keys, ("NULL", 2), ("'a'", "NULL")]
    desks = [
        [desk_id, *rng.choice(references), rng.choice(["true", "NULL"]), rng.choice(["'low'", "'high'", "NULL"])]
        for desk_id in rng.sample([7, -1, 2, 30, 4, 2**53 + case_index % 2, 2**53 - 1][: 5 + case_index % 4], 5)
    ]
    if case_index % 3 == 2:
        edits = [(rooms, slice(2), keys[1]), (rooms, 0, "NULL"), (desks, slice(1, 3), ["'x'", 1]), (desks, 4, "'x'")]
        rows, column, value = edits[case_index // 3 % len(edits)]
        rows[0][column] = value
    room_values, desk_values = (", ".join(f"({', '.join(map(str, row))})" for row in rows) for rows in (rooms, desks))
    return f"""
        CREATE OR REPLACE TABLE room (wing {wing_type}, number {number_type}, area DOUBLE);
        CREATE OR REPLACE TABLE desk (id BIGINT, wing VARCHAR, number {reference_type}, used BOOLEAN, wear VARCHAR);
        INSERT INTO room VALUES {room_values}; INSERT INTO desk VALUES {desk_values}"""


def query_or_get_error(model, *targets):
    try:
        return model.query(*targets)
    except prmdb.PrmdbError as error:
        return pd.DataFrame({"error": [str(error)]})


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(1))
def test_results_and_errors_equal_those_of_duckdb(seed, monkeypatch):
    rng, connection, error_count = random.Random(seed), duckdb.connect(), 0
    model = prmdb.from_yaml(MODEL, db=connection)
    for case_index in range(12):
        connection.execute(sql := generate_tables(rng, case_index))
        targets = ["Room.lit", "Desk.used", *["Desk[7].wear"] * (case_index % 4 == 0)]
        result = query_or_get_error(model, *targets)
        with monkeypatch.context() as patch:
            patch.setattr(small_tables, "MAX_FETCHED_CELLS", 0)
            pd.testing.assert_frame_equal(result, query_or_get_error(model, *targets), check_exact=True, obj=sql)
        error_count += "variable" not in result
    assert 4 <= error_count < 9


def test_query_of_one_row_reads_each_small_table_once(caplog):
    connection = duckdb.connect().execute(generate_tables(random.Random(0), 0))
    with caplog.at_level(logging.DEBUG, "prmdb.sql"):
        prmdb.from_yaml(MODEL, db=connection).query("Desk[7].room.lit")
    assert "CREATE TEMPORARY TABLE" not in caplog.text


@pytest.mark.parametrize(
    ("rows", "is_frame"), [("table: desk", False), ("table: desk", True), ("sql: FROM desk", False)]
)
@pytest.mark.parametrize("row_count", [10, 11])
def test_table_that_is_too_large_is_not_fetched(rows, is_frame, row_count, caplog, monkeypatch):
    monkeypatch.setattr(small_tables, "MAX_FETCHED_CELLS", 10)
    connection = duckdb.connect().execute("CREATE TABLE desk AS SELECT range AS id FROM range(?)", [row_count])
    db = {"desk": connection.table("desk").df()} if is_frame else connection
    with caplog.at_level(logging.DEBUG, "prmdb.sql"):
        prmdb.from_yaml(f"classes: {{Desk: {{{rows}, attributes: {{used: {{p: 0.25}}}}}}}}", db=db).query("Desk.used")
    assert ("OVER () <= 11" in caplog.text) == (row_count == 10)


def test_column_that_fails_and_is_not_read_is_no_error():
    connection = duckdb.connect().execute(
        "CREATE TABLE desk (id INT, x VARCHAR, n INT AS (CAST(x AS INT)));"
        " INSERT INTO desk VALUES (1, '1'); UPDATE desk SET x = 'a'"
    )
    model = prmdb.from_yaml("classes: {Desk: {table: desk, attributes: {used: {p: 0.25}}}}", db=connection)
    assert model.query("Desk.used").probability.tolist() == pytest.approx([0.75, 0.25])


CHANCE_MODEL = "classes: {Desk: {table: desk, attributes: {used: {p: chance}}}}"


def test_view_with_other_rows_on_each_read_gives_each_key_its_own_probability():
    connection = duckdb.connect().execute(
        "CREATE VIEW desk AS SELECT range AS id, range / 1000 AS chance FROM range(1, 1000) USING SAMPLE 5"
    )
    result = prmdb.from_yaml(CHANCE_MODEL, db=connection).query("Desk.used").query("state == 'true'")
    assert result.variable.tolist() == [f"Desk[{round(1000 * value)}].used" for value in result.probability]
    assert len(result) == 5


@pytest.mark.parametrize("change", ["UPDATE desk SET id = 3 WHERE id = 1", "DELETE FROM desk WHERE id = 1"])
def test_keys_that_change_between_two_reads_are_an_error(change, monkeypatch):
    connection = duckdb.connect().execute("CREATE TABLE desk AS FROM (VALUES (1, 1e-1), (2, 2e-1)) t(id, chance)")

    def fetch_and_change_table(*arguments):
        arrays = small_tables.fetch_small_table(*arguments)
        connection.cursor().execute(change)
        return arrays

    monkeypatch.setattr("prmdb.skeleton.classes.fetch_small_table", fetch_and_change_table)
    with pytest.raises(prmdb.DataError, match="its rows changed during the run"):
        prmdb.from_yaml(CHANCE_MODEL, db=connection).query("Desk.used")
