"""Metropolis moves that change discrete latents together with the reals that would otherwise hold them in place."""

from functools import cached_property

import numpy as np

from prmdb.arrays import BoolArray, FloatArray, IntArray, compute_offsets
from prmdb.engines.gaussian.objective import Objective
from prmdb.engines.mixed.density import Blocks, MixedDensity, MixedState, compute_row_values
from prmdb.engines.mixed.gaussians import ColumnGaussians, GaussianFitter


class Jump:
    """Proposes new states for the latents `is_variable`, and keeps the whitened coordinates of the reals `is_free`.

    As far as those reals are Gaussian given the states, they are integrated out of the acceptance ratio. Each block
    is accepted or rejected separately.

    Args:
        initial_fitter: Fits some of the free reals first, so that no sd grows to cover a mean that is still far off.
    """

    def __init__(
        self,
        density: MixedDensity,
        is_variable: BoolArray,
        is_free: BoolArray,
        chain_count: int,
        initial_fitter: GaussianFitter | None = None,
    ) -> None:
        self._initial_fitter = initial_fitter
        self._density, self._chain_count, self._masks = density, chain_count, (is_variable, is_free)

    @cached_property
    def _blocks(self) -> Blocks:
        return Blocks(self._density, *self._masks)

    @cached_property
    def _fitter(self) -> GaussianFitter:
        return GaussianFitter(self._density, self._blocks, self._chain_count)

    @np.errstate(all="ignore")
    def apply(self, state: MixedState, anchor: FloatArray, rng: np.random.Generator) -> MixedState:
        """Return the next state. The search for each Gaussian starts at `anchor`, which all chains share."""
        blocks, states = self._blocks, self._propose_states(state.states, rng)
        old_objective, new_objective = map(self._density.condition, (state.states, states))
        reals, log_ratios = state.reals, np.zeros((blocks.count, self._chain_count))
        if blocks.is_free.any():
            anchors = np.where(blocks.is_free[:, None], anchor[:, None], reals)
            old, new = (self._fit_gaussians(objective, anchors) for objective in (old_objective, new_objective))
            reals, log_ratios = old.transport(reals, new), (old.log_determinants - new.log_determinants) / 2
        old_values = blocks.row_sums @ compute_row_values(old_objective, state.reals)
        new_values = blocks.row_sums @ compute_row_values(new_objective, reals)
        log_ratios += new_values - np.nan_to_num(old_values, nan=-np.inf, neginf=-np.inf)
        is_accepted = np.isfinite(new_values) & (log_ratios > -rng.exponential(size=log_ratios.shape))
        return MixedState(
            np.where(is_accepted[blocks.discrete_labels], states, state.states),
            np.where(is_accepted[blocks.real_labels], reals, state.reals),
        )

    def _fit_gaussians(self, objective: Objective, anchors: FloatArray) -> ColumnGaussians:
        anchors = self._initial_fitter.fit(objective, anchors).center if self._initial_fitter else anchors
        return self._fitter.fit(objective, anchors)

    def _propose_states(self, states: IntArray, rng: np.random.Generator) -> IntArray:
        """Return a symmetric proposal, for which each block of each chain picks one latent and one of three moves.

        The moves are: change that latent; exchange two labels in all latents with its domain; draw all uniformly.
        """
        density, blocks = self._density, self._blocks
        labels, shape = blocks.discrete_labels, (blocks.count, self._chain_count)
        sizes = np.bincount(labels, minlength=blocks.count)
        picks = compute_offsets(sizes)[:-1, None] + rng.integers(np.maximum(sizes, 1)[:, None], size=shape)
        picks = np.argsort(labels, kind="stable").take(picks, mode="clip")
        moves = (rng.choice(3, shape, p=[0.4, 0.45, 0.15]) * (sizes > 1)[:, None])[labels]
        firsts = rng.integers(density.cardinalities[picks])[labels]
        shifts = rng.integers(1, np.maximum(density.cardinalities[picks], 2))[labels]
        cardinalities, picks = density.cardinalities[:, None], picks[labels]
        seconds = (firsts + shifts) % cardinalities
        is_exchanged = (moves == 1) & (density.domain_ids[:, None] == density.domain_ids[picks])
        proposals = np.select(
            [
                (moves == 0) & (picks == np.arange(len(states))[:, None]),
                is_exchanged & (states == firsts),
                is_exchanged & (states == seconds),
                moves == 2,
            ],
            [(states + shifts) % cardinalities, seconds, firsts, rng.integers(cardinalities, size=states.shape)],
            states,
        )
        return np.where(blocks.is_variable[:, None], proposals, states)
