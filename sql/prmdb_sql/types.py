"""Classification and construction of DuckDB type names."""

import re
from collections.abc import Iterable
from decimal import Decimal

from prmdb_sql import build

_INTEGER_TYPES = frozenset(
    sign + name for name in ("TINYINT", "SMALLINT", "INTEGER", "BIGINT", "HUGEINT") for sign in ("", "U")
)
_MAX_DECIMAL_SCALE = 9


class CopiedType(str):
    """DuckDB's type name for a column copied from PostgreSQL, where its type is `original_type`."""

    original_type: str

    @classmethod
    def from_types(cls, duckdb_type: str, original_type: str) -> CopiedType:
        sql_type = cls(duckdb_type)
        sql_type.original_type = original_type
        return sql_type


def is_integer(sql_type: str) -> bool:
    return sql_type in _INTEGER_TYPES


def is_numeric(sql_type: str) -> bool:
    return sql_type in ("FLOAT", "DOUBLE") or get_decimal_scale(sql_type) is not None


def get_decimal_scale(sql_type: str) -> int | None:
    """Return the number of digits after the decimal point: 0 for an integer type, and None unless the type is exact."""
    if sql_type.startswith("DECIMAL") and not is_nested(sql_type):
        return int(sql_type.rstrip(")").split(",")[1])
    return 0 if is_integer(sql_type) else None


def is_datetime(sql_type: str) -> bool:
    return sql_type.startswith(("DATE", "TIMESTAMP")) and not is_nested(sql_type)


def is_enum(sql_type: str) -> bool:
    return sql_type.startswith("ENUM") and not is_nested(sql_type)


def format_enum_type(labels: Iterable[str]) -> str:
    return f"ENUM({', '.join(build.render(build.literal(label)) for label in labels)})"


def parse_enum_labels(sql_type: str) -> tuple[str, ...]:
    return tuple(label.replace("''", "'") for label in re.findall(r"'((?:[^']|'')*)'", sql_type))


def are_compatible(first: str, second: str) -> bool:
    """Return whether two types are equal or both numeric."""
    return first == second or (is_numeric(first) and is_numeric(second))


def is_nested(sql_type: str) -> bool:
    return sql_type.endswith("]") or sql_type.startswith(("STRUCT", "MAP", "UNION", "TUPLE"))


def infer_value_type(values: Iterable[object]) -> str:
    """Return the SQL type of the literal `values`. Short decimals are DECIMAL, so that 0.1 + 0.2 equals 0.3."""
    non_null_values = [value for value in values if value is not None]
    if non_null_values and all(isinstance(value, bool) for value in non_null_values):
        return "BOOLEAN"
    if any(isinstance(value, bool) or not isinstance(value, int | Decimal) for value in non_null_values):
        return "VARCHAR"
    if all(isinstance(value, int) for value in non_null_values):
        return "BIGINT" if all(abs(value) < 2**63 for value in non_null_values if isinstance(value, int)) else "HUGEINT"
    numbers = [Decimal(value) for value in non_null_values if isinstance(value, int | Decimal)]
    scale = max(0, *(-int(number.as_tuple().exponent) for number in numbers))
    integer_digits = max(1, *(number.adjusted() + 1 for number in numbers))
    return (
        f"DECIMAL({integer_digits + scale},{scale})"
        if scale <= _MAX_DECIMAL_SCALE and integer_digits + scale <= 18
        else "DOUBLE"
    )
