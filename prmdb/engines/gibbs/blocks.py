"""Construction of Gibbs blocks and shift proposals for the core, the variables that are not eliminated.

Variables that share a hard constraint (a zero probability) are sampled as one block, which keeps the chain irreducible.
"""

import math
from itertools import combinations

import numpy as np

from prmdb.arrays import (
    BoolArray,
    IntArray,
    IntColumnsBuilder,
    compute_offsets,
    compute_unique,
    concat_ints,
    concat_ranges,
    factorize_rows,
    iter_group_indices,
    label_components,
    mark_run_starts,
)
from prmdb.budget import require_memory
from prmdb.engines.elimination.numpy_executor import compute_cell_indices
from prmdb.engines.elimination.ordering import choose_elimination_order
from prmdb.engines.elimination.plan import EliminationPlan, build_elimination_plan, compute_message_strides
from prmdb.engines.gibbs.program import CpdArrays, FactorIndexer, GibbsBlocks, ShiftProposals, select_factors
from prmdb.ground.factor_graph import FactorGraph
from prmdb.ground.network import GroundNetwork

# The largest bucket table in a block. Every sweep repeats the block's elimination.
_MAX_CELLS = 2**20
_MAX_DERIVED_UPDATES = 30_000_000
_MAX_SHIFTED_ATTRIBUTES = 4
# An index of 8 bytes, and the copies that transposing and concatenating it make.
_BYTES_PER_CELL = 24


class ReducibleChainError(Exception):
    """Hard constraints join `variables` into a block that is too wide to sample, so the chain may be reducible."""

    def __init__(self, variables: IntArray) -> None:
        super().__init__()
        self.variables = variables


class TooManyDerivedUpdatesError(ReducibleChainError):
    """Sampling `variables` would update more than `_MAX_DERIVED_UPDATES` derived terms or factors in each sweep."""


def assign_blocks(core: FactorGraph, is_constraint_edge: BoolArray, is_moved: BoolArray) -> IntArray:
    """Return each variable's block index, or -1 unless `is_moved`. Blocks are the components of the constraint
    edges.
    """
    edges = is_constraint_edge & is_moved[core.variables]
    factors, variables = core.factors[edges], core.variables[edges]
    is_same_factor = ~mark_run_starts(factors)[1:]
    variable_count = len(core.cardinalities)
    block_labels = (
        label_components(variables[:-1][is_same_factor], variables[1:][is_same_factor], variable_count)
        if is_same_factor.any()
        else np.arange(variable_count)
    )
    block_labels[is_moved] = factorize_rows([block_labels[is_moved]], int(is_moved.sum()))[1]
    return np.where(is_moved, block_labels, -1)


def _follow_edges(pairs: IntArray, width: int, sources: IntArray, targets: IntArray, target_width: int) -> IntArray:
    """Map each of `pairs`, block × `width` + source, to block × `target_width` + target along each edge."""
    blocks, items = np.divmod(pairs, width)
    order, sizes = np.argsort(sources, kind="stable"), np.bincount(sources, minlength=width)
    if sizes[items].sum() > _MAX_DERIVED_UPDATES:
        raise TooManyDerivedUpdatesError(compute_unique(items))
    reached = targets[order][concat_ranges(compute_offsets(sizes)[items], sizes[items])]
    return compute_unique(np.repeat(blocks, sizes[items]) * target_width + reached)


def find_derived_updates(
    derived: CpdArrays, edge_rules: IntArray, core: FactorGraph, block_labels: IntArray
) -> tuple[IntArray, IntArray]:
    """Return the edges of `derived` CPDs that each block changes, and the factors that read those CPDs' variables.

    Both results hold pairs, encoded as block × item count + item. `edge_rules` has the CPD index of each edge.
    """
    variable_count, width = len(core.cardinalities), max(len(edge_rules), 1)
    parents, moved = derived.parents.variables.astype(np.int64), np.flatnonzero(block_labels >= 0)

    def get_child_pairs(pairs: IntArray) -> IntArray:
        return compute_unique(pairs // width * variable_count + derived.variables[edge_rules[pairs % width]])

    frontier, changed = block_labels[moved] * variable_count + moved, [concat_ints()]
    while len(frontier) and len(edge_rules):
        changed.append(_follow_edges(frontier, variable_count, parents, np.arange(len(edge_rules)), width))
        frontier = get_child_pairs(changed[-1])
        if sum(map(len, changed)) > _MAX_DERIVED_UPDATES:
            raise TooManyDerivedUpdatesError(compute_unique(frontier % variable_count))
    edges = compute_unique(concat_ints(*changed))
    return edges, _follow_edges(get_child_pairs(edges), variable_count, core.variables, core.factors, len(core.offsets))


def build_blocks(core: FactorGraph, block_labels: IntArray, excluded_pairs: IntArray, zero_offset: int) -> GibbsBlocks:
    """Plan the elimination of each block, without the (block, factor) pairs in `excluded_pairs`.

    `zero_offset` is the offset of a table cell with log potential 0.

    Raises:
        ReducibleChainError: If a block needs a table that is too large.
    """
    internal, external = _split_by_block(core, block_labels, excluded_pairs, zero_offset)
    order = choose_elimination_order(
        internal, max(_MAX_CELLS, int(core.cardinalities[block_labels >= 0].max(initial=1)))
    )
    if order.is_remaining.any():
        raise ReducibleChainError(np.flatnonzero(order.is_remaining))
    plan = build_elimination_plan(order, internal)
    columns, bucket_count = _flatten_plan(plan), len(plan.variables)

    bucket_order = np.argsort(block_labels[plan.variables], kind="stable")
    members, cardinalities, message_sizes = (
        plan.variables[bucket_order],
        columns["own"][bucket_order],
        columns["rest"][bucket_order],
    )
    input_buckets = np.argsort(bucket_order)[columns["taker"]]
    input_order = np.argsort(input_buckets, kind="stable")
    inputs, offsets = columns["input"][input_order], np.zeros(plan.factor_count + bucket_count, np.int64)
    offsets[columns["input"]] = columns["offset"]

    # Blocks are drawn one at a time, so they share the space for their tables.
    first_buckets, table_ends = (
        compute_offsets(np.bincount(block_labels[members])),
        compute_offsets(cardinalities * message_sizes),
    )
    table_offsets = (
        table_ends[:-1]
        - table_ends[first_buckets[block_labels[members]]]
        + plan.value_count
        - plan.first_message_offset
    )
    return GibbsBlocks(
        buckets=first_buckets,
        variables=members,
        cardinalities=cardinalities,
        message_sizes=message_sizes,
        table_offsets=table_offsets,
        message_offsets=columns["message"][bucket_order],
        message_strides=columns["message_stride"][bucket_order],
        lookups=columns["lookup"][bucket_order],
        neighbors=select_factors(
            bucket_order, np.zeros(bucket_count, np.int64), columns["bucket"], columns["neighbour"], columns["stride"]
        ),
        first_inputs=compute_offsets(np.bincount(input_buckets, minlength=bucket_count)),
        inputs=select_factors(inputs, offsets, external.factors, external.variables, external.strides),
        input_patterns=columns["pattern"][input_order],
        variable_strides=columns["own_stride"][input_order],
        is_message=inputs >= plan.factor_count,
        patterns=columns["places"].astype(np.uint64),
    )


def _split_by_block(
    core: FactorGraph, block_labels: IntArray, excluded_pairs: IntArray, zero_offset: int
) -> tuple[FactorGraph, FactorGraph]:
    """Copy each factor once for each block that it reads.

    Returns:
        Two views of the copies: with the edges into their own block, and with the edges to conditioning variables.
    """
    width, moved = max(len(core.offsets), 1), np.flatnonzero(block_labels >= 0)
    is_moved = block_labels[core.variables] >= 0
    pairs = compute_unique(block_labels[core.variables[is_moved]] * width + core.factors[is_moved])
    factor_blocks, originals = np.divmod(pairs[~np.isin(pairs, excluded_pairs)], width)
    copies = select_factors(originals, core.offsets, core.factors, core.variables, core.strides)
    edge_factors, variables = (
        np.repeat(np.arange(len(originals)), np.diff(copies.edges)),
        copies.variables.astype(np.int64),
    )
    is_internal = block_labels[variables] == factor_blocks[edge_factors]
    # A variable whose factors are all excluded is proposed uniformly.
    isolated = moved[np.bincount(variables[is_internal], minlength=len(block_labels))[moved] == 0]
    copied = core._replace(
        offsets=copies.offsets, solved_variables=core.solved_variables[originals], owners=core.owners[originals]
    )
    internal, external = (
        copied._replace(factors=edge_factors[edges], variables=variables[edges], strides=copies.strides[edges])
        for edges in (is_internal, ~is_internal)
    )
    zeros = np.zeros(len(isolated), np.int64)
    return internal.append_factors(
        core.sources[isolated], zero_offset + zeros, np.arange(len(isolated)), isolated, zeros
    ), external


def _flatten_plan(plan: EliminationPlan) -> IntColumnsBuilder:
    """Convert `plan` to columns by bucket, by input and by neighbor, and a column of cell offset patterns."""
    columns = IntColumnsBuilder()
    first_bucket = 0

    def store_patterns(shape: tuple[int, ...], offsets: IntArray, strides: IntArray) -> IntArray:
        representatives, codes = factorize_rows([offsets, *strides], len(offsets))
        start = columns.get_length("places")
        cell_count = start + len(representatives) * math.prod(shape)
        require_memory(_BYTES_PER_CELL * cell_count, "sampling", f"the indices of {cell_count:,} cells of its blocks")
        columns.append_batch(
            places=compute_cell_indices(shape, offsets[representatives], strides[:, representatives]).T
        )
        return start + codes * math.prod(shape)

    for step in plan.steps:
        bucket_count, message_size = step.variables.shape[1], math.prod(step.shape[1:])
        columns.append_batch(
            own=step.shape[0],
            rest=message_size,
            message=step.message_offset - plan.first_message_offset + np.arange(bucket_count),
            message_stride=bucket_count,
            lookup=store_patterns(step.shape, *step.substitution) if step.substitution else -1,
        )
        columns.append_batch(
            taker=first_bucket + step.buckets,
            input=step.inputs,
            offset=step.offsets - (step.inputs >= plan.factor_count) * plan.first_message_offset,
            pattern=store_patterns(step.shape, np.zeros_like(step.offsets), step.strides),
            own_stride=step.strides[0],
        )
        columns.append_batch(
            bucket=first_bucket + np.arange(bucket_count)[:, None],
            neighbour=step.variables[1:].T,
            stride=compute_message_strides(step.shape),
        )
        first_bucket += bucket_count
    return columns


def build_shift_proposals(network: GroundNetwork, core: FactorGraph, is_free: BoolArray) -> ShiftProposals:
    """Build, in each connected component, one move for each attribute with over two states and two for each pair."""
    variable_count = len(core.cardinalities)
    shifted = np.flatnonzero(is_free & (core.cardinalities > 2))
    component_labels = np.zeros(variable_count + len(core.offsets), np.int64)
    if len(shifted):
        component_labels = label_components(core.factors + variable_count, core.variables, len(component_labels))
    factors = np.flatnonzero(core.solved_variables < 0)
    factors = factors[np.argsort(component_labels[variable_count + factors], kind="stable")]
    first_factors = compute_offsets(
        np.bincount(component_labels[variable_count + factors], minlength=component_labels.max(initial=0) + 1)
    )
    moves = IntColumnsBuilder()
    rates: list[float] = []
    sizes = np.bincount(component_labels[shifted])
    shifted = shifted[sizes[component_labels[shifted]] > 2]
    for component in (shifted[indices] for indices in iter_group_indices(component_labels[shifted])):
        attributes = sorted(
            (component[indices] for indices in iter_group_indices(network.template_ids[core.sources[component]])),
            key=len,
        )[-_MAX_SHIFTED_ATTRIBUTES:]
        options = [(variables, concat_ints(), 1) for variables in attributes]
        options += [(first, second, sign) for first, second in combinations(attributes, 2) for sign in (1, -1)]
        rates += [1 / len(options)] * len(options)
        for first, second, sign in options:
            moves.append_batch(part=component_labels[component[0]], size=len(first) + len(second))
            moves.append_batch(
                member=concat_ints(first, second),
                direction=concat_ints(np.ones(len(first)), np.full(len(second), sign)),
            )
    members, move_components = moves["member"], moves["part"]
    by_member = (members, moves["direction"], core.cardinalities[members])
    return ShiftProposals(
        np.array(rates),
        compute_offsets(moves["size"]),
        *by_member,
        first_factors[move_components],
        first_factors[move_components + 1],
        factors,
    )


def index_all_factors(core: FactorGraph) -> FactorIndexer:
    return select_factors(np.arange(len(core.offsets)), core.offsets, core.factors, core.variables, core.strides)
