"""The engine that gives the discrete engines the part of a problem that is independent of its reals."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

from prmdb.engines.base import Operation, PlanRequest, Unsupported
from prmdb.engines.problem import InferenceProblem
from prmdb.engines.results import InferenceResult, NumericSummary, SparseMarginals
from prmdb.ir.graph import QueryTarget, TemplateGraph
from prmdb.ir.partition import split_discrete_part

# The label of a result is that of its least exact part.
_METHODS = ("exact", "bounded", "sampled", "approximate")


@runtime_checkable
class DivisibleProblem(Protocol):
    graph: TemplateGraph
    is_part: bool

    def restrict(self, graph: TemplateGraph) -> InferenceProblem:
        """Return the problem for `graph`, a part of this one's that cannot be divided further."""


class PartitionedPlan(NamedTuple):
    """The graph of each part of a problem, and the planner's choice for it."""

    operation: Operation
    graphs: tuple[TemplateGraph, ...]
    choices: tuple[Any, ...]


class PartitionedResult:
    """The `results` for `graphs`, each of which has some of the targets."""

    def __init__(self, graphs: tuple[TemplateGraph, ...], results: list[InferenceResult]) -> None:
        self._results = {
            target.template: result for graph, result in zip(graphs, results, strict=True) for target in graph.targets
        }
        self.method = max((result.method for result in self._results.values()), key=_METHODS.index)
        self.notes = tuple(dict.fromkeys(note for result in results for note in result.notes))
        terms = [result.log_evidence for result in results if result.log_evidence is not None]
        evidence = [template for graph in graphs for template in graph.templates if template.observed_value]
        is_additive = len(terms) == len(results) and len(set(evidence)) == len(evidence)
        self.log_evidence = sum(terms) if is_additive else None

    def get_part(self, target: QueryTarget) -> InferenceResult:
        return self._results[target.template]

    def get_marginals(self, target: QueryTarget, top: int | None) -> tuple[Any, SparseMarginals | NumericSummary]:
        return self.get_part(target).get_marginals(target, top)


class PartitionEngine:
    """Plans and runs each part through the planner's own `choose_plan` and `run_plan`."""

    name = "independent parts"
    operations = frozenset({Operation.MARGINALS, Operation.EVIDENCE_CHECK})

    def __init__(
        self, choose_plan: Callable[[InferenceProblem, Operation], Any], run_plan: Callable[[Any], Any]
    ) -> None:
        self._choose_plan, self._run_plan = choose_plan, run_plan

    def build_plan(self, problem: InferenceProblem, request: PlanRequest) -> PartitionedPlan:
        if (
            not isinstance(problem, DivisibleProblem)
            or problem.is_part
            or not (graphs := split_discrete_part(problem.graph))
        ):
            raise Unsupported("no discrete part is independent of the reals")
        choices = tuple(self._choose_plan(problem.restrict(graph), request.operation) for graph in graphs)
        return PartitionedPlan(request.operation, graphs, choices)

    def run_plan(self, plan: PartitionedPlan) -> PartitionedResult | None:
        results = list(map(self._run_plan, plan.choices))
        return PartitionedResult(plan.graphs, results) if plan.operation is Operation.MARGINALS else None
