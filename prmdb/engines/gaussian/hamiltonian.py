"""One transition of split Hamiltonian Monte Carlo, for many chains at once.

The log density is a reference Gaussian plus a remainder. The Gaussian's precision is the mass matrix, so its motion is
an exact rotation, and only the remainder is integrated numerically. An array has a column for each chain.
"""

from typing import NamedTuple, Protocol

import numpy as np

from prmdb.arrays import BoolArray, FloatArray
from prmdb.engines.gaussian.analysis import Factor
from prmdb.engines.gaussian.objective import Objective

_DIVERGENT_ENERGY = 25
_MAX_GRADIENT = 1e60


class Reference(Protocol):
    """A Gaussian for each chain, with mean `center`."""

    center: FloatArray

    def draw_deviations(self, count: int, rng: np.random.Generator) -> FloatArray: ...

    def multiply(self, vectors: FloatArray) -> FloatArray: ...

    def solve(self, vectors: FloatArray) -> FloatArray: ...


class SharedReference:
    """The same Gaussian for every chain."""

    def __init__(self, objective: Objective, center: FloatArray, factor: Factor) -> None:
        self.center, self.factor = center[:, None], factor
        self._precision = objective.analysis.assembler.pattern.build_matrix(factor.values)

    def draw_deviations(self, count: int, rng: np.random.Generator) -> FloatArray:
        return self.factor.draw(count, rng)

    def multiply(self, vectors: FloatArray) -> FloatArray:
        return self._precision @ vectors

    def solve(self, vectors: FloatArray) -> FloatArray:
        return self.factor.fast_copy.solve(vectors)


class ChainState(NamedTuple):
    """The `points`, the log density of each component there, and the acceleration that the remainder causes."""

    points: FloatArray
    values: FloatArray
    accelerations: FloatArray


class Transition(NamedTuple):
    """The outcome of a trajectory. Its last four arrays have a row for each component.

    Attributes:
        velocities: The initial velocities, which are independent deviations of the reference.
        is_outside: Whether a stable trajectory ended outside the support.
        is_divergent: Whether the numerical integration was unstable.
    """

    state: ChainState
    proposals: FloatArray
    velocities: FloatArray
    acceptance_probabilities: FloatArray
    is_accepted: BoolArray
    is_outside: BoolArray
    is_divergent: BoolArray


def build_state(objective: Objective, reference: Reference, points: FloatArray) -> ChainState:
    values = objective.compute_component_values(points)
    return ChainState(points, values, _compute_accelerations(objective, reference, points))


def _compute_accelerations(objective: Objective, reference: Reference, points: FloatArray) -> FloatArray:
    gradients = objective.compute_gradients(points)
    # A dense block of the factor would spread a NaN to other components.
    gradients[~(np.abs(gradients) < _MAX_GRADIENT)] = 0
    return reference.solve(gradients) + (points - reference.center)


def run_transition(
    objective: Objective,
    reference: Reference,
    state: ChainState,
    angles: FloatArray,
    step_count: int,
    rng: np.random.Generator,
    is_joint: bool = False,
) -> Transition:
    """Rotate each component of each chain by its entry of `angles`, in `step_count` steps, and accept or reject it.

    If `is_joint`, the components of a chain are accepted or rejected together.
    """
    labels = objective.components.labels if len(angles) > 1 else slice(None)
    step_angles = angles / step_count
    # With the tangent in place of the half angle, a constant force is integrated exactly.
    cosines, sines, kicks = np.cos(step_angles)[labels], np.sin(step_angles)[labels], np.tan(step_angles / 2)[labels]
    initial_velocities = velocities = reference.draw_deviations(angles.shape[1], rng)
    deviations, accelerations = state.points - reference.center, state.accelerations
    with np.errstate(all="ignore"):
        for _ in range(step_count):
            velocities = velocities + kicks * accelerations
            deviations, velocities = (
                cosines * deviations + sines * velocities,
                cosines * velocities - sines * deviations,
            )
            points = reference.center + deviations
            accelerations = _compute_accelerations(objective, reference, points)
            velocities += kicks * accelerations
        values = objective.compute_component_values(points)
        initial_energies, final_energies = (
            objective.components.sum_latents(vectors * reference.multiply(vectors)) / 2
            for vectors in (initial_velocities, velocities)
        )
        is_inside = np.isfinite(values)
        log_ratios = np.where(is_inside, values - state.values + initial_energies - final_energies, -np.inf)
        if is_joint:
            log_ratios[:] = log_ratios.sum(axis=0)
        probabilities = np.nan_to_num(np.exp(np.minimum(log_ratios, 0)))
    is_divergent = ~(final_energies < 4 * initial_energies + 20 * _DIVERGENT_ENERGY)
    if not objective.has_steps:
        is_divergent |= is_inside & (log_ratios < -_DIVERGENT_ENERGY)
    is_accepted = rng.random(values.shape[1] if is_joint else values.shape) < probabilities
    is_divergent &= ~is_accepted
    new_state = ChainState(
        np.where(is_accepted[labels], points, state.points),
        np.where(is_accepted, values, state.values),
        np.where(is_accepted[labels], accelerations, state.accelerations),
    )
    return Transition(
        new_state, points, initial_velocities, probabilities, is_accepted, ~is_inside & ~is_divergent, is_divergent
    )
