"""Commands return the same results from SQLite and PostgreSQL as from DuckDB, also with special characters in names."""

import sqlite3
from contextlib import closing
from functools import partial

import pandas as pd
import pytest

import prmdb
from fixtures.school import TABLES
from prmdb.source.open_source import open_source

SPECIAL_NAME_TABLES = """
    CREATE TABLE "it's a ""group"".x" ("order" TEXT, "год $1" INTEGER, "50% ?" DOUBLE PRECISION,
        PRIMARY KEY ("order", "год $1"));
    CREATE TABLE "select" ("a.b" INTEGER PRIMARY KEY, "from" TEXT NOT NULL, "年 \\" INTEGER NOT NULL, "left" BOOLEAN,
        FOREIGN KEY ("from", "年 \\") REFERENCES "it's a ""group"".x" ("order", "год $1"));
    INSERT INTO "it's a ""group"".x" VALUES ('O''Neil; --', 1, 0.4), ('Ωμέγα', 2, 0.5);
    INSERT INTO "select" VALUES (1, 'O''Neil; --', 1, true), (2, 'Ωμέγα', 2, NULL);
"""
SPECIAL_NAME_MODEL = """
classes:
  Group:
    table: it's a "group".x
    attributes:
      умный: {p: '"50% ?"'}
  Select:
    table: select
    references:
      group: {to: Group, via: [from, 年 \\]}
    attributes:
      left: {p: CASE WHEN group.умный THEN 0.9 ELSE 0.4 END}
"""
SCENARIOS = """SELECT 'failed' AS scenario, 'Select' AS class, "a.b" AS key, 'left' AS attribute, false AS value
    FROM "select" WHERE "left" IS NULL"""


@pytest.fixture(params=["sqlite", "postgres"])
def external_database(request):
    return request.getfixturevalue(request.param)


def test_results_match_duckdb(external_database, duckdb_client, model):
    model.write_text(SPECIAL_NAME_MODEL, encoding="utf-8")
    results = []
    for client in (external_database, duckdb_client):
        client.sql(SPECIAL_NAME_TABLES)
        loaded_model = prmdb.open(model, db=client.db)
        results.append(
            [
                loaded_model.query("Group.умный"),
                loaded_model.query("Select.left", executor="duckdb"),
                loaded_model.whatif(SCENARIOS, target="Group['Ωμέγα', 2].умный"),
                loaded_model.simulate('SELECT count(*) AS n FROM "select" WHERE "left"', worlds=320),
                loaded_model.check(),
                loaded_model.infer(),
                loaded_model.status().drop(columns="created_at"),
            ]
        )
    for actual, expected in zip(*results, strict=True):
        pd.testing.assert_frame_equal(actual, expected)
    assert results[0][0].probability.tolist() == pytest.approx([0.4, 0.6, 0.5, 0.5])
    assert results[0][2].probability.tolist() == pytest.approx([6 / 7, 1 / 7])


def test_views_keep_special_characters_in_names(postgres, model):
    model.write_text(SPECIAL_NAME_MODEL, encoding="utf-8")
    postgres.sql(SPECIAL_NAME_TABLES)
    prmdb.open(model, db=postgres.db).infer(schema='My "odds".1')
    query = 'SELECT "order", "год $1", round("умный_true" * 100) FROM "My ""odds"".1"."group" ORDER BY 2'
    assert postgres.sql(query) == [["O'Neil; --", "1", "60"], ["Ωμέγα", "2", "50"]]


def test_sample_keeps_names_and_keys(external_database, model, tmp_path):
    model.write_text(SPECIAL_NAME_MODEL, encoding="utf-8")
    external_database.sql(SPECIAL_NAME_TABLES)
    prmdb.open(model, db=external_database.db).sample(sample_path := tmp_path / "world.duckdb")
    assert prmdb.open(model, db=sample_path).check().unknown.tolist() == [0, 0]
    with open_source(sample_path) as source:
        tables = map(source.get_table, source.list_table_names())
        assert sorted((bool(table.primary_key), len(table.foreign_keys)) for table in tables) == [(True, 0), (True, 1)]


def test_tables_in_another_schema(postgres, model, tmp_path):
    postgres.sql(f'CREATE SCHEMA "Year 1"; SET search_path = "Year 1"; {TABLES}')
    text = model.read_text().replace("table: student", "table: Year 1.student")
    model.write_text(text.replace("table: exam", """table: '"Year 1"."exam"'"""))
    loaded_model = prmdb.open(model, db=postgres.db)
    assert loaded_model.query("Student[1].smart").probability.tolist() == pytest.approx([0.4, 0.6])
    assert loaded_model.simulate('SELECT count(*) AS n FROM "Year 1".exam', worlds=32).n.tolist() == [2]
    loaded_model.infer()
    assert loaded_model.sample(tmp_path / "world.duckdb").table.tolist() == ["Year 1.exam", "Year 1.student"]


def test_unused_foreign_key_target_is_not_read(sqlite, model):
    sqlite.sql(f"""CREATE TABLE town (id INTEGER PRIMARY KEY, name TEXT); {TABLES}
        INSERT INTO town VALUES (1, CAST(X'E9' AS TEXT)); ALTER TABLE student ADD town_id INT REFERENCES town""")
    assert prmdb.open(model, db=sqlite.db).query("Student[1].smart").probability.tolist() == pytest.approx([0.4, 0.6])


def test_inference_does_not_block_sqlite_writers(sqlite, model):
    sqlite.sql(f"{TABLES} CREATE TABLE prize AS SELECT 1 AS n")
    loaded_model = prmdb.open(model, db=sqlite.db)
    scenarios = "SELECT 'a' AS scenario, 'Exam' AS class, 2 AS key, 'passed' AS attribute, true AS value"
    calls = [
        loaded_model.infer,
        partial(loaded_model.query, "Student.smart"),
        partial(loaded_model.report, model.with_name("report.html")),
        partial(loaded_model.sample, model.with_name("world.duckdb")),
        partial(loaded_model.whatif, scenarios, "Student[2].smart"),
        partial(loaded_model.simulate, "SELECT count_if(smart) FROM student, prize", worlds=320, scenarios=scenarios),
    ]

    def update_students(*_):
        with closing(sqlite3.connect(sqlite.db, timeout=0)) as connection, connection:
            updated_row_counts.append(connection.execute("UPDATE student SET name = name || '.'").rowcount)

    for call in calls:
        updated_row_counts = []
        call(progress=update_students)
        assert set(updated_row_counts) == {2}


def test_query_writes_result_to_out(external_database, model, run_command, tmp_path):
    external_database.sql(TABLES)
    for name in ("odds.csv", "odds.duckdb", "odds.csv"):
        assert run_command("query", model, "Student[1].smart", "--db", external_database.db, "--out", name)[0] == 0
    assert pd.read_csv(tmp_path / "odds.csv").probability.tolist() == pytest.approx([0.4, 0.6])
