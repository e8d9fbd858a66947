"""Grouped matmuls with low-precision operands, and with quantized results."""

import pytest
import torch
from cases import low_precision
from cases.groups import (
    COUNTS,
    SPARE_ROWS,
    check_grouped,
    gather_of,
    grouped_in_float64,
    grouped_operands,
    offsets_of,
    scatter_of,
)
from cases.low_precision import BF16, BLOCK_FP8, INT4, NATIVE, operand

import epifuse as ef

G, ROWS = len(COUNTS), sum(COUNTS) + SPARE_ROWS
KINDS = [
    *NATIVE[:5],
    NATIVE[6],
    NATIVE[8],
    (BF16, INT4),
    (BF16, "mxfp4"),
    low_precision.MIXED_INPUT[3],
    low_precision.MIXED_INPUT[16],
    low_precision.MIXED_INPUT[17],
    (INT4, BF16),
    low_precision.DEQUANTIZED_FIRST[1],
    low_precision.DEQUANTIZED_FIRST[8],
    low_precision.SPARSE[0],
    low_precision.SPARSE[4],
]


def low_precision_call(target, kinds, counts=COUNTS, tokens=ROWS, n=200, k=640):
    a, b = operand(target, (tokens, k), kinds[0]), operand(target, (len(counts), n, k), kinds[1])
    return a, b.mT, offsets_of(target, counts)


@low_precision.for_each_pairing(KINDS)
@pytest.mark.parametrize("gathers", [False, True])
def test_every_kind_of_operand(target, kinds, gathers):
    gather = gather_of(target, ROWS, 150) if gathers else None
    call = low_precision_call(target, kinds, tokens=150 if gathers else ROWS)
    bias = ef.per_group(target.grid(G, 200))
    check_grouped(target, *call, torch.add, bias, gather=gather, out_dtype=torch.float32)


@low_precision.for_each_pairing([NATIVE[2], BLOCK_FP8, NATIVE[4], (BF16, INT4), (BF16, "mxfp4")])
@pytest.mark.parametrize("counts", [(1, 0, 3, 2), (900, 1100, 70, 2000)], ids=["few", "many"])
def test_small_and_large_groups(hopper, kinds, counts):
    call, gather = (
        low_precision_call(hopper, kinds, counts, 300, 1024),
        gather_of(hopper, sum(counts), 300),
    )
    check_grouped(hopper, *call, lambda acc: torch.mul(*acc.chunk(2, 1)) / 64, gather=gather)


def test_int8_sums_stay_whole(target):
    call = low_precision_call(target, NATIVE[7])
    actual = ef.grouped_matmul(*call, config=target.config())
    assert torch.equal(actual, grouped_in_float64(*call).int())


def test_k_blocked_weights(target):
    a, b, offsets = grouped_operands(target, k=200)
    actual = ef.grouped_matmul(a, ef.block_k(b.mT).mT, offsets, config=target.config())
    assert torch.equal(actual, grouped_in_float64(a, b, offsets).bfloat16())


QUANTIZERS = {
    "block_fp8": lambda z: ef.quantize(z, "e4m3", 128, scale_rounding="ceil"),
    "row_fp8": lambda z: ef.quantize(z, "e4m3", (1, -1), scale_rounding="ceil"),
    "tensor_fp8": lambda z: ef.quantize(z, "e4m3", scale_rounding="ceil"),
    "mxfp4": lambda z: ef.quantize(z, "mxfp4", swizzle=True),
}


@pytest.mark.parametrize("name", QUANTIZERS)
@pytest.mark.parametrize("scatters", [False, True])
def test_quantized_results(target, name, scatters):
    def gated(acc):
        return torch.mul(*acc.chunk(2, 1)).float()

    call, quantizer = low_precision_call(target, BLOCK_FP8, n=512, k=128), QUANTIZERS[name]
    indices = {"gather": gather_of(target, ROWS, ROWS)}
    if scatters:
        indices["scatter"] = torch.randperm(ROWS).to(target.device)
    expected = quantizer(grouped_in_float64(*call, gated, **indices))
    target.poison_free_memory(expected.codes)
    actual = ef.grouped_matmul(
        *call, lambda acc: quantizer(gated(acc)), **indices, config=target.config()
    )
    assert (actual.format, actual.swizzled) == (expected.format, expected.swizzled)
    assert torch.equal(actual.dequantize(torch.float32), expected.dequantize())


def test_a_quantized_result_feeds_a_grouped_stage(target):
    a, first, offsets = low_precision_call(target, BLOCK_FP8, n=256, k=128)
    _, second, _ = low_precision_call(target, BLOCK_FP8, n=64, k=256)
    scatter = scatter_of(target, ROWS, ROWS)

    def bounded(acc):
        return (acc / 16).round().clamp(-4, 4)

    def quantized(acc):
        return QUANTIZERS["block_fp8"](bounded(acc))

    stages = (
        ef.Stage(first, quantized, offsets=offsets),
        ef.Stage(second, offsets=offsets, scatter=scatter),
    )
    actual = ef.chain(a, *stages, out_dtype=torch.float32, config=target.config())
    expected = grouped_in_float64(
        grouped_in_float64(a, first, offsets, bounded), second, offsets, scatter=scatter
    )
    assert torch.equal(actual.double(), expected)
