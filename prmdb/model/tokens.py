"""Tokenizes user-written SQL with sqlglot, keeping source offsets and matching brackets."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import ClassVar

from sqlglot.dialects.duckdb import DuckDB
from sqlglot.errors import TokenError
from sqlglot.tokens import Token, TokenType

from prmdb.errors import PrmdbError
from prmdb.model import limits
from prmdb.model.operator_chains import group_long_chains
from prmdb_sql.build import SqlExpr

OPENING_BRACKETS = {TokenType.L_PAREN: ")", TokenType.L_BRACKET: "]", TokenType.L_BRACE: "}"}
CLOSING_BRACKETS = {TokenType.R_PAREN, TokenType.R_BRACKET, TokenType.R_BRACE}
QUOTED_TOKEN_TYPES = {TokenType.STRING, TokenType.IDENTIFIER}
# On some malformed SQL, such as `{: 1}`, sqlglot's parser raises one of these instead of a ParseError.
PARSER_INTERNAL_ERRORS = (AttributeError, IndexError, TypeError, ValueError)
NO_TOKEN = Token(TokenType.SENTINEL, "")


class _Tokenizer(DuckDB.Tokenizer):
    # After a command word such as `fetch`, sqlglot would take the rest of the text as one string.
    COMMANDS: ClassVar[set[TokenType]] = set()


def format_excerpt(text: str, max_length: int = 80) -> str:
    """Format `text` for an error message: on one line, in backticks, and truncated to `max_length` characters."""
    line = " ".join(text[: 10 * max_length].split())
    escaped = escape_unprintable(line[:max_length])
    return f"`{escaped}…`" if len(line) > max_length else f"`{escaped}`"


def escape_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def is_valid_sql_text(text: str) -> bool:
    """Return whether `text` is free of NUL and of lone surrogates, which a SQL statement cannot contain."""
    return text.isprintable() or not re.search("[\0\ud800-\udfff]", text)


class TokenizedSql:
    """The tokens of one SQL text. A span is a `range` of token indices.

    `closing_indices` maps the index of each opening bracket to that of its closing bracket. Errors are raised as
    `error_type`, at `location`.
    """

    def __init__(self, text: str, location: str, error_type: type[PrmdbError]) -> None:
        self.text = text
        self.location = location
        self.error_type = error_type
        if len(text) > limits.MAX_EXPRESSION_CHARACTERS:
            raise self.make_error(
                f"more than {limits.MAX_EXPRESSION_CHARACTERS:,} characters", "move its data into a table"
            )
        if not is_valid_sql_text(text):
            raise self.make_error("a NUL or lone surrogate character", "remove it")
        try:
            self.tokens = _Tokenizer("duckdb").tokenize(text)
        except TokenError:
            raise self.make_error(
                "a quote or a comment is not closed", "close it; a quote inside a text is doubled, as in 'O''Brien'"
            ) from None
        self.closing_indices = self._match_brackets()

    def __len__(self) -> int:
        return len(self.tokens)

    def get_token(self, index: int) -> Token:
        """Return the token at `index`, or `NO_TOKEN` if `index` is out of range."""
        return self.tokens[index] if 0 <= index < len(self.tokens) else NO_TOKEN

    def get_token_type(self, index: int) -> TokenType:
        return self.get_token(index).token_type

    def get_source_text(self, first_index: int, last_index: int) -> str:
        """Return the source text of the tokens from `first_index` to `last_index`, inclusive."""
        return self.text[self.tokens[first_index].start : self.tokens[last_index].end + 1]

    def get_word(self, index: int) -> str:
        """Return the lower-case text of the token at `index` if it is an unquoted identifier or keyword, or else ""."""
        if self.get_token(index) is NO_TOKEN:
            return ""
        text = self.get_source_text(index, index)
        return text.lower() if text.isidentifier() or self.get_token_type(index) == TokenType.VAR else ""

    def is_name(self, index: int) -> bool:
        """Return whether the token at `index` is a keyword or an identifier, quoted or not."""
        return bool(self.get_word(index)) or self.get_token_type(index) == TokenType.IDENTIFIER

    def get_unquoted_text(self, span: range) -> str:
        """Return the source text of `span`, without its quotes if it is a single quoted token."""
        if len(span) == 1 and self.get_token_type(span[0]) in QUOTED_TOKEN_TYPES:
            return self.tokens[span[0]].text
        return self.get_source_text(span[0], span[-1])

    def get_top_level_indices(self, span: range) -> Sequence[int]:
        """Return the indices in `span` at bracket depth 0. A bracketed group is represented by its opening bracket."""
        indices, index = [], span.start
        while index < span.stop:
            indices.append(index)
            index = self.closing_indices.get(index, index) + 1
        return indices

    def split_span(self, span: range, separator: TokenType) -> list[range]:
        """Split `span` at each `separator` token that is not inside brackets."""
        separator_indices = [
            index for index in self.get_top_level_indices(span) if self.get_token_type(index) == separator
        ]
        return [
            range(start + 1, stop)
            for start, stop in zip([span.start - 1, *separator_indices], [*separator_indices, span.stop], strict=True)
        ]

    def get_bracket_span(self, opening_index: int) -> range:
        """Return the span between the bracket at `opening_index` and its closing bracket, exclusive."""
        return range(opening_index + 1, self.closing_indices[opening_index])

    def replace_tokens(self, replacements: Iterable[tuple[Token, str]]) -> str:
        """Return the text with each given token replaced by its word. `replacements` must be in text order."""
        pieces, offset = [], 0
        for token, word in replacements:
            pieces += [self.text[offset : token.start], word]
            offset = token.end + 1
        return " ".join([*pieces, self.text[offset:]])

    def make_error(self, problem: str, fix: str) -> PrmdbError:
        """Return an `error_type` whose message quotes an excerpt of the text."""
        return self.error_type(self.location, f"{problem}, in {format_excerpt(self.text)}", fix)

    def check_depth(self, tree: SqlExpr) -> None:
        """Raise if `tree` is nested more deeply than `MAX_OPERATOR_DEPTH`."""
        if _measure_depth(tree) > limits.MAX_OPERATOR_DEPTH:
            raise self.make_error(
                f"operators nest more than {limits.MAX_OPERATOR_DEPTH} deep", "group the terms in parentheses"
            )

    def limit_depth(self, tree: SqlExpr) -> SqlExpr:
        """Return `tree`, with its long chains of one operator grouped if it is too deep. Raise if it still is."""
        if limits.MAX_OPERATOR_DEPTH < _measure_depth(tree) <= limits.MAX_CHAIN_LENGTH:
            with suppress(RecursionError):
                tree = group_long_chains(tree)
        self.check_depth(tree)
        return tree

    def _match_brackets(self) -> dict[int, int]:
        closing_indices: dict[int, int] = {}
        stack: list[int] = []
        for index, token in enumerate(self.tokens):
            if token.token_type in OPENING_BRACKETS:
                stack.append(index)
                if len(stack) > limits.MAX_BRACKET_DEPTH:
                    raise self.make_error(
                        f"brackets nest more than {limits.MAX_BRACKET_DEPTH} deep", "split it into smaller expressions"
                    )
            elif token.token_type in CLOSING_BRACKETS:
                if not stack or OPENING_BRACKETS[self.get_token_type(stack[-1])] != token.text:
                    raise self._make_unbalanced_error(token)
                closing_indices[stack.pop()] = index
        if stack:
            raise self._make_unbalanced_error(self.tokens[stack[-1]])
        return closing_indices

    def _make_unbalanced_error(self, token: Token) -> PrmdbError:
        return self.make_error(
            f"unbalanced `{token.text}`", "pair the brackets, and put the whole expression in quotes"
        )


def _measure_depth(tree: SqlExpr) -> int:
    level, depth = [tree], 1
    while level := [child for node in level for child in node.iter_expressions()]:
        depth += 1
    return depth
