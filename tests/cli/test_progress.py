import io
import threading

import pytest

from prmdb.options import InferenceOptions
from prmdb_cli import progress


class FakeTerminal(io.StringIO):
    def __init__(self, awaited=""):
        super().__init__()
        self.awaited = awaited
        self.has_shown = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        if self.awaited in text:
            self.has_shown.set()
        return super().write(text)


@pytest.fixture(autouse=True)
def xterm_environment(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)


def test_slow_task_shows_progress_bar_with_literal_stage_name(monkeypatch):
    monkeypatch.setattr("sys.stderr", terminal := FakeTerminal("sampling Team[bold]"))
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    with progress.show_progress(InferenceOptions()) as options:
        options.progress("sampling Team[bold]", 0.5)
        assert terminal.has_shown.wait(60)
    assert "50%" in terminal.getvalue()


def test_task_shorter_than_delay_shows_no_progress_bar(monkeypatch):
    monkeypatch.setattr("sys.stderr", terminal := FakeTerminal())
    monkeypatch.setattr(progress, "DELAY_SECONDS", 3600)
    with progress.show_progress(InferenceOptions()) as options:
        options.progress("sampling", 0.5)
    assert terminal.getvalue() == ""


def test_no_progress_bar_without_tty(monkeypatch):
    monkeypatch.setattr("sys.stderr", io.StringIO())
    original_options = InferenceOptions()
    with progress.show_progress(original_options) as options:
        assert options is original_options
