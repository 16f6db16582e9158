"""The search for several modes from dispersed starts, and a Metropolis move between them."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, FloatArray, label_components
from prmdb.engines.gaussian.analysis import Factor
from prmdb.engines.gaussian.errors import InvalidDensityError, NoFiniteModeError
from prmdb.engines.gaussian.hyperparameters import Hyperparameters, search_conditional_mode
from prmdb.engines.gaussian.newton import ModeSearch, search_mode
from prmdb.engines.gaussian.objective import Objective

# A mode is dropped if its log mass is this far below the best one's, for each separate region in which they differ.
_NEGLIGIBLE_LOG_MASS = 15
_MIN_SEARCHES, _MAX_SEARCHES, _SEARCHED_ROWS = 4, 16, 200_000
# The starts are dispersed as if the factors that are not Gaussian had these fractions of their curvature.
_DISPERSION_SCALES = (1e-7, 1e-2)
_MODE_DECREMENT = 1e-6


class Modes(NamedTuple):
    """Local modes as the columns of `points`, which may repeat. The first has the most mass in each component.

    Attributes:
        factor: The precision at one of them, with the hyperparameters fixed.
        scales: The conditional sd of each latent there.
    """

    points: FloatArray
    factor: Factor
    scales: FloatArray


def find_modes(
    objective: Objective,
    hyperparameters: Hyperparameters,
    start: FloatArray,
    stale_factor: Factor | None,
    rng: np.random.Generator,
) -> Modes:
    """Search from `start`, and from dispersed points unless the density appears to be concave."""
    is_hyperparameter = hyperparameters.mask

    def search_from(point: FloatArray) -> ModeSearch:
        if is_hyperparameter.any():
            return search_conditional_mode(objective, is_hyperparameter, point, rng)
        return search_mode(objective, point, stale_factor, _MODE_DECREMENT)

    searches = [first := search_from(start)]
    scales = first.factor.values[: len(start)] ** -0.5
    probed = objective.with_fixed_latents(is_hyperparameter) if hyperparameters.are_scales else objective
    if objective.is_quadratic or _is_concave(probed, start, first, rng):
        return Modes(first.point[:, None], first.factor, scales)
    stale_factor = first.factor if first.factor.flop_count > 1e8 else None
    search_count = int(np.clip(_SEARCHED_ROWS / objective.row_count, _MIN_SEARCHES, _MAX_SEARCHES))
    for point in _disperse_starts(objective, is_hyperparameter, start, first, search_count // 2, rng).T:
        with suppress(InvalidDensityError, NoFiniteModeError):
            searches.append(search_from(point))
    points = np.stack([search.point for search in searches], axis=1)
    log_pivots = np.stack([search.factor.log_pivots for search in searches], axis=1)
    components = objective.components
    log_masses = objective.compute_component_values(points) - components.sum_latents(log_pivots) / 2
    best_points = np.take_along_axis(points, log_masses.argmax(axis=1)[components.labels, None], axis=1)
    region_counts = _count_regions(objective, np.abs(points - best_points) > 2 * scales[:, None])
    # Stochastic EM leaves noise in the hyperparameters, and so in the masses.
    margins = _NEGLIGIBLE_LOG_MASS * region_counts + components.sum_latents(is_hyperparameter[:, None].astype(float))
    is_kept = log_masses >= log_masses.max(axis=1, keepdims=True) - margins
    return Modes(
        np.hstack([best_points, np.where(is_kept[components.labels], points, best_points)]), first.factor, scales
    )


def _is_concave(objective: Objective, start: FloatArray, search: ModeSearch, rng: np.random.Generator) -> bool:
    if objective.has_steps or search.direction is not None:
        return False
    # The probes are `start`, and points from 1 to 3,000 sds away along one line, in random order.
    scales = np.geomspace(1, 3000, 32)
    scales = np.append([5, -100], rng.permutation(np.append(scales, -scales)))[: max(2**22 // len(start), 2)]
    probes = search.point[:, None] + search.factor.draw(1, rng) * np.append(0, scales)
    return objective.is_concave_at(np.insert(probes, 1, start, axis=1))


def _disperse_starts(
    objective: Objective,
    is_hyperparameter: BoolArray,
    start: FloatArray,
    first: ModeSearch,
    pair_count: int,
    rng: np.random.Generator,
) -> FloatArray:
    """Return antithetic pairs of points around `start`, with about the spread of the prior."""
    batches = []
    for scale, count in zip(_DISPERSION_SCALES, (pair_count - pair_count // 3, pair_count // 3), strict=True):
        values = objective.compute_precisions(first.point[:, None], True, scale)[:, 0]
        diagonal = values[: len(start)]
        diagonal += np.where(diagonal > 0, 1e-6 * diagonal, 1)
        if count:
            batches.append(objective.analysis.factorize(values).draw(count, rng) * np.linspace(1, 2, count))
    deviations = np.hstack(batches)
    # A hyperparameter is usually a logarithm, whose extreme values overflow.
    deviations[is_hyperparameter] = np.clip(deviations[is_hyperparameter], -4, 4)
    return start[:, None] + np.hstack([deviations, -deviations])


def _count_regions(objective: Objective, is_different: BoolArray) -> FloatArray:
    """Count the connected sets of marked latents, at least 1, in each component and column of `is_different`."""
    pattern, counts = objective.analysis.assembler.pattern, []
    for mask in is_different.T:
        is_edge = mask[pattern.rows] & mask[pattern.columns]
        labels = label_components(pattern.rows[is_edge], pattern.columns[is_edge], pattern.size)
        counts.append(objective.components.sum_latents(mask / np.bincount(labels)[labels]))
    return np.maximum(np.stack(counts, axis=1), 1)


def jump_between_modes(
    objective: Objective, modes: Modes, points: FloatArray, values: FloatArray, rng: np.random.Generator
) -> FloatArray:
    """Propose for each chain the reflection that exchanges two random modes, in the latents in which they differ.

    A reflection is its own inverse and keeps volume, so the Metropolis ratio is that of the densities.
    """
    firsts, seconds = (modes.points[:, rng.integers(modes.points.shape[1], size=points.shape[1])] for _ in range(2))
    proposals = np.where(np.abs(firsts - seconds) > 0.05 * modes.scales[:, None], firsts + seconds - points, points)
    new_values = objective.compute_component_values(proposals)
    is_accepted = np.isfinite(new_values) & (new_values > values - rng.exponential(size=values.shape))
    return np.where(is_accepted[objective.components.labels], proposals, points)
