"""A row with a `frequency` gives the same answers as that many copies of it, and as direct formulas for a fraction."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import prmdb
from fixtures.result_helpers import get_error_message, get_probabilities, get_probability
from oracle.runner import get_seeds

SURVEY = """
parameters: {base: 0.3, edge: 0.5}
classes:
  Town:
    rows: [{id: 0}, {id: 1}]
    attributes:
      rich: {p: 0.4}
  Reply:
    table: reply
    FREQUENCY
    references: {town: {to: Town, via: town_id}}
    attributes:
      keen: {p: CASE WHEN town.rich THEN 0.7 ELSE 0.2 END}
      mood: {states: [1, 2, 3], p: {ordered_logit: keen::INT, cuts: [0, 1]}}
      eager: {value: keen AND mood > 1}
      votes: {p: {logit: base + edge * eager::INT}}
      gives: {p: {logit: "mood - 2 + edge * Town[0].rich::INT"}}
      replies: {p: CASE WHEN town.rich THEN 0.5 ELSE base END}
"""
COIN = """
classes:
  Coin:
    rows: [{id: 1}]
    attributes:
      bent: {p: 0.3}
  Toss:
    rows: ROWS
    frequency: n
    references: {coin: {to: Coin, via: coin_id}}
    attributes:
      heads: {p: CASE WHEN coin.bent THEN BENT ELSE 0.5 END}
"""


def draw_replies(seed, row_count=8):
    generator = np.random.default_rng(seed)
    columns = {"town_id": [0, 1], "n": [0, 1, 2, 3], "mood": [1, 2, 3, None, None], "keen": [True, False, None, None]}
    columns |= dict.fromkeys(["votes", "gives", "replies"], (True, False, None))
    replies = pd.DataFrame({name: generator.choice(np.array(values), row_count) for name, values in columns.items()})
    return replies.assign(id=range(row_count), n=[2, *replies.n[1:]]).convert_dtypes()


@pytest.fixture
def open_surveys(open_model):
    """A function that opens the survey with a `frequency`, and with repeated rows. A row's first copy keeps its key."""

    def open_both(replies, text=SURVEY):
        copies = replies.loc[replies.index.repeat(replies.n)]
        copies = copies.assign(id=copies.id + 100 * copies.groupby("id").cumcount())
        return (
            open_model(text.replace("FREQUENCY", "frequency: n"), db={"reply": replies}),
            open_model(text.replace("FREQUENCY", ""), db={"reply": copies}),
        )

    return open_both


def open_coin(open_model, *rows, bent=0.9):
    rows_text = ", ".join(f"{{id: {index}, coin_id: 1, {row}}}" for index, row in enumerate(rows))
    return open_model(COIN.replace("ROWS", f"[{rows_text}]").replace("BENT", str(bent)))


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(3))
def test_posteriors_equal_those_of_repeated_rows(open_surveys, seed):
    weighted, repeated = (
        model.query("Town.rich", "Reply[0].keen", "Reply[0].votes", given="Reply[0].eager OR Town[1].rich")
        for model in open_surveys(draw_replies(seed))
    )
    assert_allclose(weighted.probability, repeated.probability, atol=1e-12)


def test_given_is_about_one_of_the_alike_rows(open_surveys):
    replies = draw_replies(0).assign(keen=pd.array([None] * 8, "boolean"), votes=True)
    weighted, repeated = (model.query("Town.rich", given="Reply[0].keen") for model in open_surveys(replies))
    assert_allclose(weighted.probability, repeated.probability, atol=1e-12)


def test_fit_equals_that_of_repeated_rows(open_surveys, tmp_path):
    weighted, repeated = (
        model.learn(tmp_path / f"fitted{index}.yaml") for index, model in enumerate(open_surveys(draw_replies(1, 40)))
    )
    assert (abs(weighted.value - repeated.value) < 0.02 * repeated.standard_error).all()
    assert_allclose(weighted.standard_error, repeated.standard_error, rtol=1e-2)


def test_learned_table_counts_fractions(open_model, tmp_path):
    rows = "[{id: 1, n: 2.5, x: true}, {id: 2, n: 0.5, x: false}, {id: 3, n: 9}]"
    open_model(f"classes: {{T: {{rows: {rows}, frequency: n, attributes: {{x: {{parents: []}}}}}}}}").learn(
        fitted := tmp_path / "fitted.yaml"
    )
    assert get_probability(prmdb.open(fitted).query("T[3].x")) == pytest.approx((2.5 + 0.5) / (3 + 1), abs=1e-4)


def test_fraction_raises_likelihood_to_its_power(open_model):
    model = open_coin(open_model, "heads: true, n: 2.5", "heads: false, n: 0.25", "n: 7")
    bent, fair = 0.3 * 0.9**2.5 * 0.1**0.25, 0.7 * 0.5**2.75
    expected = bent / (bent + fair)
    answers = get_probabilities(model.query("Coin[1].bent", "Toss[2].heads"))
    assert answers == pytest.approx({"Coin[1].bent": expected, "Toss[2].heads": 0.5 + 0.4 * expected})


def test_huge_frequencies_do_not_underflow(open_model):
    model = open_coin(open_model, "heads: true, n: 1000000", "heads: false, n: 1000000", bent=0.5005)
    odds = 3 / 7 * (0.5005 * 0.4995 / 0.25) ** 1e6
    assert get_probability(model.query("Coin[1].bent")) == pytest.approx(odds / (1 + odds), rel=1e-6)


@pytest.mark.parametrize(("frequency", "expected"), [(0, 0.3), (0.5, 0)])
def test_impossible_observation_counts_unless_frequency_is_zero(open_model, frequency, expected):
    model = open_coin(open_model, f"heads: false, n: {frequency}", bent=1)
    assert get_probability(model.query("Coin[1].bent")) == pytest.approx(expected)


def test_whatif_and_explain_change_all_alike_rows(open_model):
    model = open_coin(open_model, "heads: true, n: 3", "heads: false, n: 2", "n: 4")

    def compute_posterior(heads, tails):
        return 1 / (1 + 7 / 3 * 0.5 ** (heads + tails) / (0.9**heads * 0.1**tails))

    lines = [("a", "observe", 2, "heads", "true"), ("b", "forget", 1, "heads", None), ("c", "set", 0, "n", "5")]
    scenarios = pd.DataFrame(lines, columns=["scenario", "action", "key", "attribute", "value"])
    answers = model.whatif(scenarios.assign(**{"class": "Toss"}), "Coin[1].bent").query("state == 'true'")
    assert_allclose(answers.probability, [compute_posterior(7, 2), compute_posterior(3, 0), compute_posterior(5, 2)])
    effects = model.explain("Coin[1].bent").query("kind == 'without' and state == 'true'")
    assert get_probabilities(effects) == pytest.approx(
        {"Toss[0].heads": compute_posterior(0, 2), "Toss[1].heads": compute_posterior(3, 0)}
    )


def test_subclass_frequency_applies_to_its_rows(open_model):
    text = COIN.replace("    frequency: n\n", "") + "  Old: {extends: Toss, where: id = 1, frequency: 0.5}\n"
    rows = "[{id: 1, coin_id: 1, heads: true}, {id: 2, coin_id: 1, heads: true}]"
    answer = open_model(text.replace("ROWS", rows).replace("BENT", "0.9")).query("Coin[1].bent")
    assert get_probability(answer) == pytest.approx(1 / (1 + 7 / 3 / 1.8**1.5))


@pytest.mark.parametrize("value", ["-1", "null", "many"])
def test_invalid_frequency_names_the_row(open_model, value):
    message = get_error_message(open_coin(open_model, "heads: true, n: 1", f"heads: true, n: {value}").check)
    assert "row 1" in message and "must be a finite number, 0 or more" in message


def test_hidden_attribute_with_evidence_on_other_rows_is_refused(open_model):
    text = COIN.replace("    frequency: n\n", "").replace("[{id: 1}]", "[{id: 1}]\n    frequency: 2")
    model = open_model(text.replace("ROWS", "[{id: 1, coin_id: 1, heads: true}]").replace("BENT", "0.9"))
    assert "Coin[1].bent is on a row with a frequency" in get_error_message(model.query, "Coin.bent")


def test_export_and_live_views_refuse_a_frequency(open_model, tmp_path):
    model = open_coin(open_model, "heads: true, n: 2")
    assert "`frequency`" in get_error_message(model.export, tmp_path / "coin.bif")
    assert "`frequency`" in get_error_message(model.infer, live=True)
