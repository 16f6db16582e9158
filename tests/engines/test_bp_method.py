"""`--method bp` on models with known posteriors: numerical extremes, errors and output formats."""

import json
import math
from itertools import combinations, product
from random import Random
from statistics import median

import duckdb
import numpy as np
import pandas as pd
import pytest

import prmdb
from prmdb_cli.main import run

SPINS = """
classes:
  Spin:
    sql: SELECT a AS id FROM bond UNION SELECT b FROM bond
    attributes:
      up: {p: 0.55}
  Bond:
    table: bond
    references:
      one: {to: Spin, via: a}
      two: {to: Spin, via: b}
    attributes:
      holds: {p: CASE WHEN one.up = two.up THEN alike ELSE 1 - alike END}
"""
DICE = """
classes:
  Die:
    table: die
    attributes:
      face: {states: {from: 1, to: 6}, p: {weights: "pow(state, id)"}}
"""


@pytest.fixture
def open_spin_model(tmp_path):
    """A function that opens the spin model from bonds: (first spin, second spin, weight of their being equal)."""

    def open_bonds(bonds):
        pd.DataFrame(bonds, columns=["a", "b", "alike"]).assign(holds=True).to_csv(tmp_path / "bond.csv", index=False)
        (tmp_path / "spins.yaml").write_text(f"database: bond.csv{SPINS}")
        return prmdb.open(tmp_path / "spins.yaml")

    return open_bonds


@pytest.fixture
def ring_path(open_spin_model, tmp_path):
    open_spin_model([(0, 1, 0.6), (1, 2, 0.6), (2, 0, 0.6)])
    return str(tmp_path / "spins.yaml")


def open_dice_model(tmp_path, die_count):
    (tmp_path / "dice.yaml").write_text(DICE)
    return prmdb.open(tmp_path / "dice.yaml", db={"die": pd.DataFrame({"id": np.arange(die_count) / die_count})})


def query_up_probabilities(model, **options):
    return model.query("Spin.up", method="bp", **options).query("state == 'true'")["probability"].to_numpy()


def make_spin_glass_bonds():
    rng = Random(0)
    return [(*pair, rng.choice([0.05, 0.95])) for pair in combinations(range(4), 2)]


@pytest.mark.parametrize(
    ("given", "predicate"),
    [
        ("sum(Die.face) = 17", lambda faces: sum(faces) == 17),
        ("avg(Die.face) > 4", lambda faces: sum(faces) > 24),
        ("median(Die.face) = 2.5", lambda faces: median(faces) == 2.5),
        ("mode(Die.face) = 3", lambda faces: max(range(1, 7), key=faces.count) == 3),
    ],
)
def test_aggregate_evidence_is_propagated_exactly(given, predicate, tmp_path):
    expected = np.zeros((6, 6))
    for faces in filter(predicate, product(range(1, 7), repeat=6)):
        expected[range(6), np.array(faces) - 1] += math.prod(face ** (index / 6) for index, face in enumerate(faces))
    result = open_dice_model(tmp_path, 6).query("Die.face", given=[given], method="bp")
    assert result["probability"].to_numpy() == pytest.approx(expected.ravel() / expected[0].sum(), abs=1e-12)


def test_evidence_below_double_range_does_not_underflow(tmp_path):
    result = open_dice_model(tmp_path, 600).query("Die.face", given=["count_if(Die.face = 1) = 600"], method="bp")
    assert result["probability"].tolist() == [1, 0, 0, 0, 0, 0] * 600


def test_chain_longer_than_sweep_limit_is_exact(open_spin_model):
    result = query_up_probabilities(open_spin_model([(index, index + 1, 0) for index in range(3_000)]))
    assert result == pytest.approx([0.55, 0.45] * 1_500 + [0.55])


@pytest.mark.parametrize("coupling", [0.9, 1.0], ids=["mild", "hard"])
def test_ring_converges_to_leading_eigenvector_of_transfer_matrix(open_spin_model, coupling):
    strengths, prior = [coupling, 0.7, 0.2, 0.8], np.diag([0.45, 0.55])
    transfer_matrix = np.linalg.multi_dot(
        [prior @ [[strength, 1 - strength], [1 - strength, strength]] for strength in strengths]
    )
    values, vectors = np.linalg.eig(transfer_matrix)
    expected = (vectors[:, values.argmax()] * np.linalg.inv(vectors)[values.argmax()])[1]
    result = query_up_probabilities(
        open_spin_model([(index, (index + 1) % 4, strength) for index, strength in enumerate(strengths)]),
        tolerance=1e-12,
    )
    assert result[0] == pytest.approx(expected, abs=1e-10)


def test_thousands_of_messages_at_one_variable_do_not_underflow(open_spin_model):
    """Spin 1 is up. Spin 0 receives 2,000 messages from it that favor down, then 3,000 that favor up."""
    bonds = [(hub, index, 0.01 if hub == 0 and index < 2_002 else 0.99) for index in range(2, 5_002) for hub in (0, 1)]
    result = query_up_probabilities(open_spin_model([*bonds, (1, -1, 1.0)]), given=["Spin[-1].up"])
    assert result[:3] == pytest.approx([1, 1, 1])


def test_frustrated_model_raises_tolerance_error_with_fix(open_spin_model):
    with pytest.raises(prmdb.ToleranceError, match=r"not converge in 1,000 sweeps.*Spin\[\d+\]\.up") as caught:
        query_up_probabilities(open_spin_model(make_spin_glass_bonds()))
    assert "leave out method='bp'" in caught.value.fix
    with pytest.raises(prmdb.ToleranceError, match="raise max_seconds"):
        query_up_probabilities(open_spin_model(make_spin_glass_bonds()), max_seconds=1e-9)


def test_contradiction_around_loop_raises_impossible_evidence(open_spin_model):
    with pytest.raises(prmdb.ImpossibleEvidenceError, match="Bond"):
        query_up_probabilities(open_spin_model([(0, 1, 0.0), (1, 2, 0.0), (2, 0, 0.0)]))


def test_every_format_reports_method_and_null_error(ring_path, tmp_path, capsys):
    def run_query(*arguments):
        assert run(["query", ring_path, "Spin.up", "Bond.holds", "--method", "bp", *map(str, arguments)]) == 0
        return capsys.readouterr()

    table, notes = run_query()
    assert "approximate" in table
    assert "error" not in table
    assert "Its error is unknown" in notes
    assert all(line.endswith(",,approximate") for line in run_query("--format", "csv").out.splitlines()[1:])
    records = json.loads(run_query("--format", "json").out)
    assert {(record["error"], record["method"]) for record in records} == {(None, "approximate")}
    assert prmdb.open(ring_path).query("Spin.up", method="bp")["error"].isna().all()

    run_query("--out", tmp_path / "saved.parquet")
    run_query("--out", tmp_path / "saved.duckdb")
    prmdb.open(ring_path).infer(out=tmp_path / "saved.duckdb", method="bp")
    with duckdb.connect(tmp_path / "saved.duckdb") as connection:
        connection.read_parquet(str(tmp_path / "saved.parquet")).create_view("parquet")
        for name in ("parquet", "query", "posterior.marginals"):
            assert connection.sql(f"SELECT DISTINCT error, method FROM {name}").fetchall() == [(None, "approximate")]
        assert connection.sql("SELECT log_evidence, method FROM posterior.run").fetchall() == [(None, "approximate")]


def test_report_notes_unknown_error(ring_path, tmp_path):
    prmdb.open(ring_path).report(tmp_path / "page.html", method="bp")
    assert "Its error is unknown" in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "command",
    [
        ["whatif", "SELECT 1 AS scenario", "--target", "Spin.up"],
        ["simulate", "SELECT 1"],
        ["sample", "--out", "world.duckdb"],
        ["map"],
        ["explain", "Spin[0].up"],
        ["learn", "--out", "learnt.yaml"],
        ["backtest", "--target", "Bond.holds"],
        ["infer", "--live", "--db", "bonds.duckdb"],
        ["report", "--out", "page.html", "--simulate", "SELECT 1"],
    ],
    ids=lambda command: command[0],
)
def test_other_commands_reject_bp(ring_path, command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with duckdb.connect("bonds.duckdb") as connection:
        connection.read_csv("bond.csv").create("bond")
    assert run([command[0], ring_path, *command[1:], "--method", "bp"]) == 1
    assert "belief propagation serves only query" in capsys.readouterr().err
