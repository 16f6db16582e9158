"""What the released commit stored is read and replaced by this one."""

import os
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest
import yaml

import prmdb

RELEASED_COMMIT = "74d3c6c"
REPOSITORY = Path(__file__).parents[2]
MODEL = """
database: source.duckdb
parameters: {bias: 0.5}
classes: {Coin: {table: coin, attributes: {heads: {p: bias}}}}
"""
RESULT_FILES = ["r.csv", "r.json", "r.parquet", "r.duckdb"]
RELEASED_SCRIPT = f"""
import sys, prmdb
assert prmdb.__file__.startswith(sys.argv[1]), prmdb.__file__
model = prmdb.open("model.yaml")
model.sample("world.duckdb")
model.infer()
model.infer(schema="live", live=True)
model.learn("fitted.yaml")
for name in {RESULT_FILES}:
    model.query("Coin.heads", out=name)
    model.query("Coin.heads", out="stale_" + name)
"""


def run_sql(path, sql):
    with duckdb.connect(path) as connection:
        return connection.execute(sql).fetchall()


@pytest.fixture(scope="module")
def released_outputs(tmp_path_factory):
    """A directory with the outputs of the released commit, which is installed from the git history."""
    checkout, site, directory = map(tmp_path_factory.mktemp, ("checkout", "site", "outputs"))
    archive = subprocess.run(["git", "-C", REPOSITORY, "archive", RELEASED_COMMIT], capture_output=True)
    if archive.returncode:
        pytest.skip(f"the git history has no commit {RELEASED_COMMIT}")
    subprocess.run(["tar", "-x", "-C", checkout], input=archive.stdout, check=True)
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, checkout], check=True)
    (directory / "model.yaml").write_text(MODEL)
    rows = "VALUES (1, true), (2, true), (3, true), (4, false), (5, NULL)"
    run_sql(directory / "source.duckdb", f"CREATE TABLE coin AS FROM ({rows}) AS t(id, heads)")
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", RELEASED_SCRIPT, site], cwd=directory, env=environment, check=True)
    return directory


def test_released_outputs_are_read_and_replaced(released_outputs, monkeypatch):
    monkeypatch.chdir(released_outputs)
    model = prmdb.open("model.yaml")
    assert [model.status(schema=schema).status[0] for schema in ("posterior", "live")] == ["current", "live"]
    released_bias = yaml.safe_load(Path("fitted.yaml").read_text())["parameters"]["bias"]
    assert prmdb.open("fitted.yaml").query("Coin[5].heads").probability[1] == pytest.approx(released_bias)
    assert prmdb.open("model.yaml", db="world.duckdb").check().unknown.tolist() == [0]
    # These have no checksum, but are identical to the new results.
    for name in RESULT_FILES:
        model.query("Coin.heads", out=name)

    Path("model.yaml").write_text(MODEL.replace("0.5", "0.25"))
    run_sql("source.duckdb", "UPDATE coin SET heads = false WHERE id = 3")
    model = prmdb.open("model.yaml")
    for schema in ("posterior", "live"):
        query = f"SELECT heads_true FROM {schema}.coin WHERE id = 5"
        assert run_sql("source.duckdb", query) == [(pytest.approx(0.5),)]
        model.infer(schema=schema, live=schema == "live")
        assert run_sql("source.duckdb", query) == [(pytest.approx(0.25),)]
    (bias,) = model.learn("fitted.yaml").value
    assert prmdb.open("fitted.yaml").query("Coin[5].heads").probability[1] == pytest.approx(bias)
    assert bias < released_bias - 0.1
    for name in RESULT_FILES:
        model.query("Coin.heads", out=name)
    query = "SELECT max(probability) FROM query WHERE variable = 'Coin[5].heads'"
    assert run_sql("r.duckdb", query) == [(pytest.approx(0.75),)]

    # Without a checksum, an outdated output cannot be distinguished from an edited one.
    for name in [*(f"stale_{name}" for name in RESULT_FILES), "world.duckdb"]:
        write = model.sample if name == "world.duckdb" else lambda **options: model.query("Coin.heads", **options)
        with pytest.raises(prmdb.QuestionError, match="overwrite=True"):
            write(out=name)
        write(out=name, overwrite=True)
        write(out=name)
