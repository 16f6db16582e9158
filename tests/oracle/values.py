"""Expression values and their text formats. None is NULL, and decimals are exact Fractions."""

from fractions import Fraction
from typing import NamedTuple

BOOLEAN = (False, True)


class Level(NamedTuple):
    """A text state, ordered by its `rank` in the declaration."""

    rank: int
    text: str


def make_levels(*texts):
    return tuple(Level(rank, text) for rank, text in enumerate(texts))


def make_decimals(*texts):
    return tuple(map(Fraction, texts))


def to_cell(value):
    """Return `value` as a table stores it."""
    return value.text if isinstance(value, Level) else value


def to_native(value):
    """Return `value` as a type that YAML and DuckDB accept."""
    if isinstance(value, Fraction):
        return int(value) if value.denominator == 1 else float(value)
    return to_cell(value)


def format_label(value):
    """Format `value` as it appears in the `state` column of a result."""
    value = to_native(value)
    if value is None:
        return "NULL"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, tuple):
        return f"({', '.join(map(format_label, value))})"
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def format_literal(value):
    return f"'{format_label(value)}'" if isinstance(to_cell(value), str) else format_label(value)


def format_token(value):
    """Format a key or state for a query, without quotes if it is an identifier."""
    return format_label(value) if format_label(value).isidentifier() else format_literal(value)


def choose_sql_type(rng, values):
    """Choose a column type that can hold all `values`."""
    if all(isinstance(value, bool) for value in values):
        return "BOOLEAN"
    if all(isinstance(to_cell(value), str) for value in values):
        return "VARCHAR"
    return "INTEGER" if all(isinstance(value, int) for value in values) else rng.choice(["DOUBLE", "DECIMAL(14, 4)"])
