"""Vectorized helpers for segmented arrays, grouping and graphs, so that no stage needs a Python loop over rows.

A segmented array stores variable-length segments contiguously. A graph is a pair of arrays, `sources` and `targets`,
with one element for each directed edge.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from scipy.sparse import csr_array
lazy from scipy.sparse.csgraph import breadth_first_order, connected_components

IntArray = NDArray[np.int64]
FloatArray = NDArray[np.float64]
BoolArray = NDArray[np.bool_]

# Importing SciPy takes longer than this many NumPy passes over a graph with this many edges.
_SMALL_GRAPH_EDGES, _MAX_NUMPY_PASSES = 50_000, 40


def concat_ints(*arrays: Any) -> IntArray:
    """Flatten `arrays`, which may include scalars, and concatenate them into one int64 array."""
    return np.concatenate((np.zeros(0, np.int64), *arrays), axis=None).astype(np.int64, copy=False)


class IntColumnsBuilder:
    """Named integer columns that are appended to in batches. Indexing by name returns the concatenated column."""

    def __init__(self) -> None:
        self._chunks: dict[str, list[Any]] = defaultdict(list)
        self._lengths: dict[str, int] = defaultdict(int)

    def append_batch(self, **batch: Any) -> None:
        """Append each array of `batch` to the column of its name, after broadcasting the arrays to a common shape."""
        for name, values in zip(batch, np.broadcast_arrays(*batch.values()), strict=True):
            self._chunks[name].append(values)
            self._lengths[name] += values.size

    def append_and_index(self, **batch: Any) -> IntArray:
        """Append `batch`, and return the indices of the new elements in its first column."""
        start = self.get_length(name := next(iter(batch)))
        self.append_batch(**batch)
        return np.arange(start, self.get_length(name))

    def get_length(self, name: str) -> int:
        return self._lengths[name]

    def __getitem__(self, name: str) -> IntArray:
        self._chunks[name] = [concat_ints(*self._chunks[name])]
        return self._chunks[name][0]


class FlatTableBuilder:
    """Accumulates numeric tables contiguously in one flat float64 array."""

    def __init__(self) -> None:
        self._chunks = [np.zeros(0)]
        self.size = 0

    def append_table(self, table: Any) -> int:
        """Append the flattened `table`, and return its offset in the flat array."""
        self._chunks.append(np.ravel(table))
        self.size += len(self._chunks[-1])
        return self.size - len(self._chunks[-1])

    def to_array(self) -> FloatArray:
        return np.concatenate(self._chunks, dtype=np.float64)


def compute_offsets(sizes: NDArray[Any]) -> IntArray:
    """Return the start offset of each segment of the given `sizes`, followed by the total size."""
    return concat_ints(0, np.cumsum(sizes))


def expand_segments(sizes: NDArray[Any]) -> tuple[IntArray, IntArray]:
    """Describe each element of a segmented array whose segments have the given `sizes`.

    Returns:
        segment_ids: The index of each element's segment.
        local_indices: The index of each element within its segment.
    """
    segment_ids = np.repeat(np.arange(len(sizes)), sizes)
    return segment_ids, np.arange(len(segment_ids)) - compute_offsets(sizes)[segment_ids]


def concat_ranges(starts: IntArray, sizes: IntArray) -> IntArray:
    """Return the concatenation of `arange(start, start + size)` for each pair of `starts` and `sizes`."""
    offsets = compute_offsets(sizes)
    return np.repeat(starts - offsets[:-1], sizes) + np.arange(offsets[-1])


def mark_run_starts(keys: NDArray[Any]) -> BoolArray:
    """Return a mask that is true at the first element of each run of consecutive equal `keys`."""
    is_start = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=is_start[1:])
    return is_start


def compute_unique(keys: IntArray) -> IntArray:
    """Return the distinct `keys` in ascending order. Several times faster than `np.unique`, which hashes first."""
    keys = np.sort(keys)
    return keys[mark_run_starts(keys)]


def factorize_keys(keys: NDArray[Any]) -> tuple[IntArray, IntArray]:
    """Encode `keys` as dense integer codes, in ascending key order.

    Returns:
        representative_indices: For each code, the index of one element that has it.
        codes: The code of each element of `keys`.
    """
    is_compact = keys.dtype.kind == "i" and len(keys) and keys.min() >= 0 and keys.max() < 4 * len(keys) + 1000
    if not is_compact:
        order = np.argsort(keys)
        is_start = mark_run_starts(keys[order])
        codes = np.empty(len(keys), np.int64)
        codes[order] = np.cumsum(is_start) - 1
        return order[is_start], codes
    representatives = np.full(keys.max() + 1, -1)
    representatives[keys[::-1]] = np.arange(len(keys))[::-1]
    return representatives[representatives >= 0], (np.cumsum(representatives >= 0) - 1)[keys]


def factorize_rows(columns: Sequence[IntArray], row_count: int) -> tuple[IntArray, IntArray]:
    """Apply `factorize_keys` to the `row_count` rows of the integer `columns`, in lexicographic order."""
    keys, key_range = np.zeros(row_count, np.int64), 1
    for column in columns if row_count else ():
        minimum = int(column.min())
        column_range = int(column.max()) - minimum + 1
        if key_range * column_range >= 2**62:
            (key_representatives, keys), (column_representatives, column) = factorize_keys(keys), factorize_keys(column)
            key_range, minimum, column_range = len(key_representatives), 0, len(column_representatives)
        keys, key_range = keys * column_range + (column - minimum), key_range * column_range
    return factorize_keys(keys)


def iter_group_indices(codes: IntArray) -> Iterator[IntArray]:
    """Yield, for each distinct value of `codes` in ascending order, the indices of the elements that have it."""
    order = np.argsort(codes, kind="stable")
    starts = np.flatnonzero(mark_run_starts(codes[order]))
    yield from np.split(order, starts[1:]) if len(order) else ()


def split_batches(costs: NDArray[Any], batch_cost: float) -> Iterator[tuple[int, int]]:
    """Split `costs` into consecutive `(start, stop)` index ranges whose totals are approximately `batch_cost`."""
    starts = np.flatnonzero(mark_run_starts((np.cumsum(costs) - costs) // max(batch_cost, 1))).tolist()
    return zip(starts, [*starts[1:], len(costs)], strict=False)


def sum_by_index(indices: IntArray, values: NDArray[Any], size: int) -> NDArray[Any]:
    """Scatter-add `values` at `indices` into an array of length `size` that has the dtype of `values`."""
    totals = np.zeros(size, values.dtype)
    np.add.at(totals, indices, values)
    return totals


def logsumexp(log_values: FloatArray) -> FloatArray:
    """Compute log-sum-exp over the last axis of `log_values`. That axis is kept, with length 1."""
    maxima = log_values.max(axis=-1, keepdims=True)
    maxima[maxima == -np.inf] = 0
    with np.errstate(divide="ignore"):
        scaled = np.exp(log_values - maxima, where=log_values > -np.inf, out=np.zeros(log_values.shape))
        return np.log(scaled.sum(axis=-1, keepdims=True)) + maxima


def hash_splitmix64(values: NDArray[Any]) -> NDArray[np.uint64]:
    """Return the 64-bit SplitMix64 hash of each value. The sum of a set's hashes is an order-independent set hash."""
    mixed = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(multiplier)
    return mixed ^ (mixed >> np.uint64(31))


def combine_hashes(*columns: NDArray[Any]) -> NDArray[np.uint64]:
    """Return a 64-bit hash of each row of the integer `columns`."""
    hashes = hash_splitmix64(columns[-1])
    for column in columns[-2::-1]:
        hashes = hash_splitmix64(column.astype(np.uint64) + hashes)
    return hashes


def build_adjacency_matrix(sources: IntArray, targets: IntArray, row_count: int, column_count: int) -> Any:
    """Return the edges as a boolean SciPy CSR array."""

    return csr_array((np.ones(len(sources), bool), (sources, targets)), shape=(row_count, column_count))


def find_reachable(sources: IntArray, targets: IntArray, is_start: BoolArray) -> BoolArray:
    """Return a mask of the vertices that are in `is_start`, or are reachable from one along the directed edges."""
    is_reached = is_start.copy()
    for _ in range(_MAX_NUMPY_PASSES if len(sources) < _SMALL_GRAPH_EDGES else 4):
        is_unvisited = ~is_reached[targets]
        sources, targets = sources[is_unvisited], targets[is_unvisited]
        frontier = targets[is_reached[sources]]
        if not len(frontier):
            return is_reached
        is_reached[frontier] = True

    seeds, root = np.flatnonzero(is_reached), len(is_start)
    graph = build_adjacency_matrix(
        concat_ints(sources, np.full(len(seeds), root)), concat_ints(targets, seeds), root + 1, root + 1
    )
    is_reached[breadth_first_order(graph, root, return_predecessors=False)[1:]] = True
    return is_reached


def label_components(sources: IntArray, targets: IntArray, vertex_count: int, connection: str = "weak") -> IntArray:
    """Return the connected-component label of each vertex. `connection` is "weak" or "strong"."""

    return connected_components(
        build_adjacency_matrix(sources, targets, vertex_count, vertex_count), connection=connection
    )[1].astype(np.int64)


def find_shortest_cycle(sources: IntArray, targets: IntArray, vertex_count: int) -> list[int]:
    """Return the shortest cycle through the lowest-numbered vertex that is on a cycle; empty for an acyclic graph."""

    labels = label_components(sources, targets, vertex_count, "strong")
    cyclic_edges = np.flatnonzero(labels[sources] == labels[targets])
    if not len(cyclic_edges):
        return []
    start = int(sources[cyclic_edges].min())
    order, predecessors = breadth_first_order(
        build_adjacency_matrix(sources[cyclic_edges], targets[cyclic_edges], vertex_count, vertex_count), start
    )
    path = [int(order[np.isin(order, sources[targets == start])][0])]
    while path[-1] != start:
        path.append(int(predecessors[path[-1]]))
    return path[::-1]


def compute_topological_levels(sources: IntArray, targets: IntArray, vertex_count: int) -> IntArray:
    """Return a level for each vertex of an acyclic graph, such that levels increase strictly along every edge."""
    levels = np.zeros(vertex_count, np.int64)
    for _ in range(_MAX_NUMPY_PASSES):
        is_violated = levels[targets] <= levels[sources]
        if not is_violated.any():
            return levels
        np.maximum.at(levels, targets[is_violated], levels[sources[is_violated]] + 1)
    # SciPy finds strong components by depth-first search, so its labels are in reverse topological order.
    levels = label_components(targets, sources, vertex_count, "strong")
    assert (levels[sources] < levels[targets]).all()
    return levels
