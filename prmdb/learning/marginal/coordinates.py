"""The coordinates in which the parameters are optimized, and the constraints that keep every distribution valid."""

from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, FloatArray
from prmdb.density.derivatives import differentiate_expression
from prmdb.density.evaluation import Evaluator
from prmdb.density.expressions import ZERO, Expression, find_leaves
from prmdb.learning.marginal.design import convert_to_dense
from prmdb.learning.marginal.group_derivatives import GroupDerivatives
from prmdb.learning.marginal.likelihood import MarginalLikelihood
from prmdb.learning.marginal.structure import iter_sign_constraints

# One step may use these fractions of the distance of a variance from 0, and of another constraint from its bound.
_MAX_VARIANCE_DECREASE, _MAX_CONSTRAINT_DECREASE = 0.99, 0.9
_MAX_LOG_STEP = 3.0


class StepLimits(NamedTuple):
    """The linear constraints `normals @ step <= distances`. Each distance is positive."""

    normals: FloatArray
    distances: FloatArray


class _Constraint(NamedTuple):
    """A function that keeps its `signs` on `rows`. `evaluator` gives it, and its derivatives by the group's terms."""

    group: GroupDerivatives
    evaluator: Evaluator
    rows: Any
    signs: FloatArray


class Coordinates:
    """Maps each parameter to the scale on which its log likelihood is closest to quadratic.

    That is the variance for a spread, on which Fisher scoring solves a balanced design in one step and can reach 0;
    the logarithm for another parameter that cannot change sign; and otherwise the parameter itself.

    Attributes:
        is_spread: Whether the parameter scales a normal sd. Its coordinate is its magnitude to a power.
        is_logarithmic: Whether the coordinate is the logarithm of the magnitude.
    """

    def __init__(self, likelihood: MarginalLikelihood) -> None:
        self._likelihood, values = likelihood, likelihood.initial_values
        self._constraints: list[_Constraint] = []
        leaf_values = likelihood.objective.density.parameters
        is_signed = np.zeros(len(values), bool)
        for group in likelihood.groups:
            indices = {term.leaf: term.indices for term in group.terms if term.matrix is None}
            for function, guard in iter_sign_constraints(group.group.log_density):
                if function in indices:
                    is_signed[indices[function]] = True
                else:
                    self._add_constraint(group, function, guard)
        self._powers = np.ones(len(values))
        self.is_spread = np.zeros(len(values), bool)
        for group in likelihood.groups:
            for term, sd_slope in zip(group.terms, group.sd_slopes, strict=True):
                if sd_slope is ZERO or term.matrix is not None or not values[index := term.indices[0]]:
                    continue
                slopes, mirrored_slopes = (
                    _evaluate_rows(Evaluator([sd_slope]), group, {**leaf_values, term.leaf.value: value})[0]
                    for value in (values[index], -values[index])
                )
                elasticities = (slopes * values[index])[slopes != 0]
                if not len(elasticities) or term.leaf in group.location_leaves:
                    continue
                if is_signed[index] and np.ptp(elasticities) < 1e-9:
                    self.is_spread[index], self._powers[index] = True, 2 * elasticities[0]
                elif (elasticities > 0).all() and np.allclose(slopes, -mirrored_slopes, atol=0):
                    self.is_spread[index], self._powers[index] = True, 2
        self.is_spread &= likelihood.is_regular
        self._powers[~self.is_spread] = 1
        self.is_logarithmic = is_signed & ~self.is_spread & (values != 0)
        self.is_nonlinear: BoolArray = self.is_spread | self.is_logarithmic
        self._signs = np.where(self.is_nonlinear, np.sign(values), 1)

    def _add_constraint(self, group: GroupDerivatives, function: Expression, guard: Expression) -> None:
        slopes = [differentiate_expression(function, term.leaf) for term in group.terms]
        if all(slope is ZERO for slope in slopes):
            return
        leaf_values = self._likelihood.objective.density.parameters
        values, is_read = _evaluate_rows(Evaluator([function, guard]), group, leaf_values)
        rows = np.flatnonzero((is_read == 1) & np.isfinite(values) & (values != 0))
        is_scalar = not find_leaves([function], "column") and all(
            term.matrix is None or slope is ZERO for term, slope in zip(group.terms, slopes, strict=True)
        )
        rows = rows[:1] if is_scalar else rows
        self._constraints.append(_Constraint(group, Evaluator([function, *slopes]), rows, np.sign(values[rows])))

    def to_coordinates(self, values: FloatArray) -> FloatArray:
        with np.errstate(all="ignore"):
            return np.where(self.is_logarithmic, np.log(values * self._signs), (values * self._signs) ** self._powers)

    def to_values(self, point: FloatArray) -> FloatArray:
        with np.errstate(all="ignore"):
            return self._signs * np.where(self.is_logarithmic, np.exp(point), point ** (1 / self._powers))

    def compute_slopes(self, values: FloatArray) -> FloatArray:
        """Return the derivative of each parameter by its coordinate."""
        with np.errstate(all="ignore"):
            spread_slopes = values / (self._powers * self.to_coordinates(values))
        return np.where(self.is_spread, spread_slopes, np.where(self.is_logarithmic, values, 1))

    def is_feasible(self, values: FloatArray) -> bool:
        leaf_values = self._get_leaf_values(values)
        return bool(np.isfinite(values).all()) and all(
            (_evaluate_rows(evaluator, group, leaf_values)[0][rows] * signs > 0).all()
            for group, evaluator, rows, signs in self._constraints
        )

    def _get_leaf_values(self, values: FloatArray) -> dict[str, Any]:
        changed = self._likelihood.get_leaf_values(values) if self._constraints else {}
        return {**self._likelihood.objective.density.parameters, **changed}

    def build_step_limits(self, values: FloatArray) -> StepLimits:
        """Return the limits of a step from `values`, in coordinates. The nonlinear constraints are linearized."""
        identity, leaf_values = np.eye(len(values)), self._get_leaf_values(values)
        normals = [-identity[self.is_spread], identity[self.is_logarithmic], -identity[self.is_logarithmic]]
        distances = [
            _MAX_VARIANCE_DECREASE * self.to_coordinates(values)[self.is_spread],
            np.full(2 * self.is_logarithmic.sum(), _MAX_LOG_STEP),
        ]
        for group, evaluator, rows, signs in self._constraints:
            margins, *slopes = (array[rows] * signs for array in _evaluate_rows(evaluator, group, leaf_values))
            jacobian = np.zeros((len(rows), len(values)))
            for term, slope in zip(group.terms, slopes, strict=True):
                matrix = 1 if term.matrix is None else convert_to_dense(term.matrix[rows])
                jacobian[:, term.indices] += slope[:, None] * matrix
            normals.append(-jacobian * self.compute_slopes(values))
            distances.append(_MAX_CONSTRAINT_DECREASE * margins)
        return StepLimits(np.concatenate(normals), np.concatenate(distances))


def _evaluate_rows(evaluator: Evaluator, group: GroupDerivatives, leaf_values: Any) -> list[FloatArray]:
    """Evaluate functions of the columns and the parameters on each row of `group`."""
    arrays = evaluator(
        lambda leaf: (
            group.group.columns[leaf.value] if leaf.operator == "column" else np.float64(leaf_values[leaf.value])
        )
    )
    return [np.broadcast_to(array, group.group.row_count) for array in arrays]
