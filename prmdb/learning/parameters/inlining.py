"""Inlining of `value` attributes that read parameters into the CPDs that read them.

The domain of such an attribute depends on the parameters, and so would the structure of the ground network. After
inlining, only CPT entries do.
"""

from collections.abc import Sequence

from prmdb.ir.templates import DeterministicCpd, FactorTemplate, ParentRef, find_ancestors
from prmdb.learning.parameters.marking import find_parameters
from prmdb.skeleton.rows import LazyPredicate, build_target_exists, get_symbol, make_symbol, rebase_expression
from prmdb_sql import build


def inline_values(templates: Sequence[FactorTemplate]) -> list[FactorTemplate]:
    """Return a revision of each of `templates` that reads a parameter-dependent value, with those values inlined."""
    value_parents = {
        template: template.get_parent_templates()
        for template in templates
        if isinstance(template.cpd, DeterministicCpd)
    }
    varying = set()
    for template, parents in value_parents.items():
        value_ancestors = [ancestor for ancestor in find_ancestors(value_parents, parents) if ancestor in value_parents]
        is_formula = not (template.observed_value or template.declared_states or template in value_ancestors)
        if is_formula and any(find_parameters(*source.get_expressions()) for source in (template, *value_ancestors)):
            varying.add(template)
    revisions = {}
    for template in templates:
        while template.cpd.is_random and (
            varying_parents := [parent for parent in template.parent_filters if parent.template in varying]
        ):
            template = revisions[template] = _inline_parent(template, varying_parents[0])
    return list(revisions.values())


def _inline_parent(template: FactorTemplate, parent: ParentRef) -> FactorTemplate:
    parent_filters = dict(template.parent_filters)
    chain, value_template, outer_guard = parent.chain, parent.template, parent_filters.pop(parent)
    is_present = build.all_of(
        [build_target_exists(chain), rebase_expression(chain, value_template.row_filter or build.literal(True))]
    )
    # As one input, the condition lets rows that reach different instances still share a table.
    value = build.case(
        [
            (
                make_symbol(LazyPredicate((), lambda: is_present)),
                rebase_expression(chain, value_template.get_expressions()[0]),
            )
        ]
    )
    cpd = template.cpd.rewrite_expressions(lambda subexpression: value if get_symbol(subexpression) == parent else None)
    for inner_parent, inner_guard in value_template.parent_filters.items():
        conditions = [guard for guard in (outer_guard, inner_guard and rebase_expression(chain, inner_guard)) if guard]
        guard, rebased_parent = (
            build.all_of(conditions) if conditions else None,
            inner_parent._replace(chain=chain + inner_parent.chain),
        )
        existing_guard = parent_filters.get(rebased_parent, guard)
        parent_filters[rebased_parent] = existing_guard and guard and build.any_of([existing_guard, guard])
    reference_uses = [*template.reference_uses, *value_template.reference_uses]
    return template.replace(cpd=cpd, parent_filters=parent_filters, reference_uses=reference_uses)
