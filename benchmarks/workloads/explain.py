"""explain: `can_print` of one unobserved computer, in the printer network at 250 × 10 × 40 with 10% observed.

That is about 1,000 observations, all relevant through the shared power. `explain` retracts each one, and also ranks all
32,000 unobserved attributes. The baseline is prmdb's `query`. Each side's time is the median of five runs. The
posterior and the ten largest leave-one-out changes must match the closed form.
"""

from functools import partial

import numpy as np

from benchmarks import generated, prmdb_side
from benchmarks.clock import Clock
from benchmarks.oracles.printers import UNOBSERVED, compute_marginals, read_building
from benchmarks.workload import Answers, Comparison, Job, Side, Workload, allow_slowdown
from benchmarks.workloads.printers import compute_expected_marginal, find_first_unobserved, format_target

REPEAT_COUNT, TOP_COUNT = 5, 10


def run_explain(job: Job, clock: Clock) -> Answers:
    building = read_building(job.db)
    variable = find_first_unobserved(building)
    for _ in range(REPEAT_COUNT):
        with clock.measure_run():
            result = prmdb_side.open_model(job).explain(
                format_target(building, variable), top=TOP_COUNT, method="exact"
            )
    answer, without = (result[(result.kind == kind) & (result.state == "true")] for kind in ("answer", "without"))
    return Answers(
        {variable[0]: answer.probability.to_numpy(), "changes": _select_largest_changes(without.delta.to_numpy())}
    )


def run_query(job: Job, clock: Clock) -> Answers:
    building = read_building(job.db)
    variable = find_first_unobserved(building)
    text = format_target(building, variable)
    for _ in range(REPEAT_COUNT):
        with clock.measure_run():
            result = prmdb_side.open_model(job).query(text, method="exact")
    return Answers({variable[0]: prmdb_side.pivot_result(result, [text], prmdb_side.TRUE)[0]})


def compute_expected(job: Job) -> Answers:
    building = read_building(job.db)
    name, row = find_first_unobserved(building)
    answer, rows = compute_marginals(building)[name][[row]], np.arange(len(building.observations))
    without = [
        compute_marginals(
            building._replace(observations=np.where(rows == retracted_row, UNOBSERVED, building.observations))
        )[name][row]
        for retracted_row in rows[building.observations != UNOBSERVED]
    ]
    return Answers({name: answer, "changes": _select_largest_changes(np.array(without) - answer)})


def _select_largest_changes(deltas: np.ndarray) -> np.ndarray:
    """Return the TOP_COUNT `deltas` of largest magnitude, padded with zeros."""
    deltas = np.append(deltas, np.zeros(TOP_COUNT))
    return deltas[np.argsort(-abs(deltas), kind="stable")[:TOP_COUNT]]


COMPARISON = Comparison(
    Side("prmdb", run_explain, compute_expected),
    Side("`query`", run_query, compute_expected_marginal),
    allow_slowdown(10),
)
WORKLOADS = [Workload(21, "explain", partial(generated.prepare_printers, room_count=250), (COMPARISON,))]
