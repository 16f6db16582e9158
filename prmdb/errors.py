"""Exception classes, and helpers that collect and format errors.

Each exception has a `place` (the source location), a `problem` and a `fix`.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
lazy from difflib import get_close_matches

from prmdb_sql.errors import DatabaseError as DatabaseError
from prmdb_sql.errors import PrmdbError as PrmdbError
from prmdb_sql.errors import StatementError as StatementError

# Precedes the problem, and the fix, in the message of an `error()` call in generated SQL.
SQL_ERROR_SEPARATOR = "␞"


class ModelError(PrmdbError):
    """The model file is invalid."""


class DataError(PrmdbError):
    """The tables cannot be read, or are inconsistent with the model."""


class QuestionError(PrmdbError):
    """A query, an option or a piece of evidence is invalid."""


class ImpossibleEvidenceError(PrmdbError):
    """The observations have probability zero under the model."""


class RefusedError(PrmdbError):
    """The requested method cannot answer the query within its limits."""


class ToleranceError(PrmdbError):
    """Sampling, bounds or belief propagation did not reach the tolerance in the time allowed."""


class StaleError(PrmdbError):
    """The stored results were computed from a different version of the model, or from different data."""


class SeveralErrors(PrmdbError):
    """Two or more independent errors, which are listed in `errors`."""

    def __init__(self, errors: Sequence[PrmdbError]) -> None:
        super().__init__("", f"{len(errors)} problems\n" + "\n".join(map(str, errors)))
        self.errors = tuple(errors)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Support pickling, so that a worker process can return the exception."""
        return type(self), (self.errors,)


class ErrorCollector:
    """Collects independent errors, so that one run reports all of them."""

    def __init__(self) -> None:
        self.errors: list[PrmdbError] = []
        self._messages: set[str] = set()

    def add_error(self, error: PrmdbError) -> None:
        """Record `error`, flattening a `SeveralErrors` and skipping messages that are already recorded."""
        for single_error in error.errors if isinstance(error, SeveralErrors) else [error]:
            if str(single_error) not in self._messages:
                self._messages.add(str(single_error))
                self.errors.append(single_error)

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Record and suppress a model, data, query or evidence error that the block raises."""
        try:
            yield
        except (ModelError, DataError, QuestionError, ImpossibleEvidenceError, SeveralErrors) as error:
            self.add_error(error)

    def raise_if_any(self) -> None:
        if self.errors:
            raise self.combine_errors()

    def combine_errors(self) -> PrmdbError:
        """Return the only recorded error, or a `SeveralErrors` of all of them."""
        return self.errors[0] if len(self.errors) == 1 else SeveralErrors(self.errors)


@contextmanager
def translate_sql_errors(location: str, fix: str, error_type: type[PrmdbError] = ModelError) -> Iterator[None]:
    """Convert a `StatementError` in the block to `error_type`, at the `location` of the user's part of the statement.

    If generated SQL raised the error with `SQL_ERROR_SEPARATOR`, its embedded fix replaces `fix`.
    """
    try:
        yield
    except StatementError as error:
        _, *message_parts = error.problem.split(SQL_ERROR_SEPARATOR)
        raise (
            error_type(location, *message_parts)
            if len(message_parts) == 2
            else error_type(location, error.problem, fix)
        ) from None


def format_list(items: Iterable[object], max_items: int = 12) -> str:
    """Join the first `max_items` items with commas, and append the total count if any is omitted."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:max_items]) + (f", … ({len(texts):,} in all)" if len(texts) > max_items else "")


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return the `fix` text for the unknown `name`: the closest of `valid_names`, or else a list of them."""

    names_by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    if matches := get_close_matches(name.lower(), names_by_lowercase, n=1):
        return f"did you mean {names_by_lowercase[matches[0]]}?"
    return (
        f"use one of {format_list(names_by_lowercase.values())}"
        if names_by_lowercase
        else "there is none to choose from: declare it first"
    )
