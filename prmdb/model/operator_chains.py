"""Chains of a left-associative operator, such as `a + b - c`, as flat lists of operands."""

from collections.abc import Iterable
from itertools import batched
from typing import NamedTuple

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr

CHAIN_OPERATORS = (exp.And, exp.Or, exp.Add, exp.Sub, exp.Mul)
_GROUP_SIZE = 25


class ChainLink(NamedTuple):
    """An operand, and the operator that combines it with the preceding ones. The first operator is never `Sub`."""

    operator: type[SqlExpr]
    operand: SqlExpr


class _GroupMark(NamedTuple):
    """The annotation of parentheses that `group_long_chains` has added."""


def flatten_chain(node: SqlExpr) -> list[ChainLink]:
    """Return the links of `node`, whose type is among `CHAIN_OPERATORS`, in their written order of evaluation."""
    family = (exp.Add, exp.Sub) if isinstance(node, exp.Add | exp.Sub) else (type(node),)
    reversed_links: list[ChainLink] = []
    while isinstance(inner := node.unnest(), family):
        operator, operand, node = type(inner), inner.expression, inner.this
        is_group = build.get_annotation(operand, _GroupMark) is not None
        links = flatten_chain(operand.this) if is_group else [ChainLink(family[0], operand)]
        reversed_links += reversed(_distribute_operator(operator, links))
    return [ChainLink(family[0], node), *reversed(reversed_links)]


def _distribute_operator(operator: type[SqlExpr], links: Iterable[ChainLink]) -> list[ChainLink]:
    """Return `links` with their signs inverted if `operator` is `Sub`."""
    if operator is not exp.Sub:
        return list(links)
    return [ChainLink(exp.Add if link.operator is exp.Sub else exp.Sub, link.operand) for link in links]


def build_chain(links: Iterable[ChainLink]) -> SqlExpr:
    """Return the left-associative expression of `links`. An operand must bind more tightly than its operator."""
    (_, chain), *others = links
    for operator, operand in others:
        chain = operator(this=chain, expression=operand)
    return chain


def group_long_chains(tree: SqlExpr) -> SqlExpr:
    """Return `tree` with the operands of each long chain in parenthesized groups, which makes it shallower."""

    def group_chain(node: SqlExpr) -> SqlExpr | None:
        if not isinstance(node, CHAIN_OPERATORS):
            return None
        links = [ChainLink(operator, group_long_chains(operand)) for operator, operand in flatten_chain(node)]
        first, *others = batched(links, _GROUP_SIZE, strict=False)
        return build_chain([*first, *map(_build_group, others)])

    return build.rewrite_tree(tree, group_chain)


def _build_group(links: tuple[ChainLink, ...]) -> ChainLink:
    if len(links) == 1:
        return links[0]
    group = exp.Paren(this=build_chain(_distribute_operator(links[0].operator, links)))
    return ChainLink(links[0].operator, build.annotate(group, _GroupMark()))
