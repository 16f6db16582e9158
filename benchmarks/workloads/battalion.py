"""battalion: the next mission of one battalion of 4 batteries × 11 groups, of which only the current mission is known.

A group has from 1 to 4 units, or to 25. pyAgrum gets the ground network, with counts as chains. prmdb also does groups
of 1 to 100 units, against its own time for 4. Each time is the median of five, except pyAgrum's at 25, and every
answer must match the closed form.
"""

from functools import partial
from pathlib import Path

from ruamel.yaml import YAML

import prmdb_datasets
from benchmarks import prmdb_side
from benchmarks.clock import Clock
from benchmarks.oracles import battalion
from benchmarks.peers import agrum_battalion
from benchmarks.workload import Answers, Comparison, Job, JobConfig, Side, Workload, allow_slowdown, require_speedup

TARGET = "Battalion[1].next_mission"
SMALL_GROUP_SIZE, MEDIUM_GROUP_SIZE, LARGE_GROUP_SIZE = 4, 25, 100
REPEAT_COUNT = 5


def prepare_job(config: JobConfig) -> Job:
    db = prmdb_datasets.battalion.generate(config.directory / "battalion.duckdb", battalions=1, seed=config.seed)
    job, yaml = Job(config, prmdb_datasets.battalion.MODEL, db), YAML()
    document = yaml.load(job.model)
    for max_units in (SMALL_GROUP_SIZE, MEDIUM_GROUP_SIZE, LARGE_GROUP_SIZE):
        document["classes"]["Group"]["attributes"]["size"]["states"]["to"] = max_units
        yaml.dump(document, _get_model_path(job, max_units))
    return job


def _get_model_path(job: Job, max_units: int) -> Path:
    return job.get_temp_path(f"battalion_{max_units}.yaml")


def query_next_mission(job: Job, clock: Clock, max_units: int) -> Answers:
    for _ in range(REPEAT_COUNT):
        with clock.measure_run():
            result = prmdb_side.open_model(job._replace(model=_get_model_path(job, max_units))).query(
                TARGET, method="exact"
            )
    return Answers({TARGET: prmdb_side.pivot_result(result, [TARGET], battalion.MISSIONS)[0]})


def compute_expected(job: Job, max_units: int) -> Answers:
    return Answers({TARGET: battalion.compute_next_mission(job.db, max_units)})


def _make_prmdb_side(max_units: int) -> Side:
    return Side(
        f"prmdb, up to {max_units} units",
        partial(query_next_mission, max_units=max_units),
        partial(compute_expected, max_units=max_units),
    )


def _make_comparison(max_units: int, repeat_count: int, speedup: int) -> Comparison:
    peer = partial(agrum_battalion.query_next_mission, target=TARGET, max_units=max_units, repeat_count=repeat_count)
    return Comparison(
        _make_prmdb_side(max_units),
        Side(f"pyAgrum, up to {max_units} units", peer, _make_prmdb_side(max_units).compute_expected),
        require_speedup(speedup),
    )


PEER_COMPARISONS = (
    _make_comparison(SMALL_GROUP_SIZE, REPEAT_COUNT, speedup=2),
    _make_comparison(MEDIUM_GROUP_SIZE, 1, speedup=30),
)
GROWTH_COMPARISON = Comparison(
    _make_prmdb_side(LARGE_GROUP_SIZE), _make_prmdb_side(SMALL_GROUP_SIZE), allow_slowdown(5)
)
WORKLOADS = [
    Workload(13, "battalion", prepare_job, PEER_COMPARISONS),
    Workload(14, "battalion", prepare_job, (GROWTH_COMPARISON,)),
]
