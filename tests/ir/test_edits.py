"""Templates are frozen, an edit leaves the original query valid, and features reuse one compiled model."""

import pandas as pd
import pytest

import prmdb
from prmdb.compiler.model import CompiledModel
from prmdb.compiler.pruning import build_template_graph
from prmdb.engines.settings import resolve_settings
from prmdb.ir.edits import retract_all_evidence
from prmdb.options import InferenceOptions, QueryModifiers
from prmdb.planner.planner import solve_marginals
from prmdb.planner.problem import TemplateProblem
from prmdb.session import compile_query, open_project

MODEL = """
classes:
  Day:
    table: day
    attributes:
      rain: {p: 0.2}
      wet: {p: [rain: 0.9, else: 0.1]}
      slippery: {p: [wet: 0.7, else: 0.3]}
"""
TABLES = {"day": pd.DataFrame({"id": range(10), "wet": [True, False] * 5})}
RAIN_GIVEN_WET = 0.2 * 0.9 / (0.2 * 0.9 + 0.8 * 0.1)


@pytest.fixture
def model_path(tmp_path):
    (path := tmp_path / "model.yaml").write_text(MODEL)
    return path


@pytest.fixture
def query(model_path):
    project = open_project(model_path, TABLES)
    with project.connect_source(InferenceOptions()) as source:
        yield compile_query(source, project.model, QueryModifiers())


@pytest.fixture
def compiled_models(monkeypatch):
    """A list that receives each model that is compiled."""
    instances, initialize = [], CompiledModel.__init__

    def record_instance(self, *arguments, **keywords):
        instances.append(self)
        initialize(self, *arguments, **keywords)

    monkeypatch.setattr(CompiledModel, "__init__", record_instance)
    return instances


def build_graph(query, text):
    return build_template_graph(query, [query.compile_target(text)], use_all_evidence=False)


def compute_probability(graph):
    result = solve_marginals(TemplateProblem(graph, resolve_settings(InferenceOptions())))
    _, marginals = result.get_marginals(graph.targets[0], None)
    return sum(
        probability
        for state_index, probability in zip(marginals.state_indices, marginals.probabilities, strict=True)
        if marginals.states.values[state_index]
    )


def test_assignment_to_template_raises(query):
    graph = build_graph(query.add_evidence("Day[0].slippery"), "Day[0].rain")
    for template in (*query.get_attributes().values(), *graph.templates, graph.targets[0].template):
        with pytest.raises(AttributeError, match="frozen"):
            template.observed_value = None
    with pytest.raises(TypeError):
        graph.templates[0].parent_filters[None] = None


@pytest.mark.parametrize(
    ("edit", "text", "expected"),
    [
        ("forget_observations", "Day[0].wet", 0.2),
        ("add_intervention", "Day[0].wet=true", 0.2),
        ("add_intervention", "Day[0].rain=false", 0),
        ("add_evidence", "Day[0].rain", 1),
        ("add_virtual_evidence", "Day[0].rain = true: 1, false: 2.25", 0.5),
    ],
)
def test_edit_leaves_original_query_and_graph_unchanged(query, edit, text, expected):
    earlier_graph = build_graph(query, "Day[0].rain")
    edited_query = getattr(query, edit)(text)
    assert compute_probability(build_graph(edited_query, "Day[0].rain")) == pytest.approx(expected)
    assert compute_probability(earlier_graph) == pytest.approx(RAIN_GIVEN_WET)
    assert compute_probability(build_graph(query, "Day[0].rain")) == pytest.approx(RAIN_GIVEN_WET)


def test_interventions_on_sibling_queries_do_not_conflict(query):
    edited_queries = [query.add_intervention(f"Day[0].wet={state}") for state in ("true", "false")]
    probabilities = [compute_probability(build_graph(edited, "Day[0].slippery")) for edited in edited_queries]
    assert probabilities == pytest.approx([0.7, 0.3])


def test_replace_templates_relinks_children(query):
    graph = build_graph(query, "Day[0].slippery")
    (wet,) = graph.targets[0].template.get_parent_templates()
    edited_graph = graph.replace_templates([retract_all_evidence(wet)])
    (edited_wet,) = edited_graph.targets[0].template.get_parent_templates()
    assert edited_wet == wet
    assert edited_wet.observed_value is None
    assert compute_probability(graph) == pytest.approx(0.7)


def test_backtest_compiles_model_once(model_path, compiled_models):
    scores = prmdb.open(model_path, db=TABLES).backtest("Day.wet")
    assert len(scores) > 2
    assert len(compiled_models) == 1


def test_whatif_that_replaces_observations_compiles_model_once(model_path, compiled_models):
    lines = {"scenario": "dry", "action": "observe", "class": "Day", "key": 0, "attribute": "wet", "value": "false"}
    result = prmdb.open(model_path, db=TABLES).whatif(pd.DataFrame([lines]), "Day[0].rain")
    assert list(result.probability[result.state == "true"]) == pytest.approx([0.02 / (0.02 + 0.72)])
    assert len(compiled_models) == 1


def test_parameters_with_equal_initial_values_stay_distinct(tmp_path):
    (path := tmp_path / "model.yaml").write_text("""
parameters: {a: 0.5, b: 0.5}
classes: {T: {table: t, attributes: {x: {p: [id < 400: a, else: b]}}}}
""")
    table = pd.DataFrame({"id": range(800), "x": [True] * 300 + [False] * 400 + [True] * 100})
    estimates = prmdb.open(path, db={"t": table}).learn(out=tmp_path / "fitted.yaml")
    assert list(estimates.value) == pytest.approx([0.75, 0.25], abs=0.01)
