"""The penalized regression on arrays, against dense textbook formulas and known generating functions."""

import numpy as np
import pytest
from scipy import linalg, optimize, special, stats

from prmdb.learning.regression.basis import build_basis
from prmdb.learning.regression.families import Family
from prmdb.learning.regression.solver import fit_regression


def fit_terms(terms, outcomes, state_count=None, weights=None):
    bases = [build_basis(columns, weights) for columns in terms]
    designs = [basis.build_design(columns) for basis, columns in zip(bases, terms, strict=True)]
    return bases, designs, fit_regression(bases, designs, outcomes, Family(state_count), weights, tolerance=1e-3)


def predict_term(basis, fit, values):
    return fit.compute_predictors([basis.build_design([np.array(values)])], len(values))[0]


@pytest.mark.parametrize("state_count", [2, 3])
def test_the_coefficients_minimize_the_penalized_loss(state_count):
    rng = np.random.default_rng(state_count)
    x, group = rng.normal(size=400), rng.integers(0, 4, 400)
    outcomes = np.digitize(np.sin(2 * x) + 0.5 * group + rng.logistic(size=400), [0, 1][: state_count - 1])
    bases, designs, fit = fit_terms([[x], [group]], outcomes, state_count)
    design = np.column_stack([np.ones(400), *(block.toarray() for block in designs)])
    smooth = sum(map(np.multiply, fit.terms[0].strengths, bases[0].penalties, strict=True))
    smooth += 400 * np.outer(bases[0].centering, bases[0].centering)
    penalty = linalg.block_diag(0.01, smooth, fit.terms[1].strengths[0] * np.eye(4))
    whitening = np.linalg.inv(np.linalg.cholesky(penalty + design.T @ design)).T

    def get_coefficients(vector):
        return whitening @ vector.reshape(len(penalty), -1)

    def compute_objective(vector):
        scores = design @ (coefficients := get_coefficients(vector))
        scores = np.column_stack([np.zeros(400), scores]) if state_count == 2 else scores
        log_likelihood = special.log_softmax(scores, axis=1)[np.arange(400), outcomes].sum()
        return 0.5 * np.vdot(coefficients, penalty @ coefficients) - log_likelihood

    expected = get_coefficients(optimize.minimize(compute_objective, np.zeros(len(penalty) * len(fit.intercepts))).x)
    assert pytest.approx(design @ expected, abs=2e-3) == fit.compute_predictors(designs, 400).T


@pytest.mark.parametrize("level_count", [30, 400])
def test_pooled_effects_match_the_analysis_of_variance(level_count):
    rng = np.random.default_rng(0)
    outcomes = 10 + rng.normal(0, 2, (level_count, 1)) + rng.normal(0, 3, (level_count, 6))
    within, between = outcomes.var(axis=1, ddof=1).mean(), 6 * outcomes.mean(axis=1).var(ddof=1)
    (basis,), _, fit = fit_terms([[np.repeat(np.arange(level_count), 6)]], outcomes.ravel())
    expected = outcomes.mean() + (1 - within / between) * (outcomes.mean(axis=1) - outcomes.mean())
    assert fit.sd**2 == pytest.approx(within, rel=0.01)
    assert predict_term(basis, fit, np.arange(level_count + 1)) == pytest.approx([*expected, outcomes.mean()], abs=0.03)


def test_a_straight_trend_continues_beyond_the_data_and_then_levels_off():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 500)
    (basis,), _, fit = fit_terms([[x]], 3 * x + rng.normal(0, 0.5, 500))
    assert predict_term(basis, fit, [-3.0, 5.0, 13.0]) == pytest.approx([-9, 15, 39], abs=1)
    assert predict_term(basis, fit, [1e9, np.inf]) == pytest.approx([58, 58], abs=4)


def test_a_skewed_number_with_an_outlier_keeps_its_shape():
    rng = np.random.default_rng(0)
    x = rng.lognormal(0, 2, 5000)
    outcomes = (rng.random(5000) < x / (1 + x)).astype(int)
    x[0], outcomes[0] = 1e15, 0
    (basis,), _, fit = fit_terms([[x]], outcomes, 2)
    points = np.array([0.05, 0.3, 1, 3, 20])
    assert special.expit(predict_term(basis, fit, points)) == pytest.approx(points / (1 + points), abs=0.04)


def test_separated_states_give_finite_coefficients():
    x = np.linspace(-1, 1, 1000)
    (basis,), _, fit = fit_terms([[x]], (x > 0).astype(int), 2)
    low, high = predict_term(basis, fit, [-0.5, 0.5])
    assert -100 < low < -5 and 5 < high < 100


def test_noise_is_shrunk_to_the_mean():
    rng = np.random.default_rng(0)
    outcomes = rng.normal(size=3000)
    _, designs, fit = fit_terms([[rng.normal(size=3000)], [rng.integers(0, 300, 3000)]], outcomes)
    assert fit.compute_predictors(designs, 3000).std() < 0.04
    assert fit.log_likelihood == pytest.approx(
        stats.norm.logpdf(outcomes, outcomes.mean(), outcomes.std()).sum(), abs=20
    )


@pytest.mark.parametrize("state_count", [None, 2, 3])
@pytest.mark.parametrize("row_count", [1, 5])
def test_constant_columns_and_outcomes_are_fitted(state_count, row_count):
    terms = [[np.ones(row_count)], [np.full(row_count, np.nan)], [np.zeros(row_count, int), np.ones(row_count)]]
    _, designs, fit = fit_terms(terms, np.ones(row_count, int), state_count)
    assert (fit.compute_losses(designs, np.ones(row_count, int)) < 0.1).all()
