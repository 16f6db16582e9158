"""Collations of text values, which DuckDB applies in comparisons but omits from its type names."""

import json
from collections.abc import Mapping

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.errors import DatabaseError

BINARY = "binary"
NOCASE = "nocase"


class CollatedVarchar(str):
    """The type name VARCHAR, for values that compare by `collation`."""

    collation: str

    @classmethod
    def from_collation(cls, collation: str) -> CollatedVarchar:
        sql_type = cls("VARCHAR")
        sql_type.collation = collation
        return sql_type

    def __repr__(self) -> str:
        return f"VARCHAR COLLATE {self.collation}"


def get_collation(sql_type: str) -> str | None:
    return sql_type.collation if isinstance(sql_type, CollatedVarchar) else None


def apply_collation(expression: SqlExpr, collation: str | None) -> SqlExpr:
    """Return `expression` with an explicit `collation`, such as nocase.noaccent, or unchanged for None."""
    if collation is None:
        return expression
    return exp.Paren(this=exp.Collate(this=build.parenthesize(expression), expression=build.identifier(collation)))


def resolve_collations(database: Database, query: SqlExpr, types: Mapping[str, str]) -> dict[str, str]:
    """Return `types`, the types of columns of `query`, with a CollatedVarchar for each collated column.

    The query is not run: the optimizer reduces it to an empty result, whose serialized plan has the full types.
    """
    names = [name for name, sql_type in types.items() if sql_type == "VARCHAR"]
    if not names:
        return dict(types)
    statement = build.render(build.select({name: build.column(name, "t") for name in names}, query, limit=0))
    serialized = build.template("json_serialize_plan($statement, optimize := true)", statement=build.literal(statement))
    ((plan,),) = database.fetch_rows(build.select({"plan": serialized}))
    match json.loads(plan):
        case {"plans": [{"return_types": column_types}]}:
            collations = ((column_type["type_info"] or {}).get("collation") for column_type in column_types)
            pairs = zip(names, collations, strict=True)
            return {
                **types,
                **{name: CollatedVarchar.from_collation(collation) for name, collation in pairs if collation},
            }
    raise DatabaseError("DuckDB", "cannot read the collation of a text column", "enable the connection's optimizers")


def build_identity_key(expression: SqlExpr, sql_type: str) -> SqlExpr | None:
    """Build a key that separates values of `sql_type` that are equal but distinguishable, or None if it has none.

    Examples are 'a' and 'A' under NOCASE, and the intervals of 1 month and 30 days.
    """
    if get_collation(sql_type):
        return apply_collation(expression, BINARY)
    return build.cast(expression, "VARCHAR") if "INTERVAL" in sql_type or "VARIANT" in sql_type else None
