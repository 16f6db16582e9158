"""Code shared by the SQLite and PostgreSQL readers: table declarations, and type conversion of the copies in DuckDB."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database


class DeclaredForeignKey(NamedTuple):
    """A foreign key constraint. `target` is the referenced table, as (schema, name)."""

    columns: tuple[str, ...]
    target: tuple[str, str]
    target_columns: tuple[str, ...]


class TableDeclaration(NamedTuple):
    """The columns and constraints that an external database declares for a table.

    Attributes:
        columns: The type of each column, by the external database's own type names.
        is_key_enforced: Whether that database guarantees the primary key for the rows that are read.
    """

    columns: Mapping[str, str]
    primary_key: tuple[str, ...]
    foreign_keys: tuple[DeclaredForeignKey, ...]
    not_null: frozenset[str]
    is_key_enforced: bool


class ColumnConversion(NamedTuple):
    """A candidate type conversion of `column`.

    Attributes:
        value: The converted value, which is NULL where a cell cannot be converted.
        is_required: The condition on the cells that must be convertible. If None, all non-NULL cells must be.
    """

    column: str
    value: SqlExpr
    is_required: SqlExpr | None = None


def render_in_dialect(statement: SqlExpr, dialect: str) -> str:
    return build.rewrite_tree(statement, lambda _: None).sql(dialect=dialect, copy=False, comments=False)


def store_converted(
    database: Database, rows: SqlExpr, columns: Mapping[str, str], conversions: Sequence[ColumnConversion]
) -> exp.Table:
    """Copy `rows` to a temporary table, applying to each column the first of its `conversions` that loses no value.

    `columns` maps each output name to its column in `rows`.
    """
    converted_columns = _choose_conversions(database, rows, conversions)
    values = {name: converted_columns.get(column, build.column(column)) for name, column in columns.items()}
    return database.create_temp_table(build.select(values, rows))[0]


def _choose_conversions(
    database: Database, rows: SqlExpr, conversions: Sequence[ColumnConversion]
) -> dict[str, SqlExpr]:
    """Return the first lossless conversion of each column that has one."""
    loss_count_template = "count($cell) FILTER (WHERE $is_required AND $value IS NULL)"
    count_expressions = {
        f"n{index}": build.template(
            loss_count_template,
            cell=build.column(conversion.column),
            value=conversion.value,
            is_required=conversion.is_required or exp.true(),
        )
        for index, conversion in enumerate(conversions)
    }
    loss_counts = database.fetch_rows(build.select(count_expressions, rows))[0] if count_expressions else ()
    return {
        conversion.column: conversion.value
        for conversion, loss_count in reversed(list(zip(conversions, loss_counts, strict=True)))
        if not loss_count
    }


def is_unique_key(database: Database, rows: exp.Table, column_names: Sequence[str]) -> bool:
    """Return whether the columns `column_names` of `rows` have no NULL and no duplicate."""
    columns = [build.column(name) for name in column_names]
    is_violation = build.any_of([*map(build.is_null, columns), build.template("count(*) > 1")])
    return not database.has_rows(build.select({"found": build.literal(1)}, rows, group_by=columns, having=is_violation))
