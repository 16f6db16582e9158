"""Depth-first processing of batches, in which a failed batch is replaced by its parts to isolate the cause."""

from collections.abc import Iterable, Iterator, Sized

from prmdb.arrays import IntArray


class BatchStack[Batch: Sized]:
    """The pending batches. Iteration removes each in turn, including those that are pushed meanwhile."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        self._pending: list[Batch] = []
        self.push_batches(batches)

    def __iter__(self) -> Iterator[Batch]:
        while self._pending:
            yield self._pending.pop()

    def push_batches(self, batches: Iterable[Batch]) -> None:
        """Schedule the non-empty `batches`, in their order, before every pending batch."""
        self._pending += [batch for batch in batches if len(batch)][::-1]


def bisect_batch(batch: IntArray) -> list[IntArray]:
    """Return the two halves of `batch`, or an empty list if it has a single element.

    >>> import numpy as np
    >>> bisect_batch(np.arange(3)), bisect_batch(np.arange(1))
    ([array([0, 1]), array([2])], [])
    """
    middle = (len(batch) + 1) // 2
    return [batch[:middle], batch[middle:]] if len(batch) > 1 else []
