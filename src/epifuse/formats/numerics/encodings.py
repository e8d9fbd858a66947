"""Element types: how one value is converted to a code, and back.

To add an element type, add an entry to `ENCODINGS`. Its key becomes a format name for
`ef.quantize`. The entry gives the code's bits (4, 6 or 8), the largest value, the storage dtype,
and the fields of its class:

- `Float`: the mantissa bits and the exponent bias. An 8-bit float must be a PyTorch dtype, and
  a smaller one may have at most 4 exponent bits.
- `Integer`: the least value. A least value of 0 gives the format a zero point.
- `Table`: the 16 values of a 4-bit code, in ascending order.

For these classes, `codegen/quant_types.py` derives the CUDA type that dequantizes in a kernel. It
handles floats, 4-bit integers, int8 and tables. Anything else needs a subclass of `Encoding`, a
case there, and a CUDA type.

`encode` may use only operations that an epilogue supports. The same code then runs eagerly and is
traced into kernels, so it rounds alike on every device.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

FP32_MANTISSA_BITS = 23
FP32_BIAS = 127


def exponent_field(x: Tensor) -> Tensor:
    """Return the biased exponent of the non-negative fp32 `x`, as int32."""
    return x.view(torch.int32) >> FP32_MANTISSA_BITS & 0xFF


def power_of_two(field: Tensor) -> Tensor:
    """Return the fp32 power of two whose biased exponent is the int32 `field`."""
    return (field << FP32_MANTISSA_BITS).view(torch.float32)


@dataclass(frozen=True)
class Encoding:
    """An element type. Codes of fewer than 8 bits are int32 until they are packed into bytes."""

    bits: int  # in one code
    largest: float  # the largest finite value
    dtype: torch.dtype  # of the tensor that stores the codes

    def encode(self, x: Tensor) -> Tensor:
        """Return the code of the value nearest to the fp32 `x`, saturating at the range's ends."""
        raise NotImplementedError

    def decode(self, codes: Tensor) -> Tensor:
        """Return the fp32 values of unpacked `codes`, before any scale or zero point."""
        raise NotImplementedError


@dataclass(frozen=True)
class Float(Encoding):
    """A sign, an exponent and a mantissa. Below 8 bits, there is no NaN or infinity."""

    mantissa_bits: int
    bias: int

    def encode(self, x: Tensor) -> Tensor:
        if self.bits == 8:
            return x.clamp(-self.largest, self.largest).to(self.dtype)
        magnitude = torch.where(x.abs() < self.largest, x.abs(), self.largest)  # NaN has no code
        lowest = FP32_BIAS + 1 - self.bias
        field = exponent_field(magnitude).clamp(min=lowest)
        # One ulp of `anchor` is one step of this type, so the fp32 addition rounds the magnitude to
        # a count of steps, which is left in the sum's low bits.
        anchor = power_of_two(field + (FP32_MANTISSA_BITS - self.mantissa_bits))
        steps = (magnitude + anchor).view(torch.int32) & 0xFF
        sign = (x.signbit() & ~x.isnan()).int() << self.bits - 1
        return sign | ((field - lowest) << self.mantissa_bits) + steps

    def decode(self, codes: Tensor) -> Tensor:
        if self.bits == 8:
            return codes.float()
        magnitude = codes & (1 << self.bits - 1) - 1
        doublings = ((magnitude >> self.mantissa_bits) - 1).clamp(min=0)
        steps = magnitude - (doublings << self.mantissa_bits) << doublings
        value = steps.float() * math.ldexp(1, 1 - self.bias - self.mantissa_bits)
        return torch.where(codes == magnitude, value, -value)


@dataclass(frozen=True)
class Integer(Encoding):
    """An integer from `least` to `largest`, in two's complement if signed. NaN encodes as 0."""

    least: int

    def encode(self, x: Tensor) -> Tensor:
        whole = torch.where(x.isnan(), 0.0, x).clamp(self.least, self.largest).round()
        return whole.to(self.dtype) if self.bits == 8 else whole.int() & (1 << self.bits) - 1

    def decode(self, codes: Tensor) -> Tensor:
        if self.bits == 8:
            return codes.float()
        return torch.where(codes > self.largest, codes - (1 << self.bits), codes).float()


@dataclass(frozen=True)
class Unquantized(Encoding):
    """A 16-bit float, for the kept values of a 2:4 weight that is not quantized."""

    def decode(self, codes: Tensor) -> Tensor:
        return codes.float()


@dataclass(frozen=True)
class Table(Encoding):
    """A codebook: each code is an index into `values`. NaN encodes as 0.0 does."""

    values: tuple[float, ...]  # in ascending order

    def encode(self, x: Tensor) -> Tensor:
        x = torch.where(x.isnan(), 0.0, x)
        codes = torch.zeros_like(x, dtype=torch.int32)
        for low, high in pairwise(self.values):
            codes = codes + (x > (low + high) / 2)
        return codes

    def decode(self, codes: Tensor) -> Tensor:
        return _looked_up(self.values, codes)


def _looked_up(values: Sequence[float], codes: Tensor) -> Tensor:
    """Return `values[codes]`, without making a tensor of `values`.

    Such a tensor would be copied from the host, which a CUDA graph cannot capture.
    """
    decoded = torch.full_like(codes, values[0], dtype=torch.float32)
    for code, value in enumerate(values[1:], 1):
        decoded = decoded.masked_fill(codes == code, value)
    return decoded


# The quantiles of a normal distribution, as Dettmers et al. (2023) give them for QLoRA.
_NORMAL_FLOATS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)

ENCODINGS: dict[str, Encoding] = {
    "e4m3": Float(8, 448.0, torch.float8_e4m3fn, mantissa_bits=3, bias=7),
    "e5m2": Float(8, 57344.0, torch.float8_e5m2, mantissa_bits=2, bias=15),
    "e3m2": Float(6, 28.0, torch.uint8, mantissa_bits=2, bias=3),
    "e2m3": Float(6, 7.5, torch.uint8, mantissa_bits=3, bias=1),
    "e2m1": Float(4, 6.0, torch.uint8, mantissa_bits=1, bias=1),
    "int8": Integer(8, 127.0, torch.int8, least=-128),
    "int4": Integer(4, 7.0, torch.uint8, least=-8),
    "uint4": Integer(4, 15.0, torch.uint8, least=0),
    "nf4": Table(4, 1.0, torch.uint8, _NORMAL_FLOATS),
    "bfloat16": Unquantized(16, torch.finfo(torch.bfloat16).max, torch.bfloat16),
    "float16": Unquantized(16, torch.finfo(torch.float16).max, torch.float16),
}
# The name of the element type for each dtype that holds exactly one code.
ELEMENTS = {encoding.dtype: name for name, encoding in ENCODINGS.items() if encoding.bits >= 8}
