"""pedigree, pedigree-x10: all marginals of a risk allele among the 28,081 people of the Minnesota breast cancer study.

Both sides read the CSV file and store every marginal in a DuckDB file. prmdb is given the whole table. pyAgrum is given
one family at a time, split by hand. Ten copies are the same people again under new ids. The two must agree to rounding.
pyAgrum may time out on ten copies, so those must also repeat prmdb's answers for one.

pedigree-duckdb, pedigree-x100: ten and a hundred copies from a Parquet file with `executor="duckdb"`, within 1 GB. On
ten the peer is the NumPy executor under the same limit. Every side must repeat the answers for one copy.
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import prmdb_side
from benchmarks.clock import Clock
from benchmarks.memory import record_peak_memory
from benchmarks.peers import agrum_pedigree
from benchmarks.workload import (
    Answers,
    Comparison,
    Job,
    JobConfig,
    Side,
    Target,
    Workload,
    allow_slowdown,
    require_speedup,
)

MODEL, PEOPLE = "models/pedigree.yaml", "data/pedigree/minnbreast.csv"
MEMORY_LIMIT, MEMORY_LIMIT_BYTES, MAX_LIMITED_SECONDS = "1GB", 10**9, 600
CHECKED_STATES: prmdb_side.CheckedStates = {
    "Person.from_father": prmdb_side.TRUE,
    "Person.from_mother": prmdb_side.TRUE,
    "Person.affected": prmdb_side.TRUE,
    "Person.copies": range(3),
}


def prepare_job(config: JobConfig, copy_count: int, is_parquet: bool = False) -> Job:
    people = pd.read_csv(config.data_directory / PEOPLE, dtype_backend="numpy_nullable")
    if config.tiny:
        people = people[people.famid.isin(people.famid.unique()[:5])]
    ids = people[["id", "fatherid", "motherid", "famid"]]
    stride = ids.to_numpy().max()
    # An id of 0 is an unknown parent in every copy.
    renumbered = (ids.where(ids == 0, ids + copy * stride) for copy in range(copy_count))
    copies = pd.concat(renumbered).join(people.drop(columns=ids.columns))[people.columns]
    path = config.directory / ("minnbreast.parquet" if is_parquet else "minnbreast.csv")
    (copies.to_parquet if is_parquet else copies.to_csv)(path, index=False)
    return Job(config, config.data_directory / MODEL, path)


run_infer = partial(prmdb_side.run_infer, checked_states=CHECKED_STATES, method="exact")


def compute_expected(job: Job, copy_count: int) -> Answers | None:
    """Return prmdb's answers for one copy of the data, repeated `copy_count` times, or None for a single copy."""
    if copy_count == 1:
        return None
    with tempfile.TemporaryDirectory(dir=job.config.directory) as directory:
        single_copy = run_infer(prepare_job(job.config._replace(directory=Path(directory)), 1), Clock())
    return Answers(
        {name: np.concatenate([marginals] * copy_count) for name, marginals in single_copy.probabilities.items()}
    )


def _make_workload(name: str, copy_count: int) -> Workload:
    peer = Side("pyAgrum, split into families", agrum_pedigree.compute_marginals, slow=True)
    comparison = Comparison(
        Side("prmdb", run_infer, partial(compute_expected, copy_count=copy_count)), peer, require_speedup(20)
    )
    return Workload(
        1, name, partial(prepare_job, copy_count=copy_count), (comparison,), required_files=(MODEL, PEOPLE), max_seeds=1
    )


def run_limited_infer(job: Job, clock: Clock, executor: str) -> Answers:
    output_path = job.get_temp_path(f"{executor}.duckdb")
    with record_peak_memory(clock), clock.measure_run():
        prmdb_side.open_model(job).infer(out=output_path, method="exact", executor=executor, memory_limit=MEMORY_LIMIT)
    return prmdb_side.read_marginals(output_path, CHECKED_STATES)


def _make_executor_workload(name: str, copy_count: int, target: Target, has_peer: bool) -> Workload:
    expected = partial(compute_expected, copy_count=copy_count)
    sql_side, numpy_side = (
        Side(side_name, partial(run_limited_infer, executor=executor), expected, max_seconds=MAX_LIMITED_SECONDS)
        for side_name, executor in (("prmdb", "duckdb"), ("the NumPy executor", "numpy"))
    )
    prepare, comparison = (
        partial(prepare_job, copy_count=copy_count, is_parquet=True),
        Comparison(sql_side, numpy_side if has_peer else None, target),
    )
    return Workload(30, name, prepare, (comparison,), required_files=(MODEL, PEOPLE), max_seeds=1)


_WITHIN_LIMIT = Target("finishes within 1 GB", condition=lambda ours, _: ours.peak_bytes[0] <= MEMORY_LIMIT_BYTES)
WORKLOADS = [
    _make_workload("pedigree", 1),
    _make_workload("pedigree-x10", 10),
    _make_executor_workload("pedigree-duckdb", 10, allow_slowdown(3), has_peer=True),
    _make_executor_workload("pedigree-x100", 100, _WITHIN_LIMIT, has_peer=False),
]
