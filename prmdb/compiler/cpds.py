"""Compiles an attribute and its overrides to one CPD, for the rows of a class or for a generic instance."""

from collections.abc import Iterator

from sqlglot import exp

from prmdb.compiler import distributions
from prmdb.compiler.context import Binder, CompilerContext
from prmdb.compiler.instances import (
    BindingContext,
    GenericInstance,
    build_conjunction,
    build_error_call,
    guard_expression,
    is_constant,
)
from prmdb.compiler.regression import compile_regression
from prmdb.compiler.resolver import ResolutionContext
from prmdb.compiler.scope import ExpressionScope
from prmdb.errors import ModelError
from prmdb.ir.cpd_builders import build_case_cpd, build_parametric_case_cpd, build_parametric_cpd, build_point_mass_cpd
from prmdb.ir.domains import parse_state
from prmdb.ir.templates import (
    UNNORMALIZED,
    DeterministicCpd,
    FactorTemplate,
    ParametricCpd,
    ParentRef,
    StochasticCpd,
)
from prmdb.model import spec
from prmdb.skeleton.classes import ModelClass
from prmdb.skeleton.rows import find_symbols, make_symbol
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.option_names import quote_option

# What one class's declaration of an attribute compiles to: a value, or a distribution.
type _Definition = SqlExpr | StochasticCpd | ParametricCpd


def define_cpd(
    compiler: CompilerContext,
    template: FactorTemplate,
    base_class: ModelClass,
    name: str,
    instance: GenericInstance | None,
) -> None:
    """Set the CPD and the parents of `template` to those of the attribute `name` of `base_class`.

    The CPD branches on the subclass that an instance belongs to. `instance` is a generic instance, or None for rows.
    """
    binding = (
        instance.get_binding_context(template.reference_uses)
        if instance
        else BindingContext(template.relation, None, template.reference_uses)
    )
    template.attribute = (base_class, name)
    existence = [instance.existence_condition] if instance and instance.existence_condition else []
    has_attribute = get_attribute_conditions(compiler, binding, base_class, name)
    cases = list(_compile_definitions(compiler, template, binding, base_class, name))
    conflicts = [
        (is_conflict, build_error_call(message, "make the two subclasses exclude each other"))
        for is_conflict, message in _find_sibling_conflicts(compiler, binding, base_class, name)
    ]
    values = [cpd for _, cpd in cases if not isinstance(cpd, StochasticCpd | ParametricCpd)]
    if len(values) == len(cases):
        value = build_class_dispatch([condition for condition, _ in cases], values) if cases else exp.Null()
        template.state_order = (
            template.declared_states or compiler.binder.get_state_order(value) or template.state_order
        )
        template.cpd = DeterministicCpd(
            (guard_expression([*existence, *has_attribute], build.case(conflicts, value)),), (template.state_order,)
        )
        _add_unfiltered_parents(template)
        return

    applies = build_conjunction([*existence, *has_attribute])
    if any(isinstance(cpd, ParametricCpd) for _, cpd in cases):
        absent_cases = [(build.not_(build.is_true(applies)), exp.Null())] if applies else []
        _define_real_cpd(template, [*absent_cases, *conflicts, *cases[:-1], (None, cases[-1][1])])
        return

    stochastic_cases = [
        (condition, cpd if isinstance(cpd, StochasticCpd) else build_point_mass_cpd(cpd))
        for condition, cpd in [*conflicts, *cases]
        if not isinstance(cpd, ParametricCpd)
    ]
    # Where the attribute does not apply, the variable still needs a distribution, and its own may be invalid there.
    default_cases = (
        [(build.not_(applies), build_point_mass_cpd(build.literal((template.declared_states or (0,))[0])))]
        if applies
        else []
    )
    template.cpd = build_case_cpd([*default_cases, *stochastic_cases[:-1], (None, stochastic_cases[-1][1])])
    _add_unfiltered_parents(template)
    if has_attribute:
        inner_template = FactorTemplate(
            template.label or template.name, template.relation, template.location, template.declared_states
        )
        inner_template.cpd, inner_template.parent_filters, inner_template.row_filter = (
            template.cpd,
            template.parent_filters,
            template.row_filter,
        )
        inner_template.attribute, inner_template.is_generic = template.attribute, True
        template.set_cpd(
            DeterministicCpd(
                (guard_expression(has_attribute, make_symbol(ParentRef((), inner_template))),), (template.state_order,)
            )
        )


def _define_real_cpd(template: FactorTemplate, cases: list[tuple[SqlExpr | None, _Definition]]) -> None:
    """Set the CPD of `template` to the first of `cases` whose condition holds. A value becomes a point mass."""
    template.is_real = True
    template.cpd = build_parametric_case_cpd(
        (condition, cpd if isinstance(cpd, ParametricCpd) else build_parametric_cpd("constant", cpd))
        for condition, cpd in cases
        if not isinstance(cpd, StochasticCpd)
    )
    _add_unfiltered_parents(template)


def get_attribute_conditions(
    compiler: CompilerContext, binding: BindingContext, base_class: ModelClass, name: str
) -> list[SqlExpr]:
    """Return the conditions, beyond the template's row filter, that an instance has the attribute. Otherwise it is
    NULL.
    """
    subtypes, exclusions = compiler.subtypes, []
    for subclass in base_class.find_replacing_classes(name):
        if binding.instance or subclass.may_be_uncertain:
            is_member = build_conjunction(subtypes.get_membership_conditions(subclass, binding))
            if is_member is None:
                return [build.literal(False)]
            exclusions += [] if is_constant(is_member, False) else [build.not_(is_member)]
    if name in base_class.spec.attributes:
        return exclusions + (
            subtypes.get_membership_conditions(base_class, binding)
            if binding.instance
            else subtypes.get_uncertain_predicates(base_class)
        )
    return [
        *exclusions,
        build.any_of(
            subtypes.build_membership_test(model_class, binding)
            for model_class in find_defining_classes(base_class, name)
        ),
    ]


def _add_unfiltered_parents(template: FactorTemplate) -> None:
    """Make each parent in the CPD of `template` that has no row filter yet a parent on all rows."""
    template.parent_filters = {
        parent: None for expression in template.get_expressions() for parent in find_symbols(expression, ParentRef)
    } | template.parent_filters


def _compile_definitions(
    compiler: CompilerContext, template: FactorTemplate, binding: BindingContext, base_class: ModelClass, name: str
) -> Iterator[tuple[SqlExpr, _Definition]]:
    """Yield the condition and the CPD or value of each definition of the attribute, most specific class first."""
    if assigned_value := binding.instance and _get_assigned_value(compiler, template, binding, name):
        yield build.literal(True), assigned_value
        return
    model_classes = find_defining_classes(base_class, name)
    for index, model_class in enumerate(model_classes):
        conditions = compiler.subtypes.get_membership_conditions(model_class, binding)
        if any(is_constant(condition, False) for condition in conditions):
            continue
        overriders = (
            subclass
            for subclass in model_classes[:index]
            if model_class in subclass.get_ancestors() and not subclass.is_uncertain
        )
        inner_binding = binding.restrict_rows(
            [*conditions, *(build.not_(subclass.build_membership()) for subclass in overriders if not binding.instance)]
        )
        cpd = compile_definition(
            compiler.binder,
            template,
            model_class.spec.attributes[name],
            ResolutionContext(model_class, template.location),
            inner_binding,
        )
        for parent in (
            reference
            for expression in (cpd.get_expressions() if isinstance(cpd, StochasticCpd | ParametricCpd) else [cpd])
            for reference in find_symbols(expression, ParentRef)
        ):
            previous_filter = template.parent_filters.get(parent, row_filter := inner_binding.row_filter)
            template.parent_filters[parent] = (
                row_filter
                if previous_filter is row_filter
                else previous_filter and row_filter and build.any_of([previous_filter, row_filter])
            )
        # The parents that select among the definitions are needed on every row.
        template.parent_filters |= {
            parent: None for condition in conditions for parent in find_symbols(condition, ParentRef)
        }
        yield build.all_of(conditions), cpd
        if not conditions:
            return


def _get_assigned_value(
    compiler: CompilerContext, template: FactorTemplate, binding: BindingContext, name: str
) -> SqlExpr | None:
    """Return the value that a generic instance's `where` or its owner's `bind` assigns to the attribute, if any."""
    assert binding.instance and binding.instance.model_class
    text = compiler.subtypes.get_implied_states(binding.instance.model_class).get(name)
    if text is None:
        return compiler.accessors.compile_bind_value(binding, name)
    return build.literal(parse_state(text, template.state_order or (False, True)) if template.state_order else text)


def _find_sibling_conflicts(
    compiler: CompilerContext, binding: BindingContext, base_class: ModelClass, name: str
) -> Iterator[tuple[SqlExpr, str]]:
    """Yield the condition and the message for each pair of sibling classes that both define the attribute.

    Only classes with uncertain membership, which overlap in some worlds, and generic instances need this. Other
    overlaps
    are found by an integrity check on the rows.
    """
    other_classes = find_defining_classes(base_class.get_ancestors()[-1], name)
    for model_class in find_defining_classes(base_class, name):
        for other_class in other_classes:
            is_sibling = (
                model_class not in other_class.get_ancestors() and other_class not in model_class.get_ancestors()
            )
            if is_sibling and (model_class.is_uncertain or other_class.is_uncertain or binding.instance):
                conditions = [
                    condition
                    for sibling in (model_class, other_class)
                    for condition in compiler.subtypes.get_membership_conditions(sibling, binding)
                ]
                if not any(is_constant(condition, False) for condition in conditions):
                    problem = (
                        f"an instance can be both a {model_class.name} and a {other_class.name}, "
                        f"which both define {name}"
                    )
                    yield build.all_of(conditions), problem


def compile_definition(
    binder: Binder,
    template: FactorTemplate,
    attribute: spec.AttributeSpec,
    context: ResolutionContext,
    binding: BindingContext,
) -> _Definition:
    """Return the value expression or the CPD of one class's definition of `attribute`."""
    scope: ExpressionScope = binder.create_instance_scope(context, binding)
    if attribute.value:
        return binder.decompose_expression(binder.bind_expression(attribute.value, scope), scope)
    if attribute.regression and not attribute.cases:
        return compile_regression(binder, template, attribute, scope)
    if not attribute.cases and attribute.parents is not None:
        fix = f"run `prmdb learn` with {quote_option('out')}, and use the file that it writes"
        raise ModelError(attribute.location, f"the table of {template} has not been learned yet", fix)
    if not attribute.cases:
        required_rows = [scope.row_filter or build.literal(True), template.must_be_observed or build.literal(False)]
        template.must_be_observed = build.any_of(required_rows)
        if attribute.is_real:
            return build_parametric_cpd("flat")
        return StochasticCpd(build.literal(1.0), build.literal(UNNORMALIZED))

    def bind_expression(expression: spec.ParsedExpression, has_child_state: bool) -> SqlExpr:
        inner_scope = scope._replace(
            context=context._replace(child_states=template.declared_states if has_child_state else None)
        )
        return binder.decompose_expression(binder.bind_expression(expression, inner_scope), scope)

    conditions = [binder.bind_expression(case.condition, scope) for case in attribute.cases if case.condition]

    def attach_conditions[T: (StochasticCpd, ParametricCpd)](cpds: list[T]) -> list[tuple[SqlExpr | None, T]]:
        values = [expression for cpd in cpds for expression in cpd.get_expressions()]
        # Learning finds the parents of a table in its conditions, so those stay in the CPD.
        is_marked = any(build.get_annotation(condition, object) for condition in conditions)
        decomposed: list[SqlExpr] = (
            [binder.decompose_expression(condition, scope) for condition in conditions]
            if is_marked
            else binder.decompose_conditions(conditions, values, len(conditions) < len(cpds), scope)
        )
        return list(zip([*decomposed, None], cpds, strict=False))

    if attribute.is_real:
        parametric_cpds = [
            build_parametric_cpd(
                distribution.family, *(bind_expression(argument, False) for argument in distribution.arguments)
            )
            for _, distribution in attribute.cases
            if isinstance(distribution, spec.ParametricSpec)
        ]
        return build_parametric_case_cpd(attach_conditions(parametric_cpds))
    cpds = [
        distributions.compile_distribution(case.distribution, template, bind_expression, binder.skeleton)
        for case in attribute.cases
    ]
    return build_case_cpd(attach_conditions(cpds))


def list_subclasses_deepest_first(model_class: ModelClass) -> list[ModelClass]:
    """Return `model_class` and its descendants, most specific first."""
    return sorted([model_class, *model_class.iter_descendants()], key=lambda subclass: -len(subclass.get_ancestors()))


def list_variable_subclasses(base_class: ModelClass, name: str) -> list[ModelClass]:
    """Return `base_class` and the descendants that do not replace its attribute `name`, most specific first."""
    replacing_classes = set(base_class.find_replacing_classes(name))
    return [
        subclass
        for subclass in list_subclasses_deepest_first(base_class)
        if replacing_classes.isdisjoint(subclass.get_ancestors())
    ]


def find_defining_classes(base_class: ModelClass, name: str) -> list[ModelClass]:
    """Return the classes at or below `base_class` that define the attribute `name`, most specific first."""
    return [
        model_class for model_class in list_variable_subclasses(base_class, name) if name in model_class.spec.attributes
    ]


def build_class_dispatch(conditions: list[SqlExpr], expressions: list[SqlExpr]) -> SqlExpr:
    """Return a CASE that selects among `expressions` by class. The last is that of the most general class, the
    default.
    """
    return build.case(zip(conditions[:-1], expressions, strict=False), expressions[-1])
