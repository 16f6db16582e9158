"""High-cardinality attributes: identical buckets are computed once, and chains are eliminated with small factors."""

import duckdb
import numpy as np
import pytest
from pytest import approx

import prmdb
from oracle.enumeration import EnumerationOracle
from oracle.features import FAMILIES
from oracle.generator import CaseGenerator
from oracle.runner import CaseRunner, assert_published, get_seeds
from prmdb.engines.elimination import numpy_executor

STATE_COUNT, CHILD_COUNT = 60, 600
FAMILY = f"""
classes:
  Parent:
    table: parent
    attributes:
      x: {{states: {{from: 0, to: {STATE_COUNT - 1}}}, p: {{weights: 1 + state}}}}
  Child:
    table: child
    references:
      mother: {{to: Parent, via: mother_id}}
      father: {{to: Parent, via: father_id}}
    attributes:
      y:
        states: {{from: 0, to: {STATE_COUNT - 1}}}
        p: {{weights: "1 + (state + 2 * mother.x + 5 * father.x) % 7 * state"}}
"""


@pytest.mark.seeded
@pytest.mark.parametrize("seed", [f"sharing{seed}" for seed in get_seeds(2)])
@pytest.mark.parametrize("family", ["tree", "zeros", "aggregates", "everything"])
def test_treating_every_bucket_as_large_equals_enumeration(family, seed, tmp_path, monkeypatch, set_tuning):
    set_tuning(min_shared_bucket_cells=1)
    set_tuning(min_shared_bucket_count=2)
    monkeypatch.setattr(numpy_executor, "_MIN_INPUTS_TO_GROUP", 1)
    monkeypatch.setattr(numpy_executor, "_SLICE_CELLS", 4)
    generator = CaseGenerator(seed, FAMILIES[family])
    with CaseRunner(generator.case, tmp_path, seed).annotate_failures() as trial:
        modifiers = generator.edits()
        trial.infer(modifiers, method="exact", executor="numpy")
        assert_published(trial, EnumerationOracle(generator.case, modifiers))


def test_shared_buckets_keep_high_cardinality_rows_within_memory_limit(tmp_path):
    """One factor per child would need 1 GB. Mother and father are swapped between even and odd children."""
    (path := tmp_path / "family.yaml").write_text(FAMILY)
    with duckdb.connect() as connection:
        connection.execute(f"""
            CREATE TABLE parent AS SELECT range AS id FROM range(2);
            CREATE TABLE child AS SELECT range AS id, range % 2 AS mother_id, 1 - range % 2 AS father_id,
                CASE WHEN range = 0 THEN 9 END AS y FROM range({CHILD_COUNT})""")
        result = prmdb.open(path, db=connection).query("Child.y", method="exact", memory_limit="300MB")

    first, second, state = np.indices([STATE_COUNT] * 3)
    table = 1.0 + (state + 2 * first + 5 * second) % 7 * state
    table /= table.sum(axis=2, keepdims=True)
    parents = (1 + first[..., 0]) * (1 + second[..., 0]) * table[..., 9]
    expected = [np.einsum(f"ab,{order}y->y", parents / parents.sum(), table) for order in ("ab", "ba")]
    assert result.probability.to_numpy().reshape(CHILD_COUNT, STATE_COUNT)[1:] == approx(
        np.tile(expected, (CHILD_COUNT // 2, 1))[1:], rel=1e-9
    )


def test_high_cardinality_chain_is_eliminated_from_endpoints(tmp_path):
    """Eliminating alternate variables in one round would need factors over three variables, and 1 GB."""
    (path := tmp_path / "chain.yaml").write_text("""
classes:
  Day:
    sql: SELECT range AS id, CASE WHEN range % 20 > 0 THEN range - 1 END AS before_id FROM range(2000)
    references: {before: {to: Day, via: before_id, fill: none}}
    attributes:
      x: {states: {from: 0, to: 59}, p: {weights: "1 + (state + coalesce(before.x, 0)) % 7 * state"}}
""")
    result = prmdb.open(path).query("Day.x", method="exact", memory_limit="200MB").probability.to_numpy()
    previous, state = np.indices((60, 60))
    table = 1.0 + (state + previous) % 7 * state
    table /= table.sum(axis=1, keepdims=True)
    assert result[-60:] == approx(np.linalg.matrix_power(table, 20)[0], rel=1e-9)
