"""A call inside the caller's open transaction sees its uncommitted state, and cannot abort it."""

import duckdb
import pandas as pd
import pytest

import prmdb
from prmdb.source.open_source import open_source
from prmdb_sql import build

TYPED_TABLE = """
    CREATE TABLE typed AS SELECT * EXCLUDE (time_ns, small_enum, medium_enum, large_enum) FROM test_all_types()
"""


@pytest.fixture
def connection():
    with duckdb.connect() as connection:
        connection.execute("""
            CREATE TABLE p (id INT PRIMARY KEY, age TEXT COLLATE nocase); INSERT INTO p VALUES (1, '30');
            CREATE VIEW ages AS SELECT id, age::INT AS age FROM p;
            BEGIN; INSERT INTO p VALUES (2, 'About 40')""")
        yield connection


@pytest.fixture
def open_model(connection, tmp_path):
    def open_model(probability, rows="table: p"):
        path = tmp_path / "model.yaml"
        path.write_text(f'classes:\n  P:\n    {rows}\n    attributes:\n      a: {{p: "{probability}"}}\n')
        return prmdb.open(path, db=connection)

    return open_model


def get_probabilities(model):
    return model.query("P.a").query("state == 'true'").probability.tolist()


def assert_commit_keeps_rows(connection):
    connection.execute("COMMIT")
    assert connection.execute("SELECT id FROM p").fetchall() == [(1,), (2,)]


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.query("P.a"),
        lambda model: model.query("P.a", executor="duckdb"),
        lambda model: model.infer(),
        lambda model: model.simulate("SELECT id FROM p WHERE a", worlds=8),
    ],
)
@pytest.mark.parametrize(
    ("probability", "rows"),
    [
        ("age::INT / 100", "table: p"),
        ("sqrt(age, 1)", "table: p"),
        ("age / 100", "table: ages"),
        ("0.5", "sql: SELECT age::INT AS id FROM p"),
    ],
)
def test_failed_call_leaves_the_transaction_usable(connection, open_model, call, probability, rows):
    with pytest.raises(prmdb.PrmdbError):
        call(open_model(probability, rows))
    assert_commit_keeps_rows(connection)


def test_view_of_a_dropped_table_leaves_the_transaction_usable(connection, open_model):
    connection.execute("CREATE TABLE t (id INT); CREATE VIEW broken AS FROM t; DROP TABLE t")
    with pytest.raises(prmdb.DataError, match="broken"):
        open_model("0.5", "table: broken").check()
    assert_commit_keeps_rows(connection)


def test_uncommitted_and_temporary_objects_are_visible(connection, open_model):
    connection.register("weights", pd.DataFrame({"id": [1, 2], "weight": [1.0, 3.0]}))
    connection.execute("""
        CREATE VIEW v (id, w) AS WITH p AS (FROM main.p), weights AS (FROM weights)
            SELECT p.id, weight FROM p JOIN weights USING (id);
        CREATE TEMP MACRO share(x) AS x / (SELECT 2 * count(*) FROM p)""")
    assert get_probabilities(open_model("share(w)", "table: v")) == pytest.approx([0.25, 0.75])
    assert_commit_keeps_rows(connection)


def test_collations_and_session_settings_apply(connection, open_model):
    connection.execute("SET TimeZone = 'Asia/Tokyo'; CREATE TEMP TABLE t AS FROM p, (SELECT to_timestamp(0) AS moment)")
    assert get_probabilities(open_model("CASE WHEN age = 'about 40' THEN 1 ELSE 0 END")) == [0, 1]
    assert get_probabilities(open_model("hour(moment) / 10", "table: t")) == pytest.approx([0.9, 0.9])


def test_copies_keep_every_type_and_value(connection):
    connection.execute(TYPED_TABLE)
    columns = {name: build.cast(build.column(name), "VARCHAR") for name in connection.table("typed").columns}
    expected = connection.execute(build.render(build.select(columns, build.table("typed")))).fetchall()
    with open_source(connection) as source:
        table = source.get_table("typed")
        assert source.database.get_column_types(build.select({}, table.relation, star=True)) == table.columns
        assert source.database.fetch_rows(build.select(columns, table.relation)) == expected


@pytest.mark.parametrize("live", [False, True])
def test_results_are_part_of_the_transaction(connection, open_model, live):
    model = open_model("id / 10")
    model.infer(live=live)
    assert model.status().status.tolist() == ["live" if live else "current"]
    connection.execute("INSERT INTO p VALUES (3, '')")
    rows = connection.execute("SELECT a_true FROM posterior.p ORDER BY id").fetchall()
    assert [probability for (probability,) in rows] == pytest.approx([0.1, 0.2, 0.3][: 2 + live])
    connection.execute("ROLLBACK")
    assert connection.execute("SELECT table_name FROM duckdb_tables()").fetchall() == [("p",)]


@pytest.mark.parametrize("begin", ["COMMIT; {}; BEGIN", "{}"])
def test_table_macros_read_uncommitted_rows(connection, open_model, begin):
    connection.execute(
        begin.format("""
        CREATE SCHEMA s; CREATE MACRO s.all_rows() AS TABLE FROM p;
        CREATE MACRO rows_above(n) AS TABLE FROM s.all_rows() WHERE id > n;
        CREATE VIEW v AS SELECT id FROM rows_above(1), range(1)""")
    )
    connection.execute("INSERT INTO p VALUES (3, '')")
    assert get_probabilities(open_model("id / 10", "table: v")) == pytest.approx([0.2, 0.3])


@pytest.mark.parametrize("call", ["query_table('p')", "query('FROM p')", "read_table('p')"])
def test_table_named_by_a_value_is_refused(connection, open_model, call):
    connection.execute(f"CREATE MACRO read_table(name) AS TABLE FROM query_table(name); CREATE VIEW v AS FROM {call}")
    with pytest.raises(prmdb.DataError, match="cannot be read inside an open transaction"):
        open_model("0.5", "table: v").check()
    assert_commit_keeps_rows(connection)


def test_live_views_reject_the_numpy_executor(open_model):
    with pytest.raises(prmdb.RefusedError, match="executor='numpy'"):
        open_model("0.5").infer(live=True, executor="numpy")


def test_sample_has_the_names_and_rows_of_the_transaction(connection, open_model, tmp_path):
    connection.execute("DROP VIEW ages")
    model = open_model("id / 10")
    model.infer()
    assert model.sample(tmp_path / "world.duckdb")[["table", "rows"]].to_numpy().tolist() == [["p", 2]]
    assert_commit_keeps_rows(connection)


@pytest.mark.parametrize(
    ("setup", "call"),
    [
        ("", "s.row_count()"),
        ("CREATE MACRO outer_count() AS s.row_count()", "outer_count()"),
        ("CREATE MACRO row_count() AS (SELECT 2 * count(*) FROM p)", "row_count()"),
    ],
)
def test_macro_that_would_read_committed_rows_is_refused(connection, open_model, setup, call):
    connection.execute(f"""
        CREATE SCHEMA s; CREATE MACRO s.row_count() AS (SELECT count(*) FROM main.p); {setup};
        COMMIT; BEGIN; INSERT INTO p VALUES (3, '')""")
    with pytest.raises(prmdb.PrmdbError, match="inside an open transaction"):
        get_probabilities(open_model("n / 10", f"sql: SELECT id, {call} + 0 AS n FROM p"))
    assert connection.execute("SELECT count(*) FROM p").fetchall() == [(3,)]
