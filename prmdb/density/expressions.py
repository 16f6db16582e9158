"""Hash-consed expression graphs over real numbers, with constant folding and algebraic simplification.

Every value is a float. A boolean is 0 or 1, and NULL is NaN.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from prmdb.operators import OPERATORS


class Expression:
    """An immutable node. Equal expressions are the same object, so a common subexpression is evaluated once.

    Attributes:
        operator: A key of `OPERATORS`, or the kind of a leaf: constant, predictor, column or parameter.
        value: For a leaf, the number, the index of the predictor or column, or the name of the parameter.
    """

    __slots__ = ("__weakref__", "operands", "operator", "value")
    # Makes NumPy scalars defer to the reflected operators below.
    __array_ufunc__ = None

    def __init__(self, operator: str, operands: tuple[Expression, ...], value: Any) -> None:
        self.operator, self.operands, self.value = operator, operands, value

    @property
    def is_constant(self) -> bool:
        return self.operator == "constant"

    def __repr__(self) -> str:
        return f"{self.operator}({', '.join(map(repr, self.operands or (self.value,)))})"

    def __add__(self, other: Operand) -> Expression:
        return apply_operator("add", self, other)

    def __sub__(self, other: Operand) -> Expression:
        return apply_operator("subtract", self, other)

    def __rsub__(self, other: Operand) -> Expression:
        return apply_operator("subtract", other, self)

    def __mul__(self, other: Operand) -> Expression:
        return apply_operator("multiply", self, other)

    def __truediv__(self, other: Operand) -> Expression:
        return apply_operator("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Expression:
        return apply_operator("divide", other, self)

    def __pow__(self, other: Operand) -> Expression:
        return apply_operator("power", self, other)

    def __neg__(self) -> Expression:
        return apply_operator("negate", self)

    __radd__, __rmul__ = __add__, __mul__


type Operand = Expression | float

_interned: WeakValueDictionary[tuple[Any, ...], Expression] = WeakValueDictionary()


def _intern_expression(operator: str, operands: tuple[Expression, ...] = (), value: Any = None) -> Expression:
    # The key holds the value's text, as NaN is not equal to itself.
    return _interned.setdefault((operator, operands, repr(value)), Expression(operator, operands, value))


def make_constant(value: float) -> Expression:
    # Adding 0 turns -0.0 into 0.0.
    return _intern_expression("constant", value=float(value) + 0.0)


def make_predictor(index: int) -> Expression:
    """Return the leaf for the linear function of the latent vector that has `index` in its factor group."""
    return _intern_expression("predictor", value=int(index))


def make_column(index: int) -> Expression:
    """Return the leaf for the known array that has `index` in its factor group."""
    return _intern_expression("column", value=int(index))


def make_parameter(name: str) -> Expression:
    """Return the leaf for the model's parameter `name`."""
    return _intern_expression("parameter", value=name)


ZERO, ONE, NULL = make_constant(0), make_constant(1), make_constant(math.nan)


def apply_operator(operator: str, *operands: Operand) -> Expression:
    """Return the simplified expression for `operator`, a key of `OPERATORS`, applied to `operands`."""
    nodes = tuple(operand if isinstance(operand, Expression) else make_constant(operand) for operand in operands)
    if all(node.is_constant for node in nodes):
        with np.errstate(all="ignore"):
            return make_constant(OPERATORS[operator](*(np.float64(node.value) for node in nodes)))
    return _simplify_operation(operator, nodes) or _intern_expression(operator, nodes)


def _simplify_operation(operator: str, operands: tuple[Expression, ...]) -> Expression | None:
    """Return a simpler equivalent of the operation, or None. A product with 0 is 0 even where a factor is NULL."""
    first, last = operands[0], operands[-1]
    match operator:
        case "add" if ZERO in operands:
            return last if first is ZERO else first
        case "subtract" if ZERO in operands:
            return -last if first is ZERO else first
        case "multiply" if ZERO in operands:
            return ZERO
        case "multiply" if ONE in operands:
            return last if first is ONE else first
        case "divide" if first is ZERO or last is ONE:
            return first
        case "power" if last is ZERO or last is ONE:
            return ONE if last is ZERO else first
        case "less" | "less_equal" if NULL in operands:
            return NULL
        case "negate" if first.operator == "negate":
            return first.operands[0]
        case "log" if first.operator == "exp":
            return first.operands[0]
        case "and" | "or" if ZERO in operands or ONE in operands:
            identity, absorbing = (ONE, ZERO) if operator == "and" else (ZERO, ONE)
            return absorbing if absorbing in operands else last if first is identity else first
        case "where" if first.is_constant or operands[1] is last:
            return operands[1] if first is ONE else last
    return None


def sort_subexpressions(roots: Iterable[Expression]) -> list[Expression]:
    """Return the distinct subexpressions of `roots`, each after its operands."""
    ordered: dict[Expression, None] = {}
    stack = [(root, False) for root in roots][::-1]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            ordered[node] = None
        elif node not in ordered:
            stack += [(node, True), *((operand, False) for operand in reversed(node.operands))]
    return list(ordered)


def find_leaves(roots: Iterable[Expression], kind: str) -> list[Expression]:
    """Return the distinct leaves of `roots` whose operator is `kind`, in a deterministic order."""
    return [node for node in sort_subexpressions(roots) if node.operator == kind]


def fold_expression[T](root: Expression, combine: Callable[[Expression, list[T]], T]) -> T:
    """Return the result for `root` of calling `combine` once on each node and the results of its operands."""
    results: dict[Expression, T] = {}
    for node in sort_subexpressions([root]):
        results[node] = combine(node, [results[operand] for operand in node.operands])
    return results[root]


def substitute_expressions(root: Expression, replacements: Mapping[Expression, Expression]) -> Expression:
    """Return `root` with each key of `replacements` replaced by its value, and simplified again."""

    def rebuild_node(node: Expression, operands: list[Expression]) -> Expression:
        return replacements.get(node) or (apply_operator(node.operator, *operands) if operands else node)

    return fold_expression(root, rebuild_node)
