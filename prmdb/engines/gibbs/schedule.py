"""The schedule of the collapsed Gibbs sampler.

Each variable is eliminated beforehand, moved (sampled in a Gibbs block), derived (recomputed from its parents), or
sampled ancestrally at the end of a sweep.
"""

from typing import NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, FloatArray, IntArray, compute_offsets, concat_ints, find_reachable
from prmdb.budget import require_memory
from prmdb.engines.elimination.conflicts import ZeroProbabilityError
from prmdb.engines.elimination.numpy_executor import ForwardPass, run_forward_pass
from prmdb.engines.elimination.ordering import EliminationOrder, choose_elimination_order
from prmdb.engines.elimination.plan import EliminationPlan, build_elimination_plan, estimate_elimination_cost
from prmdb.engines.elimination.zeros import ZeroStructure, find_zeros
from prmdb.engines.gibbs.ancestral import build_ancestral_cpds, build_cpd_arrays, build_probability_tables
from prmdb.engines.gibbs.blocks import ReducibleChainError, TooManyDerivedUpdatesError, index_all_factors
from prmdb.engines.gibbs.moves import build_moves
from prmdb.engines.gibbs.program import CpdArrays, SweepArrays
from prmdb.errors import RefusedError, format_list
from prmdb.ground.aggregates.decomposition import build_factor_graph
from prmdb.ground.factor_graph import FactorGraph
from prmdb.ground.network import FUNCTION, TABLE, GroundNetwork
from prmdb.tuning import get_tuning

# A variable is eliminated if its table is this small and it has few neighbors. Hard constraints allow more neighbors.
_MAX_CELLS, _MAX_CONSTRAINED_NEIGHBORS = 2048, 12
# Memory for each variable and each edge that the sampler lays out, and for each cell of the tables that it copies.
_BYTES_PER_ELEMENT, _BYTES_PER_CELL = 250, 16
_MEMORY_FIX = "ask about fewer rows"
# When a sweep is costly, repeated draws of a few ancestral variables are nearly free, and reduce their variance.
_COSTLY_SWEEP_WORK, _MAX_ANCESTRAL_DRAWS = 50_000, 32


class GibbsSchedule(NamedTuple):
    """The sampler's plan for one network and set of targets.

    Attributes:
        core: The factor graph that remains after elimination.
        initial_state: The observed state of each variable, or 0.
        moved: The variables that are sampled in Gibbs blocks.
        is_allowed: For the concatenated states of all variables, whether a chain may start in that state.
        slots: The offset of each target's totals, and their total length.
        prior: The CPDs of the moved variables and their ancestors, for drawing initial states.
        work: The approximate number of table cells that one sweep reads.
        draw_counts: How many times one sweep adds to each total.
        plan: The elimination plan of the variables outside the core.
        drawn_steps: The steps of `plan` whose conditionals are read by ancestral sampling.
        template_ids: The template index of each core variable.
    """

    sweep_arrays: SweepArrays
    core: FactorGraph
    initial_state: IntArray
    moved: IntArray
    is_allowed: BoolArray
    slots: IntArray
    prior: CpdArrays
    work: int
    draw_counts: IntArray
    plan: EliminationPlan
    drawn_steps: IntArray
    template_ids: IntArray

    def estimate_memory(self) -> int:
        """Return the bytes for the tables, and for the state and four arrays of totals of each of 32 chains."""
        # The mode search keeps two arrays of totals over the moved variables, and frees them before sampling.
        total_count = max(4 * int(self.slots[-1]), 2 * int(self.core.cardinalities[self.moved].sum()))
        return 8 * (
            len(self.sweep_arrays.tables)
            + len(self.sweep_arrays.probabilities)
            + 32 * (len(self.initial_state) + total_count)
        )

    def limit_to_single_draw(self) -> GibbsSchedule:
        """Return a schedule that samples the ancestral variables once per sweep, as drawing whole worlds requires."""
        return self._replace(
            sweep_arrays=self.sweep_arrays._replace(ancestral_draw_count=1), draw_counts=np.ones_like(self.draw_counts)
        )

    def replace_tables(self, network_tables: FloatArray) -> GibbsSchedule:
        """Return the schedule for new `network_tables`, which must have their zeros in the same cells."""
        tables = np.concatenate(
            [network_tables, self.sweep_arrays.tables[len(network_tables) : self.plan.first_message_offset]]
        )
        forward_pass = run_forward_pass(self.plan, tables)
        core = self.core._replace(tables=np.append(forward_pass.values, 0.0))
        probabilities = build_probability_tables(network_tables, forward_pass, self.drawn_steps)
        return self._replace(
            sweep_arrays=self.sweep_arrays._replace(tables=core.tables, probabilities=probabilities), core=core
        )


def build_schedule(
    network: GroundNetwork, is_relevant: BoolArray, targets: IntArray, query_evidence: IntArray
) -> GibbsSchedule:
    """Build the sampler's schedule for the marginals of `targets`.

    If the evidence makes a block too wide, deterministic observations and then `query_evidence` are removed from the
    chains and enforced by rejection sampling.

    Raises:
        RefusedError: If no such choice gives a schedule that fits.
    """
    is_observed = is_relevant & (network.observed >= 0)
    is_computed = is_observed & (network.cpd_types != TABLE)
    choices = [
        np.zeros_like(is_observed),
        is_computed & network.make_mask(query_evidence),
        is_computed | (is_observed & network.make_mask(query_evidence)),
    ]
    is_constraint = np.array(
        [not (template.is_attribute or template.is_query_evidence) for template in network.templates], bool
    )[network.template_ids]
    first_error = None
    for index, is_required in enumerate(choices):
        # A constraint such as `distinct` has a variable for each candidate, and is one observation.
        count = (is_required & ~is_constraint).sum() + len(np.unique(network.template_ids[is_required & is_constraint]))
        if index and (
            count > get_tuning().max_rejection_observations or np.array_equal(is_required, choices[index - 1])
        ):
            continue
        try:
            return _build_rejection_schedule(network, is_relevant, targets, np.flatnonzero(is_required))
        except ReducibleChainError as block_error:
            names = format_list(
                dict.fromkeys(
                    network.templates[template_id]
                    for template_id in np.unique(network.template_ids[block_error.variables])
                )
            )
            problem = (
                f"hard zeros or exact values tie too many of {names} together, "
                "so no sampler's moves can be shown to reach every possible world"
            )
            fix = "turn the certainties between them into probabilities near 0 and 1, or observe more of them"
            if isinstance(block_error, TooManyDerivedUpdatesError):
                problem = f"too many computed values and probabilities depend on {names} to update in every sweep"
                fix = "aggregate over fewer rows, or observe more of them"
            first_error = first_error or RefusedError("sampling", problem, fix)
        except RefusedError as error:
            first_error = first_error or error
    assert first_error
    raise first_error


def _find_derived_variables(network: GroundNetwork, is_evidence_ancestor: BoolArray) -> BoolArray:
    """Return which deterministic variables to recompute: those under no hard constraint that are costly to
    eliminate.
    """
    is_computed = is_evidence_ancestor & (network.cpd_types != TABLE) & (network.observed < 0)
    if not is_computed.any():
        return is_computed
    tabular_factors = build_factor_graph(
        network, is_evidence_ancestor & (network.cpd_types == TABLE)
    ).reduce_by_evidence(network.observed)
    is_constraint = network.make_mask(tabular_factors.owners[find_zeros(tabular_factors).has_zero]) | (
        is_evidence_ancestor & (network.cpd_types != TABLE) & ~is_computed
    )
    edges = is_evidence_ancestor[network.children] & is_computed[network.parents]
    children, parents = network.children[edges], network.parents[edges]
    is_free = is_computed & ~find_reachable(children, parents, is_constraint)
    is_shared = (np.bincount(parents, minlength=len(is_free)) > 1) | (network.cpd_types > FUNCTION)
    is_inner_edge = is_free[children] & is_free[parents]
    return find_reachable(
        concat_ints(children[is_inner_edge], parents[is_inner_edge]),
        concat_ints(parents[is_inner_edge], children[is_inner_edge]),
        is_free & is_shared,
    )


def _build_rejection_schedule(
    network: GroundNetwork, is_relevant: BoolArray, targets: IntArray, required: IntArray
) -> GibbsSchedule:
    """Build a schedule in which the observations of the `required` variables are enforced by rejection."""
    required_states = network.observed[required]
    network = network._replace(observed=np.where(network.make_mask(required), -1, network.observed))
    is_evidence_ancestor = find_evidence_ancestors(network, is_relevant)
    is_derived = _find_derived_variables(network, is_evidence_ancestor)
    factor_graph = build_factor_graph(network, is_evidence_ancestor & ~is_derived).reduce_by_evidence(network.observed)

    variable_count = len(factor_graph.cardinalities)
    max_neighbors = np.maximum(2, np.bincount(network.children, minlength=variable_count))
    max_neighbors[factor_graph.variables[find_zeros(factor_graph).is_constrained]] = _MAX_CONSTRAINED_NEIGHBORS
    max_neighbors[concat_ints(np.flatnonzero(is_derived), network.parents[is_derived[network.children]])] = -1
    order = choose_elimination_order(factor_graph, _MAX_CELLS, max_neighbors)
    require_memory(
        estimate_elimination_cost(order, factor_graph).memory_bytes,
        "sampling",
        "summing out the cheap variables",
        _MEMORY_FIX,
    )
    plan = build_elimination_plan(order, factor_graph)
    forward_pass = run_forward_pass(plan, factor_graph.tables)
    try:
        return _assemble_schedule(
            network,
            is_relevant & ~is_evidence_ancestor,
            is_derived,
            order,
            plan,
            forward_pass,
            targets,
            required,
            required_states,
        )
    except ReducibleChainError as block_error:
        raise type(block_error)(factor_graph.sources[block_error.variables]) from None


def build_exact_schedule(
    network: GroundNetwork,
    is_barren: BoolArray,
    targets: IntArray,
    order: EliminationOrder,
    plan: EliminationPlan,
    forward_pass: ForwardPass,
) -> GibbsSchedule:
    """Build a schedule for a network whose non-barren variables are all eliminated.

    It has no Markov chain: each pass of ancestral sampling is an independent, exact draw.
    """
    return _assemble_schedule(
        network, is_barren, np.zeros_like(is_barren), order, plan, forward_pass, targets, concat_ints(), concat_ints()
    )


def find_evidence_ancestors(network: GroundNetwork, is_relevant: BoolArray) -> BoolArray:
    """Return which relevant variables are evidence or its ancestors. The rest are barren, and can be
    forward-sampled.
    """
    return is_relevant & network.find_ancestors(is_relevant & (network.observed >= 0))


def _assemble_schedule(
    network: GroundNetwork,
    is_barren: BoolArray,
    is_derived: BoolArray,
    order: EliminationOrder,
    plan: EliminationPlan,
    forward_pass: ForwardPass,
    targets: IntArray,
    required: IntArray,
    required_states: IntArray,
) -> GibbsSchedule:
    barren_count = int(np.count_nonzero(is_barren) + np.count_nonzero(is_barren[network.children]))
    element_count = barren_count + len(plan.variables) + len(order.buckets) + len(plan.residual.variables)
    cell_count = (
        len(network.tables)
        + plan.value_count
        + sum(conditional.size for conditional in forward_pass.conditionals if conditional.strides[2])
    )
    byte_count = _BYTES_PER_ELEMENT * element_count + _BYTES_PER_CELL * cell_count
    require_memory(
        byte_count, "sampling", f"the sampler's arrays for {len(network.cardinalities):,} variables", _MEMORY_FIX
    )
    core = plan.residual._replace(tables=np.append(forward_pass.values, 0.0))
    zeros, is_moved = find_zeros(core), order.is_remaining.copy()
    _check_possible(core, zeros, forward_pass)
    is_moved[np.flatnonzero(is_derived)] = False
    moves = build_moves(network, core, zeros.is_constrained, is_moved, is_derived)
    ancestral, steps = build_ancestral_cpds(
        network, is_barren & (network.observed < 0), plan, forward_pass, concat_ints(targets, required)
    )
    ancestral_draw_count, work = _estimate_work(moves.estimate_work(), ancestral, may_repeat=not len(required))

    # A conditional is an unbiased estimate only if nothing afterwards can reject the draw.
    is_averaged = np.zeros_like(is_moved)
    is_averaged[concat_ints(moves.get_gibbs_variables(), ancestral.variables[ancestral.kinds == TABLE])] = not len(
        required
    )
    is_counted = ~is_averaged[targets]
    slots, variable_slots = compute_offsets(network.cardinalities[targets]), np.full(len(core.cardinalities), -1)
    variable_slots[targets[~is_counted]] = slots[:-1][~is_counted]
    arrays = SweepArrays(
        tables=core.tables,
        probabilities=build_probability_tables(network.tables, forward_pass, steps),
        factors=index_all_factors(core),
        **moves._asdict(),
        all_derived=np.arange(len(moves.derived.variables)),
        ancestral_variables=ancestral,
        all_ancestral=np.arange(len(ancestral.variables)),
        ancestral_draw_count=ancestral_draw_count,
        slots=variable_slots,
        counted=targets[is_counted],
        counted_slots=slots[:-1][is_counted],
        required=required,
        required_states=required_states,
        scratch_size=moves.compute_scratch_size(),
    )
    draw_counts = np.repeat(np.where(is_moved[targets] & ~is_counted, 1, ancestral_draw_count), np.diff(slots))
    initial_state = concat_ints(
        np.maximum(network.observed, 0), np.zeros(len(core.cardinalities) - len(network.cardinalities))
    )
    moved = np.flatnonzero(is_moved)
    prior = build_cpd_arrays(
        network, network.find_ancestors(network.make_mask(core.sources[moved])) & (network.observed < 0)
    )
    template_ids = network.template_ids[core.sources]
    return GibbsSchedule(
        arrays,
        core,
        initial_state,
        moved,
        zeros.is_allowed,
        slots,
        prior,
        work,
        draw_counts,
        plan,
        steps,
        template_ids,
    )


def _check_possible(core: FactorGraph, zeros: ZeroStructure, forward_pass: ForwardPass) -> None:
    is_constant = np.bincount(core.factors, minlength=len(core.offsets)) == 0
    has_a_state = np.logical_or.reduceat(zeros.is_allowed, compute_offsets(core.cardinalities)[:-1])
    if forward_pass.log_scale == -np.inf or zeros.has_zero[is_constant].any() or not has_a_state.all():
        raise ZeroProbabilityError


def _estimate_work(move_work: int, ancestral: CpdArrays, may_repeat: bool) -> tuple[int, int]:
    """Return the number of ancestral draws per sweep, and the work of a whole sweep."""
    draw_work = 3 * int(len(ancestral.parents.variables) + ancestral.cardinalities[ancestral.kinds == TABLE].sum()) + 20
    is_cheap = may_repeat and len(ancestral.variables) and move_work > _COSTLY_SWEEP_WORK
    draw_count = int(np.clip(move_work // (8 * draw_work), 1, _MAX_ANCESTRAL_DRAWS)) if is_cheap else 1
    return draw_count, move_work + draw_count * draw_work
