"""coins: the distribution of the count of 1,000 coins with different biases, then each coin given that half are heads.

pyAgrum gets a manually built balanced tree of sums. prmdb also runs 10,000 and 100,000 coins, each against its
own time for a tenth as many. Its times are medians of three. Every answer must match the Poisson-binomial
recurrence.
"""

from functools import partial
from itertools import pairwise
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd

from benchmarks import prmdb_side
from benchmarks.clock import Clock
from benchmarks.oracles import coins
from benchmarks.peers import agrum_coins
from benchmarks.workload import Answers, Comparison, Job, JobConfig, Side, Workload, allow_slowdown, require_speedup

MODEL = Path(__file__).parents[1] / "models" / "coins.yaml"
COUNT = "count_if(Coin.heads)"
SCALES = (1, 10, 100)
REPEAT_COUNT = 3


def prepare_job(config: JobConfig) -> Job:
    job = Job(config, MODEL, config.directory / "coins.duckdb")
    rng, size = np.random.default_rng(config.seed), 20 if config.tiny else 1_000
    for scale in SCALES:
        coin_count = scale * size
        with duckdb.connect(_select_database(job, scale).db) as connection:
            connection.execute("CREATE TABLE coin (id INT PRIMARY KEY, bias DOUBLE)")
            connection.append(
                "coin", pd.DataFrame({"id": range(coin_count), "bias": rng.uniform(0.1, 0.9, coin_count)})
            )
    return job


def _select_database(job: Job, scale: int) -> Job:
    return job._replace(db=job.get_temp_path(f"coins_x{scale}.duckdb")) if scale > 1 else job


def query_count_and_posteriors(job: Job, clock: Clock, scale: int = 1) -> Answers:
    job = _select_database(job, scale)
    size = len(coins.read_biases(job.db))
    for _ in range(1 if job.config.tiny else REPEAT_COUNT):
        with clock.measure_run():
            project = prmdb_side.open_model(job)
            count = project.query(COUNT, method="exact")
            heads = project.query("Coin.heads", given=[f"{COUNT} = {size // 2}"], method="exact")
    return Answers(
        {
            "count": prmdb_side.pivot_result(count, [COUNT], range(size + 1))[0],
            "Coin.heads": prmdb_side.pivot_result(
                heads, [f"Coin[{key}].heads" for key in range(size)], prmdb_side.TRUE
            )[:, 0],
        }
    )


def compute_expected(job: Job, scale: int = 1) -> Answers:
    return coins.compute_count_and_posteriors(_select_database(job, scale).db)


PEER = Side("pyAgrum, a tree of 1,000 coins", agrum_coins.query_count_and_posteriors, compute_expected, slow=True)
SIDES = [
    Side(
        f"prmdb, {1_000 * scale:,}",
        partial(query_count_and_posteriors, scale=scale),
        partial(compute_expected, scale=scale),
    )
    for scale in SCALES
]
COMPARISONS = (
    Comparison(SIDES[0], PEER, require_speedup(200)),
    *(Comparison(larger, smaller, allow_slowdown(20)) for smaller, larger in pairwise(SIDES)),
)
WORKLOADS = [Workload(8, "coins", prepare_job, COMPARISONS, max_seeds=1)]
