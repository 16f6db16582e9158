"""Uncertain references and types in worlds, scenarios and views."""

import duckdb
import pytest

import prmdb
from fixtures.result_helpers import get_distribution, get_error_message, get_probabilities, get_probability

SCHOOL = """
    Professor:
      rows: [{id: ada, hours: 1}, {id: ben, hours: 3}]
      attributes: {good: {p: 0.5}}
    Course:
      rows: [{id: db, teacher_id: ada, kind: art}, {id: ml}]
      references:
        teacher: {to: Professor, via: teacher_id, inverse: courses, fill: {among: Professor, weight: candidate.hours}}
        room: {to: Room}
      attributes: {kind: {states: [art, math], p: {art: 0.6, math: 0.4}}}
    Math: {extends: Course, where: kind = 'math', attributes: {proofs: {p: 0.5}}}
    Room: {attributes: {warm: {p: 0.5}}}
"""


def build_scenario_sql(*lines):
    values = ", ".join(str((f"s{index}", *line.split(" "))) for index, line in enumerate(lines))
    return f"FROM (VALUES {values}) t(scenario, action, class, key, attribute, value)"


def test_simulate_fills_keys_and_filters_uncertain_subclass(open_classes):
    model = open_classes(SCHOOL)
    result = model.simulate(
        "SELECT hours FROM Course JOIN Professor ON teacher_id = Professor.id WHERE Course.id = 'ml'"
    )
    assert dict(zip(result.hours, result.probability, strict=True)) == pytest.approx({1: 0.25, 3: 0.75}, abs=0.02)
    result = model.simulate("SELECT count(*) AS n FROM Math")
    assert dict(zip(result.n, result.probability, strict=True)) == pytest.approx({0: 0.6, 1: 0.4}, abs=0.02)
    assert "Room has no rows" in get_error_message(model.simulate, "FROM Room")


def test_sample_writes_sampled_key(open_classes, tmp_path):
    summary = open_classes(SCHOOL).sample(tmp_path / "world.duckdb", given="Course[ml].teacher = ben")
    assert "Generic instances are summed out" in " ".join(summary.attrs["notes"])
    with duckdb.connect(tmp_path / "world.duckdb") as world:
        assert world.sql("SELECT id, teacher_id FROM Course").fetchall() == [("db", "ada"), ("ml", "ben")]


def test_scenarios_observe_a_reference_and_change_its_candidates(open_classes):
    lines = build_scenario_sql("observe Course ml teacher ben", "set Professor ada hours 9", "add Professor cy hours 4")
    result = open_classes(SCHOOL).whatif(lines, "count(Professor[ada].courses)")
    assert list(result[result.state == "2"].probability) == pytest.approx([0, 0.75, 0.125])


def test_a_stored_key_is_replaced_or_forgotten_like_an_observation(open_classes):
    model, count = open_classes(SCHOOL), "count(Professor[ada].courses)"
    lines = build_scenario_sql("observe Course db teacher ben", "do Course ml teacher ada", "forget Course db teacher ")
    result = model.whatif(lines, count)
    assert list(result[result.state == "1"].probability) == pytest.approx([0.25, 0, 0.375])
    assert get_probability(model.query(count, forget="Course[db].teacher"), "1") == pytest.approx(0.375)
    assert "did you mean ben?" in get_error_message(model.query, "Course[ml].teacher = bem")


def test_among_is_restricted_to_reference_target_class(open_classes):
    text = SCHOOL + "    Exam: {rows: [{id: 1}], references: {course: {to: Math, fill: %s}}}"
    assert get_distribution(open_classes(text % "{among: Course}").query("Exam[1].course")) == pytest.approx(
        {"ml": 0.4, "NULL": 0.6}
    )
    assert "is a Course, and the reference is to Math" in get_error_message(open_classes(text % "'Course[db]'").check)


def test_count_is_positive_for_owner_reached_from_filler(open_classes):
    model = open_classes("""
        Nest:
          references: {eggs: {to: Egg, count: clutch, inverse: nest}}
          attributes: {clutch: {states: [0, 1, 2], p: {0: 0.5, 1: 0.3, 2: 0.2}}}
        Egg: {references: {nest: {to: Nest}}}
    """)
    result = model.query("(x.nest.clutch, count(x.nest.eggs))", new="x=Egg")
    assert get_distribution(result) == pytest.approx({"(1, 1)": 0.6, "(2, 2)": 0.4})


def test_do_sets_an_uncertain_reference_and_a_new_instance_joins_the_inverse(open_classes):
    model = open_classes(SCHOOL)
    assert get_distribution(model.query("count(Professor[ada].courses)", do="Course[ml].teacher = ada")) == {"2": 1}
    assert get_probability(model.query("count(Professor[ada].courses)", new="x=Course"), "3") == pytest.approx(1 / 16)


def test_generic_instance_of_uncertain_subclass_satisfies_predicate(open_classes):
    assert get_distribution(open_classes(SCHOOL).query("(x.kind, x.proofs)", new="x=Math")) == {
        "(math, false)": 0.5,
        "(math, true)": 0.5,
    }


def test_views_include_reference_and_omit_rowless_class(open_classes, tmp_path):
    summary = open_classes(SCHOOL).infer(out=tmp_path / "results.duckdb")
    assert "posterior.room" not in list(summary.view.str.lower())
    assert "no view of Room" in " ".join(summary.attrs["notes"])
    with duckdb.connect(tmp_path / "results.duckdb") as results:
        assert results.sql("SELECT teacher FROM posterior.course ORDER BY id").fetchall() == [("ada",), ("ben",)]


def test_a_reference_named_after_a_foreign_key_fills_that_key(tmp_path):
    with duckdb.connect(tmp_path / "school.duckdb") as school:
        school.sql("""CREATE TABLE professor (id INT PRIMARY KEY, good BOOL); INSERT INTO professor VALUES (1, true);
            CREATE TABLE course (id INT, professor_id INT REFERENCES professor);
            INSERT INTO course VALUES (1, 1), (2, NULL)""")
    model = tmp_path / "keyed.yaml"
    model.write_text("""{database: school.duckdb, classes: {
        Professor: {table: professor, attributes: {good: {p: 0.25}}},
        Course: {table: course, references: {professor: {to: Professor, fill: generic}}}}}""")
    result = prmdb.open(model).query("Course.professor.good")
    assert list(result[result.state == "true"].probability) == [1, 0.25]


def test_sampled_composite_key_is_joinable(open_classes, tmp_path):
    model = open_classes("""
        Room: {rows: [{wing: a, door: 1}, {wing: b, door: 2}], key: [wing, door]}
        Exam:
          rows: [{id: 1, w: a, d: 1}, {id: 2}]
          references: {room: {to: Room, via: [w, d], fill: {among: Room, weight: candidate.door - 1}}}
    """)
    result = model.simulate("SELECT id, wing FROM Exam JOIN Room ON (w, d) = (wing, door)", worlds=10)
    assert result[["id", "wing", "probability"]].values.tolist() == [[1, "a", 1], [2, "b", 1]]
    model.sample(tmp_path / "world.duckdb")
    with duckdb.connect(tmp_path / "world.duckdb") as world:
        assert world.sql("SELECT id, w, d FROM Exam").fetchall() == [(1, "a", 1), (2, "b", 2)]
    assert list(model.whatif(build_scenario_sql("observe Exam 2 room b,2"), "Exam[2].room").method) == ["exact"]
    assert "b,3 is not a key of Room" in get_error_message(
        model.whatif, build_scenario_sql("observe Exam 2 room b,3"), "Exam[2].room"
    )


def test_reference_equality_is_instance_identity(open_classes):
    model = open_classes("""
        Person:
          rows: [{id: ann}, {id: bea, mother_id: ann}]
          references:
            mother: {to: Person, via: mother_id, fill: generic}
            sister: {to: Person, bind: {mother: mother}}
            carer: {to: Person, fill: [at_home: mother, else: generic]}
          attributes: {at_home: {p: 0.25}, full: {value: sister.mother = mother}}
    """)
    expressions = [
        "Person.full",
        "Person.carer = Person.mother",
        "Person[ann].mother <> Person[bea].mother",
        "x.sister.full",
    ]
    assert list(get_probabilities(model.query(*expressions, new="x=Person")).values()) == pytest.approx(
        [1, 1, 0.25, 0.25, 1, 1]
    )
