"""The element encodings and the named recipes, against ml_dtypes and torchao."""

import itertools

import numpy as np
import pytest
import torch

import epifuse as ef

FLOATS = {
    "e4m3": (8, "float8_e4m3fn"),
    "e5m2": (8, "float8_e5m2"),
    "e3m2": (6, "float6_e3m2fn"),
    "e2m3": (6, "float6_e2m3fn"),
    "e2m1": (4, "float4_e2m1fn"),
}
TYPES = FLOATS | {"int4": (4, "int4"), "uint4": (4, "uint4")}
E8M0 = torch.float8_e8m0fnu


def reference_type(name):
    return getattr(pytest.importorskip("ml_dtypes"), name)


def torchao(module):
    return pytest.importorskip(f"torchao.prototype.mx_formats.{module}")


def stream(codes, bits):
    each_bit = np.unpackbits(np.asarray(codes, np.uint8)[..., None], -1, bits, "little")
    return torch.from_numpy(np.packbits(each_bit.reshape(len(codes), -1), -1, "little"))


def as_bytes(tensor):
    return tensor.view(torch.uint8)


def assert_same_floats(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.nan_to_num().signbit(), expected.nan_to_num().signbit())


@pytest.mark.parametrize("format", TYPES)
def test_every_code_dequantizes(format):
    bits, name = TYPES[format]
    codes = np.arange(2**bits, dtype=np.uint8)[None]
    expected = torch.from_numpy(codes.view(reference_type(name)).astype(np.float32))
    quantized = ef.QTensor.from_parts(stream(codes, bits), format)
    assert_same_floats(quantized.dequantize(torch.float32), expected)


def test_every_power_of_two_scale_dequantizes():
    codes = np.arange(256, dtype=np.uint8)[:, None]
    expected = torch.from_numpy(codes.view(reference_type("float8_e8m0fnu")).astype(np.float32))
    ones = torch.ones(256, 1, dtype=torch.int8)
    quantized = ef.QTensor.from_parts(ones, "int8", scale=torch.from_numpy(codes))
    assert quantized.scale.dtype == E8M0
    assert_same_floats(quantized.dequantize(torch.float32), expected)


def around_every_boundary(values):
    """Return each value, each midpoint between two values, and the fp32 neighbours of both."""
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2])
    beside = (np.nextafter(points, np.float32(way)) for way in (-np.inf, np.inf))
    return np.concatenate([points, *beside, np.float32([-0.0, 1e-45, 3e38, -np.inf, np.inf])])


@pytest.mark.parametrize("format", FLOATS)
def test_floats_round_to_nearest_even_and_saturate(format):
    bits, name = FLOATS[format]
    dtype = reference_type(name)
    values = np.arange(2**bits, dtype=np.uint8).view(dtype).astype(np.float32)
    values = np.unique(values[np.isfinite(values)])
    x = around_every_boundary(values)[None]
    expected = x.clip(values[0], values[-1]).astype(dtype).view(np.uint8)
    codes = ef.quantize(torch.from_numpy(x), format, scale=1.0).codes
    assert torch.equal(as_bytes(codes), stream(expected, bits))


@pytest.mark.parametrize(("format", "low", "high"), [("int8", -128, 127), ("int4", -8, 7)])
def test_integers_round_to_nearest_even_and_saturate(format, low, high):
    x = torch.from_numpy(around_every_boundary(np.arange(low - 2, high + 3, dtype=np.float32)))
    quantized = ef.quantize(x[None], format, scale=1.0)
    assert torch.equal(quantized.dequantize()[0], x.round().clamp(low, high))


@pytest.mark.parametrize(
    ("format", "value"),
    [("e4m3", torch.nan), ("e2m1", 6.0), ("e3m2", 28.0), ("int4", 0), ("nf4", 0)],
)
def test_nan_under_a_given_scale(format, value):
    quantized = ef.quantize(torch.tensor([[torch.nan, -torch.nan]]), format, scale=1.0)
    assert_same_floats(quantized.dequantize(), torch.full((1, 2), float(value)))


def test_nf4_has_qloras_values_and_takes_the_nearest():
    theirs = pytest.importorskip("torchao.quantization").to_nf4(torch.randn(256, 64)).nf4
    codes = stream(np.arange(16)[None], 4)
    values = ef.QTensor.from_parts(codes, "nf4").dequantize(torch.float32)[0]
    torch.testing.assert_close(values, theirs, rtol=0, atol=5e-5)  # theirs have four decimals
    x = torch.linspace(-1.2, 1.2, 2001)
    nearest = values[(x[:, None] - values).abs().argmin(1)]
    assert torch.equal(ef.quantize(x[None], "nf4", scale=1.0).dequantize()[0], nearest)


def wide_ranging(dtype, lowest=-100, highest=100):
    """Return rows of very different magnitudes.

    One block is zero, and others peak near a power of two.
    """
    x = torch.randn(130, 160) * torch.randint(lowest, highest, (130, 1)).float().exp2()
    x[:8] = torch.rand(8, 160) - 0.5
    x[:7, 0] = torch.tensor([1, 1.5, 1.75, 1.875, 1.9375, 1 + 2**-7, 2 - 2**-7])
    x[7, :32] = 0
    return x.to(dtype)


MX = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e3m2": "fp6_e3m2",
    "e2m3": "fp6_e2m3",
    "e2m1": torch.float4_e2m1fn_x2,
}


def assert_parts(ours, scale, codes):
    if ours.codes.shape != codes.shape:  # torchao keeps an fp6 in each byte
        codes = stream(codes.numpy(), 6)
    assert torch.equal(as_bytes(ours.scale).flatten(), as_bytes(scale).flatten())
    assert torch.equal(as_bytes(ours.codes), as_bytes(codes))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("swizzle", [False, True])
@pytest.mark.parametrize(
    ("format", "element"), [("mxfp8", "e4m3"), ("mxfp6", "e2m3"), ("mxfp4", "e2m1")]
)
def test_named_mx_recipes_match_torchao(format, element, swizzle, dtype):
    x = wide_ranging(dtype, -135, 125)
    x[8, 0] = torch.inf
    theirs = torchao("mx_tensor").to_mx(x, MX[element], 32, is_swizzled_scales=swizzle)
    assert_parts(ef.quantize(x, format, swizzle=swizzle), *theirs)


@pytest.mark.parametrize("rounding", ["floor", "ceil", "even", "rceil"])
def test_each_rule_for_a_power_of_two_matches_torchao(rounding):
    mx, x = torchao("mx_tensor"), wide_ranging(torch.bfloat16)
    for element, block in itertools.product(MX, (16, 32)):
        theirs = mx.to_mx(x, MX[element], block, mx.ScaleCalculationMode[rounding.upper()])
        ours = ef.quantize(x, element, block, scale_dtype=E8M0, scale_rounding=rounding)
        assert_parts(ours, *theirs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("two_levels", [False, True])
def test_nvfp4_matches_torchao(dtype, two_levels):
    nv, x = torchao("nvfp4_tensor"), wide_ranging(dtype, -12, 14)
    global_scale = nv.per_tensor_amax_to_scale(x.abs().amax()) if two_levels else None
    ours = ef.quantize(x, "nvfp4", global_scale=None if two_levels else 1.0)
    assert ours.global_scale == global_scale
    assert_parts(ours, *nv.nvfp4_quantize(x, 16, global_scale))
    theirs = nv.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=global_scale).dequantize(torch.float32)
    torch.testing.assert_close(ours.dequantize(torch.float32), theirs, rtol=2**-22, atol=0)


def test_swizzled_scales_lie_where_the_layout_says():
    x = torch.randn(2, 200, 6 * 32) * torch.randint(-20, 20, (2, 200, 1)).exp2()
    plain, ours = (ef.quantize(x, "mxfp8", swizzle=swizzle) for swizzle in (False, True))
    i, j = torch.arange(200)[:, None], torch.arange(6)
    offsets = 512 * (i // 128 * 2 + j // 4) + 16 * (i % 32) + 4 * (i % 128 // 32) + j % 4
    expected = torch.zeros(2, 256 * 8, dtype=torch.uint8)
    expected[:, offsets] = as_bytes(plain.scale)
    assert torch.equal(as_bytes(ours.scale), expected)
    assert torch.equal(ours.dequantize(), plain.dequantize())
