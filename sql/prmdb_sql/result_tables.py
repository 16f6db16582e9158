"""The tables that a run publishes besides its marginals: factors and draws."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.row_ids import ROW_TABLE_ALIAS
from prmdb_sql.views import deduplicate_names


class ResultTable(NamedTuple):
    """The rows of `query`, to publish as they are in a view called `name`.

    Attributes:
        key_types: The source type of each key column of `query`.
    """

    name: str
    query: SqlExpr
    key_types: Mapping[str, str]
    method: str = "exact"


def build_result_table(
    name: str,
    keys: Sequence[tuple[str, SqlExpr, str]],
    values: Sequence[tuple[str, SqlExpr]],
    source: SqlExpr,
    joins: Sequence[exp.Join],
    leading: Sequence[tuple[str, SqlExpr]] = (),
) -> ResultTable:
    """Select the columns `leading`, `keys` and `values` from `source`, whose alias is `ROW_TABLE_ALIAS`.

    A column is a name and an expression, and a key also has its source type. A repeated name gets a suffix.
    """
    columns = [*leading, *(key[:2] for key in keys), *values]
    names = deduplicate_names([column_name for column_name, _ in columns])
    expressions = dict(zip(names, (expression for _, expression in columns), strict=True))
    key_types = dict(zip(names[len(leading) :], (key[2] for key in keys), strict=False))
    return ResultTable(name, build.select(expressions, source, ROW_TABLE_ALIAS, joins=joins), key_types)
