"""SQL in a model can read only the model's source database, and has no side effects."""

import json
from pathlib import Path

import pytest

import prmdb
from fixtures.school import TABLES
from prmdb.errors import ModelError

QUERIES = [
    "FROM 's.csv'",
    "FROM s.csv",
    "FROM read_csv('s.csv')",
    "FROM glob('*')",
    "FROM query('FROM ''s.csv''')",
    "FROM ROWS FROM (read_csv('s.csv'))",
    "FROM student, LATERAL read_text('s.csv')",
    "FROM range((SELECT count(*) FROM 's.csv'))",
    "FROM (SUMMARIZE 's.csv')",
    "UNPIVOT 's.csv' ON id",
    'WITH a AS (FROM "s.csv"), "s.csv" AS (SELECT 1) FROM a',
    # In these, the name resembles a CTE's but resolves to the file.
    'WITH "É.csv" AS (SELECT 1) FROM "é.csv"',
    """WITH RECURSIVE "s.csv" AS (SELECT 'a' AS id UNION BY NAME FROM "s.csv") FROM "s.csv" """,
    'WITH RECURSIVE "s.csv" AS (WITH b AS (FROM "s.csv") FROM b UNION FROM b) FROM "s.csv"',
    """SELECT 'a' AS id UNION WITH "s.csv" AS (SELECT 1) SELECT 'b' UNION FROM "s.csv" """,
    "SELECT nextval('tickets') AS id",
    "SELECT 'tickets'.nextval() AS id",
    "SELECT setval('tickets', 9) AS id",
    "SELECT 1 AS id INTO made",
    "WITH a AS (DELETE FROM exam RETURNING id) FROM a",
    "FROM student; DROP TABLE exam",
    "COPY student TO 'made.csv'",
    "ATTACH 'made.duckdb'",
    "INSTALL 's.csv'",
    "LOAD 's.csv'",
]
EXPRESSIONS = ["(FROM 's.csv') = 'a'", "EXISTS (FROM 's.csv')", "'a' IN (FROM 's.csv')", "nextval('tickets') > 0"]


def test_file_access_and_side_effects_are_rejected(duckdb_client, model, monkeypatch):
    monkeypatch.chdir(model.parent)
    duckdb_client.sql(f"{TABLES} CREATE SEQUENCE tickets")
    for name in ("s.csv", "é.csv"):
        Path(name).write_text("id\nsecret\n")
    original_paths = sorted(Path().iterdir())
    classes = [{"sql": query} for query in QUERIES]
    classes += [{"table": "student", "attributes": {"x": {"value": expression}}} for expression in EXPRESSIONS]
    classes += [{"table": "s.csv"}, {"table": "student", "attributes": {"x": {"p": {"table": "s.csv", "on": {}}}}}]
    for class_spec in classes:
        model.write_text(json.dumps({"classes": {"A": class_spec}}))
        with pytest.raises(ModelError) as raised:
            prmdb.open(model, db=duckdb_client.db).infer()
        assert "secret" not in str(raised.value)
    assert sorted(Path().iterdir()) == original_paths
    assert duckdb_client.sql("SELECT nextval('tickets'), count(*) FROM exam") == [(1, 2)]
    assert duckdb_client.sql("SELECT count(*) FROM duckdb_tables()") == [(2,)]


def test_cte_name_may_contain_dot(duckdb_client, model):
    duckdb_client.sql(TABLES)
    query = """WITH RECURSIVE "n.1" (id) AS (SELECT max(id) FROM student UNION SELECT id + 1 FROM "n.1" WHERE id < 4)
        SELECT "n.1".id FROM "n.1" JOIN "n.1" AS b ON b.id = "n.1".id + 1"""
    model.write_text(json.dumps({"classes": {"A": {"sql": query, "attributes": {"x": {"p": 0.5}}}}}))
    assert set(prmdb.open(model, db=duckdb_client.db).query("A.x").variable) == {"A[2].x", "A[3].x"}
