"""Conditioning on a generic instance's count of fillers being at least 1, where its owner is one of those fillers.

This is section 6.4.2 of Pfeffer's thesis. A *local* constraint depends only on the instance and its own parts, so it
is needed only where the instance is read. A *coupled* one is evidence about variables outside the instance too.
"""

from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

from sqlglot import exp

from prmdb.compiler.context import CompilerContext
from prmdb.compiler.instances import (
    Accessor,
    BindingContext,
    GenericInstance,
    InstanceRef,
    UnrollingRequired,
    is_constant,
    is_uncertain,
)
from prmdb.compiler.resolver import ResolutionContext
from prmdb.errors import RefusedError
from prmdb.ir.templates import (
    CHILD_STATE,
    UNNORMALIZED,
    FactorTemplate,
    ParentRef,
    StochasticCpd,
    find_ancestors,
)
from prmdb.skeleton.classes import ModelClass, SlotDefinition
from prmdb.skeleton.rows import LazyPredicate, find_symbols, make_symbol
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

_LIST_AS_ROWS_FIX = "list those instances as rows, or make the count depend only on their own attributes"


class _CountDependencies(NamedTuple):
    """Whether a count reads anything outside its instance, and whether any of that may be uncertain."""

    has_inputs: bool
    is_coupled: bool


class CountConstraints:
    """Compiles the constraint that a generic instance's count of fillers includes its owner."""

    def __init__(self, compiler: CompilerContext) -> None:
        self.compiler = compiler
        self.templates: dict[GenericInstance, FactorTemplate | None] = {}
        self._dependencies: dict[tuple[SlotDefinition, ModelClass], _CountDependencies | None] = {}
        self._has_counted_inverses = any(map(_get_counted_inverses, compiler.analyzer.get_definitions()))

    def get_constraints(self, instance: GenericInstance | None) -> list[FactorTemplate]:
        """Return the constraints of `instance` and its generic owners. A marginalized instance's factor includes its
        own.
        """
        if not self._has_counted_inverses:
            return []
        unrolled = (owner for owner in _get_owner_chain(instance) if owner.is_unrolled and not owner.filler_count)
        return [template for owner in unrolled if (template := self._get_constraint(owner))]

    def find_coupled_definitions(self) -> list[SlotDefinition]:
        """Return the slot definitions whose generic fillers may have a coupled constraint."""
        analyzer = self.compiler.analyzer
        return [
            definition
            for definition in analyzer.get_definitions()
            if _get_counted_inverses(definition)
            and any(
                self._is_coupled(definition, model_class) for model_class in analyzer.get_filler_classes(definition)
            )
        ]

    def collect_coupled_constraints(self, fully_observed: frozenset[FactorTemplate]) -> list[FactorTemplate]:
        """Unroll every instance that has a coupled constraint, and return the constraints, which every query needs."""
        compiler = self.compiler
        if not (coupled := self.find_coupled_definitions()):
            return []
        definitions = compiler.analyzer.find_definitions_reaching(coupled)
        relations = dict.fromkeys(
            definition.model_class.relation for definition in definitions if definition.model_class.has_rows
        )
        starts = [
            *(BindingContext(relation, None, []) for relation in relations),
            *(named_instance.get_binding_context([]) for named_instance in compiler.instances.named_instances.values()),
        ]
        constraints = []
        for instance, is_finite in (
            filler for start in starts for filler in self._unroll_fillers(start, definitions, True)
        ):
            assert instance.definition and instance.model_class
            if not self._is_coupled(instance.definition, instance.model_class) or not (
                template := self._get_constraint(instance)
            ):
                continue
            if is_finite:
                constraints.append(template)
            elif cause := self._find_outside_cause(instance, template, fully_observed):
                raise make_constraint_error(instance, f"it depends on {cause}, and such instances have no fixed number")
        return constraints

    def _unroll_fillers(
        self, binding: BindingContext, definitions: list[SlotDefinition], is_finite: bool
    ) -> Iterator[tuple[GenericInstance, bool]]:
        """Yield the instances below `binding` that fill `definitions`, and whether each is one of a fixed, finite
        number.

        A recursion is followed until a slot definition occurs for the second time.
        """
        compiler = self.compiler
        path = [owner.definition for owner in _get_owner_chain(binding.instance)]
        relation = (
            binding.instance.model_class.relation
            if binding.instance and binding.instance.model_class
            else binding.relation
        )
        for slot in dict.fromkeys(
            definition.slot for definition in definitions if definition.model_class.relation is relation
        ):
            for guarded_step in compiler.references.resolve_step(binding, slot.get_step()):
                instance = guarded_step.target.generic
                if (
                    not instance
                    or instance.owner.generic is not binding.instance
                    or instance.definition not in definitions
                ):
                    continue
                if path.count(instance.definition) > 1 or not _has_rows(compiler, instance):
                    continue
                is_fixed = not (
                    instance.existence_condition
                    or instance.definition in path
                    or (instance.filler_count and is_uncertain(instance.filler_count))
                )
                fillers = (
                    [filler_step.target.generic for filler_step in compiler.counts.get_individual_fillers(instance)]
                    if instance.filler_count
                    else [instance]
                )
                for filler in filter(None, fillers):
                    compiler.instances.unroll_instance(filler)
                    yield filler, is_finite and is_fixed
                    yield from self._unroll_fillers(filler.get_binding_context([]), definitions, is_finite and is_fixed)

    def _find_outside_cause(
        self, instance: GenericInstance, constraint: FactorTemplate, fully_observed: frozenset[FactorTemplate]
    ) -> FactorTemplate | None:
        """Return an unobserved random ancestor of `constraint` that is not an attribute of `instance` or of its
        fillers.
        """
        instances = self.compiler.instances
        parents = {
            template: template.get_parent_templates()
            for template in instances.compile_ancestors([constraint])
            if template not in fully_observed
        }
        for template in find_ancestors(parents, constraint.get_parent_templates()):
            is_inside = template in instances.origins and instance in _get_owner_chain(instances.origins[template][0])
            if template.cpd.is_random and template not in fully_observed and not is_inside:
                return template
        return None

    def _get_constraint(self, instance: GenericInstance) -> FactorTemplate | None:
        if instance not in self.templates:
            self.templates[instance] = None
            if (
                instance.definition
                and instance.model_class
                and self._get_dependencies(instance.definition, instance.model_class)
            ):
                self.templates[instance] = self._compile_constraint(instance, instance.definition)
        return self.templates[instance]

    def _compile_constraint(self, instance: GenericInstance, definition: SlotDefinition) -> FactorTemplate:
        assert definition.inverse_slot
        name = f"the count of {instance.name}.{definition.inverse_slot.name} is at least 1"
        template = FactorTemplate(name, instance.relation, definition.location, (False, True))
        condition = self._compile_condition(instance.get_binding_context(template.reference_uses), definition)
        scale = make_symbol(LazyPredicate((), cache(partial(self._compute_scale, instance))))
        absent_cases = (
            [(build.not_(build.is_true(instance.existence_condition)), build.literal(1.0))]
            if instance.existence_condition
            else []
        )
        weight = build.case([*absent_cases, (condition, build.cast(scale, "DOUBLE"))], build.literal(0.0))
        template.set_cpd(
            StochasticCpd(build.case([(CHILD_STATE, weight)], build.literal(1.0)), build.literal(UNNORMALIZED))
        )
        template.row_filter, template.observed_value = instance.row_filter, build.literal(True)
        return template

    def _compute_scale(self, instance: GenericInstance) -> SqlExpr:
        """Return 1 / P(a local constraint holds), so that the constraint is no evidence about whether `instance`
        exists.
        """
        assert instance.definition and instance.model_class
        is_normalized_later = (
            instance.relation in self.compiler.instances.root_placeholders and not instance.existence_condition
        )
        dependencies, probability = self._get_dependencies(instance.definition, instance.model_class), None
        if self.compiler.solver and dependencies and not (dependencies.has_inputs or is_normalized_later):
            probability = self.compiler.solver.solve_prior_probability(
                instance.definition, instance.model_class, self._get_accessor(instance.definition)
            )
        if probability is None and instance.existence_condition:
            raise make_constraint_error(
                instance, "it exists only in some worlds, and its class cannot be solved separately"
            )
        return build.literal(1 / probability if probability else 1.0)

    def _compile_condition(self, binding: BindingContext, definition: SlotDefinition) -> SqlExpr:
        return self.compiler.accessors.compile_access(
            binding, InstanceRef((), binding.instance), (), self._get_accessor(definition)
        )

    def _get_accessor(self, definition: SlotDefinition) -> Accessor:
        """Return the accessor for whether a generic filler of `definition` has a count that includes its owner."""
        compiler = self.compiler

        def bind_condition(binding: BindingContext) -> SqlExpr:
            cases = []
            for inverse in _get_counted_inverses(definition):
                conditions = compiler.subtypes.get_membership_conditions(inverse.model_class, binding)
                if inverse.filler_count and not any(is_constant(condition, False) for condition in conditions):
                    scope = compiler.binder.create_instance_scope(
                        ResolutionContext(inverse.model_class, inverse.location), binding.restrict_rows(conditions)
                    )
                    count = build.parenthesize(compiler.binder.bind_expression(inverse.filler_count, scope))
                    is_empty = build.is_true(build.binary(exp.LT, count, build.literal(1)))
                    cases.append((build.all_of(conditions), build.not_(is_empty)))
            return build.case(cases, build.literal(True))

        key = ("count constraint", definition.inverse_slot)
        return compiler.accessors.intern_accessor(key, "count >= 1", build.literal(True), bind_condition)

    def _is_coupled(self, definition: SlotDefinition, model_class: ModelClass) -> bool:
        dependencies = self._get_dependencies(definition, model_class)
        return dependencies is not None and dependencies.is_coupled

    def _get_dependencies(self, definition: SlotDefinition, model_class: ModelClass) -> _CountDependencies | None:
        """Return None if a generic `model_class` that fills `definition` has no uncertain count to constrain."""
        if (key := (definition, model_class)) not in self._dependencies:
            self._dependencies[key] = None
            try:
                self._dependencies[key] = (
                    self._analyze_count(definition, model_class) if _get_counted_inverses(definition) else None
                )
            except UnrollingRequired:
                self._dependencies[key] = _CountDependencies(has_inputs=True, is_coupled=True)
        return self._dependencies[key]

    def _analyze_count(self, definition: SlotDefinition, model_class: ModelClass) -> _CountDependencies | None:
        """Compile the count on an isolated instance, and search its ancestors for inputs."""
        instances = self.compiler.instances
        root = instances.create_isolated(definition, model_class, 1)
        pending = [
            parent.template
            for parent in find_symbols(self._compile_condition(root.get_binding_context([]), definition), ParentRef)
        ]
        visited: set[FactorTemplate] = set()
        has_inputs = is_coupled = False
        while pending:
            if (template := pending.pop()) in visited:
                continue
            visited.add(template)
            instance, accessor = instances.origins.get(template, (None, None))
            if instance and accessor and instance.model_class is None:
                has_inputs = True
                is_coupled |= self._is_uncertain_input(instance, accessor)
                continue
            if instance and instance.definition and instance.model_class and instance is not root:
                is_coupled |= self._is_coupled(instance.definition, instance.model_class)
                if [owner.definition for owner in _get_owner_chain(instance)].count(instance.definition) > 2:
                    continue
                instances.unroll_instance(instance)
            instances.define_template(template)
            if template.must_be_observed:
                return None
            pending += template.get_parent_templates()
        return _CountDependencies(has_inputs or is_coupled, is_coupled) if visited else None

    def _is_uncertain_input(self, placeholder: GenericInstance, accessor: Accessor) -> bool:
        """Test whether `accessor` may be uncertain for `placeholder`, which stands for the root relation or for any
        owner.
        """
        compiler = self.compiler
        if placeholder is compiler.instances.root_placeholders[placeholder.relation]:
            root_binding = BindingContext(compiler.skeleton.root_relation, None, [])
            return is_uncertain(compiler.accessors.compile_access(root_binding, InstanceRef(), (), accessor))
        return not accessor.is_shallow or any(
            accessor.name.lower() in definition.bind for definition in compiler.analyzer.get_definitions()
        )


def make_constraint_error(instance: GenericInstance, reason: str) -> RefusedError:
    """Return the error for a count constraint on `instance` that cannot be applied, for the given `reason`."""
    assert instance.definition and instance.definition.inverse_slot and instance.model_class
    problem = (
        f"cannot condition on the count of {instance.definition.inverse_slot.name} being at least 1 "
        f"for the generic {instance.model_class.name} that fills {instance.definition.slot.name}: {reason}"
    )
    return RefusedError(instance.definition.location, problem, _LIST_AS_ROWS_FIX)


def _get_counted_inverses(definition: SlotDefinition) -> list[SlotDefinition]:
    """Return the definitions of the inverse of `definition`, if the `count` of any of them reads a name."""
    inverses = definition.inverse_slot.definitions if definition.inverse_slot else []
    return inverses if any(inverse.filler_count and inverse.filler_count.chains for inverse in inverses) else []


def _get_owner_chain(instance: GenericInstance | None) -> list[GenericInstance]:
    """Return `instance` and its generic owners, innermost first."""
    instances = []
    while instance:
        instances.append(instance)
        instance = instance.owner.generic
    return instances


def _has_rows(compiler: CompilerContext, instance: GenericInstance) -> bool:
    skeleton = compiler.skeleton
    return skeleton.live or instance.row_filter is None or skeleton.has_row(instance.relation, instance.row_filter)
