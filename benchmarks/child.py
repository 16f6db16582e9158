"""Runs one side of a benchmark in a child process, with time and memory limits."""

import multiprocessing
import os
import resource
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

MAX_SECONDS = 120
MAX_BYTES = 8 * 2**30


class ChildFailedError(Exception):
    pass


def run_with_limits[T](warm_up: Callable[[], object], work: Callable[[], T], max_seconds: float = MAX_SECONDS) -> T:
    """Call `warm_up` and then `work` in a child process, and return the result of `work`.

    Each call has its own timeout. Raises TimeoutError if `work` takes more than `max_seconds`.
    """
    context = multiprocessing.get_context("forkserver")
    # Imports are never timed, and would take most of a sweep.
    context.set_forkserver_preload(["pandas", "prmdb.api"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run_calls, args=(sender, warm_up, work))
    process.start()
    sender.close()
    try:
        try:
            _receive_result(receiver, max(max_seconds, MAX_SECONDS))
        except TimeoutError:
            raise ChildFailedError("its warm-up did not finish") from None
        return _receive_result(receiver, max_seconds)
    finally:
        assert process.pid is not None
        # The process group includes the child's subprocesses, such as jags.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()


def redirect_stdout_to_stderr() -> None:
    """Redirect the file descriptor, since DuckDB prints progress bars to it and stdout is reserved for the report."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())


def _receive_result(receiver: Connection, timeout: float) -> Any:
    if not receiver.poll(timeout):
        raise TimeoutError
    try:
        result = receiver.recv()
    except EOFError:
        raise ChildFailedError("its process died") from None
    if isinstance(result, ChildFailedError):
        raise result
    return result


def _run_calls(sender: Connection, *calls: Callable[[], object]) -> None:
    os.setpgrp()
    redirect_stdout_to_stderr()
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    try:
        for call in calls:
            sender.send(call())
    except Exception as error:
        traceback.print_exc()
        sender.send(ChildFailedError(f"{type(error).__name__}: {error}"))
