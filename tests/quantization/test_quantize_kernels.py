"""`ef.quantize` of a tensor on a GPU runs generated kernels, which give PyTorch's bits."""

import pytest
import torch
from gradients import recorded_calls
from helpers import assert_same_quantized

import epifuse as ef
from epifuse.dispatch.run import standalone_quantize
from epifuse.ir.analysis import approximated_nodes
from epifuse.routes.select import select_route

# Each entry has the format, its options, and the number of kernels that it takes.
CASES = {
    "fp8_blocks": ("e4m3", {"block": 128}, 1),
    "fp8_rows": ("e4m3", {"block": (1, -1)}, 1),
    "fp8_tensor": ("e5m2", {}, 2),
    "fp8_tiles": ("e4m3", {"block": (32, 128)}, 3),
    "fp8_columns": ("e4m3", {"block": 32, "axis": -2}, 1),
    "fp8_given": ("e4m3", {"scale": 0.03}, 2),
    "mxfp8": ("mxfp8", {"swizzle": True}, 1),
    "mxfp6": ("mxfp6", {}, 1),
    "mxfp4": ("mxfp4", {"scale_rounding": "rceil"}, 1),
    "nvfp4": ("nvfp4", {}, 3),
    "nvfp4_given": ("nvfp4", {"global_scale": 0.011}, 1),
    "uint4": ("uint4", {"block": 32, "scale_dtype": torch.float16}, 1),
    "nf4": ("nf4", {"block": 64}, 1),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def by_programs(x, format, **options):
    """Quantize through the epilogue compiler, and return the result and the fused calls.

    On a CPU, the reference route runs the Programs that would be kernels on a GPU.
    """
    with pytest.MonkeyPatch.context() as patch, recorded_calls() as calls:
        if x.is_cpu:
            patch.setattr(standalone_quantize, "has_kernels", lambda _: True)
        return ef.quantize(x, format, **options), calls


def awkward(*shape):
    x = torch.randn(shape) * torch.randn(*shape[:-1], 1).mul(4).exp2()
    x[..., 1, :], x[..., 2, :] = 0, x[..., 2, :] * 2**-125
    return x.bfloat16()


@pytest.mark.parametrize("name", CASES)
def test_the_bits_are_pytorchs(device, name):
    (format, options, _), x = CASES[name], awkward(2, 96, 331)
    actual, calls = by_programs(x.to(device), format, **options)
    assert len(calls) == 1
    assert_same_quantized(actual, ef.quantize(x, format, **options))


def hopper_route(name):
    format, options, _ = CASES[name]
    _, (call,) = by_programs(awkward(256, 1024), format, **options)
    config = ef.Config(arch="sm_90")
    return call.program, select_route(
        call.program, call.rows, call.layouts, (0,), call.device, config
    )


@pytest.mark.parametrize("name", CASES)
def test_the_number_of_kernels(name):
    program, route = hopper_route(name)
    assert [bool(kernel.source) for kernel in route.plan().kernels] == [True] * CASES[name][2]
    stored = tuple(piece.node for result in program.results for piece in result.pieces)
    assert not approximated_nodes(program.nodes, stored)


def test_the_kernels_build_without_spills():
    nvrtc = pytest.importorskip("epifuse.runtime.nvrtc", reason="needs cuda-bindings")
    for name in ("fp8_blocks", "fp8_tiles", "fp8_columns", "mxfp6", "nvfp4", "uint4"):
        for source in hopper_route(name)[1].sources:
            assert " 0 bytes spill stores" in nvrtc.build(source).log


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (40, 1), (1, 3, 1, 64), (32, 32)], ids=str)
@pytest.mark.parametrize("name", ["fp8_tensor", "fp8_tiles", "fp8_columns", "mxfp4", "nvfp4"])
def test_small_shapes(name, shape):
    (format, options, _), x = CASES[name], torch.randn(shape)
    assert_same_quantized(by_programs(x, format, **options)[0], ef.quantize(x, format, **options))


@pytest.mark.parametrize("block", [(1, -1), (-1, 1), (1, 32), (-1, -1)], ids=str)
@pytest.mark.parametrize("shape", [(64, 64), (3, 40, 96)], ids=str)
def test_given_scales(block, shape):
    x = torch.randn(shape)
    scale = ef.quantize(x, "int8", block).scale * 1.5
    actual, _ = by_programs(x, "int8", block=block, scale=scale)
    assert_same_quantized(actual, ef.quantize(x, "int8", block, scale=scale))
    assert actual.scale.data_ptr() != scale.data_ptr()


@pytest.mark.parametrize(
    "options",
    [
        {"format": "nvfp4", "axis": -2},
        {"format": "nvfp4", "swizzle": True},
        {"format": "uint4", "block": (16, 16), "scale_dtype": torch.float8_e4m3fn},
    ],
    ids=["columns", "swizzled", "tiles"],
)
@pytest.mark.parametrize("deviation", [0, 1e-36, 0.002, 1e37])
def test_the_kernels_find_the_global_scale(device, options, deviation):
    x = torch.randn(2, 96, 80) * deviation
    actual, calls = by_programs(x.to(device), **options)
    assert len(calls) == 1
    assert_same_quantized(actual, ef.quantize(x, **options))


def test_pytorch_takes_a_partial_band_of_rows(device):
    x = awkward(70, 256)
    actual, calls = by_programs(x.to(device), "e4m3", block=(32, 128))
    assert not calls
    assert_same_quantized(actual, ef.quantize(x, "e4m3", (32, 128)))
