"""The class dependency graph and its SVG rendering."""

import re
from itertools import combinations
from pathlib import Path
from random import Random
from xml.etree import ElementTree

import pytest

import prmdb
from prmdb.options import InferenceOptions
from prmdb.report import svg as drawing
from prmdb.report.graph import build_class_graph
from prmdb.report.layout import ClusterEdge, ClusterSpec, compute_layout
from prmdb.session import open_project
from prmdb_datasets import university
from report.school import write_and_open_model

FAMILY = """
parameters: {rate: 0.1}
classes:
  Person:
    rows: [{id: 1, age: 40}, {id: 2, mother_id: 1, age: 9, ill: true}]
    references:
      mother: {to: Person, via: mother_id, fill: none}
    attributes:
      state: {p: "coalesce(mother.state::INT, rate)"}
      level: {states: [1, 2], p: {weights: state * age}}
      ill: {parents: [level, state]}
  Child:
    extends: Person
    where: age < 18
    attributes:
      absent: {value: "ill OR Person[1].ill"}
"""
MACHINES = """
classes:
  Part:
    attributes: {powered: {}}
  Fitter:
    rows: [{id: 1}, {id: 2}]
    attributes: {keen: {p: 0.5}}
  Machine:
    references:
      parts: {to: Part, count: size, bind: {powered: power}}
      spare: {to: Part, bind: {powered: false}}
      fitter: {to: Fitter, fill: {among: Fitter, weight: 1 + candidate.keen::INT}}
    attributes:
      power: {p: 0.9}
      size: {states: [1, 2], p: {weights: 1}}
      runs: {value: bool_or(parts.powered) AND fitter.keen}
"""


def load_class_graph(path):
    return build_class_graph(open_project(path), InferenceOptions())


def index_dependencies(graph):
    return {
        (f"{dependency.parent.owner}.{dependency.parent.name}", dependency.child.name): dependency
        for dependency in graph.dependencies
    }


def get_svg_titles(svg):
    return [element.text for element in ElementTree.fromstring(svg).iterfind(".//{*}title")]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return prmdb.open(university.MODEL, university.generate(tmp_path_factory.mktemp("demo") / "u.duckdb", 36))


def test_graph_includes_foreign_keys_and_aggregates(demo):
    graph = build_class_graph(demo._project, InferenceOptions())
    assert {(relation.source, *relation.names) for relation in graph.relations} == {
        *(("Registration", name) for name in ("student", "course", "professor")),
        ("Resit", "registration"),
    }
    dependencies = index_dependencies(graph)
    assert {pair for pair, dependency in dependencies.items() if dependency.is_aggregate} == {
        ("Registration.points", "gpa"),
        ("Resit.points", "points"),
    }
    assert dependencies["Course.difficult", "points"].chains == ("registration.course.difficult",)
    assert [
        attribute.name for model_class in graph.classes for attribute in model_class.attributes if attribute.is_recorded
    ] == ["grade"]


def test_a_model_is_drawn_before_it_is_learned(tmp_path):
    write_and_open_model(tmp_path, FAMILY)
    graph = load_class_graph(tmp_path / "school.yaml")
    assert {pair: dependency.chains for pair, dependency in index_dependencies(graph).items()} == {
        ("Person.state", "state"): ("mother.state",),
        ("Person.level", "ill"): ("level",),
        ("Person.state", "ill"): ("state",),
        ("Person.ill", "absent"): ("ill", "Person.ill"),
    }
    assert graph.relations == (("Person", "Person", ("mother",)), ("Child", "Person", ()))
    assert "↻ mother" in drawing.render_svg(graph)


def test_bindings_counts_and_choices_are_drawn(tmp_path):
    write_and_open_model(tmp_path, MACHINES)
    graph = load_class_graph(tmp_path / "school.yaml")
    assert {pair: dependency.is_aggregate for pair, dependency in index_dependencies(graph).items()} == {
        ("Machine.power", "powered"): False,
        ("Machine.size", "parts"): False,
        ("Machine.parts", "runs"): False,
        ("Part.powered", "runs"): True,
        ("Fitter.keen", "fitter"): False,
        ("Fitter.keen", "runs"): False,
        ("Machine.fitter", "runs"): False,
    }
    assert set(graph.relations) == {("Machine", "Part", ("parts", "spare")), ("Machine", "Fitter", ("fitter",))}
    assert ">no rows<" in drawing.render_svg(graph)


def test_repr_svg_matches_report(tmp_path, capfd):
    model = write_and_open_model(tmp_path)
    for name in ("graph.svg", "graph.svg", "page.html"):
        model.report(tmp_path / name)
        assert model._repr_svg_() in (tmp_path / name).read_text(encoding="utf-8")
    assert "Exam.passed reads student.smart" in get_svg_titles(model._repr_svg_())
    assert capfd.readouterr().err == ""


def test_repr_svg_is_none_when_tables_are_missing(tmp_path):
    assert write_and_open_model(tmp_path, "database: gone.duckdb\nclasses: {A: {table: a}}")._repr_svg_() is None


def test_names_are_escaped_in_svg(tmp_path):
    text = r'classes: {"<b>&\"\a": {rows: [{id: 1}], attributes: {"]]></svg>": {states: ["<", "\e"], p: {"<": 1}}}}}'
    assert get_svg_titles(write_and_open_model(tmp_path, text)._repr_svg_()) == [
        '<b>&"\ufffd',
        '<b>&"\ufffd.]]></svg>: <, \ufffd',
    ]


def test_large_model_omits_attributes(tmp_path):
    attributes = ", ".join(f"x{index}: {{p: 0.5}}" for index in range(drawing.MAX_ATTRIBUTES + 1))
    svg = write_and_open_model(
        tmp_path, f"classes: {{Net: {{rows: [{{id: 1}}], attributes: {{{attributes}}}}}}}"
    )._repr_svg_()
    assert get_svg_titles(svg) == ["Net"] and "151 attributes" in svg


def test_report_omits_graph_above_class_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(drawing, "MAX_CLASSES", 1)
    model = write_and_open_model(tmp_path)
    model.report(tmp_path / "a.html")
    assert "too many classes to draw" in (tmp_path / "a.html").read_text(encoding="utf-8")
    with pytest.raises(prmdb.RefusedError, match="class graph"):
        model.report(tmp_path / "a.svg")


def test_documented_svg_matches_demo(demo):
    documented_svg = (Path(__file__).parents[2] / "docs" / "university.svg").read_text(encoding="utf-8")
    assert get_svg_titles(documented_svg) == get_svg_titles(demo._repr_svg_())


def has_overlap(first, second):
    return all(
        first[index] < second[index] + second[index + 2] and second[index] < first[index] + first[index + 2]
        for index in (0, 1)
    )


@pytest.mark.parametrize("seed", range(25))
def test_layout_boxes_do_not_overlap_with_cycles(seed):
    rng = Random(seed)
    sizes = [[(rng.randint(30, 150), 26)] * rng.randint(index == 0, 4) for index in range(rng.randint(2, 6))]
    owners = [index for index, member_sizes in enumerate(sizes) for _ in member_sizes]
    pairs = [tuple(rng.choices(range(len(owners)), k=2)) for _ in owners]
    edges = [ClusterEdge(*rng.sample(range(len(sizes)), 2), (60, 14)) for _ in sizes]
    layout = compute_layout([ClusterSpec((90, 16), member_sizes) for member_sizes in sizes], pairs, edges)
    for boxes in (layout.clusters, layout.members + layout.headings):
        assert not any(has_overlap(*pair) for pair in combinations(boxes, 2))
    assert all(has_overlap(box, layout.clusters[owner]) for box, owner in zip(layout.members, owners, strict=True))
    for (_, child), curve in zip(pairs, layout.member_edges, strict=True):
        x, y = map(float, re.split("[, ]", curve.head)[:2])
        assert has_overlap((x - 3, y - 3, 6, 6), layout.members[child])
