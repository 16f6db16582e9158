"""The derivatives of one group of factors by the parameters, and their sums over all groups.

The exact Hessian of a marginal likelihood needs the whole inverse of the precision matrix. The average information
matrix (Gilmour, Thompson and Cullis, 1995) needs only solves. It is the Gauss-Newton matrix of the standardized
residuals with the latents projected out, in which a change of an sd counts twice. Other families use their Hessian.
"""

from collections.abc import Hashable, Mapping, Sequence
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from prmdb.arrays import FloatArray
from prmdb.density.derivatives import differentiate_expression
from prmdb.density.evaluation import Evaluator
from prmdb.density.expressions import ONE, ZERO, Expression, make_column, make_predictor, sort_subexpressions
from prmdb.density.model import FactorGroup
from prmdb.learning.marginal.design import ParameterTerm, convert_to_dense
from prmdb.learning.marginal.structure import find_normal_form


class DerivativeSums:
    """Sums over all factors, at the mode of the latents.

    Attributes:
        gradient: The derivative of the objective by each parameter, with the latents fixed.
        latent_gradient: The derivative of minus half the log determinant by each latent.
        information: The information matrix of the parameters, if the latents were observed.
        scale_statistics: For each parameter, the squared residuals times the derivative of the logarithm of their sd.
        mixed: The second derivative of the log density by each latent and each parameter.
        location, scale: The blocks of the information matrix between the latents and the parameters, through means and
            through sds.
    """

    def __init__(self, latent_count: int, parameter_count: int) -> None:
        self.gradient, self.scale_statistics = np.zeros((2, parameter_count))
        self.latent_gradient, self.information = np.zeros(latent_count), np.zeros((parameter_count,) * 2)
        self.mixed, self.location, self.scale = np.zeros((3, latent_count, parameter_count))


class GroupDerivatives:
    """The symbolic derivatives of the merged `group`, whose predictors have a curvature in `pairs`.

    Attributes:
        sd_slopes: For a normal group, the derivative of the logarithm of the sd by each term's leaf.
        location_leaves: For a normal group, the leaves that its mean reads.
    """

    def __init__(self, group: FactorGroup, terms: Sequence[ParameterTerm], pairs: Sequence[tuple[int, int]]) -> None:
        self.group, self.terms, self._pairs = group, terms, pairs
        log_density, predictors = group.log_density, [make_predictor(index) for index in range(len(group.predictors))]
        weight = ONE if group.weights is None else make_column(len(group.columns))
        slopes = [differentiate_expression(log_density, leaf) for leaf in predictors]
        scores = [differentiate_expression(log_density, term.leaf) for term in terms]
        # Its derivatives, with the covariances as constant columns, are those of minus half the log determinant.
        trace = ZERO
        for position, (first, second) in enumerate(pairs):
            covariance = make_column(len(group.columns) + 1 + position)
            curvature = differentiate_expression(slopes[first], predictors[second])
            trace += (0.5 if first == second else 1.0) * covariance * curvature

        # The key of an output is an attribute of `DerivativeSums`, and indices of terms and predictors.
        outputs: dict[tuple[Any, ...], Expression] = {}
        for index, (term, score) in enumerate(zip(terms, scores, strict=True)):
            outputs["gradient", index] = score
            for position, slope in enumerate(slopes):
                outputs["mixed", index, position] = differentiate_expression(slope, term.leaf)
        self.sd_slopes = [ZERO] * len(terms)
        self.location_leaves = set[Expression]()
        if normal_form := find_normal_form(log_density):
            outputs |= self._build_normal_outputs(*normal_form, predictors)
        else:
            outputs |= {("location", *key[1:]): -value for key, value in outputs.items() if key[0] == "mixed"}
            for first, second in combinations_with_replacement(range(len(terms)), 2):
                outputs["information", first, second] = -differentiate_expression(scores[first], terms[second].leaf)
        trace_outputs: dict[tuple[Any, ...], Expression] = {
            ("gradient", index): score + differentiate_expression(trace, term.leaf)
            for index, (term, score) in enumerate(zip(terms, scores, strict=True))
        }
        for position, leaf in enumerate(predictors):
            trace_outputs["latent_gradient", position] = differentiate_expression(trace, leaf)
        self._evaluators: dict[bool, tuple[list[Any], Evaluator]] = {}
        for has_trace, roots in ((False, outputs), (True, outputs | trace_outputs)):
            roots = {key: weight * root for key, root in roots.items() if root is not ZERO}
            self._evaluators[has_trace] = list(roots), Evaluator(list(roots.values()))
        self._transposes = [matrix.T for matrix in group.predictors]

    def _build_normal_outputs(
        self, residual: Expression, normalizer: Expression, predictors: Sequence[Expression]
    ) -> dict[tuple[Any, ...], Expression]:
        self.sd_slopes = [-differentiate_expression(normalizer, term.leaf) for term in self.terms]
        # With the sd held fixed, the derivative of a residual is that of its numerator over the sd.
        is_quotient = residual.operator == "divide" and residual.operands[1] in sort_subexpressions([normalizer])
        locations = [
            differentiate_expression(residual.operands[0], term.leaf) / residual.operands[1]
            if is_quotient
            else differentiate_expression(residual, term.leaf) + sd_slope * residual
            for term, sd_slope in zip(self.terms, self.sd_slopes, strict=True)
        ]
        self.location_leaves = {
            term.leaf for term, slope in zip(self.terms, locations, strict=True) if slope is not ZERO
        }
        scales = [2**0.5 * sd_slope * residual for sd_slope in self.sd_slopes]
        outputs: dict[tuple[Any, ...], Expression] = {}
        for index, (location, scale) in enumerate(zip(locations, scales, strict=True)):
            outputs["scale_statistics", index] = self.sd_slopes[index] * (residual * residual)
            for position, leaf in enumerate(predictors):
                slope = differentiate_expression(residual, leaf)
                outputs["location", index, position], outputs["scale", index, position] = (
                    slope * location,
                    slope * scale,
                )
            for other in range(index, len(self.terms)):
                outputs["information", index, other] = location * locations[other] + scale * scales[other]
        return outputs

    def accumulate(
        self,
        sums: DerivativeSums,
        parameters: Mapping[str, Any],
        mode: FloatArray,
        covariances: Mapping[Hashable, FloatArray] | None,
    ) -> None:
        """Add this group to `sums`. Without the `covariances` of its predictors, the log determinant is left out."""
        group, (keys, evaluator) = self.group, self._evaluators[covariances is not None]
        columns = [*group.columns, group.weights, *(covariances[pair] for pair in self._pairs if covariances)]

        def get_leaf_value(leaf: Expression) -> Any:
            if leaf.operator == "predictor":
                return group.predictors[leaf.value] @ mode
            return columns[leaf.value] if leaf.operator == "column" else np.float64(parameters[leaf.value])

        for (name, *indices), values in zip(keys, evaluator(get_leaf_value), strict=True):
            values, total = np.full(group.row_count, values) if np.ndim(values) == 0 else values, getattr(sums, name)
            if name == "latent_gradient":
                total += self._transposes[indices[0]] @ values
                continue
            term = self.terms[indices[0]]
            if name == "information":
                other = self.terms[indices[1]]
                block = term.compute_gram_matrix(other, values)
                total[np.ix_(term.indices, other.indices)] += block
                total[np.ix_(other.indices, term.indices)] += 0 if other is term else block.T
            elif len(indices) == 1:
                total[term.indices] += term.multiply_transposed(values)
            else:
                total[:, term.indices] += convert_to_dense(self._transposes[indices[1]] @ term.scale_rows(values))
