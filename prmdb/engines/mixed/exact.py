"""Exact posteriors of a mixed density: by elimination if it has no real latent, and otherwise by enumeration."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
lazy from scipy.sparse import csr_array, eye_array, kron

from prmdb.arrays import FloatArray, IntArray, compute_offsets, logsumexp
from prmdb.budget import get_available_memory
from prmdb.engines.gaussian.laplace import LaplaceFit
from prmdb.engines.gaussian.objective import Objective
from prmdb.engines.mixed.density import (
    Blocks,
    MixedDensity,
    MixedState,
    compute_row_values,
    compute_segment_strides,
    find_components,
)
from prmdb.engines.mixed.discrete import DiscreteConditional, plan_discrete_conditional
from prmdb.engines.mixed.gaussians import GaussianFitter
from prmdb.tuning import get_tuning

# The limits of an enumeration, over all configurations: rows and entries of factors, and operations.
_MAX_ENUMERATED_VALUES, _MAX_ENUMERATED_FLOPS = 2**23, 1e11
_BYTES_PER_ENUMERATED_VALUE, _BATCH_VALUES = 150, 2**21


class ImpossibleRowError(Exception):
    """No state of the latents has a positive density. The factor `row` is among those that conflict."""

    def __init__(self, row: int) -> None:
        super().__init__(row)
        self.row = row


class EliminatedPosterior:
    """The posterior of a `density` that has only discrete latents."""

    def __init__(self, conditional: DiscreteConditional, density: MixedDensity) -> None:
        self._conditional, states = conditional, np.zeros((len(density.discrete_latents), 1), np.int64)
        tables = conditional.compute_tables(density, MixedState(states, np.zeros((0, 1))))
        self._forward_pass = conditional.eliminate(tables)
        log_normalizer = conditional.compute_log_normalizer(self._forward_pass)
        if (is_undefined := ~(tables < np.inf)).any():
            # An undefined cell is harmless if other factors rule it out, and then its value changes nothing.
            bound = 1e3 + np.ptp(tables[np.isfinite(tables)])
            if conditional.compute_log_normalizer(conditional.eliminate(np.where(is_undefined, bound, tables))) > (
                log_normalizer + 1
            ):
                raise density.build_undefined_error(conditional.find_table_row(density, int(is_undefined.argmax())))
        if len(latents := self._forward_pass.zero_mass_variables):
            raise ImpossibleRowError(int(density.discrete_scopes[:, latents[:1]].nonzero()[0].max()))
        constant_rows = np.flatnonzero(np.diff(density.discrete_scopes.indptr) == 0)
        constants = compute_row_values(density.condition(states), np.zeros((0, 1)))[constant_rows]
        _check_possible(constants, constant_rows)
        self.log_evidence = log_normalizer + float(constants.sum())

    def compute_state_probabilities(self) -> FloatArray:
        return self._conditional.compute_probabilities(self._forward_pass)[:, 0]

    def draw(self, count: int, rng: np.random.Generator) -> MixedState:
        return MixedState(self._conditional.draw_states(self._forward_pass, rng, count)[0], np.zeros((0, count)))


def _check_possible(log_values: FloatArray, rows: IntArray) -> None:
    if not (is_possible := np.isfinite(log_values).ravel()).all():
        raise ImpossibleRowError(int(rows[is_possible.argmin()]))


class Configurations:
    """The joint states of the discrete latents of each component. Column j of `states` has the j-th of every one."""

    def __init__(self, density: MixedDensity, components: Blocks, strides: IntArray, counts: IntArray) -> None:
        self.components, self.counts, self._density = components, counts, density
        self.states = np.arange(counts.max()) // strides[:, None] % density.cardinalities[:, None]
        self._fitters: dict[int, GaussianFitter] = {}

    def get_fitter(self, column_count: int) -> GaussianFitter:
        if column_count not in self._fitters:
            self._fitters[column_count] = GaussianFitter(self._density, self.components, column_count)
        return self._fitters[column_count]


class EnumeratedPosterior:
    """The posterior of a `density` that is Gaussian given its discrete latents: a mixture in each component.

    Attributes:
        weights: The probability of each configuration of each component.
    """

    def __init__(self, configurations: Configurations, density: MixedDensity) -> None:
        self._configurations, self._density = configurations, density
        self.components = configurations.components
        objective, count = density.condition(configurations.states), configurations.states.shape[1]
        self._gaussians = configurations.get_fitter(count).fit(objective, np.zeros((len(density.real_latents), count)))
        self._weigh_configurations(objective)

    def refine_gaussians(self) -> None:
        """Make the rounding errors negligible, or raise `NoFiniteModeError`."""
        objective = self._density.condition(self._configurations.states)
        self._gaussians = self._gaussians.refine_fit(objective, self.components)
        self._weigh_configurations(objective)

    def _weigh_configurations(self, objective: Objective) -> None:
        configurations, components, density = self._configurations, self.components, self._density
        values, count = compute_row_values(objective, self._gaussians.center), configurations.states.shape[1]
        is_possible = (components.row_sums @ np.isneginf(values) == 0) & (
            np.arange(count) < configurations.counts[:, None]
        )
        if (is_undefined := (~(values < np.inf) & is_possible[components.row_labels]).any(axis=1)).any():
            raise density.build_undefined_error(int(is_undefined.argmax()))
        with np.errstate(all="ignore"):
            log_weights = components.row_sums @ values - self._gaussians.log_determinants / 2
            log_weights = np.where(is_possible, log_weights, -np.inf)
            log_totals = logsumexp(log_weights)
        rows = np.flatnonzero(np.isneginf(values).any(axis=1))[::-1]
        _check_possible(log_totals[components.row_labels[rows]], rows)
        self.weights = np.exp(log_weights - log_totals)
        self.log_evidence = float(log_totals.sum()) + len(density.real_latents) * math.log(math.tau) / 2

    def compute_state_probabilities(self) -> FloatArray:
        offsets = self._density.state_offsets
        cells, weights = offsets[:-1, None] + self._configurations.states, self.weights[self.components.discrete_labels]
        return np.bincount(cells.ravel(), weights.ravel(), offsets[-1])

    def compute_form_moments(self, matrix: csr_array) -> tuple[FloatArray, FloatArray]:
        """Return the mean and the variance of each row of `matrix` times the reals, in each configuration."""
        center, factor = self._gaussians.center, self._gaussians.factor
        fit = LaplaceFit(self._density.objective, center.ravel(), math.nan, factor)
        variances = fit.get_linear_variances(kron(matrix, eye_array(center.shape[1]), format="csr"))
        return matrix @ center, variances.reshape(matrix.shape[0], -1)

    def draw(self, count: int, rng: np.random.Generator) -> MixedState:
        components, (component_count, width) = self.components, self.weights.shape
        # One search serves all components, with the cumulative weights of each shifted by its index.
        shifts, totals = np.arange(component_count)[:, None], self.weights.cumsum(axis=1)
        keys = shifts + rng.uniform(1e-9, 1 - 1e-9, (component_count, count))
        indices = np.searchsorted((totals / totals[:, -1:] + shifts).ravel(), keys) - shifts * width
        states = np.take_along_axis(self._configurations.states, indices[components.discrete_labels], axis=1)
        real_indices, factor = indices[components.real_labels], self._gaussians.factor
        reals = np.take_along_axis(self._gaussians.center, real_indices, axis=1)
        # A draw in every configuration needs no new factorization, and is the cheaper way if there are few.
        is_drawn_in_all = factor.entry_count < factor.flop_count / width + 4 * self._density.objective.row_count
        batch_size = max(_BATCH_VALUES * width // (factor.entry_count + width * self._density.objective.row_count), 1)
        batch_size = max(_BATCH_VALUES // self._gaussians.center.size, 1) if is_drawn_in_all else batch_size
        for batch in (slice(start, start + batch_size) for start in range(0, count, batch_size)):
            size = reals[:, batch].shape[1]
            if is_drawn_in_all:
                deviations = factor.draw(size, rng).reshape(len(reals), width, size)
                reals[:, batch] += np.take_along_axis(deviations, real_indices[:, None, batch], axis=1)[:, 0]
            else:
                objective = self._density.condition(states[:, batch])
                gaussians = self._configurations.get_fitter(size).fit(objective, reals[:, batch])
                reals[:, batch] += gaussians.draw_deviations(size, rng)
        return MixedState(states, reals)


type ExactPosterior = EliminatedPosterior | EnumeratedPosterior
type ExactSolver = Callable[[MixedDensity], ExactPosterior]


def plan_exact_posterior(density: MixedDensity) -> ExactSolver | None:
    """Return the function that solves `density`, with any values of its parameters, or None if there is none."""
    if not len(density.real_latents):
        is_variable = np.ones(len(density.discrete_latents), bool)
        conditional = plan_discrete_conditional(density, is_variable, 1, get_tuning().max_factor_size)
        return partial(EliminatedPosterior, conditional) if conditional else None
    if not density.objective.is_quadratic:
        return None
    components = find_components(density)
    order = np.argsort(components.discrete_labels, kind="stable")
    offsets = compute_offsets(np.bincount(components.discrete_labels, minlength=components.count))
    strides, log_counts = compute_segment_strides(density.cardinalities[order], offsets)
    max_values = min(_MAX_ENUMERATED_VALUES, get_available_memory() / _BYTES_PER_ENUMERATED_VALUE)
    count = 2 ** min(log_counts.max(), 60)
    if count * density.objective.row_count > max_values or (symbolic := density.objective.analysis.symbolic) is None:
        return None
    # An entry of a factor takes a tenth of the memory of a row.
    if count * symbolic.storage_size > 10 * max_values or count * symbolic.flop_count > _MAX_ENUMERATED_FLOPS:
        return None
    counts = np.rint(np.exp2(log_counts)).astype(np.int64)
    return partial(EnumeratedPosterior, Configurations(density, components, strides[np.argsort(order)], counts))
