"""Quadratic models of the log likelihood: their regularization, their secant updates and their constrained maximum."""

from typing import NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, FloatArray
from prmdb.learning.marginal.coordinates import StepLimits

# The least eigenvalue of an information matrix with a unit diagonal that is not rounding error.
MIN_EIGENVALUE = 1e-11


class Step(NamedTuple):
    """A change of coordinates, its predicted `gain` in log likelihood, and the normals of the limits that it meets."""

    changes: FloatArray
    gain: float
    active_normals: FloatArray


def compute_inverse_root(information: FloatArray, is_free: BoolArray) -> FloatArray:
    """Return `R` such that `R R^T` is the inverse of the block `is_free`, with its eigenvalues made positive."""
    scales = np.abs(information.diagonal()[is_free]) ** -0.5
    eigenvalues, eigenvectors = np.linalg.eigh(information[np.ix_(is_free, is_free)] * np.outer(scales, scales))
    root = np.zeros((len(is_free), len(scales)))
    root[is_free] = scales[:, None] * eigenvectors / np.sqrt(np.maximum(np.abs(eigenvalues), MIN_EIGENVALUE))
    return root


def apply_secant_update(information: FloatArray, changes: FloatArray, gradient_decrease: FloatArray) -> FloatArray:
    """Return the BFGS update of `information`, or `information` itself if a curvature is not positive."""
    predicted = information @ changes
    curvature, predicted_curvature = changes @ gradient_decrease, changes @ predicted
    if not min(curvature, predicted_curvature) > 0:
        return information
    return (
        information
        + np.outer(gradient_decrease, gradient_decrease) / curvature
        - np.outer(predicted, predicted) / predicted_curvature
    )


def solve_limited_step(inverse_root: FloatArray, gradient: FloatArray, limits: StepLimits) -> Step:
    """Maximize the quadratic model by a primal active-set method, in the coordinates that `inverse_root` whitens."""
    optimum, normals = inverse_root.T @ gradient, limits.normals @ inverse_root
    position, slacks, active = np.zeros(len(optimum)), limits.distances.copy(), list[int]()
    for _ in range(len(optimum)):
        basis = np.linalg.qr(normals[active].T, "complete").Q[:, len(active) :]
        direction = basis @ (basis.T @ (optimum - position))
        rates = normals @ direction
        # A limit that repeats the active ones has a rate of 0, up to rounding error.
        rates[rates < 1e-10 * np.linalg.norm(normals, axis=1) * np.linalg.norm(direction)] = 0
        fractions = np.divide(np.maximum(slacks, 0), rates, out=np.full(len(rates), np.inf), where=rates > 0)
        fraction = fractions.min(initial=1)
        position, slacks = position + fraction * direction, slacks - fraction * rates
        if fraction == 1:
            break
        active.append(int(fractions.argmin()))
    return Step(inverse_root @ position, float(position @ (optimum - position / 2)), limits.normals[active])
