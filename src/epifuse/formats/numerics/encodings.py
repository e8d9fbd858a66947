"""How one element is coded. A new narrow type is a row of `ENCODINGS`.

Encoding is written in the epilogue language, so it rounds alike on every device.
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
    """Of an fp32 that is not negative."""
    return x.view(torch.int32) >> FP32_MANTISSA_BITS & 0xFF


def power_of_two(field: Tensor) -> Tensor:
    return (field << FP32_MANTISSA_BITS).view(torch.float32)


@dataclass(frozen=True)
class Encoding:
    """Codes are held in `dtype`. Those of under 8 bits are int32 until they are packed."""

    bits: int
    largest: float
    dtype: torch.dtype

    def encode(self, x: Tensor) -> Tensor:
        """From fp32, to the nearest value, saturating."""
        raise NotImplementedError

    def decode(self, codes: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Float(Encoding):
    mantissa_bits: int
    bias: int

    def encode(self, x: Tensor) -> Tensor:
        if self.bits == 8:
            return x.clamp(-self.largest, self.largest).to(self.dtype)
        size = torch.where(x.abs() < self.largest, x.abs(), self.largest)  # NaN has no code
        lowest = FP32_BIAS + 1 - self.bias
        field = exponent_field(size).clamp(min=lowest)
        # An ulp of this is one step of the narrow type, so the sum rounds to a count of steps.
        anchor = power_of_two(field + (FP32_MANTISSA_BITS - self.mantissa_bits))
        steps = (size + anchor).view(torch.int32) & 0xFF
        sign = (x.signbit() & ~x.isnan()).int() << self.bits - 1
        return sign | ((field - lowest) << self.mantissa_bits) + steps

    def decode(self, codes: Tensor) -> Tensor:
        if self.bits == 8:
            return codes.float()
        size = codes & (1 << self.bits - 1) - 1
        doublings = ((size >> self.mantissa_bits) - 1).clamp(min=0)
        steps = size - (doublings << self.mantissa_bits) << doublings
        value = steps.float() * math.ldexp(1, 1 - self.bias - self.mantissa_bits)
        return torch.where(codes == size, value, -value)


@dataclass(frozen=True)
class Integer(Encoding):
    least: int

    def encode(self, x: Tensor) -> Tensor:
        whole = torch.where(x.isnan(), 0.0, x).clamp(self.least, self.largest).round()
        return whole.to(self.dtype) if self.bits == 8 else whole.int() & (1 << self.bits) - 1

    def decode(self, codes: Tensor) -> Tensor:
        if self.bits == 8:
            return codes.float()
        return torch.where(codes > self.largest, codes - (1 << self.bits), codes).float()


@dataclass(frozen=True)
class Wide(Encoding):
    """The kept values of a 2:4 weight that is not quantised."""

    def decode(self, codes: Tensor) -> Tensor:
        return codes.float()


@dataclass(frozen=True)
class Table(Encoding):
    values: tuple[float, ...]  # rising

    def encode(self, x: Tensor) -> Tensor:
        x = torch.where(x.isnan(), 0.0, x)
        codes = torch.zeros_like(x, dtype=torch.int32)
        for low, high in pairwise(self.values):
            codes = codes + (x > (low + high) / 2)
        return codes

    def decode(self, codes: Tensor) -> Tensor:
        return _looked_up(self.values, codes)


def _looked_up(values: Sequence[float], codes: Tensor) -> Tensor:
    """A table in a tensor would be copied from the host, which a CUDA graph cannot capture."""
    found = torch.full_like(codes, values[0], dtype=torch.float32)
    for code, value in enumerate(values[1:], 1):
        found = found.masked_fill(codes == code, value)
    return found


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
    "bfloat16": Wide(16, torch.finfo(torch.bfloat16).max, torch.bfloat16),
    "float16": Wide(16, torch.finfo(torch.float16).max, torch.float16),
}
# The element of each dtype that holds one code.
ELEMENTS = {own.dtype: name for name, own in ENCODINGS.items() if own.bits >= 8}
