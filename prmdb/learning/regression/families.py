"""The likelihood of a regression's outcome, given its linear predictors, which have the shape outputs x rows."""

from typing import NamedTuple

import numpy as np


class Family(NamedTuple):
    """A normal outcome if `state_count` is None, and otherwise one that is the index of a state.

    Two states have one predictor, the log odds of state 1. More states have a predictor each, under a softmax.
    """

    state_count: int | None

    @property
    def is_real(self) -> bool:
        return self.state_count is None

    @property
    def output_count(self) -> int:
        return 1 if self.state_count in (None, 2) else self.state_count or 1

    def compute_log_probabilities(self, predictors: np.ndarray) -> np.ndarray:
        """Return the log probability of each state on each row, as states x rows."""
        scores = np.vstack([np.zeros_like(predictors), predictors]) if self.state_count == 2 else predictors
        scores = scores - scores.max(axis=0)
        return scores - np.log(np.exp(scores).sum(axis=0))

    def compute_losses(self, predictors: np.ndarray, outcomes: np.ndarray, sd: float = 1.0) -> np.ndarray:
        """Return the negative log likelihood of each row."""
        if self.is_real:
            return 0.5 * ((outcomes - predictors[0]) / sd) ** 2 + np.log(sd * np.sqrt(2 * np.pi))
        return -self.compute_log_probabilities(predictors)[outcomes, np.arange(len(outcomes))]

    def encode_outcomes(self, outcomes: np.ndarray) -> np.ndarray:
        """Return the values whose expectations `evaluate_predictors` gives."""
        if self.is_real or self.state_count == 2:
            return outcomes[None, :].astype(float)
        return (np.arange(self.output_count)[:, None] == outcomes).astype(float)

    def evaluate_predictors(self, predictors: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the means, and each row's loss. A real has half its squared residual as the loss."""
        if self.is_real:
            return predictors, 0.5 * (targets[0] - predictors[0]) ** 2
        log_probabilities = self.compute_log_probabilities(predictors)
        if self.state_count == 2:
            return np.exp(log_probabilities[1:]), -log_probabilities[0] - targets[0] * predictors[0]
        return np.exp(log_probabilities), -(targets * log_probabilities).sum(axis=0)

    def compute_variances(self, means: np.ndarray) -> np.ndarray:
        """Return the diagonal of each row's Hessian of the loss."""
        return np.ones_like(means) if self.is_real else means * (1 - means)

    def multiply_hessian(self, means: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Return each row's Hessian of the loss times its column of `directions`."""
        if self.is_real:
            return directions
        products = means * directions
        return products - means * products.sum(axis=0)
