"""`predict`: which rows it returns, their columns and types, and their order."""

from datetime import date

import duckdb
import pandas as pd
import pytest
from pytest import approx

import prmdb

MODEL = """
classes:
  Visit:
    table: visit
    key: [site code, day]
    attributes:
      result: {states: [good, fair, poor], p: {good: 0.5, fair: 0.5 - risk, poor: risk}}
      is_poor: {value: result = 'poor'}
      cost: {p: {normal: 10 * risk, sd: 2}}
"""
VISITS = pd.DataFrame(
    {
        "site code": ["007", "007", "a, b", "a, b"],
        "day": [date(2030, 1, 1), date(2030, 1, 2)] * 2,
        "risk": [0.1, 0.2, 0.4, 0.3],
        "method": ["phone", "mail", "mail", None],
        "result": ["good", None, None, None],
        "cost": [None, 3.0, None, 5.0],
    }
)


@pytest.fixture
def model(open_model):
    return open_model(MODEL, visit=VISITS)


def test_keys_join_back_to_the_table(model, tmp_path):
    frame = model.predict("Visit.result", with_="method", out=tmp_path / "out.parquet")
    states = ["result_good", "result_fair", "result_poor"]
    assert list(frame.columns) == ["site code", "day", "row.method", "result", *states, "error", "method"]
    joined = VISITS.merge(frame, on=["site code", "day"])
    assert joined["result_poor"].tolist() == approx(joined["risk"].tolist()) == [0.2, 0.4, 0.3]
    assert list(map(str, duckdb.read_parquet(str(tmp_path / "out.parquet")).types[:2])) == ["VARCHAR", "DATE"]


def test_state_ranks_rows_by_total_probability(model):
    assert model.predict("Visit.result", state="poor")["probability"].tolist() == approx([0.4, 0.3, 0.2])
    frame = model.predict("Visit.result", state=["good", "fair"], top=2)
    assert frame["probability"].tolist() == approx([0.8, 0.7])
    assert model.predict("Visit.result", top=1)["result_poor"].tolist() == approx([0.4])
    with pytest.raises(prmdb.QuestionError, match="por is not a state"):
        model.predict("Visit.result", state="por")
    with pytest.raises(prmdb.QuestionError, match="declares no states"):
        model.predict("Visit.cost", state=1)


def test_computed_attribute_is_listed_where_uncertain(model):
    assert model.predict("Visit.is_poor", state=True)["probability"].tolist() == approx([0.4, 0.3, 0.2])


def test_numeric_gaps_are_filled_by_predict_and_sample(model, tmp_path):
    frame = model.predict("Visit.cost", top=5, interval=0.5)
    assert list(frame.columns[2:]) == ["cost", "cost_mean", "cost_sd", "cost_lower", "cost_upper", "error", "method"]
    assert frame["cost"].tolist() == approx([4, 1])
    assert (frame["cost_upper"] - frame["cost"]).tolist() == approx([1.349] * 2, abs=1e-3)
    model.sample(tmp_path / "world.duckdb")
    with duckdb.connect(tmp_path / "world.duckdb") as connection:
        assert connection.execute("SELECT count(cost) FROM visit").fetchall() == [(4,)]


def test_where_forget_and_empty_result(model):
    assert model.predict("Visit.result", where="risk < 0.25", forget="Visit.result")["result_poor"].tolist() == approx(
        [0.1, 0.2]
    )
    frame = model.predict("Visit.result", where="risk < 0.15")
    assert (len(frame), frame.columns[0]) == (0, "site code")
    assert "unknown on no row" in frame.attrs["notes"][0]


def test_sampled_and_approximate_errors(model):
    frame = model.predict("Visit.result", method="sample", state="poor", tolerance=0.03)
    assert (abs(frame["probability"] - [0.4, 0.3, 0.2]) <= 2 * frame["error"] + 1e-9).all()
    frame = model.predict("Visit.result", method="bp")
    assert (set(frame["method"]), frame["error"].count()) == ({"approximate"}, 0)
