"""The elements that share a scale."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

WHOLE = -1
# Rows and columns, either of which may be WHOLE. None is the whole tensor, batch axes included.
Block = tuple[int, int] | None


def parsed_block(block: Any) -> Block:
    """One number counts columns."""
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


def turned(block: Block) -> Block:
    return block and (block[1], block[0])


def turned_shape(shape: Sequence[int], swaps: bool = True) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2]) if swaps else tuple(shape)


def grid_shape(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    """That of the scales. The last block of an axis may be partial."""
    if block is None:
        return ()
    counts = (
        1 if size == WHOLE else (length + size - 1) // size
        for length, size in zip(shape[-2:], block, strict=True)
    )
    return *shape[:-2], *counts


def block_maxima(sizes: Tensor, block: Block) -> Tensor:
    """Of values that are not negative, so that zeros can pad them."""
    if 0 in sizes.shape:
        return sizes.new_zeros(grid_shape(sizes.shape, block))
    if block is None:
        return sizes.amax()
    for axis in (-1, -2):
        size, length = block[axis], sizes.shape[axis]
        if size == WHOLE:
            sizes = sizes.amax(axis, keepdim=True)
        elif size > 1:
            size = min(size, length)
            padding = (*(0, 0) * (axis == -2), 0, -length % size)
            sizes = F.pad(sizes, padding).unflatten(axis, (-1, size)).amax(axis)
    return sizes


def spread(grid: Tensor, block: Block, shape: Sequence[int]) -> Tensor:
    """One value for each block, as a tensor that broadcasts against `shape`."""
    for axis in (-2, -1):
        if block is not None and 1 < block[axis] < shape[axis]:
            # Not one repeat and a slice, whose last block Inductor's CPU kernels leave unwritten.
            count, rest = shape[axis] // block[axis], shape[axis] % block[axis]
            whole = _repeated(grid.narrow(axis, 0, count), axis, block[axis])
            last = [_repeated(grid.narrow(axis, count, 1), axis, rest)] if rest else []
            grid = torch.cat([whole, *last], axis) if last else whole
    return grid


def _repeated(grid: Tensor, axis: int, times: int) -> Tensor:
    sizes = [-1] * (grid.dim() + 1)
    sizes[axis] = times
    return grid.unsqueeze(axis).expand(sizes).flatten(axis - 1, axis)
