"""Simple rules on small tables run no statement of their own, and give the same posteriors as in DuckDB."""

import logging

import duckdb
import numpy as np
import pandas as pd
import pytest

import prmdb
from prmdb.ground import row_tables
from prmdb.ir import cpd_evaluation

MODEL = """
classes:
  Part:
    table: part
    attributes:
      worn:
        p:
          - kind = 'belt' AND age > 2: 0.3 + 0.1 * age
          - spare: load / 10
          - else: 0.05
      noise: {states: {from: 1, to: 3}, p: {weights: "state * CASE WHEN worn THEN state ELSE 1 END"}}
      verdict: {states: [keep, replace], value: "CASE WHEN worn THEN 'replace' WHEN spare THEN 'keep' END"}
      cost: {value: "2 * noise + coalesce(age, 0)"}
      label: {value: "CASE WHEN noise > 1 THEN kind END"}
"""
PARTS = """
    CREATE TABLE part AS FROM (VALUES
        (1, 'belt', 3, true, 1.5e0), (2, 'Belt', 3, true, 2.5e0), (3, NULL, NULL, NULL, NULL),
        (4, 'belt', NULL, false, 0e0), (5, 'belt', 3, true, 1.5e0), (6, '', 0, true, -0e0)
    ) t(id, kind, age, spare, load)
"""


def test_small_tables_are_evaluated_without_statements(tmp_path, monkeypatch, caplog):
    (tmp_path / "model.yaml").write_text(MODEL)
    model = prmdb.open(tmp_path / "model.yaml", db=duckdb.connect().execute(PARTS))
    targets = [f"Part.{name}" for name in ("worn", "noise", "verdict", "cost", "label")]
    with caplog.at_level(logging.DEBUG, "prmdb.sql"):
        result = model.query(*targets)
        assert '"cells"' not in caplog.text
        monkeypatch.setattr(cpd_evaluation, "MAX_ARRAY_CELLS", 0)
        monkeypatch.setattr(cpd_evaluation, "MAX_ARRAY_BRANCHES", -1)
        monkeypatch.setattr(row_tables, "MAX_SMALL_TABLE_ROWS", 0)
        expected = model.query(*targets)
        assert '"cells"' in caplog.text
    pd.testing.assert_frame_equal(result, expected, check_exact=True)


@pytest.mark.parametrize(("extra_row", "has_statement"), [("NULL", False), ("'nan'", True), ("'inf'", True)])
def test_large_table_of_exponential_weights_needs_no_statement(caplog, extra_row, has_statement):
    rows = f"SELECT i AS id, if(i = 0, {extra_row}::DOUBLE, i / 6000) AS load, i % 5 AS age FROM range(6000) t(i)"
    weights = "exp(-pow(state - age * CASE WHEN load < 2 THEN load ELSE 0 END, 2))"
    model = prmdb.from_yaml(
        f"classes: {{Part: {{table: part, attributes: {{wear: {{states: [0, 1, 2], p: {{weights: '{weights}'}}}}}}}}}}",
        db=duckdb.connect().execute(f"CREATE TABLE part AS {rows}"),
    )
    with caplog.at_level(logging.DEBUG, "prmdb.sql"):
        result = model.query("Part.wear", executor="numpy")
    assert ('"cells"' in caplog.text) == has_statement
    ids = np.arange(6000)
    expected = np.exp(-((np.arange(3) - (ids % 5 * ids / 6000)[:, None]) ** 2))
    np.testing.assert_allclose(result.probability, (expected / expected.sum(axis=1, keepdims=True)).ravel(), rtol=1e-12)
