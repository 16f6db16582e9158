"""`max_seconds` bounds a whole run. Time passes only when a test advances `run_clock`."""

import threading
from itertools import count

import duckdb
import pandas as pd
import pytest

import prmdb
from prmdb.budget import check_deadline, exclude_from_budget, get_stage_seconds, limit_run
from prmdb.source.open_source import open_source
from prmdb_cli.main import run
from prmdb_sql import build, deadline

ENDLESS_QUERY = "SELECT sum(hash(range)) FROM range(1000000000000000)"
SCENARIOS = pd.DataFrame(
    {"scenario": ["a"], "action": ["do"], "class": ["Item"], "key": ["0"], "attribute": ["level"], "value": ["1"]}
)


def test_each_stage_gets_the_remaining_time_less_a_reserve(run_clock):
    with limit_run(100, None):
        assert get_stage_seconds(600) == 90
        run_clock.now = 70
        with limit_run(100, None):
            assert get_stage_seconds(600) == 20
        run_clock.now = 95
        assert get_stage_seconds(600) == 0
    assert get_stage_seconds(600) == 600


def test_excluded_time_is_not_charged(run_clock):
    with limit_run(100, None):
        with exclude_from_budget(), exclude_from_budget():
            run_clock.now = 1000
        assert get_stage_seconds(600) == 90


def test_numba_compilation_is_not_charged(run_clock):
    from numba import njit
    from numba.core import event

    import prmdb.engines.jit.decorators  # noqa: F401

    class SlowCompiler(event.RecordingListener):
        def on_start(self, _):
            run_clock.now = 1000

    with limit_run(100, None), event.install_listener("numba:compile", SlowCompiler()):
        assert njit(lambda: 1)() == 1
        assert (run_clock.now, get_stage_seconds(600)) == (1000, 90)


def test_exact_work_has_no_deadline_by_default(open_model, run_clock):
    run_clock.tick_seconds = 1000
    assert open_model(3).query("Item[0].up").probability.tolist() == pytest.approx([0.7, 0.3])


@pytest.mark.parametrize("executor", ["numpy", "duckdb"])
def test_exact_elimination_stops_at_the_deadline(open_model, run_clock, executor):
    def expire_in_elimination(stage, fraction):
        run_clock.now += 1000 * (stage == "eliminating")

    with pytest.raises(prmdb.ToleranceError, match=r"50 seconds were not enough.*eliminating") as caught:
        open_model(30).query("Item.hit", max_seconds=50, progress=expire_in_elimination, executor=executor)
    assert "raise max_seconds" in caught.value.fix
    assert run_clock.now == 1000


@pytest.mark.parametrize(
    "call",
    [
        lambda model, path: model.query("Item.hit", max_seconds=5),
        lambda model, path: model.infer(out=path / "out.duckdb", max_seconds=5),
        lambda model, path: model.whatif(SCENARIOS, "Item[0].hit", max_seconds=5),
        lambda model, path: model.simulate("SELECT up FROM item", max_seconds=5),
        lambda model, path: model.sample(path / "out.duckdb", max_seconds=5),
        lambda model, path: model.explain("Item[0].hit", max_seconds=5),
        lambda model, path: model.map("Item[0].hit", max_seconds=5),
        lambda model, path: model.report(path / "out.html", max_seconds=5),
    ],
    ids=["query", "infer", "whatif", "simulate", "sample", "explain", "map", "report"],
)
def test_every_method_observes_the_deadline(open_model, run_clock, tmp_path, call):
    run_clock.tick_seconds = 1
    with pytest.raises(prmdb.ToleranceError, match="5 seconds were not enough"):
        call(open_model(3), tmp_path)


def test_command_observes_the_deadline(create_model, run_clock, capsys):
    run_clock.tick_seconds = 1
    assert run(["query", str(create_model(3)), "Item.hit", "--max-seconds", "5"]) == 1
    assert "5 seconds were not enough" in capsys.readouterr().err


def test_timeout_at_any_point_of_infer_keeps_the_earlier_results(create_model, run_clock, tmp_path):
    """Each run gets more clock readings than the last, until one finishes."""
    path = create_model(2)
    with duckdb.connect(tmp_path / "data.duckdb") as connection:
        model = prmdb.open(path, db=connection)
        model.infer()
        read_state = "SELECT count(*), (SELECT list(t ORDER BY id) FROM posterior.item t) FROM duckdb_tables()"
        expected = connection.execute(read_state).fetchall()
        run_clock.tick_seconds = 1
        for max_seconds in count(1, 53):
            try:
                model.infer(do="Item[0].up = true", max_seconds=max_seconds)
                break
            except prmdb.ToleranceError:
                assert connection.execute(read_state).fetchall() == expected
        assert max_seconds > 100
        assert connection.execute(read_state).fetchall() != expected


@pytest.mark.parametrize("uses_caller_connection", [False, True])
def test_running_statement_is_interrupted(run_clock, monkeypatch, uses_caller_connection):
    def read_clock():
        """The deadline passes when the watchdog thread first reads the clock, so the statement is certain to start."""
        run_clock.now += threading.current_thread() is not threading.main_thread()
        return run_clock.now

    with duckdb.connect() as connection:
        with (
            pytest.raises(prmdb.ToleranceError, match="statement in DuckDB"),
            limit_run(0.01, None),
            open_source(connection if uses_caller_connection else None) as source,
        ):
            monkeypatch.setattr(deadline, "monotonic", read_clock)
            source.database.execute(build.template(f"CREATE TEMP TABLE total AS {ENDLESS_QUERY}"))
        assert connection.execute("SELECT 1").fetchall() == [(1,)]


def test_timeout_keeps_the_callers_transaction(create_model, run_clock, tmp_path):
    path = create_model(3)
    with duckdb.connect(tmp_path / "data.duckdb") as connection:
        connection.execute("BEGIN; INSERT INTO item VALUES (3)")
        run_clock.tick_seconds = 1
        with pytest.raises(prmdb.ToleranceError):
            prmdb.open(path, db=connection).query("Item.hit", max_seconds=30)
        connection.commit()
        assert connection.execute("SELECT count(*) FROM item").fetchall() == [(4,)]


def test_deadline_does_not_outlive_its_run(run_clock):
    with pytest.raises(prmdb.ToleranceError, match="while testing"), limit_run(1, None):
        run_clock.now = 2
        check_deadline("testing")
    assert get_stage_seconds(600) == 600
