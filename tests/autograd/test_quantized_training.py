"""Gradients through quantized operands, and backward matmuls in fp8."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from cases.low_precision import operand
from gradients import assert_gradients, recorded_calls
from helpers import assert_rounded

import epifuse as ef

BF16, F16, F32, I8 = torch.bfloat16, torch.float16, torch.float32, torch.int8
E4M3, ROW = torch.float8_e4m3fn, (1, -1)
INT4 = ("int4", 64, BF16)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def widened(leaves):
    return [leaf.detach().double().requires_grad_() for leaf in leaves]


def assert_exact(actual, expected):
    """Assert that the gradients are exact, apart from the rounding of the final store."""
    for got, want in zip(actual, expected, strict=True):
        torch.testing.assert_close(got, want.to(got.dtype), rtol=0, atol=0)


def lora_tail(acc, tail, bias):
    return (acc + tail + bias).relu()


@pytest.mark.parametrize("kind", [INT4, "mxfp4", E4M3, ("2:4", BF16)], ids=str)
def test_a_frozen_weight_with_a_lora_tail(target, kind):
    def layer(weight, x, low, up, bias):
        return target.matmul((x, low), (weight.T, up.T), lora_tail, bias)

    shapes = (2, 35, 128), (2, 35, 8), (64, 8), (64,)
    # The second step replays the first step's launches on other tensors.
    for run in (layer, layer, compiled(layer)):
        weight, incoming = operand(target, (64, 128), kind), target.grid(2, 35, 64)
        leaves = [target.grid(*shape).requires_grad_() for shape in shapes]
        x, low, up, bias = wide = widened(leaves)
        expected = lora_tail(x @ weight.double().T, low @ up.T, bias)
        assert_exact(
            torch.autograd.grad(run(weight, *leaves), leaves, incoming),
            torch.autograd.grad(expected, wide, incoming.double()),
        )


def test_only_the_quantized_weight_is_saved_and_read(cpu):
    x, weight, saved = cpu.grid(70, 128).requires_grad_(), operand(cpu, (64, 128), "mxfp4"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = ef.matmul(x, weight.T)
    assert [tensor.codes.data_ptr() for tensor in saved] == [weight.codes.data_ptr()]
    with recorded_calls() as calls:
        y.backward(cpu.grid(70, 64))
    assert [call.layouts[1].packing.quant_spec.format for call in calls] == ["e2m1"]


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("kinds", [(E4M3, E4M3), (I8, I8), ("mxfp8", INT4)], ids=str)
def test_an_arguments_gradient_between_low_precision_operands(cpu, kinds, recompute):
    a, b = operand(cpu, (9, 64), kinds[0]), operand(cpu, (24, 64), kinds[1]).T
    scale, incoming = cpu.grid(24, dtype=F32).requires_grad_(), cpu.grid(9, 24, dtype=F32)
    y = ef.matmul(a, b, torch.mul, scale, out_dtype=F32, grad=ef.Grad(recompute=recompute))
    expected = (a.double() @ b.double() * incoming).sum(0)
    assert_gradients(torch.autograd.grad(y, scale, incoming), [expected], BF16)


def test_a_matmul_that_is_computed_again_takes_the_batch_of_another(cpu):
    a, b, x, w = operand(cpu, (9, 64), INT4), cpu.grid(64, 8), cpu.grid(3, 9, 16), cpu.grid(16, 8)
    scale = cpu.grid(8, dtype=F32).requires_grad_()
    options = {"out_dtype": F32, "grad": ef.Grad(recompute=True)}
    ef.matmul((a, x), (b, w), lambda p, q, s: p * s + q, scale, **options).sum().backward()
    assert torch.equal(scale.grad, 3 * (a.float() @ b.float()).sum(0))


@pytest.mark.parametrize("batch", [(), (2,)])
def test_operands_that_were_quantized_get_ordinary_gradients(target, batch):
    def layer(x, weight):
        return target.matmul(ef.quantize(x, "mxfp8"), ef.quantize(weight, "mxfp4").T)

    for run in (layer, compiled(layer)):
        leaves = [target.grid(*shape).requires_grad_() for shape in ((*batch, 40, 64), (96, 64))]
        x, weight = wide = widened(leaves)  # both formats hold these values exactly
        incoming = target.grid(*batch, 40, 96)
        gradients = torch.autograd.grad(run(*leaves), leaves, incoming)
        assert all(
            type(gradient) is torch.Tensor and gradient.is_contiguous() for gradient in gradients
        )
        assert_exact(gradients, torch.autograd.grad(x @ weight.T, wide, incoming.double()))


def test_the_gradient_through_a_quantized_intermediate(target):
    def layers(x, w1, w2):
        first = ef.Stage(w1.T, lambda acc: ef.quantize(acc.relu(), "mxfp8"))
        return ef.chain(x, first, ef.Stage(w2.T), config=target.config())

    for run in (layers, compiled(layers)):
        leaves = [target.grid(*shape).requires_grad_() for shape in ((70, 16), (64, 16), (24, 64))]
        x, w1, w2 = wide = widened(leaves)
        hidden, incoming = (x @ w1.T).relu(), target.grid(70, 24)
        rounded = ef.quantize(hidden.detach().float(), "mxfp8").double()
        expected = (hidden + (rounded - hidden).detach()) @ w2.T
        actual = run(*leaves)
        assert_rounded(actual, expected)
        assert_exact(
            torch.autograd.grad(actual, leaves, incoming),
            torch.autograd.grad(expected, wide, incoming.double()),
        )


def fp8_matmul(left, right, format, block):
    """Return a quantized matmul in float64, and the matmul of the operands' magnitudes.

    The second result scales the error that the tensor cores and a 16-bit operand may add.
    """
    a, b = (ef.quantize(factor, format, block).double() for factor in (left, right.T))
    return a @ b.T, a.abs() @ b.abs().T


@pytest.mark.parametrize(("format", "block"), [("e4m3", 128), ("e5m2", None), ("mxfp8", None)])
def test_backward_matmuls_in_fp8(target, format, block):
    def layer(x, weight):
        return target.matmul(x, weight.T, grad=ef.Grad(format=format, block=block))

    for run in (layer, layer, compiled(layer)):
        leaves = [target.normal(*shape).requires_grad_() for shape in ((2, 96, 128), (256, 128))]
        incoming = target.normal(2, 96, 256)
        y = run(*leaves)
        with recorded_calls(lambda call: call.layouts[:2]) as calls:
            dx, dw = torch.autograd.grad(y, leaves, incoming)
        products = [pair for pair in calls if pair[0].shape[-1]]
        assert [(a.dtype.itemsize, b.dtype.itemsize) for a, b in products] == [(1, 1)] * 2
        assert {layout.strides[-1] for pair in products for layout in pair[:1]} == {1}

        x, weight, g = leaves[0].detach().flatten(0, 1), leaves[1].detach(), incoming.flatten(0, 1)
        for got, factors in ((dx.flatten(0, 1), (g, weight)), (dw, (g.T, x))):
            want, sizes = fp8_matmul(*factors, format, block)
            # The store rounds, and fp8 tensor cores keep about 14 bits at each step.
            assert ((got - want).abs() <= 2**-8 * want.abs() + 2**-11 * sizes).all()


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_fp8_gradients_in_a_chain_with_a_buffer(cpu, dtype):
    x, w1, w2 = (cpu.grid(*shape, dtype=dtype) for shape in ((70, 32), (64, 32), (24, 64)))
    buffer, incoming = torch.zeros(64, 32), cpu.grid(70, 24, dtype=dtype)
    first = ef.Stage(
        w1.T, torch.relu, grad=ef.Grad(format="mxfp8", b_into=buffer.T, recompute=True)
    )
    second = ef.Stage(w2.T, grad=ef.Grad(format="mxfp8"))
    ef.chain(x.requires_grad_(), first, second).backward(incoming)
    hidden = fp8_matmul(incoming, w2, "mxfp8", block=None)[0] * (x.double() @ w1.double().T > 0)
    factors = (hidden.to(dtype), w1), (hidden.to(dtype).T, x.detach())
    assert_exact((x.grad, buffer), [fp8_matmul(*pair, "mxfp8", block=None)[0] for pair in factors])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"format": "int4"}, "'int4' must be one of e4m3, e5m2, mxfp8"),
        ({"block": 128}, "needs a `format`"),
        ({"format": "e4m3", "block": 0}, "block=0 must be"),
        ({"format": "mxfp8", "block": 128}, "use format='e4m3'"),
    ],
)
def test_bad_gradient_formats(options, words):
    with pytest.raises(ValueError, match=words):
        ef.Grad(**options)


@pytest.mark.parametrize(
    "make",
    [
        partial(ef.nn.Linear, 64, 128, activation=F.silu),
        partial(ef.nn.MLP, 64, 128),
        partial(ef.nn.GatedMLP, 64, 128),
    ],
    ids=["linear", "mlp", "gated"],
)
def test_modules_with_frozen_quantized_weights(target, make):
    module = make(device=target.device, dtype=BF16)
    plain = copy.deepcopy(module)
    for layer, other in zip(module.modules(), plain.modules(), strict=True):
        if isinstance(layer, (torch.nn.Linear, ef.nn.Linear)):
            weight = ef.quantize(layer.weight.detach(), "mxfp4")  # exact in bfloat16
            layer.weight = torch.nn.Parameter(weight, requires_grad=False)
            other.weight = torch.nn.Parameter(weight.dequantize(), requires_grad=False)
    x, incoming = target.grid(2, 20, 64).requires_grad_(), target.grid(1)

    def step(run, owner):
        y, trained = (
            run(x),
            [parameter for parameter in owner.parameters() if parameter.requires_grad],
        )
        return y, *torch.autograd.grad(y, [x, *trained], incoming.expand_as(y) + 1)

    expected = [tensor.double() for tensor in step(plain, plain)]
    for run in (module, compiled(module)):
        assert_gradients(step(run, module), expected, BF16, roundings=2)
