"""A convolution's operands as the matrices that the kernel multiplies, which are never in memory.

The image has a row for each pixel of the result, and a column for each tap and channel. Each tap's
channels are padded to whole steps along K. A weight's gradient reads the transpose.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from epifuse.arch import HOPPER
from epifuse.ir.graph import ConvParams
from epifuse.ir.passes.conv import result_pixels
from epifuse.plan.problem.layout import Im2colParams, Layout, View, dense_strides, round_up
from epifuse.plan.problem.problem import MAX_EXTENT
from epifuse.plan.tile.grid import divisor
from epifuse.plan.tile.tile_shape import PANEL

IM2COL_WORDS = 27
GROUPED_LAYOUT_WORDS = 12
_CHANNEL_GRANULE = HOPPER.tma_alignment_bytes // 2  # TMA cannot start in the middle of 16 bytes


def as_matrices(window: ConvParams, rows: Sequence[int], layouts: Sequence[Layout]) -> list[Layout]:
    """The strides of A's leading axes count its rows, so that the loader can number them."""
    image, other, *rest = layouts
    channels, width = image.shape[-1] // window.groups, other.shape[-1]
    bundle = _bundle(window.groups, channels, width // window.groups)

    def unfolded(tensor: Layout, shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout:
        steps = tuple(step * (n > 1) for n, step in zip(tensor.shape, tensor.strides, strict=True))
        unfolding = Im2colParams(window, tensor.shape, steps, bundle, width)
        return tensor._replace(shape=shape, strides=strides, unfolding=unfolding)

    padded = (*window.size, round_up(bundle * channels, PANEL))
    if window.along_k:
        return [unfolded(image, (*rows, other.shape[0]), (*dense_strides(padded), 0)), other, *rest]
    depth = math.prod(padded)
    a = unfolded(image, (*rows, depth), (*dense_strides(rows), 1))
    # B is held as N by K.
    filters = other._replace(shape=_swapped(other.shape), strides=_swapped(other.strides))
    return [a, unfolded(filters, (depth, width), (1, depth)), *rest]


def _swapped(items: tuple[int, ...]) -> tuple[int, ...]:
    return *items[:2], items[3], items[2]


def _bundle(groups: int, channels: int, cols: int) -> int:
    """The fewest groups that fill whole tiles, and so are multiplied as one."""
    needs = (
        PANEL // math.gcd(PANEL, cols),
        _CHANNEL_GRANULE // math.gcd(_CHANNEL_GRANULE, channels),
    )
    return min(math.lcm(*needs), groups)


def in_memory(operand: View) -> View:
    """The tensor behind a matrix, as a batch along its first two axes."""
    assert operand.unfolding
    (*_, rows, cols), strides = operand.unfolding.shape, operand.unfolding.strides
    return replace(operand, rows=rows, cols=cols, strides=strides, unfolding=None)


def merged_cols(a: View) -> int:
    """Of the product, that read the same channels. 0 if they all do."""
    own = a.unfolding
    if own is None or own.bundle == own.window.groups:
        return 0
    return own.width // own.window.groups * own.bundle


def merged_channels(image: Im2colParams) -> int:
    return image.shape[-1] // image.window.groups * image.bundle


def mixes_groups(a: View) -> bool:
    """Whether a step along K multiplies other groups' channels, by zeros."""
    image = a.unfolding
    if image is None or image.window.groups == 1 or image.window.along_k:
        return False
    return image.bundle > 1 or merged_channels(image) % PANEL > 0


def grouped_layout_words(a: View, b: View) -> tuple[int, ...]:
    """The fields of `GroupedLayout` in `sm90/conv_isolation.cuh`, if A is a convolution's."""
    if a.unfolding is None or b.unfolding is None:
        return ()
    (_, height, width, channels), groups = a.unfolding.shape, a.unfolding.window.groups
    sizes = height, width, channels // groups, a.unfolding.width // groups
    return *a.unfolding.strides, *b.unfolding.strides, *sizes


def corners(window: ConvParams) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """How far from the image's first and last pixels a window's own first pixel may lie."""
    last = zip(window.after, window.reach, strict=True)
    return tuple(-own for own in window.before), tuple(after - reach + 1 for after, reach in last)


def window_obstacle(window: ConvParams, image: Layout) -> str | None:
    """Why TMA cannot unfold the image, if it cannot."""
    if image.dtype.itemsize != 2:
        return "the operands are float32, and its convolutions take 16 bits"
    max_stride, corner_range = HOPPER.im2col_max_stride_pixels, HOPPER.im2col_corner_pixels
    if max(window.stride) > max_stride:
        return f"the stride is {window.stride}, and TMA takes at most {max_stride}"
    offsets = (offset for corner in corners(window) for offset in corner)
    too_wide = max(window.reach) > HOPPER.im2col_max_filter_pixels
    if too_wide or any(offset not in corner_range for offset in offsets):
        return f"the padding or the window reaches over {corner_range[-1]} pixels, which TMA cannot"
    if (pixels := math.prod(result_pixels(window, image.shape))) > MAX_EXTENT:
        return f"the result has {pixels:,} pixels, and its loader counts to {MAX_EXTENT:,}"
    return None


def is_stem(window: ConvParams, image: Layout) -> bool:
    """Whether TMA would spend so many steps on so few channels that cuDNN in fp32 is faster."""
    return image.shape[-1] <= 4 and math.prod(window.size) > 25 and not window.along_k


def im2col_words(a: View) -> tuple[int, ...]:
    """The fields of `Im2colParams` in `kernels/sm90/im2col.cuh`, if A is a convolution's."""
    if a.unfolding is None:
        return ()
    window, channels = a.unfolding.window, merged_channels(a.unfolding)
    _, down, across = result_pixels(window, a.unfolding.shape)
    axes = zip(window.stride, corners(window)[0], window.dilation, window.reach, strict=True)
    return (
        *divisor(round_up(channels, PANEL) // PANEL),
        *divisor(window.size[1]),
        *divisor(across),
        *divisor(down),
        *divisor(merged_cols(a) or a.unfolding.width),
        channels,
        *(*a.batch_strides, 0, 0)[:3],
        *(
            word
            for stride, corner, dilation, reach in axes
            for word in (
                stride,
                corner,
                *((reach - 1, -dilation) if window.flipped else (0, dilation)),
            )
        ),
    )
