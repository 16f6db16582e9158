"""The decorator that applies `max_seconds` and `memory_limit` to a whole API call, and reports its source notes."""

from collections.abc import Callable
from functools import wraps

import pandas as pd

from prmdb.api.keywords import Question, parse_keywords
from prmdb.budget import limit_run
from prmdb.source.notes import collect_source_notes


def enforce_limits[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    @wraps(function)
    def call_within_limits(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        _, options = parse_keywords({name: keywords.get(name) for name in ("max_seconds", "memory_limit")}, Question)
        with limit_run(options.max_seconds, options.memory_limit), collect_source_notes() as notes:
            result = function(*arguments, **keywords)
        if notes and isinstance(result, pd.DataFrame):
            result.attrs["notes"] = [*notes, *result.attrs.get("notes", ())]
        return result

    return call_within_limits
