"""CLI behavior that requires a subprocess: lazy imports, signals, pipes and output encoding."""

import os
import subprocess
import sys

import pytest

from prmdb_datasets import university
from prmdb_datasets.demo_files import write_demo
from prmdb_datasets.demos import DEMOS

PRMDB = [sys.executable, "-m", "prmdb_cli"]


def run_python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)


def test_importing_prmdb_loads_no_heavy_dependency():
    loaded = set(run_python("import prmdb, sys; print(*sys.modules)").stdout.split())
    assert "prmdb" in loaded
    assert not loaded & {"duckdb", "numpy", "pandas", "sqlglot"}


@pytest.mark.parametrize("expression", ["Student[jane].smart", "Student.honours"])
def test_query_skips_slow_imports(tmp_path, expression):
    model = write_demo(DEMOS[university.MODEL.stem], tmp_path).model
    code = "import sys; from prmdb_cli.main import run; assert run(sys.argv[1:]) == 0; print(*sys.modules)"
    loaded = set(run_python(code, "query", model, expression).stdout.split())
    assert "prmdb.commands.query" in loaded
    assert not loaded & {"numba", "pandas", "pyarrow", "pydantic", "scipy", "rich.console", "prmdb.commands.infer"}


@pytest.mark.parametrize("format", ["table", "csv", "json"])
def test_closed_pipe_exits_141_without_stderr(lawns, format):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    arguments = [*PRMDB, "query", lawns, "Lawn.rain", "--format", format]
    process = subprocess.run(arguments, stdout=write_fd, stderr=subprocess.PIPE)
    os.close(write_fd)
    assert (process.returncode, process.stderr) == (141, b"")


def test_sigint_exits_130_without_output(lawns):
    code = """
import signal
import prmdb.commands.query
from prmdb_cli.main import main

def interrupted(project, expressions, edits, options, *rest, **keywords):
    with project.connect_source(options):
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
prmdb.commands.query.run_query = interrupted
main()
"""
    process = run_python(code, "query", lawns, "Lawn.rain")
    assert (process.returncode, process.stdout, process.stderr) == (130, "", "")


def test_bars_print_with_ascii_io_encoding(lawns):
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    process = subprocess.run([*PRMDB, "query", lawns, "Lawn[1].rain"], capture_output=True, env=environment)
    assert "█" in process.stdout.decode()


def test_exact_em_does_not_import_numba():
    assert "numba" not in run_python("import prmdb.learning.model_fit, sys; print(*sys.modules)").stdout.split()
