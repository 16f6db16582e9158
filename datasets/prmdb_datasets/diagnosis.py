"""Generator of the diagnosis dataset: computers, and attempts to start a program, read a file or print on each.

The components of a computer are generic instances, and have no rows.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from prmdb_datasets.drawing import check_counts, generate_ids, sample_bernoulli
from prmdb_datasets.storing import GeneratedTable, format_provenance, write_database

MODEL = Path(__file__).with_name("diagnosis.yaml")

_KINDS = ["desktop", "laptop", "other"]
_EVENTS = ["start", "read", "print", "read"]


def generate(path: str | Path, computers: int = 20, seed: int = 0) -> Path:
    """Write a new database to `path`, and return the path. Keys start at 1.

    Computer 1 is fixed: an old desktop that starts and prints, but cannot read.
    """
    check_counts(1, computers=computers)
    check_counts(0, seed=seed)
    rng = np.random.default_rng(seed)
    kinds, old = rng.choice(_KINDS, computers, p=[0.5, 0.4, 0.1]), sample_bernoulli(rng, 0.3, computers)
    capabilities = _sample_capabilities(rng, kinds, old)
    success_probabilities = np.where(np.column_stack([capabilities[event] for event in _EVENTS]), 0.99, 0.05)
    succeeded = rng.random(success_probabilities.shape) < success_probabilities
    kinds[0], old[0], succeeded[0] = "desktop", True, [event != "read" for event in _EVENTS]
    return write_database(
        path,
        format_provenance("diagnosis", computers=computers, seed=seed),
        GeneratedTable(
            "CREATE TABLE computer (id INT PRIMARY KEY, kind TEXT NOT NULL, old BOOLEAN)",
            {"id": generate_ids(computers), "kind": pd.Categorical(kinds), "old": old},
        ),
        GeneratedTable(
            """CREATE TABLE event (id INT PRIMARY KEY, computer_id INT NOT NULL REFERENCES computer,
               kind TEXT NOT NULL, succeeded BOOLEAN)""",
            {
                "id": generate_ids(succeeded.size),
                "computer_id": generate_ids(computers).repeat(len(_EVENTS)),
                "kind": pd.Categorical(np.tile(_EVENTS, computers)),
                "succeeded": succeeded.ravel(),
            },
        ),
    )


def _sample_capabilities(rng: np.random.Generator, kinds: np.ndarray, old: np.ndarray) -> dict[str, np.ndarray]:
    """For each event kind, sample whether all the components that it requires work in each computer."""

    def sample_flags(probability: float | np.ndarray) -> np.ndarray:
        return sample_bernoulli(rng, probability, len(old))

    def sample_conditional(condition: np.ndarray, if_true: float, if_false: float) -> np.ndarray:
        return sample_flags(np.where(condition, if_true, if_false))

    powered = sample_conditional(sample_conditional(old, 0.1, 0.01), 0.4, 0.995)
    hot = sample_conditional(sample_conditional(old, 0.15, 0.02), 0.9, 0.03)
    hard_drive = ~sample_conditional(hot, 0.25, 0.01) & sample_conditional(
        sample_flags(0.02) | sample_flags(0.03), 0.3, 0.999
    )
    solid_state = sample_conditional(sample_conditional(hot, 0.06, 0.02), 0.2, 0.999)
    drive = np.where(
        kinds == "desktop", hard_drive, np.where(kinds == "laptop", solid_state, sample_conditional(hot, 0.8, 0.96))
    )
    running = powered & ~sample_flags(0.02)
    return {
        "start": running,
        "read": running & drive,
        "print": running & sample_flags(0.95) & ~sample_flags(0.08) & ~sample_flags(0.02),
    }
