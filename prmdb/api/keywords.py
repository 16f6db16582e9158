"""The keywords that API calls share, and the parsers that convert their values to the arguments of commands."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol, TypedDict

import numpy as np
import pandas as pd

from prmdb.errors import QuestionError, suggest_name
from prmdb.model.spec import format_state
from prmdb.options import Executor, InferenceOptions, Method, ProgressCallback, QueryModifiers

Strings = str | Iterable[str]


class ArrowTable(Protocol):
    """A table with the Arrow stream interface, such as a Polars frame."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


Scenarios = str | Path | pd.DataFrame | ArrowTable

# The keywords that apply only to commands that compute marginals.
MARGINAL_KEYWORDS = ("tolerance", "interval")


class Limits(TypedDict, total=False):
    """The keywords that every method takes. None selects the default.

    memory_limit: the memory that the whole call may add to the process, as in "2GB". Work that cannot spill is refused.
    threads: the maximum number of threads.
    progress: called periodically with the name of the current stage and the fraction of it that is complete.
    """

    memory_limit: str | None
    threads: int | None
    progress: ProgressCallback | None


class Question(Limits, total=False):
    """The keywords of every method that answers a question. The first five take one string or several.

    given: boolean expressions to condition on, in addition to the stored observations.
    do: interventions, as in "Lawn[1].sprinkler = true".
    likelihood: soft evidence, as in "Lawn[1].wet = true: 0.8, false: 0.2".
    forget: observed attributes to treat as unobserved.
    new: generic instances to name, as in "pc=Computer".
    method: "auto", the default, is exact wherever that fits, bounds recursive models, and samples the rest. "bp",
        belief propagation, has no known error.
    tolerance: the largest error to accept; by default 0.01 when sampling, and 1e-6 for bounds.
    interval: the central posterior mass between `lower` and `upper`; 0.95 by default.
    max_seconds: the time limit of the whole call. By default there is none, and each iterative stage has 600 seconds.
    seed: 0 by default, so that the same call gives the same answer.
    executor: where exact inference runs: "duckdb", "numpy", or by default "auto", which goes by time and memory.
    """

    given: Strings | None
    do: Strings | None
    likelihood: Strings | None
    forget: Strings | None
    new: Strings | None
    method: Method | None
    tolerance: float | None
    interval: float | None
    max_seconds: float | None
    seed: int | None
    executor: Executor | None


def parse_keywords(
    keywords: Mapping[str, Any], keyword_type: type, excluded: tuple[str, ...] = ()
) -> tuple[QueryModifiers, InferenceOptions]:
    """Split `keywords` into modifiers and options. Each must be a key of `keyword_type` that is not `excluded`."""
    valid_keywords = [keyword for keyword in keyword_type.__annotations__ if keyword not in excluded]
    for keyword in keywords:
        if keyword not in valid_keywords:
            raise QuestionError(keyword, "there is no such option here", suggest_name(keyword, valid_keywords))
    values = {
        keyword: value.item() if isinstance(value, np.generic) else value
        for keyword, value in keywords.items()
        if value is not None
    }
    modifiers = QueryModifiers(*(parse_strings(keyword, values.pop(keyword, ())) for keyword in QueryModifiers._fields))
    return modifiers, InferenceOptions(**values)


def parse_strings(keyword: str, *values: object) -> tuple[str, ...]:
    """Flatten `values`, each of which is a string, an iterable of strings or None."""
    strings: list[str] = []
    for value in values:
        if value is None:
            continue
        items = value if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) else [value]
        for item in items:
            if not isinstance(item, str):
                fix = 'write each expression as a string, as in "Registration[4].grade = A"'
                raise QuestionError(keyword, f"{item!r} is not a text", fix)
            strings.append(item)
    return tuple(strings)


def parse_states(value: Any) -> tuple[str, ...]:
    """Return the label of each state in `value`, which is a state, an iterable of states or None."""
    states = () if value is None else value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return tuple(format_state(state.item() if isinstance(state, np.generic) else state) for state in states)


def parse_string(keyword: str, value: object) -> str:
    if not isinstance(value, str):
        raise QuestionError(keyword, f"{value!r} is not a text", "write it in quotes")
    return value


def parse_optional_string(keyword: str, value: object) -> str | None:
    return None if value is None else parse_string(keyword, value)


def parse_path(keyword: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise QuestionError(keyword, f"a value of type {type(value).__name__} is not a path", "pass a str or a Path")
    return Path(value).expanduser()


def parse_results_path(keyword: str, value: object) -> str | Path | None:
    """Like `parse_optional_path`, but keep a text as it is, since a final separator says that it is a directory."""
    return value if isinstance(value, str) else parse_optional_path(keyword, value)


def parse_optional_path(keyword: str, value: object) -> Path | None:
    return None if value is None else parse_path(keyword, value)
