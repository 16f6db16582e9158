"""The posteriors of all attributes as SQL queries to publish: over stored results, or live over the source's tables."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from prmdb.commands.log_evidence import compute_log_normalizer
from prmdb.compiler.pruning import build_template_graph
from prmdb.engines.base import Operation
from prmdb.engines.hierarchical.result import HierarchicalResult
from prmdb.engines.settings import resolve_settings
from prmdb.errors import RefusedError, format_list
from prmdb.ir.graph import QueryTarget, TemplateGraph
from prmdb.model.spec import ModelSpec
from prmdb.options import InferenceOptions, QueryModifiers
from prmdb.output.views import build_class_posterior
from prmdb.planner.planner import choose_plan, solve_ground_marginals, solve_marginals
from prmdb.planner.problem import TemplateProblem
from prmdb.session import compile_query
from prmdb.skeleton.classes import ModelClass
from prmdb.source.open_source import Source
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.option_names import format_option, quote_option
from prmdb_sql.posterior import ClassPosterior, LivePlan
from prmdb_sql.result_tables import ResultTable
lazy from prmdb.commands.factor_tables import build_factor_tables
lazy from prmdb.output.live_errors import ERRORS_CTE, LiveErrors, guard_scalar
lazy from prmdb.simulation.draw_tables import build_draw_tables


class ModelPosteriors(NamedTuple):
    """The posterior queries of every class, with the inference method and an expression for the log evidence."""

    classes: tuple[ClassPosterior, ...]
    method: str
    log_evidence: SqlExpr
    variable_count: int
    notes: tuple[str, ...]
    tables: tuple[ResultTable, ...] = ()
    live_plan: LivePlan | None = None


def compute_model_posteriors(
    source: Source,
    model: ModelSpec,
    modifiers: QueryModifiers,
    options: InferenceOptions,
    live: bool = False,
    factors: bool = False,
    draw_count: int | None = None,
) -> ModelPosteriors:
    """Return the posterior of every attribute of `model`.

    With `live`, the queries recompute it from the source's tables. With `factors` and `draw_count`, the result has
    the factor tables and that many joint draws.
    """
    query = compile_query(source, model, modifiers, live)
    targets_by_class = query.compile_all_targets()
    graph = build_template_graph(
        query, [target for targets in targets_by_class.values() for target in targets], use_all_evidence=True
    )
    settings = resolve_settings(options, allow_belief_propagation=not live)._replace(prefers_sql=True)
    problem = TemplateProblem(graph, settings)
    if live:
        return _build_live_posteriors(problem, targets_by_class)
    # The draws come from a sampler, wherever the marginals are computed.
    draw_settings = resolve_settings(replace(options, executor="auto")) if draw_count else settings
    inference_result = solve_marginals(problem)
    class_posteriors = tuple(
        build_class_posterior(model_class, targets, inference_result)
        for model_class, targets in targets_by_class.items()
    )
    log_evidence = inference_result.log_evidence
    if log_evidence is not None and modifiers.do:
        log_evidence -= compute_log_normalizer(query, problem)
    tables, factor_notes = build_factor_tables(problem) if factors else ([], [])
    if draw_count:
        tables += build_draw_tables(problem, targets_by_class, draw_count, draw_settings)
    return ModelPosteriors(
        class_posteriors,
        inference_result.method,
        build.cast(build.literal(log_evidence), "DOUBLE"),
        problem.variable_count,
        (*inference_result.notes, *_generate_missing_view_notes(graph), *factor_notes),
        tuple(tables),
    )


def _generate_missing_view_notes(graph: TemplateGraph) -> Iterator[str]:
    if class_names := [model_class.name for model_class in graph.skeleton.classes.values() if not model_class.has_rows]:
        yield (
            f"Generic instances have no keys and may be infinite, so there is no view of "
            f"{format_list(class_names)}: use {quote_option('new')}."
        )


def _build_live_posteriors(
    problem: TemplateProblem, targets_by_class: dict[ModelClass, list[QueryTarget]]
) -> ModelPosteriors:
    """Return queries that run the hierarchical plan when they are read, and raise on rows that depend on bad data."""
    plan = choose_plan(problem, Operation.MARGINALS).plan
    sql_executor, status_query = plan.sql_executor, plan.status_query
    inference_result, errors = HierarchicalResult(sql_executor, None), LiveErrors(problem.graph, sql_executor)
    posteriors = [
        errors.guard_posterior(build_class_posterior(model_class, targets, inference_result), model_class.relation)
        for model_class, targets in targets_by_class.items()
    ]
    errors_query = errors.build_errors_query()
    ctes = {name: build.prerender(cte) for name, cte in (sql_executor.ctes | {ERRORS_CTE: errors_query}).items()}
    _check_current_data(problem, build.with_ctes(ctes, build.select({}, status_query, star=True)))
    log_evidence = build.scalar_subquery(build.select({"value": build.column("log_evidence")}, status_query))
    return ModelPosteriors(
        tuple(posterior._replace(query=build.prerender(posterior.query)) for posterior in posteriors),
        "exact",
        guard_scalar(log_evidence),
        problem.variable_count,
        notes=(),
        live_plan=LivePlan(ctes, sql_executor.constant_cte_names),
    )


def _check_current_data(problem: TemplateProblem, status_query: SqlExpr) -> None:
    """Raise if the live views would fail on the current data. Ground inference identifies the cause."""
    ((log_evidence, plan_error),) = problem.graph.skeleton.database.fetch_rows(status_query)
    if plan_error or not np.isfinite(log_evidence):
        solve_ground_marginals(problem.ground())
        reason = f"{plan_error}, for states of its parents that future rows could produce"
        raise RefusedError(
            format_option("live"), reason, "give it a distribution for every state of its parents, NULL too"
        )
