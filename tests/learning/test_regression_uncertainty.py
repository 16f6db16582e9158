"""The sd of a real's regression includes the uncertainty of its effects."""

import numpy as np
import pandas as pd
import pytest

import prmdb

MODEL = """
classes:
  Sale:
    table: sale
    attributes:
      price:
        type: real
        regression: [shop, weight]
"""


def test_sd_is_that_of_the_mixed_model_on_new_and_rare_levels(tmp_path):
    rng = np.random.default_rng(0)
    shops = np.r_[np.repeat(np.arange(60), 10), 60, 0, 60, 61]
    sale = pd.DataFrame({"shop": [f"s{shop}" for shop in shops], "weight": np.r_[rng.normal(size=601), 0, 0, 0]})
    shop_effects = rng.normal(0, 4, 62)
    sale["price"] = (shop_effects[shops] + sale.weight + rng.normal(size=len(sale))).mask(sale.index > 600)
    fitted = prmdb.from_yaml(MODEL, db={"sale": sale}).fit()
    fitted.save(tmp_path / "fitted.yaml")
    sds = prmdb.open(tmp_path / "fitted.yaml", db={"sale": sale}).predict("Sale.price").price_sd
    # The three rows have shops with 10, 1 and 0 training rows.
    residual_variance = (sale.price - sale.weight).groupby(sale.shop).var().mean()
    posterior_variances = 1 / (np.array([10, 1, 0]) / residual_variance + 1 / shop_effects[:61].var())
    expected = np.sqrt(residual_variance + posterior_variances)
    assert sds.tolist() == pytest.approx(expected.tolist(), rel=0.03)
