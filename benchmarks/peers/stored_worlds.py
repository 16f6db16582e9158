"""SQL over pre-sampled, stored seasons: the cost of `simulate` without the cost of sampling."""

from pathlib import Path

import duckdb
import numpy as np
import pandas as pd

from benchmarks.peers import football


def store_seasons(games_path: Path, strengths: np.ndarray, world_count: int, seed: int, out: Path) -> None:
    """Sample each team independently from its marginal in `strengths`, then the unplayed games, and write them to
    `out`.
    """
    rng = np.random.default_rng(seed)
    games = football.read_games(games_path)
    sampled_strengths = _sample_categorical(np.broadcast_to(strengths, (world_count, *strengths.shape)), rng)
    outcomes = _sample_categorical(
        football.RESULT_TABLE[sampled_strengths[:, games.host], sampled_strengths[:, games.guest]], rng
    )
    outcomes = np.where(games.outcome.isna(), outcomes, games.outcome).astype(int)
    world, game = np.indices(outcomes.shape).reshape(2, -1)
    with duckdb.connect(out) as connection:
        connection.register("drawn", pd.DataFrame({"world": world, "game": game, "outcome": outcomes.ravel()}))
        connection.register("fixture", games[["home", "away"]].reset_index(names="game"))
        connection.execute("CREATE TABLE world AS SELECT range AS world FROM range(?)", [world_count])
        connection.execute(
            """CREATE TABLE stored_game AS SELECT world, home, away, list_extract(?, outcome + 1) AS result
               FROM drawn JOIN fixture USING (game) ORDER BY world""",
            [list(football.RESULTS)],
        )


def query_worlds(db: Path, query: str) -> pd.DataFrame:
    """Return each distinct row of `query`, which reads `game`, with the fraction of the stored worlds that
    produce it.
    """
    with duckdb.connect(db, read_only=True) as connection:
        return connection.execute(
            f"""SELECT answer.*, count(*) / (SELECT count(*) FROM world) AS probability
                FROM world, LATERAL (
                    WITH game AS (SELECT home, away, result FROM stored_game WHERE stored_game.world = world.world)
                    FROM ({query})
                ) AS answer
                GROUP BY ALL"""
        ).df()


def _sample_categorical(distributions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    cumulative = distributions.cumsum(-1)
    return (cumulative < rng.random(cumulative.shape[:-1])[..., None] * cumulative[..., -1:]).sum(-1)
