"""Evaluation of CPDs that read named parameters, and their finite-difference derivatives."""

from itertools import compress
from typing import NamedTuple

import numpy as np

from prmdb.arrays import FloatArray, IntArray, concat_ints
from prmdb.ir import cpd_evaluation
from prmdb.ir.cpd_evaluation import (
    BATCH_SIZE,
    CACHE_BATCH_CELLS,
    InvalidCpdError,
    ParentConfigurations,
    select_configurations,
)
from prmdb.ir.templates import DiscreteDomain, FactorTemplate, ParameterAnnotation
from prmdb.learning.parameters.marking import find_parameters
from prmdb.learning.parameters.partial_evaluation import PartiallyEvaluatedCpd
from prmdb.skeleton.rows import make_symbol
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database

# From this many probabilities, each point is evaluated separately, with the parameters as constants.
_MIN_SEPARATE_SIZE = 2**15
# A step is small enough if no probability changes by more than this. If none is, the CPD is discontinuous there.
_MAX_SMOOTH_CHANGE, _INITIAL_STEP_SIZE, _MIN_STEP_SIZE = 1e-5, 1e-6, 1e-13
# Smaller differences count as 0. As a derivative, rounding error would let an ineffective parameter diverge.
_ROUNDING_ERROR = 2e-14


class ParameterSymbol(NamedTuple):
    name: str


class ParametricCpd:
    """A template's CPD as a function of the parameter values.

    Attributes:
        parameter_indices: The indices of the parameters that the CPD reads.
        cell_indices: Its cells in the ground tables, with a row per parent configuration. Such matrices are stored in
            column-major order, since NumPy is slow along a short contiguous axis.
        cache_bytes: The memory of the cached subexpressions that read no parameter.
    """

    def __init__(
        self,
        database: Database,
        template: FactorTemplate,
        start: int,
        cells: ParentConfigurations,
        rows: IntArray,
        names: list[str],
    ) -> None:
        used_names, state_count = find_parameters(*template.get_expressions()), len(template.declared_states or ())
        self.parameter_indices = concat_ints([index for index, name in enumerate(names) if name in used_names])
        self.cell_indices = (start + state_count * rows + np.arange(state_count)[:, None]).T
        self._database, self._cells = database, select_configurations(cells, rows)
        self._names = [names[index] for index in self.parameter_indices]
        self._relative_step_sizes = np.full(len(self.parameter_indices), _INITIAL_STEP_SIZE)
        self._template = template.replace(cpd=template.cpd.rewrite_expressions(self._replace_parameter))
        self._partial_cpd = PartiallyEvaluatedCpd(self._template, self._cells, list(map(ParameterSymbol, self._names)))
        self.cache_bytes = self._partial_cpd.cache_bytes

    def _replace_parameter(self, subexpression: SqlExpr) -> SqlExpr | None:
        parameter = build.get_annotation(subexpression, ParameterAnnotation)
        return make_symbol(ParameterSymbol(parameter.name)) if parameter and parameter.name in self._names else None

    def compute_initial_logs(self, values: FloatArray, cells: FloatArray) -> FloatArray:
        """Return the log CPT of the ground tables `cells` under `values`, with the rounding of later evaluations."""
        logs = self._partial_cpd.evaluate_points(values[None, self.parameter_indices])
        return cells[self.cell_indices] if logs is None else logs[0]

    def compute_log_probabilities(self, values: FloatArray) -> FloatArray:
        """Return the log CPT under the parameter `values`. Raises `InvalidCpdError` if they give no valid
        distribution.
        """
        return self._evaluate_points(values[None, self.parameter_indices])[0]

    def _evaluate_points(self, points: FloatArray) -> FloatArray:
        if (logs := self._partial_cpd.evaluate_points(points)) is not None:
            return logs
        if self.cell_indices.size >= _MIN_SEPARATE_SIZE:
            tables = list(map(self._evaluate_point, points))
            return np.array(tables) if tables[1:] else tables[0][None]
        point_indices, rows = np.divmod(np.arange(len(points) * self._cells.size), self._cells.size)
        # Each parameter is one more parent, whose states are its values at the points.
        varied = {
            ParameterSymbol(name): (DiscreteDomain(tuple(column.tolist()), "DOUBLE"), point_indices)
            for name, column in zip(self._names, points.T, strict=True)
        }
        cells = select_configurations(self._cells, rows)
        logs = cpd_evaluation.compute_log_probabilities(
            self._database, self._template, cells._replace(parents={**cells.parents, **varied})
        )
        return logs.reshape(len(points), *self.cell_indices.shape)

    def _evaluate_point(self, point: FloatArray) -> FloatArray:
        constants = {
            ParameterSymbol(name): build.literal(value) for name, value in zip(self._names, point.tolist(), strict=True)
        }
        cells = self._cells._replace(column_inputs={**self._cells.column_inputs, **constants})
        return cpd_evaluation.compute_log_probabilities(self._database, self._template, cells)

    def compute_derivatives(self, values: FloatArray, logs: FloatArray) -> tuple[FloatArray, IntArray]:
        """Differentiate the log CPT `logs` at `values` by finite differences.

        Returns:
            The derivatives by each of `parameter_indices`, and the parameters in which the CPD is discontinuous here.
        """
        point = values[self.parameter_indices]
        derivatives = np.zeros((len(point), *logs.T.shape)).swapaxes(1, 2)
        scales = np.maximum(abs(point), 1)
        step_sizes, pending = self._relative_step_sizes * scales, np.arange(len(point))
        batch_size = max(1, BATCH_SIZE // logs.size)
        while len(batch := pending[abs(step_sizes[pending]) > _MIN_STEP_SIZE * scales[pending]][:batch_size]):
            differences = self._evaluate_perturbed(point, step_sizes, batch)
            changes = _subtract_logs(differences, logs)
            is_smooth = changes <= _MAX_SMOOTH_CHANGE
            for index, difference in zip(batch[is_smooth], compress(differences, is_smooth), strict=True):
                np.divide(difference, step_sizes[index], out=derivatives[index])
            # The next call skips the steps that were too large, unless this one was far smaller than necessary.
            next_step_sizes = (
                abs(step_sizes[batch]) / scales[batch] * np.where(changes < _MAX_SMOOTH_CHANGE / 1000, 100, 1)
            )
            self._relative_step_sizes[batch[is_smooth]] = np.minimum(next_step_sizes[is_smooth], _INITIAL_STEP_SIZE)
            step_sizes[batch] /= 100
            pending = np.setdiff1d(pending, batch[is_smooth])
        return derivatives, self.parameter_indices[pending]

    def _evaluate_perturbed(self, point: FloatArray, step_sizes: FloatArray, indices: IntArray) -> FloatArray:
        """Evaluate `point` with each parameter of `indices` perturbed by its entry in `step_sizes`.

        A step that gives an invalid CPD is negated in place. If that is invalid too, its log probabilities are NaN.
        """
        try:
            return self._evaluate_points(point + np.diag(step_sizes)[indices])
        except InvalidCpdError:
            if len(indices) > 1:
                return np.concatenate(
                    [self._evaluate_perturbed(point, step_sizes, single_index) for single_index in indices[:, None]]
                )
        step_sizes[indices] *= -1
        try:
            return self._evaluate_points(point + np.diag(step_sizes)[indices])
        except InvalidCpdError:
            return np.full((1, *self.cell_indices.shape), np.nan)


def _subtract_logs(perturbed_logs: FloatArray, logs: FloatArray) -> FloatArray:
    """Subtract `logs` from each of `perturbed_logs` in place, and return each one's largest change of a probability.

    A difference that is infinite or mere rounding error becomes 0. The change of an invalid CPD is 1.
    """
    changes, batch_rows = np.zeros(len(perturbed_logs)), max(1, CACHE_BATCH_CELLS // perturbed_logs[:, 0].size)
    for first_row in range(0, len(logs), batch_rows):
        rows = slice(first_row, first_row + batch_rows)
        differences = perturbed_logs[:, rows]
        changes = np.maximum(changes, abs(np.exp(differences) - np.exp(logs[rows])).max(axis=(1, 2)))
        with np.errstate(invalid="ignore"):
            differences -= logs[rows]
        differences[~np.isfinite(differences) | (abs(differences) < _ROUNDING_ERROR * (1 + abs(logs[rows])))] = 0
    return np.nan_to_num(changes, nan=1)
