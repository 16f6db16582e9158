"""Detection of distinct modes, from the marginals of many chains over two consecutive windows of sweeps."""

from typing import NamedTuple

import numpy as np

from prmdb.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    compute_offsets,
    concat_ints,
    concat_ranges,
    iter_group_indices,
    label_components,
)
from prmdb.engines.gibbs.jumps import BlockGraph, ModeRegion

# A chain is separated in a state if both windows differ from the median chain by this probability, and by this many
# times the variance of a window.
_MIN_SEPARATION, _SEPARATION_VARIANCE_RATIO = 0.2, 50
# A neighbour joins a region if its marginals vary this many times more between modes than within them (an F-test).
_MIN_F_STATISTIC = 8
# With each known mode reached from this many starts, it is unlikely that a similar one is missing.
_MIN_STARTS_PER_MODE = 4
# The Good-Turing estimate of the fraction of starts that lead to unknown modes, up to which it counts as negligible.
_MAX_UNSEEN_FRACTION = 0.015
_COLUMN_BATCH_SIZE = 2**12


class WindowMarginals(NamedTuple):
    """Marginals with a row per chain and a column per state of each moved variable."""

    earlier: FloatArray
    later: FloatArray


class ModeClustering(NamedTuple):
    """Connected `variables` in which chains are separated, and the index of each chain's mode there."""

    variables: IntArray
    labels: IntArray

    def is_saturated(self) -> bool:
        return bool(np.bincount(self.labels).min() >= _MIN_STARTS_PER_MODE)

    def select_modes(self) -> BoolArray:
        """Return which modes to propose.

        Many modes with a single start imply others with none, and jumps among the known ones would hide that. So those
        are left out: their chains stay separated, unless they are only fluctuations of another mode.
        """
        is_repeated = np.bincount(self.labels) > 1
        return is_repeated | ((~is_repeated).sum() <= _MAX_UNSEEN_FRACTION * len(self.labels))


class ModeDetector:
    def __init__(self, graph: BlockGraph, moved: IntArray) -> None:
        self.graph, self.moved = graph, moved
        self.column_offsets = compute_offsets(graph.core.cardinalities[moved])

    def find_separated_variables(self, windows: WindowMarginals, is_unmoved: BoolArray | None = None) -> IntArray:
        """Return the variables in which some chain stays far from the median chain.

        Where `is_unmoved` says that a chain's marginal has been constant, the other chains' variance is ignored. That
        finds a chain that is stuck while the others fluctuate.
        """
        is_separated: BoolArray = np.zeros(self.column_offsets[-1], bool)
        for first in range(0, len(is_separated), _COLUMN_BATCH_SIZE):
            batch = slice(first, first + _COLUMN_BATCH_SIZE)
            earlier, later = windows.earlier[:, batch], windows.later[:, batch]
            median = np.median(earlier + later, axis=0) / 2
            variance = np.median((earlier - later) ** 2, axis=0) / 2
            threshold = np.maximum(_MIN_SEPARATION**2, _SEPARATION_VARIANCE_RATIO * variance)
            if is_unmoved is not None:
                threshold = np.where(is_unmoved[:, batch], _MIN_SEPARATION**2, threshold)
            is_separated[batch] = ((earlier - median) * (later - median) > threshold).any(axis=0)
        return self.moved[np.logical_or.reduceat(is_separated, self.column_offsets[:-1])]

    def cluster_chains(self, windows: WindowMarginals, variables: IntArray) -> list[ModeClustering]:
        """Cluster the chains into modes, separately in each connected set of the separated `variables`."""
        variable_indices, factors = self.graph.factors[self.graph.block_indices[variables]].nonzero()
        vertex_count = len(variables) + len(self.graph.core.offsets)
        labels = label_components(variable_indices, len(variables) + factors, vertex_count)[: len(variables)]
        clusterings = []
        for indices in iter_group_indices(labels):
            columns = self._get_columns(variables[indices])
            modes = _cluster_rows(windows.earlier[:, columns], windows.later[:, columns])
            if modes.any():
                clusterings.append(ModeClustering(variables[indices], modes))
        return clusterings

    def build_regions(self, windows: WindowMarginals, clusterings: list[ModeClustering]) -> list[ModeRegion]:
        """Extend each clustering by the neighbours that differ between its modes, and average each mode."""
        graph, regions = self.graph, []
        blocks_by_factor = graph.factors.T.tocsr()
        for clustering in clusterings:
            factors = np.unique(graph.factors[graph.block_indices[clustering.variables]].indices)
            blocks = np.unique(blocks_by_factor[factors].indices)
            first_buckets = graph.blocks.buckets[blocks]
            variables = graph.blocks.variables[
                concat_ranges(first_buckets, graph.blocks.buckets[blocks + 1] - first_buckets)
            ]
            cardinalities, marginals = (
                graph.core.cardinalities[variables],
                windows.later[:, self._get_columns(variables)],
            )
            means, differs = _compare_modes(marginals, clustering.labels)
            is_member = np.logical_or.reduceat(differs, compute_offsets(cardinalities)[:-1]) | np.isin(
                variables, clustering.variables
            )
            is_member &= graph.is_free[variables]
            means = means[clustering.select_modes()]
            if is_member.any() and len(means):
                # Every state keeps a positive probability, yet nine proposals in ten have no uniform draw.
                smoothing = 0.1 / max(int(is_member.sum()), 10)
                means = (1 - smoothing) * means + smoothing / np.repeat(cardinalities, cardinalities)
                regions.append(ModeRegion(variables[is_member], means[:, np.repeat(is_member, cardinalities)]))
        return regions

    def _get_columns(self, variables: IntArray) -> IntArray:
        return concat_ranges(
            self.column_offsets[np.searchsorted(self.moved, variables)], self.graph.core.cardinalities[variables]
        )


def rank_chains(clusterings: list[ModeClustering], count: int) -> IntArray:
    """Return the indices of `count` chains, those alone in a mode first, and then evenly over the modes."""
    ranks = np.full(count, np.inf)
    for clustering in clusterings:
        for indices in iter_group_indices(clustering.labels):
            ranks[indices] = np.minimum(ranks[indices], np.arange(len(indices)) + (len(indices) > 1))
    return concat_ints(np.argsort(ranks, kind="stable"))


def _cluster_rows(earlier: FloatArray, later: FloatArray) -> IntArray:
    """Label the chains by leader clustering. The steadiest chains lead, so that one in transit starts no cluster."""
    variances = ((earlier - later) ** 2).sum(axis=1) / 2
    is_unassigned, leaders = np.ones(len(earlier), bool), []
    for leader in np.argsort(variances):
        if is_unassigned[leader]:
            leaders.append(leader)
            # The product over two windows estimates the squared distance without the bias of their noise.
            distances = ((earlier - earlier[leader]) * (later - later[leader])).sum(axis=1)
            is_unassigned &= distances > np.maximum(2 * _MIN_SEPARATION**2, 2 * (variances + variances[leader]))
    nearest = ((later[leaders] ** 2).sum(axis=1) - 2 * later @ later[leaders].T).argmin(axis=1)
    return concat_ints(np.unique(nearest, return_inverse=True)[1])


def _compare_modes(marginals: FloatArray, labels: IntArray) -> tuple[FloatArray, BoolArray]:
    """Return each mode's mean marginals, and for each column whether they differ between the modes."""
    sizes = np.bincount(labels)
    means = (labels == np.arange(len(sizes))[:, None]) @ marginals / sizes[:, None]
    between = sizes @ (means - marginals.mean(axis=0)) ** 2 / (len(sizes) - 1)
    within = ((marginals - means[labels]) ** 2).sum(axis=0) / max(len(labels) - len(sizes), 1)
    return means, between > _MIN_F_STATISTIC * within + 1e-9
