"""The entry point: converts exceptions and interrupts to messages and exit codes."""

import gc
import io
import os
import sys
from collections.abc import Sequence
from typing import Any, cast

# These load inside `main`, so that Ctrl-C during start-up prints no traceback.
lazy import typer

lazy from prmdb.errors import PrmdbError
lazy from prmdb_cli.app import build_command_group, invoke_command
lazy from prmdb_cli.completion import COMPLETION_VARIABLE, run_completion
lazy from prmdb_cli.terminal import print_stderr
lazy from prmdb_sql.errors import mask_passwords

EXIT_ERROR = 1
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141


def main() -> None:
    # Almost every object allocated at start-up lives until exit, so collecting them only costs time.
    gc.set_threshold(500_000)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        code = run(sys.argv[1:])
    except KeyboardInterrupt:
        code = EXIT_INTERRUPTED
    if code:
        # After a failed write the output is still buffered, and flushing it at exit would print an error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    gc.freeze()
    sys.exit(code)


def run(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit code."""
    if instruction := os.environ.get(COMPLETION_VARIABLE):
        return run_completion(build_command_group(), instruction)
    try:
        invoke_command(arguments)
        sys.stdout.flush()
    except typer.Exit as early_exit:
        return early_exit.exit_code
    except typer.TyperException as usage_error:
        cast(Any, usage_error).show(message := io.StringIO())
        sys.stderr.write(mask_passwords(message.getvalue()))
        return usage_error.exit_code
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        return EXIT_BROKEN_PIPE
    except (PrmdbError, OSError) as error:
        print_stderr(mask_passwords(f"error: {error}"))
        return EXIT_ERROR
    except MemoryError:
        print_stderr("error: out of memory\n  fix: set --memory-limit so that work spills to disk, or query fewer rows")
        return EXIT_ERROR
    return 0
