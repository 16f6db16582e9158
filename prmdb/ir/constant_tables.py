"""CPTs whose entries are known without evaluating SQL. Attributes with equal tables share one."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from prmdb.arrays import FloatArray
from prmdb.skeleton.checks import IntegrityCheck

SUM_TOLERANCE = 1e-5


class ConstantTable:
    """A CPT over the declared states of parents on the same row, which is the same on every row.

    Args:
        shape: The state count of each parent, from the last parent to the first, and then that of the child.
        load_probabilities: Returns an array of that shape, or None if only the CPD's SQL can compute it.
        implied_check: The check of a stored table that cannot fail if `load_probabilities` returns an array.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        load_probabilities: Callable[[], FloatArray | None],
        implied_check: IntegrityCheck | None = None,
    ) -> None:
        self.shape, self._load_probabilities, self._implied_check = shape, load_probabilities, implied_check
        # The stride of each parent in the flattened table, from the first parent. One with a single state has none.
        self.parent_strides = [
            math.prod(shape[axis + 1 :]) * (shape[axis] > 1) for axis in reversed(range(len(shape) - 1))
        ]

    def satisfies_check(self, check: IntegrityCheck) -> bool:
        """Return whether loading the table shows that `check` passes, so that it needs no statement."""
        return check is self._implied_check and self.log_probabilities is not None

    @cached_property
    def log_probabilities(self) -> FloatArray | None:
        """The normalized table, or None if the CPD's SQL must be evaluated, which also reports an invalid entry."""
        if (probabilities := self._load_probabilities()) is None:
            return None
        with np.errstate(all="ignore"):
            totals = probabilities.sum(axis=-1, keepdims=True)
            is_valid = probabilities.min() >= 0 and abs(totals - 1).max() <= SUM_TOLERANCE
            return np.log(probabilities) - np.log(totals) if is_valid else None
