"""Generator of the league dataset: a partly played football season of fictional teams."""

from pathlib import Path

import numpy as np
import pandas as pd

from prmdb_datasets.drawing import check_counts, check_fractions, generate_names
from prmdb_datasets.storing import GeneratedTable, format_provenance, write_database

MODEL = Path(__file__).with_name("league.yaml")

TEAM_NAMES = """Ashmere Brackwell Coldharth Dunmarrow Elmswick Fernhollow Glenwyre Harrowmoor Ivybrook Junipool
    Kestrelby Larkhaven Mossgarth Nettlecombe Otterwick Pinemarsh Quarrydale Rookhurst Stonemere Thornwater"""
_LEVELS = np.arange(-5, 6)
_BASE, _HOME_ADVANTAGE, _STEP, _SPREAD = 0.2, 0.2, 0.1, 2


def generate(path: str | Path, teams: int = 20, played: float = 0.75, seed: int = 0) -> Path:
    """Write a new database of a double round-robin to `path`, and return the path.

    `played` is the fraction of the rounds that have scores.
    """
    check_counts(2, teams=teams)
    check_counts(0, seed=seed)
    check_fractions(played=played)
    rng = np.random.default_rng(seed)
    team_names = generate_names(TEAM_NAMES, teams)
    rounds, home, away = schedule_round_robin(teams)
    weights = np.exp(-((_LEVELS / _SPREAD) ** 2) / 2)
    attack, defence = rng.choice(_LEVELS, (2, teams), p=weights / weights.sum())
    home_goals = rng.poisson(np.exp(_BASE + _HOME_ADVANTAGE + _STEP * (attack[home] - defence[away])))
    away_goals = rng.poisson(np.exp(_BASE + _STEP * (attack[away] - defence[home])))
    is_unplayed = rounds > played * rounds.max()
    return write_database(
        path,
        format_provenance("league", teams=teams, played=played, seed=seed),
        GeneratedTable("CREATE TABLE team (name TEXT PRIMARY KEY)", {"name": team_names}),
        GeneratedTable(
            """CREATE TABLE game (
                round INT NOT NULL, home TEXT REFERENCES team, away TEXT REFERENCES team,
                home_goals INT, away_goals INT, PRIMARY KEY (home, away))""",
            {
                "round": rounds,
                "home": team_names[home],
                "away": team_names[away],
                "home_goals": pd.arrays.IntegerArray(home_goals, mask=is_unplayed),
                "away_goals": pd.arrays.IntegerArray(away_goals, mask=is_unplayed),
            },
        ),
    )


def schedule_round_robin(team_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the round, home team and away team of each game of a double round-robin, in order, by the circle
    method.
    """
    rounds_in_half = team_count - 1 + team_count % 2
    home, away = np.nonzero(~np.eye(team_count, dtype=bool))
    low, high = np.minimum(home, away), np.maximum(home, away)
    # In round r the pairs that sum to r meet. The one left over meets the last team or, if teams are odd, rests.
    round_in_half = np.where(high == rounds_in_half, 2 * low, low + high) % rounds_in_half
    is_second_leg = (home < away) == ((low + high) % 2 == 0)
    rounds = 1 + round_in_half + rounds_in_half * is_second_leg
    order = np.argsort(rounds, kind="stable")
    return rounds[order], home[order], away[order]
