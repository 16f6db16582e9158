"""The exact likelihood of a model with hidden discrete variables, with its derivatives by finite differences."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations

import numpy as np

from prmdb.arrays import BoolArray, FloatArray
from prmdb.density.model import LogDensity
from prmdb.engines.gaussian.laplace import fit_laplace
from prmdb.errors import ImpossibleEvidenceError, RefusedError
from prmdb.learning.marginal.likelihood import Derivatives, Evaluation, MarginalLikelihood
from prmdb.learning.marginal.optimizer import Iterate, Optimizer

# The step of a difference, in standard errors; and the factor by which it shrinks near a limit of the valid values.
_DIFFERENCE_STEP, _STEP_DECREASE, _MAX_STEP_DECREASES = 2e-3, 0.03, 12


class MixtureLikelihood(MarginalLikelihood):
    """The function `compute_log_evidence` of the parameters `names`.

    `density` is the joint density of the discrete and real latents, from which only the valid ranges are read.
    """

    def __init__(
        self, density: LogDensity, names: Sequence[str], compute_log_evidence: Callable[[Mapping[str, float]], float]
    ) -> None:
        super().__init__(density, names)
        self._compute_log_evidence, self._empty_fit = compute_log_evidence, fit_laplace(LogDensity(0, ()))
        self.is_coefficient = self.is_regular = np.zeros(len(names), bool)
        self._steps = 1e-4 * np.where(self.initial_values == 0, 1, abs(self.initial_values))

    def evaluate(self, values: FloatArray, start: FloatArray | None = None) -> Evaluation:
        log_likelihood = self._compute_log_evidence(dict(zip(self.names, values.tolist(), strict=True)))
        return Evaluation(values, self._empty_fit, log_likelihood)

    def evaluate_nearby(self, values: FloatArray, base: Evaluation, derivatives: Derivatives) -> Evaluation:
        return Evaluation(values, self._empty_fit, self._try_values(values))

    def _try_values(self, values: FloatArray) -> float:
        """Return the log likelihood, or minus infinity if `values` give an invalid model."""
        try:
            return self.evaluate(values).log_likelihood
        except RefusedError, ImpossibleEvidenceError:
            return -np.inf

    @np.errstate(all="ignore")
    def differentiate(self, evaluation: Evaluation, has_determinant: bool = True) -> Derivatives:
        values, center, count = evaluation.values, evaluation.log_likelihood, len(self.names)
        shifts, gains = np.diag(self._steps), np.zeros((count, 2))
        for index in range(count):
            for _ in range(_MAX_STEP_DECREASES):
                gains[index] = [self._try_values(values + sign * shifts[index]) - center for sign in (1, -1)]
                if np.isfinite(gains[index]).all():
                    break
                shifts[index] *= _STEP_DECREASE
        steps, differences = shifts.diagonal(), np.diag(-gains.sum(axis=1))
        for first, second in combinations(range(count), 2):
            gain = self._try_values(values + shifts[first] + shifts[second]) - center
            differences[first, second] = differences[second, first] = gains[first, 0] + gains[second, 0] - gain
        # A second difference that is only rounding error shows no information.
        differences[~np.isfinite(differences) | (abs(differences) < 4e-15 * (1 + abs(center)))] = 0
        information = differences / np.outer(steps, steps)
        self._steps = np.minimum(_DIFFERENCE_STEP * abs(information.diagonal()) ** -0.5, 10 * steps)
        self._steps = np.minimum(self._steps, 1e-2 * np.maximum(abs(values), 1))
        gradient = (gains[:, 0] - gains[:, 1]) / (2 * steps)
        return Derivatives(gradient, information, abs(information.diagonal()), np.zeros(count), np.zeros((0, count)))


class MixtureOptimizer(Optimizer):
    """Maximizes a `MixtureLikelihood`, whose information matrix is already the negated Hessian."""

    def refine_information(self, iterate: Iterate, information: FloatArray, is_selected: BoolArray) -> FloatArray:
        return iterate.information
