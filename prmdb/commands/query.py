"""The `query` command: the marginal posterior of each of a list of expressions."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from prmdb.compiler.grouping import Grouping
from prmdb.compiler.pruning import build_template_graph
from prmdb.compiler.query import CompiledQuery
from prmdb.compiler.targets import compile_filtered_targets, format_variable_names
from prmdb.engines.results import GroundResult, NumericSummary, SparseMarginals, format_sampling_note
from prmdb.engines.settings import EngineSettings, resolve_settings
from prmdb.engines.summaries import has_numeric_states, summarize_marginals
from prmdb.ir.domains import format_state
from prmdb.ir.graph import QueryTarget
from prmdb.options import InferenceOptions, QueryModifiers
from prmdb.output.result import Result
from prmdb.output.row_columns import RowColumns, name_row_column
from prmdb.planner.generic_queries import choose_templates_or_tabling
from prmdb.planner.planner import solve_marginals
from prmdb.planner.problem import TemplateProblem
from prmdb.session import Project, compile_query
from prmdb.skeleton.aggregate_rows import GroupRelation
lazy from prmdb.engines.totals.linear import format_interval_note
lazy from prmdb.planner.total_terms import GroundTotal, ground_linear_totals, plan_totals, summarize_instances

_SUMMARY_COLUMNS = ("mean", "sd", "lower", "upper")


class _Posterior(NamedTuple):
    """The `marginals` of the instances of `target` with `keys`, and the `method` that computed them."""

    target: QueryTarget
    keys: Any
    marginals: SparseMarginals | NumericSummary
    method: str


def run_query(
    project: Project,
    expressions: Sequence[str],
    modifiers: QueryModifiers,
    options: InferenceOptions,
    where: str | None = None,
    top: int | None = None,
    *,
    summary: bool = False,
    with_: Sequence[str] = (),
    group_by: Sequence[str] = (),
) -> Result:
    """Return the posterior of each of `expressions`, with a row for each instance and state, or one for a real.

    Args:
        where: A predicate that selects the rows of class-wide expressions.
        top: The maximum number of instances to return for each class-wide expression.
        summary: Return every numeric or boolean variable as if it were real.
        with_: Plain columns of each variable's row, to add to the result.
        group_by: Plain expressions, for each value of which an aggregate over a whole class is evaluated.
    """
    grouping = Grouping(group_by)
    with project.connect_source(options, allow_spark=True) as source:
        query = compile_query(source, project.model, modifiers)
        settings = resolve_settings(options, allow_belief_propagation=True)
        solve_by_templates = partial(
            _solve_by_templates, query, expressions, settings, where, top, summary, with_, grouping
        )
        if where or top is not None or with_ or group_by:
            return solve_by_templates()
        outcome = choose_templates_or_tabling(
            query.compiled_model, expressions, modifiers, settings, solve_by_templates
        )
        if isinstance(outcome, Result):
            return outcome
        posteriors = [_Posterior(target, [""], marginals, method) for target, marginals, method in outcome.posteriors]
        return Result(_concat_posteriors(posteriors, summary, grouping, settings), ())


def _solve_by_templates(
    query: CompiledQuery,
    expressions: Sequence[str],
    settings: EngineSettings,
    where: str | None,
    top: int | None,
    summary: bool,
    with_: Sequence[str],
    grouping: Grouping,
) -> Result:
    """Compile `expressions` to factor templates, and solve them by the planner's engine. See `run_query`."""
    targets = compile_filtered_targets(query, expressions, where, top)
    row_columns, texts = RowColumns(query, with_, targets), [target.text for target in targets]
    grouping.check_targets(query, texts)
    totals = ground_linear_totals(query, texts, grouping, where, settings) if summary else {}
    targets = [
        query.compile_target(target.text, groups=groups)
        if (groups := grouping.get_groups(query, target.text))
        else target
        for target in targets
        if target.text not in totals
    ]
    posteriors, notes = _summarize_totals(list(totals.values()), top, settings) if totals else ({}, [])
    if targets:
        graph = build_template_graph(query, targets, use_all_evidence=False)
        inference_result = solve_marginals(TemplateProblem(graph, settings))
        notes += inference_result.notes
        batched = inference_result.get_table_marginals(graph.targets) if type(inference_result) is GroundResult else {}
        for target in graph.targets:
            keys, marginals = batched.get(target.text) or inference_result.get_marginals(
                target, top if _is_class_wide(target) else None
            )
            posteriors[target.text] = _Posterior(target, keys, marginals, inference_result.method)
    columns = _concat_posteriors([posteriors[text] for text in texts], summary, grouping, settings)
    return row_columns.add_to(Result(columns, tuple(notes)))


def _is_class_wide(target: QueryTarget) -> bool:
    return bool(target.model_class) and not isinstance(target.template.relation, GroupRelation)


def _summarize_totals(
    totals: list[GroundTotal], top: int | None, settings: EngineSettings
) -> tuple[dict[str, _Posterior], list[str]]:
    """Return the posterior of each of `totals` by its text, and the notes on them."""
    summaries, estimates = summarize_instances(plan_totals(totals, False, settings), totals)
    posteriors = {}
    for total, summary in zip(totals, summaries, strict=True):
        target = total.total.instances
        summary = summary.select_top(top if _is_class_wide(target) else None)
        posteriors[target.text] = _Posterior(target, total.keys, summary, estimates.result_label)
    notes = [format_sampling_note(estimates.world_count)] if estimates.result_label == "sampled" else []
    return posteriors, notes + ([format_interval_note(estimates.interval_error)] if estimates.interval_error else [])


def _concat_posteriors(
    posteriors: list[_Posterior], summary: bool, grouping: Grouping, settings: EngineSettings
) -> dict[str, Any]:
    posteriors = [
        posterior._replace(marginals=summarize_marginals(posterior.marginals, settings.interval))
        if summary
        and isinstance(posterior.marginals, SparseMarginals)
        and has_numeric_states(posterior.marginals.states)
        else posterior
        for posterior in posteriors
    ]
    chunks = [_build_result_columns(*posterior[:3]) for posterior in posteriors]
    has_summary = summary or any("mean" in chunk for chunk in chunks)
    columns: dict[str, Any] = {
        name: np.concatenate(
            [chunk[name] if name in chunk else np.full(len(chunk["error"]), np.nan) for chunk in chunks]
        )
        for name in ("variable", "state", "probability", *(_SUMMARY_COLUMNS if has_summary else ()), "error")
    }
    columns["method"], group_keys = [], []
    for (target, keys, marginals, method), chunk in zip(posteriors, chunks, strict=True):
        columns["method"] += [method] * len(chunk["error"])
        if isinstance(target.template.relation, GroupRelation):
            group_keys += list(
                np.asarray(keys)[
                    marginals.get_instance_indices()
                    if isinstance(marginals, NumericSummary)
                    else marginals.instance_indices
                ]
            )
        elif grouping.texts:
            group_keys += [None] * len(chunk["error"])
    group_columns = {
        name_row_column(text): values.tolist() for text, values in grouping.build_columns(group_keys).items()
    }
    return {"variable": columns["variable"], **group_columns, **columns}


def _build_result_columns(
    target: QueryTarget, keys: Any, marginals: SparseMarginals | NumericSummary
) -> dict[str, Any]:
    if isinstance(marginals, NumericSummary):
        return {
            "variable": format_variable_names(target, keys)[marginals.get_instance_indices()],
            "state": np.full(len(marginals.means), None, object),
            **dict(zip((*_SUMMARY_COLUMNS, "error"), marginals, strict=False)),
        }
    labels = np.array(list(map(format_state, marginals.states.values)), object)
    return {
        "variable": format_variable_names(target, keys)[marginals.instance_indices],
        "state": labels[marginals.state_indices],
        "probability": marginals.probabilities,
        "error": marginals.errors,
    }
