"""Targets for the attributes of generic parts: the generic instances that a single-valued slot chain can name."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from prmdb.compiler.instances import BindingContext, GenericInstance, is_constant
from prmdb.compiler.query import CompiledQuery
from prmdb.errors import ModelError, QuestionError
from prmdb.ir.graph import QueryTarget
from prmdb.ir.templates import DeterministicCpd, FactorTemplate, TemplateLabel
from prmdb.model.expressions import parse_expression
from prmdb.model.quoting import format_chain
from prmdb.model.spec import GenericFill
from prmdb.skeleton.classes import ModelClass, SlotStep
from prmdb_sql import build

# Nested parts multiply, so only this many are unrolled, the shallowest first.
_MAX_PARTS = 100


class _Part(NamedTuple):
    """A generic instance that belongs to the rows of `owner_class`, or to an instance from `--new` if that is None."""

    owner_class: ModelClass | None
    instance: GenericInstance


class GenericParts:
    """Unrolls the generic parts of the rows of `query`, and those of its instances from `--new`, which count too.

    The fillers of a recursive or a counted reference are not parts, and stay marginalized.

    Attributes:
        count: The number of parts. One stands for the same chain on all the rows of a class.
        notes: A message if some parts are left out.
    """

    def __init__(self, query: CompiledQuery) -> None:
        self._query, self._compiler = query, query.compiled_model.compiler
        self._parts: list[_Part] = []
        pending = deque(_Part(None, instance) for instance in self._compiler.instances.named_instances.values())
        for model_class in query.skeleton.classes.values():
            if model_class.has_rows and not model_class.superclass:
                fillers = self._iter_fillers(model_class, BindingContext(model_class.relation, None, []))
                pending += (_Part(model_class, filler) for filler in fillers)
        while pending and len(self._parts) < _MAX_PARTS:
            owner_class, instance = part = pending.popleft()
            assert instance.model_class
            self._parts.append(part)
            self._compiler.instances.unroll_instance(instance)
            fillers = self._iter_fillers(instance.model_class, instance.get_binding_context([]))
            pending += (_Part(owner_class, filler) for filler in fillers)
        self.count = len(self._parts)
        note = f"Only {_MAX_PARTS} generic parts are covered, the shallowest first. Name others by their chains."
        self.notes = [note] if pending else []

    def _iter_fillers(self, model_class: ModelClass, binding: BindingContext) -> Iterator[GenericInstance]:
        """Yield the parts that the instance of `binding`, which is of `model_class`, owns directly on some row."""
        steps = (step for member in model_class.get_hierarchy() for step in member.references.values())
        for step in {step.slot: step for step in steps if self._may_have_part(step)}.values():
            # A reference that nothing reads may be invalid for a generic owner, and then has no filler to report.
            with suppress(ModelError):
                for guarded_step in self._compiler.references.resolve_step(binding, step):
                    filler = guarded_step.target.generic
                    if (
                        filler
                        and filler.definition
                        and filler.definition.slot is step.slot
                        and filler.owner.generic is binding.instance
                        and not (guarded_step.join or guarded_step.target.chain or guarded_step.remaining_steps)
                        and self._query.skeleton.has_row(filler.relation, filler.row_filter or build.literal(True))
                    ):
                        yield filler

    def _may_have_part(self, step: SlotStep) -> bool:
        if not step.slot or step.is_inverse or step.is_many:
            return False
        definitions = step.slot.definitions
        return self._compiler.analyzer.recursive_definitions.isdisjoint(definitions) and any(
            not definition.fills or any(isinstance(case.fill, GenericFill) for case in definition.fills)
            for definition in definitions
        )

    def compile_targets(self, only_ancestors: bool = False) -> list[QueryTarget]:
        """Return a target for each chain to an attribute of a part, on the rows that can have that part.

        With `only_ancestors`, an attribute must be an ancestor of a row's attribute or of the query's evidence.
        """
        used = self._find_used_attributes() if only_ancestors else None
        groups: dict[tuple[ModelClass | None, tuple[str, ...]], list[GenericInstance]] = {}
        for owner_class, instance in self._parts:
            for name in dict.fromkeys(self._iter_attribute_names(instance)):
                if used is None or (instance, name.lower()) in used:
                    groups.setdefault((owner_class, (*instance.path, name)), []).append(instance)
        return [self._compile_target(owner_class, chain, members) for (owner_class, chain), members in groups.items()]

    def _find_used_attributes(self) -> set[tuple[GenericInstance, str]]:
        query, instances = self._query, self._compiler.instances
        ancestors = instances.compile_ancestors([*query.get_attributes().values(), *query.evidence], query.get_template)
        origins = (instances.origins[template] for template in ancestors if template in instances.origins)
        return {(instance, accessor.name.lower()) for instance, accessor in origins}

    def _iter_attribute_names(self, instance: GenericInstance) -> Iterator[str]:
        """Yield the attributes that `instance` has in some world, except for its inputs."""
        assert instance.model_class
        binding, bound_names = instance.get_binding_context([]), instance.definition.bind if instance.definition else ()
        for model_class in instance.model_class.get_hierarchy():
            conditions = self._compiler.subtypes.get_membership_conditions(model_class, binding)
            if not any(is_constant(condition, False) for condition in conditions):
                for name, attribute in model_class.spec.attributes.items():
                    is_defined = attribute.value or attribute.cases or attribute.regression
                    if is_defined and name not in bound_names:
                        yield attribute.name

    def _compile_target(
        self, owner_class: ModelClass | None, chain: tuple[str, ...], instances: list[GenericInstance]
    ) -> QueryTarget:
        text = format_chain([owner_class.name, *chain] if owner_class else chain)
        expression, binder = parse_expression(text, text, QuestionError), self._query.binder
        scope = self._query.create_target_scope(expression, None, None)[0]._replace(reference_uses=[])
        value = binder.bind_expression(expression, scope).unnest()
        template = FactorTemplate(TemplateLabel("member", chain[-1], chain[:-1]), scope.relation, text)
        template.row_filter = build.any_of(instance.row_filter or build.literal(True) for instance in instances)
        template.state_order, template.reference_uses = binder.get_state_order(value), scope.reference_uses
        template.set_cpd(DeterministicCpd((value,), (template.state_order,)))
        return QueryTarget(text, template.freeze(), template.row_filter, owner_class)
