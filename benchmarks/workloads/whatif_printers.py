"""whatif-printers: 10,000 scenarios, each observing 3 more computers, with 5 targets, at 50 × 10 × 40.

prmdb reads the scenarios from a Parquet file. pyAgrum changes soft evidence in a junction tree that it keeps, on the
ground network and then with each room's `exists` shared by hand; what it has not reached in 10 seconds is charged at
the same rate. prmdb must match the closed form on every scenario, and pyAgrum must match prmdb on those that it ran.
"""

from functools import partial

import duckdb
import numpy as np
import pandas as pd

from benchmarks import generated, prmdb_side
from benchmarks.clock import Clock
from benchmarks.oracles.printers import UNOBSERVED, Building, Scenarios, evaluate_scenarios, read_building
from benchmarks.peers import agrum_printers
from benchmarks.workload import Answers, Comparison, Job, JobConfig, Side, Workload, require_speedup
from benchmarks.workloads.printers import format_target

SCENARIOS_FILE = "scenarios.parquet"
OBSERVATION_COUNT, TARGET_COUNT = 3, 5


def draw_scenarios(building: Building, config: JobConfig) -> Scenarios:
    rng, scenario_count = np.random.default_rng(config.seed), 10 if config.tiny else 10_000
    unobserved = np.flatnonzero(building.observations == UNOBSERVED)
    computers = np.array([rng.choice(unobserved, OBSERVATION_COUNT, replace=False) for _ in range(scenario_count)])
    candidates = [("Printer.ok", row) for row in range(len(building.printer_keys))]
    candidates += [
        (name, row) for name in ("Computer.ok", "Computer.has_printer") for row in range(len(building.observations))
    ]
    targets = [candidates[index] for index in rng.choice(len(candidates), TARGET_COUNT, replace=False)]
    return Scenarios(computers, rng.integers(0, 2, computers.shape), targets)


def prepare_job(config: JobConfig) -> Job:
    job = generated.prepare_printers(config, room_count=50)
    building = read_building(job.db)
    scenarios = draw_scenarios(building, config)
    columns = {
        "scenario": np.repeat([f"scenario {index}" for index in range(len(scenarios.values))], OBSERVATION_COUNT),
        "action": "observe",
        "class": "Computer",
        "key": building.computer_keys[scenarios.computers.ravel()].astype(str),
        "attribute": "can_print",
        "value": np.where(scenarios.values.ravel(), "true", "false"),
    }
    duckdb.from_df(pd.DataFrame(columns)).write_parquet(str(job.get_temp_path(SCENARIOS_FILE)))
    return job


def run_whatif(job: Job, clock: Clock) -> Answers:
    building = read_building(job.db)
    texts = [format_target(building, target) for target in draw_scenarios(building, job.config).targets]
    with clock.measure_run():
        result = prmdb_side.open_model(job).whatif(job.get_temp_path(SCENARIOS_FILE), target=texts, method="exact")
    table = result[result.state == "true"].pivot(index="scenario", columns="variable", values="probability")
    return Answers(dict(zip(table.index, table[texts].to_numpy(), strict=True)))


def run_agrum_scenarios(job: Job, clock: Clock, shared: bool) -> Answers:
    return agrum_printers.evaluate_scenarios(job, clock, draw_scenarios(read_building(job.db), job.config), shared)


def compute_expected(job: Job) -> Answers:
    building = read_building(job.db)
    return Answers(evaluate_scenarios(building, draw_scenarios(building, job.config)))


PRMDB_SIDE = Side("prmdb", run_whatif, compute_expected)
COMPARISONS = (
    Comparison(
        PRMDB_SIDE, Side("pyAgrum", partial(run_agrum_scenarios, shared=False), slow=True), require_speedup(100)
    ),
    Comparison(
        PRMDB_SIDE,
        Side("pyAgrum, `exists` shared", partial(run_agrum_scenarios, shared=True), slow=True),
        require_speedup(20),
    ),
)
WORKLOADS = [Workload(10, "whatif-printers", prepare_job, COMPARISONS, max_seeds=1)]
