"""A proof that a log density is concave, by the composition rules of disciplined convex programming."""

from typing import Any, NamedTuple

import numpy as np

from prmdb.density.expressions import Expression, fold_expression
from prmdb.density.model import FactorGroup, LogDensity
from prmdb.operators import OPERATORS

_INCREASING_CONVEX = ("exp", "expm1", "softplus", "logaddexp")
_INCREASING_CONCAVE = ("log", "log1p", "sqrt", "log_ndtr")


class _Curvature(NamedTuple):
    """Whether an expression is provably convex, and concave, on each row; and its `value` if it reads no latent."""

    is_convex: Any
    is_concave: Any
    value: Any = None

    def scale(self, factor: Any) -> _Curvature:
        return _Curvature(
            np.where(factor < 0, self.is_concave, self.is_convex), np.where(factor < 0, self.is_convex, self.is_concave)
        )


def _combine_curvatures(node: Expression, operands: list[_Curvature]) -> _Curvature:
    first, last = operands[0], operands[-1]
    match node.operator:
        case "add" | "subtract":
            last = last.scale(-1) if node.operator == "subtract" else last
            return _Curvature(first.is_convex & last.is_convex, first.is_concave & last.is_concave)
        case "negate":
            return first.scale(-1)
        case "multiply" | "divide" if last.value is not None:
            return first.scale(last.value)
        case "multiply" if first.value is not None:
            return last.scale(first.value)
        case "multiply" if node.operands[0] is node.operands[1]:
            return _Curvature(first.is_convex & first.is_concave, False)
        case "where" if first.value is not None:
            return _Curvature(*(np.where(first.value == 1, operands[1][index], last[index]) for index in (0, 1)))
        case operator if operator in _INCREASING_CONVEX:
            return _Curvature(first.is_convex & last.is_convex, False)
        case operator if operator in _INCREASING_CONCAVE:
            return _Curvature(False, first.is_concave)
    return _Curvature(False, False)


@np.errstate(all="ignore")
def is_provably_concave(density: LogDensity) -> bool:
    """Return whether every factor of `density` is concave everywhere, so that a local mode is the global one."""

    def is_concave(group: FactorGroup) -> bool:
        def compute_curvature(node: Expression, operands: list[_Curvature]) -> _Curvature:
            if not operands:
                if node.operator == "parameter":
                    return _Curvature(True, True, density.parameters[node.value])
                value = group.columns[node.value] if node.operator == "column" else np.float64(node.value)
                return _Curvature(True, True, None if node.operator == "predictor" else value)
            if all(operand.value is not None for operand in operands):
                return _Curvature(True, True, OPERATORS[node.operator](*(operand.value for operand in operands)))
            return _combine_curvatures(node, operands)

        return bool(np.all(fold_expression(group.log_density, compute_curvature).is_concave))

    return all(map(is_concave, density.groups))
