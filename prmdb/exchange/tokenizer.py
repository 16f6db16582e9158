"""Tokenizer for whitespace-separated numeric files, such as UAI.

Counts in the file determine what follows them, so the format has no context-free grammar.
"""

import math
import re
from itertools import chain
from typing import Any

import numpy as np

from prmdb.arrays import BoolArray, FloatArray, IntArray, compute_offsets, concat_ints, concat_ranges
from prmdb.errors import ModelError
from prmdb.exchange.network import factorize_objects
from prmdb.exchange.text import parse_integer
from prmdb.model.tokens import format_excerpt

_CHUNK = re.compile(r".{1,1000000}[^\n]*\n?", re.DOTALL)
_COMMENT = re.compile(r"#[^\n]*")


class NumericTokenStream:
    """A cursor over the tokens of a file.

    `values` holds each token as a float, or NaN if it is not numeric. The text of a token is recovered only on demand,
    as for an error message. `position` is the index of the next token.
    The `description` parameter of a method names the expected token in errors.
    """

    def __init__(self, text: str, file_name: str) -> None:
        values, tokens_per_line = [np.zeros(0)], []
        for chunk in _CHUNK.finditer(text):
            # Most lines of a large network recur, so each distinct one is parsed once.
            texts, line_ids = factorize_objects(_COMMENT.sub("", chunk[0]).removesuffix("\n").split("\n"))
            lines = list(map(str.split, texts))
            sizes = np.fromiter(map(len, lines), np.int64)
            tokens_per_line.append(sizes[line_ids])
            token_indices = concat_ranges(compute_offsets(sizes)[line_ids], sizes[line_ids])
            values.append(_parse_floats(list(chain.from_iterable(lines)))[token_indices])
        self.values = np.concatenate(values)
        self._text, self._file_name, self._line_offsets, self.position = (
            text,
            file_name,
            compute_offsets(concat_ints(*tokens_per_line)),
            0,
        )

    def _get_line_numbers(self, token_indices: IntArray | int) -> IntArray:
        return np.maximum(
            np.searchsorted(self._line_offsets, np.minimum(token_indices, len(self.values) - 1), "right"), 1
        )

    def _get_token_text(self, token_index: int) -> str:
        line_index = int(self._get_line_numbers(token_index)) - 1
        return (
            self._text.split("\n", line_index + 1)[line_index]
            .partition("#")[0]
            .split()[token_index - self._line_offsets[line_index]]
        )

    def get_location(self, token_index: int | None = None) -> str:
        """Return the file name and line of the token at `token_index`, or else of the last token consumed."""
        return f"{self._file_name}:{self._get_line_numbers(self.position - 1 if token_index is None else token_index)}"

    def match_integers(self, token_indices: IntArray, minimum: Any, maximum: Any) -> tuple[IntArray, BoolArray]:
        """Return the tokens at `token_indices` as integers, and whether each is from `minimum` to `maximum`.

        A token that is not, or that is past the end, gives 0. No token is consumed.
        """
        values = self.values.take(token_indices, mode="clip")
        is_valid = (token_indices < len(self.values)) & (values == np.floor(values))
        is_valid &= (minimum <= values) & (values <= maximum)
        return np.where(is_valid, values, 0).astype(np.int64), is_valid

    def _consume_tokens(self, count: int, description: str) -> int:
        """Advance by `count` tokens, and return the index of the first."""
        self.position += count
        if self.position > len(self.values):
            raise ModelError(
                self.get_location(),
                f"the file ends where {description} should be",
                "check that the file is not truncated",
            )
        return self.position - count

    def read_token(self, description: str) -> str:
        return self._get_token_text(self._consume_tokens(1, description))

    def read_integer(self, description: str, minimum: int = 0, maximum: float = math.inf) -> int:
        """Consume one token, which must be an integer from `minimum` to `maximum`."""
        value = self.values.item(token_index := self._consume_tokens(1, description))
        number = (
            int(value)
            if value.is_integer() and abs(value) < 1e15
            else parse_integer(self._get_token_text(token_index), self.get_location())
        )
        if not minimum <= number <= maximum:
            fix = f"write {minimum} or more" if maximum == math.inf else f"write a number from {minimum} to {maximum}"
            raise ModelError(self.get_location(), f"{description} cannot be {number}", fix)
        return number

    def read_integers(self, count: int, description: str, minimum: int, maximum: int) -> IntArray:
        """Consume `count` tokens, each of which must be an integer from `minimum` to `maximum`."""
        numbers, is_valid = self.match_integers(self.position + np.arange(count), minimum, maximum)
        self.position += count_leading_true(is_valid)
        if not is_valid.all():
            self.read_integer(description, minimum, maximum)
        return numbers

    def read_tables(self, sizes: IntArray) -> IntArray:
        """Consume one size-prefixed table for each of `sizes`, and return the index of each one's first entry."""
        first_index, offsets = self.position, self.position + compute_offsets(sizes + 1)
        is_valid = self.match_integers(offsets[:-1], sizes, sizes)[1] & (offsets[1:] <= len(self.values))
        self.position = int(offsets[valid_count := count_leading_true(is_valid)])
        if valid_count < len(sizes):
            size = int(sizes[valid_count])
            self._consume_tokens(self.read_integer("this table's size", size, size), "a table's entries")
        entries = self.values[first_index : self.position]
        if (is_invalid := ~((entries >= 0) & (entries < math.inf))).any():
            self.position = first_index + int(is_invalid.argmax()) + 1
            problem = f"{format_excerpt(self._get_token_text(self.position - 1))} is not a finite number, zero or more"
            raise ModelError(self.get_location(), problem, "correct it; logarithms are not read")
        return offsets[:-1] + 1

    def check_exhausted(self) -> None:
        """Raise ModelError if any token remains."""
        if self.position < len(self.values):
            problem = f"{format_excerpt(self.read_token('more'))} comes after the end"
            raise ModelError(self.get_location(), problem, "correct the counts above it")


def count_leading_true(mask: BoolArray) -> int:
    """Return the index of the first false element of `mask`, or its length if there is none."""
    return int(np.append(mask, False).argmin())


def _parse_floats(tokens: list[str]) -> FloatArray:
    """Parse each distinct token once: most tokens recur, and a lookup is faster than parsing."""
    value_by_token = {token: _parse_float_or_nan(token) for token in set(tokens)}
    return np.fromiter(map(value_by_token.__getitem__, tokens), float, len(tokens))


def _parse_float_or_nan(token: str) -> float:
    try:
        return float(token)
    except ValueError:
        return math.nan
