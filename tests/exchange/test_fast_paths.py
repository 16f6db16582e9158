"""The fast paths for large flat models produce the same results as the general code."""

import random
from pathlib import Path

import numpy as np
import pytest

import prmdb
from docs.examples import ROOT
from oracle.enumeration import EnumerationOracle
from oracle.features import FAMILIES
from oracle.generator import CaseGenerator
from oracle.runner import CaseRunner, assert_published, get_seeds
from prmdb.model import expressions, yaml_loader
from prmdb.model.fast_yaml import try_compose_fast
from prmdb_sql.database import Database


@pytest.mark.parametrize("family", FAMILIES)
def test_slices_and_searched_orders_equal_enumeration(family, tmp_path, monkeypatch, set_tuning):
    monkeypatch.setattr("prmdb.engines.elimination.numpy_executor._SLICE_CELLS", 4)
    monkeypatch.setattr("prmdb.engines.elimination.plan.MAX_STEP_CELLS", 1)
    set_tuning(min_order_search_cells=0)
    generator = CaseGenerator("slices", FAMILIES[family])
    with CaseRunner(generator.case, tmp_path, "slices").annotate_failures() as trial:
        trial.infer(modifiers := generator.edits(), method="exact", executor="numpy")
        assert_published(trial, EnumerationOracle(generator.case, modifiers))


@pytest.mark.parametrize("min_contracted_bucket_cells", [2**14, 2**30])
def test_dense_markov_network_matches_full_joint(min_contracted_bucket_cells, set_tuning):
    set_tuning(min_contracted_bucket_cells=min_contracted_bucket_cells)
    rng, cardinalities = np.random.default_rng(0), [2] * 13 + [3] * 3
    scopes = [(first, second) for first in range(16) for second in range(first)] + [(15, 0, 7), (1, 14, 2)]
    tables = [rng.random([cardinalities[variable] for variable in scope]) for scope in scopes]
    tables[-1][0, 1] = 0
    tokens = ["MARKOV", 16, *cardinalities, len(scopes), *(token for scope in scopes for token in (len(scope), *scope))]
    Path("a.uai").write_text(
        " ".join(map(str, [*tokens, *(token for table in tables for token in (table.size, *table.flat))]))
    )
    joint, axes = np.ones(cardinalities), np.indices(cardinalities, sparse=True)
    for scope, table in zip(scopes, tables, strict=True):
        joint *= table[tuple(axes[variable] for variable in scope)]
    expected = np.concatenate([np.einsum(joint, range(16), [index]) for index in range(16)]) / joint.sum()
    actual = prmdb.import_model("a.uai", "out").query([f"Net.x{index}" for index in range(16)], method="exact")
    assert actual.probability.to_numpy() == pytest.approx(expected, abs=1e-12)


def open_coin_model(probabilities):
    lines = "".join(
        f"      c{index}: {{p: {{true: {probability}, false: {1 - probability}}}}}\n"
        for index, probability in enumerate(probabilities)
    )
    Path("a.yaml").write_text("classes:\n  Net:\n    rows: [{id: 1}]\n    attributes:\n" + lines)
    return prmdb.open("a.yaml"), [f"Net.c{index}" for index in range(len(probabilities))]


@pytest.mark.parametrize("min_constant_table_attributes", [8, 1000])
def test_structurally_equal_attributes_share_sql_statements(min_constant_table_attributes, monkeypatch, set_tuning):
    set_tuning(min_constant_table_attributes=min_constant_table_attributes)
    statements, run = [], Database.execute
    monkeypatch.setattr(
        Database, "execute", lambda self, statement: statements.append(statement) or run(self, statement)
    )
    model, targets = open_coin_model(probabilities := [index / 256 for index in range(200)])
    assert model.query(targets).query("state == 'true'").probability.tolist() == pytest.approx(probabilities)
    assert len(statements) < 50


def test_error_in_batched_attributes_names_invalid_attribute():
    open_coin_model([0.5, 0.25, 0.125])
    Path("a.yaml").write_text(Path("a.yaml").read_text().replace("0.75", "0.5"))
    with pytest.raises(prmdb.ModelError, match=r"(?s)a.yaml:6, Net.c1.*sum to 0.75"):
        prmdb.open("a.yaml").check()


def serialize_node(node):
    """Return a comparable form of the YAML `node`. The location of an empty scalar is undefined and is omitted."""
    location = node.start_mark.index, node.start_mark.line, node.start_mark.column, node.end_mark.index
    if isinstance(node.value, str):
        return node.value, node.style, node.tag.endswith("null"), node.tag.endswith("merge"), node.value and location
    children = (child for item in node.value for child in (item if isinstance(item, tuple) else [item]))
    return type(node), bool(node.flow_style), location, list(map(serialize_node, children))


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(2))
def test_libyaml_fast_path_matches_general_parser(seed, monkeypatch):
    monkeypatch.setattr(yaml_loader, "_FAST_PARSER_MIN_CHARACTERS", 10**9)
    rng, compared_count = random.Random(seed), 0
    lines = (ROOT / "datasets/prmdb_datasets/university.yaml").read_text().split("\n")
    fragments = [*":,{}[]#\"'|>-\n\t é😀\\%?!&*", "::", ": ", "\r\n", "\n---\n", "|\n        a\n", "<<: ", "~"]
    for _ in range(500):
        text = "\n".join(lines[(first := rng.randrange(len(lines))) : first + 4])
        for index in (rng.randrange(len(text) + 1) for _ in range(rng.randrange(3))):
            text = text[:index] + rng.choice(fragments) + text[index:]
        if fast_document := try_compose_fast(text):
            assert serialize_node(fast_document) == serialize_node(yaml_loader.compose_yaml(text, "a.yaml")), text
            compared_count += 1
    assert compared_count > 50


@pytest.mark.parametrize(
    "text", ["0", "007", "0.25", "1e-05", "2.5e-300", "x1", "Rain", "true", "false", "NULL", "left"]
)
def test_single_token_fast_path_matches_parser(text):
    assert expressions.parse_expression(text, "here") == expressions.parse_expression(f"{text} ", "here")
