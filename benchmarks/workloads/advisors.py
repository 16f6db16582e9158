"""advisors: every marginal of a million students, each with a generic advisor, and half of `published` seen.

The baseline is prmdb on the same rows, with the advisor summed out of the model by hand. Both must match Bayes' rule.
"""

import shutil
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd

from benchmarks import prmdb_side
from benchmarks.clock import Clock
from benchmarks.peers.storage import read_columns
from benchmarks.workload import Answers, Comparison, Job, JobConfig, Side, Workload, allow_slowdown

MODELS = Path(__file__).parents[1] / "models"
CHECKED_STATES = dict.fromkeys(["Student.smart", "Student.published"], prmdb_side.TRUE)
SMART, PUBLISHED_IF_SMART = 0.4, 0.74
PUBLISHED = SMART * PUBLISHED_IF_SMART + (1 - SMART) * 0.28


def prepare_job(config: JobConfig) -> Job:
    job = Job(config, MODELS / "advisors.yaml", config.directory / "advisors.duckdb")
    rng, size = np.random.default_rng(config.seed), 20 if config.tiny else 1_000_000
    published = pd.arrays.BooleanArray(rng.random(size) < PUBLISHED, mask=rng.random(size) < 0.5)
    with duckdb.connect(job.db) as connection:
        connection.execute("CREATE TABLE student (id INT PRIMARY KEY, published BOOLEAN)")
        connection.append("student", pd.DataFrame({"id": np.arange(size), "published": published}))
    # Each side stores its posteriors beside its rows.
    shutil.copy(job.db, _get_baseline_job(job).db)
    return job


def _get_baseline_job(job: Job) -> Job:
    return job._replace(model=MODELS / "advisors_by_hand.yaml", db=job.get_temp_path("by_hand.duckdb"))


def run_baseline(job: Job, clock: Clock) -> Answers:
    return prmdb_side.run_infer(_get_baseline_job(job), clock, CHECKED_STATES, method="exact")


def compute_expected(job: Job) -> Answers:
    observations = read_columns(job.db, "SELECT coalesce(published::INT, 2) AS seen FROM student ORDER BY id")["seen"]
    smart = SMART * np.array([(1 - PUBLISHED_IF_SMART) / (1 - PUBLISHED), PUBLISHED_IF_SMART / PUBLISHED, 1])
    return Answers(
        {"Student.smart": smart[observations], "Student.published": np.array([0, 1, PUBLISHED])[observations]}
    )


GENERIC = Side("prmdb", partial(prmdb_side.run_infer, checked_states=CHECKED_STATES, method="exact"), compute_expected)
COMPARISON = Comparison(
    GENERIC, Side("prmdb, advisor summed out by hand", run_baseline, compute_expected), allow_slowdown(1.5)
)
WORKLOADS = [Workload(15, "advisors", prepare_job, (COMPARISON,))]
