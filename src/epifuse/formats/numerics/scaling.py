"""Compute block scales, and convert values to codes and back.

Quantizing uses only operations that an epilogue supports, so the same code runs eagerly and is
traced into kernels.
"""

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

# How a computed scale is rounded. "nearest" rounds amax / largest to the scale's dtype, and the
# other modes give a power of two. "rceil" rounds amax / largest up. "floor", "ceil" and "even"
# round amax to a power of two, and divide by the element type's largest power of two.
ScaleRounding = Literal["nearest", "floor", "ceil", "even", "rceil"]

_E8M0_NAN = 255
_MANTISSA = (1 << FP32_MANTISSA_BITS) - 1
# fp16's normal range is too short for the scales of small weights.
_LEAST_SCALES = {torch.float16: 2.0**-24, E8M0: 2.0**-FP32_BIAS}
# The least global scale. Multiplied by e4m3's least scale, 2^-6, it still has a reciprocal that
# fp32 holds.
_LEAST_GLOBAL_SCALE = 2.0**-121


class Scaling(NamedTuple):
    """How to quantize a tensor: the format, the block, and how the scales are found and stored."""

    format: str
    block: Block
    dtype: torch.dtype  # of the scales
    rounding: ScaleRounding
    relative: bool = False  # the caller's scale is a ratio, to be multiplied by each block's amax
    exact: bool = False  # a kernel must divide exactly as PyTorch does, with no approximation
    computes_global_scale: bool = False  # from the whole tensor, before any block's scale

    @property
    def encoding(self) -> Encoding:
        return recipe_of(self.format).encoding

    @property
    def stored_dtype(self) -> torch.dtype:
        """The dtype in which scales are written. e8m0 is written as raw bytes."""
        return torch.uint8 if self.dtype == E8M0 else self.dtype

    @property
    def has_zero(self) -> bool:
        """Whether each block has a zero point, as it does for unsigned integers."""
        return isinstance(self.encoding, Integer) and self.encoding.least == 0


class Extents(NamedTuple):
    """How far each block's values extend from 0."""

    extent: Tensor  # the largest magnitude, or with a zero point the largest value above 0
    below: Tensor | None  # with a zero point, the largest magnitude below 0

    def merged(self, other: "Extents") -> "Extents":
        """Return the extents of blocks that have elements in both `self` and `other`."""
        extent = torch.maximum(self.extent, other.extent)
        if self.below is None or other.below is None:
            return Extents(extent, below=None)
        return Extents(extent, torch.maximum(self.below, other.below))


def block_extents(x: Tensor, scaling: Scaling) -> Extents:
    """Return the extents of each block of the fp32 tensor `x`."""
    below = block_maxima((-x).clamp(min=0), scaling.block) if scaling.has_zero else None
    magnitudes = x.abs() if below is None or scaling.relative else x.clamp(min=0)
    return Extents(block_maxima(magnitudes, scaling.block), below)


def finite_amax(x: Tensor) -> Tensor:
    """Return the largest finite magnitude in `x` as fp32, or 0 if there is none.

    A global scale is computed from this value, so a NaN or an infinity spoils only its own block.
    """
    magnitudes = x.float().abs()
    return block_maxima(torch.where(magnitudes < math.inf, magnitudes, 0.0), block=None)


def global_scale_for(amax: Tensor, scaling: Scaling) -> Tensor:
    """Return the global scale that gives a block holding `amax` the largest scale of its dtype.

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
    """Quantize `x`, and return the codes (not yet packed), the scales and the zero points.

    Scales are computed if `scale` is None. e8m0 scales may come back as uint8. If `x` holds only a
    part of each of its blocks, `extents` must have the extents of the whole blocks.
    """
    x, encoding, block = x.float(), scaling.encoding, scaling.block
    computed, below = scale is None, None
    if computed or scaling.relative or scaling.has_zero:
        extent, below = extents or block_extents(x, scaling)
    if scaling.relative and scale is not None:
        scale = extent * scale
    if scale is None:
        scale = _scale_for(extent if below is None else extent + below, scaling, global_scale)
    elif scale.dtype != scaling.dtype:
        scale = _stored(scale_values(scale), scaling.dtype)

    # Codes are computed from the scale as it is stored. torchao's rounding modes treat a scale of
    # 2^-127 as 2^-126 when they divide.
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
    """Apply the zero points and block scales, but no global scale, to decoded fp32 `values`."""
    shape = values.shape
    if zero is not None:
        values = values - spread(zero.float(), block, shape)
    return values * spread(scale_values(scale), block, shape)


def scale_values(scale: Tensor) -> Tensor:
    """Return `scale` as fp32. A uint8 tensor is read as e8m0."""
    if scale.dtype not in (torch.uint8, E8M0):
        return scale.float()
    field = (scale.view(torch.uint8) if scale.dtype == E8M0 else scale).int()
    return (
        power_of_two(field).clamp(min=_LEAST_SCALES[E8M0]).masked_fill(field == _E8M0_NAN, math.nan)
    )


def _scale_for(extent: Tensor, scaling: Scaling, global_scale: Tensor | None) -> Tensor:
    """Return the stored scale under which the largest code represents each block's `extent`."""
    encoding, dtype = scaling.encoding, scaling.dtype
    # The divisor is a tensor because, on a GPU, PyTorch would multiply by a scalar's reciprocal
    # instead.
    ideal = extent / torch.full_like(extent, encoding.largest)
    if global_scale is not None:
        ideal, extent = ideal / global_scale, extent / global_scale
    if scaling.rounding != "nearest":
        byte = _power_for(extent, ideal, scaling)
        if dtype == E8M0:
            return byte
        ideal = scale_values(byte)
    # Without an exact value, the scale that is stored might differ at a tie from the scale that is
    # used.
    elif dtype != torch.float32:
        ideal = _exactly(ideal)
        if dtype == torch.float16:
            # A subnormal scale rounds up, since the nearest could clip a third off the values.
            step = _LEAST_SCALES[dtype]
            rounded_up = (ideal * (1 / step)).ceil() * step
            ideal = torch.where(ideal < torch.finfo(dtype).tiny, rounded_up, ideal)
    return _stored(ideal.clamp(min=_LEAST_SCALES.get(dtype, torch.finfo(dtype).tiny)), dtype)


def _exactly(x: Tensor) -> Tensor:
    """Return `x` unchanged, but make a kernel compute it without any fast approximation.

    This works because "copysign" is not marked `tolerant` in the op table.
    """
    return x.copysign(x)


def _power_for(extent: Tensor, ideal: Tensor, scaling: Scaling) -> Tensor:
    """Return the e8m0 byte of a power-of-two scale, by the rounding mode of `scaling`."""
    encoding, rounding = scaling.encoding, scaling.rounding
    if rounding == "rceil":
        return _stored(ideal, E8M0)
    carry = 0 if rounding == "floor" else _MANTISSA
    if rounding == "even":
        assert isinstance(encoding, Float)
        carry = 1 << FP32_MANTISSA_BITS - encoding.mantissa_bits - 1
    return _e8m0(extent, carry, math.floor(math.log2(encoding.largest)))


def _stored(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert an fp32 `scale` to `dtype`, saturating.

    e8m0 rounds up. Its least value lies among fp32's subnormals, and so is a special case.
    """
    if dtype == E8M0:
        return _e8m0(scale.masked_fill(scale <= _LEAST_SCALES[E8M0], 0.0), _MANTISSA, 0)
    return scale.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def _e8m0(magnitude: Tensor, carry: int, shift: int) -> Tensor:
    """Return the biased exponent of `magnitude`, minus `shift`, as an e8m0 byte.

    `carry` is first added to the mantissa, and so decides when the exponent rounds up.
    """
    field = exponent_field((magnitude.view(torch.int32) + carry).view(torch.float32)) - shift
    return field.clamp(0, _E8M0_NAN - 1).masked_fill(magnitude.isnan(), _E8M0_NAN).byte()
