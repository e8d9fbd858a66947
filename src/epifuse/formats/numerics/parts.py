"""The plain tensors (parts) and metadata of a QTensor, and the checks that they agree."""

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
    resolved_block_and_dtype,
)
from epifuse.formats.numerics.scale_blocks import WHOLE, Block, grid_shape, parsed_block
from epifuse.formats.numerics.sparse import GROUP, are_ordered, kept_count, position_bytes

_ZERO_DTYPES = (torch.uint8, torch.int8, *VALUE_DTYPES)


class Parts(NamedTuple):
    """The tensors of a QTensor as they lie in memory, with the packed axis last."""

    codes: Tensor  # packed
    scale: Tensor  # one for each block
    zero: Tensor | None = None  # a zero point for each block
    global_scale: Tensor | None = None  # fp32: one in all, or one for each matrix or row
    perm: Tensor | None = None  # for each stored column, its index in the dequantized tensor
    positions: Tensor | None = None  # of a 2:4 weight's kept codes: see `sparse`

    def present(self) -> dict[str, Tensor]:
        """Return the parts that are not None, by name."""
        return {name: part for name, part in self._asdict().items() if part is not None}


class QuantSpec(NamedTuple):
    """The metadata of a QTensor, apart from its shape and dtype."""

    format: str
    block: Block  # oriented as the parts are, with the packed axis last
    swizzled: bool = False  # the scales are in the layout of `packing.swizzled`
    transposed: bool = False  # the QTensor is the `.mT` of its parts, so its packed axis is -2


def checked_parts(
    raw_parts: dict[str, Any], format: str, block: Any, columns: int | None, swizzled: bool
) -> tuple[Parts, QuantSpec, tuple[int, ...]]:
    """Validate a caller's parts, and return them with their QuantSpec and the unpacked shape.

    `raw_parts` has an entry for each field of `Parts`, and all but "codes" may be None. If
    `columns` is None, it is inferred from the bytes in a row of codes.
    """
    is_sparse = raw_parts["positions"] is not None
    check_format(format, is_sparse)
    encoding = recipe_of(format).encoding
    codes = plain_tensor("codes", raw_parts["codes"], device=None)
    if codes.dim() < 2 or codes.dtype not in _code_dtypes(format):
        raise ValueError(
            f"`codes` is {codes.dtype} of shape {tuple(codes.shape)}, but {format} needs "
            f"{encoding.dtype}, of shape (..., rows, {encoding.bits} bits for each column)."
        )
    if columns is None:
        columns = codes.shape[-1] * 8 // encoding.bits
    code_count = kept_count(columns) if is_sparse else columns
    stored_bytes = codes.shape[-1] * codes.element_size()
    if columns < 0 or row_bytes(code_count, encoding.bits) != stored_bytes:
        raise ValueError(
            f"`codes` has {stored_bytes:,} bytes in a row, which cannot be {columns:,} columns "
            f"of {format}. Those take {encoding.bits} bits each."
        )
    shape, device = (*codes.shape[:-1], columns), codes.device
    scale, block = checked_scale(raw_parts["scale"], format, block, shape, device, swizzled)
    parts = Parts(
        codes.view(encoding.dtype),
        scale,
        _checked_zero(raw_parts["zero"], format, grid_shape(shape, block), device),
        _checked_global_scales(raw_parts["global_scale"], shape, device),
        _checked_perm(raw_parts["perm"], shape, device),
        _checked_positions(raw_parts["positions"], shape, device),
    )
    if is_sparse:
        check_sparsable(parts, block)
    return parts, QuantSpec(format, block, swizzled), shape


def check_sparsable(parts: Parts, block: Block) -> None:
    """Raise ValueError unless a weight with these parts and this block can be stored as 2:4."""
    if parts.zero is not None or parts.perm is not None:
        raise ValueError(
            "A 2:4 weight can have neither a zero point nor a `perm`. Quantize it symmetrically, "
            "with its columns in order."
        )
    if block is not None and block[1] != WHOLE and block[1] % GROUP:
        raise ValueError(
            f"block={block} would part the {GROUP} columns that a 2:4 weight keeps 2 of. Use a "
            f"multiple of {GROUP}."
        )


def _code_dtypes(format: str) -> list[torch.dtype]:
    """Return the dtypes accepted for the codes of `format`. Any float may come as raw bytes."""
    recipe = recipe_of(format)
    dtypes = [recipe.encoding.dtype]
    if isinstance(recipe.encoding, Float):
        dtypes.append(torch.uint8)
    if recipe.element == "e2m1":
        dtypes.append(torch.float4_e2m1fn_x2)
    return dtypes


def plain_tensor(name: str, argument: Any, device: torch.device | None) -> Tensor:
    """Validate the argument called `name`, and return it as a detached tensor.

    If there is a `device`, the tensor must be on it. A Python scalar or a 0-d CPU tensor is put
    there, the former as fp32.
    """
    if device is not None and isinstance(argument, (int, float)):
        return torch.full((), argument, dtype=torch.float32, device=device)
    if not isinstance(argument, Tensor):
        raise TypeError(f"`{name}` is a {type(argument).__name__}, and must be a torch.Tensor.")
    if argument.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(f"`{name}` requires grad, but it gets none. Detach it.")
    if device is not None and argument.device != device:
        if argument.dim() or not argument.is_cpu:
            raise ValueError(
                f"`{name}` is on {argument.device} and the values on {device}. Move it there."
            )
        argument = argument.to(device)
    plain: Tensor = argument.detach()
    return plain


def checked_scale(
    argument: Any,
    format: str,
    block: Any,
    shape: Sequence[int],
    device: torch.device,
    swizzled: bool = False,
) -> tuple[Tensor, Block]:
    """Validate a caller's scale for a tensor of `shape`, and return the scale and its block.

    The default scale is 1. A per-row or per-column scale needs no `block`: its shape implies one.
    """
    scale = plain_tensor("scale", 1.0 if argument is None else argument, device)
    scale = scale.view(E8M0) if scale.dtype == torch.uint8 else scale
    block, _ = resolved_block_and_dtype(format, parsed_block(block), scale.dtype)
    if swizzled:
        check_swizzle(block, scale.dtype)
        *batch, rows, cols = grid_shape(shape, block)
        if scale.dim() == len(shape) and scale.shape[:-2] == tuple(batch):
            scale = scale.flatten(-2)
        scale = scale.contiguous()  # swizzling defines the order of the bytes in memory
        return _of_shape("scale", scale, (*batch, swizzled_length(rows, cols)), block), block
    if block is None and scale.numel() != 1:
        lines = [
            line for line in ((1, WHOLE), (WHOLE, 1)) if grid_shape(shape, line) == scale.shape
        ]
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
    argument: Any, format: str, grid: tuple[int, ...], device: torch.device
) -> Tensor | None:
    """Validate the zero points, and return them in the shape `grid` of the scales."""
    if argument is None:
        return None
    if not isinstance(recipe_of(format).encoding, Integer):
        raise ValueError(f"{format} has no zero point. Leave `zero` out, or use an integer format.")
    zero = plain_tensor("zero", argument, device)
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


def checked_global_scale(argument: Any, device: torch.device) -> Tensor | None:
    """Validate a caller's global scale, and return it as a 0-d fp32 tensor."""
    if argument is None:
        return None
    scale = plain_tensor("global_scale", argument, device)
    if scale.numel() != 1 or not scale.is_floating_point():
        raise ValueError(
            f"`global_scale` is {scale.dtype} of shape {tuple(scale.shape)}, and must be one float."
        )
    return scale.reshape(()).float()


def _checked_global_scales(
    argument: Any, shape: tuple[int, ...], device: torch.device
) -> Tensor | None:
    """Validate the global scale of a tensor of `shape`, which may vary by matrix or by row."""
    if not isinstance(argument, Tensor) or argument.numel() == 1:
        return checked_global_scale(argument, device)
    scale = plain_tensor("global_scale", argument, device)
    by_matrix, by_row = (grid_shape(shape, (rows, WHOLE)) for rows in (WHOLE, 1))
    if scale.shape not in (by_matrix, by_row) or not scale.is_floating_point():
        raise ValueError(
            f"`global_scale` is {scale.dtype} of shape {tuple(scale.shape)}, and must be one "
            f"float, or floats of shape {by_matrix} or {by_row}: one for each matrix or row."
        )
    return scale.float()


def _checked_perm(argument: Any, shape: tuple[int, ...], device: torch.device) -> Tensor | None:
    """Validate a permutation of the columns, and return it as int32."""
    if argument is None:
        return None
    perm, wanted = plain_tensor("perm", argument, device), (*shape[:-2], shape[-1])
    if perm.shape != wanted or perm.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"`perm` is {perm.dtype} of shape {tuple(perm.shape)}, and must be int32 or int64 of "
            f"shape {wanted}: the place of each column that is stored."
        )
    # A kernel will gather by `perm`, so this check is worth a synchronization.
    places = torch.arange(shape[-1], device=device)
    if not perm.is_meta and not (perm.sort().values == places).all():
        raise ValueError(f"`perm` must hold each of 0 to {shape[-1] - 1:,} once.")
    return perm.int()


def _checked_positions(
    argument: Any, shape: tuple[int, ...], device: torch.device
) -> Tensor | None:
    """Validate the positions of a 2:4 weight whose dense shape is `shape`."""
    if argument is None:
        return None
    positions = plain_tensor("positions", argument, device)
    wanted = (*shape[:-1], position_bytes(shape[-1]))
    if positions.shape != wanted or positions.dtype != torch.uint8:
        raise ValueError(
            f"`positions` is {positions.dtype} of shape {tuple(positions.shape)}, and must be "
            f"uint8 of shape {wanted}: half a byte for every {GROUP} columns."
        )
    # The tensor cores' result is undefined for positions that are not in ascending order.
    if not positions.is_meta and not are_ordered(positions, shape[-1]):
        raise ValueError(f"`positions` must name 2 of every {GROUP} columns, in rising order.")
    return positions
