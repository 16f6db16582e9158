"""The estimated running time of elimination on each executor and in each SQL layout, from shapes alone."""

from typing import NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, IntArray, factorize_rows, sum_by_index
from prmdb.engines.elimination.ordering import EliminationOrder
from prmdb.ground.factor_graph import FactorGraph
from prmdb.tuning import get_tuning

# Seconds for both passes: of a step, of each of its columns, and of each cell of each of its inputs.
_WIDE_STEP, _WIDE_COLUMN, _WIDE_CELL = 8e-3, 8e-4, 1.2e-7
_LONG_STEP, _LONG_CELL = 3e-2, 6e-7
_NUMPY_STEP, _NUMPY_CELL = 3e-4, 1.5e-8


class ExecutorSeconds(NamedTuple):
    sql: float
    numpy: float


def choose_wide_steps(bucket_cells: IntArray, input_cells: IntArray, can_be_wide: BoolArray) -> tuple[BoolArray, float]:
    """Return a mask of the steps that get a column for each cell, and the estimated seconds of all steps.

    DuckDB plans each column separately, so a few large buckets are faster with a row for each cell. A step with columns
    cannot read such rows, so the steps change their layout at one index, which is chosen to minimize the time.
    """
    long_seconds = _LONG_STEP + _LONG_CELL * input_cells
    savings = can_be_wide * (long_seconds - _WIDE_STEP - _WIDE_COLUMN * bucket_cells - _WIDE_CELL * input_cells)
    total_savings = np.append(0, np.cumsum(savings))
    is_wide = can_be_wide & (np.arange(len(savings)) < total_savings.argmax())
    return is_wide, float(long_seconds.sum() - total_savings.max())


def estimate_seconds(order: EliminationOrder, factor_graph: FactorGraph) -> ExecutorSeconds:
    """Estimate the time of a forward and a backward pass. Buckets of one round and one size count as one step."""
    variables = np.flatnonzero(order.rounds >= 0)
    cell_counts = np.round(np.exp2(order.costs[variables])).astype(np.int64)
    is_solved = np.isin(variables, factor_graph.solved_variables)
    steps, step_ids = factorize_rows([order.rounds[variables], cell_counts, is_solved + 0], len(variables))
    # A bucket has at most the factors of its variable, and on average one message.
    input_counts = 1 + np.bincount(factor_graph.variables, minlength=len(order.rounds))[variables]
    input_cells = sum_by_index(step_ids, cell_counts * input_counts, len(steps))
    can_be_wide = (cell_counts[steps] <= get_tuning().max_sql_bucket_columns) & ~is_solved[steps]
    return ExecutorSeconds(
        choose_wide_steps(cell_counts[steps], input_cells, can_be_wide)[1],
        _NUMPY_STEP * len(steps) + _NUMPY_CELL * float(input_cells.sum()),
    )
