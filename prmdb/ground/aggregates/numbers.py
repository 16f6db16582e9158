"""Exact arithmetic on the numeric states of an aggregate: fractions, a common integer scale, and result domains."""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from prmdb.arrays import (
    IntArray,
    factorize_keys,
)
from prmdb.errors import RefusedError
from prmdb.ir.state_fetching import merge_close_floats
from prmdb.ir.templates import DiscreteDomain, FactorTemplate
from prmdb_sql.types import is_numeric


def convert_to_fractions(template: FactorTemplate, states: DiscreteDomain) -> list[Fraction | None]:
    """Return `states` as exact fractions, with None for NULL. Raise if they are not finite numbers or booleans."""
    if states.sql_type != "BOOLEAN" and not is_numeric(states.sql_type) and any(states.values):
        fix = "turn the states into numbers, with CASE … WHEN … THEN … END"
        error = template.error_type(
            template.location, f"{template} needs numbers, and its terms are {states.sql_type}", fix
        )
        error.is_text_mismatch = states.sql_type == "VARCHAR"
        raise error
    if any(isinstance(value, float) and not math.isfinite(value) for value in states.values):
        raise template.error_type(
            template.location, f"a term of {template} is infinite or not a number", "guard its division or logarithm"
        )
    # The database adds up FLOAT values as doubles, in which 0.1 is 0.10000000149.
    widen = (lambda value: float(np.float32(value))) if states.sql_type == "FLOAT" else (lambda value: value)
    return [None if value is None else _to_fraction(widen(value)) for value in states.values]


def _to_fraction(value: Any) -> Fraction:
    """Convert `value` to a fraction. A double becomes the simple ratio or short decimal within its rounding error."""
    if not isinstance(value, float):
        return Fraction(value)
    approximation = Fraction(value).limit_denominator(10**6)
    return approximation if abs(approximation - Fraction(value)) <= abs(value) * 1e-15 else Fraction(f"{value:.15g}")


def compute_integer_scale(
    template: FactorTemplate,
    numbers: list[Fraction],
    max_magnitude: Fraction,
    allow_rounding: bool,
    min_digits: int = 1,
) -> Fraction:
    """Return a factor that scales `numbers` to integers of at most `max_magnitude`.

    With `allow_rounding`, a number may lose trailing digits, but keeps at least `min_digits`.

    Raises:
        RefusedError: If no such factor exists.
    """
    max_scale, scale = max_magnitude / (max(map(abs, numbers), default=0) or 1), Fraction(1)
    for value in numbers:
        scale = Fraction(math.lcm(int(scale), value.denominator)) if scale <= max_scale else scale
    scale = scale if scale <= max_scale else Fraction(10) ** math.floor(math.log10(max_scale))
    inexact_values = [value * scale for value in numbers if (value * scale).denominator > 1]
    if inexact_values and not (allow_rounding and min(map(abs, inexact_values)) >= 10 ** (min_digits - 1)):
        problem = f"the terms of {template} span too many digits to be added up exactly"
        raise RefusedError(template.location, problem, "round them, as in round(x, 6)")
    return scale


def factorize_numbers(values: Any, sql_type: str) -> tuple[DiscreteDomain, IntArray]:
    """Return the domain of the distinct `values`, and each value's state index. NaN becomes NULL."""
    is_null = np.isnan(values)
    values = merge_close_floats(values) if sql_type == "DOUBLE" else values
    representatives, state_indices = factorize_keys(np.where(is_null, np.inf, values) if is_null.any() else values)
    pairs = zip(values[representatives].tolist(), is_null[representatives], strict=True)
    return DiscreteDomain(
        tuple(None if is_null_value else value for value, is_null_value in pairs), sql_type
    ), state_indices
