"""The targets of a query as linear forms of the latents, with a known noise or a link to their states."""

from typing import NamedTuple

from prmdb.density.expressions import NULL, ZERO, Expression, apply_operator, find_leaves
from prmdb.density.finite_families import FINITE_FAMILIES, Requirement, list_requirements
from prmdb.engines.base import Unsupported
from prmdb.engines.sql_gaussian.factors import extract_predictor, list_state_labels, translate_template_cases
from prmdb.engines.sql_gaussian.forms import FormBuilder, LinearForm
from prmdb.engines.sql_gaussian.latents import LatentLayout
from prmdb.engines.sql_gaussian.validation import list_form_requirements
from prmdb.ground.continuous.network import CONSTANT
from prmdb.ground.continuous.value_types import ValueTypes
from prmdb.ir.graph import QueryTarget
from prmdb.ir.templates import DiscreteDomain, ParentRef
from prmdb.skeleton.rows import count_rows, find_symbols
from prmdb_sql import build
from prmdb_sql.build import SqlExpr


class PlannedTarget(NamedTuple):
    """A target that is `form` plus normal noise on the `row_count` rows that satisfy `condition`.

    Attributes:
        known_value: Its value on the other rows.
        states: Its domain, or None if it is real.
        log_probabilities: That of each state, as a function of the form's value.
    """

    target: QueryTarget
    known_value: SqlExpr
    states: DiscreteDomain | None
    form: LinearForm | None = None
    condition: SqlExpr | None = None
    row_count: int = 0
    noise_sd: Expression = ZERO
    requirements: tuple[Requirement, ...] = ()
    log_probabilities: tuple[Expression, ...] = ()


def plan_target(layout: LatentLayout, types: ValueTypes, target: QueryTarget, use_laplace: bool) -> PlannedTarget:
    """Raise `Unsupported` unless `target` is known, linear, normal, or has states and `use_laplace` is set."""
    template = target.template
    value, states = layout.build_value(template), None if template.is_real else types.get_states(template)
    if not (template.is_real or (states and template.declared_states)):
        raise Unsupported(f"the target {template} is neither a real nor an attribute with declared states")
    builder = FormBuilder(layout, types, template)
    is_prediction = template not in layout.spaces and layout.find_hidden_rows(template) is not None
    if not is_prediction and not find_symbols(value, ParentRef):
        return PlannedTarget(target, value, states)
    conditions = [target.row_filter]
    if is_prediction:
        conditions += [template.row_filter, template.observed_value and build.is_null(template.observed_value)]
    condition = build.all_of(map(build.is_true, filter(None, conditions)))
    row_count = count_rows(types.database, {template.relation: condition})[template.relation]
    known_value = (template.observed_value if template.is_real else value) if is_prediction else None
    planned = PlannedTarget(target, known_value or build.literal(None), states, None, condition, row_count)
    if not row_count:
        return planned
    if states and not (is_prediction and use_laplace):
        raise Unsupported(f"the target {template} has states, so it is not linear in the hidden reals")
    if not is_prediction:
        return planned._replace(form=builder.build_form(builder.translate(value)))
    return _plan_state_prediction(builder, planned) if states else _plan_normal_prediction(builder, planned)


def _plan_normal_prediction(builder: FormBuilder, planned: PlannedTarget) -> PlannedTarget:
    mean, sd, is_constant = NULL, NULL, ZERO
    for condition, family, arguments in reversed(translate_template_cases(builder)):
        if family == "flat":
            continue
        if family not in ("normal", CONSTANT) or find_leaves(arguments[1:], "predictor"):
            raise Unsupported(f"{builder.template} has unobserved rows, and is not normal with a known sd")
        mean = apply_operator("where", condition, arguments[0], mean)
        sd = apply_operator("where", condition, ZERO if family == CONSTANT else arguments[1], sd)
        is_constant = apply_operator("where", condition, family == CONSTANT, is_constant)
    form = builder.build_form(mean)
    builder.check_expressions([sd])
    # A `value` may be NULL, and has no sd.
    requirements = tuple(
        requirement._replace(value=apply_operator("where", is_constant, 1, requirement.value))
        for requirement in (*list_requirements("normal", (mean, sd), ())[1:], *list_form_requirements(form, "mean"))
    )
    return planned._replace(form=form, noise_sd=sd, requirements=requirements)


def _plan_state_prediction(builder: FormBuilder, planned: PlannedTarget) -> PlannedTarget:
    cases, labels = translate_template_cases(builder), list_state_labels(builder.template)
    if len(cases) != 1 or not cases[0].condition.is_constant:
        raise Unsupported(f"{builder.template} has unobserved rows, states and a list of cases")
    predictor, arguments = extract_predictor(builder.template, cases[0].arguments)
    log_probabilities = tuple(FINITE_FAMILIES[cases[0].family].build_log_probabilities(arguments, labels))
    requirements = [
        requirement
        for requirement in list_requirements(cases[0].family, arguments, labels)
        if not find_leaves([requirement.value], "predictor")
    ]
    form = builder.build_form(predictor)
    builder.check_expressions([*log_probabilities, *(requirement.value for requirement in requirements)])
    requirements += list_form_requirements(form, "predictor")
    return planned._replace(form=form, requirements=tuple(requirements), log_probabilities=log_probabilities)
