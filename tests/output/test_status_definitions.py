"""`status` detects changes to the macros and types that a model uses, and to the file of an open model."""

import duckdb
import pytest

import prmdb

MODEL = """
classes:
  Pump:
    sql: SELECT id, wear(age) AS wear FROM pump WHERE 'low'::level < 'high'::level
    attributes: {broken: {p: wear * getvariable('load')}}
"""
SCHEMA = """
    CREATE TABLE pump AS SELECT 1 AS id, 30 AS age; CREATE TABLE rating AS SELECT 100 AS years;
    CREATE TYPE level AS ENUM ('low', 'high');
    CREATE MACRO lifetime() AS (SELECT max(years) FROM rating);
    CREATE MACRO wear(age, scale := 1) AS scale * age / lifetime(); SET VARIABLE load = 1;
    CREATE MACRO unrelated() AS 1
"""


@pytest.fixture
def connection():
    return duckdb.connect().execute(SCHEMA)


@pytest.fixture
def model(tmp_path, connection):
    (tmp_path / "model.yaml").write_text(MODEL)
    model = prmdb.open(tmp_path / "model.yaml", db=connection)
    model.infer()
    return model


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("CREATE OR REPLACE MACRO wear(age) AS age / 50", "macro or type"),
        ("CREATE OR REPLACE MACRO lifetime() AS 50", "macro or type"),
        ("CREATE OR REPLACE MACRO wear(age, scale := 2) AS scale * age / lifetime()", "macro or type"),
        ("SET VARIABLE load = 0.5", "has changed"),
        ("CREATE TEMP MACRO lifetime() AS 50", "macro or type"),
        ("DROP TYPE level; CREATE TYPE level AS ENUM ('high', 'low')", "macro or type"),
        ("UPDATE rating SET years = 50", "values in rating"),
    ],
)
def test_changed_definition_makes_results_stale(model, connection, statement, message):
    connection.execute("CREATE OR REPLACE MACRO unrelated() AS 2")
    assert model.status().status.tolist() == ["current"]
    connection.execute(statement)
    with pytest.raises(prmdb.StaleError, match=message):
        model.status()


def test_edited_file_makes_results_of_an_open_model_stale(model, tmp_path):
    (tmp_path / "model.yaml").write_text(MODEL.replace("p: wear", "p: wear / 2"))
    with pytest.raises(prmdb.StaleError, match="has changed since it was opened"):
        model.status()
