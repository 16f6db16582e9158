"""Structural query modifiers: `--new`, and `--do` or `--forget` on a column or a reference.

They change what the model's expressions range over, so they are applied before any CPD is compiled.
"""

import re
from collections.abc import Sequence
from contextlib import suppress

from sqlglot import exp

from prmdb.compiler.context import CompilerContext
from prmdb.compiler.instances import GenericInstance
from prmdb.compiler.resolver import ResolutionContext, ResolvedName, cast_key_text
from prmdb.errors import QuestionError, suggest_name
from prmdb.model import spec
from prmdb.model.edits import parse_assignment
from prmdb.model.expressions import parse_expression
from prmdb.skeleton.classes import ModelClass, SlotStep, get_column_type
from prmdb.skeleton.rows import ColumnRef, ManyToOneJoin
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.option_names import format_option, quote_option
from prmdb_sql.types import is_numeric


def add_named_instance(compiler: CompilerContext, text: str) -> None:
    """Create the unrolled generic instance that `text`, of the form `name=Class`, declares."""
    skeleton, resolver, location = compiler.skeleton, compiler.binder.resolver, format_option("new", text)
    if not (match := re.fullmatch(r"\s*([^\W\d]\w*)\s*=\s*(\S.*?)\s*", text)):
        raise QuestionError(location, "a name, `=` and a class are needed", "write it as in pc=Computer")
    name, class_name = match.groups()
    if (model_class := skeleton.classes.get(class_name.lower())) is None:
        fix = suggest_name(class_name, [candidate.name for candidate in skeleton.classes.values()])
        raise QuestionError(location, f"there is no class {class_name}", fix)
    if existing := resolver.named_instances.get(name.lower()):
        if existing.model_class is model_class:
            return
        raise QuestionError(
            location, f"{name} is already a {existing.model_class.name}", "use a different instance name"
        )
    if name.lower() in skeleton.model.parameters:
        raise QuestionError(location, f"{name} is the name of a parameter", "use a different instance name")
    step = resolver.named_instances[name.lower()] = SlotStep(
        ManyToOneJoin(name, skeleton.root_relation, model_class.relation, (), ()), model_class
    )
    instance = compiler.instances.named_instances[step] = GenericInstance(name, skeleton.root_relation, model_class)
    compiler.instances.unroll_instance(instance)


def apply_structural_interventions(compiler: CompilerContext, texts: Sequence[str]) -> list[str]:
    """Apply the interventions in `texts` that set a column or a reference, and return the others.

    The reference interventions of the skeleton's overlay are applied last, and so take precedence.
    """
    applied: dict[object, tuple[str, str]] = {}
    remaining = []
    for text in texts:
        expression, value = parse_assignment(text, format_option("do", text))
        context = ResolutionContext(None, expression.location, QuestionError)
        if not (resolved := _resolve_bare_name(compiler, expression)) or not _try_apply_intervention(
            compiler, resolved, value, context
        ):
            remaining.append(text)
        elif applied.setdefault(resolved, (text, value))[1] != value:
            raise QuestionError(
                context.location,
                f"it contradicts {format_option('do', applied[resolved][0])}",
                f"remove one of the two {quote_option('do')} options",
            )
    for intervention in overlay.reference_interventions if (overlay := compiler.skeleton.overlay) else ():
        step = compiler.skeleton.classes[intervention.class_name].get_reference(intervention.reference_name)
        assert step and step.slot
        target = compiler.binder.resolver.resolve_key_text(
            step.model_class, intervention.key_text, ResolutionContext(None, "scenarios", QuestionError)
        )
        compiler.references.interventions.setdefault(step.slot, []).insert(0, (intervention.row_filter, target))
    return remaining


def retract_stored_keys(compiler: CompilerContext, texts: Sequence[str]) -> list[str]:
    """Retract the stored keys of the open references that `texts` name, and return the other texts."""
    remaining = []
    for text in texts:
        context = ResolutionContext(None, format_option("forget", text), QuestionError)
        resolved = _resolve_bare_name(compiler, parse_expression(text, context.location, QuestionError))
        _, start, step = (
            resolved.slot_chain
            if resolved and resolved.member is None and len(resolved.slot_chain) == 3
            else (None,) * 3
        )
        if (
            start
            and step
            and step.slot
            and step.slot.is_open
            and not step.is_inverse
            and start not in compiler.instances.named_instances
        ):
            compiler.references.retractions.setdefault(step.slot, []).append(_build_row_predicate(start))
        else:
            remaining.append(text)
    return remaining


def _resolve_bare_name(compiler: CompilerContext, expression: spec.ParsedExpression) -> ResolvedName | None:
    if not isinstance(expression.tree, exp.Placeholder):
        return None
    context = ResolutionContext(None, expression.location, QuestionError)
    resolved = compiler.binder.resolver.resolve_name(expression.chains[expression.tree.name], context)
    return resolved if isinstance(resolved, ResolvedName) else None


def _build_row_predicate(start: SlotStep) -> SqlExpr:
    """Return the predicate of the rows that `start` selects, which is the step of `Class` or `Class[key]`."""
    is_row = map(build.equal, start.model_class.relation.build_key_columns(), start.join.source_keys, strict=False)
    return build.is_true(start.model_class.build_membership() if start.is_inverse else build.all_of(is_row))


def _try_apply_intervention(
    compiler: CompilerContext, resolved: ResolvedName, value: str, context: ResolutionContext
) -> bool:
    """Set `resolved` to `value` if it is a column or a reference that can be set, and return whether it is."""
    _, start, *rest = (*resolved.slot_chain, None)[: max(2, len(resolved.slot_chain))]
    if start is None or resolved.model_class is None:
        return False
    instance = compiler.instances.named_instances.get(start)
    if instance and not rest and isinstance(resolved.member, ColumnRef):
        instance.column_overrides[resolved.member.column.lower()] = _parse_column_value(
            compiler, resolved, resolved.member, value, context
        )
        return True
    if resolved.member is not None or len(rest) != 1 or not (step := rest[0]) or not step.slot or step.is_inverse:
        return False
    if step.is_many or not (instance or step.slot.is_open):
        return False
    target = _resolve_target_row(compiler, step.model_class, value, context)
    if instance:
        instance.reference_overrides[step.slot] = target
    else:
        compiler.references.interventions.setdefault(step.slot, []).insert(0, (_build_row_predicate(start), target))
    return True


def _resolve_target_row(
    compiler: CompilerContext, model_class: ModelClass, text: str, context: ResolutionContext
) -> SlotStep:
    """Resolve `text`, which is either `Class[key]`, as a query writes it, or the bare key, as results print it."""
    resolver = compiler.binder.resolver
    if re.fullmatch(rf""""?{re.escape(model_class.name)}"?\s*\[.*\]""", text, re.IGNORECASE | re.DOTALL):
        match list(parse_expression(text, context.location, QuestionError).chains.values()):
            case [(segment,)] if segment.key:
                return resolver.resolve_instance(model_class, segment.key, context)
    return resolver.resolve_key_text(model_class, text, context)


def _parse_column_value(
    compiler: CompilerContext, resolved: ResolvedName, column_ref: ColumnRef, text: str, context: ResolutionContext
) -> SqlExpr:
    assert resolved.model_class
    sql_type = get_column_type(resolved.model_class.relation, column_ref)
    typed_value = cast_key_text(text, sql_type)
    if compiler.skeleton.database.fetch_rows(build.select({"value": typed_value}))[0][0] is not None:
        return typed_value
    # The type of a column of inline `rows` is only inferred from its values, so any number is accepted.
    if is_numeric(sql_type) and resolved.model_class.get_ancestors()[-1].spec.rows is not None:
        with suppress(ValueError):
            return build.literal(float(text))
    problem = f"{spec.format_state(text)} does not fit {column_ref.column}, which is {sql_type}"
    raise QuestionError(context.location, problem, f"use a value of type {sql_type}")
