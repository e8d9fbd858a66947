"""Convolution geometries and chains, with float64 references for results and gradients."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from gradients import check_gradients
from helpers import assert_rounded

import epifuse as ef


class Geometry(NamedTuple):
    """The shapes and options of one convolution."""

    image: tuple  # N, C, H, W
    weight: tuple  # O, R, S
    stride: object = 1
    padding: object = 0
    dilation: object = 1
    groups: int = 1

    @property
    def options(self):
        return dict(zip(self._fields[2:], self[2:], strict=True))

    def operands(self, make, **options):
        (_, channels, *_), (cols, *size) = self.image, self.weight
        shapes = self.image, (cols, channels // self.groups, *size)
        return [channels_last(make(*shape, **options)) for shape in shapes]


GEOMETRIES = {
    "3x3": Geometry((3, 64, 13, 11), (88, 3, 3), padding=1),
    "whole steps": Geometry((2, 128, 9, 9), (64, 3, 3), padding=1),
    "part of a step": Geometry((2, 72, 9, 10), (40, 3, 3)),
    "1x1": Geometry((3, 40, 7, 9), (88, 1, 1)),
    "1x1 with a stride": Geometry((3, 64, 9, 8), (72, 1, 1), stride=2),
    "1x1 with padding": Geometry((2, 16, 5, 6), (24, 1, 1), padding=(2, 1)),
    "stride": Geometry((3, 32, 14, 15), (48, 3, 3), stride=2, padding=1),
    "stem": Geometry((2, 3, 30, 32), (64, 7, 7), stride=2, padding=3),
    "uneven": Geometry((2, 24, 17, 19), (16, 2, 5), (3, 2), (0, 4), (2, 1)),
    "dilation with a stride": Geometry((2, 16, 20, 21), (24, 3, 3), (2, 4), 5, (2, 6)),
    "same": Geometry((2, 16, 8, 9), (24, 4, 2), padding="same", dilation=(1, 3)),
    "patches": Geometry((2, 8, 17, 16), (32, 8, 8), stride=8),
    "odd channels": Geometry((2, 13, 6, 7), (11, 3, 3), padding=1),
    "one channel": Geometry((2, 1, 9, 9), (1, 3, 3), padding=1),
    "one pixel": Geometry((5, 16, 3, 3), (24, 3, 3)),
    "one row": Geometry((1, 16, 1, 300), (24, 1, 5), padding=(0, 2)),
    "one column": Geometry((2, 16, 40, 1), (24, 3, 1), padding="valid"),
    "channels as the height": Geometry((8, 8, 8, 8), (8, 3, 3), padding=1),
    "wide groups": Geometry((2, 128, 7, 8), (256, 3, 3), padding=1, groups=2),
    "small groups": Geometry((2, 128, 7, 8), (128, 3, 3), padding=1, groups=32),
    "odd groups": Geometry((2, 50, 7, 8), (240, 3, 2), stride=2, padding=1, groups=10),
    "few groups": Geometry((2, 24, 7, 8), (36, 1, 1), groups=3),
    "depthwise": Geometry((2, 160, 9, 8), (160, 3, 3), padding=1, groups=160),
    "depthwise twice": Geometry((2, 72, 9, 8), (144, 5, 5), stride=2, padding=2, groups=72),
}
PLAIN, GROUPED = GEOMETRIES["3x3"], GEOMETRIES["small groups"]


def channels_last(tensor):
    return tensor.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


def per_channel(vector):
    return vector[:, None, None]


def block_end(acc, scale, bias, residual):
    """Apply the end of a ResNet block: a per-channel scale and bias, a residual, and ReLU."""
    return (acc * per_channel(scale) + per_channel(bias) + residual).relu()


def block_arguments(target, x, weight, dtype=torch.bfloat16, **options):
    shape = F.conv2d(x.to("meta"), weight.to("meta"), **options).shape
    vectors = [target.grid(shape[1], dtype=dtype) for _ in range(2)]
    return *vectors, channels_last(target.grid(*shape, dtype=dtype))


def convolved(x, weight, epilogue=None, *args, **options):
    """Convolve in the operands' dtype, and apply the epilogue.

    The accumulator is rounded to multiples of 1/4096, because cuDNN may use an inexact algorithm
    such as Winograd's.
    """
    x, weight = (tensor.clone(memory_format=torch.contiguous_format) for tensor in (x, weight))
    acc = F.conv2d(x, weight, **options)
    acc = acc + ((acc * 4096).round() / 4096 - acc).detach()
    return acc if epilogue is None else epilogue(acc, *args)


def widened(item):
    return item.double() if torch.is_tensor(item) and item.is_floating_point() else item


def check_conv(target, x, weight, epilogue=None, *args, config=None, out=None, **options):
    expected = convolved(x.double(), weight.double(), epilogue, *map(widened, args), **options)
    target.poison_free_memory(expected)
    config = config or target.config()
    actual = ef.conv2d(x, weight, epilogue, *args, config=config, out=out, **options)
    assert_rounded(actual, expected)
    return actual


check_image_gradients = partial(check_gradients, images=True)


def check_conv_gradients(
    target, geometry, operands, epilogue, *args, wrap=lambda call: call, **options
):
    def call(x, weight, *args):
        config = target.config()
        return ef.conv2d(x, weight, epilogue, *args, config=config, **geometry.options, **options)

    def reference(x, weight, *args):
        return convolved(x, weight, epilogue, *args, **geometry.options)

    wrapped = wrap(call)
    for _ in range(2):  # the second call replays the launches that the first recorded
        check_image_gradients(wrapped, reference, *operands, *args)


def check_block_gradients(target, geometry, dtype=torch.bfloat16, layout=channels_last, **options):
    operands = geometry.operands(target.grid, dtype=dtype)
    *vectors, residual = block_arguments(target, *operands, dtype, **geometry.options)
    operands, residual = [*map(layout, operands)], layout(residual)
    check_conv_gradients(target, geometry, operands, block_end, *vectors, residual, **options)


def _hidden(acc, bias):
    """Round the biased accumulator to integers, so that the next convolution is exact too."""
    shifted = (acc + per_channel(bias)).clamp(-2.1, 2.1)
    return shifted + (shifted.round() - shifted).detach()


def conv_chain(target, first, second, **options):
    """Return a chain of two convolutions, its reference, and then their arguments."""

    def call(x, one, bias, other, residual):
        stages = (
            ef.ConvStage(one, _hidden, bias, **first.options),
            ef.ConvStage(other, torch.add, residual, **second.options),
        )
        return ef.chain(x, *stages, config=target.config(**options))

    def reference(x, one, bias, other, residual):
        hidden = convolved(x, one, _hidden, bias, **first.options)
        return convolved(hidden, other, torch.add, residual, **second.options)

    (x, one), (_, other) = first.operands(target.grid), second.operands(target.grid)
    items = x, one, target.grid(len(one)), other
    shape = reference(*(tensor.to("meta") for tensor in items), 0).shape
    return call, reference, *items, channels_last(target.grid(*shape))


def geometry_after(first, cols=72, size=1, **options):
    """Return the geometry of a convolution that takes the output channels of `first`."""
    return Geometry((1, first.weight[0], 1, 1), (cols, size, size), **options)


CONV_CHAINS = {
    "3x3, 1x1": (PLAIN, geometry_after(PLAIN)),
    "1x1, 1x1": (GEOMETRIES["1x1"], geometry_after(PLAIN)),
    "stride, 1x1": (GEOMETRIES["stride"], geometry_after(GEOMETRIES["stride"], 256)),
    "1x1, 3x3": (GEOMETRIES["1x1"], geometry_after(PLAIN, size=3, padding=1)),
    "3x3, stride": (PLAIN, geometry_after(PLAIN, size=3, stride=2)),
    "groups, groups": (GROUPED, geometry_after(GROUPED, 64, 3, groups=16)),
}
