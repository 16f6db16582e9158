"""The reference Gaussians of the chains, and the Metropolis moves that alternate with their trajectories."""

from collections.abc import Sequence

import numpy as np

from prmdb.arrays import BoolArray, FloatArray
from prmdb.engines.gaussian.analysis import Factor
from prmdb.engines.gaussian.cholesky import CholeskyFactor
from prmdb.engines.gaussian.hamiltonian import ChainState, SharedReference, build_state
from prmdb.engines.gaussian.modes import Modes, jump_between_modes
from prmdb.engines.gaussian.newton import factorize_precision
from prmdb.engines.gaussian.objective import Objective
from prmdb.engines.gaussian.symbolic import SymbolicFactor, SymmetricPattern

_PROPOSAL_DEGREES_OF_FREEDOM = 4
# Trajectories cross between closer modes, which are often one mode and the noise of stochastic EM.
_MIN_JUMP_SDS = 4


class JointKernel:
    """Trajectories move all the latents, around one reference Gaussian. Jumps connect distinct `modes`."""

    def __init__(self, objective: Objective, modes: Modes, factor: Factor) -> None:
        self.objective, self._modes = objective, modes
        self.reference = SharedReference(objective, modes.points[:, 0], factor)
        self.has_jumps = bool((np.ptp(modes.points, axis=1) > _MIN_JUMP_SDS * modes.scales).any())

    def refit_reference(self, means: FloatArray, batches: Sequence[FloatArray]) -> None:
        """Center the reference at `means`, with the mean precision of `batches`, as variational inference would."""
        self.reference = SharedReference(self.objective, means, factorize_precision(self.objective, *batches)[0])

    def apply_moves(self, state: ChainState, rng: np.random.Generator) -> ChainState:
        if not self.has_jumps:
            return state
        points = jump_between_modes(self.objective, self._modes, state.points, state.values, rng)
        return state if np.array_equal(points, state.points) else build_state(self.objective, self.reference, points)


class ConditionalReference:
    """For each chain, a Gaussian approximation of the other latents given its hyperparameters.

    It is one Newton step from `anchors`, which differ only in the hyperparameters. It is exact if the density is
    Gaussian given them. All chains share one block-diagonal factor.

    Attributes:
        is_valid: For each component and chain, whether the derivatives at the anchor are finite.
    """

    def __init__(
        self, conditional: Objective, is_hyperparameter: BoolArray, symbolic: SymbolicFactor, anchors: FloatArray
    ) -> None:
        self._is_free = ~is_hyperparameter[:, None]
        pattern, components = conditional.analysis.assembler.pattern, conditional.components
        values = conditional.compute_precisions(anchors, is_convexified=True)
        gradients = conditional.compute_gradients(anchors)
        diagonal = values[: pattern.size]
        self.is_valid = components.sum_latents(np.abs(gradients) + np.abs(diagonal)) < 1e100
        values[~self.is_valid[components.labels[pattern.rows]]] = 0
        gradients[~self.is_valid[components.labels]] = 0
        diagonal += np.where(diagonal > 0, 1e-11 * diagonal, 1)
        self.factor = CholeskyFactor(symbolic, values[_select_free_entries(pattern, is_hyperparameter)].ravel())
        self.center = anchors + self.solve(gradients)
        self.log_determinants = components.sum_latents(self.factor.log_pivots.reshape(anchors.shape))

    def draw_deviations(self, count: int, rng: np.random.Generator) -> FloatArray:
        return self.factor.draw(1, rng).reshape(-1, count) * self._is_free

    def multiply(self, vectors: FloatArray) -> FloatArray:
        return self.factor.symbolic.pattern.multiply(self.factor.values, vectors.ravel()).reshape(vectors.shape)

    def solve(self, vectors: FloatArray) -> FloatArray:
        return self.factor.solve(vectors.ravel()).reshape(vectors.shape)


class CollapsedKernel:
    """Trajectories hold the hyperparameters fixed. A Metropolis move changes them with the whitened latents fixed.

    The move samples the hyperparameters' marginal posterior as far as the reference is exact, so no funnel slows it.
    """

    has_jumps = True

    def __init__(self, objective: Objective, is_hyperparameter: BoolArray, modes: Modes, points: FloatArray) -> None:
        self.objective, self._modes = objective.with_fixed_latents(is_hyperparameter), modes
        self._is_hyperparameter = is_hyperparameter
        pattern, chains = objective.analysis.assembler.pattern, np.arange(points.shape[1])
        pattern = pattern.select_entries(_select_free_entries(pattern, is_hyperparameter))
        rows, columns = ((indices[:, None] * len(chains) + chains).ravel() for indices in pattern[1:])
        self._symbolic = SymbolicFactor(SymmetricPattern(pattern.size * len(chains), rows, columns))
        self._move_count = 0
        self.refit_reference(modes.points[:, 0], [points])

    def refit_reference(self, means: FloatArray, batches: Sequence[FloatArray]) -> None:
        """Anchor the reference at `means`, and fit the proposals to `batches`, of which the last is the state."""
        self._anchor = means[:, None]
        self._pool = np.hstack([points[self._is_hyperparameter] for points in batches])
        self.reference = self._build_reference(batches[-1])

    def _build_reference(self, points: FloatArray) -> ConditionalReference:
        anchors = np.where(self._is_hyperparameter[:, None], points, self._anchor)
        return ConditionalReference(self.objective, self._is_hyperparameter, self._symbolic, anchors)

    @np.errstate(all="ignore")
    def apply_moves(self, state: ChainState, rng: np.random.Generator) -> ChainState:
        components, proposals = self.objective.components, state.points.copy()
        log_ratios = np.zeros(proposals.shape)
        proposals[self._is_hyperparameter], log_ratios[self._is_hyperparameter] = self._propose(
            state.points[self._is_hyperparameter], rng
        )
        old, new = self.reference, self._build_reference(proposals)
        whitened = old.factor.whiten(old.multiply(state.points - old.center).reshape(-1, 1))
        proposals = new.center + new.factor.unwhiten(whitened).reshape(proposals.shape)
        log_ratios = components.sum_latents(log_ratios) + (old.log_determinants - new.log_determinants) / 2
        log_ratios += self.objective.compute_component_values(proposals) - state.values
        is_accepted = new.is_valid & np.isfinite(log_ratios) & (log_ratios > -rng.exponential(size=log_ratios.shape))
        points = np.where(is_accepted[components.labels], proposals, state.points)
        if self._move_count % 4 == 0:
            values = self.objective.compute_component_values(points)
            points = jump_between_modes(self.objective, self._modes, points, values, rng)
        self.reference = self._build_reference(points)
        return build_state(self.objective, self.reference, points)

    def _propose(self, current: FloatArray, rng: np.random.Generator) -> tuple[FloatArray, FloatArray]:
        """Return new hyperparameters, and the terms of the log Hastings ratio.

        Calls alternate between independent Student's t proposals, and a random walk along differences of the pool.
        """
        self._move_count += 1
        means, sds = self._pool.mean(axis=1, keepdims=True), self._pool.std(axis=1, keepdims=True) + 1e-9
        if self._move_count % 2:
            degrees = _PROPOSAL_DEGREES_OF_FREEDOM
            old_scores, new_scores = (current - means) / sds, rng.standard_t(degrees, current.shape)
            log_ratios = (degrees + 1) / 2 * np.log((degrees + new_scores**2) / (degrees + old_scores**2))
            return means + sds * new_scores, log_ratios
        chain_count = current.shape[1]
        firsts, seconds = (self._pool[:, rng.integers(self._pool.shape[1], size=chain_count)] for _ in range(2))
        differences = firsts - seconds + 0.2 * sds * rng.standard_normal(current.shape)
        return current + rng.choice([0.2, 0.5, 1, 2], chain_count) * differences, np.zeros(current.shape)


def _select_free_entries(pattern: SymmetricPattern, is_fixed: BoolArray) -> BoolArray:
    return (pattern.rows == pattern.columns) | ~(is_fixed[pattern.rows] | is_fixed[pattern.columns])
