"""The engine for problems with real-valued variables: exact, sampled, or by the Laplace approximation."""

from typing import Any, Protocol, runtime_checkable

from prmdb.arrays import concat_ints
from prmdb.engines.base import NotPreferred, Operation, PlanRequest, Unsupported
from prmdb.engines.problem import InferenceProblem
from prmdb.errors import RefusedError
from prmdb.ir.graph import TemplateGraph
lazy from prmdb.engines.continuous.checks import check_failures, check_given_counts
lazy from prmdb.engines.continuous.plan import ContinuousPlan, compute_marginals, has_costly_variances
lazy from prmdb.engines.continuous.strategies import Strategy, create_posterior, plan_posterior
lazy from prmdb.engines.continuous.worlds import ContinuousSampler
lazy from prmdb.ground.continuous.network import ContinuousNetwork, UnsupportedModelError
lazy from prmdb.ground.continuous.relevance import HiddenDiscreteError


@runtime_checkable
class ContinuousProblem(Protocol):
    """An inference problem over templates, some of which are real-valued."""

    graph: TemplateGraph

    def ground_continuous(self) -> ContinuousNetwork:
        """Check the data, and return the ground network, which is built once."""


class ContinuousEngine:
    """Inference on reals, and on the discrete variables that are linked to them."""

    operations = frozenset({Operation.MARGINALS, Operation.SAMPLES, Operation.EVIDENCE_CHECK})

    def __init__(self, name: str, strategy: Strategy) -> None:
        self.name, self.strategy = name, strategy

    def build_plan(self, problem: InferenceProblem, request: PlanRequest) -> ContinuousPlan | None:
        if not isinstance(problem, ContinuousProblem):
            raise Unsupported("the problem has no real-valued variable")
        graph = problem.graph
        try:
            network = problem.ground_continuous()
            targets = concat_ints(*map(network.get_target_variables, graph.targets))
            posterior = create_posterior(
                network, targets, problem.settings, self.strategy, use_all_evidence=graph.use_all_evidence
            )
        except UnsupportedModelError as error:
            if isinstance(error, HiddenDiscreteError) and request.operation is Operation.EVIDENCE_CHECK:
                return None
            raise Unsupported(error.problem, RefusedError(error.place, error.problem, error.fix)) from None
        may_sample = request.operation is Operation.MARGINALS and not request.require_exact
        if request.has_alternative and may_sample and has_costly_variances(posterior):
            raise NotPreferred("the Cholesky factor is costly, and the plan in the database estimates sds faster")
        return plan_posterior(
            posterior,
            self.strategy,
            graph.targets,
            request.operation,
            use_all_evidence=graph.use_all_evidence,
            require_exact=request.require_exact,
        )

    def run_plan(self, plan: ContinuousPlan | None) -> Any:
        if plan is None:
            return None
        check_given_counts(plan.posterior, self.strategy)
        if plan.operation is Operation.EVIDENCE_CHECK:
            return None
        check_failures(plan.posterior, self.strategy)
        return (
            ContinuousSampler(plan.posterior, plan.targets)
            if plan.operation is Operation.SAMPLES
            else compute_marginals(plan)
        )
