"""Treats the stored key of a reference that `among` fills as an observation of the choice."""

from collections.abc import Iterator, Sequence

from prmdb.compiler import distributions
from prmdb.compiler.context import CompilerContext
from prmdb.compiler.instances import (
    BindingContext,
    GuardedStep,
    InstanceRef,
    is_constant,
    is_uncertain,
)
from prmdb.compiler.open_world.observed_choices import (
    ObservedChoice,
    ObservedChoiceCompiler,
    StoredKeyCase,
    wrap_as_single_input,
)
from prmdb.compiler.resolver import ROOT_CHAIN, ResolutionContext, ResolvedName
from prmdb.ir.cpd_builders import cast_to_double
from prmdb.ir.templates import FactorTemplate, TemplateLabel
from prmdb.model import spec
from prmdb.skeleton.checks import ReferenceUse
from prmdb.skeleton.classes import ReferenceSlot, SlotDefinition, SlotStep
from prmdb.skeleton.rows import (
    JoinPath,
    ManyToOneJoin,
)
from prmdb_sql import build
from prmdb_sql.build import SqlExpr


class StoredKeyEvidence:
    """Adds one observed template for each reference, whose probability is that of the `fill` choosing the stored key.

    A reference whose conditions, candidates and weights read no random variable and no learned parameter gets none: the
    probability is constant.
    """

    def __init__(self, compiler: CompilerContext) -> None:
        self.compiler = compiler
        # By slot definition, the steps by which a row's reference follows a stored key.
        self.key_steps: dict[SlotDefinition, list[GuardedStep]] = {}
        # The `id` of each `among` whose weights or candidates are uncertain, or whose weights are being learned.
        self.informative_choices: set[int] = set()
        # By slot, each observed template of its keys, with the path from that template's rows to the owner.
        self.evidence: dict[ReferenceSlot, dict[FactorTemplate, JoinPath]] = {}

    def add_evidence(self, slot: ReferenceSlot) -> None:
        compiler, base_definition = self.compiler, slot.definitions[-1]
        if not base_definition.model_class.has_rows or not any(
            isinstance(fill, spec.AmongFill) for fill in slot.get_fills()
        ):
            return
        compiler.references.resolve_step(
            BindingContext(base_definition.model_class.relation, None, []), slot.get_step()
        )
        reference_uses: list[ReferenceUse] = []
        binding, name = (
            BindingContext(base_definition.model_class.relation, None, reference_uses),
            TemplateLabel("choice", "the stored key of", (slot.name,)),
        )
        steps = [(definition, step) for definition in slot.definitions for step in self.key_steps.get(definition, ())]
        cases = [case for definition, step in steps for case in self._bind_cases(binding, definition, step)]
        choices = {
            index: self._compile_choice(binding, case, case.fill, name)
            for index, case in enumerate(cases)
            if isinstance(case.fill, spec.AmongFill)
            and (id(case.fill) in self.informative_choices or any(map(is_uncertain, case.conditions)))
        }
        if not choices:
            return
        probabilities = [
            (
                build.all_of(map(wrap_as_single_input, case.conditions)),
                choices[index].probability if index in choices else self._compile_certain_fill(binding, case),
            )
            for index, case in enumerate(cases)
        ]
        template = FactorTemplate(name, binding.relation, base_definition.location, (False, True))
        template.set_cpd(distributions.build_bernoulli_cpd(build.case(probabilities, build.literal(0.0))))
        template.row_filter = build.any_of(choice.row_filter for choice in choices.values())
        template.observed_value, template.reference_uses = build.literal(True), reference_uses
        keys = (base_definition.target.relation.build_key_text((case.join,)) for case in cases)
        template.stored_key = build.call("coalesce", *keys)
        factors = {factor: path for choice in choices.values() for factor, path in choice.factors.items()}
        for factor in (factor for factor, to_owner in factors.items() if not to_owner):
            factor.stored_key = template.stored_key
        self.evidence[slot] = {template: (), **factors}
        compiler.constraints += self.evidence[slot]

    def _bind_cases(
        self, binding: BindingContext, definition: SlotDefinition, step: GuardedStep
    ) -> Iterator[StoredKeyCase]:
        conditions, (join,) = step.conditions, step.target.chain
        for case in definition.fills:
            test = self.compiler.references.bind_case_condition(binding.restrict_rows(conditions), definition, case)
            if not is_constant(test, False):
                yield StoredKeyCase(definition, join, case.fill, (*conditions, test))
            if is_constant(test, True):
                return
            conditions = (*conditions, build.not_(test))
        if not definition.fills:
            yield StoredKeyCase(definition, join, None, conditions)

    def _compile_certain_fill(self, binding: BindingContext, case: StoredKeyCase) -> SqlExpr:
        """Return the probability, 0 or 1, that a case other than `among` gives the stored key."""
        definition, compiler = case.definition, self.compiler
        if not isinstance(case.fill, spec.ChainFill):
            return build.literal(0.0 if definition.fills else 1.0)
        slot_chain = compiler.analyzer.resolve_chain(definition.model_class, case.fill.chain, definition.target)
        (key_accessor,) = compiler.accessors.get_accessors(ResolvedName((), definition.target, None))
        fill_key, stored_key = (
            compiler.accessors.compile_access(binding.restrict_rows(case.conditions), instance, steps, key_accessor)
            for instance, steps in ((InstanceRef(), slot_chain), (InstanceRef((case.join,)), ()))
        )
        return cast_to_double(build.is_true(build.equal(fill_key, stored_key)))

    def _compile_choice(
        self, binding: BindingContext, case: StoredKeyCase, among: spec.AmongFill, name: TemplateLabel
    ) -> ObservedChoice:
        is_shared = self._is_owner_independent(case.definition, case.join, among)
        return ObservedChoiceCompiler(self.compiler, binding, case, among, name, is_shared).compile_likelihood()

    def _is_owner_independent(self, definition: SlotDefinition, join: ManyToOneJoin, among: spec.AmongFill) -> bool:
        """Test whether the candidates and their weights are the same for every owner."""
        slot_chain = self.compiler.analyzer.resolve_chain(
            definition.model_class, among.candidates, definition.target, is_many=True
        )
        candidate = SlotStep(join, next(step.model_class for step in reversed(slot_chain) if step))
        context = ResolutionContext(definition.model_class, definition.location, candidate=candidate)
        chains: Sequence[spec.NameChain] = list(among.weight.chains.values()) if among.weight else ()
        names = [self.compiler.binder.resolver.resolve_name(chain, context) for chain in chains]
        return slot_chain[:1] == ROOT_CHAIN and all(
            name.slot_chain[:1] in (ROOT_CHAIN, (candidate,)) and name.subscript is None
            for name in names
            if isinstance(name, ResolvedName)
        )
