"""Walk-forward forecasts from one log density, in which a fold gives its hidden observations the weight 0.

The folds share the derivatives, the Hessian's pattern and the elimination order. Each posterior equals that of a fit to
the fold's training rows, since a latent with no evidence below it integrates to 1.
"""

import copy
from functools import cached_property

import numpy as np

from prmdb.arrays import FloatArray, IntArray, find_reachable
from prmdb.engines.continuous.posterior import ContinuousPosterior
from prmdb.engines.gaussian.laplace import fit_laplace
from prmdb.engines.gaussian.objective import Objective
from prmdb.engines.gaussian.sampler import HamiltonianSampler
from prmdb.engines.settings import EngineSettings
from prmdb.ground.continuous.conditionals import collect_edges, select_rules
from prmdb.ground.continuous.conditioning import condition_network
from prmdb.ground.continuous.coordinates import build_coordinates
from prmdb.ground.continuous.density import build_density
from prmdb.ground.continuous.network import ContinuousNetwork, UnsupportedModelError
from prmdb.ground.continuous.relevance import RelevantNetwork, select_relevant

# The mode is found to a thousandth of a standard deviation, far below the error of the approximation.
_MAX_DECREMENT = 1e-6


class NotReweightableError(Exception):
    """The later observations do more than add factors to the log density."""


class ReweightedPosterior(ContinuousPosterior):
    """The posterior of the `targets` of several folds, from the first's `network` to the last's `last_network`.

    Raises:
        NotReweightableError: If the folds cannot share a density.
    """

    def __init__(
        self,
        network: ContinuousNetwork,
        last_network: ContinuousNetwork,
        targets: IntArray,
        settings: EngineSettings,
        *,
        use_laplace: bool,
        modes: FloatArray | None,
    ) -> None:
        self._last_network = last_network
        self._is_revealed = np.isnan(network.observed) & ~np.isnan(last_network.observed)
        variables = np.union1d(targets, np.flatnonzero(self._is_revealed))
        try:
            super().__init__(network, variables, settings, use_laplace=use_laplace, modes=modes)
        except UnsupportedModelError as error:
            raise NotReweightableError from error
        # The rules of the training rows would only slow down each fold's selection of its own.
        relevant = self.relevant
        is_needed = relevant.conditioned.is_unknown & ~(relevant.is_latent | relevant.is_affine)
        is_needed[targets] = True
        self._fold_relevant = relevant._replace(
            components=tuple(select_rules(component, is_needed) for component in relevant.components)
        )
        self._edges = collect_edges(self._fold_relevant.get_rules(is_needed))
        self._previous: ContinuousPosterior | None = None
        self._previous_sampler: HamiltonianSampler | None = None

    def _build_objective(self) -> Objective:
        first, latents = self.relevant, self.coordinates.latents
        if _has_conditions(first) or (self._is_revealed & (first.is_latent | first.has_evidence_below)).any():
            raise NotReweightableError
        last = select_relevant(condition_network(self._last_network), latents, use_all_evidence=False)
        if _has_conditions(last) or not np.array_equal(last.is_latent, first.is_latent):
            raise NotReweightableError
        # A factor must not read a later observation, which the earlier folds would then see.
        is_later = first.conditioned.is_unknown & ~last.conditioned.is_unknown
        parents, children = collect_edges(first.get_rules(first.conditioned.is_unknown))
        is_below = np.zeros_like(is_later)
        is_below[children[is_later[parents]]] = True
        is_below = find_reachable(parents, children, is_below)
        if (is_below & (last.is_likelihood | last.is_latent)).any():
            raise NotReweightableError
        density, self._group_variables = build_density(last, build_coordinates(last))
        groups = list(density.groups)
        self._weights: dict[int, FloatArray] = {}
        for index, (group, variables) in enumerate(zip(density.groups, self._group_variables, strict=True)):
            if self._is_revealed[variables].any():
                self._weights[index] = np.ones(group.row_count) if group.weights is None else group.weights
                groups[index] = group._replace(weights=self._weights[index])
        objective = Objective(density._replace(groups=tuple(groups)))
        # A Gaussian that only the later folds' factors change would lose its exact answers.
        has_same_form = objective.is_quadratic or any(
            not function.is_quadratic and not self._is_revealed[variables].all()
            for function, variables in zip(objective.functions, self._group_variables, strict=True)
        )
        if objective.has_steps or not has_same_form:
            raise NotReweightableError
        return objective

    def get_posterior(self, targets: IntArray, hidden_variables: IntArray) -> ContinuousPosterior | None:
        """Return the posterior of `targets` without `hidden_variables`, or None if they read a revealed observation."""
        is_read, is_hidden = np.zeros((2, len(self._is_revealed)), bool)
        is_read[targets] = is_hidden[hidden_variables] = True
        if (find_reachable(*self._edges[::-1], is_read) & self._is_revealed & ~is_hidden).any():
            return None
        posterior = copy.copy(self)
        posterior.targets, posterior.relevant, posterior._previous = targets, self._fold_relevant, None
        posterior.objective = self.objective.with_weights(
            {index: weights * ~is_hidden[self._group_variables[index]] for index, weights in self._weights.items()}
        )
        posterior._start = self._previous.get_warm_start() if self._previous else self._start
        if self.use_laplace and not self.objective.is_quadratic:
            posterior.fit = fit_laplace(posterior.objective, posterior._start, _MAX_DECREMENT)
        elif self._previous and not self.objective.is_quadratic:
            # Reading the cached property would create the sampler of a fold that needed none.
            sampler = vars(self._previous).get("sampler")
            posterior._previous_sampler = sampler if sampler and sampler.is_tracking else None
        self._previous = posterior
        return posterior

    @cached_property
    def sampler(self) -> HamiltonianSampler:
        previous, self._previous_sampler = self._previous_sampler, None
        return previous.create_successor(self.objective, self.rng) if previous else super().sampler


def _has_conditions(relevant: RelevantNetwork) -> bool:
    return bool((relevant.is_event | relevant.is_constraint).any())
