"""The search over the local optima of EM, which exact and stochastic EM share."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np

from prmdb.arrays import FloatArray, IntArray
from prmdb.engines.elimination.conflicts import ZeroProbabilityError
from prmdb.learning.parameters.problem import ParameterValues
from prmdb.learning.parameters.remapping import Remapping, propose_remappings
from prmdb.learning.parameters.starts import StartGenerator
from prmdb.learning.parameters.timeout import FitTimeout

# A later run must beat the best by this much log probability, so that a tie goes to the model as written.
_MARGIN = 0.01
_STANDARD_ERRORS = 2.0
# A run that gains less while it converges is still at the optimum whose remappings have been tried.
_MIN_NEW_OPTIMUM_GAIN = 1.0


class EmRun(NamedTuple):
    """The end of one run of EM. `objective` is the log likelihood plus the log prior.

    Stochastic EM also gives the standard error of `objective`, and a row of `states` for each chain.
    """

    point: ParameterValues
    counts: FloatArray
    objective: float
    step_count: int
    has_converged: bool
    objective_error: float = 0.0
    states: IntArray | None = None

    def is_better_than(self, other: EmRun) -> bool:
        noise = _STANDARD_ERRORS * np.hypot(self.objective_error, other.objective_error)
        return bool(self.objective > other.objective + _MARGIN + noise)


class EmOptimizer(Protocol):
    def run_start(self, point: ParameterValues) -> EmRun:
        """Run EM from `point` for long enough to compare it with other starts. Raises `Impossible`."""

    def run_remapping(self, run: EmRun, remapping: Remapping) -> EmRun:
        """Run a few steps of EM after applying `remapping` to the end of `run`. Raises `Impossible`."""

    def run_to_convergence(self, run: EmRun) -> EmRun:
        """Continue `run` until it converges or the timeout expires."""


def search_optima(
    optimizer: EmOptimizer, first: EmRun, others: Iterable[ParameterValues], starts: StartGenerator, timeout: FitTimeout
) -> tuple[EmRun, int]:
    """Return the best run and the number of starts. The run has converged only if the whole search has finished."""
    best, start_count = first, 1
    for point in () if timeout.has_expired else others:
        try:
            run = optimizer.run_start(point)
        except ZeroProbabilityError:
            continue
        best, start_count = run if run.is_better_than(best) else best, start_count + 1
        if timeout.has_expired:
            break
    best = best if best.has_converged or timeout.has_expired else optimizer.run_to_convergence(best)
    while improved := _find_better_run(optimizer, best, starts, timeout):
        while further := _find_better_run(optimizer, improved, starts, timeout):
            improved = further
        converged = (
            improved if improved.has_converged or timeout.has_expired else optimizer.run_to_convergence(improved)
        )
        # A gain that was only Monte Carlo noise ends the search, which could otherwise cycle.
        if not converged.is_better_than(best):
            break
        best = converged
        if converged.objective < improved.objective + _MIN_NEW_OPTIMUM_GAIN:
            break
    is_complete = not (timeout.has_expired and starts.has_hidden)
    return best._replace(has_converged=best.has_converged and is_complete), start_count


def _find_better_run(optimizer: EmOptimizer, best: EmRun, starts: StartGenerator, timeout: FitTimeout) -> EmRun | None:
    for remapping in () if timeout.has_expired else propose_remappings(starts, best.point, best.counts):
        try:
            run = optimizer.run_remapping(best, remapping)
        except ZeroProbabilityError:
            continue
        if run.is_better_than(best):
            return run._replace(step_count=best.step_count + run.step_count)
        if timeout.has_expired:
            break
    return None
