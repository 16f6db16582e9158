"""The variances of the targets: exact for a few rows, and otherwise estimated from perturbed solves."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from prmdb.arrays import IntArray, concat_ints
from prmdb.engines.settings import EngineSettings
from prmdb.engines.sql_gaussian.block_solver import dot_columns, solve_systems
from prmdb.engines.sql_gaussian.latents import LatentLayout
from prmdb.engines.sql_gaussian.moments import ArrayMoments, Moments
from prmdb.engines.sql_gaussian.precision import Precision, compute_orthonormalizer
from prmdb.errors import ToleranceError
from prmdb_sql.option_names import format_option, quote_option

# The error of an sd may be this many tolerances times the sd, as for the mean of any sampled real.
_SDS_PER_TOLERANCE = 5
# The relative error of a solve for an exact variance, whose own error is the square; and of one for deflation.
_EXACT_SOLVE_ERROR, _DEFLATION_SOLVE_ERROR = 1e-5, 1e-2
_MAX_DRAW_ERROR = 0.01
_MIN_DRAW_COUNT = 8
# The largest sum of the squared `Q`-norms of the terms of a basis vector for which their products are reused.
_MAX_AMPLIFICATION = 1e6


class SamplingSummary(NamedTuple):
    """After `draw_count` draws, a sampled variance is within `min_ratio` and `max_ratio` times its estimate at 95%."""

    draw_count: int = 0
    min_ratio: float = 1.0
    max_ratio: float = 1.0

    def compute_max_share(self, relative_error: float) -> float:
        """Return the sampled share of a variance up to which its sd has at most `relative_error`."""
        upper_share = ((1 + relative_error) ** 2 - 1) / (self.max_ratio - 1)
        return min(upper_share, (1 - max(1 - relative_error, 0) ** 2) / (1 - self.min_ratio), 1.0)


def _summarize_draws(draw_count: int, solve_error: float) -> SamplingSummary:
    """Return the chi-square limits, widened by the solver's error. Random signs have less spread than normal noise."""
    high, low = special.chdtri(draw_count, [0.025, 0.975]) / draw_count
    return SamplingSummary(
        draw_count, float(1 / high / (1 + solve_error) ** 2), float(1 / low / (1 - solve_error) ** 2)
    )


def choose_deflated_latents(layout: LatentLayout, max_count: int) -> IntArray:
    """Return the latents of the smallest attributes, such as an intercept, which are correlated with all others."""
    ranges = sorted((np.arange(part.start, part.stop) for part in layout.slices.values()), key=len)
    return concat_ints(*ranges[: np.searchsorted(np.cumsum(list(map(len, ranges))), max_count, "right")])


def estimate_variances(
    precision: Precision,
    moments: Sequence[Moments],
    deflated_latents: IntArray,
    vector_count: int,
    settings: EngineSettings,
    require_exact: bool,
) -> SamplingSummary:
    """Complete the variances of `moments`, with `vector_count` systems in each pass.

    Draws continue until every sd meets the tolerance, or until the rows that do not are no more than the draws so
    far. Each of those then has a solve of its own, as all have with `require_exact`.
    """
    rng, summary, max_share = np.random.default_rng(settings.seed), SamplingSummary(), 0.0
    solve_error, deadline = min(settings.tolerance, _MAX_DRAW_ERROR), time.monotonic() + settings.get_stage_seconds()
    basis = basis_products = np.zeros((precision.size, 0))
    while True:
        counts = [item.count_unresolved(summary.draw_count, max_share) for item in moments]
        unresolved = [item for item, count in zip(moments, counts, strict=True) if count]
        solvable = [item for item in unresolved if isinstance(item, ArrayMoments)]
        if solvable == unresolved and (require_exact or sum(counts) <= max(summary.draw_count, vector_count)):
            rows = [item.find_unresolved(summary.draw_count, max_share) for item in solvable]
            _solve_rows(precision, solvable, rows, vector_count)
            return summary
        if time.monotonic() > deadline:
            problem = f"after {summary.draw_count:,} draws, {sum(counts):,} standard deviations exceed the tolerance"
            raise ToleranceError(format_option("tolerance"), problem, f"raise it, or {quote_option('max_seconds')}")
        settings.progress("sampling", min(summary.draw_count / sum(counts), 1))
        if not summary.draw_count:
            basis, basis_products = _solve_deflation_basis(precision, deflated_latents)
            innovations = precision.block_factor.solve(basis_products)
            for item in moments:
                item.add_squares(basis, innovations, is_exact=True)
        perturbations = precision.draw_perturbations(vector_count, rng)
        perturbations -= basis_products @ (basis.T @ perturbations)
        draws, residuals = solve_systems(precision, perturbations, solve_error)
        perturbations -= residuals
        innovations = precision.block_factor.solve(perturbations)
        for item in moments:
            item.add_squares(draws, innovations, is_exact=False)
        del perturbations, draws, residuals, innovations
        summary = _summarize_draws(summary.draw_count + vector_count, solve_error)
        is_enough = summary.draw_count >= _MIN_DRAW_COUNT
        max_share = summary.compute_max_share(_SDS_PER_TOLERANCE * settings.tolerance) * is_enough


def _solve_deflation_basis(precision: Precision, latents: IntArray) -> tuple[np.ndarray, np.ndarray]:
    """Return a `Q`-orthonormal basis of the shifts and the covariances with `latents`, and its product with `Q`.

    The posterior is the sum of a part in the span of any such basis, whose variances are exact, and of an independent
    remainder, which is all that is drawn.
    """
    products = np.zeros((precision.size, len(latents)))
    products[latents, np.arange(len(latents))] = 1
    vectors, residuals = solve_systems(precision, products, relative_error=_DEFLATION_SOLVE_ERROR)
    products -= residuals
    vectors, products = map(np.hstack, zip((vectors, products), precision.shift_basis, strict=True))
    transform = compute_orthonormalizer(vectors, products)
    if (dot_columns(vectors, products) @ transform**2 > _MAX_AMPLIFICATION).any():
        # Nearly dependent vectors cancel, which amplifies the rounding errors of their products.
        vectors = vectors @ transform
        transform = compute_orthonormalizer(vectors, products := precision.multiply(vectors))
    return vectors @ transform, products @ transform


def _solve_rows(
    precision: Precision, moments: Sequence[ArrayMoments], rows: Sequence[IntArray], vector_count: int
) -> None:
    """Give `rows` of each of `moments` their exact variances."""
    if not moments:
        return
    matrix = sparse.vstack([item.matrix[indices] for item, indices in zip(moments, rows, strict=True)], format="csr")
    variances = np.zeros(matrix.shape[0])
    for start in range(0, len(variances), vector_count):
        coefficients = matrix[start : start + vector_count].T.toarray()
        solutions, residuals = solve_systems(precision, coefficients, relative_error=_EXACT_SOLVE_ERROR)
        variances[start : start + vector_count] = dot_columns(solutions, coefficients + residuals)
    for item, indices, values in zip(moments, rows, np.split(variances, np.cumsum(list(map(len, rows)))), strict=False):
        item.set_variances(indices, values)
