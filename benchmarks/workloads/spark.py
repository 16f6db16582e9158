"""spark: every marginal of the printer network for 250,000 rooms, from Parquet files into tables of Spark's catalog.

Each side starts a Spark of its own, with two executor processes of one core and 1 GB each. The driver's heap is fixed
at 512 MB, and Spark does not start with less than 450 MB. A side first does 25,000 rooms, which warms the executors,
and then the timed run. The peak memory of prmdb's own process may grow by a tenth between the two sizes.

The peer is the SQL of printers-huge, in Spark's dialect. prmdb also checks the keys, the references and the
observations, and takes a checksum of each table. Every answer must match the closed form. It needs Java and
`prmdb[spark]`.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import duckdb

import prmdb
from benchmarks import generated
from benchmarks.clock import Clock
from benchmarks.memory import record_peak_memory
from benchmarks.peers import handwritten_sql
from benchmarks.private_spark import run_spark
from benchmarks.workload import Answers, Comparison, Job, JobConfig, Side, Workload, allow_slowdown
from benchmarks.workloads.printers import CHECKED_STATES, compute_expected

ROOM_COUNTS = (25_000, 250_000)
DRIVER_HEAP = "512m"
MAX_SECONDS = 400
MAX_MEMORY_GROWTH = 1.1
TABLES = ("power", "room", "printer", "computer")
# Spark declares no foreign keys.
REFERENCES = {"room": "power", "printer": "room", "computer": "room"}

# Maps (session, schema, class, attribute) to a frame of each row's key and its probability of `true`.
MarginalReader = Callable[[Any, str, str, str], Any]


def prepare_job(config: JobConfig) -> Job:
    """Write a directory of Parquet files for each size. The job's database is the last size's, for the closed form."""
    for room_count in _get_room_counts(config):
        (directory := config.directory / str(room_count)).mkdir()
        job = generated.prepare_printers(config._replace(directory=directory), room_count)
        with duckdb.connect(job.db, read_only=True) as connection:
            for table in TABLES:
                connection.table(table).write_parquet(str(directory / f"{table}.parquet"))
    text = job.model.read_text()
    for table, target in REFERENCES.items():
        line = f"    table: {table}\n"
        text = text.replace(line, f"{line}    references: {{{target}: {{to: {target.title()}, via: {target}_id}}}}\n")
    (model := config.directory / "printers.yaml").write_text(text)
    return Job(config, model, job.db)


def _get_room_counts(config: JobConfig) -> tuple[int, ...]:
    return ROOM_COUNTS[-1:] if config.tiny else ROOM_COUNTS


def _run_on_spark(
    write_marginals: Callable[[Any, Job, str], None],
    read_marginal: MarginalReader,
    job: Job,
    clock: Clock,
    records_memory: bool,
) -> Answers:
    """Time `write_marginals`, which writes to the schema that it is given, and collect the results with
    `read_marginal`.
    """
    with (
        tempfile.TemporaryDirectory(dir=job.config.directory, ignore_cleanup_errors=True) as directory,
        run_spark(Path(directory), quick=False, driver_memory=DRIVER_HEAP) as (session, _),
    ):
        for room_count in _get_room_counts(job.config):
            for table in TABLES:
                session.read.parquet(str(job.get_temp_path(f"{room_count}/{table}.parquet"))).createOrReplaceTempView(
                    table
                )
            with (
                record_peak_memory(clock if records_memory else Clock()),
                (clock if room_count == ROOM_COUNTS[-1] else Clock()).measure_run(),
            ):
                write_marginals(session, job, schema := f"rooms_{room_count}")
        probabilities = {}
        for name in CHECKED_STATES:
            read_marginal(session, schema, *name.split(".")).toDF("key", "p").write.parquet(f"{directory}/{name}")
            probabilities[name] = (
                duckdb.read_parquet(f"{directory}/{name}/*.parquet").order("key::INT").fetchnumpy()["p"]
            )
        return Answers(probabilities)


def _run_infer(session: Any, job: Job, schema: str) -> None:
    prmdb.open(job.model, db=session).infer(schema=schema)


def _read_views(session: Any, schema: str, owner: str, attribute: str) -> Any:
    view = session.table(f"{schema}.{owner}")
    if f"{attribute}_true" in view.columns:
        return view.select("id", f"{attribute}_true")
    predicate = f"class = '{owner}' AND attribute = '{attribute}' AND state = 'true'"
    return session.table(f"{schema}.marginals").where(predicate).select("key", "probability")


def _run_handwritten_sql(session: Any, job: Job, schema: str) -> None:
    handwritten_sql.infer_printers_on_spark(session, schema)


def _read_tables(session: Any, schema: str, owner: str, attribute: str) -> Any:
    return session.table(f"{schema}.{owner}").selectExpr("1" if owner == "Power" else "id", attribute)


_PRMDB_SIDE = Side(
    "prmdb",
    partial(_run_on_spark, _run_infer, _read_views, records_memory=True),
    compute_expected,
    max_seconds=MAX_SECONDS,
    needs_warm_up=False,
)
_PEER_SIDE = Side(
    "SQL by hand",
    partial(_run_on_spark, _run_handwritten_sql, _read_tables, records_memory=False),
    compute_expected,
    slow=True,
    max_seconds=MAX_SECONDS,
    needs_warm_up=False,
)
_TARGET = allow_slowdown(3).add_condition(
    "in the memory of 25,000 rooms", lambda ours, _: ours.peak_bytes[-1] <= MAX_MEMORY_GROWTH * ours.peak_bytes[0]
)
WORKLOADS = [Workload(23, "spark", prepare_job, (Comparison(_PRMDB_SIDE, _PEER_SIDE, _TARGET),), max_seeds=1)]
