"""The distribution of a sum of independent terms, as a balanced tree of direct convolutions in linear space.

Probabilities below `MIN_PROBABILITY` are dropped at each node. A node then has about 50 standard deviations of values,
so each level of the tree takes time linear in the variance of the sum. No subtraction occurs, so the only other error
is relative rounding.
"""

from typing import NamedTuple

import numpy as np

from prmdb.arrays import FloatArray, IntArray, iter_group_indices
from prmdb.budget import check_deadline

# Its square is a normal float64, so no product underflows.
MIN_PROBABILITY = 1e-150
# Up to this many values, one NumPy call for each value of a batch of nodes is faster than one for each node.
_MAX_BATCHED_WIDTH = 32


class Window(NamedTuple):
    """The probabilities of the consecutive values from `start`."""

    start: int
    probabilities: FloatArray


def _drop_negligible(probabilities: FloatArray) -> FloatArray:
    probabilities[probabilities < MIN_PROBABILITY] = 0
    return probabilities


def _trim_window(start: int, probabilities: FloatArray) -> Window:
    support = np.flatnonzero(_drop_negligible(probabilities))
    return Window(start + int(support[0]), probabilities[support[0] : support[-1] + 1])


def _convolve_columns(nodes: FloatArray) -> FloatArray:
    """Convolve each even column of `nodes` with the next one."""
    left, right, width = nodes[:, ::2].copy(), nodes[:, 1::2].copy(), len(nodes)
    parents = np.zeros((2 * width - 1, left.shape[1]))
    for value in range(width):
        parents[value : value + width] += left[value] * right
    return _drop_negligible(parents)


def _differentiate_columns(nodes: FloatArray, parent_gradients: FloatArray) -> FloatArray:
    """Return the gradient with respect to `nodes`, given that with respect to `_convolve_columns(nodes)`."""
    gradients, width = np.empty_like(nodes), len(nodes)
    for side in range(2):
        siblings = nodes[:, 1 - side :: 2].copy()
        for value in range(width):
            gradients[value, side::2] = np.einsum("vn,vn->n", parent_gradients[value : value + width], siblings)
    return _drop_negligible(gradients)


class _BatchedSubtrees:
    """The lowest levels for `leaves`, which has a row for each value and a column for each term."""

    def __init__(self, leaves: FloatArray) -> None:
        self._levels: list[tuple[FloatArray, int]] = []
        self.roots = _drop_negligible(leaves)
        while len(self.roots) <= _MAX_BATCHED_WIDTH and (node_count := self.roots.shape[1]) > 1:
            # An odd node is paired with the constant 0.
            nodes = np.hstack([self.roots, np.eye(len(self.roots), node_count % 2)])
            self._levels.append((nodes, node_count))
            self.roots = _convolve_columns(nodes)

    def compute_leaf_gradients(self, gradients: FloatArray) -> FloatArray:
        """Return the gradient with respect to the leaves, given the `gradients` with respect to `roots`."""
        for nodes, node_count in reversed(self._levels):
            gradients = _differentiate_columns(nodes, gradients)[:, :node_count]
        return gradients


class TermLayout:
    """The values of independent terms, concatenated. Term i has the distinct `values` at which `term_ids` is i.

    Args:
        term_ids: The term of each element, ascending from 0.
        values: Non-negative integers.
    """

    def __init__(self, term_ids: IntArray, values: IntArray) -> None:
        self.term_ids, self.values = term_ids, values
        self.starts = np.searchsorted(term_ids, np.arange(term_ids[-1] + 1))
        # Terms whose largest values have the same bit length are padded to one array.
        bit_lengths = np.frexp(np.maximum.reduceat(values, self.starts))[1].astype(np.int64)
        self.batches = [
            (elements, np.unique(term_ids[elements], return_inverse=True)[1])
            for elements in iter_group_indices(bit_lengths[term_ids])
        ]


class ProductTree:
    """The partial sums of the terms of `layout`, whose elements have the normalized `probabilities`."""

    def __init__(self, layout: TermLayout, probabilities: FloatArray) -> None:
        self._layout, self._subtrees = layout, []
        for elements, columns in layout.batches:
            leaves = np.zeros((layout.values[elements].max() + 1, columns[-1] + 1))
            leaves[layout.values[elements], columns] = probabilities[elements]
            self._subtrees.append(_BatchedSubtrees(leaves))
        # Node i is merged with node i ^ 1, and their parent is appended, so the last node is the root.
        self._nodes = [Window(0, root) for subtrees in self._subtrees for root in subtrees.roots.T.copy()]
        self._leaf_count = len(self._nodes)
        for index in range(self._leaf_count - 1):
            check_deadline("convolving the terms of a sum")
            left, right = self._nodes[2 * index : 2 * index + 2]
            self._nodes.append(
                _trim_window(left.start + right.start, np.convolve(left.probabilities, right.probabilities))
            )
        self.root = self._nodes[-1]

    def compute_gradients(self, root_gradient: FloatArray) -> FloatArray:
        """Return the gradient of `root_gradient @ root.probabilities` with respect to each element's probability."""
        gradients = [root_gradient] * len(self._nodes)
        for index in reversed(range(self._leaf_count - 1)):
            check_deadline("computing the marginals of the terms of a sum")
            left, right = self._nodes[2 * index : 2 * index + 2]
            parent = self._nodes[self._leaf_count + index]
            padded = np.zeros(len(left.probabilities) + len(right.probabilities) - 1)
            padded[parent.start - left.start - right.start :][: len(parent.probabilities)] = _drop_negligible(
                gradients[self._leaf_count + index]
            )
            gradients[2 * index] = np.correlate(padded, right.probabilities)
            gradients[2 * index + 1] = np.correlate(padded, left.probabilities)

        element_gradients, first_node = np.empty(len(self._layout.values)), 0
        for (elements, columns), subtrees in zip(self._layout.batches, self._subtrees, strict=True):
            last_node = first_node + subtrees.roots.shape[1]
            leaf_gradients = subtrees.compute_leaf_gradients(
                _drop_negligible(np.column_stack(gradients[first_node:last_node]))
            )
            element_gradients[elements], first_node = leaf_gradients[self._layout.values[elements], columns], last_node
        return element_gradients
