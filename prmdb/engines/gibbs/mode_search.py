"""The first stage of warm-up: search for modes from dispersed starts, add jumps between them, and check mixing."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from prmdb.arrays import FloatArray, IntArray, compute_offsets, concat_ints
from prmdb.engines.gibbs.jumps import BlockGraph, add_region_jumps, compute_proposal_period
from prmdb.engines.gibbs.mode_detection import ModeDetector, WindowMarginals, rank_chains
from prmdb.engines.gibbs.moves import find_gibbs_variables
from prmdb.engines.gibbs.schedule import GibbsSchedule
from prmdb.engines.gibbs.statistics import ChainStatistics

_BURN_IN_SWEEPS, _FIRST_WINDOW_SWEEPS = 6, 8
# Rounds of restarts, and the marginals that they may keep in all.
_MAX_ROUNDS, _MAX_KEPT_MARGINALS = 8, 2**22
# Modes count as unmixed at the longest window, or at the shortest once the chains have done this much work.
_MIN_MIXING_WINDOW, _MAX_MIXING_WINDOW, _MAX_MIXING_WORK = 2**8, 2**13, 1e9
# A chain's marginal counts as unmoved while it stays this close to its initial value.
_MAX_FROZEN_CHANGE = 0.1
# Separation in a shorter window is no evidence of disagreement, so a timeout then counts as an unfinished warm-up.
_MIN_CONCLUSIVE_WINDOW = 64
_STAGE = "searching for modes"


class MixingDiagnostics(NamedTuple):
    """`relaxation_sweeps` estimates how long a visit to a rare mode lasts, or is 0 if there is no sign of one.

    `separated_variable` is a variable of the core in which chains have stayed in different modes, or -1.
    """

    relaxation_sweeps: float = 0.0
    separated_variable: int = -1


class RestartableChains(Protocol):
    """The part of `chains.GibbsChains` that the mode search reads and modifies."""

    count: int
    states: list[IntArray]
    schedule: GibbsSchedule
    mixing: MixingDiagnostics

    def restart_chains(self, round_index: int) -> None: ...

    def create_statistics(self) -> ChainStatistics: ...

    def advance_all(self, sweeps: int, statistics: ChainStatistics, stage: str) -> ChainStatistics: ...


class ModeSearch:
    """Runs the mode search, which modifies the `states`, `schedule` and `mixing` of the chains."""

    def __init__(self, chains: RestartableChains) -> None:
        self.chains, schedule = chains, chains.schedule
        self.graph = BlockGraph(schedule.core, schedule.sweep_arrays.blocks, schedule.sweep_arrays.effects)
        self.detector = ModeDetector(self.graph, schedule.moved)

    def search_modes(self) -> None:
        chains = self.chains
        chains.restart_chains(0)
        windows, variables, window_sweeps = self._run_first_round()
        if len(variables):
            window_sweeps = self._wait_until_mixed(self._connect_modes(windows, variables, window_sweeps))
        period = compute_proposal_period(chains.schedule.sweep_arrays.jumps)
        relaxation_sweeps = max(period, (window_sweeps - _FIRST_WINDOW_SWEEPS) / 2)
        chains.mixing = chains.mixing._replace(relaxation_sweeps=relaxation_sweeps)

    def _run_first_round(self) -> tuple[WindowMarginals, IntArray, int]:
        """Double the window while the separated variables keep halving, as they do when chains are merely slow.

        Returns:
            The last two windows, the variables that are still separated, and the last window's length in sweeps.
        """
        self._run_window(_BURN_IN_SWEEPS)
        previous_count, results = np.inf, self._double_windows(self._run_window(_FIRST_WINDOW_SWEEPS))
        while True:
            windows, variables, sweeps = next(results)
            if not 0 < len(variables) <= previous_count / 2:
                return windows, variables, sweeps
            previous_count = len(variables)

    def _connect_modes(self, windows: WindowMarginals, variables: IntArray, sweeps: int) -> FloatArray:
        """Restart until every mode has been found several times, add jumps, and spread the chains over the modes.

        Returns:
            The marginals of the chains that go on.
        """
        chains, detector, states = self.chains, self.detector, list(self.chains.states)
        clusterings = detector.cluster_chains(windows, variables)
        for round_index in range(1, min(_MAX_ROUNDS, _MAX_KEPT_MARGINALS // windows.later.size)):
            if all(clustering.is_saturated() for clustering in clusterings):
                break
            chains.restart_chains(round_index)
            self._run_window(_BURN_IN_SWEEPS + sweeps // 2)
            added = WindowMarginals(self._run_window(sweeps // 2), self._run_window(sweeps))
            windows, states = (
                WindowMarginals._make(map(np.concatenate, zip(windows, added, strict=True))),
                states + chains.states,
            )
            variables = np.union1d(variables, detector.find_separated_variables(windows))
            clusterings = detector.cluster_chains(windows, variables)
        arrays = chains.schedule.sweep_arrays
        jumps = add_region_jumps(arrays.jumps, self.graph, detector.build_regions(windows, clusterings))
        chains.schedule = chains.schedule._replace(sweep_arrays=arrays._replace(jumps=jumps))
        selected = rank_chains(clusterings, len(states))[: chains.count]
        chains.states = [states[index] for index in selected]
        return windows.later[selected]

    def _wait_until_mixed(self, initial: FloatArray) -> int:
        """Double the window until no chain is separated or a limit is reached, and return its length in sweeps."""
        chains, results = self.chains, self._double_windows(initial)
        while True:
            _, variables, sweeps = next(results)
            is_separated = len(variables) and sweeps >= _MIN_CONCLUSIVE_WINDOW
            chains.mixing = MixingDiagnostics(separated_variable=int(variables[0]) if is_separated else -1)
            is_costly = sweeps >= _MIN_MIXING_WINDOW and sweeps * chains.count * chains.schedule.work > _MAX_MIXING_WORK
            if not len(variables) or is_costly or sweeps >= _MAX_MIXING_WINDOW:
                return sweeps

    def _double_windows(self, initial: FloatArray) -> Iterator[tuple[WindowMarginals, IntArray, int]]:
        """Run ever longer windows after `initial`. Yield the last two, their separated variables, and the length."""
        earlier, is_unmoved, sweeps = initial, np.ones(initial.shape, bool), _FIRST_WINDOW_SWEEPS
        while True:
            windows = WindowMarginals(earlier, self._run_window(sweeps))
            is_unmoved &= abs(windows.later - initial) < _MAX_FROZEN_CHANGE
            yield windows, self.detector.find_separated_variables(windows, is_unmoved), sweeps
            earlier, sweeps = windows.later, 2 * sweeps

    def _run_window(self, sweeps: int) -> FloatArray:
        """Advance the chains, and return each one's marginals of the moved variables."""
        chains, schedule = self.chains, self.chains.schedule
        chains.schedule = _build_monitoring_schedule(schedule)
        try:
            totals = chains.advance_all(sweeps, chains.create_statistics(), _STAGE).totals
        finally:
            chains.schedule = schedule
        return np.divide(totals, sweeps, out=totals)


def _build_monitoring_schedule(schedule: GibbsSchedule) -> GibbsSchedule:
    """Return a schedule that accumulates the moved variables instead of the targets, and skips ancestral sampling."""
    arrays, moved = schedule.sweep_arrays, schedule.moved
    offsets, slots = compute_offsets(schedule.core.cardinalities[moved]), np.full_like(arrays.slots, -1)
    is_counted = ~np.isin(moved, find_gibbs_variables(arrays.blocks, arrays.effects))
    slots[moved[~is_counted]] = offsets[:-1][~is_counted]
    arrays = arrays._replace(
        all_ancestral=concat_ints(),
        ancestral_draw_count=1,
        slots=slots,
        counted=moved[is_counted],
        counted_slots=offsets[:-1][is_counted],
        required=concat_ints(),
    )
    return schedule._replace(sweep_arrays=arrays, slots=offsets)
