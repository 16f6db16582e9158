"""The `anomalies` command: each observation of an attribute against its prediction from all the other evidence."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from prmdb.arrays import IntArray
from prmdb.compiler.query import CompiledQuery
from prmdb.engines.settings import EngineSettings, resolve_settings
from prmdb.errors import QuestionError
from prmdb.ir.domain_types import build_observed_state
from prmdb.ir.graph import QueryTarget
from prmdb.options import InferenceOptions, QueryModifiers
from prmdb.output.result import Result
from prmdb.planner.planner import (
    can_eliminate_exactly,
    can_eliminate_or_sample_in_numpy,
    choose_real_strategy,
    get_discrete_settings,
    is_exact_required,
    is_sampling_required,
)
from prmdb.planner.problem import TemplateProblem
from prmdb.prediction.cavities import record_cavities
from prmdb.prediction.instances import (
    compile_instance_columns,
    fetch_columns,
    merge_columns,
    resolve_attribute,
    restrict_target,
)
from prmdb.prediction.observed_rows import ObservedRows
from prmdb.prediction.reweighting import record_reweighted
from prmdb.prediction.separate_runs import record_separate_runs
from prmdb.prediction.surprises import SurpriseTable
from prmdb.session import Project, compile_query
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.row_ids import ROW_ID_COLUMN, join_on_row_id
lazy from prmdb.explain.continuous import predictive
lazy from prmdb.ground.continuous.network import UnsupportedModelError

_COLUMNS = ("observed", "expected", "probability", "p_value", "error", "method")
# Up to this many separate runs cost no more than importance sampling.
_MAX_SEPARATE_RUNS = 2


def run_anomalies(
    project: Project,
    attribute: str,
    modifiers: QueryModifiers,
    options: InferenceOptions,
    *,
    where: str | None = None,
    top: int | None = None,
    with_: Sequence[str] = (),
) -> Result:
    """Return a row for each instance on which `attribute` is observed, most surprising first.

    Args:
        where: A predicate that selects the rows to assess. The others remain evidence.
        top: The number of rows to return.
        with_: Plain columns of each row, to add to the result.
    """
    settings = resolve_settings(options)
    with project.connect_source(options) as source:
        query = compile_query(source, project.model, modifiers)
        target = _resolve_observed_target(query, attribute, where, top)
        instance_columns, template = compile_instance_columns(query, target, with_, _COLUMNS), target.template
        observed = template.observed_value if template.is_real else build_observed_state(query.skeleton, template)
        assert observed
        expressions = [*instance_columns.values(), observed]
        rows = ObservedRows(query, target, expressions)
        table = _compute_surprises(rows, settings)
        order = _rank_observations(table)[:top]
        *instance_values, observed_values = _fetch_ranked_columns(rows, order, expressions)
    expected = table.expected[order]
    values = (
        observed_values,
        expected.astype(float) if rows.graph.targets[0].template.is_real else expected.tolist(),
        *(column[order] for column in (table.probabilities, table.p_values, table.errors)),
        methods := table.methods[order].tolist(),
    )
    columns = merge_columns(
        dict(zip(instance_columns, instance_values, strict=True)), dict(zip(_COLUMNS, values, strict=True))
    )
    notes = [] if rows.count else [f"{template} is observed on no row."]
    if "sampled" in methods:
        notes.append("Where sampled, each error is half the width of a 95% interval.")
    if "approximate" in methods:
        notes.append("Where approximate, the Gaussian at the mode stands for the posterior, with an unknown error.")
    return Result(columns, tuple(notes))


def _resolve_observed_target(query: CompiledQuery, attribute: str, where: str | None, top: int | None) -> QueryTarget:
    """Return the target on the rows on which `attribute` is observed and has a distribution."""
    target = resolve_attribute(query, "anomalies", attribute, where, top)._replace(top=None)
    template, location = target.template, f"anomalies {attribute}"
    if template.observed_value is None:
        fix = "name an attribute that has a column or `observed`, or use predict"
        raise QuestionError(location, f"{template} is never observed", fix)
    target = restrict_target(target, build.not_(build.is_null(template.observed_value)))
    if template.must_be_observed:
        target = restrict_target(target, build.not_(build.is_true(template.must_be_observed)))
        assert target.row_filter
        if not query.skeleton.has_row(template.relation, target.row_filter):
            problem = f"{template} has no distribution to compare its observations with"
            raise QuestionError(location, problem, f"add a `p` at {template.location}")
    return target


def _compute_surprises(rows: ObservedRows, settings: EngineSettings) -> SurpriseTable:
    """Try the methods in order of cost. Each records the observations that it can answer."""
    table = SurpriseTable(rows)
    if not rows.count:
        return table
    if rows.graph.has_reals:
        with suppress(UnsupportedModelError):
            _record_continuous(rows, table, settings)
    # A row with a frequency stands for several observations, which only a separate run retracts together.
    elif not rows.template.frequency:
        _record_discrete(rows, table, settings)
    if len(table.get_pending()):
        record_separate_runs(rows, table, settings)
    return table


def _should_reweight(rows: ObservedRows, table: SurpriseTable, settings: EngineSettings) -> bool:
    if is_exact_required(settings) or len(pending := table.get_pending()) <= _MAX_SEPARATE_RUNS:
        return False
    return int(np.bincount(rows.component_labels[pending]).max()) > _MAX_SEPARATE_RUNS


def _record_discrete(rows: ObservedRows, table: SurpriseTable, settings: EngineSettings) -> None:
    if rows.query.skeleton.model.find_real_attribute():
        settings = get_discrete_settings(settings)
    # The Laplace approximation of a model with no real is left to a separate run, which rejects it.
    if can_eliminate_exactly(settings):
        record_cavities(rows, table, settings)
    if can_eliminate_or_sample_in_numpy(settings) and _should_reweight(rows, table, settings):
        record_reweighted(rows, table, settings)


def _record_continuous(rows: ObservedRows, table: SurpriseTable, settings: EngineSettings) -> None:
    if not can_eliminate_or_sample_in_numpy(get_discrete_settings(settings)):
        return
    network = TemplateProblem(rows.graph, settings, is_checked=True).ground_continuous()
    block = network.blocks[rows.template]
    variables = block.offset + rows.row_ids

    def record_predictives(parts: list[predictive.Predictives], method: str) -> None:
        for part_variables, statistics, errors in parts:
            batch = np.searchsorted(variables, part_variables)
            if block.states:
                table.record_matrix(batch, block.states, statistics.T, errors.T, method)
            else:
                table.record_tails(batch, statistics[0], statistics[1:], errors[1:], method)

    record_predictives(predictive.compute_exact_predictives(network, variables), "exact")
    if len(pending := variables[table.get_pending()]) and not is_sampling_required(settings):
        record_predictives(predictive.compute_normal_predictives(network, pending, settings), "exact")
    if _should_reweight(rows, table, settings):
        parts = predictive.estimate_predictives(network, variables[table.get_pending()], settings)
        record_predictives(parts, "approximate" if choose_real_strategy(settings) == "laplace" else "sampled")


def _rank_observations(table: SurpriseTable) -> IntArray:
    """Return the observations by ascending p-value and probability. Those that tie up to rounding are in key order."""
    with np.errstate(divide="ignore"):
        return np.lexsort(np.log([np.nan_to_num(table.probabilities), table.p_values]).round(9))


def _fetch_ranked_columns(rows: ObservedRows, order: IntArray, expressions: list[SqlExpr]) -> list[Any]:
    """Return the values of `expressions` on the observations `order`."""
    row_table = rows.row_table
    ranks = row_table.database.register_arrays({ROW_ID_COLUMN: rows.row_ids[order], "rank": np.arange(len(order))})
    select = row_table.build_select(
        {f"result{index}": row_table.get_column(expression) for index, expression in enumerate(expressions)},
        joins=[join_on_row_id(ranks, "ranks")],
        order_by=[build.column("rank", "ranks")],
    )
    return fetch_columns(row_table.database, select)[1:]
