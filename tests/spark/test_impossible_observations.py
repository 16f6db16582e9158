"""On Spark, an observed parent of the target is checked against its own CPD."""

import pytest

import prmdb

MODEL = """
classes:
  Pump:
    table: plant.{table}
    attributes:
      leak: {{p: 0.02}}
      failed: {{p: [leak: 1, else: 0.1]}}
      alarm: {{p: [failed: 0.9, else: 0.1]}}
"""


def test_impossible_parent_observation_raises(cluster, tmp_path):
    session, address = cluster
    session.sql("CREATE SCHEMA plant")

    def query_alarm(table, failed):
        session.sql(f"CREATE TABLE plant.{table} USING parquet AS SELECT 1 AS id, true AS leak, {failed} AS failed")
        (path := tmp_path / f"{table}.yaml").write_text(MODEL.format(table=table))
        return prmdb.open(path, db=address).query("Pump[1].alarm")

    assert list(query_alarm("consistent", "true")["probability"]) == pytest.approx([0.1, 0.9])
    with pytest.raises(prmdb.ImpossibleEvidenceError):
        query_alarm("contradictory", "false")
