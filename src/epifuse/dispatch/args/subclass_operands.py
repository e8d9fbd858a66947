"""Operands in a format of their own: the Layout that a plan sees, and the memory that is read."""

import functools
import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from epifuse.formats.k_blocked import KBlocked, blocks_along
from epifuse.formats.numerics.parts import Parts, QuantSpec
from epifuse.formats.numerics.recipes import recipe_of
from epifuse.formats.numerics.scale_blocks import turned_shape
from epifuse.formats.numerics.sparse import GROUP, KEPT
from epifuse.formats.qtensor import QTensor
from epifuse.ir.graph import frozen
from epifuse.plan.problem.layout import TMA_ALIGNMENT_BYTES, Layout, Packing

WRAPPER_TYPES = (KBlocked, QTensor)


class Wrapping(NamedTuple):
    """What `unwrapped` drops of an operand. It holds no size, so a graph's may be symbols."""

    slot: int
    outline: QuantSpec | None = None  # None for a K-blocked weight
    parts: tuple[str, ...] = ()  # besides the codes
    spare_columns: int = 0  # that a row of the codes has room for
    first_slot: int = 0  # in which this very operand stands


def wrappings_of(operands: Sequence[Any]) -> tuple[Wrapping, ...]:
    found = []
    for slot, operand in enumerate(operands):
        if type(operand) is KBlocked:
            found.append(Wrapping(slot))
        elif type(operand) is QTensor:
            held, outline = operand._held, operand._outline
            is_dense = held.positions is None and recipe_of(outline.format).encoding.bits == 8
            spare = 0 if is_dense else int(_room(held, outline) - operand.shape[operand.axis])
            first = next(at for at, own in enumerate(operands) if own is operand)
            found.append(Wrapping(slot, outline, tuple(held.present())[1:], spare, first))
    return tuple(found)


def wrappings_text(operands: Sequence[Any]) -> str:
    return json.dumps(wrappings_of(operands), separators=(",", ":"))


@functools.lru_cache(maxsize=1024)
def wrappings_from_text(text: str) -> tuple[Wrapping, ...]:
    return tuple(
        Wrapping(slot, outline and QuantSpec(*outline), *rest)
        for slot, outline, *rest in frozen(json.loads(text))
    )


def _room(parts: Parts, outline: QuantSpec) -> int:
    """How many columns a row of the codes could stand for."""
    if parts.positions is not None:
        return parts.codes.shape[-1] * (GROUP // KEPT)
    return parts.codes.shape[-1] * 8 // recipe_of(outline.format).encoding.bits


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


def wrapped(plain: Sequence[torch.Tensor], wrappings: Sequence[Wrapping]) -> list[torch.Tensor]:
    """Undoes `unwrapped`, but for what a QTensor dequantises to, which no Program depends on."""
    count = len(plain) - sum(len(own.parts) for own in wrappings)
    tensors, rest = list(plain[:count]), iter(plain[count:])
    for slot, outline, names, spare_columns, first_slot in wrappings:
        if outline is None:  # a B has the K of the A before it
            tensors[slot] = KBlocked(plain[slot], tensors[slot - 1].shape[-1], True)
            continue
        parts = Parts(plain[slot], **{name: next(rest) for name in names})
        shape = *parts.codes.shape[:-1], _room(parts, outline) - spare_columns
        made = QTensor(parts, outline, turned_shape(shape, outline.transposed), torch.bfloat16)
        tensors[slot] = made if first_slot == slot else tensors[first_slot]
    return tensors


def blocked_layout(b: KBlocked) -> Layout:
    """Raises unless the blocks are as a kernel assumes, which hand-made ones may not be."""
    *batch, k, n = b.shape
    count, width = blocks_along(k, b.dtype)
    held, shape = Layout.of(b.blocks), (*batch, count, n, width)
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
