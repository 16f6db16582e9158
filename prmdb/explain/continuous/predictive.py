"""The leave-one-out predictive distribution of observations: that of each one given all the other evidence."""

from typing import Any, NamedTuple

import numpy as np
lazy from scipy import special

from prmdb.arrays import BoolArray, FloatArray, IntArray, concat_ints, find_reachable
from prmdb.density.families import NUMERIC_FAMILIES
from prmdb.engines.continuous.strategies import create_posterior
from prmdb.engines.estimators import estimate_ratio
from prmdb.engines.intervals import REPLICATE_COUNT, compute_half_widths, get_default_world_count
from prmdb.engines.settings import EngineSettings
from prmdb.explain.continuous.downdates import build_downdates
from prmdb.explain.continuous.reweighting import LikelihoodSampler, compute_relative_weights, find_reweightable
from prmdb.ground.continuous.case_sampling import CaseSampler, GetValues
from prmdb.ground.continuous.conditionals import Conditional, collect_edges, select_rules
from prmdb.ground.continuous.conditioning import condition_network
from prmdb.ground.continuous.network import ContinuousNetwork
from prmdb.planner.planner import choose_real_strategy

# Weights are unreliable unless their effective sample size reaches both this number and this fraction of the draws.
_MIN_EFFECTIVE_COUNT, _MIN_EFFECTIVE_FRACTION = 400, 0.05
_PILOT_DRAW_COUNT = 512
# An estimate that needs more than this multiple of the usual draws is left to a separate run.
_MAX_DRAW_MULTIPLE = 4
_TAIL_ROWS = slice(1, 3)


class Predictives(NamedTuple):
    """The predictives of `variables`, which are the columns of two matrices.

    Attributes:
        statistics: For a real, the mean, and the probabilities of a value that is at most, and at least, the observed
            one. For any other variable, the probability of each of its block's states.
        errors: Half the width of a 95% interval for each of `statistics`, or 0 if it is exact.
    """

    variables: IntArray
    statistics: FloatArray
    errors: FloatArray


def compute_exact_predictives(network: ContinuousNetwork, variables: IntArray) -> list[Predictives]:
    """Return the predictives of those of the observed `variables` with known arguments and no evidence below them."""
    parents, children = network.collect_edges()
    is_selected = _make_mask(network, variables)
    is_selected[parents[find_reachable(children, parents, ~np.isnan(network.observed))[children]]] = False
    rules = select_rules(condition_network(network).get_rules(), is_selected)
    return [
        Predictives(rule.variables, statistics, np.zeros_like(statistics))
        for rule in rules
        if isinstance(rule, Conditional) and rule.is_random and not rule.parents
        for statistics in [_compute_statistics(CaseSampler(network, rule), rule, np.zeros_like, 1)[..., 0]]
    ]


def compute_normal_predictives(
    network: ContinuousNetwork, variables: IntArray, settings: EngineSettings
) -> list[Predictives]:
    """Return the exact predictives of those of the observed `variables` that are in a linear normal model."""
    if not (downdates := build_downdates(network, variables, concat_ints(), settings)):
        return []
    scores = -downdates.shifts / np.sqrt(downdates.variances)
    means = network.observed[downdates.variables] + downdates.shifts
    statistics = np.array([means, special.ndtr(scores), special.ndtr(-scores)])[:, downdates.is_accurate]
    return [Predictives(downdates.variables[downdates.is_accurate], statistics, np.zeros_like(statistics))]


def estimate_predictives(
    network: ContinuousNetwork, variables: IntArray, settings: EngineSettings
) -> list[Predictives]:
    """Return the predictives of those of the observed `variables` for which importance sampling meets the tolerance."""
    posterior = create_posterior(
        network, concat_ints(), settings, choose_real_strategy(settings), use_all_evidence=True
    )
    is_selected = find_reweightable(posterior, concat_ints()) & _make_mask(network, variables)
    rules = [
        rule
        for rule in posterior.relevant.get_rules(is_selected)
        if isinstance(rule, Conditional) and rule.block.weights is None
    ]
    if not rules:
        return []
    sampler = LikelihoodSampler(posterior, collect_edges(rules)[0])
    accumulators = [_WeightedSums(CaseSampler(posterior.network, rule), rule) for rule in rules]
    results, draw_count, required_count = [], 0, _PILOT_DRAW_COUNT
    max_count = _MAX_DRAW_MULTIPLE * get_default_world_count(settings.tolerance)
    while accumulators := [accumulator for accumulator in accumulators if len(accumulator.rule.variables)]:
        pending = [accumulator.rule.variables for accumulator in accumulators]
        while draw_count < required_count:
            settings.progress("forgetting", draw_count / required_count)
            draws, log_likelihoods, replicates = sampler.draw_batch(concat_ints(*pending))
            parts = np.split(log_likelihoods, np.cumsum(list(map(len, pending)))[:-1])
            for accumulator, part in zip(accumulators, parts, strict=True) if len(replicates) else ():
                accumulator.add_draws(draws.get_values, part, replicates)
            draw_count += len(replicates)
        results += [accumulator.pop_finished(draw_count, max_count, settings.tolerance) for accumulator in accumulators]
        required_count = 2 * draw_count
    return results


class _WeightedSums:
    """The sums by replicate, over weighted draws, of the statistics of the variables of `rule` that are pending."""

    def __init__(self, cases: CaseSampler, rule: Conditional) -> None:
        self.rule, self._cases = rule, cases
        self._references: FloatArray | None = None
        # By replicate and variable: the weights, their squares, and then the weighted statistics.
        self._totals: Any = 0

    def add_draws(self, get_values: GetValues, log_likelihoods: FloatArray, replicates: IntArray) -> None:
        if self._references is None:
            self._references = log_likelihoods.mean(axis=1)
        weights = compute_relative_weights(log_likelihoods, self._references)
        statistics = _compute_statistics(self._cases, self.rule, get_values, len(replicates))
        terms = np.concatenate([[weights, weights**2], statistics * weights])
        self._totals += np.moveaxis(terms @ np.eye(REPLICATE_COUNT)[replicates], -1, 0)

    def pop_finished(self, draw_count: int, max_count: int, tolerance: float) -> Predictives:
        """Remove and return the estimates that meet `tolerance`, and drop those that `max_count` draws will not."""
        assert self._references is not None
        estimate = estimate_ratio(self._totals[:, 2:], self._totals[:, :1])
        errors = compute_half_widths(estimate.residuals)
        weight_sums, squared_sums = self._totals[:, :2].sum(axis=0)
        effective_counts = weight_sums**2 / squared_sums
        # A two-sided p-value is twice a tail.
        max_errors = (2 * errors[_TAIL_ROWS] if self.rule.block.template.is_real else errors).max(axis=0)
        shortfalls = np.maximum((max_errors / tolerance) ** 2, _MIN_EFFECTIVE_COUNT / effective_counts)
        is_reliable = effective_counts > _MIN_EFFECTIVE_FRACTION * draw_count
        is_done = is_reliable & (shortfalls <= 1)
        finished = Predictives(self.rule.variables[is_done], estimate.means[:, is_done], errors[:, is_done])
        pending = np.flatnonzero(is_reliable & ~is_done & (shortfalls * draw_count <= max_count))
        self.rule, self._references = self.rule.select_rows(pending), self._references[pending]
        self._totals = self._totals[..., pending]
        return finished


def _make_mask(network: ContinuousNetwork, variables: IntArray) -> BoolArray:
    mask = np.zeros(len(network.observed), bool)
    mask[variables] = True
    return mask


def _compute_statistics(cases: CaseSampler, rule: Conditional, get_values: GetValues, draw_count: int) -> FloatArray:
    """Return the `Predictives.statistics` of the variables of `rule`, given each draw of their parents on axis 2."""
    shape = (len(rule.variables), draw_count)
    if not rule.block.template.is_real:
        return np.array([np.broadcast_to(mass, shape) for mass in cases.compute_probabilities(rule, get_values)])
    observed, statistics = cases.network.observed[rule.variables, None], np.full((3, *shape), np.nan)
    for family, is_active, arguments in cases.iter_cases(rule, get_values):
        if numeric_family := NUMERIC_FAMILIES.get(family):
            distribution = numeric_family.make_distribution(*arguments)
            below = observed - 1 if numeric_family.support == "count" else observed
            with np.errstate(all="ignore"):
                values = distribution.mean(), distribution.cdf(observed), distribution.sf(below)
        else:
            values = arguments[0], arguments[0] <= observed, arguments[0] >= observed
        for statistic, value in zip(statistics, values, strict=True):
            np.copyto(statistic, value, where=is_active)
    return statistics
