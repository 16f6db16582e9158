"""simulate: 10,000 seasons of the partly played league, each ranked into a full league table by one SELECT.

prmdb samples the worlds and runs the SELECT. The baseline only runs it, by a LATERAL join, over as many seasons already
stored in a DuckDB file. Those sample each team independently from its reference marginal, so the two sides' title
probabilities need only agree to 0.075.
"""

import pandas as pd

from benchmarks import prmdb_side
from benchmarks.clock import Clock
from benchmarks.peers import football, stored_worlds
from benchmarks.workload import Answers, Comparison, Job, JobConfig, Side, Workload, allow_slowdown
from benchmarks.workloads.sampled import LEAGUE_FILES, prepare_league, read_league_reference

STANDINGS_SQL = """
    SELECT team, row_number() OVER (ORDER BY sum(points) DESC, count(*) FILTER (points = 3) DESC, team) AS place
    FROM (
        SELECT home AS team, CASE result WHEN 'home' THEN 3 WHEN 'draw' THEN 1 ELSE 0 END AS points FROM game
        UNION ALL
        SELECT away, CASE result WHEN 'away' THEN 3 WHEN 'draw' THEN 1 ELSE 0 END FROM game
    ) AS earned
    GROUP BY team"""
WORLDS_FILE = "worlds.duckdb"
INDEPENDENCE_ERROR = 0.03


def get_world_count(config: JobConfig) -> int:
    return 500 if config.tiny else 10_000


def prepare_job(config: JobConfig) -> Job:
    job = prepare_league(config)
    strengths = read_league_reference(job).probabilities["Team.strength"]
    stored_worlds.store_seasons(job.db, strengths, get_world_count(config), config.seed, job.get_temp_path(WORLDS_FILE))
    return job


def run_simulate(job: Job, clock: Clock) -> Answers:
    with clock.measure_run():
        result = prmdb_side.open_model(job).simulate(
            STANDINGS_SQL, worlds=get_world_count(job.config), seed=job.config.seed
        )
    return _extract_title_probabilities(job, result, error=0)


def query_stored_worlds(job: Job, clock: Clock) -> Answers:
    with clock.measure_run():
        result = stored_worlds.query_worlds(job.get_temp_path(WORLDS_FILE), STANDINGS_SQL)
    return _extract_title_probabilities(job, result, INDEPENDENCE_ERROR)


def _extract_title_probabilities(job: Job, result: pd.DataFrame, error: float) -> Answers:
    teams = sorted(set(football.read_games(job.db).home))
    probabilities = result[result.place == 1].set_index("team").probability.reindex(teams, fill_value=0)
    return Answers({"title": probabilities.to_numpy()}, error)


COMPARISON = Comparison(
    Side("prmdb", run_simulate), Side("SQL over stored worlds", query_stored_worlds), allow_slowdown(3)
)
WORKLOADS = [Workload(12, "simulate", prepare_job, (COMPARISON,), required_files=LEAGUE_FILES)]
