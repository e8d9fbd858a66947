"""Scale blocks: the rectangles of elements that share a scale.

The *grid* is the tensor with one value for each block, such as the scales or the zero points.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

WHOLE = -1  # as a block's length: the block spans the whole axis
# A block's rows and columns, either of which may be WHOLE. None means one block for the whole
# tensor, batch axes included.
Block = tuple[int, int] | None


def parsed_block(block: Any) -> Block:
    """Validate a caller's `block` argument. A single integer n means (1, n)."""
    sizes = (1, block) if type(block) is int else block
    if sizes is None:
        return None
    if not (
        isinstance(sizes, (tuple, list))
        and len(sizes) == 2
        and all(type(size) is int and (size > 0 or size == WHOLE) for size in sizes)
    ):
        raise ValueError(
            f"block={block!r} must be None, a length, or (rows, columns), each positive or -1 for "
            "the whole axis. For a scale in each row, pass (1, -1)."
        )
    return sizes[0], sizes[1]


def transposed_block(block: Block) -> Block:
    """Return `block` with its rows and columns swapped."""
    return block and (block[1], block[0])


def transposed_shape(shape: Sequence[int], swaps: bool = True) -> tuple[int, ...]:
    """Return `shape` with its last two dimensions swapped, or unchanged if `swaps` is false."""
    return (*shape[:-2], shape[-1], shape[-2]) if swaps else tuple(shape)


def grid_shape(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    """Return the shape of the scales for a tensor of `shape`, counting partial blocks."""
    if block is None:
        return ()
    counts = (
        1 if size == WHOLE else (length + size - 1) // size
        for length, size in zip(shape[-2:], block, strict=True)
    )
    return *shape[:-2], *counts


def block_maxima(magnitudes: Tensor, block: Block) -> Tensor:
    """Return each block's maximum. No value may be negative, since zeros pad partial blocks."""
    if 0 in magnitudes.shape:
        return magnitudes.new_zeros(grid_shape(magnitudes.shape, block))
    if block is None:
        return magnitudes.amax()
    for axis in (-1, -2):
        size, length = block[axis], magnitudes.shape[axis]
        if size == WHOLE:
            magnitudes = magnitudes.amax(axis, keepdim=True)
        elif size > 1:
            size = min(size, length)
            padding = (0, 0, 0, -length % size) if axis == -2 else (0, -length % size)
            magnitudes = F.pad(magnitudes, padding).unflatten(axis, (-1, size)).amax(axis)
    return magnitudes


def spread(grid: Tensor, block: Block, shape: Sequence[int]) -> Tensor:
    """Repeat each block's value in `grid`, to give a tensor that broadcasts against `shape`."""
    for axis in (-2, -1):
        if block is not None and 1 < block[axis] < shape[axis]:
            # The partial block is repeated separately. With one repeat and a slice, Inductor's CPU
            # kernels leave the last block unwritten.
            count, rest = shape[axis] // block[axis], shape[axis] % block[axis]
            whole = _repeated(grid.narrow(axis, 0, count), axis, block[axis])
            last = [_repeated(grid.narrow(axis, count, 1), axis, rest)] if rest else []
            grid = torch.cat([whole, *last], axis) if last else whole
    return grid


def _repeated(grid: Tensor, axis: int, times: int) -> Tensor:
    sizes = [-1] * (grid.dim() + 1)
    sizes[axis] = times
    return grid.unsqueeze(axis).expand(sizes).flatten(axis - 1, axis)
