"""Inference over SQLite's dynamic types and collations, and over the real Chinook file."""

import shutil
import sqlite3
from contextlib import closing

import duckdb
import pytest

import prmdb
from prmdb.errors import DataError
from sql.test_sqlite import CHINOOK


def select_value(path, query):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute(query).fetchone()[0]


def test_empty_text_in_integer_column_is_null(sqlite, model, tmp_path):
    sqlite.sql(
        "CREATE TABLE p (id INTEGER PRIMARY KEY, age INT NOT NULL); INSERT INTO p VALUES (1, 9), (2, ''), (3, 100)"
    )
    model.write_text("classes: {P: {table: p}}")
    loaded_model = prmdb.open(model, db=sqlite.db)
    assert loaded_model.query("max(P.age)", "min(P.age)", "count(P.age)").state.tolist() == ["100", "9", "2"]
    assert loaded_model.sample(tmp_path / "world.duckdb").rows.tolist() == [3]


@pytest.mark.parametrize("declared", ["INTEGER", "REAL", ""])
def test_numbers_mixed_with_text_are_refused_when_read(sqlite, model, declared):
    sqlite.sql(
        f"CREATE TABLE p (id INT PRIMARY KEY, age {declared}); INSERT INTO p VALUES (1, 9), (2, '?'), ('x', 100)"
    )
    model.write_text("classes: {P: {table: p, attributes: {u: {p: 0.25}}}}")
    loaded_model = prmdb.open(model, db=sqlite.db)
    assert loaded_model.query("P[x].u").probability.tolist() == pytest.approx([0.75, 0.25])
    with pytest.raises(DataError, match=r"column age mixes numbers with text such as '\?'"):
        loaded_model.query("max(P.age)")


@pytest.mark.parametrize("table", ["p", "p_view"])
@pytest.mark.parametrize("collation", ["BINARY", "NOCASE", "RTRIM"])
def test_text_compares_by_its_collation(sqlite, model, collation, table):
    sqlite.sql(f"""
        CREATE TABLE p (id INTEGER PRIMARY KEY, name TEXT COLLATE {collation}); CREATE VIEW p_view AS SELECT * FROM p;
        INSERT INTO p (name) VALUES ('ann'), ('Ann'), ('ANN'), ('ann '), ('Bob')
    """)
    model.write_text(f"classes: {{P: {{table: {table}, attributes: {{copy: {{value: name}}}}}}}}")
    loaded_model = prmdb.open(model, db=sqlite.db)
    for condition in ("= 'ann'", "< 'b'"):
        expected = select_value(sqlite.db, f"SELECT count(*) FROM {table} WHERE name {condition}")
        actual = loaded_model.query(f"count_if(P.name {condition})", f"count_if(P.copy {condition})")
        assert actual.state.tolist() == [str(expected)] * 2


def test_application_defined_collation_is_read_as_binary(sqlite, model):
    with closing(sqlite3.connect(sqlite.db)) as connection:
        connection.create_collation("LOCALIZED", lambda first, second: 0)
        connection.executescript("CREATE TABLE p (name TEXT COLLATE LOCALIZED); INSERT INTO p VALUES ('a'), ('A')")
    model.write_text("classes: {P: {table: p}}")
    assert prmdb.open(model, db=sqlite.db).query("count_if(P.name = 'a')").state.tolist() == ["1"]


@pytest.mark.parametrize("executor", ["numpy", "duckdb"])
def test_foreign_key_to_nocase_key(sqlite, model, tmp_path, executor):
    sqlite.sql("""
        PRAGMA foreign_keys = ON;
        CREATE TABLE student (id TEXT COLLATE NOCASE PRIMARY KEY);
        CREATE TABLE exam (id INTEGER PRIMARY KEY, student_id TEXT REFERENCES student, passed BOOLEAN);
        INSERT INTO student VALUES ('Ann'); INSERT INTO exam VALUES (1, 'ann', true), (2, 'ANN', true)
    """)
    loaded_model = prmdb.open(model, db=sqlite.db)
    expected = 0.4 * 0.9**2 / (0.4 * 0.9**2 + 0.6 * 0.4**2)
    assert loaded_model.query("Student.smart", executor=executor).probability.tolist() == pytest.approx(
        [1 - expected, expected]
    )
    assert loaded_model.sample(tmp_path / "world.duckdb").rows.tolist() == [2, 1]


@pytest.mark.skipif(not CHINOOK.exists(), reason="the Chinook file is absent")
def test_init_learn_infer_and_query_on_chinook(run_command, tmp_path):
    shutil.copyfile(CHINOOK, source := tmp_path / "chinook.sqlite")
    for arguments in (
        ["init", "--db", source, "--out", "first.yaml"],
        ["learn", "first.yaml", "--out", "fitted.yaml"],
        ["infer", "fitted.yaml", "--out", "results.duckdb"],
    ):
        code, output = run_command(*arguments)
        assert code == 0, output
    with duckdb.connect(tmp_path / "results.duckdb", read_only=True) as results:
        totals = "SELECT sum(probability) FROM posterior.marginals GROUP BY class, key, attribute"
        assert results.execute(
            f"SELECT min(total), max(total) FROM ({totals}) AS t(total)"
        ).fetchone() == pytest.approx((1, 1))
    code, output = run_command("query", "fitted.yaml", "max(Invoice.Total)", "--format", "csv")
    assert code == 0, output
    assert f"max(Invoice.Total),{select_value(source, 'SELECT max(Total) FROM Invoice')},1.0" in output
    assert source.read_bytes() == CHINOOK.read_bytes()
