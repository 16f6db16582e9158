"""Peak resident memory in bytes, as reported by Linux."""

import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.clock import Clock

_RESET_PEAK = "5"


def reset_peak_memory() -> None:
    Path("/proc/self/clear_refs").write_text(_RESET_PEAK)


def get_peak_memory() -> int:
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024


def get_child_peak_memory() -> int:
    """Return the peak memory of the largest terminated child. It is never below the parent's size at the fork."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024


@contextmanager
def record_peak_memory(clock: Clock) -> Iterator[None]:
    """Append the peak memory of the process during the block to `clock.peak_bytes`."""
    reset_peak_memory()
    yield
    clock.peak_bytes.append(get_peak_memory())
