"""Reader and writer for BIF, the Bayesian network interchange format."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby, product, starmap
from pathlib import Path
from typing import Any

import numpy as np
from lark import Token

from prmdb.errors import ModelError, format_list
from prmdb.exchange import limits
from prmdb.exchange.network import (
    FactorBatch,
    FlatFactor,
    FlatNetwork,
    factorize_objects,
    format_factors,
    format_table_rows,
    join_lines,
    normalize_cpt,
    take_texts,
)
from prmdb.exchange.network_builder import NetworkBuilder, parse_probabilities
from prmdb.exchange.text import format_token_location, parse_integer, parse_with_grammar, read_text
from prmdb_sql.views import deduplicate_names

# For speed, a list of numbers is a single token, and so is a simple row: these make up most of a file.
_GRAMMAR = r"""
start: (network | variable | probability)*
network: "network" WORD* "{" properties "}"
variable: "variable" name "{" properties "type" "discrete" "[" COUNT "]" "{" words "}" ";" properties "}"
properties: PROPERTY*
probability: "probability" "(" names ["|" [names]] ")" "{" (row | plain_row | table | default | PROPERTY)* "}"
row: "(" words ")" NUMBER_LIST+ ";"
plain_row: PLAIN_ROW
table: "table" NUMBER_LIST+ ";"
default: "default" NUMBER_LIST+ ";"
name: WORD+
!names: WORD (","? WORD)*
!words: (WORD | INTERVAL) (","? (WORD | INTERVAL))*
INTERVAL.2: /[(\[\]] *[-+.0-9EeIinf]+ *[,;] *[-+.0-9EeIinf]+ *[)\[\]]/
WORD: /"[^"\x00-\x1f\ufffd]+"|([^\s\x00-\x1f\x7f-\x9f\ufffd,;{}()|"\/]|\/(?![\/*]))+/
PLAIN_ROW.2: /\(\w[\w.]*(, ?\w[\w.]*)*\) *[-+.0-9][-+.0-9eE, ]*;/
COUNT: /[0-9]+/
NUMBER_LIST: /[-+.0-9][-+.0-9eE,\s]*/
PROPERTY: /property\b("[^"\n]*"|[^;"])*;/
COMMENT.2: /\/\/[^\n]*/ | /\/\*[\s\S]*?\*\//
%ignore COMMENT
%ignore /\s+/
"""
# JavaBayes stores evidence as `property "observed STATE";`, with or without the quotes.
_OBSERVED_PROPERTY = re.compile(r"""property[\s"]+observed[\s"=]+(.*?)[\s"]*;""", re.DOTALL)
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_.]*")
_KEYWORDS = {"network", "variable", "probability", "property", "type", "discrete", "table", "default"}


def read_bif(path: Path, encoding: str | None = None) -> FlatNetwork:
    """Parse the BIF file at `path` into a directed network."""
    text = read_text(path, limits.MAX_NETWORK_BYTES, encoding=encoding)
    blocks: list[Any] = parse_with_grammar(_GRAMMAR, text, path.name).children
    builder = NetworkBuilder(path.name, "probability")
    for block in blocks:
        if block.data == "variable":
            _add_variable(builder, *block.children)
    for block in blocks:
        if block.data == "probability":
            _add_cpt(builder, *(child for child in block.children if getattr(child, "type", None) != "PROPERTY"))
    return builder.build_network()


def _split_words(tokens: Sequence[Token]) -> list[str]:
    """Read `tokens` as a list in which every word is an item, as in `{low high}`."""
    return [token.strip('"') for token in tokens if token != ","]


def _split_phrases(tokens: Sequence[Token]) -> list[str]:
    """Read `tokens` as a list in which only commas separate items, as in `{very low, very high}`."""
    return [" ".join(_split_words(list(words))) for is_comma, words in groupby(tokens, ",".__eq__) if not is_comma]


def _split_items(tokens: Sequence[Token], expected_count: int) -> list[str]:
    """Return the phrases of `tokens` if there are `expected_count` of them, and otherwise its words."""
    phrases = _split_phrases(tokens)
    return phrases if len(phrases) == expected_count else _split_words(tokens)


def _split_names(builder: NetworkBuilder, tokens: Sequence[Token]) -> list[str]:
    """Return the variable names in `tokens`. A phrase that is not a variable is read as separate words."""
    phrases = [list(words) for is_comma, words in groupby(tokens, ",".__eq__) if not is_comma]
    return [
        name
        for words in map(_split_words, phrases)
        for name in ([" ".join(words)] if " ".join(words) in builder.variable_indices else words)
    ]


def _split_entry(entry: Any, parent_count: int) -> tuple[list[str], str, Token]:
    """Return the parent state labels of a probability `entry` (if any), its numbers as text, and its first token."""
    first_child = entry.children[0]
    if entry.data == "plain_row":
        labels, _, numbers_text = first_child[1:-1].partition(")")
        return labels.replace(",", " ").split(), numbers_text, first_child
    if entry.data == "row":
        return _split_items(first_child.children, parent_count), " ".join(entry.children[1:]), first_child.children[0]
    return [], " ".join(entry.children), first_child


def _add_variable(
    builder: NetworkBuilder,
    name_tree: Any,
    leading_properties: Any,
    count_token: Token,
    states_tree: Any,
    trailing_properties: Any,
) -> None:
    (name,), location = (
        _split_phrases(name_tree.children),
        format_token_location(builder.file_name, name_tree.children[0]),
    )
    states = _split_items(states_tree.children, state_count := parse_integer(count_token, location))
    if not len(states) == len(set(states)) == state_count:
        problem = (
            f"{name} should have {count_token} states, and lists {len(set(states))} different ones of {len(states)}"
        )
        fix = "list each state once, and correct the count"
        raise ModelError(format_token_location(builder.file_name, count_token), problem, fix)
    builder.add_variable(name, states, location)
    for token in (*leading_properties.children, *trailing_properties.children):
        if observed := _OBSERVED_PROPERTY.fullmatch(token):
            builder.add_observation(name, observed[1], format_token_location(builder.file_name, token))


def _add_cpt(builder: NetworkBuilder, names_tree: Any, parents_tree: Any, *entries: Any) -> None:
    """Build a CPT from the `entries` of its block. Without a `|`, the first name is the child."""
    location = format_token_location(builder.file_name, names_tree.children[0])
    name, *parent_names = _split_names(builder, names_tree.children)
    if parents_tree and parent_names:
        raise ModelError(
            location, f"there is no variable {' '.join([name, *parent_names])}", "put one variable before the |"
        )
    scope, shape = builder.reserve_cpt(
        name, _split_names(builder, parents_tree.children) if parents_tree else parent_names, location
    )
    table, line_numbers = np.zeros(shape), np.zeros(shape[:-1], np.int64)
    for entry in sorted(entries, key=lambda entry: entry.data == "default"):
        labels, numbers_text, first_token = _split_entry(entry, len(scope) - 1)
        entry_location = format_token_location(builder.file_name, first_token)
        values = parse_probabilities(
            numbers_text, math.prod(shape) if entry.data == "table" else shape[-1], entry_location
        )
        row_selector: Any = line_numbers == 0 if entry.data == "default" else ...
        if labels:
            row_selector = builder.get_state_indices(labels, scope[:-1], entry_location)
        elif entry.data == "table":
            values = np.moveaxis(values.reshape(shape[-1], *shape[:-1]), 0, -1)
        if line_numbers[row_selector].any():
            raise ModelError(entry_location, "these probabilities are defined twice", "remove the duplicate entry")
        table[row_selector], line_numbers[row_selector] = values, first_token.line or 1
    if not line_numbers.all():
        missing = zip(scope, np.unravel_index(line_numbers.argmin(), line_numbers.shape), strict=False)
        states = format_list(builder.variables[parent].states[state] for parent, state in missing)
        raise ModelError(location, f"{name} has no probabilities for ({states})", "add them, or a `default`")
    table = normalize_cpt(table, lambda row: f"{builder.file_name}:{line_numbers.flat[row]}")
    builder.factors[scope[-1]] = FlatFactor(scope, table, location)


def _sanitize_identifier(text: str, is_state: bool) -> str:
    """Convert `text` to an identifier that every BIF reader accepts. Only a state may be an integer."""
    if _IDENTIFIER.fullmatch(text) and text not in _KEYWORDS:
        return text
    if is_state and re.fullmatch(r"0|-?[1-9][0-9]{0,8}", text):
        return text
    identifier = re.sub(r"[^A-Za-z0-9_.]+", "_", re.sub(r"[^\0-\x7f]", lambda match: f"u{ord(match[0]):04X}", text))
    return identifier if re.match("[A-Za-z_]", identifier) and identifier not in _KEYWORDS else f"_{identifier}"


def _make_unique_identifiers(texts: Sequence[str], is_state: bool) -> list[str]:
    """Sanitize `texts` and make the results unique. In a conflict, a text that was already valid keeps its spelling."""
    identifiers = [_sanitize_identifier(text, is_state) for text in texts]
    order = sorted(range(len(texts)), key=lambda index: identifiers[index] != texts[index])
    unique_by_index = dict(zip(order, deduplicate_names([identifiers[index] for index in order]), strict=True))
    # State labels are case-sensitive; variable names are not.
    return (
        identifiers
        if is_state and len(set(identifiers)) == len(identifiers)
        else [unique_by_index[index] for index in range(len(texts))]
    )


def sanitize_names(network: FlatNetwork) -> FlatNetwork:
    """Return `network` with variable names and state labels that every BIF reader accepts."""
    states = {labels: tuple(_make_unique_identifiers(labels, True)) for labels in set(network.states)}
    return network._replace(
        names=_make_unique_identifiers(network.names, False), states=list(map(states.__getitem__, network.states))
    )


def format_bif(network: FlatNetwork) -> Iterator[str]:
    """Yield the BIF text of `network` in chunks.

    It must be directed and have passed through `sanitize_names`. In a batch, each axis must have one list of states.
    """
    yield "network ground {\n}\n"
    domains, domain_ids = factorize_objects(network.states)
    types = take_texts((f"[ {len(states)} ] {{ {', '.join(states)} }}" for states in domains), domain_ids)
    yield from join_lines(map("variable {} {{\n  type discrete {};\n}}\n".format, network.names, types, strict=True))
    yield from format_factors(network.batches, partial(_format_cpts, network, np.array(network.names, object)))


def _format_cpts(network: FlatNetwork, names: Any, batch: FactorBatch) -> list[str]:
    parent_states = [network.states[parent] for parent in batch.scopes[0, :-1]]
    prefixes = [f"({', '.join(states)})" for states in product(*parent_states)] if parent_states else ["table"]
    # Sanitized labels contain no braces.
    format_body = "".join(f"  {prefix} {{}};\n" for prefix in prefixes).format
    bodies = take_texts(starmap(format_body, format_table_rows(batch.tables, ", ")), batch.table_ids)
    parents_pattern = f" | {', '.join(['{}'] * len(parent_states))}" if parent_states else ""
    pattern = "probability ( {}" + parents_pattern + " ) {{\n{}}}\n"
    return list(map(pattern.format, *names[np.roll(batch.scopes.T, 1, axis=0)].tolist(), bodies, strict=True))
