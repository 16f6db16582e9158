"""Shell completion."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from prmdb_cli.completion import COMPLETION_VARIABLE
from prmdb_cli.main import run
from prmdb_datasets.demos import DEMOS


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("school.yaml", "school.duckdb", "shop.yml", "models/a.yaml", "models/my b.yaml"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("rep", ["plain,report"]),
        ("report school.yaml --wha", ["plain,--whatif"]),
        ("query school.yaml --format j", ["plain,json"]),
        ("demo ", [f"plain,{name}" for name in DEMOS]),
        ("demo un", ["plain,university"]),
        ("query ", ["plain,school.yaml", "plain,shop.yml", "plain,models/"]),
        ("check ./sc", ["plain,./school.yaml"]),
        ("report models/a", ["plain,models/a.yaml"]),
        ("query mo", ["file,mo"]),
        ("query models/m", ["file,models/m"]),
        ("query ~/", ["file,~/"]),
        ("report school.yaml --out s", ["file,s"]),
    ],
)
def test_completion_candidates(line, expected, monkeypatch, capsys):
    monkeypatch.setenv(COMPLETION_VARIABLE, "bash_complete")
    monkeypatch.setenv("COMP_WORDS", f"prmdb {line}")
    monkeypatch.setenv("COMP_CWORD", str(line.count(" ") + 1))
    assert run([]) == 0
    assert capsys.readouterr().out.splitlines() == expected


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is not installed")
def test_the_documented_line_works_in_bash(monkeypatch):
    (line,) = [
        doc_line
        for doc_line in (Path(__file__).parents[2] / "docs" / "editors.md").read_text(encoding="utf-8").splitlines()
        if doc_line.startswith("eval") and "bash_source" in doc_line
    ]
    Path("prmdb").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m prmdb_cli "$@"\n')
    Path("prmdb").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=":")
    script = f'{line}\nCOMP_WORDS=(prmdb query sc) COMP_CWORD=2\n_prmdb_completion prmdb\necho "${{COMPREPLY[@]}}"'
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout == "school.yaml\n"
