"""The settings that every engine takes: tolerances, limits, the seed and the progress callback."""

from collections.abc import Callable
from typing import NamedTuple

from prmdb.budget import DEFAULT_STAGE_SECONDS, check_deadline, get_available_memory, get_stage_seconds
from prmdb.errors import QuestionError, RefusedError
from prmdb.options import DEFAULT_INTERVAL, InferenceOptions
from prmdb_sql.option_names import format_option, quote_option


class EngineSettings(NamedTuple):
    """The settings of an inference run.

    `max_seconds` is the time limit as the user stated it, for error messages. A stage takes its timeout from
    `get_stage_seconds`. `tolerance` applies to sampling, and `bound_tolerance` to recursive models and belief
    propagation. Only the planner reads `method` and `executor`. `prefers_sql` says that the results stay in the
    database, so that elimination should run there unless it is much slower.
    """

    method: str
    tolerance: float
    max_seconds: float
    seed: int
    threads: int | None
    progress: Callable[[str, float], None]
    bound_tolerance: float = 1e-6
    executor: str = "auto"
    # The central posterior mass between the lower and upper limits of a summary.
    interval: float = DEFAULT_INTERVAL
    prefers_sql: bool = False
    # Whether Gibbs chains restart their random streams after the warm-up, whose length varies, and keep their
    # residuals. Runs with one seed then have common random numbers.
    aligns_streams: bool = False

    @property
    def available_bytes(self) -> int:
        """The bytes that the run may still allocate."""
        return get_available_memory()

    def get_stage_seconds(self) -> float:
        """Return the timeout of an iterative stage that starts now."""
        return get_stage_seconds(self.max_seconds)


def resolve_settings(options: InferenceOptions, allow_belief_propagation: bool = False) -> EngineSettings:
    """Return engine settings with the defaults applied.

    Args:
        allow_belief_propagation: Accept `method="bp"`, which only a caller that needs nothing but marginals can do.
    """
    sampling_tolerance, bound_tolerance = (
        (1e-2, 1e-6) if options.tolerance is None else (options.tolerance, options.tolerance)
    )
    if options.method == "bp" and not allow_belief_propagation:
        problem = (
            f"belief propagation serves only query, predict, infer without {format_option('live', True)}, "
            "and the posteriors of a report"
        )
        raise RefusedError(format_option("method", "bp"), problem, f"leave out {quote_option('method')}")
    if options.method not in ("auto", "exact", "laplace") and options.executor == "duckdb":
        problem = f"{format_option('executor', 'duckdb')} is exact, got {format_option('method', options.method)}"
        fix = f"leave out {quote_option('executor')} or {quote_option('method')}"
        raise QuestionError(format_option("executor"), problem, fix)
    max_seconds = options.max_seconds or DEFAULT_STAGE_SECONDS

    def report_progress(stage: str, fraction: float) -> None:
        """Report progress and check the run's deadline, so that every loop that reports progress can time out."""
        options.progress(stage, fraction)
        check_deadline(f"in the stage '{stage}'")

    return EngineSettings(
        options.method,
        sampling_tolerance,
        max_seconds,
        options.seed,
        options.threads,
        report_progress,
        bound_tolerance,
        options.executor,
        options.interval,
    )
