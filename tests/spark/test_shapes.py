"""A class from `sql`, composite keys of long text, and a stored table with a parent that may be absent."""

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import prmdb
from scenarios.batches import COLUMNS

MODEL = """
classes:
  Depot:
    sql: SELECT DISTINCT depot AS id FROM van WHERE depot IS NOT NULL
    attributes:
      busy: {p: 0.3}
  Van:
    table: van
    key: [fleet, number]
    references:
      base: {to: Depot, via: depot, fill: none}
    attributes:
      late:
        p: {table: lateness, on: {busy: base.busy, is_old: age > 5}}
"""
NORTH, SOUTH = ("é" + "x" * 300 + suffix for suffix in ("n", "s"))
LATE_PROBABILITIES = {
    (True, True): 1.0,
    (True, False): 0.6,
    (False, True): 0.2,
    (False, False): 0.1,
    (None, True): 0.35,
}


@pytest.fixture
def open_on_both_backends(session, tmp_path):
    """Return a function that adds `extra_vans` to the data and opens the model on Spark and on DuckDB."""
    (path := tmp_path / "vans.yaml").write_text(MODEL)
    stored = [
        (*parent_states, state, p if state else 1 - p)
        for parent_states, p in LATE_PROBABILITIES.items()
        for state in (False, True)
    ]

    def open_models(*extra_vans):
        vans = [(NORTH, 1, NORTH, 9, True), (NORTH, 2, NORTH, 2, None), (SOUTH, 1, SOUTH, 7, False)]
        frames = {
            "van": pd.DataFrame(
                [*vans, *extra_vans], columns=["fleet", "number", "depot", "age", "late"]
            ).convert_dtypes(),
            "lateness": pd.DataFrame(stored, columns=["busy", "is_old", "state", "probability"]).convert_dtypes(),
        }
        import pyarrow

        for name, frame in frames.items():
            session.createDataFrame(pyarrow.Table.from_pandas(frame)).createOrReplaceTempView(name)
        return prmdb.open(path, db=session), prmdb.open(path, db=frames)

    return open_models


def test_set_add_and_remove_match_duckdb(open_on_both_backends, caplog):
    lines = [
        ("older", "set", "Van", f"{NORTH}, 2", "age", "8"),
        ("moved", "set", "Van", f"{NORTH}, 2", "depot", SOUTH),
        ("bought", "add", "Van", f"{SOUTH}, 3", "depot", NORTH),
        ("bought", "add", "Van", f"{SOUTH}, 3", "age", "1"),
        ("sold", "remove", "Van", f"{NORTH}, 1", None, None),
        ("never", "observe", "Depot", SOUTH, "busy", "true"),
    ]
    scenarios = pd.DataFrame(lines, columns=COLUMNS)
    with caplog.at_level("DEBUG", "prmdb.sql"):
        spark_result, duckdb_result = (
            model.whatif(scenarios, ["Van.late", "Depot.busy"])
            for model in open_on_both_backends((SOUTH, 2, None, 6, None))
        )
    # The stored table is joined as a pivot, because Spark's plan grows exponentially with correlated lookups.
    spark_sql = " ".join(message for message in caplog.messages if message.startswith("[Spark "))
    assert "prmdb_sum0" in spark_sql
    assert "AS `mass`" not in spark_sql
    assert set(spark_result.method) == {"exact", "impossible"}
    assert_frame_equal(spark_result, duckdb_result, rtol=0, atol=1e-9)


def test_check_reports_duplicate_key_and_missing_distribution(open_on_both_backends):
    with pytest.raises(prmdb.PrmdbError, match="is repeated, in 2 rows"):
        open_on_both_backends((SOUTH, 1, None, 6, None))[0].check()
    with pytest.raises(prmdb.PrmdbError, match=r"Van\.late gives no distribution"):
        open_on_both_backends((SOUTH, 2, None, 1, None))[0].check()
