"""Estimates of the sampled targets' marginals, with errors that meet the tolerance."""

import time
from typing import Any

import numpy as np
lazy from scipy import special

from prmdb.arrays import BoolArray, FloatArray, IntArray
from prmdb.budget import require_memory
from prmdb.engines.continuous.features import FeatureGroup, FeatureSet
from prmdb.engines.continuous.posterior import ContinuousPosterior
from prmdb.engines.continuous.result import MarginalPart
from prmdb.engines.continuous.worlds import RejectionSampler
from prmdb.engines.gaussian.accumulator import estimate_tail_shapes
from prmdb.engines.gaussian.estimation import build_heavy_tail_error, estimate_targets
from prmdb.engines.intervals import REPLICATE_COUNT, SD_TOLERANCE_FACTOR, grow_world_count
from prmdb.errors import ToleranceError
from prmdb_sql.option_names import format_option

_PILOT_DRAW_COUNT = 32 * REPLICATE_COUNT
# Quantiles come from the first draws, up to this many values for each group and at least this many draws.
_MAX_KEPT_VALUES, _MIN_KEPT_DRAWS = 2**24, 200
# A variance is infinite from a Pareto shape of 0.5, and the estimate of the shape is low.
_MAX_TAIL_SHAPE, _MAX_TAIL_DRAW_COUNT = 0.42, 2**17


def estimate_with_control_variates(
    posterior: ContinuousPosterior, features: FeatureSet
) -> tuple[list[MarginalPart], int]:
    """Return the marginals of regular `features`, from the posterior's sampler, and the number of draws."""
    settings = posterior.settings
    estimates = estimate_targets(
        posterior.sampler,
        features.compute_features,
        settings.tolerance,
        is_probability=features.get_probability_mask(),
        linear_forms=features.build_linear_forms(posterior),
        interval=settings.interval,
        timeout_seconds=settings.get_stage_seconds(),
        select_targets=features.select_returned,
        format_target=features.format_feature,
        progress=settings.progress,
    )
    return features.build_parts(np.array(estimates[:5])), estimates.draw_count


class FeatureAccumulator:
    """The sums of one group's features in each replicate. They are relative to `origins`, to keep their precision."""

    def __init__(self, is_real: bool) -> None:
        self.is_real = is_real
        self.totals, self.counts = np.zeros((2, REPLICATE_COUNT, 0))
        self.origins, self.squares = np.zeros((2, 0))
        self._kept_draws: list[FloatArray] = []

    def add_draws(self, features: FloatArray, replicates: IntArray, previous_counts: FloatArray) -> None:
        """Add `features`. Those that are new were 0 in the `previous_counts` draws of each replicate."""
        if new_count := len(features) - len(self.squares):
            self.totals = np.hstack([self.totals, np.zeros((REPLICATE_COUNT, new_count))])
            self.counts = np.hstack([self.counts, np.repeat(previous_counts[:, None], new_count, axis=1)])
            self.squares = np.append(self.squares, np.zeros(new_count))
            self.origins = np.nan_to_num(features[:, 0]) if self.is_real else np.zeros(len(features))
        memberships = (replicates == np.unique(replicates)[:, None]).astype(float)
        rows = np.unique(replicates)
        if self.is_real:
            if previous_counts.sum() < max(_MAX_KEPT_VALUES // len(features), _MIN_KEPT_DRAWS):
                self._kept_draws.append(features)
            is_defined = ~np.isnan(features)
            features = np.where(is_defined, features - self.origins[:, None], 0)
            self.squares += np.einsum("ij,ij->i", features, features)
        self.totals[rows] += memberships @ features.T
        self.counts[rows] += memberships @ is_defined.T if self.is_real else memberships.sum(axis=1, keepdims=True)

    def compute_statistics(self, replicate_count: int) -> FloatArray:
        """Return the mean, the standard deviation and the error of each feature, given that it is not NULL."""
        with np.errstate(all="ignore"):
            counts = self.counts.sum(axis=0)
            means = self.totals.sum(axis=0) / counts
            residuals = (self.totals - means * self.counts) / counts
            variances = (residuals**2).sum(axis=0) * replicate_count / (replicate_count - 1)
            errors = special.stdtrit(replicate_count - 1, 0.975) * np.sqrt(variances)
            sds = np.sqrt(np.maximum(self.squares / counts - means**2, 0))
            # By the rule of three, a region that no draw visited has a probability below 3/N.
            return np.array([means + self.origins, sds, errors if self.is_real else np.maximum(errors, 3 / counts)])

    def find_heavy_tails(self, group: FeatureGroup) -> BoolArray:
        """Return whether each feature's tails seem too heavy for a finite variance, so that its error does not hold."""
        if not self.is_real or group.rule.block.sql_type != "DOUBLE":
            return np.zeros(len(self.squares), bool)
        draws = np.sort(np.hstack(self._kept_draws), axis=1)
        medians = np.take_along_axis(draws, (~np.isnan(draws)).sum(axis=1, keepdims=True) // 2, axis=1)
        shapes = estimate_tail_shapes(np.sort(np.where(np.isnan(draws), medians, draws), axis=1))
        # The margin allows for the noise in the largest of many estimates.
        return shapes > _MAX_TAIL_SHAPE * (1 + np.sqrt(2 * np.log(len(draws)) / draws.shape[1] ** 0.5))

    def compute_bounds(self, interval: float) -> FloatArray:
        bounds = np.zeros((2, len(self.squares)))
        if self.is_real:
            draws = np.hstack(self._kept_draws)
            draws.sort(axis=1)
            last_indices = np.maximum((~np.isnan(draws)).sum(axis=1) - 1, 0)
            indices = np.rint(np.outer(last_indices, [(1 - interval) / 2, (1 + interval) / 2])).astype(np.int64)
            bounds = np.take_along_axis(draws, indices, axis=1).T
        return bounds


def compute_error_ratios(sds: FloatArray, errors: FloatArray, is_probability: Any, tolerance: float) -> FloatArray:
    """Return the ratio of each of `errors` to its limit under `tolerance`, or 0 if it is within that limit."""
    limits = tolerance * np.where(is_probability, 1, SD_TOLERANCE_FACTOR * sds)
    return np.divide(errors, limits, out=np.zeros(len(errors)), where=(errors > limits) & (limits > 0))


def estimate_from_draws(
    posterior: ContinuousPosterior, features: FeatureSet, *, is_stratified: bool = False
) -> tuple[list[MarginalPart], int]:
    """Return the marginals of any `features`, from draws in which the events hold, and the number of those draws.

    Args:
        is_stratified: See `RejectionSampler`.

    Raises:
        ToleranceError: If the time is up before every error meets the tolerance.
    """
    settings, groups = posterior.settings, features.groups
    feature_count, deadline = (
        sum(group.feature_count for group in groups),
        time.monotonic() + settings.get_stage_seconds(),
    )
    kept_count = sum(
        max(_MAX_KEPT_VALUES // 8, group.feature_count * _MIN_KEPT_DRAWS) for group in groups if group.is_real
    )
    byte_count = 32 * REPLICATE_COUNT * feature_count + 16 * kept_count
    require_memory(byte_count, "the plan", f"estimates of {feature_count:,} numbers", "ask about fewer rows")
    # Antithetic pairs cancel the linear part of a probability, but would halve the sample behind an sd.
    is_antithetic = posterior.use_laplace and not (
        posterior.objective.is_quadratic or is_stratified or any(group.is_real for group in groups)
    )
    sampler = RejectionSampler(
        posterior, features.sampler, feature_count, is_antithetic=is_antithetic, is_stratified=is_stratified
    )
    accumulators, counts = [FeatureAccumulator(group.is_real) for group in groups], np.zeros(REPLICATE_COUNT)
    required_count = _PILOT_DRAW_COUNT // (2 if is_antithetic else 1)
    worst_feature: int | None = None
    while True:
        while sampler.accepted_count < required_count:
            settings.progress("sampling", sampler.accepted_count / required_count)
            if time.monotonic() > deadline:
                subject = "the first estimates" if worst_feature is None else features.format_feature(worst_feature)
                problem = f"timed out at {sampler.accepted_count:,} draws, and {subject} needs over {required_count:,}"
                raise ToleranceError(
                    "sampling", problem, f"raise {format_option('tolerance')} or {format_option('max_seconds')}"
                )
            draws, replicates = sampler.draw_batch(
                required_count if posterior.has_events else required_count - sampler.accepted_count
            )
            for group, accumulator in zip(groups, accumulators, strict=True) if len(replicates) else ():
                group.check_defined(values := group.compute_features(draws))
                accumulator.add_draws(values, replicates, counts)
            counts += np.bincount(replicates, minlength=REPLICATE_COUNT)
        means, sds, errors = np.hstack(
            [accumulator.compute_statistics(sampler.replicate_count) for accumulator in accumulators]
        )
        ratios = compute_error_ratios(sds, errors, features.get_probability_mask(), settings.tolerance)
        ratios *= features.select_returned(means)
        if not ratios.any():
            pairs = zip(groups, accumulators, strict=True)
            is_heavy = np.concatenate([accumulator.find_heavy_tails(group) for group, accumulator in pairs])
            if (is_heavy := is_heavy & features.select_returned(means)).any():
                # A tail that is only skewed looks lighter the more draws there are.
                worst_feature, required_count = int(is_heavy.argmax()), 2 * sampler.accepted_count
                if sampler.accepted_count >= min(_MAX_TAIL_DRAW_COUNT, _MAX_KEPT_VALUES // feature_count):
                    raise build_heavy_tail_error(features.format_feature(worst_feature), sampler.accepted_count)
                continue
            bounds = np.hstack([accumulator.compute_bounds(settings.interval) for accumulator in accumulators])
            return features.build_parts(np.array([means, sds, *bounds, errors])), sampler.accepted_count
        # An error from few replicates is noisy, so the largest of many overstates the draws that are needed.
        required_count = grow_world_count(sampler.accepted_count, min(ratios.max() ** 2, 2))
        worst_feature = int(ratios.argmax())
