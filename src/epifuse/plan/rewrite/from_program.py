"""Binds a Program to a call's layouts, giving a Problem with as few leading axes as possible."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from epifuse.formats.numerics.packing import is_padded
from epifuse.ir.column_map import Columns, Split
from epifuse.ir.graph import COLUMNS, LOOKUP, REDUCTIONS, ROWS, ConvParams, Node, Program, is_axis
from epifuse.ir.passes.grouping import needs_rows_axis, scattered_results
from epifuse.plan.problem.layout import NO_MEMORY, Layout, View, dense_strides
from epifuse.plan.problem.problem import (
    MAX_EXTENT,
    Groups,
    MatmulOperands,
    Problem,
    Rewriter,
    Store,
)
from epifuse.plan.problem.quant_layout import needs_own_rows, part_layouts, with_quant_layout
from epifuse.plan.tile.im2col import as_matrices

# For each dimension of a tensor: the leading axis that it follows, COLUMNS, LOOKUP or None.
Roles = Sequence[int | None]
_Uses = dict[object, tuple[Layout, Roles]]


# The key of a use that keeps batch axes from being merged into the rows.
_OWN_ROWS = "a row's place in its matrix"


class _Operand(NamedTuple):
    """The key of a use by a matmul's operand, or by a part of one such as its scales."""

    slot: int
    part: str  # empty for the operand itself


class BoundProgram(NamedTuple):
    """A Program, and what a plan may assume about one call of it."""

    program: Program
    layouts: Sequence[Layout]  # of every tensor of the call
    a_sources: Sequence[int]  # for each matmul, the first matmul that has the same A


def describe(
    program: Program, rows: tuple[int, ...], layouts: Sequence[Layout], a_sources: Sequence[int]
) -> Problem:
    """Return the Problem of one call. `rows` holds the sizes of the batch axes, and then M."""
    call = BoundProgram(program, layouts, a_sources)
    if program.grouping is None:
        return describe_together([call], rows)[0]
    # The groups are the one batch axis, which is never merged with the rows.
    rows = (_index_layout(call, 0)[1].shape[0], rows[-1])
    uses = _uses(call, rows)
    leading = {key: _leading_strides(*use, len(rows)) for key, use in uses.items()}
    keeps_lone_row = rows[-1] == 1 and not program.grouping.along_k and needs_rows_axis(program)
    if keeps_lone_row:
        for key, (layout, roles) in uses.items():
            if ROWS in roles and not isinstance(key, _Operand):
                leading[key][-1] = _lone_row_stride(layout, roles.index(ROWS))
    axes = [_Axis(rows[0], 0), _Axis(rows[1], 1, is_kept=keeps_lone_row)]
    return _over_axes(call, uses, leading, rows, axes)


def _lone_row_stride(layout: Layout, dim: int) -> int:
    """Return a nonzero stride for `dim`, which has size 1.

    No address depends on that stride, and PyTorch may report any. A stride of 0 or 1 would make the
    tensor look broadcast or column-major, so it gives way to the length of the row.
    """
    stride = layout.strides[dim]
    return stride if stride > 1 else max(layout.span_bytes // layout.dtype.itemsize, 1)


def _index_layout(call: BoundProgram, index: int) -> tuple[int, Layout]:
    """Return the slot and layout of a grouped call's index tensor. Index 0 is the offsets."""
    slot = 2 * len(call.program.widths) + len(call.program.tensors) + index
    return slot, call.layouts[slot]


def _index_view(call: BoundProgram, index: int, name: str, choices: int) -> View:
    """Return an index tensor as a view whose `cols` is `choices`, the size of the indexed axis."""
    slot, layout = _index_layout(call, index)
    return View(name, slot, layout.dtype, layout.shape[0], choices, (0, layout.strides[0], 0))


def describe_together(calls: Sequence[BoundProgram], rows: tuple[int, ...]) -> list[Problem]:
    """Return the calls' Problems over the same leading axes, so one kernel can run them all."""
    calls = [
        call._replace(layouts=as_matrices(conv_params, rows, call.layouts))
        if (conv_params := call.program.conv_params)
        else call
        for call in calls
    ]
    uses = [_uses(call, rows) for call in calls]
    leading = [
        {key: _leading_strides(*use, len(rows)) for key, use in call_uses.items()}
        for call_uses in uses
    ]
    axes = _merged_axes(
        rows, [strides for call_strides in leading for strides in call_strides.values()]
    )
    b_strides = (
        strides
        for call_strides in leading
        for key, strides in call_strides.items()
        if isinstance(key, _Operand) and key.slot % 2
    )
    one_row = rows[-1] == 1 and any(_OWN_ROWS in call_uses for call_uses in uses)
    if not axes or one_row or any(strides[axes[-1].inner] for strides in b_strides):
        axes.append(_Axis(1, 0))  # the last axis cannot serve as rows, so each matrix has one
    if len(axes) == 1:
        axes.insert(0, _Axis(1, 0))
    return [_over_axes(*args, rows, axes) for args in zip(calls, uses, leading, strict=True)]


def _uses(call: BoundProgram, rows: tuple[int, ...]) -> _Uses:
    """Return the layout of everything that is read or written, and the role of each dimension.

    A row index and the range of a reduction count as tensors too, because they also limit which
    axes can be merged.
    """
    program, layouts, _ = call
    first_tensor = 2 * len(program.widths)
    first_output = len(layouts) - len(program.results)
    uses: _Uses = {}
    for slot in range(first_tensor):
        last = (LOOKUP, COLUMNS) if slot % 2 else (-2, COLUMNS)
        parts = {"": (slot, layouts[slot]), **part_layouts(layouts[slot], layouts)}
        for part, (_, layout) in parts.items():
            uses[_Operand(slot, part)] = layout, (*range(-len(layout.shape), -2), *last)
        if slot % 2 == 0 and needs_own_rows(layouts[slot]):
            uses[_OWN_ROWS] = Layout(torch.int64, rows[-1:], (1,)), (-2,)
    for index, result in enumerate(program.results):
        uses[first_output + index] = (
            layouts[first_output + index],
            [min(d, COLUMNS) for d in result.dims],
        )
        if result.swizzled or result.copy:
            uses[_OWN_ROWS] = Layout(torch.int64, rows[-1:], (1,)), (-2,)
    per_group = program.grouping.per_group if program.grouping else ()
    for node in program.nodes:
        if node.op == "input":
            groups = (ROWS - 1,) if node.source in per_group else ()
            uses[node] = layouts[first_tensor + node.source], groups + node.axes
        elif node.op == "row" or node.op in REDUCTIONS:
            shape = tuple(rows[axis + 1] for axis in node.axes if axis)
            uses[node] = Layout(torch.int64, shape, dense_strides(shape)), node.axes
    return uses


def _over_axes(
    call: BoundProgram,
    uses: _Uses,
    leading: dict[object, list[int]],
    rows: tuple[int, ...],
    axes: Sequence["_Axis"],
) -> Problem:
    """Build the call's Problem over `axes`. `leading` has each use's strides before merging."""
    program, layouts, a_sources = call
    first_tensor = 2 * len(program.widths)
    first_output = len(layouts) - len(program.results)

    grouping, scattered_slots = program.grouping, scattered_results(program, rows[-1])

    def viewed(key: object, name: str, slot: int, columns: Columns) -> tuple[View, Columns]:
        layout, roles = uses[key]
        cols, col_stride, columns, scattered = _column_strides(name, layout, roles, columns)
        strides = (
            *(leading[key][axis.inner] if axis.is_stepped else 0 for axis in axes),
            col_stride,
        )
        lookups = tuple(
            step for step, role in zip(layout.strides, roles, strict=True) if role == LOOKUP
        )
        shared = (layout.aligned, 0, layout.by_value, lookups, scattered)
        return View(name, slot, layout.dtype, axes[-1].size, cols, strides, *shared), columns

    def with_own_rows(view: View, layout: Layout, dim: int, index: View) -> View:
        """Give `view` the rows in memory, which may be fewer or more than the matmul's."""
        count, stride = index.cols, layout.strides[dim] * (layout.shape[dim] > 1)
        strides = (*view.batch_strides, stride, view.strides[-1])
        return view.changed(rows=count, strides=strides, index=index)

    def target(result_index: int, columns: Columns) -> tuple[View, Columns]:
        layout = layouts[slot := first_output + result_index]
        view, columns = viewed(slot, f"result {result_index}", slot, columns)
        if grouping and result_index in scattered_slots:
            index = _index_view(call, grouping.scatter, "scatter", layout.shape[0])
            # Even a single row in memory needs a nonzero stride, because the index chooses rows.
            apart = layout._replace(shape=(2,), strides=(layout.strides[0] or 1,))
            view = with_own_rows(view, apart, 0, index).changed(cleared=True)
        if copy := program.results[result_index].copy:
            scales, _ = viewed(slot + 1, f"result {result_index + 1}", slot + 1, columns)
            view = view.changed(copy=copy, copy_scales=scales)
        if layout.swizzled:
            cleared = view.cleared or is_padded(*layout.shape[-2:])
            view = view.changed(swizzled_axis=len(axes) - 1, cleared=cleared)
        return view, columns

    rewriter = Rewriter()
    for index, node in enumerate(program.nodes):
        rewriter.moved[index] = _bound(rewriter, node, rows, len(axes), first_tensor, viewed)
    stores = [
        Store(rewriter.moved[node], *rewriter.placed(*target(result_index, columns)))
        for result_index, result in enumerate(program.results)
        if not result.holds_scales
        for node, columns in result.pieces
    ]

    def gather(slot: int) -> View | None:
        if grouping is None or slot % 2 or not grouping.gathers[slot // 2]:
            return None
        return _index_view(call, grouping.gathers[slot // 2], "gather", layouts[slot].shape[-2])

    def matrix(key: _Operand, name: str, slot: int) -> View:
        view, _ = viewed(key, name, slot, Columns())
        if key.slot % 2 == 0:
            index = gather(key.slot)
            return with_own_rows(view, uses[key][0], -2, index) if index else view
        depth = uses[key][0].shape[-2]
        strides = (*view.batch_strides, view.strides[-1], view.lookup_strides[0] * (depth > 1))
        view = view.changed(rows=view.cols, cols=depth, strides=strides, lookup_strides=())
        return view.changed(block_stride=uses[key][0].block_stride * (depth > 0))

    def operand(name: str, slot: int) -> View:
        parts = {
            part: matrix(_Operand(slot, part), f"the {part} of {name}", part_slot)
            for part, (part_slot, _) in part_layouts(layouts[slot], layouts).items()
        }
        whole = matrix(_Operand(slot, ""), name, slot).changed(
            im2col_params=layouts[slot].im2col_params
        )
        return with_quant_layout(whole, layouts[slot], parts, is_b=slot % 2 == 1)

    a_name, b_name = _operand_names(program.conv_params)
    matmuls = [
        MatmulOperands(
            operand(f"a[{first}]" if any(a_sources) else a_name, 2 * first),
            operand(f"b[{source}]" if len(a_sources) > 1 else b_name, 2 * source + 1),
        )
        for source, first in enumerate(a_sources)
    ]
    groups = None
    if grouping:
        length = matmuls[0].a.cols if grouping.along_k else rows[-1]
        offsets = _index_view(call, 0, "offsets", length)
        groups = Groups(offsets, grouping.along_k, keeps_lone_row=axes[-1].is_kept)
    return rewriter.problem(stores, tuple(axis.size for axis in axes), matmuls, groups)


def _operand_names(conv_params: ConvParams | None) -> tuple[str, str]:
    """Return the names by which messages refer to A and B."""
    return ("x", "grad_output" if conv_params.along_k else "weight") if conv_params else ("a", "b")


def _bound(
    rewriter: Rewriter,
    node: Node,
    rows: tuple[int, ...],
    axis_count: int,
    first_tensor: int,
    viewed: Callable[[object, str, int, Columns], tuple[View, Columns]],
) -> int:
    """Add the Problem's version of a Program's node, and return its index."""
    if node.op == "input":
        name, slot = f"the epilogue's tensor {node.source}", first_tensor + node.source
        return rewriter.read(
            *viewed(node, name, slot, node.columns), [rewriter.moved[i] for i in node.operands]
        )
    if node.op == "size":
        count = math.prod(rows[axis + 1] for axis in node.axes if axis)
        return rewriter.size(str(node.axes), count, axis_count + 1)
    if node.op == "row" or node.op in REDUCTIONS:
        view, _ = viewed(node, "", NO_MEMORY, Columns())
        return (
            rewriter.read(view, Columns())
            if node.op == "row"
            else rewriter.copy(node._replace(axes=view.axes))
        )
    return rewriter.copy(node)


def _leading_strides(layout: Layout, roles: Roles, rank: int) -> list[int]:
    """Return the tensor's stride along each leading axis, which is 0 where it is broadcast."""
    strides = [0] * rank
    for role, size, stride in zip(roles, layout.shape, layout.strides, strict=True):
        if role and is_axis(role) and size != 1:
            strides[role + 1] += stride
    return strides


def _column_strides(
    name: str, layout: Layout, roles: Roles, columns: Columns
) -> tuple[int, int, Columns, bool]:
    """Return the column count and stride, `columns` in those terms, and `View.scattered`."""
    dims = [
        (size, stride)
        for role, size, stride in zip(roles, layout.shape, layout.strides, strict=True)
        if role == COLUMNS and size != 1
    ]
    if all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(dims)):
        return math.prod(size for size, _ in dims), dims[-1][1] if dims else 0, columns, False
    # No single stride reaches all the columns, so count them in elements.
    elements = Columns(0, tuple(reversed(dims)))
    try:
        return elements.last + 1, 1, Columns.fit(elements.at(columns.array())), True
    except Split:
        raise ValueError(
            f"The epilogue slices {name} across dimensions whose strides, {layout.strides}, do not "
            "follow on from each other. Pass it with those dimensions last, and contiguous."
        ) from None


class _Axis(NamedTuple):
    """A leading axis of the Problem, which covers one or more adjacent axes of the call."""

    size: int
    inner: int  # the innermost of those axes, whose stride the merged axis has
    is_kept: bool = False  # the axis has strides although its size is 1

    @property
    def is_stepped(self) -> bool:
        return self.size > 1 or self.is_kept


def _merged_axes(sizes: Sequence[int], strides: Sequence[Sequence[int]]) -> list[_Axis]:
    """Merge adjacent axes that every tensor steps through evenly, so a batch can become rows."""
    axes: list[_Axis] = []
    for dim, size in enumerate(sizes):
        if size == 1:
            continue
        if (
            axes
            and axes[-1].size * size <= MAX_EXTENT
            and all(
                tensor_strides[axes[-1].inner] == tensor_strides[dim] * size
                for tensor_strides in strides
            )
        ):
            axes[-1] = _Axis(axes[-1].size * size, dim)
        else:
            axes.append(_Axis(size, dim))
    return axes
