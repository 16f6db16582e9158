"""The families of distributions over numbers: the log density, valid arguments, moments and sampler of each."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
lazy from scipy import special, stats

from prmdb.density.expressions import Expression, Operand, apply_operator
from prmdb.density.logarithms import build_log, multiply_by_log

_LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)
# NumPy rejects a larger Poisson mean. Beyond it, the normal approximation is exact to double precision.
_MAX_POISSON_MEAN = 1e18


class Constraint(NamedTuple):
    """The valid values of a number. `is_satisfied` takes an array, and `description` completes "make it …"."""

    description: str
    is_satisfied: Callable[[Any], Any]


FINITE = Constraint("a finite number", np.isfinite)
POSITIVE = Constraint("a finite number above 0", lambda value: (value > 0) & (value < np.inf))
NON_NEGATIVE = Constraint("a finite number, zero or more", lambda value: (value >= 0) & (value < np.inf))
PROBABILITY = Constraint("a number between 0 and 1", lambda value: (value >= 0) & (value <= 1))
COUNT = Constraint(
    "a whole number, zero or more", lambda value: NON_NEGATIVE.is_satisfied(value) & (np.floor(value) == value)
)


class NumericFamily(NamedTuple):
    """A family of distributions with no finite domain.

    Attributes:
        arguments: The name and the constraint of each argument, in order.
        build_log_density: Takes the expressions of the value and of the arguments.
        make_distribution: Takes arrays of the arguments, and returns SciPy's distribution, for moments and quantiles.
        draw_values: Takes a random generator, the shape of the result and arrays of the arguments.
    """

    support: Literal["real", "positive", "count"]
    arguments: dict[str, Constraint]
    build_log_density: Callable[..., Expression]
    make_distribution: Callable[..., Any]
    draw_values: Callable[..., Any]


def _build_lgamma(value: Operand) -> Expression:
    return apply_operator("lgamma", value)


def _build_normal(value: Expression, mean: Expression, sd: Expression) -> Expression:
    residual = (value - mean) / sd
    return -0.5 * (residual * residual) - (build_log(sd) + _LOG_SQRT_TWO_PI)


def _build_lognormal(value: Expression, mean_of_log: Expression, sd: Expression) -> Expression:
    return _build_normal(build_log(value), mean_of_log, sd) - build_log(value)


def _build_gamma(value: Expression, mean: Expression, shape: Expression) -> Expression:
    log_ratio = build_log(value) - build_log(mean)
    normalizer = shape * build_log(shape) - _build_lgamma(shape)
    return shape * (log_ratio - apply_operator("exp", log_ratio)) - build_log(value) + normalizer


def _build_student_t(value: Expression, mean: Expression, scale: Expression, df: Expression) -> Expression:
    residual = (value - mean) / scale
    normalizer = _build_lgamma((df + 1) / 2) - _build_lgamma(df / 2) - 0.5 * build_log(df * math.pi) - build_log(scale)
    return normalizer - (df + 1) / 2 * apply_operator("log1p", residual * residual / df)


def _build_poisson(value: Expression, mean: Expression) -> Expression:
    return multiply_by_log(value, build_log(mean)) - mean - _build_lgamma(value + 1)


def _build_negative_binomial(value: Expression, mean: Expression, dispersion: Expression) -> Expression:
    log_odds = build_log(mean) - build_log(dispersion)
    normalizer = _build_lgamma(value + dispersion) - _build_lgamma(dispersion) - _build_lgamma(value + 1)
    return normalizer + multiply_by_log(value, log_odds) - (value + dispersion) * apply_operator("softplus", log_odds)


def _build_binomial(value: Expression, probability: Expression, trials: Expression) -> Expression:
    failures = trials - value
    normalizer = _build_lgamma(trials + 1) - _build_lgamma(value + 1) - _build_lgamma(failures + 1)
    successes_term = multiply_by_log(value, build_log(probability))
    return normalizer + successes_term + multiply_by_log(failures, build_log(1 - probability))


def _draw_poisson(rng: np.random.Generator, size: tuple[int, ...], mean: Any) -> Any:
    counts = rng.poisson(np.minimum(mean, _MAX_POISSON_MEAN), size)
    if np.max(mean, initial=0) <= _MAX_POISSON_MEAN:
        return counts
    return np.where(mean > _MAX_POISSON_MEAN, rng.normal(mean, np.sqrt(mean), size), counts)


def _build_truncated_normal(value: Expression, origin: Expression, scale: Expression, limit: Expression) -> Expression:
    log_density = _build_normal(value, origin, apply_operator("abs", scale)) - apply_operator("log_ndtr", limit)
    return apply_operator("where", apply_operator("less", (value - origin) / scale, limit), log_density, -math.inf)


def _make_truncated_normal(origin: Any, scale: Any, limit: Any) -> Any:
    return stats.truncnorm(np.where(scale > 0, -np.inf, -limit), np.where(scale > 0, limit, np.inf), origin, abs(scale))


def _draw_truncated_normal(rng: np.random.Generator, size: tuple[int, ...], origin: Any, scale: Any, limit: Any) -> Any:
    return origin + scale * special.ndtri_exp(special.log_ndtr(limit) - rng.standard_exponential(size))


NUMERIC_FAMILIES = {
    "normal": NumericFamily(
        "real",
        {"mean": FINITE, "sd": POSITIVE},
        _build_normal,
        lambda mean, sd: stats.norm(mean, sd),
        lambda rng, size, mean, sd: mean + sd * rng.standard_normal(size),
    ),
    # The origin plus the scale, which may be negative, times a standard normal that is below the limit.
    "truncated_normal": NumericFamily(
        "real",
        {"mean": FINITE, "sd": FINITE, "limit": FINITE},
        _build_truncated_normal,
        _make_truncated_normal,
        _draw_truncated_normal,
    ),
    "lognormal": NumericFamily(
        "positive",
        {"mean of the logarithm": FINITE, "sd": POSITIVE},
        _build_lognormal,
        lambda mean_of_log, sd: stats.lognorm(sd, scale=np.exp(mean_of_log)),
        lambda rng, size, mean_of_log, sd: np.exp(mean_of_log + sd * rng.standard_normal(size)),
    ),
    "gamma": NumericFamily(
        "positive",
        {"mean": POSITIVE, "shape": POSITIVE},
        _build_gamma,
        lambda mean, shape: stats.gamma(shape, scale=mean / shape),
        # With a small shape a draw may underflow to 0, which is outside the support.
        lambda rng, size, mean, shape: np.maximum(rng.gamma(shape, mean / shape, size), np.finfo(float).tiny),
    ),
    "student_t": NumericFamily(
        "real",
        {"mean": FINITE, "scale": POSITIVE, "df": POSITIVE},
        _build_student_t,
        lambda mean, scale, df: stats.t(df, mean, scale),
        lambda rng, size, mean, scale, df: mean + scale * rng.standard_t(df, size),
    ),
    "poisson": NumericFamily(
        "count", {"mean": NON_NEGATIVE}, _build_poisson, lambda mean: stats.poisson(mean), _draw_poisson
    ),
    "negative_binomial": NumericFamily(
        "count",
        {"mean": NON_NEGATIVE, "dispersion": POSITIVE},
        _build_negative_binomial,
        lambda mean, dispersion: stats.nbinom(dispersion, dispersion / (dispersion + mean)),
        lambda rng, size, mean, dispersion: _draw_poisson(rng, size, rng.gamma(dispersion, mean / dispersion, size)),
    ),
    "binomial": NumericFamily(
        "count",
        {"probability": PROBABILITY, "number of trials": COUNT},
        _build_binomial,
        lambda probability, trials: stats.binom(trials, probability),
        lambda rng, size, probability, trials: rng.binomial(np.asarray(trials, np.int64), probability, size),
    ),
}
