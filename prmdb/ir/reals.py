"""Determines which templates and expressions are real-valued, that is, have no finite domain.

A count with no top state is treated as a real. A comparison of reals, a CASE that only tests them, and a count that
`least` caps have finite domains.
"""

from collections.abc import Callable, Iterable

from sqlglot import exp

from prmdb.ir.templates import AggregateCpd, DeterministicCpd, FactorTemplate, ParametricCpd, ParentRef, find_ancestors
from prmdb.skeleton.rows import find_symbols, get_symbol
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.types import is_numeric

COUNT_FAMILIES = ("poisson", "negative_binomial", "binomial")
# The functions whose result is a boolean, a text, or one of a few numbers.
_DISCRETE_FUNCTIONS = ("sign", "signbit", "isnan", "isinf", "isfinite", "concat", "concat_ws", "printf", "format")


def find_real_templates(templates: Iterable[FactorTemplate]) -> set[FactorTemplate]:
    """Return the real-valued ones among `templates` and the deterministic templates from which they are computed."""
    sources: dict[FactorTemplate, SqlExpr | FactorTemplate | None] = {}
    pending = list(templates)
    while pending:
        if (template := pending.pop()) not in sources:
            source = sources[template] = _get_value_source(template)
            if isinstance(source, FactorTemplate):
                pending.append(source)
            elif source is not None:
                linked = {parent.template: parent.template for parent in template.parent_filters}
                pending += [linked.get(parent.template, parent.template) for parent in find_symbols(source, ParentRef)]
    reals = {template for template in sources if template.is_real}
    additions = reals
    while additions:
        additions = {
            template
            for template, source in sources.items()
            if template not in reals
            and source is not None
            and (source in reals if isinstance(source, FactorTemplate) else _has_real_value(source, reals.__contains__))
        }
        reals |= additions
    return reals


def is_real_expression(expression: SqlExpr) -> bool:
    """Return whether the compiled `expression` is real-valued."""
    reals = find_real_templates(parent.template for parent in find_symbols(expression, ParentRef))
    return _has_real_value(expression, reals.__contains__)


def is_count(template: FactorTemplate) -> bool:
    """Return whether `template` is an attribute whose only distributions are those of counts."""
    cpd = getattr(template, "cpd", None)
    families = {case.family for case in cpd.cases} - {"constant"} if isinstance(cpd, ParametricCpd) else set()
    return bool(families) and families <= set(COUNT_FAMILIES)


def convert_to_real(value: SqlExpr, sql_type: str) -> SqlExpr:
    """Return `value` as a DOUBLE. One that is not a number becomes NaN, which the checks reject, and not NULL."""
    if sql_type == "BOOLEAN" or (is_numeric(sql_type) and sql_type != "FLOAT"):
        return build.cast(value, "DOUBLE")
    not_a_number = build.case([(build.not_(build.is_null(value)), build.literal(float("nan")))])
    return build.call("coalesce", build.try_cast(build.cast(value, "VARCHAR"), "DOUBLE"), not_a_number)


def convert_observation(template: FactorTemplate, sql_type: str) -> None:
    """Convert the observation of the real `template` from `sql_type` to DOUBLE in place, unless that is done.

    An attribute with a distribution needs this as soon as it is compiled, since edits combine it with numbers.
    """
    if (stored := template.observed_value) and not template.stored_observation:
        vars(template).update(stored_observation=stored, observed_value=convert_to_real(stored, sql_type))


def mark_reals(templates: Iterable[FactorTemplate]) -> None:
    """Set `is_real` and `reads_reals` of `templates`, which `link_templates` has just returned."""
    children: dict[FactorTemplate, list[FactorTemplate]] = {template: [] for template in templates}
    if not any(template.is_real for template in children):
        return
    reals = find_real_templates(children)
    for template in children:
        for parent in template.get_parent_templates():
            children.get(parent, []).append(template)
    descendants = find_ancestors(children, [child for real in reals for child in children.get(real, ())])
    for template in children:
        if template in reals:
            # A `value` is found to be real only now. A column of NULLs may have any type.
            convert_observation(template, "VARCHAR")
        vars(template).update(is_real=template in reals, reads_reals=template in descendants)


def _get_value_source(template: FactorTemplate) -> SqlExpr | FactorTemplate | None:
    """Return the expression or the aggregated term that gives `template` its type, or None if that is declared."""
    if template.declared_states or template.is_real:
        return None
    match getattr(template, "cpd", None):
        case AggregateCpd(term=term):
            return term
        case DeterministicCpd(components=(value,)) if not isinstance(value, exp.Null):
            return value
        case DeterministicCpd(components=(_, _, *_)):
            return None
    return template.type_prototype


def _is_capped_count(operands: list[SqlExpr]) -> bool:
    symbols = [get_symbol(operand.unnest()) for operand in operands if not operand.unnest().is_number]
    return len(symbols) < len(operands) and all(
        isinstance(symbol, ParentRef) and is_count(symbol.template) for symbol in symbols
    )


def _has_real_value(expression: SqlExpr, is_real: Callable[[FactorTemplate], bool]) -> bool:
    if (symbol := get_symbol(expression)) is not None:
        return isinstance(symbol, ParentRef) and is_real(symbol.template)
    operands: Iterable[SqlExpr] = expression.iter_expressions()
    match expression:
        case exp.Predicate() | exp.Connector() | exp.Not() | exp.DPipe() | exp.Subquery():
            return False
        case exp.Cast() if not is_numeric(expression.to.sql(dialect="duckdb")):
            return False
        case exp.Anonymous() if expression.name in _DISCRETE_FUNCTIONS:
            return False
        case exp.Anonymous() if expression.name == "least" and _is_capped_count(expression.expressions):
            return False
        case exp.Case():
            operands = filter(None, (*expression.args["ifs"], expression.args.get("default")))
        case exp.If():
            operands = filter(None, (expression.args["true"], expression.args.get("false")))
    return any(_has_real_value(operand, is_real) for operand in operands)
