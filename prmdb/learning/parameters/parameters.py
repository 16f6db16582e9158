"""The prior of the named parameters, and their M-step by Fisher scoring."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, FloatArray
from prmdb.budget import require_memory
from prmdb.ir.cpd_evaluation import InvalidCpdError
from prmdb.ir.templates import FactorTemplate
from prmdb.learning.parameters.formulas import ParametricCpd
from prmdb.learning.parameters.marking import find_parameters
from prmdb.learning.parameters.tables import CptLayouts
from prmdb_sql.database import Database

_MAX_STEP_HALVINGS = 30
_SCORE_BATCH_CELLS = 2**16
# The Fisher information vanishes where a distribution saturates. This share of the empirical information does not.
_EMPIRICAL_INFORMATION_WEIGHT = 1e-8
# Marquardt's damping, which suppresses directions that consist of the rounding errors of saturated probabilities.
_DAMPING = 0.01
# The scale of a parameter's tail prior, as a multiple of its typical size.
_PRIOR_WIDTH = 2
# A parameter is unbounded if this multiple of it costs the data less than this much log probability.
_FAR_MULTIPLE, _MAX_FAR_LOSS = 16, 2.0
# Arrays of one float for each cell that a fit holds at its peak, apart from two sets of derivatives.
_WORKING_ARRAYS = 16


class ParameterState(NamedTuple):
    """Values of the named parameters, and the log probabilities of each parametric CPD under them."""

    values: FloatArray
    logs: list[FloatArray]


class NamedParameters:
    """The named parameters that are fitted, with their prior.

    The prior of each is one pseudo-observation, drawn from the model as written, in the cells that the parameter
    affects. That keeps it off the boundary, whatever its units. The pseudo-observation's log loss enters as log(1 +
    loss), so the data can override a poor initial value. That loss is bounded where the distribution has a limit, as
    when a spread grows, so a tail prior keeps the parameter finite there: -log(1 + z^4) / 4, where z is its scaled
    distance from the initial value.
    """

    def __init__(
        self,
        database: Database,
        cpt_layouts: CptLayouts,
        is_table_row: Mapping[FactorTemplate, BoolArray],
        initial_values: Mapping[str, float],
        cells: FloatArray,
    ) -> None:
        self.names, self.cpds = list(initial_values), list[ParametricCpd]()
        for template, (start, configurations) in cpt_layouts.items():
            rows = np.flatnonzero(~is_table_row.get(template, np.zeros(configurations.size, bool)))
            if len(rows) and find_parameters(*template.get_expressions()) & initial_values.keys():
                self.cpds.append(ParametricCpd(database, template, start, configurations, rows, self.names))
        cell_count = sum(cpd.cell_indices.size for cpd in self.cpds)
        require_memory(
            8 * sum(cpd.cell_indices.size * (_WORKING_ARRAYS + 2 * len(cpd.parameter_indices)) for cpd in self.cpds)
            + sum(cpd.cache_bytes for cpd in self.cpds),
            "learn",
            f"fitting parameters to {cell_count:,} probabilities",
            "round the real columns that a `p` reads, so that rows share their probabilities",
        )
        values = np.array(list(initial_values.values()), float)
        self.initial_state = ParameterState(values, [cpd.compute_initial_logs(values, cells) for cpd in self.cpds])
        self.is_discontinuous = np.zeros(len(initial_values), bool)
        self._cached_derivatives: tuple[ParameterState, list[FloatArray]] | None = None
        self._cached_losses: tuple[ParameterState, FloatArray] | None = None
        self._initial_probabilities = list(map(np.exp, self.initial_state.logs))
        is_affected = [(derivatives != 0).any(axis=2) for derivatives in self.compute_derivatives(self.initial_state)]
        counts = self._sum_by_parameter([mask.sum(axis=1) for mask in is_affected])
        # A parameter with no effect yet, as in a product of zeros, has its prior spread over all cells that read it.
        is_affected = [
            mask | (counts[cpd.parameter_indices] == 0)[:, None] for cpd, mask in self._zip_cpds(is_affected)
        ]
        counts = self._sum_by_parameter([mask.sum(axis=1) for mask in is_affected])
        self._prior_weights = [mask / counts[cpd.parameter_indices, None] for cpd, mask in self._zip_cpds(is_affected)]
        with np.errstate(divide="ignore"):
            self.typical_sizes = np.maximum(
                abs(self.initial_state.values), self.compute_unit_information(self.initial_state) ** -0.5
            )
        self._prior_scales = _PRIOR_WIDTH * self.typical_sizes

    def _zip_cpds(self, arrays: list[Any]) -> list[tuple[ParametricCpd, Any]]:
        return list(zip(self.cpds, arrays, strict=True))

    def _sum_by_parameter(self, arrays: list[FloatArray]) -> FloatArray:
        total = np.zeros(len(self.names))
        for cpd, array in self._zip_cpds(arrays):
            total[cpd.parameter_indices] += array
        return total

    def evaluate_values(self, values: FloatArray) -> ParameterState | None:
        """Return the state for `values`, or None if they give an invalid CPD or make a possible cell impossible."""
        if np.array_equal(values, self.initial_state.values):
            return self.initial_state
        try:
            parameter_state = (
                ParameterState(values, [cpd.compute_log_probabilities(values) for cpd in self.cpds])
                if np.isfinite(values).all()
                else None
            )
        except InvalidCpdError:
            return None
        return parameter_state if parameter_state and np.isfinite(self.compute_log_prior(parameter_state)) else None

    def compute_derivatives(self, parameter_state: ParameterState) -> list[FloatArray]:
        if self._cached_derivatives is None or self._cached_derivatives[0] is not parameter_state:
            results = [
                cpd.compute_derivatives(parameter_state.values, logs)
                for cpd, logs in self._zip_cpds(parameter_state.logs)
            ]
            for _, discontinuous in results:
                self.is_discontinuous[discontinuous] = True
            self._cached_derivatives = parameter_state, [derivatives for derivatives, _ in results]
        return self._cached_derivatives[1]

    def _compute_losses(self, parameter_state: ParameterState) -> FloatArray:
        if self._cached_losses is None or self._cached_losses[0] is not parameter_state:
            arrays = []
            with np.errstate(invalid="ignore"):
                for prior_weights, probabilities, initial_logs, logs in zip(
                    self._prior_weights,
                    self._initial_probabilities,
                    self.initial_state.logs,
                    parameter_state.logs,
                    strict=True,
                ):
                    arrays.append(
                        prior_weights
                        @ np.einsum("rs,rs->r", probabilities, np.where(initial_logs > -np.inf, initial_logs - logs, 0))
                    )
            self._cached_losses = parameter_state, self._sum_by_parameter(arrays)
        return self._cached_losses[1]

    def compute_log_prior(self, parameter_state: ParameterState) -> float:
        return self._compute_log_tail_prior(parameter_state) - float(
            np.log1p(self._compute_losses(parameter_state)).sum()
        )

    def _compute_log_tail_prior(self, parameter_state: ParameterState) -> float:
        return (
            -float(
                np.log(
                    np.hypot(1, ((parameter_state.values - self.initial_state.values) / self._prior_scales) ** 2)
                ).sum()
            )
            / 2
        )

    def compute_prior_counts(self, parameter_state: ParameterState | None = None) -> list[FloatArray]:
        """Return pseudo-counts whose log likelihood minorizes the log prior at `parameter_state`.

        This keeps EM monotonic.
        """
        weights = 1 / (1 + self._compute_losses(parameter_state or self.initial_state))
        return [
            (weights[cpd.parameter_indices] @ prior_weights)[:, None] * probabilities
            for cpd, prior_weights, probabilities in zip(
                self.cpds, self._prior_weights, self._initial_probabilities, strict=True
            )
        ]

    def compute_counts(self, parameter_state: ParameterState, cell_counts: FloatArray) -> list[FloatArray]:
        """Return each CPD's expected counts from `cell_counts`, plus the prior's pseudo-counts."""
        return [
            cell_counts[cpd.cell_indices] + prior
            for cpd, prior in self._zip_cpds(self.compute_prior_counts(parameter_state))
        ]

    def count_observations(self, counts: list[FloatArray]) -> FloatArray:
        """Return the number of observations that each parameter affects, which is at least 1 for the prior."""
        arrays = [
            (prior_weights > 0) @ cpd_counts.sum(axis=1)
            for prior_weights, cpd_counts in zip(self._prior_weights, counts, strict=True)
        ]
        return np.maximum(self._sum_by_parameter(arrays), 1)

    def compute_score(
        self, parameter_state: ParameterState, derivatives: list[FloatArray], counts: list[FloatArray]
    ) -> tuple[FloatArray, FloatArray]:
        """Return the gradient and the Fisher information of the log likelihood of `counts` plus the tail prior."""
        gradient, information = self._score_counts(parameter_state, derivatives, counts)
        offsets = parameter_state.values - self.initial_state.values
        squares = (offsets / self._prior_scales) ** 2
        precisions = ~self.is_discontinuous * squares / (1 + squares**2) / self._prior_scales**2
        # Near the initial value the prior's second derivative is 3 times `precisions`. With less, a step overshoots in
        # a direction that only the prior determines, and the oscillation prevents SQUAREM from extrapolating.
        curvatures = precisions * np.maximum((3 - squares**2) / (1 + squares**2), 1)
        return gradient - precisions * offsets, information + np.diag(curvatures)

    def _score_counts(
        self, parameter_state: ParameterState, derivatives: list[FloatArray], counts: list[FloatArray]
    ) -> tuple[FloatArray, FloatArray]:
        gradient, information = np.zeros(len(self.names)), np.zeros((len(self.names),) * 2)
        for cpd, logs, cpd_derivatives, cpd_counts in zip(
            self.cpds, parameter_state.logs, derivatives, counts, strict=True
        ):
            batch_rows = max(1, _SCORE_BATCH_CELLS // cpd_derivatives[:, 0].size)
            for first_row in range(0, len(logs), batch_rows):
                rows = slice(first_row, first_row + batch_rows)
                probabilities, batch_counts = np.exp(logs[rows].T), cpd_counts[rows].T
                expected = batch_counts.sum(axis=0) * probabilities
                expected += _EMPIRICAL_INFORMATION_WEIGHT * batch_counts
                batch_derivatives = cpd_derivatives[:, rows].swapaxes(1, 2)
                centred = batch_derivatives - np.einsum("psr,sr->pr", batch_derivatives, probabilities)[:, None]
                centred = centred.reshape(len(cpd.parameter_indices), -1)
                gradient[cpd.parameter_indices] += centred @ batch_counts.ravel()
                information[np.ix_(cpd.parameter_indices, cpd.parameter_indices)] += (
                    centred * expected.ravel()
                ) @ centred.T
        is_free = ~self.is_discontinuous
        return gradient * is_free, information * np.outer(is_free, is_free)

    def run_m_step(self, parameter_state: ParameterState, cell_counts: FloatArray) -> ParameterState:
        """Take one Fisher scoring step, halved until it does not lower the objective under `cell_counts`."""
        counts = self.compute_counts(parameter_state, cell_counts)
        gradient, information = self.compute_score(parameter_state, self.compute_derivatives(parameter_state), counts)
        step = solve_newton_step(information, gradient)
        initial_objective = _compute_log_likelihood(parameter_state, counts) + self._compute_log_tail_prior(
            parameter_state
        )
        # The objective is at most 0. A step that predicts a larger gain is damped, and cut to Polyak's step size.
        if step @ gradient > -initial_objective > 0:
            step = solve_newton_step(information + _DAMPING * np.diag(np.diag(information)), gradient)
            step *= -initial_objective / max(float(step @ gradient), -initial_objective)
        for _ in range(_MAX_STEP_HALVINGS):
            if step @ gradient < 1e-11:
                break
            trial = self.evaluate_values(parameter_state.values + step)
            if (
                trial
                and _compute_log_likelihood(trial, counts) + self._compute_log_tail_prior(trial) >= initial_objective
            ):
                return trial
            step = step / 2
        return parameter_state

    def compute_unit_information(self, parameter_state: ParameterState) -> FloatArray:
        """Return the Fisher information of one observation about each parameter."""
        return np.diag(
            self._score_counts(parameter_state, self.compute_derivatives(parameter_state), self.compute_prior_counts())[
                1
            ]
        )

    def find_unbounded(self, parameter_state: ParameterState, cells: FloatArray) -> BoolArray:
        """Return which parameters have grown to where only the prior keeps them finite, given the counts `cells`."""
        counts, is_unbounded = [cells[cpd.cell_indices] for cpd in self.cpds], np.zeros(len(self.names), bool)
        growths = abs(parameter_state.values) - abs(self.initial_state.values)
        for index in np.flatnonzero(growths > self.typical_sizes / 2):
            values = parameter_state.values.copy()
            values[index] *= _FAR_MULTIPLE
            if far := self.evaluate_values(values):
                is_unbounded[index] = (
                    _compute_log_likelihood(parameter_state, counts) - _compute_log_likelihood(far, counts)
                    < _MAX_FAR_LOSS
                )
        return is_unbounded


def solve_newton_step(information: FloatArray, gradient: FloatArray) -> FloatArray:
    """Return the Newton step, by a pseudo-inverse that ignores directions in which no probability changes."""
    spreads = np.sqrt(np.diag(information))
    scales = np.divide(1, spreads, out=np.zeros_like(spreads), where=spreads > 0)
    return np.linalg.pinv(information * np.outer(scales, scales), 1e-10, hermitian=True) @ (gradient * scales) * scales


def _compute_log_likelihood(parameter_state: ParameterState, counts: list[FloatArray]) -> float:
    return sum(
        float(np.vdot(cpd_counts.T, np.where(cpd_counts > 0, logs, 0).T))
        for logs, cpd_counts in zip(parameter_state.logs, counts, strict=True)
    )
