"""Preconditioned conjugate gradients, in place of a Cholesky factor that would be too large.

An array of vectors has a row for each latent and a column for each vector.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
lazy from scipy.linalg import eigh_tridiagonal

from prmdb.arrays import FloatArray
from prmdb.budget import check_deadline
from prmdb.engines.gaussian.cholesky import MIN_PIVOT_RATIO, CholeskyFactor
from prmdb.engines.gaussian.deflated_factor import Multiply
from prmdb.engines.gaussian.errors import NotPositiveDefiniteError
from prmdb.engines.gaussian.symbolic import SymmetricPattern

_SOLVE_TOLERANCE, _DRAW_TOLERANCE = 1e-9, 1e-4
_MAX_ITERATIONS = 10_000
_PROBE_COUNT = 16


class IterativeFactor:
    """Solves with the matrix `H` that has `values` on `pattern`, and draws from the Gaussian with that precision.

    With `L` the factor of `preconditioner`, the iterations run on `A = L^-1 H L^-T`. The log determinant and the
    covariances are stochastic estimates. Their probes are fixed, so they are smooth functions of `values`.

    Args:
        multiply: A product with `H` that is more accurate than the one with `values`.

    Raises:
        NotPositiveDefiniteError: If a random system meets negative curvature or does not converge.
    """

    def __init__(
        self,
        pattern: SymmetricPattern,
        values: FloatArray,
        preconditioner: CholeskyFactor,
        multiply: Multiply | None = None,
    ) -> None:
        self.values, self.log_pivots = values, preconditioner.log_pivots
        self.entry_count, self.flop_count = 30 * len(values), 0.0
        self._pattern, self._preconditioner = pattern, preconditioner
        self._multiply = multiply or pattern.build_matrix(values).dot
        self._solve_whitened(np.random.default_rng(0).standard_normal((pattern.size, 1)), _SOLVE_TOLERANCE)

    @property
    def fast_copy(self) -> IterativeFactor:
        return self

    def _iterate(self, vectors: FloatArray, tolerance: float) -> Iterator[tuple[FloatArray, ...]]:
        """Yield each iteration's residuals, their squared norms, the search directions and the step lengths.

        The arrays are overwritten by the next iteration.
        """
        residuals, directions = vectors.copy(), vectors.copy()
        squares = np.einsum("ij,ij->j", residuals, residuals)
        max_squares = tolerance**2 * squares
        for _ in range(_MAX_ITERATIONS):
            check_deadline("solving by conjugate gradients")
            latent_directions = self._preconditioner.unwhiten(directions)
            products = self._preconditioner.whiten(self._multiply(latent_directions))
            curvatures = np.einsum("ij,ij->j", directions, products)
            is_active = squares > 1e-8 * max_squares
            if (is_active & (curvatures <= MIN_PIVOT_RATIO * np.einsum("ij,ij->j", directions, directions))).any():
                break
            lengths = np.divide(squares, curvatures, out=np.zeros(len(squares)), where=is_active)
            yield residuals, squares, directions, lengths
            products *= lengths
            residuals -= products
            old_squares, squares = squares, np.einsum("ij,ij->j", residuals, residuals)
            if not (squares > max_squares).any():
                return
            directions *= np.divide(squares, old_squares, out=np.zeros(len(squares)), where=is_active)
            directions += residuals
        raise NotPositiveDefiniteError(int(np.abs(latent_directions).max(axis=1).argmax()))

    def _solve_whitened(self, vectors: FloatArray, tolerance: float) -> tuple[FloatArray, FloatArray]:
        """Return `A^-1 vectors`, and the squared norms and step lengths of each iteration."""
        solutions, coefficients = np.zeros(vectors.shape), []
        for _, squares, directions, lengths in self._iterate(vectors, tolerance):
            solutions += lengths * directions
            coefficients.append((squares, lengths))
        return solutions, np.array(coefficients)

    def solve(self, vectors: FloatArray) -> FloatArray:
        """Return `H^-1 vectors`, for one vector or an array of them."""
        if not vectors.size:
            return np.zeros(vectors.shape)
        whitened = self._preconditioner.whiten(vectors.reshape(len(vectors), -1))
        return self._preconditioner.unwhiten(self._solve_whitened(whitened, _SOLVE_TOLERANCE)[0]).reshape(vectors.shape)

    def draw(self, count: int, rng: np.random.Generator) -> FloatArray:
        """Return `count` vectors with covariance `H^-1`, by applying `A^-1/2` in a basis of Lanczos vectors.

        The basis is generated twice, so that it need not be stored.
        """
        noise = rng.standard_normal((self._pattern.size, count))
        coefficients = np.array(
            [(squares, lengths) for _, squares, _, lengths in self._iterate(noise, _DRAW_TOLERANCE)]
        )
        weights = np.zeros((len(coefficients), count))
        for column, (eigenvalues, vectors, norms) in enumerate(_decompose_lanczos_matrices(coefficients)):
            weights[: len(norms), column] = vectors @ (vectors[0] / np.sqrt(eigenvalues)) * norms[0] / norms
        result = np.zeros(noise.shape)
        for (residuals, *_), row in zip(self._iterate(noise, _DRAW_TOLERANCE), weights, strict=False):
            result += row * residuals
        return self._preconditioner.unwhiten(result)

    @cached_property
    def _probe_solutions(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        probes = np.random.default_rng(0).choice(np.array([-1.0, 1.0]), (self._pattern.size, _PROBE_COUNT))
        return probes, *self._solve_whitened(probes, _DRAW_TOLERANCE)

    @cached_property
    def log_determinant(self) -> float:
        """An estimate by stochastic Lanczos quadrature."""
        decompositions = _decompose_lanczos_matrices(self._probe_solutions[2])
        terms = [vectors[0] ** 2 @ np.log(eigenvalues) for eigenvalues, vectors, _ in decompositions]
        return self._preconditioner.log_determinant + self._pattern.size * float(np.mean(terms))

    def get_pattern_covariances(self) -> FloatArray:
        """Return Hutchinson's estimates of `H^-1` on the pattern. Only their sums over many entries are accurate."""
        probes, solutions, _ = self._probe_solutions
        lefts, rights = self._preconditioner.unwhiten(probes), self._preconditioner.unwhiten(solutions)
        lefts, rights = np.hstack([lefts, rights]), np.hstack([rights, lefts])
        rows, columns = self._pattern.rows, self._pattern.columns
        batches = (slice(start, start + 4096) for start in range(0, len(rows), 4096))
        sums = [np.einsum("ij,ij->i", lefts.take(rows[batch], 0), rights.take(columns[batch], 0)) for batch in batches]
        return np.concatenate(sums) / (2 * _PROBE_COUNT)


def _decompose_lanczos_matrices(coefficients: FloatArray) -> Iterator[tuple[FloatArray, FloatArray, FloatArray]]:
    """Yield for each system the eigenvalues and eigenvectors of `A` in the basis of its residuals, and their norms."""
    for squares, lengths in coefficients.T:
        squares, lengths = squares[lengths > 0], lengths[lengths > 0]
        ratios = squares[1:] / squares[:-1]
        diagonal = 1 / lengths + np.append(0, ratios / lengths[:-1])
        yield *eigh_tridiagonal(diagonal, -np.sqrt(ratios) / lengths[:-1]), np.sqrt(squares)
