"""The message schedule: inward from pendant trees, damped sweeps over the loopy core to convergence, then outward."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, FloatArray, IntArray, concat_ints, split_batches
from prmdb.engines.belief_propagation.graph import build_message_graph, build_pairwise_factors, peel_trees
from prmdb.engines.belief_propagation.kernel import MessageArrays, MessageWorkspace, update_variables
from prmdb.engines.elimination.conflicts import ZeroProbabilityError, is_unsatisfiable
from prmdb.engines.elimination.zeros import find_zeros
from prmdb.engines.jit.structs import Struct
from prmdb.errors import RefusedError
from prmdb.ground.factor_graph import FactorGraph
from prmdb_sql.option_names import format_option

MAX_SWEEPS = 1_000
# Damping slows convergence, so it increases only after this many sweeps that fail to halve the largest change.
_DAMPINGS, _MAX_STALLED_SWEEPS = (0.1, 0.5, 0.75, 0.9), 20
# Cells for about a tenth of a second, so that Ctrl-C and the time limit are seen soon.
_CELLS_PER_CALL = 10_000_000


class ConvergenceError(Exception):
    """The sweep limit or the timeout was reached while messages still changed, by `change` at `variable`."""

    def __init__(self, sweeps: int, variable: int, change: float) -> None:
        super().__init__()
        self.sweeps, self.variable, self.change = sweeps, variable, change


class PropagationResult(NamedTuple):
    """The concatenated marginals of all variables, and the number of `sweeps`, which is 0 without cycles."""

    probabilities: FloatArray
    sweeps: int


def _check_memory(factor_graph: FactorGraph, memory_limit: int) -> None:
    cardinalities, variables = factor_graph.cardinalities, factor_graph.variables
    required_bytes = 8 * (
        2 * cardinalities[variables].sum()
        + 16 * len(variables)
        + 4 * cardinalities.sum()
        + 2 * len(factor_graph.tables)
    )
    if required_bytes > memory_limit:
        problem = (
            f"its messages need about {required_bytes / 1e6:,.0f} MB of memory, and the limit is "
            f"{memory_limit / 1e6:,.0f} MB"
        )
        raise RefusedError("belief propagation", problem, f"raise {format_option('memory_limit')}")


class BeliefPropagation:
    """Sum-product belief propagation on one factor graph."""

    def __init__(self, factor_graph: FactorGraph, memory_limit: int, progress: Callable[[float], None]) -> None:
        self.factor_graph, self.progress = factor_graph, progress
        _check_memory(factor_graph, memory_limit)
        self.graph = graph = build_message_graph(factor_graph)
        self.leaves_first, self.is_loopy = peel_trees(graph)
        cardinalities, sizes = factor_graph.cardinalities, np.diff(graph.message_offsets)
        self.core = np.flatnonzero(np.bincount(graph.variables[self.is_loopy], minlength=len(cardinalities)))

        self.pairs = build_pairwise_factors(graph, self.is_loopy)
        uniform = np.repeat((self.pairs.cardinalities > 0) / sizes, sizes)
        beliefs, logs = np.zeros((2, graph.state_offsets[-1]))
        self.messages = MessageArrays(uniform, uniform.copy(), beliefs, logs, np.zeros(len(cardinalities)))
        states = np.zeros(np.diff(graph.first_members).max(initial=0), np.int64)
        self.scratch = MessageWorkspace._make([*np.zeros((5, cardinalities.max(initial=0))), states])
        self._structs = (
            Struct(graph, is_read_only=True),
            Struct(self.pairs),
            Struct(self.messages),
            Struct(self.scratch),
        )

        axes = np.log(sizes) * (graph.solves[graph.factors] != graph.variables)
        cells = np.exp(np.bincount(graph.factors, axes, len(graph.offsets)))
        self.costs = np.bincount(graph.variables, cells[graph.factors], len(cardinalities))

    def compute_beliefs(self, tolerance: float, max_seconds: float) -> PropagationResult:
        """Pass messages until no change exceeds `tolerance`.

        Raises:
            ZeroProbabilityError: If the evidence is impossible.
            ConvergenceError: If `MAX_SWEEPS` or `max_seconds` is reached first.
        """
        deadline, sweeps = time.monotonic() + max_seconds, 0
        all_edges, uniform_priors = np.ones_like(self.is_loopy), np.zeros_like(self.messages.log_beliefs)
        self._check_possible()
        self._pass_messages(self.leaves_first, all_edges, uniform_priors)
        if len(self.core):
            self._pass_messages(self.core, ~self.is_loopy, uniform_priors)
            sweeps = self._sweep_until_converged(self.messages.log_beliefs.copy(), tolerance, deadline)
        self._pass_messages(concat_ints(self.core, self.leaves_first[::-1]), all_edges, uniform_priors)
        return PropagationResult(self.messages.beliefs, sweeps)

    def _check_possible(self) -> None:
        """Check for the zero probabilities that messages cannot detect: in constant factors, and around cycles."""
        graph = self.graph
        is_constant = np.diff(graph.first_members) == 0
        if (graph.tables[graph.offsets[is_constant]] == -np.inf).any():
            raise ZeroProbabilityError
        if (self.is_loopy & (self.pairs.cardinalities == 0)).any():
            has_zero = find_zeros(self.factor_graph).has_zero
            if has_zero[graph.factors[self.is_loopy]].any() and is_unsatisfiable(
                self.factor_graph.select_factors(has_zero)
            ):
                raise ZeroProbabilityError

    def _pass_messages(self, order: IntArray, is_used: BoolArray, log_priors: FloatArray, damping: float = 0.0) -> None:
        for first, last in split_batches(self.costs[order], _CELLS_PER_CALL):
            impossible_variable = update_variables(*self._structs, order[first:last], is_used, log_priors, damping)
            if impossible_variable >= 0:
                raise ZeroProbabilityError(self.factor_graph.sources[[impossible_variable]])

    def _sweep_until_converged(self, tree_log_messages: FloatArray, tolerance: float, deadline: float) -> int:
        """Sweep the loopy core until it converges, and return the number of sweeps."""
        dampings, reference_change, reference_sweep = iter(_DAMPINGS), np.inf, 0
        damping = next(dampings)
        for sweep in range(1, MAX_SWEEPS + 1):
            self._pass_messages(self.core, self.is_loopy, tree_log_messages, damping if sweep > 1 else 0.0)
            changes = self.messages.changes[self.core]
            if (change := float(changes.max())) <= tolerance:
                return sweep
            if time.monotonic() > deadline:
                break
            if change < reference_change / 2:
                reference_change, reference_sweep = change, sweep
            elif sweep - reference_sweep >= _MAX_STALLED_SWEEPS / (1 - damping):
                damping, reference_change, reference_sweep = next(dampings, damping), change, sweep
            self.progress(max(sweep / MAX_SWEEPS, np.log(reference_change) / np.log(tolerance)))
        raise ConvergenceError(sweep, int(self.factor_graph.sources[self.core[changes.argmax()]]), change)
