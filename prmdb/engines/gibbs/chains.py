"""Independent Gibbs chains: initialization, warm-up, convergence diagnostics, and estimation to a tolerance."""

import math
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from prmdb.arrays import FloatArray, IntArray, compute_offsets, expand_segments, sum_by_index
from prmdb.budget import check_deadline, get_stage_seconds
from prmdb.engines.elimination.conflicts import ZeroProbabilityError
from prmdb.engines.gibbs.failures import FailureCause, SamplingFailed, SamplingFailure
from prmdb.engines.gibbs.mode_search import MixingDiagnostics, ModeSearch
from prmdb.engines.gibbs.schedule import GibbsSchedule
from prmdb.engines.gibbs.statistics import _SLOT_BATCH_SIZE, ChainStatistics
from prmdb.engines.gibbs.sweeps import SweepRunner
from prmdb.errors import RefusedError

_FIRST_SWEEPS, _MIN_CONCLUSIVE_SWEEPS, _MAX_PILOT_SWEEPS = 12, 96, 2**17
# Work for a few hundredths of a second, so that Ctrl-C and the time limit are seen soon.
_WORK_PER_CALL = 30_000_000
_MAX_START_ATTEMPTS = 30


class SamplingOptions(NamedTuple):
    tolerance: float
    max_seconds: float
    seed: int
    threads: int | None
    progress: Callable[[str, float], None]
    aligns_streams: bool = False


class MarginalEstimate(NamedTuple):
    """`statistics` is None if the chains stayed in different modes, so that their spread does not give the errors."""

    probabilities: FloatArray
    errors: FloatArray
    world_count: int
    statistics: ChainStatistics | None


class SamplingTimeout(Exception):
    pass


class GibbsChains:
    """Independent chains that run one `schedule`.

    `initial_states`, if given, has a row per chain, with a state or -1 for each variable of the network.
    """

    def __init__(
        self,
        schedule: GibbsSchedule,
        options: SamplingOptions,
        initial_states: IntArray | None = None,
        count: int | None = None,
    ) -> None:
        options.progress("preparing the sampler", 0.0)
        self.schedule, self.options = schedule, options
        self.count = (
            len(initial_states) if initial_states is not None else count or (32 if schedule.work > 100_000 else 64)
        )
        self.generators = np.random.default_rng(options.seed).spawn(self.count)
        is_unknown = np.isin(schedule.prior.parents.variables, schedule.prior.variables)
        self._is_root = np.diff(compute_offsets(is_unknown)[schedule.prior.parents.edges]) == 0
        self.states = [
            self._draw_initial_state(chain, None if initial_states is None else initial_states[chain], generator)
            for chain, generator in enumerate(self.generators)
        ]
        self.sweeps, self.mixing, self._is_start = 0, MixingDiagnostics(), True
        # Compiling is not charged to the time limit.
        self._runner.run_sweeps(self.states[0].copy(), 0, False, np.zeros(0), self.generators[0])
        # Drawing the starts has used some of the run's time.
        self.options = options._replace(max_seconds=min(options.max_seconds, get_stage_seconds(options.max_seconds)))
        self.start_time = time.monotonic()

    @property
    def schedule(self) -> GibbsSchedule:
        return self._schedule

    @schedule.setter
    def schedule(self, schedule: GibbsSchedule) -> None:
        self._schedule, self._runner = schedule, SweepRunner(schedule.sweep_arrays)

    def _draw_initial_state(
        self, chain: int, known_states: IntArray | None, generator: np.random.Generator
    ) -> IntArray:
        """Draw a chain's initial state. `known_states`, if given, fixes the variables for which it is not -1.

        Otherwise a third of the chains start uniformly, a third from the prior, and a third from the prior with uniform
        roots. Uniform starts alone all look like noise to a parent that many variables share, so they would agree on a
        wrong mode.
        """
        check_deadline("starting the chains")
        schedule, prior = self.schedule, self.schedule.prior
        state = schedule.initial_state.copy()
        state[prior.variables] = generator.integers(prior.cardinalities)
        unassigned = np.flatnonzero((~self._is_root | (chain % 3 == 1)) & (chain % 3 > 0))
        if known_states is not None:
            state[prior.variables] = np.maximum(known_states[prior.variables], 0)
            unassigned = np.flatnonzero(known_states[prior.variables] < 0)
        if len(unassigned):
            self._runner.draw_from_prior(prior, unassigned, state, np.zeros(schedule.slots[-1]), generator)
        return self._move_to_allowed(state, generator)

    def restart_chains(self, round_index: int) -> None:
        """Disperse the chains for one round of the mode search, over five kinds of start.

        To the three of `_draw_initial_state` it adds constant starts, which lead to ordered modes, and the prior
        with the hubs
        uniform, which leads to rare causes that are not roots.
        """
        schedule = self.schedule
        self.states, self._is_start = [], True
        for chain, generator in enumerate(self.generators):
            cycle, strategy = divmod(round_index * self.count + chain, 8)
            if strategy < 3:
                state = self._draw_initial_state(strategy, None, generator)
            elif strategy == 3:
                hubs, known_states = schedule.sweep_arrays.jumps.hubs, np.full(len(schedule.initial_state), -1)
                known_states[hubs] = generator.integers(schedule.core.cardinalities[hubs])
                state = self._draw_initial_state(0, known_states if len(hubs) else None, generator)
            else:
                # Three in four give every attribute the same state index, in rotation. The fourth draws one for each.
                indices = generator.integers(2**31, size=schedule.template_ids.max() + 1)
                indices = np.full_like(indices, 3 * cycle + strategy - 4) if strategy < 7 else indices
                state = schedule.initial_state.copy()
                state[schedule.moved] = (
                    indices[schedule.template_ids[schedule.moved]] % schedule.core.cardinalities[schedule.moved]
                )
                state = self._move_to_allowed(state, generator)
            self.states.append(state)

    def _move_to_allowed(self, state: IntArray, generator: np.random.Generator) -> IntArray:
        """Replace each moved variable's state by a random allowed one, if a factor rules it out."""
        schedule = self.schedule
        cardinalities, offsets = (
            schedule.core.cardinalities[schedule.moved],
            compute_offsets(schedule.core.cardinalities)[schedule.moved],
        )
        variable_indices, candidates = expand_segments(cardinalities)
        is_drawn = candidates == state[schedule.moved][variable_indices]
        priorities = (
            generator.random(len(variable_indices))
            + is_drawn
            + 2 * schedule.is_allowed[offsets[variable_indices] + candidates]
        )
        is_best = priorities == np.maximum.reduceat(priorities, compute_offsets(cardinalities)[:-1])[variable_indices]
        state[schedule.moved[variable_indices[is_best]]] = candidates[is_best]
        return state

    def get_final_states(self) -> IntArray:
        """Return the current states, with a row per chain and -1 for each variable that the chains do not sample."""
        is_moved = np.isin(np.arange(len(self.schedule.initial_state)), self.schedule.moved)
        return np.where(is_moved, np.array(self.states), -1)

    def get_elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    def create_statistics(self) -> ChainStatistics:
        return ChainStatistics(np.zeros((self.count, self.schedule.slots[-1])), np.zeros(self.count, np.int64))

    def run_in_parallel(self, job: Callable[[int], object]) -> None:
        """Call `job` with the index of every chain, in a thread pool."""
        pool = ThreadPoolExecutor(self.options.threads or os.cpu_count())
        try:
            list(pool.map(job, range(self.count)))
        finally:
            pool.shutdown(cancel_futures=True)

    def advance_chain(self, chain: int, sweeps: int, totals: FloatArray, is_start: bool = False) -> int:
        """Run `sweeps` sweeps of one chain, add them to `totals`, and return the number that were accepted."""
        arrays, generator = self.schedule.sweep_arrays, self.generators[chain]
        for _ in range(_MAX_START_ATTEMPTS):
            added = totals if arrays.ancestral_draw_count == 1 and not is_start else np.zeros_like(totals)
            accepted_count = self._runner.run_sweeps(self.states[chain], sweeps, is_start, added, generator)
            if accepted_count >= 0 or not is_start:
                break
            # An impossible start of one block can leave another with no possible state, which proves nothing about
            # the evidence. A draw from the prior violates no constraint but the evidence.
            self.states[chain][:] = self._draw_initial_state(1, None, generator)
        if accepted_count < 0:
            raise ZeroProbabilityError
        if added is not totals:
            totals += added / (self.schedule.draw_counts if arrays.ancestral_draw_count > 1 else 1)
        return accepted_count

    def advance_all(self, sweeps: int, statistics: ChainStatistics, stage: str) -> ChainStatistics:
        """Run `sweeps` sweeps of every chain, and add them to `statistics`.

        Raises:
            SamplingTimeout: If `options.max_seconds` has elapsed.
        """
        batch_size = max(1, _WORK_PER_CALL // self.schedule.work // 4)
        for completed in range(0, sweeps, batch_size):
            self.options.progress(stage, completed / sweeps)
            length = min(batch_size, sweeps - completed)

            def advance_batch(chain: int, length: int = length) -> None:
                statistics.counts[chain] += self.advance_chain(chain, length, statistics.totals[chain], self._is_start)

            self.run_in_parallel(advance_batch)
            self.sweeps, self._is_start = self.sweeps + length, False
            if self.get_elapsed_seconds() > self.options.max_seconds:
                raise SamplingTimeout
        return statistics

    def has_mixed(self) -> bool:
        """Whether the chains move between all the modes that were found."""
        return self.mixing.separated_variable < 0

    def diagnose_modes(self) -> SamplingFailure | None:
        """Return the failure to report if the chains have stayed in different modes."""
        if self.has_mixed():
            return None
        return SamplingFailure(
            FailureCause.DISAGREEMENT, variable=int(self.schedule.core.sources[self.mixing.separated_variable])
        )

    def check_states_possible(self) -> None:
        """Raise `RefusedError` if a chain with derived variables is still in a state of probability zero."""
        core = self.schedule.core
        for state in self.states if len(self.schedule.sweep_arrays.derived.variables) else ():
            cell_indices = core.offsets + sum_by_index(
                core.factors, core.strides * state[core.variables], len(core.offsets)
            )
            if (core.tables[cell_indices[core.solved_variables < 0]] == -np.inf).any():
                fix = "check the evidence, or turn hard zeros into small probabilities"
                raise RefusedError("sampling", "no possible world was found to start from", fix)


def _find_stuck_slot(
    earlier: Iterable[ChainStatistics], later: Iterable[ChainStatistics], distance: float
) -> int | None:
    """Return a slot in which chains keep deviations above `distance` from one window to the next, or None.

    `earlier` and `later` yield the two windows in matching batches of slots.
    """
    for index, (first, second) in enumerate(
        zip(map(ChainStatistics.compute_residuals, earlier), map(ChainStatistics.compute_residuals, later), strict=True)
    ):
        shared = (first * second).mean(axis=0)
        is_stuck = (shared > 0.75 * first.std(axis=0) * second.std(axis=0)) & (shared > distance**2)
        if is_stuck.any():
            return index * _SLOT_BATCH_SIZE + int(is_stuck.argmax())
    return None


def _compare_windows(earlier: ChainStatistics, later: ChainStatistics, tolerance: float) -> SamplingFailure | None:
    """Return why two consecutive windows do not show convergence, or None if they do."""
    if earlier.has_too_few_samples():
        return SamplingFailure(FailureCause.RARE_EVIDENCE)
    if (slot := _find_stuck_slot(earlier.iter_batches(), later.iter_batches(), max(tolerance, 0.05))) is not None:
        return SamplingFailure(FailureCause.DISAGREEMENT, slot=slot)
    noise = np.hypot(earlier.compute_half_widths(), later.compute_half_widths())
    is_drifting = abs(earlier.compute_means() - later.compute_means()) > 3 * noise + tolerance
    return SamplingFailure(FailureCause.DRIFT, slot=int(is_drifting.argmax())) if is_drifting.any() else None


def _extend_run(chains: GibbsChains, statistics: ChainStatistics, sweeps: int) -> int | None:
    """Run `sweeps` more sweeps, and return a slot in which the chains stayed apart over both halves, or None.

    This detects modes that are too close for the pilot run to separate, but still bias the mean.
    """
    chains.advance_all(sweeps // 2, statistics, "sampling")
    earlier = ChainStatistics(statistics.totals.copy(), statistics.counts.copy())
    chains.advance_all(sweeps - sweeps // 2, statistics, "sampling")
    pairs = zip(statistics.iter_batches(), earlier.iter_batches(), strict=True)
    later = (
        ChainStatistics(total.totals - first_half.totals, total.counts - first_half.counts)
        for total, first_half in pairs
    )
    return _find_stuck_slot(earlier.iter_batches(), later, chains.options.tolerance / 2)


def run_warmup(chains: GibbsChains) -> tuple[ChainStatistics, int]:
    """Search for modes, then double the window length until two consecutive windows agree.

    Returns:
        The statistics of the last window, and its length in sweeps.

    Raises:
        SamplingFailed: If no two windows agree, or on a timeout.
    """
    window_sweeps, failure = _FIRST_SWEEPS, None
    try:
        if len(chains.schedule.moved):
            ModeSearch(chains).search_modes()
        later = chains.advance_all(window_sweeps, chains.create_statistics(), "pilot run")
        while window_sweeps < _MAX_PILOT_SWEEPS:
            earlier = later
            later = chains.advance_all(window_sweeps, chains.create_statistics(), "pilot run")
            if not (failure := _compare_windows(earlier, later, chains.options.tolerance)):
                chains.check_states_possible()
                return later, window_sweeps
            if failure.cause is FailureCause.DISAGREEMENT and chains.diagnose_modes():
                break
            window_sweeps *= 2
    except SamplingTimeout:
        # Short windows often disagree only because they are short.
        failure = failure if window_sweeps >= _MIN_CONCLUSIVE_SWEEPS else None
        failure = failure or chains.diagnose_modes() or SamplingFailure(FailureCause.WARM_UP)
        raise SamplingFailed(failure._replace(is_timeout=True, sweeps=chains.sweeps)) from None
    chains.check_states_possible()
    assert failure
    raise SamplingFailed(failure._replace(sweeps=chains.sweeps))


def estimate_marginals(schedule: GibbsSchedule, options: SamplingOptions) -> MarginalEstimate:
    """Estimate the targets' marginals to `options.tolerance`.

    The run length is set from a pilot run that is then discarded, because optional stopping would bias the error
    estimate.

    Raises:
        SamplingFailed: If warm-up fails, or the tolerance is not met.
    """
    chains = GibbsChains(schedule, options)
    statistics, pilot_sweeps = run_warmup(chains)
    if options.aligns_streams:
        chains.generators = np.random.default_rng([options.seed, 1]).spawn(chains.count)
    # The rule of three bounds the mass of unsampled worlds, in which even an averaged conditional may be 0 or 1.
    # The rule counts visits to a mode, and one visit lasts several sweeps.
    unseen_sweeps = 3 * max(1, chains.mixing.relaxation_sweeps if chains.has_mixed() else 0)

    def compute_unseen_mass() -> float:
        return unseen_sweeps / max(int(statistics.counts.sum()), 1)

    def compute_spreads() -> FloatArray:
        # Modes of unknown weight could put the mean anywhere between the chains.
        return statistics.compute_half_widths() if chains.has_mixed() else statistics.compute_max_residuals()

    def compute_errors() -> FloatArray:
        return np.minimum(np.hypot(compute_spreads(), compute_unseen_mass()), 1)

    def build_error(cause: FailureCause, is_timeout: bool = False, seconds: float = 0.0) -> SamplingFailed:
        errors = compute_errors()
        slot = int(errors.argmax()) if len(errors) else -1
        if stuck_slot is not None:
            failure = SamplingFailure(FailureCause.DISAGREEMENT, slot=stuck_slot)
        elif slot < 0 or errors[slot] <= options.tolerance or statistics.has_too_few_samples():
            failure = SamplingFailure(FailureCause.UNFINISHED_RUN)
        else:
            failure = chains.diagnose_modes() or SamplingFailure(
                cause, slot, -1, statistics.compute_means()[slot], errors[slot], seconds
            )
        return SamplingFailed(failure._replace(is_timeout=is_timeout, sweeps=chains.sweeps))

    completed_sweeps, stuck_slot = 0, None
    while not completed_sweeps or stuck_slot is not None or compute_errors().max(initial=0) > options.tolerance:
        if stuck_slot is not None and completed_sweeps >= _MAX_PILOT_SWEEPS:
            raise build_error(FailureCause.DISAGREEMENT)
        spread = (compute_spreads().max(initial=0) / options.tolerance) ** 2
        floor = compute_unseen_mass() / options.tolerance
        # The root of spread / growth + (floor / growth)^2 = 1.
        growth = spread / 2 + math.hypot(spread / 2, floor)
        required_sweeps = max(
            math.ceil((completed_sweeps or pilot_sweeps) * growth * (1.15 if completed_sweeps else 1.05)),
            2 * pilot_sweeps,
        )
        required_sweeps = required_sweeps if stuck_slot is None else max(required_sweeps, 3 * completed_sweeps)
        seconds = (required_sweeps - completed_sweeps) * chains.get_elapsed_seconds() / chains.sweeps
        if seconds > 10 * options.max_seconds + 10:
            raise build_error(FailureCause.TOLERANCE, seconds=seconds)
        statistics = statistics if completed_sweeps else chains.create_statistics()
        try:
            stuck_slot = _extend_run(chains, statistics, max(required_sweeps - completed_sweeps, 1))
        except SamplingTimeout:
            raise build_error(FailureCause.TOLERANCE, is_timeout=True) from None
        completed_sweeps = max(required_sweeps, completed_sweeps + 1)
    return MarginalEstimate(
        statistics.compute_means(),
        compute_errors(),
        int(statistics.counts.sum()),
        statistics if chains.has_mixed() else None,
    )
