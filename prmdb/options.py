"""The inputs of a command besides the model: its inference options, and the evidence and interventions of its query."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, get_args

from prmdb.errors import DatabaseError, QuestionError, suggest_name
from prmdb_sql.option_names import format_option
lazy from prmdb_sql.memory_limits import parse_memory_limit

# Called with the name of the current stage and the fraction of it that is complete.
ProgressCallback = Callable[[str, float], None]
Method = Literal["auto", "exact", "sample", "bp", "laplace"]
Executor = Literal["auto", "duckdb", "numpy"]

DEFAULT_INTERVAL = 0.95
_MAX_THREADS = 4096


@dataclass(frozen=True, kw_only=True)
class InferenceOptions:
    """The user's options for the method and the resource limits of a run.

    Construction raises `QuestionError` if a value is invalid. Whether a method suits a task is for the planner to say.

    Attributes:
        tolerance: If None, sampling and the bounds of recursive models each use their own default.
        max_seconds: If None, the run has no deadline.
        executor: Where exact inference runs: `auto`, `duckdb` or `numpy`.
    """

    method: str = "auto"
    tolerance: float | None = None
    max_seconds: float | None = None
    memory_limit: str | None = None
    threads: int | None = None
    seed: int = 0
    executor: str = "auto"
    interval: float = DEFAULT_INTERVAL
    progress: ProgressCallback = lambda stage, fraction: None

    def __post_init__(self) -> None:
        _check_choice("method", self.method, get_args(Method))
        _check_choice("executor", self.executor, get_args(Executor))
        if self.tolerance is not None:
            _check_positive_number("tolerance", self.tolerance, example=0.01)
            if self.tolerance >= 1:
                raise _build_value_error("tolerance", "a number below 1", self.tolerance, example=0.01)
        _check_positive_number("interval", self.interval, example=0.9)
        if self.interval >= 1:
            raise _build_value_error("interval", "a number below 1", self.interval, example=0.9)
        if self.max_seconds is not None:
            _check_positive_number("max_seconds", self.max_seconds, example=60)
        if self.memory_limit is not None:
            try:
                parse_memory_limit(self.memory_limit)
            except DatabaseError as error:
                raise QuestionError(error.place, error.problem, error.fix) from None
        if self.threads is not None:
            check_integer("threads", self.threads, example=4)
            if self.threads > _MAX_THREADS:
                raise _build_value_error("threads", f"at most {_MAX_THREADS}", self.threads, example=4)
        check_integer("seed", self.seed, minimum=0, example=0)
        if not callable(self.progress):
            problem = f"expected a function, got {self.progress!r}"
            raise QuestionError("progress", problem, "pass one that takes a stage's name and a fraction")

    def to_dict(self) -> dict[str, Any]:
        """Return the options that the `run` view records, which are all but `progress`."""
        return {field.name: getattr(self, field.name) for field in fields(self) if field.name != "progress"}


class QueryModifiers(NamedTuple):
    """The unparsed evidence, interventions and named instances of a query."""

    given: tuple[str, ...] = ()
    do: tuple[str, ...] = ()
    likelihood: tuple[str, ...] = ()
    forget: tuple[str, ...] = ()
    new: tuple[str, ...] = ()


def check_integer(keyword: str, value: object, *, minimum: int = 1, example: int = 10) -> None:
    """Raise `QuestionError` unless the option `keyword` has an integer `value` of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise _build_value_error(keyword, f"a whole number of at least {minimum}", value, example)


def _check_positive_number(keyword: str, value: object, example: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise _build_value_error(keyword, "a number above 0", value, example)


def _check_choice(keyword: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise QuestionError(format_option(keyword), f"there is no {keyword} {value}", suggest_name(str(value), choices))


def _build_value_error(keyword: str, expected: str, value: object, example: float) -> QuestionError:
    return QuestionError(
        format_option(keyword), f"expected {expected}, got {value!r}", f"use a value such as {example}"
    )
