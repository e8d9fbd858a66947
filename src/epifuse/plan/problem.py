"""A Program bound to a call's sizes and strides, over as few leading axes as possible."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from epifuse.plan.coding import coded, needs_own_rows, part_layouts
from epifuse.plan.layout import NO_MEMORY, Layout, View, dense_strides
from epifuse.program.columns import Columns, Split
from epifuse.program.graph import COLUMNS, LOOKUP, REDUCTIONS, Builder, Node, Program
from epifuse.program.values import is_axis

# TMA's coordinates are signed 32-bit, and the last cluster's tiles reach past the matrix.
MAX_EXTENT = 2**31 - 2**11

Roles = Sequence[int | None]
_Uses = dict[object, tuple[Layout, Roles]]


_OWN_ROWS = "a row's place in its matrix"


class _Operand(NamedTuple):
    slot: int
    part: str  # empty for the operand itself


class Store(NamedTuple):
    node: int
    view: int
    columns: Columns


class Product(NamedTuple):
    a: View
    b: View


class Extent(NamedTuple):
    """The sizes that a launch's time depends on."""

    batch: tuple[int, ...]
    m: int
    n: int  # of all the products
    depths: tuple[int, ...]  # each product's K

    @property
    def rows(self) -> int:
        return math.prod(self.batch) * self.m

    @property
    def elements(self) -> int:
        return self.rows * self.n


@dataclass(frozen=True)
class Problem:
    """A call's tensors sit in one list: A and B of each product, the epilogue's, then the results.

    The nodes differ from a Program's in three ways. `axes` counts `sizes` from 0. An input's
    `source` is one of `views`. And `row` stands for `size` too: it is an address in a view.
    """

    nodes: tuple[Node, ...]
    stores: tuple[Store, ...]
    views: tuple[View, ...]
    sizes: tuple[int, ...]  # of the batch axes, at least one, and then M
    products: tuple[Product, ...] = ()

    @property
    def batch(self) -> tuple[int, ...]:
        return self.sizes[:-1]

    @property
    def m(self) -> int:
        return self.sizes[-1]

    @property
    def extent(self) -> Extent:
        n, depths = sum(b.rows for _, b in self.products), tuple(a.cols for a, _ in self.products)
        return Extent(self.batch, self.m, n, depths)

    @cached_property
    def spans(self) -> tuple[frozenset[int], ...]:
        """For each node, the leading axes along which it changes."""
        every = frozenset(axis for axis, size in enumerate(self.sizes) if size > 1)
        found: list[frozenset[int]] = []
        for node in self.nodes:
            inherited = frozenset().union(*(found[operand] for operand in node.operands))
            own = every if node.op == "acc" else frozenset(axis or 0 for axis in node.axes)
            found.append(inherited - own if node.op in REDUCTIONS else inherited | own)
        return tuple(found)

    def shifted(self, slots: int, numbers: int, owner: str) -> "Problem":
        """As part of a call in which so many tensors and numbers come before its own."""

        def moved(view: View) -> View:
            if view.slot == NO_MEMORY:
                return view
            return replace(view, slot=view.slot + slots, name=f"{view.name} of {owner}")

        nodes = (
            node._replace(source=node.source + numbers) if node.op == "number" else node
            for node in self.nodes
        )
        products = tuple(Product(*map(moved, product)) for product in self.products)
        return Problem(
            tuple(nodes), self.stores, tuple(map(moved, self.views)), self.sizes, products
        )


class Rewriter(Builder):
    """Builds a Problem out of another's nodes."""

    def __init__(self, views: Sequence[View] = ()) -> None:
        super().__init__()
        self.views = list(views)
        self.moved: dict[int, int] = {}

    def view_index(self, view: View) -> int:
        if view not in self.views:
            self.views.append(view)
        return self.views.index(view)

    def placed(self, view: View, columns: Columns) -> tuple[int, Columns]:
        """Move the first column into the view, so that a kernel's text does not depend on it."""
        first = columns.first
        # The even and odd columns of one range share a view, so that one copy moves both.
        pairs = bool(columns.modes) and columns.modes[0][1] == 2
        first -= first % 2 * pairs
        cols = min(view.cols, columns.last + 1 + pairs * (1 - columns.last % 2)) - first
        return self.view_index(view.narrowed(first, cols)), columns.scaled(1, -first)

    def read(self, view: View, columns: Columns, lookups: Sequence[int] = ()) -> int:
        source, columns = self.placed(view, columns if view.strides[-1] else Columns())
        op = "row" if view.slot == NO_MEMORY else "input"
        fields = {"source": source, "axes": view.axes, "operands": tuple(lookups)}
        return self.add(Node.reading(op, view.dtype, columns, **fields))

    def copy(self, node: Node) -> int:
        return self.add(node._replace(operands=tuple(self.moved[old] for old in node.operands)))

    def problem(
        self, stores: Sequence[Store], sizes: tuple[int, ...], products: Sequence[Product] = ()
    ) -> Problem:
        nodes, moved = self.finish(store.node for store in stores)
        kept = tuple(store._replace(node=moved[store.node]) for store in stores)
        padded = (
            replace(
                v,
                strides=(*v.strides[:-1], *[0] * (len(sizes) + 1 - len(v.strides)), v.strides[-1]),
            )
            for v in self.views
        )
        return Problem(nodes, kept, tuple(padded), sizes, tuple(products))


class Bound(NamedTuple):
    """A Program, and what a plan may assume of a call to it."""

    program: Program
    layouts: Sequence[Layout]  # of every tensor of the call
    a_sources: Sequence[int]  # each product's first use of its A


def describe(
    program: Program, rows: tuple[int, ...], layouts: Sequence[Layout], a_sources: Sequence[int]
) -> Problem:
    return describe_together([Bound(program, layouts, a_sources)], rows)[0]


def describe_together(calls: Sequence[Bound], rows: tuple[int, ...]) -> list[Problem]:
    """Over the same axes, so that one kernel can run them all."""
    uses = [_uses(call, rows) for call in calls]
    leading = [{key: _leading_strides(*use, len(rows)) for key, use in own.items()} for own in uses]
    axes = _merged_axes(rows, [strides for own in leading for strides in own.values()])
    b_strides = (
        strides
        for own in leading
        for key, strides in own.items()
        if isinstance(key, _Operand) and key.slot % 2
    )
    one_row = rows[-1] == 1 and any(_OWN_ROWS in own for own in uses)
    if not axes or one_row or any(strides[axes[-1].inner] for strides in b_strides):
        axes.append(_Axis(1, 0))  # the last axis cannot serve as rows, so each matrix has one
    if len(axes) == 1:
        axes.insert(0, _Axis(1, 0))
    return [_over_axes(*own, rows, axes) for own in zip(calls, uses, leading, strict=True)]


def _uses(call: Bound, rows: tuple[int, ...]) -> _Uses:
    """What is read or written, with the role of each of its dimensions.

    A position, a count and the range of a reduction are tensors too, as far as merging axes goes.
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
    for node in program.nodes:
        if node.op == "input":
            uses[node] = layouts[first_tensor + node.source], node.axes
        elif node.op == "row" or node.op in REDUCTIONS:
            shape = tuple(rows[axis + 1] for axis in node.axes if axis)
            uses[node] = Layout(torch.int64, shape, dense_strides(shape)), node.axes
    return uses


def _over_axes(
    call: Bound,
    uses: _Uses,
    leading: dict[object, list[int]],
    rows: tuple[int, ...],
    axes: Sequence["_Axis"],
) -> Problem:
    program, layouts, a_sources = call
    first_tensor = 2 * len(program.widths)
    first_output = len(layouts) - len(program.results)

    def viewed(key: object, name: str, slot: int, columns: Columns) -> tuple[View, Columns]:
        layout, roles = uses[key]
        cols, col_stride, columns, scattered = _column_strides(name, layout, roles, columns)
        strides = (*(leading[key][axis.inner] if axis.size > 1 else 0 for axis in axes), col_stride)
        lookups = tuple(
            step for step, role in zip(layout.strides, roles, strict=True) if role == LOOKUP
        )
        shared = (layout.aligned, 0, layout.by_value, lookups, scattered)
        return View(name, slot, layout.dtype, axes[-1].size, cols, strides, *shared), columns

    made = Rewriter()
    for index, node in enumerate(program.nodes):
        made.moved[index] = _bound(made, node, rows, len(axes), first_tensor, viewed)
    stores = [
        Store(
            made.moved[node],
            *made.placed(*viewed(slot, f"result {slot - first_output}", slot, columns)),
        )
        for slot, result in enumerate(program.results, first_output)
        for node, columns in result.pieces
    ]

    def matrix(key: _Operand, name: str, slot: int) -> View:
        view, _ = viewed(key, name, slot, Columns())
        if key.slot % 2 == 0:
            return view
        depth = uses[key][0].shape[-2]
        strides = (*view.batch_strides, view.strides[-1], view.lookup_strides[0] * (depth > 1))
        view = replace(view, rows=view.cols, cols=depth, strides=strides, lookup_strides=())
        return replace(view, block_stride=uses[key][0].block_stride * (depth > 0))

    def operand(name: str, slot: int) -> View:
        parts = {
            part: matrix(_Operand(slot, part), f"the {part} of {name}", own)
            for part, (own, _) in part_layouts(layouts[slot], layouts).items()
        }
        return coded(matrix(_Operand(slot, ""), name, slot), layouts[slot], parts, slot % 2 == 1)

    products = [
        Product(
            operand(f"a[{first}]" if any(a_sources) else "a", 2 * first),
            operand(f"b[{source}]" if len(a_sources) > 1 else "b", 2 * source + 1),
        )
        for source, first in enumerate(a_sources)
    ]
    return made.problem(stores, tuple(axis.size for axis in axes), products)


def _bound(
    made: Rewriter,
    node: Node,
    rows: tuple[int, ...],
    axis_count: int,
    first_tensor: int,
    viewed: Callable[[object, str, int, Columns], tuple[View, Columns]],
) -> int:
    if node.op == "input":
        name, slot = f"the epilogue's tensor {node.source}", first_tensor + node.source
        return made.read(
            *viewed(node, name, slot, node.columns), [made.moved[i] for i in node.operands]
        )
    if node.op == "size":
        count = int(np.prod([rows[axis + 1] for axis in node.axes if axis]))
        strides = (0,) * (axis_count + 1)
        return made.read(
            View(str(node.axes), NO_MEMORY, node.dtype, 1, 1, strides, offset=count), Columns()
        )
    if node.op == "row" or node.op in REDUCTIONS:
        view, _ = viewed(node, "", NO_MEMORY, Columns())
        return (
            made.read(view, Columns())
            if node.op == "row"
            else made.copy(node._replace(axes=view.axes))
        )
    return made.copy(node)


def _leading_strides(layout: Layout, roles: Roles, rank: int) -> list[int]:
    """The stride on each leading axis, which is 0 where the tensor is broadcast."""
    strides = [0] * rank
    for role, size, stride in zip(roles, layout.shape, layout.strides, strict=True):
        if role and is_axis(role) and size != 1:
            strides[role + 1] += stride
    return strides


def _column_strides(
    name: str, layout: Layout, roles: Roles, columns: Columns
) -> tuple[int, int, Columns, bool]:
    """How many columns the tensor has, their stride, `columns` in those, and `View.scattered`."""
    dims = [
        (size, stride)
        for role, size, stride in zip(roles, layout.shape, layout.strides, strict=True)
        if role == COLUMNS and size != 1
    ]
    if all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(dims)):
        return int(np.prod([size for size, _ in dims])), dims[-1][1] if dims else 0, columns, False
    # No one stride reaches them all, so count in elements.
    elements = Columns(0, tuple(reversed(dims)))
    try:
        return elements.last + 1, 1, Columns.fit(elements.at(columns.array())), True
    except Split:
        raise ValueError(
            f"The epilogue slices {name} across dimensions whose strides, {layout.strides}, do not "
            "follow on from each other. Pass it with those dimensions last, and contiguous."
        ) from None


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
