"""Exported networks load in pyAgrum, where their marginals equal those from enumeration."""

import json
from pathlib import Path

import pyagrum
import pytest

import prmdb
from exchange.marginal_helpers import (
    SAMPLES,
    assert_marginals_close,
    compute_agrum_marginals,
    infer_marginals_by_attribute,
    infer_marginals_by_instance,
)
from oracle.enumeration import EnumerationOracle
from oracle.features import FAMILIES
from oracle.generator import CaseGenerator
from oracle.runner import CaseRunner, get_seeds

LAWN = """
classes:
  Day:
    rows: [{id: "mön day", wet: true}, {id: tue}]
    attributes:
      rain: {p: 0.2}
      wet: {p: CASE WHEN rain THEN 0.9 ELSE 0.1 END}
      sky: {value: "CASE WHEN wet THEN 'a b' ELSE 'a,b' END"}
      sure: {value: 1}
"""


@pytest.fixture
def lawn():
    Path("lawn.yaml").write_text(LAWN, encoding="utf-8")
    return prmdb.open("lawn.yaml")


def compute_uai_marginals(file):
    names = map(json.loads, Path(f"{file}.names").read_text(encoding="utf-8").split("\n")[:-2])
    distributions = compute_agrum_marginals(pyagrum.loadBN(file), f"{file}.evid").values()
    return {
        name: dict(zip(states, distribution.values(), strict=True))
        for (name, states), distribution in zip(names, distributions, strict=True)
    }


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(2))
@pytest.mark.parametrize("family", FAMILIES)
def test_exported_random_models_match_enumeration(family, seed, tmp_path):
    generator = CaseGenerator(f"export{seed}", FAMILIES[family])
    with CaseRunner(generator.case, tmp_path, seed).annotate_failures() as trial:
        modifiers, model = generator.edits(), prmdb.open(trial.model)
        enumeration = EnumerationOracle(generator.case, modifiers)
        defined = {(root, ", ".join(map(str, key)), name) for root, key, name in enumeration.network.nodes}
        model.export("a.uai", **modifiers.to_keywords())
        model.export("a.bif", **modifiers.to_keywords())
        actual = compute_uai_marginals("a.uai")
        is_single_instance = len({variable[:2] for variable in defined}) == 1
        expected = {
            name[2] if is_single_instance else ".".join(name): marginal
            for name, marginal in enumeration.compute_marginals().items()
            if name in defined
        }
        assert_marginals_close(actual, expected, 1e-5)
        bif_marginals = compute_agrum_marginals(pyagrum.loadBN("a.bif"), "a.bif.evid")
        for bif_marginal, uai_marginal in zip(
            list(bif_marginals.values())[: len(expected)], actual.values(), strict=False
        ):
            assert list(bif_marginal.values()) == pytest.approx(list(uai_marginal.values()), abs=1e-5)


def test_export_supports_every_aggregate():
    model = prmdb.import_model(SAMPLES / "aggregators.o3prm", "out")
    model.export("a.bif")
    actual = compute_agrum_marginals(pyagrum.loadBN("a.bif"))
    expected = {
        f"Hall.{name}": marginal
        for name, marginal in infer_marginals_by_instance(model).items()
        if "even." in name and "door" not in name
    }
    assert_marginals_close(actual, expected)


def test_exported_cpts_are_not_reduced_by_evidence(lawn):
    assert lawn.export("a.bif").to_dict("records") == [{"variables": 8, "observed": 1, "cells": 24}]
    network = pyagrum.loadBN("a.bif")
    assert_marginals_close(compute_agrum_marginals(network), {"Day.mu00F6n_day.sky": {"a_b": 0.26, "a_b_2": 0.74}})
    assert compute_agrum_marginals(network, "a.bif.evid")["Day.mu00F6n_day.rain"]["true"] == pytest.approx(9 / 13)


@pytest.mark.parametrize(("file", "standard"), [("a.bif", False), ("a.uai", False), ("a.uai", True)])
def test_export_import_round_trip(lawn, file, standard):
    lawn.export(file, standard=standard, given="Day[tue].wet OR Day[tue].rain")
    rain_on_monday, rain_on_tuesday, *_ = infer_marginals_by_attribute(prmdb.import_model(file, "out")).values()
    assert list(rain_on_monday.values()) == pytest.approx([4 / 13, 9 / 13])
    assert list(rain_on_tuesday.values()) == pytest.approx([2 / 7, 5 / 7])


@pytest.mark.parametrize("file", ["a.bif", "a.uai"])
def test_only_unmodified_export_is_replaced(lawn, file):
    lawn.export(file)
    lawn.export(file, forget="Day.wet")
    assert not Path("a.bif.evid").exists()
    Path(file).write_text(edited := Path(file).read_text().replace("0.2", "0.3"))
    with pytest.raises(prmdb.QuestionError, match="would replace"):
        lawn.export(file)
    assert Path(file).read_text() == edited


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ("a.txt", {}, "format"),
        ("a.bif", {"standard": True}, "UAI"),
        ("no/a.bif", {}, "no such directory"),
        ("a.bif", {"seed": 1}, "option"),
    ],
)
def test_invalid_options_raise(lawn, file, options, message):
    with pytest.raises(prmdb.QuestionError, match=message):
        lawn.export(file, **options)


def test_too_many_variables_are_rejected():
    Path("a.yaml").write_text("classes: {A: {sql: SELECT * FROM range(2000001), attributes: {x: {p: 0.5}}}}")
    with pytest.raises(prmdb.RefusedError, match="2,000,000 variables"):
        prmdb.open("a.yaml").export("a.bif")


def test_generic_instances_are_unrolled_and_their_constraints_are_evidence():
    Path("a.yaml").write_text("""
classes:
  Box:
    rows: [{id: 1}]
    references: {eggs: {to: Egg, count: size, inverse: box}}
    attributes:
      size: {states: [0, 1, 2], p: {0: 0.5, 1: 0.3, 2: 0.2}}
      whole: {value: bool_and(eggs.whole)}
  Egg:
    rows: [{id: 1, box_id: 1}]
    references: {box: {to: Box, via: box_id, inverse: eggs}}
    attributes: {whole: {p: 0.5}}
""")
    prmdb.open("a.yaml").export("a.uai")
    expected = {"Box.1.size": {"1": 0.6, "2": 0.4}, "Box.1.whole": {"false": 0.6, "true": 0.4}}
    assert_marginals_close(compute_uai_marginals("a.uai"), expected)


def test_recursive_model_is_rejected():
    members = "references: {mother: {to: A}}, attributes: {x: {p: 0.1 + 0.5 * mother.x::INT}}"
    Path("a.yaml").write_text(f"classes: {{A: {{rows: [{{id: 1}}], {members}}}}}")
    with pytest.raises(prmdb.RefusedError):
        prmdb.open("a.yaml").export("a.bif")


def test_distinct_names_stay_distinct_in_bif():
    rows = "[{id: 東京, v: 0.1}, {id: 大阪, v: 0.2}, {id: a b, v: 0.3}, {id: a_b, v: 0.4}]"
    cpd = "{states: [é, è, x y, x_y], p: {é: v, x_y: 1 - v}}"
    Path("m.yaml").write_text(f"classes: {{T: {{rows: {rows}, attributes: {{x: {cpd}}}}}}}", encoding="utf-8")
    prmdb.open("m.yaml").export("a.bif")
    actual = compute_agrum_marginals(pyagrum.loadBN("a.bif"))
    probabilities = {"T.u6771u4EAC.x": 0.1, "T.u5927u962A.x": 0.2, "T.a_b.x_2": 0.3, "T.a_b.x": 0.4}
    for name, probability in probabilities.items():
        assert actual[name] == pytest.approx({"u00E9": probability, "u00E8": 0, "x_y_2": 0, "x_y": 1 - probability})
