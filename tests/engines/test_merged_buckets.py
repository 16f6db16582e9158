"""A plan with merged buckets gives the expected counts of the original plan."""

import duckdb
import numpy as np
import pytest

import prmdb
from prmdb.arrays import combine_hashes
from prmdb.engines.elimination import executors, merged_buckets, numpy_executor, plan

MODEL = """
parameters: {slope: 0.2}
classes:
  Student:
    table: student
    attributes:
      level: {states: [0, 1, 2], p: {weights: 1 + state}}
      understood_count: {value: "count_if(exam.understood)"}
      thanks: {p: 0.1 + slope * understood_count / 2}
  Exam:
    table: exam
    references: {student: {to: Student, via: student_id}}
    attributes:
      understood: {p: 0.1 + slope * student.level}
      passed: {p: 0.2 + slope * understood::INT + 0.1 * student.level}
"""


class PlanRecordedError(Exception):
    """Ends a fit, with its elimination plan as the argument."""


def raise_plan(elimination_plan):
    raise PlanRecordedError(elimination_plan)


def compute_posterior(elimination_plan, tables):
    forward_pass = numpy_executor.run_forward_pass(elimination_plan, tables)
    counts = numpy_executor.compute_expected_counts(elimination_plan, forward_pass)
    return [numpy_executor.compute_log_evidence(elimination_plan, forward_pass), *counts[: len(tables)]]


def record_plan(monkeypatch):
    connection = duckdb.connect().execute("""
        CREATE TABLE student AS SELECT i AS id, CASE WHEN i % 4 = 0 THEN i % 3 = 0 END AS thanks FROM range(150) t(i);
        CREATE TABLE exam AS SELECT i AS id, i % 150 AS student_id, i * i % 11 < 4 AS passed FROM range(500) t(i)""")
    monkeypatch.setattr(executors, "merge_identical_buckets", raise_plan)
    monkeypatch.setattr("prmdb.ground.aggregates.decomposition._MAX_TABULATED_MERGE_CELLS", 0)
    with pytest.raises(PlanRecordedError) as recorded:
        prmdb.from_yaml(MODEL, db=connection).fit(executor="numpy")
    return recorded.value.args[0]


@pytest.mark.parametrize(("max_step_cells", "min_shared_input_cells"), [(100, 2**60), (2**17, 0)])
def test_merged_plan_has_the_original_expected_counts(monkeypatch, max_step_cells, min_shared_input_cells):
    monkeypatch.setattr(merged_buckets, "MIN_SHARED_INPUT_CELLS", min_shared_input_cells)
    monkeypatch.setattr(plan, "MAX_STEP_CELLS", max_step_cells)
    original = record_plan(monkeypatch)
    merged, tables = merged_buckets.merge_identical_buckets(original), original.residual.tables
    np.testing.assert_allclose(compute_posterior(merged, tables), compute_posterior(original, tables), atol=1e-10)
    assert 3 * sum(step.variables.shape[1] for step in merged.steps) < len(original.variables)
    assert any(step.substitution for step in merged.steps)
    assert any(step.shared_inputs for step in merged.steps) == (min_shared_input_cells == 0)


@pytest.mark.parametrize("hash_count", [1, 3])
def test_hash_collisions_do_not_change_the_expected_counts(monkeypatch, hash_count):
    original = record_plan(monkeypatch)
    monkeypatch.setattr(merged_buckets, "combine_hashes", lambda *columns: combine_hashes(*columns) % hash_count)
    merged, tables = merged_buckets.merge_identical_buckets(original), original.residual.tables
    np.testing.assert_allclose(compute_posterior(merged, tables), compute_posterior(original, tables), atol=1e-10)
    assert sum(step.variables.shape[1] for step in merged.steps) < len(original.variables)
