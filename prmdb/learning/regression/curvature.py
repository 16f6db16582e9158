"""A block approximation of a regression's Hessian, which preconditions Newton steps and sets the penalty strengths.

The intercept and the smaller terms share one dense block for each output. Each level of a larger term has a block of
its own. So the cost is linear in the rows and in the levels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import blas, lapack

from prmdb.learning.regression.basis import TermBasis

_MAX_DENSE_COLUMNS = 400
_MAX_DENSE_LEVEL_COUNT = 150
_CHUNK_ROWS = 1024


class Curvature(NamedTuple):
    """Symmetric blocks: `dense` is outputs x columns x columns, and `by_term` has outputs x levels x size x size."""

    dense: np.ndarray
    by_term: dict[int, np.ndarray]


def compute_level_blocks(design: sparse.csr_array, size: int, row_weights: np.ndarray) -> np.ndarray:
    """Return the weighted Gram matrix of each level's `size` columns of `design`, as outputs x levels x size x size."""
    if size == 1:
        return (design.power(2).T @ row_weights.T).T[:, :, None, None]
    blocks = np.zeros((len(row_weights), design.shape[1], size))
    for output_blocks, weights in zip(blocks, row_weights, strict=True):
        gram = (design.T @ (sparse.diags_array(weights) @ design)).tocoo()
        output_blocks[gram.row, gram.col % size] = gram.data
    return blocks.reshape(len(row_weights), -1, size, size)


class BlockLayout:
    """The design matrix, whose first column is the intercept, and the assignment of its columns to blocks."""

    def __init__(self, bases: Sequence[TermBasis], designs: Sequence[sparse.csr_array], row_count: int) -> None:
        self.bases = bases
        self._designs = designs
        dense_terms: list[int] = []
        self._dense_size = 1
        for index in sorted(range(len(bases)), key=lambda index: bases[index].size):
            basis = bases[index]
            if self._dense_size + basis.size <= _MAX_DENSE_COLUMNS and len(basis.levels) <= _MAX_DENSE_LEVEL_COUNT:
                dense_terms.append(index)
                self._dense_size += basis.size
        self._separate_terms = [index for index in range(len(bases)) if index not in dense_terms]
        order = dense_terms + self._separate_terms
        starts = dict(zip(order, np.cumsum([1, *(bases[index].size for index in order)]).tolist(), strict=False))
        self.slices = [slice(starts[index], starts[index] + basis.size) for index, basis in enumerate(bases)]
        intercept = sparse.csr_array(np.ones((row_count, 1)))
        self.design = sparse.hstack([intercept, *(designs[index] for index in order)], format="csr")
        dense_design = self.design[:, : self._dense_size] if self._separate_terms else self.design
        self._chunks = [dense_design[start : start + _CHUNK_ROWS] for start in range(0, row_count, _CHUNK_ROWS)]
        self._dense_blocks = {
            index: np.arange(self.slices[index].start, self.slices[index].stop).reshape(-1, bases[index].block_size)
            for index in dense_terms
        }

    def compute_curvature(self, row_weights: np.ndarray, dtype: type[np.floating]) -> Curvature:
        """Return the blocks of X' diag(w) X for each row w of `row_weights`, with products in `dtype`."""
        multiply_transposed = blas.get_blas_funcs("syrk", dtype=dtype)
        dense = np.zeros((len(row_weights), self._dense_size, self._dense_size))
        # The floor keeps subnormal numbers, which are slow, out of the products.
        roots = np.sqrt(np.maximum(row_weights, 1e-12 * row_weights.max())).astype(dtype)
        for index, chunk in enumerate(self._chunks):
            rows = sparse.csr_array((chunk.data.astype(dtype), chunk.indices, chunk.indptr), chunk.shape).toarray()
            for gram, chunk_roots in zip(dense, roots[:, index * _CHUNK_ROWS : (index + 1) * _CHUNK_ROWS], strict=True):
                gram += multiply_transposed(1.0, (rows * chunk_roots[:, None]).T).T
        dense += np.tril(dense, -1).mT
        # Collinear terms make the matrix singular, and rounding could then make it indefinite.
        diagonal = np.arange(self._dense_size)
        dense[:, diagonal, diagonal] *= 1 + max(30 * float(np.finfo(dtype).eps), 1e-10)
        by_term = {
            index: compute_level_blocks(self._designs[index], self.bases[index].block_size, row_weights)
            for index in self._separate_terms
        }
        return Curvature(dense, by_term)

    def invert_curvature(
        self, curvature: Curvature, penalties: Sequence[np.ndarray], intercept_penalty: float
    ) -> tuple[Curvature, float]:
        """Return the inverse of `curvature` plus each term's block of `penalties`, and its log determinant."""
        dense = curvature.dense.copy()
        dense[:, 0, 0] += intercept_penalty
        for index, columns in self._dense_blocks.items():
            dense[:, columns[:, :, None], columns[:, None, :]] += penalties[index]
        log_determinant = 0.0
        for matrix in dense:
            factor = np.linalg.cholesky(matrix)
            log_determinant += 2 * np.log(np.diagonal(factor)).sum()
            triangle = lapack.dpotri(factor.T)[0]
            matrix[:] = triangle + np.triu(triangle, 1).T
        by_term = {}
        for index, blocks in curvature.by_term.items():
            matrices = blocks + penalties[index]
            is_scalar = matrices.shape[-1] == 1
            by_term[index] = 1 / matrices if is_scalar else np.linalg.inv(matrices)
            log_determinant += (np.log(matrices) if is_scalar else np.linalg.slogdet(matrices)[1]).sum()
        return Curvature(dense, by_term), float(log_determinant)

    def multiply_blocks(self, blocks: Curvature, vectors: np.ndarray) -> np.ndarray:
        """Return the product of `blocks` and `vectors`, which is outputs x columns."""
        products = np.empty_like(vectors)
        products[:, : self._dense_size] = np.matvec(blocks.dense, vectors[:, : self._dense_size])
        for index, matrices in blocks.by_term.items():
            term_vectors = self.get_term_blocks(vectors, index)[:, :, None, :]
            products[:, self.slices[index]] = (matrices * term_vectors).sum(axis=-1).reshape(len(vectors), -1)
        return products

    def get_term_blocks(self, vectors: np.ndarray, index: int) -> np.ndarray:
        """Return the entries of `vectors` for term `index`, as outputs x levels x block size."""
        return vectors[:, self.slices[index]].reshape(len(vectors), -1, self.bases[index].block_size)

    def sum_term_blocks(self, blocks: Curvature, index: int) -> np.ndarray:
        """Return the sum of the diagonal blocks of term `index`, over its levels and the outputs of `blocks`."""
        if index in blocks.by_term:
            return blocks.by_term[index].sum(axis=(0, 1))
        columns = self._dense_blocks[index]
        return blocks.dense[:, columns[:, :, None], columns[:, None, :]].sum(axis=(0, 1))
