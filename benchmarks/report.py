"""Formats the results as Markdown. Times are medians over the seeds, and a ratio is the peer's time divided by
prmdb's.
"""

import os
import platform
import re
import statistics
from collections.abc import Iterator, Sequence
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path

from benchmarks.runner import ComparisonResult, SideRun
from benchmarks.workload import Measurement

HEADER = ("#", "workload", "prmdb", "peer", "peer's time", "ratio", "target", "met")
FORECAST_HEADER = ("#", "workload", "rows", "peer", "prmdb", "the peer", "peer less prmdb, with a 95% interval")
_PACKAGES = ("prmdb", "duckdb", "numpy", "pyagrum", "gpboost", "scikit-learn", "pyspark")


def format_row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def format_header(names: Sequence[str]) -> str:
    return f"{format_row(names)}\n{'|---' * len(names)}|"


def format_verdict(is_met: bool) -> str:
    return "yes" if is_met else "**no**"


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    return f"{_format_number(seconds * 1000)} ms" if seconds < 0.9995 else f"{_format_number(seconds)} s"


def format_machine() -> str:
    """Describe the hardware, and the versions of those of `_PACKAGES` that are installed."""
    versions = [f"{name} {found.version}" for name in _PACKAGES for found in islice(distributions(name=name), 1)]
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (
        f"Measured on {os.process_cpu_count()} cores of {processor[1] if processor else platform.machine()} with "
        f"{memory_bytes / 2**30:.0f} GB, with Python {platform.python_version()}, {', '.join(versions)}."
    )


def collect_notes(rows: Sequence[ComparisonResult]) -> list[str]:
    return [*dict.fromkeys(note for row in rows for note in _collect_row_notes(row))]


def has_failed(row: ComparisonResult) -> bool:
    return any(run.failure for run in row.prmdb_runs + row.peer_runs)


def format_result_rows(rows: Sequence[ComparisonResult]) -> list[str]:
    return [format_row(_format_cells(row)) for row in rows]


def format_geometric_mean_rows(rows: Sequence[ComparisonResult]) -> list[str]:
    """Return a row if the `rows` of one name have a geometric-mean target. The first comparison of each size counts."""
    workload, (_, peer, target), *_ = rows[0]
    rows = [row for row in rows if row.comparison is row.workload.comparisons[0]]
    ratios = [ratio for row in rows if (ratio := _compute_ratio(row)) and _has_target(row)]
    if not (target.min_geometric_mean and peer and ratios):
        return []
    mean = statistics.geometric_mean(ratios)
    verdict = "**failed**" if any(map(has_failed, rows)) else format_verdict(mean >= target.min_geometric_mean)
    title, target_text = f"{workload.name}, geometric mean of {len(ratios)}", f"at least {target.min_geometric_mean:g}×"
    ratio_text = f"{_format_number(mean)}×"
    return [format_row((str(workload.number), title, "", peer.name, "", ratio_text, target_text, verdict))]


def format_forecast_rows(rows: Sequence[ComparisonResult]) -> Iterator[str]:
    """Yield the paired comparison of log losses for each of `rows` that has them, on the peer's rows."""
    for row in rows:
        losses, peer_losses = (
            runs[0].answers and runs[0].answers.row_log_losses for runs in (row.prmdb_runs, row.peer_runs)
        )
        if losses is not None and peer_losses is not None and row.comparison.peer:
            losses = losses[: len(peer_losses)]
            differences = peer_losses - losses
            yield format_row(
                (
                    str(row.workload.number),
                    _format_title(row),
                    f"{len(losses):,}",
                    row.comparison.peer.name,
                    f"{losses.mean():.4f}",
                    f"{peer_losses.mean():.4f}",
                    f"{differences.mean():+.4f} ± {1.96 * differences.std() / len(differences) ** 0.5:.4f}",
                )
            )


def _format_cells(row: ComparisonResult) -> tuple[str, ...]:
    timeout_prefix, ratio_text = "over " * _has_timed_out(row), "–"
    if ratio := _compute_ratio(row):
        ratio_text = f"{timeout_prefix}{_format_number(ratio)}×"
        ratio_text += f" ({_format_number(1 / ratio)} times its time)" if ratio < 1 else ""
    return (
        str(row.workload.number),
        _format_title(row),
        _format_measurement(_summarize_runs(row.prmdb_runs)),
        row.comparison.peer.name if row.comparison.peer else "–",
        timeout_prefix + _format_measurement(_summarize_runs(row.peer_runs)),
        ratio_text,
        row.comparison.target.text if _has_target(row) else "none",
        _format_status(row),
    )


def _format_status(row: ComparisonResult) -> str:
    measurement, peer_measurement = _summarize_runs(row.prmdb_runs), _summarize_runs(row.peer_runs)
    _, peer, target = row.comparison
    if has_failed(row):
        return "**failed**"
    if not all(run.is_checked for run in row.prmdb_runs):
        return "unchecked"
    if not measurement or (peer and not peer_measurement) or not _has_target(row):
        return "–"
    is_fast_enough = (_compute_ratio(row) or 0) >= target.min_ratio
    # The ratio to a peer that timed out is a lower bound, and the peer has no memory or score for a condition.
    if _has_timed_out(row) and (target.condition or not is_fast_enough):
        return "unknown"
    return format_verdict(is_fast_enough and (not target.condition or target.condition(measurement, peer_measurement)))


def _format_measurement(measurement: Measurement | None) -> str:
    if measurement is None:
        return "–"
    parts = [format_duration(measurement.seconds)]
    if measurement.peak_bytes:
        parts.append(" → ".join(f"{size / 1e9:.2f}" for size in measurement.peak_bytes) + " GB")
    if measurement.log_loss is not None:
        parts.append(f"loss {measurement.log_loss:.4f}")
    return ", ".join(parts)


def _has_timed_out(row: ComparisonResult) -> bool:
    return any(run.timed_out for run in row.peer_runs)


def _has_target(row: ComparisonResult) -> bool:
    peer_measurement = _summarize_runs(row.peer_runs)
    return not peer_measurement or peer_measurement.seconds > row.comparison.target.min_peer_seconds


def _compute_ratio(row: ComparisonResult) -> float | None:
    """Return the peer's time over prmdb's, or None unless both ran and prmdb's answers were checked."""
    measurement, peer_measurement = _summarize_runs(row.prmdb_runs), _summarize_runs(row.peer_runs)
    if measurement and peer_measurement and all(run.is_checked for run in row.prmdb_runs):
        return peer_measurement.seconds / measurement.seconds
    return None


def _format_title(row: ComparisonResult) -> str:
    details = ", ".join(
        filter(None, [row.workload.size, row.comparison.prmdb_side.name.removeprefix("prmdb").strip(", ")])
    )
    return f"{row.workload.name} ({details})" if details else row.workload.name


def _collect_row_notes(row: ComparisonResult) -> list[str]:
    """Return every failure, and each side's notes from the first seed that has any."""
    notes = []
    for side, runs in ((row.comparison.prmdb_side, row.prmdb_runs), (row.comparison.peer, row.peer_runs)):
        failures = ["failed: " + " ".join(run.failure.split()) for run in runs if run.failure]
        run_notes = next((run.notes for run in runs if run.notes), ())
        title = f"{row.workload.name} ({row.workload.size})" if row.workload.size else row.workload.name
        notes += [f"{title}, {side.name}: {text}." for text in [*failures, *run_notes] if side]
    return notes


def _summarize_runs(runs: list[SideRun]) -> Measurement | None:
    """Return the measurement of a side over its `runs`, or None if one of them failed or was skipped."""
    times = [run.seconds for run in runs if run.seconds is not None]
    if len(times) < len(runs):
        return None
    log_losses = [run.answers.log_loss for run in runs if run.answers and run.answers.log_loss is not None]
    peak_bytes = tuple(map(max, zip(*(run.peak_bytes for run in runs), strict=False)))
    return Measurement(statistics.median(times), peak_bytes, statistics.median(log_losses) if log_losses else None)


def _format_number(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
