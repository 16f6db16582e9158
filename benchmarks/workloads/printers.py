"""The printer network of Torti and Wuillemin, sized as rooms × printers per room × computers per room.

printers-all: every marginal at 50 × 10 × 40 (6,501 variables), with 10% of `can_print` observed. pyAgrum gets the
ground network, and then one in which each room's `exists` is shared manually.

printers-one: `can_print` of one unobserved computer, at 40 × 6 × 200, and at 500 × 10 × 40 with 5% observed (with 10%,
pyAgrum underflows).

printers-huge: every marginal for 250,000 rooms (32.5 million variables). The peer is handwritten SQL for this model.
Both sides are limited to 2 GB.

Every side starts from a DuckDB file, and every answer must match the closed form.
"""

from functools import partial

import numpy as np

from benchmarks import generated, prmdb_side
from benchmarks.clock import Clock
from benchmarks.oracles.printers import UNOBSERVED, Building, Variable, compute_marginals, read_building
from benchmarks.peers import agrum_printers, handwritten_sql
from benchmarks.workload import Answers, Comparison, Job, Side, Workload, allow_slowdown, require_speedup

CHECKED_STATES = dict.fromkeys(
    ["Power.live", "Printer.ok", "Computer.ok", "Computer.has_printer", "Computer.can_print"], prmdb_side.TRUE
)
MEMORY_LIMIT = "2GB"


def format_target(building: Building, variable: Variable) -> str:
    owner, attribute = variable[0].split(".")
    keys = building.printer_keys if owner == "Printer" else building.computer_keys
    return f"{owner}[{keys[variable[1]]}].{attribute}"


def find_first_unobserved(building: Building) -> Variable:
    return "Computer.can_print", int(np.flatnonzero(building.observations == UNOBSERVED)[0])


def query_one_marginal(job: Job, clock: Clock) -> Answers:
    building = read_building(job.db)
    variable = find_first_unobserved(building)
    text = format_target(building, variable)
    with clock.measure_run():
        result = prmdb_side.open_model(job).query(text, method="exact")
    return Answers({variable[0]: prmdb_side.pivot_result(result, [text], prmdb_side.TRUE)[0]})


def query_one_marginal_in_agrum(job: Job, clock: Clock) -> Answers:
    return agrum_printers.compute_one_marginal(job, clock, find_first_unobserved(read_building(job.db)))


def compute_expected(job: Job) -> Answers:
    return Answers(compute_marginals(read_building(job.db)))


def compute_expected_marginal(job: Job) -> Answers:
    building = read_building(job.db)
    name, row = find_first_unobserved(building)
    return Answers({name: compute_marginals(building)[name][[row]]})


def _make_all_workload() -> Workload:
    infer = Side(
        "prmdb", partial(prmdb_side.run_infer, checked_states=CHECKED_STATES, method="exact"), compute_expected
    )
    ground = Side("pyAgrum", partial(agrum_printers.compute_marginals, shared=False), compute_expected, slow=True)
    shared = Side(
        "pyAgrum, `exists` shared", partial(agrum_printers.compute_marginals, shared=True), compute_expected, slow=True
    )
    comparisons = (Comparison(infer, ground, require_speedup(200)), Comparison(infer, shared, require_speedup(30)))
    return Workload(5, "printers-all", partial(generated.prepare_printers, room_count=50), comparisons)


def _make_one_workload(
    room_count: int, printer_count: int, computer_count: int, observed_fraction: float, speedup: int
) -> Workload:
    query, peer = (
        Side("prmdb", query_one_marginal, compute_expected_marginal),
        Side("pyAgrum", query_one_marginal_in_agrum, compute_expected_marginal, slow=True),
    )
    prepare = partial(
        generated.prepare_printers,
        room_count=room_count,
        printer_count=printer_count,
        computer_count=computer_count,
        observed_fraction=observed_fraction,
    )
    size = f"{room_count} × {printer_count} × {computer_count}"
    return Workload(6, "printers-one", prepare, (Comparison(query, peer, require_speedup(speedup)),), size)


def _make_huge_workload() -> Workload:
    infer = Side(
        "prmdb",
        partial(prmdb_side.run_infer, checked_states=CHECKED_STATES, method="exact", memory_limit=MEMORY_LIMIT),
        compute_expected,
    )
    peer = Side("SQL by hand", partial(handwritten_sql.infer_printers, memory_limit=MEMORY_LIMIT), compute_expected)
    return Workload(
        7,
        "printers-huge",
        partial(generated.prepare_printers, room_count=250_000),
        (Comparison(infer, peer, allow_slowdown(1.5)),),
    )


WORKLOADS = [
    _make_all_workload(),
    _make_one_workload(40, 6, 200, observed_fraction=0.1, speedup=15),
    _make_one_workload(500, 10, 40, observed_fraction=0.05, speedup=60),
    _make_huge_workload(),
]
