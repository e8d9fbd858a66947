"""A tensor's sizes and strides: as PyTorch has them, and as a kernel sees them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from epifuse.arch import HOPPER
from epifuse.formats.numerics.parts import QuantSpec
from epifuse.ir.graph import ConvParams

TMA_ALIGNMENT_BYTES = HOPPER.tma_alignment_bytes
NO_MEMORY = -1  # the slot of a view whose element is its own address


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) or 1 for dim in range(len(shape)))


class Packing(NamedTuple):
    """How a QTensor operand is held. Its own slot has the codes."""

    outline: QuantSpec
    parts: tuple[tuple[str, int], ...]  # the name and the slot of each other part


class Im2colParams(NamedTuple):
    """The tensor behind a convolution's operand, whose channels are its last axis."""

    window: ConvParams
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    bundle: int  # so many groups are multiplied as one
    width: int  # of the product


class Layout(NamedTuple):
    """All that a plan may assume of a tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    aligned: bool = True  # to what TMA needs
    by_value: bool = False  # a CPU scalar beside GPU operands
    block_stride: int = 0  # of a K-blocked B: elements from one 128-byte block of K to the next
    packing: Packing | None = None  # with this, the dtype and the strides are the codes'
    swizzled: bool = False  # a result whose last two strides are those of tiles of 128 x 4
    unfolding: Im2colParams | None = None  # with this, the shape and the strides are not in memory

    @classmethod
    def of(cls, tensor: torch.Tensor, by_value: bool = False) -> "Layout":
        aligned = tensor.data_ptr() % TMA_ALIGNMENT_BYTES == 0
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), aligned, by_value)

    @property
    def is_narrow(self) -> bool:
        """Of an operand."""
        return self.packing is not None or self.dtype.itemsize == 1

    @property
    def span_bytes(self) -> int:
        """From the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize


class QuantLayout(NamedTuple):
    """What a narrow operand's View stands for. Its parts have the same orientation."""

    element: str
    block: tuple[int, int] = (0, 0)  # the rows and columns that share a scale, or 0 for them all
    swizzled: bool = False
    across: bool = False  # it is packed, permuted or swizzled along its rows, and not along K
    scale: "View | None" = None
    zero: "View | None" = None
    global_scale: "View | None" = None
    perm: "View | None" = None
    positions: "View | None" = None

    @property
    def parts(self) -> dict[str, "View"]:
        return {name: own for name, own in self._asdict().items() if isinstance(own, View)}


@dataclass(frozen=True)
class View:
    """A tensor, or some of its columns, as a batch of matrices. B is held as N by K."""

    name: str  # as the user knows it
    slot: int  # its place among the call's tensors
    dtype: torch.dtype
    rows: int
    cols: int
    strides: tuple[int, ...]  # the batch axes', a row's and a column's
    base_aligned: bool = True
    offset: int = 0  # in elements
    by_value: bool = False
    lookup_strides: tuple[int, ...] = ()
    scattered: bool = False  # its columns are counted in elements, and most are other rows'
    block_stride: int = 0  # as in a Layout
    slices: tuple[int, ...] = ()  # if each element is a sum: how many terms, and their stride
    coding: QuantLayout | None = None  # with this, the dtype and the strides are the codes'
    swizzled_axis: int | None = None  # it and the columns have the strides of tiles of 128 x 4
    # It says which row in memory each of the product's is, and has a column for each there.
    index: "View | None" = None
    cleared: bool = False  # before the kernels, which do not write all of it
    unfolding: Im2colParams | None = None  # as in a Layout
    asserts: bool = False  # it has no memory, and storing True to it stops the kernel

    @property
    def aligned(self) -> bool:
        return self.base_aligned and self.offset * self.dtype.itemsize % TMA_ALIGNMENT_BYTES == 0

    @property
    def batch_strides(self) -> tuple[int, ...]:
        return self.strides[:-2]

    @property
    def axes(self) -> tuple[int, ...]:
        """The leading axes along which it is not broadcast."""
        return tuple(axis for axis, stride in enumerate(self.strides[:-1]) if stride)

    @property
    def parts(self) -> dict[str, "View"]:
        return self.coding.parts if self.coding else {}

    def mapped(self, change: Callable[["View"], "View"]) -> "View":
        """The same change to an operand and to each of its parts."""
        if self.coding is None:
            return change(self)
        parts: dict[str, Any] = {name: change(own) for name, own in self.coding.parts.items()}
        return replace(change(self), coding=self.coding._replace(**parts))

    def transposed(self) -> "View":
        strides = (*self.batch_strides, self.strides[-1], self.strides[-2])
        return replace(self, rows=self.cols, cols=self.rows, strides=strides)

    def narrowed(self, first_col: int, cols: int) -> "View":
        return replace(self, cols=cols, offset=self.offset + first_col * self.strides[-1])

    def at_outer_index(self, index: Sequence[int]) -> "View":
        """Without its first batch axes."""
        offset = sum(i * stride for i, stride in zip(index, self.strides, strict=False))
        return replace(self, strides=self.strides[len(index) :], offset=self.offset + offset)
