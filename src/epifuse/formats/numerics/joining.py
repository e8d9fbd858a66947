"""Concatenates quantized tensors part by part, so that every value keeps its bits.

Every shape and axis here has the packed axis last.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from epifuse.formats.numerics.dtypes import RAW_BITS
from epifuse.formats.numerics.packing import swizzled, unswizzled
from epifuse.formats.numerics.parts import Parts, QuantSpec
from epifuse.formats.numerics.scale_blocks import WHOLE, Block, grid_shape
from epifuse.formats.numerics.slicing import granularity
from epifuse.torch_compat import FakeTensor, FunctionalTensor


class Stored(NamedTuple):
    """A quantized tensor as it lies in memory."""

    parts: Parts
    quant_spec: QuantSpec
    shape: tuple[int, ...]


def joined(tensors: Sequence[Stored], axis: int) -> Stored:
    """Concatenate `tensors` along the negative `axis`, into new memory.

    A scale that spans the whole axis is kept if the tensors agree on it. Otherwise each matrix, or
    each row, gets its own. Raises ValueError, with the reason, if the result cannot be quantized.
    """
    _check_alike(tensors)
    first, quant_spec = tensors[0].parts, tensors[0].quant_spec
    if quant_spec.swizzled:
        parts, _, shape = joined([*map(_without_swizzle, tensors)], axis)
        return Stored(parts._replace(scale=swizzled(parts.scale)), quant_spec, shape)
    block, scale, zero = _joined_blocks(tensors, axis)
    quant_spec = quant_spec._replace(block=block)
    unit = granularity(first, quant_spec, axis)
    if any(tensor.shape[axis] % unit for tensor in tensors[:-1]):
        raise ValueError(
            f"their blocks and their packed codes need a multiple of {unit} elements along that "
            "axis, in all but the last"
        )
    positions = [parts.positions for parts, _, _ in tensors if parts.positions is not None]
    parts = Parts(
        _cat([tensor.parts.codes for tensor in tensors], axis),
        scale,
        zero,
        _joined_global_scale(tensors, axis),
        _joined_perm(tensors, axis),
        _cat(positions, axis) if positions else None,
    )
    sizes = [*tensors[0].shape]
    sizes[axis] = sum(tensor.shape[axis] for tensor in tensors)
    return Stored(parts, quant_spec, tuple(sizes))


def are_equal(parts: Sequence[Tensor]) -> bool:
    """Whether `parts` are known to have the same shape and bits. A traced tensor has no values."""
    first = parts[0]
    if all(part is first for part in parts):
        return True
    if any(part.is_meta or isinstance(part, FakeTensor | FunctionalTensor) for part in parts):
        return False
    return all(torch.equal(_bits(part), _bits(first).to(part.device)) for part in parts[1:])


def _check_alike(tensors: Sequence[Stored]) -> None:
    def traits(tensor: Stored) -> dict[str, object]:
        parts, quant_spec, _ = tensor
        return {
            "formats": quant_spec.format,
            "packed axes": quant_spec.transposed,
            "swizzles": quant_spec.swizzled,
            "scales' dtypes": parts.scale.dtype,
            "zero points' dtypes": None if parts.zero is None else parts.zero.dtype,
            "sparsities": parts.positions is None,
        }

    first = traits(tensors[0])
    for tensor in tensors[1:]:
        if unlike := [name for name, trait in traits(tensor).items() if trait != first[name]]:
            raise ValueError(f"their {unlike[0]} differ")


def _without_swizzle(tensor: Stored) -> Stored:
    parts, quant_spec, shape = tensor
    scale = unswizzled(parts.scale, *grid_shape(shape, quant_spec.block)[-2:])
    return Stored(parts._replace(scale=scale), quant_spec._replace(swizzled=False), shape)


def _joined_blocks(tensors: Sequence[Stored], axis: int) -> tuple[Block, Tensor, Tensor | None]:
    """Return the result's block, scales and zero points."""
    block = _finest_block([tensor.quant_spec.block for tensor in tensors])
    grids = [[parts.scale for parts, _, _ in tensors]]
    if zeros := [parts.zero for parts, _, _ in tensors if parts.zero is not None]:
        grids.append(zeros)

    def expanded(grid: Sequence[Tensor]) -> list[Tensor]:
        shapes = (grid_shape(tensor.shape, block) for tensor in tensors)
        return [
            part.expand(shape) if shape else part for part, shape in zip(grid, shapes, strict=True)
        ]

    spans_axis = block is None or (axis >= -2 and block[axis] == WHOLE)
    if spans_axis and all(are_equal(expanded(grid)) for grid in grids):
        results = [expanded(grid)[0].clone(memory_format=torch.contiguous_format) for grid in grids]
    elif spans_axis and axis == -1:
        raise ValueError("their scales span that whole axis, and may differ")
    else:
        rows, columns = block or (WHOLE, WHOLE)
        block = 1 if spans_axis and axis == -2 else rows, columns
        results = [_cat(expanded(grid), axis) for grid in grids]
    return block, results[0], results[1] if zeros else None


def _finest_block(blocks: Sequence[Block]) -> Block:
    """Return the block that can stand for each of `blocks`, if their scales are repeated."""
    if not any(blocks):
        return None
    lengths = [{block[axis] for block in blocks if block} - {WHOLE} for axis in (-2, -1)]
    if any(len(distinct) > 1 for distinct in lengths):
        raise ValueError("their blocks differ")
    rows, columns = (max(distinct, default=WHOLE) for distinct in lengths)
    return rows, columns


def _joined_global_scale(tensors: Sequence[Stored], axis: int) -> Tensor | None:
    if all(parts.global_scale is None for parts, _, _ in tensors):
        return None
    one = tensors[0].parts.codes.new_ones((), dtype=torch.float32)
    scales = [one if parts.global_scale is None else parts.global_scale for parts, _, _ in tensors]
    by_row = any(scale.dim() and scale.shape[-2] != 1 for scale in scales)

    def expanded(by_row: bool) -> list[Tensor]:
        shapes = (grid_shape(shape, (1 if by_row else WHOLE, WHOLE)) for _, _, shape in tensors)
        return [scale.expand(shape) for scale, shape in zip(scales, shapes, strict=True)]

    has_axes = any(scale.dim() for scale in scales)
    if not has_axes or axis == -1 or (axis == -2 and not by_row):
        candidates = expanded(by_row) if has_axes else scales
        if are_equal(candidates):
            return candidates[0].clone(memory_format=torch.contiguous_format)
    if axis == -1:
        raise ValueError("their global scales may differ, and each row can have only one")
    return _cat(expanded(by_row or axis == -2), axis)


def _joined_perm(tensors: Sequence[Stored], axis: int) -> Tensor | None:
    if all(parts.perm is None for parts, _, _ in tensors):
        return None

    def perm_of(tensor: Stored) -> Tensor:
        parts, _, (*batch, _, columns) = tensor
        if parts.perm is not None:
            return parts.perm
        return torch.arange(columns, dtype=torch.int32, device=parts.codes.device).expand(
            *batch, -1
        )

    perms = [*map(perm_of, tensors)]
    if axis < -2:
        return torch.cat(perms, axis + 1)
    if axis == -1:
        starts = (sum(perm.shape[-1] for perm in perms[:index]) for index in range(len(perms)))
        return torch.cat([perm + start for perm, start in zip(perms, starts, strict=True)], -1)
    if not (perms[0].is_meta or are_equal(perms)):
        raise ValueError("their `perm`s may differ, and each matrix can have only one")
    return perms[0].clone(memory_format=torch.contiguous_format)


def _bits(part: Tensor) -> Tensor:
    return part.view(RAW_BITS[part.element_size()])


def _cat(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Concatenate `parts` as integers, since not every device can concatenate fp8."""
    return torch.cat([*map(_bits, parts)], axis).contiguous().view(parts[0].dtype)
