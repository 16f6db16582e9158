"""Importance sampling for scenarios that only add observations: baseline worlds are weighted by each one's likelihood.

Such a scenario's support is within the baseline's. Both estimates use the same worlds, so their difference has a much
lower variance than either.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from prmdb.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    compute_offsets,
    compute_unique,
    concat_ints,
    concat_ranges,
    factorize_keys,
    mark_run_starts,
    split_batches,
)
from prmdb.engines.elimination.incremental import ScenarioMarginals
from prmdb.engines.elimination.relevance import build_ground_problem
from prmdb.engines.estimators import (
    ReweightedEstimate,
    choose_shortfall,
    compare_ratios,
    estimate_ratio,
    sample_to_tolerance,
)
from prmdb.engines.gibbs.program import WorldSamples
from prmdb.engines.gibbs.sampler import PosteriorSampler
from prmdb.engines.gibbs.weight_bounds import get_parent_edges, maximize_log_likelihoods
from prmdb.engines.intervals import REPLICATE_COUNT, compute_half_widths, get_default_world_count
from prmdb.engines.problem import GroundProblem
from prmdb.engines.results import GroundMarginals
from prmdb.ground.evidence_changes import EvidenceChanges
from prmdb.ground.network import TABLE

_BATCH_CELLS, _CELLS_PER_OBSERVATION = 2**18, 200


class ReweightingResult(NamedTuple):
    """The errors of `paired` are those of the deltas. They are valid only for the scenarios with `is_answered`."""

    baseline: GroundMarginals
    paired: ScenarioMarginals
    is_answered: BoolArray


def reweight_scenarios(
    baseline_problem: GroundProblem,
    changes: EvidenceChanges,
    scenario_count: int,
    scenarios: IntArray,
    variables: IntArray,
    create_sampler: Callable[[GroundProblem], PosteriorSampler],
) -> ReweightingResult | None:
    """Estimate the marginal of each `variables[i]` in `scenarios[i]`. Return None if the worlds exceed the memory."""
    network, settings = baseline_problem.network, baseline_problem.settings
    is_leaf = _find_leaves(baseline_problem, changes)
    leaves = network.make_mask(changes.variables) & is_leaf
    recorded = concat_ints(
        baseline_problem.targets,
        changes.variables[~is_leaf[changes.variables]],
        network.parents[leaves[network.children]],
    )
    problem = build_ground_problem(baseline_problem.grounding, recorded, False, settings)
    # Half of the squared tolerance is reserved for the scenarios that are sampled independently.
    baseline_tolerance = settings.tolerance / math.sqrt(2)
    max_worlds = settings.available_bytes // (16 * max(len(problem.targets), 1))
    if max_worlds < 3 * get_default_world_count(baseline_tolerance):
        return None

    estimator = _ScenarioEstimator(
        create_sampler(problem),
        baseline_problem,
        changes,
        is_leaf,
        scenario_count,
        compute_unique(scenarios * len(network.cardinalities) + variables),
    )

    def estimate_scenarios(world_count: int) -> tuple[ReweightingResult, float]:
        estimator.draw_until(world_count)
        baseline, (paired, shortfalls) = estimator.estimate_baseline(), estimator.estimate_scenarios()
        assert baseline.errors is not None
        shortfall = max(
            (baseline.errors.max(initial=0) / baseline_tolerance) ** 2,
            choose_shortfall(world_count, shortfalls, baseline_tolerance, max_worlds),
        )
        return ReweightingResult(baseline, paired, shortfalls <= 1), shortfall

    return sample_to_tolerance(estimate_scenarios)


def _find_leaves(baseline_problem: GroundProblem, changes: EvidenceChanges) -> BoolArray:
    """Return which variables can be weighted by their exact likelihood, which has lower variance than rejection."""
    network, variable_count = baseline_problem.network, len(baseline_problem.network.cardinalities)
    is_relevant = build_ground_problem(
        baseline_problem.grounding,
        concat_ints(baseline_problem.targets, changes.variables),
        False,
        baseline_problem.settings,
    ).is_relevant
    has_children = network.make_mask(network.parents[is_relevant[network.children]])
    # Two attributes that share a variable may both be observed, and it must not be weighted twice.
    is_shared = np.bincount(changes.variables[factorize_keys(changes.slots)[0]], minlength=variable_count) > 1
    return (network.cpd_types == TABLE) & ~has_children & ~is_shared


class _ScenarioEstimator:
    """Stores the sampled worlds and weights them. `keys` encodes the requested (scenario, variable) pairs."""

    def __init__(
        self,
        sampler: PosteriorSampler,
        baseline_problem: GroundProblem,
        changes: EvidenceChanges,
        is_leaf: BoolArray,
        scenario_count: int,
        keys: IntArray,
    ) -> None:
        self.sampler, self.baseline_problem, self.network = sampler, baseline_problem, baseline_problem.network
        self.is_leaf, self.scenario_count, self.keys = is_leaf, scenario_count, keys
        order = np.argsort(changes.scenarios, kind="stable")
        self.scenarios, self.variables, self.states = (
            changes.scenarios[order],
            changes.variables[order],
            changes.states[order],
        )
        # Each leaf's likelihood is divided by its maximum, so that no possible world has a weight above 1.
        self.is_weighted = is_leaf[self.variables] & (self.states < self.network.cardinalities[self.variables])
        self.log_maxima = np.zeros(len(order))
        self.log_maxima[self.is_weighted] = maximize_log_likelihoods(
            self.network, self.variables[self.is_weighted], self.states[self.is_weighted]
        )
        self.log_maxima[self.log_maxima == -np.inf] = 0
        self.samples: WorldSamples = np.zeros((0, len(sampler.variables)), np.int32)

    def draw_until(self, world_count: int) -> None:
        self.samples = np.concatenate([self.samples, self.sampler.draw_worlds(world_count - len(self.samples))])

    def _get_states(self, replicate: int, variables: IntArray) -> IntArray:
        """Return the states of `variables`, with a row per variable and a column per world of `replicate`."""
        observed = self.network.observed[variables]
        states = np.repeat(observed[:, None], len(self.samples) // REPLICATE_COUNT, axis=1)
        states[observed < 0] = self.samples[
            replicate::REPLICATE_COUNT, np.searchsorted(self.sampler.variables, variables[observed < 0])
        ].T
        return states

    def _build_indicators(self, replicate: int, variables: IntArray) -> FloatArray:
        starts, states = compute_offsets(self.network.cardinalities[variables]), self._get_states(replicate, variables)
        cells = np.zeros((starts[-1], states.shape[1]))
        cells[starts[:-1, None] + states, np.arange(states.shape[1])] = 1
        return cells

    def _compute_log_likelihoods(self, replicate: int, variables: IntArray, states: IntArray) -> FloatArray:
        network = self.network
        children, edges = get_parent_edges(network, variables)
        edge_offsets = compute_offsets(np.bincount(children, minlength=len(variables)))
        cell_offsets = self._get_states(replicate, network.parents[edges]) * network.strides[edges, None]
        cell_offsets = np.pad(cell_offsets, ((1, 0), (0, 0))).cumsum(axis=0)
        return network.tables[
            (network.offsets[variables] + states)[:, None]
            + cell_offsets[edge_offsets[1:]]
            - cell_offsets[edge_offsets[:-1]]
        ]

    def _compute_weights(self, replicate: int, first: int, last: int) -> FloatArray:
        """Return the weights of the scenarios `first` to `last`, with a row per scenario and a column per world."""
        batch = slice(*np.searchsorted(self.scenarios, (first, last)))
        variables, states, scenarios = self.variables[batch], self.states[batch], self.scenarios[batch]
        is_matched, is_weighted = ~self.is_leaf[variables], self.is_weighted[batch]
        likelihoods = np.zeros((len(variables), len(self.samples) // REPLICATE_COUNT))
        likelihoods[is_matched] = self._get_states(replicate, variables[is_matched]) == states[is_matched, None]
        logs = self._compute_log_likelihoods(replicate, variables[is_weighted], states[is_weighted])
        likelihoods[is_weighted] = np.exp(logs - self.log_maxima[batch][is_weighted, None])
        weights, starts = np.ones((last - first, likelihoods.shape[1])), np.flatnonzero(mark_run_starts(scenarios))
        has_single_observations = len(starts) == len(scenarios)
        weights[scenarios[starts] - first] = (
            likelihoods if has_single_observations else np.multiply.reduceat(likelihoods, starts)
        )
        return weights

    def estimate_baseline(self) -> GroundMarginals:
        targets, starts = self.baseline_problem.targets, compute_offsets(self.network.cardinalities)
        frequencies = np.array(
            [self._build_indicators(replicate, targets).mean(axis=1) for replicate in range(REPLICATE_COUNT)]
        )
        probabilities, errors = np.zeros((2, starts[-1]))
        cell_indices = concat_ranges(starts[targets], self.network.cardinalities[targets])
        probabilities[cell_indices] = frequencies.mean(axis=0)
        errors[cell_indices] = np.maximum(
            compute_half_widths(frequencies - frequencies.mean(axis=0)), 3 / len(self.samples)
        )
        return GroundMarginals(starts, probabilities, errors, None, len(self.samples))

    def estimate_scenarios(self) -> tuple[ScenarioMarginals, FloatArray]:
        """Return the scenarios' marginals, and the factor by which each needs more worlds to meet the tolerance."""
        cardinalities = self.network.cardinalities
        scenarios, variables = np.divmod(self.keys, len(cardinalities))
        observation_counts = np.bincount(self.scenarios, minlength=self.scenario_count)
        costs = np.bincount(scenarios, cardinalities[variables], self.scenario_count) + _CELLS_PER_OBSERVATION * (
            observation_counts + 1
        )
        results, weight_sums = [np.zeros((4, 0))], np.zeros(self.scenario_count)
        for first, last in split_batches(costs, _BATCH_CELLS):
            self.baseline_problem.settings.progress("computing importance weights", first / self.scenario_count)
            batch = slice(*np.searchsorted(scenarios, (first, last)))
            estimate, weight_sums[first:last] = self._estimate_batch(first, last, scenarios[batch], variables[batch])
            results.append(np.array(estimate))
        probabilities, _, errors, cell_shortfalls = np.concatenate(results, axis=1)
        starts, cell_scenarios = compute_offsets(cardinalities[variables]), scenarios.repeat(cardinalities[variables])
        # Even with no unknown target, a scenario is only known to be possible if some world has a positive weight.
        shortfalls = np.where(weight_sums > 0, 0, np.inf)
        np.maximum.at(shortfalls, cell_scenarios, cell_shortfalls)
        # A scenario that observes nothing new is the baseline itself.
        errors *= observation_counts[cell_scenarios] > 0
        self._set_observed_leaves(starts, probabilities, errors)
        return ScenarioMarginals(self.keys, starts, probabilities, errors), np.where(
            observation_counts > 0, shortfalls, 0
        )

    def _estimate_batch(
        self, first: int, last: int, scenarios: IntArray, variables: IntArray
    ) -> tuple[ReweightedEstimate, FloatArray]:
        """Estimate each state of these pairs of a scenario and a variable, and sum each scenario's weights."""
        cardinalities, distinct_variables = self.network.cardinalities, compute_unique(variables)
        rows = np.repeat(scenarios - first, cardinalities[variables])
        columns = concat_ranges(
            compute_offsets(cardinalities[distinct_variables])[np.searchsorted(distinct_variables, variables)],
            cardinalities[variables],
        )
        totals, counts = np.zeros((2, REPLICATE_COUNT, len(rows)))
        masses = np.zeros((REPLICATE_COUNT, last - first))
        for replicate in range(REPLICATE_COUNT):
            weights, cells = (
                self._compute_weights(replicate, first, last),
                self._build_indicators(replicate, distinct_variables),
            )
            totals[replicate], counts[replicate] = (weights @ cells.T)[rows, columns], cells.sum(axis=1)[columns]
            masses[replicate] = weights.sum(axis=1)
        baseline = estimate_ratio(counts, np.full((REPLICATE_COUNT, 1), len(self.samples) / REPLICATE_COUNT))
        estimate = compare_ratios(
            estimate_ratio(totals, masses[:, rows]), baseline, self.baseline_problem.settings.tolerance
        )
        return estimate, masses.sum(axis=0)

    def _set_observed_leaves(self, starts: IntArray, probabilities: FloatArray, errors: FloatArray) -> None:
        """Set a point mass for each target that its scenario observes by weighting, since the worlds do not
        match it.
        """
        keys = self.scenarios * len(self.network.cardinalities) + self.variables
        is_target = self.is_weighted & np.isin(keys, self.keys)
        offsets = starts[np.searchsorted(self.keys, keys[is_target])]
        cells = concat_ranges(offsets, self.network.cardinalities[self.variables[is_target]])
        # The delta is then as uncertain as the baseline, which has at most this error.
        probabilities[cells], errors[cells] = 0, self.baseline_problem.settings.tolerance / math.sqrt(2)
        probabilities[offsets + self.states[is_target]] = 1
