"""The types that DuckDB's binder gives to subexpressions of a query."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database, classify_statement_error


class BoundType(NamedTuple):
    """A logical type from DuckDB's binder. `enum_values` is empty unless `name` is ENUM."""

    name: str
    enum_values: tuple[str, ...]


def infer_types(
    database: Database, query: SqlExpr, expressions: Sequence[SqlExpr], bind_tables: Callable[[SqlExpr], SqlExpr]
) -> list[set[BoundType]]:
    """Return the types of each of `expressions`, which are nodes of `query`. The query is not executed.

    Each expression is passed through a struct with a unique field name, and the field's type is read from the
    serialized plan. COLUMNS(…) can give several types, and an unused CTE none.

    Args:
        bind_tables: Replaces the table names in a query with relations whose scans DuckDB can serialize.
    """
    # Equal expressions of one SELECT share a field, so that they still match its GROUP BY.
    keys = {id(node): (id(node.find_ancestor(exp.Select)), build.render(node)) for node in expressions}
    fields = {key: database.generate_name() for key in keys.values()}

    def wrap_expression(node: SqlExpr) -> SqlExpr | None:
        if id(node) not in keys:
            return None
        field = fields[keys[id(node)]]
        value = build.rewrite_tree(node, lambda child: None if child is node else wrap_expression(child))
        struct = build.call(
            "struct_pack", exp.PropertyEQ(this=build.identifier(field), expression=build.parenthesize(value))
        )
        return build.call("struct_extract", struct, build.literal(field))

    types_by_field = defaultdict[str, set[BoundType]](set)

    def collect_field_type(node: dict[str, Any]) -> dict[str, Any]:
        match node:
            case {"first": str(field), "second": {"id": str(name)} as field_type}:
                values = field_type["type_info"]["values"] if name == "ENUM" else ()
                types_by_field[field].add(BoundType(name, tuple(values)))
        return node

    text = build.render(bind_tables(build.rewrite_tree(query, wrap_expression)))
    ((plan,),) = database.fetch_rows(build.select({"plan": build.call("json_serialize_plan", build.literal(text))}))
    if (result := json.loads(plan, object_hook=collect_field_type))["error"]:
        raise classify_statement_error(result["error_message"].split("\n")[0])
    return [types_by_field[fields[keys[id(node)]]] for node in expressions]
