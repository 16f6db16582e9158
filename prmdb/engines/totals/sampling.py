"""Summaries of linear totals from sampled worlds, which all the totals share.

A leaf is a weighted variable with no weighted or observed descendant. The sampler draws only the other variables, and
the mean uses each leaf's expectation given its parents (Rao-Blackwellization).
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array

from prmdb.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    compute_offsets,
    concat_ints,
    concat_ranges,
    expand_segments,
    factorize_keys,
    hash_splitmix64,
    split_batches,
    sum_by_index,
)
from prmdb.budget import require_memory
from prmdb.engines.elimination.relevance import build_ground_problem
from prmdb.engines.gibbs.sampler import PosteriorSampler
from prmdb.engines.intervals import (
    REPLICATE_COUNT,
    SD_TOLERANCE_FACTOR,
    compute_half_widths,
    get_default_world_count,
    grow_world_count,
)
from prmdb.engines.problem import GroundProblem
from prmdb.engines.results import NumericSummary
from prmdb.engines.totals.exact import compute_term_ranges
from prmdb.engines.totals.kernel import TermArrays, accumulate_totals
from prmdb.engines.totals.linear import (
    LinearTotals,
    TotalEstimates,
    compute_reduced_offsets,
    find_weighted_variables,
    get_slot_variables,
)
from prmdb.ground.network import TABLE, GroundNetwork

# More worlds than the tolerance needs are drawn while they cost fewer variable updates than this.
_CHEAP_UPDATE_COUNT = 30_000_000
_BATCH_WORLDS, _BATCH_STATES, _BATCH_ENTRIES = 256, 2**25, 2**18
# The draws and expectations, and their copies while they are summarized.
_BYTES_PER_DRAW = 48


class TotalSampler:
    """Draws the `totals` of `problem`. `create_sampler` returns a sampler of the targets of a problem."""

    def __init__(
        self,
        problem: GroundProblem,
        totals: LinearTotals,
        use_all_evidence: bool,
        create_sampler: Callable[[GroundProblem], PosteriorSampler],
    ) -> None:
        self.totals, self.settings, network = totals, problem.settings, problem.network
        variables = find_weighted_variables(network, totals.weights)
        is_weighted = network.make_mask(variables)
        is_needed = network.find_ancestors(is_weighted | (network.observed >= 0))
        has_children = network.make_mask(network.parents[is_needed[network.children]])
        is_leaf = is_weighted & ~has_children & (network.cpd_types == TABLE)
        leaf_edges = np.flatnonzero(is_leaf[network.children] & (network.observed[network.parents] < 0))
        sampled = concat_ints(variables[~is_leaf[variables]], network.parents[leaf_edges])
        self.sampler = create_sampler(build_ground_problem(problem.grounding, sampled, use_all_evidence, self.settings))
        self.sampler.minimize_thinning()
        self._terms = _build_term_arrays(network, totals, is_leaf, leaf_edges, self.sampler.variables)
        self._max_effects = _compute_max_effects(network, totals, is_leaf, leaf_edges)
        self._generator = np.random.default_rng([self.settings.seed, 1])
        self._draws, self._expectations = np.zeros((2, len(totals.bases), 0))

    def _get_initial_world_count(self) -> int:
        """Return enough worlds for the probability below each limit to meet the tolerance, or more if cheap."""
        tail, tolerance = (1 - self.settings.interval) / 2, self.settings.tolerance
        update_count = int(self.sampler.problem.is_relevant.sum()) + len(self._terms.weights) + len(self.totals.bases)
        cheap_count = min(_CHEAP_UPDATE_COUNT / max(update_count, 1), get_default_world_count(tolerance))
        required_count = max(4 * tail * (1 - tail) / tolerance**2, 4 / tail, 16 * REPLICATE_COUNT)
        return math.ceil(max(required_count, cheap_count) / REPLICATE_COUNT) * REPLICATE_COUNT

    def _draw_until(self, world_count: int) -> None:
        totals, terms, drawn_count = self.totals, self._terms, self._draws.shape[1]
        purpose = f"{world_count:,} draws of {len(totals.bases):,} totals"
        require_memory(_BYTES_PER_DRAW * world_count * len(totals.bases), "sampling", purpose, "ask for fewer totals")
        batch_size = max(min(_BATCH_WORLDS, _BATCH_STATES // max(len(self.sampler.variables), 1)), 1)
        term_costs = np.diff(terms.entry_starts[terms.slot_starts]) + np.diff(terms.slot_starts)
        batches = [(self._draws, self._expectations)]
        for start in range(drawn_count, world_count, batch_size):
            states = np.ascontiguousarray(self.sampler.draw_worlds(min(batch_size, world_count - start)).T)
            draws, expectations = np.zeros((2, len(totals.bases), states.shape[1])) + totals.constants[:, None]
            for first, last in split_batches(term_costs, _BATCH_ENTRIES):
                self.settings.progress("sampling the totals", start / world_count)
                accumulate_totals(terms, first, last, states, self._generator, draws, expectations)
            batches.append((totals.add_bases(draws), totals.add_bases(expectations)))
        self._draws, self._expectations = (np.hstack(arrays) for arrays in zip(*batches, strict=True))

    def estimate_limits(self) -> tuple[FloatArray, FloatArray, float]:
        """Return the lower and upper limits of each total, and the error of the probability below any of them."""
        if not self.sampler.count:
            self._draw_until(self._get_initial_world_count())
        draws, interval = self._draws * self.totals.scales[:, None], self.settings.interval
        lowers, uppers = np.quantile(draws, [(1 - interval) / 2, (1 + interval) / 2], axis=1, method="inverted_cdf")
        half_widths = (_compute_errors(is_outside) for is_outside in (draws < lowers[:, None], draws > uppers[:, None]))
        return lowers, uppers, max(3 / draws.shape[1], *(float(errors.max(initial=0)) for errors in half_widths))

    def estimate_totals(self) -> TotalEstimates:
        """Draw worlds until the error of every mean meets the tolerance, and summarize the totals."""
        totals, world_count = self.totals, self._get_initial_world_count()
        has_base = totals.bases >= 0
        base_scales = totals.scales[totals.bases] * has_base
        max_effects = abs(totals.scales) * self._max_effects
        max_effects += abs(totals.scales - base_scales) * self._max_effects[totals.bases] * has_base
        while True:
            self._draw_until(world_count)
            expectations = self._expectations * totals.scales[:, None]
            sds = self._draws.std(axis=1, ddof=1) * abs(totals.scales)
            half_widths = _compute_errors(expectations - expectations[totals.bases] * has_base[:, None])
            # By the rule of three, a state that no world has is less likely than 3/N.
            unseen_errors = 3 / world_count * max_effects
            errors = np.hypot(half_widths, unseen_errors)
            # A total that barely varies has no relative tolerance that the second term can meet.
            is_capped = world_count >= get_default_world_count(self.settings.tolerance)
            # A total that is certain in a scenario still differs from an uncertain base.
            spreads = np.maximum(sds, sds[totals.bases] * has_base)
            allowed = np.maximum(SD_TOLERANCE_FACTOR * self.settings.tolerance * spreads, 1e-9 * max_effects + 1e-300)
            shortfall = (
                float(np.nan_to_num((half_widths if is_capped else errors) / allowed).clip(max=2).max(initial=0)) ** 2
            )
            if shortfall <= 1 or (is_capped and not spreads[half_widths > allowed].any()):
                break
            world_count = grow_world_count(world_count, shortfall)
        lowers, uppers, interval_error = self.estimate_limits()
        summary = NumericSummary(expectations.mean(axis=1), sds, lowers, uppers, errors)
        return TotalEstimates(summary, "sampled", interval_error, world_count)


def _compute_errors(values: np.ndarray) -> FloatArray:
    """Return the half-width of the 95% interval of each row's mean. The columns are worlds, in the sampler's order."""
    replicate_means = values.reshape(len(values), values.shape[1] // REPLICATE_COUNT, REPLICATE_COUNT).mean(axis=1).T
    return compute_half_widths(replicate_means - replicate_means.mean(axis=0))


def _compute_max_effects(
    network: GroundNetwork, totals: LinearTotals, is_leaf: BoolArray, leaf_edges: IntArray
) -> FloatArray:
    """Return the most by which one sampled variable can move each column, through its own weights and its leaves'."""
    variables, total_ids, minima, maxima = compute_term_ranges(network, totals.weights)
    shape, sampled = (len(is_leaf), len(is_leaf)), np.flatnonzero(~is_leaf)
    edges = concat_ints(sampled, network.parents[leaf_edges]), concat_ints(sampled, network.children[leaf_edges])
    ranges = csr_array((maxima - minima, (variables, total_ids)), (len(is_leaf), len(totals.bases)))
    return (csr_array((np.ones(len(edges[0])), edges), shape) @ ranges).max(axis=0).toarray()


def _build_term_arrays(
    network: GroundNetwork, totals: LinearTotals, is_leaf: BoolArray, leaf_edges: IntArray, sampled: IntArray
) -> TermArrays:
    """Return the weighted variables, with one leaf for each set that has the same table, parents and weights."""
    weights, variable_count, starts = totals.weights, len(is_leaf), compute_offsets(network.cardinalities)
    offsets, entry_slots = compute_reduced_offsets(network), expand_segments(np.diff(weights.indptr))[0]
    entry_variables = get_slot_variables(network)[entry_slots]
    entry_keys = hash_splitmix64((entry_slots - starts[entry_variables]) * weights.shape[1] + weights.indices)
    edge_keys = hash_splitmix64(
        hash_splitmix64(network.parents[leaf_edges]) ^ network.strides[leaf_edges].view(np.uint64)
    )
    hashes = hash_splitmix64(np.where(is_leaf, offsets, -1 - np.arange(variable_count)))
    hashes += sum_by_index(entry_variables, hash_splitmix64(entry_keys ^ weights.data.view(np.uint64)), variable_count)
    hashes += sum_by_index(network.children[leaf_edges], edge_keys, variable_count)
    variables = find_weighted_variables(network, weights)
    representatives, codes = factorize_keys(hashes[variables])
    order = np.argsort(representatives)
    variables, multiplicities = variables[representatives[order]], np.bincount(codes)[order]
    edges = leaf_edges[network.make_mask(variables)[network.children[leaf_edges]]]
    kept_weights = weights[concat_ranges(starts[variables], network.cardinalities[variables])]
    return TermArrays(
        np.where(is_leaf[variables], -1, np.searchsorted(sampled, variables)),
        multiplicities,
        offsets[variables],
        compute_offsets(np.bincount(network.children[edges], minlength=variable_count)[variables]),
        np.searchsorted(sampled, network.parents[edges]),
        network.strides[edges],
        np.exp(np.minimum(network.tables, 0)),
        compute_offsets(network.cardinalities[variables]),
        concat_ints(kept_weights.indptr),
        concat_ints(kept_weights.indices),
        kept_weights.data,
    )
