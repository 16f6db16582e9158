"""`infer` and `status`, from a model file to views read with a plain DuckDB connection."""

import json
import math
import os
import random
import shutil
import subprocess
import sys
import time

import duckdb
import pandas as pd
import pytest

from prmdb.commands.infer import run_infer as infer
from prmdb.commands.status import run_status
from prmdb.errors import PrmdbError, RefusedError, StaleError
from prmdb.options import InferenceOptions, QueryModifiers
from prmdb.session import open_project

MODEL = """
database: school.duckdb
classes:
  Student:
    table: student
    attributes:
      smart: {p: 0.4}
      passed: {p: CASE WHEN smart THEN 0.9 ELSE 0.4 END}
"""
TABLES = """
    CREATE TABLE student (id INT PRIMARY KEY, passed BOOL); INSERT INTO student VALUES (1, true), (2, NULL);
    CREATE TABLE unread (x INT)
"""
SMART_QUERY = "SELECT id, round(smart_true, 9) FROM posterior.student ORDER BY id"
EXPECTED_ROWS = [(1, 0.6), (2, 0.4)]


@pytest.fixture
def model(tmp_path):
    (directory := tmp_path / "work").mkdir()
    execute_sql(directory / "school.duckdb", TABLES)
    (directory / "model.yaml").write_text(MODEL)
    return directory / "model.yaml"


@pytest.fixture
def db(model):
    return model.with_name("school.duckdb")


def execute_sql(path, text):
    with duckdb.connect(path) as client:
        return client.execute(text).fetchall()


def run_infer(model, db=None, edits=None, options=None, **keywords):
    return infer(open_project(model, db), edits or QueryModifiers(), options or InferenceOptions(), **keywords)


def get_status(model, db=None, **keywords):
    return run_status(open_project(model, db), InferenceOptions(), **keywords).columns["status"][0]


def test_results_are_written_to_source_database(model, db):
    result = run_infer(model)
    assert result.columns == {
        "view": ["posterior.marginals", "posterior.student", "posterior.run"],
        "rows": [8, 2, 1],
        "method": ["exact"] * 3,
    }
    assert "FROM posterior.marginals" in result.notes[-1]
    assert execute_sql(db, SMART_QUERY) == EXPECTED_ROWS
    assert execute_sql(db, "SELECT model, log_evidence FROM posterior.run") == [
        (str(model), pytest.approx(math.log(0.6)))
    ]
    assert get_status(model) == "current"


def test_edits_and_options_are_recorded(model, db):
    run_infer(model, edits=QueryModifiers(given=("Student[2].passed",)), options=InferenceOptions(seed=5))
    [(edits, options)] = execute_sql(db, "SELECT edits, options FROM posterior.run")
    assert (json.loads(edits)["given"], json.loads(options)["seed"]) == (["Student[2].passed"], 5)
    assert "given='Student[2].passed'" in run_status(open_project(model), InferenceOptions()).notes[-1]


def test_out_leaves_the_source_untouched(model, db, tmp_path):
    before = db.read_bytes()
    with duckdb.connect(db, read_only=True):
        run_infer(model, out=tmp_path / "out.duckdb")
    assert db.read_bytes() == before
    assert execute_sql(tmp_path / "out.duckdb", SMART_QUERY) == EXPECTED_ROWS
    assert execute_sql(tmp_path / "out.duckdb", "SELECT tags['storage_version'] FROM duckdb_databases()")[0] == (
        "v1.0.0+",
    )
    assert get_status(model, out=tmp_path / "out.duckdb") == "current"
    with pytest.raises(PrmdbError, match="no stored results"):
        get_status(model)


def test_out_may_name_the_source(model, db):
    run_infer(model, out=db, live=True)
    assert execute_sql(db, SMART_QUERY) == EXPECTED_ROWS


@pytest.mark.parametrize("out", ["missing/out.duckdb", "out.csv", "work/model.yaml"])
def test_invalid_out_is_rejected(model, tmp_path, out):
    with pytest.raises(PrmdbError, match=out):
        run_infer(model, out=tmp_path / out)
    assert model.read_text() == MODEL


def test_files_and_frames_publish_beside_the_model(model):
    (csv := model.with_name("student.csv")).write_text("passed\ntrue\nNA\n")
    run_infer(model, csv)
    rows = execute_sql(model.with_suffix(".duckdb"), "SELECT round(smart_true, 9) FROM posterior.student ORDER BY 1")
    assert rows == [(0.4,), (0.6,)]
    assert get_status(model, csv) == "current"
    csv.write_text("passed\nNA\ntrue\n")
    with pytest.raises(StaleError, match="order"):
        get_status(model, csv)
    frames = {"student": pd.DataFrame({"id": [1, 2], "passed": [True, None]})}
    run_infer(model, frames)
    assert (execute_sql(model.with_suffix(".duckdb"), SMART_QUERY), get_status(model, frames)) == (
        EXPECTED_ROWS,
        "current",
    )


def test_failed_run_creates_no_file(model, tmp_path):
    with pytest.raises(PrmdbError):
        run_infer(model, edits=QueryModifiers(given=("NOT Student[1].passed",)), out=tmp_path / "out.duckdb")
    assert [path.name for path in tmp_path.iterdir()] == ["work"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("INSERT INTO student VALUES (3, NULL)", "rows of student went from 2 to 3"),
        ("UPDATE student SET passed = false WHERE id = 2", "values in student"),
        ("ALTER TABLE student ADD smart BOOL", "columns or keys of student"),
        ("DROP TABLE student", "student is gone"),
        ("DROP VIEW posterior.marginals", "posterior.marginals dropped"),
    ],
)
def test_status_reports_change(model, db, change, message):
    run_infer(model)
    execute_sql(db, "INSERT INTO unread VALUES (1)")
    assert get_status(model) == "current"
    execute_sql(db, change)
    with pytest.raises(StaleError, match=f"stale.*{message}"):
        get_status(model)


def test_copied_and_edited_model_replaces_its_results(model, tmp_path):
    run_infer(model)
    model = shutil.copytree(model.parent, tmp_path / "copy") / model.name
    assert get_status(model) == "current"
    model.write_text(MODEL.replace("Student", "Pupil"))
    with pytest.raises(StaleError, match=r"model\.yaml has changed"):
        get_status(model)
    run_infer(model)
    tables = execute_sql(model.with_name("school.duckdb"), "SELECT table_name FROM information_schema.tables")
    assert sorted(name for (name,) in tables if name in ("student", "pupil")) == ["pupil", "pupil", "student"]


def test_moved_model_replaces_its_results(model, db, tmp_path):
    run_infer(model)
    run_infer(model.rename(tmp_path / model.name), db)
    assert execute_sql(db, "SELECT model FROM posterior.run") == [(str(tmp_path / model.name),)]


def test_results_of_other_model_are_kept(model, db, monkeypatch):
    run_infer(model)
    other_model = shutil.copy(model, model.with_name("other.yaml"))
    run_infer(other_model, schema="other results")
    assert (get_status(model), get_status(other_model, schema="other results")) == ("current", "current")
    monkeypatch.delattr("prmdb.commands.infer.compute_model_posteriors")
    for schema in ("posterior", "POSTERIOR", "posterior_store"):
        with pytest.raises(PrmdbError, match=r"^schema: |`schema`"):
            run_infer(other_model, schema=schema)
    assert execute_sql(db, SMART_QUERY) == EXPECTED_ROWS


@pytest.mark.parametrize(
    "user_object", ["TABLE posterior.mine", "OR REPLACE VIEW posterior.student", "TABLE posterior_store.mine"]
)
def test_user_objects_are_kept(model, db, user_object):
    run_infer(model)
    execute_sql(db, f"CREATE {user_object} AS SELECT 42")
    with pytest.raises(PrmdbError, match=r"^schema: |`schema`"):
        run_infer(model)
    assert execute_sql(db, f"FROM {user_object.split()[-1]}") == [(42,)]


def test_results_are_written_in_caller_transaction(model, db, tmp_path):
    with duckdb.connect(db) as connection:
        connection.begin()
        assert any("commit" in note for note in run_infer(model, connection).notes)
        assert connection.execute(SMART_QUERY).fetchall() == EXPECTED_ROWS
        with pytest.raises(PrmdbError, match="commit or roll back"):
            run_infer(model, connection, out=tmp_path / "out.duckdb")
        connection.rollback()
        run_infer(model, connection, out=tmp_path / "out.duckdb")
        assert connection.execute("SELECT name FROM (SHOW ALL TABLES)").fetchall() == [("student",), ("unread",)]
    with duckdb.connect(db, read_only=True) as connection, pytest.raises(PrmdbError, match="read-only"):
        run_infer(model, connection)


def test_live_views_reflect_table_changes(model, db):
    run_infer(model, live=True)
    execute_sql(db, "UPDATE student SET passed = true; INSERT INTO student VALUES (3, false)")
    assert get_status(model) == "live"
    moved = db.rename(db.with_name("moved.duckdb"))
    assert execute_sql(moved, SMART_QUERY) == [(1, 0.6), (2, 0.6), (3, 0.1)]
    assert execute_sql(moved, "SELECT exp(log_evidence) FROM posterior.run") == [(pytest.approx(0.6 * 0.6 * 0.4),)]


def test_live_views_of_sql_class_read_source_table(model, db):
    model.write_text(MODEL.replace("table: student", "sql: SELECT student.* FROM student"))
    for _ in range(2):
        run_infer(model, live=True)
        assert execute_sql(db, SMART_QUERY) == EXPECTED_ROWS


def test_live_is_rejected_for_other_database_frames_and_temp_tables(model, tmp_path):
    with pytest.raises(RefusedError, match="same database"):
        run_infer(model, out=tmp_path / "out.duckdb", live=True)
    with pytest.raises(RefusedError, match="must be in DuckDB"):
        run_infer(model, {"student": pd.DataFrame({"id": [1]})}, live=True)
    with duckdb.connect() as connection, pytest.raises(RefusedError, match="temporary"):
        run_infer(model, connection.execute("CREATE TEMP TABLE student (id INT)"), live=True)


@pytest.fixture
def isolated_temp_directory(tmp_path, monkeypatch):
    """Redirect TMPDIR to `tmp_path`, because a killed process cannot remove its spill directory."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))


INFER_LOOP_SCRIPT = """
import itertools, sys
from pathlib import Path
from prmdb.commands.infer import run_infer
from prmdb.options import InferenceOptions, QueryModifiers
from prmdb.session import open_project

project, out = open_project(sys.argv[1]), Path(sys.argv[2])
for turn in itertools.count():
    run_infer(project, QueryModifiers(do=(f"Student[2].smart = {turn % 2 == 0}",)), InferenceOptions(), out=out)
    print(flush=True)
"""


@pytest.mark.parametrize("out", ["school.duckdb", "out.duckdb"])
@pytest.mark.usefixtures("isolated_temp_directory")
def test_killed_process_leaves_one_complete_run(model, out):
    out, rng = model.with_name(out), random.Random(0)
    for _ in range(4):
        with subprocess.Popen([sys.executable, "-c", INFER_LOOP_SCRIPT, model, out], stdout=subprocess.PIPE) as child:
            assert child.stdout.readline()
            time.sleep(rng.uniform(0, 0.2))
            child.kill()
        [(edits, smart)] = execute_sql(out, "SELECT edits, smart FROM posterior.run, posterior.student WHERE id = 2")
        assert json.loads(edits)["do"] == [f"Student[2].smart = {smart}"]
        assert execute_sql(out, "SELECT count(*) FROM posterior.marginals") == [(8,)]
        assert get_status(model, out=out) == "current"


KILL_AT_STATEMENT_SCRIPT = """
import os, signal, sys
from pathlib import Path
from prmdb.commands.infer import run_infer
from prmdb.options import InferenceOptions, QueryModifiers
from prmdb.session import open_project
from prmdb_sql import build
from prmdb_sql.database import Database

def run_or_die(self, statement, run=Database.execute):
    if build.render(statement).startswith(sys.argv[3]):
        os.kill(os.getpid(), signal.SIGKILL)
    return run(self, statement)

Database.execute = run_or_die
run_infer(open_project(sys.argv[1]), QueryModifiers(), InferenceOptions(), out=Path(sys.argv[2]))
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize("statement", ["DETACH", "COMMIT"])
@pytest.mark.usefixtures("isolated_temp_directory")
def test_kill_during_file_creation_does_not_block_next_run(model, statement):
    out = model.with_name("out.duckdb")
    assert subprocess.run([sys.executable, "-c", KILL_AT_STATEMENT_SCRIPT, model, out, statement]).returncode == -9
    with pytest.raises(PrmdbError, match="no stored results"):
        get_status(model, out=out)
    run_infer(model, out=out)
    assert execute_sql(out, SMART_QUERY) == EXPECTED_ROWS


def test_computed_attribute_of_a_subclass_with_no_rows_is_null(open_classes, tmp_path):
    model = open_classes("""
    Team: {rows: [{id: 1, size: 3}], attributes: {strong: {p: 0.25}}}
    SmallTeam: {extends: Team, where: size < 3, attributes: {wear: {value: CASE WHEN strong THEN 3 ELSE 1 END}}}
    Player:
      rows: [{id: 1, team_id: 1}]
      references: {team: {to: Team, via: team_id}}
      attributes: {tired: {p: CASE WHEN team.wear > 2 THEN 0.9 ELSE 0.5 END}}
    """)
    model.infer(out=tmp_path / "out.duckdb", executor="numpy")
    with duckdb.connect(tmp_path / "out.duckdb") as connection:
        assert connection.execute("SELECT tired_true FROM posterior.player").fetchall() == [(pytest.approx(0.5),)]
        assert connection.execute("SELECT count(*) FROM posterior.smallteam").fetchall() == [(0,)]
