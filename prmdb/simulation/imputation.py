"""Imputation of one sampled world into the source's tables.

Sampled values fill the unobserved cells of the columns that attributes are observed in. An attribute with no such
column gets a new one.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from sqlglot import exp

from prmdb.arrays import IntArray
from prmdb.compiler.query import CompiledQuery
from prmdb.ir.domains import build_state_index, build_state_lookup
from prmdb.ir.templates import FactorTemplate
from prmdb.simulation.cells import AttributeCells, decode_cells
from prmdb.simulation.worlds import WorldModel, build_row_index_joins
from prmdb.skeleton.classes import ModelClass
from prmdb.skeleton.rows import ColumnRef, Relation, make_symbol, select_from
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.row_ids import ROW_ID_COLUMN
from prmdb_sql.types import is_numeric
from prmdb_sql.views import deduplicate_names


class ImputedTable(NamedTuple):
    """A table with sampled values imputed, and notes on the columns that were retyped or renamed."""

    temp_table: exp.Table
    column_types: dict[str, str]
    row_count: int
    imputed_cell_count: int
    notes: list[str]


def _find_observed_column(model_class: ModelClass, attribute_name: str) -> tuple[ColumnRef | None, list[SqlExpr]]:
    """Return the column that holds the attribute's observed values directly, or None; and its markers of a gap.

    A marker is a constant that `observed` turns into NULL, as in `nullif(sex, 'NA')`.
    """
    definitions = (
        ancestor.spec.attributes[attribute_name]
        for ancestor in model_class.find_variable_classes(attribute_name)
        if attribute_name in ancestor.spec.attributes
    )
    explicit_definition = next((definition for definition in definitions if not definition.reads_own_column), None)
    if explicit_definition is None:
        return model_class.columns.get(attribute_name), []
    if explicit_definition.observed is None:
        return None, []
    expression, markers = explicit_definition.observed.tree.unnest(), []
    while isinstance(expression, exp.Anonymous) and expression.name.lower() == "nullif":
        value, marker = expression.expressions
        if marker.find(exp.Placeholder):
            return None, []
        markers.append(marker.copy())
        expression = value.unnest()
    if not isinstance(expression, exp.Placeholder):
        return None, []
    first_step, *other_steps = explicit_definition.observed.chains[expression.name]
    return None if other_steps else model_class.columns.get(first_step.name.lower()), markers


class WorldImputer:
    """Imputes one world. `world_states` has a single row, with the state of each of `variables`."""

    def __init__(self, query: CompiledQuery, model: WorldModel, variables: IntArray, world_states: Any) -> None:
        self._model, self._variables, self._world_states = model, variables, world_states
        self._database = query.skeleton.database
        self._templates_by_column: dict[Relation, dict[str, list[FactorTemplate]]] = defaultdict(
            lambda: defaultdict(list)
        )
        self._latent_templates: dict[Relation, dict[str, list[FactorTemplate]]] = defaultdict(lambda: defaultdict(list))
        self._markers: dict[tuple[Relation, str], list[SqlExpr]] = defaultdict(list)
        for (declaring_class, foreign_key), template in query.compiled_model.foreign_key_templates.items():
            relation = foreign_key.chain[-1].target if foreign_key.chain else declaring_class.relation
            self._templates_by_column[relation][foreign_key.column].append(template)
        for (declaring_class, attribute_name), template in query.get_attributes().items():
            if (
                attribute_name in declaring_class.references
                and attribute_name not in declaring_class.spec.attributes
                and declaring_class.get_foreign_key_columns(attribute_name)
            ):
                continue
            columns = [
                _find_observed_column(model_class, attribute_name)
                for model_class in (declaring_class, *declaring_class.iter_descendants())
            ]
            for column_ref, markers in dict(columns).items():
                if column_ref:
                    relation = column_ref.chain[-1].target if column_ref.chain else declaring_class.relation
                    self._templates_by_column[relation][column_ref.column].append(template)
                    self._markers[relation, column_ref.column] += markers
            if columns[0][0] is None:
                self._latent_templates[
                    next(filter(None, map(ModelClass.get_declared_relation, declaring_class.get_ancestors())))
                ][attribute_name].append(template)

    def get_filled_columns(self, model_class: ModelClass) -> set[str]:
        """Return the columns of the own rows of `model_class` whose NULLs get sampled values."""
        relation = model_class.get_declared_relation()
        assert relation
        return set(self._templates_by_column[relation])

    def impute_table(
        self, table_name: str, source_rows: SqlExpr, columns: Mapping[str, str], model_classes: Sequence[ModelClass]
    ) -> ImputedTable:
        """Return a copy of `source_rows`, in the same order, with the sampled values imputed.

        Args:
            table_name: The name of the table in notes.
            columns: The SQL type of each column of `source_rows`.
            model_classes: The classes whose own rows are `source_rows`.
        """
        order_column = self._database.generate_name()
        rows = build.select({order_column: build.template("row_number() OVER ()")}, source_rows, star=True)
        values: dict[str, SqlExpr] = {column: build.column(column, "t") for column in columns}
        types, joins, notes, observations = dict(columns), [], [], dict(values)
        for class_index, model_class in enumerate(model_classes):
            relation, alias = model_class.get_declared_relation(), f"world{class_index}"
            assert relation
            templates_by_column, latent_templates = (
                self._templates_by_column[relation],
                self._latent_templates[relation],
            )
            templates = list(
                dict.fromkeys(
                    template
                    for group in (*templates_by_column.values(), *latent_templates.values())
                    for template in group
                )
            )
            if not templates:
                continue
            keys = (
                build.column(key_column if key_column in columns else order_column, "t") for key_column in relation.key
            )
            key_matches = (build.equal(key, build.column(f"k{index}", alias)) for index, key in enumerate(keys))
            joins.append(
                build.join(
                    self._select_world_values(model_class, relation, templates),
                    alias,
                    build.all_of(key_matches),
                    "LEFT",
                )
            )
            world_columns = {
                template: (build.column(f"v{index}", alias), build.column(f"s{index}", alias))
                for index, template in enumerate(templates)
            }
            for column, column_templates in templates_by_column.items():
                for marker in self._markers[relation, column]:
                    observations[column] = build.call("nullif", observations[column], marker)
                if not all(
                    self._can_store_values(self._get_cells(template), types[column]) for template in column_templates
                ):
                    types[column] = _choose_common_type(
                        [types[column], *(self._get_cells(template).sql_type for template in column_templates)]
                    )
                    noun = "state" if self._get_cells(column_templates[0]).states else "value"
                    notes.append(
                        f"{table_name}.{column} is {types[column]}, as {columns[column]} cannot hold every {noun}."
                    )
                is_drawn = [
                    build.template(
                        "NOT $seen AND $value IS NOT NULL",
                        seen=world_columns[template][1],
                        value=world_columns[template][0],
                    )
                    for template in column_templates
                ]
                sampled_values = [
                    build.cast(world_columns[template][0], types[column]) for template in column_templates
                ]
                values[column] = build.case(
                    zip(is_drawn, sampled_values, strict=True), build.cast(values[column], types[column])
                )
            for column_templates in latent_templates.values():
                column = deduplicate_names([*values, column_templates[0].name])[-1]
                notes += (
                    [f"{column_templates[0]} is in {table_name}.{column}, as its name was taken."]
                    if column != column_templates[0].name
                    else []
                )
                types[column] = _choose_common_type(
                    [self._get_cells(template).sql_type for template in column_templates]
                )
                values[column] = build.call(
                    "coalesce",
                    *(build.cast(world_columns[template][0], types[column]) for template in column_templates),
                )
        temp_table, row_count = self._database.create_temp_table(
            build.select(values, rows, joins=joins, order_by=[build.column(order_column, "t")])
        )
        changed_columns = [column for column, value in values.items() if not isinstance(value, exp.Column)]
        stored_values = [observations[column] for column in changed_columns if column in columns]
        imputed_count = self._count_non_null_cells(temp_table, [build.column(name, "t") for name in changed_columns])
        imputed_count -= self._count_non_null_cells(source_rows, stored_values)
        return ImputedTable(temp_table, types, row_count, imputed_count, notes)

    def _count_non_null_cells(self, rows: SqlExpr, values: Sequence[SqlExpr]) -> int:
        counts = [build.call("count", value) for value in values]
        return (
            self._database.fetch_rows(build.select({"n": build.fold_balanced(exp.Add, counts, 0)}, rows))[0][0]
            if counts
            else 0
        )

    def _get_cells(self, template: FactorTemplate) -> AttributeCells:
        return self._model.get_cells(template, np.arange(self._model.get_row_table(template).row_count))

    def _select_world_values(
        self, model_class: ModelClass, relation: Relation, templates: Sequence[FactorTemplate]
    ) -> SqlExpr:
        """Select, for each row of `model_class`, its key in `relation` and the sampled value of each of `templates`.

        The columns are `k<i>` for the key, `v<i>` for the value, and `s<i>` for whether that value is observed in the
        table.
        """
        row_table, join_path = (
            self._model.get_row_table(templates[0]),
            (model_class.subclass_join,) if model_class.subclass_join else (),
        )
        rows = np.arange(row_table.row_count)
        arrays = {ROW_ID_COLUMN: rows}
        own_keys = {
            f"k{index}": make_symbol(ColumnRef(join_path, key_column)) for index, key_column in enumerate(relation.key)
        }
        hierarchy_keys = {f"f{index}": key for index, key in enumerate(model_class.relation.build_key_columns())}
        columns: dict[str, SqlExpr] = {name: build.column(name, "t") for name in own_keys}
        for index, template in enumerate(templates):
            cells, own_table = self._get_cells(template), self._model.get_row_table(template)
            observed_value = own_table.get_column(template.observed_value) if template.observed_value else exp.Null()
            arrays[f"v{index}"] = cells.get_codes(self._variables, self._world_states)[0]
            arrays[f"s{index}"] = np.asarray(own_table.fetch_values(build.not_(build.is_null(observed_value))), bool)
            columns[f"v{index}"] = decode_cells(cells, build.column(f"v{index}", "cells"))
            columns[f"s{index}"] = build.column(f"s{index}", "cells")
        keys = [build.column(name, "t") for name in hierarchy_keys]
        joins = build_row_index_joins(row_table, keys, self._database.register_arrays(arrays))
        return build.select(columns, select_from(model_class.relation, own_keys | hierarchy_keys), joins=joins)

    def _can_store_values(self, cells: AttributeCells, sql_type: str) -> bool:
        """Return whether every state of `cells`, or every drawn number, survives a round trip through `sql_type`."""
        if not (domain := cells.states):
            numbers = cells.get_codes(self._variables, self._world_states)[0]
            number = decode_cells(cells, build.column("code"))
            stored_number = build.try_cast(build.try_cast(number, sql_type), cells.sql_type)
            is_changed = build.binary(exp.NullSafeNEQ, stored_number, number)
            table = self._database.register_arrays({"code": numbers})
            return not self._database.has_rows(build.select({}, table, star=True, where=is_changed))
        state_indices = np.flatnonzero([value is not None for value in domain.values])
        if domain.sql_type == sql_type or not len(state_indices):
            return True
        stored_value = build.try_cast(build_state_lookup(domain, build.column("place")), sql_type)
        is_lost = build.binary(exp.NEQ, build_state_index(stored_value, sql_type, domain), build.column("place"))
        lost_states = build.select(
            {}, self._database.register_arrays({"place": state_indices}), star=True, where=is_lost, limit=1
        )
        return not self._database.fetch_rows(lost_states)


def _choose_common_type(sql_types: Sequence[str]) -> str:
    """Return an SQL type that can hold the values of all of `sql_types`."""
    if len(set(sql_types)) == 1 and "NULL" not in sql_types[0]:
        return sql_types[0]
    if "BIGINT" in sql_types and set(sql_types) <= {"TINYINT", "SMALLINT", "INTEGER", "BIGINT"}:
        return "BIGINT"
    return "DOUBLE" if all(map(is_numeric, sql_types)) else "VARCHAR"
