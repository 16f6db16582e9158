"""Lineage of two columns whose order is the outcome, such as `winner` and `loser`. Sorting them hides it."""

from dataclasses import replace

from sqlglot import exp

from prmdb.learning.backtest.lineage import ColumnLineage
from prmdb_sql.build import SqlExpr


def tag_sorted_pair(node: SqlExpr, column: ColumnLineage) -> ColumnLineage:
    """Return `column`, the lineage of `node`, with `sorted_pair` set on its origins if `node` sorts two columns."""
    pair = tuple(sorted({origin.key for origin in column.origins}))
    is_sorting = (
        isinstance(node, exp.Anonymous) and node.name.lower() in ("least", "greatest") and len(node.expressions) == 2
    )
    if len(pair) != 2 or not (is_sorting or _is_orientation_factor(node)):
        return column
    return replace(
        column,
        origins=frozenset(origin._replace(sorted_pair=pair) for origin in column.origins),
        direct=frozenset((scan, origin._replace(sorted_pair=pair)) for scan, origin in column.direct),
    )


def _is_orientation_factor(node: SqlExpr) -> bool:
    """Return whether `node` is the `CASE` in `x * CASE WHEN a < b THEN 1 ELSE -1 END`, where `x` reads a column."""
    if not isinstance(node, exp.Case) or len(branches := node.args["ifs"]) != 1:
        return False
    product = node.parent
    while isinstance(product, exp.Paren):
        product = product.parent
    signs = [
        value and value.is_number and value.to_py() for value in (branches[0].args["true"], node.args.get("default"))
    ]
    return (
        signs == [1, -1]
        and isinstance(branches[0].this.unnest(), exp.LT)
        and isinstance(product, exp.Mul)
        and product.expression.unnest() is node
        and product.this.find(exp.Column) is not None
    )
