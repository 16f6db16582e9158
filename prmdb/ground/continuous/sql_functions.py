"""DuckDB's scalar functions and operators as expressions over floats, with SQL's treatment of NULL."""

import math
from collections.abc import Callable
from functools import partial, reduce

from sqlglot import exp

from prmdb.density.expressions import NULL, ZERO, Expression, Operand, apply_operator
from prmdb.density.folding import build_strict_operation

type BuildExpression = Callable[..., Expression]

_exp, _log, _less, _equal, _not, _where = (
    partial(apply_operator, name) for name in ("exp", "log", "less", "equal", "not", "where")
)
_is_null, _floor, _abs, _sign = (partial(apply_operator, name) for name in ("is_null", "floor", "abs", "sign"))


def build_coalesce(*values: Expression) -> Expression:
    return reduce(lambda fallback, value: _where(_is_null(value), fallback, value), reversed(values))


def build_greatest(*values: Expression) -> Expression:
    """Return the largest of the `values` that are not NULL."""
    return reduce(lambda left, right: _where(_is_null(left), right, _where(_less(left, right), right, left)), values)


def build_least(*values: Expression) -> Expression:
    """Return the smallest of the `values` that are not NULL."""
    return reduce(lambda left, right: _where(_is_null(left), right, _where(_less(right, left), right, left)), values)


def build_truncation(value: Expression) -> Expression:
    return _sign(value) * _floor(_abs(value))


def build_rounding(value: Expression, digit_count: Expression = ZERO) -> Expression:
    """Return `value` rounded half away from zero."""
    scale = apply_operator("power", 10, digit_count)
    return _sign(value) * _floor(_abs(value) * scale + 0.5) / scale


def build_not_distinct(left: Expression, right: Operand) -> Expression:
    return build_coalesce(_equal(left, right), apply_operator("and", _is_null(left), _is_null(right)))


def _build_arithmetic(operator: str, left: Expression, right: Expression) -> Expression:
    """Return the operation, with a test for NULL if simplification drops an operand, as in `0 * x`."""
    result = apply_operator(operator, left, right)
    return build_strict_operation(operator, left, right) if result.is_constant else result


def _build_modulo(dividend: Expression, divisor: Expression) -> Expression:
    return dividend - divisor * build_truncation(dividend / divisor)


def _build_logarithm(*arguments: Expression) -> Expression:
    return _log(arguments[-1]) / (_log(arguments[0]) if arguments[1:] else math.log(10))


_SAME_NAMES = ("exp", "sqrt", "sin", "cos", "tanh", "atan", "abs", "sign", "floor", "lgamma")
FUNCTIONS: dict[str, BuildExpression] = {
    **{name: partial(apply_operator, name) for name in _SAME_NAMES},
    **dict.fromkeys(("coalesce", "ifnull"), build_coalesce),
    **dict.fromkeys(("ceil", "ceiling"), lambda value: -_floor(-value)),
    **dict.fromkeys(("log", "log10"), _build_logarithm),
    **dict.fromkeys(("pow", "power"), partial(_build_arithmetic, "power")),
    "ln": _log,
    "log2": lambda value: _log(value) / math.log(2),
    "cbrt": lambda value: _sign(value) * _abs(value) ** (1 / 3),
    "tan": lambda value: apply_operator("sin", value) / apply_operator("cos", value),
    "sinh": lambda value: (_exp(value) - _exp(-value)) / 2,
    "cosh": lambda value: (_exp(value) + _exp(-value)) / 2,
    "asinh": lambda value: _log(value + apply_operator("sqrt", value * value + 1)),
    "atanh": lambda value: (apply_operator("log1p", value) - apply_operator("log1p", -value)) / 2,
    "asin": lambda value: apply_operator("atan", value / apply_operator("sqrt", 1 - value * value)),
    "acos": lambda value: math.pi / 2 - FUNCTIONS["asin"](value),
    "radians": lambda value: value * (math.pi / 180),
    "degrees": lambda value: value * (180 / math.pi),
    "greatest": build_greatest,
    "least": build_least,
    "nullif": lambda value, other: _where(_equal(value, other), NULL, value),
    "round": build_rounding,
    "trunc": build_truncation,
    "mod": _build_modulo,
}

OPERATORS_BY_NODE_TYPE: dict[type, BuildExpression] = {
    exp.Add: partial(apply_operator, "add"),
    exp.Sub: partial(apply_operator, "subtract"),
    exp.Mul: partial(_build_arithmetic, "multiply"),
    exp.Div: partial(_build_arithmetic, "divide"),
    exp.Pow: partial(_build_arithmetic, "power"),
    exp.Neg: partial(apply_operator, "negate"),
    exp.Mod: _build_modulo,
    exp.And: partial(apply_operator, "and"),
    exp.Or: partial(apply_operator, "or"),
    exp.Not: _not,
}

# These apply to the codes of texts too.
EQUALITIES: dict[type, BuildExpression] = {
    exp.EQ: _equal,
    exp.NEQ: lambda left, right: _not(_equal(left, right)),
    exp.NullSafeEQ: build_not_distinct,
    exp.NullSafeNEQ: lambda left, right: _not(build_not_distinct(left, right)),
    exp.In: lambda value, *items: reduce(partial(apply_operator, "or"), (_equal(value, item) for item in items)),
}

INEQUALITIES: dict[type, BuildExpression] = {
    exp.LT: _less,
    exp.LTE: partial(apply_operator, "less_equal"),
    exp.GT: lambda left, right: _less(right, left),
    exp.GTE: lambda left, right: apply_operator("less_equal", right, left),
    exp.Between: lambda value, low, high: apply_operator(
        "and", apply_operator("less_equal", low, value), apply_operator("less_equal", value, high)
    ),
}
