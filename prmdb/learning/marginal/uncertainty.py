"""Standard errors at an optimum, and which parameters are unidentified, at a bound, or very uncertain."""

from typing import NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, FloatArray
from prmdb.learning.marginal.optimizer import Iterate, Optimizer, Optimum
from prmdb.learning.marginal.steps import MIN_EIGENVALUE, compute_inverse_root

# The average information of a spread is within about a tenth of the Hessian if its relative error is below this.
_MAX_ASYMPTOTIC_ERROR = 0.05
# A spread with a larger relative error rests on fewer than about 12 degrees of freedom.
_MAX_KNOWN_ERROR = 0.2
# A parameter is not as good as known if its error adds this fraction to the variance of one variable in twenty.
_MAX_VARIANCE_INCREASE, _AFFECTED_QUANTILE = 0.25, 0.95
# Along an asymptote, each Newton step multiplies a parameter's variance by e. At a maximum it changes little.
_MIN_ASYMPTOTE_GROWTH = 1.5
# A positive parameter whose logarithm has a larger error is not known even to an order of magnitude.
_MAX_LOG_ERROR = 5
# Differences of gradients cannot resolve a smaller eigenvalue of an information matrix with a unit diagonal.
_DIFFERENCE_RESOLUTION = 1e-3


class Uncertainty(NamedTuple):
    """For each parameter, its standard error, which is NaN if it is at a bound or is not identified."""

    standard_errors: FloatArray
    is_at_bound: BoolArray
    is_unidentified: BoolArray
    is_uncertain: BoolArray


def assess_uncertainty(optimizer: Optimizer, optimum: Optimum) -> Uncertainty:
    """Invert the Hessian at `optimum`. Where that is costly and differs little, the average information stands in."""
    coordinates, likelihood, iterate = optimizer.coordinates, optimizer.likelihood, optimum.iterate
    is_at_bound = (optimum.step.active_normals != 0).any(axis=0) & optimum.has_converged
    is_at_bound |= coordinates.is_spread & ~iterate.is_free & (iterate.derivatives.gradient != 0)
    is_free = iterate.is_free & ~is_at_bound
    is_singular = _find_singular(iterate.information, is_free, 10 * MIN_EIGENVALUE, is_free)
    is_unbounded = np.zeros(len(is_free), bool)
    if optimum.previous and iterate.evaluation.log_likelihood < optimum.previous.evaluation.log_likelihood + 0.1:
        growth = _compute_variances(iterate, is_free) / _compute_variances(optimum.previous, is_free)
        is_unbounded = ~is_singular & ~coordinates.is_spread & (growth > _MIN_ASYMPTOTE_GROWTH)
    is_free &= ~is_unbounded
    slopes = np.abs(coordinates.compute_slopes(iterate.evaluation.values))
    errors = slopes * np.sqrt(_compute_variances(iterate, is_free))

    is_inexact = (errors > _MAX_ASYMPTOTIC_ERROR * np.abs(optimum.values)) | (not likelihood.is_regular.all())
    is_selected = (optimizer.is_small | (coordinates.is_spread & is_inexact)) & iterate.evaluation.fit.is_direct
    is_selected |= ~likelihood.is_regular
    is_selected &= is_free & ~is_singular
    information = optimizer.refine_information(iterate, iterate.information, is_selected)
    # Only the Hessian shows a curved ridge, as in the product of a slope and an sd.
    is_singular |= _find_singular(information, is_free & ~is_singular, _DIFFERENCE_RESOLUTION, ~likelihood.is_regular)
    errors = slopes * np.sqrt(_compute_variances(iterate._replace(information=information), is_free))
    is_unbounded = coordinates.is_logarithmic & (errors > _MAX_LOG_ERROR * np.abs(optimum.values))
    is_unidentified = (~is_free | is_singular | is_unbounded) & ~is_at_bound
    errors[is_unidentified | is_at_bound] = np.nan
    is_uncertain = coordinates.is_nonlinear & (errors > _MAX_KNOWN_ERROR * np.abs(optimum.values))
    is_uncertain |= ~coordinates.is_nonlinear & np.isfinite(errors) & _find_influential(optimizer, iterate, information)
    return Uncertainty(errors, is_at_bound, is_unidentified, is_uncertain)


def _compute_variances(iterate: Iterate, is_free: BoolArray) -> FloatArray:
    """Return the variance of each coordinate with the others of `is_free` estimated too, and NaN for the rest."""
    is_free = is_free & iterate.is_free
    return np.where(is_free, (compute_inverse_root(iterate.information, is_free) ** 2).sum(axis=1), np.nan)


def _find_singular(
    information: FloatArray, is_free: BoolArray, min_eigenvalue: float, is_candidate: BoolArray
) -> BoolArray:
    """Return the parameters that take part in a direction without information, together with one of `is_candidate`."""
    scales = np.abs(information.diagonal()[is_free]) ** -0.5
    eigenvalues, eigenvectors = np.linalg.eigh(information[np.ix_(is_free, is_free)] * np.outer(scales, scales))
    is_singular = np.zeros(len(is_free), bool)
    shares = eigenvectors[:, np.abs(eigenvalues) < min_eigenvalue] ** 2
    is_singular[is_free] = shares[:, shares[is_candidate[is_free]].sum(axis=0) > 0.01].sum(axis=1) > 1e-4
    return is_singular


def _find_influential(optimizer: Optimizer, iterate: Iterate, information: FloatArray) -> BoolArray:
    """Return the parameters whose error, with the others known, would visibly widen the posteriors or the forecasts."""
    derivatives, fit = iterate.derivatives, iterate.evaluation.fit
    with np.errstate(all="ignore"):
        sensitivities = derivatives.complete_information / optimizer.likelihood.row_counts
        if len(fit.mode):
            latent_sensitivities = derivatives.mode_slopes**2 / fit.get_variances()[:, None]
            sensitivities = np.maximum(sensitivities, np.quantile(latent_sensitivities, _AFFECTED_QUANTILE, axis=0))
        return sensitivities / information.diagonal() > _MAX_VARIANCE_INCREASE
