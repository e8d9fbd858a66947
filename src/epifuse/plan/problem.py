"""A call reduced to sizes and strides over as few axes as possible."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from epifuse.program.graph import Axes, Program
from epifuse.program.values import natural_axes

# TMA's coordinates are signed 32-bit, and the last cluster's tiles reach past the matrix.
MAX_EXTENT = 2**31 - 2**11
TMA_ALIGNMENT_BYTES = 16
A_SLOT, B_SLOT, FIRST_TENSOR_SLOT = 0, 1, 2


class Layout(NamedTuple):
    """All that a plan may assume of a tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    aligned: bool = True  # to what TMA needs
    by_value: bool = False  # a CPU scalar beside GPU operands

    @classmethod
    def of(cls, tensor: torch.Tensor, by_value: bool = False) -> "Layout":
        aligned = tensor.data_ptr() % TMA_ALIGNMENT_BYTES == 0
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), aligned, by_value)

    @classmethod
    def contiguous(cls, dtype: torch.dtype, shape: tuple[int, ...]) -> "Layout":
        return cls(
            dtype, shape, tuple(math.prod(shape[dim + 1 :]) or 1 for dim in range(len(shape)))
        )

    @property
    def span_bytes(self) -> int:
        """From the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        last = sum(
            (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        )
        return (last + 1) * self.dtype.itemsize

    def strides_along(self, axes: Axes, rank: int) -> tuple[int, ...]:
        """The stride on each of the accumulator's axes, which is 0 where this is broadcast."""
        strides = [0] * rank
        for axis, size, stride in zip(axes, self.shape, self.strides, strict=True):
            if axis is not None and size != 1:
                strides[axis] = stride
        return tuple(strides)


class Varies(enum.Flag):
    """How a value changes across one tile."""

    NEVER = 0
    BY_ROW = 1
    BY_COLUMN = 2
    BY_ELEMENT = 3


@dataclass(frozen=True)
class View:
    """A tensor as a batch of matrices. A is M by K, B is N by K, and the rest are M by N."""

    name: str  # as the user knows it
    slot: int  # its place among the call's tensors
    dtype: torch.dtype
    rows: int
    cols: int
    strides: tuple[int, ...]  # the batch axes', a row's and a column's
    aligned: bool
    by_value: bool = False

    @property
    def batch_strides(self) -> tuple[int, ...]:
        return self.strides[:-2]

    @property
    def varies(self) -> Varies:
        return Varies(bool(self.strides[-2]) + 2 * bool(self.strides[-1]))

    def transposed(self) -> "View":
        strides = (*self.batch_strides, self.strides[-1], self.strides[-2])
        return replace(self, rows=self.cols, cols=self.rows, strides=strides)


@dataclass(frozen=True)
class Problem:
    """A call's tensors sit in one list: A, B, the epilogue's tensors, then the results."""

    program: Program
    batch: tuple[int, ...]  # at least one axis
    a: View
    b: View
    inputs: dict[int, View]  # by node
    outputs: tuple[View, ...]

    @property
    def m(self) -> int:
        return self.a.rows

    @property
    def n(self) -> int:
        return self.b.rows

    @property
    def k(self) -> int:
        return self.a.cols

    def without_outer_axes(self, count: int) -> "Problem":
        """The problem for one index along the first `count` batch axes."""

        def inner(view: View) -> View:
            # A slice starts on an aligned address only if the dropped strides keep it so.
            steps = (stride * view.dtype.itemsize for stride in view.strides[:count])
            aligned = view.aligned and not any(step % TMA_ALIGNMENT_BYTES for step in steps)
            return replace(view, strides=view.strides[count:], aligned=aligned)

        inputs = {node: inner(view) for node, view in self.inputs.items()}
        outputs = tuple(map(inner, self.outputs))
        return Problem(
            self.program, self.batch[count:], inner(self.a), inner(self.b), inputs, outputs
        )

    @cached_property
    def variation(self) -> tuple[Varies, ...]:
        """For each node of the Program."""
        found: list[Varies] = []
        for index, node in enumerate(self.program.nodes):
            varies = self.inputs[index].varies if node.op == "input" else Varies.NEVER
            for operand in node.operands:
                varies |= found[operand]
            found.append(Varies.BY_ELEMENT if node.op == "acc" else varies)
        return tuple(found)


def describe(
    program: Program, a: Layout, b: Layout, tensors: Sequence[Layout], outputs: Sequence[Layout]
) -> Problem:
    shape, k = outputs[0].shape, a.shape[-1]
    rank, n = len(shape), shape[-1]
    *b_batch, b_k, b_n = b.strides_along(natural_axes(b.shape), rank)
    # Each tensor gets its strides on the leading axes, and last the stride along its own rows.
    strides: dict[object, tuple[int, ...]] = {
        "a": a.strides_along(natural_axes(a.shape), rank),
        "b": (*b_batch, 0, b_k),
    }
    for index, node in program.find("input"):
        strides[index] = tensors[node.source].strides_along(node.axes, rank)
    for index, output in enumerate(outputs):
        strides["out", index] = output.strides_along(natural_axes(shape), rank)

    axes = _merged_axes(shape[:-1], list(strides.values()))
    if not axes or strides["b"][axes[-1].inner]:
        axes.append(_Axis(1, rank - 2))  # B changes along the last axis, so each matrix has one row
    if len(axes) == 1:
        axes.insert(0, _Axis(1, rank - 2))
    m = axes[-1].size

    def view(key: object, name: str, slot: int, layout: Layout, cols: int) -> View:
        leading = (strides[key][axis.inner] if axis.size > 1 else 0 for axis in axes)
        merged = (*leading, strides[key][-1])
        return View(name, slot, layout.dtype, m, cols, merged, layout.aligned, layout.by_value)

    b_view = view("b", "b", B_SLOT, b, k)
    first_output = FIRST_TENSOR_SLOT + len(tensors)
    return Problem(
        program,
        tuple(axis.size for axis in axes[:-1]),
        view("a", "a", A_SLOT, a, k),
        replace(b_view, rows=n, strides=(*b_view.batch_strides, b_n, b_k)),
        {
            index: view(
                index,
                f"the epilogue's tensor {node.source}",
                FIRST_TENSOR_SLOT + node.source,
                tensors[node.source],
                n,
            )
            for index, node in program.find("input")
        },
        tuple(
            view(("out", index), f"result {index}", first_output + index, output, n)
            for index, output in enumerate(outputs)
        ),
    )


class _Axis(NamedTuple):
    size: int
    inner: int  # the innermost of the original axes that it covers, whose stride it has


def _merged_axes(sizes: Sequence[int], strides: Sequence[Sequence[int]]) -> list[_Axis]:
    """Join neighbouring axes that every tensor steps through evenly, so a batch can become rows."""
    axes: list[_Axis] = []
    for dim, size in enumerate(sizes):
        if size == 1:
            continue
        if (
            axes
            and axes[-1].size * size <= MAX_EXTENT
            and all(own[axes[-1].inner] == own[dim] * size for own in strides)
        ):
            axes[-1] = _Axis(axes[-1].size * size, dim)
        else:
            axes.append(_Axis(size, dim))
    return axes
