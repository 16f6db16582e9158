"""Closed-form posteriors of the printer network.

All other variables are independent given the power and whether each room has a working printer.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.peers.storage import read_columns

POWER = 0.99
PRINTER_OK = np.array([0.01, 0.2])  # by power
COMPUTER_OK = np.array([0.05, 0.9])  # by power
CAN_PRINT = np.array([[0.01, 0.02], [0.05, 0.95]])  # by ok, then has_printer
PRINTS = np.outer(1 - COMPUTER_OK, CAN_PRINT[0]) + np.outer(COMPUTER_OK, CAN_PRINT[1])  # by power, then has_printer
UNOBSERVED = -1

# An attribute, such as "Printer.ok", and a position among its class's rows in the order of their keys.
Variable = tuple[str, int]


class Building(NamedTuple):
    """The rows in key order. Rooms are numbered from 0, and `observations` is 0, 1 or UNOBSERVED for each computer."""

    printer_keys: np.ndarray
    printer_rooms: np.ndarray
    computer_keys: np.ndarray
    computer_rooms: np.ndarray
    observations: np.ndarray


class Scenarios(NamedTuple):
    """One row per scenario: the indices of the `computers` whose `can_print` it observes, and the observed `values`."""

    computers: np.ndarray
    values: np.ndarray
    targets: list[Variable]


def read_building(db: Path) -> Building:
    rooms = read_columns(db, "SELECT id FROM room ORDER BY id")["id"]
    printers = read_columns(db, "SELECT id, room_id FROM printer ORDER BY id")
    computers = read_columns(db, "SELECT id, room_id, coalesce(can_print::INT, -1) AS seen FROM computer ORDER BY id")
    return Building(
        printers["id"],
        rooms.searchsorted(printers["room_id"]),
        computers["id"],
        rooms.searchsorted(computers["room_id"]),
        computers["seen"],
    )


def compute_marginals(building: Building) -> dict[str, np.ndarray]:
    """Return the posterior probability of true for every row of every attribute."""
    rooms, observations = building.computer_rooms, building.observations
    any_printer_probability = 1 - (1 - PRINTER_OK) ** np.bincount(building.printer_rooms)[:, None]
    true_counts, false_counts = (np.bincount(rooms, observations == value)[:, None, None] for value in (1, 0))
    # The axes are room, power and has_printer.
    log_joint = (
        np.log(np.stack([1 - any_printer_probability, any_printer_probability], -1))
        + true_counts * np.log(PRINTS)
        + false_counts * np.log1p(-PRINTS)
    )
    log_room = np.logaddexp.reduce(log_joint, axis=2)
    log_power = np.log([1 - POWER, POWER]) + log_room.sum(0)
    power = np.exp(log_power - np.logaddexp.reduce(log_power))
    joint = np.exp(log_joint - log_room[..., None]) * power[:, None]

    def compute_expectation(cells: np.ndarray) -> np.ndarray:
        return (joint * cells).sum((1, 2))

    ok = COMPUTER_OK[:, None]
    ok_by_observation = np.stack(
        [
            compute_expectation(ok * (1 - CAN_PRINT[1]) / (1 - PRINTS)),
            compute_expectation(ok * CAN_PRINT[1] / PRINTS),
            compute_expectation(ok),
        ]
    )
    return {
        "Power.live": power[1:],
        "Printer.ok": (joint[..., 1] * PRINTER_OK / any_printer_probability).sum(1)[building.printer_rooms],
        "Computer.ok": ok_by_observation[observations, rooms],
        "Computer.has_printer": joint[..., 1].sum(1)[rooms],
        "Computer.can_print": np.where(observations == UNOBSERVED, compute_expectation(PRINTS)[rooms], observations),
    }


def evaluate_scenarios(building: Building, scenarios: Scenarios) -> dict[str, np.ndarray]:
    """Return the posterior probability of each target under each scenario."""
    answers = {}
    for index, (computers, values) in enumerate(zip(scenarios.computers, scenarios.values, strict=True)):
        observations = building.observations.copy()
        observations[computers] = values
        posterior = compute_marginals(building._replace(observations=observations))
        answers[f"scenario {index}"] = np.array([posterior[name][row] for name, row in scenarios.targets])
    return answers
