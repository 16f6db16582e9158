"""The loopy belief propagation engine: approximate marginals whose error is unknown."""

from functools import partial

from prmdb.engines.base import Operation, PlanRequest
from prmdb.engines.problem import GroundProblem, InferenceProblem
from prmdb.engines.results import GroundMarginals, GroundResult
from prmdb.errors import ToleranceError
from prmdb_sql.option_names import format_option
lazy from prmdb.engines.belief_propagation.schedule import MAX_SWEEPS, BeliefPropagation, ConvergenceError


class BeliefPropagationEngine:
    """Passes messages on the factor graph until they converge. Its plan is the ground problem itself."""

    name = "belief propagation"
    operations = frozenset({Operation.MARGINALS})

    def build_plan(self, problem: InferenceProblem, request: PlanRequest) -> GroundProblem:
        return problem.ground()

    def run_plan(self, plan: GroundProblem) -> GroundResult:
        marginals = _run_belief_propagation(plan)
        return GroundResult(
            plan.grounding, marginals._replace(posterior_error_bound=plan.check_posterior_error_bound())
        )


def _run_belief_propagation(problem: GroundProblem) -> GroundMarginals:
    settings, tolerance = problem.settings, problem.settings.bound_tolerance
    propagation = BeliefPropagation(
        problem.build_factor_graph(), settings.available_bytes, partial(settings.progress, "passing messages")
    )
    try:
        result = propagation.compute_beliefs(tolerance, settings.get_stage_seconds())
    except ConvergenceError as error:
        is_timeout = error.sweeps < MAX_SWEEPS
        limit = f"{settings.max_seconds:g} seconds" if is_timeout else f"{error.sweeps:,} sweeps"
        reason = (
            f"it did not converge in {limit}: the messages at "
            f"{problem.grounding.format_variable_name(error.variable)} "
            f"still change by {error.change:.2g}, and the tolerance is {tolerance:g}"
        )
        fix = f"raise {format_option('max_seconds')}" if is_timeout else "soften the most extreme probabilities"
        raise ToleranceError(
            "belief propagation", reason, f"leave out {format_option('method', 'bp')}, or {fix}"
        ) from None
    return GroundMarginals(propagation.graph.state_offsets, result.probabilities, None, None, sweep_count=result.sweeps)
