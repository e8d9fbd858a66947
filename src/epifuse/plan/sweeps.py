"""Kernels that run any epilogue over tensors in memory.

A sweep gives each job, which is one index along its outer axes, to a team of threads. The team runs
the steps in order. Every reduction goes to a workspace, where later steps and sweeps read it.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from epifuse.plan.addressing import Access
from epifuse.plan.config import Config
from epifuse.plan.layout import View, ceil_div
from epifuse.plan.partition import leaves
from epifuse.plan.problem import Problem, Store
from epifuse.plan.workspace import Workspaces
from epifuse.program.analysis import approximated_nodes, state_bytes
from epifuse.program.columns import Columns
from epifuse.program.graph import REDUCTIONS, Node

BATCH = 4  # the elements that a thread loads before it uses any
WARP_THREADS = 32
_LOADS_IN_FLIGHT = 36  # of a thread that sums the slices of a split product
_FEW_SLICES = 8
_CTA_THREADS = 256
_MAX_THREADS = 1024
_COLS_PER_THREAD = 32  # in a team of several warps, which must pay for its barriers


class Step(NamedTuple):
    """One reduction, or some stores of one width."""

    width: int
    reduction: int = -1
    stores: tuple[Store, ...] = ()
    lanes: int = 1  # the threads that share each of a reduction's results


@dataclass(frozen=True)
class SweepSpec:
    nodes: tuple[Node, ...]
    steps: tuple[Step, ...]
    axis_count: int
    outer: tuple[int, ...]  # the axes along which the jobs lie
    team: int  # threads
    slab_cols: int  # how many columns a job has, or 0 for all
    accesses: tuple[Access, ...]
    approximated: frozenset[int]
    batch_invariant: bool

    @property
    def threads(self) -> int:
        return max(self.team, _CTA_THREADS)

    @property
    def shared_bytes(self) -> int:
        states = [state_bytes(self.nodes[step.reduction]) for step in self.steps if not step.stores]
        return self.threads * max(states, default=0) * (self.team > WARP_THREADS)


class Sweep(NamedTuple):
    spec: SweepSpec
    problem: Problem
    reductions: dict[int, View]

    @property
    def slabs(self) -> int:
        widest = max(step.width for step in self.spec.steps)
        return ceil_div(widest, self.spec.slab_cols or widest)

    @property
    def jobs(self) -> int:
        return math.prod(self.problem.sizes[axis] for axis in self.spec.outer) * self.slabs

    @property
    def ctas(self) -> int:
        return ceil_div(self.jobs * self.spec.team, self.spec.threads)


@dataclass
class _Draft:
    outer: frozenset[int]
    whole_rows: bool
    steps: list[Step] = field(default_factory=list)


def plan_sweeps(problem: Problem, workspaces: Workspaces, config: Config) -> list[Sweep]:
    nodes = problem.nodes
    drafts: list[_Draft] = []
    homes: dict[int, int] = {}  # which draft has each reduction
    results: dict[int, View] = {}

    def place(root: int, width: int, outer: frozenset[int], whole_rows: bool | None) -> int:
        """The first sweep that can follow what this reads, if need be a new one."""
        earliest = 0
        for pick in (nodes[index] for index in leaves(nodes, root, "pick")):
            home = homes[pick.operands[0]]
            own_columns = (
                pick.columns == Columns.run(width) and nodes[pick.operands[0]].width == width
            )
            earliest = max(earliest, home + (not drafts[home].whole_rows and not own_columns))
        for index, draft in enumerate(drafts):
            if (
                index >= earliest
                and draft.outer == outer
                and whole_rows in (None, draft.whole_rows)
            ):
                return index
        drafts.append(_Draft(outer, bool(whole_rows)))
        return len(drafts) - 1

    for index, node in enumerate(nodes):
        if node.op in REDUCTIONS:
            outer = problem.spans[index]
            homes[index] = place(node.operands[0], node.groups * node.group, outer, not node.axes)
            drafts[homes[index]].steps.append(Step(node.width, index))
            results[index] = workspaces.take(
                "a reduction", node.dtype, problem.sizes, outer, node.width
            )
    for store in problem.stores:
        width = store.columns.width
        steps = drafts[
            place(store.node, width, frozenset(problem.views[store.view].axes), None)
        ].steps
        same = [step for step in steps if step.stores and step.width == width]
        steps[:] = [step for step in steps if step not in same]
        steps.append(Step(width, stores=(*(s for step in same for s in step.stores), store)))
    return [_finished(draft, problem, results, config) for draft in drafts]


def _power_of_two(at_least: float, limit: int) -> int:
    return min(1 << max(math.ceil(at_least) - 1, 0).bit_length(), limit)


def _row_team(width: int, most_threads: int) -> int:
    return max(
        _power_of_two(width / (2 * BATCH), WARP_THREADS),
        _power_of_two(width / _COLS_PER_THREAD, most_threads),
    )


def _slices_at_once(view: View) -> int:
    """Only two sizes, so that a new count seldom needs a new kernel."""
    if not view.slices:
        return 0
    return _FEW_SLICES if view.slices[0] <= _FEW_SLICES else _LOADS_IN_FLIGHT


def _finished(draft: _Draft, problem: Problem, results: dict[int, View], config: Config) -> Sweep:
    nodes = problem.nodes
    reductions = [nodes[step.reduction] for step in draft.steps if not step.stores]
    widest = max(
        [step.width for step in draft.steps] + [node.groups * node.group for node in reductions]
    )
    at_once = max(map(_slices_at_once, problem.views))
    if draft.whole_rows:
        small_states = max(map(state_bytes, reductions)) <= 8
        most = _MAX_THREADS if small_states else _CTA_THREADS
        team, slab_cols = _row_team(widest, most), 0
    elif reductions:
        # Only three sizes of team, so that a new M seldom needs a new kernel.
        depth = max(
            math.prod(problem.sizes[axis or 0] for axis in node.axes) for node in reductions
        )
        team = WARP_THREADS if depth <= 16 else _CTA_THREADS if depth <= 512 else _MAX_THREADS
        slab_cols = _power_of_two(widest, WARP_THREADS)
    else:
        team = _power_of_two(widest, WARP_THREADS)
        slab_cols = team * (_LOADS_IN_FLIGHT // at_once if at_once else 2 * BATCH)

    def lanes(step: Step) -> int:
        if step.stores:
            return 1
        if not draft.whole_rows:
            return team // slab_cols
        # The lanes order the sum, and the team depends on which steps share the sweep.
        node = nodes[step.reduction]
        own_team = _row_team(node.groups * node.group, _CTA_THREADS)
        return _power_of_two(node.group / BATCH, own_team if config.batch_invariant else team)

    spec = SweepSpec(
        nodes,
        tuple(step._replace(lanes=lanes(step)) for step in draft.steps),
        len(problem.sizes),
        tuple(sorted(draft.outer)),
        team,
        slab_cols,
        tuple(
            Access(None, 0, view.by_value, view.strides[-1] == 1, _slices_at_once(view))
            for view in problem.views
        ),
        approximated_nodes(nodes, tuple(store.node for store in problem.stores)),
        bool(config.batch_invariant),
    )
    return Sweep(spec, problem, results)
