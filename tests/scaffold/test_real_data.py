"""`init`, `learn` and the query that `init` suggests run unedited on public data and on PostgreSQL."""

import shlex
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import prmdb
from fixtures.school import TABLES

DATA = Path(__file__).parents[3] / "shared" / "data"
CHINOOK = DATA / "chinook" / "Chinook_Sqlite.sqlite"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the public data is not beside the project")


@pytest.fixture
def fit_model(run_command):
    def init_and_learn(db):
        exit_code, output = run_command("init", "--db", db)
        assert exit_code == 0, output
        for line in output.partition("Next:\n")[2].splitlines():
            exit_code, step_output = run_command(*shlex.split(line)[1:])
            assert exit_code == 0, step_output
        return prmdb.open("fitted.yaml")

    return init_and_learn


def predict_probability(model, variable, state):
    return model.query(variable, forget=variable).set_index("state").probability[state]


@needs_data
def test_verbal_aggression(fit_model):
    assert predict_probability(fit_model(DATA / "student_item" / "VerbAgg.csv"), "VerbAgg[3].r2", "Y") > 0.99


@needs_data
def test_international_results(fit_model):
    assert predict_probability(fit_model(DATA / "international"), "Results[1].neutral", "true") == pytest.approx(
        0.27, abs=0.1
    )


@needs_data
def test_chinook(fit_model):
    assert predict_probability(fit_model(CHINOOK), "InvoiceLine[1].UnitPrice", "0.99") > 0.99


@needs_data
def test_chinook_in_postgresql_with_no_keys(fit_model, postgres):
    with closing(sqlite3.connect(f"{CHINOOK.as_uri()}?mode=ro", uri=True)) as chinook:
        script = []
        for (table,) in chinook.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            columns = chinook.execute(f"PRAGMA table_info({table})").fetchall()
            types = (
                f'"{column[1]}" {column[2].replace("NVAR", "VAR").replace("DATETIME", "TIMESTAMP")}'
                for column in columns
            )
            row = " || ',' || ".join(f"quote({column[1]})" for column in columns)
            (rows,) = chinook.execute(f"SELECT group_concat('(' || {row} || ')') FROM {table}").fetchone()
            script.append(f'CREATE TABLE "{table}" ({", ".join(types)}); INSERT INTO "{table}" VALUES {rows};')
    postgres.sql("\n".join(script))
    assert predict_probability(fit_model(postgres.db), "InvoiceLine[1].UnitPrice", "0.99") > 0.99
    assert Path("model.yaml").read_text().count("# proposed; holds for all") == 11


def test_no_password_is_written_or_printed(postgres, server, run_command):
    postgres.sql(f"{TABLES} GRANT SELECT ON ALL TABLES IN SCHEMA public TO reader;")
    url = server.get_url(postgres.name, "reader:s3c%40r%2Fet")
    exit_code, output = run_command("init", "--db", url)
    text = Path("model.yaml").read_text()
    assert (exit_code, "reader" in text, "{to: Student, via: student_id}" in text) == (0, True, True)
    assert "s3c" not in output + text
