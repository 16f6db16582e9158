"""The Laplace approximation: the Gaussian at the mode of a log density. It is exact if the density is quadratic."""

import math

import numpy as np
lazy from scipy.sparse import csr_array

from prmdb.arrays import BoolArray, FloatArray, IntArray, compute_unique, concat_ints, expand_segments, split_batches
from prmdb.density.model import LogDensity
from prmdb.engines.gaussian.accuracy import factorize_accurately, refine_modes
from prmdb.engines.gaussian.analysis import Factor, plan_factorization
from prmdb.engines.gaussian.blas_threads import limit_blas_threads
from prmdb.engines.gaussian.cholesky import CholeskyFactor
from prmdb.engines.gaussian.decimal_factor import DecimalFactor
from prmdb.engines.gaussian.deflated_factor import DeflatedFactor
from prmdb.engines.gaussian.errors import NotPositiveDefiniteError
from prmdb.engines.gaussian.hessian import expand_products
from prmdb.engines.gaussian.newton import DEFAULT_MAX_DECREMENT, build_no_mode_error, find_finite_start, search_mode
from prmdb.engines.gaussian.objective import Objective
from prmdb.engines.gaussian.symbolic import SymmetricPattern

_BATCH_VALUES = 2**21
# Costs in LAPACK's floating-point operations.
_FLOPS_PER_SOLVED_ENTRY, _FLOPS_PER_ORDERED_ENTRY = 20, 10_000


class LaplaceFit:
    """The Gaussian with mean `mode` whose precision, the negated Hessian there, has the factorization `factor`.

    Attributes:
        value: The log density at `mode`.
        is_exact: Whether the Gaussian is the posterior itself.
        is_direct: Whether `factor` is a Cholesky factor. Otherwise `log_evidence`, `get_variances` and
            `get_predictor_covariances` are stochastic estimates, and each linear variance costs an iterative solve.
    """

    def __init__(self, objective: Objective, mode: FloatArray, value: float, factor: Factor) -> None:
        self.objective, self.mode, self.value, self.factor = objective, mode, value, factor
        self.is_exact, self.is_direct = objective.is_quadratic, isinstance(factor, CholeskyFactor)

    @property
    def log_evidence(self) -> float:
        """The logarithm of the density's integral, under the approximation."""
        return self.value + (len(self.mode) * math.log(2 * math.pi) - self.factor.log_determinant) / 2

    def solve(self, vectors: FloatArray) -> FloatArray:
        """Return the covariance matrix times `vectors`, which has a row for each latent."""
        return self.factor.solve(vectors)

    def draw(self, count: int, rng: np.random.Generator) -> FloatArray:
        """Return independent draws, with a row for each latent and `count` columns."""
        return self.mode[:, None] + self.factor.draw(count, rng)

    def draw_deviations(self, latents: IntArray, count: int, rng: np.random.Generator) -> FloatArray:
        """Return independent deviations from the mode, with a row for each of `latents` and `count` columns."""
        if isinstance(self.factor, CholeskyFactor):
            return self.factor.draw_marginal(latents, count, rng)
        return self.factor.draw(count, rng)[latents]

    def get_variances(self) -> FloatArray:
        return self.factor.get_pattern_covariances()[: len(self.mode)]

    def get_predictor_covariances(self) -> list[dict[tuple[int, int], FloatArray]]:
        """Return, for each group of `objective` and each of its function's `pairs`, the covariance on each row."""
        covariances = iter(
            self.objective.analysis.assembler.compute_row_covariances(self.factor.get_pattern_covariances())
        )
        return [{pair: next(covariances) for pair in function.pairs} for function in self.objective.functions]

    def get_linear_variances(self, matrix: csr_array) -> FloatArray:
        """Return the variance of each row of `matrix` times the latent vector."""
        return np.maximum(self.get_linear_covariances(matrix, matrix), 0)

    def get_linear_covariances(self, left: csr_array, right: csr_array) -> FloatArray:
        """Return the covariance of each row of `left` with the same row of `right`, times the latent vector."""
        return compute_linear_covariances(self.factor, left, right)


def compute_linear_covariances(factor: Factor, left: csr_array, right: csr_array) -> FloatArray:
    """Return the covariance of each row of `left` with the same row of `right`, under the precision of `factor`."""
    if isinstance(factor, DecimalFactor):
        return factor.compute_linear_covariances(left, right)
    if isinstance(factor, DeflatedFactor):
        return compute_linear_covariances(factor.anchored, left, right) + factor.compute_covariance_corrections(
            left, right
        )
    result = np.full(left.shape[0], np.nan)
    if isinstance(factor, CholeskyFactor):
        pair_counts = np.diff(left.indptr).astype(np.int64) * np.diff(right.indptr)
        rows = np.flatnonzero(pair_counts <= max(left.shape[1], 100))
        result[rows], missing_keys = _read_selected_inverse(factor, left, right, rows)
        rows = rows[np.isnan(result[rows])]
        if len(rows) and (widened := _widen_factor(factor, missing_keys, len(rows))):
            result[rows], _ = _read_selected_inverse(widened, left, right, rows)
    other_rows = np.flatnonzero(np.isnan(result))
    for start, stop in split_batches(np.full(len(other_rows), left.shape[1]), _BATCH_VALUES):
        rows = other_rows[start:stop]
        result[rows] = (left[rows] * factor.solve(right[rows].T.toarray()).T).sum(axis=1)
    return result


def _read_selected_inverse(
    factor: CholeskyFactor, left: csr_array, right: csr_array, rows: IntArray
) -> tuple[FloatArray, IntArray]:
    """Return the covariance on each of `rows`, or NaN; and the keys of the pairs of latents that `factor` lacks."""
    covariances, missing_keys = np.empty(len(rows)), []
    pair_counts = np.diff(left.indptr)[rows].astype(np.int64) * np.diff(right.indptr)[rows]
    for start, stop in split_batches(pair_counts, _BATCH_VALUES):
        lefts = left[rows[start:stop]]
        firsts, seconds, products, offsets = expand_products(lefts, lefts if left is right else right[rows[start:stop]])
        entries = factor.get_covariances(firsts, seconds)
        covariances[start:stop] = np.bincount(expand_segments(np.diff(offsets))[0], products * entries, stop - start)
        pairs = np.sort([firsts[np.isnan(entries)], seconds[np.isnan(entries)]], axis=0).astype(np.int64)
        missing_keys.append(compute_unique(pairs[1] * left.shape[1] + pairs[0]))
    return covariances, compute_unique(concat_ints(*missing_keys))


def _widen_factor(factor: CholeskyFactor, keys: IntArray, solve_count: int) -> CholeskyFactor | None:
    """Factorize again with zeros at the pairs `keys`, or return None if `solve_count` solves would be faster."""
    size, rows, columns = factor.symbolic.pattern
    solve_flops = _FLOPS_PER_SOLVED_ENTRY * solve_count * factor.entry_count
    if solve_flops < 3 * factor.flop_count + _FLOPS_PER_ORDERED_ENTRY * (len(rows) + len(keys)):
        return None
    pattern = SymmetricPattern(size, concat_ints(rows, keys // size), concat_ints(columns, keys % size))
    symbolic = plan_factorization(pattern, solve_flops / 3)
    return CholeskyFactor(symbolic, np.append(factor.values, np.zeros(len(keys)))) if symbolic else None


@limit_blas_threads()
def fit_laplace(
    density: LogDensity | Objective,
    start: LaplaceFit | FloatArray | None = None,
    max_decrement: float = DEFAULT_MAX_DECREMENT,
) -> LaplaceFit:
    """Find a mode of `density`, to within the square root of `max_decrement` standard deviations.

    Args:
        start: The initial point, 0 by default; or a fit over the same latents, whose mode and factor are reused.

    Raises:
        InvalidDensityError: If no point is found at which the density is finite.
        NoFiniteModeError: If the search does not end at a smooth mode.
    """
    objective = density if isinstance(density, Objective) else Objective(density)
    stale_factor = None
    if isinstance(start, LaplaceFit):
        objective.analysis.adopt_symbolic(start.objective.analysis)
        stale_factor, start = start.factor, start.mode
    point = np.zeros(objective.latent_count) if start is None else start
    search = search_mode(objective, point, stale_factor, max_decrement)
    if search.direction is not None:
        raise build_no_mode_error(objective, int(np.abs(search.direction).argmax()))
    return LaplaceFit(objective, search.point, search.value, search.factor)


@limit_blas_threads()
@np.errstate(all="ignore")
def fit_gaussian(
    objective: Objective, start: FloatArray | None = None, is_fixed: BoolArray | None = None
) -> LaplaceFit:
    """Like `fit_laplace` for a quadratic `objective`, but with a check that the rounding errors are negligible.

    Args:
        is_fixed: The latents that keep their values in `start`.
    """
    if not objective.latent_count:
        return fit_laplace(objective)
    objective = objective if is_fixed is None else objective.with_fixed_latents(is_fixed)
    points = find_finite_start(objective, np.zeros(objective.latent_count) if start is None else start)[:, None]
    is_fixed = np.zeros(points.shape, bool) if is_fixed is None else is_fixed[:, None]
    values, analysis = objective.compute_precisions(points)[:, 0], objective.analysis
    if not np.isfinite(values).all():
        objective.check_finite(points[:, 0])
    try:
        factor = factorize_accurately(
            objective, is_fixed, analysis.symbolic, lambda: analysis.factorize(values), values
        )
    except NotPositiveDefiniteError as error:
        raise build_no_mode_error(objective, error.latent_index) from None
    mode = refine_modes(objective, factor, points, is_fixed)[:, 0]
    return LaplaceFit(objective, mode, objective.compute_value(mode), factor)
