"""Divides an epilogue over tensors in memory between standalone kernels.

A row reduction kernel (`row_reduce.py`) reduces along each row. A column reduction kernel
(`col_reduce.py`) reduces over the rows. Both can also store results. A quantizer kernel
(`quantizer.py`) comes last, and stores the quantized copies.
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
from epifuse.plan.standalone.quantizer import (
    QuantizerKernel,
    QuantizerSpec,
    quantizer_kernel,
    split_off_ragged_copies,
)
from epifuse.plan.standalone.row_reduce import (
    RowReduceDraft,
    RowReduceKernel,
    RowReduceSpec,
    Step,
    row_reduce_kernel,
)

StandaloneKernel = RowReduceKernel | ColReduceKernel | QuantizerKernel
StandaloneSpec = RowReduceSpec | ColReduceSpec | QuantizerSpec
_Draft = RowReduceDraft | ColReduceDraft


def plan_standalone_kernels(
    problem: Problem, workspaces: Workspaces, config: Config
) -> list[StandaloneKernel]:
    """Return the kernels that compute the problem's stores, in the order of their launches."""
    if not problem.nodes:
        return []
    parts = split_off_ragged_copies(problem, workspaces)
    return [kernel for part in parts for kernel in _kernels(_with_totals(part), workspaces, config)]


def _kernels(problem: Problem, workspaces: Workspaces, config: Config) -> list[StandaloneKernel]:
    placer = _Placer(problem)
    for index in _reductions_in_order(problem):
        placer.place_reduction(index)
    copies = [store for store in problem.stores if problem.views[store.view].copy]
    for store in problem.stores:
        if store in copies:
            placer.save_reductions_behind(store.node)
        else:
            placer.place_store(store)
    results: dict[int, View] = {}
    for index in sorted(placer.saved):
        node, axes = problem.nodes[index], problem.spans[index]
        results[index] = workspaces.take(
            "a reduction", node.dtype, problem.sizes, axes, node.width, kept_axes=axes
        )
    kernels: list[StandaloneKernel] = [
        row_reduce_kernel(draft, problem, results, config)
        if isinstance(draft, RowReduceDraft)
        else col_reduce_kernel(draft, problem, results, workspaces, config)
        for draft in placer.drafts
    ]
    return [*kernels, quantizer_kernel(copies, problem, results, config)] if copies else kernels


def _with_totals(problem: Problem) -> Problem:
    """Merge each reduction along rows into the same reduction over rows, if only that reads it.

    The merged node takes the row's width as its `group`.
    """
    nodes, rewriter = problem.nodes, Rewriter(problem.views)
    users = Counter(operand for node in nodes for operand in node.operands)
    users.update(store.node for store in problem.stores)
    for index, node in enumerate(nodes):
        if node.op in REDUCTIONS and node.axes and nodes[node.operands[0]].op == "pick":
            (inner,) = nodes[node.operands[0]].operands
            row = nodes[inner]
            alone = users[inner] == users[node.operands[0]] == 1
            if alone and row.op == node.op and not row.axes and row.width == node.width == 1:
                node = node._replace(operands=row.operands, group=row.group)
        rewriter.moved[index] = rewriter.copy(node)
    return rewriter.problem(
        [store._replace(node=rewriter.moved[store.node]) for store in problem.stores], problem.sizes
    )


def _reductions_in_order(problem: Problem) -> list[int]:
    """Return the reductions, each after those that it depends on.

    Of the reductions that could share a walk, the one that keeps the most axes comes first, and so
    decides the kernel's outer axes.
    """
    levels: list[int] = []
    for node in problem.nodes:
        levels.append(max((levels[i] for i in node.operands), default=0) + (node.op == "pick"))
    reductions = (index for index, node in enumerate(problem.nodes) if node.op in REDUCTIONS)
    return sorted(reductions, key=lambda index: (levels[index], -len(problem.spans[index])))


class _Placer:
    """Gives each reduction and store to the first kernel that can take it, or else to a new one."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.nodes = problem, problem.nodes
        self.drafts: list[_Draft] = []
        self.homes: dict[int, int] = {}  # maps each reduction to the index of its draft
        self.saved: set[int] = set()  # the reductions that are read from a workspace

    def _picks(self, root: int) -> list[Node]:
        return [self.nodes[index] for index in leaves(self.nodes, root, "pick")]

    def save_reductions_behind(self, root: int) -> None:
        """Let a kernel after all the drafts compute `root`."""
        self.saved.update(pick.operands[0] for pick in self._picks(root))

    def _latest_home(self, root: int) -> int:
        """Return the last draft that computes a reduction which `root` reads, or -1."""
        return max((self.homes[pick.operands[0]] for pick in self._picks(root)), default=-1)

    def _offer(self, root: int, takes: Callable[[_Draft, bool], bool]) -> int | None:
        """Return the index of the first draft that `takes` the work of computing `root`, if any.

        `takes` adds the work to the draft if it can. Its second argument says whether that draft
        itself computes a reduction that `root` reads.
        """
        latest = self._latest_home(root)
        for draft_index in range(max(latest, 0), len(self.drafts)):
            if takes(self.drafts[draft_index], draft_index == latest):
                read = (pick.operands[0] for pick in self._picks(root))
                self.saved.update(index for index in read if self.homes[index] != draft_index)
                return draft_index
        return None

    def place_reduction(self, index: int) -> None:
        node, kept = self.nodes[index], self.problem.spans[index]
        axes, width = Axes(axis or 0 for axis in node.axes), node.groups * node.group

        def in_row_kernel(draft: _Draft, _: bool) -> bool:
            if not isinstance(draft, RowReduceDraft) or draft.outer != kept:
                return False
            draft.steps.append(Step(node.width, index))
            self.saved.add(index)
            return True

        def in_col_kernel(draft: _Draft, is_home: bool) -> bool:
            if is_home or not isinstance(draft, ColReduceDraft) or not kept <= draft.outer:
                return False
            reduced_outer = draft.outer - kept
            # A single CTA reduces over the outer axes, so they must be the shorter ones.
            if reduced_outer and not (
                draft.covers(kept | axes, width)
                and place_count(self.problem, reduced_outer)
                <= place_count(self.problem, axes - reduced_outer)
            ):
                return False
            states = (
                state_bytes(self.nodes[reduction]) for reduction in (*draft.reductions, index)
            )
            if sum(states) > MAX_STATE_BYTES:
                return False
            draft.add(kept | axes, width, index)
            draft.add_to_cross_cta((reduced_outer, node.group > 1), index)
            return True

        while (
            home := self._offer(node.operands[0], in_col_kernel if axes else in_row_kernel)
        ) is None:
            self.drafts.append(ColReduceDraft(kept) if axes else RowReduceDraft(kept))
        self.homes[index] = home

    def place_store(self, store: Store) -> None:
        """Place a store: beside reductions that read the same elements, after them, or alone."""
        axes, width = Axes(self.problem.views[store.view].axes), store.columns.width

        def in_a_walk(draft: _Draft, is_home: bool) -> bool:
            if is_home or not isinstance(draft, ColReduceDraft):
                return False
            only_stores = not draft.cross_cta_reductions and all(
                walk_axes == axes for walk_axes, _ in draft.walks
            )
            if not (only_stores or (draft.cross_cta_reductions and draft.covers(axes, width))):
                return False
            draft.add(axes, width, store)
            return True

        def after_reductions(draft: _Draft, _: bool) -> bool:
            if isinstance(draft, RowReduceDraft):
                if draft.outer == axes:
                    draft.add_store(store)
                return draft.outer == axes
            # A thread holds only its own columns, of only one cross-CTA reduction's results.
            local_picks = [p for p in self._picks(store.node) if p.operands[0] in draft.reductions]
            for key, cross_cta in draft.cross_cta_reductions.items():
                if (
                    draft.outer - cross_cta.axes == axes
                    and (width == 1 or not cross_cta.across)
                    and all(pick.operands[0] in cross_cta.reductions for pick in local_picks)
                    and all(pick.columns == Columns.run(width) for pick in local_picks)
                    and all(self.nodes[pick.operands[0]].width == width for pick in local_picks)
                ):
                    draft.add_to_cross_cta(key, store)
                    return True
            return False

        def beside_reductions(draft: _Draft, is_home: bool) -> bool:
            reduces = isinstance(draft, ColReduceDraft) and bool(draft.cross_cta_reductions)
            return reduces and in_a_walk(draft, is_home)

        ways = beside_reductions, after_reductions, in_a_walk
        while all(self._offer(store.node, way) is None for way in ways):
            self.drafts.append(ColReduceDraft(Axes()))
