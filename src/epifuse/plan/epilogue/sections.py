"""Groups a partition's tasks into the work of one tile. Nothing here depends on the tile's size.

A *section* is a range of tiles that run the same code, such as the Q, K or V columns of a fused
projection. Its columns come in *units* that need nothing from each other, such as an attention
head, or a gate column and its partner. An `EpilogueLoop` visits a tile's columns once. Work that
reads a reduction's result goes in a later loop.
"""

import enum
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from epifuse.ir.analysis import issue_slots, state_bytes
from epifuse.ir.graph import COPY_BLOCK, Node, QuantizedCopy, ancestors, descendants
from epifuse.plan.epilogue.partition import Partition, Reach, Task, leaves
from epifuse.plan.problem.addressing import Access
from epifuse.plan.problem.layout import round_up

# A function of the column index alone is not hoisted if it takes at most this many issue slots.
_CHEAP_SLOTS = 6
_MAX_VECTORS = 24  # if a loop would read more hoisted vectors than this, only inputs are hoisted
_COPY_SLOTS = 4  # for each element of a quantized copy: its maximum, scaling, rounding and staging


class Varies(enum.Flag):
    """How a value changes across one tile."""

    NEVER = 0
    BY_ROW = 1
    BY_COLUMN = 2
    BY_ELEMENT = 3


@dataclass(frozen=True)
class EpilogueLoop:
    """One loop over a tile's columns. `width`, `lane_cols` and `spread` are those of its tasks."""

    width: int
    lane_cols: int
    spread: bool
    tasks: tuple[Task, ...]
    nodes: tuple[int, ...]  # computed for each element
    # Read from the values that are computed once for each tile, row or column.
    hoisted: tuple[int, ...]
    carried: tuple[int, ...]  # read from an earlier loop's registers
    cost: int  # issue slots for each element

    @property
    def geometry(self) -> tuple[int, int, bool]:
        return self.width, self.lane_cols, self.spread

    @property
    def row_reductions(self) -> list[int]:
        """The nodes that reduce whole rows in this loop."""
        return [task.reduction for task in self.tasks if task.reach is Reach.ROW]


@dataclass(frozen=True)
class Section:
    """The loops that a range of tiles runs, over columns that divide into `units` equal units."""

    units: int
    loops: tuple[EpilogueLoop, ...]

    def tasks(self, *reaches: Reach) -> list[Task]:
        """Return the section's reductions that have one of `reaches`."""
        return [task for loop in self.loops for task in loop.tasks if task.reach in reaches]

    @property
    def applies_reductions(self) -> bool:
        """Whether a later loop goes over the elements again, as in a softmax or a norm."""
        return any(loop.spread and loop.lane_cols for loop in self.loops[1:])


@dataclass(frozen=True)
class Epilogue:
    """The part of an epilogue that the GEMM kernel runs."""

    partition: Partition
    accesses: tuple[Access, ...]  # one for each view, including the spills' views
    row_axis: int
    approximated: frozenset[int]  # the nodes that may use fast approximate instructions
    # A later loop carries over only what depends on the accumulator. It loads its arguments again,
    # which takes shared memory instead of registers.
    reloads: bool = False

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.partition.nodes

    @cached_property
    def variation(self) -> tuple[Varies, ...]:
        """For each node, how its value changes across one tile."""
        variation: list[Varies] = []
        for node in self.nodes:
            varies = Varies((self.row_axis in node.axes) + 2 * (node.width > 1))
            for operand in node.operands:
                varies |= variation[operand]
            variation.append(Varies.BY_ELEMENT if node.op == "acc" else varies)
        return tuple(variation)

    @cached_property
    def sections(self) -> tuple[Section, ...]:
        """The sections, each with the tasks that must share a tile."""
        groups: list[list[Task]] = []
        for task in self.partition.tasks:
            related = [
                group
                for group in groups
                if any(self._must_share_tiles(task, other) for other in group)
            ]
            groups = [group for group in groups if group not in related]
            groups.append(
                sorted(
                    [task, *(t for group in related for t in group)], key=self.partition.tasks.index
                )
            )
        return tuple(Section(self._units(group), self._loops(group)) for group in groups)

    @cached_property
    def _leaves(self) -> dict[int, list[Node]]:
        """For each task's node, the `acc` and `pick` nodes that it reads."""
        return {
            task.node: [
                self.nodes[i] for op in ("acc", "pick") for i in leaves(self.nodes, task.node, op)
            ]
            for task in self.partition.tasks
        }

    def _must_share_tiles(self, task: Task, earlier: Task) -> bool:
        """Whether `task` needs `earlier`'s result, or both step through the same columns."""
        task_leaves, earlier_leaves = self._leaves[task.node], self._leaves[earlier.node]
        return any(leaf.operands == (earlier.reduction,) for leaf in task_leaves) or any(
            one.op == other.op == "acc" and one.source == other.source and _in_step(one, other)
            for one in task_leaves
            for other in earlier_leaves
        )

    def _units(self, tasks: list[Task]) -> int:
        """Return the most independent units into which the tasks' columns divide."""
        counts = []
        for task in (task for task in tasks if task.spread):
            if task.reach is Reach.GROUPS:
                counts.append(self.nodes[task.reduction].groups)
            else:
                counts.append(task.width // COPY_BLOCK if self.copy_of(task) else task.width)
            for leaf in (leaf for leaf in self._leaves[task.node] if leaf.columns.modes):
                size, stride = leaf.columns.modes[-1]
                even = stride > 0
                if leaf.op == "pick":
                    whole = size * stride == self.nodes[leaf.operands[0]].width
                    even = (
                        even
                        and whole
                        and leaf.columns.last < size * stride
                        and leaf.columns.first >= 0
                    )
                counts.append(size if even else 1)
        return math.gcd(*counts)

    def _loops(self, tasks: list[Task]) -> tuple[EpilogueLoop, ...]:
        """Group tasks into loops by their geometry and by how many reductions they wait for."""
        levels: dict[int, int] = {}
        grouped: dict[tuple[int, int, int, bool], list[Task]] = {}
        for task in tasks:
            picks = (leaf for leaf in self._leaves[task.node] if leaf.op == "pick")
            level = levels[task.reduction] = max(
                (levels[leaf.operands[0]] + 1 for leaf in picks), default=0
            )
            grouped.setdefault((level, task.width, task.lane_cols, task.spread), []).append(task)

        picks_at = {index for index, node in enumerate(self.nodes) if node.op == "pick"}
        at_hand: dict[tuple[int, int, bool], set[int]] = {}
        from_accumulator = descendants(self.nodes, lambda node: node.op == "acc", picks_at)
        loops = []
        for key in sorted(grouped, key=lambda key: (key[0], -key[1])):
            _, width, lane_cols, spread = key
            earlier = at_hand.setdefault(key[1:], set())
            roots = [self.value_of(task) for task in grouped[key]]
            hoistable = self._hoistable(roots, lane_cols, picks_at)
            needed = ancestors(self.nodes, roots, hoistable | picks_at | earlier)
            computed = tuple(i for i in needed if i not in hoistable and i not in earlier)
            hoisted, carried = (
                tuple(i for i in needed if i in kind) for kind in (hoistable, earlier)
            )
            per_element = [index for index in computed if index in self._per_element]
            kept = from_accumulator.intersection(per_element) if self.reloads else per_element
            earlier.update(index for index in kept if self.nodes[index].op != "acc")
            cost = self._slots(per_element) + sum(map(self._reduction_slots, grouped[key]))
            cost += _COPY_SLOTS * sum(bool(self.copy_of(task)) for task in grouped[key])
            loops.append(
                EpilogueLoop(
                    width, lane_cols, spread, tuple(grouped[key]), computed, hoisted, carried, cost
                )
            )
        return tuple(loops)

    @property
    def reduces_along_rows(self) -> bool:
        return any(section.tasks(Reach.ROW, Reach.ROW_PART) for section in self.sections)

    @cached_property
    def row_state_bytes(self) -> int:
        """The size of the states of all the row reductions of one loop, at most.

        This is an upper bound, since each state is padded to the widest alignment among them.
        """
        sizes = [0]
        for loop in (loop for section in self.sections for loop in section.loops):
            nodes = [self.nodes[index] for index in loop.row_reductions]
            alignment = max((node.dtype.itemsize for node in nodes), default=1)
            sizes.append(sum(round_up(state_bytes(node), alignment) for node in nodes))
        return max(sizes)

    def makes_intermediate(self, task: Task) -> bool:
        """Whether the task's result goes to a second matmul in registers, instead of to memory."""
        return task.store is not None and self.accesses[task.store.view].is_intermediate

    def copy_of(self, task: Task) -> QuantizedCopy | None:
        """Return the quantized copy that the task stores, if it stores one."""
        return task.store and self.accesses[task.store.view].copy

    def quantized_values(self, loop: EpilogueLoop) -> list[int]:
        """Return the nodes of which the loop stores quantized copies."""
        return [*dict.fromkeys(task.node for task in loop.tasks if self.copy_of(task))]

    @cached_property
    def copies(self) -> list[QuantizedCopy]:
        return [*filter(None, map(self.copy_of, self.partition.tasks))]

    @property
    def joins_consumers(self) -> bool:
        """Whether a block's scale needs the rows of both consumers, which then run in step."""
        return any(copy.spans_rows for copy in self.copies)

    def value_of(self, task: Task) -> int:
        """Return the node that a loop computes for `task`.

        A final cast is left to the epilogue store, which converts two elements at once.
        """
        node = self.nodes[task.node]
        is_staged = task.store and not self.copy_of(task)
        return node.operands[0] if is_staged and node.op == "cast" else task.node

    def _hoistable(self, roots: list[int], lane_cols: int, picks: set[int]) -> set[int]:
        """Return the nodes behind `roots` that are computed once for each tile, row or column."""
        needed = ancestors(self.nodes, roots, picks)
        kinds = (Varies.BY_ROW, Varies.BY_COLUMN) if lane_cols else (Varies.BY_ROW,)
        vectors = {
            i for i in needed if self.variation[i] in kinds and not self._is_cheap_position(i)
        }
        read = {
            old for index in needed if index not in vectors for old in self.nodes[index].operands
        }
        if len(vectors & read) > _MAX_VECTORS:
            vectors = {index for index in vectors if self.nodes[index].op == "input"}
        return vectors | {index for index in needed if self.variation[index] is Varies.NEVER}

    def _is_cheap_position(self, index: int) -> bool:
        """Whether the node depends only on the column index, and is cheap to recompute."""
        if self.variation[index] is not Varies.BY_COLUMN:
            return False
        behind = [i for i in ancestors(self.nodes, [index]) if self.nodes[i].width > 1]
        return (
            all(self.nodes[i].op != "input" for i in behind) and self._slots(behind) <= _CHEAP_SLOTS
        )

    @cached_property
    def _per_element(self) -> set[int]:
        """The nodes that differ between adjacent elements.

        The compiler computes the others once.
        """
        per_element: set[int] = set()
        for index, node in enumerate(self.nodes):
            leaf = node.op in ("acc", "input") and self.variation[index] is Varies.BY_ELEMENT
            if node.op != "pick" and (
                leaf or not per_element.isdisjoint(node.operands) or self._mixes(node)
            ):
                per_element.add(index)
        return per_element

    def _mixes(self, node: Node) -> bool:
        """Whether the node combines a per-column value with a value that changes by row."""
        kinds = {self.variation[operand] for operand in node.operands}
        return Varies.BY_COLUMN in kinds and not kinds <= {Varies.BY_COLUMN, Varies.NEVER}

    def _slots(self, indices: Iterable[int]) -> int:
        return sum(issue_slots(self.nodes[index], index in self.approximated) for index in indices)

    def _reduction_slots(self, task: Task) -> int:
        """Return the issue slots for each element that the task's reduction adds, if it has one."""
        if task.reach is None:
            return 0
        node = self.nodes[task.reduction]
        across_lanes = 2 if task.reach is Reach.COLUMN_PART else 32 // max(node.group, 8)
        words = node.dtype.itemsize // 4
        return across_lanes + {"top": 2 * words * node.keep, "logsumexp": 10}.get(node.op, words)


def _in_step(one: Node, other: Node) -> bool:
    """Whether two `acc` nodes start near each other and advance over the same range of columns."""
    (size, stride), (other_size, other_stride) = (
        (read.columns.modes or ((1, 1),))[-1] for read in (one, other)
    )
    near = abs(one.columns.offset - other.columns.offset) < max(stride, other_stride, 1)
    return near and size * stride == other_size * other_stride
