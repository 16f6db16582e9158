"""The numeric sparse Cholesky factorization of a precision matrix, its solves, and its selected inverse.

An array of vectors has a row for each latent and a column for each vector.
"""

import copy
from functools import cached_property

import numpy as np
lazy from scipy.linalg import blas, lapack
lazy from scipy.sparse import csr_array

from prmdb.arrays import FloatArray, IntArray, compute_offsets
from prmdb.budget import check_deadline, get_available_memory
from prmdb.engines.gaussian.blas_threads import limit_blas_threads
from prmdb.engines.gaussian.errors import NotPositiveDefiniteError
from prmdb.engines.gaussian.symbolic import SymbolicFactor

# A pivot below this fraction of its diagonal entry has lost nearly all its digits to cancellation.
MIN_PIVOT_RATIO = 1e-13
_MIN_SINGLE_PRECISION_ENTRIES = 10**6
# In standard deviations, along any whitened coordinate.
_MAX_SINGLE_PRECISION_ERROR = 1e-3


class CholeskyFactor:
    """The factorization `H = L L^T` of the matrix that has `values` on the pattern of `symbolic`.

    The columns of a round are stored with a unit diagonal, and those of a supernode as LAPACK leaves them.

    Attributes:
        log_pivots: For each latent, its term of `log_determinant`.

    Raises:
        NotPositiveDefiniteError: If the matrix is indefinite or numerically singular.
    """

    _min_pivot_ratio = MIN_PIVOT_RATIO

    def __init__(self, symbolic: SymbolicFactor, values: FloatArray) -> None:
        self.symbolic, self.values = symbolic, values
        self.entry_count, self.flop_count = symbolic.storage_size, symbolic.flop_count
        self._pivots = np.empty(symbolic.pattern.size)
        self._storage = self._compute_entries()
        self._round_matrices: list[tuple[csr_array, csr_array, FloatArray]] = []
        for layout in symbolic.rounds:
            pivots = self._storage[layout.pivots]
            shape = len(pivots), len(self._pivots) - layout.pivots.stop
            matrix = csr_array((self._storage[layout.entries], layout.rows, layout.column_offsets), shape=shape)
            self._round_matrices.append((matrix, matrix.T, pivots[:, None] ** -0.5))
        self.log_pivots = np.log(self._pivots)[symbolic.positions]
        self.log_determinant = float(self.log_pivots.sum())

    def _compute_entries(self) -> FloatArray:
        """Record the pivots, and return the factor's entries in the layout of `symbolic`."""
        storage = np.zeros(self.symbolic.storage_size)
        storage[self.symbolic.pattern_indices] = self.values
        self._factorize_rounds(storage)
        with limit_blas_threads(self.flop_count):
            self._factorize_supernodes(storage)
        return storage

    def _record_pivots(self, positions: slice, pivots: FloatArray) -> None:
        latents = self.symbolic.order[positions]
        self._pivots[positions] = pivots
        is_valid = self._pivots[positions] > self._min_pivot_ratio * np.abs(self.values[latents])
        if not is_valid.all():
            raise NotPositiveDefiniteError(int(latents[is_valid.argmin()]))

    def _factorize_rounds(self, storage: FloatArray) -> None:
        for layout in self.symbolic.rounds:
            check_deadline("factorizing the precision matrix")
            pivots, entries = storage[layout.pivots], storage[layout.entries]
            self._record_pivots(layout.pivots, pivots)
            updates = np.repeat(entries, np.diff(layout.update_offsets))
            entries /= np.repeat(pivots, np.diff(layout.column_offsets))
            updates *= entries[layout.update_partners]
            np.subtract.at(storage, layout.update_targets, updates)

    def _factorize_supernodes(self, storage: FloatArray) -> None:
        """Run the multifrontal method. LAPACK reads a row-major lower triangle as a column-major upper one."""
        fronts: dict[int, FloatArray] = {}
        for index, layout in enumerate(self.symbolic.supernodes):
            check_deadline("factorizing the precision matrix")
            panel = layout.get_panel(storage)
            width = panel.shape[1]
            if (front := fronts.pop(index, None)) is not None:
                panel += front[:, :width]
            block, below = panel[:width], panel[width:]
            if failed_order := lapack.dpotrf(block.T, overwrite_a=True, clean=False)[1]:
                raise NotPositiveDefiniteError(int(self.symbolic.order[layout.pivots.start + failed_order - 1]))
            self._record_pivots(layout.pivots, block.diagonal() ** 2)
            if layout.parent < 0:
                continue
            blas.dtrsm(1.0, block.T, below.T, trans_a=True, overwrite_b=True)
            update = blas.dsyrk(-1.0, below.T, trans=True).T
            if front is not None:
                update += front[width:, width:]
            if layout.parent not in fronts:
                parent_height = len(self.symbolic.supernodes[layout.parent].get_panel(storage))
                fronts[layout.parent] = np.zeros((parent_height, parent_height))
            parent_front = fronts[layout.parent]
            np.add.at(parent_front.ravel(), _index_block(layout.parent_rows, len(parent_front)), update.ravel())

    def whiten(self, gradients: FloatArray) -> FloatArray:
        """Return `L^-1 gradients`. Its rows are in the elimination order."""
        vectors = np.ascontiguousarray(gradients[self.symbolic.order], dtype=self._storage.dtype)
        for step, (_, matrix, scales) in zip(self.symbolic.rounds, self._round_matrices, strict=True):
            vectors[step.pivots.stop :] -= matrix @ vectors[step.pivots]
            vectors[step.pivots] *= scales
        self._whiten_supernodes(vectors)
        return vectors

    def _whiten_supernodes(self, vectors: FloatArray) -> None:
        with limit_blas_threads():
            for layout in self.symbolic.supernodes:
                panel, part = layout.get_panel(self._storage), vectors[layout.pivots]
                _solve_triangle(panel[: len(part)], part, is_transposed=False)
                if layout.parent >= 0:
                    vectors[layout.neighbors] -= panel[len(part) :] @ part

    def unwhiten(self, whitened: FloatArray) -> FloatArray:
        """Return `L^-T whitened`, which has covariance `H^-1` if `whitened` is standard normal."""
        vectors = np.array(whitened, self._storage.dtype, order="C")
        with limit_blas_threads():
            for layout in reversed(self.symbolic.supernodes):
                panel, part = layout.get_panel(self._storage), vectors[layout.pivots]
                if layout.parent >= 0:
                    part -= panel[len(part) :].T @ vectors[layout.neighbors]
                _solve_triangle(panel[: len(part)], part, is_transposed=True)
        for step, (matrix, _, scales) in zip(self.symbolic.rounds[::-1], self._round_matrices[::-1], strict=True):
            vectors[step.pivots] *= scales
            vectors[step.pivots] -= matrix @ vectors[step.pivots.stop :]
        return vectors[self.symbolic.positions].astype(float, copy=False)

    def solve(self, vectors: FloatArray) -> FloatArray:
        """Return `H^-1 vectors`, for one vector or an array of them."""
        if not vectors.size:
            return np.zeros(vectors.shape)
        return self.unwhiten(self.whiten(vectors.reshape(len(vectors), -1))).reshape(vectors.shape)

    def draw(self, count: int, rng: np.random.Generator) -> FloatArray:
        """Return `count` vectors from the normal distribution with mean 0 and covariance `H^-1`."""
        dtype = self.fast_copy._storage.dtype
        return self.fast_copy.unwhiten(rng.standard_normal((len(self._pivots), count), dtype))

    def draw_marginal(self, latents: IntArray, count: int, rng: np.random.Generator) -> FloatArray:
        """Return the rows `latents` of `count` draws. Only their ancestors in the elimination tree are drawn."""
        symbolic, factor = self.symbolic, self.fast_copy
        rounds = list(zip(symbolic.rounds, factor._round_matrices, strict=True))
        is_needed = np.zeros(len(self._pivots), bool)
        is_needed[symbolic.positions[latents]] = True
        for step, (matrix, _, _) in rounds:
            is_needed[step.pivots.stop + matrix[is_needed[step.pivots]].indices] = True
        for layout in symbolic.supernodes:
            if is_needed[layout.pivots].any():
                is_needed[layout.pivots] = is_needed[layout.neighbors] = True
        rows = compute_offsets(is_needed.astype(np.int64))
        vectors = rng.standard_normal((rows[-1], count), factor._storage.dtype)
        with limit_blas_threads():
            for layout in reversed(symbolic.supernodes):
                if len(part := vectors[rows[layout.pivots.start] : rows[layout.pivots.stop]]):
                    panel = layout.get_panel(factor._storage)
                    part -= panel[len(part) :].T @ vectors[rows[layout.neighbors]]
                    _solve_triangle(panel[: len(part)], part, is_transposed=True)
        for step, (matrix, _, scales) in reversed(rounds):
            part, is_pivot = vectors[rows[step.pivots.start] : rows[step.pivots.stop]], is_needed[step.pivots]
            part *= scales[is_pivot]
            part -= matrix[is_pivot][:, is_needed[step.pivots.stop :]] @ vectors[rows[step.pivots.stop] :]
        return vectors[rows[symbolic.positions[latents]]].astype(float, copy=False)

    @cached_property
    def _single_precision_copy(self) -> CholeskyFactor | None:
        if not _MIN_SINGLE_PRECISION_ENTRIES <= self.entry_count <= get_available_memory() / 16:
            return None
        result = copy.copy(self)
        result._single_precision_copy = None
        with np.errstate(all="ignore"):
            result._storage = self._storage.astype(np.float32)
            result._round_matrices = [
                (single := matrix.astype(np.float32), single.T, scales.astype(np.float32))
                for matrix, _, scales in self._round_matrices
            ]
            noise = np.random.default_rng(0).standard_normal((len(self._pivots), 1))
            draw = result.unwhiten(noise)[:, 0]
            errors = self.whiten(self.symbolic.pattern.multiply(self.values, draw)[:, None]) - noise
        return result if np.abs(errors).max() < _MAX_SINGLE_PRECISION_ERROR else None

    @property
    def fast_copy(self) -> CholeskyFactor:
        """The factor for draws and trajectories: a copy in single precision if it is large and that is accurate."""
        return self._single_precision_copy or self

    def get_pattern_covariances(self) -> FloatArray:
        """Return the entries of `H^-1` on the pattern of `H`."""
        return self._selected_inverse[self.symbolic.pattern_indices]

    def get_covariances(self, rows: IntArray, columns: IntArray) -> FloatArray:
        """Return the entries of `H^-1` for pairs of latents, or NaN where the factor has no entry."""
        indices = self.symbolic.locate_entries(rows, columns)
        return np.where(indices < 0, np.nan, self._selected_inverse[indices])

    @cached_property
    def _selected_inverse(self) -> FloatArray:
        """The entries of `H^-1` in the layout of the factor, by Takahashi's recurrence."""
        inverse = np.empty(len(self._storage))
        with limit_blas_threads(self.flop_count):
            self._invert_supernodes(inverse)
        for layout in reversed(self.symbolic.rounds):
            check_deadline("computing the variances")
            entries = self._storage[layout.entries]
            covariances = inverse[layout.update_targets]
            # The triangle and its transpose both contain the diagonal.
            covariances[layout.update_offsets[1:] - 1] /= 2
            triangle = csr_array((covariances, layout.update_partners, layout.update_offsets), (len(entries),) * 2)
            products = triangle @ entries + triangle.T @ entries
            inverse[layout.entries] = -products
            pivots = self._storage[layout.pivots]
            column_ids = np.repeat(np.arange(len(pivots)), np.diff(layout.column_offsets))
            inverse[layout.pivots] = 1 / pivots + np.bincount(column_ids, products * entries, len(pivots))
        return inverse

    def _invert_supernodes(self, inverse: FloatArray) -> None:
        supernodes = self.symbolic.supernodes
        first_children = {layout.parent: index for index, layout in reversed(list(enumerate(supernodes)))}
        fronts: dict[int, FloatArray] = {}
        for index, layout in reversed(list(enumerate(supernodes))):
            check_deadline("computing the variances")
            panel, result = layout.get_panel(self._storage), layout.get_panel(inverse)
            height, width = panel.shape
            result[:width] = panel[:width]
            lapack.dpotri(result[:width].T, overwrite_c=True)
            outer = np.zeros((0, 0))
            if layout.parent >= 0:
                front = fronts.pop(layout.parent) if first_children[layout.parent] == index else fronts[layout.parent]
                outer = front.take(layout.parent_rows, axis=0).take(layout.parent_rows, axis=1)
                coefficients = blas.dtrsm(-1.0, panel[:width].T, panel[width:].T).T
                result[width:] = outer @ coefficients
                result[:width] += coefficients.T @ result[width:]
            if index in first_children:
                front = fronts[index] = np.empty((height, height))
                front[:width, :width] = np.where(np.tri(width, dtype=bool), result[:width], result[:width].T)
                front[width:, :width], front[:width, width:] = result[width:], result[width:].T
                front[width:, width:] = outer


def _solve_triangle(lower: FloatArray, vectors: FloatArray, is_transposed: bool) -> None:
    """Overwrite `vectors` with their solutions. Both arrays are row-major."""
    if vectors.shape[1] == 1:
        blas.get_blas_funcs("trsv", dtype=lower.dtype)(
            lower.T, vectors[:, 0], trans=not is_transposed, overwrite_x=True
        )
    else:
        blas.get_blas_funcs("trsm", dtype=lower.dtype)(
            1.0, lower.T, vectors.T, side=1, trans_a=is_transposed, overwrite_b=True
        )


def _index_block(indices: IntArray, size: int) -> IntArray:
    """Return the flat indices of the block at the rows and columns `indices` of a square matrix of order `size`."""
    return (indices[:, None] * size + indices).ravel()
