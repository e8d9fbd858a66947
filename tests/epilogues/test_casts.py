"""`ef.cast` and one-bit masks, on tensors and inside epilogues."""

import math
import typing

import numpy as np
import pytest
import torch

import epifuse as ef
from epifuse.casts import Rounding

FLOATS = [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]


def every_value(dtype):
    """Return every finite value of `dtype` in rising order. For integers, this covers int8."""
    if not dtype.is_floating_point:
        return torch.arange(-128, 128).double()
    codes = torch.arange(2 ** (8 * dtype.itemsize - 1)).to(
        torch.int16 if dtype.itemsize == 2 else torch.uint8
    )
    values = codes.view(dtype).double()
    values = values[values.isfinite()]
    return torch.cat([-values[1:].flip(0), values])


def by_search(x, dtype, rounding):
    """Round `x` by finding its two neighbours in the list of all values, and choosing one."""
    values = every_value(dtype)
    x = x.double().clamp(values[0], values[-1])
    above = torch.searchsorted(values, x)
    high, low = values[above], values[torch.searchsorted(values, x, right=True) - 1]
    inward, outward = torch.where(x > 0, low, high), torch.where(x > 0, high, low)
    tie, nearer = x - low == high - x, torch.where(x - low < high - x, low, high)
    even = (above - (values == 0).nonzero().item()) % 2 == 0
    away = torch.where(tie, outward, nearer)
    normal = torch.finfo(dtype).smallest_normal if dtype.is_floating_point else 0
    return {
        "nearest": torch.where(tie, torch.where(even, high, low), nearer),
        "toward_zero": inward,
        "toward_infinity": high,
        "toward_neg_infinity": low,
        "half_ulp_truncate": away,
        "half_ulp_trunc_dntz": torch.where(x.abs() < normal, inward, away),
    }[rounding]


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8], ids=str)
def test_every_rounding_at_and_around_every_tie(target, dtype):
    values = every_value(dtype)
    marks = torch.cat([values, (values[1:] + values[:-1]) / 2]).float()
    beyond = torch.tensor([math.inf, -math.inf])
    x = torch.cat([marks, *(marks.nextafter(end) for end in beyond), beyond, beyond.nan_to_num()])
    x = torch.cat([x, x.new_zeros(-len(x) % 256)]).view(-1, 256)
    styles = typing.get_args(Rounding)
    a, b = target.operands(len(x), 256, 8)
    fused = target.matmul(
        a * 0,
        b,
        lambda acc, x: [ef.cast(acc + x, dtype, style) for style in styles],
        x.to(target.device),
    )
    for style, result in zip(styles, fused, strict=True):
        assert result.dtype == dtype
        assert torch.equal(result.cpu().double(), by_search(x, dtype, style))
        assert torch.equal(ef.cast(x, dtype, style).double(), by_search(x, dtype, style))


def test_nan_and_the_ends_of_wide_integers():
    x = torch.tensor([math.nan, 3e9, -3e9, 1e30, -2.5])
    assert ef.cast(x, torch.int32).tolist() == [0, 2**31 - 1, -(2**31), 2**31 - 1, -2]
    assert ef.cast(x, torch.int64, "toward_neg_infinity").tolist() == [
        0,
        3 * 10**9,
        -3 * 10**9,
        2**63 - 1,
        -3,
    ]
    assert all(ef.cast(x, dtype, "toward_zero").float()[0].isnan() for dtype in FLOATS)


@pytest.mark.parametrize("n", [1, 8, 77, 1000])
def test_bits_are_packed_as_numpy_packs_them(target, n):
    a, b = target.operands(n=n)
    mask = a.float() @ b.float() > 0
    packed = target.matmul(a, b, lambda acc: ef.pack_bits(acc > 0))
    assert np.array_equal(packed.cpu(), np.packbits(mask.cpu(), axis=-1, bitorder="little"))
    assert torch.equal(ef.unpack_bits(packed, n), mask)
    masked = target.matmul(a, b, lambda acc, bits: (acc + 100) * ef.unpack_bits(bits, n), packed)
    assert torch.equal(masked != 0, mask)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ef.cast(x, torch.float16, "up"), "toward_infinity"),
        (lambda x: ef.cast(x, torch.bool), "bfloat16"),
        (ef.pack_bits, "bool"),
        (ef.unpack_bits, "uint8"),
        (lambda x: ef.unpack_bits(x.byte(), 70), "9 bytes"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.ones(8))
