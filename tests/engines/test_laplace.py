"""Merged linear terms, derivatives and Newton's method, against plain NumPy and SciPy's optimizers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from scipy.sparse import random_array

from fixtures.densities import A, B, X, Y, Z, build_exp, build_group, build_logit, build_normal, build_student_t
from oracle.runner import get_seeds
from prmdb.density.expressions import apply_operator, make_parameter
from prmdb.density.linear_terms import promote_parameters
from prmdb.density.model import FactorGroup, LogDensity
from prmdb.engines.gaussian.errors import InvalidDensityError, NoFiniteModeError
from prmdb.engines.gaussian.laplace import fit_laplace
from prmdb.engines.gaussian.objective import Objective


def compute_hessian(function, point, step=1e-4):
    steps = np.eye(len(point)) * step

    def compute_entry(first, second):
        return sum(a * b * function(point + a * first + b * second) for a in (1, -1) for b in (1, -1)) / (4 * step**2)

    return np.array([[compute_entry(first, second) for first in steps] for second in steps])


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(20))
def test_random_expression_keeps_its_value_and_derivatives(seed):
    rng = np.random.default_rng(seed)
    matrices = tuple(random_array((6, 4), density=0.5, rng=rng, format="csr") for _ in range(3))
    numbers, flags, weights = rng.uniform(1, 2, 6), rng.integers(2, size=6) * 1.0, rng.uniform(0, 2, 6)
    # Each symbolic node is paired with a function that computes it.
    nodes = [(leaf, lambda x, matrix=matrix: matrix @ x) for leaf, matrix in zip((X, Y, Z), matrices, strict=True)]
    nodes += [(A, lambda _: numbers), (make_parameter("rate"), lambda _: 0.7)]
    operations = [
        *[(lambda a, b: a + b,) * 2, (lambda a, b: a - 2 * b,) * 2] * 2,
        (lambda a, b: a * b / 4,) * 2,
        (lambda a, b: a / A - b, lambda a, b: a / numbers - b),
        (lambda a, b: apply_operator("where", B, a, -b), lambda a, b: np.where(flags, a, -b)),
        (lambda a, b: apply_operator("sin", a) + b, lambda a, b: np.sin(a) + b),
    ]
    for _ in range(8):
        (left, compute_left), (right, compute_right) = nodes[-1], nodes[rng.integers(len(nodes))]
        build, compute = operations[rng.integers(len(operations))]
        nodes.append((build(left, right), lambda x, f=compute, g=compute_left, h=compute_right: f(g(x), h(x))))
    group = FactorGroup(6, nodes[-1][0], matrices, (numbers, flags), weights=weights)
    objective, point = Objective(LogDensity(4, (group,), {"rate": 0.1})).with_parameters({"rate": 0.7}), rng.random(4)

    def compute_value(x):
        return np.sum(weights * nodes[-1][1](x))

    assert objective.compute_value(point) == pytest.approx(compute_value(point))
    gradient = optimize.approx_fprime(point, compute_value)
    assert_allclose(objective.compute_gradients(point[:, None])[:, 0], gradient, rtol=1e-4, atol=1e-4)
    precision = objective.analysis.assembler.pattern.build_matrix(objective.compute_precisions(point[:, None])[:, 0])
    assert_allclose(precision.toarray(), -compute_hessian(compute_value, point), rtol=1e-4, atol=1e-4)
    convexified = objective.compute_precisions(point[:, None], is_convexified=True)[:, 0]
    excess = objective.analysis.assembler.pattern.build_matrix(convexified).toarray()
    assert min(np.linalg.eigvalsh(excess + sign * precision.toarray()).min() for sign in (1, -1)) > -1e-7


def test_shared_linear_predictor_is_merged_once():
    score = X - Y + A * Z
    group = build_group(B * score - build_exp(score), 3, [0], [1], [2], columns=[[2], [3]])
    (matrix,) = Objective(LogDensity(3, (group,))).density.groups[0].predictors
    assert matrix.toarray().tolist() == [[1, -1, 2]]


def test_null_coefficient_in_an_unselected_branch_is_ignored():
    log_density = apply_operator("where", B, build_normal(X + A * Y, 3, 1.0), build_normal(X, 1, 1.0))
    group = build_group(log_density, 2, [0, 0], [1, 1], columns=[[2, np.nan], [1, 0]])
    assert_allclose(fit_laplace(LogDensity(2, (group,))).mode, [1, 1])


def test_rounding_in_a_concave_tail_is_not_taken_for_convexity():
    tail = apply_operator("log", apply_operator("gammainc", 9, build_exp(X)))
    points = np.append(4, np.linspace(-37, 4, 500))[None]
    assert Objective(LogDensity(1, (build_group(tail, 1, [0]),))).is_concave_at(points)
    assert not Objective(LogDensity(1, (build_group(build_student_t(X, 0, 1.0, 4.0), 1, [0]),))).is_concave_at(points)


def test_step_function_of_a_latent_is_not_quadratic():
    for extra in (apply_operator("abs", X), apply_operator("where", apply_operator("less", X, 1), 0, -1)):
        assert not Objective(LogDensity(1, (build_group(extra - X * X, 1, [0]),))).is_quadratic


@pytest.mark.seeded
@pytest.mark.parametrize("seed", get_seeds(4))
def test_item_response_mode_and_variances_match_scipy(seed):
    rng = np.random.default_rng(seed)
    students, items = rng.integers(6, size=60), rng.integers(3, size=60)
    outcomes, scores = rng.integers(2, size=60), rng.standard_t(2, size=6) * 3
    groups = (
        build_group(build_normal(X, A, 1.0), 12, np.arange(12), columns=[np.arange(12) >= 9]),
        build_group(build_logit(A, Z * (X - Y)), 12, students, 6 + items, 9 + items, columns=[outcomes]),
        build_group(build_student_t(A, X, 0.5, 3.0), 12, np.arange(6), columns=[scores]),
    )

    def compute_cost(x):
        logits = x[9 + items] * (x[students] - x[6 + items])
        total = stats.norm.logpdf(x, np.arange(12) >= 9).sum() - 2 * np.log1p((scores - x[:6]) ** 2 / 0.75).sum()
        return -total - special.log_expit((2 * outcomes - 1) * logits).sum()

    fit = fit_laplace(LogDensity(12, groups))

    assert not fit.is_exact
    assert_allclose(optimize.minimize(compute_cost, fit.mode + 0.01).x, fit.mode, atol=1e-4)
    assert_allclose(fit.get_variances(), np.linalg.inv(compute_hessian(compute_cost, fit.mode)).diagonal(), rtol=1e-3)


def test_search_leaves_a_saddle_at_zero():
    firsts, seconds = np.arange(200), 200 + np.arange(200)
    products = np.linspace(2, 50, 200)
    groups = (
        build_group(build_normal(X, 0, 1.0), 400, np.arange(400)),
        build_group(build_normal(A, X * Y, 1.0), 400, firsts, seconds, columns=[products]),
    )
    assert_allclose(fit_laplace(LogDensity(400, groups)).mode[firsts] ** 2, products - 1)


@pytest.mark.parametrize("count", [0, 1e3, 1e12])
def test_poisson_mode_is_found_from_far_away_and_from_an_earlier_fit(count):
    rate = make_parameter("count") * X - build_exp(X)
    groups = build_group(build_normal(X, 0, 100.0), 1, [0]), build_group(rate, 1, [0])
    objective = Objective(LogDensity(1, groups, {"count": count}))
    expected = optimize.brentq(lambda x: count - np.exp(x) - x / 1e4, -50, 50)
    for start in (None, np.array([60.0]), fit_laplace(objective.with_parameters({"count": 5}))):
        assert fit_laplace(objective, start).mode[0] == pytest.approx(expected)


def test_start_outside_the_support_is_moved():
    groups = build_group(build_normal(X, 0, 1.0), 1, [0]), build_group(6 * apply_operator("log", X) - X, 1, [0])
    assert fit_laplace(LogDensity(1, groups)).mode[0] == pytest.approx(2)


def test_promoted_parameter_is_a_latent_with_a_flat_prior():
    group = build_group(build_normal(A, X + make_parameter("mean"), 1.0), 2, [0, 1], columns=[[1, 5]])
    density = LogDensity(2, (group, build_group(build_normal(X, 0, 1.0), 2, [0, 1])), {"mean": 0})
    assert_allclose(fit_laplace(promote_parameters(density, ["mean"])).mode, [-1, 1, 3])


@pytest.mark.parametrize(
    "log_density", [build_logit(1, X), X, build_exp(X), X * X], ids=["asymptote", "linear", "convex", "minimum"]
)
def test_density_without_a_finite_mode_names_the_latent(log_density):
    groups = build_group(build_normal(X, 3, 1.0), 2, [0]), build_group(log_density, 2, [1])
    with pytest.raises(NoFiniteModeError) as caught:
        fit_laplace(LogDensity(2, groups))
    assert caught.value.latent_index == 1


def test_factor_that_is_never_finite_names_its_row():
    group = build_group(build_normal(X, 0, A), 2, [0, 1], columns=[[1, -1]])
    with pytest.raises(InvalidDensityError, match="Scan 1") as caught:
        fit_laplace(LogDensity(2, (group._replace(format_row=lambda row: f"Scan {row}"),)))
    assert (caught.value.group_index, caught.value.row_index) == (0, 1)
