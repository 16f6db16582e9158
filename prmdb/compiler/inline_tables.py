"""SQL for a constant table of any size, in which each column is a single literal."""

from collections.abc import Mapping, Sequence
from itertools import count

from prmdb_sql import build
from prmdb_sql.build import SqlExpr


def build_level_key(value: SqlExpr) -> SqlExpr:
    """Build the text that `format_level_key` gives for `value`. It is never NULL, so that NULL joins like any level."""
    return build.template("coalesce('=' || $label, '')", label=build.cast(value, "VARCHAR"))


def format_level_key(text: str | None) -> str:
    return "" if text is None else f"={text}"


def build_inline_table(texts: Mapping[str, Sequence[str]], numbers: Mapping[str, Sequence[float]]) -> SqlExpr:
    """Build a query with the VARCHAR columns `texts` and the DOUBLE columns `numbers`, all of one non-zero length."""
    columns = {name: _build_text_list(values) for name, values in texts.items()}
    columns |= {name: _build_text_list(list(map(repr, values))) for name, values in numbers.items()}
    unnested = {name: build.call("unnest", values) for name, values in columns.items()}
    return build.select(
        {name: build.cast(unnested[name], "DOUBLE") if name in numbers else unnested[name] for name in columns}
    )


def _build_text_list(values: Sequence[str]) -> SqlExpr:
    characters = set("".join(values))
    separator = next(chr(code) for code in count(ord("|")) if chr(code) not in characters)
    return build.call("string_split", build.literal(separator.join(values)), build.literal(separator))
