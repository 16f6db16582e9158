"""The value, gradient and sparse Hessian of a log density.

An array of points has a row for each latent and a column for each point.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
lazy from scipy.sparse import csr_array

from prmdb.arrays import BoolArray, FloatArray
from prmdb.budget import check_deadline
from prmdb.density.bounds import UNBOUNDED, Bounds, compute_bounds
from prmdb.density.derivatives import STEP_OPERATORS, differentiate_expression
from prmdb.density.evaluation import Evaluator
from prmdb.density.expressions import (
    ZERO,
    Expression,
    make_column,
    make_predictor,
    sort_subexpressions,
    substitute_expressions,
)
from prmdb.density.linear_terms import merge_linear_terms
from prmdb.density.model import FactorGroup, LogDensity
from prmdb.engines.gaussian.analysis import HessianAnalysis
from prmdb.engines.gaussian.components import Components
from prmdb.engines.gaussian.errors import InvalidDensityError

# Rows are evaluated in blocks of about this many values, so that the intermediate arrays stay in the CPU cache.
_BLOCK_VALUES = 2**15
_PROBED_VALUES = 2**18


class GroupFunction:
    """The log density of each row of a merged `group`, and its derivatives by the predictors.

    Attributes:
        pairs: The pairs of predictor indices that have a curvature, which is the negated second derivative.
        curvatures: The expression for each of `pairs`.
        has_steps: Whether a step function or a condition reads a latent.
    """

    def __init__(self, group: FactorGroup) -> None:
        self.group = group
        if group.weights is not None:
            group = group._replace(log_density=make_column(len(group.columns)) * group.log_density)
        leaves = [make_predictor(index) for index in range(len(group.predictors))]
        slopes = [differentiate_expression(group.log_density, leaf) for leaf in leaves]
        curvatures = {
            (first, second): -differentiate_expression(slopes[first], leaves[second])
            for first, second in combinations_with_replacement(range(len(leaves)), 2)
        }
        interacting = {index for pair, curvature in curvatures.items() if curvature is not ZERO for index in pair}
        self.pairs = [pair for pair in curvatures if interacting.issuperset(pair)]
        self.curvatures = [curvatures[pair] for pair in self.pairs]

        outputs = {"value": [group.log_density], "slopes": slopes, "curvatures": self.curvatures}
        roots = [root for expressions in outputs.values() for root in expressions]
        varying = set(leaves)
        for node in sort_subexpressions(roots):
            if not varying.isdisjoint(node.operands):
                varying.add(node)
        self.has_steps = any(
            node.operator in STEP_OPERATORS or (node.operator == "where" and node.operands[0] in varying)
            for node in sort_subexpressions([group.log_density, *slopes])
            if node in varying
        )
        self.is_quadratic = not self.has_steps and varying.isdisjoint(self.curvatures)
        # The largest subexpressions that read no latent are evaluated once for each set of parameters.
        operands = [operand for node in varying for operand in node.operands]
        invariants = [node for node in dict.fromkeys(roots + operands) if node not in varying and not node.is_constant]
        replacements = {node: make_column(index) for index, node in enumerate(invariants)}
        self._invariant_evaluator = Evaluator(invariants)
        self._outputs = {
            name: [substitute_expressions(root, replacements) for root in expressions]
            for name, expressions in outputs.items()
        }
        self._evaluators = {name: Evaluator(expressions) for name, expressions in self._outputs.items()}
        self.transposes = [matrix.T for matrix in group.predictors]

    def get_matrices(self) -> list[tuple[csr_array, csr_array]]:
        """Return the matrices of each of `pairs`. They are the same object only if the predictor is the same."""
        matrices = self.group.predictors
        return [(matrices[i], matrices[j] if i == j else copy.copy(matrices[j])) for i, j in self.pairs]

    def compute_invariants(self, parameters: Mapping[str, Any], weights: FloatArray | None) -> list[Any]:
        columns = (*self.group.columns, weights)
        values = self._invariant_evaluator(
            lambda leaf: columns[leaf.value] if leaf.operator == "column" else np.float64(parameters[leaf.value])
        )
        # A parameter may be a matrix with a row for each point, and a column for each factor.
        return [np.atleast_2d(value).T if np.ndim(value) else value for value in values]

    def is_provably_concave(self, invariants: Sequence[Any]) -> bool:
        """Return whether there is one curvature, and its formula shows that it is never negative."""

        def get_leaf_bounds(leaf: Expression) -> Bounds:
            if leaf.operator == "predictor":
                return UNBOUNDED
            values = invariants[leaf.value]
            return float(np.min(values, initial=np.inf)), float(np.max(values, initial=-np.inf))

        return len(self.pairs) == 1 and compute_bounds(self._outputs["curvatures"][0], get_leaf_bounds)[0] >= 0

    def evaluate_rows(self, output: str, points: FloatArray, invariants: Sequence[Any]) -> list[FloatArray]:
        """Return the arrays of `output`, each with a row for each factor and a column for each point."""
        check_deadline("evaluating the log density")
        inputs = {"predictor": [matrix @ points for matrix in self.group.predictors], "column": invariants}
        shape = self.group.row_count, points.shape[1]
        block_size = max(_BLOCK_VALUES // shape[1], 1)
        results: list[FloatArray] = []
        for start in range(0, max(shape[0], 1), block_size):
            rows = slice(start, start + block_size)

            def get_leaf_value(leaf: Expression, rows: slice = rows) -> Any:
                value = inputs[leaf.operator][leaf.value]
                return value[rows] if value.ndim else value

            values = self._evaluators[output](get_leaf_value)
            results = results or [np.empty(shape) for _ in values]
            for result, value in zip(results, values, strict=True):
                result[rows] = value
        return results


class Objective:
    """A `LogDensity` that is prepared for evaluation. `with_parameters` reuses everything that is symbolic.

    Attributes:
        density: The density, with the linear terms of each group merged.
        is_quadratic: Whether the density is Gaussian.
    """

    def __init__(self, density: LogDensity) -> None:
        self.density = density._replace(groups=tuple(merge_linear_terms(group) for group in density.groups))
        self.latent_count = density.latent_count
        self.functions = [GroupFunction(group) for group in self.density.groups]
        self.is_quadratic = all(function.is_quadratic for function in self.functions)
        self.has_steps = any(function.has_steps for function in self.functions)
        self.row_count = sum(group.row_count for group in density.groups)
        self._is_fixed: BoolArray | None = None
        self._bind_values(self.density)
        # These two are lazy, and are shared with the copies.
        self.components = Components(self.density)
        self.analysis = HessianAnalysis(self.latent_count, [pair for f in self.functions for pair in f.get_matrices()])

    def _bind_values(self, density: LogDensity) -> Objective:
        self.density = density
        self._invariants = [
            function.compute_invariants(density.parameters, group.weights)
            for function, group in zip(self.functions, density.groups, strict=True)
        ]
        return self

    def with_parameters(self, parameters: Mapping[str, float]) -> Objective:
        """Return the objective with the values in `parameters` replaced."""
        return copy.copy(self)._bind_values(self.density._replace(parameters={**self.density.parameters, **parameters}))

    def with_weights(self, weights: Mapping[int, FloatArray]) -> Objective:
        """Return the objective with new `weights` for the groups with these indices, which must have weights."""
        assert all(self.density.groups[index].weights is not None for index in weights)
        groups = [group._replace(weights=weights.get(i, group.weights)) for i, group in enumerate(self.density.groups)]
        return copy.copy(self)._bind_values(self.density._replace(groups=tuple(groups)))

    def with_fixed_latents(self, is_fixed: BoolArray) -> Objective:
        """Return the objective in which the latents `is_fixed` have no gradient and the identity as their precision."""
        result = copy.copy(self)
        result._is_fixed = is_fixed
        return result

    def iter_rows(self, output: str, points: FloatArray) -> Iterator[tuple[GroupFunction, list[FloatArray]]]:
        """Yield each group's function, and its `output` at `points`: "value", "slopes" or "curvatures"."""
        for function, invariants in zip(self.functions, self._invariants, strict=True):
            yield function, function.evaluate_rows(output, points, invariants)

    def compute_value(self, point: FloatArray) -> float:
        with np.errstate(all="ignore"):
            return float(sum(values.sum() for _, (values,) in self.iter_rows("value", point[:, None])))

    def compute_gradients(self, points: FloatArray) -> FloatArray:
        gradients = np.zeros(points.shape)
        with np.errstate(all="ignore"):
            for function, slopes in self.iter_rows("slopes", points):
                for transpose, slope in zip(function.transposes, slopes, strict=True):
                    gradients += transpose @ slope
        if self._is_fixed is not None:
            gradients[self._is_fixed] = 0
        return gradients

    def compute_precisions(
        self, points: FloatArray, is_convexified: bool = False, nonquadratic_scale: float = 1, is_averaged: bool = False
    ) -> FloatArray:
        """Return the negated Hessian on the pattern of `analysis`, with a column for each point or one for their mean.

        Args:
            is_convexified: Negate each factor's negative eigenvalues, so that the result is semidefinite.
            nonquadratic_scale: The multiplier of the factors that are not Gaussian.
        """
        weights = []
        with np.errstate(all="ignore"):
            for function, curvatures in self.iter_rows("curvatures", points):
                if is_averaged and points.shape[1] > 1:
                    curvatures = [curvature.mean(axis=1, keepdims=True) for curvature in curvatures]
                by_pair = dict(zip(function.pairs, curvatures, strict=True))
                if is_convexified:
                    by_pair |= _convexify(self._select_free_pairs(function, curvatures))
                scale = 1 if function.is_quadratic else nonquadratic_scale
                weights += [scale * curvature for curvature in by_pair.values()]
            values = self.analysis.assembler.assemble(weights, 1 if is_averaged else points.shape[1])
        if self._is_fixed is not None:
            pattern = self.analysis.assembler.pattern
            values[self._is_fixed[pattern.rows] | self._is_fixed[pattern.columns]] = 0
            values[: pattern.size][self._is_fixed] = 1
        return values

    def _select_free_pairs(
        self, function: GroupFunction, curvatures: list[FloatArray]
    ) -> dict[tuple[int, int], FloatArray]:
        """Return `curvatures` by pair, without the predictors that read only fixed latents."""
        is_fixed = self._is_fixed
        is_free = [is_fixed is None or not is_fixed[matrix.indices].all() for matrix in function.group.predictors]
        return {
            (i, j): values
            for (i, j), values in zip(function.pairs, curvatures, strict=True)
            if is_free[i] and is_free[j]
        }

    @np.errstate(all="ignore")
    def is_concave_at(self, points: FloatArray) -> bool:
        """Return whether every factor is concave at `points`. A large group is tested at the first few only."""
        for function, invariants in zip(self.functions, self._invariants, strict=True):
            if function.is_provably_concave(invariants):
                continue
            probes = points[
                :, : 1 if function.is_quadratic else max(_PROBED_VALUES // max(function.group.row_count, 1), 4)
            ]
            curvatures = self._select_free_pairs(function, function.evaluate_rows("curvatures", probes, invariants))
            convexified, slopes = _convexify(curvatures), function.evaluate_rows("slopes", probes, invariants)
            diagonal = [(first, second) for first, second in curvatures if first == second]
            excesses = sum(convexified[pair] - curvatures[pair] for pair in diagonal)
            # The second derivative of a logarithm has a rounding error in proportion to the squared slope.
            roundings = sum(1e-6 * convexified[pair] + 1e-9 * slopes[pair[0]] ** 2 for pair in diagonal)
            if np.any(excesses > roundings):
                return False
        return True

    def check_finite(self, point: FloatArray) -> None:
        """Raise `InvalidDensityError` for the first factor whose value or derivative is not finite at `point`."""
        for output in ("value", "slopes", "curvatures"):
            for group_index, (function, arrays) in enumerate(self.iter_rows(output, point[:, None])):
                for rows in (np.flatnonzero(~np.isfinite(array)) for array in arrays):
                    if len(rows):
                        error = InvalidDensityError(
                            function.group.format_row(int(rows[0])),
                            "its log density or a derivative is not finite at any starting point that was tried",
                            "make its distribution valid and smooth for all values of the real variables that it reads",
                        )
                        error.group_index, error.row_index = group_index, int(rows[0])
                        raise error

    def compute_component_values(self, points: FloatArray) -> FloatArray:
        """Return the log density of each component at each point. Factors that read no latent are omitted."""
        totals = np.zeros((self.components.count, points.shape[1]))
        with np.errstate(all="ignore"):
            for matrix, (_, (values,)) in zip(
                self.components.row_matrices, self.iter_rows("value", points), strict=True
            ):
                totals += matrix @ values
        return totals


def _convexify(curvatures: Mapping[tuple[int, int], FloatArray]) -> dict[tuple[int, int], FloatArray]:
    """Replace each row's symmetric matrix of `curvatures` by its matrix absolute value."""
    if len(curvatures) <= 1:
        return {pair: np.abs(curvature) for pair, curvature in curvatures.items()}
    if len(curvatures) == 3:
        # For order 2, the square root of the square has a closed form.
        first, cross, second = curvatures.values()
        determinants = np.abs(first * second - cross**2)
        squares = first**2 + cross**2 + determinants, cross * (first + second), second**2 + cross**2 + determinants
        norms = np.maximum(np.sqrt(squares[0] + squares[2]), 1e-300)
        return {pair: square / norms for pair, square in zip(curvatures, squares, strict=True)}
    is_linked = {pair: curvature != 0 for pair, curvature in curvatures.items() if pair[0] != pair[1]}
    degrees = (sum(mask for pair, mask in is_linked.items() if i in pair) for i, j in curvatures if i == j)
    if all(np.max(degree, initial=0) <= 1 for degree in degrees):
        # Each row has blocks of order 2 at most, as where a case selects one mean and one sd of several.
        result = {pair: np.abs(curvature) for pair, curvature in curvatures.items()}
        for (i, j), mask in is_linked.items():
            block = _convexify({pair: curvatures[pair] for pair in ((i, i), (i, j), (j, j))}) if mask.any() else {}
            result |= {pair: np.where(mask, values, result[pair]) for pair, values in block.items()}
        return result
    rows, columns = np.unique(list(curvatures), return_inverse=True)[1].reshape(-1, 2).T
    entries = np.nan_to_num(np.stack(list(curvatures.values()), axis=-1), posinf=1e100, neginf=-1e100)
    blocks = np.empty((*entries.shape[:-1], rows.max() + 1, rows.max() + 1))
    blocks[..., rows, columns] = blocks[..., columns, rows] = entries
    eigenvalues, vectors = np.linalg.eigh(blocks)
    blocks = (vectors * np.abs(eigenvalues)[..., None, :]) @ vectors.mT
    return {pair: blocks[..., row, column] for pair, row, column in zip(curvatures, rows, columns, strict=True)}
