"""The result rows and notes of a fitted regression."""

from collections.abc import Iterator

from prmdb.errors import format_list
from prmdb.learning.parameters.summary import ParameterRow
from prmdb.learning.regression.estimation import FittedRegression

# A term with fewer effective parameters than this has been shrunk to almost nothing.
_MIN_DEGREES_OF_FREEDOM = 0.3


def generate_regression_rows(fit: FittedRegression) -> Iterator[ParameterRow]:
    """Yield a row for each intercept, for a real's sd, and for the size of each term's effect, largest first."""
    coefficients = fit.coefficients
    suffixes = [f" = {state}" for state in coefficients.states[-len(coefficients.intercepts) :]] or [""]
    for suffix, intercept in zip(suffixes, coefficients.intercepts, strict=True):
        yield ParameterRow(f"{fit.label}{suffix}: intercept", intercept, None, True)
    if coefficients.sd is not None:
        yield ParameterRow(f"{fit.label}: residual sd", coefficients.sd, None, True)
    for term in sorted(fit.terms, key=lambda term: -term.effect_sd):
        is_supported = term.degrees_of_freedom >= _MIN_DEGREES_OF_FREEDOM
        yield ParameterRow(f"{fit.label}: sd of the effect of {term.label}", term.effect_sd, None, is_supported)


def generate_regression_notes(fit: FittedRegression) -> Iterator[str]:
    parameter_count = sum(term.degrees_of_freedom for term in fit.terms)
    unobserved_text = f", without the {fit.unobserved_count:,} where it is unknown" * bool(fit.unobserved_count)
    yield (
        f"Fitted the regression of {fit.label} to {fit.row_count:,.10g} rows{unobserved_text}. Its terms have "
        f"{parameter_count:,.1f} effective parameters, and change the log loss on those rows from "
        f"{fit.baseline_log_loss:.4f} to {fit.log_loss:.4f}."
    )
    if fit.unknown_texts:
        outcome = "summed out" if fit.has_converged else "did not converge while it summed out"
        yield f"EM {outcome} the unknown values of {format_list(fit.unknown_texts)} in the regression of {fit.label}."
    if labels := [term.label for term in fit.terms if term.degrees_of_freedom < _MIN_DEGREES_OF_FREEDOM]:
        yield f"The data shows no effect on {fit.label} of {format_list(labels, 30)}."
