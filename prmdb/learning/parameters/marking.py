"""A model's learnable parts: its parameters, and its `parents` tables and regressions, which are marked."""

from collections.abc import Iterator
from typing import NamedTuple

from sqlglot import exp

from prmdb.ir.templates import ParameterAnnotation
from prmdb.model import spec
from prmdb.model.expressions import is_aggregate
from prmdb.model.spec import iter_expressions
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

TableName = spec.AttributeName


class ParentMark(NamedTuple):
    """Identifies a parent of a table. `table` is numbered from 1, and `parent` is an index into its `parents`."""

    table: int
    parent: int


def get_table_attributes(model: spec.ModelSpec) -> dict[TableName, spec.AttributeSpec]:
    return {
        (class_name, name): attribute
        for class_name, class_spec in model.classes.items()
        for name, attribute in class_spec.attributes.items()
        if attribute.parents is not None
    }


def get_regression_attributes(model: spec.ModelSpec) -> dict[spec.AttributeName, spec.AttributeSpec]:
    return {
        (class_name, name): attribute
        for class_name, class_spec in model.classes.items()
        for name, attribute in class_spec.attributes.items()
        if attribute.regression
    }


def is_learnable(model: spec.ModelSpec) -> bool:
    return bool(model.parameters or get_table_attributes(model) or get_regression_attributes(model))


def _mark_regressions(model: spec.ModelSpec) -> spec.ModelSpec:
    """Return `model` with each regression set to compile to placeholders, whatever coefficients it has."""
    classes = dict(model.classes)
    for (class_name, name), attribute in get_regression_attributes(model).items():
        assert attribute.regression
        marked = attribute._replace(regression=attribute.regression._replace(is_marked=True), cases=())
        classes[class_name] = classes[class_name]._replace(attributes={**classes[class_name].attributes, name: marked})
    return model._replace(classes=classes)


def mark_tables(model: spec.ModelSpec) -> spec.ModelSpec:
    """Return `model` with each table's CPD rewritten: an always-false case per parent, then its `p` or a uniform one.

    Such a case creates the dependency on the parent, and its mark stays in the CPD of every template, including
    overrides. Regressions are marked too.
    """
    classes = dict(_mark_regressions(model).classes)
    for table_number, ((class_name, name), attribute) in enumerate(get_table_attributes(model).items(), 1):
        marks = [
            spec.DistributionCase(
                _build_marked_condition(parent, ParentMark(table_number, index)),
                _build_uniform_weights(attribute, -table_number),
            )
            for index, parent in enumerate(attribute.parents or [_build_constant(attribute, 0)])
        ]
        cases = (*marks, *(attribute.cases or [spec.DistributionCase(None, _build_uniform_weights(attribute, 1))]))
        attributes = {**classes[class_name].attributes, name: attribute._replace(cases=cases)}
        classes[class_name] = classes[class_name]._replace(attributes=attributes)
    return model._replace(classes=classes)


def _build_constant(attribute: spec.AttributeSpec, value: int) -> spec.ParsedExpression:
    return spec.ParsedExpression(build.literal(value), {}, str(value), attribute.location)


def _build_uniform_weights(attribute: spec.AttributeSpec, weight: int) -> spec.WeightFunctionSpec:
    return spec.WeightFunctionSpec(_build_constant(attribute, weight))


def _build_marked_condition(parent: spec.ParsedExpression, mark: ParentMark) -> spec.ParsedExpression:
    # Directly under IS NULL, a reference would stand only for whether it is set, and not for its key.
    condition = build.call("coalesce", build.literal(False), build.is_null(build.call("coalesce", parent.tree)))
    return parent._replace(tree=build.annotate(condition, mark))


def _walk_expression(expression: SqlExpr) -> Iterator[SqlExpr]:
    yield expression
    for child in expression.iter_expressions():
        yield from _walk_expression(child)


def find_marked_parents(weight: SqlExpr) -> dict[ParentMark, SqlExpr]:
    """Return the bound expression of each marked parent in the CPD expression `weight`."""
    return {
        mark: subexpression.expressions[1].this.unnest().expressions[0].unnest()
        for subexpression in _walk_expression(weight)
        if (mark := build.get_annotation(subexpression, ParentMark))
    }


def build_negated_table_number(weight: SqlExpr) -> SqlExpr:
    """Rewrite `weight` to give minus the table's number where a table applies. No real weight is negative."""
    return build.rewrite_tree(
        weight, lambda subexpression: build.literal(True) if build.get_annotation(subexpression, ParentMark) else None
    )


def find_parameters(*expressions: SqlExpr) -> set[str]:
    return {
        parameter.name
        for expression in expressions
        for subexpression in _walk_expression(expression)
        if (parameter := build.get_annotation(subexpression, ParameterAnnotation))
    }


def _is_structural(subexpression: SqlExpr) -> bool:
    return is_aggregate(subexpression) or isinstance(subexpression, exp.Predicate)


def find_structural_parameters(model: spec.ModelSpec) -> set[str]:
    """Return the parameters used in a comparison, an observation, a `where`, a table's parent, a
    regression's term, the condition of a fill or an aggregate.
    """
    attributes = [attribute for class_spec in model.classes.values() for attribute in class_spec.attributes.values()]
    conditions = (
        *((class_spec.where, class_spec.frequency) for class_spec in model.classes.values()),
        *((attribute.observed, attribute.parents, attribute.regression) for attribute in attributes),
    )
    fills = tuple(
        case.condition
        for class_spec in model.classes.values()
        for reference in class_spec.references.values()
        for case in reference.fills
    )
    uses = [(source, source.tree) for source in iter_expressions((conditions, fills))]
    uses += [
        (source, subexpression)
        for source in iter_expressions(model.classes)
        for subexpression in _walk_expression(source.tree)
        if _is_structural(subexpression)
    ]
    chains = (
        source.chains[subexpression.name]
        for source, expression in uses
        for subexpression in _walk_expression(expression)
        if isinstance(subexpression, exp.Placeholder)
    )
    return {chain[0].name.lower() for chain in chains if not chain[1:]} & model.parameters.keys()
