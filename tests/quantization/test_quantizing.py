"""`ef.quantize` inside an epilogue."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from gradients import assert_gradients, recorded_saves
from helpers import assert_same_quantized
from quantize_oracles import (
    BF16,
    E8M0,
    FP32,
    assert_same_value,
    exact_matmul,
    quantized_like_cutlass,
)

import epifuse as ef
from epifuse.api.recorders import unbound_call
from epifuse.ir.analysis import approximated_nodes

# Each entry has the format, its options, and the number of kernels that it takes on Hopper.
CASES = {
    "fp8_blocks": ("e4m3", {"block": 128}, 1),
    "fp8_powers": ("e5m2", {"block": 64, "scale_rounding": "rceil"}, 1),
    "fp8_rows": ("e4m3", {"block": (1, -1), "scale_rounding": "ceil"}, 1),
    "fp8_given": ("e4m3", {"scale": 2**-6}, 2),
    "fp8_columns": ("e4m3", {"block": (-1, 1), "axis": -2, "scale_rounding": "floor"}, 3),
    "fp8_tensor": ("e4m3", {"scale_rounding": "rceil"}, 3),
    "mxfp8": ("mxfp8", {}, 1),
    "mxfp6": ("mxfp6", {}, 2),
    "mxfp4": ("mxfp4", {"scale_rounding": "even"}, 1),
    "nvfp4": ("nvfp4", {}, 3),
    "nvfp4_one_level": ("nvfp4", {"global_scale": 1.0}, 1),
    "nvfp4_global": ("nvfp4", {"global_scale": 2**-5}, 2),
    "int8": ("int8", {"block": 64, "scale_dtype": torch.float16}, 1),
    "uint4": ("uint4", {"block": 32}, 1),
    "nf4": ("nf4", {"block": 64}, 1),
}


def quantizer(name):
    format, options, _ = CASES[name]
    return partial(ef.quantize, format=format, **options)


def assert_as_good(actual, expected, values):
    """A fast division may round a tie the other way, but never further from the value."""
    assert (actual.shape, actual.block, actual.axis) == (
        values.shape,
        expected.block,
        expected.axis,
    )
    assert (actual.codes.dtype, actual.scale.dtype) == (expected.codes.dtype, expected.scale.dtype)
    assert torch.equal(actual.scale.cpu().float(), expected.scale.float())
    ours, theirs = (
        (quantized.dequantize(FP32).cpu() - values).abs() for quantized in (actual, expected)
    )
    assert (ours <= theirs + 2**-19 * values.abs()).all()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("n", [256, 203])
def test_as_on_a_tensor(target, name, n):
    a, b = target.operands(n=n)
    actual, expected = target.matmul(a, b, quantizer(name)), quantizer(name)(exact_matmul(a, b))
    assert (type(actual), actual.dtype, actual.device) == (ef.QTensor, BF16, a.device)
    assert_as_good(actual, expected, exact_matmul(a, b))
    if target.route == "reference":
        assert_same_quantized(actual.float(), expected)


@pytest.mark.parametrize("name", CASES)
def test_the_number_of_kernels(name):
    a, b = (torch.empty(shape, dtype=BF16, device="meta") for shape in ((4000, 512), (512, 512)))
    plan = ef.explain(ef.matmul, a, b, quantizer(name), config=ef.Config(arch="sm_90"))
    assert len(plan.kernels) == CASES[name][2]


@pytest.mark.parametrize("name", ["nvfp4", "nvfp4_one_level", "nvfp4_global", "int8"])
def test_a_low_precision_scale_is_stored_as_exactly_as_it_is_used(cpu, name):
    program = unbound_call(*cpu.operands(n=256), quantizer(name)).program
    stored = tuple(piece.node for result in program.results for piece in result.pieces)
    assert not approximated_nodes(program.nodes, stored)


@pytest.mark.parametrize("name", CASES)
def test_the_parts_and_the_value_can_be_read(cpu, name):
    def epilogue(acc):
        q = quantizer(name)(acc)
        return q.dequantize(FP32), q.codes, q.scale

    a, b = cpu.operands(n=203)
    expected = quantizer(name)(exact_matmul(a, b))
    value, codes, scale = ef.matmul(a, b, epilogue)
    assert torch.equal(value, expected.dequantize())
    assert torch.equal(codes.float(), expected.codes.float())
    assert torch.equal(scale.view(expected.scale.dtype).float(), expected.scale.float())


def gated(acc, residual):
    gate, up = acc.chunk(2, -1)
    hidden = gate.relu() * up + residual
    return hidden, ef.quantize(hidden, "mxfp8"), hidden.amax(-1), ef.quantize(up, "mxfp4")


def test_beside_other_results(target):
    a, b, residual = target.grid(2, 35, 40), target.grid(40, 256), target.grid(2, 35, 128)
    expected = gated(exact_matmul(a, b), residual.cpu().float())
    hidden, fp8_result, peaks, fp4_result = target.matmul(
        a, b, gated, residual, out=(residual, None, None, None), out_dtype=torch.float16
    )
    assert hidden is residual
    assert torch.equal(hidden.cpu(), expected[0].bfloat16())
    assert torch.equal(peaks.cpu(), expected[2].half())
    assert_same_value(fp8_result, expected[1].half())
    assert_same_value(fp4_result, expected[3].half())


def test_each_head_in_blocks(cpu):
    def epilogue(acc):
        return ef.quantize(acc.unflatten(-1, (4, 32)), "int8", (2, 16))

    a, b = cpu.operands(n=128)
    assert_same_quantized(ef.matmul(a, b, epilogue, out_dtype=FP32), epilogue(exact_matmul(a, b)))


def test_scales_are_followed_and_not_shared(cpu):
    a, b = cpu.operands()
    captured = torch.ones(70, 1)
    for number in (0.5, 0.25):
        captured.mul_(number)
        calls = [
            (lambda acc, scale: ef.quantize(acc, "e4m3", scale=scale), number),
            (lambda acc, scale: ef.quantize(acc, "e4m3", scale=scale), captured),
            (lambda acc: ef.quantize(acc, "e4m3", scale=captured),),
            (lambda acc, scale: ef.quantize(acc, "nvfp4", global_scale=scale), captured[0, 0]),
        ]
        for epilogue, *args in calls:
            actual = ef.matmul(a, b, epilogue, *args, out_dtype=FP32)
            assert_same_quantized(actual, epilogue(exact_matmul(a, b), *args))
            assert not actual.scale.is_set_to(captured)


@pytest.mark.parametrize("m", [0, 1, 33])
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_any_number_of_rows(cpu, m, name):
    a, b = cpu.operands(m=m, n=64)
    actual = ef.matmul(a, b, quantizer(name), out_dtype=FP32)
    assert_same_quantized(actual, quantizer(name)(exact_matmul(a, b)))


@pytest.mark.parametrize("factor", [0.0, 2.0**-120, 2.0**-12, 2.0**110])
@pytest.mark.parametrize("way", ["rows", "transposed", "later"])
def test_the_global_scale_follows_the_finite_values(target, way, factor):
    def epilogue(acc, factor, faults):
        values = acc * factor + faults
        values = values.chunk(2, -1)[0] if way == "later" else values
        return ef.quantize(values, "nvfp4", axis=-1 if way == "rows" else -2)

    (a, b), faults = target.operands(m=80, n=128), torch.zeros(80, 128)
    faults[3, 5], faults[40, 40] = torch.nan, torch.inf
    actual = target.matmul(a, b, epilogue, factor, faults.to(a.device), out_dtype=FP32)
    expected = epilogue(exact_matmul(a, b), factor, faults)
    assert actual.global_scale.cpu() == expected.global_scale
    assert actual.dequantize().isnan().sum() == 16
    torch.testing.assert_close(
        actual.dequantize().cpu(), expected.dequantize(), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("end", [0, 50])
def test_groups_share_a_global_scale_that_ignores_the_rows_past_them(target, end):
    a, b = target.grid(70, 40), target.grid(2, 40, 64)
    a[end:] = 2**20
    offsets = torch.tensor([end // 2, end], device=a.device)
    options = {"out_dtype": FP32, "config": target.config()}
    actual = ef.grouped_matmul(a, b, offsets, quantizer("nvfp4"), **options)
    expected = ef.quantize(ef.grouped_matmul(a, b, offsets, **options).cpu(), "nvfp4")
    assert actual.global_scale.cpu() == expected.global_scale
    assert torch.equal(actual.dequantize().cpu(), expected.dequantize())


def test_the_next_stage_reads_a_computed_global_scale(target):
    a, w1, w2 = target.grid(70, 8) * 2**-20, target.grid(8, 64), target.grid(64, 64)
    stages = ef.Stage(w1, quantizer("nvfp4")), ef.Stage(w2)
    actual = ef.chain(a, *stages, out_dtype=FP32, config=target.config())
    expected = exact_matmul(ef.quantize(exact_matmul(a, w1), "nvfp4").dequantize(), w2)
    assert (actual.cpu() - expected).norm() <= 2**-8 * expected.norm()


def test_in_a_chain(target):
    a, w1, w2 = target.grid(70, 8), target.grid(8, 64), target.grid(64, 64)
    last, early, peaks = ef.chain(
        a,
        ef.Stage(w1, lambda acc: (acc.relu(), ef.quantize(acc, "mxfp8"))),
        ef.Stage(w2, lambda acc: (ef.quantize(acc, "mxfp4"), acc.amax(-1))),
        out_dtype=FP32,
        config=target.config(),
    )
    second = exact_matmul(exact_matmul(a, w1).relu(), w2)
    assert_same_value(early, ef.quantize(exact_matmul(a, w1), "mxfp8"))
    assert_same_value(last, ef.quantize(second, "mxfp4"))
    assert torch.equal(peaks.cpu(), second.amax(-1))


def returned(acc, bias):
    return ef.quantize(F.silu(acc + bias), "e4m3", 32)


def simulated(acc, bias):
    return ef.quantize(F.silu(acc + bias), "int4", 32).dequantize()


def simulated_nvfp4(acc, bias):
    return ef.quantize(F.silu(acc + bias), "nvfp4").dequantize()


@pytest.mark.parametrize("epilogue", [returned, simulated, simulated_nvfp4])
def test_the_gradient_goes_straight_through(target, epilogue):
    leaves = [tensor.requires_grad_() for tensor in (*target.operands(n=64), target.grid(64))]
    a, b, bias = wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
    incoming = target.grid(70, 64)
    with recorded_saves(*leaves) as saved:
        y = target.matmul(*leaves[:2], epilogue, leaves[2])
    assert [(tensor.shape, tensor.dtype) for tensor in saved] == [((70, 64), BF16)]
    y = y.dequantize() if epilogue is returned else y
    expected = torch.autograd.grad(F.silu(a @ b + bias), wide, incoming.double())
    assert_gradients(torch.autograd.grad(y, leaves, incoming), expected, BF16)


@pytest.mark.parametrize("epilogue", [returned, simulated, simulated_nvfp4])
@pytest.mark.parametrize("trains", [False, True])
def test_compiled(cpu, epilogue, trains):
    def step(a, b, bias):
        y = ef.matmul(a, b, epilogue, bias)
        return y.dequantize() if epilogue is returned else y, y.detach()

    torch._dynamo.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for m in (70, 30, 20):
        leaves = [tensor.requires_grad_(trains) for tensor in (*cpu.operands(m, 64), cpu.grid(64))]
        (actual, ours), (expected, theirs) = compiled(*leaves), step(*leaves)
        assert torch.equal(actual, expected)
        assert type(ours) is type(theirs)
        if trains:
            gradients = (torch.autograd.grad(y.sum(), leaves) for y in (actual, expected))
            torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.gpu
def test_tuning(hopper):
    a, b = hopper.operands(n=256)
    assert ef.tune(ef.matmul, a, b, quantizer("mxfp8")).route == "hopper"
    actual = ef.matmul(a, b, quantizer("mxfp8"), out_dtype=FP32)
    assert_same_value(actual, quantizer("mxfp8")(exact_matmul(a, b)))


BLOCK_SCALE_ENTRIES = {
    "LinCombBlockScaleFactor": (None, ef.fusions.identity),
    "LinCombEltActBlockScaleFactor": (None, ef.fusions.relu),
    "LinCombPerRowBiasBlockScaleFactor": ((70, 1), ef.fusions.identity),
    "LinCombPerColBiasBlockScaleFactor": ((128,), ef.fusions.identity),
    "LinCombPerRowBiasEltActBlockScaleFactor": ((70, 1), ef.fusions.relu),
    "LinCombPerColBiasEltActBlockScaleFactor": ((128,), ef.fusions.relu),
}
RULES = [("e4m3", 32, E8M0, 1.0), ("e3m2", 64, E8M0, 4.0), ("e2m1", 16, torch.float8_e4m3fn, 8.0)]


@pytest.mark.parametrize("name", BLOCK_SCALE_ENTRIES)
def test_the_catalogues_block_scales(cpu, target, name):
    bias_shape, activation = BLOCK_SCALE_ENTRIES[name]
    format, block, scale_dtype, norm = RULES[list(BLOCK_SCALE_ENTRIES).index(name) % len(RULES)]
    # A prime alpha keeps the values away from ties, which a rounded reciprocal could tip.
    (a, b), c = cpu.operands(n=128, k=1), cpu.grid(70, 128)
    bias = cpu.grid(*bias_shape) if bias_shape else None
    z = 101 * exact_matmul(a, b) + c + (0 if bias is None else bias)
    a, b, c, bias = (
        tensor if tensor is None else tensor.to(target.device) for tensor in (a, b, c, bias)
    )
    options = {"format": format, "block": block, "scale_dtype": scale_dtype}
    epilogue = partial(ef.fusions.block_scaled_linear_combination, activation=activation, **options)
    actual = target.matmul(a, b, epilogue, 101.0, 1.0, c, bias, norm)
    scale, values = quantized_like_cutlass(activation(z), format, block, scale_dtype, norm)
    assert torch.equal(actual.scale.cpu().double(), scale)
    assert torch.equal(actual.dequantize(FP32).cpu().double(), values)


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("nvfp4", ("e2m1", 16, torch.float8_e4m3fn)),
        ("mxfp8", ("e4m3", 32, E8M0)),
        ("e3m2", ("e3m2", 32, E8M0)),
    ],
)
def test_the_catalogue_takes_its_block_from_a_formats_name(cpu, name, rule):
    a, b = cpu.operands(n=128, k=1)
    actual = cpu.matmul(
        a, b, partial(ef.fusions.block_scaled_linear_combination, format=name), 101.0
    )
    _, values = quantized_like_cutlass(101 * exact_matmul(a, b), *rule, 1.0)
    assert torch.equal(actual.dequantize(FP32).double(), values)


@pytest.mark.parametrize(
    ("epilogue", "kind", "words"),
    [
        (lambda acc: ef.quantize(acc, "mxfp8", swizzle=True).scale, ef.UnsupportedEpilogue, "swiz"),
        (lambda acc: ef.quantize(acc, "e4m3", (8, 8)).codes, ef.UnsupportedEpilogue, "rows"),
        (lambda acc: ef.quantize(acc, "e4m3").sum(), ef.UnsupportedEpilogue, "dequantize"),
        (lambda acc: ef.quantize(acc.sum(-1), "e4m3"), ValueError, "two dimensions"),
    ],
)
def test_refusals_quote_the_line(cpu, epilogue, kind, words):
    with pytest.raises(kind, match=rf"(?s){words}.*lambda acc: ef\.quantize"):
        ef.matmul(*cpu.operands(m=64), epilogue)


def test_where_a_quantized_result_cannot_go(cpu):
    a, b = cpu.operands(n=40)
    with pytest.raises(TypeError, match="None in its place"):
        ef.matmul(a, b, quantizer("mxfp8"), out=torch.empty(70, 40))


def test_a_quantized_value_takes_the_fast_form_unless_it_is_also_kept_in_fp32(target):
    def alone(acc):
        return ef.quantize(F.silu(acc), "e4m3", 32)

    def with_fp32(acc):
        return alone(acc), F.silu(acc).float()

    a, b = target.operands(n=96)
    plans = (
        ef.explain(ef.matmul, a, b, f, config=ef.Config(arch="sm_90")) for f in (alone, with_fp32)
    )
    assert ["fast::silu" in plan.source for plan in plans] == [True, False]
    acc, actual = a.double() @ b.double(), target.matmul(a, b, alone)
    rounding = 2**-4 * F.silu(acc).abs() + 2**-10 * actual.scale.repeat_interleave(32, -1)
    assert ((actual.double() - F.silu(acc)).abs() <= rounding + 2**-17 * acc.abs()).all()
