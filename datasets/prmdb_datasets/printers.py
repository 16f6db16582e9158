"""Generator of the printers dataset: rooms of printers and computers that share one power supply."""

from pathlib import Path

import numpy as np
import pandas as pd

from prmdb_datasets.drawing import check_counts, check_fractions, generate_ids, sample_bernoulli
from prmdb_datasets.storing import GeneratedTable, format_provenance, write_database

MODEL = Path(__file__).with_name("printers.yaml")

# P(can_print), indexed by whether the computer is ok, then by whether its room has a working printer.
_CAN_PRINT = np.array([[0.01, 0.02], [0.05, 0.95]], dtype=np.float32)


def generate(
    path: str | Path, rooms: int = 50, printers: int = 10, computers: int = 40, seen: float = 0.1, seed: int = 0
) -> Path:
    """Write a new database to `path`, and return the path. Keys start at 1 and are ordered by room.

    Args:
        printers: The number of printers in each room.
        computers: The number of computers in each room.
        seen: The fraction of `can_print` values that are not NULL.
    """
    check_counts(1, rooms=rooms)
    check_counts(0, printers=printers, computers=computers, seed=seed)
    check_fractions(seen=seen)
    rng = np.random.default_rng(seed)
    computer_count = rooms * computers
    live = rng.random() < 0.99
    has_printer = rng.binomial(printers, 0.2 if live else 0.01, rooms) > 0
    ok = sample_bernoulli(rng, 0.9 if live else 0.05, computer_count)
    can_print = sample_bernoulli(
        rng, _CAN_PRINT[ok.view(np.uint8), has_printer.repeat(computers).view(np.uint8)], computer_count
    )
    return write_database(
        path,
        format_provenance("printers", rooms=rooms, printers=printers, computers=computers, seen=seen, seed=seed),
        GeneratedTable("CREATE TABLE power (id INT PRIMARY KEY)", {"id": generate_ids(1)}),
        GeneratedTable(
            "CREATE TABLE room (id INT PRIMARY KEY, power_id INT NOT NULL REFERENCES power)",
            {"id": generate_ids(rooms), "power_id": generate_ids(1).repeat(rooms)},
        ),
        GeneratedTable(
            "CREATE TABLE printer (id INT PRIMARY KEY, room_id INT NOT NULL REFERENCES room)",
            {"id": generate_ids(rooms * printers), "room_id": generate_ids(rooms).repeat(printers)},
        ),
        GeneratedTable(
            "CREATE TABLE computer (id INT PRIMARY KEY, room_id INT NOT NULL REFERENCES room, can_print BOOLEAN)",
            {
                "id": generate_ids(computer_count),
                "room_id": generate_ids(rooms).repeat(computers),
                "can_print": pd.arrays.BooleanArray(can_print, mask=~sample_bernoulli(rng, seen, computer_count)),
            },
        ),
    )
