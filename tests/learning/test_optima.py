"""`learn` reaches the same optimum from any start, and reports convergence only when it has."""

import numpy as np
import pytest
from scipy.special import expit, logsumexp

from prmdb.learning.parameters import stochastic_em

GROUPS = """
parameters: {mu: START, step: 3}
classes:
  Group:
    sql: SELECT DISTINCT group_id AS id FROM mark
    attributes:
      level: {states: {from: -4, to: 4}, p: {weights: "exp(-pow(state / 1.5, 2) / 2)"}}
  Mark:
    table: mark
    references: {owner: {to: Group, via: group_id}}
    attributes:
      score: {states: {from: 0, to: 40}, p: {weights: "exp(-pow((state - mu - step * owner.level) / 3, 2) / 2)"}}
"""
GRAPH = """
classes:
  Person: {table: person, attributes: {cluster: {states: STATES, parents: []}}}
  Pair:
    table: pair
    references: {a: {to: Person, via: a_id}, b: {to: Person, via: b_id}}
    attributes:
      linked: {parents: [a.cluster, b.cluster]}
"""
SPREAD = """
parameters: {spread: 1}
classes:
  Die: {table: die, attributes: {face: {states: {from: -2, to: 2}, p: {weights: "exp(-pow(state / spread, 2) / 2)"}}}}
"""


def make_marks(levels=(-2, -1, -1, 0, 0, 0, 1, 1, 2), group_size=100):
    levels = np.array(levels)
    group_ids = np.repeat(np.arange(len(levels)), group_size)
    scores = np.random.default_rng(0).normal(20 + 3 * levels[group_ids], 3).round().astype(int)
    return {"mark": {"group_id": group_ids, "score": scores}}


def make_graph(cluster_count, within_rate, between_rate, size=60):
    first, second = np.tril_indices(size, -1)
    rates = np.where(first % cluster_count == second % cluster_count, within_rate, between_rate)
    linked = np.random.default_rng(0).random(len(rates)) < rates
    return {"person": {"id": np.arange(size)}, "pair": {"a_id": first, "b_id": second, "linked": linked}}


@pytest.mark.parametrize("method", ["exact", "sample"])
@pytest.mark.parametrize("start", ["14", "26"])
def test_mean_over_sharply_determined_effects_does_not_depend_on_the_start(learn_model, method, start):
    result = learn_model(GROUPS.replace("START", start), {"method": method}, **make_marks())
    assert list(result.value) == pytest.approx([20, 3], abs=0.3)
    assert result.attrs["notes"][0].startswith("Converged")


@pytest.mark.parametrize(
    ("cluster_count", "within_rate", "between_rate"), [(2, 0.7, 0.1), (2, 0.05, 0.4), (3, 0.6, 0.1), (4, 0.8, 0.1)]
)
@pytest.mark.parametrize("seed", [0, 1])
def test_graph_clusters_are_found(learn_model, cluster_count, within_rate, between_rate, seed):
    text = GRAPH.replace("STATES", str(list("abcd"[:cluster_count])))
    values = learn_model(text, {"seed": seed}, **make_graph(cluster_count, within_rate, between_rate)).value.to_numpy()
    expected = np.where(np.eye(cluster_count), within_rate, between_rate)
    assert values[:cluster_count] == pytest.approx(1 / cluster_count, abs=0.04)
    assert values[cluster_count:] == pytest.approx(expected.ravel(), abs=0.12)


@pytest.mark.parametrize("seed", range(3))
def test_mixture_with_many_components_recovers_all_weights(learn_model, seed):
    sizes = [150, 60, 20, 20, 15, 15]
    components = np.repeat(np.arange(6), sizes)
    person_ids, generator = np.repeat(np.arange(len(components)), 12), np.random.default_rng(0)
    marks = np.where(generator.random(len(person_ids)) < 0.7, components[person_ids], generator.integers(6, size=3360))
    text = """
    classes:
      Person: {table: person, attributes: {kind: {states: [a, b, c, d, e, f], parents: []}}}
      Answer:
        table: answer
        references: {person: {to: Person, via: person_id}}
        attributes: {mark: {states: {from: 0, to: 5}, parents: [person.kind]}}
    """
    tables = {"person": {"id": np.arange(len(components))}, "answer": {"person_id": person_ids, "mark": marks}}
    values = learn_model(text, {"seed": seed}, **tables).value.to_numpy()
    assert values[:6] == pytest.approx(np.array(sizes) / sum(sizes), abs=0.02)


def test_sampled_log_likelihood_matches_enumeration(learn_model, monkeypatch):
    estimates, estimate = [], stochastic_em.estimate_log_likelihoods
    monkeypatch.setattr(
        stochastic_em, "estimate_log_likelihoods", lambda *args: estimates.append(estimate(*args)) or estimates[-1]
    )
    tables = make_graph(2, 0.9, 0.1, size=14)
    values = learn_model(GRAPH.replace("STATES", "[a, b]"), {"method": "sample"}, **tables).value.to_numpy()
    clusters, pair = np.indices([2] * 14).reshape(14, -1), tables["pair"]
    rates = values[2:].reshape(2, 2)[clusters[pair["a_id"]], clusters[pair["b_id"]]]
    log_joints = np.log(np.where(pair["linked"][:, None], rates, 1 - rates)).sum(axis=0)
    # One chain sees one of the two labellings, so it may miss up to log(2).
    assert estimates[-1].mean() == pytest.approx(logsumexp(log_joints + np.log(values[clusters]).sum(axis=0)), abs=0.8)


@pytest.mark.parametrize("method", ["exact", "sample"])
def test_spread_with_no_finite_maximum_stays_finite_and_is_not_pinned(learn_model, method):
    result = learn_model(SPREAD, {"method": method}, die={"face": np.repeat([-2, -1, 0, 1, 2], [30, 20, 18, 20, 30])})
    assert 3 < result.value["spread"] < 20
    assert not result.pinned["spread"]


@pytest.mark.parametrize("method", ["exact", "sample"])
@pytest.mark.parametrize("report_count", [2, 5])
def test_search_that_times_out_is_not_reported_as_converged(learn_model, run_clock, method, report_count):
    fitting_stages = []

    def advance_clock(stage, _):
        fitting_stages.extend([stage] * stage.startswith("fitting"))
        run_clock.now = 95.0 * (len(fitting_stages) >= report_count)

    options = {"method": method, "max_seconds": 100, "progress": advance_clock}
    note = learn_model(GROUPS.replace("START", "14"), options, **make_marks()).attrs["notes"][0]
    assert note.startswith("Not converged")
    assert "raise max_seconds" in note


@pytest.mark.parametrize("start", [1e-5, 100, 1000])
def test_poisson_rate_is_fitted_from_a_saturated_start(learn_model, start):
    goals = np.random.default_rng(0).poisson(1.5, 500)
    text = f"""
    parameters: {{rate: {start}}}
    classes:
      Game: {{table: game, attributes: {{goals: {{states: {{from: 0, to: 9}}, p: {{poisson: rate}}}}}}}}
    """
    assert learn_model(text, game={"goals": goals}).value["rate"] == pytest.approx(goals.mean(), abs=0.02)


@pytest.mark.parametrize("start", [-200, -20, 20])
def test_logit_is_fitted_from_a_saturated_start(learn_model, start):
    ids = np.arange(1000)
    text = f"""
    parameters: {{intercept: {start}, slope: 0}}
    classes:
      Game: {{table: game, attributes: {{won: {{p: 1 / (1 + exp(-intercept - slope * rating))}}}}}}
    """
    values = learn_model(text, game={"rating": 2000 + ids % 2, "won": ids // 2 % 10 < 3 + 5 * (ids % 2)}).value
    probabilities = expit(values["intercept"] + values["slope"] * np.array([2000, 2001]))
    assert probabilities == pytest.approx([0.3, 0.8], abs=0.02)


@pytest.mark.parametrize(("levels", "step"), [((-3, -1, 0, 2), 4), ((-2, -1, 1, 2), 4.2)])
def test_scale_of_sharply_determined_effects_does_not_depend_on_the_start(learn_model, levels, step):
    text = GROUPS.replace("START", "20").replace("step: 3", f"step: {step}")
    assert list(learn_model(text, **make_marks(levels, 200)).value) == pytest.approx([20, 3], abs=0.3)
