"""The hierarchical engine: variable elimination a class at a time, as SQL in the database that holds the tables."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

from prmdb.engines.base import NotPreferred, Operation, PlanRequest, Unsupported
from prmdb.engines.hierarchical.executor import HierarchicalExecutor
from prmdb.engines.hierarchical.factors import HierarchicalFactors
from prmdb.engines.hierarchical.plan import RelationStage, build_hierarchical_plan
from prmdb.engines.hierarchical.result import HierarchicalResult
from prmdb.engines.problem import InferenceProblem
from prmdb.engines.settings import EngineSettings
from prmdb.ir.graph import TemplateGraph
from prmdb.skeleton.rows import Relation
from prmdb.tuning import get_tuning
from prmdb_sql.build import SqlExpr

# From this many variables on, ground elimination in SQL takes more statements than a hierarchical plan.
_MIN_VARIABLES_FOR_INFER = 5000
# Up to this many cells in all its buckets, a plan compiles in under a second.
_MAX_NARROW_PLAN_CELLS = 200


@runtime_checkable
class RelationalProblem(Protocol):
    """An inference problem that is still stated over templates and tables."""

    graph: TemplateGraph

    def check_data(self) -> None:
        """Run the data checks, unless they have run."""

    def is_small(self) -> bool:
        """Return whether grounding the problem is faster than compiling SQL for it, and fits in memory."""

    @property
    def variable_count(self) -> int: ...

    def build_row_filters(self, stages: Sequence[RelationStage]) -> Mapping[Relation, SqlExpr]:
        """Return the predicates that select the rows connected to the targets."""


class HierarchicalPlan(NamedTuple):
    """The stages of a hierarchical plan.

    Attributes:
        sql_executor: Stores each step in a temporary table, or keeps it as a CTE if the plan is for live views.
        status_query: For live views, the one-row query with the log evidence and any error. Otherwise None.
    """

    settings: EngineSettings
    sql_executor: HierarchicalExecutor
    status_query: SqlExpr | None


def _count_bucket_cells(stages: Sequence[RelationStage], factors: HierarchicalFactors) -> int:
    scopes = (
        (step.template, *(variable.template for variable in step.message.variables))
        for stage in stages
        for step in stage.eliminations
    )
    return sum(math.prod(len(factors.domains[template].values) for template in scope) for scope in scopes)


class HierarchicalEngine:
    """Exact inference on a model whose references form a hierarchy, without grounding it."""

    name = "hierarchical SQL"
    operations = frozenset({Operation.MARGINALS, Operation.EVIDENCE_CHECK})

    def build_plan(self, problem: InferenceProblem, request: PlanRequest) -> HierarchicalPlan:
        if not isinstance(problem, RelationalProblem):
            raise Unsupported("the problem is already ground")
        if real_template := problem.graph.find_real_template():
            raise Unsupported(f"{real_template} is real-valued")
        is_optional = not request.is_required and problem.is_small()
        slower_reason = f"grounding is faster below {get_tuning().min_variables_for_sql:,} variables"
        if is_optional and not (problem.settings.prefers_sql and problem.variable_count >= _MIN_VARIABLES_FOR_INFER):
            raise NotPreferred(slower_reason)
        if not problem.graph.skeleton.source.is_remote:
            problem.check_data()
        stages, is_live = build_hierarchical_plan(problem.graph), problem.graph.skeleton.live
        # The checks are expensive on Spark, so there they run only if the plan exists.
        problem.check_data()
        factors = HierarchicalFactors(problem.graph)
        if is_optional and _count_bucket_cells(stages, factors) > _MAX_NARROW_PLAN_CELLS:
            raise NotPreferred(slower_reason)
        sql_executor = HierarchicalExecutor(stages, factors, problem.build_row_filters(stages), materialize=not is_live)
        return HierarchicalPlan(
            problem.settings, sql_executor, sql_executor.run_forward(lambda _: None) if is_live else None
        )

    def run_plan(self, plan: HierarchicalPlan) -> HierarchicalResult:
        """Run the forward pass. Raise `Unsupported` if it fails, because only ground inference can name the rows."""
        log_evidence = plan.sql_executor.compute_log_evidence(partial(plan.settings.progress, "eliminating"))
        return HierarchicalResult(plan.sql_executor, log_evidence)
