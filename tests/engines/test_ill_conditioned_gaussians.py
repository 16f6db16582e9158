"""Linear Gaussian models whose sds are many orders of magnitude apart, against rational arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import sparse

from oracle.runner import get_seeds
from prmdb.engines.gaussian import accuracy, analysis, ordering
from prmdb.engines.gaussian.decimal_factor import DecimalFactor
from prmdb.engines.gaussian.symbolic import SymbolicFactor, SymmetricPattern
from prmdb.errors import RefusedError


class RationalGaussian:
    """The moments of `variables`, which map a name to its intercept, its coefficient for each parent and its sd."""

    def __init__(self, variables, observations):
        self.names, size = list(variables), len(variables)
        self.means, loadings = np.full(size, Fraction(0)), np.full((size, size), Fraction(0))
        for index, (intercept, coefficients, sd) in enumerate(variables.values()):
            form = self.build_form(coefficients)
            self.means[index], loadings[index] = Fraction(intercept) + form @ self.means, form @ loadings
            loadings[index, index] = Fraction(sd)
        self.covariances, self.log_evidence = loadings @ loadings.T, 0
        for name, value in observations.items():
            index = self.names.index(name)
            column, residual = self.covariances[index], Fraction(value) - self.means[index]
            self.log_evidence -= (math.log(math.tau * column[index]) + residual**2 / column[index]) / 2
            self.means = self.means + column * residual / column[index]
            self.covariances = self.covariances - np.outer(column, column) / column[index]

    def build_form(self, coefficients):
        return np.array([Fraction(coefficients.get(name, 0)) for name in self.names])

    def compute_moments(self, coefficients):
        form = self.build_form(coefficients)
        return float(form @ self.means), math.sqrt(form @ self.covariances @ form)


def format_form(coefficients, prefix=""):
    return " + ".join(f"({coefficient}) * {prefix}{name}" for name, coefficient in coefficients.items()) or "0"


def format_attributes(variables):
    return [
        f"{name}: {{p: {{normal: {intercept} + {format_form(coefficients)}, sd: {sd:.17e}}}}}"
        for name, (intercept, coefficients, sd) in variables.items()
    ]


def build_linked_variables(ratio):
    return {"x": (3, {}, 1000), "y": (1, {"x": 0.7}, 1000 / ratio), "z": (0, {"y": 1}, 700)}


def assert_moments(frame, expected, tolerance=1e-7):
    means, sds = np.transpose(expected)
    assert set(frame.method) == {"exact"}
    np.testing.assert_allclose(frame.sd, sds, rtol=tolerance)
    assert (abs(frame["mean"] - means) <= tolerance * sds + 1e-14 * abs(frame["mean"]).max()).all()


@pytest.mark.parametrize("ratio", [1e3, 1e5, 1e6, 1e8])
def test_tight_link_under_a_vague_prior(open_single_class, ratio):
    variables, forms = build_linked_variables(ratio), [{"x": 1}, {"y": 1}, {"y": 1, "x": -0.7}]
    model = open_single_class(*format_attributes(variables), rows="[{id: 1, z: 250}]")
    oracle = RationalGaussian(variables, {"z": 250})
    assert_moments(model.query(*(format_form(form, "T[1].") for form in forms)), [*map(oracle.compute_moments, forms)])


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(2))
def test_random_network_with_extreme_sds(open_single_class, seed):
    rng, variables = np.random.default_rng(seed), {}
    for index in range(10):
        parents = rng.permutation(list(variables))[: rng.integers(1, 4)] if index > 2 else []
        sd = rng.choice([1e-4, 1e-4, 1, 1e3]) if index > 2 else 1e4
        variables[f"v{index}"] = (index, {name: rng.integers(1, 30) / 10 for name in parents}, sd)
    observations = {"v6": 12.5, "v9": -40}
    model = open_single_class(*format_attributes(variables), rows="[{id: 1, v6: 12.5, v9: -40}]")
    forms = [{name: 1} for name in variables if name not in observations]
    forms += [variables[name][1] | {name: -1} for name in ("v4", "v7")]
    frame, oracle = (
        model.query(*(format_form(form, "T[1].") for form in forms)),
        RationalGaussian(variables, observations),
    )
    assert_moments(frame, [*map(oracle.compute_moments, forms)])


def test_mixture_of_tight_links(open_single_class):
    model = open_single_class(
        "k: {p: 0.3}",
        "x: {p: {normal: 3, sd: 1000}}",
        "y: {p: {normal: 1 + x * CASE WHEN k THEN 0.7 ELSE 1.3 END, sd: 0.001}}",
        "z: {p: {normal: y, sd: 700}}",
        rows="[{id: 1, z: 250}]",
    )
    variables = build_linked_variables(1e6)
    oracles = [RationalGaussian(variables | {"y": (1, {"x": slope}, 0.001)}, {"z": 250}) for slope in (0.7, 1.3)]
    weights = np.exp([oracle.log_evidence for oracle in oracles]) * [0.3, 0.7]
    weights /= weights.sum()
    means, sds = np.transpose([oracle.compute_moments({"x": 1}) for oracle in oracles])
    mean = weights @ means
    assert_moments(model.query("T[1].x"), [(mean, np.sqrt(weights @ (sds**2 + (means - mean) ** 2)))])
    assert model.query("T[1].k").set_index("state").probability["true"] == approx(weights[0], abs=1e-9)


@pytest.mark.parametrize(("name", "link_sd"), [("y", 1e-3), ("z", 1e-3), ("z", 1e-4)])
def test_scenario_that_observes_through_a_tight_link(open_single_class, name, link_sd):
    variables = {"x": (3, {}, 1000), "y": (1, {"x": 0.7}, link_sd), "z": (0, {"x": 1}, link_sd)}
    model = open_single_class(*format_attributes(variables), rows="[{id: 1, z: 40}]" if name == "y" else "[{id: 1}]")
    line = {"scenario": "a", "action": "observe", "class": "T", "key": 1, "attribute": name, "value": 29}
    oracle = RationalGaussian(variables, {"z": 40} | {name: 29})
    assert_moments(model.whatif(pd.DataFrame([line]), "T[1].x"), [oracle.compute_moments({"x": 1})])


def test_inaccurate_answer_is_refused(open_single_class, monkeypatch):
    def open_linked(ratio):
        return open_single_class(*format_attributes(build_linked_variables(ratio)), rows="[{id: 1, z: 250}]")

    for executor in ("numpy", "duckdb"):
        with pytest.raises(RefusedError, match="rounding would change the answer"):
            open_linked(1e13).query("T[1].x", executor=executor)
    for name in ("_MAX_OPERATIONS", "_MAX_OPTIONAL_OPERATIONS", "_MAX_ANCHOR_COUNT"):
        monkeypatch.setattr(accuracy, name, 0)
    with pytest.raises(RefusedError, match="rounding would change the answer"):
        open_linked(1e6).query("T[1].x")


def test_deflated_factor_of_a_tight_link(open_single_class, monkeypatch):
    for name in ("_MAX_OPERATIONS", "_MAX_OPTIONAL_OPERATIONS"):
        monkeypatch.setattr(accuracy, name, 0)
    variables, forms = build_linked_variables(1e7), [{"x": 1}, {"y": 1, "x": -0.7}]
    model = open_single_class(*format_attributes(variables), rows="[{id: 1, z: 250}]")
    oracle = RationalGaussian(variables, {"z": 250})
    assert_moments(model.query(*(format_form(form, "T[1].") for form in forms)), [*map(oracle.compute_moments, forms)])


def test_deflated_factor_has_the_determinant_and_the_draws_of_its_matrix():
    design = np.array([[1e3, -1e3, 0], [0, 2e3, -2e3], [1e-5, 0, 0]])
    rows, columns = np.array([0, 1, 2, 1, 2]), np.array([0, 1, 2, 0, 1])
    symbolic, values = SymbolicFactor(SymmetricPattern(3, rows, columns)), (design.T @ design)[rows, columns]
    factor = accuracy.deflate_precision(symbolic, values, lambda vectors: design.T @ (design @ vectors))
    assert factor.log_determinant == approx(2 * math.log(1e3 * 2e3 * 1e-5), abs=1e-8)
    assert factor.get_pattern_covariances() == approx(1e10, rel=1e-8)
    draws = factor.draw_marginal(np.arange(3), 10_000, np.random.default_rng(0))
    assert np.cov(design @ draws) == approx(np.eye(3), abs=0.05)


@pytest.mark.parametrize(
    ("row_count", "prior_sd", "executor", "max_fetched_rows"),
    [(120, 1e6, "duckdb", 1000), (120, 1e6, "duckdb", 0), (120_000, 1e6, "numpy", 0), (120_000, 100, "iterative", 0)],
)
def test_crossed_effects_with_an_unidentified_intercept(
    open_model, set_tuning, monkeypatch, row_count, prior_sd, executor, max_fetched_rows
):
    """The design is balanced, so the grand mean and each contrast are independent."""
    set_tuning(max_fetched_rows=max_fetched_rows)
    monkeypatch.setattr(accuracy, "_MAX_OPERATIONS", 0)
    if executor == "iterative":
        monkeypatch.setattr(analysis, "MAX_CHOLESKY_FLOPS", 0)
        executor = "numpy"
    effect = f"attributes: {{u: {{p: {{normal: 0, sd: {prior_sd}}}}}}}"
    model = open_model(f"""
        classes:
          G: {{rows: [{{id: 0}}], {effect}}}
          A: {{sql: SELECT range AS id FROM range(5), {effect}}}
          B: {{sql: SELECT range AS id FROM range(12), {effect}}}
          C:
            sql: SELECT range AS id, 0 AS g_id, range % 5 AS a_id, range % 12 AS b_id, a_id AS y FROM range({row_count})
            references: {{g: {{to: G, via: g_id}}, a: {{to: A, via: a_id}}, b: {{to: B, via: b_id}}}}
            attributes: {{y: {{p: {{normal: g.u + a.u + b.u, sd: 1.2}}}}}}
    """)
    ratio = 1.2**2 / row_count / prior_sd**2
    gain, shrinkage = 1 / (1 + 1 / 5 + 1 / 12 + ratio), 1 / (1 + 5 * ratio)
    expected = [(2 * gain, prior_sd * (1 - gain) ** 0.5), (3 * shrinkage, 1.2 * (10 / row_count * shrinkage) ** 0.5)]
    assert_moments(model.query("G[0].u", "A[3].u - A[0].u", executor=executor), expected, tolerance=1e-6)


def test_sampled_sds_with_a_trend_that_the_effects_span(open_model, set_tuning):
    set_tuning(max_fetched_rows=0)
    prior = "{p: {normal: 0, sd: 1000}}"
    model = open_model(f"""
        classes:
          G: {{rows: [{{id: 0}}], attributes: {{u: {prior}, slope: {prior}}}}}
          A: {{sql: SELECT range AS id FROM range(142), attributes: {{u: {prior}}}}}
          B: {{sql: SELECT range AS id FROM range(12), attributes: {{u: {prior}}}}}
          C:
            sql: >
              SELECT range AS id, 0 AS g_id, range // 12 AS a_id, range % 12 AS b_id,
                CASE WHEN range % 17 != 3 THEN 4 END AS y FROM range(1704)
            references: {{g: {{to: G, via: g_id}}, a: {{to: A, via: a_id}}, b: {{to: B, via: b_id}}}}
            attributes: {{y: {{p: {{normal: g.u + g.slope * (1952 + 5 * b_id) + a.u + b.u, sd: 0.07}}}}}}
    """)
    rows = np.arange(1704)
    is_hidden, design = rows % 17 == 3, np.hstack([np.eye(142)[rows // 12], np.eye(12)[rows % 12]])
    leverages = np.square(design[is_hidden] @ np.linalg.pinv(design[~is_hidden], 1e-10)).sum(axis=1)
    frame = model.query("G[0].u", "G[0].slope", "A.u", "C.y", executor="duckdb", tolerance=0.03).set_index("variable")
    frame = frame.loc[[f"C[{row}].y" for row in rows[is_hidden]]]
    assert (abs(frame.sd - 0.07 * np.sqrt(1 + leverages)) <= 2 * frame.error + 1e-7).all()


def test_decimal_factor_with_several_supernodes(monkeypatch):
    """The rows tie each latent to the next 14, so the mean of all latents has the variance of their priors' mean."""
    monkeypatch.setattr(ordering, "_MIN_ROUND_FRACTION", 1)
    monkeypatch.setattr(ordering, "_MIN_DENSE_FRACTION", 1)
    size, width = 260, 14
    firsts = np.concatenate([np.arange(size - offset) for offset in range(1, width + 1)])
    seconds = np.concatenate([np.arange(offset, size) for offset in range(1, width + 1)])
    identity, diagonal = sparse.eye_array(size, format="csr"), np.arange(size)
    symbolic = SymbolicFactor(SymmetricPattern(size, np.append(diagonal, seconds), np.append(diagonal, firsts)))
    links = identity[firsts] - identity[seconds]
    factor = DecimalFactor(symbolic, sparse.vstack([1e3 * links, 1e-4 * identity], format="csr"))
    forms = sparse.vstack([identity[[0, 170]], links[[5, -1]]], format="csr")
    link_variances = (forms[2:] @ np.linalg.pinv((links.T @ links).toarray(), 1e-10) @ forms[2:].T).diagonal() / 1e6
    assert factor.compute_linear_covariances(forms, forms) == approx(
        [1e8 / size] * 2 + [*link_variances], rel=1e-9, abs=0
    )
    assert len(symbolic.supernodes) > 1
