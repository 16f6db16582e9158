"""Exact low-rank updates of a Gaussian posterior, for many sets of observations at once."""

from typing import Any, NamedTuple, Protocol

import numpy as np
lazy from scipy.sparse import csr_array, diags_array

from prmdb.arrays import BoolArray, FloatArray, IntArray
from prmdb.engines.continuous.posterior import ContinuousPosterior
from prmdb.engines.gaussian.accuracy import MIN_DECIMAL_CONDITION
from prmdb.engines.gaussian.decimal_factor import DecimalFactor
from prmdb.engines.gaussian.deflated_factor import DeflatedFactor
from prmdb.engines.gaussian.laplace import LaplaceFit
from prmdb.ground.continuous.conditionals import Conditional
from prmdb.ground.continuous.linear_rules import has_linear_location, linearize_expression

# A set of observations is redundant or contradictory if its correlation matrix has a smaller eigenvalue.
_MIN_EIGENVALUE = 1e-6
# A variance that an update reduces below this fraction is 0.
_ROUNDING_TOLERANCE = 1e-12


class LinearObservations(NamedTuple):
    """Observations that `matrix @ x`, plus normal noise, is `values`. A negated noise variance retracts one."""

    matrix: Any
    values: FloatArray
    noise_variances: FloatArray

    def select_rows(self, rows: IntArray) -> LinearObservations:
        return LinearObservations(self.matrix[rows], self.values[rows], self.noise_variances[rows])


class ObservationForms:
    """The linear form and the noise of each affine unknown of `posterior`, and of each linear normal observation."""

    def __init__(self, posterior: ContinuousPosterior) -> None:
        relevant, coordinates = posterior.relevant, posterior.coordinates
        self.is_linear, self._noise_variances = relevant.is_affine.copy(), np.zeros(len(relevant.is_affine))
        self._matrix = diags_array(relevant.is_affine * 1.0) @ coordinates.matrix
        self._offsets = coordinates.offsets.copy()
        for rule in relevant.get_rules(relevant.is_likelihood):
            if isinstance(rule, Conditional) and has_linear_location(rule, "normal") and rule.block.weights is None:
                rule = rule.select_rows(np.flatnonzero(self._are_parents_affine(rule)))
                location, sd = rule.cases[0].arguments
                matrix, self._offsets[rule.variables] = coordinates.compose_forms(linearize_expression(rule, location))
                self._matrix += (
                    csr_array(
                        (np.ones(len(rule.variables)), (rule.variables, np.arange(len(rule.variables)))),
                        shape=(len(self._offsets), len(rule.variables)),
                    )
                    @ matrix
                )
                self._noise_variances[rule.variables] = rule.evaluate_row_values([sd], {})[0] ** 2
                self.is_linear[rule.variables] = True

    def _are_parents_affine(self, rule: Conditional) -> BoolArray:
        return np.all([np.ones(len(rule.variables), bool), *(self.is_linear[ids] for ids in rule.parents)], axis=0)

    def build_observations(self, variables: IntArray, values: FloatArray, signs: IntArray) -> LinearObservations:
        """Return the observations of `variables` as `values`. One whose sign is -1 is retracted."""
        return LinearObservations(
            self._matrix.tocsr()[variables], values - self._offsets[variables], signs * self._noise_variances[variables]
        )


class LowRankUpdates:
    """The posteriors after each of several equally long runs of `observations` is added to `fit`.

    Attributes:
        is_valid: Whether the observations of each update are independent and noisy enough for it to be accurate.
    """

    def __init__(self, fit: LaplaceFit, observations: LinearObservations, update_count: int) -> None:
        matrix, values, noise_variances = observations
        self._gains = fit.solve(matrix.T.toarray())
        self._indices = indices = np.arange(len(values)).reshape(update_count, -1)
        covariances = (matrix @ self._gains)[indices[:, :, None], indices[:, None, :]]
        identity, noises = np.eye(indices.shape[1]), noise_variances[indices]
        scales = np.sqrt(abs(np.einsum("sii->si", covariances)) + abs(noises)).clip(1e-150)
        products = scales[:, :, None] * scales[:, None, :]
        correlations = (covariances + noises[:, :, None] * identity) / products
        self.is_valid = abs(np.linalg.eigvalsh(correlations)).min(axis=1) > _MIN_EIGENVALUE
        # An update subtracts variances, so it cancels if the noise or a link is far tighter than the prior.
        self.is_valid &= ((noises == 0) | (scales**2 < MIN_DECIMAL_CONDITION * abs(noises))).all(axis=1)
        self.is_valid &= not isinstance(fit.factor, DecimalFactor | DeflatedFactor)
        self._precisions = np.linalg.inv(np.where(self.is_valid[:, None, None], correlations, identity)) / products
        self._precisions[~self.is_valid] = 0
        self._weights = np.einsum("sij,sj->si", self._precisions, (values - matrix @ fit.mode)[indices])

    def update_moments(
        self, matrix: Any, means: FloatArray, variances: FloatArray, update_ids: IntArray, rows: IntArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the mean and the variance of each of `rows` of `matrix`, after the update beside it in `update_ids`.

        `means` and `variances` are those of every row before any update.
        """
        covariances = (matrix @ self._gains)[rows[:, None], self._indices[update_ids]]
        products = (
            covariances @ self._precisions[0]
            if len(self._indices) == 1
            else np.einsum("pij,pj->pi", self._precisions[update_ids], covariances)
        )
        new_variances = variances[rows] - (products * covariances).sum(axis=1)
        new_means = means[rows] + (covariances * self._weights[update_ids]).sum(axis=1)
        is_known = new_variances <= _ROUNDING_TOLERANCE * variances[rows]
        # An observed value that equals a threshold must not fall on either side of it.
        is_zero = is_known & (abs(new_means) <= 1e3 * _ROUNDING_TOLERANCE * np.sqrt(variances[rows]))
        return np.where(is_zero, 0, new_means), np.where(is_known, 0, new_variances)


class MomentUpdates(Protocol):
    """Several variants of one Gaussian posterior."""

    def update_moments(
        self, matrix: Any, means: FloatArray, variances: FloatArray, update_ids: IntArray, rows: IntArray, /
    ) -> tuple[FloatArray, FloatArray]:
        """See `LowRankUpdates.update_moments`."""


class UpdatedRows(NamedTuple):
    """Some `rows` of a closed form, each under the one of `updates` that is beside it in `update_ids`."""

    updates: MomentUpdates
    update_ids: IntArray
    rows: IntArray
