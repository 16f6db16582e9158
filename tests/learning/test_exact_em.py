"""Exact EM, checked against hand-written likelihoods and the log evidence that `infer` reports for the fitted model."""

import re
from itertools import pairwise
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest
from ruamel.yaml import YAML
from scipy.optimize import minimize
from scipy.special import expit, logsumexp

import prmdb
from oracle.features import FAMILIES
from oracle.generator import CaseGenerator
from oracle.open_world.problems import generate_problem
from oracle.runner import CaseRunner, get_seeds
from prmdb.learning.parameters import fitting

MIXTURE = """
classes:
  Person:
    table: person
    attributes:
      kind: {states: [a, b, c], parents: []}
  Answer:
    table: answer
    references: {person: {to: Person, via: person_id}}
    attributes:
      mark: {states: [1, 2, 3], parents: [person.kind]}
"""
MARKS = np.array([[0.8, 0.15, 0.05], [0.1, 0.8, 0.1], [0.05, 0.15, 0.8]])


@pytest.fixture
def objective_traces(monkeypatch):
    """The objective after each EM step, for every restart of every fit."""
    traces, original_optimizer = [], fitting.run_exact_em

    def record_trace(*arguments):
        traces.append((result := original_optimizer(*arguments)).objectives)
        return result

    monkeypatch.setattr(fitting, "run_exact_em", record_trace)
    return traces


def assert_nondecreasing(traces):
    assert traces
    assert all(later >= earlier - 1e-9 * (1 + abs(earlier)) for trace in traces for earlier, later in pairwise(trace))


def parse_log_likelihood(result):
    return float(re.search(r"log likelihood is (\S+)\.$", result.attrs["notes"][0])[1].replace(",", ""))


def make_mixture_tables(person_count=600, answers_per_person=12):
    rng = np.random.default_rng(1)
    person_ids = np.repeat(np.arange(person_count), answers_per_person)
    components = rng.choice(3, person_count, p=[0.5, 0.2, 0.3])[person_ids]
    marks = 1 + (rng.random((len(person_ids), 1)) > MARKS[components].cumsum(axis=1)).sum(axis=1)
    masked_marks = pd.arrays.IntegerArray(marks, mask=rng.random(len(marks)) < 0.2)
    return {"person": {"id": np.arange(person_count)}, "answer": {"person_id": person_ids, "mark": masked_marks}}


@pytest.mark.parametrize("options", [{"seed": 0}, {"seed": 1}, {"seed": 2}, {"method": "sample"}], ids=str)
def test_latent_class_is_recovered_in_declared_state_order(learn_model, options):
    result = learn_model(MIXTURE, options, **make_mixture_tables())
    assert result.value.to_numpy() == pytest.approx([0.5, 0.2, 0.3, *MARKS.ravel()], abs=0.04)
    assert result.pinned.all()
    assert result.attrs["notes"][0].startswith("Converged")


def test_fitted_file_is_deterministic(learn_model, objective_traces):
    tables = make_mixture_tables(60)
    learn_model(MIXTURE, **tables)
    first = Path("fitted.yaml").read_text()
    learn_model(MIXTURE, {"threads": 1}, **tables)
    assert Path("fitted.yaml").read_text() == first
    assert_nondecreasing(objective_traces)


def test_estimates_and_standard_errors_match_direct_likelihood(learn_model, objective_traces):
    rng = np.random.default_rng(0)
    firm_ids, size = np.repeat(np.arange(500), 6), rng.integers(-2, 3, 3000) * 10_000
    wins = rng.random(3000) < expit(-0.5 + 2 * (rng.random(500) < 0.3)[firm_ids] + size / 25_000)
    result = learn_model(
        """
        parameters: {share: 0.5, base: 0, gain: 1, slope: 0}
        classes:
          Firm:
            table: firm
            attributes:
              keen: {p: share}
              level: {value: base + gain * keen::INT}
          Bid:
            table: bid
            references: {firm: {to: Firm, via: firm_id}}
            attributes:
              wins: {p: 1 / (1 + exp(-firm.level - slope * size))}
        """,
        firm={"id": np.arange(500)},
        bid={"firm_id": firm_ids, "size": size, "wins": wins},
    )
    units = np.array([1, 1, 1, 1e-4])

    def compute_loss(x):
        share, base, gain, slope = x * units
        logits = base + slope * size + np.array([[0], [gain]])
        by_firm = np.log(expit(np.where(wins, logits, -logits))).reshape(2, 500, 6).sum(axis=2)
        return -logsumexp(by_firm + np.log([[1 - share], [share]]), axis=0).sum()

    optimum = minimize(compute_loss, [0.3, -0.5, 2, 0.4], bounds=[(0.01, 0.99), *[(None, None)] * 3]).x
    steps = 1e-3 * np.eye(4)
    hessian_differences = [
        [
            compute_loss(optimum + a + b)
            - compute_loss(optimum + a - b)
            - compute_loss(optimum - a + b)
            + compute_loss(optimum - a - b)
            for a in steps
        ]
        for b in steps
    ]
    errors = np.sqrt(np.diag(np.linalg.inv(np.array(hessian_differences) / 4e-6)))
    assert (abs(result.value / units - optimum) < 0.2 * errors).all()
    assert (result.standard_error / units).to_numpy() == pytest.approx(errors, rel=0.05)
    assert parse_log_likelihood(result) == pytest.approx(-compute_loss(result.value.to_numpy() / units), abs=1e-3)
    assert_nondecreasing(objective_traces)


def test_symmetric_initialization_is_escaped(learn_model):
    text = MIXTURE.replace("{states: [a, b, c], parents: []}", "{p: 0.5}").replace(
        "{states: [1, 2, 3], parents: [person.kind]}", "{observed: mark = 1, p: [person.kind: high, else: low]}"
    )
    result = learn_model("parameters: {low: 0.5, high: 0.5}" + text, **make_mixture_tables(200))
    assert sorted(result.value) == pytest.approx([0.07, 0.8], abs=0.04)


def test_prior_keeps_estimates_finite_under_separation_and_unseen_state(learn_model):
    result = learn_model(
        """
        parameters: {edge: 0, chance: 1}
        classes:
          Game:
            table: game
            attributes:
              won: {p: 1 / (1 + exp(-edge))}
              played: {observed: won OR id = 0, p: chance * 0.5}
              result: {states: [lost, drew, won], parents: []}
        """,
        game={"id": range(20), "won": True, "result": "won"},
    ).value
    assert 3 < result["edge"] < 6
    assert 1.9 < result["chance"] < 2
    assert result["P(Game.result = lost)"] == pytest.approx(1 / 3 / 21)


def test_unidentified_parameters_are_reported(learn_model, objective_traces):
    rng = np.random.default_rng(0)
    result = learn_model(
        """
        parameters: {a: 0.1, b: 0.2, slope: 0, unused: 3, cutoff: 2, weight: 0.5}
        classes:
          T:
            table: t
            attributes:
              big: {value: x * weight > 1, states: [false, true]}
              y: {p: [x > cutoff AND big: 0.5, else: 1 / (1 + exp(-a - b - slope * x))]}
              cause: {parents: []}
              z: {parents: [cause]}
              w: {parents: [y]}
              never: {parents: [y]}
        """,
        t={"x": rng.integers(4, size=2000), **{name: rng.random(2000) < 0.4 for name in "yzw"}},
    )
    assert list(result.index[result.pinned]) == ["slope", "P(T.w = true | NOT y)", "P(T.w = true | y)"]
    assert list(result.value[["unused", "cutoff", "weight"]]) == [3, 2, 0.5]
    _, fixed_note, unidentified_note, _ = result.attrs["notes"]
    assert fixed_note.endswith(": cutoff, weight.")
    assert unidentified_note.endswith("a, b, unused, the table of T.cause, the table of T.z, the table of T.never.")
    # Only the prior determines a - b. Steps that overshoot in that direction make a run take hundreds of steps.
    assert max(map(len, objective_traces)) < 60


def test_parameter_of_generic_instances_is_learned(learn_model):
    result = learn_model(
        """
        parameters: {share: 0.5}
        classes:
          Advisor:
            attributes: {famous: {p: share}}
          Student:
            table: student
            references: {advisor: {to: Advisor}}
            attributes: {hired: {p: [advisor.famous: 0.9, else: 0.1]}}
        """,
        student={"hired": np.arange(1000) < 300},
    )
    assert result.value["share"] == pytest.approx(0.25, abs=0.002)


def test_impossible_data_is_reported(learn_model):
    with pytest.raises(prmdb.ImpossibleEvidenceError, match=r"T\[1\].x"):
        learn_model("classes: {T: {rows: [{x: true, y: true}], attributes: {x: {p: 0}, y: {parents: [x]}}}}")


def _add_learnable_tables(path, seed):
    """Rewrite the model at `path`: most attributes with `p` get its conditions as `parents`, and half of those lose
    `p`.
    """
    yaml, rng = YAML(), np.random.default_rng(seed)
    yaml.width = 10_000
    document = yaml.load(path)
    attributes = [
        candidate
        for class_spec in document["classes"].values()
        for candidate in (class_spec.get("attributes") or {}).values()
    ]
    for attribute in (
        candidate for candidate in attributes if "p" in candidate and "poisson" not in str(candidate["p"])
    ):
        cases = attribute["p"] if isinstance(attribute["p"], list) else []
        if rng.random() < 0.8:
            attribute["parents"] = [condition for case in cases for condition in case if condition != "else"]
            if rng.random() < 0.5:
                del attribute["p"]
    document.setdefault("parameters", {})["spare"] = 1
    yaml.dump(document, path)


@pytest.mark.seeded
@pytest.mark.parametrize(
    "family", ["chains", "zeros", "subclasses", "everything", "nested", "numbers", "among", "types"]
)
def test_fitted_model_log_evidence_matches_reported_likelihood(family, tmp_path, objective_traces):
    for seed_index in get_seeds(1):
        seed = f"learn{seed_index}"
        case = (
            CaseGenerator(seed, FAMILIES[family]) if family in FAMILIES else generate_problem(family, seed, True)
        ).case
        trial = CaseRunner(case, tmp_path / str(seed_index), seed_index)
        _add_learnable_tables(trial.model, seed_index)
        with trial.annotate_failures():
            result = prmdb.open(trial.model).learn(fitted := tmp_path / "fitted.yaml")
            prmdb.open(fitted).infer(out=(results := tmp_path / f"{seed_index}.duckdb"))
            with duckdb.connect(results) as connection:
                ((log_evidence,),) = connection.sql("SELECT log_evidence FROM posterior.run").fetchall()
            assert parse_log_likelihood(result) == pytest.approx(log_evidence, abs=1e-3)
            assert_nondecreasing(objective_traces)


def test_later_starts_stop_near_a_known_optimum(learn_model, objective_traces, monkeypatch):
    tables = make_mixture_tables(100)
    model = MIXTURE.replace("{states: [a, b, c], parents: []}", "{states: [a, b], p: {a: 0.7, b: 0.3}}")
    result, step_count = learn_model(model, **tables), sum(map(len, objective_traces))
    objective_traces.clear()
    monkeypatch.setattr("prmdb.learning.parameters.exact_em._MAX_SQUARED_DISTANCE", 0)
    pd.testing.assert_frame_equal(result, learn_model(model, **tables))
    assert step_count < sum(map(len, objective_traces))
