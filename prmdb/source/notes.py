"""Notes on how input files were read. Tables load lazily at any stage, so the front end collects the notes of a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_current_notes: ContextVar[list[str] | None] = ContextVar("source_notes", default=None)


@contextmanager
def collect_source_notes() -> Iterator[list[str]]:
    """Yield a list that receives each distinct note added inside the block."""
    notes: list[str] = []
    with _current_notes.set(notes):
        yield notes


def add_source_note(note: str) -> None:
    if (notes := _current_notes.get()) is not None and note not in notes:
        notes.append(note)
