import re
from pathlib import Path

import duckdb
import pytest

import prmdb
from prmdb_cli.main import run


@pytest.fixture(autouse=True)
def _empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_command(capsys):
    """Return a function that runs the CLI in this process and returns its exit code and combined output."""
    return lambda *arguments: (run(list(map(str, arguments))), "".join(capsys.readouterr()))


@pytest.fixture
def write_csv_files():
    """Return a function that writes each keyword's text to `data/<keyword>.csv` and returns the directory."""

    def write_tables(**tables):
        Path("data").mkdir(exist_ok=True)
        for name, text in tables.items():
            Path("data", f"{name}.csv").write_text(text, encoding="utf-8")
        return "data"

    return write_tables


@pytest.fixture
def create_database():
    def run_script(script):
        with duckdb.connect("data.duckdb") as connection:
            connection.execute(script)
        return "data.duckdb"

    return run_script


@pytest.fixture
def query_input():
    """Return a function that runs a SELECT on the input class of `model.yaml`, named `Input`, and returns one value."""

    def run_query(sql):
        text = Path("model.yaml").read_text(encoding="utf-8")
        database = re.search(r"^database: .*", text, re.MULTILINE)[0]
        source_query = re.search(r"^  \w+Input:.*\n((?:    .*\n)+)", text, re.MULTILINE)[1]
        attributes = "    attributes: {is_sampled: {p: 1}}"
        Path("input.yaml").write_text(f"{database}\nclasses:\n  Input:\n{source_query}{attributes}", encoding="utf-8")
        return prmdb.open("input.yaml").simulate(sql, worlds=64).iloc[0, 0]

    return run_query
