"""Parses a user's SELECT statement, and verifies with DuckDB's parser that sqlglot preserves its meaning."""

from collections.abc import Callable

from sqlglot import ErrorLevel, UnsupportedError, exp
from sqlglot.errors import ParseError
from sqlglot.tokens import TokenType

from prmdb.errors import ModelError
from prmdb.model.tokens import PARSER_INTERNAL_ERRORS, TokenizedSql, format_excerpt
from prmdb_sql.build import SqlExpr
from prmdb_sql.parser import NormalizedParser, StrictDuckdbParser
from prmdb_sql.syntax import NotSerializableError, SqlSyntaxError, is_equivalent, normalize_query

_QUERY_START_KEYWORDS = {"select", "from", "with", "values", "pivot", "unpivot"}
_NON_QUERY_TYPES = (exp.DML, exp.DDL, exp.Into, exp.Command)
_SINGLE_QUERY_FIX = "write one SELECT, as in SELECT DISTINCT home AS id FROM game"


def parse_query(text: str, get_line_location: Callable[[int], str], subject: str = "`sql`") -> SqlExpr:
    """Parse `text`, which must be a single query.

    Args:
        text: The SQL.
        get_line_location: Maps a zero-based line number in `text` to a location for error messages.
        subject: The name of `text` in error messages.
    """
    tokens = TokenizedSql(text, get_line_location(0), ModelError)
    statements = [span for span in tokens.split_span(range(len(tokens)), TokenType.SEMICOLON) if span]
    if len(statements) != 1:
        raise tokens.make_error(f"{subject} holds {len(statements)} statements", _SINGLE_QUERY_FIX)
    (span,) = statements
    if (
        tokens.get_word(span.start) not in _QUERY_START_KEYWORDS
        and tokens.get_token_type(span.start) != TokenType.L_PAREN
    ):
        raise tokens.make_error(f"{subject} is not a query", _SINGLE_QUERY_FIX)
    statement = tokens.get_source_text(span.start, span.stop - 1)
    try:
        tree = _parse_verified_query(tokens, statement, subject)
    except SqlSyntaxError as error:
        offset = tokens.get_token(span.start).start + error.offset
        error_token = next((token for token in tokens.tokens if token.end >= offset), tokens.get_token(span.stop - 1))
        problem = f"{subject} has a syntax error near {format_excerpt(text[error_token.start : error_token.end + 1])}"
        raise ModelError(
            get_line_location(text.count("\n", 0, error_token.start)), problem, _SINGLE_QUERY_FIX
        ) from None
    except NotSerializableError:
        raise tokens.make_error(f"{subject} is not a query", _SINGLE_QUERY_FIX) from None
    if isinstance(tree, exp.Values | exp.Pivot):
        tree = exp.Select(expressions=[exp.Star()], from_=exp.From(this=exp.Subquery(this=tree)))
    if not isinstance(tree, exp.Query) or tree.find(*_NON_QUERY_TYPES):
        raise tokens.make_error(f"{subject} is not a query", _SINGLE_QUERY_FIX)
    return tree


def _parse_verified_query(tokens: TokenizedSql, statement: str, subject: str) -> SqlExpr:
    """Return a tree whose rendering DuckDB parses as it parses `statement`."""
    tree = _try_parse_query(statement, tokens.location, StrictDuckdbParser)
    if tree and tree.find(*_NON_QUERY_TYPES):
        return tree
    if tree and tree.find(exp.Placeholder, exp.Parameter):
        raise tokens.make_error(f"{subject} holds a placeholder", "write the value itself")
    if tree:
        tokens.check_depth(tree)
    if tree and _is_meaning_preserved(tree, statement, tokens.location):
        return tree
    if _rewrite_pivot_statements(statement, tokens.location) != statement:
        fix = "compute the expressions in a WITH, or list the values: FROM t PIVOT (count(*) FOR x IN (…))"
        raise tokens.make_error("the meaning of a query with a PIVOT statement cannot be preserved", fix)
    normalized = normalize_query(statement)
    tree = _try_parse_query(normalized, tokens.location, NormalizedParser)
    if not tree or not _is_meaning_preserved(tree, normalized, tokens.location):
        fix = "write it another way, or define it as a view in the database"
        raise tokens.make_error(f"{subject} uses syntax whose meaning cannot be preserved", fix)
    return tree


def _try_parse_query(text: str, location: str, parser_type: type[StrictDuckdbParser]) -> SqlExpr | None:
    tokens = TokenizedSql(text, location, ModelError)
    _patch_tokens(tokens)
    try:
        (tree,) = parser_type().parse(tokens.tokens, text)
    except (ParseError, *PARSER_INTERNAL_ERRORS):
        return None
    return tree


def _is_meaning_preserved(tree: SqlExpr, text: str, location: str) -> bool:
    """Return whether DuckDB parses the rendering of `tree` as it parses `text`."""
    try:
        rendered = tree.sql(dialect="duckdb", comments=False, unsupported_level=ErrorLevel.IMMEDIATE)
    except (UnsupportedError, RecursionError, *PARSER_INTERNAL_ERRORS):
        return False
    if tree.find(exp.Pivot):
        text, rendered = _rewrite_pivot_statements(text, location), _rewrite_pivot_statements(rendered, location)
    return is_equivalent(text, rendered)


def _rewrite_pivot_statements(text: str, location: str) -> str:
    """Replace `PIVOT t ON a USING b`, which DuckDB cannot serialize, by `FROM t SELECT a , b`, for comparison only."""
    tokens, replacements = TokenizedSql(text, location, ModelError), dict[int, str]()
    for span in (range(len(tokens)), *map(tokens.get_bracket_span, tokens.closing_indices)):
        keywords = {tokens.get_word(index): index for index in tokens.get_top_level_indices(span)}
        start = keywords.get("pivot")
        is_statement = start is not None and not any(keywords.get(word, start) < start for word in ("select", "from"))
        if start is not None and is_statement and keywords.get("on", start) > start:
            replacements |= {start: "FROM", keywords["on"]: "SELECT"}
            replacements |= {keywords["using"]: ","} if keywords.get("using", start) > keywords["on"] else {}
    return tokens.replace_tokens((tokens.get_token(index), word) for index, word in sorted(replacements.items()))


def _patch_tokens(tokens: TokenizedSql) -> None:
    """Modify, in place, the tokens that sqlglot would interpret differently from DuckDB."""
    for index, token in enumerate(tokens.tokens):
        next_type = tokens.get_token_type(index + 1)
        # `range < 2` is a comparison, and not the start of a type such as RANGE<DATE>.
        if token.token_type in StrictDuckdbParser.NESTED_TYPE_TOKENS and next_type == TokenType.LT:
            token.token_type = TokenType.VAR
        if token.token_type == TokenType.LIST and next_type == TokenType.L_BRACKET:
            token.token_type = TokenType.VAR
        # This comment after a call stops sqlglot from translating it.
        if next_type == TokenType.L_PAREN and tokens.is_name(index) and not _requires_typed_function(tokens, index):
            tokens.get_token(tokens.closing_indices[index + 1]).comments.append(exp.SQLGLOT_ANONYMOUS)


def _requires_typed_function(tokens: TokenizedSql, name_index: int) -> bool:
    """Return whether the call at `name_index` must not be parsed as an anonymous function.

    sqlglot keeps the star of `*COLUMNS`, IGNORE NULLS and WITHIN GROUP only on functions that it recognizes.
    """
    argument_indices, name = (
        tokens.get_top_level_indices(tokens.get_bracket_span(name_index + 1)),
        tokens.get_word(name_index),
    )
    has_nulls_clause = any(
        tokens.get_word(index) in ("ignore", "respect") and tokens.get_word(index + 1) == "nulls"
        for index in argument_indices
    )
    return has_nulls_clause or name in ("columns", "percentile_cont", "percentile_disc")
