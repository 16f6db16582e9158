"""Posteriors of the real league and InstEval data, from long Gibbs runs."""

import pandas as pd

from benchmarks.workload import Answers, Job

STANDARD_ERRORS = {"league": 0.0002, "insteval": 0.0011}


def read_reference(name: str, job: Job) -> Answers:
    """Return an array for each attribute, with a row per key and a column per state, both in ascending order."""
    table = pd.read_csv(job.config.data_directory / "reference" / f"{name}.csv")
    probabilities = {
        str(variable): rows.pivot(index="key", columns="state", values="probability").to_numpy()
        for variable, rows in table.groupby(table["class"] + "." + table["attribute"])
    }
    return Answers(probabilities, 1.96 * STANDARD_ERRORS[name])
