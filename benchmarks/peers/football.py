"""The league model's parameters and a reader for its games, shared by the peers."""

from pathlib import Path

import numpy as np
import pandas as pd

STRENGTHS = np.arange(-4, 5)
RESULTS = ("away", "draw", "home")
STRENGTH_WEIGHTS = np.exp(-((STRENGTHS / 2) ** 2) / 2)
_CUMULATIVE = 1 / (1 + np.exp((0.3 + 0.35 * (STRENGTHS[:, None] - STRENGTHS))[..., None] - np.array([-0.6, 0.6])))
RESULT_TABLE = np.diff(_CUMULATIVE, prepend=0, append=1)  # by the host's strength, the guest's, then the result


def read_games(path: Path) -> pd.DataFrame:
    """Read the games. `host` and `guest` are alphabetical team indices, and `outcome` indexes RESULTS (NaN if
    unplayed).
    """
    games = pd.read_csv(path)
    teams = pd.Index(sorted(set(games.home)))
    return games.assign(
        host=teams.get_indexer(pd.Index(games.home)),
        guest=teams.get_indexer(pd.Index(games.away)),
        outcome=np.sign(games.home_goals - games.away_goals) + 1,
    )
