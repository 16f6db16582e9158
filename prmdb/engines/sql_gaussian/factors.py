"""The factors of a template graph, each a function of one linear form of the latents."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from prmdb.density.derivatives import differentiate_expression
from prmdb.density.expressions import (
    NULL,
    ONE,
    ZERO,
    Expression,
    apply_operator,
    find_leaves,
    make_predictor,
    sort_subexpressions,
    substitute_expressions,
)
from prmdb.density.families import FINITE, NUMERIC_FAMILIES
from prmdb.density.finite_families import FINITE_FAMILIES, Requirement, list_requirements
from prmdb.density.folding import is_affine
from prmdb.engines.base import Unsupported
from prmdb.engines.sql_gaussian.forms import FormBuilder, LinearForm, remove_null_tests
from prmdb.engines.sql_gaussian.latents import LatentLayout
from prmdb.ground.continuous.grounder import translate_cases
from prmdb.ground.continuous.network import CONSTANT, Case
from prmdb.ground.continuous.value_types import ValueTypes
from prmdb.ir.domains import format_state
from prmdb.ir.graph import build_observed_state_index
from prmdb.ir.templates import FactorTemplate, ParametricCpd, StochasticCpd
from prmdb.skeleton.rows import count_rows
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

# The value of a factor's form, in its log density.
PREDICTOR = make_predictor(0)


class LinearFactor(NamedTuple):
    """The factors of one case of a template, on the rows that satisfy `condition`.

    Attributes:
        log_density: A function of `PREDICTOR` and of columns, up to a constant.
        is_gaussian: Whether `form` is a standardized residual, so that `log_density` is quadratic.
        is_prior: Whether the rows are those of the template's own latents.
        requirements: What the arguments that read no latent must satisfy.
    """

    form: LinearForm
    condition: SqlExpr
    log_density: Expression
    is_gaussian: bool
    is_prior: bool
    requirements: Sequence[Requirement]

    @property
    def gradient(self) -> Expression:
        return differentiate_expression(self.log_density, PREDICTOR)

    @property
    def curvature(self) -> Expression:
        return -differentiate_expression(self.gradient, PREDICTOR)


def translate_template_cases(builder: FormBuilder) -> list[Case]:
    """Return the cases of the builder's random template, over latents and columns."""
    template = builder.template
    cpd = template.cpd
    assert isinstance(cpd, ParametricCpd | StochasticCpd)
    sql_cases = [
        case.rewrite_expressions(builder.layout.inline_node)
        for case in (cpd.cases if isinstance(cpd, ParametricCpd) else cpd.get_cases())
    ]
    builder.add_parents(part for case in sql_cases for part in (case.condition, *case.arguments) if part)
    guards = (build.is_true(template.row_filter),) if template.row_filter else ()
    cases = [
        Case(remove_null_tests(condition), family, tuple(map(remove_null_tests, arguments)))
        for condition, family, arguments in translate_cases(builder.translator, sql_cases, guards)
    ]
    if find_leaves([case.condition for case in cases], "predictor"):
        raise Unsupported(f"the case of {template} depends on a hidden real")
    return cases


def extract_predictor(template: FactorTemplate, arguments: Sequence[Expression]) -> tuple[Expression, list[Expression]]:
    """Return the one linear form through which `arguments` read latents, and them with `PREDICTOR` in its place."""
    nonlinear = [node for node in sort_subexpressions(arguments) if not is_affine(node)]
    candidates = dict.fromkeys([*arguments, *(operand for node in nonlinear for operand in node.operands)])
    predictors = [node for node in candidates if node not in nonlinear and find_leaves([node], "predictor")]
    if predictors[1:]:
        raise Unsupported(f"{template} does not read the hidden reals through a single linear predictor")
    replacements = dict.fromkeys(predictors, PREDICTOR)
    return next(iter(predictors), ZERO), [substitute_expressions(argument, replacements) for argument in arguments]


def list_state_labels(template: FactorTemplate) -> list[str]:
    return list(map(format_state, template.declared_states or ()))


def build_factors(layout: LatentLayout, types: ValueTypes) -> Iterator[LinearFactor]:
    """Yield the factors of the observations and of the latents. Raise `Unsupported` if a template has none."""
    for template in layout.graph.templates:
        if not isinstance(template.cpd, ParametricCpd | StochasticCpd):
            layout.build_value(template)
            if template.observed_value:
                raise Unsupported(f"the computed variable {template} is observed")
            continue
        builder = FormBuilder(layout, types, template)
        cases, is_present = translate_template_cases(builder), build.is_true(template.row_filter or build.literal(True))
        if space := layout.spaces.get(template):
            value = builder.translate(layout.build_value(template))
            yield from _build_case_factors(builder, cases, value, space.condition or is_present, is_prior=True)
        if observed := template.observed_value:
            is_observed = build.all_of([is_present, build.not_(build.is_null(observed))])
            if template.declared_states:
                observed = build_observed_state_index(layout.graph.skeleton, template)
            value = builder.translate(layout.inline_parents(observed))
            yield from _build_case_factors(builder, cases, value, is_observed, is_prior=False)


def _build_case_factors(
    builder: FormBuilder, cases: Sequence[Case], value: Expression, row_condition: SqlExpr, is_prior: bool
) -> Iterator[LinearFactor]:
    """Yield a factor for each of `cases`, and one whose requirement fails if there is a row with no case."""
    template, is_unmatched = builder.template, ONE
    frequency = builder.translate(builder.layout.inline_parents(template.frequency)) if template.frequency else ONE
    for case in (*cases, Case(ONE, "", ())):
        is_selected = apply_operator("where", case.condition, is_unmatched, ZERO)
        is_unmatched = apply_operator("where", case.condition, ZERO, is_unmatched)
        if is_selected is ZERO or case.family == "flat" or (case.family == CONSTANT and is_prior):
            continue
        builder.check_expressions([is_selected])
        is_case = build.equal(builder.build_form(ZERO).build_source_sql(is_selected), build.literal(1.0))
        condition = row_condition if is_selected is ONE else build.all_of([row_condition, is_case])
        if case.family == CONSTANT:
            database, relation = builder.translator.types.database, template.relation
            if find_leaves(case.arguments, "predictor") and count_rows(database, {relation: condition})[relation]:
                raise Unsupported(f"{template} is observed where it has a `value` that reads a hidden real")
            continue
        predictor, log_density, requirements = _build_log_density(template, case, value)
        is_gaussian = case.family in ("normal", "lognormal") or predictor is ZERO
        factor = LinearFactor(
            builder.build_form(predictor), condition, frequency * log_density, is_gaussian, is_prior, requirements
        )
        builder.check_expressions([factor.log_density, factor.curvature, *(item.value for item in requirements)])
        yield factor


def _build_log_density(
    template: FactorTemplate, case: Case, value: Expression
) -> tuple[Expression, Expression, list[Requirement]]:
    """Return the predictor of `case`, the log density of `value` as a function of it, and the requirements."""
    if not case.family:
        return ZERO, ZERO, [Requirement("distribution", NULL, FINITE)]
    labels = list_state_labels(template)
    if case.family in ("normal", "lognormal"):
        mean, sd = case.arguments
        if find_leaves([sd], "predictor"):
            raise Unsupported(f"the sd of {template} depends on a hidden real")
        residual = ((value if case.family == "normal" else apply_operator("log", value)) - mean) / sd
        return residual, -0.5 * (PREDICTOR * PREDICTOR), list_requirements(case.family, case.arguments, labels)[1:]
    predictor, arguments = extract_predictor(template, case.arguments)
    if case.family in FINITE_FAMILIES:
        *others, log_density = FINITE_FAMILIES[case.family].build_log_probabilities(arguments, labels)
        for index, other in enumerate(others):
            log_density = apply_operator("where", apply_operator("equal", value, index), other, log_density)
    else:
        log_density = NUMERIC_FAMILIES[case.family].build_log_density(value, *arguments)
    normalizers = [
        node
        for node in sort_subexpressions([log_density])
        if node.operator == "lgamma" and not find_leaves([node], "predictor")
    ]
    requirements = [
        requirement
        for requirement in list_requirements(case.family, arguments, labels)
        if not find_leaves([requirement.value], "predictor")
    ]
    return predictor, substitute_expressions(log_density, dict.fromkeys(normalizers, ZERO)), requirements
