"""Maximization of a marginal likelihood by Fisher scoring with average information and secant updates."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, FloatArray
from prmdb.engines.gaussian.errors import InvalidDensityError, NoFiniteModeError
from prmdb.learning.marginal.coordinates import Coordinates
from prmdb.learning.marginal.likelihood import Derivatives, Evaluation, MarginalLikelihood
from prmdb.learning.marginal.steps import Step, apply_secant_update, compute_inverse_root, solve_limited_step
from prmdb.learning.parameters.timeout import FitTimeout

# The number of factors times the number of parameters, up to which a problem is small.
MAX_SMALL_SIZE = 100_000
_MAX_STEPS, _MAX_COEFFICIENT_STEPS, _MAX_BACKTRACKS = 200, 30, 25
# From this step on, the average information has failed, and differences of gradients replace it.
_FIRST_HESSIAN_STEP = 12
# The number of steps that correct the information matrix, and the length of the longest, in standard errors.
_SECANT_COUNT, _MAX_SECANT_LENGTH = 4, 6
# The gain in log likelihood that may remain in a small and in a large problem. 1e-3 is 0.045 standard errors.
_SMALL_TOLERANCE, _LARGE_TOLERANCE = 1e-9, 1e-3
# A step that gains less than this is about a third of a standard error, so the quadratic model holds along it.
_MAX_LOCAL_GAIN = 0.05
# If the gains fall twentyfold in a step, one that gains less than this leaves about `_MAX_LOCAL_GAIN`.
_MAX_LAST_GAIN = 1.0
# A parameter with less than this fraction of its complete information has no effect that exceeds rounding error.
_MIN_INFORMATION_RATIO = 1e-14
# A spread stops at this fraction of its initial value. Only a likelihood that is unbounded takes it so far.
_MIN_SPREAD_RATIO = 1e-12
_MIN_BOUNDARY_GAIN = 1e-5
# A variance is of the right order of magnitude if a step changes it by less than this factor.
_MAX_SCALE_RATIO = 10
# The step of a finite difference, in standard errors: in a small problem, a large one, and one with random probes.
_SMALL_DIFFERENCE_STEP, _LARGE_DIFFERENCE_STEP, _STOCHASTIC_DIFFERENCE_STEP = 1e-4, 1e-2, 0.5
# The precision of the mode in a large problem, and the error that this leaves in its log likelihood.
_LARGE_MAX_DECREMENT, _LARGE_LIKELIHOOD_ERROR = 1e-7, 1e-3


class Iterate(NamedTuple):
    """An evaluation with its derivatives. `point`, `gradient` and `information` are in the optimizer's coordinates.

    Attributes:
        is_free: The parameters that a step may change.
    """

    evaluation: Evaluation
    derivatives: Derivatives
    point: FloatArray
    gradient: FloatArray
    information: FloatArray
    is_free: BoolArray


class Optimum(NamedTuple):
    """The end of a search. `values` and `log_likelihood` include a last `step` from `iterate`, which is not evaluated.

    Attributes:
        information: The information matrix of `iterate` with its secant updates.
        previous: The iterate before `iterate`, if there is one.
    """

    values: FloatArray
    log_likelihood: float
    iterate: Iterate
    previous: Iterate | None
    information: FloatArray
    step: Step
    step_count: int
    has_converged: bool


class Optimizer:
    """Maximizes `likelihood` from its initial values.

    Attributes:
        is_small: Whether gradients are so cheap that full precision and a Hessian by differences are worth their cost.
    """

    def __init__(self, likelihood: MarginalLikelihood, timeout: FitTimeout, progress: Callable[[str], None]) -> None:
        self.likelihood, self.coordinates, self.timeout = likelihood, Coordinates(likelihood), timeout
        self._progress = progress
        self._row_count = sum(group.group.row_count for group in likelihood.groups)
        self.is_small = self._row_count * len(likelihood.names) <= MAX_SMALL_SIZE
        if not self.is_small:
            likelihood.max_decrement = _LARGE_MAX_DECREMENT

    def maximize(
        self, start: FloatArray | None = None, is_warm: bool = False, is_for_forecasts: bool = False
    ) -> Optimum:
        """Search from the latent vector `start`.

        Args:
            is_warm: The initial values are those of a similar fit.
            is_for_forecasts: The values are not reported, so a large problem may leave a fraction of a standard error.
        """
        evaluation = self.likelihood.evaluate(self.likelihood.initial_values, start)
        if self.likelihood.is_coefficient.any() and not is_warm:
            evaluation = self._fit_coefficients(evaluation)
        iterate, previous = self._leave_origin(self._fit_scales(self.build_iterate(evaluation))), None
        secants, previous_gain, step_count = list[tuple[FloatArray, FloatArray]](), 0.0, 0
        while True:
            step_count += 1
            self._progress(f"fitting, step {step_count}")
            information = iterate.information
            for changes, discrepancy in secants[-_SECANT_COUNT:]:
                information = apply_secant_update(information, changes, iterate.information @ changes + discrepancy)
            if step_count >= _FIRST_HESSIAN_STEP:
                information = self.refine_information(iterate, information, ~self.likelihood.is_coefficient)
            step = self._compute_step(iterate, information, iterate.is_free)
            is_last = is_for_forecasts and not self.is_small and step.gain < min(_MAX_LAST_GAIN, previous_gain / 20)
            if has_converged := is_last or self._has_converged(iterate, step, previous, previous_gain, is_warm):
                break
            if self.timeout.finish_iteration() or step_count == _MAX_STEPS:
                break
            if (trial := self._search_line(iterate, step, lambda trial: trial.log_likelihood)) is None:
                has_converged = step.gain < _LARGE_TOLERANCE
                if has_converged or step_count >= _FIRST_HESSIAN_STEP:
                    step = step._replace(changes=0 * step.changes, gain=0.0)
                    break
                information = self.refine_information(iterate, iterate.information, iterate.is_free)
                step = self._compute_step(iterate, information, iterate.is_free)
                if (trial := self._search_line(iterate, step, lambda trial: trial.log_likelihood)) is None:
                    break
            previous, previous_gain, iterate = iterate, step.gain, self.build_iterate(trial)
            secants = [*secants, secant] if (secant := _measure_secant(previous, iterate)) else []
        values, log_likelihood = iterate.evaluation.values, iterate.evaluation.log_likelihood
        if has_converged and self.coordinates.is_feasible(last_values := self._apply_step(iterate, step.changes)):
            values, log_likelihood = last_values, log_likelihood + step.gain
        return Optimum(values, log_likelihood, iterate, previous, information, step, step_count, has_converged)

    def _has_converged(
        self, iterate: Iterate, step: Step, previous: Iterate | None, previous_gain: float, is_warm: bool
    ) -> bool:
        """Return whether the gain that would remain after `step` is within the tolerance."""
        tolerance = _SMALL_TOLERANCE if self.is_small and not is_warm else _LARGE_TOLERANCE
        if previous is None:
            is_short = np.abs(step.changes[self.coordinates.is_logarithmic]).max(initial=0) < 0.1
            return step.gain < (tolerance if is_warm and is_short else _SMALL_TOLERANCE**1.5)
        # On a plateau the gains are small too, but they grow.
        if step.gain > min(previous_gain, _MAX_LOCAL_GAIN):
            return step.gain < _SMALL_TOLERANCE**1.5
        old, new = (point.information.diagonal()[iterate.is_free] for point in (previous, iterate))
        if self.likelihood.is_regular.all() and np.allclose(old, new, rtol=0.3, atol=0):
            # Convergence is at least linear, so the next gain follows from the ratio of the last two.
            return step.gain**2 < tolerance * previous_gain or step.gain < tolerance
        return step.gain < tolerance and previous_gain < _MAX_LOCAL_GAIN

    def _fit_coefficients(self, evaluation: Evaluation) -> Evaluation:
        """Maximize the density jointly over the latents and the coefficients, so that no spread absorbs a poor mean."""
        for _ in range(_MAX_COEFFICIENT_STEPS):
            self._progress("fitting the coefficients")
            iterate = self.build_iterate(evaluation, has_determinant=False)
            step = self._compute_step(iterate, iterate.information, iterate.is_free & self.likelihood.is_coefficient)
            if step.gain < 1 or self.timeout.finish_iteration():
                break
            if (trial := self._search_line(iterate, step, lambda trial: trial.fit.value)) is None:
                break
            gain, evaluation = trial.fit.value - evaluation.fit.value, trial
            # The next gain is about the square of the model's error over this one.
            if (gain - step.gain) ** 2 < gain:
                break
        return evaluation

    def _fit_scales(self, iterate: Iterate) -> Iterate:
        """Bring the spreads to their order of magnitude, while the parameters that multiply latents stay fixed.

        Beside a spread that is far too large, those have next to no information, and a step takes them to a ridge.
        """
        is_regular, is_spread = self.likelihood.is_regular, self.coordinates.is_spread
        for _ in range(0 if is_regular.all() else _MAX_COEFFICIENT_STEPS):
            step = self._compute_step(iterate, iterate.information, iterate.is_free & is_regular)
            ratios = 1 + step.changes[is_spread] / iterate.point[is_spread]
            is_near = ((ratios < _MAX_SCALE_RATIO) & (ratios * _MAX_SCALE_RATIO > 1)).all()
            if is_near or step.gain < 1 or self.timeout.finish_iteration():
                break
            self._progress("fitting the scales")
            if (trial := self._search_line(iterate, step, lambda trial: trial.log_likelihood)) is None:
                break
            iterate = self.build_iterate(trial)
        return iterate

    def _leave_origin(self, iterate: Iterate) -> Iterate:
        """Move the parameters that start at 0 and have no gradient there, as a factor of a symmetric latent does."""
        values = iterate.evaluation.values
        is_stationary = (values == 0) & (np.abs(iterate.gradient) < 1e-9) & ~self.likelihood.is_coefficient
        trial = self._try_values(iterate, values + 0.1 * is_stationary) if is_stationary.any() else None
        return (
            self.build_iterate(trial) if trial and trial.log_likelihood > iterate.evaluation.log_likelihood else iterate
        )

    def build_iterate(self, evaluation: Evaluation, has_determinant: bool = True) -> Iterate:
        coordinates, values = self.coordinates, evaluation.values
        derivatives = self.likelihood.differentiate(evaluation, has_determinant)
        slopes, statistics = coordinates.compute_slopes(values), derivatives.scale_statistics
        gradient, expected_statistics = derivatives.gradient * slopes, statistics - derivatives.gradient
        with np.errstate(all="ignore"):
            # The average information of a spread is proportional to its squared residuals. Rescaled to their expected
            # value it is near the Fisher information, which is as good far from the optimum.
            ratios = expected_statistics / statistics
            factors = slopes * np.where(coordinates.is_spread & (ratios > 0) & (ratios < np.inf), np.sqrt(ratios), 1)
            information = derivatives.information * np.outer(factors, factors)
            is_informed = (
                np.abs(derivatives.information.diagonal()) > _MIN_INFORMATION_RATIO * derivatives.complete_information
            )
        information = np.where(np.outer(is_informed, is_informed), information, 0)
        # The second derivative of a logarithmic coordinate, where it adds curvature.
        diagonal = np.abs(information.diagonal()) + coordinates.is_logarithmic * np.maximum(-gradient, 0)
        # Lower bounds, for a spread whose residuals are all 0 and for a coefficient that saturates its distribution.
        # No coefficient of a Gaussian density does: without information, its gradient is rounding error.
        can_saturate = (np.abs(gradient) > 1e-9) & (
            is_informed | ~(self.likelihood.is_coefficient & self.likelihood.objective.is_quadratic)
        )
        floors = np.where(
            coordinates.is_spread,
            0.2 * (expected_statistics * slopes) ** 2 / np.maximum(self.likelihood.row_counts, 1),
            0.1 * gradient**2 / self._get_max_gain(evaluation) * can_saturate,
        )
        np.fill_diagonal(information, np.maximum(diagonal, floors))
        is_free = (information.diagonal() > 0) & np.isfinite(gradient + information.diagonal())
        is_free &= ~coordinates.is_spread | (
            np.abs(values) > _MIN_SPREAD_RATIO * np.abs(self.likelihood.initial_values)
        )
        point = coordinates.to_coordinates(values)
        # A variance that a step would take below 0 stays where it is, once reaching 0 would gain next to nothing.
        is_at_zero = (gradient < -information.diagonal() * point) & (-gradient * point < _MIN_BOUNDARY_GAIN)
        is_free &= ~(coordinates.is_spread & is_at_zero)
        information = np.where(np.outer(is_free, is_free), information, 0)
        return Iterate(evaluation, derivatives, point, np.where(is_free, gradient, 0), information, is_free)

    def _get_max_gain(self, evaluation: Evaluation) -> float:
        """Return the order of magnitude of the most that the log likelihood can increase."""
        return abs(evaluation.log_likelihood) + self._row_count

    def _compute_step(self, iterate: Iterate, information: FloatArray, is_free: BoolArray) -> Step:
        limits = self.coordinates.build_step_limits(iterate.evaluation.values)
        step = solve_limited_step(compute_inverse_root(information, is_free), iterate.gradient, limits)
        slope = (step.changes * iterate.gradient)[~self.coordinates.is_spread].sum()
        if (excess := slope / (10 * self._get_max_gain(iterate.evaluation))) > 1:
            return step._replace(changes=step.changes / excess, gain=step.gain / excess)
        return step

    def _apply_step(self, iterate: Iterate, changes: FloatArray) -> FloatArray:
        return np.where(changes == 0, iterate.evaluation.values, self.coordinates.to_values(iterate.point + changes))

    def _try_values(self, iterate: Iterate, values: FloatArray) -> Evaluation | None:
        """Evaluate `values`, or return None if they give an invalid model."""
        if not self.coordinates.is_feasible(values):
            return None
        try:
            evaluation = self.likelihood.evaluate_nearby(values, iterate.evaluation, iterate.derivatives)
        except InvalidDensityError, NoFiniteModeError:
            return None
        return evaluation if np.isfinite(evaluation.log_likelihood) else None

    def _search_line(
        self, iterate: Iterate, step: Step, get_objective: Callable[[Evaluation], float]
    ) -> Evaluation | None:
        """Shorten `step` until it increases the objective, by quadratic interpolation. Return None if none does."""
        size, slope, objective = 1.0, float(step.changes @ iterate.gradient), get_objective(iterate.evaluation)
        rounding_error = 1e-12 * self._get_max_gain(iterate.evaluation) + (
            1e-7 if self.is_small else _LARGE_LIKELIHOOD_ERROR
        )
        # A stochastic log determinant and its stochastic gradient disagree by this much along the step.
        noise = 0.0 if iterate.evaluation.fit.is_direct else 0.5 * max(slope, 0) ** 0.5
        for _ in range(_MAX_BACKTRACKS):
            trial = self._try_values(iterate, self._apply_step(iterate, size * step.changes))
            gain = get_objective(trial) - objective if trial else -np.inf
            if gain > -size * noise or gain > size * slope - rounding_error:
                return trial
            size *= np.clip(size * slope / (2 * (size * slope - gain)), 0.1, 0.5) if trial else 0.3
            if size * slope < rounding_error / 10:
                break
        return None

    def refine_information(self, iterate: Iterate, information: FloatArray, is_selected: BoolArray) -> FloatArray:
        """Return `information` with the rows and columns `is_selected` replaced by differences of the gradient."""
        columns, is_measured = information.copy(), np.zeros(len(is_selected), bool)
        step_size = _SMALL_DIFFERENCE_STEP if self.is_small else _LARGE_DIFFERENCE_STEP
        step_size = step_size if iterate.evaluation.fit.is_direct else _STOCHASTIC_DIFFERENCE_STEP
        for index in np.flatnonzero(is_selected & iterate.is_free):
            if self.timeout.finish_iteration():
                break
            size = step_size / np.sqrt(abs(information[index, index]))
            size = min(size, 0.05) if self.coordinates.is_logarithmic[index] else size
            for change in (size, -size):
                changes = change * (np.arange(len(is_selected)) == index)
                if trial := self._try_values(iterate, self._apply_step(iterate, changes)):
                    gradient = self.likelihood.differentiate(trial).gradient
                    column = (iterate.gradient - gradient * self.coordinates.compute_slopes(trial.values)) / change
                    if np.isfinite(column).all() and column[index]:
                        columns[:, index], is_measured[index] = column * iterate.is_free, True
                    break
        weights = np.where(is_measured == is_measured[:, None], 0.5, is_measured)
        return columns * weights + (columns * weights).T


def _measure_secant(first: Iterate, second: Iterate) -> tuple[FloatArray, FloatArray] | None:
    """Return the step between two iterates, and the part of the gradient's decrease that their information misses.

    The result is None if the information varies too much along the step for its mean to be known.
    """
    changes = second.point - first.point
    first_curvature, second_curvature = (float(changes @ point.information @ changes) for point in (first, second))
    max_curvature = min(3 * first_curvature, _MAX_SECANT_LENGTH**2)
    if not first_curvature / 3 < second_curvature < max_curvature or (first.is_free != second.is_free).any():
        return None
    return changes, first.gradient - second.gradient - (first.information + second.information) @ changes / 2
