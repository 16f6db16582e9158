"""Compiles an attribute's `regression` to a CPD, and puts newly fitted coefficients into a compiled one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from sqlglot import exp

from prmdb.compiler.context import Binder
from prmdb.compiler.distributions import build_logit_cpd
from prmdb.compiler.instances import is_uncertain
from prmdb.compiler.resolver import ResolvedName
from prmdb.compiler.scope import ExpressionScope
from prmdb.errors import ModelError, format_list, translate_sql_errors
from prmdb.ir.cpd_builders import build_parametric_cpd, cast_to_double
from prmdb.ir.templates import CHILD_STATE, NORMALIZE, FactorTemplate, ParametricCpd, ParentRef, StochasticCpd
from prmdb.model import spec
from prmdb.model.regression import list_state_labels
from prmdb.model.states import is_boolean
from prmdb.skeleton.column_types import remove_collation
from prmdb.skeleton.rows import ColumnRef, Relation, get_symbol, make_symbol
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.option_names import quote_option
lazy from prmdb.compiler.regression_sql import build_predictive_sd, build_predictors


@dataclass(frozen=True, eq=False)
class BoundRegression:
    """A regression on the rows of `relation` that satisfy `row_filter`.

    Attributes:
        values: Each variable by its text: plain SQL, or a deterministic parent on the same row.
        key_texts: The variables that are keys or foreign keys, whose numbers only identify rows.
    """

    class_name: str
    attribute: spec.AttributeSpec
    relation: Relation
    row_filter: SqlExpr | None
    values: Mapping[str, SqlExpr]
    key_texts: frozenset[str]

    @property
    def name(self) -> spec.AttributeName:
        return self.class_name.lower(), self.attribute.name.lower()

    @property
    def label(self) -> str:
        return f"{self.class_name}.{self.attribute.name}"

    def build_arguments(self, coefficients: spec.Coefficients) -> list[SqlExpr]:
        """Return the linear predictors under `coefficients`, followed by the sd of a real."""
        sds = [] if coefficients.sd is None else [build_predictive_sd(coefficients, self.values, self.relation)]
        return [*build_predictors(coefficients, self.values, self.relation), *sds]


class _ArgumentMark(NamedTuple):
    """The annotation of a placeholder for the argument of `regression` at `position` in `build_arguments`."""

    regression: BoundRegression
    position: int


def bind_regression(binder: Binder, attribute: spec.AttributeSpec, scope: ExpressionScope) -> BoundRegression:
    """Bind the variables of the regression of `attribute` on the rows of `scope`."""
    assert attribute.regression and scope.context.model_class
    variables = attribute.regression.variables
    values = {text: _bind_variable(binder, expression, scope) for text, expression in variables.items()}
    key_texts = frozenset(text for text, expression in variables.items() if _is_key(binder, expression, scope))
    return BoundRegression(
        scope.context.model_class.name, attribute, scope.relation, scope.row_filter, values, key_texts
    )


def compile_regression(
    binder: Binder, template: FactorTemplate, attribute: spec.AttributeSpec, scope: ExpressionScope
) -> StochasticCpd | ParametricCpd:
    """Return the CPD of `attribute`. If its regression is marked, the CPD has placeholders for the fit."""
    assert attribute.regression
    regression, states = bind_regression(binder, attribute, scope), template.declared_states or ()
    if attribute.regression.is_marked:
        arguments = _build_placeholders(regression, len(states) if len(states) > 2 else 1 + attribute.is_real)
    else:
        arguments = regression.build_arguments(_get_matching_coefficients(template, attribute))
    if attribute.is_real:
        return build_parametric_cpd("normal", *arguments)
    if is_boolean(states):
        return build_logit_cpd(cast_to_double(arguments[0]))
    scores = arguments if len(states) > 2 else [build.literal(0.0), *arguments]
    exponent = build.case(zip(map(build.literal, states), scores, strict=True), operand=CHILD_STATE)
    return StochasticCpd(build.literal(1.0), build.literal(NORMALIZE), exponent)


def _bind_variable(binder: Binder, expression: spec.ParsedExpression, scope: ExpressionScope) -> SqlExpr:
    value = binder.bind_expression(expression, scope)
    if is_uncertain(value):
        # A deterministic parent has one state on a row that observes it, which keeps that row's table small.
        return make_symbol(ParentRef((), binder.get_value_template(value, scope, expression.text)))
    if isinstance(column := get_symbol(value), ColumnRef):
        binder.skeleton.check_column_unambiguous(scope.relation, column)
    with translate_sql_errors(expression.location, "correct the expression"):
        is_text = binder.skeleton.infer_type(scope.relation, value) == "VARCHAR"
        return remove_collation(binder.skeleton, scope.relation, value) if is_text else value


def _is_key(binder: Binder, expression: spec.ParsedExpression, scope: ExpressionScope) -> bool:
    """Return whether `expression` is a reference, or the only column of a foreign key or of a class's key."""
    if not isinstance(expression.tree, exp.Placeholder):
        return False
    resolved = binder.resolver.resolve_name(expression.chains[expression.tree.name], scope.context)
    if not isinstance(resolved, ResolvedName) or not (model_class := resolved.model_class):
        return False
    keys = [
        model_class.get_foreign_key_columns(name) for owner in model_class.get_ancestors() for name in owner.references
    ]
    keys.append([ColumnRef((), column) for column in model_class.relation.key])
    return resolved.member is None or [resolved.member] in keys


def _get_matching_coefficients(template: FactorTemplate, attribute: spec.AttributeSpec) -> spec.Coefficients:
    """Return the coefficients of `attribute`, or raise unless they were fitted for its present terms and states."""
    assert attribute.regression
    fix = f"run `prmdb learn` with {quote_option('out')}, and use the file that it writes"
    if not (coefficients := attribute.regression.coefficients):
        raise ModelError(attribute.location, f"the regression of {template} has not been learned yet", fix)
    if (coefficients.states, coefficients.sd is not None) != (list_state_labels(attribute.states), attribute.is_real):
        raise ModelError(attribute.location, f"the coefficients of {template} were fitted for other states", fix)
    terms = {frozenset(term) for term in attribute.regression.terms}
    if differences := terms ^ {frozenset(term.texts) for term in coefficients.terms}:
        labels = sorted(spec.format_term(sorted(term)) for term in differences)
        problem = f"the `coefficients` of {template} and its `regression` differ in {format_list(labels)}"
        raise ModelError(attribute.location, problem, fix)
    return coefficients


def _build_placeholders(regression: BoundRegression, count: int) -> list[SqlExpr]:
    """Return `count` marked expressions that equal 1 and have the parents of `regression`."""
    tests = [cast_to_double(build.is_null(value)) for value in regression.values.values() if is_uncertain(value)]
    one = build.call("sign", build.sum_of([build.literal(1.0), *tests]))
    return [build.annotate(exp.Paren(this=one), _ArgumentMark(regression, position)) for position in range(count)]


def find_marked_regressions(template: FactorTemplate) -> list[BoundRegression]:
    """Return the regressions that have placeholders in the CPD of `template`."""
    nodes = (node for expression in template.get_expressions() for node in expression.walk())
    marks = (build.get_annotation(node, _ArgumentMark) for node in nodes)
    return list(dict.fromkeys(mark.regression for mark in marks if mark))


def insert_coefficients(
    template: FactorTemplate, coefficients: Mapping[BoundRegression, spec.Coefficients]
) -> FactorTemplate:
    """Return `template` with the placeholders of each regression replaced, according to its `coefficients`."""
    arguments = {regression: regression.build_arguments(fit) for regression, fit in coefficients.items()}

    def replace_placeholder(node: SqlExpr) -> SqlExpr | None:
        mark = build.get_annotation(node, _ArgumentMark)
        return build.parenthesize(arguments[mark.regression][mark.position]) if mark else None

    return template.replace(cpd=template.cpd.rewrite_expressions(replace_placeholder))
