"""The in-memory form of an imported model, and the formatting of CPTs as `p` declarations."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import product
from typing import NamedTuple

import numpy as np

from prmdb.arrays import FloatArray
from prmdb.model.quoting import format_equality
from prmdb.model.spec import State
from prmdb.model.states import DeclaredStates
from prmdb.model.yaml_writer import (
    format_block_cases,
    format_flow_mapping,
    format_scalar,
    format_sql_scalar,
    indent_lines,
)
from prmdb_sql.views import deduplicate_names

# A CPT with more rows than this is more readable, and faster to load, as a stored table.
MAX_INLINE_CASES = 32
_STATE_DTYPES: dict[type, type] = {str: object, Decimal: float}


class CptParent(NamedTuple):
    """A parent in a CPT. `name` is its column name in a stored table, and `sql` is the expression that reads it."""

    name: str
    sql: str
    states: DeclaredStates


class ImportedModel:
    """An imported model that has not been written yet.

    `class_lines` are the YAML lines under `classes`. `tables` maps each table name to its columns; a column of dtype
    object holds strings.
    """

    def __init__(self, notes: Iterable[str] = ()) -> None:
        self.class_lines: list[str] = []
        self.tables: dict[str, Mapping[str, np.ndarray]] = {}
        self.notes = list(notes)
        self.example_query = ""
        # For each class: its name, row count and attribute count.
        self.summary: list[tuple[str, int, int]] = []

    def add_table(self, preferred_name: str, columns: Mapping[str, np.ndarray]) -> str:
        """Add a table under a sanitized, unique form of `preferred_name`, and return that name."""
        name = deduplicate_names(
            [*self.tables, "".join(character if character.isalnum() else "_" for character in preferred_name)]
        )[-1]
        self.tables[name] = columns
        return name

    def declare_cpt(
        self, table_name: str, parents: Sequence[CptParent], states: DeclaredStates, table: FloatArray
    ) -> list[str]:
        """Return the lines of the `p` for `table`, which has an axis for each of `parents` and a last axis for
        `states`.

        A CPT with more than `MAX_INLINE_CASES` rows is added as a stored table, named after `table_name`.
        """
        if table.size > MAX_INLINE_CASES * len(states):
            parent_columns = deduplicate_names(["state", "probability", *(parent.name for parent in parents)])[2:]
            table_columns = convert_to_long_format(
                [*parent_columns, "state"], [*(parent.states for parent in parents), states], table
            )
            join_columns = zip(parent_columns, (parent.sql for parent in parents), strict=True)
            return [f"p: {format_stored_distribution(self.add_table(table_name, table_columns), join_columns)}"]
        return format_cpt_rows(
            parents, [format_distribution(states, row) for row in table.reshape(-1, len(states)).tolist()]
        )


def convert_to_long_format(
    column_names: Sequence[str], axis_states: Sequence[DeclaredStates], table: FloatArray
) -> dict[str, np.ndarray]:
    """Return columns with one row per nonzero cell of `table`: its state on each axis, and its `probability`."""
    nonzero_indices = np.nonzero(table)
    state_arrays = (np.array(states, _STATE_DTYPES.get(type(states[0]))) for states in axis_states)
    return {
        name: state_array[indices]
        for name, state_array, indices in zip(column_names, state_arrays, nonzero_indices, strict=True)
    } | {"probability": table[nonzero_indices]}


def format_stored_distribution(table_name: str, join_columns: Iterable[tuple[str, str]]) -> str:
    """Return the YAML of a distribution stored in `table_name`. `join_columns` pairs column names with SQL
    expressions.
    """
    columns = format_flow_mapping(
        (format_scalar(column), format_sql_scalar(sql, in_flow=True)) for column, sql in join_columns
    )
    return format_flow_mapping([("table", format_scalar(table_name)), ("on", columns)])


def format_distribution(states: DeclaredStates, values: Sequence[float | str]) -> str:
    """Return a YAML mapping from `states` to `values`, omitting zeros. A string in `values` is a SQL expression."""
    return format_flow_mapping(
        (format_scalar(state), format_sql_scalar(value, in_flow=True) if isinstance(value, str) else repr(value))
        for state, value in zip(states, values, strict=True)
        if value
    )


def format_cpt_rows(parents: Sequence[CptParent], rows: Sequence[str]) -> list[str]:
    """Return the lines of a `p`, given the formatted distribution of each configuration of `parents`.

    The most common of `rows` becomes the `else` case.
    """
    ((default_row, count),) = Counter(rows).most_common(1)
    cases = zip(product(*(parent.states for parent in parents)), rows, strict=True)
    if count == 1 and parents:
        return format_cpt_cases(parents, list(cases))
    return format_cpt_cases(
        parents, [*(case for case in cases if case[1] != default_row), ((None,) * len(parents), default_row)]
    )


def format_cpt_cases(parents: Sequence[CptParent], cases: Sequence[tuple[Sequence[State | None], str]]) -> list[str]:
    """Return the lines of a `p` in which the first matching one of `cases` applies. A parent state of None is a
    wildcard.
    """
    formatted_cases: list[tuple[str, str]] = []
    for states, distribution in cases:
        if not parents:
            return [f"p: {distribution}"]
        conditions = [
            format_equality(parent.sql, state)
            for parent, state in zip(parents, states, strict=True)
            if state is not None
        ]
        if not conditions and not formatted_cases:
            # Add a redundant case, so that the parents remain parents although the distribution ignores them.
            formatted_cases.append(
                (
                    format_sql_scalar(
                        " AND ".join(format_equality(parent.sql, parent.states[0]) for parent in parents)
                    ),
                    distribution,
                )
            )
        formatted_cases.append((format_sql_scalar(" AND ".join(conditions) or "else"), distribution))
        if not conditions:
            break
    return ["p:", *indent_lines(format_block_cases(formatted_cases))]
