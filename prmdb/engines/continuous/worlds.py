"""Joint posterior draws of the targets. Events are imposed by rejection."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
lazy from scipy import special

from prmdb.arrays import FloatArray, IntArray, compute_unique, concat_ints
from prmdb.budget import require_memory
from prmdb.engines.continuous.posterior import ContinuousPosterior
from prmdb.engines.intervals import REPLICATE_COUNT
from prmdb.errors import RefusedError
from prmdb.ground.continuous.forward import Draws
from prmdb.ground.continuous.sampling import ForwardSampler
from prmdb.ground.continuous.validation import build_undefined_value_error
from prmdb.ir.graph import QueryTarget
from prmdb.ir.templates import FactorTemplate

# The values in one batch of draws, and the bytes for each of them and its temporary copies.
_BATCH_VALUES, _BYTES_PER_VALUE = 2**21, 64
_MAX_BATCH_SIZE = 128 * REPLICATE_COUNT
# If this many draws, or draws with this many values in all, have no event that holds, it is too rare for rejection.
_MAX_REJECTED_DRAWS, _MAX_REJECTED_VALUES = 2**22, 2**27
# A trajectory over this many factors costs about as much as the rest of a world.
_FACTORS_PER_WORLD = 500
_MAX_REPEAT_COUNT, _MIN_DISTINCT_DRAWS = 10, 1_000
_STRATUM_COUNT = 32


class _StratifiedGenerator:
    """Stands in for `rng`. Each run of `_STRATUM_COUNT` columns of its normal noise is a Latin hypercube sample."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng

    def standard_normal(self, size: tuple[int, int], dtype: Any = float) -> FloatArray:
        shape = size[0], size[1] // _STRATUM_COUNT, _STRATUM_COUNT
        strata = self._rng.permuted(np.broadcast_to(np.arange(_STRATUM_COUNT), shape), axis=2)
        levels = (strata + self._rng.uniform(1e-12, 1 - 1e-12, shape)) / _STRATUM_COUNT
        return special.ndtri(levels).reshape(size).astype(dtype, order="C", copy=False)


class RejectionSampler:
    """Draws batches from `sampler`, and keeps the draws in which the events hold.

    Args:
        extra_value_count: The values that the caller computes from each draw, which count towards a batch's size.
        is_antithetic: Pair each draw of a Gaussian posterior with its reflection in the mode, in the same replicate.
        is_stratified: Draw a Gaussian posterior in Latin hypercube samples, each within one replicate.
    """

    def __init__(
        self,
        posterior: ContinuousPosterior,
        sampler: ForwardSampler,
        extra_value_count: int = 0,
        *,
        is_antithetic: bool = False,
        is_stratified: bool = False,
    ) -> None:
        self._posterior, self._sampler = posterior, sampler
        self._is_antithetic = is_antithetic
        self._is_stratified = is_stratified = is_stratified and len(sampler.coordinate_indices) > 0
        latent_count = (
            len(sampler.coordinate_indices) if is_antithetic or is_stratified else posterior.objective.latent_count
        )
        self._value_count = max(sampler.slot_count + latent_count + extra_value_count, 1)
        self._chain_count = 1 if posterior.is_gaussian else posterior.sampler.chain_count
        if is_stratified:
            # A batch has whole hypercubes, as it has whole rounds of chains.
            self._chain_count = _STRATUM_COUNT
        batch_size = min(_BATCH_VALUES // self._value_count, _MAX_BATCH_SIZE)
        if is_antithetic and batch_size > 2 * REPLICATE_COUNT:
            batch_size -= batch_size % (2 * REPLICATE_COUNT)
        self._batch_size = max(batch_size - batch_size % self._chain_count, self._chain_count)
        self.proposal_count = self.accepted_count = 0
        self._repeat_count, self._pool_start, self._pool = 1, 0, np.zeros((posterior.objective.latent_count, 0))
        self.replicate_count = REPLICATE_COUNT if posterior.is_gaussian else min(self._chain_count, REPLICATE_COUNT)
        purpose, byte_count = (
            f"draws of {self._value_count:,} values",
            _BYTES_PER_VALUE * self._value_count * self._batch_size,
        )
        require_memory(byte_count, "the plan", purpose, "ask about fewer rows")

    def share_coordinates(self, world_count: int) -> int:
        """Let several of `world_count` draws of a replicate share each costly trajectory, and return how many."""
        posterior = self._posterior
        if self._sampler.is_random and not (posterior.is_gaussian or posterior.has_events):
            limits = posterior.objective.row_count // _FACTORS_PER_WORLD, world_count // _MIN_DISTINCT_DRAWS
            self._repeat_count = max(min(*limits, _MAX_REPEAT_COUNT), 1)
        if self._repeat_count > 1:
            # The pool takes whole rounds of the chains, so a batch may have any size.
            self.replicate_count = REPLICATE_COUNT if REPLICATE_COUNT % self._chain_count else self._chain_count
            self._chain_count = 1
        return self._repeat_count

    def _draw_coordinates(self, count: int) -> FloatArray:
        if self._is_stratified:
            fit, latents = self._posterior.fit, self._sampler.coordinate_indices
            rng = cast("np.random.Generator", _StratifiedGenerator(self._posterior.rng))
            return fit.mode[latents, None] + fit.draw_deviations(latents, count, rng)
        if self._is_antithetic:
            pair_count = count // (2 * REPLICATE_COUNT) * REPLICATE_COUNT
            fit, latents = self._posterior.fit, self._sampler.coordinate_indices
            deviations = fit.draw_deviations(latents, count - pair_count, self._posterior.rng)
            return fit.mode[latents, None] + np.hstack([-deviations[:, :pair_count], deviations])
        if self._repeat_count == 1:
            return self._posterior.draw_coordinates(count)
        rounds, replicates = np.divmod(self.proposal_count + np.arange(count), REPLICATE_COUNT)
        firsts = rounds // self._repeat_count * REPLICATE_COUNT
        self._pool, self._pool_start = self._pool[:, firsts[0] - self._pool_start :], firsts[0]
        if (missing_count := firsts[-1] + REPLICATE_COUNT - self._pool_start - self._pool.shape[1]) > 0:
            missing_count += -missing_count % self._posterior.sampler.chain_count
            self._pool = np.hstack([self._pool, self._posterior.draw_coordinates(int(missing_count))])
        return self._pool[:, firsts + replicates - self._pool_start]

    def draw_batch(self, max_count: int = _MAX_BATCH_SIZE) -> tuple[Draws, IntArray]:
        """Return the accepted draws of one batch, and the replicate of each. Different replicates are independent."""
        posterior, count = self._posterior, min(self._batch_size, max_count + -max_count % self._chain_count)
        draws = self._sampler.draw(self._draw_coordinates(count), posterior.rng)
        if self._is_stratified:
            replicates = (self.proposal_count + np.arange(count)) // _STRATUM_COUNT % self.replicate_count
        elif posterior.is_gaussian or self._repeat_count > 1:
            replicates = (self.proposal_count + np.arange(count)) % self.replicate_count
        else:
            replicates = np.arange(count) % self._chain_count % REPLICATE_COUNT
        if (weights := self._sampler.compute_weights(draws, posterior.rng)) is not None:
            is_accepted = posterior.rng.random(count) < weights
            draws, replicates = draws._replace(matrix=draws.matrix[:, is_accepted]), replicates[is_accepted]
        self.proposal_count += count
        self.accepted_count += len(replicates)
        max_rejections = min(_MAX_REJECTED_DRAWS, _MAX_REJECTED_VALUES // self._value_count) // (
            1 if posterior.is_gaussian else 16
        )
        if self.proposal_count > max(max_rejections, _MAX_BATCH_SIZE) * (1 + self.accepted_count / 4):
            raise self._build_rare_event_error()
        return draws, replicates

    def _build_rare_event_error(self) -> RefusedError:
        template = self._posterior.network.get_block(int(self._posterior.relevant.is_event.argmax())).template
        problem = (
            f"the conditions on reals hold together in {self.accepted_count:,} of {self.proposal_count:,} draws, "
            "so they are impossible or too rare to sample by rejection"
        )
        fix = "observe a value in place of a range, or give a computed attribute a distribution, such as `logit`"
        return RefusedError(template.location, problem, fix)


class ContinuousSampler:
    """Draws joint worlds of `targets` from `posterior`.

    Attributes:
        rows: For each target template, the ascending ids of the rows that some target selects.
        is_approximate: Whether the draws are from the Laplace approximation, and not from the posterior.
    """

    def __init__(self, posterior: ContinuousPosterior, targets: Sequence[QueryTarget]) -> None:
        self.posterior, self.network = posterior, posterior.network
        self.is_approximate = posterior.use_laplace and not posterior.objective.is_quadratic
        self.rows: dict[FactorTemplate, IntArray] = {}
        for target in targets:
            rows = self.network.get_target_variables(target) - self.network.blocks[target.template].offset
            self.rows[target.template] = compute_unique(concat_ints(self.rows.get(target.template, ()), rows))
        self._sampler = RejectionSampler(
            posterior, ForwardSampler(posterior.relevant, posterior.coordinates, posterior.targets)
        )

    def share_coordinates(self, world_count: int) -> int:
        """Call `RejectionSampler.share_coordinates`. World i then belongs to replicate i modulo `REPLICATE_COUNT`."""
        return self._sampler.share_coordinates(world_count)

    def draw_variables(self, variables: IntArray, count: int) -> FloatArray:
        """Return a matrix of `variables`, which must be targets, by `count` draws, encoded as in `network`."""
        value_count = count * len(variables)
        require_memory(8 * value_count, "the draws", f"{value_count:,} values", "ask for fewer draws or rows")
        result, start = np.empty((len(variables), count)), 0
        while start < count:
            draws, replicates = self._sampler.draw_batch(
                _MAX_BATCH_SIZE if self.posterior.has_events else count - start
            )
            stop = min(start + len(replicates), count)
            result[:, start:stop], start = draws.get_values(variables)[:, : stop - start], stop
        is_undefined = np.isnan(result).any(axis=1) & ~self.posterior.relevant.conditioned.may_be_null[variables]
        if is_undefined.any():
            raise build_undefined_value_error(self.network, int(variables[is_undefined.argmax()]))
        return result

    def draw_codes(self, count: int) -> dict[FactorTemplate, FloatArray]:
        """Return the result of `draw_variables` on `rows`, for each target template."""
        variables = [self.network.blocks[template].offset + rows for template, rows in self.rows.items()]
        matrices = np.split(self.draw_variables(concat_ints(*variables), count), np.cumsum([*map(len, variables)]))
        return dict(zip(self.rows, matrices, strict=False))

    def draw_values(self, count: int) -> dict[FactorTemplate, FloatArray | IntArray]:
        """Like `draw_codes`, but a variable whose block has `states` is the index of its state, or -1 for NULL."""
        return {
            template: block.find_state_indices(codes) if (block := self.network.blocks[template]).states else codes
            for template, codes in self.draw_codes(count).items()
        }
