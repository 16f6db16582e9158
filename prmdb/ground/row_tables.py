"""Temporary tables that assign dense row ids to each relation and hold the column values that templates read."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
from sqlglot import exp

from prmdb.arrays import BoolArray, IntArray, factorize_rows
from prmdb.errors import DataError, translate_sql_errors
from prmdb.ir.array_evaluation import IndexedStates, encode_numbers, is_evaluable_type
from prmdb.ir.array_types import TypedArray
from prmdb.ir.cpd_evaluation import scatter_column
from prmdb.ir.graph import TemplateGraph
from prmdb.ir.row_evaluation import evaluate_row_expression, index_values, match_keys, select_sorted_rows
from prmdb.ir.templates import DiscreteDomain, FactorTemplate, ParentRef
from prmdb.skeleton.rows import (
    JoinPath,
    ManyToOneJoin,
    Relation,
    build_composite_key_text,
    get_structural_key,
    make_symbol,
    select_from,
)
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.catalog import get_columns
from prmdb_sql.collations import build_identity_key, resolve_collations
from prmdb_sql.database import Database
from prmdb_sql.row_ids import ROW_ID_COLUMN, ROW_TABLE_ALIAS, build_row_id

# Up to this row count, per-statement overhead dominates, so similar attributes share statements.
MAX_SMALL_TABLE_ROWS = 1000


class RowTable:
    """A temporary table with the rows of one relation, numbered in key order, and one column per expression.

    Queries refer to it by the alias `ROW_TABLE_ALIAS`. If the relation is small and the expressions are simple,
    `arrays` has the same columns in NumPy, in the order of the row ids.
    """

    def __init__(
        self, database: Database, relation: Relation, expressions: Iterable[SqlExpr], row_filter: SqlExpr | None
    ) -> None:
        self.database = database
        self.relation = relation
        distinct_expressions = {
            get_structural_key(expression): expression
            for expression in (*relation.build_key_columns(), *relation.build_partition_columns(), *expressions)
        }
        self._column_names = {key: f"c{index}" for index, key in enumerate(distinct_expressions)}
        self._expressions = dict(zip(self._column_names.values(), distinct_expressions.values(), strict=True))
        self._row_filter = row_filter
        self.keys = tuple(map(self.get_column, relation.build_key_columns()))
        self._sort_keys = [*map(self.get_column, relation.build_partition_columns()), *self.keys]
        sort_names = [key.name for key in self._sort_keys]
        self.arrays = (
            None if database.is_distributed else select_sorted_rows(relation, self._expressions, sort_names, row_filter)
        )
        if self.arrays:
            self.row_count, self._table_name = self.arrays.row_count, database.reserve_temp_table()
        else:
            self.table, self.row_count = self._create_table(database.create_temp_table)
        self._predicate_masks: dict[Hashable, BoolArray] = {}
        self._loaded_columns: dict[str, IndexedStates] = {}
        self._loaded_numbers: dict[str, TypedArray | None] = {}
        # Cache of the formatted keys, for queries with many targets.
        self.formatted_keys: Any = None

    def _create_table(self, create: Callable[[SqlExpr], tuple[exp.Table, int]]) -> tuple[exp.Table, int]:
        values = select_from(self.relation, self._expressions, self._row_filter)
        row_id = build.template("row_number() OVER (ORDER BY 0) - 1")
        row_id.this.args["order"].set("expressions", list(self._sort_keys))
        with translate_sql_errors(self.relation.location, "correct the expression that reads it, or its values"):
            rows = self.database.materialize_locally(values)
            return create(build.select({ROW_ID_COLUMN: row_id}, rows, ROW_TABLE_ALIAS, star=True))

    @cached_property
    def table(self) -> exp.Table:
        """The temporary table. If there are `arrays`, it is created on first use, and must have the same keys."""
        assert self.arrays
        table, _ = self._create_table(partial(self.database.fill_temp_table, self._table_name))
        columns = {ROW_ID_COLUMN: build_row_id(), **{key.name: key for key in self.keys}}
        stored = self.database.fetch_arrays(build.select(columns, table, ROW_TABLE_ALIAS))
        row_ids = stored.pop(ROW_ID_COLUMN)
        if len(row_ids) != self.row_count or not all(
            np.array_equal(keys, self.arrays.values[name][row_ids]) for name, keys in stored.items()
        ):
            raise DataError(
                self.relation.location, "its rows changed during the run", "pause its writers, and run again"
            )
        return table

    def get_column(self, expression: SqlExpr, alias: str = ROW_TABLE_ALIAS) -> SqlExpr:
        """Return a reference to the column that stores `expression`."""
        return build.column(self._column_names[get_structural_key(expression)], alias)

    def build_select(self, columns: dict[str, SqlExpr], **clauses: Any) -> SqlExpr:
        """Build a SELECT of the row id and `columns` from this table."""
        return build.select({ROW_ID_COLUMN: build_row_id(), **columns}, self.table, ROW_TABLE_ALIAS, **clauses)

    def fetch_values(self, expression: SqlExpr, **clauses: Any) -> Any:
        """Evaluate `expression` over this table's columns, and return the values indexed by row id."""
        if self.arrays and not clauses:
            values = evaluate_row_expression(self.arrays, expression, ROW_TABLE_ALIAS)
            if values is not None:
                return values
        arrays = self.database.fetch_arrays(self.build_select({"value": expression}, **clauses))
        return scatter_column(arrays[ROW_ID_COLUMN], arrays["value"])

    def evaluate_predicate(self, predicate: SqlExpr | None) -> BoolArray:
        """Return a cached mask of the rows where `predicate` is true. None selects every row."""
        key = get_structural_key(predicate)
        if key not in self._predicate_masks:
            self._predicate_masks[key] = (
                self.fetch_values(build.is_true(self.get_column(predicate)))
                if predicate
                else np.ones(self.row_count, bool)
            )
        return self._predicate_masks[key]

    def find_representative_rows(self, expressions: list[SqlExpr]) -> IntArray:
        """Return, for each row, the id of the first row with the same values of `expressions`."""
        columns = list(map(self.get_column, expressions))
        value_indices = [states[1] for column in columns if (states := self._load_states(column.name))]
        if len(value_indices) == len(columns):
            _, group_ids = factorize_rows(value_indices, self.row_count)
            return np.unique(group_ids, return_index=True)[1][group_ids]
        first_row = build.template("min($row) OVER (PARTITION BY 0)", row=build_row_id())
        identity_keys = (build_identity_key(column, self._column_types[column.name]) for column in columns)
        first_row.set("partition_by", [*columns, *filter(None, identity_keys)])
        return self.fetch_values(first_row)

    def load_column(self, name: str) -> IndexedStates | TypedArray | None:
        """Return the values of the column `name` by row id, for `evaluate_in_arrays`, or None if it cannot read them.

        Of a large table, only numbers and booleans are loaded.
        """
        if self.row_count <= MAX_SMALL_TABLE_ROWS:
            return self._load_states(name)
        if not is_evaluable_type(sql_type := self._column_types[name]) or sql_type == "VARCHAR":
            return None
        if name not in self._loaded_numbers:
            column = self.fetch_values(build.column(name, ROW_TABLE_ALIAS))
            self._loaded_numbers[name] = encode_numbers(column, sql_type)
        return self._loaded_numbers[name]

    def _load_states(self, name: str) -> IndexedStates | None:
        """Return the distinct values of the column `name`, and the index of each row's value among them.

        The result is None unless the table is small, and NumPy compares that column's values as DuckDB does.
        """
        if self.row_count > MAX_SMALL_TABLE_ROWS or not is_evaluable_type(sql_type := self._column_types[name]):
            return None
        if name not in self._loaded_columns:
            values, indices = index_values(self._plain_columns[name])
            self._loaded_columns[name] = DiscreteDomain(tuple(values.tolist()), sql_type), indices
        return self._loaded_columns[name]

    @cached_property
    def _plain_columns(self) -> Mapping[str, Any]:
        if self.arrays:
            return self.arrays.values
        names = [name for name, sql_type in self._column_types.items() if is_evaluable_type(sql_type)]
        query = self.build_select({name: build.column(name, ROW_TABLE_ALIAS) for name in names})
        arrays = self.database.fetch_arrays(query)
        return {name: scatter_column(arrays[ROW_ID_COLUMN], arrays[name]) for name in names}

    @cached_property
    def _column_types(self) -> Mapping[str, str]:
        if self.arrays:
            return self.arrays.types
        return resolve_collations(self.database, self.table, get_columns(self.database, self.table))

    def fetch_texts(self, row: int, expressions: list[SqlExpr]) -> list[str | None]:
        """Return the values of `expressions` on one `row`, cast to text."""
        columns = {f"t{index}": build.cast(expression, "VARCHAR") for index, expression in enumerate(expressions)}
        is_row = build.equal(build.column(ROW_ID_COLUMN), build.literal(int(row)))
        return list(self.database.fetch_rows(self.build_select(columns, where=is_row))[0][1:])

    def fetch_key_text(self, row: int) -> str:
        return self.fetch_texts(row, [build_composite_key_text(self.keys)])[0] or ""


class RowTables:
    """The `RowTable` of each relation, with cached resolution of joins to row ids."""

    def __init__(
        self,
        database: Database,
        joins: Iterable[ManyToOneJoin],
        expressions: Iterable[tuple[Relation, SqlExpr | None]],
        row_filters: Mapping[Relation, SqlExpr] | None = None,
    ) -> None:
        expressions_by_relation: dict[Relation, list[SqlExpr]] = defaultdict(list)
        for join in joins:
            expressions_by_relation[join.source] += join.source_keys
            expressions_by_relation[join.target] += join.target_keys
        for relation, expression in expressions:
            expressions_by_relation[relation] += [expression] if expression else []
        self.database = database
        self._row_tables = {
            relation: RowTable(database, relation, relation_expressions, (row_filters or {}).get(relation))
            for relation, relation_expressions in expressions_by_relation.items()
        }
        self._join_targets: dict[ManyToOneJoin, IntArray] = {}

    @classmethod
    def from_graph(cls, graph: TemplateGraph) -> RowTables:
        """Create the row tables with every expression that the templates and targets of `graph` read."""
        expressions = [
            (template.relation, expression)
            for template in graph.templates
            for expression in (*map(make_symbol, template.get_column_inputs()), *template.parent_filters.values())
        ]
        expressions += [
            (template.relation, expression)
            for template in (*graph.templates, *graph.inputs)
            for expression in (template.observed_value, template.row_filter, template.frequency)
        ]
        expressions += [(target.template.relation, target.row_filter) for target in graph.targets]
        return cls(graph.skeleton.database, graph.get_joins(), expressions, graph.row_filters)

    def __getitem__(self, relation: Relation) -> RowTable:
        return self._row_tables[relation]

    def resolve_target_rows(self, relation: Relation, join_path: JoinPath) -> IntArray:
        """Return the id of the row that `join_path` reaches from each row of `relation`, or -1."""
        rows = np.arange(self[relation].row_count)
        for join in join_path:
            rows = self._resolve_join(join)[rows]
        return rows

    def get_template_rows(self, template: FactorTemplate) -> IntArray:
        """Return the ids of the rows that pass the row filter of `template`."""
        return np.flatnonzero(self[template.relation].evaluate_predicate(template.row_filter))

    def resolve_parent_rows(self, template: FactorTemplate, parent: ParentRef) -> IntArray:
        """Return the row id of `parent` for each row of `template`, or -1 where the reference is NULL or its guard
        fails.
        """
        return np.where(
            self[template.relation].evaluate_predicate(template.parent_filters[parent]),
            self.resolve_target_rows(template.relation, parent.chain),
            -1,
        )

    def _resolve_join(self, join: ManyToOneJoin) -> IntArray:
        """Return the target row id for each source row, with a trailing -1 so that row -1 maps to itself."""
        if join not in self._join_targets:
            self._join_targets[join] = np.append(self.fetch_join_targets(join), -1)
        return self._join_targets[join]

    def fetch_join_targets(self, join: ManyToOneJoin) -> IntArray:
        """Return the target row id for each source row, or -1, without caching it."""
        source, target = self[join.source], self[join.target]
        if source.arrays and target.arrays:
            target_rows = match_keys(
                [source.arrays.values[source.get_column(key).name] for key in join.source_keys],
                [target.arrays.values[target.get_column(key).name] for key in join.target_keys],
            )
            if target_rows is not None:
                return target_rows
        key_pairs = zip(join.source_keys, join.target_keys, strict=True)
        join_condition = build.all_of(
            build.equal(source.get_column(source_key), target.get_column(target_key, "ends"))
            for source_key, target_key in key_pairs
        )
        target_row = build.call("coalesce", build.column(ROW_ID_COLUMN, "ends"), build.literal(-1))
        return source.fetch_values(target_row, joins=[build.join(target.table, "ends", join_condition, "LEFT")])


def format_variable_name(row_tables: RowTables, template: FactorTemplate, row: int) -> str:
    """Return the display name of the variable of `template` on `row`, such as `Student[7].smart`."""
    instance = f"{template.relation.name}[{row_tables[template.relation].fetch_key_text(row)}]"
    if not template.relation.has_visible_keys:
        return template.name
    if template.is_attribute or template.is_generic:
        return f"{instance}.{template.name}"
    return template.name if row_tables[template.relation].row_count == 1 else f"{template.name} on {instance}"
