"""Random models with two hidden reals and any family of observations, with their posteriors by quadrature."""

import json
from typing import NamedTuple

import numpy as np
from scipy import special, stats

_GRID_SIZE = 240


def _make_categorical(*probabilities):
    """Return the function from a state's index to its log probability."""
    return lambda index: np.log(probabilities[index])


def _make_ordered_logit(score):
    low, high = special.expit(-0.5 - score), special.expit(1 - score)
    return _make_categorical(low, high - low, 1 - high)


def _make_softmax(score):
    return _make_categorical(*special.softmax([0 * score, score, np.log(2) - score / 2], axis=0))


# For each family: its YAML over the linear predictor `eta` and the positive `unit.scale`; the function from those two
# to its log density; and the values that are observed.
LIKELIHOODS = {
    "normal": ("p: {normal: eta, sd: unit.scale}", lambda eta, scale: stats.norm(eta, scale).logpdf, [-1.2, 0.3, 2]),
    "lognormal": (
        "p: {lognormal: eta, sd: unit.scale}",
        lambda eta, scale: stats.lognorm(scale, scale=np.exp(eta)).logpdf,
        [0.4, 1.5, 3],
    ),
    "gamma": (
        "p: {gamma: exp(eta), shape: 1 + unit.scale}",
        lambda eta, scale: stats.gamma(1 + scale, scale=np.exp(eta) / (1 + scale)).logpdf,
        [0.4, 1.5, 3],
    ),
    "student_t": (
        "p: {student_t: eta, scale: unit.scale, df: 6}",
        lambda eta, scale: stats.t(6, eta, scale).logpdf,
        [-1.2, 0.3, 2],
    ),
    "poisson": (
        "p: {poisson: unit.scale * exp(eta)}",
        lambda eta, scale: stats.poisson(scale * np.exp(eta)).logpmf,
        [0, 1, 4],
    ),
    "negative_binomial": (
        "p: {negative_binomial: exp(eta), dispersion: 3 * unit.scale}",
        lambda eta, scale: stats.nbinom(3 * scale, 3 * scale / (3 * scale + np.exp(eta))).logpmf,
        [0, 1, 4],
    ),
    "binomial": (
        "p: {binomial: 1 / (1 + exp(-eta * unit.scale)), trials: 4}",
        lambda eta, scale: stats.binom(4, special.expit(eta * scale)).logpmf,
        [0, 1, 4],
    ),
    "logit": (
        "p: {logit: unit.scale * eta}",
        lambda eta, scale: _make_categorical(special.expit(-eta * scale), special.expit(eta * scale)),
        [0, 1],
    ),
    "bernoulli": (
        "p: 0.2 + 0.8 / (1 + exp(-eta))",
        lambda eta, _: _make_categorical(0.8 * special.expit(-eta), 0.2 + 0.8 * special.expit(eta)),
        [0, 1],
    ),
    "ordered_logit": (
        "states: [0, 1, 2], p: {ordered_logit: eta, cuts: [-0.5, 1]}",
        lambda eta, _: _make_ordered_logit(eta),
        [0, 1, 2],
    ),
    "weights": (
        "states: [0, 1, 2], p: {weights: {0: 1, 1: exp(eta), 2: 2 * exp(-eta / 2)}}",
        lambda eta, _: _make_softmax(eta),
        [0, 1, 2],
    ),
    "censored_poisson": (
        "states: [0, 1, 2], p: {poisson: exp(eta)}",
        lambda eta, _: _make_categorical(
            *(stats.poisson(np.exp(eta)).pmf(k) for k in (0, 1)), stats.poisson(np.exp(eta)).sf(1)
        ),
        [0, 1, 2],
    ),
}

_MODEL = """
classes:
  Unit:
    rows: {units}
    attributes:
      level: {{p: {{normal: 0.2, sd: 1}}}}
      scale: {{p: {scale_prior}}}
  Reading:
    rows: {readings}
    references: {{unit: {{to: Unit, via: unit_id}}}}
    attributes:
      eta: {{value: unit.level + x}}
      y: {{{likelihood}}}
"""
_SCALE_PRIORS = [
    ("{lognormal: 0, sd: 0.4}", stats.lognorm(0.4)),
    ("{gamma: 1.2, shape: 8}", stats.gamma(8, scale=1.2 / 8)),
]


class QuadratureCase(NamedTuple):
    """A model of independent units, and the posterior weights of each unit on the grid of `levels` and `scales`.

    Reading `-1 - unit` is unobserved, and has `x` = 0.
    """

    text: str
    levels: np.ndarray
    scales: np.ndarray
    weights: np.ndarray

    def compute_means(self, values):
        """Return each unit's posterior mean of `values`, an array over the grid."""
        return (self.weights * values).sum(axis=(1, 2))


def generate_quadrature_case(seed, family, unit_count):
    rng, (likelihood, make_log_density, outcomes) = np.random.default_rng(seed), LIKELIHOODS[family]
    scale_prior, scale_distribution = _SCALE_PRIORS[seed % 2]
    levels, scales = np.linspace(-6, 6, _GRID_SIZE)[:, None], np.exp(np.linspace(-2.5, 2, _GRID_SIZE // 4))[None, :]
    log_prior = stats.norm(0.2, 1).logpdf(levels) + scale_distribution.logpdf(scales) + np.log(scales)
    readings, log_weights = [], np.array([log_prior] * unit_count)
    for unit in range(unit_count):
        readings.append({"id": -1 - unit, "unit_id": unit, "x": 0, "y": None})
        for _ in range(rng.integers(1, 5)):
            x, y = round(rng.normal(0, 0.5), 2), outcomes[rng.integers(len(outcomes))]
            readings.append({"id": len(readings), "unit_id": unit, "x": x, "y": y})
            with np.errstate(divide="ignore"):
                log_weights[unit] += make_log_density(levels + x, scales)(y)
    units = [{"id": unit} for unit in range(unit_count)]
    text = _MODEL.format(
        units=json.dumps(units), readings=json.dumps(readings), scale_prior=scale_prior, likelihood=likelihood
    )
    return QuadratureCase(text, levels, scales, special.softmax(log_weights, axis=(1, 2)))
