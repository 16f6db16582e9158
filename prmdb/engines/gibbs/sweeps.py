"""The Python interface of the Gibbs kernel."""

import numpy as np

from prmdb.arrays import FloatArray, IntArray
from prmdb.engines.gibbs.kernel import run_ancestral_passes, run_chain
from prmdb.engines.gibbs.program import (
    CpdArrays,
    FactorIndexer,
    SweepArrays,
    WorldSamples,
)
from prmdb.engines.gibbs.workspace import ChainWorkspace, SweepOutputs
from prmdb.engines.jit.random_numbers import get_random_source
from prmdb.engines.jit.structs import Struct


class SweepRunner:
    """Runs the kernel on `arrays`. Each method updates `state` in place, and several threads may call them at once."""

    def __init__(self, arrays: SweepArrays) -> None:
        self.arrays = arrays
        self._struct, self._derived = Struct(arrays, is_read_only=True), Struct(arrays.derived, is_read_only=True)
        has_markov_chains = len(arrays.markov_chains.variables) > 0
        has_effects = arrays.effects.first_block < len(arrays.blocks.buckets) - 1
        self._optional_moves = (
            Struct(arrays.markov_chains, is_read_only=True) if has_markov_chains else None,
            Struct(arrays.effects, is_read_only=True) if has_effects else None,
        )

    def run_sweeps(
        self, state: IntArray, sweeps: int, is_start: bool, totals: FloatArray, rng: np.random.Generator
    ) -> int:
        """Run `sweeps` sweeps, adding to `totals`. Return the number accepted, or -1 if no world is possible."""
        return self._run_chain(state, SweepOutputs(totals), sweeps, is_start, 1, sweeps, rng)

    def count_cells(
        self, state: IntArray, sweeps: int, families: FactorIndexer, counts: FloatArray, rng: np.random.Generator
    ) -> int:
        """Increment `counts` at the CPT cell of each of `families` after each accepted sweep.

        Returns:
            The number of accepted sweeps, or -1 if no world is possible.
        """
        outputs = SweepOutputs(families=families, cell_counts=counts)
        return self._run_chain(state, outputs, sweeps, False, 1, sweeps, rng)

    def record_worlds(
        self,
        state: IntArray,
        thinning_interval: int,
        attempt_count: int,
        variables: IntArray,
        samples: WorldSamples,
        rows: IntArray,
        rng: np.random.Generator,
    ) -> int:
        """Record a world in `rows` of `samples` every `thinning_interval` sweeps, if it has the required evidence.

        Returns:
            The number of rows filled, or -1 if no world is possible.
        """
        outputs, sweeps = (
            SweepOutputs(variables=np.ascontiguousarray(variables), rows=rows, samples=samples),
            attempt_count * thinning_interval,
        )
        return self._run_chain(state, outputs, sweeps, False, thinning_interval, len(rows), rng)

    def draw_from_prior(
        self, rules: CpdArrays, rule_indices: IntArray, state: IntArray, totals: FloatArray, rng: np.random.Generator
    ) -> None:
        """Sample the variable of each of `rule_indices` from its parents, in order, to start a chain."""
        workspace = self._create_workspace(rules, rule_indices, state, rng)
        run_chain(
            self._struct,
            *self._optional_moves,
            Struct(rules, is_read_only=True),
            workspace,
            Struct(SweepOutputs(totals)),
            0,
            False,
            1,
            0,
        )

    def record_draws(
        self, state: IntArray, variables: IntArray, samples: WorldSamples, rows: IntArray, rng: np.random.Generator
    ) -> None:
        """Fill `rows` of `samples` by ancestral sampling alone. The arrays must have their totals disabled."""
        workspace = self._create_workspace(self.arrays.derived, self.arrays.all_derived, state, rng)
        outputs = SweepOutputs(variables=np.ascontiguousarray(variables), rows=rows, samples=samples)
        run_ancestral_passes(self._struct, workspace, Struct(outputs))

    def _run_chain(
        self,
        state: IntArray,
        outputs: SweepOutputs,
        sweeps: int,
        is_start: bool,
        thinning_interval: int,
        max_world_count: int,
        rng: np.random.Generator,
    ) -> int:
        workspace = self._create_workspace(self.arrays.derived, self.arrays.all_derived, state, rng)
        return run_chain(
            self._struct,
            *self._optional_moves,
            self._derived,
            workspace,
            Struct(outputs),
            sweeps,
            is_start,
            thinning_interval,
            max_world_count,
        )

    def _create_workspace(
        self, rules: CpdArrays, rule_indices: IntArray, state: IntArray, rng: np.random.Generator
    ) -> Struct:
        workspace = ChainWorkspace(
            state,
            get_random_source(rng),
            rule_indices,
            rule_counts=np.empty(rules.first_counts[-1], np.int64),
            ancestral_counts=np.empty(self.arrays.ancestral_variables.first_counts[-1], np.int64),
            scratch=np.empty(self.arrays.scratch_size),
            saved=np.empty_like(state),
            proposed=np.empty_like(state),
        )
        return Struct(workspace)
