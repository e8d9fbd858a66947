"""Operands in a format of their own: the Layout that a plan sees, and the memory that is read."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from epifuse.formats.k_blocked import BLOCK_BYTES, KBlocked
from epifuse.formats.qtensor import QTensor
from epifuse.plan.layout import TMA_ALIGNMENT_BYTES, Layout, Packing, ceil_div


def blocked_slots(operands: Sequence[Any]) -> list[int]:
    return [slot for slot, operand in enumerate(operands) if type(operand) is KBlocked]


def unwrapped(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The plain tensors that a Runner, or a compiled graph, takes in their place.

    A QTensor leaves its codes there, and its other parts follow all the tensors.
    """
    plain, parts = [], []
    for tensor in tensors:
        if type(tensor) is QTensor:
            tensor, *others = tensor._held
            parts += [part for part in others if part is not None]
        plain.append(tensor.blocks if type(tensor) is KBlocked else tensor)
    return plain + parts


def operand_layouts(operands: Sequence[torch.Tensor], first_part: int) -> dict[int, Layout]:
    """By slot, for those that are not plain. `unwrapped` puts parts from `first_part` on."""
    found, slots = {}, itertools.count(first_part)
    for slot, operand in enumerate(operands):
        if isinstance(operand, KBlocked):
            found[slot] = blocked_layout(operand)
        elif isinstance(operand, QTensor):
            _, *names = operand._held.present()
            packing = Packing(operand._outline, tuple((name, next(slots)) for name in names))
            codes = Layout.of(operand.codes)
            found[slot] = codes._replace(shape=tuple(operand.shape), packing=packing)
    return found


def wrapped(operands: Sequence[torch.Tensor], slots: Sequence[int]) -> list[torch.Tensor]:
    """Undoes `unwrapped`. Each B has the K of the A before it."""
    return [
        KBlocked(operand, operands[slot - 1].shape[-1], True) if slot in slots else operand
        for slot, operand in enumerate(operands)
    ]


def blocked_layout(b: KBlocked) -> Layout:
    """Raises unless the blocks are as a kernel assumes, which hand-made ones may not be."""
    *batch, k, n = b.shape
    width = BLOCK_BYTES // b.dtype.itemsize
    held, shape = Layout.of(b.blocks), (*batch, ceil_div(k, width), n, width)
    if (held.dtype, held.shape, b.blocks.device) != (b.dtype, shape, b.device):
        raise ValueError(
            f"{b} has blocks of shape {held.shape} in {held.dtype} on {b.blocks.device}, but "
            f"they must match it, with shape {shape}. Make it again with ef.block_k."
        )
    batch_strides = held.strides[:-3]
    aligned = all(step * b.dtype.itemsize % TMA_ALIGNMENT_BYTES == 0 for step in batch_strides)
    dense = 0 in shape or b.blocks[(0,) * len(batch)].is_contiguous()
    if not (dense and aligned and held.aligned):
        raise ValueError(
            f"{b} has blocks with strides {held.strides} at address {b.blocks.data_ptr():#x}, but "
            "each matrix must be dense and start on 16 bytes. Make it again with ef.block_k."
        )
    return Layout(
        b.dtype, tuple(b.shape), (*batch_strides, 1, width), block_stride=max(n, 1) * width
    )
