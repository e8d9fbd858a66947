"""Programs whose matmul is a convolution, and the convolutions that give the input's gradient."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from epifuse.ir.graph import COLUMNS, ConvParams, Program, Result

# The axis of a Program that each dimension follows, for an image (N, C, H, W) and for a weight (O,
# C, R, S).
_IMAGE_DIMS, _WEIGHT_DIMS = (-4, COLUMNS, -3, -2), (COLUMNS, -2, -4, -3)
POINTWISE = ConvParams((1, 1), (1, 1), (1, 1), (0, 0), (0, 0), 1, channels_last=True, along_k=False)


def result_pixels(conv_params: ConvParams, image: Sequence[Any]) -> tuple[Any, ...]:
    """Return the output's batch size, height and width, for an `image` of shape (N, H, W, C)."""
    per_axis = zip(
        image[1:3],
        conv_params.before,
        conv_params.after,
        conv_params.reach,
        conv_params.stride,
        strict=True,
    )
    return image[0], *(
        (size + low + high - reach) // step + 1 for size, low, high, reach, step in per_axis
    )


def with_conv_params(program: Program, conv_params: ConvParams | None) -> Program:
    """Return `program` as the epilogue of a convolution, or unchanged if `conv_params` is None.

    A pointwise convolution remains a plain matmul, and affects only the results' layout.
    """
    return program if conv_params is None else _with_conv_params(program, conv_params)


@functools.lru_cache(maxsize=1024)
def _with_conv_params(program: Program, conv_params: ConvParams) -> Program:
    dims = _WEIGHT_DIMS if conv_params.along_k else _IMAGE_DIMS
    results = tuple(
        result._replace(channels_last=True)
        if conv_params.channels_last and _has_dims(result, dims)
        else result
        for result in program.results
    )
    return replace(
        program, results=results, conv_params=None if conv_params.is_pointwise else conv_params
    )


def _has_dims(result: Result, dims: Sequence[int]) -> bool:
    """Whether `result` follows the axes `dims`, and has no layout of its own to keep."""
    if result.contiguous or result.swizzled or len(result.dims) != len(dims):
        return False
    pairs = zip(result.dims, dims, strict=True)
    return all(size == 1 or (COLUMNS if size >= 0 else size) == dim for size, dim in pairs)


class StridePhase(NamedTuple):
    """A set of input pixels that lie a stride apart, so that the same filter taps reach them all.

    The input gradient of a strided convolution is a separate stride-1 convolution for each phase.
    """

    pixels: tuple[slice, slice]
    taps: tuple[slice, slice]
    conv_params: ConvParams  # the convolution from the output's gradient to these pixels' gradient


class _AxisPhase(NamedTuple):
    """A StridePhase along the height alone, or the width alone."""

    pixels: slice
    taps: slice
    size: int
    dilation: int
    before: int
    after: int


def stride_phases(conv_params: ConvParams, image: Sequence[Any]) -> list[StridePhase]:
    """Return the stride phases of an `image` of shape (N, H, W, C) that some tap reaches."""
    counts = result_pixels(conv_params, image)[1:]
    down, across = (
        [*_axis_phases(conv_params, axis, image[1 + axis], counts[axis])] for axis in range(2)
    )
    phases = []
    for row, column in itertools.product(down, across):
        pairs: list[Any] = [*zip(row, column, strict=True)]
        pixels, taps, size, dilation, before, after = pairs
        dgrad = conv_params._replace(size=size, stride=(1, 1), dilation=dilation, flipped=True)
        phases.append(StridePhase(pixels, taps, dgrad._replace(before=before, after=after)))
    return phases


def _axis_phases(
    conv_params: ConvParams, axis: int, input_length: Any, output_length: Any
) -> Iterator[_AxisPhase]:
    """Yield the phases along `axis`, which is 0 for the height and 1 for the width."""
    stride, dilation, before = (
        conv_params.stride[axis],
        conv_params.dilation[axis],
        conv_params.before[axis],
    )
    common = math.gcd(stride, dilation)
    for first in range(stride):
        taps = [
            n
            for n in range(conv_params.size[axis])
            if (first + before - n * dilation) % stride == 0
        ]
        if taps and first < input_length:
            # Each tap links the phase's first pixel to an output pixel in this range, which may
            # extend beyond the output's edge.
            highest, lowest = (
                (first + before - n * dilation) // stride for n in (taps[0], taps[-1])
            )
            after = int((input_length - first + stride - 1) // stride - output_length) + highest
            slices = slice(first, None, stride), slice(taps[0], None, stride // common)
            yield _AxisPhase(*slices, len(taps), dilation // common, -lowest, after)
