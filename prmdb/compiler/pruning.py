"""Pruning of a compiled query to its relevant templates, by the Bayes-ball algorithm, without grounding."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from sqlglot import exp

from prmdb.compiler.noisy_products import decompose_products
from prmdb.compiler.query import CompiledQuery
from prmdb.errors import translate_sql_errors
from prmdb.ir.graph import QueryTarget, TemplateGraph
from prmdb.ir.reals import mark_reals
from prmdb.ir.row_evaluation import has_matching_row
from prmdb.ir.templates import FactorTemplate, find_ancestors, link_templates
from prmdb.ir.zero_screening import may_have_zero_probability
from prmdb.skeleton.classes import Skeleton
from prmdb.skeleton.rows import get_structural_key
from prmdb_sql import build
from prmdb_sql.build import SqlExpr


def build_template_graph(query: CompiledQuery, targets: Sequence[QueryTarget], use_all_evidence: bool) -> TemplateGraph:
    """Prune the templates of `query` to those that can affect `targets` or contradict the query's evidence.

    With `use_all_evidence`, only barren templates are pruned.
    """
    skeleton = query.skeleton
    query_templates = [*(target.template for target in targets), *query.evidence]
    attributes, compiler = list(query.get_attributes().values()), query.compiled_model.compiler
    observed, fully_observed = _classify_observed_templates(
        skeleton, [template for template in attributes if template.observed_value]
    )
    constraints = [*compiler.constraints, *compiler.count_constraints.collect_coupled_constraints(fully_observed)]
    roots = [*query_templates, *observed, *constraints]
    ancestors = compiler.instances.compile_ancestors(roots, query.get_template)
    formula_templates = [template for template in ancestors if not template.constant_table]
    if revisions := decompose_products(skeleton, formula_templates, query.get_template, fully_observed):
        query = query.replace_templates(revisions)
        ancestors = compiler.instances.compile_ancestors(roots, query.get_template)
    # The compiler may redefine a generic instance's templates for a later graph, so this one gets its own copies.
    linked = link_templates(
        [*attributes, *query.binder.shared_templates.values(), *query_templates, *ancestors], query.get_template
    )
    mark_reals(linked.values())
    query_templates = [linked[template] for template in query_templates]
    evidence_ancestors = dict.fromkeys(linked[template] for template in ancestors)
    parents = {template: template.get_parent_templates() for template in linked.values()}
    for reader, location in query.stale_readers:
        if any(map(reader.matches_template, find_ancestors(parents, query_templates))):
            raise reader.build_error(location)
    # The parents of query evidence, and given reals, are checked against the model, even if they are fully observed.
    fully_observed -= {parent for template in query.evidence for parent in parents[template]}
    fully_observed -= {template for template in query.evidence if template.is_real}

    # A factor is adjacent to its child and its parents, and influence passes through any that may be unobserved.
    # In this bipartite graph a template stands for its factor, and a 1-tuple of it for its variable.
    adjacency: dict[Hashable, list[Hashable]] = defaultdict(list)
    for template in evidence_ancestors:
        for variable in ((member,) for member in (template, *parents[template]) if member not in fully_observed):
            adjacency[template].append(variable)
            adjacency[variable].append(template)
    reached = (
        evidence_ancestors
        if use_all_evidence
        else find_ancestors(adjacency, [template for template in query_templates if template not in fully_observed])
    )
    # A fully observed template on the boundary needs its own factor only if that may contradict the observation.
    boundary = dict.fromkeys(
        [
            *query_templates,
            *(parent for vertex in reached if isinstance(vertex, FactorTemplate) for parent in parents[vertex]),
        ]
    )
    unchecked = (template for template in boundary if template in fully_observed and template not in reached)
    reached |= find_ancestors(
        adjacency, [template for template in unchecked if may_have_zero_probability(skeleton, template, fully_observed)]
    )
    templates = tuple(template for template in parents if template in reached)
    referenced = dict.fromkeys([*query_templates, *(parent for template in templates for parent in parents[template])])
    inputs = tuple(template for template in referenced if template not in reached)

    reference_uses = [*query.reference_uses, *compiler.subtypes.reference_uses]
    reference_uses += [reference_use for template in (*templates, *inputs) for reference_use in template.reference_uses]
    distinct_uses = {
        (reference_use.relation, reference_use.chain, get_structural_key(reference_use.guard)): reference_use
        for reference_use in reference_uses
    }
    pruned = [
        template
        for template in parents
        if template.is_attribute and template not in reached and template not in referenced
    ]
    barren = tuple(template for template in pruned if template not in evidence_ancestors)
    d_separated = tuple(template for template in pruned if template in evidence_ancestors)
    return TemplateGraph(
        skeleton,
        templates,
        inputs,
        fully_observed,
        tuple(target._replace(template=linked[target.template]) for target in targets),
        tuple(distinct_uses.values()),
        use_all_evidence,
        barren,
        d_separated,
    )


def _classify_observed_templates(
    skeleton: Skeleton, templates: list[FactorTemplate]
) -> tuple[list[FactorTemplate], frozenset[FactorTemplate]]:
    """Return the `templates` that are observed on some row, and those that are observed on every row.

    The data of a live view can change, so there all count as observed on some row and none as fully observed.
    """
    if skeleton.live:
        return templates, frozenset()

    cached_results: dict[Hashable, bool] = {}

    def has_row(template: FactorTemplate, value: SqlExpr, is_null: bool) -> bool:
        is_literal = type(value) in (exp.Literal, exp.Boolean)
        if is_literal and is_null:
            return False
        if (key := (template.relation, is_null, is_literal or get_structural_key(value))) not in cached_results:
            condition = build.is_null(value) if is_null else build.not_(build.is_null(value))
            with translate_sql_errors(template.location, "correct `observed`"):
                cached_results[key] = has_matching_row(skeleton, template.relation, condition)
        return cached_results[key]

    observed = [
        template
        for template in templates
        if template.observed_value and has_row(template, template.observed_value, is_null=False)
    ]
    candidates = (
        template for template in observed if (template.declared_states or template.is_real) and not template.row_filter
    )
    return observed, frozenset(
        template
        for template in candidates
        if template.observed_value and not has_row(template, template.observed_value, is_null=True)
    )
