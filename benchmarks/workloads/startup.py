"""startup: the university demo's first `prmdb query`, as a whole process that prints its table.

The baseline is a process that only imports duckdb, sqlglot, numpy and typer. Each side's time is the median of nine.
The same command with `--format csv` must give the marginals that `infer` stores.
"""

import io
import sysconfig
from pathlib import Path

import pandas as pd

from benchmarks import generated, prmdb_side
from benchmarks.clock import Clock
from benchmarks.workload import Answers, Comparison, Job, Side, Workload, allow_slowdown

COMMAND = Path(sysconfig.get_path("scripts")) / "prmdb"
TARGET = "Professor.good_teacher"


def get_repetitions(job: Job) -> range:
    return range(1 if job.config.tiny else 9)


def run_query(job: Job, clock: Clock) -> Answers:
    arguments = (str(COMMAND), "query", str(job.model), TARGET, "--db", str(job.db))
    for _ in get_repetitions(job):
        clock.time_python_process(*arguments)
    result = pd.read_csv(io.StringIO(Clock().time_python_process(*arguments, "--format", "csv")), dtype={"state": str})
    return Answers({TARGET: prmdb_side.pivot_result(result, sorted(set(result.variable)), prmdb_side.TRUE)[:, 0]})


def time_imports(job: Job, clock: Clock) -> None:
    for _ in get_repetitions(job):
        clock.time_python_process("-c", "import duckdb, sqlglot, numpy, typer")


def compute_expected(job: Job) -> Answers:
    return prmdb_side.run_infer(job, Clock(), {TARGET: prmdb_side.TRUE}, method="exact")


COMPARISON = Comparison(
    Side("prmdb", run_query, compute_expected), Side("the imports alone", time_imports), allow_slowdown(2)
)
WORKLOADS = [Workload(4, "startup", generated.prepare_university, (COMPARISON,))]
