"""Bounds on the value of an expression, by interval arithmetic."""

import math
from collections.abc import Callable

from prmdb.density.expressions import Expression, fold_expression

type Bounds = tuple[float, float]

UNBOUNDED: Bounds = (-math.inf, math.inf)


def compute_bounds(root: Expression, get_leaf_bounds: Callable[[Expression], Bounds]) -> Bounds:
    """Return a lower and an upper bound of `root` where it is not NULL. They need not be tight."""

    def bound_node(node: Expression, operands: list[Bounds]) -> Bounds:
        if not operands:
            low, high = (node.value, node.value) if node.is_constant else get_leaf_bounds(node)
            return (low, high) if low <= high and low < math.inf and high > -math.inf else UNBOUNDED
        (low, high), (last_low, last_high) = operands[0], operands[-1]
        match node.operator:
            case "exp":
                return 0, math.inf
            case "sigmoid":
                return 0, 1
            case "negate":
                return -high, -low
            case "add":
                return low + last_low, high + last_high
            case "subtract":
                return low - last_high, high - last_low
            case "multiply":
                products = [left * right if left and right else 0 for left in operands[0] for right in operands[1]]
                return min(products), max(products)
        return UNBOUNDED

    return fold_expression(root, bound_node)
