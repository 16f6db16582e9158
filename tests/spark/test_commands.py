"""Commands on Spark: connection by address, replacement of result views, and error messages."""

import itertools
import math
import socket
import subprocess
import sys

import pytest

import prmdb
from prmdb.scenarios import spark
from prmdb.source.open_source import open_source
from prmdb_sql import build
from prmdb_sql.spark.batched_checks import has_violations
from prmdb_sql.spark.cluster import SparkCluster

MODEL = """
classes:
  Student:
    table: school.student
    attributes:
      smart: {p: 0.4}
      passed: {p: [smart: 1, else: 0.5]}
"""
LOOP_MODEL = """
classes:
  Team:
    sql: SELECT a_id AS id FROM loop_game
    attributes:
      strong: {p: 0.5}
  Game:
    table: loop_game
    references: {a: {to: Team, via: a_id}, b: {to: Team, via: b_id}}
    attributes:
      won: {p: 0.5 + 0.5 * (a.strong::INT - b.strong::INT)}
"""


@pytest.fixture(scope="module")
def model(cluster, tmp_path_factory):
    cluster[0].sql("CREATE SCHEMA school")
    rows = "SELECT id, CASE id % 3 WHEN 0 THEN true WHEN 1 THEN false END AS passed FROM range(3000)"
    cluster[0].sql(f"CREATE TABLE school.student USING parquet AS {rows}")
    (path := tmp_path_factory.mktemp("school") / "school.yaml").write_text(MODEL)
    return path


def test_infer_fetches_no_rows_and_replaces_previous_results(cluster, model, monkeypatch):
    session, address = cluster
    fetched, fetch = [], SparkCluster.fetch_arrow
    monkeypatch.setattr(
        SparkCluster, "fetch_arrow", lambda *arguments: fetched.append(result := fetch(*arguments)) or result
    )
    school = prmdb.open(model, db=address)
    school.infer(forget="Student.passed")
    assert list(school.infer()["rows"]) == [12_000, 3_000, 1]
    assert max(table.num_rows for table in fetched) == 1
    result = session.sql("SELECT smart_true FROM posterior.student WHERE id < 3 ORDER BY id").collect()
    assert [row[0] for row in result] == pytest.approx([0.4 / 0.7, 0, 0.4], abs=1e-12)
    assert session.sql("SHOW TABLES IN posterior_store").where("NOT isTemporary").count() == 2

    assert list(school.status()["status"]) == ["current"]
    session.sql("CREATE VIEW posterior.mine AS SELECT 1 AS one")
    with pytest.raises(prmdb.PrmdbError, match=r"what prmdb did not make there: posterior\.mine"):
        school.infer()


def test_query_command_accepts_address_and_row_filters(cluster, model):
    options = ["--where", "id > 0", "--top", "1", "--format", "csv", "--db", cluster[1]]
    command = [sys.executable, "-m", "prmdb_cli", "query", model, "Student.smart", *options]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (process.returncode, process.stderr) == (0, "")
    rows = [line.split(",") for line in process.stdout.splitlines()[1:]]
    assert [row[:2] for row in rows] == [["Student[3].smart", "false"], ["Student[3].smart", "true"]]
    assert float(rows[1][2]) == pytest.approx(0.4 / 0.7, abs=1e-12)


def test_statements_are_logged(cluster, model, caplog):
    with caplog.at_level("DEBUG", "prmdb"):
        prmdb.open(model, db=cluster[1]).query("Student[1].smart")
    assert any(message.startswith("[Spark ") and "SELECT" in message for message in caplog.messages)


SCENARIOS = (
    "SELECT id AS scenario, 'Student' AS class, id AS key, 'smart' AS attribute, 'true' AS value FROM school.student"
)


@pytest.mark.parametrize(("batch_rows", "count", "pass_count"), [(3_000, 3, 2), (spark.MAX_BATCH_ROWS, 120, 1)])
def test_whatif_handles_mix_of_possible_and_impossible_scenarios(
    batch_rows, count, pass_count, session, model, monkeypatch
):
    plan_calls, plan = [], spark.choose_plan
    monkeypatch.setattr(spark, "choose_plan", lambda *arguments: plan_calls.append(arguments) or plan(*arguments))
    monkeypatch.setattr(spark, "MAX_BATCH_ROWS", batch_rows)
    lines = f"{SCENARIOS} WHERE id BETWEEN 1 AND {count - 1}"
    result = prmdb.open(model, db=session).whatif(lines, "Student[2].passed")
    assert list(result[result.method == "impossible"].scenario) == list(range(1, count, 3))
    assert list(result[result.scenario == 2].delta) == pytest.approx([-0.3, 0.3], abs=1e-12)
    assert not result[result.scenario != 2].delta.any() and len(plan_calls) == pass_count


def test_check_counts_the_rows(session, model):
    assert prmdb.open(model, db=session).check().to_numpy().tolist() == [["Student", 3000, 2, 2000, 4000]]


def test_errors_report_reason_and_leave_no_views(session, model):
    school, views = prmdb.open(model, db=session), session.sql("SHOW TABLES").count()
    for call, reason in [
        (lambda: school.query("Student[3000].smart"), "has no row 3000\n  fix: did you mean"),
        (lambda: school.query("Student.smart", method="sample"), "only exact inference runs"),
        (lambda: school.infer(out=model.with_suffix(".duckdb")), "results stay in Spark"),
        (lambda: school.simulate("SELECT 1"), "needs local access to the rows"),
    ]:
        with pytest.raises(prmdb.PrmdbError, match=reason):
            call()
    assert session.sql("SHOW TABLES").count() == views


def test_loop_is_eliminated_in_spark_with_a_checkpoint_for_each_step(session, tmp_path, monkeypatch):
    (path := tmp_path / "loop.yaml").write_text(LOOP_MODEL)
    games = "SELECT id, id AS a_id, (id + 1) % 3 AS b_id, id < 2 AS won FROM range(3)"
    session.sql(games).createOrReplaceTempView("loop_game")
    checkpoints, checkpoint_query = [], SparkCluster.checkpoint_query
    monkeypatch.setattr(
        SparkCluster, "checkpoint_query", lambda *arguments: checkpoints.append(1) or checkpoint_query(*arguments)
    )
    result = prmdb.open(path, db=session).query("Team.strong", executor="duckdb")
    # The first team beat the second, which beat the third, and the first beat the third.
    weights = {
        strong: math.prod(0.5 + 0.5 * (strong[winner] - strong[loser]) for winner, loser in [(0, 1), (1, 2), (0, 2)])
        for strong in itertools.product([0, 1], repeat=3)
    }
    expected = [sum(weight * strong[team] for strong, weight in weights.items()) for team in range(3)]
    assert result.probability[1::2].tolist() == pytest.approx([total / sum(weights.values()) for total in expected])
    # The rows of Team, and then three steps in each pass.
    assert len(checkpoints) == 1 + 2 * 3


def test_check_reports_invalid_row(session, model, tmp_path):
    (path := tmp_path / "stray.yaml").write_text(MODEL + "      mark: {p: 0.5, observed: (id = 7)::INT * 2}")
    with pytest.raises(prmdb.DataError, match=r"row 7: 2 is not a state of Student\.mark"):
        prmdb.open(path, db=session).check()


@pytest.mark.parametrize(
    ("keys", "is_invalid"),
    [
        ([0, 63, 64, -1, -64, -65, 32, 2**32, 2**63 - 1, -(2**63)], False),
        ([-1, 63, -1], True),
        ([1, "NULL"], True),
    ],
)
def test_integer_key_validation_is_exact(keys, is_invalid, session):
    rows = ", ".join(f"(CAST({key} AS BIGINT))" for key in keys)
    session.sql(f"SELECT * FROM VALUES {rows} AS t(key)").createOrReplaceTempView("numbered")
    with open_source(session, allow_spark=True) as source:
        query = build.select({}, source.get_table("numbered").relation, star=True)
        assert has_violations(source.database, [query], []) == is_invalid


def test_connection_error_redacts_token(model):
    with socket.socket() as unresponsive_socket:
        unresponsive_socket.bind(("127.0.0.1", 0))
        address = f"sc://127.0.0.1:{unresponsive_socket.getsockname()[1]}"
        with pytest.raises(prmdb.PrmdbError, match="does not answer") as raised:
            prmdb.open(model, db=f"{address}/;token=secret").query("Student.smart")
    assert raised.value.place == address and "secret" not in str(raised.value)
