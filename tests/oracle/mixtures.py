"""Random models that are linear and normal given hidden discrete variables, with their posteriors by enumeration."""

import itertools
import json
from typing import NamedTuple

import numpy as np
from scipy import special, stats


class MixtureCase(NamedTuple):
    """A model, and for each joint state of its kinds the posterior weight and the moments of each unit's level."""

    text: str
    kinds: np.ndarray
    weights: np.ndarray
    means: np.ndarray
    variances: np.ndarray

    def get_kind_probabilities(self):
        return np.array([self.weights @ (self.kinds == kind) for kind in range(3)]).T

    def get_level_moments(self):
        means = self.weights @ self.means
        return means, np.sqrt(self.weights @ (self.variances + (self.means - means) ** 2))

    def compute_level_cdfs(self, values):
        return self.weights @ stats.norm.cdf(values, self.means, np.sqrt(self.variances))


def generate_mixture_case(seed, unit_count=5, separation=2.0, has_shift=True):
    """Return a Markov chain of kinds, each above a hidden level and a reading. A shift is shared by all readings."""
    rng = np.random.default_rng(seed)
    transitions = rng.dirichlet([2, 2, 2], 4).round(3)
    transitions[:, -1] = 1 - transitions[:, :-1].sum(axis=1)
    centers, sds = separation * np.array([-1.0, 0, 1]), rng.uniform(0.3, 1.5, 3).round(2)
    shift_sd, noise = has_shift * separation / 2, 0.6 * separation
    readings = rng.normal(rng.choice(centers, unit_count), noise).round(2)
    rows = [
        {"id": index, "previous_id": index - 1 if index else None, "reading": reading}
        for index, reading in enumerate(readings)
    ]
    conditions = [*(f"previous.kind = '{kind}'" for kind in "abc"), "else"]
    kind_cases = [
        {condition: dict(zip("abc", row.tolist(), strict=True))}
        for condition, row in zip(conditions, transitions, strict=True)
    ]
    level_cases = [
        {condition: {"normal": center, "sd": sd}}
        for condition, center, sd in zip(["kind = 'a'", "kind = 'b'", "else"], centers, sds, strict=True)
    ]
    text = f"""
classes:
  World:
    rows: [{{id: 1}}]
    attributes:
      shift: {{p: {{normal: 0, sd: {shift_sd or 1}}}}}
  Unit:
    rows: {json.dumps([row | {"world_id": 1} for row in rows])}
    references:
      previous: {{to: Unit, via: previous_id, fill: none}}
      world: {{to: World, via: world_id}}
    attributes:
      kind: {{states: [a, b, c], p: {json.dumps(kind_cases)}}}
      level: {{p: {json.dumps(level_cases)}}}
      reading: {{p: {{normal: level{" + world.shift" * has_shift}, sd: {noise}}}}}
"""
    kinds = np.array(list(itertools.product(range(3), repeat=unit_count)))
    log_weights, means, variances = [], [], []
    for state in kinds:
        prior = np.diag(sds[state] ** 2)
        covariance = prior + shift_sd**2 + noise**2 * np.eye(unit_count)
        gain = prior @ np.linalg.inv(covariance)
        log_prior = np.log(transitions[np.append(3, state[:-1]), state]).sum()
        log_weights.append(log_prior + stats.multivariate_normal.logpdf(readings, centers[state], covariance))
        means.append(centers[state] + gain @ (readings - centers[state]))
        variances.append(np.diag(prior - gain @ prior))
    return MixtureCase(text, kinds, special.softmax(log_weights), np.array(means), np.array(variances))
