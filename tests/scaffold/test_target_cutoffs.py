"""An aggregate of `init --target` reads no row that is later than the target's row."""

import numpy as np
import pandas as pd
import pytest

import prmdb


@pytest.mark.parametrize("time_name", ["sold_on", "yearID"])
def test_aggregates_read_only_earlier_rows(time_name):
    rng = np.random.default_rng(0)
    sale = pd.DataFrame({"id": range(600), "customer_id": rng.integers(120, size=600), "amount": rng.normal(size=600)})
    sale[time_name] = pd.to_datetime(sale.id, unit="D") if time_name == "sold_on" else 1990 + sale.id // 20
    pairs = sale.merge(sale, on="customer_id", suffixes=("", "_other"))
    earlier_sums = pairs.amount_other.where(pairs[f"{time_name}_other"] < pairs[time_name]).groupby(pairs.id).sum()
    sale["score"] = (earlier_sums + rng.normal(0, 0.1, 600)).mask(sale.id >= 580)
    tables = {"customer": pd.DataFrame({"id": range(120)}), "sale": sale}
    expected = f"sum(customer.sale.amount) FILTER (WHERE customer.sale.{time_name} < {time_name})"
    assert prmdb.init(tables, target="sale.score").parent.tolist() == [expected]
    forecasts = prmdb.open("model.yaml", db=tables).fit().predict("Sale.score").score_mean
    assert forecasts.tolist() == pytest.approx(earlier_sums[580:].tolist(), abs=0.2)


def test_rows_that_all_follow_the_start_of_the_target_are_read():
    rng = np.random.default_rng(0)
    plan = pd.DataFrame(
        {"id": range(200), "customer_id": range(200), "started_on": pd.to_datetime(range(200), unit="D")}
    )
    call = pd.DataFrame({"id": range(800), "customer_id": rng.integers(200, size=800)})
    call["called_on"] = pd.to_datetime(call.customer_id + rng.integers(1, 90, 800), unit="D")
    plan["cost"] = np.bincount(call.customer_id, minlength=200) + rng.normal(0, 1.5, 200)
    tables = {"customer": pd.DataFrame({"id": range(200)}), "plan": plan, "call": call}
    summary = prmdb.init(tables, target="plan.cost")
    assert summary.parent.tolist() == ["count(customer.call)"]


def test_year_in_a_composite_key_is_a_number():
    rng = np.random.default_rng(0)
    wage = pd.DataFrame({"person_id": np.repeat(range(10), 20), "yearID": np.tile(range(2000, 2020), 10)})
    wage["pay"] = wage.yearID + rng.normal(0, 3, 200)
    assert prmdb.init({"wage": wage}, target="wage.pay").parent.tolist() == ["yearID"]
