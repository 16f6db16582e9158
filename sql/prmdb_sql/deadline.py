"""The deadline of the current run. It is in the lowest package so that database statements can observe it."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic

_POLL_SECONDS = 0.05


class DeadlineExceeded(Exception):
    """Unwinds a run whose deadline has passed.

    It is not a `PrmdbError`, so no fallback to another plan handles it. The scope that set the deadline converts it.
    """

    def __init__(self, activity: str) -> None:
        super().__init__(activity)
        self.activity = activity


class Deadline:
    """A time limit of `max_seconds`, counted from construction."""

    def __init__(self, max_seconds: float) -> None:
        self.max_seconds = max_seconds
        self.expiry_time = monotonic() + max_seconds

    def get_remaining_seconds(self) -> float:
        return self.expiry_time - monotonic()


current_deadline: ContextVar[Deadline | None] = ContextVar("current_deadline", default=None)


def get_remaining_seconds() -> float:
    """Return the time left in the current run: infinite without a deadline, and negative after it."""
    deadline = current_deadline.get()
    return math.inf if deadline is None else deadline.get_remaining_seconds()


def check_deadline(activity: str) -> None:
    """Abort the current run if its deadline has passed. `activity` completes "the time ran out while …"."""
    if get_remaining_seconds() <= 0:
        raise DeadlineExceeded(activity)


@contextmanager
def interrupt_at_deadline(interrupt: Callable[[], object]) -> Iterator[None]:
    """Call `interrupt` from a watchdog thread while the block is still running after the deadline.

    The call is repeated, because a driver ignores an interrupt that arrives before its statement has started.
    """
    if (deadline := current_deadline.get()) is None:
        yield
        return
    finished = threading.Event()

    def watch_deadline() -> None:
        while not finished.wait(min(max(deadline.get_remaining_seconds(), _POLL_SECONDS), threading.TIMEOUT_MAX)):
            if deadline.get_remaining_seconds() <= 0:
                interrupt()

    watchdog = threading.Thread(target=watch_deadline, daemon=True)
    watchdog.start()
    try:
        yield
    finally:
        finished.set()
        watchdog.join()
