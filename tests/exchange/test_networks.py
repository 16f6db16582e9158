"""Imported BIF and UAI networks have the expected marginals."""

import gzip
import re
from itertools import islice, product
from pathlib import Path

import numpy as np
import pyagrum
import pytest

import prmdb
from exchange.marginal_helpers import assert_marginals_close, compute_agrum_marginals, infer_marginals_by_attribute

# The benchmarks check munin1, and the other UAI files, which take longer.
BIF_NETWORKS = ("asia", "sachs", "child", "insurance", "alarm", "hailfinder", "hepar2", "win95pts", "andes", "pigs")


def query_marginals(model, names):
    frame = model.query([f"Net.{name}" for name in names], method="exact")
    return frame.probability.to_numpy()


@pytest.mark.parametrize("name", BIF_NETWORKS)
def test_bif_networks_match_pyagrum(data_directory, name):
    file = data_directory / "bif" / f"{name}.bif.gz"
    text = gzip.decompress(file.read_bytes()).decode()
    # pyAgrum cannot read states such as `Asy/Patch`, `<5` and `5-12`.
    sanitized = re.sub(r"\b\d+(?:-\d+_?\w*|\+)|[<>]=?[\d.]+|\w+/\w+", lambda match: "s" + match[0].encode().hex(), text)
    Path("plain.bif").write_text(sanitized if name == "child" else text)
    expected = compute_agrum_marginals(pyagrum.loadBN("plain.bif"))
    actual = query_marginals(prmdb.import_model(file, "out"), expected)
    assert actual == pytest.approx(
        [probability for states in expected.values() for probability in states.values()], abs=1e-6
    )


@pytest.mark.parametrize(
    ("name", "as_rows"), [("Grids_12", False), ("Promedus_24", False), ("relational/relational_3", True)]
)
def test_uai_networks_match_reference_marginals(data_directory, name, as_rows):
    (solution,) = (data_directory / "uai").glob(f"{name}.uai{'.recomputed' * as_rows}.MAR")
    tokens = iter(solution.read_text().split()[1:])
    expected = [list(map(float, islice(tokens, int(next(tokens))))) for _ in range(int(next(tokens)))]
    model = prmdb.import_model(data_directory / "uai" / f"{name}.uai", "out", as_rows=as_rows)
    names = [f"x{index}" for index in range(len(expected))]
    actual = model.query("Variable_2.x").probability.to_numpy() if as_rows else query_marginals(model, names)
    assert actual == pytest.approx(np.concatenate(expected), abs=1e-6)


def write_random_markov_network(seed, variable_count):
    """Write a random Markov network and its evidence as UAI files, and return the marginals computed by enumeration."""
    rng = np.random.default_rng(seed)
    cardinalities = rng.integers(1, 4, variable_count)
    scopes = [rng.choice(variable_count, rng.integers(0, 4), replace=False) for _ in range(2 * variable_count)]
    tables = [rng.random(cardinalities[scope]) * 10.0 ** rng.integers(-9, 9) for scope in scopes]
    lines = [["MARKOV", variable_count, *cardinalities, len(scopes)], *([len(scope), *scope] for scope in scopes)]
    lines += ([np.size(table), *np.ravel(table)] for table in tables)
    Path("a.uai.gz").write_bytes(gzip.compress("\n".join(" ".join(map(str, line)) for line in lines).encode()))
    Path("a.uai.evid").write_text(f"{'1 ' * (seed % 2)}1 2 {cardinalities[2] - 1}")
    expected = [np.zeros(cardinality) for cardinality in cardinalities]
    for assignment in map(np.array, product(*map(range, cardinalities))):
        weight = np.prod(
            [np.asarray(table)[tuple(assignment[scope])] for scope, table in zip(scopes, tables, strict=True)]
        )
        for marginal, state in zip(expected, assignment, strict=True):
            marginal[state] += weight * (assignment[2] == cardinalities[2] - 1)
    return [marginal / marginal.sum() for marginal in expected]


@pytest.mark.parametrize("seed", range(4))
def test_random_markov_networks_equal_enumeration_in_both_layouts(seed):
    expected = write_random_markov_network(seed, 7)
    actual = query_marginals(prmdb.import_model("a.uai.gz", "net"), [f"x{index}" for index in range(7)])
    assert actual == pytest.approx(np.concatenate(expected), abs=1e-12)
    targets = [f"Variable_{len(marginal)}[{index}].x" for index, marginal in enumerate(expected)]
    assert prmdb.import_model("a.uai.gz", "rows", as_rows=True).query(targets).probability.tolist() == pytest.approx(
        actual
    )


def test_bayes_file_uses_standard_axis_order_and_stays_directed():
    Path("a.uai").write_text("BAYES\n3\n2 2 2\n3\n1 0\n1 1\n3 0 1 2   # c\n2 0.9 0.1\n2 0.5 0.5\n8 1 0 0 1 1 0 1 0\n")
    model = prmdb.import_model("a.uai", "out")
    assert query_marginals(model, ["x2"])[1] == pytest.approx(0.45)
    assert model.query("Net.x0", do="Net.x2 = 1").probability.tolist() == pytest.approx([0.9, 0.1])


def test_bif_syntax_variants_and_reserved_names():
    Path("a.BIF").write_bytes(
        """\ufeffnetwork "my net" { property "a; b" ; }
        variable "id" { type discrete[2] { "it's" "null" }; property position = (1, 2); }
        variable select { type discrete[3] { 2, 1, table }; }
        variable SELECT { type discrete[2] { true, false }; }
        /* The child's state varies slowest. */
        probability ( "select" "id" ) { table 0.33 1 0.33 0 0.33 0; }
        probability ( id ) { table 0.6, 0.4; } // é
        probability ( SELECT | select ) { default 0.5, 0.5; (table) 1, 0; }
        """.replace("\n", "\r\n").encode()
    )
    expected = {"id": {"it's": 0.6, "null": 0.4}, "select": {"2": 0.6, "1": 0.2, "table": 0.2}}
    expected["SELECT_2"] = {"true": 0.6, "false": 0.4}
    assert_marginals_close(infer_marginals_by_attribute(prmdb.import_model("a.BIF", "out")), expected, 1e-12)
