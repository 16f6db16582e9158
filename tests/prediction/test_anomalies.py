"""`anomalies` on models whose leave-one-out predictives have a closed form, a quadrature or a run with `forget`."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import special, stats

import prmdb
from oracle.linear_normal import generate_linear_normal_case

GRID = np.linspace(-6, 6, 2001)
UNITS = """
classes:
  Unit:
    rows: [{id: 1}]
    attributes:
      level: {p: {normal: 0, sd: 1}}
  Day:
    sql: SELECT *, 1 AS unit_id FROM day
    references: {unit: {to: Unit, via: unit_id}}
    attributes:
      sales: {p: {poisson: exp(unit.level)}}
      rain: {p: {logit: unit.level}}
"""
MACHINES = """
classes:
  Machine:
    sql: SELECT DISTINCT machine_id AS id FROM part
    attributes:
      worn: {p: PRIOR}
  Part:
    table: part
    references: {machine: {to: Machine, via: machine_id}}
    attributes:
      fails: {p: [{machine.worn: 0.9}, {else: RATE}]}
"""


@pytest.fixture
def forbid_separate_runs(monkeypatch):
    monkeypatch.delattr("prmdb.prediction.anomalies.record_separate_runs")


def open_machines(open_model, fails, machine_ids=1, prior="0.3", rate="0.2", text=MACHINES):
    parts = pd.DataFrame({"id": range(len(fails)), "machine_id": machine_ids, "fails": fails})
    return open_model(text.replace("PRIOR", prior).replace("RATE", rate), part=parts)


def assert_matches_forget(model, frame, name, **keywords):
    for row in frame.itertuples():
        variable = name.replace(".", f"[{row.id}].")
        expected = model.query(variable, forget=variable, **keywords).set_index("state")["probability"]
        assert row.probability == approx(expected[str(row.observed).lower()], abs=2 * row.error + 1e-12)
        assert row.method != "exact" or str(row.expected).lower() == expected.idxmax()


def test_columns_order_and_selection(open_model):
    model = open_machines(open_model, [True, True, False, None, True])
    frame = model.anomalies("Part.fails", with_=["machine_id", "id"], given="Part[3].fails")
    assert list(frame.columns) == [
        "id",
        "machine_id",
        "observed",
        "expected",
        "probability",
        "p_value",
        "error",
        "method",
    ]
    assert frame["id"].tolist() == [2, 0, 1, 4]
    assert frame["p_value"].tolist() == approx([frame["probability"][0], 1, 1, 1])
    assert_matches_forget(model, frame, "Part.fails", given="Part[3].fails")
    selected = model.anomalies("Part.fails", where="id <> 2", top=1, given="Part[3].fails")
    assert selected[["id", "probability"]].to_numpy().tolist() == [[0, approx(frame["probability"][1])]]
    assert model.anomalies("Part.fails", where="id = 3").attrs["notes"] == ["Part.fails is observed on no row."]


@pytest.mark.usefixtures("forbid_separate_runs")
def test_hierarchical_plan_keeps_small_probabilities(open_model, set_tuning):
    set_tuning(min_variables_for_sql=0)
    model = open_machines(open_model, [True, False, False, True, True], [1, 1, 1, 2, 2], "1e-30", "1e-20")
    frame = model.anomalies("Part.fails")
    assert frame["id"][0] == 0
    assert frame["probability"][0] == approx(1e-20 + 0.9e-32, rel=1e-9, abs=0)


def test_impossible_observation_has_probability_zero(open_model):
    model = open_machines(open_model, [False, False, True], [1, 1, 2], prior="0", rate="0")
    assert model.anomalies("Part.fails")[["id", "probability"]].to_numpy().tolist() == [[2, 0], [0, 1], [1, 1]]


def test_observation_as_improbable_as_epsilon_stays_evidence(open_model):
    model = open_machines(open_model, [True, False, False], prior="1e-200", rate="0")
    assert model.anomalies("Part.fails")["probability"].tolist() == approx([9e-203, 0.1, 0.1], rel=1e-9, abs=0)


def test_sampling_finds_observation_that_makes_rare_cause_likely(open_model):
    model = open_machines(open_model, [True, False, False], prior="1e-3", rate="1e-9")
    frame = model.anomalies("Part.fails", method="sample", tolerance=0.02)
    assert frame["id"][0] == 0
    assert_matches_forget(model, frame, "Part.fails")


def test_attribute_that_a_subclass_adds(open_model):
    text = f"{MACHINES}  Late: {{extends: Part, where: id > 0, attributes: {{bent: {{p: 0.3, observed: fails}}}}}}"
    model = open_machines(open_model, [True, True, None], text=text)
    assert model.anomalies("Late.bent")[["id", "probability"]].to_numpy().tolist() == [[1, approx(0.3)]]
    assert model.predict("Late.bent")[["id", "bent_true"]].to_numpy().tolist() == [[2, approx(0.3)]]


def test_row_with_frequency_is_retracted_whole(open_model):
    text = MACHINES.replace("table: part", "table: part\n    frequency: id + 1")
    model = open_machines(open_model, [True, False, True, False], [1, 1, 2, 2], text=text)
    assert_matches_forget(model, model.anomalies("Part.fails"), "Part.fails")


def test_batch_is_split_where_retraction_makes_plan_too_wide(open_model, set_tuning):
    set_tuning(max_factor_size=8)
    text = """
classes:
  Node:
    sql: SELECT range AS id, range % 3 = 0 AS lit FROM range(6)
    attributes: {lit: {p: 0.4}}
  Edge:
    sql: SELECT 6 * a.id + b.id AS id, a.id AS a_id, b.id AS b_id, b.id = 3 AS holds
      FROM range(6) a(id), range(6) b(id) WHERE a.id < b.id
    references: {a: {to: Node, via: a_id}, b: {to: Node, via: b_id}}
    attributes: {holds: {p: [{a.lit = b.lit: 0.7}, {else: 0.2}]}}
"""
    model = open_model(text)
    frame = model.anomalies("Node.lit")
    assert set(frame["method"]) == {"exact"}
    assert_matches_forget(model, frame, "Node.lit")


@pytest.mark.usefixtures("forbid_separate_runs")
def test_linear_normal_observations_with_children_are_exact(open_model):
    case = generate_linear_normal_case(1)
    frame = open_model(case.text).anomalies("Game.margin")
    assert len(frame) == sum(name.endswith(".margin") for name in case.observations) > 2
    for row in frame.itertuples():
        others = {name: value for name, value in case.observations.items() if name != f"Game[{row.id}].margin"}
        mean, sd = case._replace(observations=others).compute_posterior(case.variables[f"Game[{row.id}].margin"])
        expected = (approx(mean), approx(2 * stats.norm.sf(abs(row.observed - mean) / sd)), 0, "exact")
        assert (row.expected, row.p_value, row.error, row.method) == expected
    assert frame["probability"].isna().all()


@pytest.mark.usefixtures("forbid_separate_runs")
def test_known_distribution_has_exact_tails(open_model):
    text = "classes: {Day: {table: day, attributes: {sales: {p: {poisson: size}}}}}"
    frame = open_model(text, day=pd.DataFrame({"id": [1, 2], "size": [9, 2], "sales": [1, 40]})).anomalies("Day.sales")
    assert frame[["id", "observed", "expected"]].to_numpy().tolist() == [[2, 40, 2], [1, 1, 9]]
    assert frame["p_value"].tolist() == approx([2 * stats.poisson.sf(39, 2), 2 * stats.poisson.cdf(1, 9)], abs=0)


@pytest.mark.parametrize(("name", "count"), [("sales", 20), ("rain", 20), ("sales", 2)])
def test_sampled_predictives_match_quadrature(open_model, request, name, count):
    if count > 2:
        request.getfixturevalue("forbid_separate_runs")
    values = np.random.default_rng(0).poisson(2, count) if name == "sales" else np.arange(count) % 4 == 0
    distribution = stats.poisson(np.exp(GRID)) if name == "sales" else stats.bernoulli(special.expit(GRID))
    model = open_model(UNITS, day=pd.DataFrame({"id": range(count), name: values}))
    frame = model.anomalies(f"Day.{name}", tolerance=0.02)
    assert (len(frame), set(frame["method"])) == (count, {"sampled"})
    for row in frame.itertuples():
        weights = special.softmax(
            stats.norm.logpdf(GRID) + distribution.logpmf(np.c_[np.delete(values, row.id)]).sum(0)
        )
        tail = min(weights @ distribution.cdf(row.observed), weights @ distribution.sf(row.observed - 1))
        actual = row.p_value if name == "sales" else row.probability
        expected = min(2 * tail, 1) if name == "sales" else weights @ distribution.pmf(row.observed)
        assert abs(actual - expected) <= 2 * row.error <= 2 * 0.02


@pytest.mark.parametrize(
    ("attribute", "keywords", "message"),
    [
        ("Machine.worn", {}, "never observed"),
        ("Part[1].fails", {}, "not an attribute of a class"),
        ("NOT Part.fails", {}, "not an attribute of a class"),
        ("Part.fails", {"top": 0}, "at least 1"),
        ("Part.fails", {"with_": "colour"}, "colour"),
        ("Part.fails", {"method": "laplace"}, "the model has none"),
    ],
)
def test_invalid_question_is_rejected(open_model, attribute, keywords, message):
    with pytest.raises(prmdb.QuestionError, match=message):
        open_machines(open_model, [True, False]).anomalies(attribute, **keywords)
