"""grades: all marginals for 100,000 students with 10 registrations each, about half of them graded.

Both sides read a DuckDB file and store every marginal in it. The peer is SQL written for this one model, which checks
nothing about the data. The two must agree to rounding.
"""

from functools import partial

from benchmarks import generated, prmdb_side
from benchmarks.peers import handwritten_sql
from benchmarks.workload import Comparison, Side, Workload, allow_slowdown

CHECKED_STATES = {
    "Student.smart": prmdb_side.TRUE,
    "Registration.understands": prmdb_side.TRUE,
    "Registration.grade": ("C", "B", "A"),
}
COMPARISON = Comparison(
    Side("prmdb", partial(prmdb_side.run_infer, checked_states=CHECKED_STATES, method="exact")),
    Side("SQL by hand", handwritten_sql.infer_grades),
    allow_slowdown(1.5),
)
WORKLOADS = [Workload(3, "grades", partial(generated.prepare_grades, student_count=100_000), (COMPARISON,))]
