"""Draws of any variables of a relevant network, given draws of its coordinates."""

from contextlib import suppress
from typing import Any, cast

import numpy as np

from prmdb.arrays import FloatArray, IntArray, concat_ints, find_reachable
from prmdb.errors import ModelError
from prmdb.ground.continuous.case_sampling import CaseSampler
from prmdb.ground.continuous.conditionals import Conditional, collect_edges, select_rules
from prmdb.ground.continuous.coordinates import Coordinates
from prmdb.ground.continuous.forward import Draws, ForwardProgram
from prmdb.ground.continuous.relevance import RelevantNetwork


class ForwardSampler:
    """Completes draws of the coordinates to draws of `variables`. It touches only their ancestors, and the events'.

    Attributes:
        coordinate_indices: The coordinates that it reads.
        slot_count: The number of values in one draw.
        is_random: Whether the coordinates leave some of those values uncertain.
    """

    def __init__(self, relevant: RelevantNetwork, coordinates: Coordinates, variables: IntArray) -> None:
        conditioned = relevant.conditioned
        self.network = conditioned.network
        self._events = [
            (rule, CaseSampler(self.network, rule))
            for rule in relevant.get_rules(relevant.is_event)
            if isinstance(rule, Conditional)
        ]
        read_variables = concat_ints(variables, collect_edges([rule for rule, _ in self._events])[0])
        is_mapped = relevant.is_latent | relevant.is_affine
        is_drawn, is_read = conditioned.is_unknown & ~is_mapped, np.zeros_like(is_mapped)
        is_read[read_variables] = True
        parents, children = collect_edges(relevant.get_rules(is_drawn))
        is_read = find_reachable(children, parents, is_read)
        components = [select_rules(component, is_read & is_drawn) for component in relevant.components]
        self._program = ForwardProgram(
            self.network, conditioned.values, conditioned.may_be_null, components, read_variables
        )
        self._mapped = np.flatnonzero(is_read & is_mapped)
        matrix, self._offsets = coordinates.select_forms(self._mapped)
        self._log_scaled = np.flatnonzero(relevant.is_log_scaled[self._mapped])
        self.coordinate_indices = np.unique(matrix.indices).astype(np.int64)
        self._matrix, self._read_matrix = matrix, matrix[:, self.coordinate_indices]
        self.is_random = any(rule.is_random for component in components for rule in component)
        self.slot_count = len(self._program.variables)

    def draw(self, coordinate_draws: FloatArray, rng: np.random.Generator, repeat_count: int = 1) -> Draws:
        """Return `repeat_count` adjacent draws for each column of `coordinate_draws`, a matrix over coordinates.

        Its rows are all the coordinates, or else those of `coordinate_indices`.
        """
        matrix = self._read_matrix if len(coordinate_draws) == len(self.coordinate_indices) else self._matrix
        draws = self._program.allocate_draws(coordinate_draws.shape[1] * repeat_count)
        values = matrix @ coordinate_draws + self._offsets[:, None]
        with np.errstate(over="ignore"):
            values[self._log_scaled] = np.exp(values[self._log_scaled])
        draws.set_values(self._mapped, values if repeat_count == 1 else np.repeat(values, repeat_count, axis=1))
        return self._program.run(draws, rng)

    def compute_weights(self, draws: Draws, rng: np.random.Generator) -> FloatArray | None:
        """Return the likelihood of the events in each of `draws`, which is at most 1, or None if there is no event."""
        weights = np.ones(draws.matrix.shape[1])
        for rule, sampler in self._events:
            observed = self.network.observed[rule.variables, None]
            if rule.is_random:
                probabilities = sampler.compute_probabilities(rule, draws.get_values)
                states = zip(rule.block.state_values, probabilities, strict=True)
                likelihoods = sum(np.where(observed == state, probability, 0) for state, probability in states)
            else:
                values = sampler.draw_values(rule, draws.get_values, len(weights), rng)
                likelihoods = abs(values - observed) < 1e-9
            weights *= np.prod(likelihoods, axis=0)
        return weights if self._events else None


class _NoiselessGenerator:
    """Stands in for a random generator, and returns the center of each distribution that a latent can have."""

    def standard_normal(self, size: tuple[int, ...]) -> FloatArray:
        return np.zeros(size)

    def standard_t(self, _: Any, size: tuple[int, ...]) -> FloatArray:
        return np.zeros(size)

    def standard_exponential(self, size: tuple[int, ...]) -> FloatArray:
        return np.full(size, np.log(2))

    def gamma(self, shape: Any, scale: Any, size: tuple[int, ...]) -> FloatArray:
        return np.broadcast_to(shape * scale, size)


def compute_prior_center(relevant: RelevantNetwork, coordinates: Coordinates) -> FloatArray:
    """Return the point at which each latent is at the center of its distribution, or 0 if one is invalid there."""
    conditioned, latents = relevant.conditioned, coordinates.latents
    is_ancestor = find_reachable(*collect_edges(relevant.get_rules(conditioned.is_unknown))[::-1], relevant.is_latent)
    components = [select_rules(component, is_ancestor & conditioned.is_unknown) for component in relevant.components]
    program = ForwardProgram(conditioned.network, conditioned.values, conditioned.may_be_null, components)
    with suppress(ModelError), np.errstate(all="ignore"):
        draws = program.run(program.allocate_draws(1), cast("np.random.Generator", _NoiselessGenerator()))
        values = draws.get_values(latents)[:, 0]
        return np.nan_to_num(np.where(relevant.is_log_scaled[latents], np.log(values), values), posinf=0, neginf=0)
    return np.zeros(len(latents))
