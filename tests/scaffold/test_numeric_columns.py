"""Without a target, `init` uses numbers and dates as parents, models numeric gaps, and detects a frequency column."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import prmdb
from prmdb.model.loader import load_model


def init_model(tables):
    """Return the classes of the model that `init` writes for `tables`, and its notes."""
    notes = prmdb.init(tables).attrs["notes"]
    return load_model(Path("model.yaml")).classes, "\n".join(notes)


def fit_model(tables):
    prmdb.open("model.yaml", db=tables).learn("fitted.yaml")
    return prmdb.open("fitted.yaml", db=tables)


def get_terms(spec, attribute):
    return set(spec.attributes[attribute].regression.variables)


def generate_loans(row_count=400):
    """`late` follows `debt` and the borrower's `joined`, and is unknown on the first 20 rows."""
    rng = np.random.default_rng(0)
    days = rng.integers(1000, size=100)
    borrower = pd.DataFrame({"id": range(100), "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")})
    loan = pd.DataFrame({"borrower_id": rng.integers(100, size=row_count), "debt": rng.normal(size=row_count)})
    loan["noise"] = rng.normal(size=row_count)
    probabilities = 1 / (1 + np.exp(-2 * loan.debt - (days[loan.borrower_id] - 500) / 200))
    loan["late"] = (rng.random(row_count) < probabilities).astype("boolean").mask(loan.index < 20)
    return {"borrower": borrower, "loan": loan}, probabilities[:20]


@pytest.mark.parametrize("has_gaps", [False, True])
def test_numbers_and_dates_become_parents(has_gaps):
    tables, expected = generate_loans()
    if has_gaps:
        tables["loan"].loc[390:, "debt"] = None
    classes, _ = init_model(tables)
    assert get_terms(classes["loan"], "late") == {"debt_stored" if has_gaps else "debt", "borrower.joined"}
    answer = fit_model(tables).query("Loan.late", where="late IS NULL", summary=True)
    assert set(answer.method) == {"exact"}
    assert np.abs(answer["mean"] - expected).mean() < 0.08


def test_large_model_selects_terms_by_quantiles(monkeypatch):
    monkeypatch.setattr("prmdb.scaffold.parents._MAX_CROSS_VALIDATED_ATTRIBUTES", 0)
    assert get_terms(init_model(generate_loans()[0])[0]["loan"], "late") == {"debt", "borrower.joined"}


def test_numeric_column_with_gaps_becomes_real():
    rng = np.random.default_rng(0)
    flat = pd.DataFrame({"id": range(300), "area": rng.uniform(30, 130, 300), "garden": rng.random(300) < 0.5})
    expected = 10 * flat.area + 200 * flat.garden
    flat["rent"] = (expected + rng.normal(0, 20, 300)).mask(flat.id < 5)
    flat["zip"] = pd.Series(rng.integers(10**5, size=300)).mask(flat.id < 5)
    flat["ratio"] = pd.Series([np.inf, None, *rng.random(298)], dtype=float)
    tables = {"flat": flat}
    classes, _ = init_model(tables)
    assert list(classes["flat"].attributes) == ["garden", "rent"]
    assert get_terms(classes["flat"], "rent") == {"area", "garden"}
    unfitted = prmdb.open("model.yaml", db=tables).query("Flat[0].rent")
    assert (unfitted["mean"][0], unfitted.sd[0]) == pytest.approx((flat.rent.mean(), flat.rent.std()), abs=1)
    answer = fit_model(tables).query("Flat.rent", where="rent IS NULL")
    assert answer["mean"].tolist() == pytest.approx(expected[:5].tolist(), abs=20)
    assert answer.sd.tolist() == pytest.approx([20] * 5, abs=3)


def test_column_that_an_inverse_shadows_is_no_parent(create_database):
    db = create_database("""
        CREATE TABLE film (id INT PRIMARY KEY, review DOUBLE, "run time" DOUBLE, hit BOOLEAN, double_time DOUBLE);
        CREATE TABLE review (id INT PRIMARY KEY, film_id INT REFERENCES film);
        INSERT INTO film SELECT range, range, range + sin(range), range > 50, 2 * nullif(range, 7) FROM range(100);
    """)
    assert get_terms(init_model(db)[0]["film"], "hit") == {'"run time"'}
    assert fit_model(db).query("Film[7].double_time")["mean"][0] == pytest.approx(14, abs=4)


COUNTS = {"smoker": ["no", "no", "yes", "yes"], "ill": ["no", "yes", "no", "yes"], "n": [950, 50, 300, 100]}


def test_counts_of_a_contingency_table_are_frequencies():
    tables = {"survey": pd.DataFrame(COUNTS)}
    assert "survey.n is read as the number of alike rows" in init_model(tables)[1]
    assert '{"no": 1250, "yes": 150}' in Path("model.yaml").read_text()
    answer = fit_model(tables).query("Survey[3].ill", forget="Survey[3].ill")
    assert answer.probability.tolist() == pytest.approx([0.75, 0.25], abs=0.002)


@pytest.mark.parametrize(
    "columns",
    [
        pytest.param({"smoker": COUNTS["smoker"], "ill": COUNTS["ill"], "quantity": COUNTS["n"]}, id="name"),
        pytest.param({"order_id": [1, 1, 2, 2], "product_id": [1, 2, 1, 2], "count": [3, 1, 2, 5]}, id="order lines"),
        pytest.param(COUNTS | {"ill": ["no", "no", "no", "yes"]}, id="repeated combination"),
        pytest.param(COUNTS | {"mean_age": [40.5, 61.2, 38.1, 55.0]}, id="other measurement"),
        pytest.param(COUNTS | {"n": [9.5, 5, 3, 1]}, id="fraction"),
        pytest.param(COUNTS | {"n": [9, -5, 3, 1]}, id="negative"),
    ],
)
def test_other_counts_are_not_frequencies(columns):
    assert init_model({"survey": pd.DataFrame(columns)})[0]["survey"].frequency is None
