"""The posteriors of a report, in a columnar form that keeps a large class compact and fast to search."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import FloatArray, IntArray
from prmdb.compiler.pruning import build_template_graph
from prmdb.compiler.query import CompiledQuery
from prmdb.compiler.targets import compile_filtered_targets
from prmdb.engines.results import NumericSummary, SparseMarginals
from prmdb.engines.settings import resolve_settings
from prmdb.errors import RefusedError
from prmdb.ir.domains import format_state
from prmdb.ir.graph import QueryTarget
from prmdb.model.quoting import quote_name
from prmdb.options import InferenceOptions, QueryModifiers
from prmdb.planner.planner import solve_marginals
from prmdb.planner.problem import TemplateProblem
from prmdb.report.row_labels import fetch_row_labels
from prmdb.session import Project, compile_query
from prmdb.skeleton.classes import ModelClass
from prmdb.skeleton.rows import count_rows
from prmdb_sql import build
from prmdb_sql.database import Database
from prmdb_sql.option_names import quote_option
from prmdb_sql.types import is_numeric
lazy from prmdb.report.timelines import find_timeline

MAX_PROBABILITIES = 10_000_000
_MILLION = 1_000_000


class ReportPosteriors(NamedTuple):
    """The posteriors for the page. `variables` is the number of variables shown.

    `tables` has a table for each class, and a single-row table for the expressions that belong to no class.
    """

    tables: list[dict[str, Any]]
    variables: int
    method: str
    notes: tuple[str, ...]


def compute_report_posteriors(
    project: Project,
    expressions: Sequence[str],
    where: str | None,
    top: int | None,
    modifiers: QueryModifiers,
    options: InferenceOptions,
) -> ReportPosteriors:
    """Compute the posteriors of `expressions`, or of every attribute if `expressions` is empty."""
    with project.connect_source(options) as source:
        compiled_query = compile_query(source, project.model, modifiers)
        targets = (
            compile_filtered_targets(compiled_query, expressions, where, top)
            if expressions
            else list(_iter_all_targets(compiled_query))
        )
        _check_estimated_size(source.database, targets, top)
        graph = build_template_graph(compiled_query, targets, use_all_evidence=not expressions)
        result = solve_marginals(TemplateProblem(graph, resolve_settings(options, allow_belief_propagation=True)))
        tables: list[dict[str, Any]] = []
        variable_count = probability_count = 0
        for target in targets:
            keys, marginals = result.get_marginals(target, top if target.model_class else None)
            if isinstance(marginals, NumericSummary):
                instance_indices = marginals.get_instance_indices()
                _check_size(probability_count := probability_count + len(instance_indices))
                record = _build_summary_record(_get_display_name(target), marginals, options.interval)
            else:
                marginals = _drop_impossible_states(marginals)
                _check_size(probability_count := probability_count + len(marginals.state_indices))
                instance_offsets = np.flatnonzero(np.diff(marginals.instance_indices, prepend=-1))
                instance_indices = marginals.instance_indices[instance_offsets]
                record = _build_attribute_record(_get_display_name(target), marginals, instance_offsets)
            variable_count += len(instance_indices)
            instance_keys = np.asarray(keys, object)[instance_indices].tolist()
            table = _get_or_add_table(tables, source.database, target.model_class, instance_keys)
            table["attributes"].append(record)
            if target.model_class and (where or top):
                relation, membership = target.model_class.relation, target.model_class.build_membership()
                table["classRowCount"] = count_rows(source.database, {relation: membership})[relation]
            # The rows of a ranking are not consecutive in time.
            if (
                target.model_class
                and not top
                and "timeline" not in table
                and record.get("lowers") != record.get("uppers")
            ):
                table["timeline"] = find_timeline(source.database, target.model_class, instance_keys)
    return ReportPosteriors([table for table in tables if table["keys"]], variable_count, result.method, result.notes)


def _iter_all_targets(compiled_query: CompiledQuery) -> Iterator[QueryTarget]:
    """Yield a target for each attribute of the instances that `--new` names, and then for each attribute of
    each class.
    """
    for name, step in compiled_query.compiled_model.resolver.named_instances.items():
        attributes = {
            key: attribute.name
            for model_class in step.model_class.get_ancestors()[::-1]
            for key, attribute in model_class.spec.attributes.items()
        }
        yield from (
            compiled_query.compile_target(f"{quote_name(name)}.{quote_name(attribute_name)}")
            for attribute_name in attributes.values()
        )
    for model_class, class_targets in compiled_query.compile_all_targets().items():
        yield from filter(None, (compiled_query.compile_membership_target(model_class), *class_targets))


def _check_estimated_size(database: Database, targets: Sequence[QueryTarget], top: int | None) -> None:
    """Reject an oversized report before inference.

    An observed row needs only one probability, but observed rows are counted only if the page would otherwise be too
    large.
    """
    target_by_class = {target.model_class: target for target in targets if target.model_class}
    row_counts = {
        model_class: count_rows(database, {model_class.relation: target.row_filter})[model_class.relation]
        for model_class, target in target_by_class.items()
    }
    instance_counts = [
        min(row_counts[target.model_class], top or row_counts[target.model_class]) if target.model_class else 1
        for target in targets
    ]
    extra_state_counts = [len(target.template.declared_states or [None]) - 1 for target in targets]
    if sum(instance_counts) + np.dot(instance_counts, extra_state_counts) > MAX_PROBABILITIES:
        unobserved_counts = [
            min(count, _count_unobserved_rows(database, target))
            for count, target in zip(instance_counts, targets, strict=True)
        ]
        _check_size(sum(instance_counts) + int(np.dot(unobserved_counts, extra_state_counts)))


def _count_unobserved_rows(database: Database, target: QueryTarget) -> int:
    template = target.template
    conditions = [
        target.row_filter or build.literal(True),
        build.is_null(template.observed_value or build.literal(None)),
    ]
    return count_rows(database, {template.relation: build.all_of(conditions)})[template.relation]


def _drop_impossible_states(marginals: SparseMarginals) -> SparseMarginals:
    """Drop the zero-probability states of the instances whose state is certain, since the page shows only that
    state.
    """
    is_possible = (marginals.probabilities > 0) | (marginals.errors > 0)
    is_uncertain = np.bincount(marginals.instance_indices, is_possible) > 1
    is_uncertain[marginals.instance_indices[marginals.errors > 0]] = True
    return marginals.select_entries(np.flatnonzero(is_possible | is_uncertain[marginals.instance_indices]))


def _check_size(probability_count: int) -> None:
    if probability_count > MAX_PROBABILITIES:
        problem = (
            f"it would hold {probability_count:,} probabilities or more, and a page may hold {MAX_PROBABILITIES:,}"
        )
        raise RefusedError(
            "the report",
            problem,
            f"choose what to show with {quote_option('query')}, "
            f"and its rows with {quote_option('where')} or {quote_option('top')}",
        )


def _get_or_add_table(
    tables: list[dict[str, Any]], database: Database, model_class: ModelClass | None, keys: list[str]
) -> dict[str, Any]:
    name = model_class.name if model_class else ""
    for table in tables:
        if table["name"] == name and table["keys"] == keys:
            return table
    tables.append({"name": name, "keys": keys, **fetch_row_labels(database, model_class, keys), "attributes": []})
    return tables[-1]


def _get_display_name(target: QueryTarget) -> str:
    """Return the target's text without its class prefix: in the table of its class, `Student.smart` is shown as
    `smart`.
    """
    prefix, _, suffix = target.text.partition(".")
    return (
        suffix
        if target.model_class and prefix.lower() == target.model_class.name.lower() and suffix.isidentifier()
        else target.text
    )


def _build_attribute_record(name: str, marginals: SparseMarginals, instance_offsets: IntArray) -> dict[str, Any]:
    """Return the record that cells.js reads.

    `sizes` is the entry count of each row. Each entry has a state index (in `places`), a probability and an error.
    """
    errors = np.nan_to_num(marginals.errors)
    return {
        "name": name,
        "states": list(map(format_state, marginals.states.values)),
        "isNumeric": is_numeric(marginals.states.sql_type),
        "isBoolean": marginals.states.sql_type == "BOOLEAN",
        "sizes": np.diff(instance_offsets, append=len(marginals.state_indices)).tolist(),
        "places": marginals.state_indices.tolist(),
        "probabilities": _round_to_millionths(
            marginals.probabilities, _MILLION - (marginals.probabilities < 1 - 1e-14)
        ),
        "isApproximate": bool(np.isnan(marginals.errors).any()),
        "errors": _round_to_millionths(errors, _MILLION) if errors.any() else None,
    }


def _build_summary_record(name: str, summary: NumericSummary, interval: float) -> dict[str, Any]:
    """Return the record of a real that cells.js reads. Its numbers are None where the variable is NULL."""
    columns = {"means": summary.means, "sds": summary.sds, "lowers": summary.lowers, "uppers": summary.uppers}
    columns |= {"errors": summary.errors} if summary.errors.any() else {}
    numbers = {key: np.where(np.isfinite(values), values, np.array(None)).tolist() for key, values in columns.items()}
    return {"name": name, "interval": interval, **numbers}


def _round_to_millionths(probabilities: FloatArray, maximum: IntArray | int) -> list[int]:
    """Round `probabilities` to integer millionths, never rounding a positive value to 0 or any value above
    `maximum`.
    """
    return np.clip(np.rint(probabilities * _MILLION), probabilities > 0, maximum).astype(int).tolist()
