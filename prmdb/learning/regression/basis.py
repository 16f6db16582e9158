"""Turns the columns of a regression term into a sparse design block and its penalties.

A float column is a number, with NaN for NULL, and its effect is piecewise linear between knots. An integer column holds
non-negative level codes, of which NULL is one like any other. A term of several columns is their interaction.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy import sparse

_MIN_KNOT_COUNT = 5
_MAX_KNOT_COUNT = 16
_MAX_INTERACTION_KNOT_COUNT = 6


class Spline(NamedTuple):
    """One coefficient for each knot, and then one for NULL if `has_null`. Beyond the knots the effect is constant."""

    knots: np.ndarray
    has_null: bool

    @property
    def size(self) -> int:
        return len(self.knots) + self.has_null

    def encode_values(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the two coefficients that each of `values` reads, and their weights."""
        is_null = np.isnan(values)
        knot_count = len(self.knots)
        indices, weights = np.zeros((len(values), 2), np.int32), np.zeros((len(values), 2))
        if knot_count:
            positions = np.interp(np.where(is_null, self.knots[0], values), self.knots, np.arange(knot_count))
            indices[:, 0] = np.clip(positions.astype(np.int32), 0, max(knot_count - 2, 0))
            indices[:, 1] = np.minimum(indices[:, 0] + 1, knot_count - 1)
            weights[:, 1] = positions - indices[:, 0]
            weights[:, 0] = 1 - weights[:, 1]
        indices[is_null] = self.size - 1
        weights[is_null] = (float(self.has_null), 0.0)
        return indices, weights

    def build_difference_penalties(self) -> list[np.ndarray]:
        """Return the penalties on the steps between knots and on the changes of slope, where there are any."""
        steps = np.diff(np.eye(len(self.knots), self.size), axis=0)
        gaps = np.diff(self.knots)
        # The harmonic mean of two gaps bounds the entries, however unevenly the knots are spaced.
        local_gaps = 2 / (1 / gaps[1:] + 1 / gaps[:-1])
        bends = np.diff(steps / gaps[:, None], axis=0) * local_gaps[:, None]
        return [differences.T @ differences for differences in (steps, bends) if len(differences)]


class TermBasis(NamedTuple):
    """The coefficients of a term: a block of `block_size` for each row of `levels`.

    `levels` has a column for each integer column of the term, and its rows are the combinations of codes that occur,
    sorted. A term with no integer column has one empty row. A block is the tensor product of `splines`, in C order.
    Each of `penalties` applies to every block, with a strength that is fitted. `centering` is the combination of a
    block's coefficients that is held at 0, because the intercept would absorb it.
    """

    levels: np.ndarray
    splines: tuple[Spline, ...]
    penalties: tuple[np.ndarray, ...]
    centering: np.ndarray | None

    @property
    def block_size(self) -> int:
        return math.prod(spline.size for spline in self.splines)

    @property
    def size(self) -> int:
        return len(self.levels) * self.block_size

    def build_penalty(self, strengths: np.ndarray, total_weight: float) -> np.ndarray:
        """Return the prior precision of one block, with `strengths` for `penalties`, on rows of `total_weight`."""
        penalty = np.zeros((self.block_size, self.block_size))
        for strength, component in zip(strengths, self.penalties, strict=True):
            penalty += strength * component
        if self.centering is not None:
            penalty += max(total_weight, 1.0) * np.outer(self.centering, self.centering)
        return penalty

    def build_design(self, columns: Sequence[np.ndarray]) -> sparse.csr_array:
        """Return the rows x `size` design block. A combination of levels that is not in `levels` has no effect."""
        numbers, codes = _split_columns(columns)
        row_count = len(columns[0])
        level_indices = _find_levels(self.levels, codes) if codes else np.zeros(row_count, np.int32)
        indices = np.maximum(level_indices, 0).astype(np.int32)[:, None]
        weights = (level_indices >= 0).astype(float)[:, None]
        for spline, values in zip(self.splines, numbers, strict=True):
            knot_indices, knot_weights = spline.encode_values(values)
            shape = (row_count, 2 * indices.shape[1])
            indices = (indices[:, :, None] * spline.size + knot_indices[:, None, :]).reshape(shape)
            weights = (weights[:, :, None] * knot_weights[:, None, :]).reshape(shape)
        row_starts = np.arange(row_count + 1, dtype=np.int32) * indices.shape[1]
        design = sparse.csr_array((weights.ravel(), indices.ravel(), row_starts), shape=(row_count, self.size))
        design.eliminate_zeros()
        return design


def build_basis(columns: Sequence[np.ndarray], weights: np.ndarray | None = None) -> TermBasis:
    """Choose the knots and the levels of the term over `columns`, from at least one training row."""
    numbers, codes = _split_columns(columns)
    weights = np.ones(len(columns[0])) if weights is None else weights
    max_knot_count = _MAX_KNOT_COUNT if len(columns) == 1 else _MAX_INTERACTION_KNOT_COUNT
    knot_count = min(max(round(weights.sum() ** (1 / 3)), _MIN_KNOT_COUNT), max_knot_count)
    splines = tuple(Spline(_choose_knots(values, weights, knot_count), _has_null(values)) for values in numbers)
    levels = np.zeros((1, 0), np.int64)
    if codes:
        sizes = [int(column.max()) + 1 for column in codes]
        levels = np.column_stack(np.unravel_index(np.unique(np.ravel_multi_index(codes, sizes)), sizes))
    if len(columns) == 1 and splines:
        return _build_smooth_basis(levels, splines[0], numbers[0], weights)
    identities: list[np.ndarray] = [np.eye(spline.size) for spline in splines]
    penalties: list[np.ndarray] = [np.eye(math.prod(spline.size for spline in splines))]
    for index, spline in enumerate(splines):
        for penalty in spline.build_difference_penalties():
            penalties.append(reduce(np.kron, [*identities[:index], penalty, *identities[index + 1 :]]))
    return TermBasis(levels, splines, tuple(penalties), None)


def _build_smooth_basis(levels: np.ndarray, spline: Spline, values: np.ndarray, weights: np.ndarray) -> TermBasis:
    penalties = spline.build_difference_penalties()
    if spline.has_null:
        penalties.append(np.diag(np.arange(spline.size) == spline.size - 1).astype(float))
    if not len(spline.knots):
        return TermBasis(levels, (spline,), tuple(penalties), None)
    indices, knot_weights = spline.encode_values(values)
    totals = np.bincount(indices.ravel(), (knot_weights * weights[:, None]).ravel(), spline.size)
    totals[len(spline.knots) :] = 0
    return TermBasis(levels, (spline,), tuple(penalties), totals / totals.sum())


def _split_columns(columns: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    numbers = [column for column in columns if column.dtype.kind == "f"]
    return numbers, [column.astype(np.int64, copy=False) for column in columns if column.dtype.kind != "f"]


def _has_null(values: np.ndarray) -> bool:
    return bool(np.isnan(values).any() or not np.isfinite(values).any())


def _find_levels(levels: np.ndarray, codes: list[np.ndarray]) -> np.ndarray:
    """Return the index in `levels` of each row's combination of `codes`, or -1."""
    # The last code of each column stands for all those above the largest in `levels`.
    sizes = tuple(levels.max(axis=0) + 2)
    level_keys = np.ravel_multi_index(tuple(levels.T), sizes)
    keys = np.ravel_multi_index(codes, sizes, mode="clip")
    indices = np.minimum(np.searchsorted(level_keys, keys), len(level_keys) - 1)
    return np.where(level_keys[indices] == keys, indices, -1)


def _choose_knots(values: np.ndarray, weights: np.ndarray, knot_count: int) -> np.ndarray:
    """Return knots at quantiles of `values`, and one more beyond each end.

    No row reads the two outer knots, so the penalties decide them: a straight trend continues, and an irregular one
    levels off.
    """
    is_usable = np.isfinite(values) & (weights > 0)
    distinct_values, inverse = np.unique(values[is_usable], return_inverse=True)
    if len(distinct_values) <= 2:
        return distinct_values
    masses = np.bincount(inverse, weights[is_usable])
    # The cap keeps one frequent value, such as 0, from taking most of the knots.
    masses = np.minimum(masses, np.sort(masses)[:-1].sum() / knot_count)
    quantiles = np.cumsum(masses) / masses.sum()
    knots = distinct_values
    if len(distinct_values) > knot_count:
        uniform = np.linspace(0, 1, knot_count)[1:-1]
        # The knots are denser in the tails, where a skewed number has most of its range.
        inner_quantiles = 0.3 * uniform + 0.7 * np.sin(uniform * np.pi / 2) ** 2
        knots = np.unique(distinct_values[np.r_[0, np.searchsorted(quantiles, inner_quantiles), -1]])
    margin = np.ptp(distinct_values[np.searchsorted(quantiles, [0.02, 0.98])])
    return _round_knots(np.unique(np.r_[knots[0] - margin, knots, knots[-1] + margin]))


def _round_knots(knots: np.ndarray) -> np.ndarray:
    """Round each knot by at most 0.5% of the gap to its nearest neighbor, so that it is short when written."""
    gaps = np.diff(knots)
    digits = 2 - np.floor(np.log10(np.minimum(np.r_[gaps[0], gaps], np.r_[gaps, gaps[-1]])))
    return np.array([round(float(knot), max(int(count), 0)) for knot, count in zip(knots, digits, strict=True)])
