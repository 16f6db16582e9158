"""How surprising each observation is under its leave-one-out predictive distribution."""

import numpy as np

from prmdb.arrays import FloatArray, IntArray
from prmdb.engines.results import SparseMarginals
from prmdb.ir.templates import DiscreteDomain
from prmdb.prediction.observed_rows import ObservedRows

# Probabilities that agree to this relative precision are tied.
_TIE_TOLERANCE = 1e-9


class SurpriseTable:
    """The result columns of each of `rows`, which are recorded in batches.

    Attributes:
        errors: Those of `probabilities`, or for a real those of `p_values`.
    """

    def __init__(self, rows: ObservedRows) -> None:
        self._rows = rows
        self.probabilities, self.p_values, self.errors = np.full((3, rows.count), np.nan)
        self.expected, self.methods = np.full((2, rows.count), None, object)
        self._is_pending = np.ones(rows.count, bool)

    def get_pending(self) -> IntArray:
        """Return the indices of the observations that are not recorded yet."""
        return np.flatnonzero(self._is_pending)

    def record_marginals(self, batch: IntArray, marginals: SparseMarginals, method: str) -> None:
        """Record the predictives of `batch`. A p-value is the mass of the states no more probable than the observed."""
        instances, probabilities = marginals.instance_indices, marginals.probabilities
        is_observed = marginals.state_indices == self._rows.get_state_indices(marginals.states)[batch][instances]
        observed_probabilities = np.bincount(instances, probabilities * is_observed, len(batch))
        is_as_rare = probabilities <= observed_probabilities[instances] * (1 + _TIE_TOLERANCE)
        self.probabilities[batch] = np.minimum(observed_probabilities, 1)
        self.p_values[batch] = np.minimum(np.bincount(instances, probabilities * is_as_rare, len(batch)), 1)
        # An observed state that no world visited may have no entry. The largest error then stands for its own.
        errors = np.zeros(len(batch))
        np.fmax.at(errors, instances, marginals.errors)
        errors[instances[is_observed]] = marginals.errors[is_observed]
        # As in a class's view, the last state wins a tie.
        order = np.lexsort((np.round(probabilities, 12), instances))
        modes = order[np.searchsorted(instances, np.arange(len(batch)), side="right") - 1]
        self.expected[batch] = np.fromiter(marginals.states.values, object)[marginals.state_indices[modes]]
        self._finish_batch(batch, errors, method)

    def record_matrix(
        self, batch: IntArray, states: DiscreteDomain, probabilities: FloatArray, errors: FloatArray, method: str
    ) -> None:
        """Like `record_marginals`, for matrices with a row for each of `batch` and a column for each of `states`."""
        instances, state_indices = np.indices(probabilities.shape).reshape(2, -1)
        marginals = SparseMarginals(states, instances, state_indices, probabilities.ravel(), errors.ravel())
        self.record_marginals(batch, marginals, method)

    def record_tails(
        self, batch: IntArray, means: FloatArray, tails: FloatArray, errors: FloatArray, method: str
    ) -> None:
        """Record the predictives of reals. `tails` and `errors` have a row for the lower tail and one for the upper."""
        self.expected[batch] = np.where(np.isfinite(means), means, np.nan)
        self.p_values[batch] = np.clip(2 * tails.min(axis=0), 0, 1)
        self._finish_batch(batch, 2 * errors[tails.argmin(axis=0), np.arange(len(batch))], method)

    def _finish_batch(self, batch: IntArray, errors: FloatArray, method: str) -> None:
        self.errors[batch] = np.nan if method == "approximate" else errors
        self.methods[batch], self._is_pending[batch] = method, False
