"""Validate the arguments of `ef.quantize`, and fill in their defaults."""

from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from epifuse.formats.numerics.encodings import Float
from epifuse.formats.numerics.parts import QuantSpec, checked_global_scale, checked_scale
from epifuse.formats.numerics.recipes import (
    E8M0,
    check_format,
    check_swizzle,
    recipe_of,
    resolved_block_and_dtype,
)
from epifuse.formats.numerics.scale_blocks import parsed_block, transposed_block
from epifuse.formats.numerics.scaling import ScaleRounding, Scaling


class QuantizeOptions(NamedTuple):
    """The validated options of one `ef.quantize` call, oriented with the packed axis last."""

    scaling: Scaling
    quant_spec: QuantSpec
    scale: Tensor | None  # the caller's, if any
    global_scale: Tensor | None  # the caller's, if any


def checked_request(
    x: Tensor,
    format: str,
    block: Any = None,
    axis: Any = -1,
    scale: Any = None,
    scale_dtype: torch.dtype | None = None,
    rounding: Any = None,
    global_scale: Any = None,
    swizzle: bool = False,
    relative: bool = False,
) -> QuantizeOptions:
    """Validate the options for quantizing `x`. See `ef.quantize`, and `Scaling` for `relative`.

    The shape of `x` is queried only where necessary, since inside an epilogue each query takes
    time.
    """
    if axis not in (-1, -2) and axis not in (x.dim() - 1, x.dim() - 2):
        raise ValueError(f"axis={axis!r} must be one of the last two, -1 or -2.")
    transposed = axis == -2 or (axis != -1 and axis == x.dim() - 2)
    check_format(format)
    sizes = parsed_block(block)
    sizes = transposed_block(sizes) if transposed and type(block) is not int else sizes
    sizes, dtype = resolved_block_and_dtype(format, sizes, scale_dtype)
    if relative:
        scale = _as_constant(scale, x)
    elif scale is not None:
        if rounding is not None:
            raise ValueError("`scale` is given, so it is not computed. Leave `scale_rounding` out.")
        scale, shape = _as_constant(scale, x), (x.mT if transposed else x).shape
        scale = scale.mT if transposed and isinstance(scale, Tensor) and scale.dim() > 1 else scale
        scale, sizes = checked_scale(scale, recipe_of(format).element, sizes, shape, x.device)
        dtype = dtype or scale.dtype
    dtype = dtype or torch.float32
    # e4m3 spans under five decades, so computed scales fit it only by way of a global scale.
    needs_global_scale = scale is None and dtype == torch.float8_e4m3fn
    computes_global_scale = needs_global_scale and global_scale is None
    if needs_global_scale and type(global_scale) in (int, float) and global_scale == 1:
        global_scale = None  # storing a factor of 1 would cost an epilogue one more kernel
    if global_scale is not None:
        global_scale = checked_global_scale(_as_constant(global_scale, x), x.device)
    if swizzle:
        check_swizzle(sizes, dtype)
    rounding = _checked_rounding(rounding, format, dtype)
    scaling = Scaling(
        format, sizes, dtype, rounding, relative, computes_global_scale=computes_global_scale
    )
    return QuantizeOptions(
        scaling, QuantSpec(format, sizes, bool(swizzle), transposed), scale, global_scale
    )


def _as_constant(scale: Any, x: Tensor) -> Any:
    """Return a caller's scale as a tensor that needs no gradient.

    A computed scale, such as one derived from `x`, is detached. A leaf that requires grad is
    returned as it is, for `plain_tensor` to refuse.
    """
    if isinstance(scale, (int, float, torch.SymFloat)):
        return x.new_ones((), dtype=torch.float32) * scale  # type: ignore[operator]
    computed = isinstance(scale, Tensor) and scale.requires_grad and not scale.is_leaf
    return scale.detach() if computed else scale


def _checked_rounding(rounding: Any, format: str, dtype: torch.dtype) -> ScaleRounding:
    """Validate the scales' `rounding` mode. The default is the first mode that is allowed."""
    is_float = isinstance(recipe_of(format).encoding, Float)
    allowed: list[ScaleRounding] = [
        mode
        for mode in get_args(ScaleRounding)
        if (mode != "nearest" or dtype != E8M0) and (mode != "even" or is_float)
    ]
    if rounding is not None and rounding not in allowed:
        raise ValueError(
            f"scale_rounding={rounding!r} must be one of {', '.join(allowed)}, for {format} with "
            f"{dtype} scales."
        )
    return rounding or allowed[0]
