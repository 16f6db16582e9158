"""The distribution of some discrete latents given all the other latents, by variable elimination."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array

from prmdb.arrays import BoolArray, FloatArray, IntArray, compute_offsets, concat_ints, concat_ranges
from prmdb.budget import check_deadline, get_available_memory
from prmdb.density.evaluation import Evaluator
from prmdb.density.expressions import Expression
from prmdb.engines.elimination.numpy_executor import (
    ForwardPass,
    compute_log_evidence,
    run_backward_pass,
    run_forward_pass,
)
from prmdb.engines.elimination.ordering import choose_elimination_order
from prmdb.engines.elimination.plan import (
    EliminationPlan,
    build_elimination_plan,
    compute_message_strides,
    estimate_elimination_cost,
)
from prmdb.engines.mixed.density import MixedDensity, MixedState, compute_segment_strides
from prmdb.ground.factor_graph import FactorGraph

# A cell of a table, with the temporary arrays of its formula.
_BYTES_PER_CELL = 64
# A table is evaluated cell by cell, with an array of this size for each latent that it reads.
_MAX_TABLE_CELLS = 2**16


class _GroupTables(NamedTuple):
    """The layout of the tables of `rows` of one group, as cells by rows by columns.

    Attributes:
        strides: Each row's stride for each discrete latent that varies in its table.
    """

    group_index: int
    rows: IntArray
    cell_count: int
    strides: Any


def _lay_out_tables(density: MixedDensity, is_variable: BoolArray) -> Iterator[_GroupTables]:
    """Yield the rows of each group that read a latent of `is_variable`, in sets whose tables have similar sizes."""
    scopes = density.discrete_scopes.multiply(is_variable).tocsr()
    scopes.eliminate_zeros()
    strides, log_sizes = compute_segment_strides(density.cardinalities[scopes.indices], scopes.indptr)
    matrix = csr_array((strides, scopes.indices, scopes.indptr), scopes.shape)
    size_classes = np.where(np.diff(scopes.indptr) > 0, log_sizes // 3, -1)
    for index, (start, stop) in enumerate(zip(density.row_offsets, density.row_offsets[1:], strict=False)):
        for size_class in np.setdiff1d(size_classes[start:stop], [-1]):
            rows = np.flatnonzero(size_classes[start:stop] == size_class)
            yield _GroupTables(index, rows, round(2 ** min(log_sizes[start + rows].max(), 60)), matrix[start + rows])


def _build_factor_graph(
    density: MixedDensity, latents: IntArray, layouts: list[_GroupTables], column_count: int
) -> FactorGraph:
    """Return the graph, without tables, in which variable `i * column_count + j` is `latents[i]` in column j."""
    cardinalities, columns = np.repeat(density.cardinalities[latents], column_count), np.arange(column_count)
    # Each variable has a uniform factor, so that one that no row reads is eliminated too.
    variable_ids, table_size = np.arange(len(cardinalities)), int(cardinalities.max())
    offsets, edges = [0 * variable_ids], [(variable_ids, variable_ids, 0 * variable_ids + 1)]
    for layout in layouts:
        entries, factor_count = layout.strides.tocoo(), len(layout.rows) * column_count
        factors = sum(map(len, offsets)) + entries.row[:, None].astype(np.int64) * column_count + columns
        variables = np.searchsorted(latents, entries.col)[:, None] * column_count + columns
        edges.append((factors, variables, np.repeat(entries.data * factor_count, column_count)))
        offsets.append(table_size + np.arange(factor_count))
        table_size += layout.cell_count * factor_count
    factors, variables, strides = (concat_ints(*arrays) for arrays in zip(*edges, strict=True))
    order, all_offsets = np.argsort(factors, kind="stable"), concat_ints(*offsets)
    return FactorGraph(
        cardinalities,
        variable_ids,
        np.broadcast_to(0.0, table_size),
        all_offsets,
        np.full(len(all_offsets), -1),
        0 * all_offsets,
        factors[order],
        variables[order],
        strides[order],
    )


class DiscreteConditional:
    """The joint distribution of the discrete `latents`, in each of `column_count` columns of the other latents.

    `plan_discrete_conditional` creates one.

    Attributes:
        cells: The indices of the states of `latents`, among those of all discrete latents.
    """

    def __init__(
        self, density: MixedDensity, latents: IntArray, layouts: list[_GroupTables], plan: EliminationPlan, count: int
    ) -> None:
        self.latents, self.column_count, self._layouts, self._plan = latents, count, layouts, plan
        self._cardinalities = density.cardinalities[latents]
        self.cells = concat_ranges(density.state_offsets[latents], self._cardinalities)
        starts = compute_offsets(self._cardinalities)[:-1]
        first_indices = concat_ranges(starts * count, self._cardinalities)
        self._marginal_indices = first_indices[:, None] + np.outer(
            np.repeat(self._cardinalities, self._cardinalities), np.arange(count)
        )
        self._selections = [self._select_states(density, layout) for layout in layouts]

    @staticmethod
    def _select_states(density: MixedDensity, layout: _GroupTables) -> dict[str, tuple[IntArray, Any, FloatArray]]:
        """Return, for each selector, its latent on each row, whether that varies, and its value in each cell."""
        selections, cells = {}, np.arange(layout.cell_count)[:, None]
        for name, latents in density.selectors[layout.group_index].items():
            latents = latents[layout.rows].clip(0)
            strides = layout.strides[np.arange(len(latents)), latents]
            values = density.get_state_values(latents, cells // strides.clip(1) % density.cardinalities[latents])
            selections[name] = latents[:, None], strides[:, None] > 0, values[..., None]
        return selections

    def compute_tables(self, density: MixedDensity, state: MixedState) -> FloatArray:
        """Return the log potentials, given the other latents in `state`. An undefined one is NaN."""
        tables = [np.zeros(self._cardinalities.max())]
        for layout, selections in zip(self._layouts, self._selections, strict=True):
            check_deadline("evaluating the factors of the discrete variables")
            tables.append(self._evaluate_layout(density, state, layout, selections).ravel())
        return np.concatenate(tables)

    def _evaluate_layout(
        self, density: MixedDensity, state: MixedState, layout: _GroupTables, selections: dict[str, Any]
    ) -> FloatArray:
        group, rows = density.objective.density.groups[layout.group_index], layout.rows

        def get_leaf_value(leaf: Expression) -> Any:
            if leaf.operator == "predictor":
                matrix = group.predictors[leaf.value]
                return (matrix if len(rows) == group.row_count else matrix[rows]) @ state.reals
            if leaf.operator == "column":
                return group.columns[leaf.value][rows, None]
            if leaf.value not in selections:
                return np.float64(density.objective.density.parameters[leaf.value])
            latents, is_varying, values = selections[leaf.value]
            if is_varying.all():
                return values
            return np.where(is_varying, values, density.get_state_values(latents, state.states[latents[:, 0]]))

        (values,) = Evaluator([group.log_density])(get_leaf_value)
        values = values if group.weights is None else values * group.weights[rows, None]
        return np.broadcast_to(values, (layout.cell_count, len(rows), self.column_count))

    def find_table_row(self, density: MixedDensity, index: int) -> int:
        """Return the row, over all groups, whose table has the element `index` of the tables."""
        index -= int(self._cardinalities.max())
        for layout in self._layouts:
            if index < (size := layout.cell_count * len(layout.rows) * self.column_count):
                break
            index -= size
        return int(density.row_offsets[layout.group_index] + layout.rows[index // self.column_count % len(layout.rows)])

    def eliminate(self, tables: FloatArray) -> ForwardPass:
        """Run the forward pass on `tables`, in which an undefined potential counts as impossible."""
        return run_forward_pass(self._plan, np.where(tables < np.inf, tables, -np.inf))

    def compute_log_normalizer(self, forward_pass: ForwardPass) -> float:
        return compute_log_evidence(self._plan, forward_pass)

    def compute_probabilities(self, forward_pass: ForwardPass) -> FloatArray:
        """Return the probability of each of `cells` in each column."""
        marginals = run_backward_pass(self._plan, forward_pass, np.repeat(self._cardinalities, self.column_count))
        return marginals[self._marginal_indices]

    def draw_states(
        self, forward_pass: ForwardPass, rng: np.random.Generator, repeat_count: int = 1
    ) -> tuple[IntArray, FloatArray]:
        """Return `repeat_count` joint draws for each column, and each latent's term of their log probability."""
        states = np.zeros((len(self.latents) * self.column_count, repeat_count), np.int64)
        probabilities = np.ones(states.shape)
        for step, conditional in zip(self._plan.steps[::-1], forward_pass.conditionals[::-1], strict=True):
            cells = np.tensordot(compute_message_strides(step.shape), states[step.variables[1:]], 1)
            weights = conditional[:, cells, np.arange(len(cells))[:, None]]
            totals = weights.cumsum(axis=0)
            drawn = (totals[:-1] <= rng.random(cells.shape) * totals[-1]).sum(axis=0)
            # Where the other latents leave no state possible, a uniform draw lets a chain search for one.
            if not totals[-1].all():
                drawn = np.where(totals[-1] > 0, drawn, rng.integers(len(weights), size=cells.shape))
            states[step.variables[0]] = drawn
            probabilities[step.variables[0]] = np.take_along_axis(weights, drawn[None], axis=0)[0]
        shape = len(self.latents), -1
        return states.reshape(shape), np.log(np.maximum(probabilities, 1e-300)).reshape(shape)


def plan_discrete_conditional(
    density: MixedDensity, is_variable: BoolArray, column_count: int, max_cells: int
) -> DiscreteConditional | None:
    """Return the conditional of the latents `is_variable`, unless a table exceeds `max_cells` or all the memory."""
    latents, layouts = np.flatnonzero(is_variable), list(_lay_out_tables(density, is_variable))
    cell_count = sum(
        layout.cell_count * len(layout.rows) * (1 + len(density.selectors[layout.group_index]) // 4)
        for layout in layouts
    )
    if any(layout.cell_count > min(max_cells, _MAX_TABLE_CELLS) for layout in layouts):
        return None
    # One column shows whether the elimination fits, at a fraction of the cost.
    for count in sorted({1, column_count}):
        factor_graph = _build_factor_graph(density, latents, layouts, count)
        order = choose_elimination_order(factor_graph, max_cells)
        byte_count = estimate_elimination_cost(order, factor_graph).memory_bytes * column_count // count
        if (
            order.is_remaining.any()
            or byte_count + _BYTES_PER_CELL * cell_count * column_count > get_available_memory()
        ):
            return None
    return DiscreteConditional(density, latents, layouts, build_elimination_plan(order, factor_graph), column_count)


def iter_independent_sets(scopes: csr_array, rng: np.random.Generator) -> Iterator[BoolArray]:
    """Partition the columns of `scopes` into masks such that no row has two entries in one, by Luby's algorithm."""
    entries, priorities = scopes.tocoo(), rng.permutation(scopes.shape[1])
    is_remaining = np.ones(scopes.shape[1], bool)
    while is_remaining.any():
        check_deadline("scheduling the sampler's moves")
        is_chosen, is_candidate = np.zeros_like(is_remaining), is_remaining.copy()
        while is_candidate.any():
            rows, columns = entries.row[is_candidate[entries.col]], entries.col[is_candidate[entries.col]]
            row_maxima = np.zeros(scopes.shape[0], np.int64)
            np.maximum.at(row_maxima, rows, priorities[columns])
            is_winner = is_candidate.copy()
            is_winner[columns[priorities[columns] < row_maxima[rows]]] = False
            is_chosen |= is_winner
            is_candidate &= ~is_winner & ((scopes @ is_winner) @ scopes == 0)
        is_remaining &= ~is_chosen
        yield is_chosen
