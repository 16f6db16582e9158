"""Parameter fitting: multi-start exact EM if the elimination plan is cheap, and otherwise stochastic EM."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from prmdb.arrays import FloatArray, concat_ints
from prmdb.engines.base import Operation
from prmdb.engines.elimination.conflicts import ZeroProbabilityError, explain_conflict
from prmdb.engines.elimination.engine import GroundEliminationPlan
from prmdb.engines.elimination.relevance import build_ground_problem
from prmdb.engines.settings import EngineSettings
from prmdb.learning.parameters.exact_em import MAX_ROUNDS, ExpectedCounts, KnownOptimum, run_exact_em
from prmdb.learning.parameters.label_switching import canonicalize_labels
from prmdb.learning.parameters.problem import LearningProblem, NamedValues, ParameterValues
from prmdb.learning.parameters.remapping import Remapping
from prmdb.learning.parameters.search import EmRun, search_optima
from prmdb.learning.parameters.starts import StartGenerator
from prmdb.learning.parameters.timeout import FitTimeout
from prmdb.planner.planner import choose_plan
lazy from prmdb.learning.parameters.stochastic_em import ChainStates, StochasticOptimizer

_TRIAL_ROUNDS = 8

# A NamedTuple evaluates its annotations, which without this alias would import Numba for exact EM too.
type _OptionalChains = ChainStates | None


class FitResult(NamedTuple):
    """The result of a fit. Exact EM sets `e_step` and `log_likelihood`; stochastic EM sets `chains`."""

    point: ParameterValues
    counts: FloatArray
    step_count: int
    has_converged: bool
    has_timed_out: bool
    start_count: int
    log_likelihood: float | None = None
    e_step: ExpectedCounts | None = None
    chains: _OptionalChains = None


class PreviousFit(NamedTuple):
    """A fit to a subset of the same data, for a warm start."""

    named_values: NamedValues
    chains: _OptionalChains


def fit_parameters(
    learning_problem: LearningProblem, settings: EngineSettings, previous: PreviousFit | None = None
) -> FitResult:
    """Maximize the log likelihood plus the log prior of `learning_problem`, starting from `previous` if given."""
    problem, starts = (
        build_ground_problem(learning_problem.grounding, concat_ints(), True, settings),
        StartGenerator(learning_problem, settings.seed),
    )
    start, timeout = (
        learning_problem.restore_point(previous.named_values) if previous else starts.draw_first(),
        FitTimeout(settings.max_seconds),
    )
    # With blank tables even a warm start needs other starts: little data may have merged two states.
    pair_count = starts.is_blank + (starts.has_hidden and not previous)
    e_step, chains = None, None
    try:
        # More data never makes a plan narrower.
        plan = None if previous and previous.chains else choose_plan(problem, Operation.EXPECTED_COUNTS).plan
        if not isinstance(plan, GroundEliminationPlan):
            sampler = StochasticOptimizer(learning_problem, start, settings, timeout, previous and previous.chains)
            best, start_count = sampler.run_first(start), 1
            if not sampler.is_incremental:
                best, start_count = search_optima(
                    sampler, best, starts.draw_others(best.counts, pair_count), starts, timeout
                )
            chains = sampler.export_chains(best)
        else:
            e_step = ExpectedCounts(learning_problem, plan.create_executor())
            optimizer = _ExactOptimizer(e_step, settings, timeout)
            best = optimizer.run_start(start)
            best, start_count = search_optima(
                optimizer, best, starts.draw_others(best.counts, pair_count), starts, timeout
            )
    except ZeroProbabilityError:
        raise explain_conflict(learning_problem.build_grounding(start), problem.is_relevant) from None
    point, counts = canonicalize_labels(learning_problem, best.point, best.counts)
    point, log_likelihood = learning_problem.pool_unseen_rows(point, counts), None
    if e_step:
        log_likelihood = best.objective - learning_problem.compute_log_prior(best.point)
        if not np.array_equal(point.entries, best.point.entries):
            _, log_likelihood, _, counts = e_step.evaluate_point(point)
    outcome = best.step_count, best.has_converged, timeout.has_expired, start_count
    return FitResult(point, counts, *outcome, log_likelihood, e_step, chains)


class _ExactOptimizer:
    def __init__(self, e_step: ExpectedCounts, settings: EngineSettings, timeout: FitTimeout) -> None:
        self._e_step, self._settings, self._timeout = e_step, settings, timeout
        self._optima: list[KnownOptimum] = []

    def run_start(self, point: ParameterValues) -> EmRun:
        return self._run_em(point, MAX_ROUNDS, self._optima)

    def run_remapping(self, run: EmRun, remapping: Remapping) -> EmRun:
        return self._run_em(remapping.point, _TRIAL_ROUNDS, self._optima)

    def run_to_convergence(self, run: EmRun) -> EmRun:
        continued = self._run_em(run.point, MAX_ROUNDS)
        return continued._replace(step_count=run.step_count + continued.step_count)

    def _run_em(self, point: ParameterValues, max_rounds: int, optima: Sequence[KnownOptimum] = ()) -> EmRun:
        if (iterate := self._e_step.evaluate_point(point)).log_likelihood == -np.inf:
            raise ZeroProbabilityError
        best, objectives, has_converged = run_exact_em(
            self._e_step, iterate, self._timeout, max_rounds, self._report_step, optima
        )
        if has_converged and self._e_step.plan.steps:
            information = self._e_step.compute_information(best)
            self._optima.append(KnownOptimum(best.point.to_vector(), best.objective, information))
        return EmRun(best.point, best.counts, best.objective, len(objectives) - 1, has_converged)

    def _report_step(self, step: int) -> None:
        self._settings.progress(f"fitting, step {step}", 0.0)
