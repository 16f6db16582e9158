"""Symbolic differentiation of expressions, in forward mode."""

import math
from collections.abc import Callable

from prmdb.density.expressions import ONE, ZERO, Expression, Operand, apply_operator, fold_expression

# The operators whose derivative is 0 wherever it exists.
STEP_OPERATORS = frozenset({"sign", "floor", "less", "less_equal", "equal", "and", "or", "not", "is_null"})

# Each takes an operation's result and its operands, and returns the partial derivative by each operand.
_PARTIAL_DERIVATIVES: dict[str, Callable[..., tuple[Operand, ...]]] = {
    "add": lambda *_: (1, 1),
    "multiply": lambda _, left, right: (right, left),
    "divide": lambda result, _, divisor: (1 / divisor, -result / divisor),
    "power": lambda result, base, exponent: (exponent * base ** (exponent - 1), result * apply_operator("log", base)),
    "exp": lambda result, _: (result,),
    "expm1": lambda _, value: (apply_operator("exp", value),),
    "log": lambda _, value: (1 / value,),
    "log1p": lambda _, value: (1 / (1 + value),),
    "sqrt": lambda result, _: (0.5 / result,),
    "sin": lambda _, value: (apply_operator("cos", value),),
    "cos": lambda _, value: (-apply_operator("sin", value),),
    "tanh": lambda result, _: (1 - result * result,),
    "atan": lambda _, value: (1 / (1 + value * value),),
    "abs": lambda _, value: (apply_operator("sign", value),),
    "sigmoid": lambda result, _: (result * (1 - result),),
    "softplus": lambda _, value: (apply_operator("sigmoid", value),),
    "lgamma": lambda _, value: (apply_operator("polygamma", 0, value),),
    "polygamma": lambda _, order, value: (0, apply_operator("polygamma", order + 1, value)),
    "log_ndtr": lambda result, value: (apply_operator("exp", -0.5 * value * value - result) / math.sqrt(math.tau),),
    "logaddexp": lambda result, *operands: tuple(apply_operator("exp", operand - result) for operand in operands),
    # The shape must be a constant.
    "gammainc": lambda _, shape, value: (
        0,
        apply_operator("exp", (shape - 1) * apply_operator("log", value) - value - apply_operator("lgamma", shape)),
    ),
}


def differentiate_expression(root: Expression, leaf: Expression) -> Expression:
    """Return the derivative of `root` by `leaf`. It is `ZERO` itself if `root` does not depend on `leaf` smoothly."""

    def differentiate_node(node: Expression, derivatives: list[Expression]) -> Expression:
        if node is leaf:
            return ONE
        if node.operator in STEP_OPERATORS or all(derivative is ZERO for derivative in derivatives):
            return ZERO
        if node.operator == "where":
            return apply_operator("where", node.operands[0], *derivatives[1:])
        if node.operator in ("subtract", "negate"):
            return apply_operator(node.operator, *derivatives)
        partials = _PARTIAL_DERIVATIVES[node.operator](node, *node.operands)
        return sum((derivative * partial for derivative, partial in zip(derivatives, partials, strict=True)), ZERO)

    return fold_expression(root, differentiate_node)
