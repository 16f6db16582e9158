"""Compiles the access to an attribute, column or key at the end of a slot chain whose target may be uncertain."""

from collections.abc import Callable, Hashable

from sqlglot import exp

from prmdb.compiler.context import CompilerContext
from prmdb.compiler.instances import (
    Accessor,
    BindingContext,
    GenericInstance,
    InstanceRef,
    build_conjunction,
    guard_expression,
    is_uncertain,
)
from prmdb.compiler.open_world.aggregates import aggregate_over_fillers
from prmdb.compiler.open_world.long_chains import MAX_SHORT_CHAIN_LENGTH, follow_long_chain
from prmdb.compiler.open_world.reference_uncertainty import compile_chosen_access
from prmdb.compiler.resolver import ResolutionContext, ResolvedName, SlotChain
from prmdb.compiler.scope import ExpressionScope
from prmdb.errors import ModelError
from prmdb.ir.domains import is_text_order
from prmdb.ir.templates import (
    DeterministicCpd,
    FactorTemplate,
    ParentRef,
    TemplateLabel,
    TemplateName,
    get_declared_states,
)
from prmdb.model import spec
from prmdb.model.expressions import is_aggregate
from prmdb.skeleton.checks import ReferenceUse
from prmdb.skeleton.classes import ModelClass, SlotStep, get_column_type
from prmdb.skeleton.rows import (
    ColumnRef,
    Relation,
    build_target_exists,
    find_symbols,
    get_structural_key,
    get_symbol,
    make_symbol,
    rebase_expression,
)
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

_MAX_CHAIN_LENGTH = 100


class AccessorCompiler:
    """Creates accessors, and compiles each of them at most once for each relation and generic instance."""

    def __init__(self, compiler: CompilerContext) -> None:
        self.compiler, self.binder = compiler, compiler.binder
        self._accessors: dict[Hashable, Accessor] = {}
        # The longest chain from a row or from the root, as a query's is.
        self._max_row_chain_length = 0
        self._compiled: dict[tuple[Relation, GenericInstance | None, Accessor], tuple[SqlExpr, list[ReferenceUse]]] = {}
        self._shared: dict[Hashable, tuple[SqlExpr, list[ReferenceUse]]] = {}

    def compile_once(
        self, key: Hashable, scope: ExpressionScope, build_expression: Callable[[ExpressionScope], SqlExpr]
    ) -> SqlExpr:
        """Return `build_expression(scope)`, which is compiled once for all calls with an equal `key` and `scope`."""
        mappings = (frozenset(mapping.items()) for mapping in (scope.bound_instances, scope.aggregate_prefixes))
        key = (key, scope.relation, scope.row_filter and get_structural_key(scope.row_filter), *mappings)
        if key not in self._shared:
            scope_uses: list[ReferenceUse] = []
            self._shared[key] = build_expression(scope._replace(reference_uses=scope_uses)), scope_uses
        sql_expr, reference_uses = self._shared[key]
        scope.reference_uses.extend(reference_uses)
        return sql_expr

    def intern_accessor(
        self,
        key: Hashable,
        name: TemplateName,
        type_prototype: SqlExpr,
        build_expression: Callable[[BindingContext], SqlExpr],
    ) -> Accessor:
        """Return the accessor that is registered under `key`, creating it from the other arguments on first use."""
        return self._accessors.setdefault(key, Accessor(len(self._accessors), name, type_prototype, build_expression))

    def get_accessors(self, resolved: ResolvedName, is_null_test: bool = False) -> list[Accessor]:
        """Return the accessors for `resolved`. There are several if sibling classes each add the attribute.

        With `is_null_test`, the accessor of a reference evaluates to true or NULL instead of the key.
        """
        accessors = self._intern_accessors(resolved, is_null_test)
        if self.compiler.boundary:
            for accessor in accessors:
                self.compiler.boundary.record_accessor(accessor, resolved, is_null_test)
        return accessors

    def _intern_accessors(self, resolved: ResolvedName, is_null_test: bool) -> list[Accessor]:
        if isinstance(resolved.member, ColumnRef):
            return [self._get_column_accessor(resolved.model_class, resolved.member)]
        if resolved.member:
            return [self._get_attribute_accessor(template) for template in resolved.member]
        assert resolved.model_class
        relation = resolved.model_class.relation
        if is_null_test:
            true = build.literal(True)
            return [
                self._get_shallow_accessor("exists", TemplateLabel("instance", "exists"), true, lambda binding: true)
            ]
        key = relation.build_key_columns()[0] if len(relation.key) == 1 else relation.build_key_text()
        null = build.cast(exp.Null(), relation.columns[relation.key[0]] if len(relation.key) == 1 else "VARCHAR")
        return [
            self._get_shallow_accessor(
                relation, TemplateLabel("instance", "key"), null, lambda binding: null if binding.instance else key
            )
        ]

    def _get_shallow_accessor(
        self,
        key: Hashable,
        name: TemplateName,
        type_prototype: SqlExpr,
        build_expression: Callable[[BindingContext], SqlExpr],
    ) -> Accessor:
        accessor = self.intern_accessor(key, name, type_prototype, build_expression)
        accessor.is_shallow = True
        return accessor

    def _get_attribute_accessor(self, template: FactorTemplate) -> Accessor:
        accessor = self.intern_accessor(
            template,
            template.name,
            make_symbol(ParentRef((), template)),
            lambda binding: make_symbol(ParentRef((), template)),
        )
        accessor.attribute = template.attribute
        return accessor

    def _get_column_accessor(self, model_class: ModelClass | None, column_ref: ColumnRef) -> Accessor:
        relation = model_class.relation if model_class else self.compiler.skeleton.root_relation
        null, name = build.cast(exp.Null(), get_column_type(relation, column_ref)), column_ref.column.lower()

        def build_expression(binding: BindingContext) -> SqlExpr:
            if binding.instance is None:
                return make_symbol(column_ref)
            return binding.instance.column_overrides.get(name) or self.compile_bind_value(binding, name) or null

        return self._get_shallow_accessor((relation, column_ref), column_ref.column, null, build_expression)

    def compile_bind_value(self, binding: BindingContext, name: str) -> SqlExpr | None:
        """Return the value that the owner's `bind` assigns to the attribute or column `name` of a generic instance, if
        any.
        """
        definition = binding.instance and binding.instance.definition
        if not binding.instance or not definition or not (expression := definition.bind.get(name)):
            return None
        context = ResolutionContext(definition.model_class, expression.location)

        def build_expression(owner: BindingContext) -> SqlExpr:
            return self.binder.bind_expression(expression, self.binder.create_instance_scope(context, owner))

        type_prototype = self.build_type_prototype(expression.tree, expression, context)
        return self.compile_access(
            binding,
            binding.instance.owner,
            (),
            self.intern_accessor((definition, name), expression.text, type_prototype, build_expression),
        )

    def build_type_prototype(
        self, sql_expr: SqlExpr, expression: spec.ParsedExpression, context: ResolutionContext
    ) -> SqlExpr:
        """Return an expression with the type and states of `sql_expr`, a subtree of `expression`, that needs no
        instance.
        """

        def replace_node(part: SqlExpr) -> SqlExpr | None:
            if is_aggregate(part):
                call = part.this if isinstance(part, exp.Filter) else part
                argument = self.build_type_prototype(call.expressions[0], expression, context)
                order = self.binder.get_state_order(argument) if call.name == "median" else None
                returns_term_state = call.name in ("min", "max", "mode") or is_text_order(order)
                return (
                    argument
                    if returns_term_state
                    else build.cast(exp.Null(), "BOOLEAN" if "bool" in call.name else "DOUBLE")
                )
            if not isinstance(part, exp.Placeholder):
                return None
            chain = expression.chains[part.name]
            if context.model_class is None and not chain[1:]:
                return exp.Null()
            resolved = self.binder.resolver.resolve_name(chain, context)
            if not isinstance(resolved, ResolvedName):
                return resolved
            return exp.Null() if resolved.subscript else self.get_accessors(resolved)[0].type_prototype

        return build.rewrite_tree(sql_expr, replace_node)

    def compile_access(
        self, binding: BindingContext, instance: InstanceRef, steps: SlotChain, accessor: Accessor
    ) -> SqlExpr:
        """Compile `accessor` for the instance that `steps` reach from `instance`.

        Both `instance` and the result are relative to the rows of `binding`.
        """
        compiler = self.compiler
        if instance.generic is None:
            self._max_row_chain_length = max(self._max_row_chain_length, len(steps))
        while steps:
            step, relation = steps[0], instance.get_relation(binding.relation)
            if step is None:
                instance, steps = compiler.instances.get_root_instance(relation).prepend_path(instance.chain), steps[1:]
            elif instance.generic is None and not step.is_inverse and compiler.references.is_closed(step):
                instance, steps = InstanceRef((*instance.chain, step.join)), steps[1:]
            elif guarded_step := compiler.references.find_exit_step(instance.generic, step):
                instance, steps = (
                    guarded_step.target.prepend_path(instance.chain),
                    (*guarded_step.remaining_steps, *steps[1:]),
                )
            elif len(steps) > MAX_SHORT_CHAIN_LENGTH and (
                guarded_step := follow_long_chain(compiler, binding, instance, steps)
            ):
                inner_binding = binding.restrict_rows(guarded_step.conditions)
                value = self.compile_access(inner_binding, guarded_step.target, guarded_step.remaining_steps, accessor)
                return guard_expression(guarded_step.conditions, value)
            else:
                self._check_chain_length(instance, steps)
                accessor, last_accessor = self._get_chained_accessor(step, steps[1:], accessor), accessor
                if compiler.boundary:
                    compiler.boundary.record_chained_accessor(accessor, steps, last_accessor)
                break
        chain = instance.chain
        binding.record_reference_uses(chain)
        sql_expr = self._apply_accessor(
            BindingContext(instance.get_relation(binding.relation), instance.generic, binding.reference_uses), accessor
        )
        is_null_safe = isinstance(get_symbol(sql_expr), ParentRef | ColumnRef) or all(join.is_total for join in chain)
        return guard_expression(
            [] if is_null_safe else [build_target_exists(chain)], rebase_expression(chain, sql_expr)
        )

    def _apply_accessor(self, binding: BindingContext, accessor: Accessor) -> SqlExpr:
        """Compile `accessor` for the instance of `binding` itself, and cache the result."""
        instance = binding.instance
        if self.compiler.boundary:
            self.compiler.boundary.check_access(instance, accessor)
        if accessor.is_shallow and (instance is None or instance.model_class):
            return accessor.build_expression(
                instance.get_binding_context(binding.reference_uses) if instance else binding
            )
        if accessor.attribute and instance is None:
            return accessor.build_expression(binding)
        key = (binding.relation, instance, accessor)
        if key not in self._compiled:
            template = self._create_template(binding, accessor, accessor.label)
            self._compiled[key] = make_symbol(ParentRef((), template)), template.reference_uses
            if instance and (accessor.attribute or not instance.is_unrolled):
                instance.templates[accessor] = template
                self.compiler.instances.origins[template] = instance, accessor
            else:
                # The template itself is referenced only if the slot chain recurses to it, on another row.
                sql_expr = self.define_template(
                    template,
                    BindingContext(binding.relation, instance, template.reference_uses, template.row_filter),
                    accessor,
                )
                self._compiled[key] = (
                    sql_expr if get_symbol(sql_expr) else build.parenthesize(sql_expr),
                    template.reference_uses,
                )
        sql_expr, reference_uses = self._compiled[key]
        if reference_uses is not binding.reference_uses:
            binding.reference_uses.extend(reference_uses)
        return sql_expr

    def _create_template(self, binding: BindingContext, accessor: Accessor, name: TemplateLabel) -> FactorTemplate:
        name = name.prepend_references(binding.instance.path if binding.instance else ())
        prototype_symbol = get_symbol(accessor.type_prototype)
        owner = binding.instance and (
            binding.instance.definition or (binding.instance.model_class and binding.instance.model_class.spec)
        )
        location = (
            prototype_symbol.template.location
            if isinstance(prototype_symbol, ParentRef)
            else owner.location
            if owner
            else binding.relation.location
        )
        template = FactorTemplate(
            name,
            binding.relation,
            location,
            None if accessor.reduction else get_declared_states(accessor.type_prototype),
        )
        template.state_order, template.type_prototype, template.is_generic = (
            self.binder.get_state_order(accessor.type_prototype),
            accessor.type_prototype,
            True,
        )
        template.cpd, template.row_filter = (
            DeterministicCpd((exp.Null(),)),
            binding.instance.row_filter if binding.instance else None,
        )
        return template

    def define_template(self, template: FactorTemplate, binding: BindingContext, accessor: Accessor) -> SqlExpr:
        """Set the CPD of `template` to compute `accessor` for a row or an unrolled instance, and return the value."""
        template.parent_filters = {}
        if binding.instance and accessor.attribute:
            self.compiler.define_cpd(template, *accessor.attribute, binding.instance)
            return make_symbol(ParentRef((), template))
        is_counted = binding.instance and binding.instance.filler_count
        sql_expr = (
            aggregate_over_fillers(self.compiler, binding, accessor)
            if is_counted
            else accessor.build_expression(binding)
        )
        scope = self.binder.create_instance_scope(ResolutionContext(None, template.location), binding)
        template.set_cpd(
            DeterministicCpd((self.binder.decompose_expression(sql_expr, scope),), (template.state_order,))
        )
        return sql_expr

    def _check_chain_length(self, instance: InstanceRef, steps: SlotChain) -> None:
        """Raise if `steps` from `instance` keep growing. From a row, each is compiled by a nested call."""
        is_generic = instance.generic and instance.generic.model_class
        if (step := steps[0]) and len(steps) - 1 > _MAX_CHAIN_LENGTH + (
            self._max_row_chain_length if is_generic else 0
        ):
            location = step.slot.definitions[0].location if step.slot else step.model_class.spec.location
            problem = f"the chain through {step.join.name} is circular, or has more than {_MAX_CHAIN_LENGTH} links"
            raise ModelError(location, problem, "end each same-as chain in a key, `generic` or `none`")

    def _get_chained_accessor(self, step: SlotStep, remaining_steps: SlotChain, accessor: Accessor) -> Accessor:
        """Return an accessor that follows `step` and `remaining_steps`, and then applies `accessor`."""
        name = accessor.label.prepend_references(
            chain_step.join.name for chain_step in (step, *remaining_steps) if chain_step
        )
        return self.intern_accessor(
            (step, remaining_steps, accessor),
            name,
            accessor.type_prototype,
            lambda binding: self._compile_alternatives(binding, step, remaining_steps, accessor, name),
        )

    def _compile_alternatives(
        self,
        binding: BindingContext,
        step: SlotStep,
        remaining_steps: SlotChain,
        accessor: Accessor,
        name: TemplateLabel,
    ) -> SqlExpr:
        """Return a CASE over the possible resolutions of `step`, each followed by `remaining_steps` and `accessor`."""
        cases: list[tuple[SqlExpr | None, SqlExpr]] = []
        parent_filters: dict[ParentRef, list[SqlExpr | None]] = {}
        for guarded_step in self.compiler.references.resolve_step(binding, step):
            inner_binding, steps = (
                binding.restrict_rows(guarded_step.conditions),
                (*guarded_step.remaining_steps, *remaining_steps),
            )
            if guarded_step.join:
                value = compile_chosen_access(self.compiler, inner_binding, guarded_step, steps, accessor, name)
            else:
                value = self.compile_access(inner_binding, guarded_step.target, steps, accessor)
            cases.append((build_conjunction(guarded_step.conditions), value))
            for parent in find_symbols(guard_expression(guarded_step.conditions, value), ParentRef):
                parent_filters.setdefault(parent, []).append(inner_binding.row_filter)
        default = next((value for condition, value in cases if condition is None), None)
        if not cases:
            return self._build_null(accessor)
        sql_expr = build.case([(condition, value) for condition, value in cases if condition], default)
        if len(parent_filters) == 0 or sql_expr is default:
            return sql_expr
        template = self._create_template(binding, accessor, name)
        template.cpd, template.reference_uses = (
            DeterministicCpd((sql_expr,), (template.state_order,)),
            binding.reference_uses,
        )
        for parent, row_filters in parent_filters.items():
            template.parent_filters[parent] = (
                build.any_of(row_filter for row_filter in row_filters if row_filter) if all(row_filters) else None
            )
        return make_symbol(ParentRef((), template))

    def _build_null(self, accessor: Accessor) -> SqlExpr:
        return (
            exp.Null()
            if is_uncertain(accessor.type_prototype)
            else build.case([(build.literal(False), accessor.type_prototype)])
        )
