"""Large neighborhood search for a MAP assignment of a factor graph that is too wide for max-product elimination.

The search starts from posterior samples. Each move frees as many variables as a cheap elimination plan allows, and
maximizes over them exactly, so no move lowers the probability or violates a hard constraint.
"""

import time
from collections.abc import Callable

import numpy as np

from prmdb.arrays import BoolArray, IntArray, compute_offsets, expand_segments
from prmdb.engines.elimination.max_product import run_max_product
from prmdb.engines.elimination.ordering import choose_elimination_order
from prmdb.engines.elimination.relevance import build_ground_problem
from prmdb.engines.gibbs.sampler import PosteriorSampler
from prmdb.engines.problem import GroundProblem
from prmdb.errors import RefusedError
from prmdb.ground.factor_graph import FactorGraph
from prmdb.ground.network import TABLE

_SAMPLE_COUNT, _MAX_CELLS = 256, 2**16
# A move's tables may have this many cells for each factor, in addition to one table of the maximum size.
_CELLS_PER_FACTOR = 4
# A search ends once every variable has been freed this many times since a neighbor last changed.
_MAX_STALLED_MOVES = 2
# The search restarts from more samples while the moves so far have read fewer factors than this.
_MAX_STARTS, _MAX_WORK = 8, 2_000_000


def run_local_search(
    problem: GroundProblem,
    core: FactorGraph,
    core_indices: IntArray,
    create_sampler: Callable[[GroundProblem], PosteriorSampler],
) -> IntArray:
    """Return the best state found for each variable of `core`, in which network variable v is `core_indices[v]`."""
    settings = problem.settings
    is_clampable = core.get_used_mask()
    is_clampable[core.solved_variables[core.solved_variables >= 0]] = False
    variables = np.flatnonzero(is_clampable[core_indices])
    samples = create_sampler(build_ground_problem(problem.grounding, variables, False, settings)).draw_worlds(
        _SAMPLE_COUNT
    )
    search_variables = core_indices[variables]
    search = _NeighborhoodSearch(core, search_variables, problem.network.cpd_types[variables] == TABLE, problem)
    results = []
    for start in (_find_marginal_modes(samples, core.cardinalities[search_variables]), *samples[:_MAX_STARTS]):
        results.append(search.search_from(start))
        if results[-1][0] > -np.inf and results[1:] and (search.work > _MAX_WORK or search.has_timed_out()):
            break
    return max(results, key=lambda result: result[0])[1]


def _find_marginal_modes(samples: np.ndarray, cardinalities: IntArray) -> IntArray:
    """Return each variable's most frequent state in `samples`. The combination may have probability zero."""
    offsets, (variable_indices, states) = compute_offsets(cardinalities), expand_segments(cardinalities)
    counts = np.bincount((samples + offsets[:-1]).ravel(), minlength=offsets[-1])
    return states[np.lexsort((-counts, variable_indices))[offsets[:-1]]]


class _NeighborhoodSearch:
    """Only `search_variables` can be clamped. Deterministic ones are clamped only if a move is otherwise too wide."""

    def __init__(
        self, core: FactorGraph, search_variables: IntArray, is_random: BoolArray, problem: GroundProblem
    ) -> None:
        self.core, self.search_variables, self.is_random, self.settings = (
            core,
            search_variables,
            is_random,
            problem.settings,
        )
        self.generator = np.random.default_rng(self.settings.seed)
        self.deadline = time.monotonic() + self.settings.get_stage_seconds()
        self.work, self.free_fraction = 0, 0.25

    def has_timed_out(self) -> bool:
        return time.monotonic() > self.deadline

    def search_from(self, start: IntArray) -> tuple[float, IntArray]:
        """Search from the states `start`, and return the final log weight and states."""
        states, best_log_weight = np.zeros(len(self.core.cardinalities), np.int64), -np.inf
        states[self.search_variables] = start
        random_indices, attempt_counts = np.flatnonzero(self.is_random), np.zeros(self.is_random.sum())
        while True:
            self.settings.progress(
                "searching", min(attempt_counts.sum() / max(_MAX_STALLED_MOVES * len(attempt_counts), 1), 1)
            )
            order = np.argsort(attempt_counts + self.generator.random(len(attempt_counts)))
            previous_states = states.copy()
            log_weight, freed_count = self._maximize_subset(states, random_indices[order])
            attempt_counts[order[:freed_count]] += 1
            if log_weight > best_log_weight + 1e-9 * (1 + abs(log_weight)):
                best_log_weight = log_weight
                attempt_counts[
                    self._find_neighbors(states != previous_states)[self.search_variables[random_indices]]
                ] = 0
            if log_weight == -np.inf or (attempt_counts >= _MAX_STALLED_MOVES).all() or self.has_timed_out():
                return log_weight, states

    def _find_neighbors(self, is_changed: BoolArray) -> BoolArray:
        core = self.core
        is_touched = np.bincount(core.factors, is_changed[core.variables], len(core.offsets)) > 0
        return np.bincount(core.variables, is_touched[core.factors], len(core.cardinalities)) > 0

    def _maximize_subset(self, states: IntArray, candidates: IntArray) -> tuple[float, int]:
        """Maximize `states` in place over a prefix of `candidates`. Return the new log weight and the prefix length."""
        while True:
            freed_count = int(np.ceil(self.free_fraction * len(candidates)))
            clamped_states = np.full(len(states), -1)
            clamped_states[self.search_variables[candidates[freed_count:]]] = states[
                self.search_variables[candidates[freed_count:]]
            ]
            order = choose_elimination_order(subgraph := self.core.reduce_by_evidence(clamped_states), _MAX_CELLS)
            self.work += len(subgraph.offsets) + 1_000
            cells = np.exp2(order.costs[order.rounds >= 0]).sum()
            is_cheap = freed_count <= 1 or cells <= 2 * _MAX_CELLS + _CELLS_PER_FACTOR * len(subgraph.offsets)
            if is_cheap and not order.is_remaining.any():
                self.free_fraction = min(self.free_fraction * 1.1, 1)
                break
            if freed_count > 1:
                self.free_fraction *= 0.7
                continue
            remaining = self.search_variables[order.is_remaining[self.search_variables]]
            clamped_states[remaining] = states[remaining]
            if (
                order := choose_elimination_order(subgraph := self.core.reduce_by_evidence(clamped_states), _MAX_CELLS)
            ).is_remaining.any():
                fix = "name fewer attributes, or leave out the aggregates"
                raise RefusedError("map", "aggregates couple too many variables for a local search", fix)
            break
        result = run_max_product(order, subgraph)
        result.backtrack_states(states)
        return result.compute_log_weight(), freed_count
