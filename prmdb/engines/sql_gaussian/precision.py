"""The precision matrix of the latents: a sparse part in memory, and the crossed blocks as rows in the database."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations_with_replacement, product
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sqlglot import exp

from prmdb.arrays import FloatArray, IntArray
from prmdb.density.expressions import Expression
from prmdb.engines.gaussian.accuracy import (
    MAX_CONDITION,
    MAX_MEASURED_ERROR,
    MAX_ROOT_CONDITION,
    MIN_MEASURED_CONDITION,
    deflate_precision,
    is_accurate,
    try_factorization,
)
from prmdb.engines.gaussian.analysis import MAX_CHOLESKY_FLOPS, plan_factorization
from prmdb.engines.gaussian.cholesky import CholeskyFactor
from prmdb.engines.gaussian.errors import NotPositiveDefiniteError
from prmdb.engines.gaussian.symbolic import SymbolicFactor, SymmetricPattern
from prmdb.engines.sql_gaussian import statements
from prmdb.engines.sql_gaussian.factors import LinearFactor
from prmdb.engines.sql_gaussian.forms import Side, build_stored_sql, load_vectors
from prmdb.engines.sql_gaussian.latents import INDEX_COLUMN, IndexSpace, LatentLayout
from prmdb.errors import RefusedError
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database
from prmdb_sql.option_names import format_option

_MAX_PRECONDITIONER_FLOPS = 1e10
_MAX_SHIFTED_ATTRIBUTES = 6
# A smaller eigenvalue of the directions' correlation matrix marks a direction that the others span.
_MIN_EIGENVALUE = 1e-12


class PlannedFactor(NamedTuple):
    """A `factor`, and for each side the other sides with which its block stays in the database."""

    factor: LinearFactor
    crossed_sides: dict[Side, list[Side]]

    @property
    def has_noise(self) -> bool:
        """Whether a draw perturbs its rows in the database. Priors are perturbed in memory."""
        return bool(self.factor.form.sides) and not self.factor.is_prior


class WeightedRows(NamedTuple):
    """The `rows` of a planned factor, with the expressions of `statements.get_newton_terms` over their columns."""

    planned: PlannedFactor
    rows: exp.Table
    weight: Expression
    response: Expression


def is_nested(left: Side, right: Side) -> bool:
    """Return whether the row of one side determines that of the other."""
    return all(first is second for first, second in zip(left.chain, right.chain, strict=False))


def plan_factor(factor: LinearFactor, row_count: int, max_entries: int) -> PlannedFactor:
    """Leave in the database each block of `factor` that may have over `max_entries` entries, unless it is nested."""
    crossed_sides: dict[Side, list[Side]] = {}
    for left, right in product(() if factor.is_prior else factor.form.sides, repeat=2):
        if not is_nested(left, right) and min(row_count, left.space.size * right.space.size) > max_entries:
            crossed_sides.setdefault(left, []).append(right)
    return PlannedFactor(factor, crossed_sides)


def assign_blocks(layout: LatentLayout, factors: Sequence[PlannedFactor]) -> Iterator[IntArray]:
    """Yield partitions of the latents, as a label for each, such that no entry in the database is inside a block.

    The first keeps nested classes together. In the second, a block is one row of one class.
    """
    crossed = {(side.space, other.space) for _, sides in factors for side, others in sides.items() for other in others}
    nested = {
        (left.space, right.space)
        for factor, _ in factors
        for left, right in product(factor.form.sides, repeat=2)
        if is_nested(left, right)
    }
    spaces = sorted(dict.fromkeys(layout.spaces.values()), key=lambda space: -space.size)
    groups: list[list[IndexSpace]] = []
    for space in (space for space in spaces if (space, space) not in crossed):
        allowed = [group for group in groups if all((space, member) not in crossed for member in group)]
        if allowed:
            max(allowed, key=lambda group: any((space, member) in nested for member in group)).append(space)
        else:
            groups.append([space])
    for space_groups in (groups, []):
        labels = np.zeros(layout.size, np.int64)
        for template, space in layout.spaces.items():
            row_labels = spaces.index(space) * layout.size + np.arange(space.size)
            group_labels = (-1 - index for index, group in enumerate(space_groups) if space in group)
            labels[layout.slices[template]] = next(group_labels, row_labels)
        yield labels


def _plan_matrix(
    matrix: sparse.csr_array, labels: IntArray | None, max_flops: float
) -> tuple[SymbolicFactor, FloatArray] | None:
    """Return the symbolic factor and the entries of `matrix` between equal `labels`, or None if that is too costly."""
    lower, size = sparse.tril(matrix, -1, format="coo"), matrix.shape[0]
    is_kept = (lower.data != 0) & (labels is None or labels[lower.row] == labels[lower.col])
    rows, columns = (np.append(np.arange(size), indices[is_kept]) for indices in lower.coords)
    if (symbolic := plan_factorization(SymmetricPattern(size, rows, columns), max_flops)) is None:
        return None
    return symbolic, np.append(matrix.diagonal(), lower.data[is_kept])


def compute_orthonormalizer(vectors: FloatArray, products: FloatArray) -> FloatArray:
    """Return `T` such that `vectors T` is a `Q`-orthonormal basis of their span. `products` is `Q vectors`."""
    gram = vectors.T @ products
    scales = 1 / np.sqrt(np.maximum(gram.diagonal(), np.finfo(float).tiny))
    eigenvalues, eigenvectors = np.linalg.eigh(scales[:, None] * gram * scales)
    is_kept = eigenvalues > _MIN_EIGENVALUE
    return scales[:, None] * eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])


class Precision:
    """The precision matrix `Q` of `parts`, and its block-diagonal preconditioner `M`.

    Attributes:
        block_factor: The factorization of `M`, which has the entries of `Q` between latents with equal `labels`.
        prior_factor: The factorization of the priors' part of `Q`, which is at most `Q`; or of `Q`, if `is_direct`.
        is_direct: Whether `M` is `Q`.
        is_ill_conditioned: Whether the rounding errors of the summed entries matter, so that products read the rows.

    Raises:
        NotPositiveDefiniteError: If a part of `Q` is numerically singular, or too ill-conditioned for an exact result.
    """

    def __init__(self, layout: LatentLayout, parts: Sequence[WeightedRows]) -> None:
        self.database: Database = layout.graph.skeleton.database
        self.size, self._parts = layout.size, parts
        self._slices = sorted(layout.slices.values(), key=lambda part: part.start - part.stop)
        self._prior_matrix = self._fetch_matrix([part for part in parts if part.planned.factor.is_prior])
        self._matrix = self._prior_matrix + self._fetch_matrix([part for part in parts if part.planned.has_noise])
        is_in_memory = not any(part.planned.crossed_sides for part in parts)
        for labels in assign_blocks(layout, [part.planned for part in parts]):
            max_flops = MAX_CHOLESKY_FLOPS if is_in_memory else _MAX_PRECONDITIONER_FLOPS
            if blocks := _plan_matrix(self._matrix, labels, max_flops):
                break
        self.labels, self.is_direct = labels, is_in_memory and bool((labels == labels[0]).all())
        priors = blocks if self.is_direct else _plan_matrix(self._prior_matrix, None, max_flops)
        if not (blocks and priors):
            problem = f"the priors of its {self.size:,} latents cannot be factorized within the limits"
            raise RefusedError("the plan", problem, f"raise {format_option('memory_limit')}")
        self._is_exact, self.is_ill_conditioned = all(part.planned.factor.is_gaussian for part in parts), False
        self.block_factor = self._factorize_accurately(*blocks) if self._is_exact else CholeskyFactor(*blocks)
        self.prior_factor = self.block_factor if self.is_direct else CholeskyFactor(*priors)

    def _factorize_accurately(self, symbolic: SymbolicFactor, values: FloatArray) -> CholeskyFactor:
        factor, condition = try_factorization(lambda: CholeskyFactor(symbolic, values), self.size)
        # `_multiply_blocks` would take a pass for each row that is a block.
        can_multiply = (self.labels < 0).all()
        if can_multiply and not is_accurate(condition, self._multiply_blocks):
            self.is_ill_conditioned = True
            if deflated := deflate_precision(symbolic, values, self._multiply_blocks):
                return deflated
        if not (factor and condition.number <= MAX_CONDITION):
            raise NotPositiveDefiniteError(condition.latent_index)
        return factor

    def _compute_conditions(self, basis: FloatArray) -> FloatArray:
        """Return the condition number of `Q` along each column of the `Q`-orthonormal `basis`."""
        return np.einsum("i,ij,ij->j", self.block_factor.values[: self.size], basis, basis)

    def check_condition(self, basis: FloatArray) -> None:
        """Raise `NotPositiveDefiniteError` if rounding in `Q` matters along a column of the `Q`-orthonormal `basis`."""
        numbers = self._compute_conditions(basis)
        if self._is_exact and (numbers > (MAX_ROOT_CONDITION if self.is_ill_conditioned else MAX_CONDITION)).any():
            diagonal = self.block_factor.values[: self.size]
            raise NotPositiveDefiniteError(int((diagonal * basis[:, numbers.argmax()] ** 2).argmax()))

    def _fetch_arrays(self, query: SqlExpr) -> dict[str, np.ndarray]:
        with self.database.temp_table_scope():
            return self.database.fetch_arrays(query)

    def _fetch_matrix(self, parts: Sequence[WeightedRows]) -> sparse.csr_array:
        matrix = sparse.csr_array((self.size, self.size))
        for (factor, crossed_sides), rows, weight, _ in parts:
            for left, right in combinations_with_replacement(factor.form.sides, 2):
                is_crossed = right in crossed_sides.get(left, ())
                if is_crossed and left.space is not right.space:
                    continue
                arrays = self._fetch_arrays(statements.build_block(left, right, rows, weight, is_crossed))
                for (left_index, first), (right_index, second) in product(
                    enumerate(left.terms), enumerate(right.terms)
                ):
                    indices = (arrays["left_index"] + first.latents.start, arrays["right_index"] + second.latents.start)
                    block = sparse.csr_array((arrays[f"s{left_index}_{right_index}"], indices), matrix.shape)
                    matrix += block if left is right else block + block.T
        return matrix

    def _add_sums(self, result: FloatArray, side: Side, query: SqlExpr) -> None:
        """Add to `result` the sums of `query`, which `statements.build_side_sums` has built."""
        arrays = self._fetch_arrays(query)
        for (term_index, term), index in product(enumerate(side.terms), range(result.shape[1])):
            result[term.latents, index][arrays[INDEX_COLUMN]] += arrays[f"s{term_index}_{index}"]

    def compute_right_hand_side(self) -> FloatArray:
        """Return the column `b` for which the solution of `Q x = b` is the next iterate of Newton's method."""
        result = np.zeros((self.size, 1))
        for planned, rows, _, response in self._parts:
            values = statements.add_values(rows, [build_stored_sql(response)])
            for side in planned.factor.form.sides:
                self._add_sums(result, side, statements.build_side_sums(side, values, 1))
        return result

    def multiply(self, vectors: FloatArray) -> FloatArray:
        """Return `Q vectors`, with one statement for each crossed side."""
        if self.is_ill_conditioned:
            return self.multiply_rows(vectors)
        result = self._matrix @ vectors
        for planned, rows, weight, _ in self._parts:
            for side, others in planned.crossed_sides.items():
                with self.database.temp_table_scope(), load_vectors(self.database, others, vectors) as joins:
                    query = statements.build_product(side, others, rows, weight, joins, vectors.shape[1])
                    self._add_sums(result, side, query)
        return result

    def multiply_rows(self, vectors: FloatArray, *, subtract_responses: bool = False) -> FloatArray:
        """Return `Q vectors`, or that less the right-hand side. Terms cancel within each row, before any sum."""
        result = np.zeros(vectors.shape)
        for start, (planned, rows, weight, response) in product(
            range(0, vectors.shape[1], statements.MAX_DRAWS_PER_PASS), self._parts
        ):
            columns, sides = slice(start, start + statements.MAX_DRAWS_PER_PASS), planned.factor.form.sides
            values = statements.build_row_products(planned.factor, weight, vectors[:, columns].shape[1])
            if subtract_responses:
                values = [build.binary(exp.Sub, value, build_stored_sql(response)) for value in values]
            with self.database.temp_table_scope(), load_vectors(self.database, sides, vectors[:, columns]) as joins:
                for side in sides:
                    query = statements.build_side_sums(side, statements.add_values(rows, values, joins), len(values))
                    self._add_sums(result[:, columns], side, query)
        return result

    def _multiply_blocks(self, vectors: FloatArray) -> FloatArray:
        """Return `M vectors` by `multiply_rows`."""
        masks = self.labels[:, None] == np.unique(self.labels)[:, None, None]
        return sum((mask * self.multiply_rows(mask * vectors) for mask in masks), np.zeros(vectors.shape))

    @cached_property
    def shift_basis(self) -> tuple[FloatArray, FloatArray]:
        """A `Q`-orthonormal basis of the vectors that are constant on each large attribute, and its product with `Q`.

        Raising one crossed effect and lowering another hardly changes the density, which `M` does not show.
        """
        slices = [] if self.is_direct else self._slices[:_MAX_SHIFTED_ATTRIBUTES]
        shifts = np.zeros((self.size, len(slices)))
        for index, part in enumerate(slices):
            shifts[part, index] = 1
        products = self.multiply(shifts)
        if self._is_exact and slices:
            scales = self._compute_conditions(shifts) ** -0.5
            eigenvalues, eigenvectors = np.linalg.eigh(scales[:, None] * (shifts.T @ products) * scales)
            if eigenvalues[0] * MIN_MEASURED_CONDITION < 1:
                # Each combination of shifts that cancels gets a column, so that its product does not cancel.
                shifts = shifts @ (scales[:, None] * eigenvectors)
                summed_products, products = products @ (scales[:, None] * eigenvectors), self.multiply_rows(shifts)
                errors = abs(shifts.T @ (summed_products - products)).diagonal() / (shifts.T @ products).diagonal()
                self.is_ill_conditioned |= eigenvalues[0] * MAX_CONDITION < 1 or not errors.max() <= MAX_MEASURED_ERROR
        transform = compute_orthonormalizer(shifts, products)
        self.check_condition(basis := shifts @ transform)
        return basis, products @ transform

    def draw_perturbations(self, count: int, rng: np.random.Generator) -> FloatArray:
        """Return `count` vectors with mean 0 and covariance `Q`, whose solutions have covariance `Q^-1`."""
        noise = rng.standard_normal((self.size, count))
        if self.is_direct:
            return self.multiply(self.block_factor.unwhiten(noise))
        result = self._prior_matrix @ self.prior_factor.unwhiten(noise)
        for planned, rows, weight, _ in (part for part in self._parts if part.planned.has_noise):
            values = statements.build_noise(rows, weight, int(rng.integers(2**62)), count)
            for side in planned.factor.form.sides:
                self._add_sums(result, side, statements.build_side_sums(side, values, count))
        return result
