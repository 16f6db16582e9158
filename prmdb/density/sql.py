"""Translation of expressions to SQL over DOUBLE values, in functions that both DuckDB and Spark have."""

import math
from collections.abc import Callable

from prmdb.density.expressions import Expression, fold_expression
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

_FORMULAS = {
    "add": "$a + $b",
    "subtract": "$a - $b",
    "multiply": "$a * $b",
    "divide": "$a / $b",
    "negate": "-$a",
    "power": "pow($a, $b)",
    "exp": "exp($a)",
    "expm1": "exp($a) - 1e0",
    "log": "ln($a)",
    "log1p": "ln(1e0 + $a)",
    "sqrt": "sqrt($a)",
    "tanh": "tanh($a)",
    "atan": "atan($a)",
    "abs": "abs($a)",
    "floor": "floor($a)",
    "sigmoid": "1e0 / (1e0 + exp(-$a))",
    "softplus": "($a + abs($a)) * 5e-1 + ln(1e0 + exp(-abs($a)))",
    "logaddexp": "CASE WHEN $a = $b THEN $a + ln(2e0) ELSE greatest($a, $b) + ln(1e0 + exp(-abs($a - $b))) END",
    "less": "CAST($a < $b AS DOUBLE)",
    "less_equal": "CAST($a <= $b AS DOUBLE)",
    "equal": "CAST($a = $b AS DOUBLE)",
    "and": "CAST($a = 1e0 AND $b = 1e0 AS DOUBLE)",
    "or": "CAST($a = 1e0 OR $b = 1e0 AS DOUBLE)",
    "not": "1e0 - $a",
    "is_null": "CAST($a IS NULL AS DOUBLE)",
    "where": "CASE WHEN $a = 1e0 THEN $b ELSE $c END",
}
SQL_OPERATORS = frozenset(_FORMULAS)


def build_sql(root: Expression, build_leaf: Callable[[Expression], SqlExpr]) -> SqlExpr:
    """Return the SQL for `root`, whose operators must be in `SQL_OPERATORS`.

    `build_leaf` returns the SQL of each leaf that is not a constant.
    """

    def build_node(node: Expression, operands: list[SqlExpr]) -> SqlExpr:
        if operands:
            return build.template(_FORMULAS[node.operator], **dict(zip("abc", operands, strict=False)))
        if not node.is_constant:
            return build_leaf(node)
        return build.cast(build.literal(None), "DOUBLE") if math.isnan(node.value) else build.literal(node.value)

    return fold_expression(root, build_node)
