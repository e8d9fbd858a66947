"""A tensor's sizes and strides: as PyTorch has them (`Layout`), and as a kernel does (`View`).

A call's tensors form one list, and a tensor's position in that list is its slot.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from epifuse.arch import HOPPER
from epifuse.formats.numerics.parts import QuantSpec
from epifuse.ir.graph import ConvParams, QuantizedCopy

TMA_ALIGNMENT_BYTES = HOPPER.tma_alignment_bytes
NO_MEMORY = -1  # the slot of a view with no tensor: each element's value is its own address


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the strides of a contiguous tensor of this shape, in elements."""
    return tuple(math.prod(shape[dim + 1 :]) or 1 for dim in range(len(shape)))


class Packing(NamedTuple):
    """Where a QTensor operand's parts are. The operand's own slot holds the codes."""

    quant_spec: QuantSpec
    parts: tuple[tuple[str, int], ...]  # the name and slot of each other part, such as the scales


class Im2colParams(NamedTuple):
    """The channels-last tensor behind a convolution's operand, seen as an im2col matrix."""

    conv_params: ConvParams
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    merged_groups: int  # how many of the convolution's groups are multiplied as one
    width: int  # the matmul's N


class Layout(NamedTuple):
    """Everything that a plan may assume about a tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    aligned: bool = True  # the address is aligned as TMA requires
    by_value: bool = False  # a CPU scalar beside GPU operands, passed as a kernel parameter
    block_stride: int = 0  # for a K-blocked B: elements from one 128-byte block of K to the next
    packing: Packing | None = None  # if set, `dtype` and `strides` describe the codes
    swizzled: bool = False  # a result whose last two strides are those of tiles of 128 x 4
    # If set, `shape` and `strides` describe a matrix that is not in memory.
    im2col_params: Im2colParams | None = None

    @classmethod
    def of(cls, tensor: torch.Tensor, by_value: bool = False) -> "Layout":
        aligned = tensor.data_ptr() % TMA_ALIGNMENT_BYTES == 0
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), aligned, by_value)

    @property
    def is_quantized(self) -> bool:
        """Whether this operand is a QTensor or has an 8-bit dtype."""
        return self.packing is not None or self.dtype.itemsize == 1

    @property
    def span_bytes(self) -> int:
        """The bytes from the start of the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize


class QuantLayout(NamedTuple):
    """How to read a quantized operand's View. The parts have the same orientation as that View."""

    element: str  # the name of the codes' encoding, such as "e4m3"
    block: tuple[int, int] = (0, 0)  # the rows and columns that share a scale; 0 means all
    swizzled: bool = False  # the scales are stored in tiles of 128 x 4
    # Packed, permuted or swizzled along the rows instead of along K. Once a problem is lowered, it
    # marks any codes that the main loop reads along the rows.
    across: bool = False
    scale: "View | None" = None
    zero: "View | None" = None
    global_scale: "View | None" = None
    perm: "View | None" = None  # the order in which the columns are stored
    positions: "View | None" = None  # which elements a 2:4 sparse operand keeps

    @property
    def parts(self) -> dict[str, "View"]:
        return {name: part for name, part in self._asdict().items() if isinstance(part, View)}


@dataclass(frozen=True)
class View:
    """A tensor, or some of its columns, as a batch of matrices. B is held as N by K."""

    name: str  # as the user knows the tensor, for messages
    slot: int  # the tensor's position among the call's tensors
    dtype: torch.dtype
    rows: int
    cols: int
    # In elements: one for each batch axis, then the rows' and the columns'.
    strides: tuple[int, ...]
    base_aligned: bool = True  # the tensor's address, before `offset`, is aligned as TMA requires
    offset: int = 0  # in elements
    by_value: bool = False
    lookup_strides: tuple[int, ...] = ()  # of the dimensions that a computed position indexes
    # No single stride reaches all the columns, so `cols` counts the elements that they span, most
    # of which belong to other rows.
    scattered: bool = False
    block_stride: int = 0  # as in a Layout
    # If each element is a sum of split-K slices: their count and stride.
    slices: tuple[int, ...] = ()
    quant: QuantLayout | None = None  # if set, `dtype` and `strides` describe the codes
    swizzled_axis: int | None = None  # this axis and the columns have the strides of 128 x 4 tiles
    # A gather or scatter index, which maps each of the matmul's rows to a row in memory. Its `cols`
    # is the number of rows in memory.
    index: "View | None" = None
    cleared: bool = False  # zeroed before the kernels run, because they do not write all of it
    im2col_params: Im2colParams | None = None  # as in a Layout
    asserts: bool = False  # the view has no memory, and storing True to it trips an assertion
    # For a result's fp8 codes, to which fp32 values are stored: their blocks, and the view of their
    # scales. Both views have the value's orientation, and the scales' strides step between blocks.
    copy: QuantizedCopy | None = None
    copy_scales: "View | None" = None

    @property
    def aligned(self) -> bool:
        return self.base_aligned and self.offset * self.dtype.itemsize % TMA_ALIGNMENT_BYTES == 0

    @property
    def batch_strides(self) -> tuple[int, ...]:
        return self.strides[:-2]

    @property
    def axes(self) -> tuple[int, ...]:
        """The leading axes along which the view is not broadcast."""
        return tuple(axis for axis, stride in enumerate(self.strides[:-1]) if stride)

    @property
    def parts(self) -> dict[str, "View"]:
        return self.quant.parts if self.quant else {}

    @property
    def with_scales(self) -> list["View"]:
        """All that a store to this view writes."""
        return [self, self.copy_scales] if self.copy_scales else [self]

    def changed(self, **fields: Any) -> "View":
        """Like `dataclasses.replace`, in a sixth of the time. A plan changes dozens of views."""
        view = object.__new__(View)
        view.__dict__.update(self.__dict__, **fields)
        return view

    def mapped(self, change: Callable[["View"], "View"]) -> "View":
        """Return this operand with `change` applied to it and to each of its quantization parts."""
        if self.quant is None:
            return change(self)
        parts: dict[str, Any] = {name: change(part) for name, part in self.quant.parts.items()}
        return change(self).changed(quant=self.quant._replace(**parts))

    def transposed(self) -> "View":
        strides = (*self.batch_strides, self.strides[-1], self.strides[-2])
        return self.changed(rows=self.cols, cols=self.rows, strides=strides)

    def narrowed(self, first_col: int, cols: int) -> "View":
        """Return the view of `cols` columns, starting at `first_col`."""
        return self.changed(cols=cols, offset=self.offset + first_col * self.strides[-1])

    def at_outer_index(self, index: Sequence[int]) -> "View":
        """Return the view at `index` along the first batch axes, which are dropped."""
        if not index:
            return self
        offset = sum(i * stride for i, stride in zip(index, self.strides, strict=False))
        return self.changed(strides=self.strides[len(index) :], offset=self.offset + offset)
