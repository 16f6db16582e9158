"""Partial evaluation: the subexpressions that read only known arrays are replaced by columns or constants."""

from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from prmdb.arrays import FloatArray
from prmdb.density.evaluation import Evaluator
from prmdb.density.expressions import (
    NULL,
    ZERO,
    Expression,
    apply_operator,
    find_leaves,
    fold_expression,
    make_column,
    make_constant,
    make_predictor,
    sort_subexpressions,
    substitute_expressions,
)
from prmdb.operators import OPERATORS

# The value of each operand that makes the result independent of the other one.
ABSORBING_VALUES = {"multiply": (0, 0), "divide": (0, None), "power": (1, 0)}


def fold_known_values(
    roots: Sequence[Expression], known_values: Mapping[Expression, Any]
) -> tuple[list[Expression], tuple[FloatArray, ...]]:
    """Return `roots` with every subexpression over `known_values` evaluated, and the columns that they now read.

    `known_values` has an array or a number for each column leaf, and for any other leaf that is known. A result that is
    the same on every row becomes a constant, so that conditions on it simplify.
    """
    arrays: list[FloatArray] = []
    values = dict(known_values)
    folded: dict[Expression, Expression] = {}

    def get_folded(node: Expression) -> Expression:
        if node not in folded:
            first = np.ravel(values[node])[:1]
            if len(first) and ((values[node] == first).all() or (np.isnan(first[0]) and np.isnan(values[node]).all())):
                folded[node] = make_constant(first[0])
            else:
                folded[node] = make_column(len(arrays))
                arrays.append(values[node])
        return folded[node]

    with np.errstate(all="ignore"):
        for node in sort_subexpressions(roots):
            if node.is_constant:
                values[node] = np.float64(node.value)
            elif not node.operands:
                folded.update({} if node in values else {node: node})
            elif all(operand in values for operand in node.operands):
                values[node] = OPERATORS[node.operator](*(values[operand] for operand in node.operands))
            else:
                result = folded[node] = apply_operator(node.operator, *map(get_folded, node.operands))
                if result.operator in ("constant", "column"):
                    values[node] = np.float64(result.value) if result.is_constant else arrays[result.value]
    return renumber_leaves(list(map(get_folded, roots)), "column", arrays)


def build_strict_operation(operator: str, left: Expression, right: Expression) -> Expression:
    """Return the arithmetic operation, which is NULL where an operand is, even if it simplifies to a constant."""
    has_null = apply_operator("or", apply_operator("is_null", left), apply_operator("is_null", right))
    return apply_operator("where", has_null, NULL, apply_operator(operator, left, right))


def guard_absorbed_operands(root: Expression, known_values: Mapping[Expression, Any]) -> Expression:
    """Return `root` with a test for NULL at each operation in which a known operand, such as 0, absorbs the other."""

    def rewrite_node(node: Expression, operands: list[Expression]) -> Expression:
        if not operands:
            return node
        if node.operator in ABSORBING_VALUES:
            for operand, absorbing_value in zip(operands, ABSORBING_VALUES[node.operator], strict=True):
                if absorbing_value is not None and _may_equal(operand, absorbing_value, known_values):
                    return build_strict_operation(node.operator, *operands)
        return apply_operator(node.operator, *operands)

    return fold_expression(root, rewrite_node)


def _may_equal(root: Expression, value: float, known_values: Mapping[Expression, Any]) -> bool:
    """Return whether `root` reads only `known_values`, and equals `value` on some row."""
    leaves = (node for node in sort_subexpressions([root]) if not (node.operands or node.is_constant))
    return all(leaf in known_values for leaf in leaves) and bool(
        np.any(Evaluator([root])(known_values.__getitem__)[0] == value)
    )


def renumber_leaves[T](
    roots: Sequence[Expression], kind: str, items: Sequence[T]
) -> tuple[list[Expression], tuple[T, ...]]:
    """Number the leaves of `kind` in `roots` from 0. Return the new roots, and the one of `items` for each leaf."""
    leaves = find_leaves(roots, kind)
    make_leaf = {"column": make_column, "predictor": make_predictor}[kind]
    replacements = {leaf: make_leaf(index) for index, leaf in enumerate(leaves)}
    return [substitute_expressions(root, replacements) for root in roots], tuple(items[leaf.value] for leaf in leaves)


def expand_null_tests(root: Expression, non_null_leaves: Collection[Expression]) -> Expression:
    """Return `root` with each test for NULL moved below the arithmetic on `non_null_leaves`, which it does not read."""

    def rewrite_node(node: Expression, operands: list[tuple[Expression, Expression | None]]) -> Any:
        """Return the rewritten `node`, and its test for NULL, or None if it reads none of `non_null_leaves`."""
        if not operands:
            return node, ZERO if node in non_null_leaves else None
        tests = [test or apply_operator("is_null", value) for value, test in operands]
        if node.operator == "is_null":
            return tests[0], ZERO
        value = apply_operator(node.operator, *(value for value, _ in operands))
        if not any(test for _, test in operands):
            return value, None
        if node.operator == "where":
            return value, apply_operator("where", operands[0][0], *tests[1:])
        has_null_operand = reduce(lambda left, right: apply_operator("or", left, right), tests)
        if node.operator in ("and", "or"):
            return value, apply_operator("and", has_null_operand, apply_operator("is_null", value))
        return value, has_null_operand

    return fold_expression(root, rewrite_node)[0]


def is_affine(root: Expression, leaves: Collection[Expression] | None = None) -> bool:
    """Return whether `root` is linear in `leaves`, by default its predictors, plus a term that reads none of them."""

    def compute_degree(node: Expression, degrees: list[int]) -> int:
        if not any(degrees):
            return int(node.operator == "predictor" if leaves is None else node in leaves)
        if node.operator == "multiply":
            return sum(degrees)
        is_linear = node.operator in ("add", "subtract", "negate")
        is_linear |= (node.operator == "divide" and not degrees[1]) or (node.operator == "where" and not degrees[0])
        return max(degrees) if is_linear else 2

    return fold_expression(root, compute_degree) <= 1
