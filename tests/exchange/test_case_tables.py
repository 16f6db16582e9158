"""An imported network scores each row of a table of cases."""

from pathlib import Path

import duckdb
import pandas as pd
import pyagrum
import pytest

import prmdb
from prmdb.errors import DataError

CASES = pd.DataFrame({"a": ["1", None, "0"], "d": ["TRUE", "FALSE", None], "note": ["x", "y", "z"]})


@pytest.fixture
def network():
    """The distribution of `d` has 36 rows, so it is imported as a stored table."""
    pyagrum.initRandom(1)
    network = pyagrum.fastBN("a[3]->d{TRUE|FALSE}<-b[4];c[3]->d")
    pyagrum.saveBN(network, "a.bif")
    prmdb.import_model("a.bif", "out")
    assert Path("out/tables.duckdb").exists()
    return network


def compute_expected_posteriors(network):
    evidence_sets = (case.dropna().to_dict() for _, case in CASES[["a", "d"]].iterrows())
    posteriors = (pyagrum.getPosterior(network, evs=evidence, target="b").tolist() for evidence in evidence_sets)
    return [probability for posterior in posteriors for probability in posterior]


def create_source(source_type):
    if source_type == "frames":
        return {"cases": CASES, "other": pd.DataFrame({"z": [1]})}
    if source_type == "csv":
        CASES.to_csv("cases.csv", index=False)
        return "cases.csv"
    connection = duckdb.connect()
    connection.from_df(CASES).create("cases")
    return connection


@pytest.mark.parametrize("source_type", ["csv", "frames", "connection"])
def test_posterior_is_computed_per_case(network, source_type):
    model = prmdb.open("out/model.yaml", db=create_source(source_type))
    for _ in range(2):
        result = model.query("Net.b")
        assert result.variable.unique().tolist() == ["Net[1].b", "Net[2].b", "Net[3].b"]
        assert result.probability.tolist() == pytest.approx(compute_expected_posteriors(network), abs=1e-5)
        model.infer()
    assert model.status().status.tolist() == ["current"]


def test_imported_database_is_not_treated_as_cases(network):
    model = prmdb.open("out/model.yaml", db="out/tables.duckdb")
    model.infer()
    assert model.query("Net.b").probability.tolist() == pytest.approx(network.cpt("b").tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("frames", "message"),
    [({"cases": CASES[["note"]]}, "no column of cases"), ({"one": CASES, "two": CASES}, "any of the tables one, two")],
)
def test_unusable_cases_are_an_error(network, frames, message):
    with pytest.raises(DataError, match=message):
        prmdb.open("out/model.yaml", db=frames).query("Net.b")


def test_column_for_a_fixed_observation_is_an_error(network):
    Path("a.evid").write_text("1 0 1")
    prmdb.import_model("a.bif", "out")
    with pytest.raises(DataError, match="column a would be ignored"):
        prmdb.open("out/model.yaml", db={"cases": CASES}).query("Net.b")


def test_file_that_no_class_would_read_is_an_error(tmp_path):
    (tmp_path / "model.yaml").write_text("classes: {Day: {rows: [{id: 1}, {id: 2}], attributes: {rain: {p: 0.3}}}}")
    (tmp_path / "days.csv").write_text("id,rain\n1,true\n")
    with pytest.raises(prmdb.DataError, match="would be ignored"):
        prmdb.open(tmp_path / "model.yaml", db=tmp_path / "days.csv").query("Day.rain")
