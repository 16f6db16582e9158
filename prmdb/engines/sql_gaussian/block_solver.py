"""Block conjugate gradients: several systems share each product with the precision matrix, and their directions."""

import numpy as np

from prmdb.arrays import FloatArray
from prmdb.budget import check_deadline
from prmdb.engines.sql_gaussian.precision import Precision, compute_orthonormalizer
from prmdb.errors import ToleranceError
from prmdb_sql.option_names import format_option

_MAX_ITERATIONS = 2000


def dot_columns(left: FloatArray, right: FloatArray) -> FloatArray:
    return np.einsum("ij,ij->j", left, right)


def solve_systems(
    precision: Precision, right_hand_sides: FloatArray, absolute_error: float = 0.0, relative_error: float = 0.0
) -> tuple[FloatArray, FloatArray]:
    """Return the solutions `x` of `Q x = right_hand_sides`, and the residuals.

    The `Q`-norm of each solution's error is at most `absolute_error`, or `relative_error` times its own. So the error
    of any linear form is at most that many of its posterior sds. The bound is the residual's norm under the prior
    covariance, which is at least `Q^-1`, so it holds however ill-conditioned `Q` is.
    """
    shifts, shift_products = precision.shift_basis
    lengths = shifts.T @ right_hand_sides
    solutions, residuals = shifts @ lengths, right_hand_sides - shift_products @ lengths
    directions = products = np.zeros((precision.size, 0))
    for _ in range(_MAX_ITERATIONS):
        check_deadline("solving by conjugate gradients")
        squared_bounds = np.square(precision.prior_factor.whiten(residuals)).sum(axis=0)
        squared_norms = dot_columns(solutions, right_hand_sides)
        is_active = ~(squared_bounds <= np.maximum(absolute_error**2, relative_error**2 * squared_norms))
        if not is_active.any():
            return solutions, residuals
        candidates = precision.block_factor.solve(residuals[:, is_active])
        candidates -= shifts @ (shift_products.T @ candidates)
        candidates -= directions @ (products.T @ candidates)
        del directions, products
        products = precision.multiply(candidates)
        transform = compute_orthonormalizer(candidates, products)
        directions = candidates @ transform
        del candidates
        precision.check_condition(directions)
        products = products @ transform
        # Rounding returns a part of the residuals to the span of the shifts, which no direction would remove.
        for basis, basis_products in ((directions, products), (shifts, shift_products)):
            lengths = basis.T @ residuals
            solutions += basis @ lengths
            residuals -= basis_products @ lengths
    problem = f"conjugate gradients did not converge in {_MAX_ITERATIONS:,} passes over the rows"
    raise ToleranceError("the plan", problem, f"narrow the priors, or raise {format_option('memory_limit')}")
