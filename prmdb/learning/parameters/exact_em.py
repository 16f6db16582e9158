"""EM with exact expected counts, accelerated by SQUAREM. An extrapolation is kept only if it raises the objective."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from prmdb.arrays import FloatArray
from prmdb.engines.elimination.executors import EliminationExecutor
from prmdb.learning.parameters.problem import LearningProblem, ParameterValues
from prmdb.learning.parameters.timeout import FitTimeout

MAX_ROUNDS = 2000
# A round that gains less than this for each unknown, in log probability, is the last.
_MIN_GAIN = 1e-6
# A run this close to a known optimum would converge to it. The unit is the squared standard error of complete data.
_MAX_SQUARED_DISTANCE = 0.1


class EmIterate(NamedTuple):
    """Parameter values, and the expected count of each cell of the ground tables under them."""

    point: ParameterValues
    log_likelihood: float
    objective: float
    counts: FloatArray


class EmTrace(NamedTuple):
    """The result of exact EM. `objectives` has the log likelihood plus the log prior after each step."""

    best: EmIterate
    objectives: list[float]
    has_converged: bool


class KnownOptimum(NamedTuple):
    """The end of a converged run, with the complete-data information about each unknown there."""

    vector: FloatArray
    objective: float
    information: FloatArray

    def attracts(self, iterate: EmIterate) -> bool:
        """Return whether EM would go from `iterate` to this optimum."""
        squared_distance = self.information @ (iterate.point.to_vector() - self.vector) ** 2
        return bool(iterate.objective <= self.objective and squared_distance < _MAX_SQUARED_DISTANCE)


class ExpectedCounts:
    """Computes the E-step by variable elimination, with one plan for all parameter values."""

    def __init__(self, learning_problem: LearningProblem, executor: EliminationExecutor) -> None:
        self.learning_problem, self.plan, self._executor = learning_problem, executor.plan, executor

    def evaluate_point(self, point: ParameterValues) -> EmIterate:
        cells = self.learning_problem.build_ground_tables(point)
        tables = np.concatenate([cells, self.plan.residual.tables[len(cells) :]])
        log_likelihood, counts = self._executor.compute_expected_counts(tables)
        objective = log_likelihood + self.learning_problem.compute_log_prior(point)
        return EmIterate(point, log_likelihood, objective, self.learning_problem.weight_counts(counts[: len(cells)]))

    def run_em_step(self, iterate: EmIterate) -> EmIterate:
        return self.evaluate_point(self.learning_problem.run_m_step(iterate.point, iterate.counts))

    def compute_information(self, iterate: EmIterate) -> FloatArray:
        """Return the Fisher information about each unknown, if the expected counts of `iterate` were observed."""
        parameters, tables, state = (
            self.learning_problem.parameters,
            self.learning_problem.tables,
            iterate.point.parameter_state,
        )
        counts = parameters.compute_counts(state, iterate.counts)
        information = parameters.compute_score(state, parameters.compute_derivatives(state), counts)[1]
        return np.concatenate([np.diag(information), tables.sum_cells(iterate.counts) + tables.prior])


def run_exact_em(
    e_step: ExpectedCounts,
    start: EmIterate,
    timeout: FitTimeout,
    max_rounds: int,
    progress: Callable[[int], None],
    optima: Sequence[KnownOptimum] = (),
) -> EmTrace:
    """Run up to `max_rounds` rounds of two EM steps and one extrapolation, until convergence or `timeout`.

    A run that approaches one of `optima` stops there, unconverged.
    """
    current, objectives, max_step_length = start, [start.objective], 2.0
    min_gain = _MIN_GAIN * (10 + len(start.point.to_vector())) + 1e-12 * abs(start.objective)

    def should_stop(iterate: EmIterate) -> bool:
        return timeout.finish_iteration() or any(optimum.attracts(iterate) for optimum in optima)

    for _ in range(max_rounds):
        progress(len(objectives))
        first = e_step.run_em_step(current)
        if should_stop(first):
            return EmTrace(first, [*objectives, first.objective], False)
        second = e_step.run_em_step(first)
        if should_stop(second):
            return EmTrace(second, [*objectives, first.objective, second.objective], False)
        objectives += [first.objective, second.objective]
        best, max_step_length = _extrapolate_step(e_step, current, first, second, max_step_length)
        objectives += [] if best is second else [best.objective]
        if best.objective - current.objective < min_gain:
            return EmTrace(best, objectives, True)
        current = best
        if should_stop(current):
            break
    return EmTrace(current, objectives, False)


def _extrapolate_step(
    e_step: ExpectedCounts, start: EmIterate, first: EmIterate, second: EmIterate, max_step_length: float
) -> tuple[EmIterate, float]:
    """Try a SQUAREM step from three consecutive iterates. Return the best iterate, and the next `max_step_length`."""
    learning_problem = e_step.learning_problem
    origin, middle, end = (iterate.point.to_vector() for iterate in (start, first, second))
    step, curvature = middle - origin, end - 2 * middle + origin
    weights = e_step.compute_information(first)
    length = min(float(np.sqrt((weights @ step**2) / max(float(weights @ curvature**2), 1e-300))), max_step_length)
    if length < 1.2:
        return second, max_step_length
    point = learning_problem.evaluate_vector(origin + 2 * length * step + length**2 * curvature)
    extrapolated = point and e_step.evaluate_point(point)
    if (
        extrapolated
        and np.isfinite(extrapolated.objective)
        and (stabilized := e_step.run_em_step(extrapolated)).objective > second.objective
    ):
        return stabilized, max_step_length * (4 if length == max_step_length else 1)
    return second, max(2.0, length / 4)
