"""O3PRM types: ordered lists of labels, where each label of a subtype maps to a label of its supertype."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from lark import Token

from prmdb.errors import ModelError, suggest_name
from prmdb.exchange.declarations import infer_typed_states
from prmdb.exchange.limits import check_limit
from prmdb.exchange.o3prm.syntax import O3Module
from prmdb.exchange.text import parse_integer
from prmdb.model.limits import MAX_STATES


class O3Type:
    """A discrete type.

    `supertype_indices` maps each label index to one in `supertype`. `boundaries` are the interval endpoints of a real
    type.
    """

    def __init__(self, name: str, labels: Sequence[str], boundaries: Sequence[float] = ()) -> None:
        self.name, self.boundaries = name, boundaries
        self.labels = tuple(map(str, labels))
        self.states = infer_typed_states(self.labels)
        self.supertype: O3Type | None = None
        self.supertype_indices: Sequence[int] = ()
        self._label_indices = {label: index for index, label in enumerate(self.labels)}

    def get_ancestors(self) -> list[O3Type]:
        """Return this type, followed by its supertypes from nearest to farthest."""
        return [self, *(self.supertype.get_ancestors() if self.supertype else [])]

    def map_to_supertype(self, supertype: O3Type) -> list[int]:
        """Return, for each label, the index of the corresponding label of the ancestor `supertype`."""
        indices = list(range(len(self.labels)))
        for subtype in self.get_ancestors()[: self.get_ancestors().index(supertype)]:
            indices = [subtype.supertype_indices[index] for index in indices]
        return indices

    def get_label_index(self, label: Token, module: O3Module) -> int:
        """Return the index of `label`. For a real type, a number selects the interval that contains it."""
        if self.boundaries and label.type == "NUMBER" and self.boundaries[0] <= float(label) <= self.boundaries[-1]:
            return min(bisect_right(self.boundaries, float(label)), len(self.labels)) - 1
        if label not in self._label_indices:
            raise ModelError(
                module.get_location(label), f"{label} is not a label of {self.name}", suggest_name(label, self.labels)
            )
        return self._label_indices[label]


BOOLEAN_TYPE = O3Type("boolean", ("false", "true"))


def parse_finite_number(token: Token, module: O3Module) -> float:
    if not math.isfinite(number := float(token)):
        raise ModelError(module.get_location(token), "this number is too large", "correct it")
    return number


def read_type(name: str, tree: Any, module: O3Module, supertype: O3Type | None = None) -> O3Type:
    """Build the type `name` from `tree`: an integer range, real intervals, labels, or an extension of `supertype`."""
    tokens = tree.children[1::2] if supertype else tree.children
    location = module.get_location(tokens[0])
    check_limit(MAX_STATES, len(tokens), "labels", location)
    if tree.data == "range":
        first, last = (parse_integer(token, location) for token in tokens)
        check_limit(MAX_STATES, last - first + 1, "labels", location)
        if first > last:
            raise ModelError(location, f"there are no numbers from {first} to {last}", "put the lower one first")
        return O3Type(name, list(map(str, range(first, last + 1))))
    if tree.data == "intervals":
        boundaries = sorted({parse_finite_number(token, module) for token in tokens})
        if len(boundaries) < max(len(tokens), 2):
            raise ModelError(
                location, "a real type needs at least two boundaries, all distinct", "correct the boundaries"
            )
        labels = [
            f"[{_format_boundary(low)};{_format_boundary(high)}{']' if high == boundaries[-1] else '['}"
            for low, high in pairwise(boundaries)
        ]
        return O3Type(name, labels, boundaries)
    if len(set(tokens)) < len(tokens):
        raise ModelError(location, f"{name} has a label twice", "list each once")
    o3_type = O3Type(name, tokens)
    if supertype:
        o3_type.supertype, o3_type.supertype_indices = (
            supertype,
            [supertype.get_label_index(token, module) for token in tree.children[2::2]],
        )
    return o3_type


def _format_boundary(number: float) -> str:
    return repr(number).removesuffix(".0")
