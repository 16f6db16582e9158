"""`memory_limit` bounds a whole run, or the run is refused before it allocates."""

import subprocess
import sys

import duckdb
import pytest

import prmdb
from prmdb import budget
from prmdb.source.open_source import open_source
from prmdb_sql import build
from prmdb_sql.connect import attach_database
from prmdb_sql.errors import OutOfMemoryError
from prmdb_sql.memory_limits import parse_memory_limit
from prmdb_sql.publish import DuckdbPublisher
from prmdb_sql.results import replace_table

MEGABYTE = 10**6
# The interpreter with DuckDB, NumPy and sqlglot, and the allowance for libraries that are imported later.
UNCHARGED_BYTES = 220 * MEGABYTE
MEASURE_COMMAND = """
import re, sys
from pathlib import Path
from prmdb_cli.main import run
run(sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""


@pytest.fixture
def resident_memory(monkeypatch):
    """A fake measurement of the process, which changes only when a test sets `bytes`."""
    memory = {"bytes": 5000 * MEGABYTE}
    monkeypatch.setattr(budget, "_get_resident_bytes", lambda: memory["bytes"])
    return memory


def test_available_memory_counts_only_what_the_run_added(resident_memory):
    with budget.limit_run(None, "500MB"):
        assert budget.get_available_memory() == 500 * MEGABYTE
        resident_memory["bytes"] += 400 * MEGABYTE
        with budget.exclude_from_budget():
            resident_memory["bytes"] += 900 * MEGABYTE
        assert budget.get_available_memory() == 200 * MEGABYTE
        with pytest.raises(prmdb.RefusedError, match=r"a table would take about 201 MB .* leaves 200 MB"):
            budget.require_memory(201 * MEGABYTE, "here", "a table")


def get_database_megabytes(database):
    ((setting,),) = database.fetch_rows(build.template("SELECT current_setting('memory_limit')"))
    return parse_memory_limit(setting) / MEGABYTE


def test_duckdb_memory_limit_excludes_array_memory_and_headroom(resident_memory):
    with budget.limit_run(None, "1GB"), open_source(None, memory_limit="1GB") as source:
        assert get_database_megabytes(source.database) == pytest.approx(550, abs=5)
        for reserved_megabytes, expected in [(250, 300), (600, 200), (850, 150), (0, 550)]:
            budget.rebalance_database_memory(source.database, reserved_megabytes * MEGABYTE)
            assert get_database_megabytes(source.database) == pytest.approx(expected, abs=5)
        budget.release_database_memory(source.database)
        assert get_database_megabytes(source.database) == pytest.approx(100, abs=5)


# A list cannot spill, so this takes over 8 MB.
LIST_QUERY = build.template("SELECT len(list(range)) AS size FROM range(1000000)")


@pytest.mark.parametrize("is_transaction", [False, True])
def test_work_that_cannot_spill_takes_the_headroom(is_transaction):
    with open_source(None, threads=1) as source:
        (database := source.database).limit_memory(4 * MEGABYTE, 500 * MEGABYTE)
        if is_transaction:
            replace_table(database, table := build.table("sizes", "main", "memory"), LIST_QUERY)
        query = build.select({}, table, star=True) if is_transaction else LIST_QUERY
        assert database.fetch_rows(query) == [(1_000_000,)]
        assert 8 < get_database_megabytes(database) < 100


def test_work_that_exceeds_the_headroom_is_an_error():
    with open_source(None, threads=1) as source:
        source.database.limit_memory(4 * MEGABYTE, 7 * MEGABYTE)
        with pytest.raises(OutOfMemoryError):
            source.database.fetch_rows(LIST_QUERY)
        assert get_database_megabytes(source.database) == pytest.approx(7, abs=0.2)


def test_commit_that_runs_out_of_memory_takes_the_headroom(tmp_path):
    # The rows fit in the limit, but not together with the copy that the commit makes.
    columns = ", ".join(f"sin(range + {index}) AS c{index}" for index in range(5))
    table, rows = build.table("sines", "main", "results"), build.template(f"SELECT {columns} FROM range(50000)")
    with open_source(None, threads=1) as source:
        attach_database(database := source.database, tmp_path / "results.duckdb", "results", write=True)
        database.limit_memory(4 * MEGABYTE, 500 * MEGABYTE)
        replace_table(database, table, rows)
        assert get_database_megabytes(database) > 5
    with duckdb.connect(tmp_path / "results.duckdb") as connection:
        assert connection.execute("SELECT count(*) FROM sines").fetchall() == [(50_000,)]


def test_stream_that_runs_out_of_memory_raises_the_memory_error():
    query = build.template("SELECT len(list_sort(range(if(range = 900000, 3000000, 1)))) FROM range(1000000)")
    with open_source(None, threads=1) as source:
        source.database.limit_memory(4 * MEGABYTE, 4 * MEGABYTE)
        next(batches := source.database.fetch_batches(query, 10_000))
        with pytest.raises(OutOfMemoryError, match="memory_limit"):
            list(batches)


def test_publishing_restarts_after_running_out_of_memory(open_model, tmp_path, monkeypatch):
    create_views, attempts = DuckdbPublisher._create_views, []

    def fail_once(publisher, queries):
        attempts.append(get_database_megabytes(publisher.database))
        if len(attempts) == 1:
            raise OutOfMemoryError("DuckDB", "out of memory", "")
        return create_views(publisher, queries)

    monkeypatch.setattr(DuckdbPublisher, "_create_views", fail_once)
    open_model(3).infer(out=tmp_path / "out.duckdb", memory_limit="1GB")
    assert attempts[0] < attempts[1] <= 1000
    with duckdb.connect(tmp_path / "out.duckdb") as connection:
        assert connection.execute("SELECT count(*) FROM posterior.item").fetchall() == [(3,)]


@pytest.mark.parametrize(
    ("sizes", "expression", "keywords", "cause"),
    [
        ((1000, 1000), "Owner[0].pleased", {}, "1,000,000 candidates for item"),
        ((300, 300), "Owner[0].pleased", {}, "90,000 rows of candidates for item"),
        ((1000,), "median(Item.level)", {"method": "exact"}, r"cells of the factors of median\(Item.level\)"),
        ((200,), "mode(Item.level)", {"method": "exact"}, "possible values|cells of the factors of mode"),
        ((5000,), "Item.hit", {"executor": "numpy"}, "250,000 cells in the tables of Item.hit"),
        ((100_000,), "Item.level", {}, "500,000 probabilities of Item.level"),
    ],
)
def test_refusal_names_the_cause_and_the_fix(open_model, resident_memory, sizes, expression, keywords, cause):
    with pytest.raises(prmdb.RefusedError, match=cause) as caught:
        open_model(*sizes).query(expression, memory_limit="30MB", **keywords)
    assert "raise memory_limit" in caught.value.fix


def test_large_tables_fall_back_to_hierarchical_plan(open_model, resident_memory):
    model = open_model(20_000)
    with pytest.raises(prmdb.RefusedError, match=r"tables of Item\.hit"):
        model.query("Item.hit", memory_limit="100MB", executor="numpy")
    expected = model.query("Item.hit", executor="numpy").probability.tolist()
    assert model.query("Item.hit", memory_limit="100MB").probability.tolist() == pytest.approx(expected)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(
    ("sizes", "expression"),
    [((1500, 1500), "Owner[0].pleased"), ((1000,), "median(Item.level)"), ((400_000,), "count_if(Item.up)")],
)
def test_peak_resident_memory_is_within_the_limit(create_model, sizes, expression):
    arguments = ["query", create_model(*sizes), expression, "--method", "exact", "--memory-limit", "200MB"]
    process = subprocess.run([sys.executable, "-c", MEASURE_COMMAND, *arguments], capture_output=True, text=True)
    assert "raise --memory-limit" in process.stderr
    assert int(process.stdout) * 1024 < 200 * MEGABYTE + UNCHARGED_BYTES


def test_sampler_is_refused_before_it_lays_out_a_large_block(open_model, resident_memory, set_tuning):
    set_tuning(max_rejection_observations=0)
    with pytest.raises(prmdb.RefusedError, match="cells of its blocks"):
        open_model(3000).query(
            "Item[0].level", given="sum(least(Item.level, 3)) = 8200", method="sample", memory_limit="100MB"
        )


def test_memory_limit_too_small_to_attach_names_the_limit(tmp_path):
    duckdb.connect(tmp_path / "a.duckdb").execute("CREATE TABLE t AS SELECT 1 AS id").close()
    (tmp_path / "m.yaml").write_text("database: a.duckdb\nclasses: {T: {table: t, attributes: {x: {p: 0.5}}}}")
    with pytest.raises(prmdb.DatabaseError) as raised:
        prmdb.open(tmp_path / "m.yaml").query("T.x", memory_limit="1B")
    assert "memory_limit" in raised.value.fix
