"""first-sample: `prmdb query --method sample` on the league, as a whole process, with an empty Numba cache.

The baseline is the same command with the cache that an earlier run filled. Each side's time is the median of three.
Both must agree, within their error, with the league's reference.
"""

import io
import os
from pathlib import Path
from unittest.mock import patch

import pandas as pd

from benchmarks import prmdb_side
from benchmarks.clock import Clock
from benchmarks.peers.football import STRENGTHS
from benchmarks.workload import Answers, Comparison, Job, Measurement, Side, Target, Workload
from benchmarks.workloads.sampled import LEAGUE_FILES, prepare_league, read_league_reference
from benchmarks.workloads.startup import COMMAND

TARGET = "Team.strength"
MAX_EXTRA_SECONDS = 5


def run_query(job: Job, clock: Clock, cache_directory: Path) -> Answers:
    options = ("--db", str(job.db), "--method", "sample", "--seed", str(job.config.seed), "--format", "csv")
    with patch.dict(os.environ, NUMBA_CACHE_DIR=str(cache_directory)):
        output = clock.time_python_process(str(COMMAND), "query", str(job.model), TARGET, *options)
    result = pd.read_csv(io.StringIO(output), dtype={"state": str})
    probabilities = prmdb_side.pivot_result(result, sorted(set(result.variable)), STRENGTHS.tolist())
    return Answers({TARGET: probabilities}, result.error.max())


def get_repetitions(job: Job) -> range:
    return range(1 if job.config.tiny else 3)


def run_with_empty_cache(job: Job, clock: Clock) -> Answers:
    return [run_query(job, clock, job.get_temp_path(f"empty_cache_{index}")) for index in get_repetitions(job)][-1]


def run_with_filled_cache(job: Job, clock: Clock) -> Answers:
    run_query(job, Clock(), cache_directory := job.get_temp_path("filled_cache"))
    return [run_query(job, clock, cache_directory) for _ in get_repetitions(job)][-1]


def is_within_extra_seconds(first: Measurement, second: Measurement | None) -> bool:
    return second is not None and first.seconds <= second.seconds + MAX_EXTRA_SECONDS


COMPARISON = Comparison(
    Side("prmdb", run_with_empty_cache, read_league_reference, needs_warm_up=False),
    Side("the second run", run_with_filled_cache, read_league_reference, needs_warm_up=False),
    Target(f"at most {MAX_EXTRA_SECONDS} s more", condition=is_within_extra_seconds),
)
WORKLOADS = [Workload(34, "first-sample", prepare_league, (COMPARISON,), required_files=LEAGUE_FILES, max_seeds=1)]
