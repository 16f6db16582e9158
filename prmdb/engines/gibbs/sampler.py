"""Joint posterior samples (worlds): exact and independent if elimination fits, and otherwise thinned Gibbs samples."""

import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from prmdb.budget import check_deadline
from prmdb.engines.elimination.conflicts import ZeroProbabilityError, explain_conflict
from prmdb.engines.elimination.engine import GroundEliminationPlan
from prmdb.engines.gibbs.chains import GibbsChains, run_warmup
from prmdb.engines.gibbs.failures import SamplingFailed
from prmdb.engines.gibbs.preparation import build_sampling_error, prepare_sampler
from prmdb.engines.gibbs.program import WorldSamples
from prmdb.engines.gibbs.schedule import GibbsSchedule, build_exact_schedule
from prmdb.engines.gibbs.statistics import ChainStatistics
from prmdb.engines.gibbs.sweeps import SweepRunner
from prmdb.engines.intervals import REPLICATE_COUNT
from prmdb.engines.problem import GroundProblem
from prmdb.errors import ToleranceError
from prmdb_sql.option_names import format_option

# The work of each replicate between checks for Ctrl-C and the deadline.
_WORK_PER_CALL = 8_000_000
# The first world that satisfies rare evidence is biased toward the boundary of that event, so a few are discarded.
_DISCARDED_WORLDS_PER_CHAIN = 4


class PosteriorSampler:
    """An unbounded sequence of worlds, determined by the seed regardless of the thread count and batch sizes.

    The worlds come round-robin from independent replicates, whose number is a multiple of 32. `count` is the number of
    worlds drawn so far.
    """

    def __init__(self, problem: GroundProblem, evidence_plan: GroundEliminationPlan | None) -> None:
        """Sample exactly by `evidence_plan`, which eliminates the evidence's ancestors, or by Gibbs if it is None."""
        self.problem, self.variables = problem, problem.targets
        self.is_exact = evidence_plan is not None
        self.count = 0
        self._schedule: GibbsSchedule | None = None
        self._chains: GibbsChains | None = None
        self._thinning_interval = 1
        try:
            if evidence_plan:
                self._prepare_exact_sampling(evidence_plan)
            else:
                self._warm_up()
        except ZeroProbabilityError:
            raise explain_conflict(problem.grounding, problem.is_relevant) from None
        self._runner = self._schedule and SweepRunner(self._schedule.sweep_arrays.disable_totals())
        seed = problem.settings.seed
        self._generators = (
            self._chains.generators if self._chains else np.random.default_rng(seed).spawn(REPLICATE_COUNT)
        )
        # Drawing no worlds compiles, which is not charged to the time limit.
        self._fill_rows(self._allocate_samples(0), 0, 0)
        self._elapsed_seconds = self._chains.get_elapsed_seconds() if self._chains else 0.0
        if self._chains and len(self._chains.schedule.sweep_arrays.required):
            self.draw_worlds(_DISCARDED_WORLDS_PER_CHAIN * self._chains.count)
            self.count = 0

    def _prepare_exact_sampling(self, evidence_plan: GroundEliminationPlan) -> None:
        evidence_problem, exact = evidence_plan
        plan, forward_pass = evidence_plan.run_forward_pass()
        if len(self.variables):
            is_barren = self.problem.is_relevant & ~evidence_problem.is_relevant
            self._schedule = build_exact_schedule(
                evidence_problem.network, is_barren, self.variables, exact.order, plan, forward_pass
            )

    def _warm_up(self) -> None:
        schedule, options = prepare_sampler(self.problem, f"raise {format_option('memory_limit')}")
        self._chains = chains = GibbsChains(schedule.limit_to_single_draw(), options)
        try:
            pilot, pilot_sweeps = run_warmup(chains)
        except SamplingFailed as error:
            raise build_sampling_error(self.problem, error.failure) from None
        if failure := chains.diagnose_modes():
            raise build_sampling_error(self.problem, failure._replace(sweeps=chains.sweeps))
        self._schedule = chains.schedule
        if len(schedule.moved):
            # The pilot cannot measure the duration of visits to a mode that it missed.
            self._thinning_interval = max(
                min(_estimate_thinning_interval(pilot, pilot_sweeps), pilot_sweeps),
                math.ceil(chains.mixing.relaxation_sweeps / 4),
            )

    def minimize_thinning(self) -> None:
        """Record a world after every sweep, or as often as the chains change mode.

        Consecutive worlds of a replicate are then correlated, so errors must come from the spread between replicates.
        """
        if self._chains and self._thinning_interval > 1:
            self._thinning_interval = max(1, math.ceil(self._chains.mixing.relaxation_sweeps / 4))

    def _build_timeout_error(self, purpose: str) -> ToleranceError:
        reason = f"{self.problem.settings.max_seconds:g} seconds were not enough {purpose}"
        return build_sampling_tolerance_error(reason, f"raise {format_option('max_seconds')}")

    def _allocate_samples(self, count: int) -> WorldSamples:
        return np.empty((count, len(self.variables)), np.int32)

    def draw_worlds(self, count: int) -> WorldSamples:
        """Return the next `count` worlds, with a row per world and a column for each of `variables`."""
        samples, replicate_count, settings = self._allocate_samples(count), len(self._generators), self.problem.settings
        rows = [(replicate - self.count) % replicate_count for replicate in range(replicate_count)]
        pool = ThreadPoolExecutor(settings.threads or os.cpu_count())
        try:
            while min(rows) < count:
                check_deadline("drawing worlds")
                if self._elapsed_seconds > settings.max_seconds:
                    raise self._build_timeout_error(f"to draw more than {self.count + min(rows):,} worlds")
                start_time = time.monotonic()
                rows = list(pool.map(partial(self._fill_rows, samples), range(replicate_count), rows))
                self._elapsed_seconds += time.monotonic() - start_time
                if min(rows) < 0:
                    raise explain_conflict(self.problem.grounding, self.problem.is_relevant)
        finally:
            pool.shutdown(cancel_futures=True)
        self.count += count
        return samples

    def _fill_rows(self, samples: WorldSamples, replicate: int, row: int) -> int:
        """Fill a batch of the rows of `replicate`, from `row` on. Return the next row, or -1 if no world is
        possible.
        """
        if not self._schedule or not self._runner or 0 < len(samples) <= row:
            return max(row, len(samples))
        runner, generator, step = self._runner, self._generators[replicate], len(self._generators)
        attempt_count = max(1, _WORK_PER_CALL // (self._schedule.work * self._thinning_interval))
        rows = np.arange(row, min(len(samples), row + attempt_count * step), step)
        if not self._chains:
            runner.record_draws(self._schedule.initial_state.copy(), self.variables, samples, rows, generator)
            return row + len(rows) * step
        state = self._chains.states[replicate]
        filled_count = runner.record_worlds(
            state, self._thinning_interval, attempt_count, self.variables, samples, rows, generator
        )
        return -1 if filled_count < 0 else row + filled_count * step


def _estimate_thinning_interval(pilot: ChainStatistics, sweeps: int) -> int:
    """Return the sweeps between attempts to record a world: twice the largest autocorrelation time in `pilot`."""
    means = pilot.compute_means()
    variances = np.concatenate([batch.compute_residuals().var(axis=0) for batch in pilot.iter_batches()])
    autocorrelation_times = sweeps * variances / np.maximum(means * (1 - means), 0.05)
    return max(1, math.ceil(2 * autocorrelation_times.max(initial=0) * pilot.counts.mean() / sweeps))


def build_sampling_tolerance_error(
    reason: str, fix: str = "soften the probabilities nearest to 0 and 1"
) -> ToleranceError:
    return ToleranceError("sampling", f"the worlds cannot be drawn within tolerance: {reason}", fix)
