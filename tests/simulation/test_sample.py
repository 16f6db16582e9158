"""`sample` preserves the source's tables, keys and types, and overwrites only a previous sample."""

from pathlib import Path

import duckdb
import pandas as pd
import pytest

import prmdb
from prmdb.simulation import sample
from prmdb.source.open_source import open_source
from prmdb_sql import table_loader

FAMILY = """
classes:
  Person:
    table: person
    attributes:
      tall: {p: 0.5}
      mood: {states: [low, high], p: {low: 0.5, high: 0.5}}
      shoe: {states: [7, 7.5], p: {7: 0, 7.5: 1}}
      voted: {p: 1, observed: ballot}
      age: {states: [young, old], observed: CASE WHEN age > 40 THEN 'old' END, p: {young: 0.999, old: 0.001}}
      children: {states: {from: 0, to: 2}, p: {poisson: 1}}
  Town:
    sql: SELECT DISTINCT name AS id FROM town
    attributes:
      big: {p: 1}
  Season:
    rows: [{id: 1}, {id: 2}]
    attributes:
      dry: {p: 0}
"""
TABLES = """
CREATE TABLE town (country TEXT, number INT, name TEXT NOT NULL UNIQUE, PRIMARY KEY (country, number));
CREATE TABLE person (
    id SMALLINT PRIMARY KEY, mother SMALLINT REFERENCES person, born TEXT REFERENCES town (name),
    country TEXT, number INT, tall TINYINT, mood ENUM('low', 'high'), shoe INT, ballot BOOL, age INT, children INT,
    FOREIGN KEY (country, number) REFERENCES town);
INSERT INTO town VALUES ('a', 1, 'Ash');
INSERT INTO person VALUES (3, NULL, 'Ash', 'a', 1, 1, 'low', NULL, NULL, 70, 5);
INSERT INTO person (id, mother) VALUES (2, 3);
INSERT INTO person (id, mother) VALUES (1, 2);
CREATE SCHEMA extra;
CREATE TABLE extra.note (id INT PRIMARY KEY, tags TEXT[], price DECIMAL(5, 2));
CREATE TABLE extra.reply (note INT REFERENCES extra.note);
INSERT INTO extra.note VALUES (1, ['x'], 1.5);
CREATE VIEW adults AS SELECT id FROM person WHERE age > 18;
"""
TYPES = "SELECT table_schema, table_name, column_name, data_type FROM information_schema.columns"


def fetch_rows(path, sql):
    with duckdb.connect(path, read_only=True) as client:
        return client.execute(sql).fetchall()


def read_keys(path):
    with open_source(path) as source:
        tables = map(source.get_table, source.list_table_names())
        return {table.name: (table.primary_key, set(table.foreign_keys), table.not_null) for table in tables}


def test_sample_preserves_keys_and_types(build_model):
    notes = " ".join(build_model(FAMILY, TABLES).sample("world.duckdb").attrs["notes"])
    assert read_keys("lawns.duckdb").items() <= read_keys("world.duckdb").items()
    before, after = set(fetch_rows("lawns.duckdb", TYPES)), set(fetch_rows("world.duckdb", TYPES))
    assert before - after == {("main", "person", "shoe", "INTEGER")}
    added = {f"{table}.{column}" for _, table, column, _ in after - before}
    assert added == {"person.shoe", "person.age_2", "Town_2.id", "Town_2.big", "Season.id", "Season.dry"}
    assert all(name in notes for name in ("person.shoe is DOUBLE", "person.age_2", "Town_2", "view adults"))


def test_sample_replaces_the_markers_of_gaps(build_model):
    model = """
    classes:
      Bird:
        table: bird
        attributes:
          sex: {states: [f, m], observed: "nullif(nullif(sex, 'NA'), '?')", p: {f: 0.999999, m: 0.000001}}
    """
    tables = "CREATE TABLE bird AS FROM (VALUES (1, 'm'), (2, 'NA'), (3, '?'), (4, NULL)) AS t(id, sex)"
    assert build_model(model, tables).sample("world.duckdb").filled.tolist() == [3]
    assert fetch_rows("world.duckdb", "FROM bird") == [(1, "m"), (2, "f"), (3, "f"), (4, "f")]


def test_sample_fills_nulls_and_keeps_stored_values(build_model):
    summary = build_model(FAMILY, TABLES).sample("world.duckdb").set_index("table")
    assert summary.loc["person"].tolist() == [3, 15]
    rows = fetch_rows(
        "world.duckdb", "SELECT id, shoe, ballot, age, age_2, tall, mood, children FROM person ORDER BY id"
    )
    assert rows[2] == (3, 7.5, True, 70, "old", 1, "low", 5)
    assert rows[0][:5] == (1, 7.5, True, None, "young")
    assert None not in rows[0][5:] + rows[1][5:]


def test_interventions_override_stored_values(lawns):
    lawns.sample("world.duckdb", do="Garden[1].wet = false", given="count_if(Garden.rain) = 4")
    assert fetch_rows("world.duckdb", "SELECT bool_and(rain), max(wet) FILTER (id = 1) FROM lawn") == [(True, False)]


@pytest.mark.parametrize("method", ["exact", "sample"])
def test_the_seed_fixes_the_world_and_a_sample_may_be_replaced(build_model, method):
    model = build_model(
        "classes: {Coin: {table: coin, attributes: {up: {p: 0.3}}}}", "CREATE TABLE coin AS FROM range(2000)"
    )
    worlds = []
    for seed in (1, 2, 1):
        model.sample("world.duckdb", seed=seed, method=method)
        worlds.append([up for (up,) in fetch_rows("world.duckdb", "SELECT up FROM coin")])
    assert worlds[0] == worlds[2] != worlds[1]
    assert 520 < sum(worlds[0]) < 680


def test_posteriors_are_not_copied(lawns):
    lawns.infer()
    assert lawns.sample("world.duckdb").table.tolist() == ["lawn", "price"]


@pytest.mark.parametrize(
    "out", ["lawns.duckdb", "link.duckdb", "model.yaml", "notes", "other.duckdb", "grown.duckdb", ".", "no/a", "a.csv"]
)
def test_sample_does_not_overwrite_user_files(lawns, out):
    Path("link.duckdb").symlink_to("lawns.duckdb")
    Path("notes").write_text("mine")
    lawns.sample("grown.duckdb")
    for name in ("other.duckdb", "grown.duckdb"):
        with duckdb.connect(name) as client:
            client.execute("CREATE TABLE mine (id INT)")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(prmdb.QuestionError, match=r"^out="):
        lawns.sample(out)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_sample_does_not_overwrite_its_source(lawns):
    lawns.sample("world.duckdb")
    with pytest.raises(prmdb.QuestionError, match="source"):
        prmdb.open("model.yaml", db="world.duckdb").sample("world.duckdb")
    with duckdb.connect("world.duckdb") as connection, pytest.raises(prmdb.QuestionError, match="source"):
        prmdb.open("model.yaml", db=connection).sample("world.duckdb")


def test_an_interrupted_write_leaves_the_earlier_sample(lawns, monkeypatch):
    def write_and_interrupt(*arguments):
        table_loader.create_tables(*arguments)
        raise KeyboardInterrupt

    lawns.sample("world.duckdb")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    monkeypatch.setattr(sample, "create_tables", write_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        lawns.sample("world.duckdb", seed=1)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_sample_accepts_connection_and_dataframes(lawns):
    frames = {"lawn": pd.DataFrame({"size": [10, 20], "wet": [None, None]})}
    with duckdb.connect("lawns.duckdb", read_only=True) as connection:
        for db, count in ((connection, 4), (frames, 2)):
            prmdb.open("model.yaml", db=db).sample("world.duckdb")
            assert fetch_rows("world.duckdb", "SELECT count(wet), count(rain) FROM lawn") == [(count, count)]
