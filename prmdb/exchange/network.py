"""A flat (propositional) network of discrete variables, as stored in BIF and UAI files."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import batched, count
from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, FloatArray, IntArray, concat_ints, factorize_keys, split_batches
from prmdb.budget import check_deadline
from prmdb.errors import ModelError
from prmdb.exchange import limits

# Files round their numbers, as in 0.33, 0.33, 0.33.
ROUNDING_TOLERANCE = 0.0101
_EXACT_SUM_TOLERANCE = 1e-9
_CELLS_PER_CHUNK, _LINES_PER_CHUNK = 2**20, 2**14


class FlatVariable(NamedTuple):
    """A named discrete variable and its state labels."""

    name: str
    states: tuple[str, ...]


class FlatFactor(NamedTuple):
    """A factor as a file declares it at `location`. Its `table` has an axis for each variable index in `scope`."""

    scope: tuple[int, ...]
    table: FloatArray
    location: str


class FactorBatch(NamedTuple):
    """Factors whose tables have one shape.

    Attributes:
        indices: The index of each factor in its network, ascending.
        scopes: A row for each factor, with the variable of each axis of its table.
        table_ids: The index in `tables` of each factor's table.
        tables: The tables, stacked along the first axis.
    """

    indices: IntArray
    scopes: IntArray
    table_ids: IntArray
    tables: FloatArray

    @classmethod
    def from_cpt(cls, scope: Sequence[int], table: FloatArray) -> FactorBatch:
        """Return the batch of one CPT, whose index is that of its variable, the last of `scope`."""
        return cls(concat_ints(scope[-1]), concat_ints(scope)[None], concat_ints(0), table[None])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tables.shape[1:]

    @property
    def cell_count(self) -> int:
        return len(self.indices) * math.prod(self.shape)

    def select_factors(self, selection: IntArray | BoolArray | slice) -> FactorBatch:
        """Return the factors in `selection`, with only the tables that they use."""
        representatives, table_ids = factorize_keys(old_ids := self.table_ids[selection])
        tables = self.tables[old_ids[representatives]]
        return FactorBatch(self.indices[selection], self.scopes[selection], table_ids, tables)


class FlatNetwork(NamedTuple):
    """A Bayesian or Markov network over variables with `names` and the labels `states`.

    Attributes:
        is_directed: Whether factor i is the CPT of variable i, which is the last variable of its scope.
        evidence: The state index of each observed variable.
        get_factor_location: Returns the location in its file of the factor with an index.
    """

    names: Sequence[str]
    states: Sequence[tuple[str, ...]]
    batches: Sequence[FactorBatch]
    is_directed: bool = True
    evidence: Mapping[int, int] = {}
    notes: tuple[str, ...] = ()
    get_factor_location: Callable[[int], str] = "factor {}".format

    def compute_cardinalities(self) -> IntArray:
        return np.fromiter(map(len, self.states), np.int64)


class CellBudget:
    """Enforces the limits on parent count and on total cell count before tables are allocated."""

    def __init__(self, fix: str = limits.SIZE_LIMIT_FIX, max_cells: int = limits.MAX_CELLS) -> None:
        self._cell_count, self._fix, self._max_cells = 0, fix, max_cells

    def reserve_cells(self, shape: Sequence[int], location: str, table_count: int = 1) -> int:
        """Count `table_count` tables of `shape` against the limits, and return the cell count of one table."""
        limits.check_limit(limits.MAX_PARENTS, len(shape) - 1, "parents of one variable", location, self._fix)
        self._cell_count += table_count * (cell_count := math.prod(shape))
        limits.check_limit(self._max_cells, self._cell_count, "cells in the tables", location, self._fix)
        return cell_count


def factorize_objects[Value](values: Sequence[Value]) -> tuple[list[Value], IntArray]:
    """Return the distinct `values` in order of appearance, and the index of each value among them."""
    ids = dict(zip(dict.fromkeys(values), count(), strict=False))
    return list(ids), np.fromiter(map(ids.__getitem__, values), np.int64, len(values))


def factorize_tables(tables: FloatArray) -> tuple[FloatArray, IntArray]:
    """Return the distinct `tables` along the first axis in order of appearance, and each one's index among them."""
    rows = np.ascontiguousarray(tables).reshape(len(tables), -1)
    contents, table_ids = factorize_objects(rows.view(f"V{rows[0].nbytes}").ravel().tolist())
    return np.frombuffer(b"".join(contents)).reshape(-1, *tables.shape[1:]), table_ids


def take_texts(texts: Iterable[str], indices: IntArray) -> Any:
    """Return an object array of the `texts` at `indices`."""
    return np.fromiter(texts, object)[indices]


def join_lines(lines: Iterable[str]) -> Iterator[str]:
    """Return `lines` concatenated into chunks, which are faster to write."""
    return map("".join, batched(lines, _LINES_PER_CHUNK, strict=False))


def format_table_rows(tables: FloatArray, separator: str) -> list[list[str]]:
    """Format the distributions along the last axis of each of `tables` at full precision, joined by `separator`."""
    rows, row_ids = factorize_tables(tables.reshape(-1, tables.shape[-1]))
    texts = map(separator.join(["{!r}"] * rows.shape[1]).format, *rows.T.tolist(), strict=True)
    return take_texts(texts, row_ids).reshape(len(tables), -1).tolist()


def format_factors(batches: Sequence[FactorBatch], format_batch: Callable[[FactorBatch], Any]) -> Iterator[str]:
    """Yield the text of `batches` by factor index, in chunks. `format_batch` returns a text for each of its factors."""
    cell_counts = np.zeros(sum(len(batch.indices) for batch in batches), np.int64)
    for batch in batches:
        cell_counts[batch.indices] = math.prod(batch.shape)
    for start, stop in split_batches(cell_counts, _CELLS_PER_CHUNK):
        check_deadline("writing the network")
        texts = np.empty(stop - start, object)
        for batch in batches:
            first, last = batch.indices.searchsorted([start, stop])
            if first < last:
                texts[batch.indices[first:last] - start] = format_batch(batch.select_factors(slice(first, last)))
        yield "".join(texts.tolist())


def normalize_cpt(table: FloatArray, get_row_location: Callable[[int], str]) -> FloatArray:
    """Normalize `table` along its last axis. A row that already sums to 1 keeps its exact values.

    Raises:
        ModelError: If an entry is outside [0, 1], or a row's sum differs from 1, beyond `ROUNDING_TOLERANCE`.
    """
    is_out_of_range = ~((table >= 0) & (table <= 1 + ROUNDING_TOLERANCE)).all(axis=-1)
    if is_out_of_range.any():
        raise ModelError(
            get_row_location(int(is_out_of_range.argmax())), "a probability is not from 0 to 1", "correct it"
        )
    totals = table.sum(axis=-1, keepdims=True)
    deviations = abs(totals - 1)
    if (deviations > ROUNDING_TOLERANCE).any():
        row = int((deviations > ROUNDING_TOLERANCE).argmax())
        raise ModelError(
            get_row_location(row), f"the probabilities sum to {totals.flat[row]:.6g}", "make them sum to 1"
        )
    return table / np.where(deviations > _EXACT_SUM_TOLERANCE, totals, 1)


def find_cycle[Name](parents: Mapping[Name, Sequence[Name]]) -> list[Name]:
    """Return a cycle in which each vertex is a parent of the next and the last repeats the first; or [] if there is
    none.
    """
    try:
        TopologicalSorter(parents).prepare()
    except CycleError as cycle:
        return cycle.args[1]
    return []
