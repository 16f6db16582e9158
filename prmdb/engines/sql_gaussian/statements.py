"""The statements on the stored rows of a factor. Each is a scan, with joins to vectors and a GROUP BY."""

from collections.abc import Sequence

from sqlglot import exp

from prmdb.density.expressions import Expression, substitute_expressions
from prmdb.engines.sql_gaussian.factors import PREDICTOR, LinearFactor
from prmdb.engines.sql_gaussian.forms import Side, build_side_value, build_stored_sql, scale_sql
from prmdb.engines.sql_gaussian.latents import INDEX_COLUMN
from prmdb.skeleton.rows import select_from
from prmdb_sql import build
from prmdb_sql.build import SqlExpr

# Each draw takes a row's sign from one bit of its hash. With more vectors, a pass costs more for each.
MAX_DRAWS_PER_PASS = 16
_HASH_COLUMN = "row_hash"


def build_factor_rows(factor: LinearFactor, has_hashes: bool) -> SqlExpr:
    """Build the rows of `factor`: integer indices and DOUBLE columns.

    With `has_hashes`, each has a hash of its key, and they are sorted by the index with the most values, which halves
    the time of every later join and GROUP BY.
    """
    form = factor.form
    columns = form.build_stored_columns([factor.log_density, *(item.value for item in factor.requirements)])
    if not has_hashes:
        return select_from(form.template.relation, columns or {"one": build.literal(1)}, factor.condition)
    columns[_HASH_COLUMN] = build.arbitrary_hash(*form.template.relation.build_key_columns())
    largest_side = max(form.sides, key=lambda side: side.space.size)
    return select_from(form.template.relation, columns, factor.condition, order_by=[build.column(largest_side.name)])


def build_predictors(factor: LinearFactor, rows: SqlExpr, joins: Sequence[exp.Join]) -> SqlExpr:
    """Build `rows` with the value of the form at the one vector that `joins` read."""
    terms = [build_stored_sql(factor.form.offset), *(build_side_value(side, 0) for side in factor.form.sides)]
    return build.select({"predictor": build.sum_of(terms)}, rows, star=True, joins=joins)


def get_newton_terms(factor: LinearFactor) -> tuple[Expression, Expression]:
    """Return a row's weight in the precision matrix, and its term of the right-hand side of a Newton step.

    Those of a Gaussian factor do not depend on the latents, so they read no predictor.
    """
    weight, offset = factor.curvature, factor.form.offset
    if factor.is_gaussian:
        return weight, substitute_expressions(factor.gradient, {PREDICTOR: offset})
    return weight, factor.gradient + weight * (PREDICTOR - offset)


def build_side_sums(side: Side, values: SqlExpr, value_count: int) -> SqlExpr:
    """Build, for each index of `side`, the sum of each term's coefficient times each column v0, v1, … of `values`."""
    sums = {
        f"s{term_index}_{index}": build.call("sum", scale_sql(term.coefficient, build.column(f"v{index}", "t")))
        for term_index, term in enumerate(side.terms)
        for index in range(value_count)
    }
    return build.select({INDEX_COLUMN: side.index_column, **sums}, values, group_by=[side.index_column])


def add_values(rows: SqlExpr, values: Sequence[SqlExpr], joins: Sequence[exp.Join] = ()) -> SqlExpr:
    return build.select({f"v{index}": value for index, value in enumerate(values)}, rows, star=True, joins=joins)


def build_product(
    side: Side, others: Sequence[Side], rows: SqlExpr, weight: Expression, joins: Sequence[exp.Join], vector_count: int
) -> SqlExpr:
    """Build the product of the precision matrix's block between `side` and `others` with the vectors of `joins`.

    It omits the rows on which two sides are the same instance, whose entries are in memory.
    """

    def build_other_value(other: Side, index: int) -> SqlExpr:
        value = build_side_value(other, index)
        is_same = build.equal(side.index_column, other.index_column)
        return build.case([(is_same, build.literal(0.0))], value) if other.space is side.space else value

    values = [
        scale_sql(weight, build.sum_of(build_other_value(other, index) for other in others))
        for index in range(vector_count)
    ]
    return build_side_sums(side, add_values(rows, values, joins), vector_count)


def build_row_products(factor: LinearFactor, weight: Expression, vector_count: int) -> list[SqlExpr]:
    """Build `weight` times the linear part of the form of `factor`, at each of `vector_count` joined vectors."""
    return [
        scale_sql(weight, build.sum_of(build_side_value(side, index) for side in factor.form.sides))
        for index in range(vector_count)
    ]


def build_block(left: Side, right: Side, rows: SqlExpr, weight: Expression, is_diagonal_only: bool) -> SqlExpr:
    """Build the entries of the precision matrix between each term of `left` and each term of `right`."""
    sums = {
        f"s{left_index}_{right_index}": build.call(
            "sum", build_stored_sql(weight * left_term.coefficient * right_term.coefficient)
        )
        for left_index, left_term in enumerate(left.terms)
        for right_index, right_term in enumerate(right.terms)
    }
    return build.select(
        {"left_index": left.index_column, "right_index": right.index_column, **sums},
        rows,
        where=build.equal(left.index_column, right.index_column) if is_diagonal_only else None,
        group_by=[side.index_column for side in dict.fromkeys([left, right])],
    )


def build_noise(rows: SqlExpr, weight: Expression, seed: int, draw_count: int) -> SqlExpr:
    """Build `rows` with `draw_count` values, each the square root of `weight` with a sign from the hash and `seed`."""
    columns = {
        "bits": build.arbitrary_hash(build.column(_HASH_COLUMN, "t"), build.literal(seed)),
        "scale": build.template("sqrt(greatest($weight, 0e0))", weight=build_stored_sql(weight)),
    }
    values = [
        build.template(
            "t.scale * (CAST(t.bits % $modulus >= $half AS DOUBLE) * 2e0 - 1e0)",
            modulus=build.literal(2 ** (index + 1)),
            half=build.literal(2**index),
        )
        for index in range(draw_count)
    ]
    return add_values(build.select(columns, rows, star=True), values)
