"""fp16 training when an accumulator, or its gradient, is outside the range of fp16."""

import pytest
import torch
import torch.nn.functional as F
from cases.chains import chain_in_float64, fused_chain
from cases.structures import swiglu
from gradients import backpropagate, cotangents_for, leaves_of, recorded_calls, recorded_saves
from helpers import as_tuple

import epifuse as ef
from epifuse.dispatch.autograd import stage_launches
from epifuse.routes.select import select_route

F16 = torch.float16
# Each operand is multiplied by `size`, so the accumulators are near 2^26 or 2^-26.
sizes = pytest.mark.parametrize("size", [2.0**13, 2.0**-13], ids=["huge", "tiny"])


def rms_norm(acc):
    return F.rms_norm(acc, acc.shape[-1:], eps=1e-30)


def grid(target, size, *shape):
    return target.grid(*shape, dtype=F16) * size


def assert_close_to_largest(actual, expected, roundings):
    """Allow each rounding an ulp of the largest element, however small that element is."""
    for got, want in zip(actual, expected, strict=True):
        largest = want.abs().max()
        assert 2**-14 < largest < 2**15, "the test's own gradient must fit fp16"
        assert (got.double() - want).abs().max() <= roundings * 2**-10 * largest


def check(call, reference, *items, roundings=2, cotangent_size=1.0):
    """Check the gradients twice. The second round replays the launches that the first recorded."""
    for _ in range(2):
        fp16_items, fp16_leaves = leaves_of(*items)
        wide_items, wide_leaves = leaves_of(*items, widened=True)
        actual, expected = call(*fp16_items), reference(*wide_items)
        assert all(result.isfinite().all() for result in as_tuple(actual))
        cotangents = [cotangent * cotangent_size for cotangent in cotangents_for(expected)]
        gradients = backpropagate(actual, cotangents, fp16_leaves)
        assert_close_to_largest(
            gradients, backpropagate(expected, cotangents, wide_leaves), roundings
        )


def check_epilogue(target, size, epilogue, n=96, rows=(70,), **options):
    def call(a, b):
        return target.matmul(a, b, epilogue, **options)

    a, b = grid(target, size, *rows, 40), grid(target, size, n, 40).T
    check(call, lambda a, b: epilogue(a @ b), a, b, cotangent_size=2**-3 if size < 1 else 2**3)


@sizes
def test_rms_norm(target, size):
    check_epilogue(target, size, rms_norm)


# Each epilogue takes the accumulator and the reciprocal of its magnitude.
EPILOGUES = {
    "layer_norm": lambda acc, _: F.layer_norm(acc, acc.shape[-1:], eps=1e-30),
    "heads": lambda acc, _: F.normalize(acc.unflatten(-1, (-1, 32)), dim=-1, eps=1e-30),
    "columns": lambda acc, _: acc / acc.square().mean(0).sqrt(),
    "number": lambda acc, unit: acc * unit,
    "divisor": lambda acc, unit: F.gelu(acc / (1 / unit)),
    "constant": lambda acc, unit: (acc * torch.full_like(acc, unit)).tanh(),
    "tensor": lambda acc, unit: acc.relu() * torch.full((96,), unit, device=acc.device),
    "softmax": lambda acc, unit: (acc * unit).softmax(-1) * 16,
    "square": lambda acc, unit: acc.relu().square() * unit * unit / 4,
    "sign": lambda acc, unit: (F.leaky_relu(acc, 0.5) * acc) * unit * unit / 4,
    "gated": lambda acc, unit: acc[:, :48] * acc[:, 48:] * unit * unit / 2,
    "overlapping": lambda acc, unit: acc[:, :64] * acc[:, 32:] * unit * unit / 2,
    "deferred": lambda acc, unit: (acc * unit).unflatten(-1, (-1, 2)).prod(-1) / 2,
}


@sizes
@pytest.mark.parametrize("name", EPILOGUES)
def test_every_way_back_into_range(cpu, name, size):
    check_epilogue(cpu, size, lambda acc: EPILOGUES[name](acc, size**-2))


@sizes
@pytest.mark.parametrize(
    "options",
    [
        {"n": 77},
        {"n": 88},
        {"rows": (1,)},
        {"rows": (3, 20)},
        {"grad": ef.Grad(recompute=True)},
    ],
    ids=str,
)
def test_other_shapes_and_recomputing(cpu, size, options):
    check_epilogue(cpu, size, rms_norm, **options)


def test_no_rows(cpu):
    (a, b), leaves = leaves_of(*cpu.operands(0, dtype=F16))
    gradients = torch.autograd.grad(ef.matmul(a, b, rms_norm).sum(), leaves)
    assert all(map(torch.equal, gradients, map(torch.zeros_like, leaves)))


def test_a_gate_that_shuts_off_a_huge_value(target):
    """The gate's gradient exceeds 65,504, and so does the value that is saved to compute it."""
    a, up = grid(target, 2**5, 70, 40), grid(target, 2**13, 40, 96)
    gate = grid(target, 2**-12, 40, 96)

    def epilogue(gate, up):
        return F.silu(gate) * up

    def gradient(function, a, *weights):
        y = function(a.requires_grad_(), *weights)
        assert y.isfinite().all()
        return torch.autograd.grad(y, a, torch.ones_like(y))

    assert (a.float() @ up.float()).abs().max() > 2**17
    actual = gradient(lambda a, *b: target.matmul(a, b, epilogue), a, gate, up)
    wide = (tensor.detach().double() for tensor in (a, gate, up))
    expected = gradient(lambda a, gate, up: epilogue(a @ gate, a @ up), *wide)
    assert_close_to_largest(actual, expected, roundings=2)


def test_an_fp32_result_may_have_a_tiny_cotangent(cpu):
    a, b = grid(cpu, 2**13, 70, 40), grid(cpu, 2**13, 40, 96)
    check(
        lambda a, b: rms_norm(ef.matmul(a, b, out_dtype=torch.float32)),
        lambda a, b: rms_norm(a @ b),
        a,
        b,
        cotangent_size=8,
    )


def test_a_scalar_that_becomes_tiny(cpu):
    def epilogue(acc, alpha):
        return F.gelu(acc * alpha)

    for size in (1.0, 2.0**13, 1.0):
        check_epilogue(cpu, size, lambda acc, size=size: epilogue(acc, size**-2))


def test_one_infinity_spoils_only_its_own_row(cpu):
    (a, b), _ = leaves_of(*cpu.operands(dtype=F16))
    y, cotangent = ef.matmul(a, b, rms_norm), cpu.grid(70, 88, dtype=F16)
    (expected,) = torch.autograd.grad(y, a, cotangent, retain_graph=True)
    cotangent[3, 5] = torch.inf
    (actual,) = torch.autograd.grad(y, a, cotangent)
    assert not actual[3].isfinite().any()
    assert torch.equal(actual[4:], expected[4:])


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    "activation", [torch.relu, lambda acc: acc.abs().square() / 2**13], ids=["fed", "scaled"]
)
def test_a_scaled_matmul_in_a_chain(target, activation, compiles):
    torch.compiler.reset()
    call = fused_chain(target)
    call = torch.compile(call, fullgraph=True, backend="aot_eager") if compiles else call
    stages = [(grid(target, 2**11, 40, 64), activation), (grid(target, 2**13, 64, 96), rms_norm)]
    check(
        call,
        lambda a, stages: chain_in_float64(a, stages, F16),
        *(grid(target, 1, 70, 40), stages),
        roundings=3,
        cotangent_size=2**5,
    )


def test_matmuls_of_different_sizes_and_a_buffer(cpu):
    def epilogue(huge, tiny):
        return rms_norm(huge) + rms_norm(tiny)

    a = grid(cpu, 2**13, 70, 40), grid(cpu, 2**-11, 70, 8)
    b = grid(cpu, 2**13, 40, 96), grid(cpu, 2**-11, 8, 96)
    check(lambda a, b: ef.matmul(a, b, epilogue), lambda a, b: epilogue(*map(torch.mm, a, b)), a, b)

    total, cotangent = torch.zeros(40, 96), grid(cpu, 8, 70, 96)
    options = ef.Grad(b_into=total)
    ef.matmul(a[0], b[0].requires_grad_(), rms_norm, grad=options).backward(cotangent)
    wide = b[0].detach().double().requires_grad_()
    expected = torch.autograd.grad(rms_norm(a[0].double() @ wide), wide, cotangent.double())
    assert_close_to_largest([total], expected, roundings=2)


@pytest.mark.parametrize("in_parts", [False, True])
def test_grouped(target, in_parts, monkeypatch):
    if in_parts:
        monkeypatch.setattr(
            stage_launches.GroupedStageBackward, "_copies_in_parts", lambda *_: True
        )
    offsets = torch.tensor([30, 30, 64], dtype=torch.int32, device=target.device)
    gather = torch.randperm(70, device=target.device).int()

    def epilogue(acc, bias):
        return rms_norm(acc + bias * 2**13)

    def call(a, b, bias):
        arguments = a, b, offsets, epilogue, ef.per_group(bias)
        return ef.grouped_matmul(*arguments, gather=gather, config=target.config())

    def reference(a, b, bias):
        rows = a[gather]
        live = epilogue(rows[:30] @ b[0], bias[0]), epilogue(rows[30:64] @ b[2], bias[2])
        return F.pad(torch.cat(live), (0, 0, 0, 6))

    shapes = (70, 48 if in_parts else 40), (3, 48 if in_parts else 40, 96), (3, 96)
    check(call, reference, *(grid(target, 2**13, *shape) for shape in shapes), cotangent_size=8)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (3, 2), (1, 1)])
def test_convolution(cpu, taps, stride, compiles):
    def epilogue(acc):
        return F.normalize(acc, dim=1) * 8

    def call(x, weight):
        return ef.conv2d(x, weight, epilogue, stride=stride)

    def reference(x, weight):
        return epilogue(F.conv2d(x, weight, stride=stride))

    torch.compiler.reset()
    call = torch.compile(call, fullgraph=True, backend="aot_eager") if compiles else call
    x, weight = grid(cpu, 2**13, 2, 16, 9, 9), grid(cpu, 2**13, 32, 16, taps, taps)
    check(call, reference, x, weight, cotangent_size=8)


@pytest.mark.parametrize(
    ("epilogue", "bits", "has_scale"),
    [
        (lambda acc: 0.5 * acc, 0, False),
        (lambda acc: F.dropout(F.leaky_relu(acc), 0.1), 1, False),
        (F.gelu, 16, False),
        (torch.sigmoid, 16, False),
        (lambda acc: 30 * (acc / 30).tanh(), 16, False),
        (swiglu, 16.25, True),
        (rms_norm, 16.25, True),
    ],
)
def test_only_what_can_leave_the_range_is_scaled(cpu, epilogue, bits, has_scale):
    (a, b), _ = leaves_of(*cpu.operands(64, 128, 40, dtype=F16))
    with recorded_calls() as calls, recorded_saves(a, b) as saved:
        y = ef.matmul(a, b, epilogue)
    assert sum(tensor.nbytes for tensor in saved if tensor.dim() > 1) == 64 * 128 * bits / 8
    (call,), hopper = calls, ef.Config(arch="sm_90")
    route = select_route(call.program, call.rows, call.layouts, call.a_sources, a.device, hopper)
    assert len(route.plan().kernels) == 1
    with recorded_calls() as calls:
        y.backward(torch.ones_like(y))
    assert bool(calls[-1].program.tensors) is has_scale


def test_a_batch_invariant_gradient_does_not_depend_on_other_rows(cpu):
    def first_rows_gradient(others_size):
        cotangent = torch.cat([first, torch.full((69, 88), others_size, dtype=F16)])
        y = ef.matmul(a, b, torch.mul, scale, config=ef.Config(batch_invariant=True))
        return torch.autograd.grad(y, a, cotangent)[0][0]

    (a, b), _ = leaves_of(*cpu.operands(dtype=F16))
    first, scale = cpu.normal(1, 88, dtype=F16) * 2**-18, cpu.normal(88, dtype=F16)
    assert torch.equal(first_rows_gradient(0), first_rows_gradient(2**14))
