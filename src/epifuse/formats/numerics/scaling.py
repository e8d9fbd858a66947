"""From values to codes and scales, and back. The way there is in the epilogue language."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from epifuse.formats.numerics.encodings import (
    FP32_BIAS,
    FP32_MANTISSA_BITS,
    Encoding,
    Float,
    Integer,
    exponent_field,
    power_of_two,
)
from epifuse.formats.numerics.recipes import E8M0, recipe_of
from epifuse.formats.numerics.scale_blocks import Block, block_maxima, spread

ScaleRounding = Literal["nearest", "floor", "ceil", "even", "rceil"]

_E8M0_NAN = 255
_MANTISSA = (1 << FP32_MANTISSA_BITS) - 1
# fp16's normal range is too short for the scales of small weights.
_LEAST_SCALES = {torch.float16: 2.0**-24, E8M0: 2.0**-FP32_BIAS}
# Times e4m3's least scale, 2^-6, this global scale still has a reciprocal that fp32 holds.
_LEAST_GLOBAL_SCALE = 2.0**-121


class Scaling(NamedTuple):
    format: str
    block: Block
    dtype: torch.dtype
    rounding: ScaleRounding
    relative: bool = False  # the given scale is a ratio, which each block's amax is multiplied by
    exact: bool = False  # a kernel must divide as PyTorch does
    computes_global_scale: bool = False  # from the whole tensor, before any block's scale

    @property
    def encoding(self) -> Encoding:
        return recipe_of(self.format).encoding

    @property
    def stored_dtype(self) -> torch.dtype:
        return torch.uint8 if self.dtype == E8M0 else self.dtype

    @property
    def has_zero(self) -> bool:
        return isinstance(self.encoding, Integer) and self.encoding.least == 0


class Extents(NamedTuple):
    """How far each block's values reach from 0."""

    reach: Tensor  # the largest magnitude, or with a zero point the largest value above 0
    below: Tensor | None  # with a zero point, the largest magnitude below 0

    def merged(self, other: "Extents") -> "Extents":
        """The extents of blocks that have elements in both `self` and `other`."""
        reach = torch.maximum(self.reach, other.reach)
        if self.below is None or other.below is None:
            return Extents(reach, None)
        return Extents(reach, torch.maximum(self.below, other.below))


def block_extents(x: Tensor, scaling: Scaling) -> Extents:
    """Of fp32 values."""
    below = block_maxima((-x).clamp(min=0), scaling.block) if scaling.has_zero else None
    sizes = x.abs() if below is None or scaling.relative else x.clamp(min=0)
    return Extents(block_maxima(sizes, scaling.block), below)


def finite_amax(x: Tensor) -> Tensor:
    """The largest finite magnitude in fp32, or 0 if there is none.

    A global scale follows this, so that a NaN or an infinity spoils only its own block.
    """
    sizes = x.float().abs()
    return block_maxima(torch.where(sizes < math.inf, sizes, 0.0), block=None)


def global_scale_for(amax: Tensor, scaling: Scaling) -> Tensor:
    """The global scale under which a block that holds `amax` takes the largest scale of its type.

    A tensor of zeros gets 1.
    """
    # The codes of a block with a zero point may have to span both -amax and amax.
    largest_code = scaling.encoding.largest / (2 if scaling.has_zero else 1)
    ideal = amax / torch.full_like(amax, largest_code * torch.finfo(scaling.dtype).max)
    return torch.where(amax > 0, ideal.clamp(min=_LEAST_GLOBAL_SCALE), 1.0)


def check_rank(x: Tensor) -> None:
    if x.dim() < 2:
        raise ValueError(
            f"`x` has shape {tuple(x.shape)}, and needs at least two dimensions. For a vector, use "
            "x[None]."
        )


def quantized(
    x: Tensor,
    scaling: Scaling,
    scale: Tensor | None,
    global_scale: Tensor | None,
    extents: Extents | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes, not yet packed, the scales and the zero points. e8m0 may come back as uint8.

    If `x` holds only a part of each of its blocks, `extents` has those of the whole blocks.
    """
    x, encoding, block = x.float(), scaling.encoding, scaling.block
    computed, below = scale is None, None
    if computed or scaling.relative or scaling.has_zero:
        reach, below = extents or block_extents(x, scaling)
    if scaling.relative and scale is not None:
        scale = reach * scale
    if scale is None:
        scale = _scale_for(reach if below is None else reach + below, scaling, global_scale)
    elif scale.dtype != scaling.dtype:
        scale = _stored(scale_values(scale), scaling.dtype)

    # Codes follow the scale as it is stored. torchao's rules divide by 2^-127 as by 2^-126.
    divisor = scale_values(scale)
    if computed and scaling.dtype == E8M0 and scaling.rounding != "rceil":
        divisor = divisor.clamp(min=torch.finfo(torch.float32).tiny)
    factor = divisor.reciprocal() if global_scale is None else global_scale.reciprocal() / divisor
    limit = torch.finfo(torch.float32).max
    factor = factor.clamp(-limit, limit)  # so that a scale of 0 leaves zeros as they are
    factor = _exactly(factor) if scaling.exact else factor
    steps, zero = x * spread(factor, block, x.shape), None
    if below is not None:
        zero = encoding.encode(below * factor).byte()
        steps = torch.where(steps.isnan(), 0.0, steps).round() + spread(zero, block, x.shape)
    return encoding.encode(steps), scale, zero


def dequantized(values: Tensor, scale: Tensor, zero: Tensor | None, block: Block) -> Tensor:
    """Of the codes' own values, in fp32, and without the global scale."""
    shape = values.shape
    if zero is not None:
        values = values - spread(zero.float(), block, shape)
    return values * spread(scale_values(scale), block, shape)


def scale_values(scale: Tensor) -> Tensor:
    if scale.dtype not in (torch.uint8, E8M0):
        return scale.float()
    field = (scale.view(torch.uint8) if scale.dtype == E8M0 else scale).int()
    return (
        power_of_two(field).clamp(min=_LEAST_SCALES[E8M0]).masked_fill(field == _E8M0_NAN, math.nan)
    )


def _scale_for(reach: Tensor, scaling: Scaling, global_scale: Tensor | None) -> Tensor:
    """`reach` is what the largest code must stand for."""
    encoding, dtype = scaling.encoding, scaling.dtype
    # On a GPU, PyTorch would multiply by a number's reciprocal instead.
    ideal = reach / torch.full_like(reach, encoding.largest)
    if global_scale is not None:
        ideal, reach = ideal / global_scale, reach / global_scale
    if scaling.rounding != "nearest":
        byte = _power_for(reach, ideal, scaling)
        if dtype == E8M0:
            return byte
        ideal = scale_values(byte)
    elif dtype != torch.float32:  # or at a tie, the stored scale might not be the one that is used
        ideal = _exactly(ideal)
        if dtype == torch.float16:
            # A subnormal scale rounds up, since the nearest could clip a third off the values.
            step = _LEAST_SCALES[dtype]
            rounded_up = (ideal * (1 / step)).ceil() * step
            ideal = torch.where(ideal < torch.finfo(dtype).tiny, rounded_up, ideal)
    return _stored(ideal.clamp(min=_LEAST_SCALES.get(dtype, torch.finfo(dtype).tiny)), dtype)


def _exactly(x: Tensor) -> Tensor:
    """The same value, which a kernel then finds without the fast form of any operation."""
    return x.copysign(x)


def _power_for(reach: Tensor, ideal: Tensor, scaling: Scaling) -> Tensor:
    encoding, rounding = scaling.encoding, scaling.rounding
    if rounding == "rceil":
        return _stored(ideal, E8M0)
    carry = 0 if rounding == "floor" else _MANTISSA
    if rounding == "even":
        assert isinstance(encoding, Float)
        carry = 1 << FP32_MANTISSA_BITS - encoding.mantissa_bits - 1
    return _e8m0(reach, carry, math.floor(math.log2(encoding.largest)))


def _stored(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Saturating. e8m0 rounds up, and its lowest step lies among fp32's subnormals."""
    if dtype == E8M0:
        return _e8m0(scale.masked_fill(scale <= _LEAST_SCALES[E8M0], 0.0), _MANTISSA, 0)
    return scale.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def _e8m0(size: Tensor, carry: int, less: int) -> Tensor:
    """The exponent of `size`, once `carry` is added to its mantissa."""
    field = exponent_field((size.view(torch.int32) + carry).view(torch.float32)) - less
    return field.clamp(0, _E8M0_NAN - 1).masked_fill(size.isnan(), _E8M0_NAN).byte()
