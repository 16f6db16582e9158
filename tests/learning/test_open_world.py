"""Learning where a reference is NULL."""

import pytest

ORDERS = """
parameters: {pull: 0.5}
classes:
  Shop:
    rows: [{id: 0, good: true}, {id: 1, good: false}]
    attributes: {good: {p: 0.5}}
  Order:
    sql: SELECT range AS id, nullif(range % 3, 2) AS shop_id, range % 3 > 0 AS late FROM range(30)
    references: {shop: {to: Shop, via: shop_id, fill: FILL}}
    attributes: {late: {p: [shop.good: 1 / (1 + exp(pull)), else: 0.9]}}
"""


def test_parameter_in_fill_condition_stays_fixed(learn_model):
    """Fitting it to its other uses alone would change the references without regard to the data."""
    result = learn_model(ORDERS.replace("FILL", "[id > pull: {among: Shop}, else: generic]"))
    assert result.value["pull"] == 0.5
    assert any(note.startswith("Left as written") and note.endswith("pull.") for note in result.attrs["notes"])


def test_generic_fill_and_equivalent_among_fill_give_same_estimate(learn_model):
    generic, chosen = (learn_model(ORDERS.replace("FILL", fill)).value["pull"] for fill in ("generic", "{among: Shop}"))
    assert generic == pytest.approx(chosen, abs=1e-4)
    assert generic > 1
