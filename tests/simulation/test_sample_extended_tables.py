"""`sample` fills the table of a class whose `sql` only adds columns to it."""

import duckdb
import pytest

TABLES = """
CREATE TABLE team AS SELECT 7 AS id;
CREATE TABLE person AS FROM (VALUES (30, 7, NULL), (10, 9, NULL), (20, 7, false)) AS t(age, team_id, adult);
"""
MODEL = """
classes:
  Person:
    sql: {sql}
    {key}
    attributes:
      adult: {{p: CASE WHEN years >= 30 THEN 1 ELSE 0 END}}
"""
NUMBERED = "(SELECT *, row_number() OVER () AS row FROM person)"
JOIN = "AS t LEFT JOIN team AS r ON r.id = t.team_id"


def sample_tables(build_model, sql, key):
    summary = build_model(MODEL.format(sql=sql, key=f"key: {key}" if key else ""), TABLES).sample("world.duckdb")
    with duckdb.connect("world.duckdb", read_only=True) as client:
        return set(summary.table), client.execute("FROM person").fetchall()


@pytest.mark.parametrize(
    ("sql", "key"),
    [
        ("SELECT *, age AS years FROM person", None),
        (f"SELECT t.*, age AS years, r.id AS team_key FROM person {JOIN}", "age"),
        (f"SELECT *, age AS years FROM (SELECT t.*, r.id AS team_key FROM {NUMBERED} {JOIN})", "row"),
    ],
)
def test_extended_table_is_filled(build_model, sql, key):
    assert sample_tables(build_model, sql, key) == ({"person", "team"}, [(30, 7, True), (10, 9, False), (20, 7, False)])


@pytest.mark.parametrize(
    ("sql", "key"),
    [
        ("SELECT *, age AS years FROM person ORDER BY age", None),
        ("SELECT *, age AS years FROM person WHERE age > 10", None),
        ("SELECT *, age AS years, age // 10 AS id FROM person", None),
        ("SELECT *, age AS years, row_number() OVER (ORDER BY age) AS row FROM person", "row"),
        ("SELECT * REPLACE (40 - age AS age), age AS years FROM person", "age"),
    ],
)
def test_other_query_gets_its_own_table(build_model, sql, key):
    expected_rows = [(30, 7, None), (10, 9, None), (20, 7, False)]
    assert sample_tables(build_model, sql, key) == ({"person", "team", "Person_2"}, expected_rows)
