"""YAML lines that declare the members and states of an imported model."""

import re
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache

from prmdb.model.states import BOOLEAN_STATES, DeclaredStates, is_boolean
from prmdb.model.yaml_writer import format_flow_list, format_scalar, indent_lines


def format_block(key: str, lines: Sequence[str]) -> list[str]:
    """Return `lines` indented under the YAML mapping key `key`, or an empty list if `lines` is empty."""
    return [f"{format_scalar(key)}:", *indent_lines(lines)] if lines else []


@lru_cache(256)
def infer_typed_states(labels: tuple[str, ...]) -> DeclaredStates:
    """Convert `labels` to booleans, integers or decimals if no two become equal; otherwise return them unchanged.

    Only canonical spellings are converted, so the states print as the labels do. The order is preserved.
    """
    if sorted(labels) == ["false", "true"]:
        return tuple(label == "true" for label in labels)
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,8}", label) for label in labels):
        return tuple(map(int, labels))
    if all(re.fullmatch(r"-?(0|[1-9][0-9]{0,8})(\.[0-9]{1,9})?", label) for label in labels):
        decimals = tuple(map(Decimal, labels))
        return decimals if len(set(decimals)) == len(labels) else labels
    return labels


def format_states_lines(states: DeclaredStates, include_boolean: bool = False) -> list[str]:
    """Return the `states:` line for `states`, or no line for a boolean unless `include_boolean` is set.

    Numeric states are declared in ascending order, as the model language requires.
    """
    states = states if isinstance(states[0], str) else tuple(sorted(states))
    first, last = states[0], states[-1]
    if is_boolean(states) and len(states) == len(BOOLEAN_STATES):
        return ["states: [false, true]"] if include_boolean else []
    if isinstance(first, int) and isinstance(last, int) and last - first + 1 == len(states) > 4:
        return [f"states: {{from: {first}, to: {last}}}"]
    return [f"states: {format_flow_list(states)}"]
