"""A Program bound to a call's sizes and strides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from epifuse.arch import HOPPER
from epifuse.ir.column_map import Columns
from epifuse.ir.graph import REDUCTIONS, Builder, Node
from epifuse.plan.problem.layout import NO_MEMORY, View, ceil_div

# TMA's coordinates are signed 32-bit, and the last cluster's tiles reach past the matrix.
MAX_EXTENT = HOPPER.tma_coordinate_limit - HOPPER.max_cluster_ctas * HOPPER.wgmma_max_n


class Store(NamedTuple):
    node: int
    view: int
    columns: Columns


class Product(NamedTuple):
    a: View
    b: View


class Groups(NamedTuple):
    """Their number is the size of the one batch axis."""

    offsets: View  # with a row for each group, and a column for each row or step that they divide
    along_k: bool
    checked: bool = False  # a kernel asserts that the offsets and the indices are in range


class Extent(NamedTuple):
    """The sizes that a launch's time depends on."""

    batch: tuple[int, ...]
    m: int
    n: int  # of all the products
    depths: tuple[int, ...]  # each product's K
    grouped_rows: int = 0  # of all the groups. The batch and M are then what is to be expected
    overlap: float = 1  # how many of a convolution's windows hold each pixel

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
    groups: Groups | None = None

    @property
    def batch(self) -> tuple[int, ...]:
        return self.sizes[:-1]

    @property
    def m(self) -> int:
        return self.sizes[-1]

    @property
    def extent(self) -> Extent:
        n, depths = sum(b.rows for _, b in self.products), tuple(a.cols for a, _ in self.products)
        if self.groups is None:
            image = self.products[0].a.unfolding
            return Extent(
                self.batch, self.m, n, depths, overlap=image.window.overlap if image else 1
            )
        (count,), length = self.batch, self.groups.offsets.cols
        if self.groups.along_k:
            return Extent(self.batch, self.m, n, (ceil_div(length, count),))
        touched = max(round(count * (1 - (1 - 1 / count) ** length)), 1)  # by rows dealt at random
        return Extent((touched,), ceil_div(length, touched), n, depths, length)

    @property
    def groups_rows(self) -> bool:
        """Then each row is in one matrix of the batch, which only the GEMM kernel steps along."""
        return self.groups is not None and not self.groups.along_k

    @property
    def stored_axes(self) -> range:
        """Those that a copy of the product would have."""
        return range(self.groups_rows, len(self.sizes))

    @cached_property
    def spans(self) -> tuple[frozenset[int], ...]:
        """For each node, the leading axes along which it changes."""
        every = frozenset(axis for axis, size in enumerate(self.sizes) if size > 1)
        least = self.stored_axes.start  # what changes with the group changes with the row
        found: list[frozenset[int]] = []
        for node in self.nodes:
            inherited = frozenset().union(*(found[operand] for operand in node.operands))
            own = frozenset(max(i or 0, least) for i in (every if node.op == "acc" else node.axes))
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
        if view.swizzled_axis is not None:  # no offset could stand for a column of it
            return self.view_index(view), columns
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

    def size(self, name: str, count: int, rank: int) -> int:
        """As a run-time value. `rank` is the number of a view's strides."""
        view = View(name, NO_MEMORY, torch.int64, 1, 1, (0,) * rank, offset=count)
        return self.read(view, Columns())

    def copy(self, node: Node) -> int:
        return self.add(node._replace(operands=tuple(self.moved[old] for old in node.operands)))

    def problem(
        self,
        stores: Sequence[Store],
        sizes: tuple[int, ...],
        products: Sequence[Product] = (),
        groups: Groups | None = None,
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
        return Problem(nodes, kept, tuple(padded), sizes, tuple(products), groups)
