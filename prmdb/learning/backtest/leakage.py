"""Detection of target leakage: an outcome that the model also reads as a plain column cannot be hidden."""

from collections.abc import Iterator

from prmdb.compiler.query import CompiledQuery
from prmdb.compiler.resolver import ResolutionContext, ResolvedName
from prmdb.errors import ErrorCollector, ModelError, PrmdbError, format_list
from prmdb.ir.graph import QueryTarget
from prmdb.ir.templates import DeterministicCpd, FactorTemplate, find_ancestors
from prmdb.model import spec
from prmdb.model.spec import iter_expressions
from prmdb.skeleton.classes import ModelClass, ReferenceSlot
from prmdb.skeleton.rows import ColumnRef, find_symbols


def find_outcome_columns(target: QueryTarget) -> set[ColumnRef]:
    """Return the non-key columns that observe `target`, or the attributes of its own row from which it is computed."""
    inputs: dict[FactorTemplate, list[FactorTemplate]] = {}
    pending = [target.template]
    while pending:
        template = pending.pop()
        inputs[template] = (
            [parent.template for parent in template.parent_filters if not parent.chain]
            if isinstance(template.cpd, DeterministicCpd)
            else []
        )
        pending += [input_template for input_template in inputs[template] if input_template not in inputs]
    columns = {
        column
        for template in inputs
        if template.observed_value
        for column in find_symbols(template.observed_value, ColumnRef)
    }
    return {column for column in columns if column.column not in target.template.relation.key}


def check_no_leakage(query: CompiledQuery, target: QueryTarget, columns: set[ColumnRef]) -> None:
    """Raise an error if an expression or a reference that the forecast depends on reads the outcome `columns`."""
    errors, relation, keys = ErrorCollector(), target.template.relation, dict[ColumnRef, str]()
    leak_description = f"{target.text}, so the held-out outcomes would reach their forecasts"
    for expression, resolved in find_resolved_names(query, target):
        if resolved.model_class and resolved.model_class.relation is relation and resolved.member in columns:
            assert isinstance(resolved.member, ColumnRef)
            problem = f"it reads the plain column {resolved.member.column}, which shows {leak_description}"
            errors.add_error(ModelError(expression.location, problem, "read the attribute, or make the column one"))
        for step in filter(None, resolved.slot_chain):
            joins = [definition.join for definition in step.slot.definitions] if step.slot else [step.join]
            source_keys = (
                key_expression
                for join in joins
                if join and join.source is relation
                for key_expression in join.source_keys
            )
            keys |= {
                column: expression.location
                for key_expression in source_keys
                for column in find_symbols(key_expression, ColumnRef)
                if column in columns
            }
    # Some of them may be legitimate, as `home` is where `winner = home` shows the outcome.
    if keys and keys.keys() == columns:
        problem = (
            f"it follows references by {format_list(sorted(column.column for column in keys))}, and "
            f"that shows {leak_description}"
        )
        errors.add_error(ModelError([*keys.values()][-1], problem, "follow only references that are known beforehand"))
    errors.raise_if_any()


def find_resolved_names(
    query: CompiledQuery, target: QueryTarget
) -> Iterator[tuple[spec.ParsedExpression, ResolvedName]]:
    """Yield each expression and name in the ancestors of `target` or of an observation, and in their references."""
    attributes = query.compiled_model.attributes
    parents = {
        template: template.get_parent_templates()
        for template in (*attributes.values(), *query.binder.shared_templates.values())
    }
    used = find_ancestors(
        parents, [target.template, *(template for template in attributes.values() if template.observed_value)]
    )
    pending, visited_slots = list[tuple[ModelClass, object]](), set[ReferenceSlot]()
    for model_class in query.skeleton.classes.values():
        rules = [
            (attribute.value, attribute.cases, attribute.regression)
            for name, attribute in model_class.spec.attributes.items()
            if query.compiled_model.get_attribute(model_class, name) in used
        ]
        pending.append((model_class, (model_class.spec.where, *rules)))
    while pending:
        model_class, specs = pending.pop(0)
        for expression in iter_expressions(specs):
            for resolved in _resolve_names(query, model_class, expression):
                yield expression, resolved
                for slot in (
                    step.slot for step in resolved.slot_chain if step and step.slot and step.slot not in visited_slots
                ):
                    visited_slots.add(slot)
                    pending += [
                        (definition.model_class, (definition.fills, definition.filler_count, definition.bind))
                        for definition in slot.definitions
                    ]


def _resolve_names(
    query: CompiledQuery, model_class: ModelClass, expression: spec.ParsedExpression
) -> Iterator[ResolvedName]:
    for chain in expression.chains.values():
        try:
            resolved = query.compiled_model.resolver.resolve_name(
                chain, ResolutionContext(model_class, expression.location)
            )
        except PrmdbError:
            # A context-dependent name, such as `state`.
            continue
        if isinstance(resolved, ResolvedName):
            yield resolved
