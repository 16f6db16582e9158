"""Sampled leave-one-out predictives of a discrete model, by importance sampling from worlds that a batch shares."""

from contextlib import suppress

import numpy as np

from prmdb.arrays import IntArray, concat_ints
from prmdb.batching import BatchStack
from prmdb.engines.error_bounds import sum_error_bounds
from prmdb.engines.settings import EngineSettings
from prmdb.errors import RefusedError, ToleranceError
from prmdb.ground.grounder import Grounding
from prmdb.ground.pruning import find_relevant_variables
from prmdb.ground.tables import find_domain_indices
from prmdb.planner.problem import ground_within_limits
from prmdb.prediction.observed_rows import ObservedRows
from prmdb.prediction.surprises import SurpriseTable
lazy from prmdb.engines.gibbs.leave_one_out import estimate_leave_one_out

# The floors under many likelihoods distort the worlds, so unanswered observations are retried in batches of this size.
_RETRY_BATCH_SIZE = 32
_BYTES_PER_CELL = 1_500


def record_reweighted(rows: ObservedRows, table: SurpriseTable, settings: EngineSettings) -> None:
    """Record in `table` the pending observations whose importance weights meet the tolerance."""
    if not rows.template.cpd.is_random:
        return
    with rows.row_table.database.temp_table_scope(), suppress(RefusedError, ToleranceError):
        pending = table.get_pending()
        grounding = ground_within_limits(rows.build_retracted_graph(rows.select_target(pending)), settings)
        block = grounding.variable_blocks[rows.template].select_rows(rows.row_ids)
        states = find_domain_indices(block, rows.get_state_indices(block.states))
        # The query's evidence may observe a retracted variable again.
        pending = pending[grounding.network.observed[block.variables[pending]] < 0]
        max_size = max(settings.available_bytes // (_BYTES_PER_CELL * len(block.states.values)), 1)
        batches = BatchStack(_split_batch(pending, max_size))
        for batch in batches:
            observed = grounding.network.observed.copy()
            others = np.setdiff1d(pending, batch)
            observed[block.variables[others]] = states[others]
            partial_grounding = grounding._replace(network=grounding.network._replace(observed=observed))
            _record_batch(partial_grounding, rows, table, batch, states[batch], settings)
            if len(batch) > _RETRY_BATCH_SIZE:
                batches.push_batches(_split_batch(np.intersect1d(batch, table.get_pending()), _RETRY_BATCH_SIZE))


def _split_batch(batch: IntArray, max_size: int) -> list[IntArray]:
    """Split `batch` into interleaved parts, since observations with adjacent keys tend to share parents."""
    part_count = -(-len(batch) // max_size)
    return [batch[start::part_count] for start in range(part_count)]


def _record_batch(
    grounding: Grounding,
    rows: ObservedRows,
    table: SurpriseTable,
    batch: IntArray,
    states: IntArray,
    settings: EngineSettings,
) -> None:
    """Record those of `batch` that get an estimate. In `grounding` they are unobserved."""
    block = grounding.variable_blocks[rows.template]
    variables = block.variables[rows.row_ids[batch]]
    is_relevant = find_relevant_variables(
        grounding.network, variables, concat_ints(grounding.query_evidence), use_all_evidence=False
    )
    # The error of a recursive factor would have to be added to that of the weights.
    if sum_error_bounds(grounding, is_relevant).description:
        return
    probabilities, errors, is_answered = estimate_leave_one_out(
        grounding, is_relevant, None, variables, states, settings
    )
    table.record_matrix(batch[is_answered], block.states, probabilities[is_answered], errors[is_answered], "sampled")
