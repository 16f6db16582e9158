"""Static dependency analysis: the members that a model's expressions read, determined from the classes alone."""

from collections.abc import Iterator
from functools import cached_property

from sqlglot import exp

from prmdb.compiler.model import CompiledModel
from prmdb.compiler.resolver import ResolutionContext, ResolvedName
from prmdb.ir.templates import FactorTemplate
from prmdb.model import spec
from prmdb.model.spec import iter_expressions
from prmdb.skeleton.classes import ModelClass, ReferenceSlot, SlotDefinition, SlotStep

# An attribute's factor template or a reference slot. Either one covers all overrides of the member.
ClassMember = FactorTemplate | ReferenceSlot


def get_chain_members(resolved: ResolvedName) -> list[ClassMember]:
    """Return the slots that `resolved` follows, and the attributes at which it ends."""
    attributes = resolved.member if type(resolved.member) is tuple else ()
    return [*(step.slot for step in resolved.slot_chain if step and step.slot), *attributes]


class DependencyAnalyzer:
    """Resolves the slot chains of a compiled model's declarations, for class-level dependency and nullability
    analysis.
    """

    def __init__(self, compiled_model: CompiledModel) -> None:
        self.compiled_model, self.model_classes = compiled_model, list(compiled_model.skeleton.classes.values())
        self.slot_definitions = compiled_model.compiler.analyzer.get_definitions()

    def resolve_chains(
        self, model_class: ModelClass, declaration: object, columns_only: bool = False
    ) -> Iterator[tuple[spec.ParsedExpression, ResolvedName]]:
        """Yield each slot chain in `declaration`, a part of the spec of `model_class`, as its expression and its
        resolution.
        """
        candidate = None
        if isinstance(declaration, spec.ReferenceSpec):
            candidate = model_class.references[declaration.name.lower()]._replace(slot=None)
        for expression in iter_expressions(declaration):
            context = ResolutionContext(
                model_class, expression.location, columns_only=columns_only, candidate=candidate
            )
            if isinstance(declaration, spec.AttributeSpec):
                is_weight = any(expression is case.distribution[0] for case in declaration.cases if _has_weights(case))
                context = context._replace(child_states=declaration.states if is_weight else None)
            for chain in expression.chains.values():
                if isinstance(resolved := self.compiled_model.resolver.resolve_name(chain, context), ResolvedName):
                    yield expression, resolved

    def resolve_cpd_chains(
        self, model_class: ModelClass, name: str
    ) -> Iterator[tuple[spec.ParsedExpression, ResolvedName]]:
        """Yield the resolved slot chains of the attribute `name`, excluding its `observed` expression."""
        return self.resolve_chains(model_class, model_class.spec.attributes[name]._replace(observed=None))

    def find_bindings(
        self, model_class: ModelClass, name: str
    ) -> Iterator[tuple[SlotDefinition, spec.ParsedExpression]]:
        """Return each slot definition that may `bind` the member `name` of a `model_class` instance, with the bound
        expression.
        """
        related_classes = {*model_class.get_ancestors(), *model_class.iter_descendants()}
        return (
            (definition, definition.bind[name])
            for definition in self.slot_definitions
            if name in definition.bind and definition.target in related_classes
        )

    @cached_property
    def parents(self) -> dict[ClassMember, set[ClassMember]]:
        """For each member, the members on which it may directly depend, in the same instance or in another."""
        parents: dict[ClassMember, set[ClassMember]] = {}
        for model_class in self.model_classes:
            predicate_chains = [
                pair
                for ancestor in model_class.get_ancestors()
                if ancestor.superclass
                for pair in self.resolve_chains(model_class, ancestor.spec.where)
            ]
            chains_by_member: dict[ClassMember, tuple[str, Iterator[tuple[spec.ParsedExpression, ResolvedName]]]] = {
                self.compiled_model.get_attribute(model_class, name): (name, self.resolve_cpd_chains(model_class, name))
                for name in model_class.spec.attributes
            }
            for name, reference in model_class.spec.references.items():
                if slot := model_class.references[name].slot:
                    chains_by_member[slot] = name, self.resolve_chains(model_class, reference._replace(bind={}))
            for member, (name, member_chains) in chains_by_member.items():
                binding_chains = (
                    pair
                    for definition, expression in self.find_bindings(model_class, name)
                    for pair in self.resolve_chains(definition.model_class, expression)
                )
                reached = (
                    parent
                    for _, resolved in (*member_chains, *predicate_chains, *binding_chains)
                    for parent in get_chain_members(resolved)
                )
                parents.setdefault(member, set()).update(reached)
        return parents

    def is_never_null(
        self, model_class: ModelClass, name: str, visiting: frozenset[FactorTemplate] = frozenset()
    ) -> bool:
        """Return True only if the attribute `name` is provably never NULL. An input is judged by the expressions bound
        to it.
        """
        if not any(name in ancestor.spec.attributes for ancestor in model_class.get_ancestors()):
            return False
        if (template := self.compiled_model.get_attribute(model_class, name)) in visiting:
            return True
        overrides = (
            related_class.spec.attributes.get(name)
            for related_class in (*model_class.get_ancestors(), *model_class.iter_descendants())
        )
        bindings = [
            (definition.model_class, expression) for definition, expression in self.find_bindings(model_class, name)
        ]
        return not any(attribute and attribute.value for attribute in overrides) and all(
            self.is_expression_never_null(*binding, visiting | {template}) for binding in bindings
        )

    def is_expression_never_null(
        self,
        model_class: ModelClass,
        expression: spec.ParsedExpression,
        visiting: frozenset[FactorTemplate] = frozenset(),
    ) -> bool:
        """Return True only if `expression` is a non-NULL literal or a slot chain that is provably never NULL."""
        if not isinstance(expression.tree, exp.Placeholder):
            return isinstance(expression.tree, exp.Literal | exp.Boolean)
        for _, resolved in self.resolve_chains(model_class, expression):
            for step in resolved.slot_chain:
                if not (step and self._is_always_filled(model_class, step)):
                    return False
                model_class = step.model_class
            return self.is_never_null(model_class, expression.chains[expression.tree.name][-1].name.lower(), visiting)
        return True

    def _is_always_filled(self, model_class: ModelClass, step: SlotStep) -> bool:
        slot = step.slot
        if slot is None or step.is_inverse or any(self.find_bindings(model_class, slot.name.lower())):
            return False
        if slot.may_target_rows() and not all(
            definition.join and not definition.fills for definition in slot.definitions
        ):
            return False
        return None not in slot.get_fills() and any(
            definition.model_class in model_class.get_ancestors() for definition in slot.definitions
        )


def _has_weights(case: spec.DistributionCase) -> bool:
    return isinstance(case.distribution, spec.WeightFunctionSpec)
