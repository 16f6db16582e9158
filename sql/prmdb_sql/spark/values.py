"""Typed expressions in Spark SQL. Types follow DuckDB's names and rules, and every conversion is explicit."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr, call
from prmdb_sql.errors import DatabaseError
from prmdb_sql.types import get_decimal_scale, is_integer, is_numeric

NULL_TYPE = "NULL"
# The type of a column with an unsupported Spark type, which can be selected but not used in an expression.
OPAQUE_TYPE = "BLOB"
TIMESTAMPTZ_TYPE = "TIMESTAMP WITH TIME ZONE"
MAX_PRECISION = 38
SPARK_TYPES = {
    **{name: name for name in ("BOOLEAN", "TINYINT", "SMALLINT", "BIGINT", "FLOAT", "DOUBLE", "DATE")},
    "INTEGER": "INT",
    "VARCHAR": "STRING",
    "TIMESTAMP": "TIMESTAMP_NTZ",
    TIMESTAMPTZ_TYPE: "TIMESTAMP_LTZ",
}
# Delimits the name of a conversion in the error raised for a value that DuckDB may convert differently.
CONVERSION_ERROR_DELIMITER = "~prmdb~"
_INTEGER_PATTERN, _DECIMAL_PATTERN = r"-?[0-9]{1,18}", r"-?[0-9]+(\.[0-9]+)?"
_INTEGER_PRECISIONS = {"TINYINT": 3, "SMALLINT": 5, "INTEGER": 10}


class UnsupportedOnSparkError(DatabaseError):
    """A construct that cannot be shown to have the same semantics in Spark as in DuckDB."""

    def __init__(self, construct: str, fix: str = "") -> None:
        problem = f"{construct} cannot be shown to mean the same in Spark as in DuckDB"
        super().__init__("Spark", problem, fix or "compute it as a column of a Spark view, and read that in the model")


class SparkValue(NamedTuple):
    """A Spark expression with its DuckDB type.

    Attributes:
        items: The elements of a list, which has no other representation.
        constant: The DuckDB expression of a value that reads no row.
        is_positive: Whether a DOUBLE is known to be positive, and so needs no guard in a logarithm or a division.
    """

    expression: SqlExpr
    sql_type: str
    items: tuple[SparkValue, ...] | None = None
    constant: SqlExpr | None = None
    is_positive: bool = False


def to_spark_type(sql_type: str) -> str:
    if sql_type in SPARK_TYPES:
        return SPARK_TYPES[sql_type]
    if get_decimal_scale(sql_type) is None:
        raise UnsupportedOnSparkError(f"a value of type {sql_type}")
    # Spark raises an error on overflow, so a narrower integer type cannot give a wrong result.
    return "BIGINT" if is_integer(sql_type) else sql_type


def build_cast(expression: SqlExpr, sql_type: str) -> SparkValue:
    """Apply Spark's own CAST to `expression`. Use `convert_value` where that could differ from DuckDB's."""
    return SparkValue(build.cast(expression, to_spark_type(sql_type)), sql_type)


def build_string_literal(content: str) -> SqlExpr:
    """Build a string constant, hex-encoded if needed: Spark expands ${…} inside quotes, and lacks some of sqlglot's
    escapes.
    """
    if content.isprintable() and "${" not in content:
        return build.literal(content)
    return build.cast(call("unhex", build.literal(content.encode().hex())), "STRING")


def build_double_literal(value: float) -> SqlExpr:
    return build.literal(value) if math.isfinite(value) else build.cast(build.literal(str(value)), "DOUBLE")


def parse_constant(content: str | None, sql_type: str) -> SparkValue:
    """Return the value of type `sql_type` that DuckDB prints as `content`. None is NULL."""
    if content is None:
        return (
            SparkValue(exp.Null(), NULL_TYPE) if sql_type.strip('"') == NULL_TYPE else build_cast(exp.Null(), sql_type)
        )
    if sql_type == "VARCHAR":
        return SparkValue(build_string_literal(content), sql_type)
    if sql_type == "BOOLEAN":
        return SparkValue(build.literal(content == "true"), sql_type)
    if sql_type == "DOUBLE":
        return SparkValue(build_double_literal(float(content)), sql_type)
    if is_integer(sql_type) and abs(int(content)) < 2**31:
        return SparkValue(build.literal(int(content)), "INTEGER")
    return build_cast(build_string_literal(content), sql_type)


def get_digit_counts(value: SparkValue) -> tuple[int, int]:
    """Return the maximum number of digits of an exact numeric `value` before and after the decimal point."""
    if value.sql_type.startswith("DECIMAL"):
        precision, scale = map(int, value.sql_type[8:-1].split(","))
        return precision - scale, scale
    return len(value.expression.name) if isinstance(value.expression, exp.Literal) else _INTEGER_PRECISIONS.get(
        value.sql_type, 19
    ), 0


def format_decimal_type(integer_digits: int, scale: int) -> str:
    if integer_digits + scale > MAX_PRECISION:
        raise UnsupportedOnSparkError(
            f"a decimal of over {MAX_PRECISION} digits", "cast one of its operands, as in x::DOUBLE"
        )
    return f"DECIMAL({max(integer_digits + scale, 1)},{scale})"


def find_common_type(values: Sequence[SparkValue]) -> str:
    """Return the type to which DuckDB casts all `values`. A string literal takes the type of the other values."""
    typed_values = [value for value in values if value.sql_type != NULL_TYPE]
    typed_values = [
        value for value in typed_values if not (value.constant and value.constant.unnest().is_string)
    ] or typed_values
    types = {value.sql_type for value in typed_values}
    if OPAQUE_TYPE in types:
        raise UnsupportedOnSparkError("an array, a map, a struct or a binary column")
    if len(types) < 2:
        return next(iter(types), NULL_TYPE)
    if all(is_numeric(sql_type) or sql_type == "BOOLEAN" for sql_type in types):
        if float_types := [sql_type for sql_type in ("DOUBLE", "FLOAT") if sql_type in types]:
            return float_types[0]
        if all(is_integer(sql_type) or sql_type == "BOOLEAN" for sql_type in types):
            return "BIGINT"
        return format_decimal_type(*map(max, zip(*map(get_digit_counts, typed_values), strict=True)))
    if types == {"DATE", "TIMESTAMP"}:
        return "TIMESTAMP"
    raise UnsupportedOnSparkError(f"mixing {' with '.join(sorted(types))}", "cast them to the same type")


def _build_guarded_cast(
    is_safe: SqlExpr, value: SparkValue, target_type: str, extra_branches: Sequence[tuple[SqlExpr, SqlExpr]] = ()
) -> SparkValue:
    """Cast `value` where `is_safe`. Any other non-NULL value raises an error, unless one of `extra_branches` matches
    it.
    """
    conversion_error = call(
        "raise_error",
        build_string_literal(
            f"{CONVERSION_ERROR_DELIMITER}casting some {value.sql_type} values to "
            f"{target_type}{CONVERSION_ERROR_DELIMITER}"
        ),
    )
    branches = [
        (is_safe, build_cast(value.expression, target_type).expression),
        (build.is_null(value.expression), exp.Null()),
        *extra_branches,
    ]
    return SparkValue(build.case(branches, conversion_error), target_type)


def _build_string_cast(value: SparkValue, target_type: str, is_try_cast: bool) -> SparkValue:
    """Cast a string, in the cases on which Spark and DuckDB agree: canonical literals, and text that is clearly not a
    number.
    """
    patterns = {"BOOLEAN": "true|false", "DOUBLE": _DECIMAL_PATTERN + "([eE][-+]?[0-9]{1,2})?"}
    pattern = patterns.get(target_type, _INTEGER_PATTERN if is_integer(target_type) else _DECIMAL_PATTERN)
    is_non_numeric = build.not_(call("regexp_like", value.expression, build_string_literal("(?i)[0-9]|inf|nan")))
    non_numeric_branches: list[tuple[SqlExpr, SqlExpr]] = (
        [(is_non_numeric, exp.Null())] if is_try_cast and target_type != "BOOLEAN" else []
    )
    return _build_guarded_cast(
        call("regexp_like", value.expression, build_string_literal(rf"\A({pattern})\z")),
        value,
        target_type,
        non_numeric_branches,
    )


def convert_value(value: SparkValue, target_type: str, is_try_cast: bool = False) -> SparkValue:
    """Translate DuckDB's CAST, or TRY_CAST, of `value` to `target_type`.

    DuckDB rounds where Spark truncates, and parses and formats numbers differently.
    """
    source_type, expression = value.sql_type, value.expression
    if value.items is not None:
        raise UnsupportedOnSparkError("a list")
    if source_type == target_type:
        return value
    source_scale, target_scale = get_decimal_scale(source_type), get_decimal_scale(target_type)
    if isinstance(expression, exp.Literal) and expression.is_number and target_type == "DOUBLE":
        return SparkValue(build_double_literal(float(expression.name)), target_type)
    is_number = is_numeric(source_type) or source_type == "BOOLEAN"
    if source_type == "VARCHAR" and (target_scale is not None or target_type in ("DOUBLE", "BOOLEAN")):
        return _build_string_cast(value, target_type, is_try_cast)
    has_same_range = target_scale is not None and (target_type in SPARK_TYPES or not is_integer(target_type))
    if is_try_cast and has_same_range and (source_scale == 0 or source_type == "BOOLEAN"):
        # Without `safe`, sqlglot writes a plain CAST.
        return SparkValue(
            exp.TryCast(this=expression, to=exp.Var(this=to_spark_type(target_type)), safe=True), target_type
        )
    if is_try_cast and target_type not in ("DOUBLE", "VARCHAR", "BOOLEAN"):
        raise UnsupportedOnSparkError(f"TRY_CAST of {source_type} to {target_type}")
    if (source_type, target_type) == ("DOUBLE", "VARCHAR"):
        is_small = build.binary(exp.LT, call("abs", expression), build_double_literal(1e7))
        return _build_guarded_cast(
            build.all_of([is_small, build.equal(expression, call("rint", expression))]), value, target_type
        )
    if source_type == "DOUBLE" and target_scale is not None:
        if is_integer(target_type):
            return build_cast(call("rint", expression), target_type)
        scaled_integer = call("round", build.binary(exp.Mul, expression, build_double_literal(10.0**target_scale)))
        unit = build.cast(build.literal(f"1e-{target_scale}"), format_decimal_type(1, target_scale))
        return build_cast(
            build.binary(
                exp.Mul,
                build_cast(
                    scaled_integer, format_decimal_type(sum(get_digit_counts(SparkValue(expression, target_type))), 0)
                ).expression,
                unit,
            ),
            target_type,
        )
    if source_scale and is_integer(target_type):
        return build_cast(call("round", expression), target_type)
    if (
        source_type == NULL_TYPE
        or (is_number and target_type in ("DOUBLE", "FLOAT", "BOOLEAN"))
        or (
            (source_scale is not None or source_type == "BOOLEAN")
            and (target_scale is not None or target_type == "VARCHAR")
        )
        or (source_type, target_type) in (("DATE", "VARCHAR"), ("DATE", "TIMESTAMP"), ("TIMESTAMP", "DATE"))
    ):
        return build_cast(expression, target_type)
    fix = "cast it in a Spark view, and read that in the model"
    raise UnsupportedOnSparkError(f"casting {source_type} to {target_type}", fix)


def get_expressions(values: Iterable[SparkValue]) -> list[SqlExpr]:
    return [value.expression for value in values]
