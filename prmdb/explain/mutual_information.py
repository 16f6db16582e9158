"""The mutual information, in bits, between one target variable and each of many candidate variables."""

import math
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from prmdb.arrays import FloatArray, IntArray, compute_offsets, concat_ints
from prmdb.engines.elimination.incremental import IncrementalEliminator, build_evidence_changes
from prmdb.engines.error_bounds import compute_posterior_error_bound, sum_error_bounds
from prmdb.engines.estimators import sample_to_tolerance
from prmdb.engines.intervals import REPLICATE_COUNT, compute_half_widths
from prmdb.engines.problem import GroundProblem
from prmdb.engines.settings import EngineSettings
from prmdb.errors import RefusedError
from prmdb.planner.planner import run_exact_or_sampled
from prmdb.tuning import get_tuning
from prmdb_sql.option_names import format_option
lazy from prmdb.engines.gibbs.sampler import PosteriorSampler

_BATCH_CELLS, _BYTES_PER_CELL = 2**22, 200


class WorldSampler(Protocol):
    """A source of worlds, of which it has drawn `count`."""

    @property
    def count(self) -> int: ...

    def draw_worlds(self, count: int, /) -> np.ndarray:
        """Return a row of state indices for each of `count` worlds."""


class MutualInformation(NamedTuple):
    bits: FloatArray
    errors: FloatArray
    is_sampled: bool
    log_evidence: float | None = None


def compute_mutual_information(problem: GroundProblem, target: int) -> MutualInformation:
    """Return the mutual information between `target` and each of `problem.targets`, which must include it.

    Raises:
        ZeroProbabilityError: If the evidence is impossible.
        RefusedError: If the joint distributions do not fit in memory, or a recursive model's bounds are too wide.
    """
    network, settings = problem.network, problem.settings
    cell_count = int(network.cardinalities[target] * network.cardinalities[problem.targets].sum())
    if cell_count * _BYTES_PER_CELL > settings.available_bytes:
        message = f"its joint distributions with the answer have {cell_count:,} cells"
        raise RefusedError("explain", message, f"ask about fewer states, or raise {format_option('memory_limit')}")
    result = run_exact_or_sampled(
        problem, partial(_compute_exact, problem, target), partial(_estimate_from_samples, problem, target)
    )
    error_bound = compute_posterior_error_bound(
        sum_error_bounds(problem.grounding, problem.is_relevant), result.log_evidence
    )
    if error_bound > settings.bound_tolerance:
        raise RefusedError(
            "explain", "the bounds of the recursive model are too wide", f"raise {format_option('tolerance')}"
        )
    cell_counts = network.cardinalities[target] * network.cardinalities[problem.targets]
    return result._replace(errors=result.errors + bound_information_error(error_bound, cell_counts))


def bound_information_error(error_bound: float, cell_counts: IntArray | int) -> FloatArray:
    """Return the error in bits of joints with `cell_counts`, if any probability is within `error_bound`."""
    # Mutual information is a sum of three entropies, each of which changes by at most a third of this.
    return 3 * error_bound * (np.log2(cell_counts) + math.log2(math.e / (error_bound or 1)))


def compute_bits(joints: FloatArray, cardinalities: IntArray) -> FloatArray:
    """Compute mutual information from `joints`: weights with a row per target state and a column per candidate
    state.
    """
    joints = joints / joints[:, : cardinalities[0]].sum()
    independent_joints = joints[:, : cardinalities[0]].sum(axis=1, keepdims=True) * joints.sum(axis=0)
    ratios = np.divide(
        joints, independent_joints, out=np.ones_like(joints), where=(joints > 0) & (independent_joints > 0)
    )
    return np.add.reduceat((joints * np.log2(ratios)).sum(axis=0), compute_offsets(cardinalities)[:-1])


def _compute_exact(problem: GroundProblem, target: int, is_required: bool) -> MutualInformation:
    """Evaluate one scenario that observes each state of `target`, and a final one without changes."""
    network, settings, variables = problem.network, problem.settings, problem.targets
    state_count = int(network.cardinalities[target])
    states = np.arange(state_count)
    evidence_changes = build_evidence_changes(states, np.zeros_like(states), np.full(state_count, target), states)
    memory = (
        settings.available_bytes
        if is_required
        else min(settings.available_bytes, get_tuning().max_exact_information_bytes // state_count)
    )
    engine = IncrementalEliminator(network, problem.is_relevant, evidence_changes, state_count + 1, memory)
    marginals, _ = engine.compute_marginals(
        concat_ints(np.repeat(states, len(variables)), state_count),
        concat_ints(np.tile(variables, state_count), target),
        partial(settings.progress, "computing mutual information"),
    )
    joints = (
        marginals.probabilities[:-state_count].reshape(state_count, -1) * marginals.probabilities[-state_count:, None]
    )
    return MutualInformation(
        compute_bits(joints, network.cardinalities[variables]), np.zeros(len(variables)), False, engine.log_evidence
    )


def _estimate_from_samples(problem: GroundProblem, target: int, sampler: PosteriorSampler) -> MutualInformation:
    cardinalities, column = problem.network.cardinalities[problem.targets], np.searchsorted(problem.targets, target)
    return estimate_mutual_information(sampler, cardinalities, int(column), problem.settings)


def estimate_mutual_information(
    sampler: WorldSampler, cardinalities: IntArray, column: int, settings: EngineSettings
) -> MutualInformation:
    """Estimate the mutual information between the variable in `column` of the sampled worlds and each of them.

    A jackknife over replicates removes the plug-in bias, and the error includes it.
    """
    offsets = compute_offsets(cardinalities)
    counts = np.zeros((REPLICATE_COUNT, cardinalities[column], offsets[-1]), np.int32)
    batch_size = max(_BATCH_CELLS // len(cardinalities) // REPLICATE_COUNT, 1) * REPLICATE_COUNT

    def estimate_bits(world_count: int) -> tuple[MutualInformation, float]:
        while sampler.count < world_count:
            settings.progress("computing mutual information", sampler.count / world_count)
            samples = sampler.draw_worlds(min(batch_size, world_count - sampler.count))
            for replicate, replicate_counts in enumerate(counts):
                rows = samples[replicate::REPLICATE_COUNT]
                cells = rows[:, column, None] * offsets[-1] + offsets[:-1] + rows
                replicate_counts += np.bincount(cells.ravel(), minlength=replicate_counts.size).reshape(
                    replicate_counts.shape
                )
        total_counts = counts.sum(axis=0)
        plug_in_bits = compute_bits(total_counts, cardinalities)
        pseudovalues = np.array(
            [
                REPLICATE_COUNT * plug_in_bits
                - (REPLICATE_COUNT - 1) * compute_bits(total_counts - replicate_counts, cardinalities)
                for replicate_counts in counts
            ]
        )
        bits = pseudovalues.mean(axis=0)
        # A pair of states that was never sampled may have a probability of 3 / world_count.
        errors = np.maximum(
            compute_half_widths(pseudovalues - bits) + abs(plug_in_bits - bits),
            3 * math.log2(world_count) / world_count,
        )
        # The bias falls faster than the noise, so a single step does not trust a large shortfall.
        return MutualInformation(bits, errors, True), min((errors.max() / settings.tolerance) ** 2, 7)

    return sample_to_tolerance(estimate_bits)
