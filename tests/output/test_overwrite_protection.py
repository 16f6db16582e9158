"""Existing files and results are preserved when a run is not allowed to replace them, or fails."""

import signal
import subprocess
import sys

import duckdb
import pytest

import prmdb
from prmdb_cli.main import run

MODEL = "classes: {Coin: {sql: 'SELECT range AS id FROM range(%d)', attributes: {heads: {p: 1 / (id + 2)}}}}"


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model.yaml").write_text(MODEL % 2)
    return tmp_path / "model.yaml"


@pytest.mark.parametrize("suffix", ["csv", "json", "parquet", "txt"])
def test_out_replaces_only_an_empty_file_or_an_earlier_result(model, suffix, capsys):
    out = model.with_name(f"odds.{suffix}")
    out.touch()
    scenarios = "SELECT 'a' AS scenario, 'Coin' AS class, 0 AS key, 'heads' AS attribute, true AS value"
    command_lines = [
        ["query", "Coin.heads"],
        ["whatif", scenarios, "--target", "Coin[1].heads"],
        ["map"],
        ["explain", "Coin[1].heads"],
        ["check"],
        ["query", "Coin.heads"],
        *[["simulate", "SELECT id FROM coin WHERE heads", "--worlds", "640", "--scenarios", scenarios]] * 2,
    ]
    assert [run([name, str(model), *arguments, "--out", str(out)]) for name, *arguments in command_lines] == [0] * len(
        command_lines
    )

    duckdb.sql(f"COPY (SELECT 'Ann' AS name, 0.5 AS probability) TO '{out}'")
    for user_content in (out.read_bytes(), b"\xff\x00\n", b"[{", b"\n"):
        out.write_bytes(user_content)
        capsys.readouterr()
        # The query is also invalid, so this checks that the output file is validated first.
        assert run(["query", str(model), "Coin.tails", "--out", str(out)]) == 1
        assert "unedited output" in capsys.readouterr().err
        assert out.read_bytes() == user_content


@pytest.mark.skipif(sys.platform == "win32", reason="there is no /dev")
def test_out_may_be_a_stream(model):
    arguments = ["query", str(model), "Coin[0].heads", "--format", "csv", "--out"]
    assert run([*arguments, "/dev/null"]) == 0
    log = model.with_name("log")
    log.write_text("so far\n")
    command = [sys.executable, "-c", "from prmdb_cli.main import main; main()", *arguments, "/dev/stdout"]
    with log.open("a") as log_file:
        subprocess.run(command, stdout=log_file, check=True)
    assert log.read_text().splitlines()[:2] == ["so far", "variable,state,probability,error,method"]


def test_full_disk_keeps_previous_results(model):
    resource = pytest.importorskip("resource")
    out = model.with_suffix(".duckdb")
    prmdb.open(model).infer()
    model.write_text(MODEL % 200_000)
    max_file_size = out.stat().st_size + 2**16

    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))

    command = [sys.executable, "-c", "from prmdb_cli.main import main; main()", "infer", model]
    process = subprocess.run(command, preexec_fn=limit_file_size, capture_output=True, text=True)
    assert (process.returncode, "free some disk space" in process.stderr, "Traceback" in process.stderr) == (
        1,
        True,
        False,
    ), process.stderr
    with duckdb.connect(out) as client:
        assert client.sql("SELECT count(*) FROM posterior.coin").fetchall() == [(2,)]
