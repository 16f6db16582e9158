"""Walk-forward forecasts of a linear normal model, by conditioning one joint Gaussian on each fold's new rows.

It is the Kalman filter for any structure of references. The result equals that of a fit to each fold's training rows.
"""

import copy
from typing import Any, NamedTuple, cast

import numpy as np
lazy from scipy.linalg import solve_triangular

from prmdb.arrays import BoolArray, FloatArray, IntArray, split_batches
from prmdb.density.model import LogDensity
from prmdb.engines.continuous.posterior import ContinuousPosterior
from prmdb.engines.gaussian.objective import Objective
from prmdb.ground.continuous.conditionals import select_rules
from prmdb.ground.continuous.sampling import ForwardSampler

_BATCH_VALUES = 2**22


class DenseGaussian(NamedTuple):
    """A Gaussian over a few coordinates, with the part of the interface of `LaplaceFit` that forecasts use."""

    mode: FloatArray
    covariance: FloatArray

    def get_linear_variances(self, matrix: Any) -> FloatArray:
        dense = matrix.toarray()
        return np.maximum(((dense @ self.covariance) * dense).sum(axis=1), 0)

    def draw(self, count: int, rng: np.random.Generator) -> FloatArray:
        # The covariance is singular in a coordinate that has been observed.
        draws = rng.multivariate_normal(self.mode, self.covariance, count, check_valid="ignore", method="eigh")
        return draws.T


class SequentialPosterior:
    """The Gaussian `posterior` over the coordinates that its targets read, as more of those targets are observed."""

    def __init__(self, posterior: ContinuousPosterior) -> None:
        relevant, coordinates, fit = posterior.relevant, posterior.coordinates, posterior.fit
        indices = ForwardSampler(relevant, coordinates, posterior.targets).coordinate_indices
        self._mean, self._covariance = fit.mode[indices], np.empty((len(indices),) * 2)
        for start, stop in split_batches(np.full(len(indices), len(fit.mode)), _BATCH_VALUES):
            unit_vectors = np.zeros((len(fit.mode), stop - start))
            unit_vectors[indices[start:stop], np.arange(stop - start)] = 1
            self._covariance[:, start:stop] = fit.solve(unit_vectors)[indices]
        self._coordinates = coordinates._replace(
            matrix=coordinates.matrix[:, indices], latents=coordinates.latents[indices]
        )
        # The rules of the training rows would only slow down each fold's selection of its own.
        is_needed = relevant.conditioned.is_unknown & ~(relevant.is_latent | relevant.is_affine)
        is_needed[posterior.targets] = True
        components = tuple(select_rules(component, is_needed) for component in relevant.components)
        self._posterior, self._relevant = posterior, relevant._replace(components=components)

    def observe_variables(self, variables: IntArray, values: FloatArray) -> None:
        """Condition on the `values` of `variables`, which are targets that `find_observable_variables` accepts."""
        matrix, offsets = self._coordinates.select_forms(variables)
        cross_covariance = matrix @ self._covariance
        root = np.linalg.cholesky(matrix @ cross_covariance.T)
        gains = solve_triangular(root, cross_covariance, lower=True)
        self._mean += gains.T @ solve_triangular(root, values - offsets - matrix @ self._mean, lower=True)
        self._covariance -= gains.T @ gains

    def get_posterior(self, targets: IntArray) -> ContinuousPosterior:
        """Return the current posterior of `targets`, over only the coordinates that they read."""
        indices = ForwardSampler(self._relevant, self._coordinates, targets).coordinate_indices
        gaussian = DenseGaussian(self._mean[indices], self._covariance[np.ix_(indices, indices)])
        coordinates = self._coordinates._replace(
            matrix=self._coordinates.matrix[:, indices], latents=self._coordinates.latents[indices]
        )
        posterior = copy.copy(self._posterior)
        posterior.targets, posterior.relevant, posterior.coordinates = targets, self._relevant, coordinates
        # Its factors are not needed, since `gaussian` replaces their fit.
        posterior.objective, posterior.fit = Objective(LogDensity(len(indices), ())), cast("Any", gaussian)
        return posterior


def find_observable_variables(posterior: ContinuousPosterior) -> BoolArray:
    """Return the variables whose observation would be linear evidence: normal coordinates with a frequency of 1."""
    is_observable = np.zeros_like(posterior.relevant.is_latent)
    is_observable[posterior.coordinates.latents] = posterior.objective.is_quadratic and not posterior.has_events
    for block in posterior.network.blocks.values():
        is_observable[block.variable_slice] &= block.weights is None or block.weights == 1
    return is_observable & ~posterior.relevant.is_log_scaled
