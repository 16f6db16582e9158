"""A query about a few instances has the same posterior on its query subgraph as on the full network."""

import pandas as pd
import pytest
from pytest import approx

import prmdb
from oracle.enumeration import EnumerationOracle
from oracle.features import FAMILIES
from oracle.generator import CaseGenerator
from oracle.runner import CaseRunner, assert_exact, get_seeds
from prmdb.planner.row_selection import neighborhood, subgraph
from prmdb_datasets import printers


@pytest.fixture
def narrowing(set_tuning):
    set_tuning(min_variables_for_subgraph=0)


@pytest.fixture
def messages(narrowing, monkeypatch):
    """Simulate a query subgraph that has too many rows when inverse references are followed."""
    attempts = iter(range(10**6))

    def find_subgraph_rows(network, downwards):
        return neighborhood.build_neighborhood_filters(network, downwards) if next(attempts) % 2 else None

    monkeypatch.setattr(subgraph, "build_neighborhood_filters", find_subgraph_rows)


@pytest.mark.seeded
@pytest.mark.parametrize("fixture_name", ["narrowing", "messages"])
@pytest.mark.parametrize("seed", [f"around{seed}" for seed in get_seeds(2)])
@pytest.mark.parametrize("family", ["tree", "aggregates", "everything"])
def test_query_subgraph_equals_enumeration(family, seed, fixture_name, request, tmp_path):
    request.getfixturevalue(fixture_name)
    generator = CaseGenerator(seed, FAMILIES[family])
    with CaseRunner(generator.case, tmp_path, seed).annotate_failures() as trial:
        modifiers = generator.edits()
        enumeration = EnumerationOracle(generator.case, modifiers)
        for target in generator.targets():
            assert_exact(trial.query([target], modifiers, executor="numpy"), enumeration.query([target]))


def test_evidence_outside_subgraph_propagates_through_shared_parent(messages, tmp_path, set_tuning):
    printers.generate(tmp_path / "office.duckdb", rooms=6, printers=3, computers=4, seen=0.3, seed=1)
    office = prmdb.open(printers.MODEL, db=tmp_path / "office.duckdb")
    targets = ["count_if(Room[2].printer.ok)", "(Computer[1].ok, Computer[9].can_print, Power[1].live)"]
    assert "summed by class" in office.explain(*targets, plan=True)
    subgraph_result = office.query(*targets, given="NOT Printer[1].ok")
    set_tuning(min_variables_for_subgraph=10**9)
    pd.testing.assert_frame_equal(subgraph_result, office.query(*targets, given="NOT Printer[1].ok"), rtol=1e-10)


def test_top_is_equal_across_executors(tmp_path):
    printers.generate(tmp_path / "office.duckdb", rooms=6, printers=3, computers=4, seen=0.3, seed=1)
    office = prmdb.open(printers.MODEL, db=tmp_path / "office.duckdb")
    duckdb_result, numpy_result = (
        office.query("Computer.ok", top=9, executor=executor) for executor in ("duckdb", "numpy")
    )
    pd.testing.assert_frame_equal(duckdb_result, numpy_result, rtol=1e-10)
    all_probabilities = office.query("Computer.ok").query("state == 'true'").probability
    assert list(duckdb_result.query("state == 'true'").probability) == approx(
        sorted(all_probabilities, reverse=True)[:9]
    )
