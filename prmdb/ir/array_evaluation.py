"""Evaluates simple SQL in NumPy, with DuckDB's results and types, since a statement costs more than a small CPT.

Anything else is left to DuckDB: other functions and types, collations, implicit casts of texts or booleans, infinities,
NaN, long numbers, and every error. That includes an overflow in a branch of a CASE that is never taken.
NumPy's `exp`, `ln` and `pow` can differ from DuckDB's in the last bit, so they are evaluated only on request, and only
where no comparison or rounding reads them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from functools import reduce
from typing import Any

import numpy as np
from sqlglot import exp

from prmdb.arrays import IntArray
from prmdb.budget import check_deadline
from prmdb.ir.array_types import (
    BIGINT,
    BOOLEAN,
    DOUBLE,
    INTEGER,
    NULL,
    NULL_VALUE,
    PLAIN_TYPES,
    VARCHAR,
    ArrayType,
    NotEvaluableError,
    TypedArray,
    cast_array,
    find_common_type,
    make_exact_array,
    parse_number,
    require_evaluable,
    unify_arrays,
)
from prmdb.ir.domains import format_exact
from prmdb.ir.templates import DiscreteDomain
from prmdb.operators import OPERATORS
from prmdb_sql.build import SqlExpr
from prmdb_sql.collations import get_collation
from prmdb_sql.types import get_decimal_scale

# A domain, and indices of its values, in which -1 is NULL.
type IndexedStates = tuple[DiscreteDomain, IntArray]
type ArrayInput = IndexedStates | TypedArray | SqlExpr | None
type _Operation = Callable[..., TypedArray]

_DTYPES = {BOOLEAN: bool, INTEGER: np.int32, BIGINT: np.int64, DOUBLE: np.float64}
_CAST_TYPES = {**PLAIN_TYPES, "INT": INTEGER}
# The operands of a node, and `safe`, which only concerns a division by zero. Any other argument changes its meaning.
_NEUTRAL_ARGUMENTS = frozenset(["this", "expression", "expressions", "safe"])


def is_evaluable_type(sql_type: str) -> bool:
    """Return whether a column of `sql_type` can be an input of `evaluate_in_arrays`."""
    return sql_type in PLAIN_TYPES and not get_collation(sql_type)


def encode_numbers(column: Any, sql_type: str) -> TypedArray | None:
    """Convert a fetched `column` to an input of `evaluate_in_arrays`, or return None if floats cannot represent it."""
    value_type, data = PLAIN_TYPES[sql_type], np.ma.asarray(column, float)
    if not (abs(data.filled(0)) < (1e300 if value_type == DOUBLE else 1e15)).all():
        return None
    return TypedArray(data.filled(np.nan), value_type)


def evaluate_in_arrays(
    expressions: Mapping[str, SqlExpr],
    get_input: Callable[[Any], ArrayInput],
    shape: Sequence[int],
    allow_rounding: bool = False,
) -> tuple[dict[str, Any], dict[str, str]] | None:
    """Return the masked arrays and the SQL types of `expressions`, or None if DuckDB has to evaluate them.

    Args:
        get_input: Returns the values of a symbol, or an expression that replaces it, or None if it is not available.
        shape: The shape of each result, to which the inputs broadcast.
        allow_rounding: Whether the results may differ from DuckDB's by rounding errors, as probabilities may.
    """
    evaluator = ArrayEvaluator(get_input)
    try:
        values = evaluator.evaluate_expressions(expressions, allow_rounding)
        arrays = {name: evaluator.decode_array(value, shape) for name, value in values.items()}
    except NotEvaluableError:
        return None
    return arrays, {name: value.type.name for name, value in values.items()}


class ArrayEvaluator:
    """Evaluates expressions over the same inputs. Each distinct text gets a code."""

    def __init__(self, get_input: Callable[[Any], ArrayInput]) -> None:
        self._get_input = get_input
        self._inputs: dict[Any, TypedArray] = {}
        self._text_codes: dict[str, int] = {}

    def evaluate_expressions(self, expressions: Mapping[str, SqlExpr], allow_rounding: bool) -> dict[str, TypedArray]:
        """Return the encoded values of `expressions`, or raise `NotEvaluableError`. The inputs are loaded anew."""
        check_deadline("evaluating the model's rules")
        try:
            with np.errstate(all="raise", under="ignore"):
                return {name: self.evaluate_node(node, allow_rounding) for name, node in expressions.items()}
        except (FloatingPointError, RecursionError) as error:
            raise NotEvaluableError from error
        finally:
            self._inputs.clear()

    def decode_array(self, value: TypedArray, shape: Sequence[int]) -> Any:
        """Return `value` as DuckDB's driver would. The width of a DECIMAL is only bounded, so that is no result."""
        require_evaluable(value.type.name in PLAIN_TYPES)
        data = np.full(shape, value.data)
        data[is_null := np.isnan(data)] = 0
        if value.type == VARCHAR:
            return np.ma.MaskedArray(np.array([*self._text_codes, ""], object)[data.astype(int)], is_null)
        return np.ma.MaskedArray(data.astype(_DTYPES[value.type], copy=False), is_null)

    def evaluate_node(self, node: SqlExpr, allow_rounding: bool = False) -> TypedArray:
        node_type, arguments = type(node), node.args
        if node_type is exp.Literal:
            text = arguments["this"]
            return TypedArray(self._encode_text(text), VARCHAR) if arguments["is_string"] else parse_number(text)
        if node_type is exp.Placeholder:
            if (symbol := arguments["this"]) not in self._inputs:
                self._inputs[symbol] = self._load_input(symbol)
            return self._inputs[symbol]
        if node_type is exp.Paren:
            return self.evaluate_node(arguments["this"], allow_rounding)
        if node_type is exp.Cast:
            return cast_array(self.evaluate_node(arguments["this"], allow_rounding), _get_cast_type(arguments["to"]))
        if node_type is exp.TryCast:
            return self._evaluate_key_literal(node)
        if node_type is exp.Case:
            return self._evaluate_case(node, allow_rounding)
        if node_type is exp.Null:
            return NULL_VALUE
        if node_type is exp.Boolean:
            return TypedArray(np.float64(bool(arguments["this"])), BOOLEAN)
        operation, operands = _resolve_operation(node)
        require_evaluable(allow_rounding or operation not in _ROUNDING_OPERATIONS)
        allow_rounding = allow_rounding and operation in _CONTINUOUS_OPERATIONS
        return operation(*[self.evaluate_node(operand, allow_rounding) for operand in operands])

    def _evaluate_key_literal(self, node: SqlExpr) -> TypedArray:
        """Evaluate a TRY_CAST of a literal, as in `Student[7]`, if it is to text or converts digits to an integer."""
        operand, target = node.this, _get_cast_type(node.args["to"])
        require_evaluable(type(operand) is exp.Literal and operand.is_string)
        if target == VARCHAR:
            return self.evaluate_node(operand)
        require_evaluable(target in (INTEGER, BIGINT) and operand.name.isascii() and operand.name.isdigit())
        return make_exact_array(np.float64(operand.name), target)

    def _encode_text(self, text: str) -> Any:
        return np.float64(self._text_codes.setdefault(text, len(self._text_codes)))

    def _load_input(self, symbol: Any) -> TypedArray:
        if (source := self._get_input(symbol)) is None:
            raise NotEvaluableError
        if isinstance(source, exp.Expr):
            return self.evaluate_node(source)
        if isinstance(source, TypedArray):
            return source
        (states, sql_type), indices = source
        if sql_type.startswith("DECIMAL") and (scale := get_decimal_scale(sql_type)) is not None:
            value_type = ArrayType("DECIMAL", int(sql_type.removeprefix("DECIMAL(").split(",")[0]) - scale, scale)
        else:
            require_evaluable(is_evaluable_type(sql_type))
            value_type = PLAIN_TYPES[sql_type]
        data = np.array([self._encode_state(state, value_type) for state in (*states, None)], float)
        return TypedArray(
            (make_exact_array(data, value_type).data if value_type.is_exact else data)[indices], value_type
        )

    def _encode_state(self, state: Any, value_type: ArrayType) -> float:
        if state is None:
            return math.nan
        if value_type == VARCHAR:
            return self._encode_text(format_exact(state))
        require_evaluable(
            isinstance(state, int | float | Decimal) and isinstance(state, bool) == (value_type == BOOLEAN)
        )
        if value_type.scale:
            state = Decimal(format_exact(state)).scaleb(value_type.scale)
        require_evaluable(abs(state) < 1e300 and (value_type == DOUBLE or state == int(state)))
        return float(state)

    def _evaluate_case(self, node: SqlExpr, allow_rounding: bool) -> TypedArray:
        operand = node.this and self.evaluate_node(node.this)
        conditions, results = [], []
        for branch in node.args["ifs"]:
            test = self.evaluate_node(branch.this)
            conditions.append(_get_truth_values(_test_equal(operand, test) if operand else test) == 1)
            results.append(branch.args["true"])
        results.append(node.args.get("default") or exp.Null())
        is_error = list(map(_is_error_call, results))
        if any(is_error):
            require_evaluable(not np.any(_select_first(conditions, is_error)))
        values = [
            NULL_VALUE if raises else self.evaluate_node(result, allow_rounding)
            for result, raises in zip(results, is_error, strict=True)
        ]
        choices, result_type = unify_arrays(values)
        return TypedArray(_select_first(conditions, choices), result_type)


def _select_first(conditions: Sequence[Any], choices: Sequence[Any]) -> Any:
    """Return the choice of the first true condition. The last of `choices` has no condition, and is the default."""
    selected = choices[-1]
    for condition, choice in zip(conditions[::-1], choices[-2::-1], strict=True):
        selected = np.where(condition, choice, selected)
    return selected


def _is_error_call(node: SqlExpr) -> bool:
    return (
        type(node) is exp.Anonymous and node.name == "error" and [part.is_string for part in node.expressions] == [True]
    )


def _get_cast_type(node: SqlExpr) -> ArrayType:
    is_parsed = type(node) is exp.DataType and isinstance(node.this, exp.DataType.Type) and not node.expressions
    name = node.this.name if is_parsed else node.this if type(node) is exp.Var else None
    if name not in _CAST_TYPES:
        raise NotEvaluableError
    return _CAST_TYPES[name]


def _resolve_operation(node: SqlExpr) -> tuple[_Operation, list[SqlExpr]]:
    """Return the function that `node` applies, and its operands."""
    if type(node) is exp.Anonymous:
        functions, name = _FUNCTIONS_BY_ARITY.get(len(node.expressions), _VARIADIC_FUNCTIONS), node.name.lower()
        require_evaluable(name in functions and len(node.expressions) > 0)
        return functions[name], node.expressions
    arguments = node.args
    flags = {key for key, value in arguments.items() if value} - _NEUTRAL_ARGUMENTS
    required_flags = {"ignore_nulls"} if type(node) in (exp.Greatest, exp.Least) else set()
    require_evaluable(type(node) in _NODE_OPERATIONS and flags == required_flags)
    require_evaluable(type(node) is not exp.Is or type(arguments["expression"]) is exp.Null)
    operands = [arguments["this"], arguments.get("expression"), *(arguments.get("expressions") or ())]
    return _NODE_OPERATIONS[type(node)], [operand for operand in operands if operand is not None]


def _get_truth_values(value: TypedArray) -> Any:
    require_evaluable(value.type in (BOOLEAN, NULL))
    return value.data


def _make_logical(operator: str) -> _Operation:
    return lambda *operands: TypedArray(OPERATORS[operator](*map(_get_truth_values, operands)), BOOLEAN)


def _make_comparison(operator: str, is_swapped: bool = False) -> _Operation:
    def compare_values(left: TypedArray, right: TypedArray) -> TypedArray:
        operands, common_type = unify_arrays((right, left) if is_swapped else (left, right))
        require_evaluable(common_type != VARCHAR or operator == "equal")
        return TypedArray(OPERATORS[operator](*operands), BOOLEAN)

    return compare_values


_test_equal, _apply_not = _make_comparison("equal"), _make_logical("not")


def _test_not_distinct(*operands: TypedArray) -> TypedArray:
    (left, right), _ = unify_arrays(operands)
    return TypedArray(((left == right) | (np.isnan(left) & np.isnan(right))) * 1.0, BOOLEAN)


def _test_membership(*operands: TypedArray) -> TypedArray:
    require_evaluable(operands[1:])
    (value, *members), _ = unify_arrays(operands)
    return TypedArray(reduce(OPERATORS["or"], (OPERATORS["equal"](value, member) for member in members)), BOOLEAN)


def _find_number_type(*operands: TypedArray) -> ArrayType:
    """Return the common type of numeric `operands`. DuckDB may replace a call on a constant NULL by an untyped one."""
    for data, value_type in operands:
        require_evaluable((value_type.is_exact or value_type == DOUBLE) and (data.ndim or not math.isnan(data)))
    return find_common_type(operands)


def _make_number(data: Any, value_type: ArrayType) -> TypedArray:
    return make_exact_array(data, value_type) if value_type.is_exact else TypedArray(data, value_type)


def _make_addition(operator: str) -> _Operation:
    def add_values(*operands: TypedArray) -> TypedArray:
        sum_type = _find_number_type(*operands)
        if sum_type.name == "DECIMAL":
            sum_type = sum_type._replace(whole_digits=sum_type.whole_digits + 1)
        return _make_number(OPERATORS[operator](*(cast_array(term, sum_type).data for term in operands)), sum_type)

    return add_values


def _multiply(left: TypedArray, right: TypedArray) -> TypedArray:
    product_type = _find_number_type(left, right)
    if product_type.name != "DECIMAL":
        return _make_number(cast_array(left, product_type).data * cast_array(right, product_type).data, product_type)
    whole_digits, scale = left.type.whole_digits + right.type.whole_digits, left.type.scale + right.type.scale
    return make_exact_array(left.data * right.data, ArrayType("DECIMAL", whole_digits, scale))


def _divide(left: TypedArray, right: TypedArray) -> TypedArray:
    _find_number_type(left, right)
    return TypedArray(cast_array(left, DOUBLE).data / cast_array(right, DOUBLE).data, DOUBLE)


def _negate(value: TypedArray) -> TypedArray:
    return _make_number(-value.data, _find_number_type(value))


def _compute_abs(value: TypedArray) -> TypedArray:
    return _make_number(abs(value.data), _find_number_type(value))


def _compute_floor(value: TypedArray) -> TypedArray:
    require_evaluable(_find_number_type(value).name != "DECIMAL")
    return TypedArray(np.floor(value.data), DOUBLE)


def _make_real_function(operator: str) -> _Operation:
    def apply_function(value: TypedArray) -> TypedArray:
        _find_number_type(value)
        return TypedArray(OPERATORS[operator](cast_array(value, DOUBLE).data), DOUBLE)

    return apply_function


def _compute_power(*operands: TypedArray) -> TypedArray:
    _find_number_type(*operands)
    base, exponent = (cast_array(operand, DOUBLE).data for operand in operands)
    # In NumPy, NaN to the power 0 and 1 to the power NaN are 1.
    return TypedArray(np.where(np.isnan(base) | np.isnan(exponent), np.nan, base**exponent), DOUBLE)


_compute_exp, _compute_ln, _compute_sqrt = map(_make_real_function, ("exp", "log", "sqrt"))


def _coalesce(*operands: TypedArray) -> TypedArray:
    choices, common_type = unify_arrays(operands)
    return TypedArray(_select_first([~np.isnan(choice) for choice in choices[:-1]], choices), common_type)


def _make_extremum(select: np.ufunc) -> _Operation:
    def select_extremum(*operands: TypedArray) -> TypedArray:
        _find_number_type(*operands)
        numbers, common_type = unify_arrays(operands)
        return TypedArray(reduce(select, numbers), common_type)

    return select_extremum


_VARIADIC_FUNCTIONS: dict[str, _Operation] = {
    "coalesce": _coalesce,
    "greatest": _make_extremum(np.fmax),
    "least": _make_extremum(np.fmin),
}
_FUNCTIONS_BY_ARITY: dict[int, dict[str, _Operation]] = {
    1: _VARIADIC_FUNCTIONS
    | {"abs": _compute_abs, "floor": _compute_floor, "exp": _compute_exp, "ln": _compute_ln, "sqrt": _compute_sqrt},
    2: _VARIADIC_FUNCTIONS | {"pow": _compute_power, "power": _compute_power},
}
_NODE_OPERATIONS: dict[type, _Operation] = {
    exp.And: _make_logical("and"),
    exp.Or: _make_logical("or"),
    exp.Not: _apply_not,
    exp.EQ: _test_equal,
    exp.NEQ: lambda left, right: _apply_not(_test_equal(left, right)),
    exp.LT: _make_comparison("less"),
    exp.LTE: _make_comparison("less_equal"),
    exp.GT: _make_comparison("less", is_swapped=True),
    exp.GTE: _make_comparison("less_equal", is_swapped=True),
    exp.Is: _test_not_distinct,
    exp.NullSafeEQ: _test_not_distinct,
    exp.NullSafeNEQ: lambda left, right: _apply_not(_test_not_distinct(left, right)),
    exp.In: _test_membership,
    exp.Add: _make_addition("add"),
    exp.Sub: _make_addition("subtract"),
    exp.Mul: _multiply,
    exp.Div: _divide,
    exp.Neg: _negate,
    exp.Coalesce: _coalesce,
    exp.Greatest: _VARIADIC_FUNCTIONS["greatest"],
    exp.Least: _VARIADIC_FUNCTIONS["least"],
    exp.Abs: _compute_abs,
    exp.Floor: _compute_floor,
    exp.Exp: _compute_exp,
    exp.Ln: _compute_ln,
    exp.Sqrt: _compute_sqrt,
    exp.Pow: _compute_power,
}
_ROUNDING_OPERATIONS = frozenset([_compute_exp, _compute_ln, _compute_power])
# A rounding error in an operand of these causes no more than a rounding error in the result.
_CONTINUOUS_OPERATIONS = frozenset(
    [*_ROUNDING_OPERATIONS, *_VARIADIC_FUNCTIONS.values(), _compute_abs, _compute_sqrt]
    + [_NODE_OPERATIONS[node_type] for node_type in (exp.Add, exp.Sub, exp.Mul, exp.Div, exp.Neg)]
)
