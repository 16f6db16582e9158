"""The posterior of the reals that a query needs: its log density, the Gaussian at its mode, and draws from it."""

from functools import cached_property

import numpy as np

from prmdb.arrays import FloatArray, IntArray
from prmdb.engines.gaussian.laplace import LaplaceFit, fit_gaussian, fit_laplace
from prmdb.engines.gaussian.objective import Objective
from prmdb.engines.gaussian.sampler import HamiltonianSampler
from prmdb.engines.settings import EngineSettings
from prmdb.ground.continuous.conditioning import condition_network
from prmdb.ground.continuous.coordinates import Coordinates, build_coordinates
from prmdb.ground.continuous.density import build_density
from prmdb.ground.continuous.network import ContinuousNetwork
from prmdb.ground.continuous.relevance import RelevantNetwork, select_relevant
from prmdb.ground.continuous.sampling import compute_prior_center


def compute_warm_start(relevant: RelevantNetwork, coordinates: Coordinates, modes: FloatArray | None) -> FloatArray:
    """Return the point with the variables' `modes` where they are given, and otherwise their priors' centers."""
    centers = compute_prior_center(relevant, coordinates)
    return centers if modes is None else np.where(np.isnan(known := modes[coordinates.latents]), centers, known)


class ContinuousPosterior:
    """The posterior of the part of `network` that can affect `targets`. Construction runs no numerics.

    Args:
        use_laplace: Take the Gaussian at the mode for the posterior.
        modes: For a warm start, each variable's coordinate at the mode of a similar posterior, or NaN.

    Raises:
        UnsupportedModelError: The evidence has no density over reals alone.
    """

    _allow_discrete = False

    def __init__(
        self,
        network: ContinuousNetwork,
        targets: IntArray,
        settings: EngineSettings,
        *,
        use_all_evidence: bool = False,
        use_laplace: bool = False,
        modes: FloatArray | None = None,
    ) -> None:
        self.targets, self.settings, self.use_laplace, self._modes = targets, settings, use_laplace, modes
        self.relevant = select_relevant(
            condition_network(network), targets, use_all_evidence=use_all_evidence, allow_discrete=self._allow_discrete
        )
        self.network = self.relevant.conditioned.network
        self.coordinates = build_coordinates(self.relevant)
        self.objective = self._build_objective()
        self.has_events = bool(self.relevant.is_event.any())
        self.rng = np.random.default_rng(settings.seed)

    def _build_objective(self) -> Objective:
        return Objective(build_density(self.relevant, self.coordinates).density)

    @property
    def is_gaussian(self) -> bool:
        """Whether, events aside, `fit` is the posterior of the coordinates or is taken for it."""
        return self.use_laplace or self.objective.is_quadratic

    @cached_property
    def _start(self) -> FloatArray | None:
        if self.objective.is_quadratic:
            return None
        return compute_warm_start(self.relevant, self.coordinates, self._modes)

    @cached_property
    def fit(self) -> LaplaceFit:
        return fit_gaussian(self.objective) if self.objective.is_quadratic else fit_laplace(self.objective, self._start)

    @cached_property
    def sampler(self) -> HamiltonianSampler:
        return HamiltonianSampler(self.objective, self.fit if self.objective.is_quadratic else self._start, self.rng)

    def get_warm_start(self) -> FloatArray | None:
        """Return the best point that is already computed, for a similar posterior over the same coordinates."""
        if "fit" in vars(self):
            return self.fit.mode
        return self.sampler.mode if "sampler" in vars(self) and self.sampler.is_tracking else self._start

    def draw_coordinates(self, count: int) -> FloatArray:
        """Return `count` columns of nearly independent draws, which ignore the events."""
        if not self.objective.latent_count:
            return np.zeros((0, count))
        return self.fit.draw(count, self.rng) if self.is_gaussian else self.sampler.draw(count)

    def compute_log_evidence(self) -> float | None:
        """Return the log density of the relevant evidence, or None unless it has a closed form."""
        if self.has_events or not self.objective.is_quadratic or not self.fit.is_direct:
            return None
        return self.fit.log_evidence + self.coordinates.log_jacobian
