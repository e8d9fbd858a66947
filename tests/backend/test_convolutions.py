"""The backend's convolutions and their input gradients, in either layout."""

import pytest
import torch
import torch.nn.functional as F
from backend import assert_as_accurate, compiled_without_codegen
from torch import nn
from torch._inductor.utils import run_and_get_code

import epifuse as ef
from epifuse.backend.entry import compile_graph

C = 72
CHANNELS_LAST, NCHW = torch.channels_last, torch.contiguous_format
LAYOUTS = pytest.mark.parametrize("layout", [CHANNELS_LAST, NCHW], ids=["nhwc", "nchw"])


def images(target, *shape, layout=CHANNELS_LAST):
    return target.normal(*shape).contiguous(memory_format=layout)


def weight(target, *shape, layout=CHANNELS_LAST):
    values = images(target, *shape, layout=layout)
    return values / values[0].numel() ** 0.5


def block(x, first, second, gain, shift):
    """A residual block in training. Its activation is smooth, so no rounding can flip a mask."""
    y = F.silu(F.batch_norm(F.conv2d(x, first, padding=1), None, None, gain, shift, training=True))
    return x + F.conv2d(y, second, shift)


def block_inputs(target, layout, size=(3, 7, 7)):
    x = images(target, size[0], C, *size[1:], layout=layout)
    weights = [weight(target, C, C, side, side, layout=layout) for side in (3, 1)]
    return [x, *weights, target.normal(C), target.normal(C)]


@pytest.mark.parametrize(
    ("size", "taps", "options"),
    [
        ((2, 9, 6), (3, 3), {"padding": 1}),
        ((1, 8, 8), (1, 1), {}),
        ((3, 1, 1), (1, 1), {}),
        ((2, 1, 9), (1, 3), {"padding": (0, 3)}),
        ((2, 9, 9), (1, 1), {"padding": 1}),
        ((2, 11, 9), (3, 2), {"dilation": (2, 1), "padding": (1, 0)}),
        ((2, 9, 8), (3, 3), {"stride": 2, "padding": 1}),
        ((2, 6, 6), (3, 3), {"groups": 3}),
    ],
    ids=str,
)
def test_a_convolution_and_its_input_gradient_take_epilogues(target, size, taps, options):
    def layer(x, w, bias):
        return F.conv2d(x.tanh(), w, bias, **options).sigmoid()

    w = weight(target, 48, C // options.get("groups", 1), *taps)
    inputs = [images(target, size[0], C, *size[1:]), w, target.normal(48)]
    compiled = compiled_without_codegen(layer, target.config(), dynamic=False)
    assert_as_accurate(compiled, layer, inputs)
    assert "aten.sigmoid.default" in compiled.fused[0]
    assert len(compiled.fused) == (1 if {"stride", "groups"} & {*options} else 2)


@LAYOUTS
def test_inference_fuses_batch_norm_a_residual_and_relu(target, layout):
    def layer(x, w, mean, variance, gain):
        return (x + F.batch_norm(F.conv2d(x, w, padding=1), mean, variance, gain, mean)).relu()

    x, w = block_inputs(target, layout)[:2]
    inputs = [x, w, target.normal(C), target.normal(C).exp(), target.normal(C)]
    compiled = compiled_without_codegen(layer, target.config())
    assert_as_accurate(compiled, layer, inputs, trains=False)
    assert "aten.relu.default" in compiled.fused[0]
    assert compiled(*inputs).stride() == layer(*inputs).stride()


@LAYOUTS
def test_training_fuses_batch_norms_sums(target, layout):
    compiled = compiled_without_codegen(block, target.config())
    assert_as_accurate(compiled, block, block_inputs(target, layout))
    first, _, second_dgrad, _ = compiled.fused
    assert "aten.var_mean.correction" in first
    assert "aten.sum.dim_IntList" in second_dgrad


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_batch_statistics_survive_a_large_mean(target, dtype):
    def normalized(x, w):
        return F.batch_norm(F.conv2d(x, w), None, None, training=True)

    x, w = images(target, 8, C, 16, 16) + 50, weight(target, C, C, 1, 1)
    compiled = compiled_without_codegen(normalized, target.config())
    assert_as_accurate(compiled, normalized, [x.to(dtype), w.to(dtype)], trains=False)
    assert "aten.var_mean.correction" in compiled.fused[0]


def test_batch_norm_takes_a_constant_channel_to_zero(target):
    """The statistics must be of the values that are stored, or rounding would pass for a signal."""

    def normalized(x, w):
        return F.batch_norm(F.conv2d(x, w), None, None, training=True)

    x, w = torch.ones_like(images(target, 2, C, 8, 8)), weight(target, C, C, 1, 1)
    assert compiled_without_codegen(normalized, target.config())(x, w).abs().max() < 1e-3


@pytest.mark.parametrize(
    "after",
    [
        lambda y: y.as_strided((5, 7), (7, 2)) + 1,
        lambda y: y[1:, 2:].as_strided((5, 7), (7, 2)) + 1,
        lambda y: (y, y[:, 3:], y.flatten(1)),
        lambda y: torch.view_as_complex(y.float()[..., :2].contiguous()).abs(),
        lambda y: F.group_norm(y, 8).flatten(2).mT,
        lambda y: F.pixel_unshuffle(y, 2) * 2,
        lambda y: F.max_pool2d(torch.cat([y, -y], 1), 2).mean((2, 3)),
        lambda y: y * y.mean((2, 3), keepdim=True),
    ],
    ids=["strided", "strided_slice", "aliases", "complex", "tokens", "shuffle", "pool", "squeeze"],
)
def test_readers_of_a_converted_image_see_the_same_values(target, after):
    def layer(x, w):
        return after(F.conv2d(x, w, padding=1).tanh())

    inputs = block_inputs(target, NCHW, (2, 6, 6))[:2]
    compiled = compiled_without_codegen(layer, target.config())
    for actual, expected in zip(compiled(*inputs), layer(*inputs), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.05)
    assert len(compiled.fused) == 1


def test_pointwise_convolutions_share_a_kernel(target):
    def gated(x, gate, up):
        return F.silu(F.conv2d(x, gate)) * F.conv2d(x, up)

    inputs = [images(target, 2, C, 5, 5), weight(target, 64, C, 1, 1), weight(target, 64, C, 1, 1)]
    compiled = compiled_without_codegen(gated, target.config())
    assert_as_accurate(compiled, gated, inputs)
    assert compiled.fused[0].count("aten.convolution.default") == 2


def test_one_graph_serves_any_batch_and_image_size(target):
    def strided(x, first, *rest):
        return F.conv2d(block(x, first, *rest), first, stride=2).tanh()

    compiled, counts = compiled_without_codegen(strided, target.config()), []
    for size in [(2, 6, 7), (3, 9, 8), (5, 7, 12)]:
        assert_as_accurate(compiled, strided, block_inputs(target, CHANNELS_LAST, size))
        counts.append(len(compiled.fused))
    assert counts == [5, 10, 10]


def test_a_mask_may_select_from_a_converted_image(target):
    def selected(x, w, mask):
        return F.conv2d(x, w).tanh()[mask].sum(0)

    torch.compiler.reset()
    options = {"config": target.config()}
    compiled = torch.compile(selected, backend=compile_graph, options=options, fullgraph=True)
    mask = torch.tensor([True, False, True], device=target.device)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        inputs = [*block_inputs(target, NCHW)[:2], mask]
        assert_as_accurate(compiled, selected, inputs, trains=False)


def test_a_dynamic_side_may_shrink_to_one_pixel(target):
    def strided(x, w):
        return F.conv2d(x, w, stride=2).tanh()

    compiled = compiled_without_codegen(strided, target.config())
    for size in [(2, 6, 7), (3, 3, 9), (3, 9, 8)]:
        inputs = block_inputs(target, CHANNELS_LAST, size)[:2]
        assert_as_accurate(compiled, strided, inputs, trains=False)


def test_a_converted_image_may_be_asked_for_its_size(target):
    def upsampled(x, w):
        return F.interpolate(F.conv2d(x, w, stride=2).tanh(), scale_factor=2)

    compiled = compiled_without_codegen(upsampled, target.config())
    for size in [(2, 6, 7), (3, 9, 8), (5, 7, 12)]:
        assert_as_accurate(compiled, upsampled, block_inputs(target, NCHW, size)[:2], trains=False)
    assert len(compiled.fused) == 2


def test_inductor_converts_inference_at_any_size(target):
    def strided(x, first, second, *_):
        return F.conv2d(F.max_pool2d(F.conv2d(x, first, padding=1).relu(), 2), second).relu()

    torch.compiler.reset()
    compiled = torch.compile(strided, backend=compile_graph, options={"config": target.config()})

    def run():
        for size in [(2, 6, 7), (3, 9, 8), (5, 7, 12)]:
            assert_as_accurate(compiled, strided, block_inputs(target, NCHW, size), trains=False)

    assert [text.count("= epifuse_call") for text in run_and_get_code(run)[1]] == [2, 2]


@LAYOUTS
def test_inductor_runs_a_block(target, layout):
    torch.compiler.reset()
    compiled = torch.compile(block, backend=compile_graph, options={"config": target.config()})
    inputs = block_inputs(target, layout)
    _, code = run_and_get_code(assert_as_accurate, compiled, block, inputs)
    assert [text.count("= epifuse_call") for text in code] == [2, 2]
    assert "[True, True" not in code[1]  # cuDNN computes no input gradient
    assert compiled(*inputs).stride() == block(*inputs).stride()


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (nn.Conv2d(128, 128, 3), None),
        (nn.Conv2d(24, 64, (7, 1), (2, 1)), None),
        (nn.Conv2d(3, 64, 7, 2), "so few channels"),
        (nn.Conv2d(32, 32, 3), "no faster"),
        (nn.Conv2d(144, 144, 3, groups=144), "depthwise"),
        (nn.ConvTranspose2d(64, 64, 2, 2), "transposed"),
    ],
    ids=["dense", "folded_stem", "stem", "narrow", "depthwise", "transposed"],
)
def test_the_estimate_leaves_what_cudnn_does_better(layer, reason):
    model = nn.Sequential(layer, nn.ReLU(), nn.MaxPool2d(3, 2))
    model.to("meta", torch.bfloat16).requires_grad_(False)
    x = torch.empty(64, layer.in_channels, 56, 56, dtype=torch.bfloat16, device="meta")
    x = x.contiguous(memory_format=CHANNELS_LAST)
    (entry,) = ef.explain(model, x, config=ef.Config(arch="sm_90")).matmuls
    assert reason in entry.reason if reason else "relu" in entry.fused, entry
