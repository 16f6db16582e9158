"""The arrays that the Gibbs kernel writes to."""

from typing import NamedTuple

import numpy as np

from prmdb.arrays import FloatArray, IntArray
from prmdb.engines.gibbs.program import FactorIndexer, WorldSamples
from prmdb.engines.jit.random_numbers import RandomSource

_NO_INDICES = np.empty(0, np.int64)


class ChainWorkspace(NamedTuple):
    """The state of one chain, and its buffers for one call of the kernel.

    Attributes:
        rule_indices: The CPDs that the call samples first. Before sweeps, these are all the derived variables.
        rule_counts: The counters of the aggregates among those CPDs.
        scratch: The tables of the buckets.
        saved: The states before a proposal.
    """

    state: IntArray
    rng: RandomSource
    rule_indices: IntArray
    rule_counts: IntArray
    ancestral_counts: IntArray
    scratch: FloatArray
    saved: IntArray
    proposed: IntArray


class SweepOutputs(NamedTuple):
    """The arrays that the kernel writes its results to. Those that a caller does not need are empty.

    Attributes:
        totals: The accumulated distributions of the targets, at `SweepArrays.slots`.
        cell_counts: Each world increments these at the CPT cell of each of `families`.
        samples: World i stores its states of `variables` in row `rows[i]`.
    """

    totals: FloatArray = np.empty(0)
    families: FactorIndexer = FactorIndexer(_NO_INDICES, _NO_INDICES, np.empty(0, np.uint32), _NO_INDICES)
    cell_counts: FloatArray = np.empty(0)
    variables: IntArray = _NO_INDICES
    rows: IntArray = _NO_INDICES
    samples: WorldSamples = np.empty(0, np.int32)
