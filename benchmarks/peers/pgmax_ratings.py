"""The ratings model in PGMax: one group of pairwise factors, and 30 sweeps compiled ahead of time."""

import time

import numpy as np

from benchmarks.clock import Clock
from benchmarks.isolated import call_isolated
from benchmarks.memory import record_peak_memory
from benchmarks.peers.storage import read_columns, store_marginals
from benchmarks.workload import Answers, Job

STATES, SWEEPS, DAMPING = 5, 30, 0.5
TABLES = ("student", "lecturer")
PRIOR = np.array([0.1, 0.2, 0.4, 0.2, 0.1])
# The residual error after 30 sweeps in single precision.
ERROR = 1e-3


def build_score_cpt() -> np.ndarray:
    """Return the CPT of a score, indexed by the student's level and the lecturer's level."""
    student, lecturer, score = np.ogrid[:STATES, :STATES, :STATES]
    weights = np.exp(-((score - (student + lecturer) / 2) ** 2) / 2)
    return weights / weights.sum(axis=2, keepdims=True)


def infer_levels(job: Job, clock: Clock) -> Answers:
    answers, clock.durations, clock.notes, clock.peak_bytes = call_isolated("pgmax", _run_pgmax, job)
    return answers


def _run_pgmax(job: Job) -> tuple[Answers, list[float], list[str], list[int]]:
    import jax
    import jax.extend.backend
    from pgmax import fgraph, fgroup, infer, vgroup

    # PGMax 0.6.1 uses a name that JAX has since moved.
    jax.lib.xla_bridge = jax.extend.backend
    # The backend starts on first use, which is not part of the job.
    jax.jit(jax.numpy.exp)(0.0).block_until_ready()
    clock = Clock()

    with record_peak_memory(clock), clock.measure_run():
        student_count, lecturer_count = (len(read_columns(job.db, f"SELECT id FROM {table}")["id"]) for table in TABLES)
        ratings = read_columns(job.db, "SELECT student_id, lecturer_id, score FROM rating")
        variables = vgroup.NDVarArray(num_states=STATES, shape=(student_count + lecturer_count,))
        handles = [variables[index] for index in range(student_count + lecturer_count)]
        pairs = zip(ratings["student_id"].tolist(), (ratings["lecturer_id"] + student_count).tolist(), strict=True)
        graph = fgraph.FactorGraph(variable_groups=variables)
        graph.add_factors(
            fgroup.PairwiseFactorGroup(
                variables_for_factors=[[handles[first], handles[second]] for first, second in pairs],
                log_potential_matrix=np.log(build_score_cpt()).transpose(2, 0, 1)[ratings["score"]],
            )
        )
        engine = infer.build_inferer(graph.bp_state, backend="bp")
        initial_arrays = engine.init(evidence_updates={variables: np.tile(np.log(PRIOR), (len(handles), 1))})
        arrays = (initial_arrays.log_potentials, initial_arrays.ftov_msgs, initial_arrays.evidence)

        def run_sweeps(arrays: tuple) -> jax.Array:
            final_arrays = engine.run(infer.BPArrays(*arrays), num_iters=SWEEPS, damping=DAMPING, temperature=1.0)
            return infer.get_marginals(engine.get_beliefs(final_arrays))[variables]

        compiled = jax.jit(run_sweeps).lower(arrays).compile()
        start_time = time.perf_counter()
        marginals = np.asarray(compiled(arrays), float)
        clock.notes.append(f"the sweeps alone took {time.perf_counter() - start_time:.3g} s")
        probabilities = {"Student.level": marginals[:student_count], "Lecturer.level": marginals[student_count:]}
        store_marginals(job.get_temp_path("pgmax.duckdb"), probabilities)
    return Answers(probabilities, ERROR), clock.durations, clock.notes, clock.peak_bytes
