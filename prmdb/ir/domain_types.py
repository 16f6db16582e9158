"""Infers the SQL type of a template's states without evaluating its CPD, and converts values to that type."""

from typing import assert_never

from sqlglot import exp

from prmdb.errors import translate_sql_errors
from prmdb.ir.domains import (
    UNOBSERVED,
    build_state_index,
    build_state_lookup,
    make_domain,
)
from prmdb.ir.templates import (
    AggregateCpd,
    DeterministicCpd,
    FactorTemplate,
    InterfaceCpd,
    ParametricCpd,
    ParentRef,
    StochasticCpd,
)
from prmdb.skeleton.classes import Skeleton
from prmdb.skeleton.rows import get_symbol
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.types import infer_value_type, is_numeric


def infer_state_type(skeleton: Skeleton, template: FactorTemplate) -> str:
    if template.declared_states:
        return infer_value_type(template.declared_states)
    with translate_sql_errors(template.location, "correct the expression"):
        return skeleton.infer_type(template.relation, _build_typed_null(skeleton, template, ()))


def infer_expression_type(skeleton: Skeleton, expression: SqlExpr) -> str:
    """Return the SQL type of `expression`, which must not read any column."""
    return skeleton.infer_type(skeleton.root_relation, replace_parents_with_nulls(skeleton, expression))


def _build_typed_null(skeleton: Skeleton, template: FactorTemplate, visiting: tuple[FactorTemplate, ...]) -> SqlExpr:
    """Return a NULL of the type of `template`. `visiting` holds the templates on the recursion stack, to break
    cycles.
    """
    if template.declared_states:
        return build.cast(exp.Null(), infer_value_type(template.declared_states))
    if template.is_real:
        return build.cast(exp.Null(), "DOUBLE")
    if template in visiting:
        return exp.Null()
    if template.type_prototype:
        type_prototype = replace_parents_with_nulls(skeleton, template.type_prototype, (*visiting, template))
        return build.cast(exp.Null(), skeleton.infer_type(skeleton.root_relation, type_prototype))
    match cpd := template.cpd:
        case AggregateCpd() if cpd.function in ("sum", "avg"):
            return build.cast(exp.Null(), "DOUBLE")
        case ParametricCpd():
            return build.cast(exp.Null(), "DOUBLE")
        case AggregateCpd():
            return _build_typed_null(skeleton, cpd.term, visiting)
        case DeterministicCpd() | StochasticCpd() | InterfaceCpd():
            value = replace_parents_with_nulls(skeleton, cpd.get_expressions()[0], (*visiting, template))
            return build.cast(exp.Null(), skeleton.infer_type(template.relation, value))
        case _:
            assert_never(cpd)


def replace_parents_with_nulls(
    skeleton: Skeleton, expression: SqlExpr, visiting: tuple[FactorTemplate, ...] = ()
) -> SqlExpr:
    """Return `expression` with each parent replaced by a NULL of the parent's type."""

    def replace_parent(part: SqlExpr) -> SqlExpr | None:
        parent = get_symbol(part)
        return _build_typed_null(skeleton, parent.template, visiting) if isinstance(parent, ParentRef) else None

    return build.rewrite_tree(expression, replace_parent)


def build_observed_state(skeleton: Skeleton, template: FactorTemplate) -> SqlExpr:
    """Return the SQL for the observed value of `template`, converted to the type of its states."""
    assert template.observed_value
    if not template.declared_states:
        sql_type = infer_state_type(skeleton, template)
        return build.try_cast(template.observed_value, "DOUBLE" if is_numeric(sql_type) else sql_type)
    domain = make_domain(template.declared_states)
    state_index = build_state_index(
        template.observed_value, skeleton.infer_type(template.relation, template.observed_value), domain
    )
    return build_state_lookup(domain, build.call("greatest", state_index, build.literal(UNOBSERVED)))
