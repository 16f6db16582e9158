"""Runs each side of a workload for each seed, and keeps a time only if its answers pass the agreement checks."""

import pstats
import sys
import tempfile
import traceback
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.checks import AnswerMismatchError, require_agreement
from benchmarks.child import ChildFailedError, run_with_limits
from benchmarks.clock import Clock
from benchmarks.isolated import install_peer
from benchmarks.workload import Answers, Comparison, Job, JobConfig, Side, Workload


class BenchmarkOptions(NamedTuple):
    data_directory: Path
    seed_count: int
    skip_slow_peers: bool = False
    tiny: bool = False


class SideRun(NamedTuple):
    """The result of one side for one seed. If `timed_out`, `seconds` is the timeout. It is None for a skipped or failed
    side.
    """

    seconds: float | None = None
    answers: Answers | None = None
    notes: tuple[str, ...] = ()
    peak_bytes: tuple[int, ...] = ()
    is_checked: bool = False
    timed_out: bool = False
    failure: str = ""


class ComparisonResult(NamedTuple):
    """A comparison, with one run of each side per seed."""

    workload: Workload
    comparison: Comparison
    prmdb_runs: list[SideRun]
    peer_runs: list[SideRun]


def measure_workload(
    workload: Workload, options: BenchmarkOptions, profile: pstats.Stats | None = None
) -> list[ComparisonResult]:
    """Return a result for each comparison of `workload`. An exception becomes a failure in those results."""
    rows = [ComparisonResult(workload, comparison, [], []) for comparison in workload.comparisons]
    for seed in range(min(options.seed_count, workload.max_seeds or options.seed_count)):
        try:
            run_pairs = _measure_seed(workload, seed, options, profile)
        except Exception as error:
            run_pairs = [(_record_failure(error), SideRun())] * len(rows)
        for row, (prmdb_run, peer_run) in zip(rows, run_pairs, strict=True):
            row.prmdb_runs.append(_drop_probabilities(prmdb_run))
            row.peer_runs.append(_drop_probabilities(peer_run))
        if any(run.failure for pair in run_pairs for run in pair):
            break
    return rows


def _measure_seed(
    workload: Workload, seed: int, options: BenchmarkOptions, profile: pstats.Stats | None
) -> list[tuple[SideRun, SideRun]]:
    """Return the runs of prmdb and of the peer for each comparison. A side that several share runs once."""
    # Spark's executors may still write files while the directory is removed.
    with tempfile.TemporaryDirectory(prefix="prmdb-benchmark-", ignore_cleanup_errors=True) as directory:
        config = JobConfig(Path(directory, "job"), options.data_directory, seed, options.tiny)
        job = _prepare_job(workload, config)
        warmup_config = config._replace(directory=Path(directory, "warm-up"), tiny=True)
        warmup_job = None if options.tiny else _prepare_job(workload, warmup_config)
        compute_expected = cache(lambda function: function(job))
        runs: dict[Side, SideRun] = {}

        def get_run(side: Side, profile: pstats.Stats | None = None) -> SideRun:
            if side not in runs:
                print(f"{workload.name} {workload.size}".strip() + f", seed {seed}: {side.name}", file=sys.stderr)
                run = _measure_side(side, warmup_job, job, profile)
                runs[side] = _check_against_expected(run, partial(compute_expected, side.compute_expected))
            return runs[side]

        run_pairs = []
        for prmdb_side, peer, _ in workload.comparisons:
            if (prmdb_run := get_run(prmdb_side, profile)).timed_out:
                prmdb_run = SideRun(failure=prmdb_run.notes[0])
            if peer is None or prmdb_run.failure or (options.skip_slow_peers and peer.slow):
                run_pairs.append((prmdb_run, SideRun()))
            else:
                run_pairs.append((_check_against_peer(prmdb_run, get_run(peer), peer), get_run(peer)))
        return run_pairs


def _drop_probabilities(run: SideRun) -> SideRun:
    return run._replace(answers=run.answers and run.answers._replace(probabilities={}))


def _prepare_job(workload: Workload, config: JobConfig) -> Job:
    config.directory.mkdir()
    return workload.prepare(config)


def _run_side(side: Side, job: Job, profile: pstats.Stats | None = None) -> SideRun:
    clock = Clock(profile)
    answers = side.run(job, clock)
    return SideRun(clock.seconds, answers, tuple(clock.notes), tuple(clock.peak_bytes))


def _warm_up(side: Side, job: Job | None) -> None:
    if job and side.needs_warm_up and not side.isolated_peer:
        _run_side(side, job)


def _measure_side(side: Side, warmup_job: Job | None, job: Job, profile: pstats.Stats | None) -> SideRun:
    """Run `side` in a child process, or under the profiler in this one."""
    try:
        if profile is not None:
            _warm_up(side, warmup_job)
            return _run_side(side, job, profile)
        if side.isolated_peer:
            install_peer(side.isolated_peer)
        return run_with_limits(partial(_warm_up, side, warmup_job), partial(_run_side, side, job), side.max_seconds)
    except TimeoutError:
        return SideRun(side.max_seconds, notes=(f"stopped after {side.max_seconds} s",), timed_out=True)
    except ChildFailedError as error:
        return SideRun(failure=str(error))
    except Exception as error:
        return _record_failure(error)


def _record_failure(error: Exception) -> SideRun:
    """Print `error` and return it as a failed run, so that the remaining workloads still run."""
    traceback.print_exception(error)
    return SideRun(failure=f"{type(error).__name__}: {error}")


def _check_against_expected(run: SideRun, compute_expected: Callable[[], Answers | None]) -> SideRun:
    try:
        expected = compute_expected() if run.answers else None
    except Exception as error:
        return _record_failure(error)
    return _check_answers(run, expected, "the known answer") if expected else run


def _check_against_peer(prmdb_run: SideRun, peer_run: SideRun, peer: Side) -> SideRun:
    if peer_run.answers is None or (prmdb_run.is_checked and peer_run.is_checked):
        return prmdb_run
    return _check_answers(prmdb_run, peer_run.answers, peer.name)


def _check_answers(run: SideRun, expected: Answers, reference_name: str) -> SideRun:
    if run.answers is None:
        return run
    try:
        require_agreement(run.answers, expected, reference_name)
    except AnswerMismatchError as error:
        return SideRun(failure=str(error))
    return run._replace(is_checked=True)
