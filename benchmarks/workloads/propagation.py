"""propagation: belief propagation over a million ratings, each between two of 100,000 variables with 5 states.

The ratings are distinct pairs drawn uniformly, with scores drawn from the model. PGMax runs 30 sweeps. prmdb runs until
it converges, to a tolerance that takes at least as many; a note says how many. Both read a DuckDB file and store their
marginals, which must agree to about 0.001. The target includes half of PGMax's peak memory.
"""

from pathlib import Path

import duckdb
import numpy as np
import pandas as pd

from benchmarks import prmdb_side
from benchmarks.clock import Clock
from benchmarks.memory import record_peak_memory
from benchmarks.peers import pgmax_ratings
from benchmarks.peers.pgmax_ratings import PRIOR, STATES, TABLES
from benchmarks.workload import Answers, Comparison, Job, JobConfig, Side, Workload, require_speedup

MODEL = Path(__file__).parents[1] / "models" / "ratings.yaml"


def prepare_job(config: JobConfig) -> Job:
    rng, job = np.random.default_rng(config.seed), Job(config, MODEL, config.directory / "ratings.duckdb")
    student_count, lecturer_count, rating_count = (72, 28, 600) if config.tiny else (72_500, 27_500, 1_000_000)
    student, lecturer = np.divmod(
        rng.choice(student_count * lecturer_count, rating_count, replace=False), lecturer_count
    )
    levels = [rng.choice(STATES, size, p=PRIOR) for size in (student_count, lecturer_count)]
    cumulative = pgmax_ratings.build_score_cpt()[levels[0][student], levels[1][lecturer]].cumsum(axis=1)[:, :-1]
    scores = (rng.random((rating_count, 1)) > cumulative).sum(axis=1)
    ratings = pd.DataFrame({"id": range(rating_count), "student_id": student, "lecturer_id": lecturer, "score": scores})
    with duckdb.connect(job.db) as connection:
        for table, size in zip(TABLES, (student_count, lecturer_count), strict=True):
            connection.from_df(pd.DataFrame({"id": range(size)})).create(table)
        connection.from_df(ratings).create("rating")
    return job


def infer_levels(job: Job, clock: Clock) -> Answers:
    with record_peak_memory(clock), clock.measure_run():
        result = prmdb_side.open_model(job).infer(method="bp", tolerance=1e-8)
    clock.notes.append(result.attrs["notes"][0].split(".")[0].lower())
    marginals = prmdb_side.read_marginals(job.db, dict.fromkeys(("Student.level", "Lecturer.level"), range(STATES)))
    return Answers(marginals.probabilities)


COMPARISON = Comparison(
    Side("prmdb", infer_levels),
    Side("PGMax", pgmax_ratings.infer_levels, slow=True, isolated_peer="pgmax"),
    require_speedup(4).add_condition(
        "in half the memory", lambda ours, peer: 2 * ours.peak_bytes[0] <= peer.peak_bytes[0]
    ),
)
WORKLOADS = [Workload(22, "propagation", prepare_job, (COMPARISON,), max_seeds=1)]
