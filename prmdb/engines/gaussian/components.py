"""The independent components of a log density. Line searches and Metropolis tests treat each separately."""

from functools import cached_property

import numpy as np
lazy from scipy.sparse import csr_array

from prmdb.arrays import FloatArray, IntArray, concat_ints, label_components
from prmdb.density.model import LogDensity


class Components:
    """The sets of latents of `density` that no factor connects."""

    def __init__(self, density: LogDensity) -> None:
        self._density = density

    @cached_property
    def labels(self) -> IntArray:
        """The component of each latent."""
        sources, targets = [], []
        for group, row_latents in zip(self._density.groups, self._row_latents, strict=True):
            for matrix in group.predictors:
                sources.append(np.repeat(row_latents, np.diff(matrix.indptr)))
                targets.append(matrix.indices)
        return label_components(concat_ints(*sources), concat_ints(*targets), self._density.latent_count)

    @cached_property
    def count(self) -> int:
        return int(self.labels.max(initial=-1)) + 1

    @cached_property
    def row_matrices(self) -> list[csr_array]:
        """For each group, the matrix that sums its rows by component."""
        return [self._build_sum_matrix(latents) for latents in self._row_latents]

    def sum_latents(self, values: FloatArray) -> FloatArray:
        """Sum `values`, which has a row for each latent, by component."""
        return self._latent_matrix @ values

    @cached_property
    def _latent_matrix(self) -> csr_array:
        return self._build_sum_matrix(np.arange(len(self.labels)))

    @cached_property
    def _row_latents(self) -> list[IntArray]:
        """For each group, one latent that each row reads, or -1."""
        result = [np.full(group.row_count, -1) for group in self._density.groups]
        for group, latents in zip(self._density.groups, result, strict=True):
            for matrix in group.predictors:
                has_entries = np.diff(matrix.indptr) > 0
                latents[has_entries] = matrix.indices[matrix.indptr[:-1][has_entries]]
        return result

    def _build_sum_matrix(self, latents: IntArray) -> csr_array:
        rows = np.flatnonzero(latents >= 0)
        return csr_array((np.ones(len(rows)), (self.labels[latents[rows]], rows)), (self.count, len(latents)))
