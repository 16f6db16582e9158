"""Estimates a regression's coefficients from its training rows, by EM if some of their variables are unknown."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from prmdb.arrays import FloatArray
from prmdb.budget import require_memory
from prmdb.engines.gaussian.blas_threads import limit_blas_threads
from prmdb.learning.regression.basis import TermBasis, build_basis
from prmdb.learning.regression.families import Family
from prmdb.learning.regression.solver import RegressionFit, fit_regression
from prmdb.learning.regression.training import TrainingRows, Variable
from prmdb.learning.regression.uncertainty import compute_term_variances
from prmdb.model import spec
from prmdb.model.regression import list_state_labels

# Coefficients are rounded to this many decimals of the log odds, or of a real's residual sd.
_DECIMALS = 5
_VARIANCE_DECIMALS = 4
_BYTES_PER_DESIGN_ENTRY, _BYTES_PER_OUTPUT, _BYTES_PER_BLOCK_ENTRY = 50, 100, 32
_MAX_EM_STEPS = 200
# A fit stops at a gain in log likelihood of this much times the square root of the number of rows.
_RELATIVE_TOLERANCE = 0.003


class TermSummary(NamedTuple):
    """A term's effective number of parameters, and the sd of its effect over the training rows."""

    label: str
    degrees_of_freedom: float
    effect_sd: float


class FittedRegression(NamedTuple):
    """The fit of one regression. The log losses are means over the training rows, with and without the terms."""

    coefficients: spec.Coefficients
    label: str
    terms: Sequence[TermSummary]
    row_count: float
    unobserved_count: int
    unknown_texts: Sequence[str]
    has_converged: bool
    log_loss: float
    baseline_log_loss: float


@limit_blas_threads()
def estimate_regression(attribute: spec.AttributeSpec, label: str, training: TrainingRows) -> FittedRegression:
    """Fit the regression of `attribute`, which is called `label`, to `training`."""
    assert attribute.regression
    terms, outcomes = attribute.regression.terms, training.outcomes
    weights = training.weights if training.probabilities is None else training.weights * training.probabilities
    family, total_weight = Family(len(attribute.states) if attribute.states else None), float(weights.sum())
    columns = [[training.variables[text].values for text in term] for term in terms]
    bases = [build_basis(term_columns, weights) for term_columns in columns]
    byte_count = _estimate_bytes(bases, len(weights), family.output_count)
    require_memory(byte_count, attribute.location, f"the regression of {label}", "give it fewer terms or interactions")
    designs = [basis.build_design(term_columns) for basis, term_columns in zip(bases, columns, strict=True)]
    tolerance, has_converged = _RELATIVE_TOLERANCE * math.sqrt(total_weight), True
    fit = fit_regression(bases, designs, outcomes, family, weights, tolerance=tolerance)
    baseline = fit_regression([], [], outcomes, family, weights)
    if training.probabilities is not None:
        fit, has_converged = _run_em(bases, designs, training, fit, tolerance)
    decimals = _DECIMALS - math.floor(math.log10(fit.sd))
    coefficients = spec.Coefficients(
        list_state_labels(attribute.states),
        _round_coefficients(fit.intercepts, decimals).tolist(),
        round(fit.sd, decimals) if family.is_real else None,
        [
            _build_term_effects(term, training.variables, basis, _round_coefficients(term_fit.coefficients, decimals))
            for term, basis, term_fit in zip(terms, bases, fit.terms, strict=True)
        ],
        _estimate_variance(terms, training.variables, bases, designs, fit, weights) if family.is_real else None,
    )
    summaries = [
        TermSummary(spec.format_term(term), part.degrees_of_freedom, _compute_sd(design @ part.coefficients.T, weights))
        for term, design, part in zip(terms, designs, fit.terms, strict=True)
    ]
    counts = total_weight, training.unobserved_count
    log_losses = -fit.log_likelihood / total_weight, -baseline.log_likelihood / total_weight
    return FittedRegression(coefficients, label, summaries, *counts, [*training.is_unknown], has_converged, *log_losses)


def _estimate_variance(
    terms: Sequence[Sequence[str]],
    variables: Mapping[str, Variable],
    bases: Sequence[TermBasis],
    designs: Sequence[sparse.csr_array],
    fit: RegressionFit,
    weights: FloatArray,
) -> spec.Coefficients:
    """Return the variance of a real's fitted mean. A new level has no entry, so its variance is in the intercept."""
    scale, decimals = fit.sd**2, _VARIANCE_DECIMALS - math.floor(2 * math.log10(fit.sd))
    intercept, term_effects = 1 / float(weights.sum()), []
    for term, basis, design, term_fit in zip(terms, bases, designs, fit.terms, strict=True):
        variances, new_level_variance = compute_term_variances(basis, design, term_fit.strengths, weights)
        intercept += new_level_variance
        differences = _round_coefficients(scale * (variances[None] - new_level_variance), decimals)
        term_effects.append(_build_term_effects(term, variables, basis, differences))
    return spec.Coefficients((), [round(scale * intercept, decimals)], None, term_effects)


def _estimate_bytes(bases: Sequence[TermBasis], row_count: int, output_count: int) -> int:
    row_bytes = _BYTES_PER_DESIGN_ENTRY * sum(2 ** len(basis.splines) for basis in bases)
    block_bytes = _BYTES_PER_BLOCK_ENTRY * sum(basis.size * basis.block_size for basis in bases)
    return row_count * row_bytes + output_count * (row_count * _BYTES_PER_OUTPUT + block_bytes)


def _run_em(
    bases: Sequence[TermBasis],
    designs: Sequence[sparse.csr_array],
    training: TrainingRows,
    fit: RegressionFit,
    tolerance: float,
) -> tuple[RegressionFit, bool]:
    """Continue `fit` with the unknown variables summed out of the likelihood. Also return whether it converged."""
    assert training.probabilities is not None
    _, starts, counts = np.unique(training.rows, return_index=True, return_counts=True)
    previous_log_likelihood = -math.inf
    for step in range(_MAX_EM_STEPS + 1):
        log_joints = np.log(training.probabilities) - fit.compute_losses(designs, training.outcomes)
        log_marginals = np.logaddexp.reduceat(log_joints, starts)
        log_likelihood = float(log_marginals @ training.weights[starts])
        has_converged = abs(log_likelihood - previous_log_likelihood) < tolerance / 10
        if has_converged or step == _MAX_EM_STEPS:
            break
        previous_log_likelihood = log_likelihood
        fit = fit_regression(
            bases,
            designs,
            training.outcomes,
            fit.family,
            training.weights * np.exp(log_joints - np.repeat(log_marginals, counts)),
            start_intercepts=fit.intercepts,
            start_terms=fit.terms,
            tolerance=tolerance,
        )
    return fit._replace(log_likelihood=log_likelihood), has_converged


def _compute_sd(effects: FloatArray, weights: FloatArray) -> float:
    """Return the sd over the rows of `effects`, which is rows x outputs, as a root mean square over the outputs."""
    deviations = effects - weights @ effects / weights.sum()
    return math.sqrt((weights @ deviations**2).mean() / weights.sum())


def _round_coefficients(values: np.ndarray, decimals: int) -> np.ndarray:
    return np.round(values, decimals) + 0.0


def _build_term_effects(
    term: Sequence[str], variables: Mapping[str, Variable], basis: TermBasis, coefficients: np.ndarray
) -> spec.TermEffects:
    level_texts = tuple(text for text in term if variables[text].levels)
    smooth_texts = [text for text in term if text not in level_texts]
    labels = [variables[text].levels for text in level_texts]
    levels = [tuple(texts[code] for texts, code in zip(labels, codes, strict=True)) for codes in basis.levels.tolist()]
    axes = tuple(
        spec.SmoothAxis(text, tuple(spline.knots.tolist()), spline.has_null, variables[text].is_date)
        for text, spline in zip(smooth_texts, basis.splines, strict=True)
    )
    effects = coefficients.T.reshape(len(levels), *(spline.size for spline in basis.splines), len(coefficients))
    return spec.TermEffects(level_texts, levels, axes, effects)
