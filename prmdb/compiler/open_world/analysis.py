"""Static analysis and validation of open references, from the class definitions alone."""

from functools import cached_property
from itertools import compress

from sqlglot import exp

from prmdb.compiler.context import CompilerContext
from prmdb.compiler.instances import GenericInstance
from prmdb.compiler.resolver import ResolutionContext, ResolvedName, SlotChain
from prmdb.errors import ErrorCollector, ModelError, RefusedError, suggest_name
from prmdb.ir.templates import find_ancestors
from prmdb.model import spec
from prmdb.skeleton.classes import ModelClass, ReferenceSlot, SlotDefinition, SlotStep


class OpenWorldAnalyzer:
    """Validates `fill` and `bind`, and analyzes which slot definitions generic instances can reach."""

    def __init__(self, compiler: CompilerContext) -> None:
        self.compiler, self.skeleton = compiler, compiler.skeleton

    def get_definitions(self) -> list[SlotDefinition]:
        return [definition for slot in self.skeleton.slots for definition in slot.definitions]

    def resolve_chain(
        self, owner: ModelClass, chain: spec.ParsedExpression, target: ModelClass, is_many: bool = False
    ) -> SlotChain:
        """Resolve `chain` in the class `owner`, and return its steps.

        It must end at an instance in the class hierarchy of `target`, and be multi-valued if and only if `is_many`.
        """
        resolved, resolver = None, self.compiler.binder.resolver
        if isinstance(chain.tree, exp.Placeholder):
            segments = chain.chains[chain.tree.name]
            resolved = resolver.resolve_name(segments, ResolutionContext(owner, chain.location))
            # In `card: {fill: {among: Card}}` the class is meant, and not the reference itself.
            is_class = is_many and not segments[1:] and segments[0].name.lower() in self.skeleton.classes
            if is_class and not (
                isinstance(resolved, ResolvedName) and any(step and step.is_many for step in resolved.slot_chain)
            ):
                resolved = resolver.resolve_name(segments, ResolutionContext(None, chain.location))
        if not isinstance(resolved, ResolvedName) or resolved.member is not None or resolved.model_class is None:
            fix = f"write a chain that ends in a reference to {target.name}, or {target.name}[key]"
            raise ModelError(chain.location, f"{chain.text} is not an instance", fix)
        if resolved.model_class.relation is not target.relation or not (
            is_many or target in resolved.model_class.get_ancestors()
        ):
            problem = f"{chain.text} is a {resolved.model_class.name}, and the reference is to {target.name}"
            raise ModelError(chain.location, problem, f"write a chain that ends in a {target.name}")
        if any(step and step.is_many for step in resolved.slot_chain) != is_many:
            fix = f"write `fill: {chain.text}`" if is_many else f"choose one with {{among: {chain.text}}}"
            raise ModelError(chain.location, f"{chain.text} has {'one value' if is_many else 'many values'}", fix)
        return resolved.slot_chain

    def get_filler_class(self, definition: SlotDefinition, fill: spec.GenericFill) -> ModelClass:
        """Return the class of the generic instance that `fill` creates, which must inherit from the target of
        `definition`.
        """
        model_class = self.skeleton.classes[fill.subclass.lower()] if fill.subclass else definition.target
        if definition.target not in model_class.get_ancestors():
            problem = f"{model_class.name} is not a subclass of {definition.target.name}"
            raise ModelError(
                definition.location, problem, f"give it `extends: {definition.target.name}`, or correct `to`"
            )
        return model_class

    def check_references(self) -> None:
        """Raise the errors in every `bind` and `fill`, including circular same-as chains."""
        errors = ErrorCollector()
        same_as: dict[ReferenceSlot, list[ReferenceSlot]] = {}
        for definition in self.get_definitions():
            with errors.collect_errors():
                self._check_bindings(definition)
            for case in definition.fills:
                with errors.collect_errors():
                    if isinstance(case.fill, spec.GenericFill):
                        self.get_filler_class(definition, case.fill)
                    elif isinstance(case.fill, spec.AmongFill):
                        self.resolve_chain(
                            definition.model_class, case.fill.candidates, definition.target, is_many=True
                        )
                    elif case.fill is not None:
                        first_step = self.resolve_chain(definition.model_class, case.fill.chain, definition.target)[0]
                        if first_step and first_step.slot and not first_step.is_inverse:
                            same_as.setdefault(definition.slot, []).append(first_step.slot)
        errors.raise_if_any()
        for slot, sources in same_as.items():
            if slot in find_ancestors(same_as, sources):
                raise ModelError(
                    slot.definitions[0].location,
                    f"the same-as chain is circular: "
                    f"{' → '.join(cycle_slot.name for cycle_slot in _find_shortest_cycle(same_as, slot))}",
                    "fill one of them with `generic`, `none`, or a chain that starts elsewhere",
                )

    def _check_bindings(self, definition: SlotDefinition) -> None:
        related_classes = [*definition.target.get_ancestors(), *definition.target.iter_descendants()]
        for name, expression in definition.bind.items():
            step = next(
                (
                    related_class.references[name]
                    for related_class in related_classes
                    if name in related_class.references
                ),
                None,
            )
            if any(name in related_class.spec.attributes for related_class in related_classes) or (
                name in definition.target.columns and not step
            ):
                self.compiler.accessors.build_type_prototype(
                    expression.tree, expression, ResolutionContext(definition.model_class, expression.location)
                )
            elif step is None:
                known_names = [
                    member_name
                    for model_class in related_classes
                    for member_name in (*model_class.spec.attributes, *model_class.references)
                ]
                problem = f"{definition.target.name} has no attribute or reference {name} to bind"
                raise ModelError(expression.location, problem, suggest_name(name, known_names))
            elif step.is_many or step.is_inverse or step.slot is definition.inverse_slot:
                problem = f"{name} cannot be bound: it has many values, or is the inverse reference to the owner"
                raise ModelError(expression.location, problem, "bind an attribute, or a reference to one instance")
            else:
                self.resolve_chain(definition.model_class, expression, step.model_class)

    def get_filler_classes(self, definition: SlotDefinition) -> list[ModelClass]:
        """Return the classes of the generic instances that may fill `definition` for a generic owner."""
        fills = [case.fill for case in definition.fills] or [spec.GenericFill()]
        return [self.get_filler_class(definition, fill) for fill in fills if isinstance(fill, spec.GenericFill)]

    def _get_class_definitions(self, model_class: ModelClass) -> list[SlotDefinition]:
        """Return the slot definitions that may apply to a generic instance of `model_class`."""
        model_classes = {
            *model_class.get_ancestors(),
            *(subclass for subclass in model_class.iter_descendants() if subclass.spec.where),
        }
        return [definition for definition in self.get_definitions() if definition.model_class in model_classes]

    @cached_property
    def _nested_definitions(self) -> dict[SlotDefinition, list[SlotDefinition]]:
        """For each slot definition, those through which its generic fillers have generic fillers of their own."""
        return {
            definition: [
                nested
                for model_class in self.get_filler_classes(definition)
                for nested in self._get_class_definitions(model_class)
                if nested.slot.name.lower() not in definition.bind
                and (nested.slot is not definition.inverse_slot or nested.filler_count)
            ]
            for definition in self.get_definitions()
        }

    def find_definitions_reaching(self, targets: list[SlotDefinition]) -> list[SlotDefinition]:
        """Return the slot definitions from which a chain of generic fillers leads to any of `targets`, and those."""
        return [
            definition
            for definition in self._nested_definitions
            if not find_ancestors(self._nested_definitions, [definition]).keys().isdisjoint(targets)
        ]

    @cached_property
    def recursive_definitions(self) -> set[SlotDefinition]:
        """The slot definitions whose generic fillers lead to the same definition again."""
        nested = self._nested_definitions
        return {definition for definition in nested if definition in find_ancestors(nested, nested[definition])}

    @cached_property
    def unbounded_definitions(self) -> set[SlotDefinition]:
        """The slot definitions on or below a recursive cycle, which may have infinitely many generic fillers."""
        return set(find_ancestors(self._nested_definitions, self.recursive_definitions))

    def get_growing_definitions(self) -> list[SlotDefinition]:
        """Return the recursive slot definitions that bind a reference to an extension of a bound one, as in
        `input: input.rest`. Each level then reads a longer chain than the one before.
        """
        bound_references = {slot.name.lower() for slot in self.skeleton.slots} & {
            name for definition in self.unbounded_definitions for name in definition.bind
        }
        return [
            definition
            for definition in self.unbounded_definitions
            if any(
                chain[1:] and chain[0].name.lower() in bound_references
                for name in bound_references & definition.bind.keys()
                for chain in definition.bind[name].chains.values()
            )
        ]

    @cached_property
    def _anonymous_instance_definitions(self) -> set[SlotDefinition]:
        """The slot definitions that apply to some generic instance that is not from `--new`."""
        starts = [
            definition for definition in self.get_definitions() if definition.model_class.has_rows and definition.fills
        ]
        named_classes = (
            instance.model_class
            for instance in self.compiler.instances.named_instances.values()
            if instance.model_class
        )
        starts += [
            definition for model_class in named_classes for definition in self._get_class_definitions(model_class)
        ]
        model_classes = (
            model_class
            for definition in find_ancestors(self._nested_definitions, starts)
            for model_class in self.get_filler_classes(definition)
        )
        return {definition for model_class in model_classes for definition in self._get_class_definitions(model_class)}

    def check_finite(self, instance: GenericInstance, definition: SlotDefinition, fill: object) -> None:
        """Raise if `fill` would make infinitely many generic instances refer to the same rows."""
        first_segment = fill.chain.chains[fill.chain.tree.name][0] if isinstance(fill, spec.ChainFill) else None
        if (
            isinstance(fill, spec.AmongFill) or (first_segment and first_segment.key)
        ) and instance.definition in self.unbounded_definitions:
            assert instance.definition
            problem = (
                f"{'`among`' if first_segment is None else 'Class[key]'} cannot fill {definition.slot.name} "
                f"in a recursive model: "
                f"endlessly many generic instances, reached by {instance.definition.slot.name}, would refer "
                f"to the same rows"
            )
            fix = f"pass it down with `bind: {{{definition.slot.name}: {definition.slot.name}}}`, or make it generic"
            raise ModelError(definition.location, problem, fix)

    def check_inverse(self, step: SlotStep, instance: GenericInstance | None) -> None:
        """Raise if the inverse `step` from `instance`, or from a row if that is None, could omit members.

        The inverse of a row enumerates only rows and `--new` instances, and that of a generic instance only its owner.
        """
        slot = step.slot
        assert slot
        is_bound = any(
            slot.name.lower() in definition.bind and definition.target.relation is step.model_class.relation
            for definition in self.get_definitions()
        )
        has_anonymous = not self._anonymous_instance_definitions.isdisjoint(slot.definitions)
        if instance is None:
            may_be_incomplete = has_anonymous and any(
                isinstance(fill, spec.ChainFill | spec.AmongFill) for fill in slot.get_fills()
            )
        else:
            named_classes = (
                named_instance.model_class
                for named_instance in self.compiler.instances.named_instances.values()
                if named_instance.model_class
            )
            starts_generic = has_anonymous or any(
                model_class.relation is step.model_class.relation for model_class in named_classes
            )
            may_be_incomplete = starts_generic and any(slot_chain[0] for slot_chain in self._get_same_as_chains(slot))
            may_be_incomplete |= instance.definition is not None and self._may_reach_generic(slot)
            may_be_incomplete |= self._may_be_candidate(slot, instance)
        if may_be_incomplete or (has_anonymous and is_bound):
            problem = (
                f"the inverse of {slot.name} cannot be listed, since generic instances are at one end of it "
                "by `bind`, same-as or `among`"
            )
            fix = "list those instances as rows, or reach them from their owner by the reference that they fill"
            raise RefusedError(slot.definitions[0].location, problem, fix)

    def _may_be_candidate(self, slot: ReferenceSlot, instance: GenericInstance) -> bool:
        """Return whether an `among` of `slot` may choose the generic `instance`."""
        chains = (
            self.resolve_chain(definition.model_class, case.fill.candidates, definition.target, is_many=True)
            for definition in slot.definitions
            for case in definition.fills
            if isinstance(case.fill, spec.AmongFill)
        )
        for steps in ([step for step in chain if step and step.slot] for chain in chains):
            is_generic = [step.slot is not None and _has_generic_fill(step.slot) for step in steps]
            has_generic_step = any(compress((not step.is_inverse for step in steps), is_generic))
            if has_generic_step and (is_generic[-1] or not steps[-1].is_inverse):
                return True
            if any(step.is_inverse and step.slot in instance.reference_overrides for step in steps):
                return True
        return False

    def _get_same_as_chains(self, slot: ReferenceSlot) -> list[SlotChain]:
        return [
            self.resolve_chain(definition.model_class, case.fill.chain, definition.target)
            for definition in slot.definitions
            for case in definition.fills
            if isinstance(case.fill, spec.ChainFill)
        ]

    def _may_reach_generic(self, slot: ReferenceSlot) -> bool:
        """Return whether a same-as chain of `slot` that starts at a row may lead to a generic instance."""
        successors = {
            source_slot: [
                step.slot
                for slot_chain in self._get_same_as_chains(source_slot)
                for step in slot_chain
                if step and step.slot
            ]
            for source_slot in self.skeleton.slots
        }
        return any(map(_has_generic_fill, find_ancestors(successors, successors[slot])))


def _has_generic_fill(slot: ReferenceSlot) -> bool:
    return any(isinstance(fill, spec.GenericFill) for fill in slot.get_fills())


def _find_shortest_cycle(
    sources: dict[ReferenceSlot, list[ReferenceSlot]], start: ReferenceSlot
) -> list[ReferenceSlot]:
    paths = [[start]]
    while not (len(paths[0]) > 1 and paths[0][-1] is start):
        path = paths.pop(0)
        paths += [[*path, source] for source in sources.get(path[-1], ()) if source not in path[1:]]
    return paths[0]
