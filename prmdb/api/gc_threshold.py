"""A higher garbage collection threshold during an API call, most of whose objects live until it returns."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# As on the command line. At Python's default, the collector takes a fifth of the time for a model of 400 attributes.
_THRESHOLD = 500_000


@contextmanager
def raise_gc_threshold() -> Iterator[None]:
    """Raise the threshold inside the block. Only the block that raised it restores it, so calls may nest or overlap."""
    previous_thresholds = gc.get_threshold()
    if is_low := 0 < previous_thresholds[0] < _THRESHOLD:
        gc.set_threshold(_THRESHOLD)
    try:
        yield
    finally:
        if is_low:
            gc.set_threshold(*previous_thresholds)
