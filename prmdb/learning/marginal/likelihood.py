"""The log marginal likelihood as a function of the parameters, with its gradient and approximate information matrix."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from prmdb.arrays import BoolArray, FloatArray
from prmdb.budget import require_memory
from prmdb.density.expressions import ZERO, Expression
from prmdb.density.model import LogDensity
from prmdb.engines.gaussian.laplace import LaplaceFit, fit_laplace
from prmdb.engines.gaussian.newton import DEFAULT_MAX_DECREMENT
from prmdb.engines.gaussian.objective import Objective
from prmdb.learning.marginal.design import fold_parameter_terms
from prmdb.learning.marginal.group_derivatives import DerivativeSums, GroupDerivatives
from prmdb.learning.marginal.structure import find_nonadditive_leaves

# Arrays with an entry for each latent and each parameter that a gradient holds at its peak.
_WORKING_ARRAYS = 9
# Conjugate gradients replace a factorization that costs more than both of these, in all and for each entry.
MIN_ITERATIVE_FLOPS, _MAX_FLOPS_PER_ENTRY = 2e10, 2e4


class Evaluation(NamedTuple):
    """The parameter `values`, the Gaussian of the latents under them, and the log marginal likelihood."""

    values: FloatArray
    fit: LaplaceFit
    log_likelihood: float


class Derivatives(NamedTuple):
    """Derivatives by the parameters on their natural scales.

    Attributes:
        information: An approximation to the negated Hessian.
        complete_information: Its diagonal if the latents were observed.
        scale_statistics: As in `DerivativeSums`.
        mode_slopes: The derivative of each latent's mode by each parameter.
    """

    gradient: FloatArray
    information: FloatArray
    complete_information: FloatArray
    scale_statistics: FloatArray
    mode_slopes: FloatArray


class MarginalLikelihood:
    """The integral of `density` over its latents, as a function of the parameters `names`.

    Attributes:
        row_counts: For each parameter, the total weight of the factors that read it.
        is_coefficient: Whether the parameter is read beside latents, and there only in sums with them.
        is_regular: Whether the average information is asymptotically the Hessian in this parameter.
        max_decrement: The precision of the latents' mode, as for `fit_laplace`.
    """

    def __init__(self, density: LogDensity, names: Sequence[str]) -> None:
        require_memory(
            8 * _WORKING_ARRAYS * len(names) * (density.latent_count + len(names)),
            "learn",
            f"fitting {len(names):,} parameters beside {density.latent_count:,} real variables",
            "make parameters of the same kind one attribute of a class",
        )
        self.names, self.initial_values = list(names), np.array([density.parameters[name] for name in names], float)
        # A label has a line break, which the name of a parameter cannot have.
        folded = [fold_parameter_terms(group, names, f"\n{index}") for index, group in enumerate(density.groups)]
        self._terms = [term for _, terms in folded for term in terms if term.matrix is not None]
        parameters = {**density.parameters, **self.get_leaf_values(self.initial_values)}
        self.objective = Objective(density._replace(groups=tuple(group for group, _ in folded), parameters=parameters))
        entry_count = len(self.objective.analysis.assembler.pattern.rows)
        max_flop_count = max(MIN_ITERATIVE_FLOPS, _MAX_FLOPS_PER_ENTRY * entry_count)
        self.objective.analysis.max_flop_count = min(self.objective.analysis.max_flop_count, max_flop_count)
        self.groups = [
            GroupDerivatives(group, terms, function.pairs)
            for group, (_, terms), function in zip(
                self.objective.density.groups, folded, self.objective.functions, strict=True
            )
        ]
        self.max_decrement = DEFAULT_MAX_DECREMENT
        self.row_counts, self.is_coefficient, self.is_regular = self._classify_parameters()

    def _classify_parameters(self) -> tuple[FloatArray, BoolArray, BoolArray]:
        row_counts = np.zeros(len(self.names))
        is_beside_latents, is_nonadditive, is_irregular = np.zeros((3, len(self.names)), bool)
        for derivatives in self.groups:
            group = derivatives.group
            nonadditive = find_nonadditive_leaves(group.log_density) if group.predictors else set[Expression]()
            for term, sd_slope in zip(derivatives.terms, derivatives.sd_slopes, strict=True):
                row_counts[term.indices] += group.row_count if group.weights is None else group.weights.sum()
                is_beside_latents[term.indices] |= bool(group.predictors)
                is_nonadditive[term.indices] |= term.leaf in nonadditive
                is_irregular[term.indices] |= term.leaf in nonadditive and (
                    sd_slope is ZERO or term.leaf in derivatives.location_leaves
                )
        return row_counts, is_beside_latents & ~is_nonadditive, ~is_irregular

    def get_leaf_values(self, values: FloatArray) -> dict[str, Any]:
        """Return the value of each parameter leaf that depends on `values`, including the folded sums."""
        return {
            **dict(zip(self.names, values.tolist(), strict=True)),
            **{term.leaf.value: term.matrix @ values[term.indices] for term in self._terms},
        }

    def evaluate(self, values: FloatArray, start: FloatArray | None = None) -> Evaluation:
        """Integrate out the latents, searching for their mode from `start`. Raises the errors of `fit_laplace`."""
        fit = fit_laplace(self.objective.with_parameters(self.get_leaf_values(values)), start, self.max_decrement)
        return Evaluation(values, fit, fit.log_evidence)

    def evaluate_nearby(self, values: FloatArray, base: Evaluation, derivatives: Derivatives) -> Evaluation:
        """Like `evaluate`, but from the factorization of `base` and a first-order prediction of the mode."""
        objective, changes = self.objective.with_parameters(self.get_leaf_values(values)), values - base.values
        mode = base.fit.mode + derivatives.mode_slopes @ changes
        fit = LaplaceFit(objective, mode, objective.compute_value(mode), base.fit.factor)
        # The coefficients of a Gaussian density change only its mode, and linearly.
        if not objective.is_quadratic or changes[~self.is_coefficient].any():
            if not fit.value > objective.compute_value(base.fit.mode):
                fit.mode = base.fit.mode
            fit = fit_laplace(objective, fit, self.max_decrement)
        return Evaluation(values, fit, fit.log_evidence)

    def differentiate(self, evaluation: Evaluation, has_determinant: bool = True) -> Derivatives:
        """Differentiate the log likelihood, or without `has_determinant` the log density at the mode."""
        fit, sums = evaluation.fit, DerivativeSums(self.objective.latent_count, len(self.names))
        covariances: Sequence[Any] = fit.get_predictor_covariances() if has_determinant else [None] * len(self.groups)
        with np.errstate(all="ignore"):
            for group, group_covariances in zip(self.groups, covariances, strict=True):
                group.accumulate(sums, fit.objective.density.parameters, fit.mode, group_covariances)
            # The mixed derivatives of a regular parameter follow from its other two blocks, which saves a solve.
            remainders = (sums.mixed + sums.location - 2**0.5 * sums.scale) * ~self.is_regular
            blocks = np.hstack([remainders, sums.location, sums.scale])
            solutions, is_nonzero = np.zeros_like(blocks), blocks.any(axis=0)
            solutions[:, is_nonzero] = fit.solve(blocks[:, is_nonzero])
            remainder_solutions, location_solutions, scale_solutions = np.hsplit(solutions, 3)
            mode_slopes = remainder_solutions - location_solutions + 2**0.5 * scale_solutions
            return Derivatives(
                sums.gradient + sums.latent_gradient @ mode_slopes,
                sums.information - sums.location.T @ location_solutions - sums.scale.T @ scale_solutions,
                np.abs(sums.information.diagonal()),
                sums.scale_statistics,
                mode_slopes,
            )
