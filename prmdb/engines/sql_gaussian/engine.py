"""The engine for reals whose observations do not fit in memory, or are in Spark."""

from typing import Protocol, runtime_checkable

from prmdb.engines.base import NotPreferred, Operation, PlanRequest, Unsupported
from prmdb.engines.problem import InferenceProblem
from prmdb.ir.graph import TemplateGraph
lazy from prmdb.engines.sql_gaussian.plan import SqlGaussianPlan, build_plan, run_plan
lazy from prmdb.engines.sql_gaussian.result import SqlGaussianResult


@runtime_checkable
class StoredProblem(Protocol):
    """An inference problem over templates, whose rows are in a database."""

    graph: TemplateGraph
    is_remote: bool
    may_fetch_rows: bool
    has_given_network: bool

    def check_data(self) -> None:
        """Run the data checks, unless they have run."""


class SqlGaussianEngine:
    """The Gaussian at the mode, by joins and GROUP BY. Unless `use_laplace`, it must be the posterior itself."""

    operations = frozenset({Operation.MARGINALS, Operation.EVIDENCE_CHECK})

    def __init__(self, name: str, use_laplace: bool) -> None:
        self.name, self.use_laplace = name, use_laplace

    def build_plan(self, problem: InferenceProblem, request: PlanRequest) -> SqlGaussianPlan:
        if not isinstance(problem, StoredProblem) or problem.has_given_network or not problem.may_fetch_rows:
            raise Unsupported("this command computes real-valued attributes only in NumPy")
        if not (request.is_required or problem.is_remote):
            raise NotPreferred("NumPy is faster, if the rows fit in memory")
        problem.check_data()
        return build_plan(problem.graph, problem.settings, request, self.use_laplace)

    def run_plan(self, plan: SqlGaussianPlan) -> SqlGaussianResult | None:
        return run_plan(plan)
