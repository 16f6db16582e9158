"""The sampling engines: exact ancestral sampling from an elimination plan, and blocked Gibbs sampling."""

from typing import NamedTuple

import numpy as np

from prmdb.arrays import (
    compute_offsets,
    concat_ints,
    concat_ranges,
)
from prmdb.engines.base import Operation, PlanRequest
from prmdb.engines.elimination.engine import GroundEliminationPlan, plan_ground_elimination, reject_inexact_problem
from prmdb.engines.gibbs.failures import SamplingFailed
from prmdb.engines.gibbs.preparation import build_sampling_error, prepare_sampler
from prmdb.engines.problem import GroundProblem, InferenceProblem
from prmdb.engines.results import GroundMarginals, GroundResult
from prmdb_sql.option_names import format_option
lazy from prmdb.engines.gibbs.chains import estimate_marginals
lazy from prmdb.engines.gibbs.sampler import PosteriorSampler
lazy from prmdb.engines.gibbs.schedule import find_evidence_ancestors


def format_marginals_memory_fix() -> str:
    return f"ask for fewer variables, or raise {format_option('memory_limit')}"


class ExactSamplingPlan(NamedTuple):
    """`evidence_plan` eliminates the ancestors of the evidence. The other variables are drawn from their CPDs."""

    problem: GroundProblem
    evidence_plan: GroundEliminationPlan


class ExactSamplingEngine:
    """Independent posterior samples, by a forward pass of variable elimination and backward sampling."""

    name = "exact sampling"
    operations = frozenset({Operation.SAMPLES})

    def build_plan(self, problem: InferenceProblem, request: PlanRequest) -> ExactSamplingPlan:
        problem = problem.ground()
        reject_inexact_problem(problem, request)
        # Barren variables need no elimination plan, whatever their treewidth.
        is_ancestor = find_evidence_ancestors(problem.network, problem.is_relevant)
        evidence_problem = problem._replace(targets=concat_ints(), is_relevant=is_ancestor)
        return ExactSamplingPlan(problem, plan_ground_elimination(evidence_problem))

    def run_plan(self, plan: ExactSamplingPlan) -> PosteriorSampler:
        return PosteriorSampler(plan.problem, plan.evidence_plan)


class GibbsPlan(NamedTuple):
    """The schedule is built when the plan runs, because what-if and EM sample other variables than the targets."""

    problem: GroundProblem
    operation: Operation


class GibbsEngine:
    """Blocked Gibbs sampling, until each estimate is within the tolerance."""

    name = "Gibbs sampling"
    operations = frozenset({Operation.MARGINALS, Operation.SAMPLES, Operation.EXPECTED_COUNTS})

    def build_plan(self, problem: InferenceProblem, request: PlanRequest) -> GibbsPlan:
        return GibbsPlan(problem.ground(), request.operation)

    def run_plan(self, plan: GibbsPlan) -> GroundResult | PosteriorSampler:
        problem = plan.problem
        if plan.operation is Operation.SAMPLES:
            return PosteriorSampler(problem, evidence_plan=None)
        marginals = _run_sampler(problem)._replace(posterior_error_bound=problem.check_posterior_error_bound())
        return GroundResult(problem.grounding, marginals)


def _run_sampler(problem: GroundProblem) -> GroundMarginals:
    try:
        result = estimate_marginals(*prepare_sampler(problem, format_marginals_memory_fix()))
    except SamplingFailed as error:
        raise build_sampling_error(problem, error.failure) from None
    starts = compute_offsets(problem.network.cardinalities)
    target_indices = concat_ranges(starts[problem.targets], problem.network.cardinalities[problem.targets])
    probabilities, errors = np.zeros(starts[-1]), np.zeros(starts[-1])
    probabilities[target_indices], errors[target_indices] = result.probabilities, result.errors
    marginals = GroundMarginals(starts, probabilities, errors, None, result.world_count)
    if not problem.settings.aligns_streams or not (statistics := result.statistics):
        return marginals
    slots = np.full(starts[-1] + 1, -1)
    slots[target_indices] = np.arange(len(target_indices))
    return marginals._replace(
        get_chain_residuals=lambda indices: statistics.compute_replicate_residuals(slots[indices])
    )
