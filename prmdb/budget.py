"""The time and memory budget of one command or API call.

`limit_run` opens the budget, and every stage inside it consults the functions here:

- a loop that has no partial result calls `check_deadline` on each iteration;
- an iterative method (sampling, EM, belief propagation, bounds) calls `Settings.get_stage_seconds` at its start;
- code that is about to allocate calls `require_memory`, or sizes its batches from `get_available_memory`.

The budget is a context variable, so it does not reach worker threads: consult it from the thread that started the run.
"""

import gc
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

lazy import psutil

from prmdb.errors import RefusedError, ToleranceError
from prmdb_sql import build
from prmdb_sql.database import Database
from prmdb_sql.deadline import Deadline, DeadlineExceeded, current_deadline, get_remaining_seconds
from prmdb_sql.deadline import check_deadline as check_deadline
from prmdb_sql.memory_limits import parse_memory_limit, subtract_headroom
from prmdb_sql.option_names import format_option

# Without `max_seconds`, a run has no deadline and each iterative stage has this timeout.
DEFAULT_STAGE_SECONDS = 600
# Iterative stages leave this fraction of `max_seconds` for diagnostics and output.
_RESERVED_FRACTION = 0.1
# Resident memory that is not charged to the limit, for the libraries that a run imports lazily.
_LIBRARY_BYTES = 100_000_000
# Below this, DuckDB fails on joins and windows even though it can spill.
MIN_DATABASE_BYTES = 100_000_000


class MemoryLimitError(RefusedError):
    """An allocation was refused beforehand. A caller may try a plan that needs less memory."""


@dataclass
class _MemoryBudget:
    """`limit_bytes` bounds the growth of the process's resident memory over `baseline_bytes`."""

    limit_bytes: int
    baseline_bytes: int

    def get_used_bytes(self) -> int:
        return _get_resident_bytes() - self.baseline_bytes


_current_memory: ContextVar[_MemoryBudget | None] = ContextVar("current_memory", default=None)


@contextmanager
def limit_run(max_seconds: float | None, memory_limit: str | None) -> Iterator[None]:
    """Apply the limits to the block. A limit that an enclosing block has set stays in force, and is not restarted.

    Raises:
        ToleranceError: If a stage finds that the deadline has passed.
    """
    deadline, memory = current_deadline.get(), _current_memory.get()
    if deadline is None and max_seconds is not None and max_seconds < math.inf:
        deadline = Deadline(max_seconds)
    if memory is None and memory_limit is not None:
        memory = _MemoryBudget(parse_memory_limit(memory_limit), _get_resident_bytes() + _LIBRARY_BYTES)
    with current_deadline.set(deadline), _current_memory.set(memory):
        try:
            yield
        except DeadlineExceeded as timeout:
            assert deadline is not None
            problem = f"{deadline.max_seconds:g} seconds were not enough: timed out while {timeout.activity}"
            raise ToleranceError(
                format_option("max_seconds"),
                problem,
                f"raise {format_option('max_seconds')}, or request fewer results in one run",
            ) from None


def get_stage_seconds(default_seconds: float) -> float:
    """Return how long an iterative stage that starts now may run; `default_seconds` if the run has no deadline."""
    if (deadline := current_deadline.get()) is None:
        return default_seconds
    return max(deadline.get_remaining_seconds() - _RESERVED_FRACTION * deadline.max_seconds, 0)


def get_available_memory() -> int:
    """Return the bytes that may still be allocated: the limit less the run's current use, DuckDB's included.

    Without a limit, it is half of the physical memory.
    """
    if (memory := _current_memory.get()) is None:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2 if hasattr(os, "sysconf") else 2**32
    return max(memory.limit_bytes - max(memory.get_used_bytes(), 0), 0)


def get_batch_memory() -> int:
    """Return the bytes to plan a batch for: the available memory, less the headroom for what no estimate counts."""
    memory, available_bytes = _current_memory.get(), get_available_memory()
    return subtract_headroom(available_bytes, memory.limit_bytes if memory else available_bytes)


def require_memory(byte_count: float, location: str, purpose: str, fix: str = "") -> None:
    """Raise `MemoryLimitError` unless `byte_count` more bytes fit. `purpose` is a noun phrase for their use.

    A large allocation starts a long computation, so this also checks the deadline.
    """
    check_deadline(f"working on {location}")
    if byte_count <= get_available_memory():
        return
    # A run collects garbage rarely, so the arrays of an earlier fold or scenario may still be held by cycles.
    gc.collect()
    if byte_count > (available_bytes := get_available_memory()):
        problem = f"{purpose} would take {format_shortage(byte_count, available_bytes)}"
        raise MemoryLimitError(
            location,
            problem,
            f"{fix}; or raise {format_option('memory_limit')}" if fix else f"raise {format_option('memory_limit')}",
        )


def rebalance_database_memory(database: Database, reserved_bytes: int = 0) -> None:
    """Limit DuckDB to the memory that arrays neither hold now nor will take as `reserved_bytes`. It spills the rest.

    It takes the headroom in that share only for work that cannot spill. A caller's connection keeps its settings.
    """
    if (memory := _current_memory.get()) and database.owned:
        share_bytes = _compute_database_share(database, memory, reserved_bytes)
        database.limit_memory(subtract_headroom(share_bytes, memory.limit_bytes), share_bytes)


def release_database_memory(database: Database) -> None:
    """Make DuckDB spill its tables, and take memory again only for work that cannot spill, until it is rebalanced."""
    if (memory := _current_memory.get()) and database.owned:
        share_bytes = _compute_database_share(database, memory, reserved_bytes=0)
        database.limit_memory(min(MIN_DATABASE_BYTES, share_bytes), share_bytes)


def _compute_database_share(database: Database, memory: _MemoryBudget, reserved_bytes: int) -> int:
    ((database_bytes,),) = database.fetch_rows(build.template("SELECT sum(memory_usage_bytes) FROM duckdb_memory()"))
    return min(max(database_bytes + get_available_memory() - reserved_bytes, MIN_DATABASE_BYTES), memory.limit_bytes)


def format_shortage(byte_count: float, available_bytes: int) -> str:
    return f"about {byte_count / 1e6:,.0f} MB of memory, and the limit leaves {available_bytes / 1e6:,.0f} MB"


@contextmanager
def exclude_from_budget() -> Iterator[None]:
    """Charge neither the block's time nor its memory to the run. It is for loading and compiling Numba kernels."""
    deadline, memory = current_deadline.get(), _current_memory.get()
    remaining_seconds, used_bytes = get_remaining_seconds(), memory.get_used_bytes() if memory else 0
    try:
        yield
    finally:
        if deadline:
            deadline.expiry_time += remaining_seconds - deadline.get_remaining_seconds()
        if memory:
            memory.baseline_bytes += memory.get_used_bytes() - used_bytes


def _get_resident_bytes() -> int:

    return psutil.Process().memory_info().rss
