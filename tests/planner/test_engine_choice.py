"""The planner alone chooses an engine, and `explain --plan` prints the plan that runs."""

import ast
from pathlib import Path

import pytest

import prmdb
from prmdb.engines.base import Operation, Unsupported
from prmdb.planner import planner

PACKAGE_DIRECTORY = Path(prmdb.__file__).parent
# On these objects, `method` is the label of a result or the kind of a SQL join, not the option.
OTHER_METHOD_OWNERS = {
    "self",
    "run",
    "view",
    "result",
    "inference_result",
    "answers",
    "posterior",
    "posteriors",
    "self._baseline",
    "joint",
    "self.posteriors[0]",
    "sampler",
    "forecast",
    "join",
    "node",
}
TEAMS = """
classes:
  Team:
    rows: [{id: 1}, {id: 2}]
    attributes:
      strong: {p: 0.4}
  Game:
    rows: [{id: 1, home_id: 1, away_id: 2}]
    references:
      home: {to: Team, via: home_id}
      away: {to: Team, via: away_id}
    attributes:
      won: {p: CASE WHEN %s THEN 0.9 ELSE 0.3 END}
"""
MODELS = {"hierarchy": TEAMS % "home.strong", "two teams": TEAMS % "home.strong AND NOT away.strong"}
PLAN_LINES = {
    "hierarchical SQL": "Plan: exact, by hierarchical SQL, in DuckDB",
    "ground elimination": "Plan: exact, on the ground network, in NumPy",
    "Gibbs sampling": "Plan: sampled, on the ground network, in NumPy",
    "belief propagation": "Plan: belief propagation, on the ground network, in NumPy",
}


def test_only_planner_and_option_validation_read_method_and_executor():
    readers = set()
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute) and (
                node.attr == "executor"
                or (node.attr == "method" and ast.unparse(node.value) not in OTHER_METHOD_OWNERS)
            ):
                readers.add(path.relative_to(PACKAGE_DIRECTORY).as_posix())
    assert readers - {"options.py"} == {"planner/planner.py", "engines/settings.py"}


@pytest.fixture
def executed_engines(monkeypatch):
    """The names of the engines whose plans have run."""
    names = []
    for engine_class in (type(entry.engine) for entry in planner.ENGINES):

        def run_plan(engine, plan, original=engine_class.run_plan):
            names.append(engine.name)
            return original(engine, plan)

        monkeypatch.setattr(engine_class, "run_plan", run_plan)
    return names


@pytest.mark.parametrize(
    ("model_name", "keywords", "tuning", "expected_engine"),
    [
        ("hierarchy", {}, {}, "ground elimination"),
        ("hierarchy", {}, {"min_variables_for_sql": 0}, "hierarchical SQL"),
        ("hierarchy", {"executor": "duckdb"}, {}, "hierarchical SQL"),
        ("hierarchy", {"executor": "numpy"}, {"min_variables_for_sql": 0}, "ground elimination"),
        ("hierarchy", {"method": "sample"}, {"min_variables_for_sql": 0}, "Gibbs sampling"),
        ("two teams", {}, {"min_variables_for_sql": 0}, "ground elimination"),
        ("two teams", {}, {"max_factor_size": 2}, "Gibbs sampling"),
        ("two teams", {"method": "bp"}, {}, "belief propagation"),
    ],
)
def test_explained_plan_is_the_plan_that_runs(
    open_model, set_tuning, executed_engines, model_name, keywords, tuning, expected_engine
):
    set_tuning(**tuning)
    model = open_model(MODELS[model_name])
    assert PLAN_LINES[expected_engine] in model.explain("Game[1].won", plan=True, **keywords).splitlines()
    assert executed_engines == []
    model.query("Game[1].won", **keywords)
    assert executed_engines == [expected_engine]


@pytest.mark.parametrize(("state_count", "expected_engine"), [(2, "hierarchical SQL"), (300, "ground elimination")])
def test_infer_prefers_a_narrow_hierarchical_plan_on_thousands_of_rows(open_model, state_count, expected_engine):
    states = f"{{from: 1, to: {state_count}}}"
    text = f"classes: {{Die: {{table: die, attributes: {{face: {{states: {states}, p: {{weights: state}}}}}}}}}}"
    model = open_model(text, "CREATE TABLE die AS FROM range(5000) t(id)")
    assert PLAN_LINES[expected_engine] in model.explain(plan=True).splitlines()


@pytest.mark.parametrize("keywords", [{"executor": "duckdb"}, {"method": "exact"}])
def test_explain_plan_and_query_raise_the_same_refusal(open_model, set_tuning, keywords):
    set_tuning(max_factor_size=2)
    model = open_model(MODELS["two teams"])
    with pytest.raises(prmdb.RefusedError) as query_error:
        model.query("Game[1].won", **keywords)
    with pytest.raises(prmdb.RefusedError) as plan_error:
        model.explain("Game[1].won", plan=True, **keywords)
    assert str(plan_error.value) == str(query_error.value)


@pytest.mark.parametrize(
    ("model_name", "keywords", "expected_text"),
    [
        ("hierarchy", {"executor": "numpy"}, "live views run in DuckDB"),
        ("hierarchy", {"method": "sample"}, "only exact inference"),
        ("two teams", {}, "no hierarchical plan"),
    ],
)
def test_explain_plan_and_infer_raise_the_same_live_refusal(open_model, model_name, keywords, expected_text):
    model = open_model(MODELS[model_name])
    with pytest.raises(prmdb.RefusedError, match=expected_text) as infer_error:
        model.infer(live=True, **keywords)
    with pytest.raises(prmdb.RefusedError) as plan_error:
        model.explain(plan=True, live=True, **keywords)
    assert str(plan_error.value) == str(infer_error.value)


def test_new_engine_needs_only_a_list_entry_and_its_rejection_is_recorded(open_model, monkeypatch):
    class RejectingEngine:
        name, operations = "Gaussian", frozenset({Operation.MARGINALS})

        def build_plan(self, problem, request):
            raise Unsupported("no attribute is continuous")

    chosen_plans, run_plan = [], planner.run_plan
    monkeypatch.setattr(planner, "run_plan", lambda chosen: chosen_plans.append(chosen) or run_plan(chosen))
    monkeypatch.setattr(
        planner, "ENGINES", (planner.EngineEntry(RejectingEngine(), ("auto",), "numpy"), *planner.ENGINES)
    )
    open_model(MODELS["two teams"]).query("Game[1].won")
    (chosen,) = chosen_plans
    assert chosen.engine.name == "ground elimination"
    assert [rejection.engine.name for rejection in chosen.rejections] == [
        "Gaussian",
        "hierarchical SQL",
        "ground elimination in batches",
        "tilted convolution",
        "ground elimination with indicators",
    ]
    assert chosen.rejections[0].reason == "no attribute is continuous"
