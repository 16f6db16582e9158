"""Compiles a model's attributes to factor templates.

An attribute and its overrides form one template, whose CPD branches on the class of the row.
"""

from collections.abc import Hashable, Sequence
from functools import partial

from sqlglot import exp

from prmdb.compiler.assembly import Compiler
from prmdb.compiler.constant_tables import ConstantTableMatcher, compile_table_cpd, supports_constant_tables
from prmdb.compiler.context import CompilerContext, InstanceBoundary, SolverFactory
from prmdb.compiler.cpds import build_class_dispatch, find_defining_classes, list_variable_subclasses
from prmdb.compiler.frequencies import assign_frequency
from prmdb.compiler.instances import BindingContext, InstanceRef, SelectionMode, build_conjunction, is_uncertain
from prmdb.compiler.open_world.constraints import add_reference_constraints
from prmdb.compiler.open_world.named_instances import (
    add_named_instance,
    apply_structural_interventions,
    retract_stored_keys,
)
from prmdb.compiler.resolver import NameResolver, ResolutionContext, ResolvedName
from prmdb.errors import DataError, ErrorCollector, ModelError, translate_sql_errors
from prmdb.ir.domains import StateOrder, has_spelling_variants
from prmdb.ir.reals import convert_observation
from prmdb.ir.templates import DeterministicCpd, FactorTemplate, ParentRef
from prmdb.model import spec
from prmdb.skeleton.checks import ReferenceUse
from prmdb.skeleton.classes import ModelClass, ReferenceSlot, ScenarioOverlay, Skeleton
from prmdb.skeleton.column_types import remove_collation
from prmdb.skeleton.references import resolve_references
from prmdb.skeleton.rows import ColumnRef, find_symbols, make_symbol
from prmdb.source.open_source import Source
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.types import is_numeric


class CompiledModel:
    """The factor templates of a model. Those of its attributes are frozen, so many queries can share it.

    Attributes:
        attributes: The templates of the classes that have rows, by base class and attribute name.
        do: The interventions that remain to be applied. Those on a column or a reference are applied on construction.
        forget: The retractions that remain to be applied, likewise.
    """

    def __init__(
        self,
        model: spec.ModelSpec,
        source: Source,
        live: bool = False,
        overlay: ScenarioOverlay | None = None,
        new: Sequence[str] = (),
        do: Sequence[str] = (),
        forget: Sequence[str] = (),
        create_solver: SolverFactory | None = None,
        selection_mode: SelectionMode = SelectionMode.AUTO,
    ) -> None:
        self.skeleton = Skeleton(model, source, live, overlay, self._compile_membership)
        resolve_references(self.skeleton)
        self.resolver = NameResolver(self.skeleton, self.get_attribute)
        self._create_solver = create_solver
        compiler = Compiler(self.resolver, self._get_state_order, create_solver, selection_mode=selection_mode)
        self.compiler: CompilerContext = compiler
        self.binder = compiler.binder
        self.attributes: dict[tuple[ModelClass, str], FactorTemplate] = {}
        # A template for each foreign key column of an uncertain reference, to fill in that column in sampled worlds.
        self.foreign_key_templates: dict[tuple[ModelClass, ColumnRef], FactorTemplate] = {}
        self._templates: dict[tuple[ModelClass, str], FactorTemplate] = {}
        self._undefined: set[FactorTemplate] = set()

        model_classes, errors = self.skeleton.classes.values(), ErrorCollector()
        for model_class in model_classes:
            _merge_sibling_attributes(model_class)
        compiler.analyzer.check_references()
        for text in new:
            add_named_instance(compiler, text)
        self.do, self.forget = apply_structural_interventions(compiler, do), retract_stored_keys(compiler, forget)
        for model_class in model_classes:
            with errors.collect_errors():
                model_class.build_condition()
        errors.raise_if_any()
        templates = {
            model_class: {name: self.get_attribute(model_class, name) for name in model_class.spec.attributes}
            for model_class in model_classes
        }
        for model_class, class_templates in templates.items():
            if supports_constant_tables(self.skeleton, model_class):
                self._define_constant_tables(model_class, class_templates)
            for template in filter(self._undefined.__contains__, class_templates.values()):
                with errors.collect_errors():
                    self._define_attribute(template)
        for slot in (candidate for candidate in self.skeleton.slots if candidate.is_open):
            with errors.collect_errors():
                add_reference_constraints(compiler, slot)
                self._add_reference_template(slot)
        for model_class in (candidate for candidate in model_classes if not candidate.superclass):
            with errors.collect_errors():
                assign_frequency(self.binder, model_class, [*self.attributes.values(), *compiler.constraints])
        errors.raise_if_any()
        for template in (*self._templates.values(), *self.foreign_key_templates.values(), *compiler.constraints):
            if template not in self._undefined:
                template.freeze()

    def create_isolating_compiler(self, boundary: InstanceBoundary) -> CompilerContext:
        """Return a new compiler for this model's classes and attributes, which isolates instances at `boundary`."""
        compiler = Compiler(self.resolver, self._get_state_order, self._create_solver, boundary)
        for model_class in self.skeleton.classes.values():
            compiler.subtypes.compile_row_filter(model_class)
        return compiler

    def _compile_membership(self, model_class: ModelClass) -> SqlExpr:
        return self.compiler.subtypes.compile_row_filter(model_class)

    def get_attribute(self, model_class: ModelClass, name: str) -> FactorTemplate:
        """Return the template of the attribute `name` of `model_class`, creating it without a CPD on first use."""
        base_class = model_class.find_variable_classes(name)[-1]
        if (base_class, name) not in self._templates:
            defining_classes = find_defining_classes(base_class, name) if base_class.subclasses else [base_class]
            definitions = [defining_class.spec.attributes[name] for defining_class in defining_classes]
            declared = next((definition.states for definition in reversed(definitions) if definition.states), None)
            template = FactorTemplate(definitions[-1].name, model_class.relation, definitions[-1].location, declared)
            template.is_real = any(definition.is_real and not definition.value for definition in definitions)
            if declared and (real := next((definition for definition in definitions if definition.is_real), None)):
                problem = f"{real.name} is real-valued here, and has states in another subclass of {base_class.name}"
                raise ModelError(real.location, problem, "give the two attributes different names")
            self._undefined.add(self._register_attribute(base_class, template))
        return self._templates[base_class, name]

    def _register_attribute(self, base_class: ModelClass, template: FactorTemplate) -> FactorTemplate:
        template.is_attribute, template.attribute = True, (base_class, template.name.lower())
        if base_class.superclass or base_class.subclasses:
            conditions = [base_class.build_membership()] if base_class.superclass else []
            conditions += [
                build.not_(subclass.build_membership())
                for subclass in base_class.find_replacing_classes(template.name.lower())
                if not subclass.may_be_uncertain
            ]
            template.row_filter = build_conjunction(conditions)
        self._templates[template.attribute] = template
        if base_class.has_rows:
            self.attributes[template.attribute] = template
        return template

    def _add_reference_template(self, slot: ReferenceSlot) -> None:
        """If the target of `slot` is uncertain, add a template for it like an attribute's, whose states are keys."""
        step, accessor_compiler, name = slot.get_step(), self.compiler.accessors, slot.name.lower()
        ancestors = slot.definitions[-1].model_class.get_ancestors()
        base_class = next(
            model_class
            for model_class in ancestors
            if all(model_class in definition.model_class.get_ancestors() for definition in slot.definitions)
        )
        reference_uses: list[ReferenceUse] = []
        binding = BindingContext(base_class.relation, None, reference_uses)
        # This reports the errors in a `fill` or a `count` even if no attribute follows the reference.
        self.compiler.references.resolve_step(binding, step)
        if step.is_many or not slot.may_target_rows():
            return
        key = accessor_compiler.compile_access(
            binding, InstanceRef(), (step,), *accessor_compiler.get_accessors(ResolvedName((), step.model_class, None))
        )
        if is_uncertain(key) and not any(
            name in related_class.variable_names for related_class in (*ancestors, *base_class.iter_descendants())
        ):
            base_class.variable_names[name] = slot.name
            template = self._register_attribute(
                base_class, FactorTemplate(slot.name, base_class.relation, slot.definitions[-1].location)
            )
            template.set_cpd(DeterministicCpd((key,)))
            template.reference_uses = reference_uses
            join = slot.definitions[-1].join
            for column, target_key in zip(
                base_class.get_foreign_key_columns(name), join.target_keys if join else (), strict=False
            ):
                accessors = accessor_compiler.get_accessors(
                    ResolvedName((), step.model_class, find_symbols(target_key, ColumnRef)[0])
                )
                key_template = self.foreign_key_templates[base_class, column] = FactorTemplate(
                    column.column, base_class.relation, template.location
                )
                key_template.set_cpd(
                    DeterministicCpd((accessor_compiler.compile_access(binding, InstanceRef(), (step,), *accessors),))
                )

    def _get_state_order(self, template: FactorTemplate) -> StateOrder | None:
        if template.declared_states is None:
            self._define_attribute(template)
        return template.state_order

    def _define_attribute(self, template: FactorTemplate) -> None:
        if template in self._undefined and template.attribute:
            self._undefined.remove(template)
            self.compiler.define_cpd(template, *template.attribute, None)
            template.observed_value = self._compile_observation(template, *template.attribute)
            if template.is_real and (stored := template.observed_value):
                with translate_sql_errors(template.location, "correct `observed`"):
                    sql_type = self.skeleton.infer_type(template.relation, stored)
                convert_observation(template, sql_type)

    def _define_constant_tables(self, model_class: ModelClass, templates: dict[str, FactorTemplate]) -> None:
        """Define those of `templates`, by name, whose CPDs are constant tables. An invalid one stays undefined."""
        matcher, attributes = ConstantTableMatcher(self.skeleton, model_class), model_class.spec.attributes
        parent_refs = {name: ParentRef((), template) for name, template in templates.items()}
        # Most attributes of a wide model are unobserved, or observed as one of a few literals.
        literal_observations: dict[Hashable, SqlExpr | None] = {}
        for name, template in templates.items():
            try:
                if template not in self._undefined or not (definition := matcher.match_attribute(name, template)):
                    continue
                if (observed := attributes[name].observed) and type(observed.tree) in (exp.Literal, exp.Boolean):
                    if (key := (observed.text, matcher.domains[name])) not in literal_observations:
                        literal_observations[key] = self._compile_observation(template, model_class, name)
                    template.observed_value = literal_observations[key]
                elif observed or name in model_class.columns:
                    template.observed_value = self._compile_observation(template, model_class, name)
            except ModelError, DataError:
                continue
            self._undefined.remove(template)
            template.constant_table = definition.table
            template.compile_cpd = partial(compile_table_cpd, self.binder, model_class, template)
            template.parent_filters.update(dict.fromkeys(map(parent_refs.__getitem__, definition.parent_names)))
            template.checks.extend(definition.checks)

    def _compile_observation(self, template: FactorTemplate, base_class: ModelClass, name: str) -> SqlExpr | None:
        """Return the observed value of an attribute over all its subclasses. An override without `observed` inherits
        it.
        """
        model_classes = [
            model_class
            for model_class in list_variable_subclasses(base_class, name)
            if name in model_class.spec.attributes
            or (model_class.subclass_join and name in map(str.lower, model_class.subclass_join.target.columns))
        ]
        observations = [self._compile_class_observation(model_class, template, name) for model_class in model_classes]
        if not any(observations):
            return None
        observed = build_class_dispatch(
            [model_class.build_membership() for model_class in model_classes],
            [expression or exp.Null() for expression in observations],
        )
        present = template.row_filter
        if name not in base_class.spec.attributes:
            present = build.any_of(
                defining_class.build_membership() for defining_class in find_defining_classes(base_class, name)
            )
        return build.case([(present, observed)]) if present else observed

    def _compile_class_observation(
        self, model_class: ModelClass, template: FactorTemplate, name: str
    ) -> SqlExpr | None:
        definitions = [
            ancestor.spec.attributes[name]
            for ancestor in model_class.find_variable_classes(name)
            if name in ancestor.spec.attributes
        ]
        explicit = next((definition for definition in definitions if not definition.reads_own_column), None)
        observation: SqlExpr | None
        if explicit is None and name in model_class.columns:
            self.skeleton.check_column_unambiguous(model_class.relation, model_class.columns[name])
            observation = make_symbol(model_class.columns[name])
        elif explicit is None or explicit.observed is None:
            observation = None
        else:
            context = ResolutionContext(model_class, explicit.location, columns_only=True)
            scope = self.binder.create_scope(
                context,
                model_class.relation,
                template.reference_uses,
                model_class.build_membership() if model_class.superclass else None,
            )
            observation = self.binder.bind_plain(explicit.observed, scope, "write `observed` over the row's columns")
        if observation and has_spelling_variants(template.declared_states or ()):
            observation = remove_collation(self.skeleton, model_class.relation, observation)
        is_poisson = any(isinstance(case.distribution, spec.PoissonSpec) for case in definitions[0].cases)
        template.is_right_censored |= is_poisson
        is_count = (
            observation and is_poisson and is_numeric(self.skeleton.infer_type(model_class.relation, observation))
        )
        return censor_count(observation, template) if observation and is_count else observation


def _merge_sibling_attributes(parent: ModelClass) -> None:
    """Merge same-named attributes that subclasses of `parent` with uncertain membership add into one variable.

    This applies if they have the same states and the same observation, which any of the subclasses may have produced.
    """
    inherited = {name for ancestor in parent.get_ancestors() for name in ancestor.variable_names}
    for name in {
        name: None
        for subclass in parent.iter_descendants()
        for name in subclass.spec.attributes
        if name not in inherited
    }:
        owners = [owner for child in parent.subclasses for owner in find_defining_classes(child, name)[-1:]]
        definitions = [owner.spec.attributes[name] for owner in owners]
        signatures = {
            (
                repr(definition.states),
                definition.is_real,
                definition.reads_own_column,
                definition.observed and definition.observed.text,
            )
            for definition in definitions
        }
        if owners[1:] and len(signatures) == 1 and any(owner.may_be_uncertain for owner in owners):
            parent.variable_names[name] = definitions[0].name


def censor_count(count: SqlExpr, template: FactorTemplate) -> SqlExpr:
    """Map a whole `count` above the last state of the Poisson `template` to that state (right censoring)."""
    last_state = build.literal((template.declared_states or (0,))[-1])
    return build.case(
        [(build.template("$count > $last AND $count = floor($count)", count=count, last=last_state), last_state)], count
    )
