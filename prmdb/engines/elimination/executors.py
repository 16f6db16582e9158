"""The two executors of an elimination order, behind one interface."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from prmdb.arrays import FloatArray, IntArray, concat_ints
from prmdb.budget import rebalance_database_memory
from prmdb.engines.elimination import numpy_executor
from prmdb.engines.elimination.conflicts import ZeroProbabilityError
from prmdb.engines.elimination.linear_passes import LinearPasses, is_wide_step
from prmdb.engines.elimination.merged_buckets import merge_identical_buckets
from prmdb.engines.elimination.numpy_executor import ForwardPass
from prmdb.engines.elimination.ordering import EliminationOrder
from prmdb.engines.elimination.plan import EliminationPlan, build_elimination_plan
from prmdb.engines.elimination.sql.layout import MAX_SQL_STEP_CELLS, STEP_LOAD_BYTES
from prmdb.engines.elimination.sql.passes import SqlPasses
from prmdb.ground.factor_graph import FactorGraph
from prmdb.options import ProgressCallback
from prmdb_sql.database import Database


class Posterior(NamedTuple):
    """The log probability of the evidence, and the marginals or the expected counts given it."""

    log_evidence: float
    values: FloatArray


class EliminationExecutor(Protocol):
    """Runs the steps of `plan`, which eliminates every variable."""

    plan: EliminationPlan

    def compute_marginals(self, progress: ProgressCallback) -> Posterior:
        """Return the marginals by variable id. Raise `ZeroProbabilityError` if the evidence is impossible."""

    def compute_expected_counts(self, tables: FloatArray) -> Posterior:
        """Return the expected count of each cell of `tables`, which replace those of the factor graph."""


def _build_zero_error(plan: EliminationPlan, zero_mass_variables: IntArray) -> ZeroProbabilityError:
    graph = plan.residual
    is_factor = graph.offsets < len(graph.tables)
    zero_factor_owners = graph.owners[is_factor][graph.tables[graph.offsets[is_factor]] == -np.inf]
    return ZeroProbabilityError(concat_ints(graph.sources[zero_mass_variables], zero_factor_owners))


def _bind_stage(progress: ProgressCallback, stage: str) -> Callable[[float], None]:
    return lambda fraction: progress(stage, fraction)


class NumpyExecutor:
    """Eliminates in memory, in steps that fit the CPU cache."""

    def __init__(self, order: EliminationOrder, factor_graph: FactorGraph) -> None:
        self.plan = build_elimination_plan(order, factor_graph)

    def run_forward_pass(self, progress: ProgressCallback) -> ForwardPass:
        """Compute the messages. Raise `ZeroProbabilityError` if the evidence is impossible."""
        plan = self.plan
        forward_pass = numpy_executor.run_forward_pass(plan, plan.residual.tables, _bind_stage(progress, "eliminating"))
        if numpy_executor.compute_log_evidence(plan, forward_pass) == -np.inf:
            raise _build_zero_error(plan, forward_pass.zero_mass_variables)
        return forward_pass

    def compute_marginals(self, progress: ProgressCallback) -> Posterior:
        if any(map(is_wide_step, self.plan.steps)) and (posterior := self._contract_marginals(progress)):
            return posterior
        plan, forward_pass = self.plan, self.run_forward_pass(progress)
        marginals = numpy_executor.run_backward_pass(
            plan, forward_pass, plan.residual.cardinalities, _bind_stage(progress, "finding marginals")
        )
        return Posterior(numpy_executor.compute_log_evidence(plan, forward_pass), marginals)

    def compute_expected_counts(self, tables: FloatArray) -> Posterior:
        forward_pass = numpy_executor.run_forward_pass(plan := self._merged_plan, tables)
        counts = numpy_executor.compute_expected_counts(plan, forward_pass)
        return Posterior(numpy_executor.compute_log_evidence(plan, forward_pass), counts[: len(tables)])

    def _contract_marginals(self, progress: ProgressCallback) -> Posterior | None:
        """Return the marginals by `LinearPasses`, or None if the evidence is impossible or a gradient overflows."""
        passes = LinearPasses(self.plan)
        if (log_evidence := passes.run_forward_pass(_bind_stage(progress, "eliminating"))) == -np.inf:
            return None
        marginals = passes.run_backward_pass(_bind_stage(progress, "finding marginals"))
        return None if marginals is None else Posterior(log_evidence, marginals)

    @cached_property
    def _merged_plan(self) -> EliminationPlan:
        return merge_identical_buckets(self.plan)


class SqlExecutor:
    """Eliminates in `database`, whose temporary tables spill to disk."""

    def __init__(self, order: EliminationOrder, factor_graph: FactorGraph, database: Database) -> None:
        self.plan, self._database = build_elimination_plan(order, factor_graph, MAX_SQL_STEP_CELLS), database
        rebalance_database_memory(database, STEP_LOAD_BYTES)

    def compute_marginals(self, progress: ProgressCallback) -> Posterior:
        with self._database.temp_table_scope():
            passes = SqlPasses(self._database, self.plan, self.plan.residual.tables)
            log_evidence, zero_mass_variables = passes.run_forward_pass(_bind_stage(progress, "eliminating"))
            if log_evidence == -np.inf:
                raise _build_zero_error(self.plan, zero_mass_variables)
            cardinalities = self.plan.residual.cardinalities
            marginals = passes.compute_marginals(cardinalities, _bind_stage(progress, "finding marginals"))
        return Posterior(log_evidence, marginals)

    def compute_expected_counts(self, tables: FloatArray) -> Posterior:
        with self._database.temp_table_scope():
            passes = SqlPasses(self._database, self.plan, tables)
            log_evidence, _ = passes.run_forward_pass(lambda fraction: None)
            return Posterior(log_evidence, passes.compute_expected_counts(lambda fraction: None))
