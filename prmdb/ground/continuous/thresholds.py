"""Arc reversal for an observed comparison that reads a normal variable, so that it needs no rejection sampling.

If `won` is `performance > 0` and is observed, the normal `performance` is integrated out, and `won` becomes a probit of
the parents of `performance`. That variable then follows `won`, with a truncated normal distribution.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from prmdb.arrays import BoolArray, FloatArray, IntArray, find_reachable, iter_group_indices
from prmdb.density.derivatives import differentiate_expression
from prmdb.density.expressions import (
    ONE,
    ZERO,
    Expression,
    apply_operator,
    find_leaves,
    make_column,
    make_predictor,
    substitute_expressions,
)
from prmdb.density.folding import is_affine
from prmdb.density.logarithms import build_log
from prmdb.ground.continuous.conditionals import Conditional, Rule, collect_edges, fold_conditional, select_rules
from prmdb.ground.continuous.network import Case, ContinuousNetwork

_MAX_INLINED_PARENTS = 32

type Components = tuple[Sequence[Rule], ...]


def reverse_thresholds(network: ContinuousNetwork, components: Components, may_be_null: BoolArray) -> Components:
    """Return `components` with an arc reversed for each observed comparison that has a suitable parent.

    The parent must be normal, enter the comparison linearly, directly or through values, and have no other path to
    evidence.
    """
    is_observed, rules = ~np.isnan(network.observed), [rule for component in components for rule in component]
    events = [
        rule
        for rule in select_rules([rule for rule in rules if not rule.is_random], is_observed)
        if isinstance(rule, Conditional) and _get_margin(rule)
    ]
    if not events:
        return components
    parents, children = collect_edges(rules)
    is_informed = find_reachable(children, parents, is_observed)[children]
    is_private = (np.bincount(parents[is_informed & (parents >= 0)], minlength=len(is_observed)) == 1) & ~is_observed
    normals = [rule for rule in rules if isinstance(rule, Conditional) and rule.family == "normal"]
    rule_indices, row_indices = index_rules(normals, len(is_observed))
    is_replaced, is_truncated = np.zeros((2, len(is_observed)), bool)
    probits: list[Rule] = []
    truncated: list[Rule] = []
    values = [rule for rule in rules if isinstance(rule, Conditional) and not rule.is_random]
    inliner = ValueInliner(select_rules(values, is_private & ~may_be_null), len(is_observed))
    for event in (part for rule in events for part in inliner.inline_parents(rule)):
        is_defined = ~np.any([may_be_null[variables] for variables in event.parents], axis=0)
        for parent_index, variables in enumerate(event.parents):
            is_eligible = (
                is_defined & is_private[variables] & (rule_indices[variables] >= 0) & ~is_replaced[event.variables]
            )
            eligible = np.flatnonzero(is_eligible & _has_own_parent_per_copy(event, variables, network))
            for rows in (eligible[indices] for indices in iter_group_indices(rule_indices[variables[eligible]])):
                normal = normals[rule_indices[variables[rows[0]]]].select_rows(row_indices[variables[rows]])
                for probit, parent in _reverse_arc(
                    event.select_rows(rows), normal, parent_index, network.observed, network.parameters
                ):
                    is_replaced[probit.variables] = is_replaced[parent.variables] = is_truncated[parent.variables] = (
                        True
                    )
                    probits += fold_conditional(probit, {})
                    truncated += fold_conditional(parent, {})
    is_open = ~is_observed[children]
    is_later = find_reachable(parents[is_open], children[is_open], is_truncated) & ~is_replaced
    earlier, later = (
        [select_rules(component, mask) for component in components] for mask in (~is_replaced & ~is_later, is_later)
    )
    return (*earlier, probits, truncated, *later)


def _has_own_parent_per_copy(event: Conditional, parents: IntArray, network: ContinuousNetwork) -> BoolArray:
    """Return whether each of the rows that a row of `event` stands for has its own copy of its element of `parents`.

    A `frequency` repeats the probit, which is wrong for a parent on another row, since the repeated rows share it.
    """
    block, parent_block = event.block, network.get_block(parents[0])
    if block.weights is None:
        return np.ones(len(parents), bool)
    rows, is_same_relation = event.variables - block.offset, parent_block.template.relation is block.template.relation
    return (block.weights[rows] == 1) | (is_same_relation & (parents - parent_block.offset == rows))


class ValueInliner:
    """Substitutes the formulas of the computed variables of `rules` in the comparisons that read them."""

    def __init__(self, rules: Sequence[Rule], variable_count: int) -> None:
        self._rules = [rule for rule in rules if isinstance(rule, Conditional)]
        self._rule_indices, self._row_indices = index_rules(self._rules, variable_count)

    def inline_parents(self, event: Conditional, start: int = 0) -> Iterator[Conditional]:
        """Yield `event` in groups of rows, with its parents from the index `start` on, and theirs, inlined."""
        if start == len(event.parents) or len(event.parents) > _MAX_INLINED_PARENTS:
            yield event
            return
        for rows in iter_group_indices(self._rule_indices[event.parents[start]] + 1):
            group = event.select_rows(rows)
            if (rule_index := self._rule_indices[group.parents[start][0]]) >= 0:
                parent = self._rules[rule_index].select_rows(self._row_indices[group.parents[start]])
                replacements = {make_predictor(start): _shift_arguments(parent, group)[0]}
                expressions = [substitute_expressions(root, replacements) for root in group.get_expressions()]
                group = group.replace_expressions(expressions)._replace(
                    parents=group.parents + parent.parents, columns=group.columns + parent.columns
                )
            yield from self.inline_parents(group, start + 1)


def index_rules(rules: Sequence[Conditional], variable_count: int) -> IntArray:
    """Return the index of each variable's rule among `rules`, and of its row in that rule, or -1."""
    indices = np.full((2, variable_count), -1)
    for index, rule in enumerate(rules):
        indices[0, rule.variables], indices[1, rule.variables] = index, np.arange(len(rule.variables))
    return indices


def _shift_arguments(parent: Conditional, child: Conditional) -> list[Expression]:
    """Return the arguments of `parent`, with its leaves numbered after those of `child`."""
    shifted = {make_column(index): make_column(index + len(child.columns)) for index in range(len(parent.columns))}
    shifted |= {
        make_predictor(index): make_predictor(index + len(child.parents)) for index in range(len(parent.parents))
    }
    return [substitute_expressions(argument, shifted) for argument in parent.cases[0].arguments]


def _get_margin(rule: Conditional) -> Expression | None:
    """Return the expression that is positive where the comparison `rule` is true, or None for any other rule."""
    (value,), sign = rule.cases[0].arguments, 1
    while value.operator == "not":
        value, sign = value.operands[0], -sign
    is_comparison = value.operator in ("less", "less_equal") and rule.parents and rule.block.sql_type == "BOOLEAN"
    return sign * (value.operands[1] - value.operands[0]) if is_comparison else None


def _reverse_arc(
    event: Conditional, normal: Conditional, parent_index: int, observed: FloatArray, parameters: Mapping[str, float]
) -> Iterator[tuple[Conditional, Conditional]]:
    """Yield the probit for `event` and the truncated rule for `normal`, its parent, on the rows where they exist."""
    margin, leaf = _get_margin(event), make_predictor(parent_index)
    if not margin:
        return
    slope, intercept = differentiate_expression(margin, leaf), substitute_expressions(margin, {leaf: ZERO})
    if find_leaves([slope], "predictor") or not is_affine(margin, [leaf]):
        return
    mean, sd = _shift_arguments(normal, event)
    signs = 2 * observed[event.variables] - 1
    joint = event._replace(parents=event.parents + normal.parents, columns=(*event.columns, *normal.columns, signs))
    is_sd_known = not find_leaves([sd], "predictor")
    slopes, scales = joint.evaluate_row_values([slope, sd if is_sd_known else ONE], parameters)
    if not len(rows := np.flatnonzero((abs(slopes) > 0) & (scales > 0) & (abs(signs) == 1))):
        return
    # A negative sd makes the logarithm undefined, which is reported.
    sd = sd if is_sd_known else apply_operator("exp", build_log(sd))
    score, sign = (intercept + slope * mean) / (apply_operator("abs", slope) * sd), make_column(len(joint.columns) - 1)
    arguments = (mean, -sign * apply_operator("sign", slope) * sd, sign * score)
    parent = joint._replace(
        block=normal.block, variables=normal.variables, cases=(Case(ONE, "truncated_normal", arguments),)
    )
    yield joint._replace(cases=(Case(ONE, "probit", (score,)),)).select_rows(rows), parent.select_rows(rows)
