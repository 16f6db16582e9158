"""Answers do not depend on the settings of the caller's connection."""

import duckdb
import pytest

import prmdb

MODEL = """
classes:
  Item:
    sql: SELECT *, id / 4 AS share, rank() OVER (ORDER BY price) AS Position FROM item
    attributes:
      sold: {p: "CASE WHEN name = 'a' THEN share / Position ELSE 1 / (1 + id) END"}
"""
TABLE = "CREATE TABLE item AS FROM (VALUES (1, 'a', 5), (2, 'A', NULL), (3, 'a', 2)) t(id, name, price)"


def compute_answers(path, connection):
    model = prmdb.open(path, db=connection)
    frames = model.query("Item.sold"), model.simulate("SELECT id, Position FROM Item WHERE sold", worlds=200)
    return [frame.to_dict("list") for frame in frames]


@pytest.fixture
def model_path(tmp_path):
    (path := tmp_path / "model.yaml").write_text(MODEL)
    return path


@pytest.mark.parametrize("scope", ["SESSION", "GLOBAL"])
@pytest.mark.parametrize(
    "assignment",
    [
        "default_order = 'desc'",
        "default_null_order = 'nulls_first'",
        "integer_division = true",
        "default_collation = 'nocase'",
        "preserve_insertion_order = false",
        "preserve_identifier_case = false",
    ],
)
def test_setting_is_ignored_and_restored(model_path, scope, assignment):
    with duckdb.connect() as connection:
        expected = compute_answers(model_path, connection.execute(TABLE))
        connection.execute(f"SET {scope} {assignment}")
        settings = connection.execute("SELECT name, value FROM duckdb_settings() ORDER BY name").fetchall()
        assert compute_answers(model_path, connection) == expected
        assert connection.execute("SELECT name, value FROM duckdb_settings() ORDER BY name").fetchall() == settings


def test_global_setting_is_ignored_inside_a_transaction(model_path):
    with duckdb.connect() as connection:
        expected = compute_answers(model_path, connection.execute(TABLE))
        connection.execute("SET GLOBAL default_order = 'desc'; SET GLOBAL integer_division = true; BEGIN")
        assert compute_answers(model_path, connection) == expected
        assert connection.execute("SELECT 3 / 2").fetchall() == [(1,)]


def test_locked_non_default_setting_is_refused(model_path):
    with duckdb.connect() as connection:
        connection.execute(f"{TABLE}; SET integer_division = true; SET lock_configuration = true")
        with pytest.raises(prmdb.DatabaseError, match="integer_division"):
            compute_answers(model_path, connection)
