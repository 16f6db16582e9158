"""Generator of the battalion dataset: battalions of four batteries, each with eleven groups of generic units."""

from pathlib import Path

import numpy as np
import pandas as pd

from prmdb_datasets.drawing import check_counts, check_fractions, generate_ids, sample_bernoulli, sample_categorical
from prmdb_datasets.storing import GeneratedTable, format_provenance, write_database

MODEL = Path(__file__).with_name("battalion.yaml")

_BATTERIES = 4
_GROUPS = pd.DataFrame(
    [
        ("launchers", "launch", True),
        ("reloaders", "launch", False),
        ("command", "launch", True),
        ("radars", "launch", False),
        ("guns", "defend", True),
        ("interceptors", "defend", True),
        ("guards", "defend", False),
        ("tankers", "move", False),
        ("trucks", "move", False),
        ("workshops", "move", False),
        ("scouts", "move", True),
    ],
    columns=["kind", "role", "armoured"],
)
_FIRE = ["none", "light", "heavy"]
_MISSIONS = ["hide", "move", "launch"]


def generate(path: str | Path, battalions: int = 2, seen: float = 0.2, seed: int = 0) -> Path:
    """Write a new database to `path`, and return the path. Each pair of battalions shares an environment.

    Keys start at 1, so batteries 1 to 4 belong to battalion 1, of which only `current_mission` is observed. The others
    also have `under_fire`, and `damage_reports` for the fraction `seen` of their groups.
    """
    check_counts(1, battalions=battalions)
    check_counts(0, seed=seed)
    check_fractions(seen=seen)
    rng = np.random.default_rng(seed)
    environment_indices = np.arange(battalions) // 2
    battalion_indices = np.arange(battalions).repeat(_BATTERIES)
    battery_indices = np.arange(len(battalion_indices)).repeat(len(_GROUPS))
    groups = {name: np.tile(column, len(battalion_indices)) for name, column in _GROUPS.items()}
    missions = sample_categorical(rng, _MISSIONS, np.tile([0.5, 0.3, 0.2], (battalions, 1)), np.full(battalions, True))
    fire = rng.choice(len(_FIRE), battalions, p=[0.7, 0.2, 0.1])
    hit = sample_bernoulli(rng, np.array([0.01, 0.1, 0.45])[fire[battalion_indices]], len(battalion_indices))
    reports = _sample_damage_reports(
        rng, environment_indices[battalion_indices[battery_indices]], hit[battery_indices], groups["armoured"]
    )
    is_observed = sample_bernoulli(rng, seen, len(reports)) & (battalion_indices[battery_indices] > 0)
    return write_database(
        path,
        format_provenance("battalion", battalions=battalions, seen=seen, seed=seed),
        GeneratedTable(
            "CREATE TABLE environment (id INT PRIMARY KEY)", {"id": generate_ids(environment_indices[-1] + 1)}
        ),
        GeneratedTable(
            """CREATE TABLE battalion (id INT PRIMARY KEY, environment_id INT NOT NULL REFERENCES environment,
               current_mission TEXT, under_fire TEXT)""",
            {
                "id": generate_ids(battalions),
                "environment_id": environment_indices + 1,
                "current_mission": missions,
                "under_fire": pd.Categorical.from_codes(np.append(-1, fire[1:]), pd.Index(_FIRE)),
            },
        ),
        GeneratedTable(
            "CREATE TABLE battery (id INT PRIMARY KEY, battalion_id INT NOT NULL REFERENCES battalion)",
            {"id": generate_ids(len(battalion_indices)), "battalion_id": battalion_indices + 1},
        ),
        GeneratedTable(
            """CREATE TABLE unit_group (battery_id INT REFERENCES battery, kind TEXT, role TEXT NOT NULL,
               armoured BOOLEAN NOT NULL, damage_reports INT, PRIMARY KEY (battery_id, kind))""",
            {
                "battery_id": battery_indices + 1,
                **{str(name): column for name, column in groups.items()},
                "damage_reports": pd.arrays.IntegerArray(reports, mask=~is_observed),
            },
        ),
    )


def _sample_damage_reports(
    rng: np.random.Generator, environment_indices: np.ndarray, hit: np.ndarray, armoured: np.ndarray
) -> np.ndarray:
    """Sample the number of damage reports of each group. Each array argument has one element for each group."""
    environment_count = environment_indices[-1] + 1
    hilly, wooded, foggy = (sample_bernoulli(rng, probability, environment_count) for probability in (0.3, 0.4, 0.2))
    sheltered = sample_bernoulli(rng, np.where(hilly, 0.8, 0.2), environment_count)[environment_indices]
    hidden = sample_bernoulli(rng, np.array([0.1, 0.7, 0.95])[wooded.astype(int) + foggy], environment_count)[
        environment_indices
    ]
    damage_probability = np.where(hit, np.array([0.65, 0.45, 0.25])[armoured.astype(int) + sheltered], 0.02)
    sizes = np.arange(1, 5)
    size = rng.choice(sizes, len(hit), p=sizes**2 / (sizes**2).sum())
    return rng.binomial(size, np.where(hidden, 0.2, 0.7) * (0.9 * damage_probability + 0.02 * (1 - damage_probability)))
