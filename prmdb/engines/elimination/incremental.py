"""Incremental variable elimination for what-if scenarios.

A scenario reuses the baseline's plan, and recomputes only the buckets between its changed inputs and its targets. The
unit of work is a (bucket, scenario) pair, encoded as bucket × scenario count + scenario, so that all scenarios'
versions of a step share the same array operations.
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
    split_batches,
)
from prmdb.budget import get_available_memory
from prmdb.engines.elimination import numpy_executor
from prmdb.engines.elimination.conflicts import ZeroProbabilityError
from prmdb.engines.elimination.engine import plan_exact_inference
from prmdb.engines.elimination.plan import EliminationStep, build_elimination_plan
from prmdb.ground.aggregates.decomposition import build_factor_graph
from prmdb.ground.evidence_changes import BASELINE_SCENARIO_ID, DO, FORGET, OBSERVE, EvidenceChanges
from prmdb.ground.factor_graph import FactorGraph
from prmdb.ground.network import GroundNetwork

_BYTES_PER_BATCH_CELL = 100
_BATCH_CELLS = 2**23


class InputOverrides(NamedTuple):
    """Per-scenario replacements of bucket inputs.

    In `scenarios[i]`, input `inputs[i]` is read at `offsets[i]`, with its strides divided by `divisors[i]`. A divisor
    of 0 sets the strides to 0.
    """

    scenarios: IntArray
    inputs: IntArray
    offsets: IntArray
    divisors: IntArray


class ScenarioMarginals(NamedTuple):
    """Marginals of (scenario, variable) pairs.

    `keys` holds scenario × variable count + variable, in ascending order. The states of `keys[i]` start at `starts[i]`.
    """

    keys: IntArray
    starts: IntArray
    probabilities: FloatArray
    errors: FloatArray


def build_evidence_changes(
    scenarios: IntArray, slots: IntArray, variables: IntArray, states: IntArray
) -> EvidenceChanges:
    """Build changes that observe the unobserved `variables` in `states`, or retract the evidence where a state
    is -1.
    """
    empty_mask = np.zeros(0, bool)
    return EvidenceChanges(
        scenarios, slots, np.where(states < 0, FORGET, OBSERVE), variables, states, *[empty_mask] * 3
    )


def _add_evidence_factors(
    factor_graph: FactorGraph, evidence_changes: EvidenceChanges
) -> tuple[FactorGraph, InputOverrides]:
    """Add an evidence factor for each attribute instance that a scenario changes.

    Returns the extended graph, and the overrides that replace those factors and remove the CPDs of intervened
    variables.
    """
    slots, representatives, slot_ids = np.unique(evidence_changes.slots, return_index=True, return_inverse=True)
    variables, factor_count = evidence_changes.variables[representatives], len(factor_graph.offsets)
    padding = int(factor_graph.cardinalities.max(initial=0)) + 1
    # One padded array serves as the indicator table of every state, at different offsets.
    uniform_offset, indicator_offset = len(factor_graph.tables), len(factor_graph.tables) + 2 * padding
    indicator_table = np.concatenate([np.zeros(padding), np.full(padding, -np.inf), [0.0], np.full(padding, -np.inf)])
    evidence_offsets, is_baseline = (
        np.where(evidence_changes.states < 0, uniform_offset, indicator_offset - evidence_changes.states),
        evidence_changes.scenarios == BASELINE_SCENARIO_ID,
    )
    offsets = np.full(len(slots), uniform_offset)
    offsets[slot_ids[is_baseline]] = evidence_offsets[is_baseline]
    cpd_factor_by_variable = np.zeros(len(factor_graph.cardinalities), np.int64)
    cpd_factor_by_variable[factor_graph.owners] = np.arange(factor_count)
    is_intervention = evidence_changes.actions == DO
    overrides = InputOverrides(
        concat_ints(evidence_changes.scenarios[~is_baseline], evidence_changes.scenarios[is_intervention]),
        concat_ints(
            factor_count + slot_ids[~is_baseline], cpd_factor_by_variable[evidence_changes.variables[is_intervention]]
        ),
        concat_ints(evidence_offsets[~is_baseline], np.full(is_intervention.sum(), uniform_offset)),
        concat_ints(np.ones((~is_baseline).sum()), np.zeros(is_intervention.sum())),
    )
    factor_graph = factor_graph._replace(tables=np.concatenate([factor_graph.tables, indicator_table]))
    return factor_graph.append_factors(
        variables, offsets, np.arange(len(slots)), variables, np.ones_like(slots)
    ), overrides


class IncrementalEliminator:
    """Evaluates many scenarios exactly on one elimination plan.

    Raises:
        RefusedError: If the plan, with all the changed variables unobserved, is too wide or exceeds the memory limit.
        ZeroProbabilityError: If the baseline evidence is impossible.
    """

    def __init__(
        self,
        network: GroundNetwork,
        is_relevant: BoolArray,
        evidence_changes: EvidenceChanges,
        scenario_count: int,
        memory_bytes: int,
    ) -> None:
        self.network, self.scenario_count = network, scenario_count
        factor_graph, self.overrides = _add_evidence_factors(
            build_factor_graph(network, is_relevant).reduce_by_evidence(network.observed), evidence_changes
        )
        # The other half of the memory is for `_split_values` and `_sum_cache`.
        self.plan = plan = build_elimination_plan(
            plan_exact_inference(network, factor_graph, memory_bytes // 2).order, factor_graph
        )
        self.baseline = numpy_executor.run_forward_pass(plan, factor_graph.tables)
        self.log_evidence = numpy_executor.compute_log_evidence(plan, self.baseline)
        if self.log_evidence == -np.inf:
            raise ZeroProbabilityError

        bucket_counts = concat_ints([step.variables.shape[1] for step in plan.steps])
        self.step_offsets = compute_offsets(bucket_counts)
        self.bucket_by_variable = np.full(len(factor_graph.cardinalities), -1)
        self.bucket_by_variable[plan.variables] = np.arange(len(plan.variables))
        self.input_buckets, self.input_columns = np.full((2, plan.factor_count + len(plan.variables)), -1)
        for first, step in zip(self.step_offsets, plan.steps, strict=False):
            self.input_buckets[step.inputs], self.input_columns[step.inputs] = (
                first + step.buckets,
                np.arange(len(step.inputs)),
            )
        self.parent_buckets = self.input_buckets[plan.factor_count :]
        self.step_bucket_counts = np.repeat(bucket_counts, bucket_counts)
        self.message_sizes = np.repeat(concat_ints([math.prod(step.shape[1:]) for step in plan.steps]), bucket_counts)
        self._path_cells = np.zeros(len(plan.variables) + 1)
        for first, last, step in reversed(
            list(zip(self.step_offsets, self.step_offsets[1:], plan.steps, strict=False))
        ):
            self._path_cells[first:last] = math.prod(step.shape) + 8 + self._path_cells[self.parent_buckets[first:last]]
        # Removing an input cannot subtract -inf, so each cell stores its finite sum and its count of zeros separately.
        self._split_values = _split_zeros(self.baseline.values)
        self._sum_cache: dict[int, list[FloatArray]] = {}

    def compute_marginals(
        self, scenarios: IntArray, variables: IntArray, progress: Callable[[float], None]
    ) -> tuple[ScenarioMarginals, BoolArray]:
        """Return the marginals of the (`scenarios[i]`, `variables[i]`) pairs, and a mask of the impossible
        scenarios.
        """
        variable_count = len(self.network.cardinalities)
        keys = compute_unique(scenarios * variable_count + variables)
        scenarios, variables = np.divmod(keys, variable_count)
        order = np.argsort(self.overrides.scenarios, kind="stable")
        overrides = InputOverrides(*(column[order] for column in self.overrides))
        scenario_cells = np.bincount(
            scenarios, self._path_cells[self.bucket_by_variable[variables]], self.scenario_count
        )
        scenario_cells = scenario_cells + np.bincount(
            overrides.scenarios, self._path_cells[self.input_buckets[overrides.inputs]], self.scenario_count
        )
        is_impossible, batch_results = np.zeros(self.scenario_count, bool), [np.zeros(0)]
        for first, last in split_batches(
            scenario_cells, min(_BATCH_CELLS, get_available_memory() // _BYTES_PER_BATCH_CELL)
        ):
            progress(first / self.scenario_count)
            override_slice, target_slice = (
                slice(*np.searchsorted(scenario_ids, (first, last)))
                for scenario_ids in (overrides.scenarios, scenarios)
            )
            changed_pairs, conditionals = self._run_forward(
                InputOverrides(*(column[override_slice] for column in overrides)), is_impossible
            )
            target_pairs = (
                self.bucket_by_variable[variables[target_slice]] * self.scenario_count + scenarios[target_slice]
            )
            batch_results.append(self._run_backward(target_pairs, changed_pairs, conditionals))
        probabilities = np.minimum(np.concatenate(batch_results), 1)
        return ScenarioMarginals(
            keys, compute_offsets(self.network.cardinalities[variables]), probabilities, np.zeros(len(probabilities))
        ), is_impossible

    def _find_paths_to_roots(self, pairs: IntArray) -> IntArray:
        """Return `pairs` and their ancestors in the bucket tree, sorted."""
        levels = [frontier := compute_unique(pairs)]
        while len(frontier):
            buckets, scenarios = np.divmod(frontier, self.scenario_count)
            levels.append(
                frontier := compute_unique(
                    (self.parent_buckets[buckets] * self.scenario_count + scenarios)[self.parent_buckets[buckets] >= 0]
                )
            )
        return compute_unique(concat_ints(*levels))

    def _allocate_messages(self, pairs: IntArray, start: int) -> tuple[InputOverrides, IntArray]:
        """Allocate the messages of `pairs` from offset `start`. Return them as overrides of the parents' inputs, and
        the offsets.
        """
        buckets, scenarios = np.divmod(pairs, self.scenario_count)
        message_offsets = start + compute_offsets(self.message_sizes[buckets])
        messages = (scenarios, self.plan.factor_count + buckets, message_offsets[:-1], self.step_bucket_counts[buckets])
        return InputOverrides(*(column[self.parent_buckets[buckets] >= 0] for column in messages)), message_offsets

    def _build_steps(
        self, pairs: IntArray, overrides: InputOverrides
    ) -> list[tuple[int, slice, EliminationStep, EliminationStep]]:
        """Return a tuple for each plan step that contains some of `pairs`.

        It holds the step's index, its slice of `pairs`, and two steps over the overridden inputs of those pairs: one
        that reads the new values, and one that reads the baseline's.
        """
        pair_indices = np.searchsorted(
            pairs, self.input_buckets[overrides.inputs] * self.scenario_count + overrides.scenarios
        )
        order = np.argsort(pair_indices, kind="stable")
        pair_indices, overrides = pair_indices[order], InputOverrides(*(column[order] for column in overrides))
        first_pairs = np.searchsorted(pairs, self.step_offsets * self.scenario_count)
        first_changes = np.searchsorted(pair_indices, first_pairs)
        steps = []
        for step_index in np.flatnonzero(np.diff(first_pairs)).tolist():
            step, pair_slice, override_slice = (
                self.plan.steps[step_index],
                slice(*first_pairs[step_index : step_index + 2]),
                slice(*first_changes[step_index : step_index + 2]),
            )
            local_buckets, columns = (
                pairs[pair_slice] // self.scenario_count - self.step_offsets[step_index],
                self.input_columns[overrides.inputs[override_slice]],
            )
            baseline_step = step._replace(
                variables=local_buckets[None],
                buckets=pair_indices[override_slice] - pair_slice.start,
                offsets=step.offsets[columns],
                strides=step.strides[:, columns],
                inputs=overrides.inputs[override_slice],
                substitution=step.substitution
                and (step.substitution[0][local_buckets], step.substitution[1][:, local_buckets]),
            )
            divisors = overrides.divisors[override_slice]
            strides = baseline_step.strides // np.maximum(divisors, 1) * (divisors > 0)
            steps.append(
                (
                    step_index,
                    pair_slice,
                    baseline_step._replace(offsets=overrides.offsets[override_slice], strides=strides),
                    baseline_step,
                )
            )
        return steps

    def _get_baseline_sums(self, step_index: int) -> list[FloatArray]:
        if step_index not in self._sum_cache:
            step = self.plan.steps[step_index]
            states = numpy_executor.get_substituted_states(step, self.baseline.values)
            self._sum_cache[step_index] = [
                numpy_executor.sum_bucket_inputs(step, part, states) for part in self._split_values
            ]
        return self._sum_cache[step_index]

    def _run_forward(
        self, overrides: InputOverrides, is_impossible: BoolArray
    ) -> tuple[IntArray, dict[int, tuple[slice, FloatArray]]]:
        """Recompute the buckets that `overrides` affect, and mark the impossible scenarios in `is_impossible`.

        Returns the recomputed pairs, and by step index their slice and their conditionals.
        """
        pairs = self._find_paths_to_roots(
            self.input_buckets[overrides.inputs] * self.scenario_count + overrides.scenarios
        )
        messages, message_offsets = self._allocate_messages(pairs, self.plan.value_count)
        parts = [
            np.concatenate([part, np.empty(message_offsets[-1] - message_offsets[0])]) for part in self._split_values
        ]
        conditionals = {}
        for step_index, pair_slice, scenario_step, baseline_step in self._build_steps(
            pairs, InputOverrides(*map(concat_ints, overrides, messages, strict=False))
        ):
            states = numpy_executor.get_substituted_states(scenario_step, self.baseline.values)
            finite_sums, zero_counts = (
                sums.take(scenario_step.variables[0], axis=1)
                - numpy_executor.sum_bucket_inputs(baseline_step, part, states)
                + numpy_executor.sum_bucket_inputs(scenario_step, part, states)
                for sums, part in zip(self._get_baseline_sums(step_index), parts, strict=True)
            )
            finite_sums[zero_counts > 0 if states is None else (zero_counts > 0) | (states < 0)] = -np.inf
            tables = finite_sums.reshape(scenario_step.shape[0], -1, finite_sums.shape[1])
            message, maxima = numpy_executor.normalize_messages(numpy_executor.sum_out(tables))
            is_impossible[pairs[pair_slice][maxima == -np.inf] % self.scenario_count] = True
            for part, cells in zip(parts, _split_zeros(message.T.ravel()), strict=True):
                part[message_offsets[pair_slice.start] : message_offsets[pair_slice.stop]] = cells
            conditionals[step_index] = (pair_slice, tables)
        return pairs, conditionals

    def _run_backward(
        self, target_pairs: IntArray, changed_pairs: IntArray, conditionals: dict[int, tuple[slice, FloatArray]]
    ) -> FloatArray:
        """Return the concatenated marginals of `target_pairs`, using the baseline's conditionals outside
        `changed_pairs`.
        """
        pairs = self._find_paths_to_roots(target_pairs)
        messages, message_offsets = self._allocate_messages(pairs, 0)
        joints, buckets = np.zeros(message_offsets[-1]), pairs // self.scenario_count
        joints[message_offsets[:-1][self.parent_buckets[buckets] < 0]] = 1
        sizes = self.plan.residual.cardinalities[self.plan.variables[buckets]]
        starts = compute_offsets(sizes)
        marginals = np.zeros(starts[-1])
        for step_index, pair_slice, step, _ in reversed(self._build_steps(pairs, messages)):
            joint = self.baseline.conditionals[step_index].take(step.variables[0], axis=2)
            if step_index in conditionals:
                changed_slice, tables = conditionals[step_index]
                matches = np.minimum(
                    np.searchsorted(changed_pairs[changed_slice], pairs[pair_slice]), tables.shape[2] - 1
                )
                is_changed = changed_pairs[changed_slice][matches] == pairs[pair_slice]
                joint[:, :, is_changed] = tables[:, :, matches[is_changed]]
            joint *= (
                joints[message_offsets[pair_slice.start] : message_offsets[pair_slice.stop]]
                .reshape(joint.shape[2], -1)
                .T
            )
            inputs = np.arange(len(step.inputs))
            numpy_executor.distribute_joint(
                step, joint, self.baseline.values, inputs, joints, marginals, starts[pair_slice]
            )
        matches = np.searchsorted(pairs, target_pairs)
        return marginals[concat_ranges(starts[matches], sizes[matches])]


def _split_zeros(log_values: FloatArray) -> list[FloatArray]:
    """Split `log_values` into their finite part and an indicator of -inf."""
    is_zero = log_values == -np.inf
    return [np.where(is_zero, 0, log_values), is_zero.astype(float)]
