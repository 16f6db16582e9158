"""Computed states of dates, long decimals and text, which are fetched from Spark to find a variable's domain."""

from datetime import date
from decimal import Decimal

import pandas as pd
import pyarrow as pa
from pandas.testing import assert_frame_equal

import prmdb

MODEL = """
classes:
  Sale:
    table: sale
    attributes:
      u: {p: 0.25}
      chosen_day: {value: CASE WHEN u THEN day END}
      chosen_amount: {value: CASE WHEN u THEN amount END}
      chosen_name: {value: CASE WHEN u THEN name END}
"""


def test_states_match_duckdb(session, tmp_path):
    (path := tmp_path / "sales.yaml").write_text(MODEL)
    amounts = [Decimal("1234567890123456.78"), Decimal("9.01")]
    sales = pa.table({"id": [1, 2], "day": [date(2024, 2, 1), None], "amount": amounts, "name": ["a", "A"]})
    session.createDataFrame(sales).createOrReplaceTempView("sale")
    expressions = ["Sale.chosen_day", "Sale.chosen_amount", "Sale.chosen_name"]
    actual = prmdb.open(path, db=session).query(*expressions)
    expected = prmdb.open(path, db={"sale": sales.to_pandas(types_mapper=pd.ArrowDtype)}).query(*expressions)
    assert {"2024-02-01", "1234567890123456.78", "a", "A"} < set(actual.state)
    assert_frame_equal(actual, expected, rtol=0, atol=1e-9)
