"""The table of leave-one-out effects, which the discrete and the continuous computations fill in."""

from typing import Any

import numpy as np

from prmdb.arrays import FloatArray, IntArray, concat_ints
from prmdb.engines.results import NumericSummary, SparseMarginals
from prmdb.errors import PrmdbError
from prmdb.explain.context import format_error_reason
from prmdb.explain.observations import RelevantObservations
from prmdb.ir.domains import format_state

# A relative difference up to this between two exact results is rounding error, and counts as no change.
_ROUNDING_ERROR = 1e-11
# Once retracting this many observations of an attribute has failed, its other observations are skipped.
_MAX_FAILURES = 3


def list_entries(marginals: SparseMarginals | NumericSummary) -> tuple[list[Any], FloatArray, FloatArray]:
    """Return the states, the probabilities and the errors of one variable. A real has the state None, with its mean."""
    if isinstance(marginals, NumericSummary):
        return [None], marginals.means, marginals.errors
    states = [marginals.states.values[index] for index in marginals.state_indices]
    return states, marginals.probabilities, marginals.errors


class EffectTable:
    """The effect of retracting each observation.

    Attributes:
        deltas, errors: A row for each observation and a column for each of `states`. A delta is the posterior without
            the observation minus `baseline`. Retracting an observation can add states.
        baseline_spread, spreads: For a real, its sd and the limits of its interval, with and without each observation.
    """

    def __init__(
        self,
        observations: RelevantObservations,
        states: list[Any],
        baseline: FloatArray,
        baseline_errors: FloatArray,
        is_sampled: bool,
    ) -> None:
        self.observations, self.states = observations, states
        self.baseline, self.baseline_errors = baseline, baseline_errors
        self.deltas, self.errors = np.zeros((2, observations.count, len(states)))
        self.baseline_spread, self.spreads = np.zeros(0), np.zeros((observations.count, 0))
        self.is_sampled, self.is_unranked = np.full(observations.count, is_sampled), np.zeros(observations.count, bool)
        self.is_approximate = False
        self.failure_reasons: dict[str, list[str]] = {}

    def record_failure(self, observation_ids: IntArray, error: PrmdbError) -> bool:
        """Leave `observation_ids` unranked, and return whether to skip the other observations of their template."""
        self.is_unranked[observation_ids] = True
        for template, *_ in self.observations.group_by_template(observation_ids):
            (reasons := self.failure_reasons.setdefault(str(template), [])).append(format_error_reason(error))
            if template.is_query_evidence:
                break
        return len(reasons) == _MAX_FAILURES

    def record_answer(
        self, observation_ids: IntArray, states: list[Any], values: FloatArray, errors: FloatArray, is_sampled: bool
    ) -> None:
        """Record the posterior from a separate run, whose sampling errors are independent of the baseline's."""
        columns = self.register_states(states)
        entries = np.zeros((2, len(self.states)))
        entries[:, columns] = values, errors
        errors = (np.hypot if is_sampled else np.add)(entries[1], self.baseline_errors)
        self.record_deltas(observation_ids, self.states, entries[0] - self.baseline, errors)

    def register_states(self, states: list[Any]) -> IntArray:
        """Return the column index of each of `states`, after appending a column for each new state."""
        columns_by_label = {format_state(state): index for index, state in enumerate(self.states)}
        for state in states:
            if columns_by_label.setdefault(format_state(state), len(self.states)) == len(self.states):
                self.states.append(state)
        if added_count := len(self.states) - len(self.baseline):
            self.baseline, self.baseline_errors = np.pad(
                [self.baseline, self.baseline_errors], ((0, 0), (0, added_count))
            )
            self.deltas, self.errors = (
                np.pad(values, ((0, 0), (0, added_count))) for values in (self.deltas, self.errors)
            )
        return concat_ints([columns_by_label[format_state(state)] for state in states])

    def record_deltas(
        self, observation_ids: IntArray, states: list[Any], deltas: FloatArray, errors: FloatArray
    ) -> None:
        columns = self.register_states(states)
        is_noise = abs(deltas) <= _ROUNDING_ERROR * abs(self.baseline[columns])
        self.deltas[np.ix_(observation_ids, columns)] = np.where(is_noise, 0, deltas)
        self.errors[np.ix_(observation_ids, columns)] = errors
