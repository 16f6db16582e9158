"""Keeps short BLAS calls on one thread.

NumPy and SciPy each have a BLAS with its own pool of threads, which spin after a call. When short calls alternate
between the two, each pool waits for the cores that the other holds, and the work takes several times longer.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import Any

lazy from threadpoolctl import ThreadpoolController

# About half a second of one core, which is several times longer than an idle pool spins.
MIN_THREADED_FLOPS = 2e10
# The thread count outside the outermost `limit_blas_threads` block.
_outer_thread_count: ContextVar[int | None] = ContextVar("outer_thread_count", default=None)


@cache
def _find_blas_libraries() -> Any:
    # Only libraries that are loaded can be found.
    import_module("scipy.linalg")
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def limit_blas_threads(flop_count: float = 0) -> Iterator[None]:
    """Give BLAS one thread, or all that the caller allows if `flop_count` is large enough to gain from them."""
    libraries = _find_blas_libraries()
    outer_count = _outer_thread_count.get() or min((info["num_threads"] for info in libraries.info()), default=1)
    thread_count = outer_count if flop_count >= MIN_THREADED_FLOPS else 1
    with _outer_thread_count.set(outer_count), libraries.limit(limits=thread_count):
        yield
