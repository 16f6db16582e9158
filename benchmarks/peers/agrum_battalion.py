"""The battalion model in pyAgrum: a ground network with the maximum number of units per group, and counts as chains of
sums.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from benchmarks.clock import Clock
from benchmarks.oracles import battalion as numbers
from benchmarks.peers.agrum import AgrumNetwork, gum, make_boolean_cpt
from benchmarks.workload import Answers, Job

_AND = make_boolean_cpt([[0, 0], [0, 1]])


class BattalionNetwork:
    """The ground network. `nodes` maps query expressions to node ids, and `evidence` holds the stored observations."""

    def __init__(self, db: Path, max_units: int) -> None:
        self.network, self._max_units = AgrumNetwork(), max_units
        self.nodes: dict[str, int] = {}
        self.evidence: dict[int, int] = {}
        with duckdb.connect(db, read_only=True) as connection:
            self._groups = _group_rows(connection, "unit_group", "battery_id")
            self._batteries = _group_rows(connection, "battery", "battalion_id")
            environments = _group_rows(connection, "battalion", "environment_id")
        for environment, battalions in environments.items():
            environment_nodes = self._add_environment(environment)
            for battalion in battalions:
                self._add_battalion(battalion, environment_nodes)

    def compute_posterior(self, name: str, given: dict[str, int] | None = None) -> np.ndarray:
        engine = gum.LazyPropagation(self.network.net)
        engine.setEvidence(
            self.evidence | {self.nodes[expression]: state for expression, state in (given or {}).items()}
        )
        engine.setTargets({self.nodes[name]})
        return np.array(engine.posterior(self.nodes[name]).tolist())

    def _register_node(self, name: str, node: int, observed_value: Any = None, states: Sequence[Any] = ()) -> int:
        self.nodes[name] = node
        if observed_value in states:
            self.evidence[node] = states.index(observed_value)
        return node

    def _add_environment(self, key: int) -> tuple[int, int]:
        add_node = self.network.add_cpt_node
        hilly, wooded, foggy = (
            add_node([], make_boolean_cpt(probability))
            for probability in (numbers.HILLY, numbers.WOODED, numbers.FOGGY)
        )
        hiding = self._register_node(
            f"Environment[{key}].hiding", add_node([wooded, foggy], make_boolean_cpt(numbers.GOOD_HIDING))
        )
        return add_node([hilly], make_boolean_cpt(numbers.SHELTERED)), hiding

    def _add_battalion(self, row: dict, environment_nodes: tuple[int, int]) -> None:
        add_node, name = self.network.add_cpt_node, f"Battalion[{row['id']}]"
        fire = self._register_node(
            f"{name}.under_fire", add_node([], numbers.UNDER_FIRE), row["under_fire"], numbers.FIRE
        )
        mission = add_node([], numbers.CURRENT_MISSION)
        self._register_node(f"{name}.current_mission", mission, row["current_mission"], numbers.MISSIONS)
        batteries = [
            self._add_battery(battery["id"], fire, environment_nodes) for battery in self._batteries[row["id"]]
        ]
        threshold_cpt = make_boolean_cpt(np.arange(len(batteries) + 1) >= numbers.MIN_BATTERIES)
        abilities = [
            add_node([self._add_count(role_nodes)], threshold_cpt) for role_nodes in zip(*batteries, strict=True)
        ]
        self._register_node(
            f"{name}.next_mission", add_node([fire, mission, *abilities], numbers.build_next_mission_cpt())
        )

    def _add_battery(self, key: int, fire: int, environment_nodes: tuple[int, int]) -> list[int]:
        """Add a battery and return, for each role, the node for whether it can perform that role."""
        hit = self._register_node(
            f"Battery[{key}].hit", self.network.add_cpt_node([fire], make_boolean_cpt(numbers.HIT))
        )
        ability_nodes: dict[str, int] = {}
        for group in self._groups[key]:
            effective, role = self._add_group(group, hit, *environment_nodes), group["role"]
            ability_nodes[role] = (
                self.network.add_cpt_node([ability_nodes[role], effective], _AND)
                if role in ability_nodes
                else effective
            )
        return [ability_nodes[role] for role in numbers.ROLES]

    def _add_group(self, row: dict, hit: int, sheltered: int, hiding: int) -> int:
        """Add a group and return the node for whether it is effective."""
        add_node, name = self.network.add_cpt_node, f"Group[{row['battery_id']}, {row['kind']}]"
        sizes, counts = np.arange(1, self._max_units + 1), np.arange(self._max_units + 1)
        size = self._register_node(f"{name}.size", add_node([], numbers.compute_size_prior(self._max_units)))
        operational, reports = [], []
        for unit_number in sizes:
            # A unit whose number exceeds the group's size adds to neither count.
            is_present = sizes >= unit_number
            damaged = add_node([hit, sheltered], make_boolean_cpt(numbers.DAMAGED[int(row["armoured"])]))
            reported = add_node([size, hiding], make_boolean_cpt(np.outer(is_present, numbers.REPORTED)))
            operational.append(add_node([size, damaged], make_boolean_cpt(np.outer(is_present, numbers.OPERATIONAL))))
            reports.append(add_node([reported, damaged], make_boolean_cpt(numbers.REPORTED_DAMAGED)))
        self._register_node(f"{name}.damage_reports", self._add_count(reports), row["damage_reports"], counts.tolist())
        return add_node([size, self._add_count(operational)], make_boolean_cpt(2 * counts >= sizes[:, None]))

    def _add_count(self, terms: Sequence[int]) -> int:
        total, *others = terms
        for term in others:
            total = self.network.add_sum_node([total, term])
        return total


def _group_rows(connection: duckdb.DuckDBPyConnection, table: str, owner: str) -> dict[int, list[dict]]:
    """Return the rows of `table`, grouped by the column `owner`."""
    relation, rows = connection.table(table), defaultdict(list)
    for cells in relation.fetchall():
        row = dict(zip(relation.columns, cells, strict=True))
        rows[row[owner]].append(row)
    return rows


def query_next_mission(job: Job, clock: Clock, target: str, max_units: int, repeat_count: int) -> Answers:
    for _ in range(repeat_count):
        with clock.measure_run():
            answer = BattalionNetwork(job.db, max_units).compute_posterior(target)
    return Answers({target: answer})
