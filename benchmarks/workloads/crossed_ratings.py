"""crossed-ratings: the mean and the sd of every rater's and item's effect, from normal ratings in Parquet files.

There are 30 million ratings, 300,000 raters and 30,000 items, some of which are far more popular than others. prmdb
has a memory limit of 500 MB. Every mean and a few sds must match SciPy's conjugate gradients. The run in memory would
need more than a side's 8 GB, so the ratio to it is taken on a million ratings, where its exact sds also check all
of prmdb's. crossed-spark has 3 million on a Spark with two executor processes, against DuckDB.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import duckdb

import prmdb
from benchmarks.clock import Clock
from benchmarks.memory import record_peak_memory
from benchmarks.oracles import crossed_effects
from benchmarks.private_spark import run_spark
from benchmarks.workload import Answers, Comparison, Job, JobConfig, Side, Target, Workload, allow_slowdown

ROW_COUNT, TINY_ROW_COUNT = 30_000_000, 4_000
MAX_SECONDS, MAX_PEAK_BYTES = 600, 10**9
MODEL = """
classes:
  Rater: {table: rater, attributes: {effect: {p: {normal: 0, sd: 0.4}}}}
  Item: {table: item, attributes: {effect: {p: {normal: 0, sd: 0.5}}}}
  Rating:
    table: rating
    references: {rater: {to: Rater, via: rater_id}, item: {to: Item, via: item_id}}
    attributes: {y: {p: {normal: 3 + rater.effect + item.effect, sd: 1}}}
"""
_MACROS_SQL = """
    CREATE MACRO uniform(key, stream) AS (hash(hash(key, stream, {seed}))::DOUBLE + 1) / pow(2, 64);
    CREATE MACRO normal(key, stream) AS sqrt(-2 * ln(uniform(key, stream))) * cos(2 * pi() * uniform(key, -stream));
"""
_RATINGS_SQL = """
    SELECT *, 3 + 0.4 * normal(rater_id, 3) + 0.5 * normal(item_id, 4) + normal(id, 5) AS y
    FROM (
        SELECT range AS id, (hash(range) % {rater_count})::BIGINT AS rater_id,
            floor(pow(uniform(range, 2), 2) * {item_count})::BIGINT % {item_count} AS item_id
        FROM range({row_count})
    )
"""


def prepare_job(config: JobConfig, row_count: int) -> Job:
    row_count = TINY_ROW_COUNT if config.tiny else row_count
    rater_count, item_count = row_count // 100, row_count // 1000
    queries = {
        "rater": f"SELECT range AS id FROM range({rater_count})",
        "item": f"SELECT range AS id FROM range({item_count})",
        "rating": _RATINGS_SQL.format(rater_count=rater_count, item_count=item_count, row_count=row_count),
    }
    (directory := config.directory / "tables").mkdir()
    with duckdb.connect() as connection:
        connection.execute(_MACROS_SQL.format(seed=config.seed))
        for table, query in queries.items():
            connection.sql(query).write_parquet(str(directory / f"{table}.parquet"))
    (model_path := config.directory / "ratings.yaml").write_text(MODEL, encoding="utf-8")
    return Job(config, model_path, directory)


def run_query(job: Job, clock: Clock, db: Any = None, **options: Any) -> Answers:
    with record_peak_memory(clock), clock.measure_run():
        effects = prmdb.open(job.model, db=db or job.db).query(
            "Rater.effect", "Item.effect", seed=job.config.seed, **options
        )
    means, sds = effects["mean"].to_numpy(), effects.sd.to_numpy()
    return Answers({"means": means, "sds": sds, "some sds": sds[crossed_effects.SD_INDICES]}, effects.error.max())


def compute_expected(job: Job) -> Answers:
    return crossed_effects.solve_effects(job.db, intercept=3, rater_sd=0.4, item_sd=0.5)


def run_on_spark(job: Job, clock: Clock) -> Answers:
    with (
        tempfile.TemporaryDirectory(dir=job.config.directory, ignore_cleanup_errors=True) as directory,
        run_spark(Path(directory), quick=False) as (session, _),
    ):
        for path in job.db.iterdir():
            session.read.parquet(str(path)).createOrReplaceTempView(path.stem)
        return run_query(job, clock, session)


def _make_workload(name: str, row_count: int, comparison: Comparison) -> Workload:
    prepare, size = partial(prepare_job, row_count=row_count), f"{row_count // 10**6} million"
    return Workload(29, name, prepare, (comparison,), size, max_seeds=1)


_LIMITED = Side("prmdb", partial(run_query, memory_limit="500MB"), compute_expected, max_seconds=MAX_SECONDS)
# A million ratings might be grounded within the limit, so the executor is named.
_LIMITED_SQL = Side("prmdb", partial(run_query, memory_limit="500MB", executor="duckdb"), compute_expected)
_IN_MEMORY = Side("prmdb in memory", partial(run_query, memory_limit="8GB", executor="numpy"), slow=True)
_SPARK = Side("prmdb", run_on_spark, max_seconds=MAX_SECONDS, needs_warm_up=False)
_DUCKDB = Side("prmdb in DuckDB", partial(run_query, executor="duckdb"))
_WITHIN_LIMIT = Target("finishes in under 1 GB", condition=lambda ours, _: ours.peak_bytes[0] < MAX_PEAK_BYTES)
WORKLOADS = [
    _make_workload("crossed-ratings", ROW_COUNT, Comparison(_LIMITED, None, _WITHIN_LIMIT)),
    _make_workload("crossed-ratings", ROW_COUNT // 30, Comparison(_LIMITED_SQL, _IN_MEMORY, allow_slowdown(10))),
    _make_workload("crossed-spark", ROW_COUNT // 10, Comparison(_SPARK, _DUCKDB, Target("agrees within the errors"))),
]
