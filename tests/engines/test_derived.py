"""The sampler updates an aggregate's counts incrementally when a single term changes."""

import math
from itertools import product
from statistics import median

import numpy as np
import pytest

import prmdb
from prmdb.engines.gibbs import moves

DICE = """
classes:
  Die:
    sql: SELECT range AS id, CASE range WHEN 4 THEN 2 END AS face FROM range(5)
    attributes:
      face: {states: [1, 2, 3], p: {weights: "pow(state, id / 4)"}}
  Judge:
    rows: [{id: 1, nods: true}]
    attributes:
      score: {value: AGGREGATE(Die.face)}
      nods: {p: "0.9 / pow(score, 2)"}
"""
AGGREGATES = {
    "sum": sum,
    "min": min,
    "max": max,
    "median": median,
    "mode": lambda faces: max((1, 2, 3), key=faces.count),
}


@pytest.mark.parametrize("name", AGGREGATES)
def test_observed_child_of_aggregate_equals_enumeration(name, tmp_path, monkeypatch):
    expected = np.zeros((4, 3))
    for faces in product((1, 2, 3), repeat=4):
        prior = math.prod(face ** (index / 4) for index, face in enumerate(faces))
        expected[range(4), np.array(faces) - 1] += prior / AGGREGATES[name]((*faces, 2)) ** 2
    effects, original_function = [], moves.find_derived_updates
    monkeypatch.setattr(
        moves, "find_derived_updates", lambda *arguments: effects.append(original_function(*arguments)) or effects[-1]
    )
    (tmp_path / "m.yaml").write_text(DICE.replace("AGGREGATE", name))
    result = prmdb.open(tmp_path / "m.yaml").query("Die.face", method="sample", tolerance=0.005)[:12]
    assert len(effects[0][0]) >= 4
    assert (abs(result.probability - expected.ravel() / expected[0].sum()) <= 2.5 * result.error).all()
