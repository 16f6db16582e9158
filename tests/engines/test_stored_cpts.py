"""A CPT that is stored in a table, and is keyed by a plain column as well as by hidden parents, in hierarchical SQL."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

import prmdb

MODEL = """
classes:
  Machine:
    table: machine
    key: id
    attributes:
      load: {states: [0, 1, 2, 3, 4, 5], p: {weights: 1}}
      wear: {states: [0, 1, 2, 3, 4, 5], p: {weights: 1}}
      noise: {states: [0, 1, 2, 3, 4, 5, 6, 7], p: {table: noise_cpt, on: {%s: size, load: load, shifted: wear + size}}}
"""


@pytest.mark.parametrize("size_column", ["size", "c0", "c1"])
def test_hundreds_of_cells_are_looked_up_by_each_rows_own_column(size_column, tmp_path, set_tuning):
    """DuckDB cannot plan a subquery for each of 288 cells. `c0` and `c1` are also names of the plan's own columns."""
    set_tuning(min_variables_for_sql=0)
    cpt = np.random.default_rng(0).dirichlet(np.ones(8), (2, 6, 6))
    rows = [
        (size, load, wear + size, state, cpt[size, load, wear, state])
        for size, load, wear, state in product(*map(range, cpt.shape))
    ]
    tables = {
        "machine": pd.DataFrame({"id": [1, 2], "size": [0, 1], "noise": [3, 5]}),
        "noise_cpt": pd.DataFrame(rows, columns=[size_column, "load", "shifted", "state", "probability"]),
    }
    (path := tmp_path / "model.yaml").write_text(MODEL % size_column)
    model = prmdb.open(path, db=tables)
    assert "Plan: exact, by hierarchical SQL" in str(model.explain("Machine.load", plan=True))
    likelihoods = np.array([cpt[0, :, :, 3].sum(1), cpt[1, :, :, 5].sum(1)])
    expected = likelihoods / likelihoods.sum(1, keepdims=True)
    assert model.query("Machine.load")["probability"].to_numpy() == pytest.approx(expected.ravel())
