"""Leave-one-out effects: the target's posterior without each observation, computed in batches that share one run."""

import time
from functools import partial
from typing import Any

import numpy as np

from prmdb.arrays import BoolArray, IntArray, concat_ints, iter_group_indices
from prmdb.batching import bisect_batch
from prmdb.engines.elimination.conflicts import ZeroProbabilityError
from prmdb.engines.elimination.incremental import IncrementalEliminator, build_evidence_changes
from prmdb.engines.error_bounds import compute_posterior_error_bound, sum_error_bounds
from prmdb.engines.results import SparseMarginals
from prmdb.errors import PrmdbError, RefusedError, ToleranceError
from prmdb.explain.context import RECOVERABLE_ERRORS, ExplanationContext, GroundedQuery
from prmdb.explain.effect_table import EffectTable, list_entries
from prmdb.explain.observations import RelevantObservations
from prmdb.ground.evidence_changes import BASELINE_SCENARIO_ID
from prmdb.ground.pruning import find_relevant_variables
from prmdb.planner.planner import solve_ground_marginals
from prmdb_sql.option_names import format_option
lazy from prmdb.engines.gibbs.leave_one_out import estimate_leave_one_out

_BYTES_PER_CELL, _BYTES_PER_SAMPLED_CELL = 64, 1_500


class LeaveOneOutEffects(EffectTable):
    """Computes the effect of retracting each observation of a discrete model."""

    def __init__(
        self, context: ExplanationContext, observations: RelevantObservations, answer: SparseMarginals, is_sampled: bool
    ) -> None:
        super().__init__(observations, *list_entries(answer), is_sampled)
        self.context, self.settings = context, context.settings
        self._pending: list[IntArray] = []
        self._process_batches()

    def _process_batches(self) -> None:
        """Evaluate all observations. A batch is split if retracting it makes the plan too wide or raises an error."""
        observations, deadline = self.observations, time.monotonic() + self.settings.get_stage_seconds()
        observation_ids = np.arange(observations.count)
        # The sampler needs query evidence in its original form, so each such observation is retracted separately.
        batched_count = observations.stored_count if self.is_sampled.any() else observations.count
        # So is one that counts as several or has several factors, since a batch would restore only one.
        is_compound = np.array(
            [
                template.frequency is not None or template in observations.key_factors
                for template in observations.trails.templates
            ],
            bool,
        )
        is_separate = (observation_ids >= batched_count) | is_compound[observations.get_template_ids(observation_ids)]
        self._pending = [*observation_ids[is_separate, None], observation_ids[~is_separate]]
        while self._pending:
            if not len(batch := self._pending.pop()):
                continue
            if time.monotonic() > deadline:
                raise self._build_timeout_error(len(concat_ints(batch, *self._pending)))
            try:
                with observations.skeleton.database.temp_table_scope():
                    revisions = observations.retract_observations(batch)
                    self._evaluate_batch(batch, self.context.ground_with_revisions(revisions))
            except (ZeroProbabilityError, *RECOVERABLE_ERRORS) as error:
                if len(batch) > 1:
                    self._pending += self._split_batch(batch)
                else:
                    assert isinstance(error, PrmdbError)
                    if self.record_failure(batch, error):
                        self.is_unranked[self._pop_same_template(batch)] = True

    def _pop_same_template(self, batch: IntArray) -> IntArray:
        """Remove from the pending batches, and return, the observations of the same template as `batch`."""
        get_template_ids, pending = self.observations.get_template_ids, concat_ints(*self._pending)
        template_id = get_template_ids(batch)[0]
        self._pending = [
            pending_batch[get_template_ids(pending_batch) != template_id] for pending_batch in self._pending
        ]
        return pending[get_template_ids(pending) == template_id]

    def _split_batch(self, batch: IntArray) -> list[IntArray]:
        """Split `batch` by template, or else in random halves, since retracting neighbors together widens a
        plan most.
        """
        template_ids = self.observations.get_template_ids(batch)
        if np.ptp(template_ids):
            return [batch[indices] for indices in iter_group_indices(template_ids)]
        return bisect_batch(np.random.default_rng(len(batch)).permutation(batch))

    def _build_timeout_error(self, remaining_count: int) -> ToleranceError:
        problem = (
            f"{self.settings.max_seconds:g} seconds were not enough to reach the tolerance: "
            f"{remaining_count:,} of the {self.observations.count:,} observations are left, and they cannot "
            f"share one run"
        )
        return ToleranceError(
            "explain",
            problem,
            f"raise {format_option('max_seconds')}, or {format_option('tolerance')} if it is sampled",
        )

    def _evaluate_batch(self, batch: IntArray, grounded_query: GroundedQuery) -> None:
        if len(batch) == 1:
            self._evaluate_independently(batch, grounded_query)
            return
        network, target, is_sampled = (
            grounded_query.grounding.network,
            grounded_query.variable,
            self.is_sampled[batch].any(),
        )
        observation_ids, variables, states = self.observations.locate_variables(batch, grounded_query.grounding)
        if target < 0 or network.observed[target] >= 0 or not len(observation_ids):
            return
        cell_count = len(batch) * int(network.cardinalities[target])
        if cell_count * (_BYTES_PER_SAMPLED_CELL if is_sampled else _BYTES_PER_CELL) > self.settings.available_bytes:
            self._pending += self._split_batch(batch)
        else:
            (self._evaluate_by_reweighting if is_sampled else self._evaluate_incrementally)(
                grounded_query, observation_ids, variables, states
            )

    def _evaluate_incrementally(
        self, grounded_query: GroundedQuery, observation_ids: IntArray, variables: IntArray, states: IntArray
    ) -> None:
        grounding, target, slots = (
            grounded_query.grounding,
            concat_ints(grounded_query.variable),
            np.arange(len(observation_ids)),
        )
        distinct_ids, scenarios = np.unique(observation_ids, return_inverse=True)
        evidence_changes = build_evidence_changes(
            concat_ints(np.full(len(slots), BASELINE_SCENARIO_ID), scenarios),
            np.tile(slots, 2),
            np.tile(variables, 2),
            concat_ints(states, np.full(len(slots), -1)),
        )
        is_relevant = find_relevant_variables(
            grounding.network, target, concat_ints(grounding.query_evidence, variables), use_all_evidence=False
        )
        engine = IncrementalEliminator(
            grounding.network, is_relevant, evidence_changes, len(distinct_ids) + 1, self.settings.available_bytes
        )
        # Retraction only makes the evidence more probable, so the baseline's bound holds for every scenario.
        error_bound = self._compute_error_bound(grounded_query, is_relevant, engine.log_evidence)
        scenario_ids = np.arange(len(distinct_ids) + 1)
        marginals, _ = engine.compute_marginals(
            scenario_ids, target.repeat(len(scenario_ids)), partial(self.settings.progress, "forgetting")
        )
        # The last scenario retracts nothing, and is rounded as the others are.
        probabilities = marginals.probabilities.reshape(len(scenario_ids), -1)
        self.record_deltas(
            distinct_ids,
            self._get_target_domain(grounded_query),
            probabilities[:-1] - probabilities[-1],
            np.full(1, error_bound),
        )

    def _evaluate_by_reweighting(
        self, grounded_query: GroundedQuery, observation_ids: IntArray, variables: IntArray, states: IntArray
    ) -> None:

        grounding, target = grounded_query.grounding, grounded_query.variable
        is_relevant = find_relevant_variables(
            grounding.network,
            concat_ints(target),
            concat_ints(grounding.query_evidence, variables),
            use_all_evidence=False,
        )
        variables, first_indices, counts = np.unique(variables, return_index=True, return_counts=True)
        error_bound = self._compute_error_bound(grounded_query, is_relevant)
        result = estimate_leave_one_out(grounding, is_relevant, target, variables, states[first_indices], self.settings)
        # If two attributes share a variable, it stays observed when only one of them is retracted.
        unique_ids, is_answered = observation_ids[first_indices][counts == 1], result.is_answered[counts == 1]
        deltas, errors = (values[(counts == 1) & result.is_answered] for values in (result.deltas, result.errors))
        self.record_deltas(
            unique_ids[is_answered], self._get_target_domain(grounded_query), deltas, errors + error_bound
        )
        self._pending += list(unique_ids[~is_answered, None])

    def _compute_error_bound(
        self, grounded_query: GroundedQuery, is_relevant: BoolArray, log_evidence: float | None = None
    ) -> float:
        """Bound a delta's error from a recursive model's approximate tables. A separate run may be tighter."""
        if (
            error_bound := 2
            * compute_posterior_error_bound(sum_error_bounds(grounded_query.grounding, is_relevant), log_evidence)
        ) > self.settings.bound_tolerance:
            raise RefusedError("explain", "the bounds are too wide for a batch", f"raise {format_option('tolerance')}")
        return error_bound

    def _evaluate_independently(self, batch: IntArray, grounded_query: GroundedQuery) -> None:
        """Solve for one retracted observation in a separate run, which shares the squared tolerance with the
        baseline.
        """
        settings = self.settings
        remaining_squared_tolerance = settings.tolerance**2 - self.baseline_errors.max(initial=0) ** 2
        settings = settings._replace(
            tolerance=float(max(remaining_squared_tolerance, settings.tolerance**2 / 4)) ** 0.5,
            seed=settings.seed + 1 + int(batch[0]),
        )
        answers = solve_ground_marginals(grounded_query.build_problem(settings))
        result = answers.get_row_marginals(self.context.target.template, concat_ints(grounded_query.row))
        self.record_answer(batch, *list_entries(result), answers.is_sampled)
        if answers.is_sampled and not self.is_sampled[batch].any():
            # The template's other observations probably need sampling too, and splitting would end in one run for each.
            same_template = self._pop_same_template(batch)
            self._pending.append(same_template)
            self.is_sampled[concat_ints(batch, same_template)] = True

    def _get_target_domain(self, grounded_query: GroundedQuery) -> list[Any]:
        block, row = grounded_query.grounding.variable_blocks[self.context.target.template], grounded_query.row
        values = (*block.states.values, None)
        return [values[state_index] for state_index in block.domains[block.starts[row] :][: block.sizes[row]]]
