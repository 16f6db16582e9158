"""Ground elimination with indicators in place of wide selectors, for a few choices among the same many candidates."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from prmdb.arrays import IntArray, concat_ints, label_components
from prmdb.engines.base import Operation, PlanRequest, Unsupported
from prmdb.engines.elimination.engine import (
    CostedOrder,
    build_exact_result,
    plan_exact_inference,
    plan_ground_elimination,
    reject_inexact_problem,
)
from prmdb.engines.elimination.executors import NumpyExecutor
from prmdb.engines.elimination.selector_expansion import ExpandedSelectors, expand_selectors
from prmdb.engines.problem import GroundProblem, InferenceProblem
from prmdb.engines.results import GroundResult
from prmdb.errors import RefusedError
from prmdb.ground.network import TABLE
from prmdb.tuning import get_tuning

# A bucket is exponential in the selectors that share a candidate.
_MAX_CONNECTED_SELECTORS = 3
# A plan that needs less memory runs sooner than a second plan is found.
_MIN_COMPARED_BYTES = 2**24


class SelectorPlan(NamedTuple):
    """An elimination order for `problem`, with indicators in place of `selector_count` selectors."""

    problem: GroundProblem
    selector_count: int
    expanded: ExpandedSelectors
    costed_order: CostedOrder

    def format_lines(self) -> Iterator[str]:
        yield "Plan: exact, on the ground network, with an indicator for each candidate, in NumPy"
        yield f"  Choices: {self.selector_count:,}. Widest table: {self.costed_order.cost.max_bucket_cells:,} cells."


def _find_wide_selectors(problem: GroundProblem) -> IntArray:
    """Return the relevant, unobserved selectors that have too many states for their candidates to read directly."""
    network = problem.network
    template_ids = [index for index, template in enumerate(network.templates) if template.is_selector]
    if not template_ids:
        return concat_ints()
    is_wide = network.cardinalities > max(get_tuning().max_unblocked_candidates, 1)
    is_unknown = problem.is_relevant & (network.observed < 0) & (network.cpd_types == TABLE)
    return np.flatnonzero(is_wide & is_unknown & np.isin(network.template_ids, template_ids))


def _count_connected_selectors(problem: GroundProblem, selectors: IntArray) -> int:
    """Return the largest number of `selectors` in one connected component of the relevant factors."""
    network = problem.network
    is_linked = problem.is_relevant[network.children] & (network.observed[network.parents] < 0)
    labels = label_components(network.children[is_linked], network.parents[is_linked], len(network.observed))
    return int(np.bincount(labels[selectors]).max())


def _is_direct_plan_cheaper(problem: GroundProblem, selectors: IntArray, memory_bytes: int) -> bool:
    """Return whether elimination without indicators needs less than `memory_bytes`.

    The buckets of the trees grow with the number of attributes that are read through `selectors`, and can exceed the
    one bucket in which two selectors meet.
    """
    pair_bytes = np.dtype(float).itemsize * int(problem.network.cardinalities[selectors].min()) ** 2
    if memory_bytes <= max(_MIN_COMPARED_BYTES, pair_bytes):
        return False
    try:
        return plan_ground_elimination(problem).costed_order.cost.memory_bytes < memory_bytes
    except Unsupported:
        return False


class SelectorEngine:
    """Exact marginals at a cost that is linear in the candidates of a few connected choices."""

    name = "ground elimination with indicators"
    operations = frozenset({Operation.MARGINALS})

    def build_plan(self, problem: InferenceProblem, request: PlanRequest) -> SelectorPlan:
        ground_problem = problem.ground()
        network, selectors = ground_problem.network, _find_wide_selectors(ground_problem)
        if len(selectors) < 2:
            raise Unsupported("it has fewer than two choices among many candidates")
        if not 2 <= _count_connected_selectors(ground_problem, selectors) <= _MAX_CONNECTED_SELECTORS:
            raise Unsupported(f"its choices are independent, or more than {_MAX_CONNECTED_SELECTORS} are connected")
        try:
            expanded = expand_selectors(network, ground_problem.build_factor_graph(), selectors, ground_problem.targets)
            costed_order = plan_exact_inference(
                network, expanded.factor_graph, problem.settings.available_bytes, stages=expanded.stages
            )
        except RefusedError as refusal:
            raise Unsupported(refusal.problem) from None
        if _is_direct_plan_cheaper(ground_problem, selectors, costed_order.cost.memory_bytes):
            raise Unsupported("indicators would need more memory than the choices themselves")
        reject_inexact_problem(ground_problem, request)
        return SelectorPlan(ground_problem, len(selectors), expanded, costed_order)

    def run_plan(self, plan: SelectorPlan) -> GroundResult:
        graph = plan.expanded.factor_graph
        executor = NumpyExecutor(plan.costed_order.order, graph)
        log_evidence, marginals = executor.compute_marginals(plan.problem.settings.progress)
        return build_exact_result(
            plan.problem, graph.cardinalities, plan.expanded.restore_marginals(marginals), log_evidence
        )
