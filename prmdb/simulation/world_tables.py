"""The tables that a simulated query reads in each world, and the lateral join that runs it on a batch of worlds."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from sqlglot import exp

from prmdb.arrays import IntArray, concat_ints
from prmdb.compiler.query import CompiledQuery
from prmdb.errors import QuestionError, format_list, suggest_name
from prmdb.ir.domains import is_text_order
from prmdb.ir.graph import QueryTarget
from prmdb.simulation.cells import AttributeCells, decode_cells, list_uncertain_variables
from prmdb.simulation.query import SimulationQuery, guard_arbitrary_values
from prmdb.simulation.state_order import TextStates, apply_state_order, cast_to_states
from prmdb.simulation.worlds import WorldModel, build_row_index_joins
from prmdb.skeleton.classes import ModelClass
from prmdb.skeleton.queries import substitute_tables
from prmdb.skeleton.rows import make_symbol, select_from
from prmdb.source.csv.ambiguity import check_query_unambiguous
from prmdb.source.tables import SourceTable
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.row_ids import ROW_ID_COLUMN

_MEMBERSHIP_COLUMN = "belongs"


class ClassProjection(NamedTuple):
    """The plain columns and attributes of a class that a query can read, in the order of the class's table."""

    model_class: ModelClass
    columns: dict[str, SqlExpr | QueryTarget]
    # Under type uncertainty, whether a row is in the class.
    membership: QueryTarget | None

    def list_targets(self) -> list[QueryTarget]:
        return [column for column in (*self.columns.values(), self.membership) if isinstance(column, QueryTarget)]


class WorldQueryInputs:
    """The classes, tables and columns that a simulated query reads.

    A table name resolves to the class of that name, else to the class defined on that table, else to the source's
    table.
    """

    def __init__(self, compiled_query: CompiledQuery, query: SimulationQuery) -> None:
        self.query, self.skeleton = query, compiled_query.skeleton
        self._attributes, self._sampled_keys = (
            compiled_query.compile_all_targets(),
            compiled_query.compiled_model.foreign_key_templates,
        )
        self.resolved_tables = {
            table_use.name: self._resolve_table(table_use.name) for table_use in query.table_references
        }
        column_sets = (
            resolved.relation.columns if isinstance(resolved, ModelClass) else resolved.columns
            for resolved in self.resolved_tables.values()
        )
        check_query_unambiguous(self.skeleton.source.loaded_tables, query.tree, column_sets)
        fully_read = [
            self.resolved_tables[table_use.name] for table_use in query.table_references if table_use.reads_all_columns
        ]
        self.projections = {
            model_class: ClassProjection(
                model_class,
                {
                    name: column
                    for name, column in self._list_columns(model_class)
                    if self._is_column_read(name, model_class in fully_read)
                },
                compiled_query.compile_membership_target(model_class),
            )
            for model_class in self.resolved_tables.values()
            if isinstance(model_class, ModelClass)
        }

    def list_targets(self) -> list[QueryTarget]:
        return [target for projection in self.projections.values() for target in projection.list_targets()]

    def iter_column_names(self) -> Iterator[str]:
        for resolved in self.resolved_tables.values():
            yield from dict(self._list_columns(resolved)) if isinstance(resolved, ModelClass) else resolved.columns

    def _is_column_read(self, name: str, reads_all_columns: bool) -> bool:
        return reads_all_columns or name.lower() in self.query.identifiers

    def _list_columns(self, model_class: ModelClass) -> list[tuple[str, SqlExpr | QueryTarget]]:
        """Return the name and the expression or target of each column of `model_class`.

        A target replaces a plain column.
        """
        plain_columns = {
            name: (column_ref.column, make_symbol(column_ref)) for name, column_ref in model_class.columns.items()
        }
        sampled_columns = {target.text.lower(): (target.text, target) for target in self._attributes[model_class]}
        for (owner_class, column), template in self._sampled_keys.items():
            if owner_class in model_class.get_ancestors():
                row_filter = model_class.build_membership() if model_class.superclass else None
                sampled_columns[column.column.lower()] = (
                    column.column,
                    QueryTarget(column.column, template, row_filter, model_class),
                )
        return list((plain_columns | sampled_columns).values())

    def _resolve_table(self, name: str) -> ModelClass | SourceTable:
        model_classes, source = self.skeleton.classes, self.skeleton.source
        if name in model_classes and not model_classes[name].has_rows:
            problem = (
                f"{model_classes[name].name} has no rows: its generic instances have no keys, and may "
                f"be infinite in number"
            )
            raise QuestionError(self.query.location, problem, "give their owner an attribute that reads them")
        if name in model_classes:
            return model_classes[name]
        if (table := source.get_table(name)) is None:
            known_names = [*source.list_table_names(), *(model_class.name for model_class in model_classes.values())]
            raise QuestionError(
                self.query.location, f"there is no class or table {name}", suggest_name(name, known_names)
            )
        table_classes = [
            model_class
            for model_class in model_classes.values()
            if model_class.table and model_class.table.name == table.name
        ]
        if (table_classes := [model_class for model_class in table_classes if self._attributes[model_class]])[1:]:
            problem = f"the table {table.name} holds more than one class: {format_list(table_classes)}"
            raise QuestionError(self.query.location, problem, "write the name of one of them")
        return table_classes[0] if table_classes else table


class _ClassTable:
    """The table of one class across worlds.

    Rows that are equal in every world are stored once; only the others are sampled.
    """

    def __init__(self, database: Database, model: WorldModel, projection: ClassProjection) -> None:
        self.projection, model_class, targets = projection, projection.model_class, projection.list_targets()
        self._column_aliases = {name: f"c{index}" for index, name in enumerate(projection.columns)}
        aliases = {
            **self._column_aliases,
            **({projection.membership.text: _MEMBERSHIP_COLUMN} if projection.membership else {}),
        }
        plain_columns = {
            self._column_aliases[name]: expression
            for name, expression in projection.columns.items()
            if not isinstance(expression, QueryTarget)
        }
        keys = {f"k{index}": key for index, key in enumerate(model_class.relation.build_key_columns())}
        rows = select_from(model_class.relation, keys | plain_columns, model_class.build_membership())
        self.text_states = {
            name: TextStates(str(target.template), tuple(map(str, target.template.state_order or ())))
            for name, target in projection.columns.items()
            if isinstance(target, QueryTarget) and is_text_order(target.template.state_order)
        }
        self.cells: dict[str, AttributeCells] = {}
        self._uncertain_indices = self._uncertain_rows = concat_ints()
        if targets:
            row_indices = model.find_rows(targets[0])
            self.cells = {
                aliases[cell_target.text]: model.get_cells(cell_target.template, row_indices) for cell_target in targets
            }
            is_uncertain = np.any([cells.variables >= 0 for cells in self.cells.values()], axis=0)
            self._uncertain_indices, self._uncertain_rows = (
                np.flatnonzero(is_uncertain),
                row_indices[is_uncertain].astype(np.int32),
            )
            codes = {name: cells.get_certain_codes() for name, cells in self.cells.items()}
            cell_table = database.register_arrays({ROW_ID_COLUMN: row_indices, "is_open": is_uncertain, **codes})
            joins = build_row_index_joins(
                model.get_row_table(targets[0].template), [build.column(key, "t") for key in keys], cell_table
            )
            index_columns = {name: build.column(name, "cells") for name in (ROW_ID_COLUMN, "is_open")}
            rows = build.select(index_columns | self._decode_states("cells"), rows, star=True, joins=joins)
        self.table, self.row_count = database.create_temp_table(rows)

    def _decode_states(self, alias: str) -> dict[str, SqlExpr]:
        """Return an expression for each attribute's value, from its column of codes in the table `alias`."""
        return {name: decode_cells(cells, build.column(name, alias)) for name, cells in self.cells.items()}

    def _build_select(self, values: dict[str, SqlExpr], **clauses: Any) -> SqlExpr:
        """Select the class's member rows under the query's column names, with `values` replacing the stored columns."""
        if self.projection.membership:
            is_member = values.get(_MEMBERSHIP_COLUMN, build.column(_MEMBERSHIP_COLUMN, "t"))
            clauses["where"] = build.all_of([is_member, *filter(None, [clauses.get("where")])])
        columns = {name: values.get(alias, build.column(alias, "t")) for name, alias in self._column_aliases.items()}
        columns |= {name: cast_to_states(columns[name], states) for name, states in self.text_states.items()}
        return build.select(columns or {self.table.name: build.literal(1)}, self.table, **clauses)

    def select_stored_rows(self) -> SqlExpr:
        """Select the stored rows, whose column types, but not whose uncertain values, are those of every world."""
        return self._build_select({})

    def select_world_rows(
        self, batch_database: Database, world_index: SqlExpr, variables: IntArray, world_states: Any
    ) -> SqlExpr:
        """Select the rows of world `world_index`: the certain rows, and the others with states in `world_states`."""
        if not len(self._uncertain_indices):
            return self.select_stored_rows()
        arrays = {
            name: cells.get_codes(variables, world_states, self._uncertain_indices).ravel()
            for name, cells in self.cells.items()
        }
        arrays["world"] = np.repeat(np.arange(len(world_states), dtype=np.int32), len(self._uncertain_indices))
        arrays[ROW_ID_COLUMN] = np.tile(self._uncertain_rows, len(world_states))
        is_same_row = build.equal(build.column(ROW_ID_COLUMN, "t"), build.column(ROW_ID_COLUMN, "drawn"))
        uncertain_rows = self._build_select(
            self._decode_states("drawn"),
            joins=[build.join(batch_database.register_arrays(arrays), "drawn", is_same_row)],
            where=build.equal(build.column("world", "drawn"), world_index),
        )
        return build.union_all([self._build_select({}, where=build.not_(build.column("is_open", "t"))), uncertain_rows])


class WorldTables:
    """Builds the statements that run a query on sampled worlds.

    `variables` are the unobserved variables that it reads.
    """

    def __init__(self, query_inputs: WorldQueryInputs, model: WorldModel) -> None:
        database = query_inputs.skeleton.database
        self._class_tables = {
            model_class: _ClassTable(database, model, projection)
            for model_class, projection in query_inputs.projections.items()
        }
        self._cte_names = {model_class: database.generate_name() for model_class in self._class_tables}
        self._world_alias = database.generate_name()
        relations = {
            name: build.table(self._cte_names[resolved]) if isinstance(resolved, ModelClass) else resolved.relation
            for name, resolved in query_inputs.resolved_tables.items()
        }
        self._query_inputs, self._relations = query_inputs, relations
        self._query = self._bind_tables(query_inputs.query.tree)
        tables = self._class_tables.values()
        self.variables = concat_ints(
            *(list_uncertain_variables(cells) for table in tables for cells in table.cells.values())
        )
        self.cells_per_world = sum(table.row_count * (len(table.projection.columns) + 1) for table in tables)

    def _bind_tables(self, query: SqlExpr) -> exp.Select:
        return build.select({}, substitute_tables(query, lambda name: self._relations[name.lower()]), star=True)

    @cached_property
    def _executable_query(self) -> exp.Select:
        """The query to run. `_query` only gives the column names, which the added casts and guards would change."""
        text_states = [states for table in self._class_tables.values() for states in table.text_states.values()]
        database, query = self._query_inputs.skeleton.database, self._query_inputs.query
        if not text_states:
            return self._bind_tables(guard_arbitrary_values(query.tree))
        column_types = {
            name: database.get_column_types(self._class_tables[resolved].select_stored_rows())
            if isinstance(resolved, ModelClass)
            else resolved.columns
            for name, resolved in self._query_inputs.resolved_tables.items()
        }
        return self._bind_tables(guard_arbitrary_values(apply_state_order(database, query, column_types, text_states)))

    def build_schema_query(self) -> SqlExpr:
        """Return the query over the stored rows, from which only the column names and types are meaningful."""
        ctes = {
            self._cte_names[model_class]: table.select_stored_rows()
            for model_class, table in self._class_tables.items()
        }
        return build.with_ctes(ctes, self._query)

    def build_batch_query(
        self, batch_database: Database, variables: IntArray, world_states: Any, column_aliases: list[str]
    ) -> SqlExpr:
        """Select each world's distinct result rows under `column_aliases`, with its 0-based index as `world`."""
        world_index = build.column(self._world_alias, self._world_alias)
        ctes = {
            self._cte_names[model_class]: table.select_world_rows(batch_database, world_index, variables, world_states)
            for model_class, table in self._class_tables.items()
        }
        lateral_query = exp.Lateral(
            this=exp.Subquery(this=build.with_ctes(ctes, self._executable_query)),
            alias=exp.TableAlias(this=build.identifier("answer"), columns=list(map(build.identifier, column_aliases))),
        )
        return build.select(
            {"world": world_index, **{alias: build.column(alias, "answer") for alias in column_aliases}},
            batch_database.register_arrays({self._world_alias: np.arange(len(world_states), dtype=np.int32)}),
            self._world_alias,
            joins=[exp.Join(this=lateral_query)],
            distinct=True,
        )
