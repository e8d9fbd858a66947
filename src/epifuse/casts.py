"""Rounding and bit packing. These are plain PyTorch, so they work on tensors and in epilogues."""

import math
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse.formats.numerics.dtypes import INTEGERS, LOW_PRECISION_FLOATS, dtype_names

Rounding = Literal[
    "nearest",
    "toward_zero",
    "toward_infinity",
    "toward_neg_infinity",
    "half_ulp_truncate",
    "half_ulp_trunc_dntz",
]


def _half_away_from_zero(steps: Tensor) -> Tensor:
    whole = steps.trunc()
    return torch.where((steps - whole).abs() >= 0.5, whole + steps.sign(), whole)


_TO_WHOLE: dict[str, Callable[[Tensor], Tensor]] = {
    "nearest": torch.round,
    "toward_zero": torch.trunc,
    "toward_infinity": torch.ceil,
    "toward_neg_infinity": torch.floor,
    "half_ulp_truncate": _half_away_from_zero,
    "half_ulp_trunc_dntz": _half_away_from_zero,
}


def cast(x: Tensor, dtype: torch.dtype, rounding: Rounding = "nearest") -> Tensor:
    """Round `x` to a low-precision float or an integer type, saturating at the finite limits.

    NaN stays NaN in a float type, and becomes 0 in an integer type. This works on an ordinary
    tensor and inside an epilogue.

    Args:
        x: The values, which are converted to fp32 first.
        dtype: bfloat16, float16, float8_e4m3fn, float8_e5m2, or an integer type.
        rounding: One of CUTLASS's rounding styles. "nearest" sends ties to even, and
            "half_ulp_truncate" sends ties away from zero. "half_ulp_trunc_dntz" is like
            "half_ulp_truncate", except that subnormal results round toward zero. "toward_zero",
            "toward_infinity" and "toward_neg_infinity" round in the direction that they name.

    Returns:
        A tensor of `dtype`, with the shape of `x`.

    Raises:
        TypeError: If `dtype` is not supported.
        ValueError: If `rounding` is not one of the styles above.

    Examples:
        >>> y = ef.matmul(a, b, lambda acc: ef.cast(acc, torch.int8, "toward_zero"))
    """
    if rounding not in _TO_WHOLE:
        raise ValueError(f"rounding={rounding!r} must be one of {', '.join(_TO_WHOLE)}.")
    if dtype not in (*LOW_PRECISION_FLOATS, *INTEGERS):
        raise TypeError(
            f"Cannot round to {dtype!r}. "
            f"Use one of {dtype_names((*LOW_PRECISION_FLOATS, *INTEGERS))}."
        )
    x, to_whole = x.float(), _TO_WHOLE[rounding]
    if dtype in INTEGERS:
        return _saturated(torch.where(x.isnan(), 0.0, to_whole(x)), dtype)

    limits = torch.finfo(dtype)
    x = x.clamp(limits.min, limits.max)
    if rounding == "nearest":
        return x.to(dtype)
    # The spacing of `dtype`'s values near x is x's power of two times the dtype's epsilon.
    power = (x.view(torch.int32) & 0x7F800000).view(torch.float32)
    spacing = power.clamp(min=limits.smallest_normal) * limits.eps
    steps = x / spacing
    whole = to_whole(steps)
    if rounding == "half_ulp_trunc_dntz":
        whole = torch.where(power < limits.smallest_normal, steps.trunc(), whole)
    return (whole * spacing).to(dtype)


def _saturated(whole: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert fp32 whole numbers to the integer `dtype`, clamping them to its range."""
    limits = torch.iinfo(dtype)
    if limits.bits <= 16:
        return whole.clamp(limits.min, limits.max).to(dtype)
    # fp32 cannot hold the largest int32 or int64, so the top is set after the conversion.
    beyond = whole >= math.ldexp(1, limits.bits - 1)
    inside = whole.clamp(min=float(limits.min)).masked_fill(beyond, 0.0)
    return inside.to(dtype).masked_fill(beyond, limits.max)


def pack_bits(mask: Tensor) -> Tensor:
    """Pack a bool tensor into bytes along its last axis, from each byte's lowest bit up.

    This works on an ordinary tensor and inside an epilogue.

    Args:
        mask: A bool tensor of shape (..., N).

    Returns:
        A uint8 tensor of shape (..., ceil(N / 8)). Unused bits of the last byte are 0.

    Examples:
        >>> y, bits = ef.matmul(a, b, lambda acc: (acc.relu(), ef.pack_bits(acc > 0)))
    """
    if mask.dtype != torch.bool or mask.dim() == 0:
        raise TypeError(
            f"pack_bits takes a bool tensor with columns, not {mask.dtype} of shape "
            f"{tuple(mask.shape)}. Compare it first, as in `x > 0`."
        )
    columns: int = mask.shape[-1]
    places = torch.arange(columns, dtype=torch.int32, device=mask.device) & 7
    bits = F.pad(torch.where(mask, torch.ones_like(places) << places, 0), (0, -columns % 8))
    return torch.unflatten(bits, -1, ((columns + 7) // 8, 8)).sum(-1, dtype=torch.int32).byte()


def unpack_bits(packed: Tensor, columns: int | None = None) -> Tensor:
    """Unpack bytes into a bool tensor. This is the inverse of `ef.pack_bits`.

    Args:
        packed: A uint8 tensor of shape (..., ceil(N / 8)).
        columns: N, to drop the unused bits of the last byte. By default every bit is kept.

    Returns:
        A bool tensor of shape (..., N).

    Raises:
        ValueError: If `columns` bits do not take exactly the bytes in a row of `packed`.
    """
    if packed.dtype != torch.uint8 or packed.dim() == 0:
        raise TypeError(
            f"unpack_bits takes what pack_bits returns, uint8 columns, not {packed.dtype} of "
            f"shape {tuple(packed.shape)}."
        )
    if columns is not None and (columns + 7) // 8 != packed.shape[-1]:
        raise ValueError(
            f"{columns} columns take {(columns + 7) // 8} bytes, but the rows have "
            f"{packed.shape[-1]}."
        )
    places = torch.arange(8, dtype=torch.int32, device=packed.device)
    bits = packed.int().unsqueeze(-1) & (torch.ones_like(places) << places)
    return bits.flatten(-2)[..., :columns] != 0
