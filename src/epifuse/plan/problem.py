"""A Program bound to a call's sizes and strides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from epifuse.plan.layout import NO_MEMORY, View
from epifuse.program.columns import Columns
from epifuse.program.graph import REDUCTIONS, Builder, Node

# TMA's coordinates are signed 32-bit, and the last cluster's tiles reach past the matrix.
MAX_EXTENT = 2**31 - 2**11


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
