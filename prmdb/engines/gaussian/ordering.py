"""Fill-reducing elimination orders for sparse symmetric matrices.

Latents of low degree are eliminated in rounds. Those of one round are not adjacent, so a round is a few array
operations. What remains is the core, which is partitioned into supernodes: dense blocks of columns for LAPACK.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array, diags_array, triu
lazy from scipy.sparse.csgraph import connected_components, dijkstra
lazy from scipy.sparse.linalg import ArpackNoConvergence, eigsh, spilu

from prmdb.arrays import (
    BoolArray,
    IntArray,
    compute_offsets,
    compute_unique,
    concat_ints,
    hash_splitmix64,
    iter_group_indices,
)
from prmdb.budget import check_deadline

# A pivot costs a round the square of its degree in indexed operations, which are far slower than LAPACK's.
_MAX_PIVOT_DEGREE = 100
# Rounds end when they have a small fraction of the latents, or after the first, many updates for each pivot.
_MIN_ROUND_FRACTION, _MAX_MEAN_UPDATES = 0.02, 200
# A component of the core is one dense block if it has at most this many latents, or this fraction of all edges.
_MAX_DENSE_SIZE, _MIN_DENSE_FRACTION = 150, 0.1
# A supernode may store this many zeros, plus this fraction of its entries.
_MAX_ZERO_COUNT, _MAX_ZERO_FRACTION = 4000, 0.2
# A graph is ordered as a band if it has this diameter and this mean degree, and the band this many entries per edge.
_MIN_BAND_DIAMETER, _MIN_BAND_DEGREE, _MAX_BAND_FILL_RATIO = 8, 20, 50
_MAX_LANCZOS_RESTARTS, _MIN_BAND_BLOCK_SIZE = 30, 64


class Round(NamedTuple):
    """The `pivots` of a round, with the neighbors of each as consecutive segments of `neighbors`."""

    pivots: IntArray
    degrees: IntArray
    neighbors: IntArray


class Supernode(NamedTuple):
    """Latents that are eliminated together, and the later latents that are adjacent to them by then."""

    pivots: IntArray
    neighbors: IntArray


class FillLimitError(Exception):
    """The factor would have more entries than the caller allows."""


def order_latents(
    latent_count: int, rows: IntArray, columns: IntArray, max_entries: float, max_width: float
) -> tuple[list[Round], list[Supernode]]:
    """Order the graph that has an edge for each pair of `rows` and `columns`. A pair is listed in one direction.

    Raises:
        FillLimitError: If the updates of the rounds, or the core's factor, would have over `max_entries` entries; or
            if it is evident that the core has a dense block of order over `max_width`.
    """
    ends = np.concatenate([rows, columns], dtype=np.int32), np.concatenate([columns, rows], dtype=np.int32)
    graph = csr_array((np.ones(2 * len(rows), bool), ends), shape=(latent_count, latent_count))
    latents = np.arange(latent_count)
    rounds: list[Round] = []
    while len(latents) > _MAX_DENSE_SIZE:
        check_deadline("ordering the real variables")
        is_pivot = _select_pivots(graph, latents)
        pivot_rows = graph[is_pivot]
        degrees = np.diff(pivot_rows.indptr).astype(np.int64)
        update_count = int(degrees @ (degrees + 1)) // 2
        if len(degrees) < _MIN_ROUND_FRACTION * len(latents) or update_count > max_entries:
            break
        if rounds and update_count > _MAX_MEAN_UPDATES * len(degrees):
            break
        max_entries -= update_count
        rounds.append(Round(latents[is_pivot], degrees, latents[pivot_rows.indices]))
        latents = latents[~is_pivot]
        if len(latents) and update_count > 2 * _MIN_DENSE_FRACTION * len(latents) ** 2:
            if len(latents) ** 2 > max_entries or len(latents) > max_width:
                raise FillLimitError
            return rounds, [Supernode(latents, concat_ints())]
        pivot_rows = pivot_rows[:, ~is_pivot]
        graph = graph[~is_pivot][:, ~is_pivot] + pivot_rows.T.tocsr() @ pivot_rows
        graph.data[graph.indices == np.repeat(np.arange(len(latents)), np.diff(graph.indptr))] = False
        graph.eliminate_zeros()
    supernodes = _partition_core(graph, max_entries, max_width)
    return rounds, [Supernode(latents[node.pivots], latents[node.neighbors]) for node in supernodes]


def _select_pivots(graph: csr_array, latents: IntArray) -> BoolArray:
    """Return an independent set of vertices of low degree, by Luby's algorithm.

    A vertex whose neighbors have high degrees is preferred. Of two crossed classes, that selects all of the larger one.
    """
    degrees = np.diff(graph.indptr).astype(np.int64)
    neighbor_degrees = (graph @ degrees.astype(float) + 1) / (degrees + 1)
    priorities = degrees / neighbor_degrees**4 * (1 + hash_splitmix64(latents) * 1e-25)
    is_candidate, is_pivot = degrees <= _MAX_PIVOT_DEGREE, np.zeros(len(degrees), bool)
    sources, targets = np.repeat(np.arange(len(degrees)), degrees), graph.indices
    # Each edge is kept in one direction, from the preferred vertex.
    is_kept = (priorities[sources] < priorities[targets]) | (
        (priorities[sources] == priorities[targets]) & (sources < targets)
    )
    sources, targets = sources[is_kept], targets[is_kept]
    for _ in range(3):
        is_kept = is_candidate[sources] & is_candidate[targets]
        sources, targets = sources[is_kept], targets[is_kept]
        is_selected = is_candidate.copy()
        is_selected[targets] = False
        is_pivot |= is_selected
        is_candidate &= ~is_selected
        is_candidate[targets[is_selected[sources]]] = False
    return is_pivot


def _partition_core(graph: csr_array, max_entries: float, max_width: float) -> list[Supernode]:
    if graph.shape[0] <= _MAX_DENSE_SIZE:
        return [Supernode(np.arange(graph.shape[0]), concat_ints())] if graph.shape[0] else []
    labels = connected_components(graph, directed=False)[1]
    sizes = np.bincount(labels)
    edge_counts = np.bincount(labels, np.diff(graph.indptr))
    is_dense = (sizes <= _MAX_DENSE_SIZE) | (edge_counts >= _MIN_DENSE_FRACTION * sizes**2)
    max_entries -= (sizes[is_dense] ** 2).sum()
    if max_entries < 0:
        raise FillLimitError
    dense, sparse = np.flatnonzero(is_dense[labels]), np.flatnonzero(~is_dense[labels])
    supernodes = [Supernode(dense[indices], concat_ints()) for indices in iter_group_indices(labels[dense])]
    if not len(sparse):
        return supernodes
    if not (nodes := _partition_band(graph[sparse][:, sparse], max_entries)):
        sparse = sparse[_order_by_minimum_degree(graph[sparse][:, sparse], min(max_width, max_entries**0.5))]
        nodes = _find_supernodes(graph[sparse][:, sparse], max_entries)
    return supernodes + [Supernode(sparse[node.pivots], sparse[node.neighbors]) for node in nodes]


def _find_hubs(graph: csr_array) -> BoolArray:
    degrees = np.diff(graph.indptr)
    return degrees > 10 * max(np.sqrt(len(degrees)), degrees.mean())


def _partition_band(graph: csr_array, max_entries: float) -> list[Supernode] | None:
    """Return consecutive blocks along a long, thick graph, such as teams that meet over time; or else None.

    Minimum degree would eliminate such a graph from many points at once, with fronts of twice the band's width.
    """
    is_hub = _find_hubs(graph)
    others = np.flatnonzero(~is_hub)
    inner = graph[others][:, others].astype(float)
    degrees = np.diff(inner.indptr)
    if degrees.mean() < _MIN_BAND_DEGREE:
        return None
    levels = dijkstra(inner, indices=dijkstra(inner, indices=0, unweighted=True).argmax(), unweighted=True)
    if not _MIN_BAND_DIAMETER <= levels.max() < np.inf:
        return None
    scales = diags_array(degrees**-0.5)
    try:
        vectors = eigsh(
            scales @ inner @ scales, 2, which="LA", v0=levels * degrees**0.5, tol=1e-4, maxiter=_MAX_LANCZOS_RESTARTS
        )[1]
    except ArpackNoConvergence:
        return None
    fiedler_vector = scales @ vectors[:, 0]
    order = concat_ints(others[np.argsort(fiedler_vector * np.sign(fiedler_vector @ levels))], np.flatnonzero(is_hub))
    positions = np.argsort(order)
    first_neighbors = np.minimum(np.minimum.reduceat(positions[graph.indices], graph.indptr[:-1]), positions)[order]
    entry_count = int((np.arange(len(order)) - first_neighbors).sum())
    if entry_count > min(_MAX_BAND_FILL_RATIO * graph.nnz / 2, max_entries / 2):
        return None
    arrivals = np.argsort(first_neighbors, kind="stable")
    arrival_offsets = compute_offsets(np.bincount(first_neighbors, minlength=len(order)))
    supernodes, front, start = [], concat_ints(), 0
    while start < len(order):
        stop = min(start + max(len(front) // 3, _MIN_BAND_BLOCK_SIZE), len(order))
        front = concat_ints(front, arrivals[arrival_offsets[start] : arrival_offsets[stop]])
        front = front[front >= stop]
        supernodes.append(Supernode(order[start:stop], order[front]))
        start = stop
    return supernodes


def _order_by_minimum_degree(graph: csr_array, max_width: float) -> IntArray:
    """Return SuperLU's multiple minimum degree order. Hubs, which would take it quadratic time, come last."""
    degrees, is_hub = np.diff(graph.indptr), _find_hubs(graph)
    others = np.flatnonzero(~is_hub)
    graph = graph[others][:, others]
    # An expander would take minutes to order. Its breadth-first levels, which are separators, are nearly its size.
    levels = dijkstra(graph, indices=degrees[others].argmax(), unweighted=True)
    if np.bincount(levels[np.isfinite(levels)].astype(int)).max() > max(2 * max_width, _MAX_DENSE_SIZE):
        raise FillLimitError
    # SciPy exposes the order only through a factorization, so this one drops every entry.
    matrix = graph + diags_array(np.full(len(others), 1e9))
    factor = spilu(matrix.T, drop_tol=1, fill_factor=1, permc_spec="MMD_AT_PLUS_A", options={"SymmetricMode": True})
    return concat_ints(others[np.argsort(factor.perm_c)], np.flatnonzero(is_hub))


def _find_supernodes(graph: csr_array, max_entries: float) -> list[Supernode]:
    """Eliminate the vertices symbolically in index order. Each absorbs the children that add few zeros to it."""
    # For each vertex, its children in the elimination tree: their pivots, neighbors and count of nonzero entries.
    children: dict[int, list[tuple[list[int], IntArray, int]]] = {}
    finished: list[tuple[list[int], IntArray]] = []
    upper = triu(graph, 1, format="csr")
    upper.sort_indices()
    offsets = upper.indptr.tolist()
    # The index of the last vertex at which a set of neighbors was marked, so that most unions need no sort.
    marks, marked_vertex = np.full(graph.shape[0], -1), -1
    marked_pivots: list[int] = []
    for vertex in range(graph.shape[0]):
        if vertex % 1024 == 0:
            check_deadline("ordering the real variables")
        adjacent, subtrees = upper.indices[offsets[vertex] : offsets[vertex + 1]], children.pop(vertex, [])
        if len(subtrees) == 1 and subtrees[0][0] is marked_pivots and (marks[adjacent] == marked_vertex).all():
            neighbors = subtrees[0][1][1:]
        else:
            subtrees.sort(key=lambda child: -len(child[1]))
            neighbors = compute_unique(np.concatenate([adjacent, *(child[1][1:] for child in subtrees)]))
            marks[neighbors] = marked_vertex = vertex
        pivots, nonzero_count = [vertex], len(neighbors) + 1
        max_entries -= nonzero_count
        if max_entries < 0:
            raise FillLimitError
        for child_pivots, child_neighbors, child_count in subtrees:
            width = len(pivots) + len(child_pivots)
            entry_count = width * (width + 1) // 2 + width * len(neighbors)
            if nonzero_count + child_count >= (1 - _MAX_ZERO_FRACTION) * entry_count - _MAX_ZERO_COUNT:
                child_pivots += pivots
                pivots, nonzero_count = child_pivots, nonzero_count + child_count
            else:
                finished.append((child_pivots, child_neighbors))
        marked_pivots = pivots
        if len(neighbors):
            children.setdefault(int(neighbors[0]), []).append((pivots, neighbors, nonzero_count))
        else:
            finished.append((pivots, neighbors))
    finished.sort(key=lambda node: node[0][-1])
    return [Supernode(np.array(pivots), neighbors) for pivots, neighbors in finished]
