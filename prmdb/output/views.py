"""The SQL queries from which `infer` publishes the posteriors of each class as a view."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np
from sqlglot import exp

from prmdb.arrays import FloatArray, IntArray
from prmdb.engines.hierarchical.executor import HierarchicalExecutor
from prmdb.engines.hierarchical.result import HierarchicalResult
from prmdb.engines.results import (
    GroundResult,
    InferenceResult,
    NumericSummary,
    SparseMarginals,
    collect_domain_entries,
    densify_marginals,
    make_dense_columns,
)
from prmdb.ground.row_tables import RowTables
from prmdb.ir.domains import format_state
from prmdb.ir.graph import QueryTarget
from prmdb.ir.templates import DiscreteDomain, FactorTemplate
from prmdb.skeleton.classes import ModelClass
from prmdb.skeleton.rows import Relation, select_from
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.posterior import (
    SUMMARY_STATISTICS,
    AttributePosterior,
    ClassPosterior,
    DenseColumns,
    SparseColumns,
    SummaryColumns,
)
from prmdb_sql.row_ids import ROW_ID_COLUMN, ROW_TABLE_ALIAS, join_on_row_id
from prmdb_sql.types import is_numeric

# A computed attribute with more states than this is stored as lists, since each row has only a few of them.
_MAX_DENSE_STATES = 32
_BATCH_ENTRIES = 2**16
_REAL_DOMAIN = DiscreteDomain((), "DOUBLE")

# The states and the columns of each target, by its index.
type _Formats = dict[int, tuple[DiscreteDomain, DenseColumns | SparseColumns | SummaryColumns]]


class RowMarginals(Protocol):
    """A result that is held in memory, by row id."""

    @property
    def row_tables(self) -> RowTables: ...

    def get_row_marginals(self, template: FactorTemplate, rows: IntArray) -> SparseMarginals | NumericSummary: ...


@runtime_checkable
class PartitionedResult(Protocol):
    """A result whose independent parts may come from different engines."""

    def get_part(self, target: QueryTarget) -> RowMarginals | HierarchicalResult: ...


@runtime_checkable
class SqlMarginals(Protocol):
    """A result that is held in the database, and builds its own queries."""

    def build_posterior_query(self, targets: Mapping[int, QueryTarget]) -> tuple[SqlExpr, Any]:
        """Like `_build_query`, for `targets` by their index."""


def build_class_posterior(
    model_class: ModelClass, targets: Sequence[QueryTarget], result: InferenceResult
) -> ClassPosterior:
    """Build the description from which the posteriors of `targets` on `model_class` are published."""
    relation = model_class.relation
    keys = {name: f"k{index}" for index, name in enumerate(relation.key)}
    query: exp.Expr = select_from(
        relation, dict(zip(keys.values(), relation.build_key_columns(), strict=True)), model_class.build_membership()
    )
    attributes, shared_rows = [], None
    if targets:
        query, formats = _build_query(result, relation, targets)
        if isinstance(result, HierarchicalResult) and isinstance(result.sql_executor, HierarchicalExecutor):
            templates = [target.template for target in targets]
            shared_rows = result.sql_executor.find_shared_rows(relation, templates, targets[0].row_filter)
        for target_index, target in enumerate(targets):
            states, column_format = formats[target_index]
            labels = _format_state_labels(states) if isinstance(column_format, DenseColumns) else ()
            is_declared = target.template.declared_states is not None
            attributes.append(
                AttributePosterior(
                    target.text, labels, states.sql_type, is_numeric(states.sql_type), is_declared, column_format
                )
            )
    root_class_name = model_class.get_ancestors()[-1].name if model_class.superclass else None
    key_types = {column: relation.columns[name] for name, column in keys.items()}
    return ClassPosterior(model_class.name, query, keys, tuple(attributes), root_class_name, key_types, shared_rows)


def _format_state_labels(states: DiscreteDomain) -> tuple[str | None, ...]:
    return tuple(None if value is None else format_state(value) for value in states.values)


def _build_query(
    result: InferenceResult, relation: Relation, targets: Sequence[QueryTarget]
) -> tuple[SqlExpr, _Formats]:
    """Build a SELECT of the keys and the posteriors of `targets`, and return it with each target's format."""
    parts = [result.get_part(target) if isinstance(result, PartitionedResult) else result for target in targets]
    queries = []
    formats: _Formats = {}
    for part in {id(part): part for part in parts}.values():
        part_targets = {index: target for index, target in enumerate(targets) if parts[index] is part}
        if isinstance(part, HierarchicalResult):
            query, part_formats = _build_hierarchical_query(part, relation, part_targets)
        elif isinstance(part, SqlMarginals):
            query, part_formats = part.build_posterior_query(part_targets)
        else:
            query, part_formats = _build_ground_query(cast("RowMarginals", part), relation, part_targets)
        queries.append(query)
        formats |= part_formats
    return reduce(partial(_join_on_keys, len(relation.key)), queries), formats


def _join_on_keys(key_count: int, left: SqlExpr, right: SqlExpr) -> SqlExpr:
    keys = [f"k{index}" for index in range(key_count)]
    is_same_row = build.all_of(build.equal(build.column(key, "left"), build.column(key, "right")) for key in keys)
    columns: dict[str, SqlExpr] = {
        name: build.column(name, alias)
        for alias, query in (("left", left), ("right", right))
        for name in cast("exp.Query", query).named_selects
    }
    return build.select(columns, left, "left", joins=[build.join(right, "right", is_same_row)])


def _build_hierarchical_query(
    result: HierarchicalResult, relation: Relation, targets: Mapping[int, QueryTarget]
) -> tuple[SqlExpr, _Formats]:
    """Like `_build_query`, for `targets` by their index."""
    templates = [target.template for target in targets.values()]
    query = result.sql_executor.build_marginals_query(relation, templates, next(iter(targets.values())).row_filter)
    formats: _Formats = {}
    columns: dict[str, SqlExpr] = {f"k{index}": build.column(f"k{index}") for index in range(len(relation.key))}
    for query_index, (target_index, target) in enumerate(targets.items()):
        states = result.sql_executor.states[target.template]
        source, renamed = (make_dense_columns(index, states, False) for index in (query_index, target_index))
        columns |= zip(renamed.probabilities, map(build.column, source.probabilities), strict=True)
        formats[target_index] = states, renamed
    is_renumbered = list(targets) != list(range(len(targets)))
    return build.select(columns, query) if is_renumbered else query, formats


def _build_ground_query(
    result: RowMarginals, relation: Relation, targets: Mapping[int, QueryTarget]
) -> tuple[SqlExpr, _Formats]:
    """Like `_build_query`, for `targets` by their index."""
    row_table = result.row_tables[relation]
    rows = np.flatnonzero(row_table.evaluate_predicate(next(iter(targets.values())).row_filter))
    arrays: dict[str, Any] = {ROW_ID_COLUMN: rows}
    list_queries: dict[str, SqlExpr] = {}
    formats: _Formats = {}
    for target_index, target in targets.items():
        template = target.template
        if isinstance(result, GroundResult) and _is_dense(
            template, states := result.grounding.variable_blocks[template].states
        ):
            formats[target_index] = states, (dense := make_dense_columns(target_index, states, result.has_errors))
            arrays |= zip(
                [*dense.probabilities, *dense.errors], _build_dense_columns(result, template, rows), strict=True
            )
            continue
        marginals = result.get_row_marginals(template, rows)
        # The errors of an approximate result are NaN.
        has_errors = result.has_errors if isinstance(result, GroundResult) else bool((marginals.errors > 0).any())
        if isinstance(marginals, NumericSummary):
            mean, sd, lower, upper, error = (f"{name}{target_index}" for name in (*SUMMARY_STATISTICS, "e"))
            summary = SummaryColumns(mean, sd, lower, upper, error if has_errors else None)
            formats[target_index] = _REAL_DOMAIN, summary
            arrays |= zip(filter(None, summary), marginals, strict=False)
        elif _is_dense(template, states := marginals.states):
            formats[target_index] = states, (dense := make_dense_columns(target_index, states, has_errors))
            matrix = np.hstack(densify_marginals(marginals, len(rows)))
            arrays |= zip([*dense.probabilities, *dense.errors], matrix.T, strict=False)
        else:
            sparse = SparseColumns(f"s{target_index}", f"p{target_index}", f"e{target_index}" if has_errors else None)
            formats[target_index] = states, sparse
            list_queries[f"list{target_index}"] = _build_list_query(row_table.database, marginals, target_index, rows)
    sources = {"numbers": row_table.database.register_arrays(arrays), **list_queries}
    joins = [join_on_row_id(source, alias) for alias, source in sources.items()]
    names = [name for name in arrays if name != ROW_ID_COLUMN] + [
        f"{prefix}{alias[4:]}" for alias in list_queries for prefix in "spe"
    ]
    columns = {f"k{index}": key for index, key in enumerate(row_table.keys)} | {
        name: build.column(name) for name in names
    }
    return build.select(columns, row_table.table, ROW_TABLE_ALIAS, joins=joins), formats


def _is_dense(template: FactorTemplate, states: DiscreteDomain) -> bool:
    return bool(template.declared_states) or len(states.values) <= _MAX_DENSE_STATES


def _build_dense_columns(result: GroundResult, template: FactorTemplate, rows: IntArray) -> FloatArray:
    """Return one array per state with its probabilities on `rows`, followed by the error arrays, if any.

    Sparse entries take far more memory than the result, so they are collected in batches.
    """
    state_count = len(result.grounding.variable_blocks[template].states.values)
    columns, batch_size = (
        np.zeros((state_count * (1 + result.has_errors), len(rows))),
        _BATCH_ENTRIES // max(state_count, 1) + 1,
    )
    for batch_start in range(0, len(rows), batch_size):
        entries = collect_domain_entries(
            result.grounding, template, rows[batch_start : batch_start + batch_size], result.read_marginals
        )
        columns[entries.state_indices, batch_start + entries.instance_indices] = entries.probabilities
        if result.has_errors:
            columns[state_count + entries.state_indices, batch_start + entries.instance_indices] = entries.errors
    return columns


def _build_list_query(database: Database, entries: SparseMarginals, target_index: int, rows: IntArray) -> SqlExpr:
    """Build a SELECT with each row's states, probabilities and errors as list columns."""
    arrays = {
        ROW_ID_COLUMN: rows[entries.instance_indices],
        "place": entries.state_indices,
        "p": entries.probabilities,
        "e": entries.errors,
    }
    labels = build.array(build.literal(label) for label in _format_state_labels(entries.states))
    values = {"s": build.call("list_extract", labels, build.template("place + 1"))}
    values |= {prefix: build.column(prefix) for prefix in "pe"}
    columns = {
        f"{prefix}{target_index}": build.template("list($x ORDER BY place)", x=value)
        for prefix, value in values.items()
    }
    table = database.register_arrays(arrays)
    return build.select(
        {ROW_ID_COLUMN: build.column(ROW_ID_COLUMN), **columns}, table, group_by=[build.column(ROW_ID_COLUMN)]
    )
