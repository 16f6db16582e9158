"""Design matrices: a sum of many parameters with known coefficients becomes one leaf of a log density.

The number of symbolic derivatives then depends on the shape of a formula, and not on its number of covariates.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.sparse import issparse

from prmdb.arrays import FloatArray, IntArray, concat_ints
from prmdb.density.expressions import Expression, find_leaves, make_parameter, make_predictor, substitute_expressions
from prmdb.density.linear_terms import merge_linear_terms, promote_parameters
from prmdb.density.model import FactorGroup, LogDensity

# A design matrix is stored dense if at least this fraction of its entries is nonzero.
_MIN_DENSE_FRACTION = 0.1


class ParameterTerm(NamedTuple):
    """A parameter leaf whose value on each row is `matrix` times the parameters `indices`.

    If `matrix` is None, the leaf is the one parameter of `indices` itself.
    """

    leaf: Expression
    indices: IntArray
    matrix: Any = None

    def multiply_transposed(self, row_values: FloatArray) -> FloatArray:
        """Return the sum over the rows of `row_values` times the leaf's derivative by each parameter."""
        return row_values.sum(keepdims=True) if self.matrix is None else self.matrix.T @ row_values

    def scale_rows(self, row_values: FloatArray) -> Any:
        """Return `row_values` times the leaf's derivatives, with a column for each parameter. It may be sparse."""
        return row_values[:, None] if self.matrix is None else self.matrix * row_values[:, None]

    def compute_gram_matrix(self, other: ParameterTerm, row_values: FloatArray) -> FloatArray:
        """Return the sum over the rows of `row_values` times the outer product of the two leaves' derivatives."""
        if self.matrix is None:
            return other.multiply_transposed(row_values)[None]
        return convert_to_dense(self.matrix.T @ other.scale_rows(row_values))


def convert_to_dense(matrix: Any) -> FloatArray:
    return matrix.toarray() if issparse(matrix) else matrix


def fold_parameter_terms(
    group: FactorGroup, names: Sequence[str], label: str
) -> tuple[FactorGroup, list[ParameterTerm]]:
    """Return `group` with each sum of the parameters `names` as one new parameter leaf, and all its leaves of `names`.

    The names of the new leaves start with `label`.
    """
    index_by_name = {name: index for index, name in enumerate(names)}
    used_names = [leaf.value for leaf in find_leaves([group.log_density], "parameter") if leaf.value in index_by_name]
    used_indices = concat_ints([index_by_name[name] for name in used_names])
    if len(used_names) < 2:
        return group, [ParameterTerm(make_parameter(name), used_indices) for name in used_names]
    # The parameters and the latents swap roles, so that the merging of predictors applies to the parameters.
    disguises = {
        make_predictor(index): make_parameter(f"{label} latent {index}") for index in range(len(group.predictors))
    }
    swapped = group._replace(log_density=substitute_expressions(group.log_density, disguises), predictors=())
    (swapped,) = promote_parameters(LogDensity(0, (swapped,)), used_names).groups
    merged, terms = merge_linear_terms(swapped), []
    unmerged_indices = {id(matrix): int(matrix.indices[0]) for matrix in swapped.predictors}
    for position, matrix in enumerate(merged.predictors):
        if (index := unmerged_indices.get(id(matrix))) is not None:
            terms.append(ParameterTerm(make_parameter(used_names[index]), used_indices[[index]]))
            continue
        columns = np.flatnonzero(np.bincount(matrix.indices))
        matrix = matrix[:, columns]
        is_dense = matrix.nnz >= _MIN_DENSE_FRACTION * np.prod(matrix.shape)
        leaf = make_parameter(f"{label} sum {position}")
        terms.append(ParameterTerm(leaf, used_indices[columns], matrix.toarray("F") if is_dense else matrix))
    replacements = {make_predictor(position): term.leaf for position, term in enumerate(terms)}
    replacements |= {disguise: leaf for leaf, disguise in disguises.items()}
    log_density = substitute_expressions(merged.log_density, replacements)
    return group._replace(log_density=log_density, columns=merged.columns), terms
