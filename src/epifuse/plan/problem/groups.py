"""A grouped problem as sweeps run it, which know a row's group only from a workspace."""

from collections.abc import Sequence
from dataclasses import replace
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
    """The groups' ends, as a kernel holds them in shared memory."""

    capacity: int
    offsets_dtype: torch.dtype
    along_k: bool

    @classmethod
    def of(cls, problem: Problem) -> "Table | None":
        if problem.groups is None:
            return None
        offsets, along_k, _ = problem.groups
        capacity = max(power_of_two(offsets.rows, MAX_GROUPS), WARP_THREADS)
        return cls(capacity, offsets.dtype, along_k)

    @property
    def size_bytes(self) -> int:
        """A zero and then each group's end, in rows and in tiles."""
        return 8 * (self.capacity + 1)


class Labelling(NamedTuple):
    """The kernel that writes each row's group and its place in a scattered result, or -1."""

    table: Table
    views: dict[str, View]


def scatter_of(views: Sequence[View]) -> View | None:
    """All the results that are scattered have one index."""
    return next((view.index for view in views if view.index), None)


class RowLabels:
    """Plans that kernel if a sweep needs it."""

    def __init__(self, problem: Problem, workspaces: Workspaces) -> None:
        self._whole, self._workspaces = problem, workspaces
        self.planned: list[Labelling] = []

    def _views(self) -> dict[str, View]:
        problem, table = self._whole, Table.of(self._whole)
        assert problem.groups
        assert table

        def labels(name: str) -> View:
            return self._workspaces.take(name, torch.int32, problem.sizes, problem.stored_axes, 1)

        if not self.planned:
            views = {"offsets": problem.groups.offsets, "groups": labels("the rows' groups")}
            if scatter := scatter_of(problem.views):
                views |= {
                    "scatter": scatter,
                    "places": replace(labels("places"), cols=scatter.cols),
                }
            self.planned.append(Labelling(table, views))
        return self.planned[0].views

    def ungrouped(self, part: Problem) -> Problem:
        """Some of the problem's work, with no batch axis of groups."""
        if not (self._whole.groups_rows and part.stores):
            return part
        labels = self._views()
        made = Rewriter([replace(v, index=labels["places"]) if v.index else v for v in part.views])
        group, live = group_and_liveness(made, made.read(labels["groups"], Columns()))
        for index, node in enumerate(part.nodes):
            node = node._replace(operands=tuple(made.moved[old] for old in node.operands))
            if node.op == "input" and 0 in node.axes:
                view = _looked_up(part.views[node.source], 0)
                made.moved[index] = made.read(view, node.columns, [*node.operands, group])
            else:
                own = over_live_rows(made, node, live) if is_over_rows(node) else node
                made.moved[index] = made.add(own)
        stores = []
        for store in part.stores:
            value, has_rows = made.moved[store.node], part.m == 1 or part.views[store.view].axes
            stores.append(store._replace(node=made.masked(live, value) if has_rows else value))
        return made.problem(stores, (1, part.m))


def _looked_up(view: View, axis: int) -> View:
    """With a computed position in place of that leading axis."""
    strides = tuple(0 if own == axis else stride for own, stride in enumerate(view.strides))
    lookups = (*view.lookup_strides, view.strides[axis])
    return replace(view, strides=strides, lookup_strides=lookups, index=None)


def read_gathered(made: Rewriter, view: View, columns: Columns) -> int:
    """Of a part of A, through its index if it has one. A row that is out of range reads another."""
    if view.index is None or not view.strides[-2]:
        return made.read(replace(view, index=None), columns)
    given = made.cast(made.read(replace(view.index, cols=1), Columns()), torch.int64)
    count = made.size(view.index.name, view.index.cols, len(view.strides))
    row = made.apply("in_range", torch.int32, given, count)
    return made.read(_looked_up(view, 1), columns, [group_and_liveness(made, row)[0]])
