"""Greedy weighted min-fill elimination ordering for small, dense graphs, with randomized restarts."""

import heapq
import math
import random
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from prmdb.arrays import FloatArray, IntArray, compute_offsets, concat_ints
from prmdb.budget import check_deadline

# Examining one pair of neighbors takes about as long as eliminating this many cells.
_CELLS_PER_PAIR = 2
# The search may take about this fraction of the time that executing its best order would take.
_SEARCH_TIME_FRACTION = 0.25
_MAX_TRIALS = 60
# If a trial exceeds the cost limit by this margin (log2 of cells), no order is assumed to fit.
_INFEASIBILITY_MARGIN = 10


class InteractionGraph(NamedTuple):
    """An undirected interaction graph with precedence constraints.

    Attributes:
        edge_sources: The first endpoint of each edge, sorted. Each edge is listed in both directions.
        edge_targets: The second endpoint of each edge.
        weights: The log2 cardinality of each variable.
        elimination_weights: Each variable's weight in its own bucket, which is 0 if it is eliminated by substitution.
        dependents: Variables that must be eliminated after the corresponding entry of `prerequisites`.
        prerequisites: See `dependents`.
    """

    edge_sources: IntArray
    edge_targets: IntArray
    weights: FloatArray
    elimination_weights: FloatArray
    dependents: IntArray
    prerequisites: IntArray


class MinFillOrdering:
    """An elimination order that repeatedly selects the variable with the least weighted fill-in.

    A variable whose bucket would exceed `max_cost` (log2 of cells) is not eliminated. Without a `seed`, fill edges are
    weighted by log cardinalities. With one, they are weighted by cardinalities, the scores are randomly perturbed, and
    two of every three seeds divide the fill by the degree.
    """

    def __init__(self, graph: InteractionGraph, max_cost: float, seed: int | None = None) -> None:
        variable_count, edge_targets = len(graph.weights), graph.edge_targets.tolist()
        starts = compute_offsets(np.bincount(graph.edge_sources, minlength=variable_count)).tolist()
        self.neighbors = [set(edge_targets[start:end]) for start, end in pairwise(starts)]
        self.weights, self.elimination_weights, self.max_cost = (
            graph.weights.tolist(),
            graph.elimination_weights.tolist(),
            max_cost,
        )
        self.costs, self.depths = [0.0] * variable_count, [0] * variable_count
        self.prerequisites: list[set[int]] = [set() for _ in range(variable_count)]
        for variable, prerequisite in zip(graph.dependents.tolist(), graph.prerequisites.tolist(), strict=True):
            self.prerequisites[variable].add(prerequisite)
        self._is_per_neighbor = seed is not None and seed % 3 != 1
        self._sizes = self.weights if seed is None else [2**weight for weight in self.weights]
        self._has_uniform_sizes = len(set(self._sizes)) == 1
        rng = random.Random(seed)
        self._noise = [1.0 if seed is None else 1 + 0.3 * rng.random() for _ in range(variable_count)]
        self.eliminated: list[int] = []
        self.examined_pair_count = 0
        self._eliminate_variables()

    def _compute_score(self, variable: int) -> tuple[float, float, int] | None:
        """Update the cost of `variable`, and return its priority (fill, cost, id), or None if it cannot be eliminated
        yet.
        """
        adjacent, neighbors, get_size = self.neighbors[variable], self.neighbors, self._sizes.__getitem__
        cost = self.costs[variable] = self.elimination_weights[variable] + sum(map(self.weights.__getitem__, adjacent))
        if cost > self.max_cost or self.prerequisites[variable]:
            return None
        self.examined_pair_count += (len(adjacent) + 4) ** 2
        if self._has_uniform_sizes:
            fill = get_size(variable) ** 2 * (
                sum([len(adjacent - neighbors[neighbor]) for neighbor in adjacent]) - len(adjacent)
            )
        else:
            fill = sum(
                get_size(neighbor) * (sum(map(get_size, adjacent - neighbors[neighbor])) - get_size(neighbor))
                for neighbor in adjacent
            )
        divisor = len(adjacent) if self._is_per_neighbor and adjacent else 1
        return round(fill / divisor * self._noise[variable], 6), cost, variable

    def _eliminate_variables(self) -> None:
        scores = [self._compute_score(variable) for variable in range(len(self.weights))]
        queue = sorted(filter(None, scores))
        while queue:
            variable = (score := heapq.heappop(queue))[2]
            if score != scores[variable]:
                continue
            check_deadline("choosing an elimination order")
            self.eliminated.append(variable)
            scores[variable], adjacent = None, self.neighbors[variable]
            changed = set(adjacent)
            for neighbor in adjacent:
                self.neighbors[neighbor].discard(variable)
                for new_neighbor in adjacent - self.neighbors[neighbor] - {neighbor}:
                    changed |= self.neighbors[neighbor] & self.neighbors[new_neighbor]
                    self.neighbors[neighbor].add(new_neighbor)
                self.prerequisites[neighbor].discard(variable)
                self.depths[neighbor] = max(self.depths[neighbor], self.depths[variable] + 1)
            for neighbor in changed - {variable}:
                scores[neighbor] = new_score = self._compute_score(neighbor)
                if new_score:
                    heapq.heappush(queue, new_score)

    def get_bucket_edges(self) -> tuple[IntArray, IntArray]:
        """Return parallel arrays that pair each eliminated variable with its neighbors at the time of its
        elimination.
        """
        neighbor_lists = [list(self.neighbors[variable]) for variable in self.eliminated]
        return np.repeat(concat_ints(self.eliminated), concat_ints(list(map(len, neighbor_lists)))), concat_ints(
            *neighbor_lists
        )


def search_better_order(graph: InteractionGraph, max_cost: float, baseline_cells: float) -> MinFillOrdering | None:
    """Search randomized min-fill orders for a complete one with fewer than `baseline_cells` cells in total.

    Returns None if none is found. The search effort is measured by operation counts and not by time, so the result is
    deterministic.
    """
    best, best_cells, spent_cells, tie_count = None, baseline_cells, 0, 0
    for seed in range(_MAX_TRIALS):
        trial = MinFillOrdering(graph, max_cost + _INFEASIBILITY_MARGIN, seed)
        spent_cells += _CELLS_PER_PAIR * trial.examined_pair_count
        is_complete = len(trial.eliminated) == len(trial.costs)
        total_cells = math.fsum(2**cost for cost in trial.costs) if is_complete else math.inf
        # Repeated ties indicate that further trials will not improve the order.
        tie_count += math.isclose(total_cells, best_cells) and is_complete
        if total_cells < best_cells and max(trial.costs) <= max_cost:
            best, best_cells = trial, total_cells
        is_infeasible = not is_complete and best_cells == math.inf
        if is_infeasible or tie_count == 3 or spent_cells > _SEARCH_TIME_FRACTION * min(best_cells, 4 * 2**max_cost):
            break
    return best
