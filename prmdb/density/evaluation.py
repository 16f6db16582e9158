"""Evaluation of expressions on NumPy arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from prmdb.density.expressions import Expression, sort_subexpressions
from prmdb.operators import OPERATORS


class Evaluator:
    """Evaluates `roots` together. It computes each subexpression once, and frees its array after the last use."""

    def __init__(self, roots: Sequence[Expression]) -> None:
        self._roots = tuple(roots)
        nodes = sort_subexpressions(roots)
        last_readers = {operand: node for node in nodes for operand in node.operands}
        root_set = set(roots)
        self._steps = [
            (node, {operand for operand in node.operands if last_readers[operand] is node} - root_set) for node in nodes
        ]

    def __call__(self, get_leaf_value: Callable[[Expression], Any]) -> list[Any]:
        """Return the value of each root. The values of the leaves broadcast, so a result may be a scalar.

        An invalid operation gives NaN or an infinity, with no warning.
        """
        values: dict[Expression, Any] = {}
        with np.errstate(all="ignore"):
            for node, dead_operands in self._steps:
                if node.operands:
                    values[node] = OPERATORS[node.operator](*(values[operand] for operand in node.operands))
                else:
                    values[node] = np.float64(node.value) if node.is_constant else get_leaf_value(node)
                for operand in dead_operands:
                    del values[operand]
        return [values[root] for root in self._roots]
