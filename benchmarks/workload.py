"""The parts of a workload: a job, the sides that run it, and their performance targets."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.child import MAX_SECONDS
from benchmarks.clock import Clock


class JobConfig(NamedTuple):
    """The inputs for preparing a job: an empty temporary `directory`, the real data's directory, and whether to use
    warm-up sizes.
    """

    directory: Path
    data_directory: Path
    seed: int
    tiny: bool


class Job(NamedTuple):
    """A model and its stored tables. Each side runs once on a job."""

    config: JobConfig
    model: Path
    db: Path

    def get_temp_path(self, name: str) -> Path:
        return self.config.directory / name


class Answers(NamedTuple):
    """Named arrays of probabilities. `error` is the half-width of their widest 95% interval, 0 if exact.

    A forecaster also has a mean `log_loss`, and may have `row_log_losses` in the order of the file.
    """

    probabilities: Mapping[str, np.ndarray]
    error: float = 0.0
    log_loss: float | None = None
    row_log_losses: np.ndarray | None = None


class Measurement(NamedTuple):
    """The medians of one side over the seeds. `peak_bytes` has a maximum for each `record_peak_memory` block."""

    seconds: float
    peak_bytes: tuple[int, ...] = ()
    log_loss: float | None = None


def _get_no_expected_answers(job: Job) -> None:
    return None


class Side(NamedTuple):
    """One implementation of a job. `run` times its work with the clock, and `compute_expected` returns the correct
    answers, if known.

    A side is first run on a tiny job in the same process, if it `needs_warm_up` and is no `isolated_peer`.
    """

    name: str
    run: Callable[[Job, Clock], Answers | None]
    compute_expected: Callable[[Job], Answers | None] = _get_no_expected_answers
    slow: bool = False
    max_seconds: float = MAX_SECONDS
    isolated_peer: str | None = None
    needs_warm_up: bool = True


# Takes the measurement of prmdb and that of the peer, which is None if the comparison has no peer.
type Condition = Callable[[Measurement, Measurement | None], bool]


class Target(NamedTuple):
    """What prmdb must achieve, as described by `text`.

    Attributes:
        min_ratio: The minimum ratio of the peer's time to prmdb's.
        condition: A further requirement, such as one on memory or on a score.
        min_geometric_mean: The minimum geometric mean of the ratios over a workload's sizes.
        min_peer_seconds: The target applies only if the peer takes longer than this.
    """

    text: str
    min_ratio: float = 0
    condition: Condition | None = None
    min_geometric_mean: float = 0
    min_peer_seconds: float = 0

    def add_condition(self, text: str, condition: Condition) -> Target:
        return self._replace(text=f"{self.text}, {text}", condition=condition)


def require_speedup(factor: float) -> Target:
    return Target(f"at least {factor:g}×", factor)


def allow_slowdown(factor: float) -> Target:
    return Target(f"at most {factor:g} times its time", 1 / factor)


class Comparison(NamedTuple):
    prmdb_side: Side
    peer: Side | None
    target: Target


class Workload(NamedTuple):
    """A job of the benchmark `number`. `size` distinguishes workloads with the same name. `required_files` are relative
    to the data directory.

    `max_seeds` is 1 if a side takes over about 15 s.
    """

    number: int
    name: str
    prepare: Callable[[JobConfig], Job]
    comparisons: tuple[Comparison, ...]
    size: str = ""
    required_files: tuple[str, ...] = ()
    max_seeds: int | None = None
