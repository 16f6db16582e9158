import duckdb
import numpy as np
import pytest
import yaml
from pytest import approx

ROOMS = """
classes:
  Room: {table: room, attributes: {power: {p: 0.9}, can_print: {value: bool_or(printer.ok)}}}
  Printer:
    table: printer
    references: {room: {to: Room, via: room}}
    attributes:
      ok: {p: [{NOT room.power: 0}, {age < 10: 1 - age / 10}]}
      toner: {states: [low, high], p: {low: 0.5, high: 0.5}}
"""
TABLES = """
CREATE TABLE room (id INT, power BOOLEAN); INSERT INTO room VALUES (1, NULL), (2, NULL);
CREATE TABLE printer (id INT, room INT, age DOUBLE, ok BOOLEAN, toner TEXT);
INSERT INTO printer VALUES (1, 1, 2, true, 'low');
"""
POWER_QUERY = "SELECT power_true FROM posterior.room WHERE id = 2"


@pytest.fixture
def live_connection(open_model, connection):
    open_model(ROOMS, TABLES).infer(live=True)
    return connection


def test_views_reflect_inserts_and_deletes(live_connection):
    live_connection.execute("INSERT INTO printer VALUES (2, 2, 5, false, NULL)")
    assert live_connection.sql(POWER_QUERY).fetchall()[0][0] == approx(0.45 / 0.55)
    live_connection.execute("DELETE FROM printer")
    assert live_connection.sql(POWER_QUERY).fetchall()[0][0] == approx(0.9)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("UPDATE printer SET toner = 'lo'", "lo is not a state of Printer.toner"),
        ("UPDATE room SET power = false WHERE id = 1", "the evidence is impossible"),
        ("UPDATE printer SET room = 9", "points at 9"),
        ("UPDATE printer SET room = NULL", "reference room is NULL"),
        ("INSERT INTO room VALUES (1, NULL)", "1 is repeated"),
        ("UPDATE printer SET age = 15", "Printer.ok gives no distribution"),
    ],
)
def test_invalid_row_fails_only_reads_that_depend_on_it(live_connection, statement, message):
    live_connection.execute(statement)
    failing_queries = [
        "SELECT ok_true FROM posterior.printer WHERE id = 1",
        "SELECT id FROM posterior.printer WHERE ok_true > 2",
        "SELECT count(*) FROM posterior.printer",
        "SELECT log_evidence FROM posterior.run",
    ]
    for query in failing_queries:
        with pytest.raises(duckdb.Error, match=message):
            live_connection.sql(query).fetchall()
    marginal_query = """
        SELECT probability FROM posterior.marginals
        WHERE class = 'Room' AND key = '2' AND attribute = 'power' AND state = 'true'"""
    for query in (POWER_QUERY, marginal_query):
        assert live_connection.sql(query).fetchall() == [(approx(0.9),)]


CAMPUS = """
classes:
  Site: {table: site}
  Course: {table: course, references: {site: {to: Site, via: site_id}}, attributes: {hard: {p: 0.5}}}
  Pupil:
    table: pupil
    attributes: {smart: {p: 0.5}, busy: {p: "CASE WHEN sum(mark.hours) > 5 THEN 0.9 ELSE 0.1 END"}}
  Mark:
    table: mark
    references: {pupil: {to: Pupil, via: pupil_id}, course: {to: Course, via: course_id}}
    attributes:
      passed: {p: [{pupil.smart: "coalesce(course.site.rate, 0.5)"}, {else: 0.2}]}
      dropped: {p: [{course.hard: 0.3}, {else: 0.1}]}
"""
CAMPUS_TABLES = """
CREATE TABLE site (id TEXT COLLATE NOCASE, rate DOUBLE); INSERT INTO site VALUES ('a', 0.8), ('b', 0.7);
CREATE TABLE course (id INT, site_id TEXT, hard INT); INSERT INTO course VALUES (1, 'a', NULL), (2, 'b', NULL);
CREATE TABLE pupil AS FROM (VALUES (1), (2), (3)) t(id);
CREATE TABLE mark (id INT, pupil_id INT, course_id INT, hours INT, passed INT);
INSERT INTO mark VALUES (1, 1, 1, 3, 1), (2, 2, 2, 3, 1), (3, 3, 2, 3, 0);
"""


def find_failed_keys(connection, view, keys):
    failed_keys = []
    for key in keys:
        try:
            connection.execute(f"FROM posterior.{view} WHERE id = {key}").fetchall()
        except duckdb.InvalidInputException:
            failed_keys.append(key)
    return failed_keys


def test_errors_follow_columns_aggregates_and_messages(open_model, connection):
    open_model(CAMPUS, CAMPUS_TABLES).infer(live=True)
    expected_failures = {
        "INSERT INTO site VALUES ('A', 0.1)": [1],
        "UPDATE course SET site_id = 'z' WHERE id = 2": [2, 3],
        "UPDATE course SET hard = 7": [],
        "UPDATE mark SET passed = 7 WHERE id = 2": [2],
        "INSERT INTO mark VALUES (1, 1, 1, 3, NULL)": [1],
    }
    for statement, expected_keys in expected_failures.items():
        connection.execute(
            "CREATE OR REPLACE TEMP TABLE saved AS FROM " + (table := statement.replace("INTO ", "").split()[1])
        )
        connection.execute(statement)
        assert find_failed_keys(connection, "pupil", (1, 2, 3)) == expected_keys, statement
        connection.execute(f"DELETE FROM {table}; INSERT INTO {table} FROM saved")


def test_many_classes_share_one_copy_of_the_plan(open_model, connection):
    classes = {"Unit0": {"table": "unit0", "attributes": {"works": {"p": 0.5}}}}
    tables = "CREATE TABLE unit0 AS FROM (VALUES ('x', NULL::INT), ('y', NULL)) t(id, works);"
    for index in range(1, 9):
        classes[f"Unit{index}"] = {
            "table": f"unit{index}",
            "references": {"above": {"to": "Unit0", "via": "above_id"}},
            "attributes": {"works": {"p": [{"above.works": 0.8}, {"else": 0.2}]}},
        }
        tables += (
            f"CREATE TABLE unit{index} AS FROM (VALUES (1, 'x', NULL::INT), (2, 'y', NULL)) t(id, above_id, works);"
        )
    open_model(yaml.safe_dump({"classes": classes}), tables).infer(live=True)
    plan_copies = "SELECT count(*) FROM duckdb_views() WHERE sql LIKE '%main.unit8%'"
    assert connection.sql(plan_copies).fetchall() == [(3,)]

    connection.execute("UPDATE unit3 SET works = CASE id WHEN 1 THEN 1 ELSE 7 END")
    assert connection.sql("FROM posterior.unit0 WHERE id = 'x'").fetchall() == [("x", True, approx(0.2), approx(0.8))]
    assert connection.sql("SELECT works_true FROM posterior.unit8 WHERE id = 1").fetchall() == [(approx(0.68),)]
    with pytest.raises(duckdb.Error, match="table unit3, row 2: 7 is not a state"):
        connection.sql("FROM posterior.unit8 WHERE id = 2").fetchall()


MANY_STATES = """
    classes:
      Pupil:
        table: pupil
        attributes:
          level: {states: {from: 0, to: 39}, p: {weights: 1 + state}}
          any_top: {value: bool_or(mark.points = 39)}
      Mark:
        table: mark
        references: {pupil: {to: Pupil, via: pupil_id}}
        attributes:
          points:
            states: {from: 0, to: 39}
            p: {weights: CASE WHEN state >= pupil.level THEN 1 + state % 3 ELSE 0 END}
"""


def test_views_with_high_cardinality_parent_and_child(open_model, connection):
    tables = """
        CREATE TABLE pupil AS SELECT 1 AS id;
        CREATE TABLE mark AS FROM (VALUES (1, 1, 30), (2, 1, NULL), (3, 1, NULL)) t(id, pupil_id, points)"""
    open_model(MANY_STATES, tables).infer(live=True)
    connection.execute("UPDATE mark SET points = 20 WHERE id = 2")

    level, points = np.indices((40, 40))
    table = (points >= level) * (1.0 + points % 3)
    table /= table.sum(axis=1, keepdims=True)
    levels = (1 + np.arange(40)) * table[:, 30] * table[:, 20]
    levels /= levels.sum()
    marginals = connection.sql("FROM posterior.marginals").df().groupby(["attribute", "key"]).probability.apply(list)
    assert marginals["level", "1"] == approx(levels, rel=1e-9)
    assert marginals["points", "3"] == approx(levels @ table, rel=1e-9)
    assert marginals["points", "2"] == list(np.arange(40) == 20)
    assert marginals["any_top", "1"][1] == approx(levels @ table[:, 39], rel=1e-9)

    connection.execute("UPDATE mark SET points = 99 WHERE id = 2")
    with pytest.raises(duckdb.Error, match="99 is not a state"):
        connection.sql("FROM posterior.mark").fetchall()


BOXES = """
classes:
  Bulb: {attributes: {works: {p: {table: prior}}}}
  Fuse: {attributes: {works: {p: rate()}}}
  Box:
    table: box
    references: {bulb: {to: Bulb}, fuses: {to: Fuse, count: 2}}
    attributes:
      stored: {p: {table: prior}}
      conditional: {p: {table: cpt, on: {parent: stored}}}
      called: {p: rate()}
      computed: {value: convert_flag(called)}
      lit: {value: bulb.works}
      fused: {value: bool_or(fuses.works)}
"""
BOX_TABLES = """
CREATE TABLE box AS SELECT 1 AS id;
CREATE TABLE prior AS FROM (VALUES (true, 0.3), (false, 0.7)) AS v(state, probability);
CREATE TABLE cpt AS SELECT *, 0.5 AS probability
    FROM (VALUES (true), (false)) a(parent), (VALUES (true), (false)) b(state);
CREATE MACRO rate() AS 0.25; CREATE MACRO convert_flag(x) AS x;
"""


def test_views_follow_stored_cpts_and_macros_that_read_no_column(open_model, connection):
    open_model(BOXES, BOX_TABLES).infer(live=True)
    connection.execute("""
        UPDATE prior SET probability = 1 - probability;
        UPDATE cpt SET probability = CASE WHEN state THEN 0.9 ELSE 0.1 END WHERE parent;
        CREATE OR REPLACE MACRO rate() AS 0.6; CREATE OR REPLACE MACRO convert_flag(x) AS NOT x""")
    query = "SELECT attribute, probability FROM posterior.marginals WHERE state = 'true'"
    expected = {"stored": 0.7, "conditional": 0.78, "called": 0.6, "computed": 0.4, "lit": 0.7, "fused": 0.84}
    assert dict(connection.sql(query).fetchall()) == approx(expected)
    for probability in (0.9, 0):
        connection.execute("UPDATE prior SET probability = ?", [probability])
        with pytest.raises(duckdb.Error, match="gives no distribution"):
            connection.sql("SELECT stored_true FROM posterior.box").fetchall()


def test_view_of_large_stored_cpt_equals_closed_form(open_model, connection):
    model = """
    classes:
      Pair:
        table: pair
        attributes:
          x: {states: {from: 0, to: 19}, p: {weights: 1}}
          y: {states: {from: 0, to: 29}, p: {table: cpt, on: {cell: x}}}
    """
    tables = """
    CREATE TABLE pair AS SELECT 1 AS id, 4 AS y;
    CREATE TABLE cpt AS SELECT x.range AS cell, y.range AS state, 1 / 30 AS probability FROM range(20) x, range(30) y"""
    open_model(model, tables).infer(live=True)
    connection.execute("UPDATE cpt SET probability = (1 + (state = cell + 1)::INT) / 31")
    assert connection.sql("SELECT x_3, x_4 FROM posterior.pair").fetchall() == [approx((2 / 21, 1 / 21))]
