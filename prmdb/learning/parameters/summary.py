"""The result rows and notes of a fit: estimates, convergence and identifiability."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from prmdb.errors import format_list
from prmdb.learning.parameters.conditions import format_row_condition
from prmdb.learning.parameters.fitting import FitResult
from prmdb.learning.parameters.identifiability import Identifiability
from prmdb.learning.parameters.problem import LearningProblem
from prmdb.model.spec import ModelSpec, format_state
from prmdb.model.states import is_boolean
from prmdb_sql.option_names import format_option


class ParameterRow(NamedTuple):
    """One row of the result.

    The field names are its column names, and `pinned` says whether the data identifies the value.
    """

    parameter: str
    value: float
    standard_error: float | None
    pinned: bool


def generate_parameter_rows(
    model: ModelSpec, problem: LearningProblem, fit_result: FitResult, identifiability: Identifiability
) -> Iterator[ParameterRow]:
    """Yield a row for each parameter of `model`, and then for each entry of its learned tables."""
    estimates, fitted_names = problem.get_named_values(fit_result.point), problem.parameters.names
    for name, initial_value in model.parameters.items():
        if name not in fitted_names:
            yield ParameterRow(name, float(initial_value), None, False)
            continue
        standard_error, is_identified = (
            float(identifiability.standard_errors[fitted_names.index(name)]),
            bool(identifiability.is_parameter_identified[fitted_names.index(name)]),
        )
        yield ParameterRow(
            name, estimates.parameters[name], None if np.isnan(standard_error) else standard_error, is_identified
        )
    for table in problem.tables.all:
        attribute_label = f"{model.classes[table.name[0]].name}.{table.attribute.name}"
        for row, (key, probabilities) in enumerate(estimates.tables[table.name].items(), table.first_row):
            condition_suffix = f" | {format_row_condition(table.attribute, key)}" if table.attribute.parents else ""
            for state, probability in list(zip(table.states, probabilities.tolist(), strict=True))[
                is_boolean(table.states) :
            ]:
                yield ParameterRow(
                    f"P({attribute_label} = {format_state(state)}{condition_suffix})",
                    probability,
                    None,
                    bool(identifiability.is_row_identified[row]),
                )


def describe_convergence(fit_result: FitResult) -> str:
    steps_text = f"{fit_result.step_count:,} steps of {'exact' if fit_result.e_step else 'stochastic'} EM"
    steps_text += f", the best of {fit_result.start_count} starts" * (fit_result.start_count > 1)
    score_text = (
        "" if fit_result.log_likelihood is None else f" The log likelihood is {fit_result.log_likelihood:,.3f}."
    )
    return format_convergence(steps_text, fit_result.has_converged, fit_result.has_timed_out) + score_text


def format_convergence(steps_text: str, has_converged: bool, has_timed_out: bool) -> str:
    if has_converged:
        return f"Converged after {steps_text}."
    fix = f"raise {format_option('max_seconds')}, or " * has_timed_out + "run learn on the new file to continue"
    return f"Not converged after {steps_text}: {fix}."


def format_fixed_note(names: Iterable[str]) -> str:
    return (
        f"Left as written, since they decide a condition, a state, a fill or an aggregate, and no probability "
        f"is a smooth function of them: {format_list(names)}."
    )


def generate_identifiability_notes(
    model: ModelSpec, problem: LearningProblem, identifiability: Identifiability
) -> Iterator[str]:
    """Yield notes on the parameters that were held fixed, and on the values that the data does not identify."""
    parameters = problem.parameters
    fixed_names = problem.fixed_parameters | {
        name for name, has_step in zip(parameters.names, parameters.is_discontinuous, strict=True) if has_step
    }
    if fixed_names:
        yield format_fixed_note(name for name in model.parameters if name in fixed_names)
    unidentified = [
        name
        for name, is_identified in zip(parameters.names, identifiability.is_parameter_identified, strict=True)
        if not is_identified and name not in fixed_names
    ]
    for table in problem.tables.all:
        unidentified_count = (
            len(table.keys)
            - identifiability.is_row_identified[table.first_row : table.first_row + len(table.keys)].sum()
        )
        row_prefix = (
            f"{unidentified_count:,} of the {len(table.keys):,} rows of "
            if 0 < unidentified_count < len(table.keys)
            else ""
        )
        if unidentified_count or not table.keys:
            unidentified.append(f"{row_prefix}the table of {model.classes[table.name[0]].name}.{table.attribute.name}")
    if unidentified:
        yield f"The data does not identify {format_list(unidentified, 30)}."
