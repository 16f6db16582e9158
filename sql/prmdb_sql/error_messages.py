"""Rewords DuckDB's messages about a user's expression, which name its internal stages and types."""

import re

_STAGE_PREFIX = r"^(Binder|Catalog|Conversion|Parser|Invalid Input|Out of Range|Mismatch Type|Not implemented) Error: "
# Applied in order. A message that none matches only loses its prefix.
_REPLACEMENTS = (
    (_STAGE_PREFIX, ""),
    (
        r"^No function matches the given name and argument types '([^(]+)\((.*)\)'.*",
        r"`\1` is not defined for the types (\2)",
    ),
    (
        r"""^Could not choose a best candidate function for the function call "([^(]+)\((.*)\)".*""",
        r"`\1` has several meanings for the types (\2), so an argument needs a cast",
    ),
    (
        r"^Cannot compare values of type (.+?) and (?:type )?(.+?)( in \S+ clause)? - an explicit cast.*",
        r"\1 cannot be compared with \2 without a cast",
    ),
    (r"^Cannot mix values of type (.+?) and (.+?) in (.+?) - an explicit cast.*", r"this \3 mixes the types \1 and \2"),
    (r'^Referenced (column|table) "(.+)" (?:was )?not found.*', r"there is no \1 \2"),
    (r'^(?:Table|Values list) "(.+)" does not have a column named "(.+)".*', r"\1 has no column \2"),
    (r"^(?:Scalar |Table |Aggregate )?Function with name (.+) does not exist.*", r"there is no function \1"),
    (r" when casting from source column \S+$", ""),
    (r"\bINTEGER_LITERAL\b", "INTEGER"),
    (r"\bSTRING_LITERAL\b", "VARCHAR"),
    (r'(?<=[( ])"NULL"(?=[,)])', "NULL"),
)


def reword_duckdb_message(message: str) -> str:
    for pattern, replacement in _REPLACEMENTS:
        message = re.sub(pattern, replacement, message)
    return message
