"""The operators of an expression, as NumPy functions of floats. Comparisons and logic are three-valued, as in SQL."""

from collections.abc import Callable
from typing import Any

import numpy as np
lazy from scipy import special

type ArrayFunction = Callable[..., Any]


def _propagate_nulls(compare: ArrayFunction) -> ArrayFunction:
    return lambda left, right: np.where(np.isnan(left) | np.isnan(right), np.nan, compare(left, right))


OPERATORS: dict[str, ArrayFunction] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "negate": np.negative,
    "power": lambda base, exponent: base**exponent,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "atan": np.arctan,
    "abs": np.abs,
    "sign": np.sign,
    "floor": np.floor,
    "sigmoid": lambda value: 1 / (1 + np.exp(-value)),
    "softplus": lambda value: np.maximum(value, 0) + np.log1p(np.exp(-np.abs(value))),
    "lgamma": lambda value: special.gammaln(value),
    "polygamma": lambda order, value: special.polygamma(int(order), value) if order else special.digamma(value),
    "log_ndtr": lambda value: special.log_ndtr(value),
    "logaddexp": np.logaddexp,
    # The regularized lower incomplete gamma function.
    "gammainc": lambda shape, value: special.gammainc(shape, value),
    "less": _propagate_nulls(np.less),
    "less_equal": _propagate_nulls(np.less_equal),
    "equal": _propagate_nulls(np.equal),
    "and": lambda left, right: np.where((left == 0) | (right == 0), 0.0, left * right),
    "or": lambda left, right: np.where((left == 1) | (right == 1), 1.0, left + right),
    "not": lambda value: 1 - value,
    "is_null": lambda value: np.isnan(value) * 1.0,
    "where": lambda condition, if_true, otherwise: np.where(condition == 1, if_true, otherwise),
}
