"""The `predict` command: the posterior of an attribute on each instance on which it is unknown."""

from collections.abc import Mapping, Sequence
from typing import Any

from prmdb.arrays import IntArray
from prmdb.compiler.pruning import build_template_graph
from prmdb.engines.settings import resolve_settings
from prmdb.errors import QuestionError, suggest_name, translate_sql_errors
from prmdb.ground.row_tables import RowTable
from prmdb.ir.domains import format_state
from prmdb.ir.graph import QueryTarget
from prmdb.options import InferenceOptions, QueryModifiers
from prmdb.output.result import Result
from prmdb.output.views import build_class_posterior
from prmdb.planner.planner import solve_marginals
from prmdb.planner.problem import TemplateProblem
from prmdb.prediction.instances import (
    compile_instance_columns,
    fetch_columns,
    merge_columns,
    resolve_attribute,
    restrict_target,
)
from prmdb.session import Project, compile_query
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.option_names import format_option, quote_option
from prmdb_sql.posterior import AttributePosterior, ClassPosterior, DenseColumns, SparseColumns, SummaryColumns
from prmdb_sql.row_ids import build_row_id
from prmdb_sql.views import build_class_columns, get_reported_method
lazy from prmdb.prediction.reasons import build_reason_columns, check_reasons


def run_predict(
    project: Project,
    attribute: str,
    modifiers: QueryModifiers,
    options: InferenceOptions,
    *,
    where: str | None = None,
    top: int | None = None,
    states: Sequence[str] = (),
    reasons: int | None = None,
    with_: Sequence[str] = (),
) -> Result:
    """Return a row for each instance on which `attribute` is unknown, with the columns of the class's view.

    Args:
        where: A predicate that selects the rows.
        top: The number of rows to return: those of highest mean, or of highest probability of `states`.
        states: The states whose total probability is added as a column, and orders the rows.
        reasons: The number of terms of the attribute's regression to list for each row.
        with_: Plain columns of each row, to add to the result.
    """
    settings = resolve_settings(options, allow_belief_propagation=True)
    with project.connect_source(options) as source:
        query = compile_query(source, project.model, modifiers)
        target = resolve_attribute(query, "predict", attribute, where, top)
        template, model_class = target.template, target.model_class
        assert model_class
        # Invalid options are reported before the inference, where that is possible.
        if template.declared_states or template.is_real:
            _check_states(target, states, list(map(format_state, template.declared_states or ())))
        if reasons is not None:
            check_reasons(query, template, reasons, states)
        compile_instance_columns(query, target, with_)
        target = restrict_target(target, template.observed_value and build.is_null(template.observed_value))
        # A computed attribute with no column is unknown only where its posterior turns out to be uncertain.
        is_computed = not (template.cpd.is_random or template.observed_value)
        # An engine applies the tolerance to the rows of highest mean, which may not be those that are returned.
        target = target._replace(text=template.name, top=None if is_computed or states else top)
        graph = build_template_graph(query, [target], use_all_evidence=False)
        inference_result = solve_marginals(TemplateProblem(graph, settings))
        posterior = build_class_posterior(model_class, graph.targets, inference_result)
        (marginal,) = posterior.attributes
        labels = [label for label in marginal.labels if label is not None]
        _check_states(target, states, ["false", "true"] if marginal.sql_type == "BOOLEAN" else labels)
        # The view of a computed boolean or text has only its most probable state, which is not enough of a prediction.
        listed = marginal._replace(is_declared=marginal.is_declared or not marginal.is_numeric)
        values = build_class_columns(posterior._replace(keys={}, attributes=(listed,)))[0]
        score, error = _build_score(posterior), _build_error(marginal)
        if states:
            score, error = _build_state_total(marginal, states)
        statistics = {"probability": score} if states else {}
        statistics["error"] = build.cast(
            build.literal(None) if inference_result.method == "approximate" else error, "DOUBLE"
        )
        instance_columns = compile_instance_columns(query, target, with_, [*values, *statistics, "method"])
        rows, instance_values, result_values = _fetch_rows(
            source.database,
            target,
            posterior,
            instance_columns,
            merge_columns(values, statistics),
            _build_uncertainty_test(marginal) if is_computed else None,
            score if top or states else None,
            top,
        )
        reason_columns, reason_notes = (
            build_reason_columns(query, template, rows, reasons, states, result_values[template.name], settings)
            if reasons
            else ({}, [])
        )
    methods = [get_reported_method([marginal], inference_result.method)] * len(rows)
    columns = merge_columns(instance_values, result_values, {"method": methods}, reason_columns)
    fix = quote_option("forget") if is_computed else format_option("forget", attribute)
    notes = () if len(rows) else (f"{template} is unknown on no row. With {fix}, observations count as unknown.",)
    return Result(columns, (*inference_result.notes, *reason_notes, *notes))


def _fetch_rows(
    database: Database,
    target: QueryTarget,
    posterior: ClassPosterior,
    instance_columns: Mapping[str, SqlExpr],
    result_columns: Mapping[str, SqlExpr],
    condition: SqlExpr | None,
    score: SqlExpr | None,
    top: int | None,
) -> tuple[IntArray, dict[str, Any], dict[str, Any]]:
    """Return the row ids, `instance_columns` and `result_columns` of the `top` rows of `posterior` by `score`.

    `result_columns`, `condition` and `score` read the columns of `posterior.query`. Ties are in key order.
    """
    with translate_sql_errors(format_option("with_"), "correct the expression", QuestionError):
        row_table = RowTable(database, target.template.relation, instance_columns.values(), None)
    keys = [build.column(name, "t") for name in posterior.keys.values()]
    expressions = [*map(row_table.get_column, instance_columns.values()), *result_columns.values()]
    row_id = build_row_id()
    select = row_table.build_select(
        {f"result{index}": expression for index, expression in enumerate(expressions)},
        joins=[build.join(posterior.query, "t", build.all_of(map(build.equal, keys, row_table.keys, strict=True)))],
        where=condition,
        order_by=[build.template("-round($x, 12)", x=score), row_id] if score else [row_id],
        limit=top and int(top),
    )
    rows, *arrays = fetch_columns(database, select)
    instance_values = dict(zip(instance_columns, arrays, strict=False))
    return rows, instance_values, dict(zip(result_columns, arrays[len(instance_columns) :], strict=True))


def _check_states(target: QueryTarget, states: Sequence[str], labels: Sequence[str]) -> None:
    """Raise `QuestionError` unless each of `states` is among the `labels` of the states of `target`."""
    for state in states:
        if not labels:
            fix = f"leave it out, and rank by the mean with {quote_option('top')}"
            raise QuestionError(format_option("state", state), f"{target.template} declares no states", fix)
        if state not in labels:
            problem = f"{state} is not a state of {target.template}"
            raise QuestionError(format_option("state", state), problem, suggest_name(state, labels))


def _build_state_total(marginal: AttributePosterior, labels: Sequence[str]) -> tuple[SqlExpr, SqlExpr]:
    """Build the total probability of the states `labels`, and a bound on its error."""
    assert isinstance(marginal.columns, DenseColumns)
    probability, error = (
        build.sum_of(build.column(name) for name, label in zip(names, marginal.labels, strict=False) if label in labels)
        for names in marginal.columns
    )
    return build.cast(build.call("least", probability, build.literal(1)), "DOUBLE"), error


def _build_score(posterior: ClassPosterior) -> SqlExpr:
    """Build the posterior mean by which `query` ranks, in which a state that is no number counts as its index."""
    (marginal,) = posterior.attributes
    if not marginal.is_numeric:
        if isinstance(marginal.columns, SparseColumns):
            return build.call("list_max", build.column(marginal.columns.probabilities))
        indices = tuple(None if label is None else str(index) for index, label in enumerate(marginal.labels))
        marginal = marginal._replace(labels=indices, is_numeric=True, is_declared=False)
    return build_class_columns(posterior._replace(keys={}, attributes=(marginal,)))[0][f"{marginal.name}_mean"]


def _build_error(marginal: AttributePosterior) -> SqlExpr:
    """Build the error of a real's mean, or else the largest error of any state's probability."""
    columns = marginal.columns
    if not columns.errors:
        return build.literal(0)
    if isinstance(columns, DenseColumns):
        return build.call("greatest", *map(build.column, columns.errors))
    errors = build.column(columns.errors)
    return build.call("list_max", errors) if isinstance(columns, SparseColumns) else errors


def _build_uncertainty_test(marginal: AttributePosterior) -> SqlExpr:
    """Build the predicate of the rows on which the evidence does not determine a computed attribute."""
    columns = marginal.columns
    if isinstance(columns, SummaryColumns):
        return build.template("$sd > 0", sd=build.column(columns.sd))
    probabilities = (
        build.array(map(build.column, columns.probabilities))
        if isinstance(columns, DenseColumns)
        else build.column(columns.probabilities)
    )
    text = "len(list_filter($probabilities, lambda p: p > 0)) > 1 OR $error > 0"
    return build.template(text, probabilities=probabilities, error=_build_error(marginal))
