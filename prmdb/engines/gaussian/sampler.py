"""Chains of Hamiltonian Monte Carlo, with the warm-up that adapts their reference, step size and trajectory length.

An array of points has a row for each latent and a column for each chain.
"""

import math
import time
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array

from prmdb.arrays import BoolArray, FloatArray
from prmdb.budget import DEFAULT_STAGE_SECONDS, get_available_memory, get_stage_seconds, require_memory
from prmdb.density.model import LogDensity
from prmdb.engines.gaussian.hamiltonian import Transition, build_state, run_transition
from prmdb.engines.gaussian.hyperparameters import find_hyperparameters
from prmdb.engines.gaussian.kernels import CollapsedKernel, JointKernel
from prmdb.engines.gaussian.laplace import LaplaceFit
from prmdb.engines.gaussian.modes import Modes, find_modes
from prmdb.engines.gaussian.newton import factorize_precision
from prmdb.engines.gaussian.objective import Objective
from prmdb.errors import ToleranceError
from prmdb_sql.option_names import format_option

_QUARTER_TURN = math.pi / 2
_MIN_CHAINS, _MAX_CHAINS, _CHAIN_ROWS = 16, 256, 2**15
_MAX_COLLAPSED_HYPERPARAMETERS = 8
_MAX_COLLAPSED_FLOPS = 3e7
_WINDOW_LENGTHS = (4, 8, 16, 16, 32, 64, 128, 256)
# The chains track the reference if no latent's residual from its control has more than this share of its variance.
_MAX_RESIDUAL_RATIO = 0.25
# For a smaller density, draws are too cheap to need a control variate.
_MIN_CONTROLLED_ROWS = 500
# The chains have mixed if their means over a window have at most this share of each latent's variance.
MAX_BETWEEN_CHAIN_RATIO = 0.3
_TARGET_REJECTION_RATE = 0.05
_MAX_DIVERGENCE_RATE = 0.005
_MAX_STEPS, _MAX_STEPS_WITH_DISCONTINUITIES, _MAX_QUARTER_TURNS = 256, 24, 12


class ChainDraws(NamedTuple):
    """The `points` of the chains after a transition.

    Attributes:
        controls: The paired points of chains on the reference Gaussian, if the sampler has them.
        proposals: The proposed points, if each was accepted or rejected as a whole. The next two fields then have an
            element for each chain.
    """

    points: FloatArray
    controls: FloatArray | None = None
    proposals: FloatArray | None = None
    acceptance_probabilities: FloatArray | float = 1.0
    is_accepted: BoolArray | bool = True


class _Window:
    """Sums over the transitions of one window of the warm-up, relative to the mean of the first `points`."""

    def __init__(self, points: FloatArray) -> None:
        self._shifts = points.mean(axis=1, keepdims=True)
        self._sums, self._length = np.zeros(points.shape), 0
        self._squares, self._squared_jumps, self._accepted_counts = np.zeros((3, len(points)))

    def add_transition(self, old_points: FloatArray, points: FloatArray) -> None:
        self._length += 1
        self._sums += points - self._shifts
        self._squares += ((points - self._shifts) ** 2).sum(axis=1)
        self._squared_jumps += ((points - old_points) ** 2).sum(axis=1)
        self._accepted_counts += (points != old_points).sum(axis=1)

    def summarize(self) -> tuple[FloatArray, FloatArray]:
        """Return each latent's share of variance between chains, and 1 less its autocorrelation on a move."""
        chain_means = self._sums / self._length
        means = chain_means.mean(axis=1)
        variances = self._squares / (self._length * chain_means.shape[1]) - means**2
        with np.errstate(all="ignore"):
            between_ratios = np.where(variances > 0, chain_means.var(axis=1) / variances, 1)
            jump_ratios = np.nan_to_num(self._squared_jumps / self._accepted_counts / (2 * variances), nan=1)
        return between_ratios, jump_ratios


class HamiltonianSampler:
    """Warmed-up chains whose stationary distribution is `density`.

    Args:
        start: A point from which to search for modes, 0 by default; or a fit over the same latents.
        max_step_angle: The step size that suited a similar density. The warm-up starts from it and can only reduce it.

    Attributes:
        mode: The mode with the most mass, of those that were found.
        has_controls: Whether each chain is coupled to a chain on the reference Gaussian, its control variate.
        is_tracking: Whether every latent follows its control closely, so that the chains forget their past at once.
        unmixed_latent: A latent on which the chains still disagreed at the end of the warm-up, or None.
        visit_sweeps: The sweeps that a visit to a rare mode lasts. It is 0, as these chains do not jump between modes.

    Raises:
        InvalidDensityError: If no point is found at which the density is finite.
        ToleranceError: If the warm-up times out.
    """

    def __init__(
        self,
        density: LogDensity | Objective,
        start: LaplaceFit | FloatArray | None,
        rng: np.random.Generator,
        max_step_angle: float | None = None,
    ) -> None:
        self.objective = objective = density if isinstance(density, Objective) else Objective(density)
        self.rng, self.chain_count = rng, _choose_chain_count(objective)
        self.has_controls = self.is_tracking = objective.is_quadratic
        self.unmixed_latent: int | None = None
        self.visit_sweeps = 0
        stale_factor = None
        if isinstance(start, LaplaceFit):
            objective.analysis.adopt_symbolic(start.objective.analysis)
            stale_factor, start = start.factor, start.mode
        hyperparameters = find_hyperparameters(objective)
        is_hyperparameter = hyperparameters.mask
        point = np.zeros(objective.latent_count) if start is None else start
        modes = find_modes(objective, hyperparameters, point, stale_factor, rng)
        self.mode, factor = modes.points[:, 0], modes.factor
        if is_hyperparameter.any():
            draws = _draw_starts(objective, modes, factor.draw(self.chain_count, rng) * ~is_hyperparameter[:, None])
            factor = factorize_precision(objective, draws)[0]
        self._kernel: JointKernel | CollapsedKernel = JointKernel(objective, modes, factor)
        self._thinning_interval, self._divergence_counts, self._trajectory_count = 1, np.zeros(1), 0
        if objective.is_quadratic:
            return
        self._control_deviations = factor.draw(self.chain_count, rng)
        points = _draw_starts(objective, modes, self._control_deviations)
        if (
            0
            < objective.components.sum_latents(is_hyperparameter.astype(float)).max()
            <= _MAX_COLLAPSED_HYPERPARAMETERS
            and objective.analysis.symbolic is not None
            and factor.flop_count + 1000 * objective.row_count <= _MAX_COLLAPSED_FLOPS
        ):
            self._kernel = CollapsedKernel(objective, is_hyperparameter, modes, points)
        self._state = build_state(self._kernel.objective, self._kernel.reference, points)
        self._angle, self._step_angle = _QUARTER_TURN, max_step_angle or _QUARTER_TURN / 4
        self._max_step_angle = max_step_angle
        # Below 1 in the components whose trajectories would often leave the support.
        self._angle_scales = np.ones((objective.components.count, 1))
        self._max_steps = _MAX_STEPS_WITH_DISCONTINUITIES if objective.has_steps else _MAX_STEPS
        self._has_giant_component = int(np.bincount(objective.components.labels).max()) >= 0.9 * objective.latent_count
        self.has_controls = objective.row_count >= _MIN_CONTROLLED_ROWS and not (
            self._kernel.has_jumps or objective.has_steps
        )
        self.is_tracking = self.has_controls and not is_hyperparameter.any()
        self.is_tracking = self.is_tracking and self._try_tracking()
        if not self.is_tracking:
            self._warm_up()

    def create_successor(self, objective: Objective, rng: np.random.Generator) -> HamiltonianSampler:
        """Return new chains for `objective`, a similar density over the same latents. These chains must be tracking.

        Only the search for the mode and the step size are warm-started. The warm-up and its checks run in full.
        """
        fit = LaplaceFit(self.objective, self.mode, math.nan, self._kernel.reference.factor)
        # Each warm-up's last adaptation is noisy, so a step size that was handed on each time would drift.
        return HamiltonianSampler(objective, fit, rng, self._max_step_angle or self._step_angle)

    def get_points(self) -> FloatArray:
        """Return the current point of each chain."""
        return self.advance_chains().points if self.objective.is_quadratic else self._state.points

    def advance_chains(self) -> ChainDraws:
        """Run one transition of every chain."""
        if self.objective.is_quadratic:
            points = self._kernel.reference.center + self._kernel.reference.draw_deviations(self.chain_count, self.rng)
            return ChainDraws(points, points)
        transition = self._run_transition(1.0)
        self._divergence_counts = self._divergence_counts + transition.is_divergent.sum(axis=1)
        self._trajectory_count += self.chain_count
        if not self.has_controls:
            return ChainDraws(self._state.points)
        controls = self._kernel.reference.center + self._control_deviations
        if not self._has_giant_component:
            return ChainDraws(self._state.points, controls)
        probabilities, is_accepted = transition.acceptance_probabilities[0], transition.is_accepted[0]
        proposals = np.where(probabilities > 0, transition.proposals, self._state.points)
        return ChainDraws(self._state.points, controls, proposals, probabilities, is_accepted)

    def draw_controls(self, pair_count: int) -> tuple[FloatArray, FloatArray]:
        """Return independent draws from the distribution of the controls, and their antithetic partners."""
        reference = self._kernel.reference
        deviations = reference.draw_deviations(pair_count, self.rng)
        return reference.center + deviations, reference.center - deviations

    def compute_control_variances(self, matrix: csr_array) -> FloatArray:
        """Return the variance of each row of `matrix` times the controls; NaN if it is empty or has no cheap one."""
        reference = self._kernel.reference
        fit = LaplaceFit(self.objective, reference.center[:, 0], math.nan, reference.factor)
        if not fit.is_direct or not matrix.nnz:
            return np.full(matrix.shape[0], np.nan)
        return np.where(np.diff(matrix.indptr) > 0, fit.get_linear_variances(matrix), np.nan)

    def draw(self, count: int) -> FloatArray:
        """Return nearly independent draws, with a row for each latent and `count` columns.

        Raises:
            ToleranceError: If the chains disagree, or their trajectories diverge at the smallest step size.
        """
        if self.unmixed_latent is not None:
            raise build_disagreement_error(self.objective.density.format_latent(self.unmixed_latent))
        batches = [np.zeros((self.objective.latent_count, 0))]
        while (len(batches) - 1) * self.chain_count < count:
            for _ in range(self._thinning_interval):
                points = self.advance_chains().points
            batches = batches[:1] if self.refine_if_divergent() else [*batches, points]
        return np.hstack(batches)[:, :count]

    def refine_if_divergent(self) -> bool:
        """Halve the step size if too many trajectories diverged. If so, the caller must discard the draws so far.

        Raises:
            ToleranceError: If the step size is already the smallest.
        """
        counts, allowed_count = self._divergence_counts, _MAX_DIVERGENCE_RATE * self._trajectory_count
        if counts.sum() <= 3 + allowed_count * len(counts) and counts.max() <= 6 + 4 * allowed_count:
            return False
        if self._angle / self._step_angle >= self._max_steps:
            is_affected = self.objective.components.labels == counts.argmax()
            is_candidate = is_affected & find_hyperparameters(self.objective).mask
            latent_index = int((is_candidate if is_candidate.any() else is_affected).argmax())
            raise ToleranceError(
                self.objective.density.format_latent(latent_index),
                f"{counts.max() / self._trajectory_count:.1%} of the sampler's trajectories diverge even with "
                f"{self._max_steps} steps, so no error bar would hold",
                "give each uncertain sd a prior that keeps it away from 0, or make it a parameter",
            )
        self._step_angle /= 2
        for _ in range(4 * self._thinning_interval):
            self._run_transition(1.0)
        self._divergence_counts, self._trajectory_count = np.zeros(1), 0
        return True

    def _run_transition(self, angle_scales: FloatArray | float) -> Transition:
        kernel, rng = self._kernel, self.rng
        self._state = kernel.apply_moves(self._state, rng)
        # Jitter prevents periodic trajectories.
        width = 0.5 if self._angle > _QUARTER_TURN else 0.1
        angles = self._angle * rng.uniform(1 - width, 1 + width, self.chain_count)
        if not self.is_tracking:
            # An occasional short trajectory frees a chain from a region of high curvature.
            angles[rng.random(self.chain_count) < 0.1] /= 5
        step_count = min(math.ceil(self._angle / self._step_angle - 1e-9), self._max_steps)
        scaled_angles, is_joint = (
            angles * self._angle_scales * angle_scales,
            self.has_controls and self._has_giant_component,
        )
        transition = run_transition(
            kernel.objective, kernel.reference, self._state, scaled_angles, step_count, rng, is_joint
        )
        self._state = transition.state
        if self.has_controls:
            self._control_deviations = (
                np.cos(angles) * self._control_deviations + np.sin(angles) * transition.velocities
            )
        return transition

    def _adapt_step_size(self, transition: Transition, gain: float) -> None:
        rejections = np.where(transition.is_outside, 0, 1 - transition.acceptance_probabilities).mean(axis=1)
        rate = max(rejections.mean() + 20 * transition.is_divergent.mean(), rejections.max() / 5, 1e-9)
        # The rejection rate is proportional to the square of the step size.
        self._step_angle *= float(np.clip(_TARGET_REJECTION_RATE / rate, 0.15, 3)) ** (gain / 2)
        self._step_angle = min(
            max(self._step_angle, self._angle / self._max_steps), self._max_step_angle or _QUARTER_TURN
        )
        outside_rates = transition.is_outside.mean(axis=1, keepdims=True)
        self._angle_scales = np.minimum(self._angle_scales * np.exp(2 * gain * (0.4 - outside_rates)), 1)

    def _warm_up(self) -> None:
        deadline = time.monotonic() + get_stage_seconds(DEFAULT_STAGE_SECONDS)
        # Below 1 for a chain that started where the step size is too large.
        rescue_scales = np.ones(self._state.values.shape)
        for window_index, length in enumerate(_WINDOW_LENGTHS):
            window, batches = _Window(self._state.points), []
            for index in range(length):
                old_points = self._state.points
                transition = self._run_transition(rescue_scales)
                self._adapt_step_size(transition, (index + 1) ** -0.5)
                is_stuck = (transition.acceptance_probabilities < 0.01) & ~transition.is_outside
                rescue_scales = np.where(is_stuck & (length <= 8), rescue_scales / 3, np.minimum(2 * rescue_scales, 1))
                window.add_transition(old_points, self._state.points)
                if (length - 1 - index) % (length // 8 + 1) == 0 and 2 * index >= length:
                    batches.append(self._state.points)
                if time.monotonic() > deadline:
                    problem = "timed out before the sampler's chains had mixed"
                    raise ToleranceError(format_option("max_seconds"), problem, f"raise {format_option('max_seconds')}")
            between_ratios, jump_ratios = window.summarize()
            if window_index >= 2 and between_ratios.max() <= MAX_BETWEEN_CHAIN_RATIO:
                self._thinning_interval = math.ceil(length * between_ratios.max())
                return
            self._kernel.refit_reference(np.mean([points.mean(axis=1) for points in batches], axis=0), batches)
            self._state = build_state(self._kernel.objective, self._kernel.reference, self._state.points)
            if self.has_controls:
                self._control_deviations = self._kernel.reference.draw_deviations(self.chain_count, self.rng)
            if window_index >= 1 and jump_ratios.min() < 0.2 and isinstance(self._kernel, JointKernel):
                growth = min(0.8 * _QUARTER_TURN / math.acos(1 - max(jump_ratios.min(), 1e-9)), 2)
                max_angle = min(_MAX_QUARTER_TURNS * _QUARTER_TURN, self._max_steps * self._step_angle / 2)
                self._angle = max(min(self._angle * growth, max_angle), _QUARTER_TURN)
        self.unmixed_latent = int(between_ratios.argmax())

    def _try_tracking(self) -> bool:
        """Return whether the chains track their controls. If so they forget their past in one accepted transition."""
        components = self.objective.components
        accepted_counts = np.zeros(self._state.values.shape)
        squares = np.zeros((2, self.objective.latent_count))
        for index in range(8):
            transition = self._run_transition(1.0)
            self._adapt_step_size(transition, 1 / (index + 1))
            accepted_counts += transition.is_accepted
            weights = transition.is_accepted[components.labels]
            residuals = self._state.points - self._kernel.reference.center - self._control_deviations
            residuals -= (weights * residuals).sum(axis=1, keepdims=True) / np.maximum(weights.sum(axis=1), 1)[:, None]
            squares += [(weights * values**2).sum(axis=1) for values in (residuals, self._control_deviations)]
            if index >= 1 and accepted_counts.min() >= 1 and (accepted_counts >= 2).mean() >= 0.9:
                if (squares[0] <= _MAX_RESIDUAL_RATIO * squares[1]).all():
                    return True
                if index >= 4:
                    break
        return False


def build_disagreement_error(location: str) -> ToleranceError:
    return ToleranceError(
        location,
        "the sampler's chains disagree: the posterior has separate modes, or very heavy tails",
        "use a prior that decides between the modes, such as a lognormal for a slope; or raise df in the model",
    )


def _choose_chain_count(objective: Objective) -> int:
    """Return many chains for a small density, whose cost is Python's, and few for a large one."""
    count = int(np.clip(_CHAIN_ROWS // max(objective.row_count, 1), _MIN_CHAINS, _MAX_CHAINS))
    row_values = max(((2 * len(f.transposes) + 1) * f.group.row_count for f in objective.functions), default=0)
    chain_bytes = 8 * (row_values + 16 * objective.latent_count)
    count = count if count * chain_bytes <= get_available_memory() else _MIN_CHAINS // 2
    require_memory(count * chain_bytes, "the real variables", "the sampler's chains")
    return count


def _draw_starts(objective: Objective, modes: Modes, deviations: FloatArray) -> FloatArray:
    """Add `deviations` to the modes in turn, halving them in the components where the density falls too far."""
    centers = modes.points[:, np.arange(deviations.shape[1]) % modes.points.shape[1]]
    components = objective.components
    sizes = components.sum_latents(np.ones((len(centers), 1)))
    center_values = objective.compute_component_values(modes.points)
    min_values = center_values[:, np.arange(deviations.shape[1]) % modes.points.shape[1]] - 3 - 1.5 * sizes
    for _ in range(40):
        is_typical = objective.compute_component_values(centers + deviations) >= min_values
        if is_typical.all():
            break
        deviations = np.where(is_typical[components.labels], deviations, deviations / 2)
    return np.where(is_typical[components.labels], centers + deviations, centers)
