"""whatif-league: every outcome of each of the 89 unplayed games, with every team's strength as a target, to ±0.01.

The baseline is prmdb's own `query`, once for each scenario, in a random order; what it has not reached in 8 seconds is
charged at the same rate. The scenarios that it reached must agree with `whatif` within their errors, and the
`baseline` column must agree with the reference.
"""

import math

import numpy as np
import pandas as pd
from sqlglot import exp

from benchmarks import prmdb_side
from benchmarks.clock import Clock
from benchmarks.peers import football
from benchmarks.workload import Answers, Comparison, Job, JobConfig, Side, Workload, require_speedup
from benchmarks.workloads.sampled import LEAGUE_FILES, get_tolerance, prepare_league, read_league_reference

TARGET = "Team.strength"
SCENARIOS_FILE = "scenarios.csv"
QUERY_TIMEOUT = 8


def prepare_job(config: JobConfig) -> Job:
    job = prepare_league(config)
    games = football.read_games(job.db)
    unplayed = games[games.outcome.isna()].merge(pd.DataFrame({"value": football.RESULTS}), how="cross")
    key = unplayed.home + ", " + unplayed.away
    columns = {"action": "observe", "class": "Game", "key": key, "attribute": "result", "value": unplayed.value}
    scenarios = pd.DataFrame({"scenario": key + ": " + unplayed.value, **columns})
    shuffled = scenarios.sample(3 if config.tiny else len(scenarios), random_state=config.seed)
    shuffled.to_csv(job.get_temp_path(SCENARIOS_FILE), index=False)
    return job


def run_whatif(job: Job, clock: Clock) -> Answers:
    with clock.measure_run():
        result = prmdb_side.open_model(job).whatif(
            job.get_temp_path(SCENARIOS_FILE), target=[TARGET], tolerance=get_tolerance(job), seed=job.config.seed
        )
    by_scenario = {str(name): rows for name, rows in result.groupby("scenario")}
    probabilities = {name: _extract_strengths(rows) for name, rows in by_scenario.items()}
    probabilities[TARGET] = _extract_strengths(next(iter(by_scenario.values())), "baseline")
    # `error` is that of the change, and the baseline has one of its own.
    return Answers(probabilities, math.hypot(result.error.max(), get_tolerance(job)))


def query_scenarios(job: Job, clock: Clock) -> Answers:
    results = {}
    with clock.measure_run():
        project, scenarios = prmdb_side.open_model(job), pd.read_csv(job.get_temp_path(SCENARIOS_FILE))
        for index in clock.iterate_scenarios(QUERY_TIMEOUT, len(scenarios)):
            name, key, value = scenarios.iloc[index][["scenario", "key", "value"]]
            game = ", ".join(exp.Literal.string(team).sql() for team in key.split(", "))
            given = [f"Game[{game}].result = '{value}'"]
            results[name] = project.query(TARGET, given=given, tolerance=get_tolerance(job), seed=job.config.seed + 1)
    return Answers({name: _extract_strengths(result) for name, result in results.items()}, get_tolerance(job))


def _extract_strengths(result: pd.DataFrame, column: str = "probability") -> np.ndarray:
    return prmdb_side.pivot_result(result, sorted(set(result.variable)), football.STRENGTHS.tolist(), column)


COMPARISON = Comparison(
    Side("prmdb", run_whatif, read_league_reference),
    Side("`query` for each scenario", query_scenarios, slow=True),
    require_speedup(30),
)
WORKLOADS = [Workload(11, "whatif-league", prepare_job, (COMPARISON,), required_files=LEAGUE_FILES)]
