"""Leave-one-out effects of many observations on a target, by importance sampling from one set of worlds.

Removing the observation of X multiplies a world's weight by 1 / P(observed X | parents). The descendants of X are
copied into a twin network, in which X is resampled. The twins are barren, so they are cheap to sample ancestrally. A
held child, one that must keep its state, contributes its likelihood ratio between the twin and the original.

That weight is huge or infinite in worlds that the observation nearly excludes, which may never be sampled. Such
observations share a second set of worlds, drawn with a floor under each of their likelihoods (defensive importance
sampling). The floor bounds the weight, and a factor of at most 1 corrects for the other floors.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array

from prmdb.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    compute_offsets,
    compute_unique,
    concat_ints,
    concat_ranges,
    logsumexp,
    split_batches,
)
from prmdb.engines.elimination.relevance import build_ground_problem
from prmdb.engines.elimination.zeros import find_zeros
from prmdb.engines.estimators import (
    RatioEstimate,
    ReweightedEstimate,
    choose_shortfall,
    compare_ratios,
    estimate_ratio,
    sample_to_tolerance,
)
from prmdb.engines.gibbs.sampler import PosteriorSampler
from prmdb.engines.gibbs.weight_bounds import floor_likelihoods, maximize_log_sums
from prmdb.engines.intervals import PILOT_WORLD_COUNT, REPLICATE_COUNT, get_default_world_count
from prmdb.engines.settings import EngineSettings
from prmdb.errors import RefusedError, ToleranceError
from prmdb.ground.aggregates.decomposition import build_factor_graph
from prmdb.ground.grounder import Grounding
from prmdb.ground.network import TABLE, GroundNetwork
from prmdb_sql.option_names import format_option

_BATCH_CELLS, _BYTES_PER_TWIN_EDGE = 2**21, 2_000
# The exponential of this is 0, and unlike -inf it can be subtracted from a sum again.
_LOG_ZERO = -1_000.0


class LeaveOneOutEstimate(NamedTuple):
    """Has a row per observation and a column per state of the target. Only the rows with `is_answered` are valid."""

    deltas: FloatArray
    errors: FloatArray
    is_answered: BoolArray


class _LogWeightTerms(NamedTuple):
    """Term i is `signs[i]` times the log CPT of variable `rules[i]`, read at the state of `state_variables[i]`."""

    observations: IntArray
    rules: IntArray
    state_variables: IntArray
    signs: IntArray

    def select_observations(self, observations: IntArray) -> _LogWeightTerms:
        """Keep the terms of the sorted `observations`, ordered and renumbered by their index in it."""
        indices = np.flatnonzero(np.isin(self.observations, observations))
        indices = indices[np.argsort(self.observations[indices], kind="stable")]
        terms = _LogWeightTerms(*(column[indices] for column in self))
        return terms._replace(observations=np.searchsorted(observations, terms.observations))


class _ImportanceWeights(NamedTuple):
    """The log weight without an observation is the sum of its `child_terms` minus its term in `likelihood_terms`.

    Attributes:
        answers: For each observation, the variable that holds the target's state without it.
        log_minima: For each observation, a lower bound on its log likelihood in the worlds that are drawn.
        child_maxima: For each observation, an upper bound on the sum of its `child_terms`.
    """

    likelihood_terms: _LogWeightTerms
    child_terms: _LogWeightTerms
    answers: IntArray
    log_minima: FloatArray
    child_maxima: FloatArray

    def select_observations(self, observations: IntArray) -> _ImportanceWeights:
        """Keep the sorted `observations`, renumbered by their index in it."""
        terms = (
            self.likelihood_terms.select_observations(observations),
            self.child_terms.select_observations(observations),
        )
        return _ImportanceWeights(
            *terms, self.answers[observations], self.log_minima[observations], self.child_maxima[observations]
        )


def estimate_leave_one_out(
    grounding: Grounding,
    is_relevant: BoolArray,
    target: int | None,
    variables: IntArray,
    states: IntArray,
    settings: EngineSettings,
) -> LeaveOneOutEstimate:
    """Estimate how the marginal of `target` changes when each single observation is removed.

    Args:
        target: If None, each observation's target is its own variable, and `deltas` are that variable's probabilities.
        variables: The distinct observed variables. They must be unobserved in `grounding`.
        states: The observed state of each of `variables`.
    """
    unobserved_network = grounding.network
    observed = unobserved_network.observed.copy()
    observed[variables] = states
    network, observation_count, variable_count = (
        unobserved_network._replace(observed=observed),
        len(variables),
        len(unobserved_network.cardinalities),
    )
    resampled, held = _find_descendants(
        network,
        is_relevant,
        -1 if target is None else target,
        variables,
        settings.available_bytes // _BYTES_PER_TWIN_EDGE,
    )

    # Weights cannot restore a world that a deterministic observation, or a hard zero in a held child, excluded.
    is_eligible = network.cpd_types[variables] == TABLE
    is_eligible[
        held[_may_be_zero(unobserved_network, held % variable_count)[held % variable_count]] // variable_count
    ] = False
    targets = variables if target is None else np.full(observation_count, target)
    shape = observation_count, int(network.cardinalities[targets].max())
    result = LeaveOneOutEstimate(np.zeros(shape), np.zeros(shape), np.zeros(observation_count, bool))
    if not is_eligible.any():
        return result
    resampled, held = resampled[is_eligible[resampled // variable_count]], held[is_eligible[held // variable_count]]
    pairs = compute_unique(concat_ints(resampled, held))
    twin_network, eligible = _add_twins(network, pairs, resampled), np.flatnonzero(is_eligible)
    target_pairs = np.arange(observation_count) * variable_count + targets
    answers = np.where(np.isin(target_pairs, resampled), variable_count + np.searchsorted(pairs, target_pairs), targets)
    weights = _build_weights(
        twin_network,
        variables,
        eligible,
        np.divmod(held, variable_count),
        variable_count + np.searchsorted(pairs, held),
        answers,
    )
    rules = concat_ints(weights.likelihood_terms.rules, weights.child_terms.rules)
    recorded_variables = concat_ints(
        targets,
        answers,
        weights.child_terms.state_variables,
        twin_network.parents[twin_network.make_mask(rules)[twin_network.children]],
    )

    def create_accumulator(sampled_network: GroundNetwork, selected: _ImportanceWeights) -> _WeightAccumulator:
        problem = build_ground_problem(grounding._replace(network=sampled_network), recorded_variables, False, settings)
        sampler = PosteriorSampler(problem, evidence_plan=None)
        if target is None:
            return _PredictiveAccumulator(sampler, twin_network, -1, selected, shape[1])
        return _WeightAccumulator(sampler, twin_network, target, selected, shape[1])

    accumulator = create_accumulator(twin_network, weights)
    accumulator.draw_until(PILOT_WORLD_COUNT)
    log_floors = _choose_log_floors(accumulator.log_inverse_sums - np.log(PILOT_WORLD_COUNT), settings.tolerance)
    # The sampler may enforce a condition of the question by rejection, which needs its normalised table.
    needs_floor = (weights.log_minima < log_floors - np.log(2)) & ~np.isin(
        variables[eligible], grounding.query_evidence
    )
    _record_estimates(result, eligible, accumulator, ~needs_floor)
    if len(remaining := np.flatnonzero(needs_floor & ~result.is_answered[eligible])):
        log_floors, observations = log_floors[remaining], eligible[remaining]
        floored_weights = weights.select_observations(remaining)._replace(log_minima=log_floors)
        # The floors can create modes that the posterior lacks. If the sampler fails, each gets a separate run.
        with suppress(RefusedError, ToleranceError):
            accumulator = create_accumulator(
                floor_likelihoods(twin_network, variables[observations], log_floors), floored_weights
            )
            _record_estimates(result, observations, accumulator, np.ones(len(observations), bool))
    return result


def _build_weights(
    network: GroundNetwork,
    variables: IntArray,
    observations: IntArray,
    held: tuple[IntArray, IntArray],
    held_twins: IntArray,
    answers: IntArray,
) -> _ImportanceWeights:
    """Build the weights of the `observations`, which index `variables`. `held` pairs an observation with a child."""
    observation_indices, children = held
    likelihood_terms = _LogWeightTerms(
        observations, variables[observations], variables[observations], np.ones_like(observations)
    )
    child_terms = _LogWeightTerms(
        np.tile(observation_indices, 2),
        concat_ints(children, held_twins),
        np.tile(children, 2),
        np.repeat([-1, 1], len(children)),
    )
    log_minima = np.zeros(len(variables))
    log_minima[observations] = -maximize_log_sums(
        network,
        np.arange(len(observations)),
        likelihood_terms.rules,
        likelihood_terms.state_variables,
        -likelihood_terms.signs,
    )
    # The two terms of a held child read mostly the same variables, so they are maximised together.
    maxima = maximize_log_sums(network, np.tile(np.arange(len(children)), 2), *child_terms[1:])
    child_maxima = np.bincount(observation_indices, maxima, len(variables))
    return _ImportanceWeights(likelihood_terms, child_terms, answers, log_minima, child_maxima).select_observations(
        observations
    )


def _choose_log_floors(log_mean_weights: FloatArray, tolerance: float) -> FloatArray:
    """Return floors at which the bound on unvisited worlds meets `tolerance` with 1.5 times the usual sample size."""
    max_weight_ratio = tolerance * get_default_world_count(tolerance) / 2
    # Rounding lets similar observations share one floored table.
    return np.round(4 * (-log_mean_weights - np.log(max_weight_ratio))) / 4


def _record_estimates(
    result: LeaveOneOutEstimate, observations: IntArray, accumulator: _WeightAccumulator, is_required: BoolArray
) -> None:
    """Fill the rows `observations` of `result`. Only the accumulator's rows with `is_required` set the sample size."""

    def estimate_deltas(world_count: int) -> tuple[ReweightedEstimate, float]:
        accumulator.draw_until(world_count)
        estimates = accumulator.compute_estimates()
        return estimates, choose_shortfall(
            world_count, estimates.shortfalls.max(axis=1)[is_required], accumulator.tolerance
        )

    estimates = sample_to_tolerance(estimate_deltas)
    result.deltas[observations], result.errors[observations] = estimates.deltas, estimates.errors
    result.is_answered[observations] = estimates.shortfalls.max(axis=1) <= 1


def _find_descendants(
    network: GroundNetwork, is_relevant: BoolArray, target: int, variables: IntArray, max_edges: int
) -> tuple[IntArray, IntArray]:
    """Return the variables to resample for each observation, and their children that keep their states.

    Both are pairs, encoded as observation index × variable count + variable.
    """
    variable_count, is_observed = len(network.cardinalities), network.observed >= 0
    is_held = is_observed | ((network.cpd_types == TABLE) & network.find_ancestors(is_relevant & is_observed))
    edges = np.flatnonzero(is_relevant[network.children])
    children = network.children[edges[np.argsort(network.parents[edges], kind="stable")]]
    child_counts, arities = (
        np.bincount(network.parents[edges], minlength=variable_count),
        np.bincount(network.children, minlength=variable_count),
    )
    first_children, held = compute_offsets(child_counts), [concat_ints()]
    is_read = (child_counts[variables] > 0) | (variables == target)
    resampled = frontier = (np.arange(len(variables)) * variable_count + variables)[is_read]
    while len(frontier):
        observation_indices, parents = np.divmod(frontier, variable_count)
        if arities[resampled % variable_count].sum() + child_counts[parents].sum() > max_edges:
            raise RefusedError(
                "sampling", "these observations have too many descendants", f"raise {format_option('memory_limit')}"
            )
        reached = compute_unique(
            np.repeat(observation_indices, child_counts[parents]) * variable_count
            + children[concat_ranges(first_children[parents], child_counts[parents])]
        )
        held.append(reached[is_held[reached % variable_count]])
        frontier = np.setdiff1d(reached[~is_held[reached % variable_count]], resampled, assume_unique=True)
        resampled = concat_ints(resampled, frontier)
    return compute_unique(resampled), compute_unique(concat_ints(*held))


def _may_be_zero(network: GroundNetwork, variables: IntArray) -> BoolArray:
    """Return, by network variable, whether its CPD may be zero. Only the entries of `variables` are valid."""
    factor_graph = build_factor_graph(
        network, network.make_mask(variables) & (network.cpd_types == TABLE)
    ).reduce_by_evidence(network.observed)
    return (network.cpd_types != TABLE) | network.make_mask(factor_graph.owners[find_zeros(factor_graph).has_zero])


def _add_twins(network: GroundNetwork, pairs: IntArray, resampled: IntArray) -> GroundNetwork:
    """Append a copy of the variable of each of `pairs`, whose `resampled` parents are replaced by their own copies."""
    variable_count = len(network.cardinalities)
    observation_indices, originals = np.divmod(pairs, variable_count)
    arities = np.bincount(network.children, minlength=variable_count)
    edges, twins = (
        concat_ranges(compute_offsets(arities)[originals], arities[originals]),
        np.repeat(np.arange(len(pairs)), arities[originals]),
    )
    parent_pairs = observation_indices[twins] * variable_count + network.parents[edges]
    parents = np.where(
        np.isin(parent_pairs, resampled), variable_count + np.searchsorted(pairs, parent_pairs), network.parents[edges]
    )
    copied = concat_ints(np.arange(variable_count), originals)
    return network._replace(
        **{
            name: getattr(network, name)[copied]
            for name in ("cpd_types", "cardinalities", "offsets", "template_ids", "rows")
        },
        observed=concat_ints(network.observed, np.full(len(pairs), -1)),
        children=concat_ints(network.children, variable_count + twins),
        parents=concat_ints(network.parents, parents),
        strides=concat_ints(network.strides, network.strides[edges]),
        evidence_sources=network.evidence_sources[:, copied],
    )


class _WeightAccumulator:
    """Sums, by replicate, the weight of each target state without each observation, and with all observations.

    `network` has the true tables. In the network of `sampler`, each likelihood is raised to its entry in
    `weights.log_minima`.
    """

    def __init__(
        self,
        sampler: PosteriorSampler,
        network: GroundNetwork,
        target: int,
        weights: _ImportanceWeights,
        state_count: int,
    ) -> None:
        self.sampler, self.network, self.target, self.weights = sampler, network, target, weights
        self.tolerance, count = sampler.problem.settings.tolerance, len(weights.answers)
        self.totals = np.zeros((REPLICATE_COUNT, count, state_count))
        self.baseline_totals = np.zeros((REPLICATE_COUNT, state_count))
        # For each observation, the log of the sum over the worlds of 1 / its likelihood.
        self.log_inverse_sums = np.full(count, -np.inf)
        self._arities = np.bincount(network.children, minlength=len(network.cardinalities))
        self._first_edges = compute_offsets(self._arities)
        self._costs = np.ones(count)
        for terms in (weights.likelihood_terms, weights.child_terms):
            self._costs += np.bincount(terms.observations, self._arities[terms.rules] + 1, count)

    def draw_until(self, world_count: int) -> None:
        batch_size = max(_BATCH_CELLS * 8 // len(self.network.cardinalities) // REPLICATE_COUNT, 1) * REPLICATE_COUNT
        while self.sampler.count < world_count:
            self.sampler.problem.settings.progress("computing importance weights", self.sampler.count / world_count)
            samples = self.sampler.draw_worlds(min(batch_size, world_count - self.sampler.count))
            states = np.repeat(self.network.observed[:, None].astype(np.int32), len(samples), axis=1)
            states[self.sampler.variables] = samples.T
            self._add_samples(states)

    def _add_samples(self, states: np.ndarray) -> None:
        """`states` has a row for each variable and a column for each world."""
        weights, replicates = self.weights, np.arange(states.shape[1]) % REPLICATE_COUNT
        ranges = list(split_batches(self._costs, _BATCH_CELLS // states.shape[1]))
        log_corrections = np.zeros(states.shape[1])
        for first, last in ranges if self.sampler.problem.network is not self.network else ():
            log_corrections += self._split_log_likelihoods(states, first, last)[1].sum(axis=0)
        if self.target >= 0:
            np.add.at(self.baseline_totals, (replicates, states[self.target]), np.exp(log_corrections))
        for first, last in ranges:
            floored_logs, own_corrections = self._split_log_likelihoods(states, first, last)
            if self.sampler.count <= PILOT_WORLD_COUNT:
                sums = self.log_inverse_sums[first:last]
                np.logaddexp(sums, logsumexp(-floored_logs)[:, 0], out=sums)
            log_maxima = (weights.child_maxima - weights.log_minima)[first:last, None]
            logs = self._sum_terms(weights.child_terms, states, first, last) - floored_logs - log_maxima
            logs += log_corrections - own_corrections
            self._add_weights(states, np.exp(logs), first, last)

    def _add_weights(self, states: np.ndarray, weights: FloatArray, first: int, last: int) -> None:
        """Add `weights`, with a row for each of the observations `first` to `last`, to the totals of their answers."""
        state_count, replicates = self.totals.shape[2], np.arange(states.shape[1]) % REPLICATE_COUNT
        rows = replicates * (last - first) + np.arange(last - first)[:, None]
        cells = rows * state_count + states[self.weights.answers[first:last]]
        weight_sums = np.bincount(cells.ravel(), weights.ravel(), REPLICATE_COUNT * (last - first) * state_count)
        self.totals[:, first:last] += weight_sums.reshape(REPLICATE_COUNT, -1, state_count)

    def _split_log_likelihoods(self, states: np.ndarray, first: int, last: int) -> tuple[FloatArray, FloatArray]:
        """Return the floored log likelihoods of observations `first` to `last`, and the true ones minus those."""
        logs = self._sum_terms(self.weights.likelihood_terms, states, first, last)
        floored_logs = np.maximum(logs, self.weights.log_minima[first:last, None])
        return floored_logs, np.maximum(logs - floored_logs, _LOG_ZERO)

    def _sum_terms(self, terms: _LogWeightTerms, states: np.ndarray, first: int, last: int) -> FloatArray:
        """Return a row for each of the observations `first` to `last`, and a column for each world."""
        term_slice = slice(*np.searchsorted(terms.observations, (first, last)))
        observations, rules, state_variables, signs = (column[term_slice] for column in terms)
        logs = self.network.tables[self._locate_distributions(rules, states) + states[state_variables]]
        signed = csr_array((signs, (observations - first, np.arange(len(rules)))), shape=(last - first, len(rules)))
        return signed @ logs

    def _locate_distributions(self, rules: IntArray, states: np.ndarray) -> IntArray:
        """Return the offset in the tables of the distribution of each of the variables `rules`, in each world."""
        network = self.network
        edges = concat_ranges(self._first_edges[rules], self._arities[rules])
        strides = csr_array(
            (network.strides[edges].astype(np.int32), network.parents[edges], compute_offsets(self._arities[rules])),
            shape=(len(rules), len(states)),
        )
        return network.offsets[rules, None] + strides @ states

    def compute_estimates(self) -> ReweightedEstimate:
        """Return estimates with a row per observation and a column per state of the target."""
        scenario, baseline = (
            estimate_ratio(totals, totals.sum(axis=2, keepdims=True))
            for totals in (self.totals, self.baseline_totals[:, None])
        )
        return compare_ratios(scenario, baseline, self.tolerance)


class _PredictiveAccumulator(_WeightAccumulator):
    """Sums the weight of each state of each observation's own variable. There is no common target.

    An observation without a held child contributes its conditional probabilities in place of a draw
    (Rao-Blackwellization), which resolves those far below the tolerance.
    """

    def _add_weights(self, states: np.ndarray, weights: FloatArray, first: int, last: int) -> None:
        is_drawn = np.isin(np.arange(first, last), self.weights.child_terms.observations)[:, None]
        if is_drawn.any():
            super()._add_weights(states, weights * is_drawn, first, last)
        rules = self.weights.likelihood_terms.rules[first:last]
        offsets, weights = self._locate_distributions(rules, states), weights * ~is_drawn
        is_in_replicate = np.eye(REPLICATE_COUNT)[np.arange(states.shape[1]) % REPLICATE_COUNT]
        for state in range(self.totals.shape[2]):
            rows = np.flatnonzero(state < self.network.cardinalities[rules])
            masses = weights[rows] * np.exp(self.network.tables[offsets[rows] + state])
            self.totals[:, first + rows, state] += (masses @ is_in_replicate).T

    def compute_estimates(self) -> ReweightedEstimate:
        estimate = estimate_ratio(self.totals, self.totals.sum(axis=2, keepdims=True))
        return compare_ratios(estimate, RatioEstimate(np.zeros(1), np.zeros(1), np.full(1, np.inf)), self.tolerance)
