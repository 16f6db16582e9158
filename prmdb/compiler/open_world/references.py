"""Resolves one step of a slot chain to its possible targets, from stored keys, `fill` and `bind`."""

from collections.abc import Iterator

from prmdb.compiler.context import CompilerContext
from prmdb.compiler.instances import (
    BindingContext,
    GenericInstance,
    GuardedStep,
    InstanceRef,
    UnrollingRequired,
    build_conjunction,
    build_error_call,
    is_constant,
)
from prmdb.compiler.open_world.generic_instances import get_existence_conditions
from prmdb.compiler.open_world.inverse_references import (
    find_named_referrers,
    find_unique_referrers,
    resolve_inverse_step,
)
from prmdb.compiler.open_world.paths import build_join_step
from prmdb.compiler.open_world.reference_uncertainty import compile_choice
from prmdb.compiler.resolver import ROOT_CHAIN, ResolutionContext
from prmdb.errors import ModelError
from prmdb.model import spec
from prmdb.skeleton.checks import ReferenceUse
from prmdb.skeleton.classes import ReferenceSlot, SlotDefinition, SlotStep
from prmdb.skeleton.rows import Relation, build_target_exists
from prmdb_sql import build
from prmdb_sql.build import SqlExpr


class ReferenceResolver:
    """Computes the guarded steps of each reference, once for each relation and generic instance."""

    def __init__(self, compiler: CompilerContext) -> None:
        self.compiler = compiler
        # By slot, the predicates of the rows on which `--do` sets it, each with the step from the root to the new
        # target.
        self.interventions: dict[ReferenceSlot, list[tuple[SqlExpr, SlotStep]]] = {}
        # By slot, the predicates of the rows on which `--forget` retracts the stored key.
        self.retractions: dict[ReferenceSlot, list[SqlExpr]] = {}
        self._resolved: dict[
            tuple[Relation, GenericInstance | None, ReferenceSlot | SlotStep],
            tuple[list[GuardedStep], list[ReferenceUse]],
        ] = {}
        self._resolving: set[tuple[Relation, GenericInstance | None, ReferenceSlot | SlotStep]] = set()

    def is_closed(self, step: SlotStep) -> bool:
        """Return whether, from a row, the join of `step` alone determines its targets."""
        if step.slot is None:
            has_uncertain_members = step.is_inverse and self.compiler.subtypes.get_uncertain_predicates(
                step.model_class
            )
            return step not in self.compiler.instances.named_instances and not has_uncertain_members
        return not step.slot.is_open and not (
            step.is_inverse and find_named_referrers(self.compiler, step.join.target, step.slot)
        )

    def find_exit_step(self, instance: GenericInstance | None, step: SlotStep) -> GuardedStep | None:
        """Return the resolution of `step` if it needs no variable of `instance`, and otherwise None.

        Such a step leads to a `--new` instance, to the owner, or to a target that `bind` or `--do` sets.
        """
        if self.compiler.boundary and (exit_step := self.compiler.boundary.find_exit_step(instance, step)):
            return exit_step
        if named_instance := self.compiler.instances.named_instances.get(step):
            return None if instance else GuardedStep((), InstanceRef((), named_instance))
        if instance is None or step.slot is None or step.is_many:
            return None
        if not step.is_inverse and step.slot in instance.reference_overrides:
            return GuardedStep((), InstanceRef(), (*ROOT_CHAIN, instance.reference_overrides[step.slot]))
        if instance.definition is None:
            return None
        if step.slot is (instance.definition.slot if step.is_inverse else instance.definition.inverse_slot):
            return GuardedStep((), instance.owner)
        if not step.is_inverse and (chain := instance.definition.bind.get(step.slot.name.lower())):
            return GuardedStep(
                (),
                instance.owner,
                self.compiler.analyzer.resolve_chain(instance.definition.model_class, chain, step.model_class),
            )
        return None

    def resolve_step(self, binding: BindingContext, step: SlotStep) -> list[GuardedStep]:
        """Return the possible resolutions of `step` from the instance of `binding`."""
        if instance := binding.instance:
            if instance.model_class is None:
                raise UnrollingRequired
            binding = instance.get_binding_context(binding.reference_uses)
        if guarded_step := self.find_exit_step(instance, step):
            return [guarded_step]
        key = (binding.relation, instance, step if step.is_inverse or not step.slot else step.slot)
        if key in self._resolving:
            assert step.slot
            problem = f"the target of {step.slot.name} depends on itself"
            raise ModelError(step.slot.definitions[0].location, problem, "write its `fill` and `count` without it")
        if key not in self._resolved:
            self._resolving.add(key)
            local_binding = instance.get_binding_context([]) if instance else BindingContext(binding.relation, None, [])
            try:
                guarded_steps = [
                    candidate for candidate in self._enumerate_targets(local_binding, step) if candidate.is_possible()
                ]
            finally:
                self._resolving.remove(key)
            self._resolved[key] = guarded_steps, local_binding.reference_uses
        binding.reference_uses.extend(self._resolved[key][1])
        return self._resolved[key][0]

    def _enumerate_targets(self, binding: BindingContext, step: SlotStep) -> Iterator[GuardedStep]:
        subtypes = self.compiler.subtypes
        if step.is_inverse:
            yield from resolve_inverse_step(self.compiler, binding, step)
            return
        if step.slot is None or (binding.instance is None and not step.slot.is_open):
            yield build_join_step(binding, step.join, ())
            return
        if binding.instance:
            self.compiler.instances.unroll_instance(binding.instance)
        exclusions: list[SqlExpr] = []
        for row_filter, target in [] if binding.instance else self.interventions.get(step.slot, []):
            yield GuardedStep((*exclusions, row_filter), InstanceRef(), (*ROOT_CHAIN, target))
            exclusions.append(build.not_(row_filter))
        for definition in step.slot.definitions:
            membership = subtypes.get_membership_conditions(definition.model_class, binding)
            if not any(is_constant(condition, False) for condition in membership):
                yield from (
                    self.compiler.counts.resolve_fillers if definition.filler_count else self._resolve_single_valued
                )(binding, definition, [*exclusions, *membership])
                if not (is_member := build_conjunction(membership)):
                    return
                exclusions.append(build.not_(is_member))

    def _resolve_single_valued(
        self, binding: BindingContext, definition: SlotDefinition, conditions: list[SqlExpr]
    ) -> Iterator[GuardedStep]:
        """Yield the resolutions of a single-valued reference by precedence: stored key, referring instance, `fill`."""
        if binding.instance is None:
            key_steps = self.compiler.stored_keys.key_steps[definition] = []
            is_kept = [build.not_(rows) for rows in self.retractions.get(definition.slot, ()) if definition.fills]
            if definition.join:
                yield (stored_step := build_join_step(binding, definition.join, [*conditions, *is_kept]))
                key_steps.append(stored_step)
                if not definition.fills:
                    return
                conditions.append(build.not_(build.all_of([build_target_exists((definition.join,)), *is_kept])))
            # Under `among`, a key in the referring row is an observation too, so `--forget` retracts it.
            has_choice = any(isinstance(case.fill, spec.AmongFill) for case in definition.fills)
            for referrer_step in (
                find_unique_referrers(self.compiler, binding, definition) if definition.inverse_slot else ()
            ):
                # An instance from `--new` refers to the row by `--do`, which is no evidence.
                is_observation = has_choice and not referrer_step.target.generic
                is_referred = (*referrer_step.conditions, *(is_kept if is_observation else ()))
                yield (stored_step := referrer_step._replace(conditions=(*conditions, *is_referred)))
                key_steps += [stored_step] if is_observation else []
                conditions.append(build.not_(build.all_of(is_referred)))
        cases = definition.fills or (spec.FillCase(None, spec.GenericFill()),)
        for case in cases:
            test = self.bind_case_condition(binding.restrict_rows(conditions), definition, case)
            if case is cases[-1] and not is_constant(test, True):
                is_uncovered = build.all_of([*get_existence_conditions(binding), *conditions, build.not_(test)])
                error_call = build_error_call(
                    f"no case of the `fill` of {definition.slot.name} applies", "end the list with `- else:`"
                )
                test = build.case([(is_uncovered, error_call)], test)
            if is_constant(test, False):
                continue
            yield from self._resolve_fill(binding, definition, case.fill, [*conditions, test])
            if is_constant(test, True):
                return
            conditions.append(build.not_(test))

    def bind_case_condition(self, binding: BindingContext, definition: SlotDefinition, case: spec.FillCase) -> SqlExpr:
        """Return the condition of a `case` of the `fill` of `definition`, as an expression that is never NULL."""
        if not case.condition:
            return build.literal(True)
        binder = self.compiler.binder
        scope = binder.create_instance_scope(ResolutionContext(definition.model_class, definition.location), binding)
        return self.compiler.subtypes.fold_constant(
            build.is_true(binder.bind_expression(case.condition, scope)), definition.model_class
        )

    def _resolve_fill(
        self, binding: BindingContext, definition: SlotDefinition, fill: object, conditions: list[SqlExpr]
    ) -> Iterator[GuardedStep]:
        analyzer = self.compiler.analyzer
        if binding.instance:
            analyzer.check_finite(binding.instance, definition, fill)
        if isinstance(fill, spec.GenericFill):
            yield GuardedStep(
                tuple(conditions),
                InstanceRef((), self.compiler.instances.create_filler(binding, definition, fill, conditions)),
            )
        elif isinstance(fill, spec.ChainFill):
            yield GuardedStep(
                tuple(conditions),
                InstanceRef((), binding.instance),
                analyzer.resolve_chain(definition.model_class, fill.chain, definition.target),
            )
        elif isinstance(fill, spec.AmongFill):
            yield from compile_choice(self.compiler, binding, definition, fill, conditions)
