"""Which views TMA can address."""

import enum
from typing import NamedTuple

import torch

from epifuse.arch import HOPPER
from epifuse.plan.problem.layout import TMA_ALIGNMENT_BYTES, View, round_up

# A tensor map also has rows and columns. The host loops over any more batch axes.
MAP_BATCH_AXES = HOPPER.tma_max_axes - 2


def load_obstacle(view: View) -> str | None:
    """Why TMA cannot read the view row by row, if it cannot."""
    size = view.dtype.itemsize
    row_stride, col_stride = view.strides[-2:]
    if view.cols == 0:
        return "it is empty"
    if view.cols > 1 and col_stride != 1:
        return f"its columns are {col_stride} elements apart, and TMA needs 1"
    if view.rows > 1 and row_stride < view.cols:
        return "its rows overlap"
    if not view.aligned:
        return f"its address is not a multiple of {TMA_ALIGNMENT_BYTES} bytes"
    for stride in view.strides[:-1]:
        if stride * size % TMA_ALIGNMENT_BYTES or stride * size >= HOPPER.tma_stride_limit_bytes:
            return (
                f"it has a stride of {stride * size:,} bytes, and TMA needs a multiple of "
                f"{TMA_ALIGNMENT_BYTES}. "
                f"Pad it to {round_up(stride, TMA_ALIGNMENT_BYTES // size):,} elements"
            )
    return None


def store_obstacle(view: View) -> str | None:
    obstacle = load_obstacle(view)
    # TMA writes whole 16-byte units, and what lies past the row's end may be someone else's.
    if obstacle is None and view.cols * view.dtype.itemsize % TMA_ALIGNMENT_BYTES:
        return f"its rows do not end on a multiple of {TMA_ALIGNMENT_BYTES} bytes"
    return obstacle


def along_memory(view: View) -> View:
    """The view or its transpose, whichever has rows that are more nearly contiguous."""
    by_columns = view.strides[-2] == 1 and view.cols > 1 and view.strides[-1] != 1
    return view.transposed() if by_columns else view


class Order(enum.Enum):
    ROW_MAJOR = enum.auto()
    COLUMN_MAJOR = enum.auto()


class Access(NamedTuple):
    """What a kernel's text depends on, of one view."""

    order: Order | None = Order.ROW_MAJOR  # None if TMA cannot address it
    batch_mask: int = 0  # the batch axes along which it is not broadcast
    by_value: bool = False
    adjacent: bool = True  # its columns have a stride of 1
    slices_at_once: int = 0  # how many of an element's terms are loaded together
    fed: bool = False  # to a second product, through registers, so that it is never in memory
    in_words: bool = False  # its elements are bytes, and its rows can be read eight at a time
    swizzled_axis: int | None = None
    index_dtype: torch.dtype | None = None  # if its rows are scattered
    asserts: bool = False  # as in a View


def plain_access(view: View) -> Access:
    """For a kernel that has no TMA."""
    return Access(
        None,
        by_value=view.by_value,
        adjacent=view.strides[-1] == 1,
        swizzled_axis=view.swizzled_axis,
        index_dtype=view.index.dtype if view.index else None,
        asserts=view.asserts,
    )


def access_of(view: View, batch: tuple[int, ...], written: bool = False) -> Access:
    """A view that is read counts as addressable, since it can be copied first."""
    lines = along_memory(view)
    order = Order.ROW_MAJOR if lines is view else Order.COLUMN_MAJOR
    # An axis of size 1 counts as not broadcast, so that a batch of one needs no kernel of its own.
    pairs = list(zip(batch, view.batch_strides, strict=True))[-MAP_BATCH_AXES:]
    mask = sum(1 << axis for axis, (size, stride) in enumerate(pairs) if stride or size == 1)
    direct = store_obstacle(lines) if written else view.scattered and load_obstacle(lines)
    steps = view.offset, *view.strides[:-1]
    aligned = view.strides[-1] == 1 and view.base_aligned and not any(step % 8 for step in steps)
    in_words = aligned and view.dtype.itemsize == 1
    return plain_access(view)._replace(
        order=None if direct else order, batch_mask=mask, in_words=in_words
    )
