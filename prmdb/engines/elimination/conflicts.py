"""Detection of impossible evidence, and extraction of a small set of conflicting observations."""

from contextlib import suppress

import numpy as np

from prmdb.arrays import BoolArray, IntArray, compute_unique, concat_ints, label_components
from prmdb.engines.elimination.numpy_executor import run_forward_pass
from prmdb.engines.elimination.ordering import choose_elimination_order
from prmdb.engines.elimination.plan import build_elimination_plan
from prmdb.engines.elimination.zeros import find_zeros
from prmdb.errors import ImpossibleEvidenceError, RefusedError, format_list
from prmdb.ground.aggregates.decomposition import build_factor_graph
from prmdb.ground.factor_graph import FactorGraph
from prmdb.ground.grounder import Grounding
from prmdb.ground.network import GroundNetwork
from prmdb.ground.pruning import find_connected_factors, find_read_variables
from prmdb.ground.row_tables import format_variable_name
from prmdb.ir.domains import format_state
from prmdb_sql.option_names import quote_option

_MAX_CONFLICT_SIZE, _MAX_BUCKET_CELLS = 8, 2**22


class ZeroProbabilityError(Exception):
    """The evidence has probability zero in the components that contain `variables`. `explain_conflict` finds
    the cause.
    """

    def __init__(self, variables: IntArray | None = None) -> None:
        super().__init__()
        self.variables = concat_ints() if variables is None else variables


def _build_constraint_graph(network: GroundNetwork, is_relevant: BoolArray) -> FactorGraph:
    """Return the relevant factors that contain zeros. Only these can conflict, and their treewidth is far lower."""
    factor_graph = build_factor_graph(network, is_relevant).reduce_by_evidence(network.observed)
    return factor_graph.select_factors(find_zeros(factor_graph).has_zero)


def is_unsatisfiable(factor_graph: FactorGraph) -> bool:
    """Return whether every assignment has weight zero. The result may be False if the graph is too wide to
    eliminate.
    """
    plan = build_elimination_plan(choose_elimination_order(factor_graph, _MAX_BUCKET_CELLS), factor_graph)
    forward_pass = run_forward_pass(plan, factor_graph.tables)
    is_constant = np.bincount(plan.residual.factors, minlength=len(plan.residual.offsets)) == 0
    return bool(
        len(forward_pass.zero_mass_variables)
        or (forward_pass.values[plan.residual.offsets[is_constant]] == -np.inf).any()
    )


def check_evidence_possible(grounding: Grounding) -> None:
    """Raise `ImpossibleEvidenceError` if exact elimination, as far as it fits, shows that the observations conflict."""
    is_relevant = grounding.network.find_ancestors(grounding.network.observed >= 0)
    with suppress(RefusedError):
        if is_unsatisfiable(_build_constraint_graph(grounding.network, is_relevant)):
            raise explain_conflict(grounding, is_relevant)


def find_conflicting_factors(network: GroundNetwork, targets: IntArray, is_relevant: BoolArray) -> BoolArray:
    """Check the observations that the `targets` or the factors in `is_relevant` read against their own CPDs.

    Returns a mask of the variables whose factors show such an observation to be impossible, which is all false if there
    is none. Only hard zeros are eliminated, so the check does not widen the plan of a query with consistent evidence.
    """
    is_observed, empty_mask = network.observed >= 0, network.make_mask(concat_ints())
    is_unchecked = find_read_variables(network, targets, is_relevant) & is_observed & ~is_relevant
    with suppress(RefusedError):
        if is_unchecked.any() and len(owners := _build_constraint_graph(network, is_unchecked).owners):
            is_connected = find_connected_factors(
                network, network.make_mask(owners), network.find_ancestors(is_observed), ~is_observed
            )
            if is_unsatisfiable(_build_constraint_graph(network, is_connected)):
                return is_connected
    return empty_mask


def explain_conflict(grounding: Grounding, is_relevant: BoolArray) -> ImpossibleEvidenceError:
    """Build an error that lists a small set of conflicting observations among the variables in `is_relevant`."""
    network = grounding.network
    factor_graph = _build_constraint_graph(network, is_relevant)
    is_observed = network.observed >= 0
    has_evidence = is_observed | network.make_mask(network.children[is_observed[network.parents]])
    owners, is_complete = _find_minimal_conflict(
        factor_graph, compute_unique(factor_graph.owners[has_evidence[factor_graph.owners]])
    )

    parents = network.parents[network.make_mask(owners)[network.children]]
    observations = [
        variable for variable in compute_unique(concat_ints(owners, parents)).tolist() if is_observed[variable]
    ]
    descriptions = list(
        dict.fromkeys(_format_observation(grounding, variable) for variable in observations[: 3 * _MAX_CONFLICT_SIZE])
    )
    summary = "these cannot all be true" if descriptions[1:] or not is_complete else "this cannot be true"
    problem = (
        f"{summary}: "
        f"{format_list(descriptions, 3 * _MAX_CONFLICT_SIZE)}{'' if is_complete else ', and other observations'}"
    )
    fix = (
        f"correct one of them, leave it out with {quote_option('forget')}, "
        "or give it a probability above 0 in the model"
    )
    return ImpossibleEvidenceError("impossible evidence", problem, fix)


def _format_observation(grounding: Grounding, variable: int) -> str:
    template_id, row = grounding.network.evidence_sources[:, variable]
    template = grounding.network.templates[template_id]
    name, row_table = format_variable_name(grounding.row_tables, template, row), grounding.row_tables[template.relation]
    if template.is_query_evidence or template.observed_value is None:
        return name
    block = grounding.variable_blocks[template]
    if variable in grounding.network.contradictions:
        return f"{name} = {row_table.fetch_texts(row, [row_table.get_column(template.observed_value)])[0]}"
    return (
        f"{name} = "
        f"{format_state(block.states.values[block.domains[block.starts[row] + grounding.network.observed[variable]]])}"
    )


def _find_minimal_conflict(factor_graph: FactorGraph, candidates: IntArray) -> tuple[IntArray, bool]:
    """Find a minimal subset of the owner variables `candidates` whose factors are unsatisfiable, by repeated bisection.

    The factors of all other owners, which involve no evidence, are always included. Returns the subset, and whether it
    is complete and not truncated.
    """
    is_constant = np.bincount(factor_graph.factors, minlength=len(factor_graph.offsets)) == 0
    if is_constant.any():
        return factor_graph.owners[is_constant][:1], True
    factor_graph = _select_unsatisfiable_component(factor_graph)
    candidates = candidates[np.isin(candidates, factor_graph.owners)]
    is_background = ~np.isin(factor_graph.owners, candidates)

    def is_impossible(owners: IntArray) -> bool:
        return is_unsatisfiable(factor_graph.select_factors(is_background | np.isin(factor_graph.owners, owners)))

    conflict = concat_ints()
    if not is_impossible(candidates):
        return candidates[:_MAX_CONFLICT_SIZE], False
    while not is_impossible(conflict):
        if len(conflict) == _MAX_CONFLICT_SIZE:
            return conflict, False
        # The last element of the shortest impossible prefix belongs to the conflict.
        low, high = 0, len(candidates)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if is_impossible(concat_ints(conflict, candidates[:middle])) else (middle, high)
        conflict, candidates = concat_ints(conflict, candidates[low:high]), candidates[:low]
    return conflict, True


def _select_unsatisfiable_component(factor_graph: FactorGraph) -> FactorGraph:
    """Return one unsatisfiable connected component of `factor_graph`, or the whole graph if none is found."""
    zero_mass_variables = run_forward_pass(
        build_elimination_plan(choose_elimination_order(factor_graph, _MAX_BUCKET_CELLS), factor_graph),
        factor_graph.tables,
    ).zero_mass_variables
    if not len(zero_mass_variables):
        return factor_graph
    variable_count = len(factor_graph.cardinalities)
    labels = label_components(
        factor_graph.factors + variable_count, factor_graph.variables, variable_count + len(factor_graph.offsets)
    )
    return factor_graph.select_factors(labels[variable_count:] == labels[zero_mass_variables[0]])
