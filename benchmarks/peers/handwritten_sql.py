"""A practical lower bound on time: all marginals from handwritten, model-specific SQL that does not validate
the data.
"""

from collections.abc import Callable
from typing import Any

import duckdb
import numpy as np
import sqlglot

from benchmarks.clock import Clock
from benchmarks.oracles.printers import CAN_PRINT, COMPUTER_OK, PRINTER_OK, PRINTS
from benchmarks.peers.storage import read_columns
from benchmarks.workload import Answers, Job

GRADES = """
    CREATE TEMP VIEW seen AS SELECT *,
        CASE grade WHEN 'A' THEN 7e-1 WHEN 'B' THEN 25e-2 WHEN 'C' THEN 5e-2 ELSE 1 END AS yes,
        CASE grade WHEN 'A' THEN 1e-1 WHEN 'B' THEN 4e-1 WHEN 'C' THEN 5e-1 ELSE 1 END AS no,
        0.85 * yes + 0.15 * no AS if_smart, 0.3 * yes + 0.7 * no AS if_not FROM registration;
    CREATE OR REPLACE TABLE by_hand.student AS
        SELECT student_id AS id, 1 / (1 + 1.5 * exp(sum(ln(if_not / if_smart)))) AS smart FROM seen GROUP BY 1;
    CREATE OR REPLACE TABLE by_hand.registration AS
        SELECT seen.id, yes * (smart * 0.85 / if_smart + (1 - smart) * 0.3 / if_not) AS understands,
            coalesce((grade = 'A')::DOUBLE, 0.1 + 0.6 * understands) AS a,
            coalesce((grade = 'B')::DOUBLE, 0.4 - 0.15 * understands) AS b
        FROM seen JOIN by_hand.student s ON s.id = student_id"""


def infer_grades(job: Job, clock: Clock) -> Answers:
    _time_statements(job, clock, GRADES, {})
    students = read_columns(job.db, "SELECT smart FROM by_hand.student ORDER BY id")
    rows = read_columns(job.db, "SELECT understands, 1 - a - b AS c, b, a FROM by_hand.registration ORDER BY id")
    return Answers(
        {
            "Student.smart": students["smart"],
            "Registration.understands": rows["understands"],
            "Registration.grade": np.column_stack([rows["c"], rows["b"], rows["a"]]),
        }
    )


def infer_printers(job: Job, clock: Clock, memory_limit: str) -> Answers:
    _time_statements(job, clock, _build_printers_sql(), {"memory_limit": memory_limit})
    queries = {
        "Power": "SELECT live FROM by_hand.power",
        "Printer": "SELECT ok FROM by_hand.printer ORDER BY id",
        "Computer": "SELECT ok, has_printer, can_print FROM by_hand.computer ORDER BY id",
    }
    return Answers(
        {
            f"{owner}.{attribute}": column
            for owner, query in queries.items()
            for attribute, column in read_columns(job.db, query).items()
        }
    )


def infer_printers_on_spark(session: Any, schema: str) -> None:
    session.sql(f"CREATE SCHEMA {schema}")
    for statement in filter(
        None, sqlglot.parse(_build_printers_sql().replace("by_hand.", f"{schema}."), dialect="duckdb")
    ):
        frame, name = session.sql(statement.expression.sql("spark")), statement.this.sql("spark")
        if statement.find(sqlglot.exp.TemporaryProperty):
            frame.localCheckpoint().createOrReplaceTempView(name)
        else:
            frame.write.saveAsTable(name)


def _time_statements(job: Job, clock: Clock, statements: str, config: dict[str, Any]) -> None:
    with clock.measure_run(), duckdb.connect(job.db, config=config) as connection:
        connection.execute("CREATE SCHEMA by_hand")
        connection.execute(statements)


def _build_printers_sql() -> str:
    """Return the SQL. In column names such as `j01`, the digits are the states of the power and of `has_printer`."""
    printer, ok, can, prints = PRINTER_OK, COMPUTER_OK, CAN_PRINT, PRINTS
    cells = [(w, e) for w in (0, 1) for e in (0, 1)]

    def join_terms(term: Callable[[int, int], str], separator: str = ", ") -> str:
        return separator.join(term(w, e) for w, e in cells)

    def format_any_printer(w: int) -> str:
        return f"(1 - pow({1 - printer[w]:e}, n))"

    def format_joint(w: int, e: int) -> str:
        prior = format_any_printer(w) if e else f"(1 - {format_any_printer(w)})"
        return f"{prior} * pow({prints[w, e]:.17e}, yes) * pow({1 - prints[w, e]:.17e}, no) AS j{w}{e}"

    return f"""
    CREATE TEMP TABLE up AS SELECT room_id, n, {join_terms(format_joint)}
        FROM (SELECT room_id, count(*) AS n FROM printer GROUP BY 1)
        JOIN (SELECT room_id, count(*) FILTER (can_print) AS yes, count(*) FILTER (NOT can_print) AS no
              FROM computer GROUP BY 1) USING (room_id);
    CREATE OR REPLACE TABLE by_hand.power AS
        SELECT 1 / (1 + exp(sum(ln((j00 + j01) / (j10 + j11)))) / 99) AS live FROM up;
    CREATE TEMP TABLE down AS SELECT room_id,
        {join_terms(lambda w, e: f"{'live' if w else '(1 - live)'} * j{w}{e} / (j{w}0 + j{w}1) AS p{w}{e}")},
        p01 * {printer[0]} / {format_any_printer(0)} + p11 * {printer[1]} / {format_any_printer(1)} AS printer_ok,
        p01 + p11 AS has_printer,
        {join_terms(lambda w, e: f"p{w}{e} * {prints[w, e]:.17e}", " + ")} AS prints,
        {join_terms(lambda w, e: f"p{w}{e} * {ok[w]}", " + ")} AS ok,
        {join_terms(lambda w, e: f"p{w}{e} * {ok[w] * can[1][e] / prints[w, e]:.17e}", " + ")} AS ok_if_yes,
        {join_terms(lambda w, e: f"p{w}{e} * {ok[w] * (1 - can[1][e]) / (1 - prints[w, e]):.17e}", " + ")} AS ok_if_no
        FROM up, by_hand.power;
    CREATE OR REPLACE TABLE by_hand.printer AS SELECT id, printer_ok AS ok FROM printer JOIN down USING (room_id);
    CREATE OR REPLACE TABLE by_hand.computer AS
        SELECT id, CASE can_print WHEN true THEN ok_if_yes WHEN false THEN ok_if_no ELSE ok END AS ok,
            has_printer, coalesce(can_print::DOUBLE, prints) AS can_print
        FROM computer JOIN down USING (room_id)"""
