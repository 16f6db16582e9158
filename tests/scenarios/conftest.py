import duckdb
import pytest

import prmdb

MODEL = """
parameters: {prior: 0.4}
classes:
  Student:
    table: student
    attributes:
      smart: {p: prior}
      passes: {value: count_if(registration.grade <> 'C')}
  Senior:
    extends: Student
    where: year >= 3
    attributes:
      employed: {p: [{smart: 0.9}, {else: 0.5}]}
  Registration:
    table: registration
    attributes:
      grade:
        states: [C, B, A]
        p:
          - student.smart: {C: 0.1, B: 0.3, A: 0.6}
          - else: {C: 0.5, B: 0.3, A: 0.2}
"""
TABLES = """
CREATE TABLE student (id TEXT PRIMARY KEY, year INTEGER, fee DECIMAL(4, 1));
CREATE TABLE registration (student_id TEXT REFERENCES student, course INTEGER, grade TEXT,
    PRIMARY KEY (student_id, course));
INSERT INTO student VALUES ('jane', 1, 1.5), ('bob', 3, 2), ('1.1', 1, 0), ('1.10', 1, 0);
INSERT INTO registration VALUES ('jane', 1, NULL), ('jane', 2, NULL), ('bob', 1, 'C');
"""


@pytest.fixture
def connection():
    with duckdb.connect() as duckdb_connection:
        yield duckdb_connection.execute(TABLES)


@pytest.fixture
def school(tmp_path, connection):
    (tmp_path / "school.yaml").write_text(MODEL)
    return prmdb.open(tmp_path / "school.yaml", db=connection)
