"""Chains that alternate between the discrete latents and the reals, and jump between the modes of a mixture."""

import math
import time
from collections.abc import Callable
from itertools import cycle, islice

import numpy as np
lazy from scipy.sparse import csr_array, vstack

from prmdb.arrays import FloatArray
from prmdb.budget import require_memory
from prmdb.engines.gaussian.hamiltonian import SharedReference
from prmdb.engines.gaussian.hyperparameters import find_hyperparameters
from prmdb.engines.gaussian.newton import factorize_precision
from prmdb.engines.gaussian.sampler import MAX_BETWEEN_CHAIN_RATIO
from prmdb.engines.mixed.density import Blocks, MixedDensity, MixedState, compute_row_values, find_components
from prmdb.engines.mixed.discrete import DiscreteConditional, iter_independent_sets, plan_discrete_conditional
from prmdb.engines.mixed.gaussians import GaussianFitter
from prmdb.engines.mixed.jumps import Jump
from prmdb.engines.mixed.trajectories import TrajectoryKernel
from prmdb.errors import RefusedError, ToleranceError
from prmdb_sql.option_names import format_option

_MIN_CHAINS, _MAX_CHAINS, _CHAIN_ROWS = 16, 256, 2**15
_BYTES_PER_CHAIN_ROW = 250
# Beyond this, a factorization for each chain in each sweep is too slow, and the chains share one.
_MAX_CHAIN_FLOPS = 1e7
_MAX_BLOCK_CELLS, _LOCAL_JUMPS_PER_SWEEP = 2**10, 3
# Jumps cost most of a sweep, so they run in only one sweep of this many, if the chains then mix.
_SPARSE_JUMP_PERIOD = 4
_WINDOW_LENGTHS = (6, 10, 16, 32, 64, 128, 256)
# A chain restarts if the estimated log mass of its mode is this far below the best, and enough others are not.
_NEGLIGIBLE_LOG_MASS, _MIN_SURVIVING_CHAINS = 15, 8


def choose_chain_count(density: MixedDensity) -> int:
    """Return many chains for a small density, whose cost is Python's, and few for a large one."""
    row_count = density.objective.row_count
    count = int(np.clip(_CHAIN_ROWS // row_count, _MIN_CHAINS, _MAX_CHAINS))
    require_memory(_BYTES_PER_CHAIN_ROW * count * row_count, "the hidden variables", "the sampler's chains")
    return count


class MixedSampler:
    """Warmed-up chains whose stationary distribution is `density`.

    Args:
        draw_prior: Returns a number of points of the joint density, from the prior.
        children: A matrix with an entry for each real, and each discrete latent that is its parent or grandparent.

    Attributes:
        state_probabilities: The conditional probability of each state in each chain, in the last sweep.
        draw_count: The number of points since the warm-up.

    Raises:
        ToleranceError: If the warm-up times out, or the chains disagree at its end.
    """

    def __init__(
        self,
        density: MixedDensity,
        draw_prior: Callable[[int], FloatArray],
        children: csr_array,
        timeout_seconds: float,
        rng: np.random.Generator,
    ) -> None:
        self._density, self.rng, self._deadline = density, rng, time.monotonic() + timeout_seconds
        self.chain_count = choose_chain_count(density)
        # A visit to a rare mode lasts until the next jump of its latents.
        self.visit_sweeps = 1
        self.state_probabilities = np.zeros((density.state_offsets[-1], self.chain_count))
        self._components = find_components(density)
        self._conditionals = self._plan_conditionals()
        objective, self._has_reals = density.objective, bool(len(density.real_latents))
        if (symbolic := objective.analysis.symbolic if self._has_reals else None) is None and self._has_reals:
            problem = "they are linked to discrete unknowns, and their Cholesky factor is too large"
            raise RefusedError(
                "the real variables", problem, f"raise {format_option('memory_limit')}, or use fewer rows"
            )
        is_cheap = symbolic is None or symbolic.flop_count <= _MAX_CHAIN_FLOPS
        self._is_free = ~find_hyperparameters(objective).mask
        self._blocks = Blocks(density, self._components.is_variable, self._is_free)
        self._fitter = GaussianFitter(density, self._blocks, self.chain_count) if is_cheap and self._has_reals else None
        self._needs_shared_reference = not (is_cheap and self._is_free.all())
        self._kernels = [TrajectoryKernel(objective.components.count if self._has_reals else 0) for _ in range(2)]
        is_variable, count = self._components.is_variable, self.chain_count
        self._global_jumps = [Jump(density, is_variable, self._is_free, count)] if is_cheap else []
        if is_cheap and not self._is_free.all():
            self._global_jumps.append(Jump(density, is_variable, self._components.is_free, count, self._fitter))
        self._local_jumps = self._plan_local_jumps(children.multiply(self._is_free[:, None]).tocsr(), is_cheap)
        self._local_cycle, self._jump_schedule = cycle(self._local_jumps), cycle([True])
        self._scores = np.zeros((self._components.count, self.chain_count))
        self._start_chains(density.split_coordinates(draw_prior(self.chain_count)))
        self._thinning_interval = self._warm_up()

    def _plan_conditionals(self) -> list[DiscreteConditional]:
        """Return one conditional for all the discrete latents if it fits, or else one for each independent set."""
        density, count = self._density, self.chain_count
        max_cells = max(_MAX_BLOCK_CELLS, int(density.cardinalities.max()))
        if whole := plan_discrete_conditional(density, self._components.is_variable, count, max_cells):
            return [whole]
        masks = iter_independent_sets(density.discrete_scopes, self.rng)
        conditionals = [plan_discrete_conditional(density, mask, count, max_cells) for mask in masks]
        if not all(conditionals):
            problem = "the tables of the discrete unknowns that are linked to reals exceed the memory limit"
            raise RefusedError("sampling", problem, f"raise {format_option('memory_limit')}")
        return list(filter(None, conditionals))

    def _plan_local_jumps(self, children: csr_array, is_cheap: bool) -> list[Jump]:
        """Return jumps of sets of discrete latents with their real `children`, in which no row reads two of them."""
        density = self._density
        children.eliminate_zeros()
        has_children = np.diff(children.tocsc().indptr) > 0
        if not has_children.any() or (is_cheap and np.bincount(self._blocks.discrete_labels).max() == 1):
            return []
        # Two latents conflict if they share a child, or a row reads each or a child of each.
        scopes = vstack([density.discrete_scopes + density.real_scopes @ children, children], format="csr")
        jumps = []
        for is_chosen in iter_independent_sets(scopes[:, has_children], self.rng):
            is_variable = has_children.copy()
            is_variable[has_children] = is_chosen
            jumps.append(Jump(density, is_variable, children @ is_variable > 0, self.chain_count))
        return jumps

    def _start_chains(self, prior: MixedState) -> None:
        """Start from the prior, and in every second chain from uniform states, so that rare states are visited."""
        density, rng, count = self._density, self.rng, self.chain_count
        states, reals = prior.states, prior.reals
        uniform = rng.integers(density.cardinalities[:, None], size=states.shape)
        self._anchor = np.median(reals, axis=1)
        self._state = prior
        self._update_states()
        # States that fit the prior's reals break symmetries, but can start in a poor mode, which only a restart leaves.
        is_fitted = (np.arange(count) % 4 == 2) & bool(self._fitter)
        states = np.where(np.arange(count) % 2, uniform, np.where(is_fitted, self._state.states, states))
        anchors = np.where(self._is_free[:, None], self._anchor[:, None], reals)
        if self._fitter:
            gaussians = self._fitter.fit(density.condition(states), anchors)
            reals = gaussians.center + gaussians.draw_deviations(count, rng)
        elif self._has_reals:
            fitter, states = GaussianFitter(density, self._blocks, 1), states[:, np.arange(count) % 4]
            for index in range(4):
                gaussians = fitter.fit(density.condition(states[:, [index]]), anchors[:, [index]])
                deviations = gaussians.factor.draw(len(range(index, count, 4)), rng)
                reals[:, index::4] = gaussians.center + deviations * self._is_free[:, None]
        self._state = MixedState(states, reals)
        self._update_states()
        self._restart_chains(~np.isfinite(self._compute_component_values()))

    def _compute_component_values(self) -> FloatArray:
        objective = self._density.condition(self._state.states)
        return self._components.row_sums @ compute_row_values(objective, self._state.reals)

    def _restart_chains(self, is_restarted: np.ndarray) -> None:
        """Give the chains `is_restarted` of each component the state of another chain, if enough others remain."""
        survivor_counts = (~is_restarted).sum(axis=1, keepdims=True)
        ranks = self.rng.integers(np.maximum(survivor_counts, 1), size=is_restarted.shape)
        survivors = np.take_along_axis(np.argsort(is_restarted, axis=1, kind="stable"), ranks, axis=1)
        is_replaced = is_restarted & (survivor_counts >= _MIN_SURVIVING_CHAINS)
        sources, components = np.where(is_replaced, survivors, np.arange(self.chain_count)), self._components
        self._state = MixedState(
            np.take_along_axis(self._state.states, sources[components.discrete_labels], axis=1),
            np.take_along_axis(self._state.reals, sources[components.real_labels], axis=1),
        )

    def _update_states(self) -> None:
        states, log_probabilities = self._state.states.copy(), np.zeros(self._state.states.shape)
        self._state = MixedState(states, self._state.reals)
        for conditional in self._conditionals:
            forward_pass = conditional.eliminate(conditional.compute_tables(self._density, self._state))
            states[conditional.latents], log_probabilities[conditional.latents] = conditional.draw_states(
                forward_pass, self.rng
            )
            self.state_probabilities[conditional.cells] = conditional.compute_probabilities(forward_pass)
        self._scores = -(self._components.discrete_sums @ log_probabilities)

    def _update_reals(self, gain: float) -> None:
        (states, reals), rng = self._state, self.rng
        objective = self._density.condition(states)
        if self._fitter:
            gaussians = self._fitter.fit(objective, np.where(self._is_free[:, None], self._anchor[:, None], reals))
            self._scores -= self._components.real_sums @ gaussians.factor.log_pivots.reshape(reals.shape) / 2
            if objective.is_quadratic:
                reals = gaussians.center + gaussians.draw_deviations(self.chain_count, rng)
            else:
                reals = self._kernels[0].apply(
                    objective.with_fixed_latents(~self._is_free), gaussians, reals, gain, rng
                )
        if self._needs_shared_reference:
            reals = self._kernels[1].apply(objective, self._shared_reference, reals, gain, rng)
        self._state = MixedState(states, reals)

    def _run_sweep(self, gain: float = 0) -> None:
        local_jumps = islice(self._local_cycle, min(_LOCAL_JUMPS_PER_SWEEP, len(self._local_jumps)))
        for jump in (*self._global_jumps, *local_jumps) if next(self._jump_schedule) else ():
            self._state = jump.apply(self._state, self._anchor, self.rng)
        self._update_states()
        self._update_reals(gain)

    def _warm_up(self) -> int:
        """Run windows of sweeps until the chains agree, and return the sweeps between nearly independent draws."""
        density = self._density
        for window_index, length in enumerate(_WINDOW_LENGTHS):
            self._anchor = np.median(self._state.reals, axis=1)
            if self._needs_shared_reference:
                objective = density.condition(self._state.states)
                factor = factorize_precision(objective, self._state.reals)[0]
                self._shared_reference = SharedReference(objective, self._anchor, factor)
            period = _SPARSE_JUMP_PERIOD if window_index in (2, 3) else 1
            self._jump_schedule = cycle([True] + [False] * (period - 1))
            sums, squares, scores = 0.0, 0.0, []
            for index in range(length):
                self._run_sweep((index + 1) ** -0.5)
                values = np.vstack([self.state_probabilities, self._state.reals - self._anchor[:, None]])
                sums, squares = sums + values, squares + (values**2).mean(axis=1)
                scores += [self._scores + self._compute_component_values()] if window_index == 1 else []
                if time.monotonic() > self._deadline:
                    problem = "timed out before the sampler's chains had mixed"
                    raise ToleranceError(format_option("max_seconds"), problem, f"raise {format_option('max_seconds')}")
            if window_index == 1:
                self._restart_chains(self._find_negligible_chains(np.array(scores[length // 2 :])))
            ratios = self._compute_between_ratios(np.asarray(sums) / length, np.asarray(squares) / length)
            is_possible = np.isfinite(self._compute_component_values()).all()
            if window_index >= 2 and is_possible and ratios.max() <= MAX_BETWEEN_CHAIN_RATIO:
                self.visit_sweeps = period * max(math.ceil(len(self._local_jumps) / _LOCAL_JUMPS_PER_SWEEP), 1)
                return max(math.ceil(length * ratios.max()), 1)
        if not is_possible:
            values = compute_row_values(density.condition(self._state.states), self._state.reals)
            problem = "some of the sampler's chains found no state in which its distribution is valid and possible"
            fix = "check the evidence, or replace the probabilities of 0 above it by small ones"
            raise ToleranceError(density.format_row(int(np.isfinite(values).all(axis=1).argmin())), problem, fix)
        latents = np.append(np.repeat(density.discrete_latents, density.cardinalities), density.real_latents)
        raise ToleranceError(
            density.joint.format_latent(int(latents[ratios.argmax()])),
            "the sampler's chains disagree: the posterior has separate modes, and the chains cannot weigh them",
            "observe some of the discrete unknowns, or give each of their states a prior that tells it from the others",
        )

    @np.errstate(all="ignore")
    def _find_negligible_chains(self, scores: FloatArray) -> np.ndarray:
        """Return the mask of the chains of each component that are in an impossible state or a negligible mode.

        `scores` has, for each sweep, the log density less that of each kind of latent given the other, which is Chib's
        estimate of the log mass of a chain's mode.
        """
        means = np.nan_to_num(scores.mean(axis=0), nan=-np.inf, neginf=-np.inf)
        if len(self._conditionals) > 1 or (self._has_reals and not self._fitter):
            return ~np.isfinite(means)
        margins = _NEGLIGIBLE_LOG_MASS + 4 * np.median(np.nan_to_num(scores.std(axis=0)), axis=1, keepdims=True)
        return ~(means >= means.max(axis=1, keepdims=True) - margins)

    def _compute_between_ratios(self, chain_means: FloatArray, mean_squares: FloatArray) -> FloatArray:
        """Return the share of the variance of each state's indicator, and of each real, that is between chains."""
        means, state_count = chain_means.mean(axis=1), len(self.state_probabilities)
        variances = mean_squares - means**2
        # With this floor, a short visit to a rare state is no disagreement, but one chain that stays in it is.
        variances[:state_count] = np.maximum((means * (1 - means))[:state_count], 2 / self.chain_count)
        return chain_means.var(axis=1) / np.maximum(variances, 1e-300)

    def get_points(self) -> FloatArray:
        """Return the current point of each chain."""
        return self._density.join_coordinates(self._state)

    def advance_chains(self) -> FloatArray:
        """Run one sweep of every chain."""
        self._run_sweep()
        return self.get_points()

    def draw(self, count: int) -> FloatArray:
        """Return `count` nearly independent points. Column j is from chain `j % chain_count`."""
        batches = []
        for _ in range(math.ceil(count / self.chain_count)):
            for _ in range(self._thinning_interval):
                self._run_sweep()
            batches.append(self.get_points())
        return np.hstack(batches)[:, :count]
