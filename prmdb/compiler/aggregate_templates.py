"""The template, or the SQL column, that represents an aggregate over the source rows of a many-to-one join."""

from prmdb.compiler.context import Binder
from prmdb.compiler.instances import AggregateReduction, is_uncertain
from prmdb.compiler.scope import ExpressionScope
from prmdb.ir.domains import annotate_state_order, has_custom_order, is_text_order
from prmdb.ir.templates import AggregateCpd, FactorTemplate, ParentRef, TemplateName
from prmdb.skeleton.aggregate_rows import build_column_aggregate
from prmdb.skeleton.rows import ManyToOneJoin, make_symbol
from prmdb_sql import build
from prmdb_sql.build import SqlExpr


def build_aggregate(
    binder: Binder,
    reduction: AggregateReduction,
    join: ManyToOneJoin,
    term: SqlExpr,
    scope: ExpressionScope,
    name: TemplateName,
) -> SqlExpr:
    """Return the aggregate of `term` over the source rows of `join`, as an expression on its target rows.

    `scope` is the scope of `term`. If `term` reads no random variable, the aggregate is plain SQL and is NULL over zero
    rows. Otherwise it is a template, which equal aggregates share.
    """
    if not is_uncertain(term):
        result, order = (
            build_column_aggregate(binder.skeleton, reduction.function, join, term, scope.context.location),
            binder.get_state_order(term),
        )
        is_ordered = reduction.function in ("min", "max", "median", "mode") and has_custom_order(order)
        return annotate_state_order(result, order) if order and is_ordered else result
    term_template = binder.get_value_template(term, scope, f"a term of {name}")
    cpd = AggregateCpd(
        reduction.function, join, term_template, reduction.empty_value, reduction.cap, reduction.is_divisor
    )
    if cpd not in binder.shared_templates:
        template = binder.shared_templates[cpd] = FactorTemplate(name, join.target, scope.context.location)
        template.cpd, template.error_type, template.reference_uses = cpd, scope.context.error_type, scope.reference_uses
        returns_term_state = cpd.function in ("min", "max", "mode") or is_text_order(term_template.state_order)
        template.state_order = term_template.state_order if returns_term_state else None
    return make_symbol(ParentRef((), binder.shared_templates[cpd]))


def coalesce_empty_value(expression: SqlExpr, reduction: AggregateReduction) -> SqlExpr:
    """Replace a NULL `expression` with the result of `reduction` over zero rows."""
    return (
        expression
        if reduction.empty_value is None
        else build.call("coalesce", expression, build.literal(reduction.empty_value))
    )
