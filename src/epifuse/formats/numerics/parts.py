"""The plain tensors of a QTensor, and the checks that make them one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from epifuse.formats.numerics.encodings import Float, Integer
from epifuse.formats.numerics.packing import row_bytes, swizzled_length
from epifuse.formats.numerics.recipes import (
    E8M0,
    VALUE_DTYPES,
    check_format,
    check_swizzle,
    recipe_of,
    settled,
)
from epifuse.formats.numerics.scale_blocks import WHOLE, Block, grid_shape, parsed_block
from epifuse.formats.numerics.sparse import GROUP, are_ordered, kept_count, position_bytes

_ZERO_DTYPES = (torch.uint8, torch.int8, *VALUE_DTYPES)


class Parts(NamedTuple):
    """As they lie in memory, with the packed axis last."""

    codes: Tensor
    scale: Tensor
    zero: Tensor | None = None
    global_scale: Tensor | None = None
    perm: Tensor | None = None
    positions: Tensor | None = None  # of the codes, if they are 2:4

    def present(self) -> dict[str, Tensor]:
        return {name: own for name, own in self._asdict().items() if own is not None}


class QuantSpec(NamedTuple):
    """What else a QTensor needs, besides its shape and dtype. `block` follows the parts."""

    format: str
    block: Block
    swizzled: bool = False
    transposed: bool = False


def checked_parts(
    given: dict[str, Any], format: str, block: Any, columns: int | None, swizzled: bool
) -> tuple[Parts, QuantSpec, tuple[int, ...]]:
    """Also returns the shape. `given` has an entry for each part, and only `codes` must be set."""
    is_sparse = given["positions"] is not None
    check_format(format, is_sparse)
    encoding, codes = recipe_of(format).encoding, plain_tensor("codes", given["codes"], None)
    if codes.dim() < 2 or codes.dtype not in _code_dtypes(format):
        raise ValueError(
            f"`codes` is {codes.dtype} of shape {tuple(codes.shape)}, but {format} needs "
            f"{encoding.dtype}, of shape (..., rows, {encoding.bits} bits for each column)."
        )
    if columns is None:
        columns = codes.shape[-1] * 8 // encoding.bits
    held = kept_count(columns) if is_sparse else columns
    held_bytes = codes.shape[-1] * codes.element_size()
    if columns < 0 or row_bytes(held, encoding.bits) != held_bytes:
        raise ValueError(
            f"`codes` has {held_bytes:,} bytes in a row, which cannot be {columns:,} columns "
            f"of {format}. Those take {encoding.bits} bits each."
        )
    shape, device = (*codes.shape[:-1], columns), codes.device
    scale, block = checked_scale(given["scale"], format, block, shape, device, swizzled)
    parts = Parts(
        codes.view(encoding.dtype),
        scale,
        _checked_zero(given["zero"], format, grid_shape(shape, block), device),
        checked_global_scale(given["global_scale"], device),
        _checked_perm(given["perm"], shape, device),
        _checked_positions(given["positions"], shape, device),
    )
    if is_sparse:
        check_sparsable(parts, block)
    return parts, QuantSpec(format, block, swizzled), shape


def check_sparsable(parts: Parts, block: Block) -> None:
    if parts.zero is not None or parts.perm is not None:
        raise ValueError(
            "A 2:4 weight can have neither a zero point nor a `perm`. Quantise it symmetrically, "
            "with its columns in order."
        )
    if block is not None and block[1] != WHOLE and block[1] % GROUP:
        raise ValueError(
            f"block={block} would part the {GROUP} columns that a 2:4 weight keeps 2 of. Use a "
            f"multiple of {GROUP}."
        )


def _code_dtypes(format: str) -> list[torch.dtype]:
    """Bytes will do for any float."""
    recipe = recipe_of(format)
    found = [recipe.encoding.dtype] + [torch.uint8] * isinstance(recipe.encoding, Float)
    return found + [torch.float4_e2m1fn_x2] * (recipe.element == "e2m1")


def plain_tensor(name: str, given: Any, device: torch.device | None) -> Tensor:
    """A number becomes an fp32 scalar, if there is a `device` to put it on."""
    if device is not None and isinstance(given, (int, float)):
        return torch.full((), given, dtype=torch.float32, device=device)
    if not isinstance(given, Tensor):
        raise TypeError(f"`{name}` is a {type(given).__name__}, and must be a torch.Tensor.")
    if given.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(f"`{name}` requires grad, but it gets none. Detach it.")
    if device is not None and given.device != device:
        if given.dim() or not given.is_cpu:
            raise ValueError(
                f"`{name}` is on {given.device} and the values on {device}. Move it there."
            )
        given = given.to(device)
    plain: Tensor = given.detach()
    return plain


def checked_scale(
    given: Any,
    format: str,
    block: Any,
    shape: Sequence[int],
    device: torch.device,
    swizzled: bool = False,
) -> tuple[Tensor, Block]:
    """A scale for each row, or for each column, needs no `block`."""
    scale = plain_tensor("scale", 1.0 if given is None else given, device)
    scale = scale.view(E8M0) if scale.dtype == torch.uint8 else scale
    block, _ = settled(format, parsed_block(block), scale.dtype)
    if swizzled:
        check_swizzle(block, scale.dtype)
        *batch, rows, cols = grid_shape(shape, block)
        if scale.dim() == len(shape) and scale.shape[:-2] == tuple(batch):
            scale = scale.flatten(-2)
        scale = scale.contiguous()  # the layout is one of bytes in memory
        return _of_shape("scale", scale, (*batch, swizzled_length(rows, cols)), block), block
    if block is None and scale.numel() != 1:
        lines = [own for own in ((1, WHOLE), (WHOLE, 1)) if grid_shape(shape, own) == scale.shape]
        block = lines[0] if lines else None
    return _of_shape("scale", scale, grid_shape(shape, block), block), block


def _of_shape(name: str, tensor: Tensor, shape: tuple[int, ...], block: Any) -> Tensor:
    if not shape and tensor.numel() == 1:
        return tensor.reshape(())
    if tensor.shape != shape:
        raise ValueError(
            f"`{name}` has shape {tuple(tensor.shape)}, but block={block} needs {shape}: one for "
            "each block, partial ones included. Pass the `block` that it was made with."
        )
    return tensor


def _checked_zero(
    given: Any, format: str, grid: tuple[int, ...], device: torch.device
) -> Tensor | None:
    if given is None:
        return None
    if not isinstance(recipe_of(format).encoding, Integer):
        raise ValueError(f"{format} has no zero point. Leave `zero` out, or use an integer format.")
    zero = plain_tensor("zero", given, device)
    if zero.dtype not in _ZERO_DTYPES:
        raise TypeError(f"`zero` is {zero.dtype}. Convert it to one of {_ZERO_DTYPES}.")
    if zero.dim() == 0:
        return zero.expand(grid).contiguous()
    if zero.shape != grid and (grid or zero.numel() != 1):
        raise ValueError(
            f"`zero` has shape {tuple(zero.shape)}, and must have {grid}: one for each scale, "
            "not packed."
        )
    return zero.reshape(grid)


def checked_global_scale(given: Any, device: torch.device) -> Tensor | None:
    if given is None:
        return None
    scale = plain_tensor("global_scale", given, device)
    if scale.numel() != 1 or not scale.is_floating_point():
        raise ValueError(
            f"`global_scale` is {scale.dtype} of shape {tuple(scale.shape)}, and must be one float."
        )
    return scale.reshape(()).float()


def _checked_perm(given: Any, shape: tuple[int, ...], device: torch.device) -> Tensor | None:
    if given is None:
        return None
    perm, wanted = plain_tensor("perm", given, device), (*shape[:-2], shape[-1])
    if perm.shape != wanted or perm.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"`perm` is {perm.dtype} of shape {tuple(perm.shape)}, and must be int32 or int64 of "
            f"shape {wanted}: the place of each column that is stored."
        )
    # A kernel will gather by it, so this is worth a synchronisation.
    places = torch.arange(shape[-1], device=device)
    if not perm.is_meta and not (perm.sort().values == places).all():
        raise ValueError(f"`perm` must hold each of 0 to {shape[-1] - 1:,} once.")
    return perm.int()


def _checked_positions(given: Any, shape: tuple[int, ...], device: torch.device) -> Tensor | None:
    if given is None:
        return None
    positions = plain_tensor("positions", given, device)
    wanted = (*shape[:-1], position_bytes(shape[-1]))
    if positions.shape != wanted or positions.dtype != torch.uint8:
        raise ValueError(
            f"`positions` is {positions.dtype} of shape {tuple(positions.shape)}, and must be "
            f"uint8 of shape {wanted}: half a byte for every {GROUP} columns."
        )
    # The tensor cores' result is undefined for any others.
    if not positions.is_meta and not are_ordered(positions, shape[-1]):
        raise ValueError(f"`positions` must name 2 of every {GROUP} columns, in rising order.")
    return positions
