"""Products of fp8, int8, quantised and 2:4 operands."""

import pytest
import torch
from helpers import as_tuple, in_float64
from narrow import operands

BF16, F16, F32, U8, I8 = torch.bfloat16, torch.float16, torch.float32, torch.uint8, torch.int8
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ROW, TILE = (1, -1), (128, 128)
INT4 = ("int4", 128, BF16)
BLOCK_FP8 = ("e4m3", 128), ("e4m3", TILE)

NATIVE = [
    (E4M3, E4M3),
    (E5M2, ("e4m3", None)),
    (("e4m3", ROW), ("e5m2", ROW, BF16, {"global_scale": 0.25})),
    BLOCK_FP8,
    (("e5m2", TILE), ("e4m3", 128, torch.float8_e8m0fnu)),
    (("e4m3", 256, BF16), ("e4m3", ROW)),
    (("e4m3", (64, -1)), ("e4m3", (48, 128))),
    (I8, I8),
    (("int8", ROW), ("int8", ROW)),
    (("int8", 128), ("int8", TILE)),
]
DECODED = [
    (BF16, INT4),
    (BF16, ("int4", 32)),
    (F16, ("int4", 64)),
    (F16, ("uint4", 128, F16, {"zero": U8})),
    (BF16, ("uint4", 64, F16, {"zero": F16})),
    (BF16, ("uint4", ROW, {"zero": U8})),
    (BF16, ("int4", 512, BF16, {"zero": I8})),
    (BF16, ("int8", ROW)),
    (F16, ("int8", 128, F16, {"zero": I8})),
    (BF16, E4M3),
    (F16, ("e4m3", TILE)),
    (BF16, ("e5m2", 64)),
    (BF16, "mxfp8"),
    (BF16, "mxfp6"),
    (F16, ("e3m2", ROW)),
    (BF16, "mxfp4"),
    (F16, "mxfp4"),
    (BF16, ("nvfp4", {"global_scale": 0.5})),
    (F16, ("nvfp4", {"swizzle": True})),
    (INT4, BF16),
    ("mxfp4", BF16),
    (("e4m3", TILE), F16),
    (("mxfp6", {"swizzle": True}), BF16),
]
EXPANDED = [
    ("mxfp8", "mxfp8"),
    ("mxfp8", "mxfp4"),
    (("nvfp4", {"global_scale": 2.0, "swizzle": True}), ("nvfp4", {"global_scale": 0.25})),
    (("e4m3", ROW), INT4),
    ("e2m3", "e3m2"),
    (("int8", ROW, {"zero": I8}), ("int8", ROW)),
    (BF16, ("int4", 96)),
    (F16, ("e4m3", (-1, 1))),
    (F16, ("uint4", 128, F16, {"zero": U8, "shuffled": True})),
    (("int4", 32, {"shuffled": True}), ("int4", 32, {"shuffled": True})),
    ("mxfp4", ("int4", 32, {"shuffled": True})),
]
SPARSE = [
    (BF16, ("2:4", BF16)),
    (F16, ("2:4", F16)),
    (E4M3, ("2:4", E5M2)),
    (("e4m3", ROW), ("2:4", "e2m1", ROW)),
    (BLOCK_FP8[0], ("2:4", *BLOCK_FP8[1])),
    (("int8", ROW), ("2:4", "int8", ROW)),
    (BF16, ("2:4", "mxfp4")),
    ("mxfp8", ("2:4", F16)),
]
# One of each main loop.
LOOPS = [NATIVE[2], BLOCK_FP8, NATIVE[8], DECODED[3], (BF16, "mxfp4"), (INT4, BF16), *SPARSE[:3:2]]


def pairings(kinds):
    names = [str(pair).replace("torch.", "").replace(" ", "").replace("'", "") for pair in kinds]
    return pytest.mark.parametrize("kinds", kinds, ids=names)


def assert_exact(target, a, b, **options):
    actual = target.matmul(a, b, out_dtype=F32, config=target.config(**options))
    for got, want in zip(as_tuple(actual), as_tuple(in_float64(a, b)), strict=True):
        torch.testing.assert_close(got.double(), want, rtol=0, atol=0)


@pairings(NATIVE + DECODED + EXPANDED + SPARSE)
@pytest.mark.parametrize("shape", [(5, 200, 1184), (300, 328, 613)], ids=str)
def test_every_pairing_is_exact(target, kinds, shape):
    assert_exact(target, *operands(target, *kinds, *shape))


@pairings(LOOPS)
def test_a_product_of_many_tiles(hopper, kinds):
    assert_exact(hopper, *operands(hopper, *kinds, 2700, 3400, 384))


def test_the_result_has_the_dtype_that_a_stands_for(cpu):
    for a_kind, b_kind, dtype in [
        (E4M3, E5M2, BF16),
        (I8, I8, torch.int32),
        (F16, INT4, F16),
        (("e4m3", ROW, {"dtype": F16}), E4M3, F16),
        (("int8", ROW, {"dtype": F32}), I8, F32),
    ]:
        assert cpu.matmul(*operands(cpu, a_kind, b_kind, 3, 8, 16)).dtype == dtype
