"""Small tables have their integer keys checked in NumPy, with the same verdicts as in SQL."""

import duckdb
import pytest

import prmdb
from prmdb.skeleton import small_tables

MODEL = """
classes:
  Room: {table: room, attributes: {lit: {p: 0.25}}}
  Desk:
    table: desk
    references: {room: {to: Room, via: room_id, fill: none}}
    attributes: {used: {p: [{room.lit: 0.5}, {else: 0.1}]}}
"""


@pytest.fixture(params=[small_tables.MAX_FETCHED_CELLS, 0], ids=["numpy", "sql"])
def query_desks(request, tmp_path, monkeypatch):
    monkeypatch.setattr(small_tables, "MAX_FETCHED_CELLS", request.param)
    (tmp_path / "model.yaml").write_text(MODEL)

    def run_query(room_keys, foreign_keys, sql_type="BIGINT"):
        with duckdb.connect() as connection:
            connection.execute(f"CREATE TABLE room AS SELECT unnest({room_keys})::{sql_type} AS id")
            connection.execute(
                f"CREATE TABLE desk AS SELECT id, room_id::{sql_type} AS room_id "
                f"FROM unnest({foreign_keys}) WITH ORDINALITY t(room_id, id)"
            )
            return prmdb.open(tmp_path / "model.yaml", db=connection).query("Desk.used")

    return run_query


def test_unordered_keys_and_null_foreign_key_are_accepted(query_desks):
    result = query_desks("[9, -4, 2]", "[2, NULL, 9]")
    assert result.probability[1::2].tolist() == pytest.approx([0.2, 0.1, 0.2])


@pytest.mark.parametrize(
    ("room_keys", "foreign_keys", "sql_type", "message"),
    [
        ("[2, 1, 2]", "[1]", "INTEGER", "2 is repeated, in 2 rows"),
        ("[NULL]", "[NULL]", "INTEGER", "is NULL in 1 of its rows"),
        ("[1, 3]", "[1, NULL, 2]", "INTEGER", "points at 2, which is not a key"),
        (f"[{2**63}]", f"[{2**63 + 1}]", "HUGEINT", f"points at {2**63 + 1}, which is not a key"),
    ],
)
def test_invalid_key_is_an_error(query_desks, room_keys, foreign_keys, sql_type, message):
    with pytest.raises(prmdb.PrmdbError, match=message):
        query_desks(room_keys, foreign_keys, sql_type)
