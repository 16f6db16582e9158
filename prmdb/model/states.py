"""Parsing and comparison of an attribute's declared `states`."""

from decimal import Decimal
from itertools import pairwise

from prmdb.errors import ErrorCollector, format_list
from prmdb.model import limits
from prmdb.model.spec import State, format_state
from prmdb.model.yaml_nodes import YamlEntry

DeclaredStates = tuple[State, ...]

BOOLEAN_STATES = (False, True)
_STATES_FIX = "write them as in [low, high], [1, 2, 3] or {from: 0, to: 9}"


def parse_states(entry: YamlEntry) -> DeclaredStates:
    """Parse a list of states, or an inclusive integer range `{from: …, to: …}`."""
    return _parse_state_range(entry) if entry.is_mapping else _parse_state_list(entry)


def is_boolean(states: DeclaredStates) -> bool:
    return isinstance(states[0], bool)


def are_states_equal(states: DeclaredStates, other_states: DeclaredStates) -> bool:
    # In Python, True equals 1.
    return states == other_states and is_boolean(states) == is_boolean(other_states)


def format_states(states: DeclaredStates) -> str:
    return format_list(map(format_state, states))


def parse_state_key(key: YamlEntry, states: DeclaredStates) -> State | None:
    """Parse the mapping key `key` as the type of `states`, or return None. The result need not be one of `states`."""
    if is_boolean(states):
        return {"false": False, "true": True}.get(key.get_raw_text().lower())
    return key.get_raw_text() if isinstance(states[0], str) else key.parse_number()


def _parse_state_range(entry: YamlEntry) -> DeclaredStates:
    errors = ErrorCollector()
    fields = entry.get_fields(("from", "to"), "{from: 0, to: 9}", errors)
    errors.raise_if_any()
    first, last = (fields[bound].parse_number() if bound in fields else None for bound in ("from", "to"))
    if not isinstance(first, int) or not isinstance(last, int):
        raise entry.make_error("a range of states needs whole numbers for `from` and `to`", _STATES_FIX)
    if first > last:
        raise entry.make_error(f"there are no states from {first} to {last}", "put the lower number in `from`")
    _check_state_count(entry, last - first + 1)
    return tuple(range(first, last + 1))


def _parse_state_list(entry: YamlEntry) -> DeclaredStates:
    items = entry.get_items("a list of states", _STATES_FIX)
    _check_state_count(entry, len(items))
    cells = [cell for item in items if (cell := item.parse_scalar()) is not None]
    if len(cells) < len(items):
        raise entry.make_error("null cannot be a state, because it means unobserved", "quote it, or rename it")
    states: list[State] = (
        [item.get_raw_text() for item in items] if any(isinstance(cell, str) for cell in cells) else list(cells)
    )
    if any(isinstance(state, bool) for state in states):
        if sorted(map(format_state, states)) != ["false", "true"]:
            raise entry.make_error("boolean states are false and true, once each, and no more", "leave `states` out")
        return BOOLEAN_STATES
    seen: set[State] = set()
    for item, state in zip(items, states, strict=True):
        if state in seen:
            raise item.make_error(f"the state {format_state(state)} is given twice", "list each state once")
        seen.add(state)
    numbers = [state for state in states if isinstance(state, int | Decimal)]
    if any(low > high for low, high in pairwise(numbers)):
        raise entry.make_error(
            "the states are not in ascending order", f"write [{format_states(tuple(sorted(numbers)))}]"
        )
    return tuple(states)


def _check_state_count(entry: YamlEntry, state_count: int) -> None:
    if state_count > limits.MAX_STATES:
        raise entry.make_error(
            f"{state_count:,} states, and an attribute may have {limits.MAX_STATES:,}",
            "bin the values into fewer states",
        )
