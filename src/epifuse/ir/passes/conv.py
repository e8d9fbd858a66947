"""A Program whose product is a convolution, and the convolutions that give its gradients."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from epifuse.ir.graph import COLUMNS, ConvParams, Program, Result

# The axes of an image (N, C, H, W) and of a weight (O, C, R, S), as a Program numbers them.
_IMAGE_DIMS, _WEIGHT_DIMS = (-4, COLUMNS, -3, -2), (COLUMNS, -2, -4, -3)
POINTWISE = ConvParams((1, 1), (1, 1), (1, 1), (0, 0), (0, 0), 1, channels_last=True, along_k=False)


def result_pixels(window: ConvParams, image: Sequence[Any]) -> tuple[Any, ...]:
    """The images, rows and columns of the result, for an `image` of shape (N, H, W, C)."""
    each = zip(image[1:3], window.before, window.after, window.reach, window.stride, strict=True)
    return image[0], *(
        (size + low + high - reach) // step + 1 for size, low, high, reach, step in each
    )


def windowed(program: Program, window: ConvParams | None) -> Program:
    """A pointwise convolution stays the plain product that it is."""
    return program if window is None else _windowed(program, window)


@functools.lru_cache(maxsize=1024)
def _windowed(program: Program, window: ConvParams) -> Program:
    dims = _WEIGHT_DIMS if window.along_k else _IMAGE_DIMS
    results = tuple(
        own._replace(channels_last=True) if window.channels_last and _has_dims(own, dims) else own
        for own in program.results
    )
    return replace(program, results=results, window=None if window.is_pointwise else window)


def _has_dims(result: Result, dims: Sequence[int]) -> bool:
    if result.contiguous or result.swizzled or len(result.dims) != len(dims):
        return False
    pairs = zip(result.dims, dims, strict=True)
    return all(own == 1 or (COLUMNS if own >= 0 else own) == dim for own, dim in pairs)


class Lattice(NamedTuple):
    """Pixels of the input that lie a stride apart, so that the same taps reach them all."""

    pixels: tuple[slice, slice]
    taps: tuple[slice, slice]
    window: ConvParams  # that gives their gradient from the result's


class _Line(NamedTuple):
    """A Lattice along one axis."""

    pixels: slice
    taps: slice
    size: int
    dilation: int
    before: int
    after: int


def lattices(window: ConvParams, image: Sequence[Any]) -> list[Lattice]:
    """Those that some tap reaches, of an `image` of shape (N, H, W, C)."""
    counts = result_pixels(window, image)[1:]
    down, across = ([*_lines(window, axis, image[1 + axis], counts[axis])] for axis in range(2))
    found = []
    for row, column in itertools.product(down, across):
        pairs: list[Any] = [*zip(row, column, strict=True)]
        pixels, taps, size, dilation, before, after = pairs
        turned = window._replace(size=size, stride=(1, 1), dilation=dilation, flipped=True)
        found.append(Lattice(pixels, taps, turned._replace(before=before, after=after)))
    return found


def _lines(window: ConvParams, axis: int, inputs: Any, results: Any) -> Iterator[_Line]:
    stride, dilation, before = window.stride[axis], window.dilation[axis], window.before[axis]
    common = math.gcd(stride, dilation)
    for first in range(stride):
        taps = [
            n for n in range(window.size[axis]) if (first + before - n * dilation) % stride == 0
        ]
        if taps and first < inputs:
            # The first pixel meets each tap at one of these results, or beyond the edge.
            highest, lowest = (
                (first + before - n * dilation) // stride for n in (taps[0], taps[-1])
            )
            after = int((inputs - first + stride - 1) // stride - results) + highest
            places = slice(first, None, stride), slice(taps[0], None, stride // common)
            yield _Line(*places, len(taps), dilation // common, -lowest, after)
