"""CPD arrays for ancestral sampling of the variables that no Gibbs move samples."""

import numpy as np

from prmdb.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    IntColumnsBuilder,
    compute_offsets,
    compute_topological_levels,
    expand_segments,
    find_reachable,
)
from prmdb.engines.elimination.numpy_executor import ForwardPass
from prmdb.engines.elimination.plan import EliminationPlan, compute_message_strides
from prmdb.engines.gibbs.program import CpdArrays, FactorIndexer, select_factors
from prmdb.ground.network import FUNCTION, MAX, SUM, TABLE, GroundNetwork


def _create_cpd_arrays(
    tables: FloatArray, variables: IntArray, kinds: IntArray, cardinalities: IntArray, parents: FactorIndexer
) -> CpdArrays:
    sizes = np.where(kinds == MAX, cardinalities, kinds == SUM)
    sizes[kinds > MAX] = tables[(parents.offsets + cardinalities)[kinds > MAX]]
    return CpdArrays(variables, kinds, cardinalities, compute_offsets(sizes), parents)


def build_cpd_arrays(network: GroundNetwork, is_selected: BoolArray) -> CpdArrays:
    """Return the CPDs of the variables in `is_selected`, in topological order."""
    edges = is_selected[network.children] & is_selected[network.parents]
    variables = np.flatnonzero(is_selected)
    variables = variables[
        np.argsort(
            compute_topological_levels(network.parents[edges], network.children[edges], len(is_selected))[variables]
        )
    ]
    parents = select_factors(variables, network.offsets, network.children, network.parents, network.strides)
    return _create_cpd_arrays(
        network.tables, variables, network.cpd_types[variables], network.cardinalities[variables], parents
    )


def _transpose_conditional(conditional: FloatArray) -> FloatArray:
    """Order `conditional` by bucket, neighbor configuration and state, so that a draw reads contiguous cells.

    Identical buckets share one table.
    """
    return conditional.T if conditional.strides[2] else conditional.T[:1]


def build_probability_tables(network_tables: FloatArray, forward_pass: ForwardPass, steps: IntArray) -> FloatArray:
    """Concatenate the network's probabilities and the conditionals of the elimination `steps`."""
    conditionals = (_transpose_conditional(forward_pass.conditionals[index]) for index in steps)
    return np.concatenate([np.exp(np.minimum(network_tables, 0)), *conditionals], axis=None)


def build_ancestral_cpds(
    network: GroundNetwork, is_barren: BoolArray, plan: EliminationPlan, forward_pass: ForwardPass, targets: IntArray
) -> tuple[CpdArrays, IntArray]:
    """Build the CPDs for ancestral sampling of `targets` and the variables that they depend on.

    Eliminated variables come first, in reverse elimination order, each with its bucket's conditional. Barren variables
    follow, with their own CPDs.

    Returns:
        The CPDs, and the indices of the steps of `plan` whose conditionals they read.
    """
    columns, sizes = IntColumnsBuilder(), np.zeros(len(plan.steps) + 1, np.int64)
    for index, step in reversed(list(enumerate(plan.steps))):
        bucket_count, first_rule = step.variables.shape[1], columns.get_length("variable")
        if step.substitution:
            kind, offsets, strides, source_step = FUNCTION, step.substitution[0], step.substitution[1][1:].T, -1
        else:
            conditional = _transpose_conditional(forward_pass.conditionals[index])
            kind, offsets, source_step = TABLE, np.arange(len(conditional)) * conditional[0].size, index
            strides, sizes[index] = step.shape[0] * compute_message_strides(step.shape), conditional.size
        columns.append_batch(
            variable=step.variables[0], kind=kind, card=step.shape[0], offset=offsets, step=source_step
        )
        columns.append_batch(
            rule=first_rule + np.arange(bucket_count)[:, None], parent=step.variables[1:].T, stride=strides
        )
    barren, first_rule = build_cpd_arrays(network, is_barren), columns.get_length("variable")
    columns.append_batch(
        variable=barren.variables, kind=barren.kinds, card=barren.cardinalities, offset=barren.parents.offsets, step=-1
    )
    columns.append_batch(
        rule=first_rule + expand_segments(np.diff(barren.parents.edges))[0],
        parent=barren.parents.variables,
        stride=barren.parents.strides,
    )

    variables, is_target = columns["variable"], np.zeros(len(plan.residual.cardinalities), bool)
    is_target[targets] = True
    kept = np.flatnonzero(find_reachable(variables[columns["rule"]], columns["parent"], is_target)[variables])
    steps, starts = np.setdiff1d(columns["step"][kept], -1), np.zeros_like(sizes)
    starts[steps] = len(network.tables) + compute_offsets(sizes[steps])[:-1]
    parents = select_factors(
        kept, columns["offset"] + starts[columns["step"]], columns["rule"], columns["parent"], columns["stride"]
    )
    return _create_cpd_arrays(
        network.tables, variables[kept], columns["kind"][kept], columns["card"][kept], parents
    ), steps
