"""Formats names, constants and equality tests in the syntax of model expressions."""

from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache
from typing import Any

from sqlglot import exp

from prmdb.errors import ModelError
from prmdb.model.expressions import parse_expression
from prmdb.model.spec import format_state
from prmdb_sql import build

# Most reserved words are valid names. These parse as names in isolation, but as keywords next to other words.
_CONTEXTUAL_KEYWORDS = {
    "case",
    "else",
    "when",
    "and",
    "or",
    "is",
    "from",
    "select",
    "with",
    "values",
    "both",
    "leading",
    "trailing",
    "lambda",
}


@lru_cache(4096)
def quote_name(name: str) -> str:
    """Return `name`, in double quotes if an expression requires them."""
    return name if _is_valid_unquoted(name) else build.render(build.identifier(name))


def format_chain(names: Iterable[str]) -> str:
    return ".".join(map(quote_name, names))


@lru_cache(4096, typed=True)
def format_constant(value: Any) -> str:
    return format_state(value) if isinstance(value, int | Decimal | None) else build.render(build.literal(value))


def format_equality(sql: str, value: Any) -> str:
    """Return a predicate which tests that the expression `sql` equals `value`."""
    if value is None:
        return f"{sql} IS NULL"
    if isinstance(value, bool):
        return sql if value else f"NOT {sql}"
    return f"{sql} = {format_constant(value)}"


def _is_valid_unquoted(name: str) -> bool:
    try:
        is_word = name.isidentifier() and name.lower() not in _CONTEXTUAL_KEYWORDS
        return is_word and isinstance(parse_expression(name, name).tree, exp.Placeholder)
    except ModelError:
        return False
