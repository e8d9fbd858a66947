"""`ef.quantize` inside an epilogue, with blocks of several rows or with swizzled scales."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from cases.low_precision import operand
from gradients import assert_gradients
from helpers import assert_same_quantized
from quantize_oracles import assert_same_value, exact_matmul, quantized_like_cutlass

import epifuse as ef

BF16, FP32, E8M0 = torch.bfloat16, torch.float32, torch.float8_e8m0fnu
HOPPER = ef.Config(arch="sm_90")


def along_columns(acc, bias):
    return ef.quantize(acc.relu() + bias, "mxfp4", axis=-2)


def beside_its_values(acc, bias):
    return ef.quantize(acc + bias, "e4m3", 128, axis=-2, scale_rounding="ceil"), acc + bias


def gated(acc, bias):
    gate, up = (acc + bias).chunk(2, -1)
    return ef.quantize(gate.relu() * up, "mxfp8", axis=-2)


def tiles(acc, bias):
    return ef.quantize(acc + bias, "e4m3", (32, 32), scale_rounding="ceil")


def both_ways(acc, bias):
    return ef.quantize(acc + bias, "mxfp8"), ef.quantize(acc + bias, "mxfp8", axis=-2)


def transposed(acc, bias):
    return ef.quantize((acc + bias).mT, "mxfp8")


def swizzled(acc, bias):
    return ef.quantize(acc + bias, "mxfp8", swizzle=True)


def swizzled_columns(acc, bias):
    return ef.quantize(acc + bias, "mxfp8", axis=-2, swizzle=True)


def swizzled_heads(acc, bias):
    return ef.quantize((acc + bias).unflatten(-1, (2, -1)), "mxfp8", swizzle=True)


# For each epilogue: whether the matmul is transposed, and a word from the summary of each later
# step.
CASES = {
    along_columns: (True, []),
    beside_its_values: (True, []),
    transposed: (True, []),
    gated: (False, ["fp32"]),
    tiles: (False, ["fp32"]),
    both_ways: (False, ["fp32"]),
    swizzled: (False, []),
    swizzled_columns: (True, []),
    swizzled_heads: (False, ["swizzles"]),
}
every_case = pytest.mark.parametrize("epilogue", CASES, ids=lambda epilogue: epilogue.__name__)


def assert_all_same(actual, expected, same=assert_same_quantized):
    tuples = (
        results if isinstance(results, tuple) else (results,) for results in (actual, expected)
    )
    for got, want in zip(*tuples, strict=True):
        if isinstance(want, ef.QTensor):
            assert (got.axis, got.block, got.swizzled) == (want.axis, want.block, want.swizzled)
            same(got, want.bfloat16())
        else:
            assert got.is_contiguous()
            assert torch.equal(got.cpu(), want.bfloat16())


@every_case
def test_as_on_a_tensor(target, epilogue):
    (a, b), bias = target.operands(m=160, n=128), target.grid(128)
    expected = epilogue(exact_matmul(a, b), bias.cpu().float())
    assert_all_same(target.matmul(a, b, epilogue, bias), expected, assert_same_value)


@every_case
@pytest.mark.parametrize("rows", [(0,), (1,), (33,), (2, 75)], ids=str)
def test_any_rows(cpu, epilogue, rows):
    a, b, bias = cpu.grid(*rows, 40), cpu.grid(40, 70), cpu.grid(70)
    assert_all_same(ef.matmul(a, b, epilogue, bias), epilogue(exact_matmul(a, b), bias.float()))


@every_case
def test_explain_says_how(cpu, epilogue):
    (a, b), (is_transposed, words) = cpu.operands(4096, 512, 512), CASES[epilogue]
    plan = ef.explain(ef.matmul, a, b, epilogue, cpu.grid(512), config=HOPPER)
    assert any("b.mT @ a.mT" in note for note in plan.notes) == is_transposed
    for kernel, word in zip(plan.kernels[1:], words, strict=True):
        assert (kernel.name, word in kernel.summary) == ("ef.quantize", True)


def swizzled_under_its_own_global_scale(acc, bias):
    amax = (acc + bias).abs().amax()
    return ef.quantize(acc + bias, "mxfp8", global_scale=amax.log2().ceil().exp2(), swizzle=True)


def swizzled_beside_sums(acc, bias):
    return ef.quantize(acc - acc.amax(-2, True), "mxfp4", swizzle=True)


@pytest.mark.parametrize(
    "epilogue", [swizzled, swizzled_under_its_own_global_scale, swizzled_beside_sums]
)
@pytest.mark.parametrize("shape", [(256, 256), (1, 32), (3, 1, 64), (2, 130, 200)], ids=str)
def test_swizzled_scales_are_stored_with_their_padding(target, epilogue, shape):
    a, b, bias = target.grid(*shape[:-1], 40), target.grid(40, shape[-1]), target.grid(shape[-1])
    expected = epilogue(exact_matmul(a, b), bias.cpu().float())
    target.poison_free_memory(expected.scale)
    actual = target.matmul(a, b, epilogue, bias)
    assert torch.equal(actual.scale.cpu().view(torch.uint8), expected.scale.view(torch.uint8))
    assert_all_same(actual, expected, assert_same_value)


def test_several_matmuls_are_transposed_together(target):
    def epilogue(gate, up, bias):
        return ef.quantize((gate + bias).relu() * up, "mxfp4", axis=-2)

    (a, gate), up, bias = target.operands(m=160, n=128), target.grid(40, 128), target.grid(128)
    expected = epilogue(exact_matmul(a, gate), exact_matmul(a, up), bias.cpu().float())
    assert_all_same(target.matmul(a, (gate, up), epilogue, bias), expected, assert_same_value)
    assert len(ef.explain(ef.matmul, a, (gate, up), epilogue, bias, config=HOPPER).kernels) == 1


@pytest.mark.parametrize("kind", ["mxfp4", ("2:4", BF16), ("int4", 32, {"dtype": FP32})], ids=str)
def test_with_a_low_precision_weight(cpu, kind):
    a, b, bias = cpu.grid(70, 64), operand(cpu, (48, 64), kind).T, cpu.grid(48)
    assert_all_same(
        ef.matmul(a, b, along_columns, bias), along_columns(exact_matmul(a, b), bias.float())
    )


def test_given_scales_and_a_value_that_changes_afterwards(cpu):
    def epilogue(acc, scale):
        q = ef.quantize(acc, "e4m3", (8, 8), scale=scale, global_scale=0.5)
        return q, acc.add_(1)

    (a, b), scale = cpu.operands(), torch.rand(9, 11) + 0.5
    assert_all_same(ef.matmul(a, b, epilogue, scale), epilogue(exact_matmul(a, b), scale))


def test_the_value_can_be_read(cpu):
    def epilogue(acc):
        return ef.quantize(acc, "int4", 32, axis=-2).dequantize(FP32)

    a, b = cpu.operands()
    assert torch.equal(ef.matmul(a, b, epilogue), epilogue(exact_matmul(a, b)))


@pytest.mark.parametrize("block", [(32, 1), (32, 32)], ids=["transposed", "later"])
@pytest.mark.parametrize("compiles", [False, True])
def test_the_gradient_goes_straight_through(cpu, block, compiles):
    def epilogue(acc, bias):
        return ef.quantize(F.silu(acc + bias), "e4m3", block, axis=-2)

    def layer(a, b, bias):
        return ef.matmul(a, b, epilogue, bias).dequantize()

    torch._dynamo.reset()
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiles else layer
    for m in (70, 100, 40):
        leaves = [tensor.requires_grad_() for tensor in (*cpu.operands(m, 64), cpu.grid(64))]
        a, b, bias = wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
        y, incoming = run(*leaves), cpu.grid(m, 64)
        with torch.no_grad():
            assert torch.equal(y, layer(*leaves))
        expected = torch.autograd.grad(F.silu(a @ b + bias), wide, incoming.double())
        assert_gradients(torch.autograd.grad(y, leaves, incoming), expected, BF16)


def test_the_result_feeds_the_next_stage(cpu):
    (a, b), bias, w = cpu.operands(n=64), cpu.grid(64), cpu.grid(64, 24)
    actual = ef.chain(a, ef.Stage(b, tiles, bias), ef.Stage(w), out_dtype=FP32)
    assert torch.equal(actual, tiles(exact_matmul(a, b), bias.float()).dequantize() @ w.float())


@pytest.mark.parametrize("later", [False, True])
def test_the_catalogues_column_major_block_scales(cpu, target, later):
    options = {"format": "e2m1", "block": 16, "scale_dtype": torch.float8_e4m3fn, "axis": -2}
    epilogue = partial(ef.fusions.block_scaled_linear_combination, **options)
    # A prime alpha keeps the values away from ties, which a rounded reciprocal could tip.
    (a, b), c, bias = cpu.operands(m=96, k=1), cpu.grid(96, 88), cpu.grid(88)
    z = 101 * exact_matmul(a, b) + c + bias
    a, b, c, bias = (tensor.to(target.device) for tensor in (a, b, c, bias))
    b = ef.block_k(b.T).T if later else b  # a blocked `b` rules out the transposed matmul
    actual = target.matmul(a, b, epilogue, 101.0, 1.0, c, bias, 8.0)
    scale, values = quantized_like_cutlass(z.T, "e2m1", 16, torch.float8_e4m3fn, 8.0)
    assert torch.equal(actual.scale.cpu().double(), scale.T)
    assert torch.equal(actual.dequantize(FP32).cpu().double(), values.T)
