"""Loading tables, with their keys, into a new DuckDB database."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.collations import get_collation, resolve_collations
from prmdb_sql.database import Database
from prmdb_sql.errors import DatabaseError
from prmdb_sql.key_comments import TableKey, write_keys

TableName = tuple[str, str]


class TableSpec(NamedTuple):
    """The definition and contents of a table to create.

    Attributes:
        name: The schema and the table name.
        rows: A temporary table that has the `columns`.
        columns: The type of each column, spelled as in DuckDB's catalog.
    """

    name: TableName
    rows: exp.Table
    columns: Mapping[str, str]
    primary_key: tuple[str, ...] = ()
    foreign_keys: tuple[TableKey, ...] = ()
    not_null: frozenset[str] = frozenset()


def create_tables(database: Database, catalog: str, tables: Sequence[TableSpec], comment: str) -> None:
    """Create and populate `tables` in `catalog`, and set `comment` on each."""
    for table in tables:
        try:
            relation = _create_table(database, catalog, table, comment)
            database.execute(exp.Insert(this=relation, expression=build.select({}, table.rows, star=True)))
        except DatabaseError as error:
            raise DatabaseError(f"table {table.name[1]}", error.problem, error.fix) from None


def _create_table(database: Database, catalog: str, table: TableSpec, comment: str) -> exp.Table:
    columns = []
    for name, sql_type in resolve_collations(database, table.rows, table.columns).items():
        constraint_kinds: list[SqlExpr] = (
            [exp.NotNullColumnConstraint()] if name in {*table.not_null, *table.primary_key} else []
        )
        if collation := get_collation(sql_type):
            constraint_kinds.append(exp.CollateColumnConstraint(this=build.identifier(collation)))
        constraints = [exp.ColumnConstraint(kind=kind) for kind in constraint_kinds]
        columns.append(exp.ColumnDef(this=build.identifier(name), kind=exp.Var(this=sql_type), constraints=constraints))
    schema, name = table.name
    relation = build.table(name, schema, catalog)
    database.execute(exp.Create(this=build.table(schema, catalog), kind="SCHEMA", exists=True))
    database.execute(exp.Create(this=exp.Schema(this=relation, expressions=columns), kind="TABLE"))
    database.execute(exp.Comment(this=relation, kind="TABLE", expression=build.literal(comment)))
    write_keys(database, relation, table.primary_key, table.foreign_keys)
    return relation
