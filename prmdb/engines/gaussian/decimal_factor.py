"""A Cholesky factor of an ill-conditioned precision matrix, which is summed and factorized in decimal arithmetic.

In floats, the precision of a vague prior is lost when it is added to that of a tight link. The factor does not lose it
when it is rounded to floats afterwards, because its condition number is the square root of the matrix's.
"""

import decimal
from typing import Any

import numpy as np
lazy from scipy.sparse import csr_array

from prmdb.arrays import FloatArray, concat_ints, concat_ranges, expand_segments, split_batches
from prmdb.budget import check_deadline, require_memory
from prmdb.engines.gaussian.cholesky import CholeskyFactor
from prmdb.engines.gaussian.symbolic import SymbolicFactor

_CONTEXT = decimal.Context(prec=38)
_BATCH_VALUES = 2**19
_BYTES_PER_ENTRY = 500
# The cost of a conversion from or to a float, in multiply-adds.
_OPERATIONS_PER_CONVERSION = 10


def count_decimal_operations(symbolic: SymbolicFactor, design: csr_array) -> float:
    """Return the approximate number of multiply-adds that a `DecimalFactor` takes."""
    entry_counts = np.diff(design.indptr).astype(float)
    count = entry_counts @ entry_counts / 2 + _OPERATIONS_PER_CONVERSION * (design.nnz + symbolic.storage_size)
    count += sum(len(layout.update_targets) for layout in symbolic.rounds)
    for layout in symbolic.supernodes:
        width, height = layout.pivots.stop - layout.pivots.start, len(layout.neighbors)
        count += width**3 / 3 + width * height * (width + height)
    return float(count)


class DecimalFactor(CholeskyFactor):
    """The factorization of `design^T design`, whose entries must be on the pattern of `symbolic`.

    Raises:
        NotPositiveDefiniteError: If the matrix is numerically singular.
    """

    _min_pivot_ratio = 1e-24

    def __init__(self, symbolic: SymbolicFactor, design: csr_array) -> None:
        require_memory(_BYTES_PER_ENTRY * symbolic.storage_size, "the real variables", "a factor in decimal arithmetic")
        with decimal.localcontext(_CONTEXT):
            self._decimals = _sum_outer_products(symbolic, design)
            super().__init__(symbolic, self._decimals[symbolic.pattern_indices].astype(float))
        del self._decimals

    def _compute_entries(self) -> FloatArray:
        symbolic, storage = self.symbolic, self._decimals
        self._factorize_rounds(storage)
        for layout in symbolic.supernodes:
            panel = layout.get_panel(storage)
            width = panel.shape[1]
            for index in range(width):
                check_deadline("factorizing the precision matrix")
                column, position = panel[index:, index], layout.pivots.start + index
                column -= panel[index:, :index] @ panel[index, :index]
                self._record_pivots(slice(position, position + 1), column[:1])
                column /= column[0].sqrt()
            rows, columns = np.tril_indices(len(latents := symbolic.order[layout.neighbors]))
            update = panel[width:] @ panel[width:].T
            storage[symbolic.locate_entries(latents[rows], latents[columns])] -= update[rows, columns]
        return storage.astype(float)

    def compute_linear_covariances(self, left: csr_array, right: csr_array) -> FloatArray:
        """Return the covariance of each row of `left` with that of `right`, as the product of the whitened rows.

        A sum over the selected inverse would cancel for the difference of two tightly linked latents.
        """
        result, size = np.zeros(left.shape[0]), len(self.symbolic.order)
        lefts, rights = left[:, self.symbolic.order], right[:, self.symbolic.order]
        for matrix, _, scales in self._round_matrices:
            check_deadline("computing the variances")
            width = len(scales)
            result += (lefts[:, :width] * rights[:, :width]) @ scales[:, 0] ** 2
            lefts, rights = (forms[:, width:] - forms[:, :width] @ matrix for forms in (lefts, rights))
        for start, stop in split_batches(np.full(len(result), size), _BATCH_VALUES) if lefts.shape[1] else ():
            check_deadline("computing the variances")
            vectors = np.zeros((2, size, stop - start))
            for part, forms in zip(vectors, (lefts, rights), strict=True):
                part[size - forms.shape[1] :] = forms[start:stop].T.toarray()
                self._whiten_supernodes(part)
            result[start:stop] += np.einsum("ij,ij->j", *vectors[:, size - lefts.shape[1] :])
        return result


def _sum_outer_products(symbolic: SymbolicFactor, design: csr_array) -> Any:
    """Return the lower triangle of `design^T design` as decimals, in the storage layout of `symbolic`."""
    storage = np.full(symbolic.storage_size, decimal.Decimal(0))
    convert = np.frompyfunc(_CONTEXT.create_decimal_from_float, 1, 1)
    for start, stop in split_batches(np.diff(design.indptr).astype(np.int64) ** 2, _BATCH_VALUES):
        check_deadline("summing the precision matrix")
        batch = design[start:stop]
        row_ids, ranks = expand_segments(concat_ints(np.diff(batch.indptr)))
        firsts = np.repeat(np.arange(batch.nnz), ranks + 1)
        seconds = concat_ranges(concat_ints(batch.indptr)[row_ids], ranks + 1)
        values, codes = np.unique(batch.data, return_inverse=True)
        entries = np.asarray(convert(values))[codes]
        indices = symbolic.locate_entries(batch.indices[firsts], batch.indices[seconds])
        np.add.at(storage, indices, entries[firsts] * entries[seconds])
    return storage
