"""`learn` with hidden discrete variables that are linked to reals, against direct maximization of the likelihood."""

import numpy as np
import pytest
from scipy import optimize, special, stats

from fixtures.inline_models import write_class, write_model


def maximize(compute_log_likelihood, start):
    options = {"xatol": 1e-5, "fatol": 1e-9, "maxfev": 5000}
    return optimize.minimize(lambda x: -compute_log_likelihood(*x), start, method="Nelder-Mead", options=options).x


@pytest.mark.parametrize("has_level", [False, True])
def test_mixture_matches_maximum_likelihood(open_model, tmp_path, has_level):
    rng = np.random.default_rng(0)
    values = rng.normal(np.where(rng.random(150) < 0.3, 5, 0), 1.5).round(2)
    distribution = "{p: {normal: CASE WHEN is_high THEN high ELSE low END, sd: spread}}"
    emission = [f"level: {distribution}", "y: {p: {normal: level, sd: 1}}"] if has_level else [f"y: {distribution}"]
    text = "parameters: {share: 0.5, low: -1, high: 2, spread: 1}\n"
    text += write_model(write_class("Point", {"y": values}, ["is_high: {p: share}", *emission]))

    def compute_log_likelihood(share, low, high, spread):
        densities = stats.norm.pdf(values[:, None], [low, high], np.hypot(spread, has_level))
        return np.log(densities @ [1 - share, share]).sum()

    frame = open_model(text).learn(out=tmp_path / "fitted.yaml")
    np.testing.assert_allclose(frame.value, maximize(compute_log_likelihood, [0.3, 0, 5, 1.3]), atol=1e-3)
    assert 0.03 < frame.standard_error[0] < 0.06


def test_hidden_markov_model_matches_maximum_likelihood(open_model, tmp_path):
    rng = np.random.default_rng(1)
    calls = rng.poisson(np.repeat([1, 5, 1, 5, 1, 5], 12))
    attributes = [
        "busy: {p: [{previous.busy: stay}, {else: 1 - stay}]}",
        "calls: {p: {poisson: CASE WHEN busy THEN high ELSE low END}}",
    ]
    columns, reference = {"previous_id": [None, *range(71)], "calls": calls}, "to: Day, via: previous_id, fill: none"
    text = "parameters: {stay: 0.6, low: 2, high: 3}\n"
    text += write_model(write_class("Day", columns, attributes, f"previous: {{{reference}}}"))

    def compute_log_likelihood(stay, low, high):
        forward = np.array([1, 0])
        for emission in stats.poisson.pmf(calls[:, None], [low, high]):
            forward = forward @ [[stay, 1 - stay], [1 - stay, stay]] * emission
        return np.log(forward.sum())

    frame = open_model(text).learn(out=tmp_path / "fitted.yaml")
    np.testing.assert_allclose(frame.value, maximize(compute_log_likelihood, [0.9, 1, 5]), atol=1e-3)


def test_outlier_flags_above_effects_are_near_quadrature(open_model, tmp_path):
    rng, groups = np.random.default_rng(2), np.repeat(np.arange(8), 40)
    values = rng.normal(rng.normal(0, 2, 8)[groups], np.where(rng.random(320) < 0.15, 8, 1)).round(2)
    attributes = ["is_odd: {p: rate}", "y: {p: {normal: lab.bias, sd: CASE WHEN is_odd THEN 8 ELSE noise END}}"]
    text = "parameters: {rate: 0.3, noise: 2, spread: 1}\n" + write_model(
        write_class("Lab", {"number": range(8)}, ["bias: {p: {normal: 0, sd: spread}}"]),
        write_class("Test", {"y": values, "lab_id": groups}, attributes, "lab: {to: Lab, via: lab_id}"),
    )
    biases = np.median(values.reshape(8, 40), axis=1)[:, None] + np.linspace(-1.5, 1.5, 31)
    residuals = values.reshape(8, 1, 40) - biases[..., None]

    def compute_log_likelihood(rate, noise, spread):
        densities = rate * stats.norm.pdf(residuals, 0, 8) + (1 - rate) * stats.norm.pdf(residuals, 0, noise)
        return special.logsumexp(np.log(densities).sum(axis=2) + stats.norm.logpdf(biases, 0, spread), axis=1).sum()

    frame = open_model(text).learn(out=tmp_path / "fitted.yaml")
    np.testing.assert_allclose(frame.value, maximize(compute_log_likelihood, [0.15, 1, 2]), rtol=0.01)
