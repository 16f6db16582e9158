"""Hamiltonian Monte Carlo against quadrature: its errors hold, or it refuses."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, special, stats
from scipy.sparse import eye_array

from fixtures.densities import A, B, X, Y, Z, build_exp, build_group, build_logit, build_normal, build_student_t
from oracle.runner import get_seeds
from prmdb.density.expressions import apply_operator
from prmdb.density.model import LogDensity
from prmdb.engines.gaussian import analysis, sampler
from prmdb.engines.gaussian.estimation import estimate_targets
from prmdb.engines.gaussian.sampler import HamiltonianSampler
from prmdb.errors import ToleranceError

GRID = np.linspace(-60, 60, 120_001)


def estimate(density, evaluate=lambda points, _: points, seed=0, tolerance=0.01, **options):
    chains = HamiltonianSampler(density, None, np.random.default_rng(seed))
    return estimate_targets(chains, evaluate, tolerance, **options)


def summarize_grid(grid, log_weights):
    """Return the mean, the sd and the 95% interval for each row of `log_weights`."""
    weights = special.softmax(log_weights, axis=-1)
    means, cumulative = weights @ grid, weights.cumsum(axis=-1)
    bounds = (grid[(cumulative < level).sum(axis=-1)] for level in (0.025, 0.975))
    return means, np.sqrt(weights @ grid**2 - means**2), *bounds


def assert_first_target_matches(estimates, expected):
    mean, sd, lower, upper = expected
    assert abs(estimates.means[0] - mean) <= 2 * estimates.errors[0]
    assert estimates.errors[0] <= 0.05 * estimates.sds[0]
    assert estimates.sds[0] == pytest.approx(sd, rel=0.12)
    assert_allclose([estimates.lowers[0], estimates.uppers[0]], [lower, upper], atol=0.4 * sd)


def build_event(condition):
    return apply_operator("where", condition, 0, -np.inf)


UNIVARIATE_CASES = {
    "skewed": (build_normal(X, 0, 3.0) + 5 * build_logit(1, X), lambda x: 5 * special.log_expit(x) - x * x / 18),
    "wall": (build_normal(X, 0, 10.0) - build_exp(X), lambda x: -x * x / 200 - np.exp(x)),
    "heavy_tail": (build_student_t(X, 0, 1.0, 6.0), lambda x: stats.t.logpdf(x, 6)),
    "log_gamma": (0.3 * X - build_exp(X), lambda x: 0.3 * x - np.exp(x)),
    "conflict": (
        build_normal(X, 0, 15.0) + build_student_t(X, 0, 0.3, 8.0) + build_student_t(X, 20, 0.3, 8.0),
        lambda x: stats.t.logpdf(x, 8, 0, 0.3) + stats.t.logpdf(x, 8, 20, 0.3) - x * x / 450,
    ),
    "truncated": (
        build_normal(X, 0, 1.0) + build_event(apply_operator("less", 3, X)),
        lambda x: np.where(x > 3, -x * x / 2, -np.inf),
    ),
    "two_intervals": (
        build_normal(X, 0.1, 1.0) + build_event(apply_operator("less", 9, X * X)),
        lambda x: np.where(abs(x) > 3, -((x - 0.1) ** 2) / 2, -np.inf),
    ),
}


@pytest.mark.parametrize("name", UNIVARIATE_CASES)
def test_hard_univariate_density_matches_quadrature(name):
    log_density, compute_log_density = UNIVARIATE_CASES[name]
    estimates = estimate(LogDensity(1, (build_group(log_density, 1, [0]),)))
    assert_first_target_matches(estimates, summarize_grid(GRID, compute_log_density(GRID)))


def test_modes_of_a_product_are_weighed():
    groups = (
        build_group(build_normal(X, A, 1.0), 2, [0, 1], columns=[[0.2, 0]]),
        build_group(build_normal(4, X * Y, 0.3), 2, [0], [1]),
    )
    log_weights = stats.norm.logpdf(GRID, 0.2) + stats.norm.logpdf(4, 0, np.hypot(GRID, 0.3))
    assert_first_target_matches(estimate(LogDensity(2, groups)), summarize_grid(GRID, log_weights))


def build_funnel(values, noise_sds, is_walk=False):
    """Return effects with a latent log sd and a latent mean, and the summary of that log sd's exact marginal."""
    indices, size = np.arange(len(values)), len(values) + 2
    parents = indices + 1 if is_walk else np.ones_like(indices)
    groups = (
        build_group(build_normal(X, 0, A), size, [0, 1], columns=[[1.5, 5]]),
        build_group(build_normal(X, Y, build_exp(Z)), size, indices + 2, parents, 0 * indices),
        build_group(build_normal(A, X, B), size, indices + 2, columns=[values, noise_sds]),
    )
    kernel = np.minimum.outer(indices, indices) + 1 if is_walk else np.eye(len(values))
    eigenvalues, vectors = linalg.eigh(kernel, 25 + np.diag(np.square(noise_sds)))
    grid = np.linspace(-10, 10, 4001)
    variances = 1 + np.exp(2 * grid)[:, None] * eigenvalues
    log_weights = -(grid**2) / 4.5 - (np.log(variances) + (vectors.T @ values) ** 2 / variances).sum(axis=1) / 2
    return LogDensity(size, groups), summarize_grid(grid, log_weights)


@pytest.mark.parametrize("name", ["schools", "walk", "far_from_prior", "joint"])
def test_latent_sd_matches_its_exact_marginal(name, monkeypatch):
    noise = np.random.default_rng(0).normal(size=300)
    density, expected = {
        "schools": lambda: build_funnel([28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]),
        "walk": lambda: build_funnel(noise[:30], np.ones(30), is_walk=True),
        "far_from_prior": lambda: build_funnel(300 * noise[:10], np.full(10, 20)),
        "joint": lambda: build_funnel(2 * noise, np.ones(300)),
    }[name]()
    if name == "joint":
        monkeypatch.setattr(sampler, "_MAX_COLLAPSED_FLOPS", 0)
    assert_first_target_matches(estimate(density, lambda points, _: points[:1]), expected)


def build_effects(rng, effect_count, mean_sd):
    """Return binomial effects around a shared mean, and the summaries of their marginals by nested quadrature."""
    successes = rng.binomial(6, special.expit(rng.normal(size=effect_count)))
    indices, size = np.arange(effect_count), effect_count + 1
    groups = (
        build_group(build_normal(X, 0, 1.0), size, [effect_count]),
        build_group(build_normal(X, mean_sd * Y, 1.0), size, indices, 0 * indices + effect_count),
        build_group(A * build_logit(1, X) + (6 - A) * build_logit(0, X), size, indices, columns=[successes]),
    )
    grid, means = np.linspace(-7, 7, 1401), np.linspace(-1, 1, 101)
    likelihoods = stats.binom.pmf(successes[:, None], 6, special.expit(grid))
    priors = stats.norm.pdf(grid, mean_sd * means[:, None])
    evidences = likelihoods @ priors.T
    mean_weights = special.softmax(np.log(evidences).sum(axis=0) - means**2 / 2)
    return LogDensity(size, groups), grid, likelihoods * ((mean_weights / evidences) @ priors)


@pytest.mark.seeded
@pytest.mark.parametrize("mean_sd", [0, 1], ids=["independent", "connected"])
@pytest.mark.parametrize("is_linear", [False, True])
@pytest.mark.parametrize("seed", get_seeds(1))
def test_errors_with_control_variates_cover_95_percent(mean_sd, is_linear, seed):
    density, grid, weights = build_effects(np.random.default_rng(seed), 600, mean_sd)
    means, sds, lowers, uppers = summarize_grid(grid, np.log(weights))
    forms = eye_array(600, 601, format="csr") if is_linear else None

    estimates = estimate(density, lambda points, _: points[:-1], seed, linear_forms=forms)

    assert 0.91 <= np.mean(abs(estimates.means - means) <= estimates.errors) <= 0.99
    assert (estimates.errors <= 0.05 * estimates.sds).all()
    # Independent draws alone would need over 1,500.
    assert estimates.draw_count < 1000
    assert np.std(estimates.sds / sds) < 0.03 and abs(np.mean(estimates.sds / sds) - 1) < 0.01
    assert np.mean(abs(np.array([estimates.lowers - lowers, estimates.uppers - uppers]) / sds)) < 0.08


def test_noisy_probabilities_are_covered_and_sum_to_one():
    density, grid, weights = build_effects(np.random.default_rng(0), 300, 1)

    def evaluate(points, rng):
        is_success = rng.random(points[:-1].shape) < special.expit(points[:-1])
        return np.vstack([is_success, ~is_success]) * 1.0

    estimates = estimate(density, evaluate, tolerance=0.02, is_probability=True)

    assert np.mean(abs(estimates.means[:300] - weights @ special.expit(grid)) <= estimates.errors[:300]) >= 0.91
    assert_allclose(estimates.means[:300] + estimates.means[300:], 1)
    assert estimates.errors.max() <= 0.02


def test_errors_without_controls_cover_95_percent():
    sds = np.linspace(1, 5, 200)
    group = build_group(build_normal(X, 0, A) + 5 * build_logit(1, X), 200, np.arange(200), columns=[sds])
    grid = GRID[::50]
    means, *_ = summarize_grid(grid, 5 * special.log_expit(grid) - (grid / sds[:, None]) ** 2 / 2)
    estimates = estimate(LogDensity(200, (group,)))
    assert 0.91 <= np.mean(abs(estimates.means - means) <= estimates.errors) <= 0.99


def test_sampling_works_with_conjugate_gradients(monkeypatch):
    monkeypatch.setattr(analysis, "MAX_CHOLESKY_FLOPS", 0)
    density, grid, weights = build_effects(np.random.default_rng(0), 300, 1)
    estimates = estimate(density, lambda points, _: points[:-1], tolerance=0.02)
    assert np.mean(abs(estimates.means - weights @ grid) <= estimates.errors) >= 0.9


def test_event_that_no_draw_shows_has_an_error():
    density = LogDensity(1, (build_group(UNIVARIATE_CASES["skewed"][0], 1, [0]),))
    estimates = estimate(density, lambda points, _: (points > 100) * 1.0, is_probability=True)
    assert estimates.means[0] == 0 and estimates.errors[0] == pytest.approx(3 / estimates.draw_count)


def test_draws_have_the_posterior_distribution():
    density = LogDensity(1, (build_group(UNIVARIATE_CASES["log_gamma"][0], 1, [0]),))
    draws = HamiltonianSampler(density, None, np.random.default_rng(0)).draw(1000)
    assert draws.shape == (1, 1000) and stats.kstest(np.exp(draws[0]), stats.gamma(0.3).cdf).pvalue > 0.001


@pytest.mark.parametrize(
    "log_density", [UNIVARIATE_CASES["skewed"][0], build_normal(X, 3, 1.0)], ids=["skewed", "normal"]
)
def test_target_without_a_variance_is_refused(log_density):
    density = LogDensity(1, (build_group(log_density, 1, [0]),))
    with pytest.raises(ToleranceError, match="ratio: its tails are too heavy"):
        estimate(density, lambda points, _: 1 / (points - 3), tolerance=0.05, format_target=lambda _: "ratio")


def test_chains_that_cannot_leave_their_modes_are_refused(monkeypatch):
    monkeypatch.setattr("prmdb.engines.gaussian.kernels.jump_between_modes", lambda _, modes, points, *rest: points)
    monkeypatch.setattr(sampler, "_WINDOW_LENGTHS", (4, 8, 16))
    monkeypatch.setattr(sampler, "_MAX_QUARTER_TURNS", 1)
    density = LogDensity(1, (build_group(build_normal(X, 0.1, 3.0) + build_normal(X * X, 9, 0.2), 1, [0]),))
    with pytest.raises(ToleranceError, match="chains disagree"):
        estimate(density)


def test_timeout_reports_the_tolerance_reached():
    density = LogDensity(1, (build_group(UNIVARIATE_CASES["skewed"][0], 1, [0]),))
    with pytest.raises(ToleranceError, match="cannot reach the tolerance 1e-06"):
        estimate(density, tolerance=1e-6, timeout_seconds=30)
