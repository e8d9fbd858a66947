"""An oracle for layers with `precision="fp8"`, which shares no code with them, and checks."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from dry_run import DryRun
from module_checks import BF16, assert_near

from epifuse.dispatch.autograd.stage import BackwardContext
from epifuse.dispatch.run.fp8_stages import Fp8Forward
from epifuse.dispatch.run.prepared_call import Call

BLOCK, LARGEST_CODE = 128, 448
# Rounding to e4m3 has a relative error of about 2.7%. The errors of the eight operands on the way
# to an MLP's gradient add in quadrature, and a gate passes on the errors of both its factors.
FP8_ERROR = 0.1


def fake_quantized(x, block_rows):
    """Round the matrix `x` to e4m3, with one scale for each `block_rows` x 128 elements."""
    rows, cols = x.shape
    padded = F.pad(x.float(), (0, -cols % BLOCK, 0, -rows % block_rows))
    blocks = padded.unflatten(1, (-1, BLOCK)).unflatten(0, (len(padded) // block_rows, block_rows))
    largest = blocks.abs().amax((1, 3), keepdim=True)
    scales = torch.where(largest == 0, 1, largest / torch.full_like(largest, LARGEST_CODE))
    values = (blocks * scales.reciprocal()).to(torch.float8_e4m3fn).double() * scales
    return values.view(padded.shape)[:rows, :cols]


class _Fp8Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return fake_quantized(x, 1) @ fake_quantized(weight, BLOCK).T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = (fake_quantized(tensor, BLOCK) for tensor in ctx.saved_tensors)
        return fake_quantized(gradient, 1) @ weight, fake_quantized(gradient, BLOCK).T @ x


def fp8_matmul(x, weight, gradient_dtype=None):
    """Return `x @ weight.T` in float64. The result's gradient is first rounded to any dtype."""
    result = _Fp8Matmul.apply(x.double(), weight.double())
    if gradient_dtype and result.requires_grad:
        result.register_hook(lambda gradient: gradient.to(gradient_dtype).double())
    return result


def rounded(x, dtype=BF16):
    """Round `x`, and pass its gradient on unchanged."""
    return x + (x.to(dtype).double() - x).detach()


def activated(activation, *inputs):
    """Return `activation(*inputs)`, whose derivative is taken at the inputs as bf16 saves them."""
    at_saved = activation(*map(rounded, inputs))
    return at_saved + (activation(*inputs) - at_saved).detach()


def step(run, x, leaves, incoming=None):
    """Return the result of `run(x)`, and the gradients of those `leaves` that require grad."""
    y = run(x)
    if incoming is None:
        incoming = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    return y.detach(), *torch.autograd.grad(y, leaves, incoming.to(y))


def assert_same_steps(actual, expected):
    """Compare two results of `step`. One more or one less rounding to fp8 is too far."""
    for got, want in zip(actual, expected, strict=True):
        assert_near(got.double(), want.double(), BF16)


def assert_within_fp8_error(actual, expected):
    """Compare two results of `step`, of which only one ran in fp8."""
    for got, want in zip(actual, expected, strict=True):
        assert got.dtype == want.dtype
        assert (got.double() - want.double()).norm() <= FP8_ERROR * want.double().norm()
    assert not torch.equal(actual[0], expected[0])


def planned_passes(module, x):
    """Return the routes of the Programs of a forward pass on an H100, and of its backward pass.

    These are from a second step, which must replay the launches that the first one recorded.
    """
    routes, launch = [], Call.__call__

    def noted(call, *args):
        routes.append(call.route)
        return launch(call, *args)

    with DryRun(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("EPIFUSE_COMPILE_AHEAD_THREADS", "0")
        step(module, x, [x, *module.parameters()])
        patch.setattr(Call, "__call__", noted)
        patch.delattr(Fp8Forward, "run"), patch.delattr(BackwardContext, "backward")
        y, forward_count = module(x), len(routes)
        torch.autograd.grad(y, [x, *module.parameters()], torch.zeros_like(y))
    return routes[:forward_count], routes[forward_count:]


def kernel_kinds(routes):
    """Name each kernel of `routes`. A GEMM's name has no tile, and says whether it runs in fp8."""

    def kind(source):
        if "wgmma.mma_async" not in source.text:
            return source.name.removeprefix("epifuse_")
        return "fp8" if "e4m3.e4m3" in source.text else "16 bits"

    return [kind(source) for route in routes for source in route.sources]


@contextlib.contextmanager
def saved_tensors():
    """Collect the tensors that autograd saves, in a list."""
    saved = []

    def pack(tensor):
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield saved


def activations_among(saved, module):
    """Return the dtype and shape of the `saved` tensors that take memory of their own."""
    parameters = {parameter.untyped_storage().data_ptr() for parameter in module.parameters()}
    others = (tensor for tensor in saved if tensor.untyped_storage().data_ptr() not in parameters)
    return [(tensor.dtype, tuple(tensor.shape)) for tensor in others if tensor.numel()]
