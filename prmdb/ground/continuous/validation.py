"""Checks of the arguments of distributions, with errors that name the variable, the cause and the fix."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prmdb.density.expressions import apply_operator, find_leaves, make_predictor
from prmdb.density.finite_families import Requirement, list_requirements
from prmdb.density.folding import expand_null_tests
from prmdb.errors import ImpossibleEvidenceError, PrmdbError
from prmdb.ground.continuous.conditionals import Conditional
from prmdb.ground.continuous.network import CONSTANT, Block, Case, ContinuousNetwork


def list_case_requirements(block: Block, case: Case) -> list[Requirement]:
    return [] if case.family == CONSTANT else list_requirements(case.family, case.arguments, block.state_labels)


def build_missing_case_error(network: ContinuousNetwork, variable: int) -> PrmdbError:
    template = network.get_block(variable).template
    problem = f"no case applies for {network.format_variable_name(variable)}"
    return template.error_type(template.location, problem, "add a case for it, or end the list with `- else:`")


def build_invalid_state_error(network: ContinuousNetwork, variable: int, value: float) -> PrmdbError:
    block, name = network.get_block(variable), network.format_variable_name(variable)
    label = "NULL" if np.isnan(value) else network.decode_value(block, value)
    problem = f"the value {label} of {name} is not one of its states"
    return block.template.error_type(block.template.location, problem, "add it to `states`, or change `value`")


def build_undefined_value_error(network: ContinuousNetwork, variable: int) -> PrmdbError:
    template = network.get_block(variable).template
    problem = f"{network.format_variable_name(variable)} is undefined for some values of the unknowns that it reads"
    fix = "keep ln(), sqrt() and powers to positive numbers, as in CASE WHEN x > 0 THEN ln(x) END"
    return template.error_type(template.location, problem, fix)


def build_impossible_evidence_error(network: ContinuousNetwork, variable: int) -> ImpossibleEvidenceError:
    template = network.get_block(variable).template
    subject = (
        "this evidence" if template.is_query_evidence else f"the value of {network.format_variable_name(variable)}"
    )
    problem = f"{subject} is impossible, given the model and the other observations"
    return ImpossibleEvidenceError(template.location, problem, "correct the observation, or the model")


def check_requirements(
    network: ContinuousNetwork,
    rule: Conditional,
    requirements: Sequence[Requirement],
    values: Sequence[Any],
    is_active: Any = True,
) -> None:
    """Raise unless each of `values` meets its requirement where `is_active`. They broadcast to variables by draws."""
    for (name, expression, constraint), value in zip(requirements, values, strict=True):
        if not (is_invalid := ~constraint.is_satisfied(value) & is_active).any():
            continue
        is_invalid, value, _ = np.broadcast_arrays(is_invalid, value, rule.variables[:, None])
        index = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
        subject, template = (
            f"the {name} of {network.format_variable_name(rule.variables[index[0]])}",
            rule.block.template,
        )
        if np.isnan(value[index]):
            fix = "handle a NULL with coalesce() or a separate case, and keep ln() and sqrt() to positive numbers"
            raise template.error_type(template.location, f"{subject} is NULL or undefined", fix)
        problem, fix = f"{subject} is {value[index]:.10g}", f"make it {constraint.description}"
        if find_leaves([expression], "predictor"):
            problem, fix = (
                f"{subject} can be {value[index]:.10g}",
                f"{fix}, for every value of the unknowns that it reads",
            )
        raise template.error_type(template.location, problem, fix)


def check_known_arguments(network: ContinuousNetwork, rule: Conditional) -> None:
    """Raise if no case of `rule` applies, if a known argument is invalid, or if an unknown one is surely NULL."""
    if not rule.cases:
        raise build_missing_case_error(network, rule.variables[0])
    if rule.family is None:
        return
    parent_leaves = {make_predictor(index) for index in range(len(rule.parents))}
    for requirement in list_case_requirements(rule.block, rule.cases[0]):
        is_active: Any = True
        if find_leaves([requirement.value], "predictor"):
            is_null = expand_null_tests(apply_operator("is_null", requirement.value), parent_leaves)
            if find_leaves([is_null], "predictor"):
                continue
            is_active, values = rule.evaluate_expressions([is_null], network.parameters)[0] == 1, [np.float64(np.nan)]
        else:
            values = rule.evaluate_expressions([requirement.value], network.parameters)
        check_requirements(network, rule, [requirement], values, is_active)
