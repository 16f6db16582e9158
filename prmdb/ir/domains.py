"""Discrete domains in SQL: states as literals and indices, and the order in which they compare."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any, NamedTuple

from sqlglot import exp

from prmdb.errors import format_list, suggest_name
from prmdb.ir.templates import DiscreteDomain, FactorTemplate, ParentRef
from prmdb.model.spec import State
from prmdb.model.spec import format_state as format_declared_state
from prmdb.skeleton.rows import get_symbol
from prmdb_sql import build
from prmdb_sql.build import SqlExpr
from prmdb_sql.collations import BINARY, apply_collation, get_collation
from prmdb_sql.types import get_decimal_scale, infer_value_type, is_datetime, is_integer, is_numeric

UNOBSERVED, INVALID_STATE = -1, -2
_SELECTION_FUNCTIONS = ("coalesce", "ifnull", "nullif", "greatest", "least")

StateOrder = tuple[State, ...]


def make_domain(states: Sequence[State]) -> DiscreteDomain:
    """Return the domain of the declared `states`, with the SQL type that their values imply."""
    return DiscreteDomain(tuple(states), infer_value_type(states))


def format_state(value: Any) -> str:
    return (
        f"({', '.join(map(format_declared_state, value))})"
        if isinstance(value, tuple)
        else format_declared_state(value)
    )


def format_exact(value: Any) -> str:
    """Return text that casts back to exactly `value`, whereas `format_state` rounds floats."""
    return repr(value) if isinstance(value, float) else format_declared_state(value)


def build_state_literal(value: Any, sql_type: str) -> SqlExpr:
    if not sql_type or (value is not None and sql_type in ("BOOLEAN", "VARCHAR")):
        return apply_collation(build.literal(value), get_collation(sql_type))
    return build.cast(build.literal(None if value is None else format_exact(value)), sql_type)


def build_state_list(domain: DiscreteDomain) -> SqlExpr:
    if is_numeric(domain.sql_type):
        # One literal parses far faster than thousands.
        return build.cast(build.literal(f"[{','.join(map(format_exact, domain.values))}]"), f"{domain.sql_type}[]")
    texts = (build.literal(None if value is None else format_declared_state(value)) for value in domain.values)
    return build.cast(build.array(texts), f"{domain.sql_type}[]")


def build_state_lookup(domain: DiscreteDomain, index: SqlExpr) -> SqlExpr:
    """Return the SQL for the state at the zero-based `index` in `domain`, which is NULL for index -1.

    If the domain's type is not known yet, the result is an untyped NULL.
    """
    if not domain.sql_type:
        return exp.Null()
    state = build.call("list_extract", build_state_list(domain), build.binary(exp.Add, index, build.literal(1)))
    return apply_collation(state, get_collation(domain.sql_type))


def build_state_index(value: SqlExpr, value_type: str, domain: DiscreteDomain) -> SqlExpr:
    """Return the SQL for the index of `value` in `domain`: `UNOBSERVED` for NULL, `INVALID_STATE` if nothing
    matches.
    """
    non_null_states = [state for state in domain.values if state is not None]
    matched, candidates = _coerce_for_matching(value, value_type, non_null_states, domain.sql_type)
    null_case, invalid_index = (build.is_null(value), build.literal(UNOBSERVED)), build.literal(INVALID_STATE)
    # The text of a TIMESTAMPTZ depends on the time zone of whoever reads a live view, so dates compare as dates.
    date_type = domain.sql_type if is_datetime(domain.sql_type) else ""
    if len(non_null_states) > 16:
        candidate_list = build_state_list(DiscreteDomain(tuple(candidates), date_type or infer_values_type(candidates)))
        position = build.call("list_position", candidate_list, matched)
        fallback = build.case([null_case], invalid_index)
        return build.call("coalesce", build.binary(exp.Sub, position, build.literal(1)), fallback)
    branches = [
        (build_state_literal(state, date_type), build.literal(index % len(non_null_states)))
        for index, state in enumerate(candidates)
    ]
    # NULL comes first, so that an unobserved row is compared with no state.
    return build.case([null_case], build.case(branches, invalid_index, operand=matched))


def infer_values_type(values: Sequence[Any]) -> str:
    return "DOUBLE" if isinstance(values[0], float) else infer_value_type(values)


def _coerce_for_matching(
    value: SqlExpr, value_type: str, non_null_states: list[Any], state_type: str
) -> tuple[SqlExpr, list[Any]]:
    """Return `value` and the states converted to a common type.

    If more candidates than states are returned, the extra ones repeat the states in another spelling.
    """
    text = build.cast(value, "VARCHAR")
    if state_type == "BOOLEAN" and value_type == "BOOLEAN":
        return value, non_null_states
    if state_type == "BOOLEAN" and not is_numeric(value_type):
        return build.call("lower", text), [
            *map(format_declared_state, non_null_states),
            *(str(int(state)) for state in non_null_states),
        ]
    if value_type == "BOOLEAN" and state_type == "VARCHAR":
        # A CSV column of TRUE and FALSE is read as booleans, whatever the letter case of the text states.
        spellings = [format_declared_state(state).lower() for state in non_null_states]
        return text, spellings if len(set(spellings)) == len(non_null_states) else list(
            map(format_declared_state, non_null_states)
        )
    if is_datetime(state_type):
        return (value if is_datetime(value_type) else build.try_cast(text, state_type)), non_null_states
    if state_type != "BOOLEAN" and not is_numeric(state_type):
        if state_type and state_type not in ("VARCHAR", value_type):
            text = build.cast(build.try_cast(text, state_type), "VARCHAR")
        # Where spellings of a collated text are states of their own, only the same spelling matches.
        is_exact = get_collation(state_type) or (get_collation(value_type) and has_spelling_variants(non_null_states))
        return apply_collation(text, BINARY if is_exact else None), list(map(format_declared_state, non_null_states))
    if get_decimal_scale(value_type) is not None and get_decimal_scale(state_type) is not None:
        return value, [state if isinstance(state, int) else Decimal(format_exact(state)) for state in non_null_states]
    if is_integer(value_type) and state_type == "BOOLEAN":
        return value, list(map(int, non_null_states))
    number = build.try_cast(value if value_type != "FLOAT" else text, "DOUBLE")
    floats = list(map(float, non_null_states))
    if value_type == "DOUBLE" and len({round(state, 9) for state in floats}) == len(floats):
        # Arithmetic on doubles misses a state by a last digit: 0.1 + 0.2.
        return build.call("round", number, build.literal(9)), [round(state, 9) for state in floats]
    return number, floats


def has_spelling_variants(states: Sequence[Any]) -> bool:
    """Whether two of the `states` differ only in case or accents, so that a collation may make them equal."""
    decomposed = (unicodedata.normalize("NFD", format_declared_state(state).casefold()) for state in states)
    return len({re.sub(r"[\u0300-\u036f]", "", text) for text in decomposed}) < len(states)


def parse_state(text: str, states: Sequence[State]) -> State | None:
    """Return the one of `states` that the user's `text` denotes, or None."""
    for state in states:
        if text == state or (
            isinstance(state, bool) and text.lower() in (format_declared_state(state), str(int(state)))
        ):
            return state
    try:
        number = Decimal(text)
        return next((state for state in states if not isinstance(state, str | bool) and state == number), None)
    except InvalidOperation:
        return None


def describe_invalid_state(text: str, variable_name: str, states: Sequence[State]) -> tuple[str, str]:
    """Return the problem and the fix for a `text` that is not one of `states`."""
    labels = list(map(format_declared_state, states))
    return f"{text} is not a state of {variable_name}, whose states are {format_list(labels, 30)}", suggest_name(
        text, labels
    )


def get_literal_text(expression: SqlExpr) -> str | None:
    """Return the text of a string, number or boolean literal, or None for any other expression."""
    expression = expression.unnest()
    if isinstance(expression, exp.Neg) and (inner := get_literal_text(expression.this)) is not None:
        return f"-{inner}"
    if isinstance(expression, exp.Boolean):
        return format_declared_state(expression.this)
    return expression.this if isinstance(expression, exp.Literal) else None


def find_literal_observation(template: FactorTemplate) -> int | None:
    """Return the index of the declared state of `template` whose literal is its observation, if there is one."""
    value, states = template.observed_value, template.declared_states
    if not states or not isinstance(value, exp.Boolean | exp.Literal):
        return None
    state = value.this
    if value.is_number:
        state = int(state) if state.isdecimal() and len(state) < 19 else None
    return states.index(state) if type(state) is type(states[0]) and state in states else None


class _StateOrderAnnotation(NamedTuple):
    order: StateOrder


def infer_state_order(
    expression: SqlExpr, get_template_order: Callable[[FactorTemplate], StateOrder | None]
) -> StateOrder | None:
    """Return the ordered states that `expression` can evaluate to, or None if they are not known.

    They are known for a parent, and for a CASE or selection function that only returns text states and string literals.
    """
    expression = expression.unnest()
    if isinstance(parent := get_symbol(expression), ParentRef):
        return get_template_order(parent.template)
    if annotation := build.get_annotation(expression, _StateOrderAnnotation):
        return annotation.order
    if isinstance(expression, exp.Case):
        results = [
            *(branch.args["true"] for branch in expression.args["ifs"]),
            expression.args.get("default") or exp.Null(),
        ]
    elif isinstance(expression, exp.Anonymous) and expression.name in _SELECTION_FUNCTIONS:
        results = expression.expressions
    else:
        return None
    texts = [text for result in results if (text := get_literal_text(result)) is not None]
    computed = [
        branch_value
        for branch_value in results
        if get_literal_text(branch_value) is None and not isinstance(branch_value.unnest(), exp.Null)
    ]
    orders = {infer_state_order(branch_value, get_template_order) for branch_value in computed}
    is_quoted = all(
        branch_value.unnest().is_string for branch_value in results if get_literal_text(branch_value) is not None
    )
    if not (is_quoted and all(map(is_text_order, orders)) and (texts or orders)):
        return None
    all_states = {*texts, *(str(state) for order in orders for state in order or ())}
    order = orders.pop() if len(orders) == 1 else None
    return order if order and len(order) == len(all_states) else tuple(sorted(all_states))


def is_text_order(order: StateOrder | None) -> bool:
    return order is not None and isinstance(order[0], str)


def has_custom_order(order: StateOrder | None) -> bool:
    """Return whether `order` consists of text states that are not in alphabetical order."""
    return order is not None and is_text_order(order) and list(order) != sorted(order)


def annotate_state_order(expression: SqlExpr, order: StateOrder) -> SqlExpr:
    """Return `expression` wrapped in a no-op that carries `order`, for `infer_state_order` to read."""
    return build.annotate(build.call("coalesce", expression), _StateOrderAnnotation(order))


def build_state_rank(expression: SqlExpr, order: StateOrder) -> SqlExpr:
    """Return the SQL for the one-based rank of `expression` in `order`, which is NULL for NULL."""
    return build.call("list_position", build_state_list(make_domain(order)), build.cast(expression, "VARCHAR"))


def build_state_from_rank(rank: SqlExpr, order: StateOrder) -> SqlExpr:
    """Return the SQL for the state with the one-based `rank` in `order`."""
    return annotate_state_order(build.call("list_extract", build_state_list(make_domain(order)), rank), order)
