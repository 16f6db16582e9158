"""Parent values with no observations get the table's pooled distribution."""

import numpy as np
import pandas as pd
import pytest

import prmdb

MODEL = "classes: {Enrolment: {table: enrolment, attributes: {fails: {parents: [term, course]}}}}"
ROW_INDICES = np.arange(400)
ENROLMENTS = {
    "id": ROW_INDICES,
    "term": ROW_INDICES // 100,
    "course": ROW_INDICES // 200,
    "fails": ROW_INDICES % 10 == 0,
}
POOLED_RATE = 40.5 / 401


def test_values_and_combinations_that_appear_after_the_fit(learn_model):
    learn_model(MODEL, enrolment=ENROLMENTS)
    rows = pd.DataFrame({"id": range(3), "term": [9, 0, None], "course": [0, 1, 0], "fails": None})
    result = prmdb.open("fitted.yaml", db={"enrolment": rows.astype({"fails": "boolean"})}).query("Enrolment.fails")
    assert list(result.probability[result.state.astype(str).str.lower() == "true"]) == pytest.approx(
        [POOLED_RATE] * 3, abs=1e-6
    )


@pytest.mark.parametrize("method", ["exact", "sample"])
def test_value_whose_rows_have_no_outcome(learn_model, method):
    fails = pd.arrays.BooleanArray(ENROLMENTS["fails"], mask=ROW_INDICES >= 300)
    result = learn_model(MODEL, {"method": method}, enrolment={**ENROLMENTS, "fails": fails})
    assert list(result.value) == pytest.approx([10.5 / 101] * 3 + [30.5 / 301])
    assert list(result.pinned) == [True, True, True, False]


def test_backtest_fold_with_a_new_value(open_model):
    scores = open_model(MODEL, enrolment=ENROLMENTS).backtest("Enrolment.fails", by="term")
    assert list(scores.log_loss) == pytest.approx([-0.1 * np.log(0.1) - 0.9 * np.log(0.9)] * len(scores), abs=1e-3)
