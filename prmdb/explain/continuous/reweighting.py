"""Importance sampling of leave-one-out posteriors: each draw is weighted by 1 over the observation's likelihood."""

import numpy as np
lazy from scipy import special

from prmdb.arrays import BoolArray, FloatArray, IntArray, concat_ints, find_reachable
from prmdb.engines.continuous.mixed_posterior import MixedPosterior
from prmdb.engines.continuous.posterior import ContinuousPosterior
from prmdb.engines.gaussian.accumulator import estimate_pareto_shapes
from prmdb.engines.intervals import REPLICATE_COUNT
from prmdb.ground.continuous.conditionals import Conditional
from prmdb.ground.continuous.density import build_density
from prmdb.ground.continuous.forward import Draws
from prmdb.ground.continuous.sampling import ForwardSampler

_BATCH_VALUES, _MAX_BATCH_SIZE = 2**22, 1024
# Weights have a finite variance if their Pareto shape is below 0.5. The estimate of the shape tends to be low.
_MAX_WEIGHT_SHAPE = 0.35
_MAX_LOG_WEIGHT = 100


def find_reweightable(posterior: ContinuousPosterior, targets: IntArray) -> BoolArray:
    """Return the mask of the observations whose retraction only removes their factor from `posterior`.

    The factor must be smooth, since no weight can restore a region that it excludes, and neither `targets` nor other
    evidence may depend on the observed variable.
    """
    relevant, network = posterior.relevant, posterior.network
    if isinstance(posterior, MixedPosterior) or posterior.objective.has_steps:
        return np.zeros_like(relevant.is_likelihood)
    parents, children = network.collect_edges()
    is_needed = ~np.isnan(network.observed)
    is_needed[targets] = True
    is_reweightable = relevant.is_likelihood.copy()
    is_reweightable[concat_ints(targets, parents[find_reachable(children, parents, is_needed)[children]])] = False
    # After arc reversal, a truncated normal depends on the probit that is its child in the model.
    rules = [rule for component in relevant.components for rule in component if isinstance(rule, Conditional)]
    if any(rule.family == "truncated_normal" for rule in rules):
        is_reweightable[concat_ints(*(rule.variables for rule in rules if rule.family == "probit"))] = False
    return is_reweightable


class LikelihoodSampler:
    """Draws batches from `posterior`, with the values of `read_variables` and the likelihoods of observations."""

    def __init__(self, posterior: ContinuousPosterior, read_variables: IntArray) -> None:
        self._posterior = posterior
        self._sampler = ForwardSampler(posterior.relevant, posterior.coordinates, read_variables)
        row_variables = concat_ints(*build_density(posterior.relevant, posterior.coordinates).group_variables)
        self._row_indices = np.zeros(len(posterior.network.observed), np.int64)
        self._row_indices[row_variables] = np.arange(len(row_variables))
        chain_count = REPLICATE_COUNT if posterior.is_gaussian else posterior.sampler.chain_count
        batch_size = min(_BATCH_VALUES // (len(row_variables) + self._sampler.slot_count), _MAX_BATCH_SIZE)
        self._replicates = np.arange(max(batch_size // chain_count, 1) * chain_count) % chain_count % REPLICATE_COUNT

    def draw_batch(self, observed_variables: IntArray) -> tuple[Draws, FloatArray, IntArray]:
        """Return draws in which the events hold, the log likelihoods of `observed_variables`, and the replicates."""
        posterior, replicates = self._posterior, self._replicates
        points = posterior.draw_coordinates(len(replicates))
        draws = self._sampler.draw(points, posterior.rng)
        with np.errstate(all="ignore"):
            rows = np.concatenate([values for _, (values,) in posterior.objective.iter_rows("value", points)])
        log_likelihoods = rows[self._row_indices[observed_variables]]
        if (weights := self._sampler.compute_weights(draws, posterior.rng)) is None:
            return draws, log_likelihoods, replicates
        is_accepted = posterior.rng.random(len(weights)) < weights
        return (
            draws._replace(matrix=draws.matrix[:, is_accepted]),
            log_likelihoods[:, is_accepted],
            replicates[is_accepted],
        )


def compute_relative_weights(log_likelihoods: FloatArray, references: FloatArray) -> FloatArray:
    """Return the weights that retract each row's observation. A draw with that row's `references` has the weight 1."""
    return np.exp(np.minimum(references[:, None] - log_likelihoods, _MAX_LOG_WEIGHT))


def has_finite_variance(weights: FloatArray) -> BoolArray:
    """Return whether the tail of each row of `weights` is light enough for the errors of its estimates to hold."""
    return estimate_pareto_shapes(np.sort(weights, axis=1), int(weights.shape[1] ** 0.5)) < _MAX_WEIGHT_SHAPE


def estimate_deltas(weights: FloatArray, features: FloatArray, replicates: IntArray) -> tuple[FloatArray, FloatArray]:
    """Return how each row of the normalized `weights` changes the mean of each row of `features`, and the errors."""
    features = features - features.mean(axis=1, keepdims=True)
    deltas = weights @ features.T
    residuals = np.array(
        [
            (weights[:, mask] - 1 / len(mask)) @ features[:, mask].T - deltas * weights[:, mask].sum(axis=1)[:, None]
            for mask in replicates == np.unique(replicates)[:, None]
        ]
    )
    count = len(residuals)
    return deltas, special.stdtrit(count - 1, 0.975) * np.sqrt((residuals**2).sum(axis=0) * count / (count - 1))
