"""A league of two teams with Poisson goals, whose posterior is one-dimensional, and lines of scenarios."""

import numpy as np
from scipy import stats

COLUMNS = ["scenario", "action", "class", "key", "attribute", "value"]
LEAGUE = """
parameters: {advantage: 0.3}
classes:
  Team:
    rows: [{id: a}, {id: b}]
    attributes:
      strength: {p: {normal: 0, sd: 0.4}}
  Game:
    rows:
      - {id: 1, home_id: a, away_id: b, boost: 0.0, goals: 3}
      - {id: 2, home_id: b, away_id: a, boost: 0.0, goals: 1}
      - {id: 3, home_id: a, away_id: b, boost: 0.0}
      - {id: 4, home_id: a, away_id: b, boost: 0.0}
    references: {home: {to: Team, via: home_id}, away: {to: Team, via: away_id}}
    attributes:
      goals: {p: {poisson: exp(advantage + boost + home.strength - away.strength)}}
      scored: {value: goals > 0}
  Lawn:
    rows: [{id: 1, wet: true}]
    attributes:
      rain: {p: 0.2}
      wet: {p: [{rain: 0.9}, {else: 0.1}]}
"""
GAPS = np.linspace(-4, 4, 2001)


def compute_expectation(values, home_goals=(3,), away_goals=(1,), advantage=0.3):
    """Integrate `values` over the posterior of a's strength minus b's."""
    weights = stats.norm.pdf(GAPS, 0, 0.4 * 2**0.5)
    for goals, sign in ((home_goals, 1), (away_goals, -1)):
        weights *= stats.poisson.pmf(np.array(goals)[:, None], np.exp(advantage + sign * GAPS)).prod(axis=0)
    return weights @ values / weights.sum()


def make_line(scenario, action, name, value=None):
    class_name, rest = name.split("[")
    return (scenario, action, class_name, *rest.split("]."), value)
