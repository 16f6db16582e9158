"""The ground factor graph, which is the only view of a network that elimination ordering and the engines use."""

from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, FlatTableBuilder, FloatArray, IntArray, IntColumnsBuilder, concat_ints, sum_by_index
from prmdb.budget import check_deadline, require_memory
from prmdb.ir.templates import FactorTemplate

# A table is held four times: as built, joined to the others, and in the forward and backward passes.
_BYTES_PER_CELL = 32
_BYTES_PER_TEMPORARY_CELL = 48
# Joining and sorting the columns, and then reducing the factors by the evidence.
_BYTES_PER_EDGE = 100


class FactorGraph(NamedTuple):
    """A factor graph in flat arrays. Factor f is `tables[offsets[f] + sum of stride × state]`, summed over its edges.

    That cell is a log potential, unless the factor has a solved variable. In that case it is the only state of that
    variable that is consistent with the others, or -1. A solved variable is eliminated by substitution, before the
    factor's other variables, so that c = a + b needs no table over all three.

    Attributes:
        cardinalities: The number of states of each variable. Variables beyond those of the ground network are partial
            results of aggregates.
        sources: For each variable, the network variable from which it derives.
        tables: All factor tables, concatenated.
        offsets: The offset of each factor in `tables`.
        solved_variables: For each factor, the variable that it determines by substitution, or -1.
        owners: For each factor, the network variable from whose CPD it derives.
        factors: The factor of each edge, in ascending order.
        variables: The variable of each edge.
        strides: The stride of each edge's variable in its factor's table.
    """

    cardinalities: IntArray
    sources: IntArray
    tables: FloatArray
    offsets: IntArray
    solved_variables: IntArray
    owners: IntArray
    factors: IntArray
    variables: IntArray
    strides: IntArray

    def select_factors(self, is_kept: BoolArray) -> FactorGraph:
        """Return the subgraph of the factors in `is_kept`, renumbered. Variable ids are unchanged."""
        is_edge_kept = is_kept[self.factors]
        return self._replace(
            offsets=self.offsets[is_kept],
            solved_variables=self.solved_variables[is_kept],
            owners=self.owners[is_kept],
            factors=(np.cumsum(is_kept) - 1)[self.factors[is_edge_kept]],
            variables=self.variables[is_edge_kept],
            strides=self.strides[is_edge_kept],
        )

    def reduce_by_evidence(self, observed: IntArray) -> FactorGraph:
        """Condition on the `observed` states (-1 if unobserved): shift the offsets and drop the observed variables'
        edges.
        """
        states = concat_ints(observed, np.full(len(self.cardinalities) - len(observed), -1))[self.variables]
        is_unobserved = states < 0
        offsets = self.offsets + sum_by_index(
            self.factors[~is_unobserved], (states * self.strides)[~is_unobserved], len(self.offsets)
        )
        edges = {name: getattr(self, name)[is_unobserved] for name in ("factors", "variables", "strides")}
        return self._replace(offsets=offsets, **edges)

    def append_factors(
        self, owners: IntArray, offsets: IntArray, factors: IntArray, variables: IntArray, strides: IntArray
    ) -> FactorGraph:
        """Return a copy with additional factors. `factors` numbers the new factors from 0."""
        return self._replace(
            offsets=concat_ints(self.offsets, offsets),
            solved_variables=concat_ints(self.solved_variables, np.full(len(offsets), -1)),
            owners=concat_ints(self.owners, owners),
            factors=concat_ints(self.factors, len(self.offsets) + factors),
            variables=concat_ints(self.variables, variables),
            strides=concat_ints(self.strides, strides),
        )

    def get_used_mask(self) -> BoolArray:
        """Return a mask of the variables that occur in at least one factor."""
        return np.bincount(self.variables, minlength=len(self.cardinalities)) > 0


class FactorGraphBuilder:
    """Accumulates factors and auxiliary variables on top of a ground network's variables and tables."""

    def __init__(self, cardinalities: IntArray, tables: FloatArray) -> None:
        self.tables, self._columns = FlatTableBuilder(), IntColumnsBuilder()
        self.tables.append_table(tables)
        self._network_cell_count = len(tables)
        self.add_variables(np.arange(len(cardinalities)), cardinalities)

    def require_cells(self, cell_count: int, template: FactorTemplate) -> None:
        """Raise unless the run has the time and the memory for `cell_count` more cells in the tables of `template`."""
        check_deadline("building the factors")
        total_count = self.tables.size - self._network_cell_count + cell_count
        byte_count = _BYTES_PER_CELL * total_count + _BYTES_PER_TEMPORARY_CELL * cell_count
        fix = "reduce its number of terms or states, or compute it in SQL with prmdb simulate"
        require_memory(
            byte_count, template.location, f"the first {total_count:,} cells of the factors of {template}", fix
        )

    def add_variables(self, sources: IntArray, cardinalities: Any) -> IntArray:
        return self._columns.append_and_index(source=sources, card=cardinalities)

    def add_factors(self, owners: IntArray, offsets: Any, solved_variables: Any = -1) -> IntArray:
        return self._columns.append_and_index(owner=owners, offset=offsets, solves=solved_variables)

    def add_edges(self, factors: IntArray, variables: IntArray, strides: Any) -> None:
        self._columns.append_batch(factor=factors, variable=variables, stride=strides)

    def build_factor_graph(self) -> FactorGraph:
        columns = self._columns
        byte_count = _BYTES_PER_EDGE * columns.get_length("factor") + 8 * self.tables.size
        require_memory(byte_count, "the plan", f"its {columns.get_length('owner'):,} factors", "ask about fewer rows")
        order = np.argsort(columns["factor"], kind="stable")
        factor_arrays = (columns["offset"], columns["solves"], columns["owner"])
        edge_arrays = (columns["factor"][order], columns["variable"][order], columns["stride"][order])
        return FactorGraph(columns["card"], columns["source"], self.tables.to_array(), *factor_arrays, *edge_arrays)
