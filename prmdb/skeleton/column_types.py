"""Column types together with their collations."""

from prmdb.skeleton.classes import Skeleton, get_column_type
from prmdb.skeleton.rows import ColumnRef, Relation, select_from
from prmdb_sql.build import SqlExpr
from prmdb_sql.collations import BINARY, apply_collation, get_collation, resolve_collations


class _CollatedTypeCache(dict[Relation, dict[str, str]]):
    """The collated type of each column, by relation."""


def get_collated_type(skeleton: Skeleton, relation: Relation, column_ref: ColumnRef) -> str:
    """Return the type of `column_ref`, as a CollatedVarchar if it has a collation."""
    if (sql_type := get_column_type(relation, column_ref)) != "VARCHAR":
        return sql_type
    owner = column_ref.chain[-1].target if column_ref.chain else relation
    if owner not in (cache := skeleton.get_cache(_CollatedTypeCache)):
        cache[owner] = resolve_collations(skeleton.database, owner.table_expression, owner.columns)
    return cache[owner][column_ref.column]


def remove_collation(skeleton: Skeleton, relation: Relation, expression: SqlExpr) -> SqlExpr:
    """Return the deterministic `expression`, with binary collation if it is collated text."""
    types = {"value": skeleton.infer_type(relation, expression)}
    value_type = resolve_collations(skeleton.database, select_from(relation, {"value": expression}), types)["value"]
    return apply_collation(expression, BINARY if get_collation(value_type) else None)
