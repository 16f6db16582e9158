"""Student and registration databases with shapes that the workloads do not cover. All shapes support the same
queries.
"""

from pathlib import Path
from typing import Any, NamedTuple

import duckdb

UNOBSERVED_FRACTION = 0.3
SCENARIO_COUNT = 200
COURSE_COUNT = 50


class DatabaseShape(NamedTuple):
    """The parameters by which a database differs from the plain one.

    `skew` is the exponent of the uniform sample that selects each registration's student. `units` is the number of
    extra classes, each referring to the previous one. With `by_row`, a grade depends on a number that is unique to its
    row. With `has_reals`, a level and a grade are real numbers.
    """

    skew: int = 1
    key_prefix: str = ""
    units: int = 0
    states: int = 3
    by_row: bool = False
    has_reals: bool = False

    def format_key(self, number: int) -> str:
        return f"{self.key_prefix}{number}"


SHAPES = {
    "plain": DatabaseShape(),
    "skewed": DatabaseShape(skew=8),
    "long-keys": DatabaseShape(key_prefix="urn_school_" + "x" * 189),
    "50-classes": DatabaseShape(units=48),
    "100-states": DatabaseShape(states=100),
    "by-row": DatabaseShape(by_row=True),
    "reals": DatabaseShape(has_reals=True),
}


def write_tables(shape: DatabaseShape, row_count: int, path: Path) -> None:
    """Write a DuckDB file with `row_count` rows, `row_count` / 10 students and a `scenario` table."""
    with duckdb.connect(path) as connection:
        for statement in _build_statements(shape, row_count):
            connection.execute(statement)


def build_model(shape: DatabaseShape, address: str) -> dict[str, Any]:
    """Return the content of the model file for the tables of `shape` at `address`."""
    states = {"from": 0, "to": shape.states - 1}
    centre = "student.level + understands::INTEGER" + " - difficulty" * shape.by_row
    classes: dict[str, Any] = {
        "Student": {
            "table": "student",
            "attributes": {
                "level": {"states": dict(states), "p": {"weights": "1 + state"}},
                "any_top": {"value": f"bool_or(registration.grade = {shape.states - 1})"},
            },
        },
        "Registration": {
            "table": "registration",
            "references": {"student": {"to": "Student", "via": "student_id"}},
            "attributes": {
                "understands": {"private": True, "p": f"0.2 + 0.6 * student.level / {shape.states}"},
                "grade": {"states": dict(states), "p": {"weights": f"exp(-pow(state - ({centre}), 2) / spread)"}},
            },
        },
    }
    if shape.has_reals:
        classes["Student"]["attributes"] = {
            "level": {"p": {"normal": 1, "sd": 1}},
            "any_top": {"value": "bool_or(registration.grade > 1.2)"},
        }
        classes["Registration"]["attributes"] = {"grade": {"p": {"normal": "student.level", "sd": "spread"}}}
    for number in range(shape.units):
        parent_class, cause = (f"Unit{number - 1}", "above.works") if number else ("Student", "above.level > 0")
        classes[f"Unit{number}"] = {
            "table": f"unit{number}",
            "references": {"above": {"to": parent_class, "via": "above_id"}},
            "attributes": {"works": {"p": [{cause: 0.8}, {"else": 0.3}]}},
        }
    return {"database": address, "parameters": {"spread": shape.states**2 / 4}, "classes": classes}


def _build_statements(shape: DatabaseShape, row_count: int) -> list[str]:
    student_count, rows_per_table = row_count // 10, max(row_count // (1 + shape.units), 10)
    max_state, key_sql = shape.states - 1, f"'{shape.key_prefix}' || i::BIGINT" if shape.key_prefix else "i::BIGINT"
    grade_type = "DOUBLE" if shape.has_reals else "INTEGER"
    units = [
        f"""CREATE TABLE unit{number} AS SELECT key(i) AS id,
                key(floor({rows_per_table if number else student_count} * draw(i, {number}))) AS above_id,
                CASE WHEN draw(i, -{number} - 1) < 0.5 THEN draw(i, {number} + 0.5) < 0.6 END AS works
            FROM range({rows_per_table}) t(i)"""
        for number in range(shape.units)
    ]
    return [
        f"CREATE TEMP MACRO key(i) AS {key_sql}",
        "CREATE TEMP MACRO draw(i, salt) AS md5_number_lower(i || ' ' || salt) / pow(2, 64)",
        f"CREATE TABLE student AS SELECT key(i) AS id FROM range({student_count}) t(i)",
        f"""CREATE TABLE registration AS SELECT key(i) AS id, key(student) AS student_id,
                floor({COURSE_COUNT} * draw(i, 'course'))::INTEGER AS course, draw(i, 'difficulty') AS difficulty,
                CASE WHEN draw(i, 'seen') > {UNOBSERVED_FRACTION}
                    THEN ({max_state} * (draw(student, 'level') + draw(i, 'luck')) / 2)::{grade_type} END AS grade
            FROM (SELECT i, floor({student_count} * pow(draw(i, 'student'), {shape.skew}))::BIGINT AS student
                  FROM range({rows_per_table}) t(i))""",
        f"""CREATE TABLE scenario AS SELECT id::TEXT AS scenario, 'observe' AS action, 'Registration' AS class,
                id::TEXT AS key, 'grade' AS attribute, '{max_state}' AS value
            FROM registration WHERE grade IS NULL ORDER BY draw(id, 'scenario') LIMIT {SCENARIO_COUNT}""",
        *units,
    ]
