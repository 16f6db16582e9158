"""Rao-Blackwellization of a variable that reads an aggregate of trials, such as `bool_or(registration.grade > 1)`."""

from collections.abc import Iterator

import numpy as np

from prmdb.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    compute_offsets,
    concat_ints,
    expand_segments,
    factorize_rows,
    iter_group_indices,
)
from prmdb.budget import check_deadline
from prmdb.density.expressions import ONE, make_predictor
from prmdb.density.finite_families import FINITE_FAMILIES
from prmdb.engines.continuous.features import FeatureGroup
from prmdb.engines.continuous.posterior import ContinuousPosterior
from prmdb.engines.continuous.result import DiscretePart
from prmdb.engines.continuous.trials import TrialPlanner, Trials, choose_interval_points, find_thresholds
from prmdb.ground.continuous.aggregation import reduce_terms
from prmdb.ground.continuous.case_sampling import CaseSampler
from prmdb.ground.continuous.conditionals import Aggregation, Conditional, Rule, select_rules
from prmdb.ground.continuous.forward import Draws
from prmdb.ground.continuous.network import CONSTANT, Case, is_number_type
from prmdb.ground.continuous.validation import build_undefined_value_error

# The distribution of a count is quadratic in its trials, so the terms of a larger one are drawn.
MAX_COUNTED_TRIALS = 64
_BLOCK_VALUES = 2**17


class SuccessCounts:
    """The distributions of the numbers of successes in segments of trials, whose indices `trials` give.

    Attributes:
        max_count: The count that stands for any larger one too.
    """

    def __init__(self, trials: list[Trials], trial_counts: IntArray, max_count: int) -> None:
        self.trials, self.trial_counts, self.max_count = trials, trial_counts, max_count
        self._starts, self._order = compute_offsets(trial_counts)[:-1], np.argsort(-trial_counts, kind="stable")

    def compute_probabilities(self, draws: Draws) -> FloatArray:
        """Return an array with the axes segment, count and draw."""
        draw_count = draws.matrix.shape[1]
        successes = np.empty((self.trial_counts.sum(), draw_count))
        for item in self.trials:
            successes[item.rule.variables] = item.compute_probabilities(draws.get_values)
        result = np.zeros((len(self._starts), self.max_count + 1, draw_count))
        if self.max_count == 1:
            result[:, 0] = np.multiply.reduceat(1 - successes, self._starts)
            result[:, 1] = 1 - result[:, 0]
            return result
        result[:, 0] = 1
        for rank in range(self.max_count):
            starts = self._starts[self._order[self.trial_counts[self._order] > rank]]
            masses = result[: len(starts), : rank + 1] * successes[starts + rank, None]
            result[: len(starts), : rank + 1] -= masses
            result[: len(starts), 1 : rank + 2] += masses
        return result[self._order.argsort()]


class CountingGroup(FeatureGroup):
    """The probabilities of the `values` of each variable of `rule`, summed over the outcomes of its trials.

    Args:
        segments: The segment of `counts` that each variable reads.
        values: A matrix with a column for each variable. Each has states of its own, and may leave rows unused.
        weights: For each variable, the probability of each of its values (second axis) given each count.
    """

    def __init__(
        self,
        posterior: ContinuousPosterior,
        rule: Conditional,
        counts: SuccessCounts,
        segments: IntArray,
        values: FloatArray,
        weights: FloatArray,
    ) -> None:
        super().__init__(posterior, rule)
        self._counts, self._segments, self._values, self._weights = counts, segments, values, weights
        self.is_regular = True

    @property
    def feature_count(self) -> int:
        return self._values.size

    def get_read_variables(self) -> IntArray:
        return concat_ints(*(parents for item in self._counts.trials for parents in item.get_read_parents()))

    def compute_features(self, draws: Draws) -> FloatArray:
        draw_count = draws.matrix.shape[1]
        features = np.empty((*self._values.shape, draw_count))
        block_size = max(_BLOCK_VALUES // (int(self._counts.trial_counts.sum()) + len(self.variables)), 4)
        for block in (slice(start, start + block_size) for start in range(0, draw_count, block_size)):
            check_deadline("drawing samples")
            probabilities = self._counts.compute_probabilities(draws._replace(matrix=draws.matrix[:, block]))
            features[..., block] = (self._weights @ probabilities[self._segments]).swapaxes(0, 1)
        if (is_undefined := np.isnan(features).any(axis=(0, 2))).any():
            raise build_undefined_value_error(self.network, int(self.variables[is_undefined.argmax()]))
        return features.reshape(-1, draw_count)

    def compute_scores(self, means: FloatArray) -> FloatArray:
        block, is_defined = self.rule.block, ~np.isnan(self._values)
        is_ranked = block.states and not is_number_type(block.sql_type)
        scores = block.find_state_indices(self._values) if is_ranked else np.nan_to_num(self._values)
        probabilities = means.reshape(self._values.shape) * is_defined
        return (scores * probabilities).sum(axis=0) / np.maximum(probabilities.sum(axis=0), 1e-300)

    def build_part(self, statistics: FloatArray) -> DiscretePart:
        probabilities, errors = statistics[[0, -1]].reshape(2, *self._values.shape)
        is_constant = (self._weights == self._weights[..., :1]).all(axis=2).T
        probabilities = np.where(is_constant, self._weights[..., 0].T, probabilities.clip(0, 1))
        return DiscretePart(self.variables, self._values, probabilities, np.where(is_constant, 0, errors))


def create_counting_groups(posterior: ContinuousPosterior, rules: list[Rule]) -> tuple[list[CountingGroup], list[Rule]]:
    """Return groups for the rows of `rules` whose only unknown is an aggregate of trials, and the other rows."""
    relevant, groups = posterior.relevant, list[CountingGroup]()
    is_barren = relevant.conditioned.is_unknown & ~relevant.is_affine & ~relevant.has_evidence_below
    # The codes of texts are not in the order of the texts.
    aggregations = [
        rule
        for rule in relevant.get_rules(is_barren)
        if isinstance(rule, Aggregation) and (is_number_type(rule.block.sql_type) or rule.block.sql_type == "BOOLEAN")
    ]
    candidates = [
        rule
        for rule in map(_convert_to_conditional, rules)
        if not rule.block.template.is_real
        and (not rule.is_random or all(case.family in FINITE_FAMILIES for case in rule.cases))
    ]
    if not (aggregations and candidates):
        return groups, rules
    planner = TrialPlanner(relevant)
    for part in (part for rule in candidates for part in planner.inline_values(rule) if len(part.parents) == 1):
        for aggregation in aggregations:
            if len(rows := np.flatnonzero(np.isin(part.parents[0], aggregation.variables))):
                groups += _plan_groups(posterior, planner, part.select_rows(rows), aggregation)
    is_remaining = np.ones_like(is_barren)
    is_remaining[concat_ints(*(group.variables for group in groups))] = False
    return groups, select_rules(rules, is_remaining)


def _convert_to_conditional(rule: Rule) -> Conditional:
    """Return `rule`, or for an aggregate a conditional that copies it."""
    if isinstance(rule, Conditional):
        return rule
    return Conditional(rule.block, rule.variables, (Case(ONE, CONSTANT, (make_predictor(0),)),), (rule.variables,), ())


def _plan_groups(
    posterior: ContinuousPosterior, planner: TrialPlanner, rule: Conditional, aggregation: Aggregation
) -> Iterator[CountingGroup]:
    """Yield the groups of the rows of `rule`, whose parents are variables of `aggregation`."""
    conditioned, function = posterior.relevant.conditioned, aggregation.cpd.function
    is_extreme, limits = function in ("min", "max"), np.full(len(rule.variables), 0.5)
    if is_real := is_extreme and aggregation.block.template.is_real:
        steps = find_thresholds(rule, 0)
        if not steps or len(steps[0]) > 1 or not np.isfinite(limits := steps[1][0]).all():
            return
    # A segment is an aggregate with a limit. Several rows of `rule` may read it.
    representatives, segments = factorize_rows(
        [rule.parents[0], np.unique(limits, return_inverse=True)[1]], len(limits)
    )
    order, limits = np.argsort(aggregation.variables), limits[representatives]
    indices = order[np.searchsorted(aggregation.variables, rule.parents[0][representatives], sorter=order)]
    if aggregation.term_counts[indices].sum() > MAX_COUNTED_TRIALS * len(aggregation.terms):
        return
    aggregation = aggregation.select_rows(indices)
    is_unknown = conditioned.is_unknown[aggregation.terms]
    owners = expand_segments(aggregation.term_counts)[0][is_unknown]
    trials, is_trial = planner.plan_trials(aggregation.terms[is_unknown], owners, limits[owners] if is_real else None)
    trial_counts = np.bincount(owners, minlength=len(limits))
    is_valid = np.bincount(owners[~is_trial], minlength=len(limits)) == 0
    # The value of a term that fails, and of one that succeeds. For a minimum, the lower one is a success.
    outcomes = choose_interval_points(limits[None]) if is_real else np.outer([0, 1], np.ones(len(limits)))
    if function == "min":
        outcomes, trials = outcomes[::-1], [item.negate_outcomes() for item in trials]
    max_counts = np.minimum(trial_counts, 1) if is_extreme else trial_counts
    # Counts are rounded up to a power of 2, so that there are few groups.
    buckets = np.where(is_valid & (max_counts <= MAX_COUNTED_TRIALS), np.frexp(max_counts - 1)[1] + 1, 0)
    for rows in iter_group_indices(buckets[segments].astype(np.int64)):
        if not buckets[segments[rows[0]]]:
            continue
        members, codes = np.unique(segments[rows], return_inverse=True)
        max_count, part = int(max_counts[members].max()), rule.select_rows(rows)
        totals = _tabulate_aggregates(posterior, aggregation.select_rows(members), outcomes[:, members], max_count)
        values, weights = _tabulate_states(posterior, part, totals[codes])
        if (np.isnan(values).T & weights.any(axis=2) & ~conditioned.may_be_null[part.variables, None]).any():
            continue
        is_open = (weights != weights[..., :1]).any(axis=(1, 2))
        if len(closed := np.flatnonzero(~is_open)):
            counts = SuccessCounts([], np.zeros(1, np.int64), 0)
            yield CountingGroup(
                posterior, part.select_rows(closed), counts, 0 * closed, values[:, closed], weights[closed, :, :1]
            )
        if len(rows := np.flatnonzero(is_open)):
            members, codes = np.unique(members[codes[rows]], return_inverse=True)
            counts = SuccessCounts(_select_trials(trials, np.isin(owners, members)), trial_counts[members], max_count)
            yield CountingGroup(posterior, part.select_rows(rows), counts, codes, values[:, rows], weights[rows])


def _select_trials(trials: list[Trials], is_selected: BoolArray) -> list[Trials]:
    """Return the trials of the terms `is_selected`, numbered among those."""
    indices = np.cumsum(is_selected) - 1
    selected = (item.select_rows(is_selected[item.rule.variables]) for item in trials)
    return [
        item._replace(rule=item.rule._replace(variables=indices[item.rule.variables]))
        for item in selected
        if len(item.rule.variables)
    ]


def _tabulate_aggregates(
    posterior: ContinuousPosterior, aggregation: Aggregation, outcomes: FloatArray, max_count: int
) -> FloatArray:
    """Return the value of each aggregate if 0 to `max_count` of its unknown terms have the second of its `outcomes`."""
    conditioned, owners = posterior.relevant.conditioned, expand_segments(aggregation.term_counts)[0]
    is_unknown = conditioned.is_unknown[aggregation.terms]
    owners, ranks = expand_segments(np.bincount(owners[is_unknown]))
    values = np.repeat(conditioned.values[aggregation.terms, None], max_count + 1, axis=1)
    values[is_unknown] = np.where(ranks[:, None] < np.arange(max_count + 1), *outcomes[::-1, owners, None])
    return reduce_terms(aggregation, values)


def _tabulate_states(
    posterior: ContinuousPosterior, rule: Conditional, totals: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the `values` and `weights` of a `CountingGroup`, given the parent of `rule` for each count in `totals`."""
    sampler = CaseSampler(posterior.network, rule)
    if rule.is_random:
        weights = np.stack(
            [np.broadcast_to(m, totals.shape) for m in sampler.compute_probabilities(rule, lambda _: totals)], 1
        )
        return np.repeat(rule.block.state_values[:, None], len(totals), axis=1), weights
    results = sampler.draw_values(rule, lambda _: totals, totals.shape[1], posterior.rng)
    keys = np.where(np.isnan(results), np.inf, results.round(9))
    first_counts = (keys[:, :, None] == keys[:, None]).argmax(axis=2)
    ranks = np.take_along_axis(np.cumsum(first_counts == np.arange(totals.shape[1]), axis=1) - 1, first_counts, axis=1)
    values = np.full((ranks.max() + 1, len(totals)), np.nan)
    np.put_along_axis(values, ranks.T, results.T, axis=0)
    return values, (ranks[:, None] == np.arange(len(values))[:, None]).astype(float)
