"""The names by which statements refer to a row table, which numbers the rows of a relation, and joins on its ids."""

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr

ROW_ID_COLUMN = "_row"
ROW_TABLE_ALIAS = "row_table"


def build_row_id(alias: str = ROW_TABLE_ALIAS) -> SqlExpr:
    return build.column(ROW_ID_COLUMN, alias)


def join_on_row_id(source: SqlExpr, alias: str, left_alias: str = ROW_TABLE_ALIAS) -> exp.Join:
    """Build the inner join of `source`, as `alias`, to the table `left_alias`. Both have a column of row ids."""
    return build.join(source, alias, build.equal(build_row_id(left_alias), build_row_id(alias)))
