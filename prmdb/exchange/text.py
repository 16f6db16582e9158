"""Helpers to read a text file and parse it with Lark, with errors that report the line number."""

import zlib
from functools import cache
from pathlib import Path

from lark import Lark, Token, Tree, UnexpectedInput, UnexpectedToken

from prmdb.errors import ModelError, format_list
from prmdb.exchange.limits import SIZE_LIMIT_FIX, check_limit
from prmdb.model.tokens import format_excerpt
from prmdb.source.text_files import open_binary, resolve_encoding

_MAX_DIGITS = 15


def read_text(path: Path, max_bytes: int, fix: str = SIZE_LIMIT_FIX, encoding: str | None = None) -> str:
    """Read and decode the optionally gzipped file `path`. Raise RefusedError with `fix` if it exceeds `max_bytes`."""
    try:
        with open_binary(path) as file:
            content = file.read(max_bytes + 1)
        check_limit(max_bytes, len(content), "bytes", str(path), fix)
        encoding = resolve_encoding(path, encoding)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ModelError(
            str(path), f"cannot read the file: {cause}", "check the path, and that the file is not truncated"
        ) from None
    # A comment may be in any encoding. Outside comments, every reader rejects the replacement character.
    return content.decode(encoding, errors="replace").removeprefix("\ufeff")


@cache
def _get_parser(grammar: str) -> Lark:
    return Lark(grammar, parser="lalr")


def parse_with_grammar(grammar: str, text: str, file_name: str, first_line: int = 1) -> Tree:
    """Parse `text` with the LALR `grammar`.

    Raises:
        ModelError: On a syntax error, located in `file_name` as if `text` started on `first_line`.
    """
    parser = _get_parser(grammar)
    try:
        return parser.parse(text)
    except UnexpectedInput as error:
        is_token = isinstance(error, UnexpectedToken)
        is_end = isinstance(error, UnexpectedToken) and error.token.type == "$END"
        actual = "the end" if is_end else format_excerpt(text[error.pos_in_stream :].partition("\n")[0], 30)
        patterns = {
            terminal.name: terminal.pattern
            for terminal in parser.terminals
            if terminal.name not in parser.ignore_tokens
        }
        terminal_names = (getattr(error, "accepts" if is_token else "allowed") or set()) & patterns.keys()
        expected = sorted(
            f"`{patterns[name].value}`" if patterns[name].type == "str" else f"a {name.lower().replace('_', ' ')}"
            for name in terminal_names
        )
        location = f"{file_name}:{first_line + max(error.line, 1) - 1}"
        raise ModelError(location, f"a syntax error at {actual}", f"write one of {format_list(expected)}") from None


def format_token_location(file_name: str, token: Token) -> str:
    return f"{file_name}:{token.line}"


def parse_integer(text: str, location: str) -> int:
    digits = text[1:] if text[0] in "+-" else text
    if not (digits.isascii() and digits.isdigit() and len(digits) <= _MAX_DIGITS):
        raise ModelError(
            location, f"{format_excerpt(text)} is not a whole number of up to {_MAX_DIGITS} digits", "correct it"
        )
    return int(text)
