"""An unnormalized log density over a vector of latent reals, as a sum of groups of factors that share a formula."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

lazy from scipy.sparse import csr_array

from prmdb.arrays import FloatArray
from prmdb.density.expressions import Expression


class FactorGroup(NamedTuple):
    """`row_count` factors with the same formula.

    Attributes:
        log_density: The logarithm of one row's factor.
        predictors: For each predictor leaf, a matrix with a row for each factor and a column for each latent. The
            leaf's values are its product with the latent vector.
        columns: The values of each column leaf.
        format_row: Returns the name of the variable whose distribution is the factor with a row index, for errors.
        weights: The power to which each factor is raised, or None for 1.
    """

    row_count: int
    log_density: Expression
    predictors: tuple[csr_array, ...]
    columns: tuple[FloatArray, ...]
    format_row: Callable[[int], str] = str
    weights: FloatArray | None = None


class LogDensity(NamedTuple):
    """The sum of the factors of `groups`, over `latent_count` unconstrained reals.

    Attributes:
        parameters: The value of each parameter leaf, by name. An array has a value for each row of the one group that
            reads it.
        format_latent: Returns the name of the variable with a latent index, for errors.
    """

    latent_count: int
    groups: tuple[FactorGroup, ...]
    parameters: Mapping[str, float | FloatArray] = frozendict()
    format_latent: Callable[[int], str] = str
