"""`init --target` leaves out what gives the target away, and keeps what merely predicts it well."""

import numpy as np
import pandas as pd
import pytest

import prmdb

ROW_COUNT = 400


@pytest.fixture
def generator():
    return np.random.default_rng(0)


@pytest.fixture
def accounts(generator):
    balance = generator.normal(size=ROW_COUNT)
    closed = generator.logistic(size=ROW_COUNT) < -2 * balance
    return pd.DataFrame({"id": range(ROW_COUNT), "balance": balance, "closed": closed})


def hide_targets(accounts):
    return accounts.assign(closed=accounts.closed.astype("boolean").mask(accounts.id < 20))


def run_search(tables, target="account.closed", **options):
    """Return the selected parents, and the names of what is left out."""
    summary = prmdb.init(tables, target=target, **options)
    left_out = [note.split()[2] for note in summary.attrs["notes"] if note.startswith("Left out")]
    return summary.parent.tolist(), sorted(left_out)


@pytest.mark.parametrize("has_unlabelled_rows", [False, True])
def test_columns_derived_from_target_are_left_out(accounts, generator, has_unlabelled_rows):
    closed, noise = accounts.closed, generator.random(ROW_COUNT)
    leaks = {
        "copy": closed,
        "recoding": np.where(closed, "gone", "active"),
        "copy_with_errors": closed ^ (accounts.id % 200 == 50),
        "copy_with_noise": 100 * closed + noise,
        "closing_date": pd.to_datetime((noise * 1_000).round(), unit="D").where(closed),
        "exit_survey": pd.Series(noise).where(closed & (noise < 0.4)),
        "refund": closed * generator.lognormal(size=ROW_COUNT),
        "reason": np.where(closed, generator.choice(["price", "moved", "service"], ROW_COUNT), "none"),
    }
    accounts = (hide_targets(accounts) if has_unlabelled_rows else accounts).assign(**leaks)
    assert run_search({"account": accounts}) == (["balance"], sorted(f"account.{name}" for name in leaks))


def test_columns_absent_from_rows_to_predict_are_left_out(accounts, generator):
    calls = pd.Series(generator.poisson(2 + 2 * accounts.closed))
    accounts = hide_targets(accounts).assign(calls=calls.mask(accounts.id < 20), visits=calls * (accounts.id >= 20))
    assert run_search({"account": accounts}) == (["balance"], ["account.calls", "account.visits"])
    assert run_search({"account": accounts}, require="calls") == (["calls", "balance"], ["account.visits"])


def test_row_order_is_not_a_parent(accounts):
    accounts = accounts.sort_values("closed").assign(id=range(ROW_COUNT), line=range(0, 3 * ROW_COUNT, 3))
    assert run_search({"account": accounts}) == (["balance"], ["account.line"])


def test_leaks_in_other_tables_are_left_out_along_every_path(accounts, generator):
    accounts["branch_id"] = accounts.id // 2
    owners = np.repeat(accounts.id, 3).to_numpy()
    tables = {
        "account": accounts,
        "branch": pd.DataFrame({"id": range(ROW_COUNT // 2)}),
        "ledger": pd.DataFrame({"id": [1, 2], "title": ["current", "dormant"]}),
        "closure": pd.DataFrame({"account_id": accounts.id[accounts.closed]}).reset_index(drop=True),
        "payment": pd.DataFrame(
            {
                "account_id": owners,
                "amount": generator.normal(size=len(owners)),
                "account_state": np.where(accounts.closed[owners], "gone", "active"),
                "archived": accounts.closed[owners].to_numpy().astype(int),
                "ledger_id": 1 + accounts.closed[owners].to_numpy(),
            }
        ),
    }
    expected = ["closure", "payment.account_state", "payment.archived", "payment.ledger_id"]
    assert run_search(tables) == (["balance"], expected)


def test_recodings_of_real_target_are_left_out(accounts, generator):
    price = np.exp(accounts.balance + 0.5 * generator.normal(size=ROW_COUNT))
    accounts = accounts.drop(columns="closed").assign(
        price=price, logarithm=np.log(price), band=np.select([price < 0.5, price < 2], ["cheap", "fair"], "dear")
    )
    assert run_search({"account": accounts}, "account.price") == (["balance"], ["account.band", "account.logarithm"])


def test_perfect_column_is_kept_only_if_rows_to_predict_have_it(accounts):
    accounts["closed"] = accounts.balance < 0
    assert run_search({"account": accounts}) == ([], ["account.balance"])
    assert run_search({"account": hide_targets(accounts)}) == (["balance"], [])


def test_column_with_exceptions_and_perfect_reference_are_kept(accounts):
    accounts["closed"] = (accounts.balance < 0) ^ (accounts.id == 0)
    assert run_search({"account": accounts}) == (["balance"], [])
    accounts = accounts.assign(branch_id=accounts.id % 8, closed=accounts.id % 8 < 3)
    assert run_search({"account": accounts, "branch": pd.DataFrame({"id": range(8)})}) == (["branch"], [])


@pytest.mark.parametrize("function", ["mean", "max"])
def test_perfect_aggregate_is_kept(accounts, generator, function):
    payments = pd.DataFrame(
        {"account_id": np.repeat(range(ROW_COUNT), 4), "amount": generator.normal(size=4 * ROW_COUNT)}
    )
    totals = payments.groupby("account_id").amount.agg(function).to_numpy()
    accounts["closed"] = totals < 0 if function == "mean" else totals
    expected = "avg(payment.amount)" if function == "mean" else "max(payment.amount)"
    assert run_search({"account": accounts, "payment": payments}) == ([expected], [])
