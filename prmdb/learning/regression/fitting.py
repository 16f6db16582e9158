"""Fits the regressions of a query from `compile_for_learning`, and puts their coefficients into its CPDs."""

from collections.abc import Mapping

from prmdb.compiler.pruning import build_template_graph
from prmdb.compiler.query import CompiledQuery
from prmdb.compiler.regression import BoundRegression, find_marked_regressions, insert_coefficients
from prmdb.engines.settings import EngineSettings
from prmdb.errors import RefusedError
from prmdb.ir.templates import FactorTemplate, ParentRef, sort_topologically
from prmdb.learning.regression.estimation import FittedRegression, estimate_regression
from prmdb.learning.regression.training import build_unobserved_error, fetch_training_rows
from prmdb.model import spec
from prmdb.planner.problem import check_data
from prmdb.skeleton.rows import find_symbols
lazy from prmdb.learning.regression.unknown_terms import expand_unknown_terms

type RegressionFits = Mapping[spec.AttributeName, FittedRegression]


def fit_regressions(query: CompiledQuery, settings: EngineSettings) -> RegressionFits:
    """Fit each regression of `query`, parents first, to the rows on which its attribute is observed."""
    graph = build_template_graph(query, (), use_all_evidence=True)
    check_data(graph)
    fits: dict[spec.AttributeName, FittedRegression] = {}
    for template in (member for members, _ in sort_topologically(list(graph.templates)) for member in members):
        for regression in (
            find_marked_regressions(template) if template.observed_value and template.is_attribute else ()
        ):
            settings.progress(f"fitting the regression of {regression.label}", 0.0)
            _check_membership_known(template, regression.attribute)
            training = fetch_training_rows(graph, template, regression, settings)
            if training.is_unknown:
                unfitted = [
                    other
                    for other in graph.templates
                    if any(part.name not in fits for part in find_marked_regressions(other))
                ]
                training = expand_unknown_terms(insert_fits(query, fits), regression, training, unfitted, settings)
            fits[regression.name] = estimate_regression(regression.attribute, regression.label, training)
    _check_all_fitted(query, fits)
    return fits


def insert_fits(query: CompiledQuery, fits: RegressionFits) -> CompiledQuery:
    """Return `query` with the coefficients of `fits` in place of its placeholders.

    A regression that is not in `fits` gets a distribution with no parents, so that its outcome is no evidence.
    """
    templates = {*query.get_attributes().values(), *build_template_graph(query, (), use_all_evidence=True).templates}
    return query.replace_templates(
        _remove_unread_parents(insert_coefficients(template, {part: _get_coefficients(part, fits) for part in parts}))
        for template in map(query.get_template, templates)
        if (parts := find_marked_regressions(template))
    )


def _get_coefficients(regression: BoundRegression, fits: RegressionFits) -> spec.Coefficients:
    if regression.name in fits:
        return fits[regression.name].coefficients
    states = regression.attribute.states or ()
    return spec.Coefficients((), [0.0] * (len(states) if states[2:] else 1), None if states else 1.0, [])


def _remove_unread_parents(template: FactorTemplate) -> FactorTemplate:
    parents = {parent for expression in template.get_expressions() for parent in find_symbols(expression, ParentRef)}
    filters = {parent: row_filter for parent, row_filter in template.parent_filters.items() if parent in parents}
    return template.replace(parent_filters=filters)


def _check_all_fitted(query: CompiledQuery, fits: RegressionFits) -> None:
    for class_name, model_class in query.skeleton.classes.items():
        for name, attribute in model_class.spec.attributes.items():
            if attribute.regression and (class_name, name) not in fits:
                _check_membership_known(query.compiled_model.get_attribute(model_class, name), attribute)
                raise build_unobserved_error(f"{model_class.name}.{attribute.name}", attribute)


def _check_membership_known(template: FactorTemplate, attribute: spec.AttributeSpec) -> None:
    assert template.attribute
    base_class, name = template.attribute
    for model_class in (base_class, *base_class.iter_descendants()):
        if name in model_class.spec.attributes and any(owner.is_uncertain for owner in model_class.get_ancestors()):
            problem = (
                f"the regression of {template} cannot be fitted, since the `where` of {model_class.name} reads an "
                "attribute, which makes it uncertain to which rows the regression applies"
            )
            fix = "write `where` over plain columns, or use one regression that interacts with that attribute"
            raise RefusedError(attribute.location, problem, fix)
