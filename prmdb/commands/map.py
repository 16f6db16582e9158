"""The `map` command: the maximum a posteriori assignment of all attributes, or the marginal MAP of some expressions."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import IntArray, concat_ints, mark_run_starts
from prmdb.compiler.generic_parts import GenericParts
from prmdb.compiler.instances import SelectionMode
from prmdb.compiler.pruning import build_template_graph
from prmdb.compiler.query import CompiledQuery
from prmdb.compiler.targets import compile_filtered_targets, format_variable_names
from prmdb.engines.base import Operation
from prmdb.engines.map_search.engine import MapAssignment
from prmdb.engines.results import SparseMarginals, build_key_text, fetch_target_keys
from prmdb.engines.settings import EngineSettings, resolve_settings
from prmdb.errors import DataError, ModelError, QuestionError, RefusedError, SeveralErrors
from prmdb.explain.context import format_error_reason
from prmdb.explain.names import format_attribute_names
from prmdb.ground.grounder import Grounding
from prmdb.ir.domains import format_state
from prmdb.ir.graph import QueryTarget
from prmdb.options import InferenceOptions, QueryModifiers
from prmdb.output.result import Result
from prmdb.output.row_columns import RowColumns
from prmdb.planner.planner import (
    check_method,
    choose_real_strategy,
    is_exact_required,
    reject_sql_executor,
    solve_marginals,
    solve_problem,
)
from prmdb.planner.problem import TemplateProblem
from prmdb.session import Project, compile_query
from prmdb_sql.option_names import format_option
lazy from prmdb.engines.continuous.joint_mode import find_joint_mode
lazy from prmdb.ground.continuous.network import ContinuousNetwork


def run_map(
    project: Project,
    expressions: Sequence[str],
    modifiers: QueryModifiers,
    options: InferenceOptions,
    where: str | None = None,
    *,
    with_: Sequence[str] = (),
) -> Result:
    """Return the most probable joint state of `expressions`, or else of every attribute of the rows and their parts.

    `where` is a predicate that selects the rows of class-wide expressions, and `with_` are plain columns to add.
    """
    reject_sql_executor(options, "map")
    settings = resolve_settings(options)
    check_method(settings, Operation.MAP)
    if where and not expressions:
        raise QuestionError(
            format_option("where"),
            "this option filters the rows of a class, but no expression was given",
            "name what to assign, as Class.attribute",
        )
    with project.connect_source(options) as source:
        query = compile_query(source, project.model, modifiers, selection_mode=SelectionMode.TOTAL)
        targets = compile_filtered_targets(query, expressions, where, None) if expressions else []
        row_columns = RowColumns(query, with_, targets)
        targets, (grounding, columns, reason, notes) = (
            (targets, _assign_targets(query, targets, settings, use_all_evidence=False))
            if expressions
            else _assign_world(query, settings)
        )
        names = np.concatenate([_format_instance_names(grounding, target) for target in targets])
        # Two expressions may name one instance.
        rows: Any = np.sort(np.unique(names, return_index=True)[1]) if expressions[1:] else slice(None)
        columns = {name: values[rows] for name, values in {"variable": names, **columns}.items()}
        methods = ["approximate" if reason else "exact"] * len(names[rows])
        return row_columns.add_to(Result(columns | {"method": methods}, notes))


class _Assignment(NamedTuple):
    """The result's `columns` of values, with a row for each instance of each target."""

    grounding: Grounding | ContinuousNetwork
    columns: dict[str, Any]
    approximation_reason: str | None
    notes: tuple[str, ...]


def _assign_world(query: CompiledQuery, settings: EngineSettings) -> tuple[list[QueryTarget], _Assignment]:
    """Return the attributes of the rows and of their generic parts, and their most probable joint state.

    An attribute of a part that nothing reads may have no distribution, as if it reads a column. Then all the unread
    ones are left out. So they are in a model with reals, where they could cost the assignment its exactness.
    """
    attributes = (template for template in query.compiled_model.attributes.values() if template.is_attribute)
    row_targets = [QueryTarget("", template, template.row_filter) for template in attributes]
    parts = GenericParts(query)

    def assign_attributes(only_ancestors: bool, *notes: str) -> tuple[list[QueryTarget], _Assignment]:
        if not (targets := [*row_targets, *parts.compile_targets(only_ancestors)]):
            raise QuestionError(
                "map", "no class with rows has an attribute", "name what to assign, as in name.attribute"
            )
        assignment = _assign_targets(query, targets, settings, use_all_evidence=True)
        return targets, assignment._replace(notes=(*assignment.notes, *parts.notes, *notes))

    has_reals = query.skeleton.model.find_real_attribute() is not None
    try:
        return assign_attributes(has_reals)
    except (DataError, ModelError, SeveralErrors) as error:
        if has_reals or not parts.count:
            raise
        reason = format_error_reason(error)
    return assign_attributes(True, f"The attributes of generic parts that nothing reads are left out. {reason}.")


def _assign_targets(
    query: CompiledQuery, targets: list[QueryTarget], settings: EngineSettings, use_all_evidence: bool
) -> _Assignment:
    graph = build_template_graph(query, targets, use_all_evidence)
    return (_assign_continuous if graph.has_reals else _assign_discrete)(TemplateProblem(graph, settings))


def _assign_discrete(problem: TemplateProblem) -> _Assignment:
    assignment, grounding = solve_problem(problem, Operation.MAP), problem.grounding
    states = [_get_assigned_states(grounding, target, assignment.states) for target in problem.graph.targets]
    columns = {"state": np.concatenate(states)}
    return _Assignment(grounding, columns, assignment.approximation_reason, _build_notes(assignment))


def _assign_continuous(problem: TemplateProblem) -> _Assignment:
    graph, network = problem.graph, problem.ground_continuous()
    variables = list(map(network.get_target_variables, graph.targets))
    blocks = [network.blocks[target.template] for target in graph.targets]
    if not graph.use_all_evidence and not any(block.template.is_real for block in blocks):
        columns, reason = _find_marginal_modes(problem)
    else:
        strategy = choose_real_strategy(problem.settings)
        values, reason = find_joint_mode(
            network, concat_ints(*variables), problem.settings, strategy, graph.use_all_evidence
        )
        states = [
            np.full(len(ids), None) if block.template.is_real else network.format_values(block, values[ids])
            for block, ids in zip(blocks, variables, strict=True)
        ]
        columns = {"state": np.concatenate(states)}
        columns["value"] = np.where(np.equal(columns["state"], np.array(None)), values[concat_ints(*variables)], np.nan)
    if reason and is_exact_required(problem.settings):
        raise RefusedError("an exact map", reason, f"use {format_option('method', 'auto')} for an approximate answer")
    notes = (f"This assignment may not be the most probable: {reason}.",) if reason else ()
    return _Assignment(network, columns, reason, notes)


def _find_marginal_modes(problem: TemplateProblem) -> tuple[dict[str, Any], str | None]:
    """Return the most probable state of each discrete target, with the reals integrated out; and why it is inexact."""
    result, labels, uncertain_count = solve_marginals(problem), [], 0
    for target in problem.graph.targets:
        _, entries = result.get_marginals(target, None)
        assert isinstance(entries, SparseMarginals)
        order = np.lexsort((-entries.probabilities, entries.instance_indices))
        best = order[mark_run_starts(entries.instance_indices[order])]
        labels += [format_state(entries.states.values[index]) for index in entries.state_indices[best]]
        uncertain_count += int((entries.probabilities[best] < 1).sum())
    reason = None if result.method == "exact" else "the probabilities of the states were sampled"
    if uncertain_count > 1:
        reason = "each variable has its own most probable state, and they may be improbable or impossible together"
    return {"state": np.array(labels, object)}, reason


def _format_instance_names(grounding: Grounding | ContinuousNetwork, target: QueryTarget) -> Any:
    template, (rows, keys) = target.template, fetch_target_keys(grounding, target)
    if target.text:
        return format_variable_names(target, keys)
    row_table = grounding.row_tables[template.relation]
    keys = np.asarray(row_table.fetch_values(build_key_text(row_table.keys)), object)[rows]
    return format_attribute_names(template.relation, keys, [template.name])


def _get_assigned_states(grounding: Grounding, target: QueryTarget, states: IntArray) -> Any:
    """Return the labels of the states of the instances of `target` in the assignment `states`."""
    template, (rows, _) = target.template, fetch_target_keys(grounding, target)
    variable_block = grounding.variable_blocks[template].select_rows(rows)
    state_indices = np.where(variable_block.sizes > 1, np.append(states, 0)[variable_block.variables], 0)
    labels = np.array([format_state(value) for value in (*variable_block.states.values, None)], object)
    return labels[variable_block.domains[variable_block.starts + state_indices]]


def _build_notes(assignment: MapAssignment) -> tuple[str, ...]:
    if assignment.approximation_reason:
        return (f"This assignment is possible, but may not be the most probable: {assignment.approximation_reason}.",)
    if assignment.log_probability is None:
        return ()
    log10_probability = assignment.log_probability / math.log(10)
    exponent = math.floor(log10_probability)
    probability_text = (
        f"{10**log10_probability:.4g}"
        if log10_probability > -300
        else f"{10 ** (log10_probability - exponent):.4g}e{exponent}"
    )
    return (f"Given the evidence, this assignment has probability {probability_text}.",)
