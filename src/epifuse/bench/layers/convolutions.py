"""ResNet-50's 3x3 and 1x1 convolutions, each with a scale, a bias, a residual and ReLU."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import epifuse as ef
from epifuse.bench.products import normal
from epifuse.bench.report import Measurement, Options
from epifuse.runtime.timing import Benchmark

TITLE = "Speed relative to the peer, sustained. 64 images, channels-last. Window, channels, image"
SUMMARISED = True
FLAGS = ("--shape",)
IMAGES = 64


class Layer(NamedTuple):
    size: int
    channels: int
    cols: int
    side: int  # of the input
    stride: int = 1
    groups: int = 1

    def __str__(self) -> str:
        stride = f", stride {self.stride}" * (self.stride > 1)
        groups = f", {self.groups} groups" * (self.groups > 1)
        return (
            f"{self.size}x{self.size}, {self.channels} to {self.cols}, {self.side}{stride}{groups}"
        )

    @property
    def sliding(self) -> dict[str, Any]:
        return {"stride": self.stride, "padding": self.size // 2, "groups": self.groups}

    def tensors(self, options: Options) -> list[Tensor]:
        """The input, the weight, and the arguments of `block_end`."""
        depth, side = self.channels // self.groups, (self.side - 1) // self.stride + 1
        images = (
            normal(options, IMAGES, self.side, self.side, self.channels),
            normal(options, self.cols, self.size, self.size, depth, fan_in=depth * self.size**2),
            normal(options, IMAGES, side, side, self.cols),
        )
        x, weight, residual = (own.permute(0, 3, 1, 2) for own in images)
        return [x, weight, *(normal(options, self.cols, 1, 1) for _ in range(2)), residual]


def _stage(width: int, side: int) -> list[Layer]:
    """Its distinct layers. All stages but the first start by halving the image."""
    usual = [(3, width, width), (1, width, 4 * width), (1, 4 * width, width)]
    first = [
        Layer(1, 2 * width, width, 2 * side),
        Layer(3, width, width, 2 * side, stride=2),
        Layer(1, 2 * width, 4 * width, 2 * side, stride=2),
    ]
    return [
        *(first if width > 64 else [Layer(1, 64, 64, side)]),
        *(Layer(*own, side) for own in usual),
    ]


LAYERS = [layer for stage in range(4) for layer in _stage(64 << stage, 56 >> stage)]


def cases(options: Options) -> list[Callable[[], list[Measurement]]]:
    """A shape is a 3x3 layer's pixels, output channels and input channels."""
    asked = [Layer(3, k, n, max(math.isqrt(m // IMAGES), 1)) for m, n, k in options.shapes]
    return [partial(measure, layer, options) for layer in asked or LAYERS]


def block_end(acc: Tensor, scale: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    return (acc * scale + bias + residual).relu()


def in_pytorch(layer: Layer, x: Tensor, weight: Tensor, *args: Tensor) -> Tensor:
    return block_end(F.conv2d(x, weight, **layer.sliding), *args)


def fused(layer: Layer, x: Tensor, weight: Tensor, *args: Tensor, **options: Any) -> Any:
    return ef.conv2d(x, weight, block_end, *args, **layer.sliding, **options)


def searching_cudnn() -> Any:
    """It times its kernels for each shape, and takes the best."""
    return torch.backends.cudnn.flags(enabled=True, benchmark=True)


def measure(layer: Layer, options: Options) -> list[Measurement]:
    x, weight, scale, bias, residual = tensors = layer.tensors(options)
    ours = partial(fused, layer, *tensors)
    last = (own.float() for own in (x[-1:], weight, scale, bias, residual[-1:]))
    torch.testing.assert_close(ours()[-1:].float(), in_pytorch(layer, *last), rtol=2**-7, atol=1e-2)

    torch.compiler.reset()
    # cuDNN's own fusion has no scale for each channel, so that is folded into its weight.
    folded = weight * scale[:, None], residual, 1.0, bias.flatten()
    sliding = [layer.stride] * 2, [layer.size // 2] * 2, [1, 1], layer.groups
    peers: dict[str, Callable[[], object]] = {
        "torch.compile": partial(
            torch.compile(partial(in_pytorch, layer), dynamic=False), *tensors
        ),
        "cuDNN fused": partial(torch.cudnn_convolution_add_relu, x, *folded, *sliding),
        "cuDNN, no epilogue": partial(F.conv2d, x, weight, **layer.sliding),
    }
    with searching_cudnn():
        times = Benchmark({"ours": ours, **peers}).sustained()
    return [Measurement(str(layer), f"/ {peer}", times["ours"], times[peer]) for peer in peers]
