"""The division of a model between EM, for its discrete part, and the marginal likelihood, for the part with reals."""

from typing import NamedTuple

from prmdb.errors import RefusedError
from prmdb.ir.graph import TemplateGraph
from prmdb.ir.partition import split_discrete_part
from prmdb.ir.templates import FactorTemplate, StochasticCpd, find_ancestors
from prmdb.learning.parameters.inlining import inline_values
from prmdb.learning.parameters.marking import find_marked_parents, find_parameters
from prmdb_sql.option_names import quote_option


class LearningGraphs(NamedTuple):
    """The parts of a model whose likelihoods are independent. They share no parameter, and each may be absent."""

    discrete: TemplateGraph | None
    continuous: TemplateGraph | None


def partition_for_learning(graph: TemplateGraph) -> LearningGraphs:
    """Divide `graph`, which has all the evidence of a query from `compile_for_learning`.

    A logistic regression with nothing hidden counts as continuous, since it needs no table for each row's covariates.

    Raises:
        RefusedError: If a table to learn is linked to a real.
    """
    if not graph.has_reals:
        is_regression = any(map(_is_logit, graph.templates)) and not _needs_em(graph)
        return LearningGraphs(None, graph) if is_regression else LearningGraphs(graph, None)
    discrete, continuous = _split_graph(graph)
    for template in filter(_has_table, continuous.templates):
        if not graph.targets and (graphs := _cut_above_reals(graph)):
            return graphs
        raise build_linked_table_error(template, can_keep=bool(graph.targets))
    return LearningGraphs(discrete, continuous)


def has_table_above_reals(graph: TemplateGraph) -> bool:
    """Return whether `graph` has a table that is linked to a real, and that can be fitted without the reals."""
    return graph.has_reals and any(map(_has_table, _split_graph(graph)[1].templates)) and bool(_cut_above_reals(graph))


def _split_graph(graph: TemplateGraph) -> tuple[TemplateGraph | None, TemplateGraph]:
    discrete, continuous = split_discrete_part(graph) or (None, graph)
    if not discrete or not _needs_em(discrete) or find_graph_parameters(discrete) & find_graph_parameters(continuous):
        discrete, continuous = None, graph
    return discrete, continuous


def build_linked_table_error(template: FactorTemplate, can_keep: bool = False) -> RefusedError:
    problem = (
        f"{template} is learned as a table, or with one, and is linked to a real-valued attribute: as its child, "
        "through an unobserved value, or by a shared parameter"
    )
    fix = "replace `parents` by a `p` that reads `parameters`, such as {logit: a + b * x}"
    fix += f"; or name the link with {quote_option('keep')}, if it is known beforehand" * can_keep
    return RefusedError(template.location, problem, fix)


def _cut_above_reals(graph: TemplateGraph) -> LearningGraphs | None:
    """Make the random attributes with no real ancestor inputs of the others, or return None if a table is below a real.

    That is exact if no such input is unobserved on a row with evidence below it, which `fit_network` checks.
    """
    upper = tuple(template for template in graph.templates if not (template.is_real or template.reads_reals))
    lower = [template for template in graph.templates if template not in upper]
    value_parents = {
        template: template.get_parent_templates()
        for template in graph.templates
        if template in lower or not template.cpd.is_random
    }
    read = find_ancestors(value_parents, lower)
    discrete = graph._replace(
        templates=upper, inputs=tuple(template for template in graph.inputs if not template.is_real)
    )
    continuous = graph._replace(
        templates=tuple(template for template in value_parents if template in read),
        inputs=tuple(template for template in read if template not in value_parents),
    )
    is_shared = find_graph_parameters(discrete) & find_graph_parameters(continuous)
    if is_shared or any(map(_has_table, lower)) or inline_values(upper):
        return None
    return LearningGraphs(discrete, continuous)


def find_graph_parameters(graph: TemplateGraph) -> set[str]:
    return find_parameters(*(expression for template in graph.templates for expression in template.get_expressions()))


def _is_logit(template: FactorTemplate) -> bool:
    return isinstance(cpd := template.cpd, StochasticCpd) and any(case.family == "logit" for case in cpd.get_cases())


def _has_table(template: FactorTemplate) -> bool:
    return isinstance(template.cpd, StochasticCpd) and bool(find_marked_parents(template.get_expressions()[0]))


def _has_learned_choice(template: FactorTemplate) -> bool:
    return bool(template.label and template.label.kind == "choice" and find_parameters(*template.get_expressions()))


def _needs_em(graph: TemplateGraph) -> bool:
    """Return whether the discrete `graph` has a table or the weights of an `among` to learn, or may have a hidden
    variable above an observed one.
    """
    parents = {template: template.get_parent_templates() for template in graph.templates}
    evidence_parents = [parent for template in parents if template.observed_value for parent in parents[template]]
    return any(_has_table(template) or _has_learned_choice(template) for template in graph.templates) or any(
        template.cpd.is_random and template not in graph.fully_observed
        for template in find_ancestors(parents, evidence_parents)
    )
