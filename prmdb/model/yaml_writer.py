"""Serializes names, states and expressions as YAML text that parses back to the same values."""

import json
import re
from collections.abc import Iterable

from prmdb.model.spec import State, format_state

# A longer key needs YAML's explicit key indicator, `?`.
_MAX_IMPLICIT_KEY_LENGTH = 1000
# Includes the words that editors and YAML 1.1 parsers read as booleans.
_RESERVED_WORDS = ("null", "true", "false", "yes", "no", "on", "off")
_PLAIN_TEXT = re.compile(r"[^\W\d]\w*([ .-]\w+)*")
_PLAIN_IN_FLOW = re.compile(r"\w[\w.='+ -]*(?<! )")
_PLAIN_IN_BLOCK = re.compile(r"\w((?!: | #).)*(?<![ :])")


def quote_string(text: str) -> str:
    """Return `text` as a quoted YAML scalar. A JSON string is valid YAML once unprintable characters are escaped."""
    escaped = json.dumps(text, ensure_ascii=False)
    if escaped.isprintable():
        return f"'{text}'" if '"' in text and "'" not in text and text.isprintable() else escaped
    return "".join(character if character.isprintable() else f"\\U{ord(character):08x}" for character in escaped)


def format_scalar(value: State) -> str:
    """Format a name or a state as a scalar that is valid in both block and flow context."""
    if not isinstance(value, str):
        return format_state(value)
    return value if _PLAIN_TEXT.fullmatch(value) and value.lower() not in _RESERVED_WORDS else quote_string(value)


def format_sql_scalar(sql: str, in_flow: bool = False) -> str:
    """Format `sql` as a scalar, quoted only if its context requires it."""
    is_plain = (_PLAIN_IN_FLOW if in_flow else _PLAIN_IN_BLOCK).fullmatch(sql) and sql.isprintable()
    return sql if is_plain and sql.lower() != "null" else quote_string(sql)


def format_flow_list(values: Iterable[State]) -> str:
    return f"[{', '.join(map(format_scalar, values))}]"


def format_flow_mapping(pairs: Iterable[tuple[str, str]]) -> str:
    """Format a one-line mapping from `pairs` of keys and values that are already YAML text."""
    return "{" + ", ".join(f"{key}: {value}" for key, value in pairs) + "}"


def format_block_cases(cases: Iterable[tuple[str, str]]) -> list[str]:
    """Return the lines of a block list of `cases`, whose conditions and distributions are already YAML text."""
    pairs = (
        [f"- ? {key}", f"  : {value}"] if len(key) > _MAX_IMPLICIT_KEY_LENGTH else [f"- {key}: {value}"]
        for key, value in cases
    )
    return [line for lines in pairs for line in lines]


def format_flow_case(condition: str, distribution: str) -> str:
    return f"{{{'? ' * (len(condition) > _MAX_IMPLICIT_KEY_LENGTH)}{condition}: {distribution}}}"


def indent_lines(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]
