"""The pooled means of Gibbs chains, and their between-chain errors."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from prmdb.arrays import FloatArray, IntArray
from prmdb.engines.intervals import REPLICATE_COUNT, compute_half_widths

# The chains are compared this many totals at a time, which stay in the processor's cache.
_SLOT_BATCH_SIZE = 2**11


class ChainStatistics(NamedTuple):
    """The accumulated results of the chains.

    `totals` has a row per chain and a column per slot (a state of a target). `counts` has each chain's accepted sweeps.
    """

    totals: FloatArray
    counts: IntArray

    def has_too_few_samples(self) -> bool:
        """Return whether too few sweeps satisfied the required evidence to diagnose convergence."""
        return bool(self.counts.sum() < 4 * len(self.counts))

    def compute_means(self) -> FloatArray:
        return self.totals.sum(axis=0) / max(int(self.counts.sum()), 1)

    def compute_residuals(self) -> FloatArray:
        """Return each chain's deviation from the pooled mean, on the scale of one chain's mean."""
        return (self.totals - np.outer(self.counts, self.compute_means())) / max(self.counts.mean(), 1e-9)

    def compute_half_widths(self) -> FloatArray:
        return np.concatenate([compute_half_widths(batch.compute_residuals()) for batch in self.iter_batches()])

    def compute_max_residuals(self) -> FloatArray:
        """Return, for each slot, the largest distance of a chain from the mean."""
        return np.concatenate([abs(batch.compute_residuals()).max(axis=0) for batch in self.iter_batches()])

    def compute_replicate_residuals(self, slots: IntArray) -> FloatArray:
        """Return the residuals of `slots`, averaged over the chains of each replicate. They are 0 for slot -1."""
        residuals = np.zeros((len(self.counts), len(slots)))
        residuals[:, slots >= 0] = ChainStatistics(self.totals[:, slots[slots >= 0]], self.counts).compute_residuals()
        return residuals.reshape(len(residuals) // REPLICATE_COUNT, REPLICATE_COUNT, len(slots)).mean(axis=0)

    def iter_batches(self) -> Iterator[ChainStatistics]:
        for first in range(0, max(self.totals.shape[1], 1), _SLOT_BATCH_SIZE):
            yield ChainStatistics(self.totals[:, first : first + _SLOT_BATCH_SIZE], self.counts)
