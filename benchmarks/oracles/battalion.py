"""The battalion model's parameters, and the closed-form distribution of `next_mission` when there are no damage
reports.

A table holds the probability of true, or has a last axis of states. Units are conditionally independent given the hit
and the shelter, so the count in a group is a mixture of binomials.
"""

from itertools import product
from math import comb, prod
from pathlib import Path

import numpy as np

from benchmarks.peers.storage import read_columns

FIRE = ("none", "light", "heavy")
MISSIONS = ("hide", "move", "launch")
ROLES = ("launch", "defend", "move")
MIN_BATTERIES = 3

HILLY, WOODED, FOGGY = 0.3, 0.4, 0.2
SHELTERED = np.array([0.2, 0.8])
GOOD_HIDING = np.array([[0.1, 0.7], [0.7, 0.95]])
UNDER_FIRE = np.array([0.7, 0.2, 0.1])
CURRENT_MISSION = np.array([0.5, 0.3, 0.2])
HIT = np.array([0.01, 0.1, 0.45])
# By whether the unit is armoured, its battery hit, and its environment sheltered.
DAMAGED = np.array([[[0.02, 0.02], [0.65, 0.45]], [[0.02, 0.02], [0.45, 0.25]]])
OPERATIONAL = np.array([0.97, 0.1])
REPORTED = np.array([0.7, 0.2])
# By whether the unit is reported, and damaged.
REPORTED_DAMAGED = np.array([[0, 0], [0.02, 0.9]])


def compute_size_prior(max_units: int) -> np.ndarray:
    """Return the probability of each group size from 1 to `max_units`."""
    weights = np.arange(1, max_units + 1) ** 2
    return weights / weights.sum()


def build_next_mission_cpt() -> np.ndarray:
    """Return the CPT, indexed by the fire, the current mission, and whether the battalion can launch, defend
    and move.
    """
    table = np.empty((3, 3, 2, 2, 2, 3))
    # Later assignments override earlier ones, so the model's cases appear in reverse order.
    table[...] = [0.9, 0.08, 0.02]
    table[:, :, :, :, 1] = [0.35, 0.6, 0.05]
    table[:, :, 1] = [0.1, 0.1, 0.8]
    table[:, MISSIONS.index("launch"), 1] = [0.2, 0.4, 0.4]
    table[FIRE.index("heavy"), :, :, 0, 1] = [0.1, 0.85, 0.05]
    return table


def compute_next_mission(db: Path, max_units: int) -> np.ndarray:
    """Return the distribution of `next_mission` for a database of one battalion, whose groups have up to `max_units`
    units.
    """
    (mission,) = read_columns(db, "FROM battalion")["current_mission"]
    groups = read_columns(db, "FROM unit_group")
    shelter = HILLY * SHELTERED[1] + (1 - HILLY) * SHELTERED[0]
    table, total = build_next_mission_cpt()[:, MISSIONS.index(mission)], np.zeros(len(MISSIONS))
    for fire, sheltered in product(range(len(FIRE)), (0, 1)):
        effective = np.array(
            [
                [_compute_effective_probability(damage_probability, max_units) for damage_probability in row]
                for row in DAMAGED[:, :, sheltered]
            ]
        )
        # The joint distribution of how many batteries can launch, defend and move.
        counts = {(0, 0, 0): UNDER_FIRE[fire] * (shelter if sheltered else 1 - shelter)}
        for battery in np.unique(groups["battery_id"]):
            armour = [
                groups["armoured"][(groups["battery_id"] == battery) & (groups["role"] == role)] for role in ROLES
            ]
            counts = _add_battery(
                counts, [effective[is_armoured.astype(int)].prod(axis=0) for is_armoured in armour], HIT[fire]
            )
        for count, weight in counts.items():
            total += weight * table[fire][tuple(int(battery_count >= MIN_BATTERIES) for battery_count in count)]
    return total


def _compute_effective_probability(damaged: float, max_units: int) -> float:
    """Return the probability that at least half of a group's units are operational."""
    operational_probability = damaged * OPERATIONAL[1] + (1 - damaged) * OPERATIONAL[0]
    return sum(
        probability
        * comb(size, working)
        * operational_probability**working
        * (1 - operational_probability) ** (size - working)
        for size, probability in enumerate(compute_size_prior(max_units), start=1)
        for working in range((size + 1) // 2, size + 1)
    )


def _add_battery(counts: dict, ability_probabilities: list[np.ndarray], hit: float) -> dict:
    """Return the joint distribution `counts` after adding one battery.

    `ability_probabilities` holds, for each role, the probability that the battery can perform it when not hit and when
    hit.
    """
    updated_counts: dict = {}
    for abilities in product((0, 1), repeat=len(ROLES)):
        by_hit = prod(
            probability if is_able else 1 - probability
            for probability, is_able in zip(ability_probabilities, abilities, strict=True)
        )
        for count, weight in counts.items():
            new_count = tuple(np.add(count, abilities).tolist())
            updated_counts[new_count] = updated_counts.get(new_count, 0) + weight * np.dot(by_hit, [1 - hit, hit])
    return updated_counts
