"""Assembly of a sparse Hessian from the second derivatives of each factor by its predictors."""

from collections.abc import Sequence

import numpy as np
lazy from scipy.sparse import csr_array

from prmdb.arrays import FloatArray, IntArray, compute_offsets, concat_ints, concat_ranges, factorize_keys
from prmdb.budget import require_memory
from prmdb.engines.gaussian.symbolic import SymmetricPattern

_BYTES_PER_PRODUCT = 80


def expand_products(left: csr_array, right: csr_array) -> tuple[IntArray, IntArray, FloatArray, IntArray]:
    """Multiply each entry of `left` by each entry in the same row of `right`.

    If `left is right`, each pair is listed once, and a product of two different entries is doubled.

    Returns:
        The two columns of each product, its value, and the offset of each row's products.
    """
    row_ids = np.repeat(np.arange(left.shape[0]), np.diff(left.indptr))
    starts = right.indptr[row_ids].astype(np.int64)
    counts = (np.arange(1, left.nnz + 1) if left is right else right.indptr[row_ids + 1]) - starts
    require_memory(
        _BYTES_PER_PRODUCT * int(counts.sum()),
        "the real variables",
        "the pairs of variables that share a distribution",
        "make each distribution read fewer real variables",
    )
    offsets, partners = compute_offsets(counts), concat_ranges(starts, counts)
    products = np.repeat(left.data, counts) * right.data[partners]
    if left is right:
        products *= 2
        products[offsets[1:] - 1] /= 2
    return np.repeat(left.indices, counts), right.indices[partners], products, offsets[left.indptr]


class HessianAssembler:
    """Sums `left^T diag(weights) right` over `pairs`, adding the transpose unless `left is right`."""

    def __init__(self, size: int, pairs: Sequence[tuple[csr_array, csr_array]]) -> None:
        expansions = [expand_products(left, right) for left, right in pairs]
        rows = concat_ints(*(np.maximum(first, second) for first, second, *_ in expansions))
        columns = concat_ints(*(np.minimum(first, second) for first, second, *_ in expansions))
        is_below = rows != columns
        keys = rows[is_below] * size + columns[is_below]
        representatives, codes = factorize_keys(keys)
        keys, diagonal = keys[representatives], np.arange(size)
        self.pattern = SymmetricPattern(size, concat_ints(diagonal, keys // size), concat_ints(diagonal, keys % size))
        rows[is_below] = size + codes
        bounds = compute_offsets(concat_ints([len(products) for _, _, products, _ in expansions]))
        self._matrices = [
            csr_array((products, rows[start:stop], offsets), shape=(len(offsets) - 1, size + len(keys)))
            for (_, _, products, offsets), start, stop in zip(expansions, bounds, bounds[1:], strict=False)
        ]
        self._multiplicities = [1 if left is right else 2 for left, right in pairs]

    def assemble(self, weights: Sequence[FloatArray], column_count: int) -> FloatArray:
        """Return the values on `pattern`, given the weights of each pair's rows, for `column_count` matrices."""
        values = np.zeros((len(self.pattern.rows), column_count))
        for matrix, multiplicity, row_weights in zip(self._matrices, self._multiplicities, weights, strict=True):
            values += matrix.T @ (multiplicity * row_weights)
        values[self.pattern.size :] /= 2
        return values

    def compute_row_covariances(self, covariances: FloatArray) -> list[FloatArray]:
        """Return the covariance of each pair's two predictors on each row, given the latents' on `pattern`."""
        return [matrix @ covariances for matrix in self._matrices]
