"""Convolutions under autograd, in chains and under `torch.compile`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from cases.convolutions import (
    CONV_CHAINS,
    GEOMETRIES,
    GROUPED,
    PLAIN,
    Geometry,
    block_arguments,
    block_end,
    channels_last,
    check_block_gradients,
    check_conv_gradients,
    check_image_gradients,
    conv_chain,
    convolved,
    geometry_after,
    per_channel,
    widened,
)
from gradients import assert_gradients
from helpers import assert_rounded

import epifuse as ef

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.mark.parametrize("name", GEOMETRIES)
def test_geometries(target, name):
    check_block_gradients(target, GEOMETRIES[name])


@pytest.mark.parametrize("name", ["3x3", "1x1", "stride", "small groups"])
def test_contiguous_float16(target, name):
    check_block_gradients(target, GEOMETRIES[name], torch.float16, torch.Tensor.contiguous)


@pytest.mark.parametrize("name", ["3x3", "1x1"])
def test_recomputing(target, name):
    check_block_gradients(target, GEOMETRIES[name], grad=ef.Grad(recompute=True))


def test_batch_statistics(target):
    def statistics(acc):
        return acc, acc.mean((0, 2, 3)), acc.square().mean((0, 2, 3))

    check_conv_gradients(target, PLAIN, PLAIN.operands(target.grid), statistics)


@pytest.mark.parametrize("name", ["whole steps", "1x1", "stride", "depthwise"])
def test_gradients_are_channels_last_and_a_sum_has_them(target, name):
    geometry = GEOMETRIES[name]
    leaves = [operand.requires_grad_() for operand in geometry.operands(target.grid)]
    wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
    y = ef.conv2d(*leaves, config=target.config(), **geometry.options)
    gradients = torch.autograd.grad(y.sum(), leaves)
    assert all(gradient.is_contiguous(memory_format=torch.channels_last) for gradient in gradients)
    assert_rounded(gradients, torch.autograd.grad(convolved(*wide, **geometry.options).sum(), wide))


def test_a_residuals_gradient_is_channels_last(target):
    operands = PLAIN.operands(target.grid)
    *args, residual = block_arguments(target, *operands, padding=1)
    y = ef.conv2d(
        *operands, block_end, *args, residual.requires_grad_(), padding=1, config=target.config()
    )
    (gradient,) = torch.autograd.grad(y.sum(), residual)
    assert gradient.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("name", ["whole steps", "3x3", "1x1", "small groups"])
@pytest.mark.parametrize("layout", [channels_last, torch.Tensor.contiguous])
def test_a_buffer_adds_up_the_weights_gradient(target, name, layout):
    geometry = GEOMETRIES[name]
    x, weight = geometry.operands(target.grid)
    total, wide = layout(torch.ones_like(weight, dtype=torch.float32)), weight.double()
    options = {"grad": ef.Grad(b_into=total), "config": target.config(), **geometry.options}
    for _ in range(3):
        ef.conv2d(x, weight.requires_grad_(), **options).sum().backward()
    convolved(x.double(), wide.requires_grad_(), **geometry.options).sum().backward()
    assert weight.grad is None
    assert_rounded(total, 1 + 3 * wide.grad)


def weight_gradient(target, geometry):
    x, weight = geometry.operands(target.grid)
    y = convolved(x.double(), wide := weight.double().requires_grad_(), **geometry.options)
    cotangent = channels_last(target.grid(*y.shape))
    return x, cotangent, torch.autograd.grad(y, wide, cotangent.double())[0]


@pytest.mark.parametrize("name", ["whole steps", "1x1", "small groups", "odd groups", "depthwise"])
def test_a_linear_combination_of_a_weights_gradient(target, name):
    geometry = GEOMETRIES[name]
    x, cotangent, expected = weight_gradient(target, geometry)
    c, size = target.grid(*expected.shape), geometry.weight[1:]
    args = x, cotangent, size, ef.fusions.linear_combination, 0.5, -2.0, c
    d = ef.conv2d_weight_grad(*args, config=target.config(), **geometry.options)
    assert d.is_contiguous(memory_format=torch.channels_last)
    assert_rounded(d, 0.5 * expected - 2 * c.double())


@pytest.mark.parametrize("name", ["whole steps", "small groups"])
def test_reductions_of_a_weights_gradient(target, name):
    def epilogue(acc):
        return acc[8:40], acc.abs().amax((1, 2, 3)), acc.sum()

    geometry = GEOMETRIES[name]
    x, cotangent, expected = weight_gradient(target, geometry)
    args = x.contiguous(), cotangent.contiguous(), 3, epilogue
    actual = ef.conv2d_weight_grad(*args, config=target.config(), **geometry.options)
    assert_rounded(actual, epilogue(expected))


@pytest.mark.parametrize(
    "choice",
    [
        {"tile": (128, 128), "cluster": (1, 2), "consumers": "pingpong"},
        {"tile": (192, 64), "cluster": (2, 1), "split_k": 3, "split_k_mode": "stream"},
        {"tile": (256, 64), "cluster": (2, 2), "split_k": 7, "split_k_mode": "global"},
        {"tile": (64, 96), "split_k": 4, "split_k_mode": "cluster"},
    ],
    ids=str,
)
def test_every_kind_of_kernel_for_a_weights_gradient(hopper, choice):
    geometry = Geometry((9, 192, 29, 31), (200, 3, 3), stride=(1, 2), padding=1)
    x, cotangent, expected = weight_gradient(hopper, geometry)
    options = {"config": hopper.config(**choice), "out_dtype": torch.float32, **geometry.options}
    assert_rounded(ef.conv2d_weight_grad(x, cotangent, 3, **options), expected)


def test_what_a_weights_gradient_refuses(cpu):
    x, cotangent, _ = weight_gradient(cpu, PLAIN)
    with pytest.raises(ValueError, match=r"gives \(3, O, 11, 9\)"):
        ef.conv2d_weight_grad(x, cotangent, 3)
    with pytest.raises(NotImplementedError, match="has no gradient"):
        ef.conv2d_weight_grad(x.requires_grad_(), cotangent, 3, padding=1)


@pytest.mark.parametrize("name", CONV_CHAINS)
def test_chains(target, name):
    for _ in range(2):
        check_image_gradients(*conv_chain(target, *CONV_CHAINS[name]), roundings=2)


@pytest.mark.parametrize("name", [name for name in CONV_CHAINS if name.endswith("1x1")])
def test_back_to_back(hopper, name):
    call, reference, *items = conv_chain(hopper, *CONV_CHAINS[name], back_to_back=True)
    assert_rounded(call(*items), reference(*map(widened, items)))
    plain = [tensor.contiguous() for tensor in items]
    assert_rounded(call(*plain), reference(*map(widened, items)))
    check_image_gradients(call, reference, *items, roundings=2)


def _plan(cpu, first, second):
    (x, one), (_, other) = first.operands(cpu.grid), second.operands(cpu.grid)
    stages = ef.ConvStage(one, torch.relu, **first.options), ef.ConvStage(other, **second.options)
    return ef.explain(ef.chain, x, *stages, config=ef.Config(arch="sm_90", back_to_back=True))


def test_back_to_back_is_one_kernel_or_says_why_not(cpu):
    plan = _plan(cpu, *CONV_CHAINS["3x3, 1x1"])
    assert (len(plan.kernels), plan.workspace_bytes) == (1, 0)
    with pytest.raises(ValueError, match="must be 1x1"):
        _plan(cpu, *CONV_CHAINS["1x1, 3x3"])
    with pytest.raises(ValueError, match="has groups"):
        _plan(cpu, GROUPED, geometry_after(GROUPED))


def test_a_chain_returns_each_stages_other_results(target):
    def with_mean(acc):
        return acc.sign(), acc.mean((0, 2, 3))

    (x, one), (_, other) = PLAIN.operands(target.grid), geometry_after(PLAIN).operands(target.grid)
    stages = ef.ConvStage(one, with_mean), ef.ConvStage(other)
    hidden, mean = convolved(x.double(), one.double(), with_mean)
    expected = convolved(hidden, other.double()), mean
    assert_rounded(ef.chain(x, *stages, config=target.config()), expected)


def test_what_a_chain_refuses(cpu):
    x, weight = Geometry((2, 8, 5, 5), (8, 1, 1)).operands(cpu.grid)
    with pytest.raises(TypeError, match="all be of one kind"):
        ef.chain(x, ef.ConvStage(weight), ef.Stage(cpu.grid(5, 5)))
    for first in (lambda acc: acc.sum(1), lambda acc: ef.quantize(acc, "e4m3")):
        with pytest.raises((ValueError, ef.UnsupportedEpilogue), match=r"next one's input|rows"):
            ef.chain(x, ef.ConvStage(weight, first), ef.ConvStage(weight))


def compiled(target, **options):
    torch._dynamo.reset()
    backend = "aot_eager" if target.device == "cpu" else "inductor"
    return partial(torch.compile, fullgraph=True, backend=backend, **options)


@pytest.mark.parametrize("name", ["3x3", "1x1", "stride", "small groups"])
def test_compiled(target, name):
    check_block_gradients(target, GEOMETRIES[name], wrap=compiled(target))


def test_a_compiled_chain(target):
    call, *rest = conv_chain(target, *CONV_CHAINS["1x1, 3x3"])
    check_image_gradients(compiled(target)(call), *rest, roundings=2)


def test_a_compiled_weights_gradient(target):
    x, cotangent, expected = weight_gradient(target, GROUPED)

    def call(x, cotangent):
        return ef.conv2d_weight_grad(x, cotangent, 3, torch.mul, 2.0, **GROUPED.options)

    assert_rounded(compiled(target)(call)(x, cotangent), 2 * expected)


def test_one_graph_serves_many_sizes(cpu):
    def call(x, weight, bias):
        return ef.conv2d(x, weight, torch.add, per_channel(bias), stride=2, padding=1)

    graph, weight, bias = compiled(cpu, dynamic=True)(call), cpu.grid(24, 16, 3, 3), cpu.grid(24)
    for number, (images, side) in enumerate([(5, 12), (7, 20), (9, 14)]):
        x = channels_last(cpu.grid(images, 16, side, side + 6)).requires_grad_()
        with torch._dynamo.config.patch(error_on_recompile=number > 0):
            y = graph(x, weight, bias)
        wide = x.detach().double().requires_grad_()
        expected = F.conv2d(wide, weight.double(), bias.double(), 2, 1)
        assert_rounded(y, expected)
        pairs = ((y, x), (expected, wide))
        assert_gradients(*(torch.autograd.grad(out.sum(), leaf) for out, leaf in pairs), x.dtype)
