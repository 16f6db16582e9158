"""Replaces each dotted name and function name in an expression with a placeholder token, before parsing.

A name may be a reserved word, so position decides: a word is a name wherever an operand is expected. Masking function
names stops sqlglot from translating the calls, so DuckDB receives each as it was written.
"""

from sqlglot.dialects.duckdb import DuckDB
from sqlglot.tokens import Token, TokenType

from prmdb.model.functions import CLASS_SQL_FIX, CLOCK_KEYWORDS, FORBIDDEN_FUNCTIONS
from prmdb.model.spec import NameChain, NameSegment
from prmdb.model.tokens import CLOSING_BRACKETS, OPENING_BRACKETS, TokenizedSql

_CONSTANTS = {"null", "true", "false"}
_INFIX_KEYWORDS = {"and", "or", "when", "then", "else", "in", "like", "ilike", "glob", "between", "escape"}
_ARGUMENT_KEYWORDS = {"from", "for", "placing", "in"}
_KEYWORD_ARGUMENT_FUNCTIONS = {"substring", "trim", "position", "overlay"}
_QUERY_KEYWORDS = {"select", "from", "with", "values"}
_STRING_TOKEN_TYPES = {TokenType.STRING, TokenType.BYTE_STRING, TokenType.HEREDOC_STRING}
_LITERAL_TOKEN_TYPES = {*_STRING_TOKEN_TYPES, TokenType.NUMBER}
_SIGN_TOKEN_TYPES = {TokenType.DASH, TokenType.PLUS}
_SUBQUERY_FIX = f"follow a reference, as in count(registration), or {CLASS_SQL_FIX}"


class NameMasker:
    """Scans an expression and masks its names.

    Attributes:
        tokens: The masked tokens, for the parser.
        chains: The placeholder word of each dotted name.
        functions: The function name behind each placeholder word.
    """

    def __init__(self, source: TokenizedSql) -> None:
        self.source = source
        self.tokens: list[Token] = []
        self.chains: dict[NameChain, str] = {}
        self.functions: dict[str, str] = {}
        self._index = 0
        self._last_when = max((index for index in range(len(source)) if source.get_word(index) == "when"), default=-1)
        expects_operand = True
        while self._index < len(source):
            self._check_token_allowed()
            expects_operand = self._read_operand() if expects_operand else self._read_operator()

    def _copy_tokens(self, count: int = 1) -> None:
        self.tokens += self.source.tokens[self._index : self._index + count]
        self._index += count

    def _emit_placeholder(self, word: str, last_index: int) -> None:
        """Replace the tokens from the current one to `last_index` with the single token `word`."""
        first_token, last_token = self.source.get_token(self._index), self.source.get_token(last_index)
        self.tokens.append(
            Token(TokenType.VAR, word, last_token.line, last_token.col, first_token.start, last_token.end)
        )
        self._index = last_index + 1

    def _check_token_allowed(self) -> None:
        source, token = self.source, self.source.get_token(self._index)
        if token.token_type == TokenType.SEMICOLON:
            raise source.make_error("a `;`", "write one expression, not statements")
        if token.token_type in (TokenType.PLACEHOLDER, TokenType.PARAMETER):
            raise source.make_error(f"a placeholder, `{token.text}`", "write the value, or a parameter's bare name")

    def _read_operand(self) -> bool:
        """Consume tokens at an operand position, and return whether an operand is still expected."""
        source, index = self.source, self._index
        word, next_type = source.get_word(index), source.get_token_type(index + 1)
        if not source.is_name(index):
            if source.get_token_type(index) == TokenType.STAR:
                raise source.make_error(
                    "`*` is not a valid operand", "name a reference or an attribute, as in count(registration)"
                )
            if source.get_token_type(index) == TokenType.TILDE:
                # sqlglot binds it more tightly than DuckDB does.
                raise source.make_error("`~` before a value is not supported", "write NOT, or xor(x, -1) to flip bits")
            if source.get_token_type(index) == TokenType.COMMA:
                raise source.make_error("a value is missing before a comma", "write it, or remove the comma")
            self._copy_tokens()
            return source.get_token_type(index) not in _LITERAL_TOKEN_TYPES | CLOSING_BRACKETS
        if not self._is_followed_by_dot(index):
            self._check_keyword_allowed(word)
            if self._is_prefix_keyword(word):
                self._copy_tokens()
                return True
            if word in _CONSTANTS or (
                next_type in _STRING_TOKEN_TYPES and source.get_token_type(index) in DuckDB.parser_class.TYPE_TOKENS
            ):
                self._copy_tokens(1 if word in _CONSTANTS else 2)
                return False
            if next_type == TokenType.L_PAREN:
                return self._read_call()
        self._read_chain()
        return False

    def _is_followed_by_dot(self, index: int) -> bool:
        """Return whether the name at `index`, after any `[key]`, is followed by a dot and another name."""
        if self.source.get_token_type(index + 1) == TokenType.L_BRACKET:
            index = self.source.closing_indices[index + 1]
        return self.source.get_token_type(index + 1) == TokenType.DOT and self.source.is_name(index + 2)

    def _is_operand_start(self, index: int) -> bool:
        source = self.source
        if source.is_name(index):
            operator = source.get_word(index + 1) if source.get_word(index) == "not" else source.get_word(index)
            return operator not in {*_INFIX_KEYWORDS, "is", "end", "as"} or self._is_followed_by_dot(index)
        return source.get_token_type(index) in _LITERAL_TOKEN_TYPES or source.get_token_type(index) in OPENING_BRACKETS

    def _check_keyword_allowed(self, word: str) -> None:
        source, index = self.source, self._index
        if word in CLOCK_KEYWORDS:
            raise source.make_error(f"{word} {FORBIDDEN_FUNCTIONS[word][0]}", FORBIDDEN_FUNCTIONS[word][1])
        has_operand = self._is_operand_start(index + 1)
        selects_star = source.get_token_type(index + 1) == TokenType.STAR and source.get_word(index + 2) == "from"
        is_trim = "trim" in (source.get_word(index - 2), source.get_word(index - 3))
        if word in _QUERY_KEYWORDS and (selects_star or has_operand) and not is_trim:
            raise source.make_error("an expression cannot hold a query", _SUBQUERY_FIX)
        if word == "distinct" and has_operand:
            raise source.make_error(
                "DISTINCT is not supported", "aggregate over a class that has one row for each value"
            )
        if word == "lambda" and source.is_name(index + 1) and has_operand:
            raise source.make_error("a lambda is not supported", CLASS_SQL_FIX)

    def _is_prefix_keyword(self, word: str) -> bool:
        """Return whether `word` is, at the current position, a SQL keyword that an operand follows."""
        source, index = self.source, self._index
        next_type = source.get_token_type(index + 1)
        match word:
            case "not":
                return True
            case "case":
                has_operand = self._is_operand_start(index + 1) or next_type in _SIGN_TOKEN_TYPES
                return source.get_word(index + 1) == "when" or (has_operand and index < self._last_when)
            case "when":
                return bool(self.tokens) and self.tokens[-1].token_type == TokenType.CASE
            case "where":
                return source.get_word(index - 2) == "filter" and source.get_token_type(index - 1) == TokenType.L_PAREN
            case "interval":
                return next_type in _LITERAL_TOKEN_TYPES or next_type == TokenType.L_PAREN
            case "any" | "all" | "some":
                return next_type == TokenType.L_PAREN
            case "array":
                return next_type == TokenType.L_BRACKET
            case "map":
                return next_type == TokenType.L_BRACE
            case "from":
                return self._is_operand_start(index + 1)
            case "both" | "leading" | "trailing":
                return source.get_word(index - 2) == "trim" and self._is_operand_start(index + 1)
        return next_type == TokenType.COLON_EQ

    def _read_call(self) -> bool:
        """Consume the name of a function call, and return whether an operand is expected next."""
        source, index = self.source, self._index
        name = source.get_token(index).text.lower()
        if not (name.isascii() and name.isidentifier()):
            raise source.make_error(f"there is no function called {name}", "put an operator between the name and `(`")
        if name in FORBIDDEN_FUNCTIONS:
            raise source.make_error(f"{name}() {FORBIDDEN_FUNCTIONS[name][0]}", FORBIDDEN_FUNCTIONS[name][1])
        if name == "extract":
            self._copy_tokens(3)
            return False
        inner_words = map(source.get_word, source.get_top_level_indices(source.get_bracket_span(index + 1)))
        if name in ("cast", "try_cast") or (
            name in _KEYWORD_ARGUMENT_FUNCTIONS and not _ARGUMENT_KEYWORDS.isdisjoint(inner_words)
        ):
            self._copy_tokens()
        else:
            self.functions[f"f{index}"] = name
            self._emit_placeholder(f"f{index}", index)
        return True

    def _read_chain(self) -> None:
        source, index = self.source, self._index
        segments = []
        while True:
            name = source.get_unquoted_text(range(index, index + 1))
            key = None
            if source.get_token_type(index + 1) == TokenType.L_BRACKET:
                key = self._parse_key(index + 1)
                index = source.closing_indices[index + 1]
            segments.append(NameSegment(name, key))
            if source.get_token_type(index + 1) != TokenType.DOT:
                break
            index += 2
            if not source.is_name(index):
                raise source.make_error("a name must follow `.`", 'put an unusual name in double quotes, as in a."2nd"')
        if source.get_token_type(index + 1) == TokenType.L_PAREN:
            raise source.make_error("a chain cannot be called", f"write the function first, as in {name}(…)")
        self._emit_placeholder(self.chains.setdefault(tuple(segments), f"c{len(self.chains)}"), index)

    def _parse_key(self, opening_index: int) -> tuple[str, ...]:
        parts = self.source.split_span(self.source.get_bracket_span(opening_index), TokenType.COMMA)
        if not all(parts):
            raise self.source.make_error("a key is missing between `[` and `]`", "write it as in Student[jane]")
        return tuple(map(self.source.get_unquoted_text, parts))

    def _read_operator(self) -> bool:
        """Consume tokens after an operand, and return whether another operand is expected."""
        source, index = self.source, self._index
        word, token_type = source.get_word(index), source.get_token_type(index)
        if word == "over":
            raise source.make_error(
                "a window is not supported", "use an aggregate, as in 1 + count_if(Team.points > points)"
            )
        if token_type in (TokenType.DCOLON, TokenType.ALIAS, TokenType.DOT):
            has_arguments = token_type != TokenType.DOT and source.get_token_type(index + 2) == TokenType.L_PAREN
            self._copy_tokens(source.closing_indices[index + 2] + 1 - index if has_arguments else 2)
            return False
        self._copy_tokens()
        if word == "zone":
            return source.get_word(index - 2) == "at"
        if word:
            return word in _INFIX_KEYWORDS or word in _ARGUMENT_KEYWORDS
        return token_type not in CLOSING_BRACKETS
