"""Rounding and bit packing. These are plain PyTorch, so they work on tensors and in epilogues."""

import math
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from epifuse.formats.numerics.dtypes import INTEGERS, NARROW_FLOATS, dtype_names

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
    """Round `x` from fp32 to a narrow float or an integer type, saturating at its finite limits.

    NaN stays NaN in a float type, and becomes 0 in an integer type.

    Args:
        rounding: "nearest" sends ties to even, and "half_ulp_truncate" sends them away from zero.
            "half_ulp_trunc_dntz" is the same, except that subnormal results round toward zero.
            The other three round in the direction that they name.
    """
    if rounding not in _TO_WHOLE:
        raise ValueError(f"rounding={rounding!r} must be one of {', '.join(_TO_WHOLE)}.")
    if dtype not in (*NARROW_FLOATS, *INTEGERS):
        raise TypeError(
            f"Cannot round to {dtype!r}. Use one of {dtype_names((*NARROW_FLOATS, *INTEGERS))}."
        )
    x, to_whole = x.float(), _TO_WHOLE[rounding]
    if dtype in INTEGERS:
        return _saturated(torch.where(x.isnan(), 0.0, to_whole(x)), dtype)

    limits = torch.finfo(dtype)
    x = x.clamp(limits.min, limits.max)
    if rounding == "nearest":
        return x.to(dtype)
    # The distance between the type's values near x: its power of two, times the type's epsilon.
    power = (x.view(torch.int32) & 0x7F800000).view(torch.float32)
    spacing = power.clamp(min=limits.smallest_normal) * limits.eps
    steps = x / spacing
    whole = to_whole(steps)
    if rounding == "half_ulp_trunc_dntz":
        whole = torch.where(power < limits.smallest_normal, steps.trunc(), whole)
    return (whole * spacing).to(dtype)


def _saturated(whole: Tensor, dtype: torch.dtype) -> Tensor:
    limits = torch.iinfo(dtype)
    if limits.bits <= 16:
        return whole.clamp(limits.min, limits.max).to(dtype)
    # fp32 cannot hold the largest int32 or int64, so the top is set after the conversion.
    beyond = whole >= math.ldexp(1, limits.bits - 1)
    inside = whole.clamp(min=float(limits.min)).masked_fill(beyond, 0.0)
    return inside.to(dtype).masked_fill(beyond, limits.max)


def pack_bits(mask: Tensor) -> Tensor:
    """Pack a bool `(..., N)` into uint8 `(..., ceil(N / 8))`, from each byte's lowest bit up."""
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
    """The inverse of `pack_bits`. `columns` drops the padding of the last byte."""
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
