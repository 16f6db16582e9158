"""`--verbose`: print the library's log records on standard error."""

import logging
from typing import Annotated

from typer import Context, Option

from prmdb_cli.terminal import escape_lines

_LOGGER = logging.getLogger("prmdb")


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_lines(super().format(record))


def _enable_logging(context: Context, verbose: bool) -> None:
    """If `verbose`, print every record of the `prmdb` logger until `context` closes."""
    if not verbose or context.resilient_parsing:
        return
    handler, previous_level = logging.StreamHandler(), _LOGGER.level
    handler.setFormatter(_EscapingFormatter())
    _LOGGER.addHandler(handler)
    _LOGGER.setLevel(logging.DEBUG)

    def restore_logger() -> None:
        _LOGGER.removeHandler(handler)
        _LOGGER.setLevel(previous_level)

    context.find_root().call_on_close(restore_logger)


def is_verbose() -> bool:
    return _LOGGER.isEnabledFor(logging.DEBUG)


Verbose = Annotated[
    bool,
    Option("--verbose", callback=_enable_logging, description="Log each SQL statement and its time on standard error."),
]
