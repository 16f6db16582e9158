import duckdb
import pytest

import prmdb

MODEL = """
classes:
  Item:
    table: item
    key: id
    attributes:
      up: {p: 0.3}
      level: {states: [1, 2, 3, 4, 5], p: {weights: state}}
      other: {states: [1, 2, 3, 4, 5], p: {weights: state}}
      hit: {p: 1 / (1 + exp(level - other - id / 1000))}
"""
OWNER_CLASS = """
  Owner:
    table: owner
    key: id
    references:
      item: {to: Item, via: item_id, fill: {among: Item}}
    attributes:
      pleased: {p: CASE WHEN item.up THEN 0.9 ELSE 0.3 END}
"""


@pytest.fixture
def create_model(tmp_path):
    """Return a function that writes a model with a database of the given size, and returns the model's path."""

    def write_model(item_count, owner_count=0):
        with duckdb.connect(tmp_path / "data.duckdb") as connection:
            connection.execute("CREATE TABLE item AS SELECT range AS id FROM range(?)", [item_count])
            query = "CREATE TABLE owner AS SELECT range AS id, NULL::BIGINT AS item_id FROM range(?)"
            connection.execute(query, [owner_count])
        (path := tmp_path / "model.yaml").write_text(
            f"database: data.duckdb{MODEL}{OWNER_CLASS if owner_count else ''}"
        )
        return path

    return write_model


@pytest.fixture
def open_model(create_model):
    return lambda *sizes: prmdb.open(create_model(*sizes))
