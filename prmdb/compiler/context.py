"""The interfaces through which the compiler's components call each other.

The components are mutually recursive, as references and attributes are. Each imports these protocols in place of the
others, and `compiler.assembly` constructs them.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Protocol

from prmdb.compiler.instances import Accessor, BindingContext, GenericInstance, GuardedStep, InstanceRef, SelectionMode
from prmdb.compiler.resolver import NameResolver, ResolutionContext, ResolvedName, SlotChain
from prmdb.compiler.scope import ExpressionScope
from prmdb.ir import domains
from prmdb.ir.templates import FactorTemplate, GetRevision, TemplateName
from prmdb.model import spec
from prmdb.skeleton.checks import ReferenceUse
from prmdb.skeleton.classes import ModelClass, ReferenceSlot, Skeleton, SlotDefinition, SlotStep
from prmdb.skeleton.rows import JoinPath, Relation
from prmdb_sql.build import SqlExpr


class Binder(Protocol):
    """Compiles parsed expressions to SQL over columns and parents. Implemented in `binder`."""

    resolver: NameResolver
    skeleton: Skeleton
    shared_templates: dict[Hashable, FactorTemplate]

    def create_scope(
        self,
        context: ResolutionContext,
        relation: Relation,
        reference_uses: list[ReferenceUse],
        row_filter: SqlExpr | None = None,
    ) -> ExpressionScope: ...

    def create_instance_scope(self, context: ResolutionContext, binding: BindingContext) -> ExpressionScope: ...

    def bind_expression(self, expression: spec.ParsedExpression, scope: ExpressionScope) -> SqlExpr: ...

    def bind_plain(self, expression: spec.ParsedExpression, scope: ExpressionScope, fix: str) -> SqlExpr: ...

    def get_state_order(self, sql_expr: SqlExpr) -> domains.StateOrder | None: ...

    def bind_subexpression(
        self, sql_expr: SqlExpr, expression: spec.ParsedExpression, scope: ExpressionScope
    ) -> SqlExpr: ...

    def split_slot_chain(
        self, slot_chain: SlotChain, scope: ExpressionScope, text: str
    ) -> tuple[InstanceRef, SlotChain]: ...

    def get_value_template(self, sql_expr: SqlExpr, scope: ExpressionScope, name: TemplateName) -> FactorTemplate: ...

    def decompose_expression(self, sql_expr: SqlExpr, scope: ExpressionScope) -> SqlExpr: ...

    def decompose_conditions(
        self, conditions: Sequence[SqlExpr], values: Sequence[SqlExpr], has_default: bool, scope: ExpressionScope
    ) -> list[SqlExpr]: ...


class Analyzer(Protocol):
    """Analyzes reference declarations at the class level. Implemented in `open_world.analysis`."""

    @property
    def recursive_definitions(self) -> set[SlotDefinition]: ...

    def get_definitions(self) -> list[SlotDefinition]: ...

    def resolve_chain(
        self, owner: ModelClass, chain: spec.ParsedExpression, target: ModelClass, is_many: bool = False
    ) -> SlotChain: ...

    def get_filler_class(self, definition: SlotDefinition, fill: spec.GenericFill) -> ModelClass: ...

    def check_references(self) -> None: ...

    def get_filler_classes(self, definition: SlotDefinition) -> list[ModelClass]: ...

    def find_definitions_reaching(self, targets: list[SlotDefinition]) -> list[SlotDefinition]: ...

    @property
    def unbounded_definitions(self) -> set[SlotDefinition]: ...

    def get_growing_definitions(self) -> list[SlotDefinition]: ...

    def check_finite(self, instance: GenericInstance, definition: SlotDefinition, fill: object) -> None: ...

    def check_inverse(self, step: SlotStep, instance: GenericInstance | None) -> None: ...


class Subtypes(Protocol):
    """Compiles class membership. Implemented in `open_world.type_uncertainty`."""

    reference_uses: list[ReferenceUse]

    def compile_row_filter(self, model_class: ModelClass) -> SqlExpr: ...

    def get_uncertain_predicates(self, model_class: ModelClass) -> list[SqlExpr]: ...

    def get_membership_conditions(self, model_class: ModelClass, binding: BindingContext) -> list[SqlExpr]: ...

    def build_membership_test(self, model_class: ModelClass, binding: BindingContext) -> SqlExpr: ...

    def fold_constant(self, condition: SqlExpr, model_class: ModelClass) -> SqlExpr: ...

    def get_implied_states(self, model_class: ModelClass) -> dict[str, str]: ...


class Instances(Protocol):
    """Creates, unrolls and marginalizes generic instances. Implemented in `open_world.generic_instances`."""

    named_instances: dict[SlotStep, GenericInstance]
    root_placeholders: dict[Relation, GenericInstance]
    origins: dict[FactorTemplate, tuple[GenericInstance, Accessor]]

    def get_root_instance(self, relation: Relation) -> InstanceRef: ...

    def create_filler(
        self, binding: BindingContext, definition: SlotDefinition, fill: spec.GenericFill, conditions: Sequence[SqlExpr]
    ) -> GenericInstance: ...

    def create_isolated(
        self, definition: SlotDefinition, model_class: ModelClass, row_count: int
    ) -> GenericInstance: ...

    def unroll_instance(self, instance: GenericInstance) -> None: ...

    def unroll_chain_link(self, instance: GenericInstance, depth: int) -> None: ...

    def define_template(self, template: FactorTemplate) -> None: ...

    def compile_ancestors(
        self, roots: Iterable[FactorTemplate], get_revision: GetRevision = ...
    ) -> list[FactorTemplate]: ...

    def get_auxiliary_evidence(self, template: FactorTemplate) -> list[FactorTemplate]: ...


class References(Protocol):
    """Resolves a slot step to its guarded steps. Implemented in `open_world.references`."""

    interventions: dict[ReferenceSlot, list[tuple[SqlExpr, SlotStep]]]
    retractions: dict[ReferenceSlot, list[SqlExpr]]

    def is_closed(self, step: SlotStep) -> bool: ...

    def find_exit_step(self, instance: GenericInstance | None, step: SlotStep) -> GuardedStep | None: ...

    def resolve_step(self, binding: BindingContext, step: SlotStep) -> list[GuardedStep]: ...

    def bind_case_condition(
        self, binding: BindingContext, definition: SlotDefinition, case: spec.FillCase
    ) -> SqlExpr: ...


class Counts(Protocol):
    """Compiles references that have a `count`. Implemented in `open_world.number_uncertainty`."""

    def resolve_fillers(
        self, binding: BindingContext, definition: SlotDefinition, conditions: list[SqlExpr]
    ) -> Iterator[GuardedStep]: ...

    def get_individual_fillers(self, instance: GenericInstance) -> list[GuardedStep]: ...


class Accessors(Protocol):
    """Creates and compiles accessors. Implemented in `open_world.accessors`."""

    def intern_accessor(
        self,
        key: Hashable,
        name: TemplateName,
        type_prototype: SqlExpr,
        build_expression: Callable[[BindingContext], SqlExpr],
    ) -> Accessor: ...

    def get_accessors(self, resolved: ResolvedName, is_null_test: bool = False) -> list[Accessor]: ...

    def compile_bind_value(self, binding: BindingContext, name: str) -> SqlExpr | None: ...

    def build_type_prototype(
        self, sql_expr: SqlExpr, expression: spec.ParsedExpression, context: ResolutionContext
    ) -> SqlExpr: ...

    def compile_once(
        self, key: Hashable, scope: ExpressionScope, build_expression: Callable[[ExpressionScope], SqlExpr]
    ) -> SqlExpr: ...

    def compile_access(
        self, binding: BindingContext, instance: InstanceRef, steps: SlotChain, accessor: Accessor
    ) -> SqlExpr: ...

    def define_template(self, template: FactorTemplate, binding: BindingContext, accessor: Accessor) -> SqlExpr: ...


class StoredKeys(Protocol):
    """Turns stored foreign keys into evidence. Implemented in `open_world.stored_keys`."""

    key_steps: dict[SlotDefinition, list[GuardedStep]]
    informative_choices: set[int]
    evidence: dict[ReferenceSlot, dict[FactorTemplate, JoinPath]]

    def add_evidence(self, slot: ReferenceSlot) -> None: ...


class CountConditioning(Protocol):
    """Conditions a filler on a count of at least 1. Implemented in `open_world.count_constraints`."""

    templates: dict[GenericInstance, FactorTemplate | None]

    def get_constraints(self, instance: GenericInstance | None) -> list[FactorTemplate]: ...

    def find_coupled_definitions(self) -> list[SlotDefinition]: ...

    def collect_coupled_constraints(self, fully_observed: frozenset[FactorTemplate]) -> list[FactorTemplate]: ...


class InterfaceSolver(Protocol):
    """Solves the class of a generic instance separately from the model. Implemented in `prmdb.sve.solver`."""

    def marginalize_to_interface(self, instance: GenericInstance, accessors: Sequence[Accessor]) -> bool:
        """Give the templates of `accessors` their interface CPDs. Return False if `instance` must be unrolled."""

    def solve_prior_probability(
        self, definition: SlotDefinition, model_class: ModelClass, accessor: Accessor
    ) -> float | None:
        """Return P(`accessor`) for a filler of `definition`, without its count constraint, or None if it is inexact."""


class InstanceBoundary(Protocol):
    """Isolates the instances of `root_class` from the rest of the model. Implemented in `prmdb.iconize.boundary`."""

    root_class: ModelClass

    def excludes_class(self, instance: GenericInstance | None, model_class: ModelClass) -> bool:
        """Return whether `instance` is isolated and therefore not a member of `model_class`."""

    def find_exit_step(self, instance: GenericInstance | None, step: SlotStep) -> GuardedStep | None:
        """Return the resolution of `step` if it crosses the boundary from `instance`, and otherwise None."""

    def record_accessor(self, accessor: Accessor, resolved: ResolvedName, is_null_test: bool) -> None:
        """Record that `accessor` reads the name `resolved`."""

    def record_chained_accessor(self, chained_accessor: Accessor, steps: SlotChain, accessor: Accessor) -> None:
        """Record that `chained_accessor` follows `steps` and then reads `accessor`."""

    def check_access(self, instance: GenericInstance | None, accessor: Accessor) -> None:
        """Raise if `instance` is isolated and `accessor` cannot be read from it."""


class CompilerContext(Protocol):
    """The components and the shared state of one compilation.

    Attributes:
        solver: None if every generic instance is to be unrolled.
        boundary: None unless one instance is compiled in isolation.
        constraints: The observed templates that the model itself adds to every graph.
        auxiliary_evidence: The observed templates that a graph must include if it contains the key.
    """

    skeleton: Skeleton
    binder: Binder
    analyzer: Analyzer
    subtypes: Subtypes
    instances: Instances
    references: References
    counts: Counts
    accessors: Accessors
    stored_keys: StoredKeys
    count_constraints: CountConditioning
    solver: InterfaceSolver | None
    boundary: InstanceBoundary | None
    selection_mode: SelectionMode
    constraints: list[FactorTemplate]
    auxiliary_evidence: dict[FactorTemplate, tuple[FactorTemplate, ...]]

    def define_cpd(
        self, template: FactorTemplate, base_class: ModelClass, name: str, instance: GenericInstance | None
    ) -> None:
        """Set the CPD of `template` to that of the attribute `name` of `base_class`, for rows or for `instance`."""

    def compile_aggregate(
        self, aggregate: SqlExpr, expression: spec.ParsedExpression, scope: ExpressionScope, threshold: SqlExpr | None
    ) -> SqlExpr:
        """Compile `aggregate`, a subtree of `expression`, whose only use may be a comparison with `threshold`."""


SolverFactory = Callable[[CompilerContext], InterfaceSolver]
