"""Benchmarks of ResNet-50's 3x3 and 1x1 convolutions, with a scale, bias, residual and ReLU."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import epifuse as ef
from epifuse.bench.operands import normal
from epifuse.bench.report import Measurement, Options
from epifuse.runtime.timing import Benchmark

TITLE = "Speed relative to the peer, sustained. 64 images, channels-last. Window, channels, image"
SUMMARISED = True
FLAGS = ("--shape",)
IMAGES = 64


class Layer(NamedTuple):
    """A convolution with a `size` x `size` filter, over square images."""

    size: int
    channels: int
    out_channels: int
    side: int  # the input's height and width
    stride: int = 1
    groups: int = 1

    def __str__(self) -> str:
        stride = f", stride {self.stride}" if self.stride > 1 else ""
        groups = f", {self.groups} groups" if self.groups > 1 else ""
        channels = f"{self.channels} to {self.out_channels}"
        return f"{self.size}x{self.size}, {channels}, {self.side}{stride}{groups}"

    @property
    def geometry(self) -> dict[str, Any]:
        return {"stride": self.stride, "padding": self.size // 2, "groups": self.groups}

    def tensors(self, options: Options) -> list[Tensor]:
        """Return the input, the weight and the arguments of `block_end`, channels-last."""
        depth, side = self.channels // self.groups, (self.side - 1) // self.stride + 1
        images = (
            normal(options, IMAGES, self.side, self.side, self.channels),
            normal(
                options, self.out_channels, self.size, self.size, depth, fan_in=depth * self.size**2
            ),
            normal(options, IMAGES, side, side, self.out_channels),
        )
        x, weight, residual = (image.permute(0, 3, 1, 2) for image in images)
        return [x, weight, *(normal(options, self.out_channels, 1, 1) for _ in range(2)), residual]


def _stage(width: int, side: int) -> list[Layer]:
    """Return the distinct layers of a ResNet stage. Every stage but the first halves the image."""
    usual = [(3, width, width), (1, width, 4 * width), (1, 4 * width, width)]
    first = [
        Layer(1, 2 * width, width, 2 * side),
        Layer(3, width, width, 2 * side, stride=2),
        Layer(1, 2 * width, 4 * width, 2 * side, stride=2),
    ]
    return [
        *(first if width > 64 else [Layer(1, 64, 64, side)]),
        *(Layer(*sizes, side) for sizes in usual),
    ]


LAYERS = [layer for stage in range(4) for layer in _stage(64 << stage, 56 >> stage)]


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    """A `--shape` gives a 3x3 layer's total pixels x output channels x input channels."""
    requested = [Layer(3, k, n, max(math.isqrt(m // IMAGES), 1)) for m, n, k in options.shapes]
    return [partial(measure, layer, options) for layer in requested or LAYERS]


def block_end(acc: Tensor, scale: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    return (acc * scale + bias + residual).relu()


def in_pytorch(layer: Layer, x: Tensor, weight: Tensor, *args: Tensor) -> Tensor:
    return block_end(F.conv2d(x, weight, **layer.geometry), *args)


def fused(layer: Layer, x: Tensor, weight: Tensor, *args: Tensor, **options: Any) -> Any:
    return ef.conv2d(x, weight, block_end, *args, **layer.geometry, **options)


def searching_cudnn() -> Any:
    """Return a context in which cuDNN times its kernels for each shape, and uses the fastest."""
    return torch.backends.cudnn.flags(enabled=True, benchmark=True)


def measure(layer: Layer, options: Options) -> list[Measurement]:
    x, weight, scale, bias, residual = tensors = layer.tensors(options)
    ours = partial(fused, layer, *tensors)
    last = (tensor.float() for tensor in (x[-1:], weight, scale, bias, residual[-1:]))
    torch.testing.assert_close(ours()[-1:].float(), in_pytorch(layer, *last), rtol=2**-7, atol=1e-2)

    torch.compiler.reset()
    # cuDNN's fused convolution has no per-channel scale, so the scale is folded into the weight.
    folded = weight * scale[:, None], residual, 1.0, bias.flatten()
    geometry = [layer.stride] * 2, [layer.size // 2] * 2, [1, 1], layer.groups
    peers: dict[str, Callable[[], object]] = {
        "torch.compile": partial(
            torch.compile(partial(in_pytorch, layer), dynamic=False), *tensors
        ),
        "cuDNN fused": partial(torch.cudnn_convolution_add_relu, x, *folded, *geometry),
        "cuDNN, no epilogue": partial(F.conv2d, x, weight, **layer.geometry),
    }
    with searching_cudnn():
        times = Benchmark({"ours": ours, **peers}).sustained()
    return [Measurement(str(layer), f"/ {peer}", times["ours"], times[peer]) for peer in peers]
