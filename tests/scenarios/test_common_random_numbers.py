"""Scenarios that are sampled afresh run on the baseline's random numbers."""

import pandas as pd

import prmdb

MODEL = """
classes:
  Student: {sql: SELECT range AS id FROM range(25), attributes: {kind: {p: 0.5}}}
  Lecturer: {sql: SELECT range AS id FROM range(25), attributes: {good: {p: 0.5}}}
  Rating:
    sql: >-
      SELECT range AS id, range % 25 AS student_id, (range // 25 * 2 + range) % 25 AS lecturer_id, false AS easy,
        range % 7 < 4 AS high FROM range(250)
    references: {student: {to: Student, via: student_id}, lecturer: {to: Lecturer, via: lecturer_id}}
    attributes: {high: {p: 0.3 + 0.2 * student.kind::INT + 0.2 * lecturer.good::INT + 0.1 * easy::INT}}
"""


def test_equal_scenarios_have_equal_results(tmp_path):
    (tmp_path / "model.yaml").write_text(MODEL)
    line = {"action": "set", "class": "Rating", "key": 7, "attribute": "easy", "value": "true"}
    scenarios = pd.DataFrame({"scenario": ["first", "second"], **line})
    result = prmdb.open(tmp_path / "model.yaml").whatif(scenarios, "Lecturer.good", method="sample", tolerance=0.03)
    first, second = (rows.delta.tolist() for _, rows in result.groupby("scenario"))
    assert first == second and any(first)
    # Independent samples would give deltas of about a third of their errors.
    assert result.delta.abs().median() < 0.15 * result.error.median()
