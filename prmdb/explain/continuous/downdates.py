"""Exact leave-one-out posteriors of a linear normal model, by a rank-one downdate for each observation.

Let Q be the joint precision of the latents x and the observations y. Given all the others, y[i] has the precision
Q[i, i] - Q[i, x] Q[x, x]^-1 Q[x, i]. Every posterior mean is linear in y[i], so retracting it adds its predictive
distribution, times that slope, to each linear form. This holds for an observation that has children too.
"""

from typing import Any

import numpy as np

from prmdb.arrays import FloatArray, IntArray, concat_ints
from prmdb.engines.continuous.posterior import ContinuousPosterior
from prmdb.engines.gaussian.laplace import fit_gaussian
from prmdb.engines.settings import EngineSettings
from prmdb.ground.continuous.conditionals import Conditional, select_rules
from prmdb.ground.continuous.conditioning import condition_network
from prmdb.ground.continuous.network import ContinuousNetwork, UnsupportedModelError

# A predictive precision below this fraction of the conditional one has lost its digits to cancellation.
_MIN_PRECISION_RATIO = 1e-9


class GaussianDowndates:
    """The retraction of each of `variables`, whose observations are `values`.

    Args:
        joint: A quadratic posterior in which `variables` are coordinates. Its fit becomes that given `values`.

    Attributes:
        shifts, variances: Each predictive mean less the observed value, and each predictive variance.
        is_accurate: Whether each downdate is numerically reliable.
    """

    def __init__(self, joint: ContinuousPosterior, variables: IntArray, values: FloatArray) -> None:
        self.joint, self.variables, objective = joint, variables, joint.objective
        self._indices = np.searchsorted(joint.coordinates.latents, variables)
        self._is_free, start = np.ones(objective.latent_count, bool), np.zeros(objective.latent_count)
        self._is_free[self._indices], start[self._indices] = False, values
        joint.fit = fit_gaussian(objective, start, ~self._is_free)
        mode = joint.fit.mode[:, None]
        entries = objective.compute_precisions(mode)[:, 0]
        self._couplings = objective.analysis.assembler.pattern.build_matrix(entries)[self._indices]
        self._couplings.data *= self._is_free[self._couplings.indices]
        self._couplings.eliminate_zeros()
        diagonal = entries[self._indices]
        precisions = diagonal - joint.fit.get_linear_variances(self._couplings)
        self.is_accurate = precisions > _MIN_PRECISION_RATIO * diagonal
        self.variances = 1 / np.where(self.is_accurate, precisions, diagonal)
        self.shifts = objective.compute_gradients(mode)[self._indices, 0] * self.variances

    def update_moments(
        self, matrix: Any, means: FloatArray, _: FloatArray, update_ids: IntArray, rows: IntArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the mean and the variance of each of `rows` of `matrix`, without the observation in `update_ids`."""
        forms = matrix.T.toarray()
        free_forms = forms * self._is_free[:, None]
        gains = self.joint.fit.solve(free_forms)
        slopes = (forms[self._indices] - self._couplings @ gains)[update_ids, rows]
        variances = (free_forms * gains).sum(axis=0)[rows] + slopes**2 * self.variances[update_ids]
        return means[rows] + slopes * self.shifts[update_ids], variances


def build_downdates(
    network: ContinuousNetwork, variables: IntArray, targets: IntArray, settings: EngineSettings
) -> GaussianDowndates | None:
    """Return the downdates of those of the observed `variables` that have one, with `targets` in their posterior."""
    is_normal = np.zeros(len(network.observed), bool)
    is_normal[variables] = True
    rules = select_rules(condition_network(network).get_rules(), is_normal)
    is_normal[:] = False
    for rule in rules:
        if isinstance(rule, Conditional) and rule.family == "normal" and rule.block.weights is None:
            is_normal[rule.variables] = True
    normals = np.flatnonzero(is_normal)
    leaves = np.setdiff1d(normals, network.collect_edges()[0])
    # An observation that a child reads nonlinearly makes the joint density non-Gaussian, but a leaf cannot.
    for retracted in (normals, leaves) if len(leaves) < len(normals) else (normals,):
        while len(retracted):
            try:
                joint = ContinuousPosterior(
                    network.replace_observations(retracted, np.nan), concat_ints(targets, retracted), settings
                )
            except UnsupportedModelError:
                break
            if joint.has_events or not joint.objective.is_quadratic:
                break
            # An equation may have eliminated some of the coordinates.
            if (is_coordinate := np.isin(retracted, joint.coordinates.latents)).all():
                if joint.objective.analysis.symbolic is None:
                    return None
                return GaussianDowndates(joint, retracted, network.observed[retracted])
            retracted = retracted[is_coordinate]
    return None
