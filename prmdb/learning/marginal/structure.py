"""Symbolic analysis of a log density: its normal residual, its additive parameters, and where it is defined."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from prmdb.density.derivatives import differentiate_expression
from prmdb.density.expressions import (
    ONE,
    ZERO,
    Expression,
    apply_operator,
    find_leaves,
    sort_subexpressions,
    substitute_expressions,
)
from prmdb.density.folding import is_affine
from prmdb.density.linear_terms import find_linear_operands


class NormalForm(NamedTuple):
    """A log density that equals `normalizer - residual**2 / 2`, where `normalizer` reads no latent."""

    residual: Expression
    normalizer: Expression


def find_dependent_nodes(root: Expression, *leaf_kinds: str) -> set[Expression]:
    """Return the subexpressions of `root` that contain a leaf of one of `leaf_kinds`."""
    dependent = set[Expression]()
    for node in sort_subexpressions([root]):
        if node.operator in leaf_kinds or not dependent.isdisjoint(node.operands):
            dependent.add(node)
    return dependent


def find_normal_form(log_density: Expression) -> NormalForm | None:
    for node in reversed(sort_subexpressions([log_density])):
        if _is_square(node) and differentiate_expression(log_density, node).value == -0.5:
            normalizer = substitute_expressions(log_density, {node: ZERO})
            return None if find_leaves([normalizer], "predictor") else NormalForm(node.operands[0], normalizer)
    return None


def _is_square(node: Expression) -> bool:
    return node.operator == "multiply" and node.operands[0] is node.operands[1]


def find_nonadditive_leaves(log_density: Expression) -> set[Expression]:
    """Return the parameter leaves that enter a nonlinear operation other than in a sum with a predictor."""
    variable = find_dependent_nodes(log_density, "predictor", "parameter")
    nodes = sort_subexpressions([log_density])
    known = set(nodes) - variable
    summands: dict[Expression, set[Expression]] = {}
    nonadditive = set[Expression]()
    for node in nodes:
        summands[node] = {node} if node in variable and not node.operands else set()
        if node in variable and (indices := find_linear_operands(node, known)):
            summands[node] = set().union(*(summands[node.operands[index]] for index in indices))
            continue
        for operand in node.operands:
            if all(leaf.operator == "parameter" for leaf in summands[operand]):
                nonadditive |= summands[operand]
    return nonadditive


def _is_linear_sum(node: Expression) -> bool:
    return node.operator in ("add", "subtract") and is_affine(node, find_leaves([node], "parameter"))


def iter_sign_constraints(log_density: Expression) -> Iterator[tuple[Expression, Expression]]:
    """Yield each function of parameters and columns whose sign cannot change, and the condition on which it is read.

    They are the factors of the arguments of logarithms and square roots, and denominators such as `k + x`, whose
    poles separate local maxima.
    """
    reads_latents = find_dependent_nodes(log_density, "predictor")
    reads_parameters = find_dependent_nodes(log_density, "parameter")
    guards: dict[Expression, dict[Expression, None]] = defaultdict(dict, {log_density: {ONE: None}})
    signed = set[Expression]()
    for node in reversed(sort_subexpressions([log_density])):
        if node not in reads_parameters:
            continue
        guard, *other_guards = [ONE] if ONE in guards[node] else guards[node]
        for other_guard in other_guards:
            guard = apply_operator("or", guard, other_guard)
        operand_guards = [guard] * len(node.operands)
        # A branch beside 0 is a count times a logarithm, whose argument must be valid for a count of 0 too.
        if node.operator == "where" and node.operands[0] not in reads_latents and ZERO not in node.operands:
            is_true = apply_operator("where", node.operands[0], 1, 0)
            operand_guards[1:] = guard * is_true, guard * (1 - is_true)
        for operand, operand_guard in zip(node.operands, operand_guards, strict=True):
            guards[operand][operand_guard] = None
        if node.operator == "divide" and _is_linear_sum(denominator := node.operands[1]):
            signed.add(denominator)
        if node.operator in ("log", "sqrt") or (node in signed and node.operator in ("multiply", "divide")):
            signed.update(() if _is_square(node) else node.operands)
        elif node in signed and node.operator == "where":
            signed.update(node.operands[1:])
        elif node in signed and node not in reads_latents and node.operator not in ("exp", "abs"):
            yield node, guard
