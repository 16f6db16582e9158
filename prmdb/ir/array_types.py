"""SQL values as NumPy arrays, with the part of DuckDB's typing rules under which floats hold every result exactly.

NULL is NaN, a boolean is 0 or 1, a text is a code, and a DECIMAL is its unscaled integer.
"""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

# Doubles hold integers of this many digits exactly, and so does every DECIMAL type that DuckDB derives.
_MAX_DIGITS = 15
# Beyond this width, DuckDB reduces the scale of a DECIMAL.
_MAX_DECIMAL_WIDTH = 38
_NUMBER_PATTERN = re.compile(r"-?(?P<whole>[0-9]{0,40})(?:\.(?P<fraction>[0-9]{0,40}))?(?P<exponent>[eE][-+]?[0-9]+)?")


class NotEvaluableError(Exception):
    """Only DuckDB can tell the value, the type or the error of an expression."""


class ArrayType(NamedTuple):
    """A SQL type. An exact number has at most `whole_digits` digits before the point, and `scale` digits after it."""

    name: str
    whole_digits: int = 0
    scale: int = 0

    @property
    def is_exact(self) -> bool:
        return self.name in ("INTEGER", "BIGINT", "DECIMAL")


NULL, BOOLEAN, DOUBLE, VARCHAR = map(ArrayType, ("NULL", "BOOLEAN", "DOUBLE", "VARCHAR"))
INTEGER, BIGINT = ArrayType("INTEGER", 10), ArrayType("BIGINT", 19)
# The types whose name determines them.
PLAIN_TYPES = {value_type.name: value_type for value_type in (BOOLEAN, DOUBLE, VARCHAR, INTEGER, BIGINT)}


class TypedArray(NamedTuple):
    """The floats, an array or a scalar, that encode values of `type`."""

    data: Any
    type: ArrayType


NULL_VALUE = TypedArray(np.float64("nan"), NULL)


def require_evaluable(condition: object) -> None:
    if not condition:
        raise NotEvaluableError


def make_exact_array(data: Any, value_type: ArrayType) -> TypedArray:
    """Return the unscaled integers `data` as values of `value_type`, unless DuckDB might overflow or round them."""
    limit = 2**31 if value_type == INTEGER else 10**_MAX_DIGITS
    require_evaluable(
        value_type.scale <= _MAX_DIGITS
        and value_type.whole_digits + value_type.scale <= _MAX_DECIMAL_WIDTH
        and not (abs(data) >= limit).any()
    )
    # The addition turns -0.0, which no exact type has, into 0.0.
    return TypedArray(data + 0.0, value_type)


@lru_cache(maxsize=1024)
def parse_number(text: str) -> TypedArray:
    """Return the value of the numeric literal `text`."""
    if not (match := _NUMBER_PATTERN.fullmatch(text)) or not (match["whole"] or match["fraction"]):
        raise NotEvaluableError
    if match["exponent"]:
        require_evaluable(math.isfinite(float(text)))
        return TypedArray(np.float64(text), DOUBLE)
    if match["fraction"] is None:
        return make_exact_array(np.float64(text), INTEGER)
    decimal_type = ArrayType("DECIMAL", len(match["whole"]), len(match["fraction"]))
    return make_exact_array(np.float64(text.replace(".", "")), decimal_type)


def find_common_type(values: Sequence[TypedArray]) -> ArrayType:
    """Return the type to which DuckDB converts `values` in a comparison, or as the results of a CASE."""
    types = {value.type for value in values} - {NULL}
    if len(types) < 2:
        return types.pop() if types else NULL
    require_evaluable(types.isdisjoint((BOOLEAN, VARCHAR)))
    if DOUBLE in types:
        return DOUBLE
    if types == {INTEGER, BIGINT}:
        return BIGINT
    _, whole_digits, scales = zip(*types, strict=True)
    return ArrayType("DECIMAL", max(whole_digits), max(scales))


def cast_array(value: TypedArray, target: ArrayType) -> TypedArray:
    """Convert `value` to `target`, unless that would round, parse or format it."""
    data, source = value
    if source in (target, NULL):
        return TypedArray(data, target)
    require_evaluable(VARCHAR not in (source, target))
    if target == DOUBLE:
        return TypedArray(data / 10**source.scale, target)
    require_evaluable(source != DOUBLE and source.scale <= target.scale)
    if target == BOOLEAN:
        return TypedArray(abs(np.sign(data)), target)
    return make_exact_array(data * 10 ** (target.scale - source.scale), target)


def unify_arrays(values: Sequence[TypedArray]) -> tuple[list[Any], ArrayType]:
    """Return the data of `values` after conversion to their common type, and that type."""
    common_type = find_common_type(values)
    return [cast_array(value, common_type).data for value in values], common_type
