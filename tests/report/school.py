"""A small model with hand-computable posteriors, and helpers that decode the data embedded in a report."""

import base64
import gzip
import json
import re

import prmdb

# P(smart | one pass) = 0.36 / 0.66, and P(smart | one failure) = 0.04 / 0.34.
SCHOOL = """
classes:
  Student:
    rows: [{id: 1, name: Bob}, {id: 2, name: Zoë}, {id: 3, name: Ann}]
    attributes:
      smart: {p: 0.4}
      passes: {value: count_if(exam.passed)}
  Exam:
    rows:
      - {id: 1, student_id: 1, passed: false}
      - {id: 2, student_id: 2, passed: true}
      - {id: 3, student_id: 3}
    references:
      student: {to: Student, via: student_id, inverse: exam}
    attributes:
      passed: {p: CASE WHEN student.smart THEN 0.9 ELSE 0.5 END}
"""


def write_and_open_model(directory, text=SCHOOL, db=None):
    (path := directory / "school.yaml").write_text(text, encoding="utf-8")
    return prmdb.open(path, db)


def read_report_data(path):
    (encoded,) = re.findall(r'<script id="data"[^>]*>([^<]*)<', path.read_text(encoding="utf-8"))
    return json.loads(gzip.decompress(base64.b64decode(encoded)))


def read_distributions(path):
    """Return the report's distributions, keyed by `(class, key, attribute)`."""
    result = {}
    for table in read_report_data(path)["tables"]:
        for attribute in table["attributes"]:
            entries = zip(attribute["places"], attribute["probabilities"], strict=True)
            for key, size in zip(table["keys"], attribute["sizes"], strict=True):
                row_entries = (next(entries) for _ in range(size))
                result[table["name"], key, attribute["name"]] = {
                    attribute["states"][index]: p / 1e6 for index, p in row_entries
                }
    return result
