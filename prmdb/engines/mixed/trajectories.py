"""The update of the reals given the discrete latents, by Hamiltonian Monte Carlo."""

import math

import numpy as np

from prmdb.arrays import FloatArray
from prmdb.engines.gaussian.hamiltonian import Reference, build_state, run_transition
from prmdb.engines.gaussian.objective import Objective

_QUARTER_TURN, _MAX_STEPS = math.pi / 2, 24
_TARGET_REJECTION_RATE = 0.15
# The warm-up accepts any proposal that increases the log density by more than this.
_MIN_FORCED_INCREASE = 20


class TrajectoryKernel:
    """Runs trajectories of at most a quarter turn, with a step size for each of `component_count` components."""

    def __init__(self, component_count: int) -> None:
        self._step_angles = np.full((component_count, 1), _QUARTER_TURN / 3)

    @np.errstate(all="ignore")
    def apply(
        self, objective: Objective, reference: Reference, reals: FloatArray, gain: float, rng: np.random.Generator
    ) -> FloatArray:
        """Return the next `reals`, and adapt the step sizes with `gain`, which is 0 after the warm-up."""
        step_count = min(math.ceil(_QUARTER_TURN / np.quantile(self._step_angles, 0.05)), _MAX_STEPS)
        # An occasional short trajectory frees a chain from a region of high curvature.
        count = reals.shape[1]
        scales = np.where(rng.random(count) < 0.15, 10 ** rng.uniform(-2, 0, count), rng.uniform(0.8, 1.1, count))
        angles = np.minimum(self._step_angles * step_count, _QUARTER_TURN) * scales
        state = build_state(objective, reference, reals)
        transition = run_transition(objective, reference, state, angles, step_count, rng)
        rates = np.maximum(1 - transition.acceptance_probabilities.mean(axis=1, keepdims=True), 1e-9)
        self._step_angles *= np.clip(_TARGET_REJECTION_RATE / rates, 0.2, 2) ** (gain / 2)
        self._step_angles = self._step_angles.clip(1e-3, _QUARTER_TURN)
        if not gain:
            return transition.state.points
        # From far out in the tails of many reals, the integration error rejects even a much better point.
        increases = objective.compute_component_values(transition.proposals) - transition.state.values
        is_better = np.isfinite(increases) & (increases > _MIN_FORCED_INCREASE)
        return np.where(is_better[objective.components.labels], transition.proposals, transition.state.points)
