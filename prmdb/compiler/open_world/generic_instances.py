"""Creates generic instances, and decides which are marginalized to their interface and which are unrolled.

Marginalization solves an instance's class separately, by structured variable elimination. Unrolling gives each
attribute of the instance an ordinary template.
"""

from collections.abc import Iterable, Sequence
from functools import partial

from prmdb.compiler.context import CompilerContext
from prmdb.compiler.instances import (
    Accessor,
    BindingContext,
    GenericInstance,
    InstanceRef,
    UnrollingRequired,
    build_conjunction,
    is_uncertain,
)
from prmdb.compiler.resolver import ResolutionContext
from prmdb.errors import RefusedError
from prmdb.ir.templates import FactorTemplate, GetRevision, ParentRef, find_ancestors
from prmdb.model import spec
from prmdb.model.limits import MAX_GENERIC_DEPTH
from prmdb.skeleton.classes import ModelClass, SlotDefinition, SlotStep
from prmdb.skeleton.rows import Relation, find_symbols, make_symbol
from prmdb.skeleton.small_tables import make_range_arrays
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

_MAX_UNROLLED_INSTANCES = 2_000
# The name of an instance at the end of a longer chain leaves out the middle.
_MAX_NAMED_LINKS = 100
_MAX_CONDITION_PARENTS = 4


class ExpansionLimitError(RefusedError):
    """The generic instances that a query reads, or their interfaces, grow beyond the limits of the compiler."""


class GenericInstanceRegistry:
    """The generic instances of a compiled model. `origins` maps each of their templates to its instance and
    accessor.
    """

    def __init__(self, compiler: CompilerContext) -> None:
        self.compiler = compiler
        # The instances from `--new`, by the step that leads to each from the root relation.
        self.named_instances: dict[SlotStep, GenericInstance] = {}
        # For each relation on which a class is solved in isolation, the placeholder for the root relation.
        self.root_placeholders: dict[Relation, GenericInstance] = {}
        self.origins: dict[FactorTemplate, tuple[GenericInstance, Accessor]] = {}
        self._interface_outputs: dict[GenericInstance, list[Accessor]] = {}
        self._defined: set[FactorTemplate] = set()
        self._unrolled_count = 0

    def get_root_instance(self, relation: Relation) -> InstanceRef:
        """Return the single row of the root relation as seen from `relation`, or its placeholder in an isolated
        class.
        """
        if relation in self.root_placeholders:
            return InstanceRef((), self.root_placeholders[relation])
        return InstanceRef(self.compiler.skeleton.get_path_to_root(relation))

    def create_filler(
        self, binding: BindingContext, definition: SlotDefinition, fill: spec.GenericFill, conditions: Sequence[SqlExpr]
    ) -> GenericInstance:
        """Return a new generic filler of `definition`, which is owned by `binding` and exists if `conditions` hold."""
        owner_path = owner.path if (owner := binding.instance) else ()
        if owner and owner.link_count > _MAX_NAMED_LINKS:
            owner_path = (owner_path[0], f"({owner.link_count} links)")
        name = ".".join([*owner_path, definition.slot.name])
        model_class = self.compiler.analyzer.get_filler_class(definition, fill)
        instance = GenericInstance(name, binding.relation, model_class, definition, InstanceRef((), binding.instance))
        instance.row_filter = binding.restrict_rows(conditions).row_filter
        uncertain_conditions = list(filter(is_uncertain, (*get_existence_conditions(binding), *conditions)))
        if instance.link_count > _MAX_CONDITION_PARENTS:
            uncertain_conditions = collapse_conditions(self.compiler, binding, uncertain_conditions)
        instance.existence_condition = build_conjunction(uncertain_conditions)
        return instance

    def create_isolated(self, definition: SlotDefinition, model_class: ModelClass, row_count: int) -> GenericInstance:
        """Return an unrolled filler of `definition` on `row_count` new rows, whose owner and root relation are
        inputs.
        """
        query = build.template("SELECT range AS input FROM range($count)", count=build.literal(row_count))
        relation = Relation(model_class.name, query, {"input": "BIGINT"}, ("input",), definition.location)
        relation.has_visible_keys = False
        relation.load_arrays = partial(make_range_arrays, relation.columns, 0, row_count)
        self.root_placeholders[relation] = GenericInstance("", relation)
        owner = InstanceRef((), GenericInstance("the owner", relation))
        instance = GenericInstance(
            f"{definition.model_class.name}.{definition.slot.name}", relation, model_class, definition, owner
        )
        self.unroll_instance(instance)
        return instance

    def unroll_instance(self, instance: GenericInstance) -> None:
        """Mark `instance` as unrolled.

        Raises:
            UnrollingRequired: `instance` is a placeholder outside the class that is being solved.
            RefusedError: The depth or the number of unrolled instances exceeds its limit.
        """
        if instance.model_class is None:
            raise UnrollingRequired
        if instance.is_unrolled:
            return
        instance.is_unrolled = True
        self._unrolled_count += instance.relation not in self.root_placeholders or instance.depth > 1
        if instance.depth > MAX_GENERIC_DEPTH or self._unrolled_count > _MAX_UNROLLED_INSTANCES:
            raise make_unroll_limit_error(instance)

    def unroll_chain_link(self, instance: GenericInstance, depth: int) -> None:
        """Unroll `instance`, which is on a long slot chain whose links all have `depth`.

        A chain of depth 1 starts at a row or at a `--new` instance. It is finite, so no limit applies to it.
        """
        instance.depth = min(instance.depth, depth)
        if depth > 1:
            self.unroll_instance(instance)
        instance.is_unrolled = True

    def define_template(self, template: FactorTemplate) -> None:
        """Compile the CPD of `template`, if it belongs to an unrolled instance and has none yet."""
        if (
            template in self.origins
            and template not in self._defined
            and (instance := self.origins[template][0]).is_unrolled
        ):
            self._defined.add(template)
            self.compiler.accessors.define_template(
                template, instance.get_binding_context(template.reference_uses), self.origins[template][1]
            )

    def compile_ancestors(
        self, roots: Iterable[FactorTemplate], get_revision: GetRevision = lambda template: template
    ) -> list[FactorTemplate]:
        """Return `roots` and all their ancestors, each with its CPD and in the revision that `get_revision` selects.

        This iterates to a fixed point, since marginalizing one instance may add outputs to the interface of another.
        """
        roots, solver = list(roots), self.compiler.solver
        while True:
            closure = self._collect_ancestors(roots, get_revision)
            required: dict[GenericInstance, list[Accessor]] = {}
            for instance, accessor in (self.origins[template] for template in closure if template in self.origins):
                if instance.model_class and instance.templates[accessor] not in self._defined:
                    required.setdefault(instance, []).append(accessor)
            stale = [
                instance
                for instance in required
                if instance.is_unrolled or not {*required[instance]} <= {*self._interface_outputs.get(instance, ())}
            ]
            for instance in stale:
                self._interface_outputs[instance] = list(
                    dict.fromkeys([*required[instance], *self._interface_outputs.get(instance, ())])
                )
                if (
                    instance.is_unrolled
                    or not solver
                    or not solver.marginalize_to_interface(instance, self._interface_outputs[instance])
                ):
                    self.unroll_instance(instance)
            if not stale:
                parents = {template: template.get_parent_templates() for template in closure}
                if not (cyclic := [instance for instance in required if self._has_feedback_cycle(instance, parents)]):
                    return closure
                self.unroll_instance(cyclic[0])

    def _collect_ancestors(self, roots: list[FactorTemplate], get_revision: GetRevision) -> list[FactorTemplate]:
        visited: dict[FactorTemplate, None] = {}
        pending = roots[::-1]
        while pending:
            if (template := get_revision(pending.pop())) not in visited:
                visited[template] = None
                self.define_template(template)
                pending += [*self.get_auxiliary_evidence(template), *reversed(template.get_parent_templates())]
        return list(visited)

    def get_auxiliary_evidence(self, template: FactorTemplate) -> list[FactorTemplate]:
        """Return the observed templates that every graph that contains `template` must include."""
        instance, _ = self.origins.get(template, (None, None))
        constraints = self.compiler.count_constraints.get_constraints(instance)
        return [*self.compiler.auxiliary_evidence.get(template, ()), *constraints]

    def _has_feedback_cycle(
        self, instance: GenericInstance, parents: dict[FactorTemplate, list[FactorTemplate]]
    ) -> bool:
        """Return whether an input of `instance` descends from one of its outputs, which a single factor cannot
        represent.
        """
        outputs = {instance.templates[accessor] for accessor in self._interface_outputs[instance]}
        inputs = [parent for template in outputs for parent in parents.get(template, ()) if parent not in outputs]
        return not outputs.isdisjoint(find_ancestors(parents, inputs))


def get_existence_conditions(binding: BindingContext) -> list[SqlExpr]:
    """Return the conditions under which the generic instance of `binding` exists. A row has none."""
    return (
        [condition for condition in (binding.instance.row_filter, binding.instance.existence_condition) if condition]
        if binding.instance
        else []
    )


def collapse_conditions(compiler: CompilerContext, binding: BindingContext, conditions: list[SqlExpr]) -> list[SqlExpr]:
    """Return `conditions`, or one variable for their conjunction if they read too many."""
    conjunction = build_conjunction(conditions)
    if conjunction is None or len(find_symbols(conjunction, ParentRef)) <= _MAX_CONDITION_PARENTS:
        return [conjunction] if conjunction else []
    scope = compiler.binder.create_instance_scope(ResolutionContext(None, binding.relation.location), binding)
    template = compiler.binder.get_value_template(build.is_true(conjunction), scope, "the existence of an instance")
    return [make_symbol(ParentRef((), template))]


def make_unroll_limit_error(instance: GenericInstance) -> ExpansionLimitError:
    assert instance.model_class
    location = instance.definition.location if instance.definition else instance.model_class.spec.location
    problem = (
        f"each generic {instance.model_class.name} would have to be unrolled, over more than "
        f"{MAX_GENERIC_DEPTH} levels or {_MAX_UNROLLED_INSTANCES:,} instances"
    )
    fix = (
        "end the recursion with `fill: none`; a query supports unbounded recursion if no attribute depends on itself, "
        "none is real, and each instance exposes the required values as attributes"
    )
    return ExpansionLimitError(location, problem, fix)
