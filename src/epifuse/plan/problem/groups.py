"""A grouped matmul's offsets, and how standalone kernels learn which group a row is in.

Only the GEMM kernel steps through the groups. For standalone kernels, a labelling kernel first
writes each row's group to a workspace, and they look up per-group tensors with that.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from epifuse.arch import WARP_THREADS
from epifuse.ir.column_map import Columns
from epifuse.ir.passes.grouping import MAX_GROUPS, group_and_liveness, is_over_rows, over_live_rows
from epifuse.plan.problem.elements import power_of_two
from epifuse.plan.problem.layout import View
from epifuse.plan.problem.problem import Problem, Rewriter
from epifuse.plan.problem.workspace import Workspaces

LABELS_PER_CTA = 1024


class Table(NamedTuple):
    """The table of group ends that a kernel holds in shared memory."""

    capacity: int  # in groups, rounded up so that a new count seldom needs a new kernel
    offsets_dtype: torch.dtype
    along_k: bool  # the groups divide K instead of the rows
    in_whole_steps: bool = False  # they divide K at multiples of a step, as 8-bit operands must

    @classmethod
    def of(cls, problem: Problem) -> "Table | None":
        if problem.groups is None:
            return None
        offsets, along_k = problem.groups.offsets, problem.groups.along_k
        capacity = max(power_of_two(offsets.rows, MAX_GROUPS), WARP_THREADS)
        is_quantized = any(view.quant for matmul in problem.matmuls for view in matmul)
        return cls(capacity, offsets.dtype, along_k, along_k and is_quantized)

    @property
    def size_bytes(self) -> int:
        """The table's size: a zero and then each group's end, both in rows and in tiles."""
        return 8 * (self.capacity + 1)


class Labelling(NamedTuple):
    """The kernel that writes each row's group and its row in a scattered result, or -1 for none."""

    table: Table
    views: dict[str, View]


def scatter_of(views: Sequence[View]) -> View | None:
    """Return the scatter index that all the scattered results among `views` share, if any."""
    return next((view.index for view in views if view.index), None)


class RowLabels:
    """Rewrites grouped work for standalone kernels, and plans the labelling kernel if needed."""

    def __init__(self, problem: Problem, workspaces: Workspaces) -> None:
        self._whole, self._workspaces = problem, workspaces
        self.planned: list[Labelling] = []

    def _views(self) -> dict[str, View]:
        """Return the labelling kernel's views by name, planning that kernel on the first call."""
        problem, table = self._whole, Table.of(self._whole)
        assert problem.groups
        assert table

        def labels(name: str) -> View:
            shape = problem.sizes, problem.stored_axes, 1
            return self._workspaces.take(name, torch.int32, *shape, kept_axes=problem.kept_axes)

        if not self.planned:
            views = {"offsets": problem.groups.offsets, "groups": labels("the rows' groups")}
            if scatter := scatter_of(problem.views):
                views |= {
                    "scatter": scatter,
                    "places": labels("places").changed(cols=scatter.cols),
                }
            self.planned.append(Labelling(table, views))
        return self.planned[0].views

    def ungrouped(self, part: Problem) -> Problem:
        """Rewrite `part`, which is some of the problem's work, to have no batch axis of groups.

        Per-group inputs are looked up by each row's label. Rows that are in no group are masked.
        """
        if not (self._whole.groups_rows and part.stores):
            return part
        labels = self._views()
        rewriter = Rewriter(
            [v.changed(index=labels["places"]) if v.index else v for v in part.views]
        )
        group, live = group_and_liveness(rewriter, rewriter.read(labels["groups"], Columns()))
        for index, node in enumerate(part.nodes):
            node = node._replace(operands=tuple(rewriter.moved[old] for old in node.operands))
            if node.op == "input" and 0 in node.axes:
                view = _looked_up(part.views[node.source], 0)
                rewriter.moved[index] = rewriter.read(view, node.columns, [*node.operands, group])
            else:
                rewritten = over_live_rows(rewriter, node, live) if is_over_rows(node) else node
                rewriter.moved[index] = rewriter.add(rewritten)
        # Where a single row has been dropped as an axis, every result has that row.
        drops_rows = part.m == 1 and not self._whole.kept_axes
        stores = []
        for store in part.stores:
            value, has_rows = rewriter.moved[store.node], drops_rows or part.views[store.view].axes
            stores.append(store._replace(node=rewriter.masked(live, value) if has_rows else value))
        return rewriter.problem(stores, (1, part.m))


def _looked_up(view: View, axis: int) -> View:
    """Return `view` with its leading axis `axis` indexed by a computed position instead."""
    strides = tuple(0 if other == axis else stride for other, stride in enumerate(view.strides))
    lookups = (*view.lookup_strides, view.strides[axis])
    return view.changed(strides=strides, lookup_strides=lookups, index=None)


def read_gathered(rewriter: Rewriter, view: View, columns: Columns) -> int:
    """Add a read of `view`, a part of A such as its scales, through A's gather index if any.

    An index that is out of range reads a valid row instead.
    """
    if view.index is None or not view.strides[-2]:
        return rewriter.read(view.changed(index=None), columns)
    raw_row = rewriter.cast(rewriter.read(view.index.changed(cols=1), Columns()), torch.int64)
    count = rewriter.size(view.index.name, view.index.cols, len(view.strides))
    row = rewriter.apply("in_range", torch.int32, raw_row, count)
    return rewriter.read(_looked_up(view, 1), columns, [group_and_liveness(rewriter, row)[0]])
