import json
from pathlib import Path

import duckdb
import pytest

import prmdb as library

SCENARIOS = "scenario,class,key,attribute,value\nsoaked,Lawn,2,wet,true\ndry,Lawn,2,wet,false\n"
COMMANDS = {
    "query": ["Lawn[1].rain"],
    "whatif": ["scenarios.csv", "--target", "Lawn[2].rain"],
    "simulate": ["SELECT id, DATE '2026-01-31' AS day FROM lawn WHERE rain", "--scenarios", "scenarios.csv"],
}


@pytest.fixture(autouse=True)
def scenarios(lawns):
    Path("scenarios.csv").write_text(SCENARIOS)


def run_sql(sql, path="results.duckdb"):
    with duckdb.connect(path) as connection:
        return connection.execute(sql).fetchall()


@pytest.mark.parametrize("command", COMMANDS)
def test_result_table_name_defaults_to_command_name(prmdb, lawns, command):
    arguments = [command, lawns, *COMMANDS[command]]
    expected = [row["probability"] for row in json.loads(prmdb(*arguments, "--format", "json").out)]
    for extra_arguments in ([], [], ["--table", 'my "odds"']):
        assert prmdb(*arguments, "--out", "results.duckdb", *extra_arguments)[:2] == (0, "")
    for table in (command, '"my ""odds"""'):
        assert [probability for (probability,) in run_sql(f"SELECT probability FROM {table}")] == expected


@pytest.mark.parametrize("object_type", ["TABLE", "VIEW"])
def test_user_table_is_not_replaced(prmdb, lawns, object_type):
    arguments = ["query", lawns, "Lawn.rain", "--out", "results.duckdb"]
    prmdb(*arguments)
    run_sql(f'DROP TABLE query; CREATE {object_type} "Query" AS SELECT 7')
    result = prmdb(*arguments)
    assert result.code == 1
    assert "--table" in result.err
    assert run_sql('FROM "query"') == [(7,)]


def test_non_database_file_is_not_overwritten(prmdb, lawns):
    Path("notes.db").write_text("mine")
    assert prmdb("query", lawns, "Lawn.rain", "--out", "notes.db").code == 1
    assert prmdb("whatif", lawns, *COMMANDS["whatif"], "--out", "scenarios.csv").code == 1
    assert (Path("notes.db").read_text(), Path("scenarios.csv").read_text()) == ("mine", SCENARIOS)


@pytest.mark.parametrize("invalid_arguments", [["--table", "odds"], ["--table", "odds", "--out", "odds.csv"]])
def test_table_option_requires_database_output(prmdb, lawns, invalid_arguments):
    assert prmdb("query", lawns, "Lawn.rain", *invalid_arguments).code == 2


def test_results_can_be_saved_in_source_database(prmdb, lawns):
    run_sql("CREATE TABLE lawn AS FROM 'data/lawn.csv'", "own.duckdb")
    arguments = ["query", lawns, "Lawn.rain", "--db", "own.duckdb", "--out", "own.duckdb"]
    assert [prmdb(*arguments, "--table", name).code for name in ("odds", "lawn")] == [0, 1]
    with duckdb.connect("own.duckdb") as connection:
        library.open(lawns, db=connection).query("Lawn[1].rain", out="own.duckdb", table="odds")
        assert connection.sql("SELECT count(*) FROM odds").fetchall() == [(2,)]


@pytest.mark.parametrize("name", ["odds.csv", "odds.json", "odds.parquet"])
def test_api_writes_result_files(lawns, name):
    frame = library.open(lawns).simulate("SELECT nullif(id, 1) AS id FROM lawn WHERE rain", out=name)
    assert name in frame.attrs["notes"][-1]
    assert run_sql(f"SELECT id::TEXT FROM '{name}'", ":memory:") == [(None,), ("2",), ("3",)]
    with pytest.raises(library.QuestionError, match="parquet"):
        library.open(lawns).query("Lawn.rain", out="odds.pdf")


def test_whatif_prints_signed_deltas_and_scenario_names_once(prmdb, lawns):
    output = prmdb("whatif", lawns, *COMMANDS["whatif"]).out
    assert all(text in output for text in ("+0.4923", "-0.4923", "-0.1730"))
    assert (output.count("soaked"), output.count("Lawn[2].rain")) == (1, 2)


def test_simulate_accepts_result_column_names_as_aliases(prmdb, lawns):
    output = prmdb("simulate", lawns, "SELECT 2026 AS method, 'a' AS variable, 'b' AS delta, id AS bar FROM lawn").out
    assert [line.split()[:4] for line in output.splitlines()[2:]] == [["2026", "a", "b", key] for key in "123"]


def test_sample_reports_filled_cell_count(prmdb, lawns):
    result = prmdb("sample", lawns, "--out", "world.duckdb", "--format", "json")
    assert json.loads(result.out) == [{"table": "lawn", "rows": 3, "filled": 4}]
