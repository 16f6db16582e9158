"""The text of a chosen plan: its engine, steps and cost, and why the earlier engines rejected the problem."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Protocol, runtime_checkable

import numpy as np

from prmdb.engines.base import PlanRequest, Unsupported
from prmdb.engines.continuous.partition import PartitionedPlan
from prmdb.engines.elimination.conflicts import ZeroProbabilityError, explain_conflict
from prmdb.engines.elimination.engine import EliminationEngine, GroundEliminationPlan
from prmdb.engines.gibbs.engine import GibbsEngine, GibbsPlan, format_marginals_memory_fix
from prmdb.engines.gibbs.preparation import prepare_sampler
from prmdb.engines.hierarchical.engine import HierarchicalEngine, HierarchicalPlan
from prmdb.engines.hierarchical.executor import HierarchicalExecutor
from prmdb.engines.problem import GroundProblem
from prmdb.errors import format_list
from prmdb.ground.network import TABLE
from prmdb.ir.graph import TemplateGraph
from prmdb.ir.templates import AggregateCpd, ParentRef
from prmdb.planner.format_sql_steps import format_elimination_statements
from prmdb.planner.planner import ChosenPlan
from prmdb.planner.problem import TemplateProblem, count_graph_rows
from prmdb.skeleton.rows import Relation
from prmdb_sql import build
from prmdb_sql.option_names import format_option


@runtime_checkable
class DescribedPlan(Protocol):
    """A plan that describes its own engine and steps."""

    def format_lines(self) -> Iterator[str]: ...


def format_plan(chosen: ChosenPlan) -> str:
    """Describe the pruning, engine, steps and cost of `chosen`, a plan for the marginals of a `TemplateProblem`."""
    problem = chosen.problem
    assert isinstance(problem, TemplateProblem)
    graph, row_counts = problem.graph, count_graph_rows(problem.graph)
    lines = [*_format_pruning(graph, row_counts)]
    if isinstance(chosen.plan, PartitionedPlan):
        parts = zip(("The discrete part", "The part with reals"), chosen.plan.choices, strict=True)
        return "\n".join(f"\n{title}:\n{format_plan(choice)}" for title, choice in parts)
    if isinstance(chosen.plan, DescribedPlan):
        return "\n".join([*lines, "", *chosen.plan.format_lines()])
    if isinstance(chosen.plan, HierarchicalPlan):
        lines += ["", "Plan: exact, by hierarchical SQL, in DuckDB"]
        lines += _format_hierarchical_plan(chosen.plan.sql_executor, row_counts)
        return "\n".join([*lines, "", "SQL:", *_format_statements(chosen.plan, graph)])

    if problem.subgraph.row_filters:
        has_summaries = len(problem.subgraph.templates) > len(graph.templates)
        lines.append(
            f"Only the rows around the question are read: {problem.subgraph_variable_count:,} of "
            f"{problem.variable_count:,} variables"
            + ", and the other rows' evidence is summed by class"
            * has_summaries
        )
    reasons = {type(rejection.engine): rejection.reason for rejection in chosen.rejections}
    try:
        sql_plan = HierarchicalEngine().build_plan(problem, PlanRequest(chosen.operation, is_required=True))
    except Unsupported as error:
        sql_plan, reasons[HierarchicalEngine] = None, str(error)
    try:
        lines += _format_ground_plan(chosen, reasons)
    except ZeroProbabilityError:
        raise explain_conflict(problem.grounding, problem.ground().is_relevant) from None
    if isinstance(chosen.plan, GroundEliminationPlan) and chosen.plan.is_sql:
        factor_graph, order, *_ = chosen.plan.costed_order
        return "\n".join([*lines, "", "SQL:", *format_elimination_statements(problem.grounding, order, factor_graph)])
    if sql_plan:
        lines += ["", f"With more rows, or with {format_option('live', True)}, hierarchical SQL is used:"]
        lines += _format_hierarchical_plan(sql_plan.sql_executor, row_counts)
        lines += ["", "SQL of that plan:", *_format_statements(sql_plan, graph)]
    return "\n".join(lines)


def _format_pruning(graph: TemplateGraph, row_counts: dict[Relation, int]) -> Iterator[str]:
    attributes = [template for template in (*graph.templates, *graph.inputs) if template.is_attribute]
    yield (
        f"Attributes used: "
        f"{format_list((f'{template} ({row_counts[template.relation]:,})' for template in attributes), 40) or 'none'}"
    )
    yield f"Pruned, with no evidence below them: {format_list(graph.barren, 40) or 'none'}"
    yield f"Pruned, cut off from the question: {format_list(graph.d_separated, 40) or 'none'}"
    if fully_observed := [template for template in attributes if template in graph.fully_observed]:
        yield f"Observed on every row: {format_list(fully_observed, 40)}"
    use_counts = Counter(parent.template for template in graph.templates for parent in template.parent_filters)
    for template in (candidate for candidate in graph.templates if isinstance(candidate.cpd, AggregateCpd)):
        readers = format_list(
            child for child in graph.templates if any(parent.template == template for parent in child.parent_filters)
        )
        if use_counts[template]:
            relation_label = f"{template.relation.name} ({row_counts[template.relation]:,})"
            yield f"Reused: {template} is computed once for each row of {relation_label}, for {readers}"


def _format_hierarchical_plan(engine: HierarchicalExecutor, row_counts: dict[Relation, int]) -> Iterator[str]:
    max_cells = memory = 0
    for relation, sql_builder in engine.stage_builders.items():
        sharing_note = "" if sql_builder.is_per_row else "; rows with equal buckets are computed once"
        filter_note = "; only the rows connected to the question are read" if sql_builder.row_filter else ""
        yield f"  {relation.name}{sharing_note}{filter_note}"
        for step in sql_builder.stage.eliminations:
            cell_count = sql_builder.count_cells(step.message) * len(engine.states[step.template].values)
            max_cells, memory = max(max_cells, cell_count), memory + 8 * cell_count * row_counts.get(relation, 0)
            scope = format_list(map(ParentRef.format_path, step.message.variables)) or "nothing"
            yield f"    sum out {step.template.name}, given {scope}: {cell_count} cells"
        for message in sql_builder.stage.outgoing_messages:
            aggregate_note = f", folded into {message.aggregate}" if message.aggregate else ""
            yield f"    group by {message.join.name}, to {message.join.target.name}{aggregate_note}"
    yield (
        f"  Widest table: {max_cells} cells a row. Memory: at most {_format_megabytes(memory)}, and it "
        f"can spill to disk."
    )


def _format_statements(plan: HierarchicalPlan, graph: TemplateGraph) -> Iterator[str]:
    engine = plan.sql_executor
    if engine.materialize:
        engine = engine.copy_as_ctes()
        engine.run_forward(lambda fraction: None)
    targets_by_relation: dict[Relation, list] = {}
    for target in graph.targets:
        targets_by_relation.setdefault(target.template.relation, []).append(target)
    answers = {
        f"the marginals of {relation.name}": engine.build_marginals_query(
            relation, [target.template for target in targets], targets[0].row_filter if len(targets) == 1 else None
        )
        for relation, targets in targets_by_relation.items()
    }
    for name, statement in (engine.ctes | answers).items():
        yield f"-- {name}\n{build.render(statement)};"


def _format_ground_plan(chosen: ChosenPlan, reasons: dict[type, str]) -> Iterator[str]:
    problem, plan = chosen.problem.ground(), chosen.plan
    network = problem.network
    is_tabular = problem.is_relevant & (network.cpd_types == TABLE)
    unknown_count = int((problem.is_relevant & (network.observed < 0)).sum())
    yield (
        f"Pruned by row: {(~problem.is_relevant).sum():,} of {len(network.cardinalities):,} variables; "
        f"{unknown_count:,} unknowns remain"
    )
    yield (
        f"Reused: {int(is_tabular.sum()):,} distributions share {len(np.unique(network.offsets[is_tabular])):,} tables"
    )
    yield ""
    label = {EliminationEngine: "exact", GibbsEngine: "sampled"}.get(type(chosen.engine), chosen.engine.name)
    is_sql = isinstance(plan, GroundEliminationPlan) and plan.is_sql
    yield f"Plan: {label}, on the ground network, in {'DuckDB' if is_sql else 'NumPy'}"
    yield f"  Hierarchical SQL is not used: {reasons.get(HierarchicalEngine, 'the options exclude it')}"
    if EliminationEngine in reasons:
        yield f"  Not exact: {reasons[EliminationEngine]}"
    if isinstance(plan, GibbsPlan):
        yield from _format_gibbs_plan(problem)
    elif isinstance(plan, GroundEliminationPlan):
        exact = plan.costed_order
        yield f"  {'NumPy' if is_sql else 'DuckDB'} is not used: {exact.executor_reason}"
        eliminated = np.flatnonzero(exact.order.rounds >= 0)
        template_ids = network.template_ids[exact.factor_graph.sources[eliminated]]
        for template_id in sorted(
            set(template_ids.tolist()), key=lambda key: exact.order.rounds[eliminated[template_ids == key]].max()
        ):
            variables = eliminated[template_ids == template_id]
            rounds, cell_count = exact.order.rounds[variables] + 1, round(math.exp2(exact.order.costs[variables].max()))
            round_label = f"in rounds {rounds.min()} to {rounds.max()}" if np.ptp(rounds) else f"in round {rounds[0]}"
            yield (
                f"  sum out {len(variables):,} of {network.templates[template_id]} {round_label}: up to "
                f"{cell_count:,} cells"
            )
        yield (
            f"  Widest table: {exact.cost.max_bucket_cells:,} cells. Memory: about "
            f"{_format_megabytes(exact.cost.memory_bytes)}{', and the tables can spill to disk' * is_sql}."
        )


def _format_gibbs_plan(problem: GroundProblem) -> Iterator[str]:
    network, (schedule, _) = problem.network, prepare_sampler(problem, format_marginals_memory_fix())
    arrays, moved_counts = (
        schedule.sweep_arrays,
        Counter(network.template_ids[schedule.core.sources[schedule.moved]].tolist()),
    )
    names = format_list(f"{network.templates[template_id]} ({count:,})" for template_id, count in moved_counts.items())
    yield f"  Gibbs sampling moves {names or 'nothing'}, in {len(arrays.blocks.buckets) - 1:,} blocks"
    derived_count, ancestral_count = len(arrays.derived.variables), len(arrays.ancestral_variables.variables)
    yield f"  {derived_count:,} variables are recomputed as those move, and {ancestral_count:,} are drawn afterwards"
    if len(arrays.required):
        yield (
            f"  Only the worlds that show "
            f"{format_list(map(problem.grounding.format_variable_name, arrays.required))} are kept"
        )
    max_cells = int((arrays.blocks.cardinalities * arrays.blocks.message_sizes).max(initial=1))
    yield f"  Widest table: {max_cells:,} cells. Memory: about {_format_megabytes(schedule.estimate_memory())}."


def _format_megabytes(byte_count: int) -> str:
    return f"{math.ceil(byte_count / 1e6):,} MB"
