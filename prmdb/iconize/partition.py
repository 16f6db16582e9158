"""Partition of a class's members into those to eliminate and those to tabulate, and the checks that this is valid."""

from collections.abc import Iterator

from prmdb.compiler.resolver import ResolvedName
from prmdb.errors import ErrorCollector, RefusedError
from prmdb.iconize.dependencies import ClassMember, DependencyAnalyzer, get_chain_members
from prmdb.ir.reals import find_real_templates
from prmdb.ir.templates import FactorTemplate, find_ancestors
from prmdb.model import spec
from prmdb.skeleton.classes import ModelClass, ReferenceSlot, SlotDefinition


class MemberPartition:
    """The members of `model_class` that `iconize` changes.

    `eliminated` holds the private members to marginalize out, by lowercase name. `output_names` lists the other
    attributes that read them.

    An inherited member is kept even if it is private, because the parent class needs it. So is a private reference that
    leads to external instances, or that may lead back to an owner.
    """

    def __init__(self, analyzer: DependencyAnalyzer, model_class: ModelClass) -> None:
        self.analyzer, self.model_class = analyzer, model_class
        class_spec, inherited = (
            model_class.spec,
            {name for ancestor in model_class.get_ancestors()[1:] for name in ancestor.spec.attributes},
        )
        self.eliminated: dict[str, ClassMember] = {
            name: analyzer.compiled_model.get_attribute(model_class, name)
            for name, attribute in class_spec.attributes.items()
            if attribute.is_private and name not in inherited
        }
        for _ in class_spec.references:
            self.eliminated |= {
                name: slot for name in class_spec.references if (slot := self._get_eliminable_slot(name))
            }
        self.output_names = [
            name
            for name in class_spec.attributes
            if name not in self.eliminated
            and any(
                self._get_eliminated_members(resolved) for _, resolved in analyzer.resolve_cpd_chains(model_class, name)
            )
        ]

    def _get_eliminable_slot(self, name: str) -> ReferenceSlot | None:
        """Return the slot of the reference `name` if it is private and leads only to the instance's own parts, or else
        None.
        """
        model_class, reference = self.model_class, self.model_class.spec.references[name]
        slot = model_class.references[name].slot
        if not (slot and reference.is_private) or any(
            name in ancestor.references for ancestor in model_class.get_ancestors()[1:]
        ):
            return None
        inverse_definitions = [
            inverse_definition
            for definition in slot.definitions
            if definition.inverse_slot
            for inverse_definition in definition.inverse_slot.definitions
        ]
        if any(map(_may_be_owner, inverse_definitions)):
            return None
        if any(definition.join for definition in (*slot.definitions, *inverse_definitions)) or any(
            self.analyzer.find_bindings(model_class, name)
        ):
            return None
        shared_fills = (case.fill for case in reference.fills if isinstance(case.fill, spec.ChainFill | spec.AmongFill))
        is_internal = all(
            self._get_eliminated_members(resolved)
            for fill in shared_fills
            for _, resolved in self.analyzer.resolve_chains(model_class, fill[0])
        )
        return slot if is_internal else None

    def _get_eliminated_members(self, resolved: ResolvedName) -> list[ClassMember]:
        return [member for member in get_chain_members(resolved) if member in self.eliminated.values()]

    def iter_folded_declarations(self) -> Iterator[spec.AttributeSpec | spec.ReferenceSpec]:
        """Yield the declarations that may be folded into the CPTs: the changed members, and all members of the parts'
        classes.
        """
        members: dict[ModelClass, dict[str, spec.AttributeSpec | spec.ReferenceSpec]] = {
            model_class: {**model_class.spec.attributes, **model_class.spec.references}
            for model_class in self.analyzer.model_classes
        }
        members[self.model_class] = {
            name: members[self.model_class][name] for name in (*self.eliminated, *self.output_names)
        }
        part_classes = {
            model_class: [
                part_class
                for name in class_members
                if name in model_class.spec.references
                for part_class in model_class.references[name].model_class.get_hierarchy()
            ]
            for model_class, class_members in members.items()
        }
        for model_class in find_ancestors(part_classes, [self.model_class]):
            yield from members[model_class].values()

    def check_iconizable(self) -> None:
        """Raise a RefusedError for each reason that the class cannot be iconized."""
        errors = ErrorCollector()
        for location, problem, fix in (
            *self._iter_real_errors(),
            *self._iter_member_errors(),
            *self._iter_usage_errors(),
        ):
            errors.add_error(RefusedError(location, f"{self.model_class.name} cannot be iconized: {problem}", fix))
        errors.raise_if_any()

    def _iter_real_errors(self) -> Iterator[tuple[str, str, str]]:
        """Yield (location, problem, fix) for each real that a table would have to replace or to read."""
        if not self.analyzer.compiled_model.skeleton.model.find_real_attribute():
            return
        declarations = list(self.iter_folded_declarations())
        members = (
            member
            for model_class in self.analyzer.model_classes
            for declaration in (*model_class.spec.attributes.values(), *model_class.spec.references.values())
            if any(declaration is folded for folded in declarations)
            for _, resolved in self.analyzer.resolve_chains(model_class, declaration)
            for member in get_chain_members(resolved)
        )
        templates = [member for member in members if isinstance(member, FactorTemplate)]
        templates += [
            self.analyzer.compiled_model.get_attribute(self.model_class, name)
            for name in (*self.eliminated, *self.output_names)
            if name in self.model_class.spec.attributes
        ]
        reals = find_real_templates(templates)
        for template in dict.fromkeys(filter(reals.__contains__, templates)):
            problem = f"{template} is real-valued, and a table has only finitely many states"
            yield template.location, problem, "bin it into `states`"

    def _iter_member_errors(self) -> Iterator[tuple[str, str, str]]:
        """Yield (location, problem, fix) for each eliminated member or output that cannot be replaced exactly."""
        model_class = self.model_class
        for name, member in self.eliminated.items():
            keep_fix = _format_keep_fix(model_class, member)
            for subclass in model_class.iter_descendants():
                if override := subclass.spec.attributes.get(name) or subclass.spec.references.get(name):
                    yield (
                        override.location,
                        f"its subclass {subclass.name} overrides {member.name}, which would be eliminated",
                        keep_fix,
                    )
            if isinstance(member, ReferenceSlot):
                yield from self._iter_external_part_errors(member, keep_fix)
                continue
            attribute = model_class.spec.attributes[name]
            if member.observed_value is not None:
                yield (
                    member.location,
                    f"the private {member.name} is observed, and that evidence would be lost",
                    keep_fix,
                )
            elif not (attribute.value or attribute.cases or attribute.regression):
                yield member.location, f"the private {member.name} is an input", keep_fix
            for _, expression in self.analyzer.find_bindings(model_class, name):
                yield expression.location, f"this binds the private {member.name}, which would be eliminated", keep_fix
        for name in self.output_names:
            template = self.analyzer.compiled_model.get_attribute(model_class, name)
            if template.is_right_censored and template.observed_value is not None:
                fix = "compute the rate in a public attribute that has `states`, and let the count read that"
                yield (
                    template.location,
                    f"a table would not put observed counts of {template.name} into its last state",
                    fix,
                )

    def _iter_external_part_errors(self, slot: ReferenceSlot, keep_fix: str) -> Iterator[tuple[str, str, str]]:
        """Yield an error if `slot` has an inverse and its target class has instances elsewhere.

        Such an instance fills `slot` in the generic owner that its inverse leads to, and that link would be lost.
        """
        definition = slot.definitions[-1]
        part, inverse = definition.target, definition.inverse_slot
        kept_definitions = (
            other for other in self.analyzer.slot_definitions if other.slot not in self.eliminated.values()
        )
        if inverse and (part.has_rows or any(other.target.relation is part.relation for other in kept_definitions)):
            problem = (
                f"a {part.name} from elsewhere is the {slot.name} of its own {inverse.name}, and that "
                f"link would be lost"
            )
            yield definition.location, problem, keep_fix

    def _iter_usage_errors(self) -> Iterator[tuple[str, str, str]]:
        """Yield an error for each invalid use of an eliminated member: only replaced members of the same instance may
        read it.
        """
        analyzer = self.analyzer
        for model_class in analyzer.model_classes:
            replaced_names = (*self.eliminated, *self.output_names) if model_class is self.model_class else ()
            uses = [(False, analyzer.resolve_chains(model_class.superclass or model_class, model_class.spec.where))]
            uses += [
                (name in replaced_names, analyzer.resolve_chains(model_class, reference))
                for name, reference in model_class.spec.references.items()
            ]
            uses += [
                (name in replaced_names, analyzer.resolve_cpd_chains(model_class, name))
                for name in model_class.spec.attributes
            ]
            uses += [
                (False, analyzer.resolve_chains(model_class, attribute.observed, True))
                for attribute in model_class.spec.attributes.values()
            ]
            for may_read, resolved_chains in uses:
                for expression, resolved in resolved_chains:
                    if error := self._describe_invalid_use(model_class, resolved, may_read):
                        yield expression.location, *error

    def _describe_invalid_use(
        self, reading_class: ModelClass, resolved: ResolvedName, may_read: bool
    ) -> tuple[str, str] | None:
        model_class = self.model_class
        for step in resolved.slot_chain:
            if step and step.is_inverse and step.slot and step.slot in self.eliminated.values():
                inverse_name, part_class = (
                    model_class.spec.references[step.slot.name.lower()].inverse,
                    step.slot.get_step().model_class,
                )
                fix = f"declare it in {part_class.name} too, as `{inverse_name}: {{to: {model_class.name}}}`"
                is_named = inverse_name and not step.is_many
                problem = f"this follows the inverse of {step.slot.name}, which would be eliminated"
                return problem, fix if is_named else _format_keep_fix(model_class, step.slot)
        eliminated, first_step = (
            self._get_eliminated_members(resolved),
            resolved.slot_chain[0] if resolved.slot_chain else None,
        )
        is_same_instance = not resolved.slot_chain or bool(first_step and first_step.slot in eliminated)
        if not eliminated or (may_read and is_same_instance):
            return None
        problem = (
            f"its subclass {reading_class.name} reads"
            if reading_class is not model_class
            else "a remaining member reads"
        )
        qualifier = "the" if is_same_instance else "another instance's"
        return f"{problem} {qualifier} private {eliminated[0].name}, which would be eliminated", _format_keep_fix(
            model_class, eliminated[0]
        )


def _may_be_owner(inverse_definition: SlotDefinition) -> bool:
    """Return whether `inverse_definition` may be the owning side of a pair of inverse references.

    If only one of the two declares `inverse`, that one leads to the part.
    """
    declared = inverse_definition.model_class.spec.references.get(inverse_definition.slot.name.lower())
    return bool(inverse_definition.filler_count or inverse_definition.bind or (declared and declared.inverse))


def _format_keep_fix(model_class: ModelClass, member: ClassMember) -> str:
    return f"remove `private` from {model_class.name}.{member.name}, to keep it"
