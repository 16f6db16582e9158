"""Timing and optional profiling of the measured section of a benchmark."""

import cProfile
import pstats
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path


class Clock:
    """A timer. Each `with clock.measure_run()` times one complete run of the job, and `seconds` is their median."""

    def __init__(self, profile: pstats.Stats | None = None) -> None:
        self.durations: list[float] = []
        self.notes: list[str] = []
        self.peak_bytes: list[int] = []
        self.profile = profile
        self._extrapolated_seconds = 0.0

    @property
    def seconds(self) -> float:
        return statistics.median(self.durations) + self._extrapolated_seconds

    @contextmanager
    def measure_run(self) -> Iterator[None]:
        with nullcontext() if self.profile is None else cProfile.Profile() as profiler:
            start = time.perf_counter()
            yield
            self.durations.append(time.perf_counter() - start)
        if self.profile is not None and profiler is not None:
            self.profile.add(profiler)

    def time_python_process(self, *arguments: str) -> str:
        """Time a Python process with `arguments` as one run, and return its standard output."""
        with tempfile.TemporaryDirectory() as directory:
            stats_path = str(Path(directory) / "stats")
            profiling = [] if self.profile is None else ["-m", "cProfile", "-o", stats_path]
            start = time.perf_counter()
            process = subprocess.run([sys.executable, *profiling, *arguments], capture_output=True, text=True)
            self.durations.append(time.perf_counter() - start)
            if process.returncode:
                raise RuntimeError(f"exit {process.returncode}: {process.stderr.strip()}")
            if self.profile is not None:
                self.profile.add(stats_path)
        return process.stdout

    def set_estimate(self, seconds: float, note: str) -> None:
        """Report `seconds` instead of the measured time, with `note` as the explanation."""
        self.durations = [seconds]
        self.notes.append(note)

    def iterate_scenarios(self, timeout: float, scenario_count: int, batch_size: int = 1) -> Iterator[int]:
        """Yield scenario indices until the first multiple of `batch_size` after `timeout` seconds, then extrapolate the
        time of the remaining scenarios.
        """
        start = time.perf_counter()
        for index in range(scenario_count):
            if (elapsed := time.perf_counter() - start) > timeout and index % batch_size == 0:
                self.notes.append(f"scaled up from {index:,} of {scenario_count:,} scenarios")
                self._extrapolated_seconds = elapsed * (scenario_count - index) / index
                return
            yield index
