"""A factor of a precision matrix that is ill-conditioned in a few directions, as those of unidentified intercepts.

One latent of each direction is *anchored*: its diagonal entry is doubled, so the matrix can be factorized in floats.
The anchors are then removed by a low-rank correction, from products that do not read the summed matrix.
"""

from collections.abc import Callable

import numpy as np
lazy from scipy.sparse import csr_array

from prmdb.arrays import FloatArray, IntArray
from prmdb.engines.gaussian.cholesky import CholeskyFactor

type Multiply = Callable[[FloatArray], FloatArray]

_MAX_ITERATIONS = 5
# The largest correlation between a corrected direction and the others. It changes most variances by its square.
_MAX_RESIDUAL = 1e-5


class DeflatedFactor(CholeskyFactor):
    """The factorization of the matrix `H` with `values`, which whitens by `anchored` and then rescales `basis`.

    Args:
        basis: Orthonormal columns in the whitened coordinates of `anchored`. On their complement, `H` is the identity.
        root: The Cholesky factor of `H` on `basis`.
    """

    def __init__(self, anchored: CholeskyFactor, values: FloatArray, basis: FloatArray, root: FloatArray) -> None:
        self.anchored, self.values, self.symbolic = anchored, values, anchored.symbolic
        self.entry_count, self.flop_count = anchored.entry_count, anchored.flop_count
        self.log_determinant = anchored.log_determinant + 2 * float(np.log(root.diagonal()).sum())
        inverse, vectors = np.linalg.inv(root), anchored.unwhiten(basis)
        self._basis, self._scaling = basis, inverse - np.eye(len(root))
        # `H^-1` is the inverse of `anchored`, plus the outer products of these columns with these signs.
        self._loadings, self._signs = np.hstack([vectors @ inverse.T, vectors]), np.repeat([1.0, -1.0], len(root))

    @property
    def fast_copy(self) -> CholeskyFactor:
        return self

    def whiten(self, gradients: FloatArray) -> FloatArray:
        vectors = self.anchored.whiten(gradients)
        return vectors + self._basis @ (self._scaling @ (self._basis.T @ vectors))

    def unwhiten(self, whitened: FloatArray) -> FloatArray:
        return self.anchored.unwhiten(whitened + self._basis @ (self._scaling.T @ (self._basis.T @ whitened)))

    def draw(self, count: int, rng: np.random.Generator) -> FloatArray:
        return self.unwhiten(rng.standard_normal((len(self._basis), count)))

    def draw_marginal(self, latents: IntArray, count: int, rng: np.random.Generator) -> FloatArray:
        return self.draw(count, rng)[latents]

    def get_pattern_covariances(self) -> FloatArray:
        return self.get_covariances(self.symbolic.pattern.rows, self.symbolic.pattern.columns)

    def get_covariances(self, rows: IntArray, columns: IntArray) -> FloatArray:
        terms = (
            sign * vector[rows] * vector[columns] for sign, vector in zip(self._signs, self._loadings.T, strict=True)
        )
        return sum(terms, self.anchored.get_covariances(rows, columns))

    def compute_covariance_corrections(self, left: csr_array, right: csr_array) -> FloatArray:
        """Return the covariance of each row of `left` with that of `right`, less their covariance under `anchored`."""
        terms = (
            sign * (left @ vector) * (right @ vector)
            for sign, vector in zip(self._signs, self._loadings.T, strict=True)
        )
        return sum(terms, np.zeros(left.shape[0]))


def remove_anchors(
    anchored: CholeskyFactor, anchors: IntArray, values: FloatArray, multiply: Multiply
) -> DeflatedFactor | None:
    """Return the factor of the matrix with `values` by subspace iteration, or None if that does not converge.

    Args:
        anchored: The factor of that matrix with larger diagonal entries at the latents `anchors`.
        multiply: The product of the matrix with an array of vectors, summed over the rows of the model's factors.
    """
    basis = np.zeros((anchored.symbolic.pattern.size, len(anchors)))
    basis[anchors, np.arange(len(anchors))] = 1
    basis = anchored.whiten(basis)
    for iteration in range(_MAX_ITERATIONS):
        basis = np.linalg.qr(basis).Q
        products = anchored.whiten(multiply(anchored.unwhiten(basis)))
        gram = basis.T @ products
        residuals = products - basis @ gram
        # The first basis mixes directions of different scales, so the small eigenvalues of its `gram` are inaccurate.
        if iteration:
            try:
                root = np.linalg.cholesky(gram)
            except np.linalg.LinAlgError:
                return None
            if np.linalg.norm(residuals @ np.linalg.inv(root).T, axis=0).max() <= _MAX_RESIDUAL:
                return DeflatedFactor(anchored, values, basis, root)
        basis = (basis - residuals) @ np.linalg.eigh(gram).eigenvectors
    return None
