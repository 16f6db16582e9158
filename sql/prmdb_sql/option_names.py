"""Option names in errors and notes: a keyword in Python, and a flag on the command line.

The library identifies an option by its keyword, and formats it while it builds a message. No finished message is
rewritten, so a user's expression or path that looks like a flag is left intact. Call these functions when the message
is needed, never at import time.
"""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_uses_flags = ContextVar("uses_flags", default=False)


@contextmanager
def use_flag_names() -> Iterator[None]:
    """Format options as command-line flags inside the block."""
    with _uses_flags.set(True):
        yield


def format_option(keyword: str, value: object = None) -> str:
    """Return the option `keyword` as the user would write it, with `value` unless that is None.

    In Python that is `max_seconds`, `method='bp'` or `live=True`. On the command line it is `--max-seconds`,
    `--method bp` or `--live`.
    """
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not _uses_flags.get():
        return keyword if value is None else f"{keyword}={value!r}"
    flag = "--" + keyword.rstrip("_").replace("_", "-")
    return flag if value is None or value is True else f"{flag} {value}"


def format_example(keyword: str, value: str, *, key: str | None = None) -> str:
    """Like `format_option`, but quoted for pasting into a shell. With `key`, the option maps `key` to `value`."""
    if not _uses_flags.get():
        return format_option(keyword, value if key is None else {key: value})
    argument = value if key is None else f"{key}={value}"
    # Double quotes keep the string literals of SQL readable, unless the shell would expand something inside them.
    prefers_double_quotes = "'" in argument and not set(argument) & set('"$`\\!')
    return format_option(keyword, f'"{argument}"' if prefers_double_quotes else shlex.quote(argument))


def quote_option(keyword: str) -> str:
    """Like `format_option`, but with backticks in Python, where a keyword such as `do` would read as prose."""
    return format_option(keyword) if _uses_flags.get() else f"`{keyword}`"
