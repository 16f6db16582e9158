"""Leave-one-out effects in a model with reals: by exact downdates, by importance sampling, or by separate runs."""

import time
from typing import Any

import numpy as np

from prmdb.arrays import FloatArray, IntArray, concat_ints
from prmdb.engines.continuous.closed_forms import plan_closed_forms
from prmdb.engines.continuous.estimation import compute_error_ratios
from prmdb.engines.continuous.features import FeatureGroup
from prmdb.engines.continuous.result import NumericPart
from prmdb.engines.continuous.updates import UpdatedRows
from prmdb.engines.intervals import get_default_world_count
from prmdb.engines.results import NumericSummary
from prmdb.errors import RefusedError
from prmdb.explain.context import RECOVERABLE_ERRORS
from prmdb.explain.continuous.context import Answer, ContinuousContext, ContinuousObservations
from prmdb.explain.continuous.downdates import build_downdates
from prmdb.explain.continuous.reweighting import (
    LikelihoodSampler,
    compute_relative_weights,
    estimate_deltas,
    find_reweightable,
    has_finite_variance,
)
from prmdb.explain.effect_table import EffectTable, list_entries
from prmdb.planner.planner import is_exact_required, is_sampling_required
from prmdb_sql.option_names import format_option

# Of more observations than this many for each row of the result, a pilot run selects those to estimate. The estimates
# use other draws, so that the selection does not bias them.
_SHORTLIST_FACTOR, _MIN_SHORTLIST_SIZE = 10, 100
_PILOT_DRAW_COUNT = 2048
# An estimate that needs more than this multiple of the usual draws gets a separate run.
_MAX_DRAW_MULTIPLE = 4


class ContinuousEffects(EffectTable):
    """Computes the effect on `answer` of retracting each observation. Only the `top` largest need be found."""

    def __init__(self, context: ContinuousContext, answer: Answer, top: int) -> None:
        observations = ContinuousObservations(context.trails, context.query)
        super().__init__(observations, *list_entries(answer.marginals), answer.result_label == "sampled")
        self._context, self._answer, self._top, self._settings = context, answer, top, context.settings
        self.is_approximate = answer.result_label == "approximate"
        if isinstance(answer.marginals, NumericSummary):
            self.baseline_spread = np.concatenate(answer.marginals[1:4])
            self.spreads = np.tile(self.baseline_spread, (observations.count, 1))
        self._is_pending = np.ones(observations.count, bool)
        # A stored observation is one variable, and these are ascending.
        self._variables = observations.vertices[: observations.stored_count]
        self._deadline = time.monotonic() + self._settings.get_stage_seconds()
        if answer.result_label == "exact" and not is_sampling_required(self._settings):
            self._evaluate_by_downdates()
        if not is_exact_required(self._settings):
            self._evaluate_by_reweighting()
        self._evaluate_separately()

    def _decode_states(self, codes: FloatArray) -> list[Any]:
        network, block = self._context.network, self._context.block
        if block.states:
            return [(*block.states.values, None)[index] for index in block.find_state_indices(codes)]
        return [None if np.isnan(code) else network.decode_value(block, code) for code in codes]

    def _evaluate_by_downdates(self) -> None:
        context = self._context
        targets = concat_ints(context.variable)
        if not (downdates := build_downdates(context.network, self._variables, targets, self._settings)):
            return
        downdates.joint.targets = targets
        forms = (form for form in plan_closed_forms(downdates.joint, True) if form.needs_fit and len(form.variables))
        if not (form := next(forms, None)):
            return
        update_ids = np.flatnonzero(downdates.is_accurate)
        part = form.compute_marginals(UpdatedRows(downdates, update_ids, np.zeros_like(update_ids)))
        ids = np.searchsorted(self._variables, downdates.variables[update_ids])
        if isinstance(part, NumericPart):
            self.record_deltas(ids, [None], part.statistics[:1].T - self.baseline, np.zeros(1))
            self.spreads[ids] = part.statistics[1:4].T
        else:
            values = np.broadcast_to(part.values, part.probabilities.shape)
            codes, columns = np.unique(values, return_inverse=True)
            columns = self.register_states(self._decode_states(codes))[columns]
            probabilities = np.zeros((len(ids), len(self.states)))
            np.add.at(probabilities, (np.arange(len(ids)), columns), part.probabilities)
            self.record_deltas(ids, self.states, probabilities - self.baseline, np.zeros(1))
        self._is_pending[ids] = False

    def _evaluate_by_reweighting(self) -> None:
        posterior, variable = self._answer.posterior, self._context.variable
        is_reweightable = find_reweightable(posterior, concat_ints(variable))[self._variables]
        ids = np.flatnonzero(is_reweightable & self._is_pending[: len(self._variables)])
        if not len(ids) or not posterior.relevant.conditioned.is_unknown[variable]:
            return
        (rule,) = posterior.relevant.get_rules(np.arange(len(posterior.network.observed)) == variable)
        group = FeatureGroup(posterior, rule)
        if group.is_real and not (group.is_regular and np.isfinite(self.baseline_spread).all()):
            return
        sampler = LikelihoodSampler(posterior, group.get_read_variables())
        if len(ids) > (size := max(_SHORTLIST_FACTOR * self._top, _MIN_SHORTLIST_SIZE)):
            self._is_pending[ids] = False
            ids = ids[np.argsort(-self._screen_observations(sampler, group, ids))[:size]]
        self._is_pending[ids] = ~self._estimate_effects(sampler, group, ids)

    def _screen_observations(self, sampler: LikelihoodSampler, group: FeatureGroup, ids: IntArray) -> FloatArray:
        """Return a rough size of the effect of each of `ids`, from running sums."""
        # The last row is for a weight of 1. Column 0 sums the weights, and each other column a weighted feature.
        totals, references = np.zeros((len(ids) + 1, 1)), None
        while totals[-1, 0] < _PILOT_DRAW_COUNT:
            self._settings.progress("forgetting", totals[-1, 0] / _PILOT_DRAW_COUNT / 2)
            draws, log_likelihoods, replicates = sampler.draw_batch(self._variables[ids])
            if len(replicates):
                references = log_likelihoods[:, 0] if references is None else references
                ones = np.ones(len(replicates))
                weights = np.vstack([compute_relative_weights(log_likelihoods, references), ones])
                batch_totals = weights @ np.vstack([ones, group.compute_features(draws)]).T
                totals = _pad_rows(totals.T, batch_totals.shape[1]).T + batch_totals
        means = totals[:, 1:] / totals[:, :1]
        return abs(means[:-1] - means[-1]).sum(axis=1)

    def _estimate_effects(self, sampler: LikelihoodSampler, group: FeatureGroup, ids: IntArray) -> Any:
        """Record the effects of those of `ids` that meet the tolerance with reliable weights, and return their mask."""
        tolerance, batches, draw_count, required_count = self._settings.tolerance, [], 0, _PILOT_DRAW_COUNT
        while True:
            while draw_count < required_count:
                self._settings.progress("forgetting", draw_count / required_count)
                draws, log_likelihoods, replicates = sampler.draw_batch(self._variables[ids])
                batches += [(group.compute_features(draws), log_likelihoods, replicates)] if len(replicates) else []
                draw_count += len(replicates)
            features = np.hstack([_pad_rows(batch[0], group.feature_count) for batch in batches])
            log_likelihoods, replicates = (np.hstack([batch[index] for batch in batches]) for index in (1, 2))
            weights = compute_relative_weights(log_likelihoods, log_likelihoods.min(axis=1))
            weights /= weights.sum(axis=1, keepdims=True)
            deltas, errors = estimate_deltas(weights, features, replicates)
            if not group.is_real:
                # By the rule of three, a state that no draw visited has a probability below 3 over the effective count.
                errors = np.hypot(errors, 3 * (weights**2).sum(axis=1, keepdims=True))
            ratios = compute_error_ratios(np.asarray(features.std()), errors.max(axis=1), not group.is_real, tolerance)
            is_reliable, required_count = has_finite_variance(weights), 2 * draw_count
            is_affordable = ratios**2 * draw_count < _MAX_DRAW_MULTIPLE * get_default_world_count(tolerance)
            if not ratios[is_reliable & is_affordable].any() or time.monotonic() > self._deadline:
                break
        is_done = is_reliable & (ratios == 0)
        states = [None] if group.is_real else self._decode_states(group.state_values)
        self.record_deltas(ids[is_done], states, deltas[is_done], errors[is_done])
        self.is_sampled[ids[is_done]] = True
        if group.is_real:
            spreads = [self._compute_spread(features[0], row) for row in (np.ones(draw_count), *weights[is_done])]
            self.spreads[ids[is_done]] += np.array(spreads)[1:] - spreads[0]
        return is_done

    def _compute_spread(self, values: FloatArray, weights: FloatArray) -> list[float]:
        """Return the weighted standard deviation and the limits of the interval."""
        tail = (1 - self._settings.interval) / 2
        limits = np.quantile(values, [tail, 1 - tail], weights=weights, method="inverted_cdf")
        return [float(np.cov(values, aweights=weights, ddof=0)) ** 0.5, *limits]

    def _evaluate_separately(self) -> None:
        """Solve the query without each pending observation, nearest to the target first, until the deadline."""
        observations, network, settings = self.observations, self._context.network, self._settings
        ids = np.flatnonzero(self._is_pending)
        distances = observations.trails.distances[:, observations.find_nearest_vertices(ids)].min(axis=0)
        ids = ids[np.argsort(distances, kind="stable")]
        for index, observation_id in enumerate(ids):
            if self.is_unranked[observation_id]:
                continue
            batch = concat_ints(observation_id)
            variables = observations.vertices[observations.vertex_observations == observation_id]
            # The second test leaves the rest of a time limit for the candidates.
            if time.monotonic() > self._deadline - settings.get_stage_seconds() / 2 and index:
                problem = f"each needs a separate run, and the time was up; raise {format_option('max_seconds')}"
                self.record_failure(ids[index:], RefusedError("explain", problem, ""))
                return
            try:
                if (block := network.get_block(variables[0])).is_input:
                    raise RefusedError(block.template.location, "its distribution could not be grounded", "")
                answer = self._context.compute_answer(
                    network.replace_observations(variables, np.nan),
                    settings._replace(tolerance=settings.tolerance / 2**0.5, seed=settings.seed + 1 + index),
                )
            except RECOVERABLE_ERRORS as error:
                if self.record_failure(batch, error):
                    remaining = ids[index:]
                    is_same_template = observations.get_template_ids(remaining) == observations.get_template_ids(batch)
                    self.is_unranked[remaining[is_same_template]] = True
                continue
            self.is_sampled[batch] |= answer.result_label == "sampled"
            self.is_approximate |= answer.result_label == "approximate"
            self.record_answer(batch, *list_entries(answer.marginals), is_sampled=True)
            if isinstance(answer.marginals, NumericSummary):
                self.spreads[batch] = np.concatenate(answer.marginals[1:4])


def _pad_rows(matrix: FloatArray, row_count: int) -> FloatArray:
    """Append rows of 0 for the states that had not been drawn when `matrix` was computed."""
    return np.pad(matrix, ((0, row_count - len(matrix)), (0, 0)))
