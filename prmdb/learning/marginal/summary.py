"""The result rows and notes of a fit by marginal likelihood."""

from collections.abc import Collection, Iterator
from itertools import compress

import numpy as np

from prmdb.errors import format_list
from prmdb.learning.marginal.fitting import MarginalFit
from prmdb.learning.marginal.uncertainty import Uncertainty
from prmdb.learning.parameters.summary import ParameterRow, format_convergence, format_fixed_note
from prmdb.model.spec import ModelSpec


def generate_marginal_rows(model: ModelSpec, fit: MarginalFit, uncertainty: Uncertainty) -> Iterator[ParameterRow]:
    errors = dict(zip(fit.values, uncertainty.standard_errors.tolist(), strict=True))
    for name, initial_value in model.parameters.items():
        has_error = not np.isnan(errors.get(name, np.nan))
        value = fit.values.get(name, float(initial_value))
        yield ParameterRow(name, value, errors[name] if has_error else None, has_error)


def generate_marginal_notes(
    model: ModelSpec, fit: MarginalFit, uncertainty: Uncertainty, fixed_names: Collection[str]
) -> Iterator[str]:
    """Yield the notes on convergence, and on the parameters that are fixed, unidentified, at a bound or uncertain."""
    steps_text = f"{fit.optimum.step_count:,} step{'s' * (fit.optimum.step_count != 1)} of Fisher scoring"
    likelihood_text = "The log likelihood" if fit.is_exact else "The Laplace approximation to the log likelihood"
    outcome = format_convergence(steps_text, fit.optimum.has_converged, fit.optimizer.timeout.has_expired)
    yield f"{outcome} {likelihood_text} is {fit.log_likelihood:,.3f}."
    if not fit.optimum.iterate.evaluation.fit.is_direct:
        yield (
            "The model is too large to factorize, so its log determinant was estimated from random probes. That makes "
            "the log likelihood approximate, and can move each value by about a quarter of its standard error."
        )
    if names := [name for name in model.parameters if name in fixed_names]:
        yield format_fixed_note(names)
    identified = {*compress(fit.values, ~uncertainty.is_unidentified), *fixed_names}
    if names := [name for name in model.parameters if name not in identified]:
        yield f"The data does not identify {format_list(names, 30)}."
    if names := list(compress(fit.values, uncertainty.is_at_bound)):
        yield (
            f"At a limit of the valid values, such as an sd of 0, and written just inside it: {format_list(names, 30)}."
        )
    if names := list(compress(fit.values, uncertainty.is_uncertain)):
        yield (
            f"Too uncertain to take as known: {format_list(names, 30)}. Intervals from the fitted model leave out that "
            "uncertainty; to include it, make each an attribute with a prior."
        )
