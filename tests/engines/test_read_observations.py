"""An observation on which a query depends is validated against its CPD."""

import pandas as pd
import pytest
from pytest import approx

from fixtures.result_helpers import get_probability
from prmdb import ImpossibleEvidenceError

OPTIONS = [{"executor": "numpy"}, {"executor": "duckdb"}, {"method": "sample"}, {"method": "bp"}]
CAUSES = "worn: {p: 0.5}", "leak: {p: 0.02}", "clog: {p: [{worn: 0.1}, {else: 0.01}]}"
EFFECT = "alarm: {p: [{failed: 0.9}, {else: 0.1}]}"
CPDS = [
    ["failed: {p: [{leak OR clog: 1}, {else: 0}]}"],
    ["failed: {value: leak OR clog}"],
    ["failed: {states: [false, true], value: leak OR clog}"],
    ["cause: {value: leak OR clog}", "failed: {p: [{cause: 1}, {else: 0.1}]}"],
]
CONTRADICTION = "{id: 1, leak: true, clog: false, failed: false}"


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("cpds", CPDS, ids=str)
@pytest.mark.parametrize("rows", [CONTRADICTION, "{id: 1, leak: true, failed: false}", CONTRADICTION + ", {id: 2}"])
def test_impossible_parent_observation_raises(open_single_class, rows, cpds, options):
    loaded_model = open_single_class(*CAUSES, *cpds, EFFECT, rows=f"[{rows}]")
    with pytest.raises(ImpossibleEvidenceError, match=r"T\[1\].failed = false"):
        loaded_model.query("T[1].alarm", **options)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_impossible_target_observation_raises(open_single_class, options):
    with pytest.raises(ImpossibleEvidenceError, match=r"T\[1\].a = true"):
        open_single_class("a: {p: x}", rows="[{id: 1, x: 0, a: true}]").query("T.a", **options)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_conflict_through_hidden_parent_raises(open_single_class, options):
    attributes = "cause: {p: 0.5}", "sensor: {p: cause::INT}", "failed: {p: cause::INT / 2}", EFFECT
    with pytest.raises(ImpossibleEvidenceError, match="failed = true"):
        open_single_class(*attributes, rows="[{id: 1, sensor: false, failed: true}]").query("T[1].alarm", **options)


@pytest.mark.parametrize("executor", ["numpy", "duckdb"])
def test_contradiction_on_unread_row_is_ignored(open_single_class, executor):
    rows = f"[{CONTRADICTION}, {{id: 2, leak: true, clog: false, failed: true}}]"
    loaded_model = open_single_class(*CAUSES, *CPDS[0], EFFECT, rows=rows)
    assert get_probability(loaded_model.query("T[2].alarm", executor=executor)) == approx(0.9)


def test_whatif_checks_stored_and_scenario_observations(open_single_class):
    scenarios = pd.DataFrame([["s", "observe", "T", "1", "failed", "false"]])
    scenarios.columns = ["scenario", "action", "class", "key", "attribute", "value"]
    consistent = open_single_class(*CAUSES, *CPDS[0], EFFECT, rows="[{id: 1, leak: true, clog: false, failed: true}]")
    assert list(consistent.whatif(scenarios, "T[1].alarm")["method"]) == ["impossible"]
    scenarios["attribute"] = "worn"
    with pytest.raises(ImpossibleEvidenceError, match="failed = false"):
        open_single_class(*CAUSES, *CPDS[0], EFFECT, rows=f"[{CONTRADICTION}]").whatif(scenarios, "T[1].alarm")
