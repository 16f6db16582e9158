"""Exact inference on a network that exceeds the memory limit, in batches of its connected components.

Only the rows' references are held for the whole network. Each batch is grounded and eliminated alone, and its marginals
go to a temporary table, which can spill to disk.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from prmdb.arrays import IntArray, compute_offsets, concat_ints, label_components, split_batches
from prmdb.batching import BatchStack, bisect_batch
from prmdb.budget import (
    MemoryLimitError,
    check_deadline,
    get_available_memory,
    get_batch_memory,
    rebalance_database_memory,
    release_database_memory,
    require_memory,
)
from prmdb.engines.base import Operation, PlanRequest, Unsupported
from prmdb.engines.hierarchical.result import HierarchicalResult
from prmdb.engines.problem import GroundProblem, InferenceProblem
from prmdb.engines.results import GroundResult
from prmdb.errors import RefusedError
from prmdb.ground.row_tables import RowTables
from prmdb.ir.graph import TemplateGraph
from prmdb.planner.problem import TemplateProblem
from prmdb.planner.row_selection.neighborhood import build_row_key
from prmdb.planner.stored_marginals import BatchMarginals, StoredMarginals, collect_batch_marginals
from prmdb.skeleton.rows import Relation, build_composite_key_text
from prmdb.tuning import get_tuning
from prmdb_sql import build
from prmdb_sql.build import SqlExpr, column, literal
from prmdb_sql.row_ids import ROW_ID_COLUMN, ROW_TABLE_ALIAS, join_on_row_id

# The arrays that label the components, for each row and each reference.
_BYTES_PER_LINK = 50
# A variable with its elimination plan takes this many times the memory of a variable that is only ground.
_ELIMINATION_MEMORY_RATIO = 2.25
# The share of the available memory that one connected component may take, by its estimate.
_MAX_COMPONENT_MEMORY_FRACTION = 0.7


class ComponentBatchPlan(NamedTuple):
    """The connected components of the rows of `problem`.

    Attributes:
        labels: The component of each row of each relation, by its id in `row_tables`.
        batches: The components of each batch, which are consecutive.
    """

    problem: TemplateProblem
    row_tables: RowTables
    labels: Mapping[Relation, IntArray]
    batches: Sequence[IntArray]

    def format_lines(self) -> Iterator[str]:
        yield "Plan: exact, on the ground network, in batches"
        yield (
            f"  Its {self.problem.subgraph_variable_count:,} variables exceed the memory limit, so its "
            f"{sum(map(len, self.batches)):,} connected components are solved in {len(self.batches):,} batches."
        )
        yield "  Each batch gets its order and its executor when it runs, and its marginals can spill to disk."


class ComponentBatchEngine:
    """Ground elimination of a batch of connected components at a time. `solve_batch` returns a batch's marginals."""

    name = "ground elimination in batches"
    operations = frozenset({Operation.MARGINALS})

    def __init__(self, solve_batch: Callable[[GroundProblem], GroundResult]) -> None:
        self._solve_batch = solve_batch

    def build_plan(self, problem: InferenceProblem, request: PlanRequest) -> ComponentBatchPlan:
        bytes_per_variable = _ELIMINATION_MEMORY_RATIO * get_tuning().bytes_per_variable
        if not isinstance(problem, TemplateProblem) or problem.graph.has_reals:
            raise Unsupported("the problem is already ground, or has reals")
        if problem.subgraph_variable_count * bytes_per_variable <= get_available_memory():
            raise Unsupported("the network fits in memory")
        graph = problem.subgraph
        expressions = [(relation, None) for relation in graph.get_relations()]
        row_tables = RowTables(
            database := graph.skeleton.database,
            graph.get_joins(),
            [*expressions, *((target.template.relation, target.row_filter) for target in graph.targets)],
            graph.row_filters,
        )
        labels = _label_rows(graph, row_tables)
        sizes = np.bincount(concat_ints(*(labels[template.relation] for template in graph.templates)))
        sizes = np.pad(sizes, (0, 1 + max(int(array.max(initial=0)) for array in labels.values()) - len(sizes)))
        release_database_memory(database)
        max_size = max(_MAX_COMPONENT_MEMORY_FRACTION * get_available_memory() / bytes_per_variable, 1)
        if sizes.max() > min(max_size, sizes.sum() / 2):
            raise Unsupported(f"{sizes.max():,} of its variables are connected")
        capacity = max(min(get_batch_memory() / bytes_per_variable, max_size), 1)
        batch_size = math.ceil(sizes.sum() / math.ceil(sizes.sum() / capacity))
        batches = [np.arange(start, stop) for start, stop in split_batches(sizes, batch_size)]
        return ComponentBatchPlan(problem, row_tables, labels, batches)

    def run_plan(self, plan: ComponentBatchPlan) -> HierarchicalResult:
        graph, settings = plan.problem.subgraph, plan.problem.settings
        component_tables = {relation: _store_components(plan, relation) for relation in plan.labels}
        marginals, log_evidence = StoredMarginals(plan.row_tables), 0.0
        pending_batches = BatchStack(plan.batches)
        for components in pending_batches:
            settings.progress("eliminating", components[0] / (plan.batches[-1][-1] + 1))
            first, last = int(components[0]), int(components[-1])
            row_filters = {
                relation: _build_row_filter(relation, table, first, last)
                for relation, table in component_tables.items()
            }
            try:
                batch_log_evidence, batch = self._run_batch(plan.problem, graph._replace(row_filters=row_filters))
            except MemoryLimitError:
                if first == last:
                    raise
                pending_batches.push_batches(bisect_batch(components))
                continue
            except RefusedError as refusal:
                raise Unsupported(refusal.problem) from None
            log_evidence += batch_log_evidence
            rows = {key: np.flatnonzero((labels >= first) & (labels <= last)) for key, labels in plan.labels.items()}
            marginals.store_batch(rows, batch)
        rebalance_database_memory(graph.skeleton.database)
        return HierarchicalResult(marginals, log_evidence)

    def _run_batch(self, problem: TemplateProblem, graph: TemplateGraph) -> tuple[float, BatchMarginals]:
        """Return the log evidence and the marginals of `graph`, a batch of the rows of `problem`."""
        settings = problem.settings._replace(method="exact", progress=lambda *_: check_deadline("eliminating"))
        with (database := graph.skeleton.database).temp_table_scope():
            batch = TemplateProblem(graph, settings, is_checked=True, select_rows=False).ground()
            # The arrays peak while the elimination is planned, so DuckDB first spills the tables that grounding read.
            release_database_memory(database)
            result = self._solve_batch(batch)
            rebalance_database_memory(database)
            assert result.log_evidence is not None
            return result.log_evidence, collect_batch_marginals(result, graph.targets)


def _label_rows(graph: TemplateGraph, row_tables: RowTables) -> dict[Relation, IntArray]:
    """Return the component of each row. Rows are connected by the joins of `graph`."""
    relations, joins = graph.get_relations(), graph.get_joins()
    offsets = compute_offsets(concat_ints([row_tables[relation].row_count for relation in relations]))
    link_count = int(offsets[-1]) + sum(row_tables[join.source].row_count for join in joins)
    purpose, fix = f"finding the connected components of {offsets[-1]:,} rows", "ask about fewer rows"
    rebalance_database_memory(row_tables.database, _BYTES_PER_LINK * link_count)
    require_memory(_BYTES_PER_LINK * link_count, "the plan", purpose, fix)
    starts, sources, targets = dict(zip(relations, offsets, strict=False)), [], []
    for join in joins:
        target_rows = row_tables.fetch_join_targets(join)
        sources.append(starts[join.source] + np.flatnonzero(target_rows >= 0))
        targets.append(starts[join.target] + target_rows[target_rows >= 0])
    labels = label_components(concat_ints(*sources), concat_ints(*targets), int(offsets[-1]))
    return dict(zip(relations, np.split(labels, offsets[1:-1]), strict=True))


def _store_components(plan: ComponentBatchPlan, relation: Relation) -> SqlExpr:
    """Return a table of the `key` and the `component` of each row of `relation`."""
    row_table, labels = plan.row_tables[relation], plan.labels[relation]
    key = build_composite_key_text(row_table.keys) if relation.key[1:] else row_table.keys[0]
    with row_table.database.load_arrays({ROW_ID_COLUMN: np.arange(len(labels)), "component": labels}) as table:
        columns, joins = {"key": key, "component": column("component")}, [join_on_row_id(table, "labels")]
        return row_table.database.materialize_query(
            build.select(columns, row_table.table, ROW_TABLE_ALIAS, joins=joins)
        )


def _build_row_filter(relation: Relation, components: SqlExpr, first: int, last: int) -> SqlExpr:
    is_included = build.template("component BETWEEN $first AND $last", first=literal(first), last=literal(last))
    return build.is_in(build_row_key(relation), build.select({"key": column("key")}, components, where=is_included))
