"""Fast path that bypasses sqlglot's parser for numbers, booleans and conjunctions of simple tests.

These make up most of the expressions in a large model.
"""

import re
from functools import reduce

from sqlglot import exp
from sqlglot.dialects.duckdb import DuckDB

from prmdb.model.functions import CLOCK_KEYWORDS
from prmdb.model.spec import NameChain, NameSegment, ParsedExpression
from prmdb_sql.build import SqlExpr

_NUMBER_PATTERN = re.compile(r"[0-9]{1,30}(?:\.[0-9]{1,30})?(?:e-[0-9]{1,3})?")
_NAME_PATTERN = re.compile(r'[A-Za-z][A-Za-z0-9_]*|"[A-Za-z0-9_.]+"')
_TEST_PATTERN = re.compile(
    rf"(NOT )?((?:{_NAME_PATTERN.pattern})(?:\.(?:{_NAME_PATTERN.pattern}))*)"
    rf"(?: = ({_NUMBER_PATTERN.pattern}|'[^']*'))?"
)
_KEYWORDS = {*map(str.lower, DuckDB.Tokenizer.KEYWORDS), *CLOCK_KEYWORDS}
# Well within the limits on an expression.
_MAX_CHARACTERS, _MAX_TESTS = 5_000, 50


def try_parse_fast(text: str, location: str) -> ParsedExpression | None:
    """Return exactly what the general parser would return for `text`, or None if `text` needs that parser."""
    if _NUMBER_PATTERN.fullmatch(text):
        return ParsedExpression(exp.Literal(this=text, is_string=False), {}, text, location)
    if text in ("true", "false"):
        return ParsedExpression(exp.Boolean(this=text == "true"), {}, text, location)
    if len(text) > _MAX_CHARACTERS or not text.isprintable() or len(tests := text.split(" AND ")) > _MAX_TESTS:
        return None
    placeholders: dict[NameChain, str] = {}
    conjuncts: list[SqlExpr] = []
    for match in map(_TEST_PATTERN.fullmatch, tests):
        if not match or not _KEYWORDS.isdisjoint(map(str.lower, names := _NAME_PATTERN.findall(match[2]))):
            return None
        chain = tuple(NameSegment(name.strip('"')) for name in names)
        test: SqlExpr = exp.Placeholder(this=placeholders.setdefault(chain, f"c{len(placeholders)}"))
        if value := match[3]:
            test = exp.EQ(this=test, expression=exp.Literal(this=value.strip("'"), is_string=value[0] == "'"))
        conjuncts.append(exp.Not(this=test) if match[1] else test)
    return ParsedExpression(
        reduce(_build_and, conjuncts),
        {placeholder: chain for chain, placeholder in placeholders.items()},
        text,
        location,
    )


def _build_and(left: SqlExpr, right: SqlExpr) -> SqlExpr:
    return exp.And(this=left, expression=right)


def is_plain_name(name: str) -> bool:
    """Return whether the lower-case `name` is parsed as itself without quotes."""
    return name.isascii() and name.isidentifier() and name not in _KEYWORDS
