"""Running statistics of targets over the draws of several chains, with an optional control variate.

An array of values has a row for each target and a column for each chain.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy import special

from prmdb.arrays import BoolArray, FloatArray, IntArray
from prmdb.budget import get_available_memory, require_memory
from prmdb.engines.gaussian.sampler import ChainDraws

# Quantiles come from the first draws, as many as fit.
_MIN_STORED_DRAWS, _MAX_STORED_DRAWS, _MAX_STORED_VALUES = 128, 50_000, 2**26
_TARGET_BATCH_SIZE = 1024
_MIN_POOLED_TARGETS, _MAX_PRIOR_DEGREES_OF_FREEDOM = 50, 60


class Moments(NamedTuple):
    """Arrays over the targets. `errors` and `variance_errors` are half-widths of 95% confidence intervals.

    `reference_errors` are the parts of `errors` that more draws of the reference Gaussian would remove.
    """

    means: FloatArray
    variances: FloatArray
    errors: FloatArray
    variance_errors: FloatArray
    reference_errors: FloatArray


class _Series:
    """The sums of values and of their squares in each chain, and the first values themselves."""

    def __init__(self, shape: tuple[int, ...], max_stored_draws: int) -> None:
        self.sums, self.squares, self.length = np.zeros(shape), np.zeros(shape), 0
        self._stored: list[np.ndarray] = []
        self._max_stored_draws = max_stored_draws

    def add_values(self, values: FloatArray, expectations: tuple[FloatArray, FloatArray] | None = None) -> None:
        """Add `values`. The `expectations` of them and of their squares, if given, replace them in the sums."""
        terms, squares = expectations or (values, values * values)
        self.sums += terms
        self.squares += squares
        if self.length * values.shape[1] < self._max_stored_draws:
            self._stored.append(values.astype(np.float32))
        self.length += 1

    def compute_moments(self) -> tuple[FloatArray, FloatArray]:
        means = self.sums.mean(axis=1) / self.length
        return means, np.maximum(self.squares.mean(axis=1) / self.length - means**2, 0)

    def sort_stored(self, targets: slice | IntArray) -> np.ndarray:
        values = np.hstack([batch[targets] for batch in self._stored])
        values.sort(axis=1)
        return values


class Accumulator:
    """Statistics of the targets at the chains' points, at their controls, and at independent draws of the controls.

    `first_values` are those at the current points. Sums are relative to their median, which avoids cancellation.
    `control_variances` is None without controls. Otherwise it is NaN, except for the linear targets.
    """

    def __init__(self, first_values: FloatArray, control_variances: FloatArray | None) -> None:
        has_controls = control_variances is not None
        self._control_variances = np.full(len(first_values), np.nan) if control_variances is None else control_variances
        shape = target_count, self._chain_count = first_values.shape
        series_count = 3 if has_controls else 1
        bytes_per_target = series_count * (4 * _MIN_STORED_DRAWS + 32 * self._chain_count)
        require_memory(target_count * bytes_per_target, "the result", "the draws of the targets", "request fewer rows")
        max_values = min(_MAX_STORED_VALUES, get_available_memory() // (8 * series_count))
        stored_count = int(np.clip(max_values // max(target_count, 1), _MIN_STORED_DRAWS, _MAX_STORED_DRAWS))
        self._shifts = np.nan_to_num(np.sort(first_values, axis=1)[:, self._chain_count // 2, None])
        self._last_values = first_values
        self._chains = _Series(shape, stored_count)
        self._controls, self._reference = (_Series(shape if has_controls else (0, 0), stored_count) for _ in range(2))
        self._residual_squares, self._pair_squares = np.zeros((2, target_count))
        self._minima, self._maxima = np.full(target_count, np.inf), np.full(target_count, -np.inf)
        self.is_integer = np.ones(target_count, bool)

    @property
    def length(self) -> int:
        """The number of draws of each chain."""
        return self._chains.length

    @property
    def reference_pair_count(self) -> int:
        return self._reference.length * self._chain_count // 2

    @property
    def is_linear(self) -> BoolArray:
        return ~np.isnan(self._control_variances)

    @property
    def is_bounded(self) -> BoolArray:
        """Whether each target's values have been probabilities or small integers, which have no heavy tail."""
        return np.where(self.is_integer, self._maxima - self._minima <= 10, (self._minima >= 0) & (self._maxima <= 1))

    def add_draws(self, draws: ChainDraws, values: FloatArray, control_values: FloatArray | None) -> None:
        """Add the `values` at the proposals of `draws` if it has them, and else at its points."""
        terms, expectations = values - self._shifts, None
        if draws.proposals is not None:
            # Averaging over the Metropolis test removes most of the noise that rejections add to the residuals.
            weights, old_terms = draws.acceptance_probabilities, self._last_values - self._shifts
            squares = weights * terms**2 + (1 - weights) * old_terms**2
            terms = weights * terms + (1 - weights) * old_terms
            values, expectations = np.where(draws.is_accepted, values, self._last_values), (terms, squares)
        self._last_values = values
        self._minima = np.minimum(self._minima, values.min(axis=1))
        self._maxima = np.maximum(self._maxima, values.max(axis=1))
        if self.is_integer.any():
            self.is_integer &= (values == np.rint(values)).all(axis=1)
        self._chains.add_values(values - self._shifts, expectations)
        if control_values is not None:
            self._controls.add_values(control_values := self._shift_controls(control_values))
            self._residual_squares += ((terms - control_values) ** 2).sum(axis=1)

    def add_reference_pairs(self, firsts: FloatArray, seconds: FloatArray) -> None:
        """Add the values at antithetic pairs of independent draws of the controls."""
        self._reference.add_values(firsts := self._shift_controls(firsts))
        self._reference.add_values(seconds := self._shift_controls(seconds))
        self._pair_squares += ((firsts + seconds) ** 2).sum(axis=1) / 4

    def _shift_controls(self, values: FloatArray) -> FloatArray:
        """Any constant may stand for a control's value outside the support, if it is the same in both series."""
        values = values - self._shifts
        values[~np.isfinite(values)] = 0
        return values

    def compute_between_chain_sds(self) -> FloatArray:
        return self._chains.sums.std(axis=1) / self.length

    @np.errstate(all="ignore")
    def compute_moments(self, uses_controls: bool) -> Moments:
        """Estimate the moments. Errors come from the spread of the chains' means, whatever their autocorrelation."""
        chains, controls = self._chains, self._controls
        means, variances = chains.compute_moments()
        sums, square_sums = chains.sums, chains.squares - 2 * means[:, None] * chains.sums
        draw_variances, reference_error_variances = variances, np.zeros(len(means))
        reference_square_errors = np.zeros(len(means))
        if uses_controls:
            control_means, control_variances = controls.compute_moments()
            reference_means, reference_variances = self._reference.compute_moments()
            reference_variances = np.where(self.is_linear, self._control_variances, reference_variances)
            pair_count = self.reference_pair_count
            reference_squares = self._reference.squares - 2 * reference_means[:, None] * self._reference.sums
            reference_square_errors = np.where(
                self.is_linear, 0, reference_squares.std(axis=1) / self._reference.length
            )
            reference_error_variances = np.maximum(self._pair_squares / pair_count - reference_means**2, 0) / pair_count
            draw_variances = self._residual_squares / (self.length * self._chain_count) - (means - control_means) ** 2
            sums = sums - controls.sums
            square_sums = square_sums - controls.squares + 2 * control_means[:, None] * controls.sums
            means = means - control_means + reference_means
            variances = np.where(control_variances > 0, variances * reference_variances / control_variances, variances)
        chain_variances, degrees = self._moderate_variances(sums.var(axis=1, ddof=1) / self.length, draw_variances)
        quantile = special.stdtrit(degrees, 0.975)
        errors = quantile * np.sqrt(chain_variances / (self.length * self._chain_count) + reference_error_variances)
        square_errors = np.hypot(square_sums.std(axis=1, ddof=1) / self.length, reference_square_errors)
        variance_errors = quantile * square_errors / self._chain_count**0.5
        return Moments(
            self._shifts[:, 0] + means,
            variances,
            errors,
            variance_errors,
            quantile * np.sqrt(reference_error_variances),
        )

    def _moderate_variances(self, chain_variances: FloatArray, draw_variances: FloatArray) -> tuple[FloatArray, float]:
        """Shrink the autocorrelation times of many targets toward their mean, by empirical Bayes.

        With few chains the times are noisy, and the largest of thousands would prolong the run needlessly.

        Returns:
            The variances, and their degrees of freedom.
        """
        degrees = self._chain_count - 1
        is_random = draw_variances > 0
        times = chain_variances[is_random] / draw_variances[is_random]
        if len(times) < _MIN_POOLED_TARGETS or not times.mean() > 0:
            return chain_variances, degrees
        excess_variance = times.var() / times.mean() ** 2 - 2 / degrees
        prior_degrees = 2 / max(excess_variance, 2 / _MAX_PRIOR_DEGREES_OF_FREEDOM)
        prior_time = max(times.mean(), 1)
        moderated = (degrees * times + prior_degrees * prior_time) / (degrees + prior_degrees)
        result = chain_variances.copy()
        result[is_random] = draw_variances[is_random] * np.where(times > 4 * prior_time, times, moderated)
        return result, degrees + min(prior_degrees, degrees)

    def estimate_tail_shapes(self, targets: IntArray, uses_reference: bool) -> FloatArray:
        """Return a low estimate of the Pareto shape of the tails of each of `targets`."""
        shapes = np.zeros(len(targets))
        for start in range(0, len(targets), _TARGET_BATCH_SIZE):
            values = (self._reference if uses_reference else self._chains).sort_stored(
                targets[start : start + _TARGET_BATCH_SIZE]
            )
            shapes[start : start + len(values)] = estimate_tail_shapes(values)
        return shapes

    def compute_quantiles(self, levels: tuple[float, ...], uses_controls: bool) -> FloatArray:
        """Return the quantiles at `levels`, with a row for each level.

        With controls, they are the quantiles of the many reference draws, plus the mean difference between the order
        statistics of the chains and of their controls near that level.
        """
        result = np.empty((len(levels), len(self._shifts)))
        reference_means = self._reference.compute_moments()[0] if uses_controls else np.zeros(0)
        for start in range(0, len(self._shifts), _TARGET_BATCH_SIZE):
            targets = slice(start, start + _TARGET_BATCH_SIZE)
            values = self._chains.sort_stored(targets)
            if uses_controls:
                differences, values = values - self._controls.sort_stored(targets), self._reference.sort_stored(targets)
            for index, level in enumerate(levels):
                result[index, targets] = values[:, min(int(level * values.shape[1]), values.shape[1] - 1)]
                if uses_controls:
                    exact = reference_means[targets] + special.ndtri(level) * np.sqrt(self._control_variances[targets])
                    result[index, targets] = np.where(np.isnan(exact), result[index, targets], exact)
                    rank, count = level * differences.shape[1], differences.shape[1]
                    radius = min(rank, count - rank, 2 * (level * (1 - level) * count) ** 0.5)
                    first = min(int(rank - radius), count - 1)
                    result[index, targets] += differences[:, first : int(rank + radius) + 1].mean(axis=1)
        result += self._shifts[:, 0]
        if uses_controls:
            result = np.where((self._minima >= 0) & (result < 0), self._minima, result)
            result = np.where((self._maxima <= 1) & (result > 1), self._maxima, result)
        return np.where(self.is_integer, np.rint(result), result)


@np.errstate(all="ignore")
def estimate_pareto_shapes(ascending: FloatArray, count: int) -> FloatArray:
    """Return Hill's estimate of the Pareto shape of each row of positive values, from the `count` largest."""
    return np.log(ascending[:, -count:] / ascending[:, -count, None]).mean(axis=1)


def estimate_tail_shapes(ascending: FloatArray) -> FloatArray:
    """Return a low estimate of the Pareto shape of the tails of each row of draws: 1 / df for Student's t.

    It is the smaller of two with different thresholds, so that a rare, distant mode is not taken for a tail.
    """
    distances = np.sort(np.abs(ascending - ascending[:, ascending.shape[1] // 2, None]), axis=1)
    counts = (int(factor * ascending.shape[1] ** 0.5) for factor in (1, 4))
    estimates = [estimate_pareto_shapes(distances, count) * (1 - count**-0.5) for count in counts]
    return np.nan_to_num(np.minimum(*estimates), posinf=0)
