import json
from importlib.metadata import version
from pathlib import Path

import duckdb
import pytest

from prmdb_cli.app import COMMANDS, build_command_group


def get_true_probabilities(result):
    assert result.code == 0, result.err
    return {row["variable"]: row["probability"] for row in json.loads(result.out) if row["state"] == "true"}


def test_version(prmdb):
    assert prmdb("--version") == (0, f"prmdb {version('prmdb')}\n", "")


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_has_help(prmdb, name):
    assert prmdb(name, "--help").code == 0
    assert all(
        parameter.help
        for parameter in build_command_group().commands[name].params
        if parameter.param_type_name == "option"
    )


def test_query_prints_a_table(prmdb, lawns):
    result = prmdb("query", lawns, "Lawn[1].rain")
    assert result.code == 0
    assert all(text in result.out for text in ("Lawn[1].rain", "0.6923", "█", "exact"))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["Lawn[1].rain", "Lawn[2].rain"], {"Lawn[1].rain": 9 / 13, "Lawn[2].rain": 0.2}),
        (["Lawn[2].rain", "--given", "Lawn[2].wet"], {"Lawn[2].rain": 9 / 13}),
        (["Lawn[2].wet", "--do", "Lawn[2].rain = true"], {"Lawn[2].wet": 0.9}),
        (["Lawn[2].rain", "--likelihood", "Lawn[2].rain = true: 0.8, false: 0.2"], {"Lawn[2].rain": 0.5}),
        (["Lawn[1].rain", "--forget", "Lawn[1].wet"], {"Lawn[1].rain": 0.2}),
        (["Lawn.rain", "--where", "size = 20"], {"Lawn[2].rain": 0.2}),
        (["Lawn.rain", "--top", "1"], {"Lawn[1].rain": 9 / 13}),
        (["Lawn[1].rain", "--memory-limit", "500MB", "--threads", "1", "--method", "exact"], {"Lawn[1].rain": 9 / 13}),
    ],
)
def test_query_applies_options(prmdb, lawns, arguments, expected):
    assert get_true_probabilities(prmdb("query", lawns, *arguments, "--format", "json")) == pytest.approx(expected)


def test_db_option_overrides_model_database(prmdb, lawns):
    Path("lawn.csv").write_text("id,wet\n9,true\n")
    result = prmdb("query", lawns, "Lawn.rain", "--db", "lawn.csv", "--format", "json")
    assert get_true_probabilities(result) == pytest.approx({"Lawn[9].rain": 9 / 13})


def test_check_counts_rows(prmdb, lawns):
    (row,) = json.loads(prmdb("check", lawns, "--format", "json").out)
    assert (row["class"], row["rows"]) == ("Lawn", 3)


def test_infer_then_status(prmdb, lawns):
    output_arguments = ["--out", "results.duckdb", "--schema", "odds"]
    assert prmdb("infer", lawns, *output_arguments).code == 0
    with duckdb.connect("results.duckdb", read_only=True) as connection:
        assert connection.execute("SELECT rain_true FROM odds.lawn WHERE id = 1").fetchone() == pytest.approx((9 / 13,))
    assert prmdb("status", lawns, *output_arguments).code == 0
    Path("data/lawn.csv").write_text("id,size,wet\n1,10,false\n")
    stale = prmdb("status", lawns, *output_arguments)
    assert stale.code == 1
    assert "stale" in stale.err


def test_explain_requires_expression_or_plan_option(prmdb, lawns):
    assert "rain" in prmdb("explain", lawns, "Lawn[1].rain", "--plan").out
    result = prmdb("explain", lawns)
    assert result.code == 2
    assert "--plan" in result.err


@pytest.mark.parametrize(
    "invalid_arguments",
    [
        ["--method", "guess"],
        ["--format", "xml"],
        ["--tolerance", "0"],
        ["--tolerance", "nan"],
        ["--tolerance", "5"],
        ["--max-seconds", "-1"],
        ["--threads", "0"],
        ["--seed", "-1"],
        ["--top", "0"],
        ["--memory-limit", "plenty"],
        ["--out", "result.pdf"],
        ["--format", "json", "--out", "result.csv"],
        ["--givn", "x"],
    ],
)
def test_usage_error_exits_2(prmdb, lawns, invalid_arguments):
    result = prmdb("query", lawns, "Lawn.rain", *invalid_arguments)
    assert (result.code, result.out) == (2, "")
    assert invalid_arguments[0] in result.err


def test_error_exits_1_with_fix(prmdb, lawns):
    result = prmdb("query", lawns, "Lawn[1].rian")
    assert (result.code, result.out) == (1, "")
    assert "rian" in result.err
    assert "rain" in result.err


def test_error_message_escapes_control_characters(prmdb):
    result = prmdb("check", "no\x1b[2Jwhere.yaml")
    assert result.code == 1
    assert r"no\x1b[2Jwhere.yaml" in result.err


@pytest.mark.parametrize("name", ["result.csv", "result.json", "result.parquet"])
def test_out_infers_format_from_extension_and_replaces_previous_result(prmdb, lawns, name):
    assert prmdb("check", lawns, "--out", name).code == 0
    result = prmdb("query", lawns, "Lawn[1].rain", "--out", name)
    assert (result.code, result.out) == (0, "")
    assert duckdb.connect().execute(f"SELECT max(probability) FROM '{name}'").fetchone() == pytest.approx((9 / 13,))


@pytest.mark.parametrize("name", ["lawns.yaml", "data/lawn.csv", "data/../data/lawn.csv", "link.csv", "data", "no/a"])
def test_out_does_not_overwrite_model_or_data(prmdb, lawns, name):
    Path("link.csv").symlink_to("data/lawn.csv")
    inputs = [Path(lawns), Path("data/lawn.csv")]
    before = [path.read_bytes() for path in inputs]
    result = prmdb("query", lawns, "Lawn.rain", "--out", name, "--format", "csv")
    assert result.code == 1
    assert f"--out {name}" in result.err
    assert [path.read_bytes() for path in inputs] == before


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--tolerance", "1"),
        ("--tolerance", "nan"),
        ("--max-seconds", "0"),
        ("--seed", "-1"),
        ("--threads", "0"),
        ("--memory-limit", "lots"),
        ("--top", "0"),
        ("--method", "guess"),
        ("--out", "result.unknown"),
    ],
)
def test_invalid_option_value_exits_2_and_names_flag(prmdb, lawns, flag, value):
    result = prmdb("query", lawns, "Lawn.rain", flag, value)
    assert result.code == 2
    assert f"Invalid value for '{flag}'" in result.err
