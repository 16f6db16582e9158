import shlex
from pathlib import Path

import duckdb
import pytest

from prmdb_datasets.demos import DEMOS


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("university", "exact"),
        ("league", "independent chains"),
        ("printers", "exact"),
        ("battalion", "exact"),
        ("diagnosis", "exact"),
        ("seasons", "Laplace"),
        ("ratings", "Laplace"),
        ("items", "Laplace"),
    ],
)
def test_demo_and_suggested_commands_succeed(prmdb, name, method):
    result = prmdb("demo", name, "my demo")
    assert result.code == 0, result.err
    assert method in result.out + result.err
    suggested = [shlex.split(line)[1:] for line in result.out.splitlines() if line.startswith("  prmdb ")]
    assert len(suggested) == len(DEMOS[name].suggested_steps)
    for arguments in suggested:
        suggested_result = prmdb(*arguments)
        assert suggested_result.code == 0, (arguments, suggested_result.err)


@pytest.mark.parametrize("name", DEMOS)
def test_smallest_demo_runs(prmdb, name):
    assert prmdb("demo", name, "--size", 2).code == 0


def test_help_names_every_demo(prmdb):
    assert set(DEMOS) <= set(prmdb("demo", "--help").out.split())


def test_unknown_demo_error_lists_demos(prmdb):
    result = prmdb("demo", "zoo")
    assert result.code == 2
    assert "university" in result.err


def test_rerun_preserves_database(prmdb):
    assert prmdb("demo", "printers", "--size", 3).code == 0
    database = Path("printers/printers.duckdb")
    with duckdb.connect(database) as connection:
        assert connection.sql("SELECT count(*) FROM room").fetchall() == [(3,)]
        connection.sql("INSERT INTO room VALUES (4, 1)")
    before = database.read_bytes()
    assert prmdb("demo", "printers").code == 0
    assert prmdb("demo", "printers", "--size", 3).code == 0
    assert "another number of rooms" in prmdb("demo", "printers", "--size", 30).err
    assert database.read_bytes() == before


@pytest.mark.parametrize("name", ["university.yaml", "university.duckdb", "help.sql"])
def test_user_file_is_not_overwritten(prmdb, name):
    Path(name).write_text("mine")
    result = prmdb("demo", "university", ".")
    assert result.code == 1
    assert name in result.err
    assert {path.name: path.read_text() for path in Path().iterdir()} == {name: "mine"}


def test_user_database_is_not_reused_as_demo_database(prmdb):
    with duckdb.connect("league.duckdb") as connection:
        connection.sql("CREATE TABLE team (name TEXT)")
    assert "not the demo's" in prmdb("demo", "league", ".").err


def test_user_scenario_file_is_not_overwritten(prmdb):
    Path("help.csv").write_text("mine")
    assert "help.csv" in prmdb("demo", "university", ".").err
    assert Path("help.csv").read_text() == "mine"


def test_printed_commands_reproduce_team_report(prmdb):
    out = prmdb("demo", "league", "my demo", "--size", 6, "--team", "Coldharth").out
    *_, simulate, report = (shlex.split(line)[1:] for line in out.splitlines() if line.startswith("$ "))
    program, results, _, team_statement, _, query = report
    Path(results).unlink()
    assert (program, prmdb(*simulate[1:]).code) == ("duckdb", 0)
    with duckdb.connect(results) as connection:
        rows = connection.execute(team_statement).sql(Path(query).read_text()).fetchall()
    assert {row[0] for row in rows} == {"Coldharth"}
    output_rows = [line.split() for line in out.splitlines()]
    assert all(" ".join(row).split() in output_rows for row in rows)


def test_team_option_requires_league_team(prmdb):
    result = prmdb("demo", "league", "--team", "Ashmer")
    assert (result.code, result.out) == (1, "")
    assert "did you mean Ashmere?" in result.err
    assert prmdb("demo", "university", "--team", "Ashmere").code == 2
    assert not Path("university").exists()
