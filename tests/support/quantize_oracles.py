"""Reference results for epilogues that quantize."""

import torch

import epifuse as ef

BF16, FP32, E8M0 = torch.bfloat16, torch.float32, torch.float8_e8m0fnu


def exact_matmul(a, b):
    return a.cpu().float() @ b.cpu().float()


def assert_same_value(actual, expected):
    """Assert equal scales and values. The codes may differ in the sign of a zero."""
    assert (actual.format, actual.dtype) == (expected.format, expected.dtype)
    assert torch.equal(actual.scale.cpu().float(), expected.scale.float())
    assert torch.equal(actual.dequantize(FP32).cpu(), expected.dequantize(FP32))


def quantized_like_cutlass(x, format, block, scale_dtype, norm):
    """Quantize `x` by CUTLASS's block-scale rule, and return the scales and values in float64."""
    top = {"e4m3": 448, "e3m2": 28, "e2m1": 6}[format]
    blocks = x.double().unflatten(-1, (-1, block))
    ideal = blocks.abs().amax(-1, True) * norm / top
    if scale_dtype == E8M0:
        scale = ideal.log2().ceil().clamp(min=-127).exp2()
    else:
        scale = ideal.clamp(max=448).to(scale_dtype).double()
    steps = (blocks * (norm / scale).clamp(max=torch.finfo(FP32).max)).flatten(-2).float()
    codes = ef.quantize(steps, format, scale=1.0).dequantize().unflatten(-1, (-1, block))
    return scale[..., 0], (codes * scale / norm).flatten(-2)
