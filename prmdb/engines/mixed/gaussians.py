"""The Gaussian at the mode of some reals given the other latents, for many columns in one block-diagonal factor."""

import numpy as np

from prmdb.arrays import FloatArray
from prmdb.engines.gaussian.accuracy import factorize_accurately, refine_modes
from prmdb.engines.gaussian.cholesky import CholeskyFactor
from prmdb.engines.gaussian.errors import NoFiniteModeError, NotPositiveDefiniteError, build_singular_error
from prmdb.engines.gaussian.objective import Objective
from prmdb.engines.gaussian.symbolic import SymbolicFactor, SymmetricPattern
from prmdb.engines.mixed.density import Blocks, MixedDensity, compute_row_values

_MAX_NEWTON_STEPS, _MAX_BACKTRACKS = 12, 10
# The search of a block ends when its next step would be shorter than the square root of this, in sds.
_MAX_DECREMENT = 0.1


class ColumnGaussians:
    """A Gaussian for each column of `center`. It is a `Reference` for Hamiltonian Monte Carlo.

    Attributes:
        log_determinants: That of the precision of each block in each column, or NaN if its derivatives are undefined.
    """

    def __init__(self, center: FloatArray, factor: CholeskyFactor, blocks: Blocks, is_valid: np.ndarray) -> None:
        self.center, self.factor, self._is_free = center, factor, blocks.is_free[:, None]
        self.log_determinants = np.where(is_valid, blocks.real_sums @ factor.log_pivots.reshape(center.shape), np.nan)

    def draw_deviations(self, count: int, rng: np.random.Generator) -> FloatArray:
        return self.factor.draw(1, rng).reshape(self.center.shape) * self._is_free

    def multiply(self, vectors: FloatArray) -> FloatArray:
        return self.factor.symbolic.pattern.multiply(self.factor.values, vectors.ravel()).reshape(vectors.shape)

    def solve(self, vectors: FloatArray) -> FloatArray:
        return self.factor.solve(vectors.reshape(-1, 1)).reshape(vectors.shape)

    def refine_fit(self, objective: Objective, blocks: Blocks) -> ColumnGaussians:
        """Return these Gaussians of the quadratic `objective`, with negligible rounding errors."""
        is_valid = ~np.isnan(self.log_determinants)
        # A real that no factor of a column reads has the identity as its precision there.
        is_read = objective.compute_precisions(self.center)[: len(self.center)] > 0
        is_fixed = ~(is_valid[blocks.real_labels] & self._is_free & is_read)
        try:
            factor = factorize_accurately(objective, is_fixed, self.factor.symbolic, lambda: self.factor)
        except NotPositiveDefiniteError as error:
            raise _build_column_error(objective, error, self.center.shape[1]) from None
        assert isinstance(factor, CholeskyFactor)
        return ColumnGaussians(refine_modes(objective, factor, self.center, is_fixed), factor, blocks, is_valid)

    def transport(self, reals: FloatArray, other: ColumnGaussians) -> FloatArray:
        """Return the points whose whitened coordinates under `other` are those of `reals` under this one."""
        whitened = self.factor.whiten(self.multiply(reals - self.center).reshape(-1, 1))
        return np.where(self._is_free, other.center + other.factor.unwhiten(whitened).reshape(reals.shape), reals)


class GaussianFitter:
    """Fits the free reals of `blocks` in `column_count` columns. The fit is exact if the density is quadratic.

    The Gaussian of a block depends only on the anchors and on the latents that its rows read, so a Metropolis move
    may use it as a proposal.
    """

    def __init__(self, density: MixedDensity, blocks: Blocks, column_count: int) -> None:
        self.blocks, self._pattern = blocks, density.objective.analysis.assembler.pattern
        size, rows, columns = self._pattern
        self._is_kept = (rows == columns) | (blocks.is_free[rows] & blocks.is_free[columns])
        rows, columns = (
            (indices[self._is_kept, None] * column_count + np.arange(column_count)).ravel()
            for indices in (rows, columns)
        )
        self._symbolic = SymbolicFactor(SymmetricPattern(size * column_count, rows, columns))

    @np.errstate(all="ignore")
    def fit(self, objective: Objective, anchors: FloatArray) -> ColumnGaussians:
        """Run Newton's method from `anchors`, which also hold the values of the reals that are not free."""
        blocks = self.blocks
        objective = objective.with_fixed_latents(~blocks.is_free)
        gaussians, gradients = self._expand(objective, anchors)
        steps = gaussians.solve(gradients)
        if objective.is_quadratic:
            gaussians.center = anchors + steps
            return gaussians
        values = blocks.free_row_sums @ compute_row_values(objective, anchors)
        is_active = np.ones(values.shape, bool)
        for _ in range(_MAX_NEWTON_STEPS):
            decrements = blocks.real_sums @ (steps * gradients)
            is_active &= decrements > _MAX_DECREMENT
            if not is_active.any():
                break
            scales = is_active * 1.0
            for _ in range(_MAX_BACKTRACKS):
                points = gaussians.center + scales[blocks.real_labels] * steps
                new_values = blocks.free_row_sums @ compute_row_values(objective, points)
                if not (is_worse := is_active & ~(new_values >= values + 0.2 * scales * decrements)).any():
                    break
                scales[is_worse] /= 3
            is_active &= ~is_worse
            values = np.where(is_active, new_values, values)
            points = np.where(is_active[blocks.real_labels], points, gaussians.center)
            gaussians, gradients = self._expand(objective, points)
            steps = gaussians.solve(gradients)
        return gaussians

    def _expand(self, objective: Objective, points: FloatArray) -> tuple[ColumnGaussians, FloatArray]:
        """Return the Gaussians that are centered at `points` with the curvature there, and the gradients."""
        labels, pattern = self.blocks.real_labels, self._pattern
        values = objective.compute_precisions(points, is_convexified=not objective.is_quadratic)
        gradients, diagonal = objective.compute_gradients(points), values[: pattern.size]
        is_valid = self.blocks.real_sums @ (abs(gradients) + abs(diagonal)) < 1e100
        if not is_valid.all():
            values[~is_valid[labels[pattern.rows]]], gradients[~is_valid[labels]] = 0, 0
        diagonal += np.where(diagonal > 0, 0 if objective.is_quadratic else 1e-11 * diagonal, 1)
        try:
            factor = CholeskyFactor(self._symbolic, values[self._is_kept].ravel())
        except NotPositiveDefiniteError as error:
            raise _build_column_error(objective, error, points.shape[1]) from None
        return ColumnGaussians(points, factor, self.blocks, is_valid), gradients


def _build_column_error(objective: Objective, error: NotPositiveDefiniteError, column_count: int) -> NoFiniteModeError:
    latent_index = error.latent_index // column_count
    return build_singular_error(objective.density.format_latent(latent_index), latent_index)
