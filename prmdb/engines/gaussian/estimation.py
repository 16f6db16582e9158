"""Posterior summaries of functions of the latents, with errors, from a `HamiltonianSampler`."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array

from prmdb.arrays import BoolArray, FloatArray
from prmdb.budget import DEFAULT_STAGE_SECONDS, check_deadline
from prmdb.engines.gaussian.accumulator import Accumulator, Moments
from prmdb.engines.gaussian.sampler import MAX_BETWEEN_CHAIN_RATIO, HamiltonianSampler, build_disagreement_error
from prmdb.engines.intervals import SD_TOLERANCE_FACTOR
from prmdb.errors import ToleranceError
from prmdb_sql.option_names import format_option

type TargetFunction = Callable[[FloatArray, np.random.Generator], FloatArray]

_MIN_CHAIN_LENGTH, _MIN_TRACKING_LENGTH = 8, 4
# Antithetic pairs of reference draws for each draw of a chain. They cost no trajectory.
_MIN_PAIR_RATIO, _MAX_PAIR_RATIO = 0.5, 8
_MAX_FINAL_PAIRS = 10_000
# A variance with a larger relative error is dominated by a few draws, so the error of the mean is unreliable.
# The second limit applies once a run has been prolonged, so that a heavy tail cannot pass by chance.
_MAX_VARIANCE_ERROR, _MAX_PROLONGED_VARIANCE_ERROR = 0.4, 0.15
_MAX_TAIL_SHAPE = 0.6
# How much longer than the means need a run may be, in order to stabilize the variances.
_MAX_HEAVY_TAIL_FACTOR = 64
_MAX_DISAGREEING_LENGTH, _MAX_UNMIXED_LENGTH = 500, 4000


class Estimates(NamedTuple):
    """Arrays over the targets. `errors` are the half-widths of 95% confidence intervals for `means`."""

    means: FloatArray
    sds: FloatArray
    lowers: FloatArray
    uppers: FloatArray
    errors: FloatArray
    draw_count: int


def estimate_targets(
    sampler: HamiltonianSampler,
    evaluate: TargetFunction,
    tolerance: float,
    *,
    is_probability: BoolArray | bool = False,
    linear_forms: csr_array | None = None,
    interval: float = 0.95,
    timeout_seconds: float = DEFAULT_STAGE_SECONDS,
    select_targets: Callable[[FloatArray], BoolArray] | None = None,
    format_target: Callable[[int], str] = str,
    progress: Callable[[str, float], None] | None = None,
) -> Estimates:
    """Sample until each error is at most `tolerance`: for a real, in units of `SD_TOLERANCE_FACTOR` times its sd.

    Args:
        evaluate: Maps points to the targets' values, with a column for each point. It takes any noise from its
            generator, which is in the same state for a point and its control. A control may be outside the support.
        linear_forms: For each target that is affine in the latents, a row of its coefficients. The others' are empty.
        interval: The central mass between `lowers` and `uppers`.
        select_targets: Maps the means to a mask of the targets to which the tolerance applies.

    Raises:
        ToleranceError: On a timeout, or if the chains disagree, diverge, or find no finite variance.
    """
    start_time, first_met_length = time.monotonic(), 0
    accumulator = _start_accumulator(sampler, evaluate, linear_forms)
    # Quantiles need more draws than probabilities do.
    min_length = _MIN_TRACKING_LENGTH if sampler.is_tracking and np.all(is_probability) else _MIN_CHAIN_LENGTH
    while True:
        iteration_time, old_length = time.monotonic(), accumulator.length
        while accumulator.length < max(min_length, 1.15 * old_length):
            _add_draws(sampler, evaluate, accumulator)
            if time.monotonic() > start_time + timeout_seconds:
                break
        if sampler.refine_if_divergent():
            accumulator, first_met_length = _start_accumulator(sampler, evaluate, linear_forms), 0
            continue
        length = accumulator.length
        while (
            sampler.has_controls and accumulator.reference_pair_count < _MAX_PAIR_RATIO * length * sampler.chain_count
        ):
            status = _assess_estimates(sampler, accumulator, True, tolerance, is_probability, select_targets)
            is_limited = (status.error_ratios > 1) & (status.moments.reference_errors > 0.7 * status.moments.errors)
            if not is_limited.any() or time.monotonic() > start_time + timeout_seconds:
                break
            _add_reference_pairs(sampler, evaluate, accumulator, 1.3 * accumulator.reference_pair_count)
        status = min(
            (
                _assess_estimates(sampler, accumulator, uses_controls, tolerance, is_probability, select_targets)
                for uses_controls in {False, sampler.has_controls}
            ),
            key=lambda status: max(
                status.error_ratios.max(initial=0), status.variance_ratios.max(initial=0) / _MAX_VARIANCE_ERROR
            ),
        )
        worst_ratio = float(status.error_ratios.max(initial=0))
        if status.is_disagreeing.any():
            if length > _MAX_DISAGREEING_LENGTH:
                raise build_disagreement_error(format_target(int(status.is_disagreeing.argmax())))
        elif worst_ratio <= 1 and length >= min_length:
            first_met_length = first_met_length or length
            limit = _MAX_VARIANCE_ERROR if length <= 3 * first_met_length else _MAX_PROLONGED_VARIANCE_ERROR
            is_unstable = status.variance_ratios > limit
            if not is_unstable.any():
                candidate_indices = np.flatnonzero(
                    (status.variance_ratios > 0.05) & ~(accumulator.is_linear & sampler.is_tracking)
                )
                is_unstable[candidate_indices] = (
                    accumulator.estimate_tail_shapes(candidate_indices, sampler.is_tracking) > _MAX_TAIL_SHAPE
                )
            if not is_unstable.any():
                break
            if length > _MAX_HEAVY_TAIL_FACTOR * first_met_length:
                raise build_heavy_tail_error(format_target(int(is_unstable.argmax())), length * sampler.chain_count)
        elif sampler.unmixed_latent is not None and length > _MAX_UNMIXED_LENGTH:
            raise build_disagreement_error(format_target(int(status.error_ratios.argmax())))
        now = time.monotonic()
        needed_seconds = (now - iteration_time) / (length - old_length) * length * (worst_ratio**2 - 1)
        is_hopeless = length >= 8 * _MIN_CHAIN_LENGTH and needed_seconds > 5 * timeout_seconds
        if now > start_time + timeout_seconds or (is_hopeless and not status.is_disagreeing.any()):
            outcome = f"reached {tolerance * worst_ratio:.2g}" if worst_ratio > 1 else "gave no reliable error estimate"
            raise ToleranceError(
                format_target(int(status.error_ratios.argmax())),
                f"sampling cannot reach the tolerance {tolerance:g} in {timeout_seconds:.3g} seconds: "
                f"{length * sampler.chain_count:,} draws {outcome}",
                f"raise {format_option('max_seconds')} or {format_option('tolerance')}",
            )
        if progress:
            progress("sampling", 1 / max(worst_ratio, 1) ** 2)
    if status.uses_controls and not (accumulator.is_linear | is_probability).all():
        # The reference draws set the precision of the sds and quantiles, which should be that of plain sampling.
        _add_reference_pairs(sampler, evaluate, accumulator, min(0.1 / tolerance**2, _MAX_FINAL_PAIRS))
        status = status._replace(
            moments=status.moments._replace(variances=accumulator.compute_moments(uses_controls=True).variances)
        )
    means, variances, errors, *_ = status.moments
    lowers, uppers = accumulator.compute_quantiles(((1 - interval) / 2, (1 + interval) / 2), status.uses_controls)
    means = np.where(is_probability, np.clip(means, 0, 1), means)
    return Estimates(means, np.sqrt(variances), lowers, uppers, errors, length * sampler.chain_count)


def build_heavy_tail_error(target_name: str, draw_count: int) -> ToleranceError:
    return ToleranceError(
        target_name,
        f"its tails are too heavy for a mean and an sd: a few of {draw_count:,} draws dominate its variance",
        "query the probability that it passes a threshold, or its logarithm; or raise df in the model",
    )


def _start_accumulator(
    sampler: HamiltonianSampler, evaluate: TargetFunction, linear_forms: csr_array | None
) -> Accumulator:
    values = np.asarray(evaluate(sampler.get_points(), sampler.rng), float)
    if not sampler.has_controls:
        return Accumulator(values, None)
    if linear_forms is None:
        return Accumulator(values, np.full(len(values), np.nan))
    return Accumulator(values, sampler.compute_control_variances(linear_forms))


@np.errstate(all="ignore")
def _add_draws(sampler: HamiltonianSampler, evaluate: TargetFunction, accumulator: Accumulator) -> None:
    check_deadline("sampling")
    draws = sampler.advance_chains()
    seed = sampler.rng.integers(2**63)
    points = draws.points if draws.proposals is None else draws.proposals
    values = np.asarray(evaluate(points, np.random.default_rng(seed)), float)
    if draws.controls is None:
        accumulator.add_draws(draws, values, None)
        return
    control_values = values if draws.controls is points else evaluate(draws.controls, np.random.default_rng(seed))
    accumulator.add_draws(draws, values, control_values)
    # The mean of one antithetic pair is exact for a linear target.
    pair_count = 1 if accumulator.is_linear.all() else _MIN_PAIR_RATIO * accumulator.length * sampler.chain_count
    _add_reference_pairs(sampler, evaluate, accumulator, pair_count)


@np.errstate(all="ignore")
def _add_reference_pairs(
    sampler: HamiltonianSampler, evaluate: TargetFunction, accumulator: Accumulator, total_count: float
) -> None:
    while accumulator.reference_pair_count < total_count:
        check_deadline("sampling")
        firsts, seconds = sampler.draw_controls(sampler.chain_count)
        accumulator.add_reference_pairs(evaluate(firsts, sampler.rng), evaluate(seconds, sampler.rng))


class _Status(NamedTuple):
    """An estimator's `moments` and diagnostics.

    Attributes:
        error_ratios: Each target's error over its allowed error.
        variance_ratios: The relative error of the variance of each target that may have a heavy tail.
    """

    uses_controls: bool
    moments: Moments
    error_ratios: FloatArray
    is_disagreeing: BoolArray
    variance_ratios: FloatArray


@np.errstate(all="ignore")
def _assess_estimates(
    sampler: HamiltonianSampler,
    accumulator: Accumulator,
    uses_controls: bool,
    tolerance: float,
    is_probability: BoolArray | bool,
    select_targets: Callable[[FloatArray], BoolArray] | None,
) -> _Status:
    means, variances, errors, variance_errors, _ = moments = accumulator.compute_moments(uses_controls)
    between_sds = accumulator.compute_between_chain_sds()
    if sampler.unmixed_latent is not None:
        # The shares of the chains in separate modes are arbitrary, so averaging over chains reduces no error.
        errors = np.maximum(errors, 2 * between_sds)
    # An event or a mode that no draw shows may still have the mass of 3 visits. In a mode, any average may be 0 or 1.
    unseen_mass = 3 * max(sampler.visit_sweeps, 1) / (accumulator.length * sampler.chain_count)
    may_be_unseen = is_probability & (accumulator.is_integer | (sampler.visit_sweeps > 0))
    errors = np.hypot(errors, np.where(may_be_unseen, unseen_mass, 0))
    is_selected = variances > (1e-13 * means) ** 2
    is_selected |= is_probability
    if select_targets:
        is_selected &= select_targets(means)
    ratios = np.nan_to_num(errors / (tolerance * np.where(is_probability, 1, SD_TOLERANCE_FACTOR * np.sqrt(variances))))
    is_unbounded = is_selected & ~(is_probability | accumulator.is_bounded)
    is_negligible = is_probability & (between_sds < tolerance / 10)
    return _Status(
        uses_controls,
        moments._replace(errors=errors),
        np.where(is_selected, ratios, 0),
        is_selected
        & ~is_negligible
        & (between_sds**2 > MAX_BETWEEN_CHAIN_RATIO * variances)
        & (not sampler.is_tracking),
        np.where(is_unbounded, variance_errors / variances, 0),
    )
