"""Isolation of one instance of a class: everything that its private parts read from outside becomes a free input.

The instance's own public attributes are inputs too, so the CPTs remain correct if one is bound, overridden or set by
`--do`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlglot import exp

from prmdb.compiler.instances import (
    Accessor,
    GenericInstance,
    GuardedStep,
    InstanceRef,
    UnrollingRequired,
)
from prmdb.compiler.resolver import ResolvedName, SlotChain
from prmdb.errors import RefusedError
from prmdb.iconize.partition import MemberPartition
from prmdb.ir.domain_types import infer_expression_type
from prmdb.ir.templates import (
    ChildState,
    DeterministicCpd,
    FactorTemplate,
    InterfaceCpd,
    ParentRef,
    find_ancestors,
)
from prmdb.model.expressions import parse_expression
from prmdb.model.quoting import format_equality, quote_name
from prmdb.model.states import BOOLEAN_STATES
from prmdb.skeleton.classes import ModelClass, ReferenceSlot, SlotDefinition, SlotStep
from prmdb.skeleton.rows import find_symbols, get_symbol, make_symbol
from prmdb.sve.class_network import ClassNetwork, InterfaceSignature
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

_PUBLIC_ATTRIBUTE_FIX = "compute it in a public attribute that has `states`, and let the private parts read that"


class BoundaryInput(NamedTuple):
    """An input of the isolated instance. `text` is its expression in the class, and `conditions[i]` tests for
    `values[i]`.
    """

    text: str
    values: tuple[Any, ...]
    conditions: tuple[str, ...]


class _AccessorPath(NamedTuple):
    """The trailing names of the slot chain that an accessor reads. If `is_tested`, the accessor's value is true or
    NULL.
    """

    names: tuple[str, ...]
    is_tested: bool = False


class ClassBoundary:
    """The `InstanceBoundary` around an instance of `root_class`, and the `compiler` that isolates that instance.

    `root_class` is a synthetic subclass, whose instance belongs to `model_class` and to none of its real subclasses.
    """

    def __init__(self, partition: MemberPartition) -> None:
        self.partition, self.model_class = partition, partition.model_class
        self.root_class = ModelClass(
            self.model_class.spec._replace(attributes={}, where=None), self.model_class, self.model_class.relation
        )
        self.accessor_paths: dict[Accessor, _AccessorPath] = {}
        self.external_instances: dict[tuple[GenericInstance, str], GenericInstance] = {}
        self._step_names = {
            step: name
            for model_class in partition.analyzer.model_classes
            for name, step in model_class.references.items()
        }
        self._check_count_constraints()
        self.compiler = partition.analyzer.compiled_model.create_isolating_compiler(self)

    def _check_count_constraints(self) -> None:
        """Reject a private part whose count constraint is evidence about outside instances, which a CPT cannot
        represent.
        """
        compiler = self.partition.analyzer.compiled_model.compiler
        coupled = compiler.count_constraints.find_coupled_definitions()
        for definition in compiler.analyzer.find_definitions_reaching(coupled):
            if definition.slot in self.partition.eliminated.values():
                problem = (
                    f"a count within {definition.slot.name} is conditioned on being at least 1, and reads an input"
                )
                raise self.build_error(problem, f"remove `private` from {definition.slot.name}, to keep it")

    def is_root(self, instance: GenericInstance | None) -> bool:
        return instance is not None and instance.model_class is self.root_class

    def excludes_class(self, instance: GenericInstance | None, model_class: ModelClass) -> bool:
        """Exclude the root instance from every class other than the iconized class and its ancestors."""
        return self.is_root(instance) and model_class not in self.model_class.get_ancestors()

    def find_exit_step(self, instance: GenericInstance | None, step: SlotStep) -> GuardedStep | None:
        """Resolve each kept reference of the root instance to an opaque external instance."""
        if instance is None or not self.is_root(instance) or step.slot in self.partition.eliminated.values():
            return None
        name = self.get_step_name(step)
        if step.is_many:
            raise self.build_error(f"a rule that would become a table aggregates over {name}, which is not eliminated")
        external_instance = self.external_instances.setdefault(
            (instance, name), GenericInstance(name, instance.relation)
        )
        return GuardedStep((), InstanceRef((), external_instance))

    def record_accessor(self, accessor: Accessor, resolved: ResolvedName, is_null_test: bool) -> None:
        """Record the slot chain of `accessor`, so that an input can be written back as an expression."""
        self.accessor_paths[accessor] = (
            _AccessorPath((), is_null_test) if resolved.member is None else _AccessorPath((quote_name(accessor.name),))
        )

    def record_chained_accessor(self, chained_accessor: Accessor, steps: SlotChain, accessor: Accessor) -> None:
        if tail_path := self.accessor_paths.get(accessor):
            names = (self.get_step_name(step) for step in steps if step)
            self.accessor_paths[chained_accessor] = tail_path._replace(names=(*names, *tail_path.names))

    def check_access(self, instance: GenericInstance | None, accessor: Accessor) -> None:
        if (
            self.is_root(instance)
            and self.model_class.has_rows
            and self.accessor_paths.get(accessor) == _AccessorPath(())
        ):
            raise self.build_error("a part reads the key of its owner")

    def get_step_name(self, step: SlotStep) -> str:
        if step.slot is None:
            return step.join.name
        return quote_name(self._step_names[step] if step.is_inverse else step.slot.name)

    def build_error(self, problem: str, fix: str = _PUBLIC_ATTRIBUTE_FIX) -> RefusedError:
        return RefusedError(
            self.model_class.spec.location, f"{self.model_class.name} cannot be iconized: {problem}", fix
        )

    def get_declared_states(self, type_prototype: SqlExpr) -> tuple[Any, ...] | None:
        """Return the states of `type_prototype` if they are declared or it is boolean, or else None."""
        if states := self.compiler.binder.get_state_order(type_prototype):
            return states
        return BOOLEAN_STATES if infer_expression_type(self.compiler.skeleton, type_prototype) == "BOOLEAN" else None


class IsolatedClassNetwork(ClassNetwork):
    """The network of the isolated instance, with `row_count` rows for input configurations.

    `outputs` are templates with the CPDs of `output_names`. `inputs` maps each input template that they depend on to
    its BoundaryInput.
    """

    def __init__(self, boundary: ClassBoundary, output_names: Sequence[str], row_count: int = 1) -> None:
        definition = SlotDefinition(ReferenceSlot("icon"), boundary.model_class, boundary.model_class, None)
        super().__init__(boundary.compiler, InterfaceSignature(definition, boundary.root_class, ()), row_count)
        self.boundary = boundary
        self._input_texts: dict[FactorTemplate, str] = {}
        self._inputs_by_template: dict[FactorTemplate, BoundaryInput] = {}
        self._convert_members_to_inputs()
        try:
            self.outputs = [self._define_output(name) for name in output_names]
            self.templates = self.compiler.instances.compile_ancestors(self.outputs)
        except UnrollingRequired:
            fix = "remove `private` from the reference to that part, to keep it"
            raise boundary.build_error(
                "a part chooses among rows, or goes through those that refer to one", fix
            ) from None
        self._convert_references_to_inputs()
        for template in self.templates:
            self._convert_comparisons_to_inputs(template)
        parents = {template: self.get_dependencies(template) for template in self.templates}
        self.templates = list(find_ancestors(parents, self.outputs))
        if unbounded_inputs := [
            self._input_texts[template]
            for template in self.templates
            if template in self._input_texts and template not in self._inputs_by_template
        ]:
            raise boundary.build_error(
                f"its table would need a row for each value of {unbounded_inputs[0]}, which has no `states`"
            )
        self.inputs = {
            template: self._inputs_by_template[template]
            for template in self.templates
            if template in self._inputs_by_template
        }

    def _define_output(self, name: str) -> FactorTemplate:
        """Create a template for the root instance with the declared CPD of the attribute `name`."""
        attribute = self.boundary.partition.analyzer.compiled_model.get_attribute(self.boundary.model_class, name)
        assert attribute.attribute
        template = FactorTemplate(
            f"{self.boundary.model_class.name}.{attribute.name}",
            self.relation,
            attribute.location,
            attribute.declared_states,
        )
        template.state_order, template.type_prototype, template.is_generic = (
            attribute.state_order,
            make_symbol(ParentRef((), attribute)),
            True,
        )
        self.compiler.define_cpd(template, *attribute.attribute, self._instance)
        return template

    def _register_input(self, template: FactorTemplate, text: str, is_never_null: bool = False) -> FactorTemplate:
        """Make `template` an input named `text`. It gets a BoundaryInput only if its states are known."""
        assert template.type_prototype
        self._input_texts[template], template.cpd = text, DeterministicCpd((exp.Null(),))
        if states := self.boundary.get_declared_states(template.type_prototype):
            values = states if is_never_null else (*states, None)
            self._inputs_by_template[template] = BoundaryInput(
                text, values, tuple(format_equality(text, value) for value in values)
            )
        return template

    def _create_input(self, text: str, type_prototype: SqlExpr, is_never_null: bool = False) -> SqlExpr:
        template = FactorTemplate(text, self.relation, self.signature.definition.location)
        template.type_prototype, template.is_generic = type_prototype, True
        return make_symbol(ParentRef((), self._register_input(template, text, is_never_null)))

    def _convert_members_to_inputs(self) -> None:
        """Make every column, and every attribute that is not eliminated, an input of the root instance."""
        model_class, accessor_compiler, analyzer = (
            self.boundary.model_class,
            self.compiler.accessors,
            self.boundary.partition.analyzer,
        )
        for hierarchy_class in model_class.get_hierarchy():
            for name, column in hierarchy_class.columns.items():
                (accessor,) = accessor_compiler.get_accessors(ResolvedName((), hierarchy_class, column))
                self._instance.column_overrides[name] = self._create_input(
                    quote_name(column.column), accessor.type_prototype
                )
            for name in hierarchy_class.spec.attributes:
                if (
                    attribute := analyzer.compiled_model.get_attribute(hierarchy_class, name)
                ) not in self.boundary.partition.eliminated.values():
                    (accessor,) = accessor_compiler.get_accessors(ResolvedName((), hierarchy_class, (attribute,)))
                    template = get_symbol(
                        accessor_compiler.compile_access(
                            self._instance.get_binding_context([]), InstanceRef((), self._instance), (), accessor
                        )
                    ).template
                    # Without an entry in `origins`, the template's own CPD is never compiled.
                    self.compiler.instances.origins.pop(template, None)
                    self._register_input(
                        template, quote_name(attribute.name), analyzer.is_never_null(model_class, name)
                    )

    def _convert_references_to_inputs(self) -> None:
        """Make every value that is read from an external instance an input."""
        analyzer = self.boundary.partition.analyzer
        external_instances = [
            instance for (root, _), instance in self.boundary.external_instances.items() if root is self._instance
        ]
        for instance in (*external_instances, self._root_placeholder):
            for accessor, template in instance.templates.items():
                if (accessor_path := self.boundary.accessor_paths.get(accessor)) is None:
                    raise self.boundary.build_error(
                        f"a rule that would become a table reads {accessor.name} from outside it"
                    )
                text = ".".join(filter(None, (instance.name, *accessor_path.names)))
                chain = parse_expression(text, self.signature.definition.location)
                self._register_input(
                    template,
                    text,
                    instance is not self._root_placeholder
                    and analyzer.is_expression_never_null(self.boundary.model_class, chain),
                )
                if accessor_path.is_tested:
                    self._inputs_by_template[template] = BoundaryInput(
                        f"{text} IS NULL", (True, None), (f"{text} IS NOT NULL", f"{text} IS NULL")
                    )

    def _convert_comparisons_to_inputs(self, template: FactorTemplate) -> None:
        """Make each predicate of `template` that reads only inputs without states, such as columns, a boolean input."""

        def substitute_input_text(leaf: SqlExpr) -> SqlExpr | None:
            parent = get_symbol(leaf)
            return exp.Var(this=self._input_texts[_resolve_copies(parent.template)]) if parent else None

        def replace_predicate(subexpression: SqlExpr) -> SqlExpr | None:
            if not isinstance(subexpression, exp.Predicate) or find_symbols(subexpression, ChildState):
                return None
            sources = [_resolve_copies(parent.template) for parent in find_symbols(subexpression, ParentRef)]
            if not sources or any(
                source in self._inputs_by_template or source not in self._input_texts for source in sources
            ):
                return None
            text = f"({build.render(build.rewrite_tree(subexpression, substitute_input_text))})"
            existing_inputs = (
                make_symbol(ParentRef((), candidate))
                for candidate, candidate_text in self._input_texts.items()
                if candidate_text == text
            )
            return next(existing_inputs, None) or self._create_input(
                text, build.literal(True), isinstance(subexpression, exp.Is)
            )

        template.cpd = cpd = template.cpd.rewrite_expressions(replace_predicate)
        parents = [parent for expression in cpd.get_expressions() for parent in find_symbols(expression, ParentRef)]
        parents += cpd.previous_outputs.values() if isinstance(cpd, InterfaceCpd) else ()
        template.parent_filters = {parent: template.parent_filters.get(parent) for parent in parents}


def _resolve_copies(template: FactorTemplate) -> FactorTemplate:
    """Follow CPDs that only copy their parent, and return the first template that is not such a copy."""
    copied = get_symbol(template.cpd.components[0].unnest()) if isinstance(template.cpd, DeterministicCpd) else None
    return (
        _resolve_copies(copied.template)
        if isinstance(copied, ParentRef) and copied.template is not template
        else template
    )
