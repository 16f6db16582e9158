import duckdb
import pytest

import prmdb

# P(rain | wet) = 0.2 * 0.9 / (0.2 * 0.9 + 0.8 * 0.1) = 9/13, and P(wet) = 0.26
LAWNS = """
database: lawns.duckdb
parameters: {chance: 0.2}
classes:
  Garden:
    table: lawn
    attributes:
      rain: {p: chance}
      wet: {p: CASE WHEN rain THEN 0.9 ELSE 0.1 END}
      weeds: {states: [0, 1, 2, 3], p: {weights: "CASE WHEN state = 3 THEN size ELSE 10 END"}}
      flooded: {p: CASE WHEN rain AND size < 15 THEN 0.001 ELSE 0 END}
"""
TABLES = """
CREATE TABLE lawn (id INT PRIMARY KEY, size INT, wet BOOL, weeds INT);
INSERT INTO lawn VALUES (1, 10, true, 2), (2, 20, NULL, NULL), (3, 30, false, NULL), (4, 10, NULL, NULL);
CREATE TABLE price AS SELECT range AS weeds, 5 * range AS cost FROM range(1, 6);
"""


@pytest.fixture
def build_model(tmp_path, monkeypatch):
    """Return a function that runs the SQL script `tables` in an empty directory and opens `model` on the result."""
    monkeypatch.chdir(tmp_path)

    def open_model(model, tables):
        with duckdb.connect("lawns.duckdb") as connection:
            connection.execute(tables)
        (tmp_path / "model.yaml").write_text(model)
        return prmdb.open("model.yaml", db="lawns.duckdb")

    return open_model


@pytest.fixture
def lawns(build_model):
    return build_model(LAWNS, TABLES)
