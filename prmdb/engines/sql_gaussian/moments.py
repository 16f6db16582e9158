"""The mean and the variance of a target's form on each of its rows, accumulated in memory or in the database.

A variance is an `exact` part plus the mean over the draws of a square, whose sum is `sampled`.
"""

from typing import Protocol

import numpy as np
from scipy import sparse
from sqlglot import exp

from prmdb.arrays import FloatArray, IntArray, expand_segments
from prmdb.engines.gaussian.laplace import compute_linear_covariances
from prmdb.engines.sql_gaussian.forms import LinearForm, build_side_value, build_stored_sql, load_vectors
from prmdb.engines.sql_gaussian.latents import INDEX_COLUMN, add_row_index, build_key_columns
from prmdb.engines.sql_gaussian.precision import Precision
from prmdb.engines.sql_gaussian.targets import PlannedTarget
from prmdb.engines.sql_gaussian.validation import check_arguments
from prmdb.errors import translate_sql_errors
from prmdb.ground.continuous.value_types import EVALUATION_FIX
from prmdb.skeleton.rows import select_from
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.database import Database


class Moments(Protocol):
    def add_squares(self, vectors: FloatArray, innovations: FloatArray, is_exact: bool) -> None:
        """Add the form's squares at `vectors` to the exact or the sampled part. `innovations` is `M^-1 Q vectors`."""

    def count_unresolved(self, draw_count: int, max_share: float) -> int:
        """Count the rows on which over `max_share` of the variance is sampled."""

    def store_moments(self) -> SqlExpr:
        """Return a table with the key columns, `mean`, `exact` and `sampled`."""


def store_target_rows(database: Database, planned: PlannedTarget, has_index: bool) -> exp.Table:
    """Store and check the rows on which the target of `planned` is unknown. With `has_index`, number them."""
    form, template = planned.form, planned.target.template
    assert form
    roots = [planned.noise_sd, *(requirement.value for requirement in planned.requirements)]
    columns = build_key_columns(template.relation) | form.build_stored_columns(roots)
    query = select_from(template.relation, columns, planned.condition)
    with translate_sql_errors(template.location, EVALUATION_FIX, template.error_type):
        rows = database.materialize_query(add_row_index(query, template.relation) if has_index else query)
    if planned.requirements:
        check_arguments(database, form, planned.condition, rows, planned.requirements)
    return rows


def _get_stored_keys(form: LinearForm) -> dict[str, SqlExpr]:
    return {name: build.column(name, "t") for name in build_key_columns(form.template.relation)}


class ArrayMoments:
    """The moments of a form whose coefficients are in memory, as the rows of `matrix`.

    Each row is Rao-Blackwellized on one block of the preconditioner: its variance given the other blocks is exact,
    and only that of its conditional mean is sampled. A row that reads only `deflated_latents` needs no such block.
    """

    def __init__(
        self,
        planned: PlannedTarget,
        mode: FloatArray,
        precision: Precision | None,
        database: Database,
        deflated_latents: IntArray,
    ) -> None:
        assert planned.form
        self._database, self._form = database, planned.form
        self._rows = store_target_rows(database, planned, has_index=True)
        self.matrix, self._noise_variances = self._fetch_coefficients(planned, len(mode))
        self._means, self._exact = self.matrix @ mode[:, 0], self._noise_variances.copy()
        self._sampled, self._is_solved = np.zeros(planned.row_count), np.diff(self.matrix.indptr) == 0
        self._conditioned = self.matrix
        if precision and self.matrix.nnz:
            if not precision.is_direct:
                self._conditioned = _select_dominant_blocks(self.matrix, precision, deflated_latents)
            self._exact += np.maximum(
                compute_linear_covariances(precision.block_factor, self._conditioned, self._conditioned), 0
            )
            self._is_solved |= precision.is_direct

    def _fetch_coefficients(self, planned: PlannedTarget, latent_count: int) -> tuple[sparse.csr_array, FloatArray]:
        terms = [(side, term) for side in self._form.sides for term in side.terms]
        columns = {side.name: side.index_column for side in self._form.sides}
        columns |= {f"v{index}": build_stored_sql(term.coefficient) for index, (_, term) in enumerate(terms)}
        columns["variance"] = build_stored_sql(planned.noise_sd * planned.noise_sd)
        with self._database.temp_table_scope():
            query = build.select(columns, self._rows, order_by=[build.column(INDEX_COLUMN, "t")])
            arrays = {name: np.ma.filled(array, 0) for name, array in self._database.fetch_arrays(query).items()}
        matrix = sparse.csr_array((planned.row_count, latent_count))
        for index, (side, term) in enumerate(terms):
            indices = np.arange(planned.row_count), arrays[side.name] + term.latents.start
            matrix += sparse.csr_array((arrays[f"v{index}"], indices), matrix.shape)
        return matrix, arrays["variance"]

    def add_squares(self, vectors: FloatArray, innovations: FloatArray, is_exact: bool) -> None:
        sums = self._exact if is_exact else self._sampled
        for vector, innovation in zip(vectors.T, innovations.T, strict=True):
            sums += np.square(self.matrix @ vector - self._conditioned @ innovation) * ~self._is_solved

    def find_unresolved(self, draw_count: int, max_share: float) -> IntArray:
        is_resolved = self._sampled <= max_share * (self._sampled + draw_count * self._exact)
        return np.flatnonzero(~(self._is_solved | (is_resolved & (draw_count > 0))))

    def count_unresolved(self, draw_count: int, max_share: float) -> int:
        return len(self.find_unresolved(draw_count, max_share))

    def set_variances(self, rows: IntArray, variances: FloatArray) -> None:
        """Replace the estimates of `rows` with the exact `variances` of their forms."""
        self._exact[rows], self._sampled[rows], self._is_solved[rows] = variances + self._noise_variances[rows], 0, True

    def store_moments(self) -> SqlExpr:
        arrays = {"mean": self._means, "exact": self._exact, "sampled": self._sampled}
        columns = _get_stored_keys(self._form) | {name: build.column(name, "m") for name in arrays}
        columns["mean"] = build.binary(exp.Add, build_stored_sql(self._form.offset), columns["mean"])
        with self._database.load_arrays({INDEX_COLUMN: np.arange(len(self._means)), **arrays}) as table:
            is_same_row = build.equal(build.column(INDEX_COLUMN, "t"), build.column(INDEX_COLUMN, "m"))
            return self._database.materialize_query(
                build.select(columns, self._rows, joins=[build.join(table, "m", is_same_row)])
            )


def _select_dominant_blocks(
    matrix: sparse.csr_array, precision: Precision, deflated_latents: IntArray
) -> sparse.csr_array:
    """Return `matrix` with only the entries of each row that are in the block of its most uncertain term."""
    rows, labels = expand_segments(np.diff(matrix.indptr))[0], precision.labels[matrix.indices]
    variances = precision.block_factor.get_pattern_covariances()[matrix.indices] * matrix.data**2
    is_candidate = ~np.isin(matrix.indices, deflated_latents)
    maxima = np.zeros(matrix.shape[0])
    np.maximum.at(maxima, rows, variances * is_candidate)
    is_dominant = is_candidate & (variances == maxima[rows])
    dominant_labels = np.full(matrix.shape[0], np.iinfo(np.int64).min)
    dominant_labels[rows[is_dominant]] = labels[is_dominant]
    is_kept = labels == dominant_labels[rows]
    return sparse.csr_array((matrix.data[is_kept], (rows[is_kept], matrix.indices[is_kept])), matrix.shape)


class TableMoments:
    """The moments of a form with too many rows for memory. Each batch of vectors rewrites its table."""

    def __init__(self, planned: PlannedTarget, mode: FloatArray, database: Database) -> None:
        assert planned.form
        form = self._form = planned.form
        self._database, self._row_count = database, planned.row_count
        self._rows = store_target_rows(database, planned, has_index=False)
        self._kept_columns = _get_stored_keys(form) | {
            name: build.column(name, "t") for name in form.build_stored_columns([])
        }
        columns = {
            "mean": build.binary(exp.Add, build_stored_sql(form.offset), self._build_value(0)),
            "exact": build_stored_sql(planned.noise_sd * planned.noise_sd),
            "sampled": build.literal(0.0),
        }
        self._rewrite_rows(columns, mode)
        self._kept_columns |= {name: build.column(name, "t") for name in columns}

    def _build_value(self, vector_index: int) -> SqlExpr:
        return build.sum_of(build_side_value(side, vector_index) for side in self._form.sides)

    def _rewrite_rows(self, columns: dict[str, SqlExpr], vectors: FloatArray) -> None:
        with load_vectors(self._database, self._form.sides, vectors) as joins:
            rows = self._database.materialize_query(build.select(self._kept_columns | columns, self._rows, joins=joins))
        self._database.drop_temp_table(self._rows)
        self._rows = rows

    def add_squares(self, vectors: FloatArray, innovations: FloatArray, is_exact: bool) -> None:
        name = "exact" if is_exact else "sampled"
        squares = (build.template("$x * $x", x=self._build_value(index)) for index in range(vectors.shape[1]))
        self._rewrite_rows({name: build.sum_of([build.column(name, "t"), *squares])}, vectors)

    def count_unresolved(self, draw_count: int, max_share: float) -> int:
        if not draw_count:
            return self._row_count if self._form.sides else 0
        is_unresolved = build.template(
            "t.sampled > $share * (t.sampled + $count * t.exact)",
            share=build.literal(max_share),
            count=build.literal(float(draw_count)),
        )
        return self._database.fetch_rows(build.select({"n": build.call("count")}, self._rows, where=is_unresolved))[0][
            0
        ]

    def store_moments(self) -> SqlExpr:
        return self._rows
