"""Hyperparameters: latents that change the curvature of the density along other latents, such as an uncertain sd.

Their joint mode with the other latents lies in the neck of a funnel, far from the posterior's mass.
"""

from typing import NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, FloatArray, compute_unique
from prmdb.density.expressions import ZERO, find_leaves, make_predictor
from prmdb.density.linear_terms import restrict_latents
from prmdb.engines.gaussian.newton import ModeSearch, search_mode
from prmdb.engines.gaussian.objective import Objective

_MAX_EM_ITERATIONS = 30
_EM_DECREMENT = 0.1


class Hyperparameters(NamedTuple):
    """A `mask` of the latents. If `are_scales`, each is only the spread of Gaussians, so it has no sign symmetry."""

    mask: BoolArray
    are_scales: bool


def find_hyperparameters(objective: Objective) -> Hyperparameters:
    """Find the hyperparameters.

    Of two predictors that interact, they are the latents of the one that reads at most half as many. If the factor is
    Gaussian in the other predictor, it suffices to read no more.
    """
    is_hyperparameter, are_scales = np.zeros(objective.latent_count, bool), True
    for function in objective.functions:
        if function.is_quadratic or len(function.pairs) < 2:
            continue
        latents = [compute_unique(matrix.indices) for matrix in function.group.predictors]
        curvatures = dict(zip(function.pairs, function.curvatures, strict=True))
        is_gaussian = {
            first: make_predictor(first) not in find_leaves([curvature], "predictor")
            for (first, second), curvature in curvatures.items()
            if first == second
        }
        for pair, curvature in curvatures.items():
            if pair[0] == pair[1] or curvature is ZERO:
                continue
            narrow, wide = sorted(pair, key=lambda index: (len(latents[index]), is_gaussian[index]))
            reads_pair = any(leaf.value in pair for leaf in find_leaves([curvature], "predictor"))
            if reads_pair and (2 * len(latents[narrow]) <= len(latents[wide]) or is_gaussian[wide]):
                is_hyperparameter[latents[narrow]] = True
                are_scales &= is_gaussian[wide] and not is_gaussian[narrow]
    return Hyperparameters(is_hyperparameter & ~is_hyperparameter.all(), are_scales)


def search_conditional_mode(
    objective: Objective, is_hyperparameter: BoolArray, start: FloatArray, rng: np.random.Generator
) -> ModeSearch:
    """Move the hyperparameters to typical values by stochastic EM, and return the other latents' mode given them."""
    conditional, latents = objective.with_fixed_latents(is_hyperparameter), np.flatnonzero(is_hyperparameter)
    search = search_mode(conditional, start, max_decrement=_EM_DECREMENT)
    for _ in range(_MAX_EM_ITERATIONS):
        draw = search.point + np.where(is_hyperparameter, 0, search.factor.draw(1, rng)[:, 0])
        restricted = Objective(restrict_latents(objective.density, latents, draw))
        if not np.isfinite(draw_value := restricted.compute_value(draw[latents])):
            break
        update, point = search_mode(restricted, draw[latents], max_decrement=_EM_DECREMENT), search.point.copy()
        point[latents] = update.point
        search = search_mode(conditional, point, search.factor, _EM_DECREMENT)
        if update.value - draw_value < 2 + len(latents):
            break
    return search
