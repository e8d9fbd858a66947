"""Take QTensors and K-blocked weights apart into plain tensors, and put them back together.

A kernel and a compiled graph take only plain tensors, while the planner needs the format too.
"""

import functools
import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from epifuse.formats.k_blocked import KBlocked, blocks_along
from epifuse.formats.numerics.parts import Parts, QuantSpec
from epifuse.formats.numerics.recipes import recipe_of
from epifuse.formats.numerics.scale_blocks import transposed_shape
from epifuse.formats.numerics.sparse import GROUP, KEPT
from epifuse.formats.qtensor import QTensor
from epifuse.ir.graph import frozen
from epifuse.plan.problem.layout import TMA_ALIGNMENT_BYTES, Layout, Packing

WRAPPER_TYPES = (KBlocked, QTensor)


class Wrapping(NamedTuple):
    """The metadata that `unwrapped` drops from one operand, and that `wrapped` needs back.

    It holds no size, so the sizes in a graph may be symbols. Graphs store it as JSON.
    """

    slot: int
    quant_spec: QuantSpec | None = None  # None for a K-blocked weight
    parts: tuple[str, ...] = ()  # the names of the parts other than the codes
    spare_columns: int = 0  # the padding at the end of a row of codes
    first_slot: int = 0  # the first slot that holds this same operand


def wrappings_of(operands: Sequence[Any]) -> tuple[Wrapping, ...]:
    """A Wrapping for each operand that is a QTensor or a K-blocked weight."""
    wrappings = []
    for slot, operand in enumerate(operands):
        if type(operand) is KBlocked:
            wrappings.append(Wrapping(slot))
        elif type(operand) is QTensor:
            parts, quant_spec = operand._raw_parts, operand._quant_spec
            is_dense = parts.positions is None and recipe_of(quant_spec.format).encoding.bits == 8
            spare = (
                0
                if is_dense
                else int(_column_capacity(parts, quant_spec) - operand.shape[operand.axis])
            )
            first = next(at for at, other in enumerate(operands) if other is operand)
            wrappings.append(Wrapping(slot, quant_spec, tuple(parts.present())[1:], spare, first))
    return tuple(wrappings)


def wrappings_text(wrappings: Sequence[Wrapping]) -> str:
    return json.dumps(wrappings, separators=(",", ":"))


@functools.lru_cache(maxsize=1024)
def wrappings_from_text(text: str) -> tuple[Wrapping, ...]:
    return tuple(
        Wrapping(slot, quant_spec and QuantSpec(*quant_spec), *rest)
        for slot, quant_spec, *rest in frozen(json.loads(text))
    )


def _column_capacity(parts: Parts, quant_spec: QuantSpec) -> int:
    """The number of logical columns that a row of the codes has room for."""
    if parts.positions is not None:
        return parts.codes.shape[-1] * (GROUP // KEPT)
    return parts.codes.shape[-1] * 8 // recipe_of(quant_spec.format).encoding.bits


def unwrapped(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The plain tensors that a Runner, or a compiled graph, takes in place of `tensors`.

    A QTensor leaves its codes in its slot. Its other parts, such as scales, go to the end of the
    list.
    """
    plain, parts = [], []
    for tensor in tensors:
        if type(tensor) is QTensor:
            tensor, *others = tensor._raw_parts
            parts += [part for part in others if part is not None]
        plain.append(tensor.blocks if type(tensor) is KBlocked else tensor)
    return plain + parts


def operand_layouts(operands: Sequence[torch.Tensor], first_part: int) -> dict[int, Layout]:
    """The Layout of each operand that is not a plain tensor, by slot.

    `first_part` is the slot at which `unwrapped` starts to append parts.
    """
    layouts, slots = {}, itertools.count(first_part)
    for slot, operand in enumerate(operands):
        if isinstance(operand, KBlocked):
            layouts[slot] = blocked_layout(operand)
        elif isinstance(operand, QTensor):
            _, *names = operand._raw_parts.present()
            packing = Packing(operand._quant_spec, tuple((name, next(slots)) for name in names))
            codes = Layout.of(operand.codes)
            layouts[slot] = codes._replace(shape=tuple(operand.shape), packing=packing)
    return layouts


def wrapped(plain: Sequence[torch.Tensor], wrappings: Sequence[Wrapping]) -> list[torch.Tensor]:
    """Undo `unwrapped`. Each QTensor comes back as bf16, since no Program depends on that dtype."""
    count = len(plain) - sum(len(wrapping.parts) for wrapping in wrappings)
    tensors, rest = list(plain[:count]), iter(plain[count:])
    for slot, quant_spec, names, spare_columns, first_slot in wrappings:
        if quant_spec is None:  # a B has the K of the A before it
            tensors[slot] = KBlocked(plain[slot], tensors[slot - 1].shape[-1], transposed=True)
            continue
        parts = Parts(plain[slot], **{name: next(rest) for name in names})
        shape = *parts.codes.shape[:-1], _column_capacity(parts, quant_spec) - spare_columns
        qtensor = QTensor(
            parts, quant_spec, transposed_shape(shape, quant_spec.transposed), torch.bfloat16
        )
        tensors[slot] = qtensor if first_slot == slot else tensors[first_slot]
    return tensors


def blocked_layout(b: KBlocked) -> Layout:
    """The Layout of a K-blocked weight.

    Raises unless the blocks are laid out as the kernels assume, which hand-made blocks may not be.
    """
    *batch, k, n = b.shape
    count, width = blocks_along(k, b.dtype)
    blocks, shape = Layout.of(b.blocks), (*batch, count, n, width)
    if (blocks.dtype, blocks.shape, b.blocks.device) != (b.dtype, shape, b.device):
        raise ValueError(
            f"{b} has blocks of shape {blocks.shape} in {blocks.dtype} on {b.blocks.device}, but "
            f"they must match it, with shape {shape}. Make it again with ef.block_k."
        )
    batch_strides = blocks.strides[:-3]
    aligned = all(step * b.dtype.itemsize % TMA_ALIGNMENT_BYTES == 0 for step in batch_strides)
    dense = 0 in shape or b.blocks[(0,) * len(batch)].is_contiguous()
    if not (dense and aligned and blocks.aligned):
        raise ValueError(
            f"{b} has blocks with strides {blocks.strides} at address {b.blocks.data_ptr():#x}, "
            "but each matrix must be dense and start on 16 bytes. Make it again with ef.block_k."
        )
    return Layout(
        b.dtype, tuple(b.shape), (*batch_strides, 1, width), block_stride=max(n, 1) * width
    )
