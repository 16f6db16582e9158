"""SQL conditions that select one row of a learned table."""

import math
from typing import Any

from sqlglot import exp

from prmdb.learning.parameters.tables import RowKey
from prmdb.model import spec
from prmdb.model.quoting import format_equality


def format_row_condition(attribute: spec.AttributeSpec, key: RowKey) -> str:
    """Return the condition that the parents of `attribute` have the values in `key`."""
    return " AND ".join(map(_format_parent_condition, attribute.parents or (), key, strict=False))


def _format_parent_condition(parent: spec.ParsedExpression, value: Any) -> str:
    # Parentheses make a count one variable for all table rows, instead of one truncated at each row's value.
    ending = "\n" if "--" in parent.text else ""
    text = parent.text if isinstance(parent.tree, exp.Placeholder) and not ending else f"({parent.text}{ending})"
    if isinstance(value, float) and math.isfinite(value):
        return f"round({text}::DOUBLE, {spec.KEY_DECIMALS}) = {value!r}"
    return format_equality(text, value)
