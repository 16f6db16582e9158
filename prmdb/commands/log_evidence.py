"""The correction of `infer`'s log evidence for an intervention on a cause of a generic instance's count."""

from prmdb.compiler.query import CompiledQuery
from prmdb.ir.templates import FactorTemplate, find_ancestors
from prmdb.planner.planner import solve_marginals
from prmdb.planner.problem import TemplateProblem


def compute_log_normalizer(query: CompiledQuery, problem: TemplateProblem) -> float:
    """Return the log of the total weight of the count constraints in `problem` that an intervention changes.

    A constraint that reads only generic instances is divided by its probability in their class, so that it is no
    evidence. An intervention changes that probability. This scales all worlds equally, and affects no posterior.
    """
    graph = problem.graph
    constraints = set(query.compiled_model.compiler.count_constraints.templates.values())
    parents = {template: template.get_parent_templates() for template in graph.templates}
    affected = set[FactorTemplate]()
    for constraint in filter(constraints.__contains__, graph.templates):
        ancestors = find_ancestors(parents, [constraint])
        is_intervened = any(query.get_template(template) is not template.original for template in ancestors)
        if is_intervened and not any(template.is_attribute for template in ancestors):
            affected.update(ancestors)
    if not affected:
        return 0.0
    templates = tuple(template for template in graph.templates if template in affected)
    subgraph = graph._replace(templates=templates, inputs=(), targets=())
    return solve_marginals(TemplateProblem(subgraph, problem.settings, is_checked=True)).log_evidence or 0.0
