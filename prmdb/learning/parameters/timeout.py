"""The time left for one fit."""

import time

from prmdb.budget import get_stage_seconds

# A fit stops while there is time for this many more iterations, since its diagnostics cost about as much.
_RESERVED_ITERATIONS = 2


class FitTimeout:
    """Follows the run's deadline. If the run has none, the fit may take `default_seconds`."""

    def __init__(self, default_seconds: float) -> None:
        self._default_expiry_time = time.monotonic() + default_seconds
        self._previous_seconds = self.get_remaining_seconds()
        self.has_expired = False

    def get_remaining_seconds(self) -> float:
        return get_stage_seconds(self._default_expiry_time - time.monotonic())

    def finish_iteration(self) -> bool:
        """Record the end of an iteration, and return `has_expired`."""
        remaining_seconds = self.get_remaining_seconds()
        iteration_seconds, self._previous_seconds = self._previous_seconds - remaining_seconds, remaining_seconds
        self.has_expired |= remaining_seconds <= _RESERVED_ITERATIONS * max(iteration_seconds, 0)
        return self.has_expired
