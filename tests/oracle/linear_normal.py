"""Random linear-normal models as YAML, with their posteriors by dense linear algebra.

A variable is a vector: its mean, followed by its coefficient on each independent standard normal.
"""

import json
from typing import NamedTuple

import numpy as np

TEAM_COUNT, DAY_COUNT, GAME_COUNT = 4, 7, 9
_SIZE = 1 + TEAM_COUNT + DAY_COUNT + GAME_COUNT + TEAM_COUNT

_MODEL = """
parameters: {{drift: {drift}, advantage: {advantage}}}
classes:
  Team:
    rows: {teams}
    attributes:
      rich: {{p: 0.5}}
      skill: {{p: [{{rich: {{normal: 1.5, sd: 2}}}}, {{else: {{normal: -1, sd: spread}}}}]}}
      mean_margin: {{value: "coalesce(avg(home_games.margin), 0)"}}
      budget: {{p: {{normal: "mean_margin / 2 + sum(home_games.margin * home_games.weight)", sd: 3}}}}
  Day:
    rows: {days}
    references: {{previous: {{to: Day, via: previous_id, fill: none}}}}
    attributes:
      level: {{p: {{normal: "coalesce(0.8 * previous.level, 2)", sd: drift * sqrt(gap)}}}}
      total: {{value: "coalesce(previous.total, 0) + level"}}
  Game:
    rows: {games}
    references:
      home: {{to: Team, via: home_id, inverse: home_games}}
      away: {{to: Team, via: away_id}}
      day: {{to: Day, via: day_id, fill: none}}
    attributes:
      edge: {{value: "home.skill - away.skill + CASE WHEN venue LIKE 'n%' THEN 0 ELSE advantage END"}}
      margin: {{p: {{normal: "weight * edge + coalesce(day.total, -1)", sd: 1 + weight}}}}
"""


class LinearNormalCase(NamedTuple):
    """The model's `text`, the vector of each of its `variables` by name, and its stored `observations`."""

    text: str
    variables: dict
    observations: dict

    def compute_posterior(self, vector, extra_evidence=()):
        """Return the mean and the sd of `vector`, given the observations and the (vector, value) `extra_evidence`."""
        matrix, residuals = self._stack_evidence(extra_evidence)
        projection = np.linalg.pinv(matrix)
        unexplained = vector[1:] - vector[1:] @ projection @ matrix
        return vector[0] + vector[1:] @ projection @ residuals, np.linalg.norm(unexplained)

    def _stack_evidence(self, extra_evidence):
        evidence = [*((self.variables[name], value) for name, value in self.observations.items()), *extra_evidence]
        matrix = np.array([vector for vector, _ in evidence]).reshape(-1, _SIZE)
        return matrix[:, 1:], np.array([value for _, value in evidence]) - matrix[:, 0]


def generate_linear_normal_case(seed):
    rng, variables, observations = np.random.default_rng(seed), {}, {}
    one, *noises = np.eye(_SIZE)
    noises, drift, advantage = iter(noises), *rng.uniform(0.2, 1, 2).round(2).tolist()

    def add_variable(name, vector, row, observed_fraction):
        variables[name] = vector
        row[name.split(".")[1]] = None
        if rng.random() < observed_fraction:
            observations[name] = row[name.split(".")[1]] = round(rng.normal(0, 3), 2)
        return vector

    teams = [
        {"id": index, "rich": bool(rng.integers(2)), "spread": int(rng.integers(1, 4))} for index in range(TEAM_COUNT)
    ]
    for team in teams:
        mean, sd = (1.5, 2) if team["rich"] else (-1, team["spread"])
        add_variable(f"Team[{team['id']}].skill", mean * one + sd * next(noises), team, 0.15)
    days = [{"id": index, "gap": int(rng.integers(1, 9))} for index in range(DAY_COUNT)]
    for index, day in enumerate(days):
        previous = day["previous_id"] = int(rng.integers(max(index - 2, 0), index)) if index and index != 4 else None
        mean = 2 * one if previous is None else 0.8 * variables[f"Day[{previous}].level"]
        level = add_variable(f"Day[{index}].level", mean + drift * day["gap"] ** 0.5 * next(noises), day, 0.2)
        total = level + variables.get(f"Day[{previous}].total", 0)
        add_variable(f"Day[{index}].total", total, day, 0.3 * (day["level"] is None))
    games = []
    for index in range(GAME_COUNT):
        home, away = rng.choice(TEAM_COUNT, 2, replace=False).tolist()
        day = int(rng.integers(DAY_COUNT)) if index % 4 else None
        venue, weight = str(rng.choice(["neutral", "home"])), round(rng.uniform(0.1, 2), 2)
        games.append({"id": index, "home_id": home, "away_id": away, "day_id": day, "venue": venue, "weight": weight})
        edge = variables[f"Team[{home}].skill"] - variables[f"Team[{away}].skill"] + (venue == "home") * advantage * one
        variables[f"Game[{index}].edge"] = edge
        mean = weight * edge + variables.get(f"Day[{day}].total", -one)
        add_variable(f"Game[{index}].margin", mean + (1 + weight) * next(noises), games[-1], 0.6)
    for team in teams:
        played = [game for game in games if game["home_id"] == team["id"]]
        margins = np.array([variables[f"Game[{game['id']}].margin"] for game in played]).reshape(-1, _SIZE)
        mean_margin = variables[f"Team[{team['id']}].mean_margin"] = margins.sum(axis=0) / max(len(played), 1)
        weighted_sum = np.array([game["weight"] for game in played]) @ margins
        add_variable(f"Team[{team['id']}].budget", mean_margin / 2 + weighted_sum + 3 * next(noises), team, 0.5)
    rows = {"teams": json.dumps(teams), "days": json.dumps(days), "games": json.dumps(games)}
    return LinearNormalCase(_MODEL.format(drift=drift, advantage=advantage, **rows), variables, observations)
