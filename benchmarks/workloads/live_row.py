"""live-row: one computer's row of a live view, by key, in the printer network at 5,000 rooms.

The views are made first, untimed. A plain DuckDB client then connects and reads the row. The baseline is prmdb's own
`open` and `query` for its `ok` and `can_print`. Each side's time is the median of five, and both must match the
closed form.
"""

from functools import partial

import duckdb
import numpy as np

from benchmarks import generated, prmdb_side
from benchmarks.clock import Clock
from benchmarks.oracles.printers import compute_marginals, read_building
from benchmarks.workload import Answers, Comparison, Job, Side, Workload, allow_slowdown
from benchmarks.workloads.printers import find_first_unobserved, format_target

ATTRIBUTES = ("ok", "can_print")
REPEAT_COUNT = 5


def read_view(job: Job, clock: Clock) -> Answers:
    building = read_building(job.db)
    key = int(building.computer_keys[find_first_unobserved(building)[1]])
    prmdb_side.open_model(job).infer(live=True)
    for _ in range(REPEAT_COUNT):
        with clock.measure_run(), duckdb.connect(job.db, read_only=True) as connection:
            row = connection.execute("SELECT * FROM posterior.computer WHERE id = ?", [key]).fetchnumpy()
    return Answers({"row": np.concatenate([row[f"{attribute}_true"] for attribute in ATTRIBUTES])})


def query_row(job: Job, clock: Clock) -> Answers:
    building = read_building(job.db)
    texts = [
        format_target(building, (f"Computer.{attribute}", find_first_unobserved(building)[1]))
        for attribute in ATTRIBUTES
    ]
    for _ in range(REPEAT_COUNT):
        with clock.measure_run():
            result = prmdb_side.open_model(job).query(*texts, method="exact")
    return Answers({"row": prmdb_side.pivot_result(result, texts, prmdb_side.TRUE)[:, 0]})


def compute_expected(job: Job) -> Answers:
    building = read_building(job.db)
    posterior, (_, row) = compute_marginals(building), find_first_unobserved(building)
    return Answers({"row": np.array([posterior[f"Computer.{attribute}"][row] for attribute in ATTRIBUTES])})


COMPARISON = Comparison(
    Side("prmdb", read_view, compute_expected),
    Side("`query` for the row", query_row, compute_expected),
    allow_slowdown(2),
)
WORKLOADS = [Workload(9, "live-row", partial(generated.prepare_printers, room_count=5_000), (COMPARISON,))]
