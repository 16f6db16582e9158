"""The choice between DuckDB and NumPy for a plan of ground elimination, by estimated time and memory."""

from prmdb.budget import MIN_DATABASE_BYTES, format_shortage
from prmdb.engines.base import PlanRequest, Unsupported
from prmdb.engines.elimination.engine import GroundEliminationPlan
from prmdb.engines.elimination.sql.cost import estimate_seconds
from prmdb.errors import RefusedError
from prmdb.tuning import get_tuning
from prmdb_sql.option_names import format_option


def assign_executor(plan: GroundEliminationPlan, executor: str, request: PlanRequest) -> GroundEliminationPlan:
    """Return `plan` with its executor, and the reason for it. `executor` is the user's option.

    Raises:
        Unsupported: Under `auto`, if the plan exceeds the memory limit, and spilling is impossible or slow.
    """
    (factor_graph, order, cost, *_), settings, tuning = plan.costed_order, plan.problem.settings, get_tuning()
    if executor != "auto":
        return plan.with_executor(executor == "duckdb", f"{format_option('executor', executor)} is given")
    if cost.memory_bytes > settings.available_bytes:
        seconds = estimate_seconds(order, factor_graph).sql
        shortage = format_shortage(cost.memory_bytes, settings.available_bytes)
        if settings.available_bytes < MIN_DATABASE_BYTES:
            problem = f"it needs {shortage}, which is too little for DuckDB to spill"
            fix = f"use {format_option('method', 'sample')}, or raise {format_option('memory_limit')}"
            raise Unsupported(problem, RefusedError("exact inference", problem, fix))
        if seconds > tuning.max_spilled_elimination_seconds and not request.is_required:
            problem = f"it needs {shortage}; spilling it would take DuckDB about {seconds:,.0f} s"
            fix = (
                f"use {format_option('method', 'sample')} or {format_option('executor', 'duckdb')}, "
                f"or raise {format_option('memory_limit')}"
            )
            raise Unsupported(problem, RefusedError("exact inference", problem, fix))
        return plan.with_executor(is_sql=True, reason="the tables exceed the memory limit")
    if not settings.prefers_sql or plan.problem.grounding.row_tables.database.is_distributed:
        return plan.with_executor(is_sql=False, reason="NumPy is faster, and the tables fit in memory")
    seconds_by_executor, max_delay = estimate_seconds(order, factor_graph), tuning.max_infer_sql_delay_seconds
    if (delay := seconds_by_executor.sql - seconds_by_executor.numpy) > max_delay:
        return plan.with_executor(is_sql=False, reason=f"it would take about {delay:,.1f} s longer")
    return plan.with_executor(is_sql=True, reason=f"it would save less than {max_delay:g} s")
