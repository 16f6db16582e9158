"""The structures that all Hessians of one density share, and the choice of how to solve with them."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
lazy from scipy.sparse import csr_array

from prmdb.arrays import BoolArray, FloatArray
from prmdb.budget import get_available_memory
from prmdb.engines.gaussian.cholesky import CholeskyFactor
from prmdb.engines.gaussian.conjugate_gradients import IterativeFactor
from prmdb.engines.gaussian.errors import NotPositiveDefiniteError
from prmdb.engines.gaussian.hessian import HessianAssembler
from prmdb.engines.gaussian.ordering import FillLimitError
from prmdb.engines.gaussian.symbolic import SymbolicFactor, SymmetricPattern

type Factor = CholeskyFactor | IterativeFactor

MAX_CHOLESKY_FLOPS = 5e11
# An entry is held by the current factor, by the previous one, by the selected inverse and by a front.
_BYTES_PER_ENTRY = 32
# The preconditioner keeps the partial correlations above this, such as those along a chain.
_MIN_STRONG_CORRELATION = 0.25


class HessianAnalysis:
    """Builds the assembler and the symbolic factor for the predictor `pairs`, each on first use.

    Attributes:
        max_flop_count: The cost of a factorization beyond which conjugate gradients replace it. A caller that
            accepts stochastic covariances may lower it before the first fit.
    """

    def __init__(self, size: int, pairs: Sequence[tuple[csr_array, csr_array]]) -> None:
        self._size, self._pairs = size, pairs
        self.max_flop_count = MAX_CHOLESKY_FLOPS
        self._strong_entries: tuple[BoolArray, SymbolicFactor] | None = None

    @cached_property
    def assembler(self) -> HessianAssembler:
        return HessianAssembler(self._size, self._pairs)

    @cached_property
    def symbolic(self) -> SymbolicFactor | None:
        """The symbolic factor, or None if a factorization would take too much time or memory."""
        return plan_factorization(self.assembler.pattern, self.max_flop_count)

    def has_factor_within(self, max_flop_count: float) -> bool:
        """Return whether a factorization costs at most `max_flop_count`. If so, `symbolic` is not planned again."""
        if symbolic := plan_factorization(self.assembler.pattern, min(max_flop_count, self.max_flop_count)):
            self.symbolic = symbolic
        return symbolic is not None

    def adopt_symbolic(self, other: HessianAnalysis) -> None:
        """Reuse the symbolic factor of `other` if the patterns are equal."""
        pattern, other_pattern = self.assembler.pattern, other.assembler.pattern
        if pattern is other_pattern or np.array_equal(pattern[1:], other_pattern[1:]):
            self.symbolic = other.symbolic

    def factorize(self, values: FloatArray) -> Factor:
        """Factorize the matrix that has `values` on the assembler's pattern.

        Raises:
            NotPositiveDefiniteError: If the matrix is indefinite or numerically singular.
        """
        if self.symbolic is not None:
            return CholeskyFactor(self.symbolic, values)
        return IterativeFactor(self.assembler.pattern, values, self.build_preconditioner(values))

    def build_preconditioner(self, values: FloatArray) -> CholeskyFactor:
        """Factorize the entries that were strong in the first matrix, or failing that the diagonal."""
        pattern = self.assembler.pattern
        if self._strong_entries is None:
            is_strong = values**2 >= _MIN_STRONG_CORRELATION**2 * values[pattern.rows] * values[pattern.columns]
            is_strong[: pattern.size] = True
            if symbolic := plan_factorization(pattern.select_entries(is_strong), 1e4 * len(values)):
                self._strong_entries = is_strong, symbolic
        if self._strong_entries is not None:
            with suppress(NotPositiveDefiniteError):
                return CholeskyFactor(self._strong_entries[1], values[self._strong_entries[0]])
        is_diagonal = pattern.rows == pattern.columns
        self._strong_entries = is_diagonal, SymbolicFactor(pattern.select_entries(is_diagonal))
        return CholeskyFactor(self._strong_entries[1], values[: pattern.size])


def plan_factorization(pattern: SymmetricPattern, max_flop_count: float) -> SymbolicFactor | None:
    """Return the symbolic factor of `pattern`, unless its cost exceeds `max_flop_count` or the memory budget."""
    with suppress(FillLimitError):
        max_entries = get_available_memory() / _BYTES_PER_ENTRY
        symbolic = SymbolicFactor(pattern, max_entries, math.cbrt(3 * max_flop_count))
        if symbolic.flop_count <= max_flop_count:
            return symbolic
    return None
