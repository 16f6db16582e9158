"""Recognition of a class whose `sql` only adds columns to the rows of one table, as those from `init` do."""

from typing import NamedTuple

from sqlglot import exp

from prmdb.skeleton.classes import ModelClass
from prmdb.skeleton.queries import get_qualified_name
from prmdb.source.open_source import Source
from prmdb.source.tables import SourceTable
from prmdb_sql import build
from prmdb_sql.build import SqlExpr


class _Extension(NamedTuple):
    """A query that has every row and column of `table`.

    Attributes:
        is_ordered: Whether it has the rows once each, in the table's order.
        position_names: Its columns that hold the row's position in the table.
    """

    table: SourceTable
    is_ordered: bool = True
    position_names: frozenset[str] = frozenset()


def find_extended_table(source: Source, model_class: ModelClass) -> SourceTable | None:
    """Return the table to which the `sql` of `model_class` adds columns, if the class's key identifies its rows."""
    relation = model_class.get_declared_relation()
    if not (relation and model_class.spec.sql and (extension := _trace_query(source, model_class.spec.sql))):
        return None
    if set(relation.key) <= extension.table.columns.keys():
        return extension.table
    key_name, *other_names = relation.key
    aliases = {node.alias.lower() for node in model_class.spec.sql.find_all(exp.Alias)}
    is_implicit_position = (
        extension.is_ordered and not model_class.spec.key and key_name.lower() not in {*aliases, "id"}
    )
    is_position = is_implicit_position or key_name.lower() in extension.position_names
    return extension.table if is_position and not other_names else None


def _trace_query(source: Source, query: SqlExpr) -> _Extension | None:
    if isinstance(query, exp.Table | exp.Subquery):
        if _list_clauses(query) - {"this", "db", "catalog", "alias"} or query.alias_column_names:
            return None
        if isinstance(query, exp.Subquery):
            return _trace_query(source, query.this)
        table = source.get_table(get_qualified_name(query)) if isinstance(query.this, exp.Identifier) else None
        return _Extension(table) if table else None
    if not isinstance(query, exp.Select) or _list_clauses(query) - {"joins"} != {"expressions", "from_"}:
        return None
    rows, joins = query.args["from_"].this, query.args.get("joins") or ()
    first_item, *other_items = query.expressions
    is_qualified = isinstance(first_item, exp.Column) and first_item.table.lower() == rows.alias_or_name.lower()
    star = first_item.this if is_qualified else first_item
    if not isinstance(star, exp.Star) or _list_clauses(star) or any(join.side != "LEFT" for join in joins):
        return None
    if not (extension := _trace_query(source, rows)):
        return None
    is_ordered, position_sql = extension.is_ordered and not joins, build.render(build.template("row_number() OVER ()"))
    windows = [item for item in other_items if item.find(exp.Window)]
    position_names = {item.alias.lower() for item in windows if build.render(item.unalias()) == position_sql}
    # Any other window may reorder the rows.
    is_ordered &= len(position_names) == len(windows)
    return _Extension(extension.table, is_ordered, extension.position_names.union(position_names if is_ordered else ()))


def _list_clauses(node: SqlExpr) -> set[str]:
    return {name for name, value in node.args.items() if value}
