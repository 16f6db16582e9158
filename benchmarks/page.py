"""Measures the time to write, open, search and sort a large HTML report. Requires Chromium."""

import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import prmdb
from benchmarks import report
from prmdb_datasets import grades

STUDENTS = (10_000, 100_000)
HEADER = ("rows", "file", "writing, with inference", "opening", "a search", "a sort")
_CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
# Reading a height makes the browser lay the page out.
_TIMING_SCRIPT = """(field, [value, event]) => {
    const start = performance.now();
    field.value = value;
    field.dispatchEvent(new Event(event));
    document.body.offsetHeight;
    return (performance.now() - start) / 1000;
}"""


def measure_report(browser: Any, directory: Path, student_count: int) -> str:
    model, out = (
        prmdb.open(grades.MODEL, grades.generate(directory / f"{student_count}.duckdb", student_count)),
        directory / "r.html",
    )
    start = time.perf_counter()
    model.report(out)
    write_seconds, page = time.perf_counter() - start, browser.new_page()
    start = time.perf_counter()
    page.goto(out.as_uri())
    page.wait_for_selector("body[data-ready]", state="attached")
    open_seconds = time.perf_counter() - start
    page.click(".tabs >> text=Registration")
    search_seconds = max(
        page.eval_on_selector("[type=search]", _TIMING_SCRIPT, [search_text, "input"])
        for search_text in ("9", "98", "987", "")
    )
    first_order = page.eval_on_selector("select", "select => select.options[1].value")
    sort_seconds = page.eval_on_selector("select", _TIMING_SCRIPT, [first_order, "change"])
    page.close()
    times = map(report.format_duration, (write_seconds, open_seconds, search_seconds, sort_seconds))
    return report.format_row((f"{11 * student_count:,}", f"{out.stat().st_size / 1e6:.1f} MB", *times))


def format_table(tiny: bool) -> list[str]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as directory:
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_CHROMIUM_FLAGS)
        warmup_row = measure_report(chromium, Path(directory), 100)
        rows = [warmup_row] if tiny else [measure_report(chromium, Path(directory), size) for size in STUDENTS]
    return [report.format_header(HEADER), *rows]
