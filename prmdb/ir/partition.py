"""Separation of a template graph into the part that needs its reals, and a discrete part that does not."""

from collections import defaultdict
from collections.abc import Container

from prmdb.ir.graph import TemplateGraph
from prmdb.ir.templates import FactorTemplate, find_ancestors


def split_discrete_part(graph: TemplateGraph) -> tuple[TemplateGraph, TemplateGraph] | None:
    """Return a graph with no real and one with reals, which share out the targets; or None if the first is empty.

    A discrete template is in both if it is above a real that has no evidence below it.
    """
    parents = {template: template.get_parent_templates() for template in graph.templates}
    reals = _list_real_factors(graph)
    evidence = [template for template in graph.templates if template.observed_value]
    informed = find_ancestors(parents, evidence)
    coupled = _find_connected(graph, informed, [template for template in reals if template in informed])
    children = defaultdict(list)
    for template, template_parents in parents.items():
        for parent in (parent for parent in template_parents if parent not in graph.fully_observed):
            children[parent].append(template)
    dependent = find_ancestors(children, [*reals, *coupled])
    discrete = {template for template in (*graph.templates, *graph.inputs) if template not in dependent}
    if not any(target.template in discrete for target in graph.targets) and not discrete.intersection(evidence):
        return None
    starts = [target.template for target in graph.targets if target.template not in discrete]
    starts += [template for template in evidence if template not in discrete]
    hidden_parents = {
        template: [parent for parent in template_parents if parent not in graph.fully_observed]
        for template, template_parents in parents.items()
    }
    ancestors = find_ancestors(hidden_parents, starts)
    continuous = _find_connected(graph, informed | ancestors, list(ancestors))
    return _restrict_graph(graph, discrete, discrete), _restrict_graph(graph, continuous, dependent)


def split_independent_parts(graph: TemplateGraph) -> tuple[TemplateGraph | None, TemplateGraph]:
    """Return a graph with no real, if there is one, and a graph with reals, which share no hidden variable."""
    templates = {*graph.templates, *graph.inputs}
    continuous = _find_connected(graph, templates, _list_real_factors(graph))
    if not (discrete := templates - continuous.keys()):
        return None, graph
    return _restrict_graph(graph, discrete, discrete), _restrict_graph(graph, continuous, continuous)


def _list_real_factors(graph: TemplateGraph) -> list[FactorTemplate]:
    """Return the templates that are real, or whose factors read a real."""
    return [
        *(t for t in graph.templates if t.is_real or any(parent.is_real for parent in t.get_parent_templates())),
        *(template for template in graph.inputs if template.is_real),
    ]


def _find_connected(
    graph: TemplateGraph, factors: Container[FactorTemplate], starts: list[FactorTemplate]
) -> dict[FactorTemplate, None]:
    """Return the templates whose factors are linked to those of `starts` by `factors` that share a hidden variable."""
    neighbors = defaultdict(list)
    for template in (template for template in graph.templates if template in factors):
        for parent in (parent for parent in template.get_parent_templates() if parent not in graph.fully_observed):
            neighbors[template].append(parent)
            neighbors[parent].append(template)
    return find_ancestors(neighbors, starts)


def _restrict_graph(
    graph: TemplateGraph, factors: Container[FactorTemplate], answered: Container[FactorTemplate]
) -> TemplateGraph:
    """Return `graph` with only `factors`, and with the targets whose templates are `answered`."""
    templates = tuple(template for template in graph.templates if template in factors)
    targets = tuple(target for target in graph.targets if target.template in answered)
    read = [
        *(target.template for target in targets),
        *(parent for t in templates for parent in t.get_parent_templates()),
    ]
    included = set(templates)
    inputs = tuple(template for template in dict.fromkeys(read) if template not in included)
    return graph._replace(templates=templates, inputs=inputs, targets=targets)
