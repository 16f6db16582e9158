"""Terminal output. Keys, states and paths are user data, so their control characters are escaped."""

import re
import sys

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escape_control_characters(line: str) -> str:
    """Return `line` with its control characters escaped, as in `\\x1b`."""
    return _CONTROL.sub(lambda control: repr(control[0])[1:-1], line)


def escape_lines(text: str) -> str:
    return "\n".join(map(escape_control_characters, text.split("\n")))


def print_stdout(text: str = "") -> None:
    """Print part of a result on standard output."""
    print(escape_lines(text), flush=True)


def print_stderr(text: str) -> None:
    """Print a note or an error on standard error."""
    print(escape_lines(text), file=sys.stderr)
