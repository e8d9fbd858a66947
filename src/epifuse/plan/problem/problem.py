"""The `Problem`: a Program bound to one call's sizes and strides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from epifuse.arch import HOPPER
from epifuse.ir.column_map import Columns
from epifuse.ir.graph import REDUCTIONS, Builder, Node
from epifuse.plan.problem.layout import NO_MEMORY, View, ceil_div, round_up

# TMA's coordinates are signed 32-bit, and the last cluster's tiles reach past the matrix.
MAX_EXTENT = HOPPER.tma_coordinate_limit - HOPPER.max_cluster_ctas * HOPPER.wgmma_max_n
_CACHE_LINE_BYTES = 128


class Store(NamedTuple):
    """Writes the values of `node` to `columns` of a view. Both are indices into the Problem."""

    node: int
    view: int
    columns: Columns


class MatmulOperands(NamedTuple):
    """The two operands of one matmul: A as M by K, and B as N by K."""

    a: View
    b: View

    @property
    def is_weight_only(self) -> bool:
        """Whether B is quantized and dense, and A is in 16 bits."""
        return self.a.quant is None and self.b.quant is not None and not self.b.quant.positions


class Groups(NamedTuple):
    """A grouped matmul's groups. Their number is the size of the Problem's one batch axis."""

    offsets: View  # a row for each group; `cols` is the length of the axis that the groups divide
    along_k: bool  # the groups divide K, as in a weight gradient, instead of the rows
    checked: bool = False  # a kernel asserts that the offsets and the indices are in range
    # There is a single row, and the views that have rows step along it, as if there were more. That
    # tells a value of the row, which may belong to no group, from a value that has no rows.
    keeps_lone_row: bool = False


class Extent(NamedTuple):
    """The sizes that a launch's time depends on."""

    batch: tuple[int, ...]
    m: int
    n: int  # summed over the accumulators
    depths: tuple[int, ...]  # each matmul's K. See `Problem._depths` for sums
    grouped_rows: int = 0  # summed over the groups. If nonzero, `batch` and `m` are expected values
    overlap: float = 1  # how many positions of a convolution's filter cover each input pixel
    straddles: bool = False  # both operands' rows start within L2's lines, as with K = 1000

    @property
    def rows(self) -> int:
        return math.prod(self.batch) * self.m

    @property
    def elements(self) -> int:
        return self.rows * self.n


def _straddles_cache_lines(operand: View) -> bool:
    pitch_bytes = max(operand.strides[-2:]) * operand.dtype.itemsize
    return pitch_bytes % _CACHE_LINE_BYTES > 0


@dataclass(frozen=True)
class Problem:
    """The matmuls and the epilogue of one call, over views of the call's tensors.

    The tensors' slots run in this order: A and B of each matmul, the epilogue's tensors, and then
    the results.

    The nodes differ from a Program's in three ways:
    - `axes` indexes `sizes`, counting from 0.
    - An input's `source` indexes `views`.
    - A `size` node becomes a `row` node, whose value is an address in a view that has no memory.
    """

    nodes: tuple[Node, ...]
    stores: tuple[Store, ...]
    views: tuple[View, ...]
    sizes: tuple[int, ...]  # of the batch axes, at least one, and then M
    matmuls: tuple[MatmulOperands, ...] = ()  # empty for the work of standalone kernels
    groups: Groups | None = None
    # The matmuls that share each accumulator, where several do. The `acc` nodes name the first, and
    # the others are its *addends*.
    sums: tuple[tuple[int, ...], ...] = ()

    @property
    def addends(self) -> list[int]:
        return [source for sources in self.sums for source in sources[1:]]

    @property
    def tails(self) -> frozenset[int]:
        """The 16-bit addends of mixed-input matmuls, such as LoRA's."""
        return frozenset(
            addend
            for first, *addends in self.sums
            for addend in addends
            if self.matmuls[first].is_weight_only and not self.matmuls[addend].b.quant
        )

    @property
    def batch(self) -> tuple[int, ...]:
        return self.sizes[:-1]

    @property
    def m(self) -> int:
        return self.sizes[-1]

    @cached_property
    def extent(self) -> Extent:
        addends, depths = self.addends, self._depths()
        n = sum(b.rows for source, (_, b) in enumerate(self.matmuls) if source not in addends)
        if self.groups is None:
            if image := self.matmuls[0].a.im2col_params:
                return Extent(self.batch, self.m, n, depths, overlap=image.conv_params.overlap)
            deepest = self.matmuls[depths.index(max(depths))]
            straddles = all(map(_straddles_cache_lines, deepest))
            return Extent(self.batch, self.m, n, depths, straddles=straddles)
        (count,), length = self.batch, self.groups.offsets.cols
        if self.groups.along_k:
            return Extent(self.batch, self.m, n, (ceil_div(length, count),))
        # The expected number of groups that get any row, if rows are dealt out at random.
        touched = max(round(count * (1 - (1 - 1 / count) ** length)), 1)
        return Extent((touched,), ceil_div(length, touched), n, depths, length)

    def _depths(self) -> tuple[int, ...]:
        """Return `Extent.depths`. The first matmul of a sum has the K of all, and the rest have 0.

        Each takes a whole number of steps along K. In a mixed-input sum the length of a step
        depends on the tile, so each matmul keeps its own K.
        """
        depths = [a.cols for a, _ in self.matmuls]
        for first, *addends in self.sums:
            if self.matmuls[first].is_weight_only:
                continue
            step = HOPPER.max_swizzle_bytes // self.matmuls[first].a.dtype.itemsize
            depths[first] = sum(round_up(depths[source], step) for source in (first, *addends))
            for addend in addends:
                depths[addend] = 0
        return tuple(depths)

    @property
    def groups_rows(self) -> bool:
        """Whether groups divide the rows.

        Each row then belongs to one matrix of the batch, and only the GEMM kernel steps along the
        batch axis.
        """
        return self.groups is not None and not self.groups.along_k

    @property
    def stored_axes(self) -> range:
        """The leading axes that the matmul's output would have if it were stored."""
        return range(self.groups_rows, len(self.sizes))

    @property
    def kept_axes(self) -> tuple[int, ...]:
        """The leading axes of size 1 that have strides. A plan drops every other axis of size 1."""
        return (len(self.batch),) if self.groups and self.groups.keeps_lone_row else ()

    @property
    def stepped_axes(self) -> frozenset[int]:
        """The leading axes along which a view may have a stride."""
        longer = (axis for axis, size in enumerate(self.sizes) if size > 1)
        return frozenset([*longer, *self.kept_axes])

    @cached_property
    def spans(self) -> tuple[frozenset[int], ...]:
        """For each node, the leading axes along which its value changes."""
        every = self.stepped_axes
        least = self.stored_axes.start  # a value that changes with the group changes with the row
        spans: list[frozenset[int]] = []
        for node in self.nodes:
            inherited = frozenset().union(*(spans[operand] for operand in node.operands))
            node_axes = frozenset(
                max(i or 0, least) for i in (every if node.op == "acc" else node.axes)
            )
            spans.append(inherited - node_axes if node.op in REDUCTIONS else inherited | node_axes)
        return tuple(spans)

    def shifted(self, slots: int, scalars: int, owner: str) -> "Problem":
        """Return this Problem as part of a larger call, with `owner` added to its views' names.

        In that call, `slots` tensors and `scalars` scalars come before this Problem's own.
        """

        def moved(view: View) -> View:
            if view.slot == NO_MEMORY:
                return view
            return view.changed(slot=view.slot + slots, name=f"{view.name} of {owner}")

        nodes = (
            node._replace(source=node.source + scalars) if node.op == "number" else node
            for node in self.nodes
        )
        matmuls = tuple(MatmulOperands(*map(moved, matmul)) for matmul in self.matmuls)
        return Problem(
            tuple(nodes), self.stores, tuple(map(moved, self.views)), self.sizes, matmuls
        )


class Rewriter(Builder):
    """Builds a Problem from the nodes of a Program or of another Problem."""

    def __init__(self, views: Sequence[View] = ()) -> None:
        super().__init__()
        self.views = list(views)
        self.moved: dict[int, int] = {}  # maps an old node's index to the new node's

    def view_index(self, view: View) -> int:
        """Return the index of `view`, adding the view if it is new."""
        for index, other in enumerate(self.views):
            if other.slot == view.slot and other == view:  # comparing whole views is slow
                return index
        self.views.append(view)
        return len(self.views) - 1

    def placed(self, view: View, columns: Columns) -> tuple[int, Columns]:
        """Return the index of a view that starts at the first of `columns`, and the columns in it.

        The offset moves into the view, so that a kernel's source does not depend on it.
        """
        if view.swizzled_axis is not None or view.copy:  # no single offset selects a column
            return self.view_index(view), columns
        first = columns.first
        # The even and odd columns of one range share a view, so that one copy moves both.
        pairs = bool(columns.modes) and columns.modes[0][1] == 2
        first -= first % 2 * pairs
        cols = min(view.cols, columns.last + 1 + pairs * (1 - columns.last % 2)) - first
        return self.view_index(view.narrowed(first, cols)), columns.scaled(1, -first)

    def read(self, view: View, columns: Columns, lookups: Sequence[int] = ()) -> int:
        """Add a node that reads `columns` of `view`. `lookups` are nodes that give positions."""
        source, columns = self.placed(view, columns if view.strides[-1] else Columns())
        op = "row" if view.slot == NO_MEMORY else "input"
        fields = {"source": source, "axes": view.axes, "operands": tuple(lookups)}
        return self.add(Node.reading(op, view.dtype, columns, **fields))

    def size(self, name: str, count: int, rank: int) -> int:
        """Add a node whose value is `count`, which is passed at run time.

        `rank` is the number of strides that a view has in this Problem.
        """
        view = View(name, NO_MEMORY, torch.int64, 1, 1, (0,) * rank, offset=count)
        return self.read(view, Columns())

    def copy(self, node: Node) -> int:
        """Add an old node, with its operands replaced by their new nodes."""
        operands = tuple([self.moved[old] for old in node.operands])
        return self.add(node if operands == node.operands else node._replace(operands=operands))

    def problem(
        self,
        stores: Sequence[Store],
        sizes: tuple[int, ...],
        matmuls: Sequence[MatmulOperands] = (),
        groups: Groups | None = None,
    ) -> Problem:
        """Return the Problem that computes `stores`, dropping the nodes that they do not need.

        Views with too few strides are broadcast along the missing leading axes.
        """
        nodes, moved = self.finish(store.node for store in stores)
        kept = tuple(store._replace(node=moved[store.node]) for store in stores)

        def padded(view: View) -> View:
            if (missing := len(sizes) + 1 - len(view.strides)) <= 0:
                return view
            return view.changed(strides=(*view.strides[:-1], *[0] * missing, view.strides[-1]))

        return Problem(nodes, kept, tuple(map(padded, self.views)), sizes, tuple(matmuls), groups)
