"""Sparse Cholesky factors and conjugate gradients against dense linear algebra."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_array, random_array
from threadpoolctl import threadpool_info, threadpool_limits

from fixtures.densities import A, X, Y, build_group, build_logit, build_normal
from oracle.runner import get_seeds
from prmdb.density.model import LogDensity
from prmdb.engines.gaussian import analysis, blas_threads, cholesky, newton
from prmdb.engines.gaussian.cholesky import CholeskyFactor
from prmdb.engines.gaussian.errors import NoFiniteModeError, NotPositiveDefiniteError
from prmdb.engines.gaussian.laplace import fit_laplace
from prmdb.engines.gaussian.symbolic import SymbolicFactor, SymmetricPattern

SIZE = 600
SHAPES = ["chain", "crossed", "cliques", "band", "band_with_hub", "thick_band", "sparse", "diagonal"]


def generate_edges(shape, rng):
    indices = np.arange(SIZE)
    match shape:
        case "chain":
            return indices[1:], indices[:-1]
        case "crossed":
            return rng.integers(100, size=3000), rng.integers(100, SIZE, size=3000)
        case "cliques":
            return np.nonzero(np.tril(indices[:, None] // 120 == indices // 120, -1))
        case "band" | "band_with_hub":
            sources = rng.integers(1, SIZE, size=9000)
            targets = np.maximum(sources - rng.integers(1, 25, size=9000), 0)
            hub_count = (SIZE - 1) * (shape == "band_with_hub")
            return np.append(sources, indices[1 : hub_count + 1]), np.append(targets, np.zeros(hub_count, int))
        case "thick_band":
            order, (sources, targets) = rng.permutation(SIZE), np.nonzero(np.tri(SIZE, k=-1) > np.tri(SIZE, k=-25))
            return order[sources], order[targets]
        case "sparse":
            return rng.integers(SIZE, size=(2, 1500))
    return indices[:1], indices[:1]


def generate_gaussian(shape, rng):
    """Return a density of noisy values and differences, and its dense design matrix and targets, both whitened."""
    firsts, seconds = generate_edges(shape, rng)
    values, differences = rng.normal(size=SIZE), rng.normal(size=len(firsts))
    groups = (
        build_group(build_normal(A, X, 2.0), SIZE, np.arange(SIZE), columns=[values]),
        build_group(build_normal(A, X - 0.9 * Y, 0.5), SIZE, firsts, seconds, columns=[differences]),
    )
    identity = np.eye(SIZE)
    design = csr_array(np.vstack([identity / 2, (identity[firsts] - 0.9 * identity[seconds]) / 0.5]))
    return LogDensity(SIZE, groups), design, np.append(values / 2, differences / 0.5)


@pytest.mark.seeded
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("seed", get_seeds(1))
def test_gaussian_fit_matches_dense_algebra(shape, seed):
    rng = np.random.default_rng(seed)
    density, design, targets = generate_gaussian(shape, rng)
    precision = (design.T @ design).toarray()
    covariance = np.linalg.inv(precision)
    mean = covariance @ (design.T @ targets)
    normalizer = len(targets) * np.log(2 * np.pi) / 2 + SIZE * np.log(2) + (len(targets) - SIZE) * np.log(0.5)
    value = -np.sum((design @ mean - targets) ** 2) / 2 - normalizer

    fit = fit_laplace(density)

    assert fit.is_exact and fit.is_direct
    assert_allclose(fit.mode, mean, atol=1e-10)
    assert_allclose(fit.log_evidence, value + np.linalg.slogdet(2 * np.pi * covariance)[1] / 2)
    pattern = fit.factor.symbolic.pattern
    assert_allclose(fit.factor.get_pattern_covariances(), covariance[pattern.rows, pattern.columns], atol=1e-11)
    root = fit.factor.unwhiten(np.eye(SIZE))
    assert_allclose(root @ root.T, covariance, atol=1e-11)
    for latents in (rng.choice(SIZE, 5, replace=False), np.arange(SIZE)):
        # With the identity as the noise, the draws are a square root of the covariance.
        identity_noise = SimpleNamespace(standard_normal=lambda shape, _: np.eye(*shape))
        root = fit.draw_deviations(latents, SIZE, identity_noise)
        assert_allclose(root @ root.T, covariance[np.ix_(latents, latents)], atol=1e-11)
    # A few rows outside the pattern are solved for, and many widen the factor.
    for row_count in (3, 2000):
        left, right = (random_array((row_count, SIZE), density=0.002, rng=rng, format="csr") for _ in range(2))
        assert_allclose(fit.get_linear_variances(left), (left * (left @ covariance)).sum(axis=1), atol=1e-11)
        assert_allclose(fit.get_linear_covariances(left, right), (left * (right @ covariance)).sum(axis=1), atol=1e-11)


@pytest.mark.parametrize("shape", ["crossed", "band", "chain"])
def test_conjugate_gradients_match_dense_algebra(shape, monkeypatch):
    monkeypatch.setattr(analysis, "MAX_CHOLESKY_FLOPS", 1)
    rng = np.random.default_rng(0)
    density, design, targets = generate_gaussian(shape, rng)
    precision = (design.T @ design).toarray()
    covariance = np.linalg.inv(precision)

    fit = fit_laplace(density)

    assert not fit.is_direct
    assert_allclose(fit.mode, covariance @ (design.T @ targets), atol=1e-9)
    assert_allclose(fit.get_linear_variances(csr_array(np.eye(3, SIZE))), covariance.diagonal()[:3])
    assert fit.factor.log_determinant == pytest.approx(np.linalg.slogdet(precision)[1], abs=8)
    assert fit.get_variances().sum() == pytest.approx(covariance.trace(), rel=0.1)
    whitened = np.linalg.cholesky(precision).T @ fit.factor.draw(100, rng)
    assert whitened.var() == pytest.approx(1, abs=0.03)
    flattest_direction = np.linalg.eigh(covariance)[1][:, -1]
    variance = flattest_direction @ covariance @ flattest_direction
    assert np.var(flattest_direction @ fit.factor.draw(100, rng)) == pytest.approx(variance, rel=0.5)


def test_single_precision_is_used_only_where_it_is_accurate(monkeypatch):
    monkeypatch.setattr(cholesky, "_MIN_SINGLE_PRECISION_ENTRIES", 0)
    density, design, _ = generate_gaussian("band", np.random.default_rng(0))
    factor = fit_laplace(density).factor
    assert factor.fast_copy is not factor
    assert_allclose(factor.fast_copy.solve((design.T @ design).toarray()), np.eye(SIZE), atol=1e-3)
    stiff_groups = build_group(build_normal(X, 0, 1.0), 2, [0]), build_group(build_normal(X, Y, 1e-6), 2, [0], [1])
    stiff_factor = fit_laplace(LogDensity(2, stiff_groups)).factor
    assert stiff_factor.fast_copy is stiff_factor


def test_preconditioned_search_finds_the_same_mode(monkeypatch):
    density = generate_gaussian("band", np.random.default_rng(0))[0]
    density = density._replace(groups=(*density.groups, build_group(build_logit(1, 3 * X), SIZE, np.arange(SIZE))))
    expected = fit_laplace(density).mode
    monkeypatch.setattr(newton, "_MIN_PRECONDITIONED_FLOPS", 0)
    assert_allclose(fit_laplace(density).mode, expected, atol=1e-8)


def test_conjugate_gradients_replace_a_factor_that_exceeds_the_memory(monkeypatch):
    monkeypatch.setattr(analysis, "get_available_memory", lambda: 100_000)
    assert not fit_laplace(generate_gaussian("sparse", np.random.default_rng(0))[0]).is_direct


@pytest.mark.parametrize("size", [5, 500])
def test_indefinite_matrix_names_its_pivot(size):
    indices = np.arange(size)
    pattern = SymmetricPattern(size, np.append(indices, indices[1:]), np.append(indices, indices[:-1]))
    values = np.append(np.where(indices == 3, -1.0, 3.0), np.ones(size - 1))
    with pytest.raises(NotPositiveDefiniteError) as caught:
        CholeskyFactor(SymbolicFactor(pattern), values)
    assert caught.value.latent_index == 3


@pytest.mark.parametrize("max_flop_count", [0, 1e9])
def test_improper_direction_names_a_latent(max_flop_count, monkeypatch):
    monkeypatch.setattr(analysis, "MAX_CHOLESKY_FLOPS", max_flop_count)
    groups = build_group(build_normal(X, 0, 1.0), 3, [0]), build_group(build_normal(X, Y + 1, 1.0), 3, [1], [2])
    with pytest.raises(NoFiniteModeError) as caught:
        fit_laplace(LogDensity(3, groups, format_latent=lambda index: f"effect {index}"))
    assert caught.value.place in ("effect 1", "effect 2")


def test_thick_band_is_eliminated_from_one_end():
    rows, columns = np.nonzero(np.tri(4000, k=-1, dtype=bool) > np.tri(4000, k=-61, dtype=bool))
    order, diagonal = np.random.default_rng(0).permutation(4000), np.arange(4000)
    columns, rows = np.sort([order[rows], order[columns]], axis=0)
    symbolic = SymbolicFactor(SymmetricPattern(4000, np.append(diagonal, rows), np.append(diagonal, columns)))
    assert [node.parent for node in symbolic.supernodes] == [*range(1, len(symbolic.supernodes)), -1]
    assert max(len(node.neighbors) for node in symbolic.supernodes) < 80


@pytest.mark.parametrize(("min_threaded_flops", "expected_count"), [(blas_threads.MIN_THREADED_FLOPS, 1), (1, 2)])
def test_only_large_factorizations_use_several_blas_threads(monkeypatch, min_threaded_flops, expected_count):
    def get_thread_counts():
        return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}

    density, thread_counts = generate_gaussian("cliques", np.random.default_rng(0))[0], []
    factorize = CholeskyFactor._factorize_supernodes

    def record_thread_counts(factor, storage):
        thread_counts.append(min(get_thread_counts()))
        factorize(factor, storage)

    monkeypatch.setattr(CholeskyFactor, "_factorize_supernodes", record_thread_counts)
    monkeypatch.setattr(blas_threads, "MIN_THREADED_FLOPS", min_threaded_flops)
    with threadpool_limits(2, "blas"):
        initial_counts = get_thread_counts()
        fit_laplace(density)
        assert get_thread_counts() == initial_counts
    assert set(thread_counts) == {min(expected_count, *initial_counts)}
