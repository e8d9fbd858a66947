"""Chains of convolutions, and checks of their gradients against float64."""

from functools import partial

import torch
from convolutions import (
    GEOMETRIES,
    GROUPED,
    PLAIN,
    Geometry,
    block_arguments,
    block_end,
    channels_last,
    convolved,
    per_channel,
)
from gradients import check_gradients

import epifuse as ef

check_images = partial(check_gradients, images=True)


def check(target, geometry, operands, epilogue, *args, wrap=lambda call: call, **options):
    def call(x, weight, *args):
        config = target.config()
        return ef.conv2d(x, weight, epilogue, *args, config=config, **geometry.options, **options)

    def reference(x, weight, *args):
        return convolved(x, weight, epilogue, *args, **geometry.options)

    wrapped = wrap(call)
    for _ in range(2):  # the second call repeats the first one's notes
        check_images(wrapped, reference, *operands, *args)


def check_block(target, geometry, dtype=torch.bfloat16, layout=channels_last, **options):
    operands = geometry.operands(target.grid, dtype=dtype)
    *vectors, residual = block_arguments(target, *operands, dtype, **geometry.options)
    operands, residual = [*map(layout, operands)], layout(residual)
    check(target, geometry, operands, block_end, *vectors, residual, **options)


def _hidden(acc, bias):
    """Whole numbers, so that the next product is exact too."""
    shifted = (acc + per_channel(bias)).clamp(-2.1, 2.1)
    return shifted + (shifted.round() - shifted).detach()


def chain_of(target, first, second, **options):
    """A call, its reference, and what they take."""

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
    shape = reference(*(own.to("meta") for own in items), 0).shape
    return call, reference, *items, channels_last(target.grid(*shape))


def _after(first, cols=72, size=1, **options):
    return Geometry((1, first.weight[0], 1, 1), (cols, size, size), **options)


CHAINS = {
    "3x3, 1x1": (PLAIN, _after(PLAIN)),
    "1x1, 1x1": (GEOMETRIES["1x1"], _after(PLAIN)),
    "stride, 1x1": (GEOMETRIES["stride"], _after(GEOMETRIES["stride"], 256)),
    "1x1, 3x3": (GEOMETRIES["1x1"], _after(PLAIN, size=3, padding=1)),
    "3x3, stride": (PLAIN, _after(PLAIN, size=3, stride=2)),
    "groups, groups": (GROUPED, _after(GROUPED, 64, 3, groups=16)),
}
