"""The benchmark report covers every benchmark, and its verdicts follow from the measurements."""

from pathlib import Path

import pytest

from benchmarks import report
from benchmarks.runner import BenchmarkOptions, ComparisonResult, SideRun, measure_workload
from benchmarks.workload import Answers
from benchmarks.workloads import WORKLOADS

BENCHMARK_COUNT = 34


def find_workloads(name):
    return [workload for workload in WORKLOADS if workload.name == name]


def make_run(seconds, *peak_gigabytes, log_loss=None):
    peak_bytes = tuple(size * 1e9 for size in peak_gigabytes)
    return SideRun(seconds, Answers({}, log_loss=log_loss), peak_bytes=peak_bytes, is_checked=True)


def get_verdict(line):
    return line.split("|")[-2].strip(" *")


def test_every_benchmark_number_has_a_workload_in_order():
    assert list(dict.fromkeys(workload.number for workload in WORKLOADS)) == list(range(1, BENCHMARK_COUNT + 1))


@pytest.mark.parametrize(
    ("name", "prmdb_run", "peer_run", "expected"),
    [
        ("propagation", make_run(1, 2), make_run(5, 5), "yes"),
        ("propagation", make_run(1, 3), make_run(5, 5), "no"),
        ("propagation", make_run(2, 2), make_run(5, 5), "no"),
        ("spark", make_run(1, 0.2, 0.21), make_run(1), "yes"),
        ("spark", make_run(1, 0.2, 0.4), make_run(1), "no"),
        ("pedigree-x100", make_run(200, 0.9), SideRun(), "yes"),
        ("pedigree-x100", make_run(200, 1.1), SideRun(), "no"),
        ("pedigree-x10", make_run(5), SideRun(120, timed_out=True), "yes"),
        ("pedigree-x10", make_run(7), SideRun(120, timed_out=True), "unknown"),
        ("pedigree-x10", SideRun(5), SideRun(120, timed_out=True), "unchecked"),
        ("forecast-league", make_run(3, log_loss=0.97), make_run(2, log_loss=0.98), "yes"),
        ("forecast-league", make_run(3, log_loss=0.99), make_run(2, log_loss=0.98), "no"),
        ("forecast-league", make_run(3, log_loss=0.97), SideRun(failure="no peer"), "failed"),
    ],
)
def test_verdict_includes_time_memory_and_score(name, prmdb_run, peer_run, expected):
    workload = find_workloads(name)[0]
    (line,) = report.format_result_rows([ComparisonResult(workload, workload.comparisons[-1], [prmdb_run], [peer_run])])
    assert get_verdict(line) == expected


def test_geometric_mean_excludes_networks_on_which_the_peer_is_fast():
    rows = [
        ComparisonResult(workload, workload.comparisons[0], [make_run(1)], [make_run(peer_seconds)])
        for workload, peer_seconds in zip(find_workloads("networks"), (2, 18, 0.05), strict=False)
    ]
    (line,) = report.format_geometric_mean_rows(rows)
    assert "geometric mean of 2" in line and "| 6× |" in line and get_verdict(line) == "yes"


def test_exception_in_prepare_becomes_a_failed_row(tmp_path):
    (row,) = measure_workload(find_workloads("pedigree")[0], BenchmarkOptions(Path(tmp_path, "missing"), seed_count=3))
    assert get_verdict(report.format_result_rows([row])[0]) == "failed"
    assert "FileNotFoundError" in report.collect_notes([row])[0]
