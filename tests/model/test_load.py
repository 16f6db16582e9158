from decimal import Decimal

import duckdb
import pytest

from prmdb.errors import ModelError, SeveralErrors
from prmdb.model import limits
from prmdb.model.loader import load_model
from prmdb.model.spec import (
    BernoulliSpec,
    CategoricalSpec,
    FillCase,
    OrderedLogitSpec,
    PoissonSpec,
    ReferenceSpec,
    StoredCptSpec,
    WeightFunctionSpec,
)
from prmdb_sql.build import render


def build_model_text(body):
    return f"classes:\n  A:\n    table: a\n    attributes:\n      x: {body}\n"


def load_attribute(load, body):
    return load(build_model_text(body)).classes["a"].attributes["x"]


def describe_values(values):
    return [(type(value), str(value)) for value in values]


def test_complete_model(load_yaml, tmp_path):
    model = load_yaml("""
        database: data/school.duckdb
        parameters: {Curve: 0.8, steps: 3}
        classes:
          Registration:
            table: registration
            key: [student_id, course_id]
            references:
              Pupil: {to: student, via: student_id, inverse: marks, fill: none, private: true}
            attributes:
              Grade:
                states: [C, B, A]
                observed: upper(letter)
                p:
                  - pupil.smart: {A: 0.7, B: 0.3}
                  - else: {C: 1}
          Student:
            sql: SELECT 1 AS id;
            attributes:
              smart: {p: curve / 2, observed: null, private: true}
              honours: {value: count(marks) > 1}
              age:
    """)
    assert model.database == tmp_path / "data" / "school.duckdb"
    assert describe_values(model.parameters.values()) == describe_values([0.8, 3])
    assert list(model.parameters) == ["curve", "steps"]
    registration, student = model.classes.values()
    assert (registration.location, registration.key) == ("model.yaml:4, Registration", ("student_id", "course_id"))
    assert registration.references == {
        "pupil": ReferenceSpec(
            "Pupil",
            "model.yaml:8, Registration.Pupil",
            "Student",
            ("student_id",),
            "marks",
            (FillCase(None, None),),
            True,
        )
    }
    grade = registration.attributes["grade"]
    assert (grade.location, grade.observed.text) == ("model.yaml:10, Registration.Grade", "upper(letter)")
    assert grade.cases[0].condition.location == "model.yaml:14, Registration.Grade"
    assert {state: value.text for state, value in grade.cases[0].distribution.values.items()} == {
        "A": "0.7",
        "B": "0.3",
    }
    assert grade.cases[1].condition is None
    assert render(student.sql) == "SELECT 1 AS id"
    smart, honours, age = student.attributes.values()
    assert (smart.states, smart.observed, smart.reads_own_column, smart.is_private) == (
        (False, True),
        None,
        False,
        True,
    )
    assert (honours.states, honours.cases, honours.reads_own_column) == (None, (), True)
    assert (age.value, age.cases) == (None, ())


@pytest.mark.parametrize(
    ("states_yaml", "states"),
    [
        ("[no, yes, on]", ["no", "yes", "on"]),
        ("[-1, -.5, 0, +1, 2.50, 1e3]", [-1, Decimal("-.5"), 0, 1, Decimal("2.50"), Decimal("1e3")]),
        ("[0, 1, 2.0, 3+]", ["0", "1", "2.0", "3+"]),
        ("[007, 10]", ["007", "10"]),
        ("['1', '2']", ["1", "2"]),
        ("[!!str 1, 2]", ["1", "2"]),
        ("[2026-01-01, 2026-02-01]", ["2026-01-01", "2026-02-01"]),
        ("[true, false]", [False, True]),
        ("{from: -1, to: 1}", [-1, 0, 1]),
    ],
)
def test_states(load_yaml, states_yaml, states):
    assert describe_values(load_attribute(load_yaml, f"{{states: {states_yaml}}}").states) == describe_values(states)


def test_inline_rows_preserve_literals(load_yaml):
    model = load_yaml(
        "classes: {A: {rows: [{ID: 007, n: 1.10, day: 2026-01-01, ok: true}, {id: 10, n: 2, day: , ok: ~}]}}"
    )
    first, second = model.classes["a"].rows
    assert list(first) == list(second) == ["id", "n", "day", "ok"]
    assert describe_values(first.values()) == describe_values(["007", Decimal("1.10"), "2026-01-01", True])
    assert describe_values(second.values()) == describe_values(["10", 2, None, None])


@pytest.mark.parametrize(
    ("body", "expected_type"),
    [
        ("{p: 1e-3}", BernoulliSpec),
        ("{states: [a, b], p: {weights: 1}}", WeightFunctionSpec),
        ("{states: [a, b], p: {ordered_logit: s, cuts: [-1]}}", OrderedLogitSpec),
        ("{states: {from: 0, to: 3}, p: {poisson: 2}}", PoissonSpec),
        ("{p: {table: t, on: {c: d}}}", StoredCptSpec),
        ("{states: [table, chair], p: {table: t, on: {c: d}}}", StoredCptSpec),
    ],
)
def test_distributions(load_yaml, body, expected_type):
    ((condition, distribution),) = load_attribute(load_yaml, body).cases
    assert condition is None
    assert type(distribution) is expected_type


@pytest.mark.parametrize(
    ("body", "states", "is_weights"),
    [
        ("{p: {true: 0.5, False: 0.5}}", [True, False], False),
        ("{states: [0, 1, 2.50], p: {1.0: 0.5, '2.5': 0.5}}", [1, Decimal("2.50")], False),
        ("{states: [0, 1, 2+], p: {1: 0.5, 2+: 0.5}}", ["1", "2+"], False),
        ("{states: [weights, cardio], p: {weights: 0.5, cardio: 0.5}}", ["weights", "cardio"], False),
        ("{states: [weights, cardio], p: {weights: {weights: 1}}}", ["weights"], True),
        ("{states: [table, on, poisson], p: {table: 0.5, on: 0.5}}", ["table", "on"], False),
        ("{states: [table, on, poisson], p: {poisson: 1}}", ["poisson"], False),
    ],
)
def test_keys_resolve_to_the_declared_states(load_yaml, body, states, is_weights):
    distribution = load_attribute(load_yaml, body).cases[0].distribution
    assert isinstance(distribution, CategoricalSpec)
    assert (describe_values(distribution.values), distribution.is_weights) == (describe_values(states), is_weights)


def test_override_inherits_states_in_any_declaration_order(load_yaml):
    model = load_yaml("""
        classes:
          C: {extends: b, where: size > 2, attributes: {X: {p: {high: 1}}}}
          B: {extends: A}
          A: {table: a, attributes: {x: {states: [low, high], p: {low: 1}}}}
    """)
    assert list(model.classes) == ["c", "b", "a"]
    assert model.classes["c"].extends == "B"
    assert model.classes["c"].attributes["x"].states == ("low", "high")
    assert model.classes["b"].attributes == {}


def test_aliases_and_merges(load_yaml):
    model = load_yaml("""
        classes:
          A:
            table: a
            attributes:
              x: &shared {states: [a, b], p: {a: 1}}
              y: {<<: *shared, p: {b: 1}}
    """)
    y = model.classes["a"].attributes["y"]
    assert (y.states, list(y.cases[0].distribution.values)) == (("a", "b"), ["b"])


@pytest.mark.parametrize(
    "query",
    [
        "SELECT range AS id, range < 2 AS small, log(range + 1) AS l, range // 2 AS h FROM range(4)",
        "WITH t AS (FROM range(3) r(i)) SELECT count(DISTINCT i) n, list(i ORDER BY i DESC) l FROM t",
        "SELECT 1 AS id UNION ALL SELECT 2",
        "(SELECT unnest([1, 2]) AS id, row_number() OVER () AS n)",
        "SELECT * FROM (VALUES (1, 'a')) v(id, name)",
        "VALUES (1, 'a'), (2, 'b')",
        "SELECT strftime(DATE '2026-01-31', '%-d') d, date_trunc('month', DATE '2026-01-31') m, 1.5::DECIMAL(4, 2) c",
    ],
)
def test_rendered_query_matches_duckdb(load_yaml, query):
    tree = load_yaml(f"classes:\n  A:\n    sql: >\n      {query}\n").classes["a"].sql
    with duckdb.connect() as connection:
        actual, expected = connection.sql(render(tree)), connection.sql(query)
        assert (actual.columns, actual.fetchall()) == (expected.columns, expected.fetchall())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("0.5", "{p: 0.5}"),
        ("{stats: [a, b], p: {a: 1}}", "did you mean states?"),
        ("{p: 0.5, p: 0.6}", "twice"),
        ("{p: least(a, b)}", "quote the expression"),
        ("{states: [a, b], p: {ordered_logit: s, cuts: [least(a, b)]}}", "quote the expression"),
        ("{p: ! smart}", "NOT"),
        ("{p: }", "found nothing"),
        ("{p: 1, value: a}", "both"),
        ("{parents: a}", "a list of expressions"),
        ("{private: yes}", "true or false"),
        ("{states: []}", "empty"),
        ("{states: [a, a]}", "twice"),
        ("{states: [1, 1.0]}", "twice"),
        ("{states: [2, 1]}", "[1, 2]"),
        ("{states: [true, 1]}", "boolean"),
        ("{states: [a, null]}", "null"),
        ("{states: [1, .inf]}", "finite"),
        ("{states: [1e999999]}", "digits"),
        ("{states: {from: 0.5, to: 2}}", "whole"),
        ("{states: {from: 3, to: 2}}", "no states"),
        ("{states: {from: 0, to: 1000000000000}}", "10,000"),
        ("{states: [a, b], p: 0.5}", "a, b"),
        ("{states: [0, 1], p: 0.5}", "0, 1"),
        ("{states: [0, 1], p: {true: 1}}", "0, 1"),
        ("{p: {1: 1}}", "false, true"),
        ("{states: [low, high], p: {Low: 1}}", "did you mean low?"),
        ("{states: [1, 2], p: {1: 0.5, 1.0: 0.5}}", "twice"),
        ("{p: {}}", "no state"),
        ("{p: {wieghts: 1}}", "did you mean weights?"),
        ("{p: {smart: 0.9, else: 0.1}}", "list of cases"),
        ("{p: {normal: 0}}", "needs `sd`"),
        ("{p: {nromal: 0, sd: 1}}", "did you mean normal?"),
        ("{p: {student_t: 0, sd: 1, df: 3}}", "unknown key"),
        ("{p: [a: {normal: 0, sd: 1}, else: 0.5]}", "real-valued"),
        ("{states: [a, b], p: {normal: 0, sd: 1}}", "leave `states` out"),
        ("{states: [a, b], p: {logit: 1}}", "ordered_logit"),
        ("{type: real, states: [1, 2]}", "no states"),
        ("{type: text}", "type: real"),
        ("{states: [1, 2], p: {poisson: 1}}", "0…n"),
        ("{states: [a, b, c], p: {ordered_logit: s, cuts: [0]}}", "need 2"),
        ("{p: {ordered_logit: s, cut: [0]}}", "did you mean cuts?"),
        ("{p: [else: 0.1, a: 0.2]}", "after `else`"),
        ("{p: [{a: 0.1, b: 0.2}]}", "one condition"),
        ("{p: [0.3]}", "by state"),
    ],
)
def test_invalid_attribute_raises_one_error(load_yaml, body, message):
    with pytest.raises(ModelError) as caught:
        load_attribute(load_yaml, body)
    assert caught.value.place == "model.yaml:5, A.x"
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        ("B: {tabel: b}", "did you mean table?"),
        ("a: {table: b}", "ignore case"),
        ("B: {key: id}", "no rows has no key"),
        ("B: {table: b, sql: SELECT 1}", "both"),
        ("B: {table: b, where: x}", "needs `extends`"),
        ("B: {extends: Aa, attributes: {x: {p: {1: 1}}}}", "did you mean A?"),
        ("B: {extends: C}, C: {extends: B}", "B extends C extends B"),
        ("B: {extends: A, key: id}", "parent's key"),
        ("B: {extends: A, attributes: {x: {states: [false, true]}}}", "differ"),
        ("B: {table: b, key: [id, ID]}", "twice"),
        ("B: {rows: []}", "empty"),
        ("B: {rows: [{id: [1]}]}", "one value"),
        ("B: {rows: [{id: 1, ID: 2}]}", "twice"),
        ('B: {table: "\\0"}', "NUL or lone surrogate"),
        ("B: {sql: DROP TABLE a}", "not a query"),
        ("B: {sql: WITH t AS (SELECT 1) DELETE FROM a}", "not a query"),
        ("B: {sql: SELECT 1; SELECT 2}", "2 statements"),
        ("B: {sql: 'SELECT {: 1}'}", "syntax error"),
        ("B: {sql: SELECT 1 ELSE 2}", "syntax error"),
        ("B: {sql: SELECT $x}", "placeholder"),
        ("B: {table: b, references: {r: {to: Z, via: z}}}", "no class"),
        ("B: {table: b, references: {r: {via: z}}}", "needs `to`"),
        ("B: {table: b, references: {r: {to: A, vai: z}}}", "did you mean via?"),
        ("B: {references: {r: {to: A, via: z, count: 2}}}", "both `count` and `via`"),
        ("B: {references: {r: {to: A, count: 1.5}}}", "whole number"),
        ("B: {references: {r: {to: A, count: 2, fill: none}}}", "counted fillers are generic"),
        ("B: {references: {r: {to: A, fill: generic Aa}}}", "did you mean A?"),
        ("B: {references: {r: {to: A, fill: 1 + 2}}}", "not a class or a chain"),
        ("B: {references: {r: {to: A, fill: {weight: 2}}}}", "needs `among`"),
        ("B: {references: {r: {to: A, fill: [{else: none}, {x: generic}]}}}", "after `else`"),
    ],
)
def test_invalid_class_raises_one_error(load_yaml, classes, message):
    with pytest.raises(ModelError) as caught:
        load_yaml(f"classes: {{A: {{table: a, attributes: {{x: {{states: [0, 1]}}}}}},\n  {classes}}}")
    assert caught.value.place.startswith("model.yaml:2")
    assert message in str(caught.value)


def test_independent_errors_are_reported_together(load_yaml):
    with pytest.raises(SeveralErrors) as caught:
        load_yaml("""
            parameters: {rate: high}
            classes:
              A:
                sql: |
                  SELECT id
                  FROM a
                  WHERE 1 = = 2
                attributes:
                  x:
                    p:
                      - a +: 0.5
                      - else: random()
                  y: {staets: [a]}
        """)
    assert [error.place for error in caught.value.errors] == [
        "model.yaml:1",
        "model.yaml:7, A",
        "model.yaml:11, A.x",
        "model.yaml:12, A.x",
        "model.yaml:13, A.y",
    ]


DOUBLING_ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"classes:", "no classes"),
        (b"- a", "a mapping"),
        (b"a: 1\n\tb: 2", "model.yaml:2"),
        (b"a: 1\n---\nb: 2", "single document"),
        (b"a: {p: Student[1].x}", "double quotes"),
        (b"a: 1\nb: caf\xe9", "model.yaml:2: the model file is not UTF-8"),
        (b"a: \x01", "U+0001"),
        (b"%YAML 1.7\n---\na: 1", "YAML"),
        (b'a: "\\UFFFFFFFF"', "YAML"),
        (b"a: *nowhere", "nowhere"),
        (b"a: &a [*a]", "contains itself"),
        (b"[" * 100_000, "32 deep"),
        (DOUBLING_ALIASES.encode(), "aliases repeat"),
        (b"#" * (limits.MAX_FILE_BYTES + 1), "4,000,000"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_invalid_file_raises_model_error(tmp_path, content, message):
    (tmp_path / "model.yaml").write_bytes(content)
    with pytest.raises(ModelError) as caught:
        load_model(tmp_path / "model.yaml")
    assert message in str(caught.value)


@pytest.mark.parametrize("name", ["absent.yaml", "."])
def test_missing_file_or_directory_raises_model_error(tmp_path, name):
    with pytest.raises(ModelError, match="cannot read the model file"):
        load_model(tmp_path / name)


def test_file_with_bom_and_crlf(tmp_path):
    (tmp_path / "model.yaml").write_bytes(b"\xef\xbb\xbfclasses:\r\n  A:\r\n    table: a\r\n")
    assert load_model(tmp_path / "model.yaml").classes["a"].table == "a"
