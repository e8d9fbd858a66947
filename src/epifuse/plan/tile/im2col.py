"""A convolution as an implicit GEMM: its operands seen as matrices that are never in memory.

The image's im2col matrix has a row for each output pixel, and a column for each filter tap and
channel. Each tap's channels are padded to whole steps along K. A weight gradient reads the
transpose of that matrix.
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


def as_matrices(
    conv_params: ConvParams, rows: Sequence[int], layouts: Sequence[Layout]
) -> list[Layout]:
    """Return `layouts` with the convolution's operands replaced by their matrices.

    The strides of A's leading axes count rows of the matrix, so that the producer can compute each
    row's number.
    """
    image, other, *rest = layouts
    channels, width = image.shape[-1] // conv_params.groups, other.shape[-1]
    merged_groups = _groups_to_merge(conv_params.groups, channels, width // conv_params.groups)

    def as_matrix(tensor: Layout, shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout:
        steps = tuple(step * (n > 1) for n, step in zip(tensor.shape, tensor.strides, strict=True))
        im2col_params = Im2colParams(conv_params, tensor.shape, steps, merged_groups, width)
        return tensor._replace(shape=shape, strides=strides, im2col_params=im2col_params)

    padded = (*conv_params.size, round_up(merged_groups * channels, PANEL))
    if conv_params.along_k:
        return [
            as_matrix(image, (*rows, other.shape[0]), (*dense_strides(padded), 0)),
            other,
            *rest,
        ]
    depth = math.prod(padded)
    a = as_matrix(image, (*rows, depth), (*dense_strides(rows), 1))
    # B is held as N by K.
    filters = other._replace(shape=_swapped(other.shape), strides=_swapped(other.strides))
    return [a, as_matrix(filters, (depth, width), (1, depth)), *rest]


def _swapped(items: tuple[int, ...]) -> tuple[int, ...]:
    return *items[:2], items[3], items[2]


def _groups_to_merge(groups: int, channels: int, cols: int) -> int:
    """Return the fewest groups that together fill whole tiles, and so are multiplied as one.

    `channels` and `cols` are one group's input and output channels.
    """
    needs = (
        PANEL // math.gcd(PANEL, cols),
        _CHANNEL_GRANULE // math.gcd(_CHANNEL_GRANULE, channels),
    )
    return min(math.lcm(*needs), groups)


def in_memory(operand: View) -> View:
    """Return the tensor behind an im2col matrix, with its first two axes as the batch."""
    assert operand.im2col_params
    (*_, rows, cols), strides = operand.im2col_params.shape, operand.im2col_params.strides
    return replace(operand, rows=rows, cols=cols, strides=strides, im2col_params=None)


def merged_cols(a: View) -> int:
    """Return how many of the matmul's columns read the same input channels, or 0 if all do."""
    image = a.im2col_params
    if image is None or image.merged_groups == image.conv_params.groups:
        return 0
    return image.width // image.conv_params.groups * image.merged_groups


def merged_channels(image: Im2colParams) -> int:
    """Return the input channels of the groups that are multiplied as one."""
    return image.shape[-1] // image.conv_params.groups * image.merged_groups


def mixes_groups(a: View) -> bool:
    """Whether a step along K multiplies other groups' channels by zeros."""
    image = a.im2col_params
    if image is None or image.conv_params.groups == 1 or image.conv_params.along_k:
        return False
    return image.merged_groups > 1 or merged_channels(image) % PANEL > 0


def grouped_layout_words(a: View, b: View) -> tuple[int, ...]:
    """Return the fields of `GroupedLayout` in `sm90/conv_isolation.cuh`, for a convolution."""
    if a.im2col_params is None or b.im2col_params is None:
        return ()
    (_, height, width, channels), groups = a.im2col_params.shape, a.im2col_params.conv_params.groups
    sizes = height, width, channels // groups, a.im2col_params.width // groups
    return *a.im2col_params.strides, *b.im2col_params.strides, *sizes


def corners(conv_params: ConvParams) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the lower and upper corners of TMA's im2col bounding box.

    They say how far from the image's first and last pixels the filter's first pixel may lie.
    """
    last = zip(conv_params.after, conv_params.reach, strict=True)
    return tuple(-padding for padding in conv_params.before), tuple(
        after - reach + 1 for after, reach in last
    )


def why_conv_unsupported(conv_params: ConvParams, image: Layout) -> str | None:
    """Return why TMA's im2col mode cannot load the image, or None if it can."""
    if image.dtype.itemsize != 2:
        return "the operands are float32, and its convolutions take 16 bits"
    max_stride, corner_range = HOPPER.im2col_max_stride_pixels, HOPPER.im2col_corner_pixels
    if max(conv_params.stride) > max_stride:
        return f"the stride is {conv_params.stride}, and TMA takes at most {max_stride}"
    offsets = (offset for corner in corners(conv_params) for offset in corner)
    too_wide = max(conv_params.reach) > HOPPER.im2col_max_filter_pixels
    if too_wide or any(offset not in corner_range for offset in offsets):
        return f"the padding or the window reaches over {corner_range[-1]} pixels, which TMA cannot"
    if (pixels := math.prod(result_pixels(conv_params, image.shape))) > MAX_EXTENT:
        return f"the result has {pixels:,} pixels, and the kernel counts to {MAX_EXTENT:,}"
    return None


def is_stem(conv_params: ConvParams, image: Layout) -> bool:
    """Whether the convolution has a large filter over very few channels, like a network's stem.

    TMA would spend a step on each tap's few channels, so that even cuDNN in fp32 is faster.
    """
    return image.shape[-1] <= 4 and math.prod(conv_params.size) > 25 and not conv_params.along_k


def im2col_words(a: View) -> tuple[int, ...]:
    """Return the fields of `Im2colParams` in `kernels/sm90/im2col.cuh`, for a convolution."""
    if a.im2col_params is None:
        return ()
    conv_params, channels = a.im2col_params.conv_params, merged_channels(a.im2col_params)
    _, down, across = result_pixels(conv_params, a.im2col_params.shape)
    axes = zip(
        conv_params.stride,
        corners(conv_params)[0],
        conv_params.dilation,
        conv_params.reach,
        strict=True,
    )
    return (
        *divisor(round_up(channels, PANEL) // PANEL),
        *divisor(conv_params.size[1]),
        *divisor(across),
        *divisor(down),
        *divisor(merged_cols(a) or a.im2col_params.width),
        channels,
        *(*a.batch_strides, 0, 0)[:3],
        *(
            word
            for stride, corner, dilation, reach in axes
            for word in (
                stride,
                corner,
                *((reach - 1, -dilation) if conv_params.flipped else (0, dilation)),
            )
        ),
    )
