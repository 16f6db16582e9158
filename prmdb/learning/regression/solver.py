"""Fits an additive regression by penalized likelihood, with penalty strengths that maximize the marginal likelihood.

The coefficients take Newton steps, solved by preconditioned conjugate gradients. Between steps the strengths take the
update of Wood and Fasiolo (2017), "A generalized Fellner-Schall method for smoothing parameter optimization".
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from prmdb.budget import check_deadline
from prmdb.engines.gaussian.blas_threads import limit_blas_threads
from prmdb.learning.regression.basis import TermBasis
from prmdb.learning.regression.curvature import BlockLayout, Curvature
from prmdb.learning.regression.families import Family

_INITIAL_STRENGTH = 5.0
# On the log odds this is a prior sd of 10, which keeps the coefficients finite if a term separates the states.
_MIN_DISCRETE_STRENGTH = 0.01
_MIN_REAL_STRENGTH = 1e-6
_MAX_STRENGTH_PER_ROW = 1e3
_MAX_STRENGTH_RATIO = 30.0
_MIN_RELATIVE_VARIANCE = 1e-12
_STRENGTH_UPDATES_PER_STEP = 3
_MAX_STRENGTH_STEPS = 40
_MAX_NEWTON_STEPS = 100
_MAX_CG_ITERATIONS = 100
_MAX_STEP_HALVINGS = 30
# The curvature is computed again once the rows' variances have changed by this fraction of their sum.
_MAX_VARIANCE_DRIFT = 0.15


class TermFit(NamedTuple):
    """A term's coefficients (outputs x basis size), its penalty strengths and its effective number of parameters."""

    coefficients: np.ndarray
    strengths: np.ndarray
    degrees_of_freedom: float


class RegressionFit(NamedTuple):
    """A fitted regression. `sd` is that of a real's residual, and 1 otherwise.

    `log_evidence` is the Laplace approximation of the log marginal likelihood at the fitted strengths.
    """

    family: Family
    intercepts: np.ndarray
    terms: tuple[TermFit, ...]
    sd: float
    log_likelihood: float
    log_evidence: float

    def compute_predictors(self, designs: Sequence[sparse.csr_array], row_count: int) -> np.ndarray:
        """Return the linear predictors, as outputs x rows, without any offset."""
        predictors = np.repeat(self.intercepts[:, None], row_count, axis=1)
        for design, term in zip(designs, self.terms, strict=True):
            predictors += (design @ term.coefficients.T).T
        return predictors

    def compute_losses(self, designs: Sequence[sparse.csr_array], outcomes: np.ndarray) -> np.ndarray:
        """Return the log loss of each row."""
        return self.family.compute_losses(self.compute_predictors(designs, len(outcomes)), outcomes, self.sd)


@limit_blas_threads()
def fit_regression(
    bases: Sequence[TermBasis],
    designs: Sequence[sparse.csr_array],
    outcomes: np.ndarray,
    family: Family,
    weights: np.ndarray | None = None,
    *,
    offsets: np.ndarray | None = None,
    start_intercepts: np.ndarray | None = None,
    start_terms: Sequence[TermFit | None] = (),
    tolerance: float = 0.1,
) -> RegressionFit:
    """Fit `outcomes`, which has at least one row, to the terms with `bases` and `designs`.

    `weights` are frequencies, and `offsets` (outputs x rows) are added to the predictors. `start_terms` warm-starts
    the first terms. The strengths are final once an update gains less than `tolerance` in log marginal likelihood.
    """
    weights = np.ones(len(outcomes)) if weights is None else weights
    solver = _Solver(BlockLayout(bases, designs, len(outcomes)), outcomes, family, weights, offsets)
    solver.set_start(start_intercepts, start_terms)
    for _ in range(_MAX_STRENGTH_STEPS):
        likelihood_gain = solver.take_newton_step(0.1)
        if solver.update_strengths() < tolerance and likelihood_gain < 10 * tolerance:
            break
    for _ in range(_MAX_NEWTON_STEPS):
        if solver.take_newton_step(0.03) < tolerance / 10:
            break
    return solver.build_fit()


class _Solver:
    """The state of a fit. A real's loss and penalties are in units of its residual variance, `_dispersion`."""

    def __init__(
        self, layout: BlockLayout, outcomes: np.ndarray, family: Family, weights: np.ndarray, offsets: np.ndarray | None
    ) -> None:
        self._layout, self._family, self._weights = layout, family, weights
        self._total_weight = float(weights.sum())
        self._targets = family.encode_outcomes(outcomes)
        self._has_offsets = offsets is not None
        self._offsets = np.zeros((1, 1)) if offsets is None else offsets
        self._min_strength = _MIN_REAL_STRENGTH if family.is_real else _MIN_DISCRETE_STRENGTH
        self._max_strength = _MAX_STRENGTH_PER_ROW * max(self._total_weight, 1.0)
        self._intercept_penalty = 0.0 if family.is_real else _MIN_DISCRETE_STRENGTH
        # The softmax depends only on differences, so one of its outputs is redundant.
        self._free_fraction = 1 - 1 / family.output_count if family.output_count > 1 else 1.0
        self._coefficients = np.zeros((family.output_count, layout.design.shape[1]))
        self._strengths = [np.full(len(basis.penalties), _INITIAL_STRENGTH) for basis in layout.bases]
        self._dispersion = self._min_dispersion = 1.0
        self._variances: np.ndarray | None = None

    def set_start(self, intercepts: np.ndarray | None, terms: Sequence[TermFit | None]) -> None:
        means = np.average(self._targets, axis=1, weights=self._weights)
        if self._family.is_real:
            variance = np.average((self._targets[0] - means) ** 2, weights=self._weights)
            self._min_dispersion = _MIN_RELATIVE_VARIANCE * float(variance or means[0] ** 2 or 1.0)
        elif self._family.state_count == 2:
            means = np.log((means * self._total_weight + 0.5) / ((1 - means) * self._total_weight + 0.5))
        else:
            means = np.log(means * self._total_weight + 0.5)
            means -= means.mean()
        if intercepts is not None or not self._has_offsets:
            self._coefficients[:, 0] = means if intercepts is None else intercepts
        for index, term in enumerate(terms):
            if term is not None:
                self._coefficients[:, self._layout.slices[index]] = term.coefficients
                self._strengths[index] = term.strengths
        self._predictors = self._multiply_design(self._coefficients) + self._offsets
        self._means, self._loss = self._evaluate_predictors(self._predictors)
        self._build_penalties()

    def _multiply_design(self, coefficients: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray((self._layout.design @ coefficients.T).T)

    def _sum_rows(self, row_values: np.ndarray) -> np.ndarray:
        return (self._layout.design.T @ (row_values * self._weights).T).T

    def _evaluate_predictors(self, predictors: np.ndarray) -> tuple[np.ndarray, float]:
        means, losses = self._family.evaluate_predictors(predictors, self._targets)
        return means, float(losses @ self._weights)

    def _build_penalties(self) -> None:
        self._penalties = [
            basis.build_penalty(strengths, self._total_weight)
            for basis, strengths in zip(self._layout.bases, self._strengths, strict=True)
        ]

    def _multiply_penalties(self, coefficients: np.ndarray) -> np.ndarray:
        products = self._intercept_penalty * coefficients
        for index, penalty in enumerate(self._penalties):
            blocks = self._layout.get_term_blocks(coefficients, index)
            products[:, self._layout.slices[index]] = (blocks @ penalty).reshape(len(coefficients), -1)
        return products

    def _compute_penalty(self, coefficients: np.ndarray) -> float:
        return 0.5 * float(np.vdot(coefficients, self._multiply_penalties(coefficients)))

    def _refresh_curvature(self) -> None:
        variances = self._family.compute_variances(self._means) * self._weights
        if self._variances is not None:
            drifts = np.abs(variances - self._variances).sum(axis=1)
            if (drifts <= _MAX_VARIANCE_DRIFT * variances.sum(axis=1)).all():
                return
        self._variances = variances
        self._curvature = self._layout.compute_curvature(variances, np.float64 if self._family.is_real else np.float32)
        self._invert_curvature()

    def _invert_curvature(self) -> None:
        self._inverse: Curvature
        self._inverse, self._log_determinant = self._layout.invert_curvature(
            self._curvature, self._penalties, self._intercept_penalty
        )

    def _precondition(self, vectors: np.ndarray) -> np.ndarray:
        products = self._layout.multiply_blocks(self._inverse, vectors)
        return products - products.mean(axis=0) if len(products) > 1 else products

    def take_newton_step(self, relative_tolerance: float) -> float:
        """Improve the coefficients at the current strengths, and return the gain in penalized log likelihood."""
        check_deadline("fitting a regression")
        self._refresh_curvature()
        shape, size = self._coefficients.shape, self._coefficients.size
        gradient = self._sum_rows(self._targets - self._means) - self._multiply_penalties(self._coefficients)

        def multiply_hessian(vector: np.ndarray) -> np.ndarray:
            row_values = self._family.multiply_hessian(self._means, self._multiply_design(vector.reshape(shape)))
            return (self._sum_rows(row_values) + self._multiply_penalties(vector.reshape(shape))).ravel()

        step = cg(
            LinearOperator((size, size), multiply_hessian, dtype=float),
            gradient.ravel(),
            rtol=relative_tolerance,
            maxiter=_MAX_CG_ITERATIONS,
            M=LinearOperator((size, size), lambda vector: self._precondition(vector.reshape(shape)), dtype=float),
        )[0].reshape(shape)
        predictor_step = self._multiply_design(step)
        objective = self._loss + self._compute_penalty(self._coefficients)
        for step_size in 0.5 ** np.arange(_MAX_STEP_HALVINGS):
            coefficients = self._coefficients + step_size * step
            predictors = self._predictors + step_size * predictor_step
            means, loss = self._evaluate_predictors(predictors)
            if (gain := objective - loss - self._compute_penalty(coefficients)) >= 0:
                self._coefficients, self._predictors, self._means, self._loss = coefficients, predictors, means, loss
                self._update_dispersion()
                return gain / self._dispersion
        self._update_dispersion()
        return 0.0

    def _update_dispersion(self) -> None:
        if self._family.is_real:
            penalized_squares = 2 * (self._loss + self._compute_penalty(self._coefficients))
            self._dispersion = max(penalized_squares / max(self._total_weight - 1, 1.0), self._min_dispersion)

    def update_strengths(self) -> float:
        """Update the penalty strengths, and return the estimated gain in log marginal likelihood."""
        self._refresh_curvature()
        coefficients = self._coefficients
        # The likelihood's gradient balances that of the penalties, from which the response to new strengths follows.
        gradient = self._multiply_penalties(coefficients)
        total_gain = 0.0
        for _ in range(_STRENGTH_UPDATES_PER_STEP):
            total_gain += sum(self._update_term_strengths(index, coefficients) for index in range(len(self._strengths)))
            self._build_penalties()
            self._invert_curvature()
            imbalance = gradient - self._multiply_penalties(self._coefficients)
            coefficients = self._coefficients + self._precondition(imbalance)
        return total_gain / _STRENGTH_UPDATES_PER_STEP

    def _compute_variance_reduction(self, index: int) -> np.ndarray:
        """Return the prior covariance of term `index` less its posterior covariance, summed over its blocks."""
        block_count = len(self._layout.bases[index].levels) * self._family.output_count
        prior = block_count * np.linalg.inv(self._penalties[index])
        return self._free_fraction * (prior - self._layout.sum_term_blocks(self._inverse, index))

    def _update_term_strengths(self, index: int, coefficients: np.ndarray) -> float:
        basis, strengths = self._layout.bases[index], self._strengths[index]
        blocks = self._layout.get_term_blocks(coefficients, index).reshape(-1, basis.block_size)
        moments = np.stack([self._compute_variance_reduction(index), blocks.T @ blocks / self._dispersion])
        components = np.reshape(basis.penalties, (len(strengths), basis.block_size**2))
        expected, actual = np.maximum(moments.reshape(2, -1) @ components.T * strengths, 1e-9)
        ratios = np.clip(expected / actual, 1 / _MAX_STRENGTH_RATIO, _MAX_STRENGTH_RATIO)
        self._strengths[index] = np.clip(strengths * ratios, self._min_strength, self._max_strength)
        return float(0.25 * (expected - actual) @ np.log(self._strengths[index] / strengths))

    def build_fit(self) -> RegressionFit:
        terms = tuple(
            TermFit(
                self._coefficients[:, columns].copy(),
                self._strengths[index],
                max(float(np.vdot(self._compute_variance_reduction(index), self._penalties[index])), 0.0),
            )
            for index, columns in enumerate(self._layout.slices)
        )
        prior_log_determinant = self._family.output_count * sum(
            len(basis.levels) * np.linalg.slogdet(penalty)[1]
            for basis, penalty in zip(self._layout.bases, self._penalties, strict=True)
        )
        log_likelihood = -self._loss / self._dispersion
        if self._family.is_real:
            log_likelihood -= 0.5 * self._total_weight * np.log(2 * np.pi * self._dispersion)
        log_evidence = (
            log_likelihood
            - self._compute_penalty(self._coefficients) / self._dispersion
            + 0.5 * self._free_fraction * (prior_log_determinant - self._log_determinant)
        )
        intercepts, sd = self._coefficients[:, 0].copy(), float(np.sqrt(self._dispersion))
        return RegressionFit(self._family, intercepts, terms, sd, float(log_likelihood), float(log_evidence))
