"""Greedy structure learning: selects each attribute's parents by Bayesian Dirichlet score on a sample of rows.

At most one parent of an attribute has missing values, so the unobserved variables form a forest and exact inference is
linear in the row count.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from prmdb.arrays import FloatArray, IntArray

MAX_LEARNED_PARENTS = 2
_MAX_CPT_CELLS = 1_000
_QUANTILE_COUNT = 4

ParentPath = tuple[str, ...]


class CodedColumn(NamedTuple):
    """A column of a row sample. Its `codes` range from 1 to `cardinality`, and 0 means missing."""

    chain: ParentPath
    codes: IntArray
    cardinality: int
    has_missing: bool


def encode_quantiles(values: FloatArray) -> tuple[IntArray, int]:
    """Return the codes of `values` by quantile, as in `CodedColumn` with NaN for missing, and their cardinality."""
    is_known = ~np.isnan(values)
    fractions = np.arange(1, _QUANTILE_COUNT) / _QUANTILE_COUNT
    edges = np.unique(np.quantile(values[is_known], fractions)) if is_known.any() else np.empty(0)
    return np.where(is_known, np.searchsorted(edges, values) + 1, 0), len(edges) + 1


def select_parents(
    child: CodedColumn, candidates: Sequence[CodedColumn], weights: FloatArray | None = None
) -> list[ParentPath]:
    """Return the chains of the `candidates` that greedy forward selection adds as parents of `child`.

    Args:
        weights: The frequency of each row; 1 by default.
    """
    family = [child]
    while len(family) <= MAX_LEARNED_PARENTS:
        has_missing_parent = any(member.has_missing for member in family[1:])
        max_cardinality = _MAX_CPT_CELLS / math.prod(member.cardinality for member in family)
        allowed = [
            candidate
            for candidate in candidates
            if all(candidate is not member for member in family) and not (has_missing_parent and candidate.has_missing)
        ]
        allowed = [candidate for candidate in allowed if candidate.cardinality <= max_cardinality]
        shape = [member.cardinality + 1 for member in family]
        cell_indices = np.ravel_multi_index([member.codes for member in family], shape)
        gains = [
            _compute_score_gain(
                _build_contingency_table(cell_indices, shape, candidate.codes, candidate.cardinality + 1, weights)
            )
            for candidate in allowed
        ]
        # Multiple-comparison penalty: among many candidates, one will have a small gain by chance.
        if max(gains, default=0) <= math.log(1 + len(gains)):
            break
        family.append(allowed[int(np.argmax(gains))])
    return [member.chain for member in family[1:]]


def _build_contingency_table(
    cell_indices: IntArray, shape: list[int], parent_codes: IntArray, parent_size: int, weights: FloatArray | None
) -> np.ndarray:
    """Count the complete rows, with an axis for the child, for each parent selected so far, and for the new parent."""
    counts = np.bincount(
        cell_indices * parent_size + parent_codes, weights, minlength=math.prod(shape) * parent_size
    ).reshape(*shape, parent_size)
    return counts[(slice(1, None),) * counts.ndim]


def _compute_score_gain(counts: np.ndarray) -> float:
    """Return the score gained by adding the last parent. It is rounded so that ties are exact and the first candidate
    wins.
    """
    return (
        round(_compute_log_marginal_likelihood(counts) - _compute_log_marginal_likelihood(counts.sum(axis=-1)), 6)
        if counts.any()
        else 0.0
    )


def _compute_log_marginal_likelihood(counts: np.ndarray) -> float:
    """Return the log marginal likelihood of the child's values, with a Jeffreys prior on each row of its CPT."""
    nonzero_counts, configuration_counts, prior_total = counts[counts > 0], counts.sum(axis=0), len(counts) / 2
    return float(
        (gammaln(nonzero_counts + 0.5) - gammaln(0.5)).sum()
        - (gammaln(configuration_counts + prior_total) - gammaln(prior_total)).sum()
    )
