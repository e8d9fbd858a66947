"""Kernels that run any epilogue over tensors in memory, and which of them does what.

Teams (`teams.py`) reduce along rows. Strips (`strips.py`) reduce over rows. Both can store.
"""

from collections import Counter
from collections.abc import Callable

from epifuse.ir.analysis import state_bytes
from epifuse.ir.column_map import Columns
from epifuse.ir.graph import REDUCTIONS, Node
from epifuse.plan.config import Config
from epifuse.plan.epilogue.partition import leaves
from epifuse.plan.problem.layout import View
from epifuse.plan.problem.problem import Problem, Rewriter, Store
from epifuse.plan.problem.workspace import Workspaces
from epifuse.plan.standalone.col_reduce import (
    MAX_STATE_BYTES,
    Axes,
    ColReduceDraft,
    ColReduceKernel,
    ColReduceSpec,
    col_reduce_kernel,
    place_count,
)
from epifuse.plan.standalone.row_reduce import (
    RowReduceDraft,
    RowReduceKernel,
    RowReduceSpec,
    Step,
    row_reduce_kernel,
)

StandaloneKernel = RowReduceKernel | ColReduceKernel
StandaloneSpec = RowReduceSpec | ColReduceSpec
_Draft = RowReduceDraft | ColReduceDraft


def plan_standalone_kernels(
    problem: Problem, workspaces: Workspaces, config: Config
) -> list[StandaloneKernel]:
    problem = _with_totals(problem)
    placer = _Placer(problem)
    for index in _reductions_in_order(problem):
        placer.place_reduction(index)
    for store in problem.stores:
        placer.place_store(store)
    results: dict[int, View] = {}
    for index in sorted(placer.saved):
        node, axes = problem.nodes[index], problem.spans[index]
        results[index] = workspaces.take("a reduction", node.dtype, problem.sizes, axes, node.width)
    return [
        row_reduce_kernel(draft, problem, results, config)
        if isinstance(draft, RowReduceDraft)
        else col_reduce_kernel(draft, problem, results, workspaces, config)
        for draft in placer.drafts
    ]


def _with_totals(problem: Problem) -> Problem:
    """A reduction along rows that only feeds one over them becomes part of it, as its `group`."""
    nodes, made = problem.nodes, Rewriter(problem.views)
    users = Counter(operand for node in nodes for operand in node.operands)
    users.update(store.node for store in problem.stores)
    for index, node in enumerate(nodes):
        if node.op in REDUCTIONS and node.axes and nodes[node.operands[0]].op == "pick":
            (inner,) = nodes[node.operands[0]].operands
            row = nodes[inner]
            alone = users[inner] == users[node.operands[0]] == 1
            if alone and row.op == node.op and not row.axes and row.width == node.width == 1:
                node = node._replace(operands=row.operands, group=row.group)
        made.moved[index] = made.copy(node)
    return made.problem(
        [store._replace(node=made.moved[store.node]) for store in problem.stores], problem.sizes
    )


def _reductions_in_order(problem: Problem) -> list[int]:
    """Of those that could share a walk, the one that keeps the most axes lays it out."""
    levels: list[int] = []
    for node in problem.nodes:
        levels.append(max((levels[i] for i in node.operands), default=0) + (node.op == "pick"))
    found = (index for index, node in enumerate(problem.nodes) if node.op in REDUCTIONS)
    return sorted(found, key=lambda index: (levels[index], -len(problem.spans[index])))


class _Placer:
    """Gives each piece of work to the first sweep that can take it, if need be a new one."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.nodes = problem, problem.nodes
        self.drafts: list[_Draft] = []
        self.homes: dict[int, int] = {}  # which draft has each reduction
        self.saved: set[int] = set()  # the reductions that are read from a workspace

    def _picks(self, root: int) -> list[Node]:
        return [self.nodes[index] for index in leaves(self.nodes, root, "pick")]

    def _latest_home(self, root: int) -> int:
        return max((self.homes[pick.operands[0]] for pick in self._picks(root)), default=-1)

    def _offer(self, root: int, takes: Callable[[_Draft, bool], bool]) -> int | None:
        """`takes` learns whether the draft itself makes a reduction that `root` reads."""
        latest = self._latest_home(root)
        for number in range(max(latest, 0), len(self.drafts)):
            if takes(self.drafts[number], number == latest):
                read = (pick.operands[0] for pick in self._picks(root))
                self.saved.update(index for index in read if self.homes[index] != number)
                return number
        return None

    def place_reduction(self, index: int) -> None:
        node, kept = self.nodes[index], self.problem.spans[index]
        axes, width = Axes(axis or 0 for axis in node.axes), node.groups * node.group

        def in_team(draft: _Draft, _: bool) -> bool:
            if not isinstance(draft, RowReduceDraft) or draft.outer != kept:
                return False
            draft.steps.append(Step(node.width, index))
            self.saved.add(index)
            return True

        def in_strips(draft: _Draft, is_home: bool) -> bool:
            if is_home or not isinstance(draft, ColReduceDraft) or not kept <= draft.outer:
                return False
            joined = draft.outer - kept
            # One CTA joins the outer axes, so they must be the shorter ones.
            if joined and not (
                draft.covers(kept | axes, width)
                and place_count(self.problem, joined) <= place_count(self.problem, axes - joined)
            ):
                return False
            states = (state_bytes(self.nodes[own]) for own in (*draft.reductions, index))
            if sum(states) > MAX_STATE_BYTES:
                return False
            draft.add(kept | axes, width, index)
            draft.add_to_meeting((joined, node.group > 1), index)
            return True

        while (home := self._offer(node.operands[0], in_strips if axes else in_team)) is None:
            self.drafts.append(ColReduceDraft(kept) if axes else RowReduceDraft(kept))
        self.homes[index] = home

    def place_store(self, store: Store) -> None:
        axes, width = Axes(self.problem.views[store.view].axes), store.columns.width

        def in_a_walk(draft: _Draft, is_home: bool) -> bool:
            if is_home or not isinstance(draft, ColReduceDraft):
                return False
            maps = not draft.meetings and all(own == axes for own, _ in draft.walks)
            if not (maps or (draft.meetings and draft.covers(axes, width))):
                return False
            draft.add(axes, width, store)
            return True

        def after_reductions(draft: _Draft, _: bool) -> bool:
            if isinstance(draft, RowReduceDraft):
                if draft.outer == axes:
                    draft.add_store(store)
                return draft.outer == axes
            # A thread has only its own columns of one meeting's results.
            own = [p for p in self._picks(store.node) if p.operands[0] in draft.reductions]
            for key, meeting in draft.meetings.items():
                if (
                    draft.outer - meeting.axes == axes
                    and (width == 1 or not meeting.across)
                    and all(pick.operands[0] in meeting.reductions for pick in own)
                    and all(pick.columns == Columns.run(width) for pick in own)
                    and all(self.nodes[pick.operands[0]].width == width for pick in own)
                ):
                    draft.add_to_meeting(key, store)
                    return True
            return False

        def beside_reductions(draft: _Draft, is_home: bool) -> bool:
            reduces = isinstance(draft, ColReduceDraft) and bool(draft.meetings)
            return reduces and in_a_walk(draft, is_home)

        ways = beside_reductions, after_reductions, in_a_walk
        while all(self._offer(store.node, way) is None for way in ways):
            self.drafts.append(ColReduceDraft(Axes()))
