"""Leave-one-out predictives by ordinary inference: each run retracts at most one observation of each component."""

import time

import numpy as np
from sqlglot import exp

from prmdb.arrays import IntArray
from prmdb.engines.results import InferenceResult, NumericSummary, SparseMarginals
from prmdb.engines.settings import EngineSettings
from prmdb.errors import ToleranceError
from prmdb.ir.graph import QueryTarget
from prmdb.ir.templates import DeterministicCpd, FactorTemplate, ParentRef
from prmdb.planner.planner import solve_marginals
from prmdb.planner.problem import TemplateProblem
from prmdb.prediction.observed_rows import ObservedRows
from prmdb.prediction.surprises import SurpriseTable
from prmdb.skeleton.rows import make_symbol
from prmdb_sql import build
from prmdb_sql.option_names import format_option, quote_option


def record_separate_runs(rows: ObservedRows, table: SurpriseTable, settings: EngineSettings) -> None:
    """Record in `table` all pending observations, or raise `ToleranceError` once they cannot finish in time."""
    batches, start_time, timeout = (
        rows.split_independent(table.get_pending()),
        time.monotonic(),
        settings.get_stage_seconds(),
    )
    for index, batch in enumerate(batches):
        settings.progress("forgetting", index / len(batches))
        # The first runs also compile the sampler, so a short time is not extrapolated.
        if (elapsed := time.monotonic() - start_time) > timeout / 10 and elapsed * len(batches) > timeout * index > 0:
            problem = (
                f"{len(table.get_pending()):,} of the {rows.count:,} observations cannot share one run, and their "
                f"{len(batches) - index:,} runs would take more than {settings.max_seconds:g} seconds"
            )
            fix = f"select fewer rows with {quote_option('where')}, or raise {format_option('max_seconds')}"
            raise ToleranceError("anomalies", problem, fix)
        with rows.row_table.database.temp_table_scope():
            _record_batch(rows, table, batch, settings._replace(seed=settings.seed + index))


def _record_batch(rows: ObservedRows, table: SurpriseTable, batch: IntArray, settings: EngineSettings) -> None:
    target, is_real = rows.select_target(batch), rows.graph.targets[0].template.is_real
    tail_targets = [_build_tail_target(rows, target, operator) for operator in (exp.LTE, exp.GTE) if is_real]
    graph = rows.build_retracted_graph(target, *tail_targets)
    # A two-sided p-value is twice a tail.
    settings = settings._replace(tolerance=settings.tolerance / 2) if is_real else settings
    result = solve_marginals(TemplateProblem(graph, settings, is_checked=True))
    _, marginals = result.get_marginals(graph.targets[0], None)
    if isinstance(marginals, NumericSummary):
        tails, errors = np.stack([_read_tail(result, tail, len(batch)) for tail in graph.targets[1:]], axis=1)
        table.record_tails(batch, marginals.means, tails, errors, result.method)
    else:
        table.record_marginals(batch, marginals, result.method)


def _build_tail_target(rows: ObservedRows, target: QueryTarget, operator: type[exp.Binary]) -> QueryTarget:
    """Return the target that compares the variables of `target` with their observed values by `operator`."""
    template = FactorTemplate(f"a tail of {rows.template}", rows.template.relation, rows.template.location)
    template.row_filter = target.row_filter
    comparison = build.binary(operator, make_symbol(ParentRef((), rows.template)), rows.observed_value)
    template.set_cpd(DeterministicCpd((comparison,)), target.row_filter)
    return target._replace(template=template.freeze())


def _read_tail(result: InferenceResult, target: QueryTarget, row_count: int) -> np.ndarray:
    """Return the probability that each instance of the boolean `target` is true, and its error."""
    _, marginals = result.get_marginals(target, None)
    assert isinstance(marginals, SparseMarginals)
    is_true = np.array([value is True for value in marginals.states.values])[marginals.state_indices]
    errors = np.zeros(row_count)
    np.fmax.at(errors, marginals.instance_indices, marginals.errors)
    return np.array([np.bincount(marginals.instance_indices, marginals.probabilities * is_true, row_count), errors])
