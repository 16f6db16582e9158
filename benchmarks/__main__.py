"""Run prmdb and a peer on the same work, check that the answers agree, and print the results as Markdown.

Exits 1 if a side fails or answers disagree. A missed target is only reported. Progress and notes are logged
to stderr as they arise.
"""

import argparse
import os
import pstats
import sys
import time
import traceback
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import TextIO

from benchmarks import page, report
from benchmarks.child import redirect_stdout_to_stderr
from benchmarks.runner import BenchmarkOptions, ComparisonResult, measure_workload
from benchmarks.workload import Workload
from benchmarks.workloads import WORKLOADS

PAGE_NAME = "page"
NAMES = [*dict.fromkeys(workload.name for workload in WORKLOADS), PAGE_NAME]
DEFAULT_DATA = Path(__file__).resolve().parents[2] / "shared"
PROFILE_LINES = 45


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(NAMES)}")
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="the median of N seeds counts; default 3")
    parser.add_argument(
        "--data", type=Path, default=DEFAULT_DATA, metavar="DIR", help="holds data/, models/ and reference/"
    )
    parser.add_argument("--ours-only", action="store_true", help="skip the slow peers")
    parser.add_argument("--profile", action="store_true", help="print a cProfile of prmdb's side, which slows it")
    parser.add_argument("--tiny", action="store_true", help="use the warm-up sizes, to try the checks quickly")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in NAMES]:
        parser.error(f"no workload is named {unknown[0]}; use any of {', '.join(NAMES)}")
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    return arguments


def should_run(name: str, required_files: Iterable[str], arguments: argparse.Namespace) -> bool:
    if name not in (arguments.names or NAMES):
        return False
    if missing_files := [path for path in required_files if not (arguments.data / path).exists()]:
        print(f"{name} is skipped: {missing_files[0]} is not in the --data directory.", file=sys.stderr)
    return not missing_files


def write_lines(output: TextIO, *lines: str) -> None:
    output.writelines(f"{line}\n" for line in lines)
    output.flush()


def time_workload(workload: Workload, arguments: argparse.Namespace) -> list[ComparisonResult]:
    """Run `workload`, and log its notes and its wall time to stderr."""
    options = BenchmarkOptions(arguments.data.resolve(), arguments.seeds, arguments.ours_only, arguments.tiny)
    profile, start_time = pstats.Stats(stream=sys.stderr) if arguments.profile else None, time.perf_counter()
    rows = measure_workload(workload, options, profile)
    if profile is not None:
        profile.sort_stats("cumulative").print_stats(PROFILE_LINES)
    elapsed_line = f"{workload.name} finished in {time.perf_counter() - start_time:.0f} s"
    write_lines(sys.stderr, *report.format_forecast_rows(rows), *format_notes(report.collect_notes(rows)), elapsed_line)
    return rows


def format_notes(notes: Iterable[str]) -> list[str]:
    return [f"- {note}" for note in notes]


def report_workloads(workloads: list[Workload], arguments: argparse.Namespace, output: TextIO) -> bool:
    """Write each result as soon as it is available, then the forecasts and the notes. Return whether no side failed."""
    rows: list[ComparisonResult] = []
    write_lines(output, report.format_machine(), "", report.format_header(report.HEADER))
    try:
        for _, sizes in groupby(workloads, lambda workload: workload.name):
            first_index = len(rows)
            for workload in sizes:
                rows += (workload_rows := time_workload(workload, arguments))
                write_lines(output, *report.format_result_rows(workload_rows))
            write_lines(output, *report.format_geometric_mean_rows(rows[first_index:]))
    finally:
        if forecast_lines := list(report.format_forecast_rows(rows)):
            write_lines(output, "", "### Forecasts", "", report.format_header(report.FORECAST_HEADER), *forecast_lines)
        notes = report.collect_notes(rows)
        if arguments.profile:
            notes.append("prmdb ran under the profiler, so its times are too long.")
        if arguments.tiny:
            notes.append("These are the warm-up sizes, to which the targets do not apply.")
        if notes:
            write_lines(output, "", "### Notes", "", *format_notes(notes))
    return not any(map(report.has_failed, rows))


def report_page(tiny: bool, output: TextIO) -> bool:
    """Write the times of the HTML report, and return whether they could be measured."""
    try:
        lines = page.format_table(tiny)
    except Exception as error:
        traceback.print_exception(error)
        write_lines(output, "", f"{PAGE_NAME} failed: {error!r}")
        return False
    write_lines(output, "", *lines)
    return True


def main() -> int:
    arguments = parse_arguments()
    workloads = [workload for workload in WORKLOADS if should_run(workload.name, workload.required_files, arguments)]
    with os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8") as output:
        redirect_stdout_to_stderr()
        is_successful = not workloads or report_workloads(workloads, arguments, output)
        if should_run(PAGE_NAME, (), arguments):
            is_successful &= report_page(arguments.tiny, output)
    return int(not is_successful)


if __name__ == "__main__":
    sys.exit(main())
