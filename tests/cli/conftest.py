from pathlib import Path
from typing import NamedTuple

import pytest

from prmdb_cli.main import run

# P(rain | wet) = 0.2 * 0.9 / (0.2 * 0.9 + 0.8 * 0.1) = 9/13
LAWNS = """
database: data
classes:
  Lawn:
    table: lawn
    attributes:
      rain: {p: 0.2}
      wet: {p: CASE WHEN rain THEN 0.9 ELSE 0.1 END}
"""


class CommandResult(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def prmdb(capsys, tmp_path, monkeypatch):
    """A function that runs a command line in this process, in an empty directory."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        code = run(list(map(str, arguments)))
        return CommandResult(code, *capsys.readouterr())

    return run_command


@pytest.fixture
def lawns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data/lawn.csv").write_text("id,size,wet\n1,10,true\n2,20,\n3,30,false\n")
    Path("lawns.yaml").write_text(LAWNS)
    return "lawns.yaml"
