"""The planner: the choice of an engine for each inference problem. It alone reads `method` and `executor`."""

from collections.abc import Callable, Sequence
from enum import Flag, auto
from typing import Any, NamedTuple

from prmdb.budget import MemoryLimitError, rebalance_database_memory
from prmdb.engines.base import Engine, NotPreferred, Operation, PlanRequest, Unsupported
from prmdb.engines.belief_propagation.engine import BeliefPropagationEngine
from prmdb.engines.continuous.engine import ContinuousEngine
from prmdb.engines.continuous.partition import PartitionEngine
from prmdb.engines.convolution.engine import ConvolutionEngine
from prmdb.engines.elimination.conflicts import ZeroProbabilityError, explain_conflict
from prmdb.engines.elimination.engine import ConstraintCheckEngine, EliminationEngine, GroundEliminationPlan
from prmdb.engines.elimination.selector_engine import SelectorEngine
from prmdb.engines.gibbs.engine import ExactSamplingEngine, GibbsEngine
from prmdb.engines.hierarchical.engine import HierarchicalEngine
from prmdb.engines.map_search.engine import MapSearchEngine
from prmdb.engines.problem import GroundProblem, InferenceProblem
from prmdb.engines.results import GroundResult, InferenceResult
from prmdb.engines.settings import EngineSettings
from prmdb.engines.sql_gaussian.engine import SqlGaussianEngine
from prmdb.errors import PrmdbError, QuestionError, RefusedError
from prmdb.model.spec import ModelSpec
from prmdb.options import InferenceOptions
from prmdb.planner.component_batches import ComponentBatchEngine
from prmdb.planner.executors import assign_executor
from prmdb.planner.problem import TemplateProblem
from prmdb_sql.option_names import format_option, quote_option
lazy from prmdb.engines.continuous.strategies import Strategy
lazy from prmdb.engines.gibbs.sampler import PosteriorSampler
lazy from prmdb.planner.spark import build_spark_option_error, build_spark_plan_error, build_spark_run_error


class Mode(Flag):
    """Where a problem's rows are, and when it is solved."""

    LOCAL = auto()
    LIVE_VIEW = auto()
    SPARK = auto()
    # The tables are in Spark, and may be fetched from it.
    SPARK_OR_FETCHED = auto()


class EngineEntry(NamedTuple):
    """An engine, the values of `method` that allow it, and where it runs. `auto` is chosen for each plan.

    An engine takes either only the problems that have a real-valued variable, if `is_for_reals`, or only the others;
    and only problems in one of its `modes`.
    """

    engine: Engine[Any]
    methods: tuple[str, ...]
    executor: str
    is_for_reals: bool = False
    modes: Mode = Mode.LOCAL


class Rejection(NamedTuple):
    """Why `engine` does not solve a problem. The other fields are those of its `Unsupported` exception."""

    engine: Engine[Any]
    reason: str
    refusal: RefusedError | None = None
    is_preference: bool = False


class ChosenPlan(NamedTuple):
    """The `plan` of the first engine that accepts `problem`, and the `rejections` of the engines tried before it."""

    problem: InferenceProblem
    operation: Operation
    engine: Engine[Any]
    plan: Any
    rejections: tuple[Rejection, ...]


def create_sampler(problem: GroundProblem) -> PosteriorSampler:
    """Return a sampler of the joint posterior of `problem.targets`."""
    return solve_problem(problem, Operation.SAMPLES)


# In order of preference.
ENGINES = (
    EngineEntry(HierarchicalEngine(), ("auto", "exact"), "duckdb", modes=~Mode(0)),
    EngineEntry(ComponentBatchEngine(lambda batch: solve_ground_marginals(batch)), ("auto", "exact"), "auto"),
    EngineEntry(ConvolutionEngine(), ("auto", "exact"), "numpy"),
    EngineEntry(SelectorEngine(), ("auto", "exact"), "numpy"),
    EngineEntry(EliminationEngine(), ("auto", "exact"), "auto", modes=Mode.LOCAL | Mode.SPARK_OR_FETCHED),
    EngineEntry(ExactSamplingEngine(), ("auto", "exact"), "numpy"),
    EngineEntry(ConstraintCheckEngine(), ("auto", "exact", "sample"), "numpy"),
    EngineEntry(GibbsEngine(), ("auto", "sample"), "numpy"),
    EngineEntry(BeliefPropagationEngine(), ("bp",), "numpy"),
    EngineEntry(MapSearchEngine(create_sampler), ("auto", "exact"), "numpy"),
    EngineEntry(
        PartitionEngine(lambda *arguments: choose_plan(*arguments), lambda chosen: run_plan(chosen)),
        ("auto", "exact", "sample", "laplace"),
        "auto",
        is_for_reals=True,
        modes=Mode.LOCAL | Mode.SPARK,
    ),
    EngineEntry(
        SqlGaussianEngine("Gaussian in SQL", use_laplace=False),
        ("auto", "exact"),
        "duckdb",
        is_for_reals=True,
        modes=Mode.LOCAL | Mode.SPARK,
    ),
    EngineEntry(
        SqlGaussianEngine("Laplace approximation in SQL", use_laplace=True),
        ("laplace",),
        "duckdb",
        is_for_reals=True,
        modes=Mode.LOCAL | Mode.SPARK,
    ),
    EngineEntry(ContinuousEngine("sparse Gaussian", "closed_forms"), ("auto", "exact"), "numpy", is_for_reals=True),
    EngineEntry(ContinuousEngine("Hamiltonian Monte Carlo", "sample"), ("sample",), "numpy", is_for_reals=True),
    EngineEntry(ContinuousEngine("Laplace approximation", "laplace"), ("laplace",), "numpy", is_for_reals=True),
)


def choose_plan(problem: InferenceProblem, operation: Operation, rejections: Sequence[Rejection] = ()) -> ChosenPlan:
    """Return the plan of the first of `ENGINES` that `problem.settings` allow and that accepts `problem`.

    Args:
        rejections: Engines that are not tried, because their plan has failed.

    Raises:
        RefusedError: If every engine rejects the problem.
    """
    # A failed SQL plan is diagnosed on the ground network, whatever `executor` is.
    executor, rejections = "auto" if rejections else problem.settings.executor, list(rejections)
    engines = _list_allowed_engines(problem, operation, executor)
    request = _build_request(problem, operation, is_required=len(engines) == 1 or executor == "duckdb")
    for engine in engines:
        if any(rejection.engine is engine for rejection in rejections):
            continue
        if isinstance(problem, TemplateProblem) and rejections and not rejections[0].is_preference:
            problem.grounding_reason = rejections[0].reason
        request = request._replace(has_alternative=any(rejection.is_preference for rejection in rejections))
        try:
            return ChosenPlan(problem, operation, engine, _build_plan(engine, problem, request), tuple(rejections))
        except Unsupported as error:
            rejections.append(Rejection(engine, str(error), error.refusal, isinstance(error, NotPreferred)))
        except MemoryLimitError as error:
            # The traceback would keep the refused plan's arrays alive.
            rejections.append(Rejection(engine, error.problem, error.with_traceback(None)))
            break
    return _choose_fallback_plan(problem, operation, rejections)


def run_plan(chosen: ChosenPlan) -> Any:
    """Execute `chosen`, and return the result that `Operation` lists. If it fails, another engine may take over."""
    problem, operation, engine, plan, rejections = chosen
    try:
        result = engine.run_plan(plan)
    except ZeroProbabilityError:
        raise explain_conflict(problem.grounding, problem.ground().is_relevant) from None
    except Unsupported as error:
        if isinstance(problem, TemplateProblem) and problem.is_remote:
            raise build_spark_run_error(problem.graph, error) from None
        if rejections and isinstance(rejections[-1].refusal, MemoryLimitError):
            raise rejections[-1].refusal from None
        failure = Rejection(engine, str(error))
    except MemoryLimitError as error:
        failure = Rejection(engine, error.problem, error.with_traceback(None))
    else:
        if isinstance(problem, TemplateProblem) and isinstance(result, GroundResult):
            rebalance_database_memory(problem.graph.skeleton.database)
        return result
    del chosen, plan
    return run_plan(
        (_choose_fallback_plan if failure.refusal else choose_plan)(problem, operation, [*rejections, failure])
    )


def solve_problem(problem: InferenceProblem, operation: Operation) -> Any:
    """Choose a plan for `operation` and run it."""
    return run_plan(choose_plan(problem, operation))


def solve_marginals(problem: TemplateProblem) -> InferenceResult:
    """Return the posterior marginals of the targets of `problem`, by any engine."""
    return solve_problem(problem, Operation.MARGINALS)


def solve_ground_marginals(problem: GroundProblem) -> GroundResult:
    """Return the posterior marginals of `problem.targets`."""
    return solve_problem(problem, Operation.MARGINALS)


def run_exact_or_sampled[T](
    problem: GroundProblem, compute_exact: Callable[[bool], T], estimate: Callable[[PosteriorSampler], T]
) -> T:
    """Compute a quantity for which a feature has its own exact algorithm and its own estimator.

    Args:
        compute_exact: Takes `PlanRequest.is_required`, and raises `RefusedError` if it is infeasible.
        estimate: Estimates the quantity from posterior samples.
    """
    if (method := problem.settings.method) != "sample":
        try:
            return compute_exact(method == "exact")
        except RefusedError:
            if method == "exact":
                raise
    return estimate(create_sampler(problem))


def choose_numpy_elimination(problem: GroundProblem) -> GroundEliminationPlan | None:
    """Return the elimination plan for a feature that runs it in NumPy itself, or None if `problem` is to be sampled.

    Raises:
        RefusedError: If the result must be exact, and no plan fits the limits.
    """
    if is_sampling_required(problem.settings) and problem.is_relevant.any():
        return None
    request = PlanRequest(Operation.MARGINALS, require_exact=is_exact_required(problem.settings))
    try:
        return EliminationEngine().build_plan(problem, request)
    except Unsupported as error:
        if request.require_exact and error.refusal:
            raise error.refusal from None
        return None


def can_eliminate_or_sample_in_numpy(settings: EngineSettings) -> bool:
    """Return whether `settings` allow `choose_numpy_elimination`, or else the sampler that it leaves a problem to."""
    return settings.executor != "duckdb" and settings.method in ("auto", "exact", "sample")


def can_eliminate_exactly(settings: EngineSettings) -> bool:
    """Return whether `settings` allow variable elimination, on any executor."""
    return settings.method in ("auto", "exact")


def find_option_against_tabling(settings: EngineSettings, model: ModelSpec) -> str | None:
    """Return the keyword of an option that excludes tabled evaluation of `model`, which is exact and runs in memory."""
    if not can_eliminate_exactly(get_discrete_settings(settings) if model.find_real_attribute() else settings):
        return "method"
    return "executor" if settings.executor == "duckdb" else None


def choose_real_strategy(settings: EngineSettings) -> Strategy:
    """Return the strategy of the engine for reals that `settings` allow, for a feature with its own posteriors."""
    engines = (entry.engine for entry in ENGINES if settings.method in entry.methods)
    return next(engine.strategy for engine in engines if isinstance(engine, ContinuousEngine))


def is_exact_required(settings: EngineSettings) -> bool:
    """Return whether a result that is sampled, bounded or approximate must be refused."""
    return settings.method == "exact"


def is_sampling_required(settings: EngineSettings) -> bool:
    """Return whether a feature must sample even what it could compute exactly."""
    return settings.method == "sample"


def get_discrete_settings(settings: EngineSettings) -> EngineSettings:
    """Return the settings for the discrete part of a model with reals, to which `laplace` does not apply."""
    return settings._replace(method="auto") if settings.method == "laplace" else settings


def require_exact_method(settings: EngineSettings) -> EngineSettings:
    """Return the settings for a step of a feature that is valid only with exact results, or else is to be refused."""
    return settings._replace(method="exact")


def get_follow_up_settings(settings: EngineSettings, result: GroundResult) -> EngineSettings:
    """Return the settings for problems that contain the one of `result`. If that had to be sampled, so have they."""
    return settings._replace(method="sample") if result.is_sampled else settings


def reject_sql_executor(options: InferenceOptions, command: str) -> None:
    """Raise `QuestionError` for executor='duckdb', because `command` runs only in memory."""
    if options.executor == "duckdb":
        problem = f"{command} runs only in NumPy, got {format_option('executor', 'duckdb')}"
        raise QuestionError(format_option("executor"), problem, f"leave out {quote_option('executor')}")


def reject_sampling_method(settings: EngineSettings, problem: str) -> None:
    """Raise `RefusedError` with `problem`, which says why nothing is sampled, if `settings` ask for sampling."""
    if is_sampling_required(settings):
        raise RefusedError(format_option("method", "sample"), problem, f"leave out {quote_option('method')}")


def check_method(settings: EngineSettings, operation: Operation) -> None:
    """Raise `QuestionError` if no engine performs `operation` by `settings.method`."""
    entries = [entry for entry in ENGINES if operation in entry.engine.operations]
    if settings.method not in (methods := dict.fromkeys(method for entry in entries for method in entry.methods)):
        problem = f"{operation.name.lower()} has no method {settings.method}"
        raise QuestionError(format_option("method"), problem, f"use {' or '.join(methods)}")


def _build_request(problem: InferenceProblem, operation: Operation, is_required: bool) -> PlanRequest:
    settings = problem.settings
    return PlanRequest(operation, is_required, is_exact_required(settings), can_spill=settings.executor != "numpy")


def _build_plan(engine: Engine[Any], problem: InferenceProblem, request: PlanRequest) -> Any:
    plan = engine.build_plan(problem, request)
    if isinstance(plan, GroundEliminationPlan):
        return assign_executor(plan, problem.settings.executor, request)
    return plan


def _list_allowed_engines(problem: InferenceProblem, operation: Operation, executor: str) -> list[Engine[Any]]:
    """Return the engines for `operation` that the options and the constraints of `problem` allow."""
    check_method(problem.settings, operation)
    has_reals = isinstance(problem, TemplateProblem) and problem.graph.has_reals
    method, mode = _resolve_method(problem), _get_mode(problem)
    if mode is Mode.SPARK and executor != "auto":
        raise build_spark_option_error(quote_option("executor"))
    # Discrete worlds and MAP states are computed in NumPy under any executor.
    is_any_executor = executor == "auto" or (operation in (Operation.SAMPLES, Operation.MAP) and not has_reals)
    entries = [
        entry
        for entry in ENGINES
        if operation in entry.engine.operations and method in entry.methods and mode in entry.modes
    ]
    if _has_no_solver(entries):
        raise _build_option_error(mode, "method", method)
    entries = [entry for entry in entries if is_any_executor or entry.executor in ("auto", executor)]
    if not _has_no_solver(matching := [entry for entry in entries if entry.is_for_reals == has_reals]):
        return [entry.engine for entry in matching]
    if not entries or (mode is Mode.LOCAL and executor == "duckdb"):
        raise _build_option_error(mode, "executor", executor)
    # These engines reject the problem, and name its real-valued attribute.
    return [entry.engine for entry in entries]


def _has_no_solver(entries: Sequence[EngineEntry]) -> bool:
    """Return whether `entries` have no engine but the partitioning one, which only delegates."""
    return all(isinstance(entry.engine, PartitionEngine) for entry in entries)


def _resolve_method(problem: InferenceProblem) -> str:
    """Return the method for `problem`. `laplace` leaves the queries that read no real to `auto`."""
    method = problem.settings.method
    graph = problem.graph if isinstance(problem, TemplateProblem) else None
    if method != "laplace" or (graph and graph.has_reals):
        return method
    if not (graph and graph.skeleton.model.find_real_attribute()):
        reason = "the Laplace approximation is of real-valued attributes, and the model has none"
        raise QuestionError(format_option("method", method), reason, f"leave out {quote_option('method')}")
    return "auto"


def _get_mode(problem: InferenceProblem) -> Mode:
    if not isinstance(problem, TemplateProblem):
        return Mode.LOCAL
    if problem.is_remote:
        return Mode.SPARK_OR_FETCHED if problem.may_fetch_rows and not problem.graph.has_reals else Mode.SPARK
    return Mode.LIVE_VIEW if problem.is_live else Mode.LOCAL


def _build_option_error(mode: Mode, option: str, value: str) -> PrmdbError:
    """Build the error for the `value` of `option`, which leaves no engine in `mode`."""
    fix, got = f"leave out {quote_option(option)}", f"got {format_option(option, value)}"
    if mode is Mode.LIVE_VIEW:
        reason = "live views support only exact inference" if option == "method" else "live views run in DuckDB"
        return RefusedError(format_option("live"), f"{reason}, {got}", f"{fix} or {format_option('live', True)}")
    if mode is Mode.LOCAL:
        return RefusedError(format_option(option), f"sampling of real-valued attributes runs only in NumPy, {got}", fix)
    return build_spark_option_error(format_option(option))


def _choose_fallback_plan(
    problem: InferenceProblem, operation: Operation, rejections: Sequence[Rejection]
) -> ChosenPlan:
    """After the last of `rejections`, retry the engine that was only not preferred. Otherwise raise the refusal.

    That engine's plan runs in SQL. It is retried if the last engine ran out of memory, since SQL spills to disk, or
    found itself slower still. In the second case the last engine must accept the problem if there is no SQL plan.
    """
    last = rejections[-1]
    shortage = last.refusal if isinstance(last.refusal, MemoryLimitError) else None
    engine = next((rejection.engine for rejection in rejections[:-1] if rejection.is_preference), None)
    if isinstance(problem, TemplateProblem) and engine and (shortage or last.is_preference):
        final_rejections = tuple(rejection for rejection in rejections if not rejection.is_preference)
        problem.release_grounding()
        try:
            plan = _build_plan(engine, problem, _build_request(problem, operation, is_required=True))
        except (Unsupported, MemoryLimitError) as error:
            failure = Rejection(engine, error.problem if isinstance(error, MemoryLimitError) else str(error))
        else:
            return ChosenPlan(problem, operation, engine, plan, final_rejections)
        if not shortage:
            return choose_plan(problem, operation, [*final_rejections, failure])
        if problem.graph.has_reals:
            reason = f"{shortage.problem}; and it has no plan in the database, because {failure.reason}"
            raise MemoryLimitError(shortage.place, reason, shortage.fix)
    if isinstance(problem, TemplateProblem) and problem.is_remote:
        reasons = (rejection.reason for rejection in rejections if not isinstance(rejection.engine, PartitionEngine))
        raise build_spark_plan_error("; ".join(reasons))
    if (refusal := last.refusal) and problem.settings.executor == "duckdb":
        raise type(refusal)(refusal.place, refusal.problem, f"leave out {quote_option('executor')}; {refusal.fix}")
    raise refusal or _build_sql_refusal(problem, last.reason)


def _build_sql_refusal(problem: InferenceProblem, reason: str) -> RefusedError:
    """Build the error for a problem that must run in the database, and has no SQL plan because of `reason`."""
    assert isinstance(problem, TemplateProblem)
    problem.check_data()
    if problem.is_live:
        reason = f"the model has no hierarchical plan: {reason}"
        return RefusedError(
            format_option("live"),
            reason,
            f"leave out {format_option('live', True)}, and run infer again when the data changes",
        )
    location = "the plan in the database" if problem.graph.has_reals else "the hierarchical plan"
    return RefusedError(location, reason, f"leave out {quote_option('executor')}")
