"""Helpers that run prmdb in a workload and read its results for the agreement checks."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pandas as pd

import prmdb
from benchmarks.clock import Clock
from benchmarks.workload import Answers, Job

# For each attribute to check, such as "Student.smart", the states whose probabilities are compared.
CheckedStates = Mapping[str, Sequence[object]]
TRUE = ("true",)


def open_model(job: Job) -> Any:
    return prmdb.open(job.model, db=job.db)


def run_infer(job: Job, clock: Clock, checked_states: CheckedStates, **options: Any) -> Answers:
    """Time `open` and `infer`. The posteriors are written to the source database if it is DuckDB, or else to a new
    file.
    """
    out = None if job.db.suffix == ".duckdb" else job.get_temp_path("results.duckdb")
    with clock.measure_run():
        open_model(job).infer(out=out, seed=job.config.seed, **options)
    return read_marginals(out or job.db, checked_states)


def read_marginals(db: Path, checked_states: CheckedStates) -> Answers:
    """Read an array for each attribute, with a row per key in ascending order, and a column per state if there are
    several.
    """
    probabilities, error = {}, 0.0
    with duckdb.connect(db, read_only=True) as connection:
        for name, states in checked_states.items():
            sums = ", ".join("coalesce(sum(probability) FILTER (state = ?), 0)" for _ in states)
            query = f"""SELECT max(error), {sums} FROM posterior.marginals WHERE class = ? AND attribute = ?
                        GROUP BY key ORDER BY try_cast(key AS BIGINT), key"""
            errors, *columns = connection.execute(query, [*map(str, states), *name.split(".")]).fetchnumpy().values()
            probabilities[name] = np.column_stack(columns) if len(columns) > 1 else np.asarray(columns[0])
            error = max(error, np.asarray(errors).max(initial=0))
    return Answers(probabilities, error)


def pivot_result(
    result: pd.DataFrame, variables: Sequence[str], states: Sequence[object], column: str = "probability"
) -> np.ndarray:
    """Return `column` of `result` as a variables × states array. A missing state is 0, and a missing variable raises
    KeyError.
    """
    table = result.pivot(index="variable", columns="state", values=column).loc[list(variables)]
    return table.reindex(columns=list(map(str, states))).fillna(0).to_numpy()
