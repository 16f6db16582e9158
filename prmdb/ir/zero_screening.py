"""Detects fully observed attributes whose CPD may assign probability 0 to an observation."""

import math
from itertools import product
from typing import Any, assert_never

from sqlglot import exp

from prmdb.errors import StatementError
from prmdb.ir.cpd_evaluation import substitute_symbols
from prmdb.ir.domain_types import build_observed_state
from prmdb.ir.domains import build_state_literal, find_literal_observation, make_domain
from prmdb.ir.row_evaluation import has_matching_row
from prmdb.ir.templates import (
    AggregateCpd,
    ChildState,
    DeterministicCpd,
    FactorTemplate,
    InterfaceCpd,
    ParametricCpd,
    ParentRef,
    StochasticCpd,
)
from prmdb.skeleton.classes import Skeleton
from prmdb.skeleton.rows import rebase_expression
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

MAX_PARENT_CONFIGURATIONS = 64

_IS_ZERO = "$weight <= 0 OR (isinf(CAST($exponent AS DOUBLE)) AND $exponent < 0)"


def may_have_zero_probability(
    skeleton: Skeleton, template: FactorTemplate, fully_observed: frozenset[FactorTemplate]
) -> bool:
    """Test, in one scan, whether some row's observation of `template` has probability 0 in some parent configuration.

    Parents in `fully_observed` take their observed states, and the others take every state. The result is True if the
    configurations cannot be enumerated or evaluated, so False is a guarantee.
    """
    if (has_zero := _screen_constant_table(template, fully_observed)) is not None:
        return has_zero
    if isinstance(template.cpd, AggregateCpd | InterfaceCpd):
        return True
    if isinstance(template.cpd, ParametricCpd):
        return any(case.family == "constant" for case in template.cpd.cases)
    if template.reads_reals and isinstance(template.cpd, StochasticCpd):
        # A logit of a finite number gives every state a positive probability.
        return any(case.family not in ("logit", "ordered_logit") for case in template.cpd.get_cases())
    domains = [_get_parent_domain(skeleton, parent, fully_observed) for parent in template.parent_filters]
    if not 0 < math.prod(map(len, domains)) <= MAX_PARENT_CONFIGURATIONS:
        return True
    state = build_observed_state(skeleton, template)
    conditions = []
    for values in product(*domains):
        substitutions: dict[Any, SqlExpr] = {
            ChildState(): state,
            **dict(zip(template.parent_filters, values, strict=True)),
        }
        expressions = [substitute_symbols(expression, substitutions) for expression in template.get_expressions()]
        match template.cpd:
            case StochasticCpd():
                conditions.append(build.template(_IS_ZERO, weight=expressions[0], exponent=expressions[2]))
            case DeterministicCpd():
                conditions.append(build.binary(exp.NullSafeNEQ, expressions[0], state))
            case _:
                assert_never(template.cpd)
    try:
        return has_matching_row(skeleton, template.relation, build.any_of(conditions))
    except StatementError:
        return True


def _screen_constant_table(template: FactorTemplate, fully_observed: frozenset[FactorTemplate]) -> bool | None:
    """Answer `may_have_zero_probability` from the constant table of `template`, or return None if it needs a scan."""
    if not template.constant_table or (log_probabilities := template.constant_table.log_probabilities) is None:
        return None
    selection: list[int | slice] = []
    needs_rows = False
    for member in (*reversed(template.get_parent_templates()), template):
        state_index = find_literal_observation(member) if member in fully_observed else slice(None)
        needs_rows |= state_index is None
        selection.append(slice(None) if state_index is None else state_index)
    has_zero = bool(log_probabilities[tuple(selection)].min() == -math.inf)
    return None if has_zero and needs_rows else has_zero


def _get_parent_domain(
    skeleton: Skeleton, parent: ParentRef, fully_observed: frozenset[FactorTemplate]
) -> list[SqlExpr]:
    """Return an expression for each value that `parent` may have on a row; none if its states are not declared."""
    template = parent.template
    if template in fully_observed:
        return [rebase_expression(parent.chain, build_observed_state(skeleton, template))]
    if not template.declared_states:
        return []
    domain = make_domain(template.declared_states)
    is_nullable = (
        template.row_filter
        or not isinstance(template.cpd, StochasticCpd)
        or not all(join.is_total for join in parent.chain)
    )
    return [build_state_literal(value, domain.sql_type) for value in (*domain.values, *([None] if is_nullable else []))]
