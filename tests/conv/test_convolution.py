"""`ef.conv2d`: geometries, layouts, epilogues, kernels and errors."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from cases.convolutions import (
    GEOMETRIES,
    GROUPED,
    PLAIN,
    Geometry,
    block_arguments,
    block_end,
    channels_last,
    check_conv,
    convolved,
    per_channel,
)
from helpers import Target, assert_rounded, guarded, in_cuda_graph

import epifuse as ef

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
ON_HOPPER = ef.Config(arch="sm_90")


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("name", GEOMETRIES)
def test_geometries(target, name):
    geometry = GEOMETRIES[name]
    x, weight = geometry.operands(target.grid)
    args = block_arguments(target, x, weight, **geometry.options)
    check_conv(target, x, weight, block_end, *args, **geometry.options)


@pytest.mark.parametrize("geometry", [PLAIN, GROUPED])
def test_float16(target, geometry):
    x, weight = geometry.operands(target.grid, dtype=torch.float16)
    assert check_conv(target, x, weight, torch.relu, **geometry.options).dtype == torch.float16


def test_float32_takes_another_route(target):
    x, weight = PLAIN.operands(target.grid, dtype=torch.float32)
    check_conv(target, x, weight, torch.relu, config=ef.Config(), padding=1)
    plan = ef.explain(ef.conv2d, x, weight, config=ON_HOPPER)
    assert plan.route == "library"
    assert "float32" in plan.notes[0]


@pytest.mark.parametrize("seed", range(8))
def test_random_geometries(target, seed):
    pick = random.Random(seed).choice
    for _ in range(4):
        groups = pick([1, 1, 2, 5, 24])
        size, stride, dilation = ([pick([1, 2, 3]) for _ in "hw"] for _ in range(3))
        image = pick([1, 2, 5]), groups * pick([1, 3, 8, 40]), pick([7, 8, 19]), pick([7, 12, 33])
        padding, weight = [pick([0, 1, 4]) for _ in "hw"], (groups * pick([1, 4, 24]), *size)
        geometry = Geometry(image, weight, stride, padding, dilation, groups)
        check_conv(target, *geometry.operands(target.grid), **geometry.options)


def _shifted(tensor):
    """Return a copy of `tensor` whose address is not a multiple of 16 bytes."""
    memory = tensor.new_empty(tensor.numel() + 1)[1:]
    return memory.as_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _inside_nan(tensor):
    order = tensor.permute(0, 2, 3, 1)
    return guarded(order.shape, tensor.dtype, tensor.device, 8)[0].copy_(order).permute(0, 3, 1, 2)


LAYOUTS = {
    "contiguous": torch.Tensor.contiguous,
    "a slice": _inside_nan,
    "misaligned": _shifted,
    "rows for columns": lambda tensor: channels_last(tensor.mT).mT,
    "channels first": lambda tensor: tensor.permute(1, 2, 3, 0).contiguous().permute(3, 0, 1, 2),
    **{
        f"expanded along {dim}": lambda tensor, dim=dim: tensor.narrow(dim, 0, 1).expand_as(tensor)
        for dim in range(4)
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["3x3", "1x1", "small groups"])
def test_layouts(target, name, layout):
    geometry, change = GEOMETRIES[name], LAYOUTS[layout]
    x, weight = geometry.operands(target.grid)
    check_conv(target, change(x), weight, **geometry.options)
    check_conv(target, x, change(weight), **geometry.options)


def test_strides_that_a_size_of_one_leaves_open(target):
    x = channels_last(target.grid(2, 8, 6, 6))
    check_conv(target, x, target.grid(2, 1, 2, 1).expand(2, 4, 2, 1), groups=2)
    check_conv(target, x[..., :1], target.grid(2, 3, 4).mT.unsqueeze(-1), groups=2)
    weight = channels_last(target.grid(64, 9, 2, 3))[:, :1]
    check_conv(target, target.grid(2, 1, 4, 1), weight, stride=(1, 2), padding=1)
    grey = target.grid(2, 1, 6, 6).expand(2, 3, 6, 6)
    assert check_conv(target, grey, target.grid(8, 3, 3, 3)).is_contiguous()


@pytest.mark.parametrize("name", ["3x3", "1x1", "one row", "one channel"])
@pytest.mark.parametrize("formats", range(4))
def test_results_have_pytorchs_layout(target, name, formats):
    geometry, kinds = GEOMETRIES[name], (torch.contiguous_format, torch.channels_last)
    x, weight = (
        torch.empty_like(operand, memory_format=kinds[formats >> bit & 1]).copy_(operand)
        for bit, operand in enumerate(geometry.operands(target.grid))
    )
    y = check_conv(target, x, weight, torch.relu, **geometry.options)
    assert y.stride() == torch.empty_like(y, memory_format=kinds[formats > 0]).stride()


def test_an_epilogue_chooses_its_own_layouts(target):
    def three(acc):
        asked = acc.contiguous(memory_format=torch.channels_last)
        return acc.contiguous(), asked, acc.permute(0, 2, 3, 1)

    for x, weight in (
        operands := PLAIN.operands(target.grid),
        map(torch.Tensor.contiguous, operands),
    ):
        first, second, third = check_conv(target, x, weight, three)
        assert first.is_contiguous()
        assert second.is_contiguous(memory_format=torch.channels_last)
        assert third.is_contiguous()


def _statistics(acc):
    return acc, acc.mean((0, 2, 3)), acc.square().mean((0, 2, 3))


def _over_channels(acc):
    return F.layer_norm(acc.permute(0, 2, 3, 1), acc.shape[1:2]).permute(0, 3, 1, 2)


def _like(acc, *dims):
    return [size if dim in dims else 1 for dim, size in enumerate(acc)]


EPILOGUES = {
    "statistics": (_statistics, None),
    "pooled": (lambda acc: (acc.relu(), acc.amax((2, 3), keepdim=True)), None),
    "rows summed": (lambda acc: acc.sum(3), None),
    "channels summed": (lambda acc: acc.sum(1), None),
    "gated": (lambda acc: F.glu(acc, 1), None),
    "interleaved": (lambda acc: acc[:, ::2] * acc[:, 1::2], None),
    "some channels": (lambda acc: acc[:, 5:77].relu(), None),
    "normalised": (_over_channels, None),
    "softmax": (lambda acc: acc.softmax(1), None),
    "by image": (lambda acc, by_image: F.silu(acc + by_image), (0, 1)),
    "by place": (torch.add, (1, 2, 3)),
    "by row": (torch.mul, (2,)),
}


@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize("geometry", [PLAIN, GROUPED], ids=["plain", "grouped"])
def test_epilogues(target, geometry, name):
    (epilogue, dims), (x, weight) = EPILOGUES[name], geometry.operands(target.grid)
    shape = convolved(x.to("meta"), weight.to("meta"), **geometry.options).shape
    args = [target.grid(*_like(shape, *dims))] if dims else []
    check_conv(target, x, weight, epilogue, *args, **geometry.options)


def test_the_result_may_replace_the_residual(target):
    x, weight = PLAIN.operands(target.grid)
    args = block_arguments(target, x, weight, padding=1)
    assert check_conv(target, x, weight, block_end, *args, out=args[-1], padding=1) is args[-1]


def test_nothing_is_written_around_out(target):
    out, assert_intact = guarded((3, 13, 11, 88), torch.bfloat16, target.device, 8)
    check_conv(target, *PLAIN.operands(target.grid), out=out.permute(0, 3, 1, 2), padding=1)
    assert_intact()


def test_nan_reaches_only_the_outputs_that_read_it(target):
    x, weight = GEOMETRIES["part of a step"].operands(target.grid)
    x[1, 0, 0, 0] = weight[3, 0, 1, 1] = torch.nan
    expected = torch.zeros(2, 40, 7, 8, dtype=torch.bool)
    expected[1, :, 0, 0] = expected[:, 3] = True
    assert torch.equal(ef.conv2d(x, weight, config=target.config()).isnan().cpu(), expected)


def _with_infinities(tensor):
    """Write a few infinities of either sign, and a NaN, into `tensor`."""
    for value in (torch.inf, -torch.inf, torch.inf, torch.nan):
        tensor[tuple(torch.randint(size, ()) for size in tensor.shape)] = value
    return tensor


def _group_by_group(x, weight, groups, **options):
    """Convolve each group separately in float64 on the CPU, so that no library merges groups."""
    pairs = zip(x.cpu().double().chunk(groups, 1), weight.cpu().double().chunk(groups), strict=True)
    return torch.cat([F.conv2d(*pair, **options) for pair in pairs], 1)


SMALL_GROUPS = {
    **{name: GEOMETRIES[name] for name in ("depthwise", "odd groups", "few groups")},
    "part of a step": Geometry((2, 192, 7, 8), (128, 3, 2), (1, 2), (2, 0), (2, 1), groups=2),
}


@pytest.mark.parametrize("name", SMALL_GROUPS)
@pytest.mark.parametrize("route", [pytest.param("hopper", marks=pytest.mark.gpu), "reference"])
def test_an_infinity_stays_in_its_group(route, name):
    geometry, target = SMALL_GROUPS[name], Target(route, "cuda" if route == "hopper" else "cpu")
    x, weight = geometry.operands(target.grid)
    x = _with_infinities(x).requires_grad_()
    y = ef.conv2d(x, weight, config=target.config(), **geometry.options)
    expected = _group_by_group(x, weight, **geometry.options)
    assert_rounded(y.cpu(), expected)
    incoming = _with_infinities(target.grid(*y.shape))
    (gradient,) = torch.autograd.grad(y, x, incoming)
    (expected_gradient,) = torch.autograd.grad(expected, x, incoming.cpu().double())
    assert_rounded(gradient, expected_gradient)


@pytest.mark.parametrize(
    "choice",
    [
        {"tile": (128, 64), "consumers": "pingpong"},
        {"tile": (192, 32), "split_k": 3, "split_k_mode": "global"},
        {"tile": (160, 64), "split_k": 2, "split_k_mode": "stream"},
        {"tile": (32, 64), "split_k": 2, "split_k_mode": "cluster"},
        {"tile": (96, 128), "consumers": "cooperative"},
    ],
    ids=str,
)
def test_an_infinity_stays_in_its_group_in_any_kernel(hopper, choice):
    """The epilogue depends on the image, and adds the first half of the channels to the second."""
    geometry = Geometry((3, 48, 13, 11), (48, 3, 3), padding=1, groups=12)
    (x, weight), by_image = geometry.operands(hopper.grid), hopper.grid(3, 1, 1, 1)

    def epilogue(acc, by_image):
        return torch.add(*acc.chunk(2, 1)) + by_image

    config = hopper.config(**choice)
    y = ef.conv2d(
        _with_infinities(x), weight, epilogue, by_image, config=config, **geometry.options
    )
    expected = epilogue(_group_by_group(x, weight, **geometry.options), by_image.cpu())
    assert_rounded(y.cpu(), expected)


@pytest.mark.parametrize("sizes", [(0, 8, 8), (2, 0, 8), (2, 8, 0)])
def test_empty(target, sizes):
    images, channels, cols = sizes
    x, weight = target.grid(images, channels, 5, 5), target.grid(cols, channels, 3, 3)
    y = ef.conv2d(x, weight, torch.add, 2.0, config=target.config())
    assert torch.equal(y, x.new_full((images, cols, 3, 3), 2.0))


def test_autocast(cpu):
    x, weight = PLAIN.operands(cpu.grid, dtype=torch.float32)
    with torch.autocast("cpu"):
        assert check_conv(cpu, x, weight).dtype == torch.bfloat16


def test_an_images_bits_do_not_depend_on_its_batch(target):
    x, weight = PLAIN.operands(target.normal)
    run = partial(ef.conv2d, out_dtype=torch.float32, config=target.config(batch_invariant=True))
    assert torch.equal(run(x, weight)[1:2], run(x[1:2], weight))


BEYOND_TMA = {
    "stride": Geometry((1, 8, 32, 32), (16, 16, 16), stride=16),
    "padding": Geometry((1, 8, 3, 3), (8, 3, 3), padding=(129, 0)),
    "window": Geometry((1, 8, 3, 300), (8, 1, 3), dilation=65),
}


@pytest.mark.parametrize("name", BEYOND_TMA)
def test_what_tma_im2col_cannot_load(target, name):
    geometry = BEYOND_TMA[name]
    x, weight = geometry.operands(target.grid)
    check_conv(target, x, weight, config=ef.Config(), **geometry.options)
    plan = ef.explain(ef.conv2d, x, weight, config=ON_HOPPER, **geometry.options)
    assert plan.route == "library"
    assert name in plan.notes[0]


def test_a_stem_takes_the_library_route_unless_asked():
    stem = GEOMETRIES["stem"]
    explain = partial(ef.explain, ef.conv2d, *stem.operands(meta), **stem.options)
    assert explain(config=ON_HOPPER).route == "library"
    assert explain(config=ef.Config(arch="sm_90", route="hopper")).route == "hopper"


def test_the_furthest_that_tma_reaches(target):
    geometry = Geometry((2, 8, 5, 4), (8, 2, 2), (8, 7), (128, 127), (255, 255))
    check_conv(target, *geometry.operands(target.grid), **geometry.options)


KERNELS = [
    {"tile": (128, 128), "cluster": (1, 2), "consumers": "pingpong"},
    {"tile": (192, 64), "cluster": (2, 1), "consumers": "pingpong"},
    {"tile": (256, 64), "cluster": (2, 2), "scheduler": "dynamic"},
    {"tile": (64, 32), "cluster": (1, 4), "scheduler": "per_tile"},
    {"tile": (96, 128), "swap_operands": True},
    {"tile": (128, 64), "split_k": 3, "split_k_mode": "cluster"},
    {"tile": (128, 128), "split_k": 4, "split_k_mode": "stream"},
    {"tile": (64, 64), "split_k": 5, "split_k_mode": "global"},
]


@pytest.mark.parametrize("choice", KERNELS, ids=str)
def test_every_kind_of_kernel(hopper, choice):
    geometry = Geometry((9, 136, 29, 31), (200, 3, 3), stride=(1, 2), padding=1)
    x, weight = geometry.operands(hopper.grid)
    args = block_arguments(hopper, x, weight, **geometry.options)
    options = {"config": hopper.config(max_sms=None if "scheduler" in choice else 24, **choice)}
    check_conv(hopper, x, weight, block_end, *args, **options, **geometry.options)
    check_conv(hopper, x.contiguous(), weight.contiguous(), **options, **geometry.options)


def test_past_two_billion_elements(hopper):
    x, weight = Geometry((1, 64, 256, 256), (64, 3, 3)).operands(hopper.grid)
    many = x.permute(0, 2, 3, 1).repeat(520, 1, 1, 1).permute(0, 3, 1, 2)
    y = ef.conv2d(many, weight, padding=1, config=hopper.config())
    assert torch.equal(y[-1:], check_conv(hopper, x, weight, padding=1))


@pytest.mark.parametrize("geometry", [PLAIN, GROUPED])
def test_a_cuda_graph_follows_its_tensors(hopper, geometry):
    x, weight = geometry.operands(hopper.grid)
    graph, y = in_cuda_graph(lambda: ef.conv2d(x, weight, torch.relu, **geometry.options))
    for tensor, fresh in zip((x, weight), geometry.operands(hopper.grid), strict=True):
        tensor.copy_(fresh)
    graph.replay()
    assert_rounded(y, convolved(x.double(), weight.double(), torch.relu, **geometry.options))


def test_tuning(hopper):
    x, weight = PLAIN.operands(hopper.grid)
    config = hopper.config(tile=(128, 96), split_k=1)
    plan = ef.tune(ef.conv2d, x, weight, torch.relu, padding=1, config=config)
    assert "ef.tune chose this config." in plan.notes
    check_conv(hopper, x, weight, torch.relu, padding=1, config=config)


def test_channels_last_takes_one_kernel_and_no_workspace():
    x, weight = Geometry((64, 64, 56, 56), (64, 3, 3)).operands(meta)
    args = meta(64), meta(64), x
    plan = ef.explain(ef.conv2d, x, weight, block_end, *args, padding=1, config=ON_HOPPER)
    assert (plan.route, len(plan.kernels), plan.workspace_bytes) == ("hopper", 1, 0)
    assert "ImageBox" in plan.source
    plan = ef.explain(ef.conv2d, x.contiguous(), weight, padding=1, config=ON_HOPPER)
    assert plan.notes[0].startswith("x is copied first")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": meta(8, 5, 5)}, ValueError, r"`x` has shape \(8, 5, 5\)"),
        ({"x": [1.0]}, TypeError, "`x` is a list"),
        ({"x": meta(2, 8, 0, 5), "padding": 2}, ValueError, "at least one"),
        ({"x": torch.empty(2, 8, 5, 5).bfloat16()}, ValueError, "one device"),
        ({"weight": meta(8, 8)}, ValueError, "`weight` has shape"),
        ({"weight": meta(8, 4, 3, 3)}, ValueError, "`x` has 8 channels"),
        ({"weight": meta(8, 4, 1, 1)}, ValueError, "`x` has 8 channels"),
        ({"weight": meta(8, 8, 3, 3, dtype=torch.half)}, TypeError, "`weight` is float16"),
        ({"weight": meta(8, 8, 0, 3)}, ValueError, "kernel's size"),
        ({"groups": 3}, ValueError, "must divide both"),
        ({"groups": 0}, ValueError, "`groups` is 0"),
        ({"stride": 0}, ValueError, "`stride` is 0"),
        ({"stride": (1, 1, 1)}, ValueError, "one or two ints"),
        ({"dilation": 1.5}, ValueError, "`dilation` is 1.5"),
        ({"dilation": 3}, ValueError, r"spans \(7, 7\) pixels"),
        ({"padding": -1}, ValueError, "0 or more"),
        ({"padding": "same", "stride": 2}, ValueError, "with a stride of 1"),
        ({"epilogue": meta(8)}, TypeError, r"bias\[:, None, None\]"),
        ({"epilogue": lambda acc: F.max_pool2d(acc, 2)}, ef.UnsupportedEpilogue, "max_pool2d"),
        ({"epilogue": lambda acc: acc.flatten(2)}, ef.UnsupportedEpilogue, "joins rows"),
        ({"epilogue": lambda acc: acc + meta(8)}, ValueError, r"per-channel one \(C, 1, 1\)"),
        ({"grad": ef.Grad(format="e4m3")}, NotImplementedError, "operands' dtype"),
        ({"grad": ef.Grad(b_into=meta(3, 3, 8, 8))}, ValueError, "the weight's shape"),
    ],
)
def test_errors(change, error, message):
    with pytest.raises(error, match=message):
        ef.conv2d(**{"x": meta(2, 8, 5, 5), "weight": meta(8, 8, 3, 3), **change})


def test_a_tile_that_mixes_groups_is_refused():
    config = ef.Config(arch="sm_90", tile=(128, 128))
    with pytest.raises(ValueError, match="own groups' channels"):
        ef.explain(ef.conv2d, *GROUPED.operands(meta), config=config, **GROUPED.options)


def test_a_bias_as_a_captured_vector(cpu):
    (x, weight), bias = PLAIN.operands(cpu.grid), cpu.grid(88)
    y = ef.conv2d(x, weight, lambda acc: acc + per_channel(bias))
    assert_rounded(y, F.conv2d(x.double(), weight.double(), bias.double()))
