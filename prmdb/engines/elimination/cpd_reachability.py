"""Reachability test for invalid CPD entries, by variable elimination over the model's structural constraints.

For example, a count of fillers never exceeds the number of fillers, so a CPD need not be valid for that case.
"""

from collections.abc import Sequence

import numpy as np

from prmdb.arrays import IntArray, compute_offsets, concat_ints
from prmdb.engines.elimination.numpy_executor import compute_log_evidence, run_forward_pass
from prmdb.engines.elimination.ordering import choose_elimination_order
from prmdb.engines.elimination.plan import build_elimination_plan
from prmdb.errors import ErrorCollector
from prmdb.ground.aggregates.decomposition import build_factor_graph
from prmdb.ground.cpd_errors import DeferredCpdError
from prmdb.ground.network import TABLE, GroundNetwork

# A log weight that dwarfs the log of the number of worlds, so that log-sum-exp acts as a maximum.
_SCORE_SCALE = 1e9
_MAX_BUCKET_CELLS = 2**24


def raise_reachable_cpd_errors(network: GroundNetwork, deferred_errors: Sequence[DeferredCpdError]) -> None:
    """Raise those `deferred_errors` whose parent configurations are structurally reachable, or too costly to test.

    Probabilities and evidence are ignored, because a scenario may change them.
    """
    errors, network = ErrorCollector(), network._replace(observed=np.full_like(network.observed, -1))
    for deferred_error in deferred_errors:
        is_invalid, row_indices = deferred_error.cause.is_invalid, np.arange(len(deferred_error.rows))
        if (max_score := _compute_max_score(network, deferred_error, row_indices, is_invalid.astype(np.int64))) is None:
            errors.add_error(deferred_error.build_error())
        elif max_score:
            while len(row_indices) > 1:
                first_half, second_half = np.array_split(row_indices, 2)
                row_indices = (
                    first_half
                    if _compute_max_score(network, deferred_error, first_half, is_invalid.astype(np.int64))
                    else second_half
                )
            rank_from_end = (
                _compute_max_score(
                    network, deferred_error, row_indices, np.where(is_invalid, np.cumsum(is_invalid[::-1])[::-1], 0)
                )
                or 1
            )
            errors.add_error(
                deferred_error.build_error(int(np.flatnonzero(is_invalid)[-rank_from_end]), int(row_indices[0]))
            )
    errors.raise_if_any()


def _compute_max_score(
    network: GroundNetwork, deferred_error: DeferredCpdError, row_indices: IntArray, scores: IntArray
) -> int | None:
    """Return the maximum over possible worlds of the total `scores` of the parent configurations at `row_indices`.

    Returns None if the factor graph is too wide to eliminate.
    """
    layout, parents = deferred_error.layout, [block.select_rows(row_indices) for block in deferred_error.parents]
    variables = np.array([block.variables for block in parents], np.int64).reshape(-1, len(row_indices)).T
    strides = [
        table_strides[layout.table_ids[row_indices]] * (parent.sizes > 1)
        for table_strides, parent in zip(layout.strides, parents, strict=True)
    ]
    is_edge = variables >= 0
    # No scenario can set a choice or a generic instance's output, so the zeros in their tables are structure too.
    is_fixed = np.array([template.attribute is None for template in network.templates], bool)[network.template_ids]
    is_structural = ((network.cpd_types != TABLE) | is_fixed) & ~network.make_mask(network.contradictions)
    is_followed = is_structural[network.children]
    structure = network._replace(children=network.children[is_followed], parents=network.parents[is_followed])
    factor_graph = build_factor_graph(
        network, structure.find_ancestors(network.make_mask(variables[is_edge])) & is_structural
    )
    offsets = len(factor_graph.tables) + compute_offsets(layout.sizes)[layout.table_ids[row_indices]]
    factor_graph = factor_graph._replace(tables=np.append(factor_graph.tables, scores * _SCORE_SCALE)).append_factors(
        np.zeros(len(row_indices), np.int64),
        offsets,
        np.nonzero(is_edge)[0],
        variables[is_edge],
        concat_ints(np.array(strides, np.int64).reshape(-1, len(row_indices)).T[is_edge]),
    )
    order = choose_elimination_order(factor_graph, _MAX_BUCKET_CELLS)
    if order.is_remaining.any():
        return None
    plan = build_elimination_plan(order, factor_graph)
    return round(compute_log_evidence(plan, run_forward_pass(plan, factor_graph.tables)) / _SCORE_SCALE)
