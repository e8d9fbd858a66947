"""Decides which of an epilogue's work the GEMM kernel does, and which it leaves to later kernels.

In the accumulator, the four lanes that share a row hold adjacent pairs of its columns. Work stays
in the GEMM kernel if all the elements that it combines are in one lane, or if it is a reduction
across the lanes. The remaining work is called *late*.
"""

import enum
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from epifuse.ir.column_map import Columns
from epifuse.ir.graph import REDUCTIONS, Builder, Node, ancestors
from epifuse.plan.problem.problem import Store

ROW_LANES = 4
MAX_GROUP = 256  # the most columns in one group of a reduction within a tile
MAX_REPLICATED = 32  # the most columns of a result that every lane computes in full


class Reach(enum.Enum):
    """How much of a reduction the GEMM kernel completes."""

    GROUPS = enum.auto()  # groups of columns, each inside one tile
    ROW = enum.auto()  # a whole row, which one tile or cluster holds
    ROW_PART = enum.auto()  # each tile's part of a row
    COLUMN_PART = enum.auto()  # each consumer's part of a column
    TOTAL_PART = enum.auto()  # each warp's part of everything

    @property
    def partial(self) -> bool:
        """Whether a later kernel must finish the reduction."""
        return self not in (Reach.GROUPS, Reach.ROW)


class Task(NamedTuple):
    """A node that is computed for `width` columns, to be stored or reduced."""

    node: int
    width: int
    lane_cols: int  # the adjacent columns that a lane holds: 2, 1, or 0 if every lane has them all
    # The columns are divided between tiles. If not, the value follows from whole rows, and each
    # tile has all of it.
    spread: bool
    store: Store | None = None
    reduction: int = -1  # the index of the node that reduces the value, or -1 for a store
    reach: Reach | None = None


@dataclass(frozen=True)
class Partition:
    """An epilogue's work, divided between the GEMM kernel (`tasks`) and later kernels."""

    nodes: tuple[Node, ...]  # the problem's nodes, and a few more that are only spilled
    tasks: tuple[Task, ...]
    late: frozenset[int]  # the nodes that the GEMM kernel does not compute
    late_stores: tuple[Store, ...]
    spills: tuple[int, ...]  # the nodes stored for later kernels, to views after the problem's
    reasons: tuple[str, ...]  # why work was left for later, as `explain` reports it


class _Late(Exception):
    """Restarts the partitioning with `node` left to later kernels."""

    def __init__(self, node: int, reason: str) -> None:
        self.node, self.reason = node, reason


class Graph(NamedTuple):
    """A Problem's epilogue without the leading sizes, so that it can key a cache."""

    nodes: tuple[Node, ...]
    stores: tuple[Store, ...]
    widths: tuple[int, ...]  # each matmul's N
    row_axis: int
    view_count: int
    groups_rows: bool = False
    # The views that only a later kernel can store to: those that assert, and the quantized copies
    # that have partial blocks.
    late_views: frozenset[int] = frozenset()
    copies: frozenset[int] = frozenset()  # the views that are quantized copies


def partition(graph: Graph, whole_rows: bool, seeds: dict[int, str]) -> Partition:
    """Divide the epilogue's work between the GEMM kernel and later kernels.

    With `whole_rows`, one tile or cluster is assumed to hold each row that is reduced. `seeds` maps
    the nodes that must be left for later to the reasons why.
    """
    try:
        return _Partitioner(graph, whole_rows, seeds).finish()
    except _Late as late:
        return partition(graph, whole_rows, {**seeds, late.node: late.reason})


def leaves(nodes: tuple[Node, ...] | list[Node], root: int, op: str) -> list[int]:
    """Return the nodes of kind `op` ("acc" or "pick") that `root` reads, stopping at reductions."""
    picks = {index for index, node in enumerate(nodes) if node.op == "pick"}
    return [index for index in ancestors(nodes, [root], picks) if nodes[index].op == op]


def repeats(columns: Columns, lane_cols: int) -> bool:
    """Whether all the lanes of a row, taking `lane_cols` columns each, read the same column."""
    if not columns.modes:
        return True
    size, stride = columns.modes[0]
    return stride == 0 and size % (lane_cols * ROW_LANES) == 0


def _lane_cols_of(columns: Columns, width: int) -> int | None:
    """Return the `lane_cols` with which each lane has these accumulator columns in its registers.

    Returns None if the columns belong to other lanes.
    """
    if not columns.modes:
        return 2 if width == 1 else None
    (size, stride), *outer = columns.modes
    aligned = all(step % 8 == 0 and step >= 0 for _, step in outer) and (
        not outer or size * stride % 8 == 0
    )
    return {1: 2, 2: 1}.get(stride) if aligned else None


class _Partitioner:
    """One attempt at a Partition. It raises `_Late` at the first node that cannot stay."""

    def __init__(self, graph: Graph, whole_rows: bool, seeds: dict[int, str]) -> None:
        self.graph, self.whole_rows, self.seeds = graph, whole_rows, seeds
        self.builder = Builder(graph.nodes)
        self.nodes = self.builder.nodes
        self.late: set[int] = set()
        self.reductions: dict[int, Task] = {}
        self.users = Counter(operand for node in graph.nodes for operand in node.operands)
        self.users.update(store.node for store in graph.stores)

    def finish(self) -> Partition:
        for index, node in enumerate(self.graph.nodes):
            if index in self.seeds or not self.late.isdisjoint(node.operands):
                self.late.add(index)
            elif node.op in REDUCTIONS:
                self.reductions[index] = self._reduction(index)
            elif (
                node.op == "pick"
                and (reach := self.reductions[node.operands[0]].reach)
                and reach.partial
            ):
                self.late.add(index)

        early = [
            store
            for store in self.graph.stores
            if store.node not in self.late
            and store.view not in self.graph.late_views
            and self._needs_accumulator(store.node)
            and (store.view not in self.graph.copies or self._has_adjacent_columns(store))
        ]
        late_stores = tuple(store for store in self.graph.stores if store not in early)
        spills = self._spills(late_stores)
        for view, index in enumerate(spills, self.graph.view_count):
            early.append(Store(index, view, Columns.run(self.nodes[index].width)))
        stores = (
            self._task(store.node, store.columns.width)._replace(store=store) for store in early
        )
        tasks = (*self.reductions.values(), *stores)
        reasons = tuple(dict.fromkeys(self.seeds.values()))
        return Partition(
            tuple(self.nodes), tasks, frozenset(self.late), late_stores, spills, reasons
        )

    def _needs_accumulator(self, index: int) -> bool:
        return bool(leaves(self.nodes, index, "acc") or leaves(self.nodes, index, "pick"))

    def _has_adjacent_columns(self, store: Store) -> bool:
        """Whether each lane computes pairs of the stored columns, as the quantizer needs."""
        return self._task(store.node, store.columns.width).lane_cols == 2

    def _spills(self, late_stores: tuple[Store, ...]) -> tuple[int, ...]:
        """Return what later kernels cannot recompute: accumulator values and whole reductions."""
        spills, seen, pending = [], set(), [store.node for store in late_stores]
        while pending:
            if (index := pending.pop()) in seen:
                continue
            seen.add(index)
            node = self.nodes[index]
            if task := self.reductions.get(index):
                if task.reach and not task.reach.partial:
                    spills.append(self.builder.pick(index, Columns.run(node.width)))
            elif node.op == "acc" and index in self.late:
                whole = Columns.run(self.graph.widths[node.source])
                spills.append(self.builder.add(node._replace(width=whole.width, columns=whole)))
            elif index not in self.late and leaves(self.nodes, index, "acc"):
                spills.append(index)
            else:
                pending += node.operands
        return tuple(sorted(set(spills)))

    def _task(self, root: int, width: int) -> Task:
        """Return the Task that computes `width` columns of `root`, or raise `_Late`."""
        lane_cols_by_read = {
            read: _lane_cols_of(self.nodes[read].columns, width)
            for read in leaves(self.nodes, root, "acc")
        }
        lane_cols = max(filter(None, lane_cols_by_read.values()), default=0)
        for read, needed in lane_cols_by_read.items():
            if needed != lane_cols:
                raise _Late(read, "it combines columns of the matmul that different threads hold")

        picks = leaves(self.nodes, root, "pick")
        varied = [pick for pick in picks if self.nodes[pick].columns.modes]
        local = [pick for pick in picks if self._is_spread(self.nodes[pick].operands[0])]
        for pick in local:
            if pick not in varied:
                raise _Late(pick, "it gives one group's reduction to columns in other tiles")
        if not lane_cols_by_read:
            if not local and width <= MAX_REPLICATED:
                return Task(root, width, 0, spread=False)
            lane_cols = 2 if all(repeats(self.nodes[pick].columns, 2) for pick in varied) else 0
        for pick in varied:
            if pick not in local or (
                lane_cols and not repeats(self.nodes[pick].columns, lane_cols)
            ):
                raise _Late(pick, "it deals a reduction's results out among the columns")
        return Task(root, width, lane_cols, spread=True)

    def _is_spread(self, reduction: int) -> bool:
        """Whether the reduction's results are divided between tiles."""
        task = self.reductions[reduction]
        return task.spread and task.reach is Reach.GROUPS

    def _reduction(self, index: int) -> Task:
        """Return the Task for the reduction node `index`, with its reach, or raise `_Late`."""
        node = self.nodes[index]
        task = self._task(node.operands[0], node.groups * node.group)
        if node.axes:
            if self.graph.groups_rows:
                raise _Late(index, "it reduces over the rows of all the groups")
            if self.graph.row_axis not in node.axes or not leaves(self.nodes, task.node, "acc"):
                raise _Late(index, "it reduces over rows that different tiles hold")
            reach = Reach.COLUMN_PART
        elif not task.spread:
            reach = Reach.GROUPS
        elif node.groups > 1:
            if node.group > MAX_GROUP or node.group % max(task.lane_cols * ROW_LANES, 1):
                raise _Late(
                    index,
                    f"it reduces groups of {node.group} columns, and a tile holds only multiples "
                    f"of {task.lane_cols * ROW_LANES}, up to {MAX_GROUP}",
                )
            reach = Reach.GROUPS
        elif task.lane_cols and not self.graph.groups_rows and self._only_read_by_a_total(index):
            reach = Reach.TOTAL_PART
        else:
            reach = Reach.ROW if self.whole_rows else Reach.ROW_PART
        return task._replace(reduction=index, reach=reach)

    def _only_read_by_a_total(self, index: int) -> bool:
        """Whether only the same reduction over the rows reads this reduction along each row."""
        return any(
            node.op == self.nodes[index].op
            and self.graph.row_axis in node.axes
            and node.width == 1
            and self.nodes[node.operands[0]].operands == (index,)
            and self.users[node.operands[0]] == self.users[index] == 1
            for node in self.graph.nodes
        )
