"""The coordinates of the log density, and the sparse affine map from them to the variables."""

from typing import Any, NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array, eye_array

from prmdb.arrays import FloatArray, IntArray, concat_ints
from prmdb.budget import check_deadline, require_memory
from prmdb.density.expressions import find_leaves
from prmdb.density.folding import is_affine
from prmdb.ground.continuous.conditionals import Conditional
from prmdb.ground.continuous.linear_rules import LinearForms, concat_forms, linearize_expression, linearize_rule
from prmdb.ground.continuous.network import CONSTANT, UnsupportedModelError
from prmdb.ground.continuous.relevance import RelevantNetwork
from prmdb.ground.continuous.validation import build_impossible_evidence_error

# An entry of a sparse product, with its copies in the sums that follow.
_BYTES_PER_ENTRY = 50
# A coefficient or a residual below this, relative to its equation's scale, is a rounding error.
_ROUNDING_TOLERANCE = 1e-10


class Coordinates(NamedTuple):
    """The value of each known or affine variable, or the logarithm of a positive latent, as `matrix @ x + offsets`.

    Attributes:
        latents: The variable of each coordinate. A latent that an equation determines has none.
        log_jacobian: The constant that the equations add to the log evidence.
    """

    matrix: Any
    offsets: FloatArray
    latents: IntArray
    log_jacobian: float = 0.0

    def select_forms(self, variables: IntArray) -> tuple[Any, FloatArray]:
        return self.matrix[variables], self.offsets[variables]

    def compose_forms(self, forms: LinearForms) -> tuple[Any, FloatArray]:
        """Return the matrix and the offsets, over the coordinates, of `forms`, whose parents must be affine."""
        order = np.argsort(forms.variables)
        rows = order[np.searchsorted(forms.variables, forms.children, sorter=order)]
        weights = csr_array((forms.coefficients, (rows, forms.parents)), shape=(len(order), len(self.offsets)))
        return weights @ self.matrix, weights @ self.offsets + forms.offsets


def build_coordinates(relevant: RelevantNetwork) -> Coordinates:
    """Give each latent a coordinate, express the computed affine variables in them, and then solve the equations."""
    conditioned, latents = relevant.conditioned, np.flatnonzero(relevant.is_latent)
    variable_count = len(conditioned.values)
    matrix = csr_array(
        (np.ones(len(latents)), (latents, np.arange(len(latents)))), shape=(variable_count, len(latents))
    )
    offsets = np.where(relevant.is_latent | relevant.is_affine, 0, conditioned.values)
    rules = relevant.get_rules(relevant.is_affine & ~relevant.is_latent)
    forms = concat_forms(
        [form for rule in rules if (form := linearize_rule(rule, conditioned.may_be_null, (CONSTANT,)))]
    )
    offsets[forms.variables] = forms.offsets
    step = csr_array((forms.coefficients, (forms.children, forms.parents)), shape=(variable_count, variable_count))
    # The inverse of I - A is (I + A)(I + A^2)(I + A^4)…, and A is nilpotent, so a chain of n takes log n steps.
    while step.nnz:
        entry_count = matrix.nnz + np.diff(matrix.indptr)[step.indices].sum()
        block = conditioned.network.get_block(int(np.diff(step.indptr).argmax()))
        fix = "give it a distribution with a small `sd` in place of its `value`"
        require_memory(_BYTES_PER_ENTRY * entry_count, block.template.location, f"the terms of {block.template}", fix)
        matrix, offsets, step = matrix + step @ matrix, offsets + step @ offsets, step @ step
    coordinates = Coordinates(matrix, offsets, latents)
    return _eliminate_constraints(relevant, coordinates) if relevant.is_constraint.any() else coordinates


def _linearize_constraint(relevant: RelevantNetwork, rule: Conditional) -> LinearForms:
    """Return the forms that the observations of `rule` set to 0."""
    conditioned, (value,) = relevant.conditioned, rule.cases[0].arguments
    is_equality = value.operator == "equal"
    residual = value.operands[0] - value.operands[1] if is_equality else value
    parents = concat_ints(*rule.parents)
    are_parents_affine = (relevant.is_affine[parents] | ~conditioned.is_unknown[parents]).all()
    if not (is_affine(residual) and are_parents_affine) or find_leaves([residual], "parameter"):
        name = conditioned.network.format_variable_name(rule.variables[0])
        problem = f"{name} is an equation between reals, and is not linear in normal unknowns with known coefficients"
        fix = "condition on a range, as in BETWEEN, or give the observed quantity a distribution with a small `sd`"
        raise UnsupportedModelError(rule.block.template.location, problem, fix)
    forms = linearize_expression(rule, residual)
    return forms if is_equality else forms._replace(offsets=forms.offsets - conditioned.values[rule.variables])


def _eliminate_constraints(relevant: RelevantNetwork, coordinates: Coordinates) -> Coordinates:
    """Solve each equation for one coordinate and substitute it, by Gaussian elimination in rounds."""
    rules = [rule for rule in relevant.get_rules(relevant.is_constraint) if isinstance(rule, Conditional)]
    forms = concat_forms([_linearize_constraint(relevant, rule) for rule in rules])
    (equations, residuals), variables = coordinates.compose_forms(forms), forms.variables
    scales = abs(equations).sum(axis=1)
    residual_scales = scales + abs(residuals)
    while len(variables):
        check_deadline("solving the equations of the evidence")
        equations.data[abs(equations.data) <= _ROUNDING_TOLERANCE * np.repeat(scales, np.diff(equations.indptr))] = 0
        equations.eliminate_zeros()
        is_empty = np.diff(equations.indptr) == 0
        if (
            is_violated := (is_empty & (abs(residuals) > 1e3 * _ROUNDING_TOLERANCE * residual_scales))
            | np.isnan(residuals)
        ).any():
            raise build_impossible_evidence_error(relevant.conditioned.network, variables[is_violated.argmax()])
        if is_empty.all():
            break
        rows, pivots = _choose_pivots(equations)
        pivot_values, coordinate_count = equations[rows, pivots], len(coordinates.latents)
        # x[pivot] becomes x[pivot] - equation / pivot_value, in which x[pivot] itself cancels.
        correction = csr_array((1 / pivot_values, (pivots, rows)), shape=(coordinate_count, len(variables)))
        kept = np.setdiff1d(np.arange(coordinate_count), pivots)
        substitution = (eye_array(coordinate_count, format="csr") - correction @ equations)[:, kept]
        shift = -(correction @ residuals)
        coordinates = Coordinates(
            coordinates.matrix @ substitution,
            coordinates.offsets + coordinates.matrix @ shift,
            coordinates.latents[kept],
            coordinates.log_jacobian - np.log(abs(pivot_values)).sum(),
        )
        pending = np.setdiff1d(np.flatnonzero(~is_empty), rows)
        equations, residuals = equations[pending] @ substitution, residuals[pending] + equations[pending] @ shift
        variables, scales, residual_scales = variables[pending], scales[pending], residual_scales[pending]
    return coordinates


def _choose_pivots(equations: Any) -> tuple[IntArray, IntArray]:
    """Return equations and a coordinate for each, such that none of those equations reads another's coordinate."""
    entries = equations.tocoo()
    magnitudes = abs(entries.data)
    is_large = magnitudes >= 0.01 * abs(equations).max(axis=1).toarray()[entries.row]
    # A coordinate is a candidate for the first equation that reads it, so a chosen pair conflicts only with later ones.
    first_rows = np.full(equations.shape[1], equations.shape[0])
    np.minimum.at(first_rows, entries.col, entries.row)
    candidates = np.flatnonzero(is_large & (first_rows[entries.col] == entries.row))
    reader_counts = np.bincount(entries.col)[entries.col[candidates]]
    candidates = candidates[np.lexsort((-magnitudes[candidates], reader_counts))]
    rows, first_indices = np.unique(entries.row[candidates], return_index=True)
    pivots = entries.col[candidates[first_indices]]
    is_independent = np.diff(equations[rows][:, pivots].indptr) == 1
    return rows[is_independent].astype(np.int64), pivots[is_independent].astype(np.int64)
