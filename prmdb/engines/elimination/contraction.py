"""The sum-product of one wide bucket as pairwise tensor contractions, and its derivatives.

A tensor is a flat array over a subset of the bucket's axes, in their order. That subset is a bit mask.
"""

import math
from collections.abc import Container, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

from prmdb.arrays import FloatArray, IntArray

# NumPy is slow if its innermost loop is shorter than this. The last axes are then merged into a block.
_MIN_LOOP_CELLS, _MIN_BLOCK_CELLS, _MAX_BLOCK_CELLS = 12, 24, 256
# Below this many cells, merging costs more than it saves.
_MIN_MERGED_CELLS = 2**11

# The indices of the two operands of each product, and the mask of its result.
type Products = Sequence[tuple[int, int, int]]


class Tensor(NamedTuple):
    mask: int
    values: FloatArray


def count_cells(shape: Sequence[int], mask: int) -> int:
    return math.prod([size for axis, size in enumerate(shape) if mask >> axis & 1])


def plan_products(shape: Sequence[int], masks: Sequence[int]) -> list[tuple[int, int, int]]:
    """Return the two operands and the mask of each product that combines the tensors with `masks` into one.

    A product's index follows those of the tensors. The smallest tensor goes first, with its cheapest partner.
    """
    all_masks, products = list(masks), []
    sizes = {index: count_cells(shape, mask) for index, mask in enumerate(masks)}
    while len(sizes) > 1:
        first = min(sizes, key=sizes.__getitem__)
        del sizes[first]
        axes = [(1 << axis, size) for axis, size in enumerate(shape) if all_masks[first] >> axis & 1]
        size, second = min(
            (size * math.prod([axis_size for bit, axis_size in axes if not all_masks[index] & bit]), index)
            for index, size in sizes.items()
        )
        del sizes[second]
        sizes[len(all_masks)] = size
        all_masks.append(all_masks[first] | all_masks[second])
        products.append((first, second, all_masks[-1]))
    return products


class Contractor:
    """Contracts tensors. It reuses its temporary arrays, since new memory costs more than the arithmetic."""

    def __init__(self) -> None:
        self._buffers = [np.empty(0)] * 3

    def _get_buffer(self, index: int, shape: Sequence[int]) -> FloatArray:
        if len(self._buffers[index]) < (cell_count := math.prod(shape)):
            self._buffers[index] = np.empty(cell_count)
        return self._buffers[index][:cell_count].reshape(shape)

    def contract_tensors(
        self, shape: Sequence[int], left: Tensor, right: Tensor, mask: int, out: FloatArray | None = None
    ) -> Tensor:
        """Multiply `left` and `right`, and sum out the axes that are not in `mask`, into `out` if it is given."""
        out = np.empty(count_cells(shape, mask)) if out is None else out
        # Each axis has a pattern, whose bits say which of the operands and the result have it.
        axes = [
            (pattern, size)
            for axis, size in enumerate(shape)
            if (pattern := (left.mask >> axis & 1) | (right.mask >> axis & 1) << 1 | (mask >> axis & 1) << 2)
        ]
        arrays, result_indices = [left.values, right.values, out], None
        if block := _choose_block(axes):
            block_pattern = 0
            for bit, array in enumerate(arrays):
                indices = _index_block(tuple((pattern >> bit & 1, size) for pattern, size in block))
                block_pattern |= bool(indices[-1]) << bit
                if 1 < (own_size := indices[-1] + 1) < len(indices):
                    arrays[bit] = self._get_buffer(bit, (len(array) // own_size, len(indices)))
                    if array is out:
                        result_indices = indices
                    else:
                        array.reshape(-1, own_size).take(indices, axis=1, out=arrays[bit], mode="clip")
            axes[-len(block) :] = [(block_pattern, len(indices))]
        runs = _merge_runs(axes)
        labels = [[label for label, (pattern, _) in enumerate(runs) if pattern >> bit & 1] for bit in range(3)]
        first, second, result = (
            array.reshape([runs[label][1] for label in array_labels])
            for array, array_labels in zip(arrays, labels, strict=True)
        )
        np.einsum(first, labels[0], second, labels[1], labels[2], out=result)
        if result_indices is not None:
            summation = np.eye(result_indices[-1] + 1)[result_indices]
            np.matmul(arrays[2], summation, out=out.reshape(len(arrays[2]), -1))
        return Tensor(mask, out)

    def multiply_operands(self, shape: Sequence[int], tensors: Sequence[Tensor], products: Products) -> list[Tensor]:
        """Return `tensors`, followed by the result of each of `products`."""
        results = list(tensors)
        for first, second, mask in products:
            results.append(self.contract_tensors(shape, results[first], results[second], mask))
        return results

    def differentiate_products(
        self,
        shape: Sequence[int],
        tensors: Sequence[Tensor],
        products: Products,
        gradient: Tensor,
        kept: Container[int],
    ) -> list[Tensor]:
        """Return the gradient with respect to each of `tensors`, given that for the result of the last of `products`.

        The values of a tensor may be overwritten, unless its index is in `kept`.
        """
        operands = self.multiply_operands(shape, tensors, products[:-1])
        gradients = {len(operands): gradient}
        for index, (*pair, _) in reversed(list(enumerate(products, len(tensors)))):
            smaller, larger = sorted(pair, key=lambda operand: len(operands[operand].values))
            gradient, (mask, values) = gradients.pop(index), operands[larger]
            gradients[smaller] = self.contract_tensors(shape, operands[larger], gradient, operands[smaller].mask)
            out = None if larger in kept else values
            gradients[larger] = self.contract_tensors(shape, operands[smaller], gradient, mask, out)
        return [gradients[index] for index in range(len(tensors))]


def _merge_runs(axes: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Merge the consecutive `axes` that have one pattern."""
    return [(pattern, math.prod([size for _, size in run])) for pattern, run in groupby(axes, lambda axis: axis[0])]


def _choose_block(axes: Sequence[tuple[int, int]]) -> Sequence[tuple[int, int]]:
    """Return the last `axes` that are to become one, by repeating the values of the tensors that lack some."""
    if math.prod([size for _, size in axes]) < _MIN_MERGED_CELLS or _merge_runs(axes)[-1][1] >= _MIN_LOOP_CELLS:
        return ()
    cell_count, start = 1, len(axes)
    while start and cell_count < _MIN_BLOCK_CELLS and cell_count * axes[start - 1][1] <= _MAX_BLOCK_CELLS:
        start -= 1
        cell_count *= axes[start][1]
    return axes[start:]


@lru_cache(1024)
def _index_block(axes: tuple[tuple[int, int], ...]) -> IntArray:
    """Return a tensor's index in each cell of a block, given whether the tensor has each axis, and that axis's size."""
    present_shape = [size if is_present else 1 for is_present, size in axes]
    return np.broadcast_to(
        np.arange(math.prod(present_shape)).reshape(present_shape), [size for _, size in axes]
    ).ravel()
