from contextlib import ExitStack

import pytest

from prmdb.tuning import override_tuning
from prmdb_sql import deadline

# The fixtures that the tests of several packages share. A directory's own conftest.py can override them.
pytest_plugins = ["fixtures.databases", "fixtures.models", "fixtures.open_world"]


class FakeClock:
    """A monotonic clock that advances only by `tick_seconds` on each reading, or when a test sets `now`."""

    def __init__(self):
        self.now = 0.0
        self.tick_seconds = 0.0

    def __call__(self):
        self.now += self.tick_seconds
        return self.now


@pytest.fixture(autouse=True)
def run_clock(monkeypatch):
    """The clock of the run's deadline. It is frozen, so that a slow machine aborts no test.

    Iterative stages still time out, since each measures its own share of `max_seconds`.
    """
    monkeypatch.setattr(deadline, "monotonic", clock := FakeClock())
    return clock


@pytest.fixture
def set_tuning():
    """A function that overrides fields of `TuningConfig` until the test ends."""
    with ExitStack() as stack:
        yield lambda **thresholds: stack.enter_context(override_tuning(**thresholds))
