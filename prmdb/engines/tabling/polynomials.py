"""Bounds on the least solution of a system x = F(x) of polynomials with non-negative coefficients.

Each strongly connected component is solved by Newton's method from 0 (Etessami and Yannakakis, 2009). That gains at
least a bit in each iteration even at a double root, where the error of plain iteration falls only as 1/n. An iterate
is used as a bound only after a test that is independent of how it was computed.
"""

import sys
from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple
lazy from graphlib import TopologicalSorter

import numpy as np
lazy from scipy.sparse import csr_array
lazy from scipy.sparse.csgraph import connected_components

from prmdb.arrays import FloatArray, IntArray, concat_ints
from prmdb.budget import check_deadline

# A coefficient, and the indices of the variables that it multiplies.
type Monomial = tuple[float, tuple[int, ...]]

MAX_NEWTON_VARIABLES = 2_000
_MAX_NEWTON_ITERATIONS = 200
# The rounding error of a polynomial is at most this many units in the last place, plus one for each monomial.
_ROUNDING_ULPS = 32
# Is added to each upper bound, and so covers the products that underflow.
_UNDERFLOW = 1e-280


class SolutionBounds(NamedTuple):
    """A `lower` and an `upper` bound on each variable. Unless `is_cyclic`, they differ only by rounding error."""

    lower: list[float]
    upper: list[float]
    is_cyclic: bool


class PolynomialSystem(NamedTuple):
    """`size` polynomials as a list of monomials.

    Attributes:
        rows: The index of the polynomial that each monomial is added to.
        coefficients: The coefficient of each monomial.
        variables: A row of variable indices for each monomial, padded with `size`, which stands for the constant 1.
    """

    size: int
    rows: IntArray
    coefficients: FloatArray
    variables: IntArray

    def evaluate_at(self, point: FloatArray) -> FloatArray:
        return np.bincount(self.rows, self.coefficients * np.append(point, 1)[self.variables].prod(axis=1), self.size)

    def compute_jacobian(self, point: FloatArray) -> FloatArray:
        factors, jacobian = np.append(point, 1)[self.variables], np.zeros((self.size, self.size + 1))
        for column, variables in enumerate(self.variables.T):
            np.add.at(jacobian, (self.rows, variables), self.coefficients * np.delete(factors, column, 1).prod(axis=1))
        return jacobian[:, :-1]

    def get_rounding_error(self) -> float:
        """Return a bound on the relative rounding error of the coefficients and of `evaluate_at`."""
        return _get_rounding_error(int(np.bincount(self.rows).max(initial=0)))


def _get_rounding_error(monomial_count: int) -> float:
    return (_ROUNDING_ULPS + monomial_count) * sys.float_info.epsilon


def _iterate_newton(system: PolynomialSystem, scale: float) -> Iterator[tuple[FloatArray, FloatArray]]:
    """Yield each Newton iterate x for x = `scale` F(x), with F(x), while F's Jacobian has a spectral radius below 1."""
    point, identity, precision = np.zeros(system.size), np.eye(system.size), abs(scale - 1) / 4
    for _ in range(_MAX_NEWTON_ITERATIONS):
        check_deadline("solving the equations of a recursive class")
        image, jacobian = system.evaluate_at(point), system.compute_jacobian(point)
        residual = scale * image - point
        try:
            step, test_vector = np.linalg.solve(
                identity - scale * jacobian, np.column_stack([residual, np.ones(system.size)])
            ).T
        except np.linalg.LinAlgError:
            return
        # By the Collatz-Wielandt formula, a positive vector that the Jacobian shrinks bounds its spectral radius.
        if not ((test_vector > 0) & (jacobian @ test_vector < test_vector)).all():
            return
        yield point, image
        if (abs(residual) <= precision * point).all():
            return
        point = np.maximum(point + step, 0)


def compute_lower_bound(system: PolynomialSystem) -> FloatArray:
    """Return a lower bound on the least solution of `system`.

    F is convex in each non-negative direction. So a point x <= F(x) at which the Jacobian has a spectral radius below 1
    lies below every solution.
    """
    # The variables that are 0 in the least solution are removed, since they could make the Jacobian singular.
    is_positive = np.zeros(system.size, bool)
    while (is_positive != (is_reached := system.evaluate_at(is_positive.astype(float)) > 0)).any():
        is_positive = is_reached
    system = system._replace(coefficients=system.coefficients * np.append(is_positive, True)[system.variables].all(1))
    lower, rounding_error = np.zeros(system.size), system.get_rounding_error()
    for point, image in _iterate_newton(system, 1 - 2 * rounding_error):
        if (point <= image * (1 - rounding_error)).all():
            lower = np.maximum(lower, point)
    return lower


def compute_upper_bound(system: PolynomialSystem, limit: float = 1) -> FloatArray:
    """Return a point x >= F(x) of `system`, at most `limit`, or else `limit` for every variable."""
    rounding_error = system.get_rounding_error()
    for point, image in _iterate_newton(system, 1 + 2 * rounding_error):
        if (image * (1 + rounding_error) <= point).all():
            return np.minimum(point, limit)
    return np.full(system.size, limit, float)


def bound_probabilities(polynomials: Sequence[Sequence[Monomial]]) -> SolutionBounds:
    """Return bounds on the least solution of x[i] = `polynomials[i]`, whose variables are known to be at most 1.

    If the polynomials of a component are linear in its variables, the upper bounds hold for each of its solutions.
    """
    lower, upper, is_cyclic = [0.0] * len(polynomials), [1.0] * len(polynomials), False
    for component in _sort_components(polynomials):
        first = component[0]
        if len(component) == 1 and not any(first in variables for _, variables in polynomials[first]):
            rounding_error = _get_rounding_error(len(polynomials[first]))
            lower[first] = _sum_monomials(polynomials[first], lower) * (1 - rounding_error)
            upper[first] = min(_sum_monomials(polynomials[first], upper) * (1 + rounding_error) + _UNDERFLOW, 1)
            continue
        is_cyclic = True
        if len(component) <= MAX_NEWTON_VARIABLES:
            lows = compute_lower_bound(_extract_component(polynomials, component, lower, 0))
            highs = compute_upper_bound(_extract_component(polynomials, component, upper, _UNDERFLOW))
            for variable, low, high in zip(component, lows.tolist(), highs.tolist(), strict=True):
                lower[variable], upper[variable] = low, high
    return SolutionBounds(lower, upper, is_cyclic)


def _sum_monomials(monomials: Sequence[Monomial], values: Sequence[float]) -> float:
    return sum(coefficient * prod(map(values.__getitem__, variables)) for coefficient, variables in monomials)


def _sort_components(polynomials: Sequence[Sequence[Monomial]]) -> list[list[int]]:
    """Return the variables of each strongly connected component, after those of the components that it reads."""
    operands = [{variable for _, variables in monomials for variable in variables} for monomials in polynomials]
    rows = np.repeat(np.arange(len(operands)), list(map(len, operands)))
    columns = concat_ints([variable for variables in operands for variable in variables])
    graph = csr_array((np.ones(len(rows)), (rows, columns)), shape=(len(operands), len(operands)))
    labels = connected_components(graph, connection="strong")[1].tolist()
    members: dict[int, list[int]] = {}
    sorter = TopologicalSorter[int]()
    for variable, label in enumerate(labels):
        members.setdefault(label, []).append(variable)
        sorter.add(label, *({labels[operand] for operand in operands[variable]} - {label}))
    return [members[label] for label in sorter.static_order()]


def _extract_component(
    polynomials: Sequence[Sequence[Monomial]], component: list[int], values: Sequence[float], constant: float
) -> PolynomialSystem:
    """Return the polynomials of `component` plus `constant`, with `values` in place of the other variables."""
    indices, size = {variable: index for index, variable in enumerate(component)}, len(component)
    rows, coefficients, operands = [], [], list[list[int]]()
    for row, variable in enumerate(component):
        for coefficient, variables in (*polynomials[variable], (constant, ())):
            rows.append(row)
            coefficients.append(coefficient * prod(values[other] for other in variables if other not in indices))
            operands.append([indices[other] for other in variables if other in indices])
    degree = max(map(len, operands))
    padded = np.array([variables + [size] * (degree - len(variables)) for variables in operands], np.int64)
    return PolynomialSystem(size, concat_ints(rows), np.array(coefficients), padded)
