"""Lossless packing of a class's posteriors into fewer columns, because writing them is much of a large run's time.

For an attribute with two states only the smaller probability is stored, negated if it is the first state's. Always
storing the second state's would round a tiny probability of the first state to zero.
"""

from collections.abc import Mapping, Sequence

from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.posterior import ClassPosterior, DenseColumns

# With more attributes than this, a class is likelier to have few rows, and the formulas cost more than they save.
_MAX_PACKED_ATTRIBUTES = 2000
_PACK_FORMULA = "CASE WHEN $second <= $first THEN $second WHEN $first = 0 THEN 1 ELSE -$first END"
_UNPACK_FIRST_FORMULA = "CASE WHEN $packed < 0 THEN -$packed ELSE 1 - $packed END"
_UNPACK_SECOND_FORMULA = "CASE WHEN $packed < 0 THEN 1 + $packed ELSE $packed END"


def pack_posterior(posterior: ClassPosterior, extra_columns: Mapping[str, SqlExpr] = {}) -> SqlExpr:
    """Build the SELECT of the packed rows. `extra_columns` are additional expressions over `posterior.query`."""
    projections, packed_pairs = _partition_columns(posterior)
    for name, (first, second) in packed_pairs.items():
        projections[name] = build.template(
            _PACK_FORMULA, first=build.column(first, "t"), second=build.column(second, "t")
        )
    return build.select({**projections, **extra_columns}, posterior.query)


def unpack_posterior(posterior: ClassPosterior, table: SqlExpr, extra_columns: Sequence[str] = ()) -> SqlExpr:
    """Build the relation that restores the columns of `posterior.query`, and `extra_columns`, from the packed
    `table`.
    """
    projections, packed_pairs = _partition_columns(posterior)
    projections |= {name: build.column(name, "t") for name in extra_columns}
    for name, pair in packed_pairs.items():
        for column, formula in zip(pair, (_UNPACK_FIRST_FORMULA, _UNPACK_SECOND_FORMULA), strict=True):
            projections.setdefault(column, build.template(formula, packed=build.column(name, "t")))
    return build.select(projections, table) if packed_pairs else table


def _partition_columns(posterior: ClassPosterior) -> tuple[dict[str, SqlExpr], dict[str, tuple[str, ...]]]:
    """Return the columns that are stored unchanged, and the pair of probability columns of each packed column."""
    unpacked_names = list(posterior.keys.values())
    packed_pairs: dict[str, tuple[str, ...]] = {}
    for index, attribute in enumerate(posterior.attributes):
        columns = attribute.columns
        if not isinstance(columns, DenseColumns):
            unpacked_names += filter(None, columns)
            continue
        unpacked_names += columns.errors
        if len(columns.probabilities) == 2 and len(posterior.attributes) <= _MAX_PACKED_ATTRIBUTES:
            packed_pairs[f"packed {index}"] = columns.probabilities
        else:
            unpacked_names += columns.probabilities
    return {name: build.column(name, "t") for name in unpacked_names}, packed_pairs
