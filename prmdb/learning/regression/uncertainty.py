"""The variance that the uncertainty of a real regression's effects adds to the prediction of a new row.

Each term's posterior is taken given the other terms, so the variances add up as the effects do, and the cost is linear
in the rows and in the levels.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from prmdb.arrays import FloatArray
from prmdb.learning.regression.basis import TermBasis
from prmdb.learning.regression.curvature import compute_level_blocks


class TermVariances(NamedTuple):
    """The posterior variance of each coefficient, and the mean variance of the effect of a level with no training row.

    Both are in units of the residual variance. `new_level` is 0 for a term with no levels.
    """

    coefficients: FloatArray
    new_level: float


def compute_term_variances(
    basis: TermBasis, design: sparse.csr_array, strengths: FloatArray, weights: FloatArray
) -> TermVariances:
    total_weight = float(weights.sum())
    penalty = basis.build_penalty(strengths, total_weight)
    (blocks,) = compute_level_blocks(design, basis.block_size, weights[None])
    variances = np.diagonal(np.linalg.inv(blocks + penalty), axis1=1, axis2=2).ravel()
    level_count, level_column_count = basis.levels.shape
    if not level_column_count:
        return TermVariances(variances, 0.0)
    prior_variance = float(np.vdot(np.linalg.inv(penalty), blocks.sum(axis=0))) / total_weight
    # The pooled effect is itself estimated from `level_count` levels.
    return TermVariances(variances, prior_variance * (1 + 1 / level_count))
