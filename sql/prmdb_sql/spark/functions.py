"""Spark translations of DuckDB's operators and functions, which give DuckDB's results in edge cases too."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.build import SqlExpr, binary, call
from prmdb_sql.spark.values import (
    NULL_TYPE,
    SparkValue,
    UnsupportedOnSparkError,
    build_cast,
    build_double_literal,
    build_string_literal,
    convert_value,
    format_decimal_type,
    get_digit_counts,
    get_expressions,
)
from prmdb_sql.types import get_decimal_scale, is_integer, is_numeric

# Casts the values to their common type.
TypeUnifier = Callable[[Sequence[SparkValue]], list[SparkValue]]

# The only type of list that a column holds. Any other exists only as a literal.
STORED_LIST_TYPE = "DOUBLE[]"
_ZERO, _ONE = build.literal(0), build.literal(1)
# Dekker's exact product, from each factor split into two halves.
_DEKKER_SPLITTER = 2.0**27 + 1
_PRODUCT_ERROR = "($high * $big - $scaled) + $high * $small + ($x - $high) * $big + ($x - $high) * $small"
_FLOAT_FIX = "cast the FLOAT column, as in x::DOUBLE"
# Java's regular expressions and DuckDB's agree on a repeated class of such characters.
_PORTABLE_PATTERN = re.compile(r"\[(?:\\p\{[LN]\}|[A-Za-z0-9_.])+-?\][+*]")


def _cast_to_doubles(*values: SparkValue) -> list[SqlExpr]:
    return get_expressions(convert_value(operand, "DOUBLE") for operand in values)


def _cast_to_strings(*values: SparkValue) -> list[SqlExpr]:
    return get_expressions(convert_value(operand, "VARCHAR") for operand in values)


def _require_literal(value: SparkValue, description: str) -> str:
    """Return the text of `value`, which must be a literal. `description` names it in the error."""
    if not isinstance(literal := value.expression.unnest(), exp.Literal):
        raise UnsupportedOnSparkError(f"{description} that is not a literal")
    return literal.name


def _is_provably_positive(expression: SqlExpr) -> bool:
    if isinstance(expression, exp.Anonymous) and expression.name == "greatest":
        return any(map(_is_provably_positive, expression.expressions))
    return isinstance(expression, exp.Literal) and expression.is_number and float(expression.name) > 0


def _translate_arithmetic(
    operator: type[SqlExpr], unify: TypeUnifier, left: SparkValue, right: SparkValue
) -> SparkValue:
    if operator is exp.Sub and left.sql_type == right.sql_type == "DATE":
        return build_cast(call("datediff", left.expression, right.expression), "BIGINT")
    first, second = unify([left, right])
    if first.sql_type == "FLOAT":
        raise UnsupportedOnSparkError("arithmetic on a FLOAT", _FLOAT_FIX)
    if is_integer(first.sql_type) or first.sql_type == NULL_TYPE:
        operands = get_expressions(convert_value(operand, "BIGINT") for operand in (first, second))
        return SparkValue(binary(operator, *operands), "BIGINT")
    if first.sql_type == "DOUBLE" and operator is exp.Div:
        # Spark raises an error on a zero, where IEEE has an infinity or NaN.
        numerator, denominator = first.expression, second.expression
        zero_division_result = binary(exp.Mul, numerator, call("pow", denominator, build_double_literal(-1.0)))
        is_safe = right.is_positive or _is_provably_positive(denominator)
        quotient = (
            binary(operator, numerator, denominator)
            if is_safe
            else call("coalesce", call("try_divide", numerator, denominator), zero_division_result)
        )
        return SparkValue(quotient, "DOUBLE")
    if operator not in (exp.Add, exp.Sub, exp.Mul) or not is_numeric(first.sql_type):
        raise UnsupportedOnSparkError(f"the operator {operator.key} on {first.sql_type}")
    if first.sql_type == "DOUBLE":
        return SparkValue(binary(operator, first.expression, second.expression), "DOUBLE")
    # Spark's decimals are exact for as long as the type of the result fits.
    exact_operands = [
        operand if get_decimal_scale(operand.sql_type) is not None else first for operand in (left, right)
    ]
    if NULL_TYPE in (left.sql_type, right.sql_type):
        return build_cast(exp.Null(), first.sql_type)
    integer_digit_counts, scales = zip(*map(get_digit_counts, exact_operands), strict=True)
    result_type = (
        format_decimal_type(sum(integer_digit_counts) + 1, sum(scales))
        if operator is exp.Mul
        else format_decimal_type(max(integer_digit_counts) + 1, max(scales))
    )
    return SparkValue(
        binary(
            operator,
            *get_expressions(
                convert_value(operand, format_decimal_type(*get_digit_counts(operand))) for operand in exact_operands
            ),
        ),
        result_type,
    )


def _translate_division(unify: TypeUnifier, left: SparkValue, right: SparkValue) -> SparkValue:
    if "FLOAT" in (left.sql_type, right.sql_type) and "DOUBLE" not in (left.sql_type, right.sql_type):
        raise UnsupportedOnSparkError("arithmetic on a FLOAT", _FLOAT_FIX)
    return _translate_arithmetic(exp.Div, unify, convert_value(left, "DOUBLE"), convert_value(right, "DOUBLE"))


def _translate_double_function(name: str, *values: SparkValue) -> SparkValue:
    return SparkValue(call(name, *_cast_to_doubles(*values)), "DOUBLE")


def _translate_logarithm(name: str, value: SparkValue) -> SparkValue:
    """Return -inf at 0 and NaN below it. Spark's logarithm is NULL there, which a sum would skip."""
    (x,) = _cast_to_doubles(value)
    edge_cases = [
        (build.equal(x, _ZERO), build_double_literal(-math.inf)),
        (binary(exp.LT, x, _ZERO), build_double_literal(math.nan)),
    ]
    return SparkValue(build.case([] if value.is_positive else edge_cases, call(name, x)), "DOUBLE")


def _translate_sign_operation(build_expression: Callable[[SqlExpr], SqlExpr], value: SparkValue) -> SparkValue:
    if not is_numeric(value.sql_type):
        raise UnsupportedOnSparkError(f"the sign of a {value.sql_type}")
    value = convert_value(value, "BIGINT") if is_integer(value.sql_type) else value
    return SparkValue(build_expression(value.expression), value.sql_type)


def _translate_round(value: SparkValue, digits_argument: SparkValue | None = None) -> SparkValue:
    digit_count = int(_require_literal(digits_argument, "a number of places")) if digits_argument else 0
    if not 0 <= digit_count <= 22 or value.sql_type == "FLOAT":
        raise UnsupportedOnSparkError(f"round() of a {value.sql_type} to {digit_count} places")
    if (scale := get_decimal_scale(value.sql_type)) is not None:
        return (
            convert_value(value, format_decimal_type(get_digit_counts(value)[0] + 1, digit_count))
            if digit_count < scale
            else value
        )
    (x,), multiplier = _cast_to_doubles(value), build_double_literal(10.0**digit_count)
    if not digit_count:
        return SparkValue(call("round", x), "DOUBLE")
    # Spark rounds the decimal representation, and DuckDB the exact value. Dekker's product gives the rounding error.
    scaled, split_product = binary(exp.Mul, x, multiplier), binary(exp.Mul, x, build_double_literal(_DEKKER_SPLITTER))
    high = binary(exp.Sub, split_product, binary(exp.Sub, split_product, x))
    multiplier_high = 10.0**digit_count * _DEKKER_SPLITTER - (10.0**digit_count * _DEKKER_SPLITTER - 10.0**digit_count)
    product_error = build.template(
        _PRODUCT_ERROR,
        x=x,
        high=high,
        big=build_double_literal(multiplier_high),
        small=build_double_literal(10.0**digit_count - multiplier_high),
        scaled=scaled,
    )
    nearest = call("round", scaled)
    is_half = build.equal(call("abs", binary(exp.Sub, nearest, scaled)), build_double_literal(0.5))
    is_below_half = build.all_of([is_half, binary(exp.LT, binary(exp.Mul, product_error, x), _ZERO)])
    rounded = build.case([(is_below_half, binary(exp.Sub, nearest, call("signum", x)))], nearest)
    has_fraction = binary(exp.LT, call("abs", scaled), build_double_literal(2.0**52))
    return SparkValue(build.case([(has_fraction, binary(exp.Div, rounded, multiplier))], x), "DOUBLE")


def _translate_power(base: SparkValue, exponent: SparkValue) -> SparkValue:
    """Follow C, where 1 to the power of an infinity or NaN is 1, as is -1 to an infinite power. Java returns NaN."""
    x, y = _cast_to_doubles(base, exponent)
    if y.is_number:
        return SparkValue(call("pow", x, y), "DOUBLE")
    is_one = build.all_of([build.equal(x, _ONE), build.not_(build.is_null(y))])
    is_minus_one_to_infinity = build.all_of(
        [build.equal(x, build_double_literal(-1.0)), _translate_magnitude_equals(math.inf, exponent).expression]
    )
    return SparkValue(
        build.case([(build.any_of([is_one, is_minus_one_to_infinity]), build_double_literal(1.0))], call("pow", x, y)),
        "DOUBLE",
    )


def _translate_floor_or_ceil(name: str, value: SparkValue) -> SparkValue:
    if is_integer(value.sql_type):
        return convert_value(value, "DOUBLE")
    if value.sql_type.startswith("DECIMAL"):
        return build_cast(call(name, value.expression), format_decimal_type(get_digit_counts(value)[0] + 1, 0))
    if value.sql_type != "DOUBLE":
        raise UnsupportedOnSparkError(f"{name}() of a {value.sql_type}")
    # Spark's result is a BIGINT, which large numbers do not fit.
    is_small = binary(exp.LT, call("abs", value.expression), build_double_literal(2.0**52))
    return SparkValue(
        build.case([(is_small, build.cast(call(name, value.expression), "DOUBLE"))], value.expression), "DOUBLE"
    )


def _translate_isfinite(value: SparkValue) -> SparkValue:
    return SparkValue(binary(exp.LT, call("abs", *_cast_to_doubles(value)), build_double_literal(math.inf)), "BOOLEAN")


def _translate_magnitude_equals(magnitude: float, value: SparkValue) -> SparkValue:
    return SparkValue(build.equal(call("abs", *_cast_to_doubles(value)), build_double_literal(magnitude)), "BOOLEAN")


def _translate_string_function(name: str, result_type: str, *values: SparkValue) -> SparkValue:
    return SparkValue(call(name, *_cast_to_strings(*values)), result_type)


def _translate_lower(value: SparkValue) -> SparkValue:
    """Map İ and Σ first, because Java applies special casing rules to them and DuckDB maps each character to one."""
    mapped_text = call(
        "translate", *_cast_to_strings(value), build_string_literal("\u0130\u03a3"), build_string_literal("i\u03c3")
    )
    return SparkValue(call("lower", mapped_text), "VARCHAR")


def _translate_trim(value: SparkValue) -> SparkValue:
    """Trim every Unicode space separator, as DuckDB does. Spark's `trim` removes only U+0020."""
    return SparkValue(
        call(
            "regexp_replace",
            *_cast_to_strings(value),
            build_string_literal(r"\A\p{Zs}+|\p{Zs}+\z"),
            build_string_literal(""),
        ),
        "VARCHAR",
    )


def _translate_split_part(value: SparkValue, separator: SparkValue, position: SparkValue) -> SparkValue:
    if not _require_literal(separator, "a separator") or int(_require_literal(position, "a position")) < 1:
        raise UnsupportedOnSparkError("split_part() by an empty separator, or at a position below 1,")
    return SparkValue(call("split_part", *_cast_to_strings(value, separator), position.expression), "VARCHAR")


def translate_split_length(value: SparkValue, separator: SparkValue) -> SparkValue:
    """Translate `length(string_split(value, separator))` by counting the separators."""
    if len(_require_literal(separator, "a separator")) != 1:
        raise UnsupportedOnSparkError("string_split() by anything but one character")
    string, delimiter = _cast_to_strings(value, separator)
    delimiter_count = binary(exp.Sub, call("length", string), call("length", call("replace", string, delimiter)))
    return SparkValue(binary(exp.Add, delimiter_count, _ONE), "INTEGER")


def _translate_like(value: SparkValue, pattern: SparkValue) -> SparkValue:
    if "\\" in _require_literal(pattern, "a LIKE pattern"):
        raise UnsupportedOnSparkError("a backslash in a LIKE pattern")
    return SparkValue(binary(exp.Like, *_cast_to_strings(value, pattern)), "BOOLEAN")


def _translate_full_match(value: SparkValue, pattern: SparkValue) -> SparkValue:
    if not _PORTABLE_PATTERN.fullmatch(pattern_text := _require_literal(pattern, "a pattern")):
        raise UnsupportedOnSparkError("a regular expression")
    return SparkValue(
        call("regexp_like", *_cast_to_strings(value), build_string_literal(rf"\A{pattern_text}\z")), "BOOLEAN"
    )


def _translate_date_part(name: str, value: SparkValue) -> SparkValue:
    if value.sql_type not in ("DATE", "TIMESTAMP"):
        raise UnsupportedOnSparkError(f"{name}() of a {value.sql_type}")
    return build_cast(call(name, value.expression), "BIGINT")


def store_list(value: SparkValue) -> SparkValue:
    """Return a list of doubles as an array, which a column can hold, and any other scalar `value` as it is."""
    if value.items and value.sql_type == STORED_LIST_TYPE:
        return SparkValue(call("array", *get_expressions(value.items)), STORED_LIST_TYPE)
    return convert_value(value, value.sql_type)


def _require_list_items(value: SparkValue) -> tuple[SparkValue, ...]:
    if not value.items:
        raise UnsupportedOnSparkError("a list that is empty, or not a list literal")
    return value.items


def _translate_list_extract(values: SparkValue, position: SparkValue) -> SparkValue:
    if values.items is None and values.sql_type == STORED_LIST_TYPE:
        index = call("nullif", convert_value(position, "INTEGER").expression, _ZERO)
        return SparkValue(call("try_element_at", values.expression, index), "DOUBLE")
    items = _require_list_items(values)
    if (
        position.expression.is_int
        and isinstance(position.expression, exp.Literal)
        and 0 < int(position.expression.name) <= len(items)
    ):
        return items[int(position.expression.name) - 1]._replace(constant=None)
    index = call("nullif", convert_value(position, "INTEGER").expression, _ZERO)
    return SparkValue(call("try_element_at", call("array", *get_expressions(items)), index), items[0].sql_type)


def _translate_list_position(unify: TypeUnifier, values: SparkValue, element: SparkValue) -> SparkValue:
    """Translate `list_position`, which in DuckDB also matches a NULL element."""
    x, *items = get_expressions(unify([element, *_require_list_items(values)]))
    null_position = call("array_position", call("array", *map(build.is_null, items)), build.literal(True))
    position = build.case([(build.is_null(x), null_position)], call("array_position", call("array", *items), x))
    return SparkValue(call("nullif", position, _ZERO), "BIGINT")


def _translate_selection(name: str, unify: TypeUnifier, *values: SparkValue) -> SparkValue:
    """Translate `coalesce`, `greatest` or `least`, which return one of their arguments in the common type."""
    unified_values = unify(values)
    return SparkValue(
        call(name, *get_expressions(unified_values)) if unified_values[1:] else unified_values[0].expression,
        unified_values[0].sql_type,
    )


def _translate_nullif(unify: TypeUnifier, value: SparkValue, other: SparkValue) -> SparkValue:
    return SparkValue(
        build.case([(build.equal(*get_expressions(unify([value, other]))), exp.Null())], value.expression),
        value.sql_type,
    )


def _translate_min_or_max(name: str, value: SparkValue) -> SparkValue:
    return SparkValue(call(name, value.expression), value.sql_type)


def _translate_sum(value: SparkValue) -> SparkValue:
    if value.sql_type.startswith("DECIMAL"):
        integer_digits, scale = get_digit_counts(value)
        return SparkValue(
            call("sum", value.expression), format_decimal_type(min(integer_digits + 10, 38 - scale), scale)
        )
    result_type = "DOUBLE" if value.sql_type in ("FLOAT", "DOUBLE") else "BIGINT"
    return SparkValue(call("sum", convert_value(value, result_type).expression), result_type)


def _translate_median(value: SparkValue) -> SparkValue:
    if value.sql_type != "DOUBLE":
        raise UnsupportedOnSparkError(f"median() of a {value.sql_type}")
    return _translate_double_function("median", value)


def _translate_boolean_aggregate(name: str, value: SparkValue) -> SparkValue:
    return SparkValue(call(name, convert_value(value, "BOOLEAN").expression), "BOOLEAN")


def round_to_fifteen_digits(value: SparkValue) -> SparkValue:
    """Round a finite `value` to 15 significant digits, as DuckDB's `printf('%.15g', value)::DOUBLE` does."""
    (x,) = _cast_to_doubles(value)
    rounded = build.cast(call("format_string", build_string_literal("%.14e"), x), "DOUBLE")
    return SparkValue(build.case([(_translate_isfinite(value).expression, rounded)], x), "DOUBLE")


# Translators that take the translated arguments.
FUNCTIONS: dict[str, Callable[..., SparkValue]] = {
    **{name: partial(_translate_double_function, name) for name in ("exp", "sqrt", "tanh", "atan", "avg")},
    **{name: partial(_translate_logarithm, name) for name in ("ln", "log2", "log10")},
    **{name: partial(_translate_floor_or_ceil, name) for name in ("floor", "ceil", "ceiling")},
    **{name: partial(_translate_date_part, name) for name in ("year", "month", "day")},
    **{name: partial(_translate_min_or_max, name) for name in ("min", "max")},
    **{name: partial(_translate_boolean_aggregate, name) for name in ("bool_or", "bool_and")},
    "abs": partial(_translate_sign_operation, partial(call, "abs")),
    "neg": partial(_translate_sign_operation, lambda expression: exp.Neg(this=build.parenthesize(expression))),
    "pow": _translate_power,
    "power": _translate_power,
    "round": _translate_round,
    "isfinite": _translate_isfinite,
    "isinf": partial(_translate_magnitude_equals, math.inf),
    "isnan": partial(_translate_magnitude_equals, math.nan),
    "||": partial(_translate_string_function, "concat", "VARCHAR"),
    "concat": partial(
        _translate_string_function, "concat_ws", "VARCHAR", SparkValue(build_string_literal(""), "VARCHAR")
    ),
    "concat_ws": partial(_translate_string_function, "concat_ws", "VARCHAR"),
    "replace": partial(_translate_string_function, "replace", "VARCHAR"),
    "length": partial(_translate_string_function, "length", "INTEGER"),
    "contains": partial(_translate_string_function, "contains", "BOOLEAN"),
    "starts_with": partial(_translate_string_function, "startswith", "BOOLEAN"),
    "ends_with": partial(_translate_string_function, "endswith", "BOOLEAN"),
    "lower": _translate_lower,
    "trim": _translate_trim,
    "split_part": _translate_split_part,
    "like": _translate_like,
    "regexp_full_match": _translate_full_match,
    "list_extract": _translate_list_extract,
    "list_reverse": lambda values: values._replace(items=_require_list_items(values)[::-1], constant=None),
    "list_max": lambda values: _translate_selection("greatest", list, *_require_list_items(values)),
    "error": lambda message: SparkValue(call("raise_error", *_cast_to_strings(message)), NULL_TYPE),
    "sum": _translate_sum,
    "median": _translate_median,
    "count": lambda *values: SparkValue(call("count", *(get_expressions(values) or [_ONE])), "BIGINT"),
    "count_if": lambda value: _translate_sum(convert_value(value, "BOOLEAN")),
}

# Translators that take a `TypeUnifier` before the translated arguments.
UNIFYING_FUNCTIONS: dict[str, Callable[..., SparkValue]] = {
    **{
        operator.key: partial(_translate_arithmetic, operator)
        for operator in (exp.Add, exp.Sub, exp.Mul, exp.IntDiv, exp.Mod)
    },
    **{name: partial(_translate_selection, name) for name in ("coalesce", "greatest", "least")},
    "div": _translate_division,
    "ifnull": partial(_translate_selection, "coalesce"),
    "nullif": _translate_nullif,
    "list_position": _translate_list_position,
}
