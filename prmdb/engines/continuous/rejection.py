"""Marginals given further observations of discrete variables, from the posterior's worlds in which they hold.

The accepted worlds are draws from the conditional posterior, so their errors hold however far it is from the original.
"""

import time
from collections.abc import Iterator, Sequence

import numpy as np

from prmdb.arrays import FloatArray, IntArray, concat_ints
from prmdb.engines.continuous.estimation import FeatureAccumulator, compute_error_ratios
from prmdb.engines.continuous.features import FeatureGroup, HeavyTailedGroup, create_feature_group
from prmdb.engines.continuous.posterior import ContinuousPosterior
from prmdb.engines.continuous.result import MarginalPart
from prmdb.engines.continuous.worlds import RejectionSampler
from prmdb.engines.estimators import choose_sample_size
from prmdb.engines.intervals import PILOT_WORLD_COUNT, REPLICATE_COUNT
from prmdb.ground.continuous.forward import Draws
from prmdb.ground.continuous.sampling import ForwardSampler

# Fewer worlds than this give no reliable error, and too few to extrapolate the number that is needed.
_MIN_ACCEPTED_WORLDS, _MIN_PILOT_WORLDS = 1_000, 10
# Grounding and sampling one case separately costs about as much as drawing this many worlds.
_RESTART_COST_IN_WORLDS = 5_000
_MAX_STORED_VALUES, _MAX_ROUNDS, _SAMPLE_SIZE_MARGIN = 2**26, 3, 1.4

# The observed variables of a case, their values, and the unknown variables to estimate.
type Case = tuple[IntArray, FloatArray, IntArray]


class ConditionalEstimator:
    """Stores worlds of the targets of `posterior`, and estimates each case from those that match it."""

    def __init__(self, posterior: ContinuousPosterior) -> None:
        self._posterior, relevant = posterior, posterior.relevant
        is_stored = np.zeros_like(relevant.is_latent)
        is_stored[posterior.targets] = relevant.conditioned.is_unknown[posterior.targets]
        self._variables, self._rules = np.flatnonzero(is_stored), relevant.get_rules(is_stored)
        forward_sampler = ForwardSampler(relevant, posterior.coordinates, self._variables)
        self._sampler = RejectionSampler(posterior, forward_sampler)
        self._repeat_count = self._sampler.share_coordinates(10 * PILOT_WORLD_COUNT)
        self._draws, self._replicates = Draws(np.cumsum(is_stored) - 1, np.zeros((is_stored.sum(), 0))), concat_ints()
        max_values = min(_MAX_STORED_VALUES, posterior.settings.available_bytes // 32)
        self._max_world_count = max_values // max(len(self._variables), 1)

    def iter_estimates(self, cases: Sequence[Case]) -> Iterator[tuple[int, list[MarginalPart]]]:
        """Yield the index and the marginals of each of `cases` that meets the tolerance with affordable worlds."""
        # The plain mean of draws with no variance has no valid error.
        if any(isinstance(create_feature_group(self._posterior, rule), HeavyTailedGroup) for rule in self._rules):
            return
        pending, world_count = list(range(len(cases))), PILOT_WORLD_COUNT
        deadline = time.monotonic() + self._posterior.settings.get_stage_seconds() / 2
        for _ in range(_MAX_ROUNDS):
            if not len(self._replicates) < world_count <= self._max_world_count:
                return
            self._draw_until(world_count, deadline)
            drawn_count, shortfalls = len(self._replicates), {}
            for index in pending:
                parts, shortfalls[index] = self._estimate_case(*cases[index])
                if shortfalls[index] <= 1:
                    yield index, parts
            pending = [index for index in pending if 1 < shortfalls[index] < np.inf]
            sizes = np.ceil(_SAMPLE_SIZE_MARGIN * drawn_count * np.array([shortfalls[index] for index in pending]))
            restart_cost = _RESTART_COST_IN_WORLDS * self._repeat_count
            world_count = int(choose_sample_size(drawn_count, sizes[sizes <= self._max_world_count], restart_cost))

    def _draw_until(self, world_count: int, deadline: float) -> None:
        matrices, replicates = [self._draws.matrix], [self._replicates]
        while self._sampler.accepted_count < world_count and time.monotonic() < deadline:
            self._posterior.settings.progress("sampling", self._sampler.accepted_count / world_count)
            draws, batch_replicates = self._sampler.draw_batch()
            matrices.append(draws.get_values(self._variables))
            replicates.append(batch_replicates)
        self._draws, self._replicates = self._draws._replace(matrix=np.hstack(matrices)), concat_ints(*replicates)

    def _estimate_case(
        self, variables: IntArray, values: FloatArray, targets: IntArray
    ) -> tuple[list[MarginalPart], float]:
        """Return the marginals of `targets`, and the factor by which the worlds are too few for the tolerance."""
        posterior, slots = self._posterior, self._draws.slots
        worlds = np.flatnonzero((abs(self._draws.get_values(variables) - values[:, None]) < 1e-9).all(axis=0))
        if len(worlds) < _MIN_ACCEPTED_WORLDS:
            return [], _MIN_ACCEPTED_WORLDS / len(worlds) if len(worlds) >= _MIN_PILOT_WORLDS else np.inf
        parts, shortfall = [], 0.0
        for rule in self._rules:
            if not len(rows := np.flatnonzero(np.isin(rule.variables, targets))):
                continue
            group = FeatureGroup(posterior, rule.select_rows(rows))
            accumulator = FeatureAccumulator(group.is_real)
            features = group.encode_values(self._draws.matrix[np.ix_(slots[group.variables], worlds)])
            accumulator.add_draws(features, self._replicates[worlds], np.zeros(REPLICATE_COUNT))
            means, sds, errors = accumulator.compute_statistics(self._sampler.replicate_count)
            if not group.is_real:
                errors = np.maximum(errors, 3 * self._repeat_count / len(worlds))
            ratios = compute_error_ratios(sds, errors, np.bool_(not group.is_real), posterior.settings.tolerance)
            shortfall = max(shortfall, ratios.max() ** 2)
            if accumulator.find_heavy_tails(group).any():
                return [], np.inf
            bounds = accumulator.compute_bounds(posterior.settings.interval)
            parts.append(group.build_part(np.array([means, sds, *bounds, errors])))
        return parts, shortfall
