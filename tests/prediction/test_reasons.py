"""The contributions of a regression's terms, against its coefficients and the odds that it predicts."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import special

import prmdb

MODEL = """
classes:
  Loan:
    table: loan
    attributes:
      secured: {p: 0.25}
      late:
        regression: [amount, region, secured]
        coefficients:
          intercept: -1
          terms:
            - {smooth: amount, effects: [[0, 0], [10, 2]]}
            - {levels: region, effects: [[north, 0.5], [south, -0.5]]}
            - {levels: secured, effects: [[false, 0], [true, -2]]}
      rating:
        states: [bad, fair, good]
        regression: [amount, region]
        coefficients:
          states: [bad, fair, good]
          intercept: [0, 1, 0]
          terms:
            - {smooth: amount, effects: [[0, 0, 0, 1], [10, 3, 0, -1]]}
            - {levels: region, effects: [[north, 1, 0, 0], [south, 0, 0, 2]]}
      loss:
        type: real
        regression: [amount]
        coefficients: {intercept: 5, sd: 1, terms: [{smooth: amount, effects: [[0, 0], [10, 20]]}]}
"""
LOANS = pd.DataFrame(
    {
        "id": [1, 2, 3, 4],
        "amount": [0, 2.5, 7.5, 10],
        "region": ["north", "north", "south", "north"],
        "secured": [True, False, False, None],
        "late": [False, None, None, None],
    }
)


@pytest.fixture
def model(open_model):
    return open_model(MODEL, loan=LOANS)


def test_terms_are_ranked_by_difference_from_average_row(model):
    frame = model.predict("Loan.late", state=True, reasons=2)
    # The mean effects are 1 for amount, 0.25 for region, and -2 * 1.25 / 4 for secured.
    assert frame.loc[:, "reason_1":].to_numpy().tolist() == [
        ["amount = 10", approx(1), "region = north", approx(0.25)],
        ["secured = false", approx(0.625), "amount = 2.5", approx(-0.5)],
        ["region = south", approx(-0.75), "secured = false", approx(0.625)],
    ]
    frame = model.predict("Loan.late", where="id = 4", state=False, reasons=9)
    assert frame.iloc[0, -2:].tolist() == ["secured", approx(-0.125)]
    assert model.predict("Loan.loss", reasons=1)["effect_1"].tolist() == approx([-10, -5, 5, 10])


@pytest.mark.parametrize("states", [["bad"], ["bad", "fair"], []])
def test_effects_add_up_to_difference_in_log_odds(model, states):
    frame, labels = model.predict("Loan.rating", state=states, reasons=2), np.array(["bad", "fair", "good"])
    average = special.softmax([1.5 + 0.75, 1, 0.5])
    for _, row in frame.iterrows():
        is_chosen = np.isin(labels, states or row["rating"])
        probability = sum(row[f"rating_{label}"] for label in labels[is_chosen])
        expected = special.logit(probability) - special.logit(average[is_chosen].sum())
        assert row["effect_1"] + row["effect_2"] == approx(expected)


def test_explain_lists_the_terms_of_one_row(model):
    frame = model.explain("Loan[3].late", top=2).query("kind == 'term'")
    assert frame[["variable", "state", "effect"]].to_numpy().tolist() == [
        ["region = south", "true", approx(-0.75)],
        ["secured = false", "true", approx(0.625)],
    ]
    assert model.explain("Loan[4].loss").query("kind == 'term'")["effect"].tolist() == approx([10])
    assert model.explain("Loan[4].rating").query("kind == 'term'")["state"].tolist() == ["bad"] * 2
    assert "effect" not in model.explain("Loan[4].secured")


def test_row_of_overriding_subclass_has_no_reason_and_no_weight(open_model):
    text = f"{MODEL}  Small: {{extends: Loan, where: amount < 5, attributes: {{late: {{p: 0.1}}}}}}"
    frame = open_model(text, loan=LOANS).predict("Loan.late", reasons=1)
    assert frame["reason_1"].fillna("").tolist() == ["", "region = south", "region = north"]
    assert frame["effect_1"].tolist()[1:] == approx([-0.5, 0.5])


@pytest.mark.parametrize(
    ("attribute", "keywords", "message"),
    [
        ("secured", {}, "terms of a `regression`"),
        ("late", {"do": "Loan[2].late = true"}, "sets Loan.late"),
        ("late", {"state": [True, False]}, "all that there are"),
    ],
)
def test_reasons_need_a_regression(model, attribute, keywords, message):
    with pytest.raises(prmdb.QuestionError, match=message):
        model.predict(f"Loan.{attribute}", reasons=1, **keywords)
