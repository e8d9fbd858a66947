"""Products that PyTorch computes, for the routes that have no GEMM kernel of their own."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch

from epifuse.formats.k_blocked import unblock
from epifuse.formats.parts import Parts
from epifuse.formats.qtensor import QTensor
from epifuse.plan.layout import Layout
from epifuse.program.graph import Program


def plain_pair(
    tensors: Sequence[torch.Tensor], layouts: Sequence[Layout], source: int, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """The A and B of one product. One that is narrow is decoded to `dtype`."""
    a, b = (_plain(tensors, slot, layouts[slot], dtype) for slot in (2 * source, 2 * source + 1))
    return a, b


def _plain(
    tensors: Sequence[torch.Tensor], slot: int, layout: Layout, dtype: torch.dtype
) -> torch.Tensor:
    if layout.block_stride:
        return unblock(tensors[slot], layout.shape[-2]).mT
    if layout.packing is None:
        return tensors[slot].to(dtype) if layout.dtype.itemsize == 1 else tensors[slot]
    parts = Parts(tensors[slot], **{name: tensors[own] for name, own in layout.packing.parts})
    return QTensor(parts, layout.packing.outline, layout.shape, torch.float32).dequantize(dtype)


def whole_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Of two int8 matrices, exactly. It wraps around as the tensor cores' int32 sum does."""
    return (a.double() @ b.double()).long().int().contiguous()


def in_row_blocks(
    multiply: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    a: torch.Tensor,
    b: torch.Tensor,
    block_rows: int,
) -> torch.Tensor:
    """`a @ b` in fp32, from products of one shape and alignment, by which PyTorch picks its kernel.

    `a` has all the batch axes.
    """
    product = a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=torch.float32)
    block = a.new_zeros(block_rows, a.shape[-1])

    def fill(results: torch.Tensor, rows: torch.Tensor, matrix: torch.Tensor) -> None:
        for target, own in zip(results.split(block_rows), rows.split(block_rows), strict=True):
            block[: len(own)] = own
            target.copy_(multiply(block, matrix)[: len(own)])

    if math.prod(b.shape[:-2]) == 1:
        fill(product.flatten(0, -2), a.flatten(0, -2), b[(0,) * (b.dim() - 2)])
    else:
        b = b.expand(*a.shape[:-2], -1, -1)
        for index in itertools.product(*map(range, a.shape[:-2])):
            fill(product[index], a[index], b[index].clone())  # the copies are aligned alike
    return product


def indices_of(program: Program, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """A grouped call's, and whatever follows them."""
    return tensors[2 * len(program.widths) + len(program.tensors) :]


def clamped_ends(offsets: torch.Tensor, length: int) -> torch.Tensor:
    """As the kernels take them."""
    return offsets.clamp(0, length).cummax(0).values.contiguous()


def group_by_group(
    multiply: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    a: torch.Tensor,
    b: torch.Tensor,
    program: Program,
    tensors: Sequence[torch.Tensor],
    source: int,
) -> torch.Tensor:
    """One of a grouped call's products. It reads the offsets on the host."""
    grouping, indices = program.grouping, indices_of(program, tensors)
    assert grouping
    if grouping.along_k:
        a = a.mT
    elif grouping.gathers[source]:
        a = _taken(a, indices[grouping.gathers[source]])
    known = len(a) > 0 and not a.is_meta
    ends = clamped_ends(indices[0], len(a)).tolist() if known else [0] * len(indices[0])
    spans = [slice(*own) for own in itertools.pairwise([0, *ends])]
    if grouping.along_k:
        return torch.stack([multiply(a[span].mT, b[span]) for span in spans])
    b = b.expand(len(spans), -1, -1)
    none = multiply(a[:0], b[0])
    parts = (multiply(a[span], own) for span, own in zip(spans, b, strict=True) if a[span].shape[0])
    return torch.cat([*parts, none.new_zeros(len(a) - ends[-1], none.shape[-1])])


def _taken(matrix: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """An index that is out of range gives zeros."""
    inside = (index >= 0) & (index < len(matrix))
    padded = torch.cat([matrix, matrix.new_zeros(1, matrix.shape[-1])])
    return padded[torch.where(inside, index, len(matrix))]
