"""Score tests that rank many candidate terms of a regression, at the cost of one pass over the rows for each."""

from collections.abc import Mapping

import numpy as np
from scipy import sparse

from prmdb.arrays import FloatArray

# A number is screened as this many quantile bins and a bin for NULL, and again with every `_COARSENING` bins merged.
_BIN_COUNT, _COARSENING = 12, 4
_PRIOR_PRECISIONS = 4.0 ** np.arange(-1, 7)
_MAX_REGRESSED_COLUMNS, _MIN_NEW_VARIANCE = 100, 1e-3


class BinnedColumn:
    """A column as cells: its levels, or the quantile bins of a number.

    Attributes:
        cells: The cell of each row.
        coarse_cells: The same with fewer bins, for interactions.
        trend: The centered quantile of each row, and 0 for NULL. It is None for more than two levels.
        signature: Equal for two columns that order, or group, the rows identically.
    """

    def __init__(self, column: np.ndarray) -> None:
        values, first_rows, ranks, counts = np.unique(
            column, return_index=True, return_inverse=True, return_counts=True
        )
        self.distinct_count = len(values)
        self.is_binned = column.dtype.kind == "f" and len(values) > 2
        self.cells = self.coarse_cells = ranks.astype(np.int32)
        self.trend = (ranks - ranks.mean()).astype(np.float32) if len(values) == 2 else None
        if self.is_binned:
            is_null = np.isnan(values)
            counts = np.where(is_null, 0, counts)
            midpoints = (np.cumsum(counts) - counts / 2) / counts.sum()
            self.cells = np.where(is_null, _BIN_COUNT, midpoints * _BIN_COUNT).astype(np.int32)[ranks]
            self.coarse_cells = self.cells // _COARSENING
            self.trend = np.where(is_null, 0, midpoints - 0.5).astype(np.float32)[ranks]
        self.coarse_cell_count = int(self.coarse_cells.max()) + 1
        self.signature = hash((self.is_binned, (ranks if self.is_binned else first_rows[ranks]).tobytes()))


class ScoreTest:
    """Estimates the gain in log marginal likelihood from a pooled effect for each cell of a partition of the rows.

    `gradients` and `curvatures` (outputs x rows) are those of the current log likelihood in the linear predictors.
    Correlation with the terms already in the model is ignored, so the estimate tends to be low.
    """

    def __init__(self, gradients: FloatArray, curvatures: FloatArray) -> None:
        self._derivatives = np.ascontiguousarray(np.vstack([gradients, curvatures]).T)
        row_count = gradients.shape[1]
        self._ones, self._row_starts = np.ones(row_count), np.arange(row_count + 1, dtype=np.int32)

    def score_column(self, column: BinnedColumn) -> float:
        totals = self._sum_by_cell(column.cells)
        gain = _compute_evidence_gain(totals)
        if column.is_binned:
            return max(gain, _compute_evidence_gain(np.add.reduceat(totals, np.arange(0, len(totals), _COARSENING))))
        return gain

    def score_pair(self, first: BinnedColumn, second: BinnedColumn) -> float:
        cells = first.coarse_cells * second.coarse_cell_count + second.coarse_cells
        return _compute_evidence_gain(self._sum_by_cell(cells))

    def _sum_by_cell(self, cells: np.ndarray) -> FloatArray:
        indicators = sparse.csc_array((self._ones, cells, self._row_starts), shape=(int(cells.max()) + 1, len(cells)))
        return indicators @ self._derivatives


class TrendTest:
    """Score tests of each column's `trend`, after the designs of the terms in the model have been regressed out of it.

    They find a column that nearly repeats the model's terms and still adds to them, which `ScoreTest` misses.
    """

    def __init__(self, columns: Mapping[int, BinnedColumn], row_count: int) -> None:
        trends = {index: column.trend for index, column in columns.items() if column.trend is not None}
        self._indices = list(trends)
        self._residuals = np.array(list(trends.values()), np.float32).reshape(len(trends), row_count)
        self._orthonormal_basis = np.full((1, row_count), row_count**-0.5, np.float32)

    def add_design(self, design: sparse.csr_array) -> None:
        """Regress the columns of `design` out of the trends, unless they are too many."""
        if design.shape[1] > _MAX_REGRESSED_COLUMNS:
            return
        vectors = design.T.astype(np.float32).toarray()
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-6)
        vectors -= (vectors @ self._orthonormal_basis.T) @ self._orthonormal_basis
        eigenvalues, eigenvectors = np.linalg.eigh(vectors @ vectors.T)
        is_new = eigenvalues > _MIN_NEW_VARIANCE
        vectors = (eigenvectors[:, is_new] / np.sqrt(eigenvalues[is_new])).T @ vectors
        self._orthonormal_basis = np.vstack([self._orthonormal_basis, vectors])
        self._residuals -= (self._residuals @ vectors.T) @ vectors

    def score_columns(self, gradients: FloatArray, curvatures: FloatArray) -> dict[int, float]:
        """Return the estimated gain in log marginal likelihood from each trend, by column index."""
        totals = np.hstack(
            [self._residuals @ gradients.T.astype(np.float32), self._residuals**2 @ curvatures.T.astype(np.float32)]
        )
        return {index: _compute_evidence_gain(row[None]) for index, row in zip(self._indices, totals, strict=True)}


def _compute_evidence_gain(totals: FloatArray) -> float:
    """Return the gain at the best of `_PRIOR_PRECISIONS`. `totals` has each cell's gradients, then its curvatures."""
    gradients, curvatures = np.split(totals, 2, axis=1)
    precisions = _PRIOR_PRECISIONS[:, None, None]
    gains = gradients**2 / (curvatures + precisions) - np.log1p(curvatures / precisions)
    return 0.5 * float(gains.sum(axis=(1, 2)).max())
