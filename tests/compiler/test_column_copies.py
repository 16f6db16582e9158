"""A change to an attribute is refused where the answer reads a plain copy of its column."""

import pandas as pd
import pytest

import prmdb

MODEL = """
classes:
  Loan:
    sql: SELECT *, debt AS debt_stored FROM loan
    attributes:
      debt: {p: {normal: 0, sd: 1}}
      fee: {p: {normal: 2 * debt, sd: 1}}
      late:
        regression: [debt_stored]
        coefficients: {intercept: 0, terms: [{smooth: debt_stored, effects: [[0, 0], [10, 10]]}]}
"""


@pytest.fixture
def model():
    loan = pd.DataFrame({"id": [1, 2, 3], "debt": [None, 1, 2], "late": pd.array([None, True, False], "boolean")})
    return prmdb.from_yaml(MODEL, db={"loan": loan})


@pytest.mark.parametrize("option", ["do", "given"])
def test_edit_is_refused_only_where_the_copy_is_read(model, option):
    assert model.query("Loan[1].fee", **{option: "Loan[1].debt = 3"})["mean"][0] == pytest.approx(6)
    with pytest.raises(prmdb.RefusedError, match=r"reads debt_stored, a plain copy of Loan\.debt"):
        model.query("Loan[1].late", **{option: "Loan[1].debt = 3"})


def test_scenario_must_set_the_copy(model):
    line = {"scenario": ["more"], "class": "Loan", "key": "1", "value": "3"}
    with pytest.raises(prmdb.PrmdbError, match="change debt_stored"):
        model.whatif(pd.DataFrame(line | {"action": "do", "attribute": "debt"}), "Loan[1].late")
    answer = model.whatif(pd.DataFrame(line | {"action": "set", "attribute": "debt_stored"}), "Loan[1].late")
    assert answer.probability.iloc[-1] == pytest.approx(0.952574, abs=1e-6)


def test_backtest_cannot_hide_the_original_alone(model):
    with pytest.raises(prmdb.RefusedError, match="remove debt_stored from the regression"):
        model.backtest("Loan.late")
