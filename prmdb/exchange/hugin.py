"""Reader for Hugin's NET language: discrete chance nodes and their tables."""

import math
import re
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from lark import Token

from prmdb.errors import ModelError, RefusedError, format_list
from prmdb.exchange import limits
from prmdb.exchange.network import ROUNDING_TOLERANCE, FlatNetwork
from prmdb.exchange.network_builder import NetworkBuilder, parse_probabilities
from prmdb.exchange.text import format_token_location, parse_with_grammar, read_text

# An attribute's value is a single token, since most are skipped and the rest are flat lists.
_GRAMMAR = r"""
start: _block*
_block: net | node | potential | class_
net: "net" "{" attributes "}"
class_: "class" NAME "{" (attribute | node | potential | instance)* "}"
instance: "instance" NAME ":" /[^{]+/ "{" attributes "}"
node: kind NAME "{" attributes "}"
!kind: ("discrete" | "continuous")? ("node" | "decision" | "utility" | "function")
potential: "potential" "(" names ["|" names] ")" "{" attributes "}"
names: NAME*
attributes: attribute*
attribute: NAME VALUE
NAME: /[^\W\d][\w.-]*/
VALUE: /=("(\\[\s\S]|[^"\\])*+"|%[^\n]*+|[^;"%]++)*+;/
%ignore /%[^\n]*/
%ignore /\s+/
"""
_VALUE_ITEM = re.compile(r'"((?:\\.|[^"\\])*)"|%[^\n]*|([^\s()"%]+)', re.DOTALL)
_UNSUPPORTED_FIX = "convert it to a discrete chance node with a table, or remove it"


def read_hugin(path: Path, encoding: str | None = None) -> FlatNetwork:
    """Parse the NET file at `path`. In a table, the child varies fastest, and then the last parent."""
    tree = parse_with_grammar(_GRAMMAR, read_text(path, limits.MAX_NETWORK_BYTES, encoding=encoding), path.name)
    blocks: list[Any] = list(tree.iter_subtrees_topdown())
    builder = NetworkBuilder(path.name, "potential")
    for block in blocks:
        if block.data == "instance":
            problem = f"{block.children[0]} is an instance of another class, which is not supported"
            raise RefusedError(
                format_token_location(path.name, block.children[0]), problem, "save the flattened network"
            )
        if block.data == "node":
            _add_node(builder, *block.children)
    rescaled_names = [
        name for block in blocks if block.data == "potential" and (name := _add_potential(builder, *block.children))
    ]
    if rescaled_names:
        builder.notes.append(f"The tables of {format_list(rescaled_names)} were scaled to sum to 1, as Hugin does.")
    return builder.build_network()


def _get_attributes(attributes_tree: Any) -> dict[str, str]:
    return {str(name): value[1:-1] for name, value in (attribute.children for attribute in attributes_tree.children)}


def _split_value(value: str) -> list[str]:
    """Return the strings and bare words of `value`, without its parentheses and comments."""
    items = (item[1] if item[2] is None else item[2] for item in _VALUE_ITEM.finditer(value))
    return [re.sub(r"\\(.)", r"\1", item) for item in items if item is not None]


def _add_node(builder: NetworkBuilder, kind_tree: Any, name: Token, attributes_tree: Any) -> None:
    location, attributes = format_token_location(builder.file_name, name), _get_attributes(attributes_tree)
    if (kind := " ".join(kind_tree.children).removeprefix("discrete ")) != "node":
        raise RefusedError(
            location, f"{name} is a {kind.removesuffix(' node')} node, which is not supported", _UNSUPPORTED_FIX
        )
    states = _split_value(attributes.get("states", ""))
    if not any(states):
        # Only a labelled node must have labels. The states of the other subtypes are their values.
        values, subtype = _split_value(attributes.get("state_values", "")), _split_value(attributes.get("subtype", ""))
        if subtype == ["interval"]:
            values = [f"[{lower}, {upper})" for lower, upper in pairwise(values)]
        states = ["false", "true"] if subtype == ["boolean"] else values or list(map(str, range(len(states))))
    builder.add_variable(str(name), states, location)


def _add_potential(builder: NetworkBuilder, children_tree: Any, parents_tree: Any, attributes_tree: Any) -> str | None:
    """Add the CPT of a `potential` block. Return its variable's name if its rows had to be normalized."""
    names, attributes = children_tree.children, _get_attributes(attributes_tree)
    location = format_token_location(builder.file_name, names[0]) if names else builder.file_name
    if len(names) != 1:
        raise ModelError(location, f"a potential has {len(names)} variables before the |", "give it exactly one")
    scope, shape = builder.reserve_cpt(names[0], parents_tree.children if parents_tree else [], location)
    if "data" in attributes:
        numbers_text = re.sub(r"%[^\n]*|[()]", " ", attributes["data"])
        table = parse_probabilities(numbers_text, math.prod(shape), location).reshape(shape)
    elif "model_data" in attributes:
        problem = f"{names[0]} is defined by expressions (`model_data`), which are not supported"
        raise RefusedError(location, problem, "generate its table in Hugin, and save that")
    else:
        # Hugin's default is a table of ones.
        table = np.ones(shape)
    totals = table.sum(axis=-1, keepdims=True)
    is_rescaled = (abs(totals - 1) > ROUNDING_TOLERANCE) & (totals > 0) & np.isfinite(totals)
    builder.set_cpt(scope, table / np.where(is_rescaled, totals, 1), location)
    return str(names[0]) if is_rescaled.any() else None
