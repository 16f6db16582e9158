"""The symbolic analysis of a sparse Cholesky factorization: all that depends on the matrix's pattern alone."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array

from prmdb.arrays import BoolArray, FloatArray, IntArray, compute_offsets, concat_ints, concat_ranges, expand_segments
from prmdb.engines.gaussian.ordering import order_latents


class SymmetricPattern(NamedTuple):
    """The entries of a symmetric matrix that may be nonzero, with `rows >= columns`. The diagonal comes first."""

    size: int
    rows: IntArray
    columns: IntArray

    def select_entries(self, is_kept: BoolArray) -> SymmetricPattern:
        """Return the pattern of the entries `is_kept`, which must include the diagonal."""
        return SymmetricPattern(self.size, self.rows[is_kept], self.columns[is_kept])

    def build_matrix(self, values: FloatArray) -> csr_array:
        """Return the matrix, with both triangles, whose entries have `values`."""
        rows = np.concatenate([self.rows, self.columns[self.size :]], dtype=np.int32)
        columns = np.concatenate([self.columns, self.rows[self.size :]], dtype=np.int32)
        return csr_array((np.concatenate([values, values[self.size :]]), (rows, columns)), shape=(self.size, self.size))

    def multiply(self, values: FloatArray, vector: FloatArray) -> FloatArray:
        """Return the product of that matrix with one `vector`, without building it."""
        rows, columns, below = self.rows[self.size :], self.columns[self.size :], values[self.size :]
        products = values[: self.size] * vector + np.bincount(rows, below * vector[columns], self.size)
        return products + np.bincount(columns, below * vector[rows], self.size)


class RoundLayout(NamedTuple):
    """The storage of one round. Its updates pair each entry with itself and with the earlier entries of its column.

    Attributes:
        pivots: The positions of the pivots in the order, which are also the storage indices of their diagonal.
        entries: The storage indices of the entries below the pivots, by column.
        column_offsets: The start of each pivot's entries.
        rows: The position of each entry's row, counted from the end of `pivots`.
        update_offsets: The start of each entry's updates.
        update_partners: The other entry of each update.
        update_targets: The storage index that each update changes.
    """

    pivots: slice
    entries: slice
    column_offsets: IntArray
    rows: IntArray
    update_offsets: IntArray
    update_partners: IntArray
    update_targets: IntArray


class SupernodeLayout(NamedTuple):
    """The storage of one supernode: a row-major panel with a column for each pivot.

    Attributes:
        neighbors: The sorted positions of the panel's rows that follow those of the pivots.
        parent: The index of the supernode that has the first neighbor as a pivot, or -1.
        parent_rows: The index of each neighbor among the rows of the parent's panel.
    """

    pivots: slice
    entries: slice
    neighbors: IntArray
    parent: int
    parent_rows: IntArray

    def get_panel(self, storage: FloatArray) -> FloatArray:
        return storage[self.entries].reshape(-1, self.pivots.stop - self.pivots.start)


class SymbolicFactor:
    """The order and the storage layout of the Cholesky factors of all matrices with `pattern`.

    Attributes:
        order: The latent at each position. `positions` is its inverse.
        storage_size: The length of the flat array that holds a factor.
        pattern_indices: The storage index of each entry of `pattern`.
        flop_count: The approximate cost of a factorization, in LAPACK's floating-point operations.

    Raises:
        FillLimitError: If the factor would have over `max_entries` entries, or a dense block of over `max_width`.
    """

    def __init__(self, pattern: SymmetricPattern, max_entries: float = np.inf, max_width: float = np.inf) -> None:
        self.pattern = pattern
        size = pattern.size
        rounds, supernodes = order_latents(size, pattern.rows[size:], pattern.columns[size:], max_entries, max_width)
        self.order = concat_ints(*(step.pivots for step in rounds), *(node.pivots for node in supernodes))
        self.positions = np.empty(size, np.int64)
        self.positions[self.order] = np.arange(size)

        degrees = concat_ints(*(step.degrees for step in rounds))
        self._core_start = len(degrees)
        neighbors = self.positions[concat_ints(*(step.neighbors for step in rounds))]
        self._round_keys = np.sort(np.repeat(np.arange(len(degrees)), degrees) * size + neighbors)

        self._widths = concat_ints([len(node.pivots) for node in supernodes])
        heights = concat_ints([len(node.neighbors) for node in supernodes])
        self._pivot_offsets = self._core_start + compute_offsets(self._widths)
        self._neighbor_offsets = compute_offsets(heights)
        self._panel_offsets = len(degrees) + len(neighbors) + compute_offsets(self._widths * (self._widths + heights))
        self._supernode_ids = concat_ints(np.full(len(degrees), -1), expand_segments(self._widths)[0])
        neighbors = self.positions[concat_ints(*(node.neighbors for node in supernodes))]
        self._neighbor_keys = np.sort(expand_segments(heights)[0] * size + neighbors)

        self.storage_size = int(self._panel_offsets[-1])
        self.supernodes = [self._build_supernode_layout(index) for index in range(len(supernodes))]
        column_offsets = compute_offsets(degrees)
        bounds = compute_offsets(concat_ints([len(step.pivots) for step in rounds])).tolist()
        self.rounds = [self._build_round_layout(start, stop, column_offsets) for start, stop in pairwise(bounds)]
        self.pattern_indices = self.locate_entries(pattern.rows, pattern.columns)
        widths = self._widths.astype(float)
        self.flop_count = float((widths**3 / 3 + widths * heights * (widths + heights)).sum())
        self.flop_count += 100 * float(degrees @ degrees + heights @ heights)

    def locate_entries(self, rows: IntArray, columns: IntArray) -> IntArray:
        """Return the storage index for each pair of latents, or -1 where the factor has no such entry."""
        rows, columns = self.positions[rows], self.positions[columns]
        return self._locate_positions(np.maximum(rows, columns), np.minimum(rows, columns))

    def _locate_positions(self, rows: IntArray, columns: IntArray) -> IntArray:
        in_core = columns >= self._core_start
        if in_core.all():
            return self._locate_in_core(rows, columns)
        indices = columns.copy()
        indices[in_core] = self._locate_in_core(rows[in_core], columns[in_core])
        is_below = ~in_core & (rows != columns)
        ranks = _find_keys(self._round_keys, columns[is_below] * self.pattern.size + rows[is_below])
        indices[is_below] = np.where(ranks < 0, -1, self._core_start + ranks)
        return indices

    def _locate_in_core(self, rows: IntArray, columns: IntArray) -> IntArray:
        if len(self._widths) == 1:
            width = self._widths[0]
            return rows * width + columns + (self._panel_offsets[0] - self._core_start * (width + 1))
        ids = self._supernode_ids[columns]
        panel_rows = self._find_panel_rows(ids, rows)
        indices = self._panel_offsets[ids] + panel_rows * self._widths[ids] + columns - self._pivot_offsets[ids]
        return np.where(panel_rows < 0, -1, indices)

    def _find_panel_rows(self, supernode_ids: IntArray, positions: IntArray) -> IntArray:
        panel_rows = positions - self._pivot_offsets[supernode_ids]
        is_neighbor = panel_rows >= self._widths[supernode_ids]
        ids = supernode_ids[is_neighbor]
        ranks = _find_keys(self._neighbor_keys, ids * self.pattern.size + positions[is_neighbor])
        panel_rows[is_neighbor] = np.where(ranks < 0, -1, ranks - self._neighbor_offsets[ids] + self._widths[ids])
        return panel_rows

    def _build_supernode_layout(self, index: int) -> SupernodeLayout:
        bounds = slice(index, index + 2)
        neighbors = self._neighbor_keys[slice(*self._neighbor_offsets[bounds])] % self.pattern.size
        parent = int(self._supernode_ids[neighbors[0]]) if len(neighbors) else -1
        return SupernodeLayout(
            slice(*self._pivot_offsets[bounds].tolist()),
            slice(*self._panel_offsets[bounds].tolist()),
            neighbors,
            parent,
            self._find_panel_rows(np.full(len(neighbors), parent), neighbors),
        )

    def _build_round_layout(self, start: int, stop: int, column_offsets: IntArray) -> RoundLayout:
        first, last = int(column_offsets[start]), int(column_offsets[stop])
        rows = self._round_keys[first:last] % self.pattern.size
        column_offsets = column_offsets[start : stop + 1] - first
        column_ids, ranks = expand_segments(np.diff(column_offsets))
        partners = concat_ranges(column_offsets[column_ids], ranks + 1)
        return RoundLayout(
            slice(start, stop),
            slice(self._core_start + first, self._core_start + last),
            column_offsets,
            rows - stop,
            compute_offsets(ranks + 1),
            partners,
            self._locate_positions(np.repeat(rows, ranks + 1), rows[partners]),
        )


def _find_keys(sorted_keys: IntArray, keys: IntArray) -> IntArray:
    """Return the index of each of `keys` in `sorted_keys`, or -1."""
    if not len(sorted_keys):
        return np.full(len(keys), -1)
    indices = np.minimum(np.searchsorted(sorted_keys, keys), len(sorted_keys) - 1)
    return np.where(sorted_keys[indices] == keys, indices, -1)
