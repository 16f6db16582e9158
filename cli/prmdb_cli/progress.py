"""A progress bar on standard error, shown once a command has run for `DELAY_SECONDS`."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

lazy from rich import console, progress

from prmdb.options import InferenceOptions
from prmdb_cli.terminal import escape_control_characters
from prmdb_cli.verbose import is_verbose

DELAY_SECONDS = 0.5
_REDRAW_SECONDS = 0.1


class _ProgressThread(threading.Thread):
    """Redraws the bar from a separate thread, because a long statement reports no progress until it ends."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.finished = threading.Event()
        self.stage = "working"
        self.fraction = 0.0

    def report(self, stage: str, fraction: float) -> None:
        self.stage, self.fraction = stage, fraction

    def run(self) -> None:
        if self.finished.wait(DELAY_SECONDS):
            return
        with progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            console=console.Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as bar:
            # The bar pulses until a fraction is known. At 1 its clock would stop, though another stage may follow.
            task = bar.add_task("", total=None)
            while not self.finished.is_set():
                total, completed = 1 if self.fraction else None, min(self.fraction, 0.999)
                bar.update(
                    task,
                    description=escape_control_characters(self.stage),
                    total=total,
                    completed=completed,
                    refresh=True,
                )
                self.finished.wait(_REDRAW_SECONDS)


@contextmanager
def show_progress(options: InferenceOptions) -> Iterator[InferenceOptions]:
    """Yield `options` with a progress bar attached, if standard error is a terminal and is not receiving the log."""
    if not sys.stderr.isatty() or is_verbose():
        yield options
        return
    bar = _ProgressThread()
    bar.start()
    try:
        yield replace(options, progress=bar.report)
    finally:
        bar.finished.set()
        bar.join()
