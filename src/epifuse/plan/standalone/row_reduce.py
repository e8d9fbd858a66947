"""Sweeps that reduce along rows.

One gives each job, which is one index along its outer axes, to a team of threads. The team runs
the steps in order. Every reduction goes to a workspace, where later steps and sweeps read it.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from epifuse.arch import MAX_CTA_THREADS, WARP_THREADS
from epifuse.ir.analysis import state_bytes
from epifuse.plan.config import Config
from epifuse.plan.problem.elements import CTA_THREADS, Elements, power_of_two
from epifuse.plan.problem.layout import View, ceil_div
from epifuse.plan.problem.problem import Problem, Store
from epifuse.plan.standalone.vectorize import MAX_RUN, longest_run, traffic_of

_BATCH = 4
_COLS_PER_THREAD = 32  # in a team of several warps, which must pay for its barriers


class Step(NamedTuple):
    """One reduction, or some stores of one width."""

    width: int
    reduction: int = -1
    stores: tuple[Store, ...] = ()
    lanes: int = 1  # the threads that share each of a reduction's results
    run: int = 1  # the neighbouring columns that a thread takes at a time
    reads: tuple[int, ...] = ()  # the nodes that can be loaded ahead
    whole: frozenset[int | Store] = frozenset()  # those, and the stores, that move a run at once


@dataclass(frozen=True)
class RowReduceSpec:
    elements: Elements
    steps: tuple[Step, ...]
    outer: tuple[int, ...]  # the axes along which the jobs lie
    team: int  # threads
    batch: int  # the runs that a thread loads before it uses any

    @property
    def threads(self) -> int:
        return max(self.team, CTA_THREADS)

    @property
    def shared_bytes(self) -> int:
        nodes = self.elements.nodes
        states = [state_bytes(nodes[step.reduction]) for step in self.steps if not step.stores]
        return self.threads * max(states) * (self.team > WARP_THREADS)


class RowReduceKernel(NamedTuple):
    spec: RowReduceSpec
    problem: Problem
    reductions: dict[int, View]

    @property
    def jobs(self) -> int:
        return math.prod(self.problem.sizes[axis] for axis in self.spec.outer)

    @property
    def ctas(self) -> int:
        return ceil_div(self.jobs * self.spec.team, self.spec.threads)

    @property
    def written_views(self) -> list[View]:
        steps = self.spec.steps
        stored = [self.problem.views[store.view] for step in steps for store in step.stores]
        return stored + [self.reductions[step.reduction] for step in steps if not step.stores]


@dataclass
class RowReduceDraft:
    outer: frozenset[int]
    steps: list[Step] = field(default_factory=list)

    def add_store(self, store: Store) -> None:
        width = store.columns.width
        same = [step for step in self.steps if step.stores and step.width == width]
        self.steps = [step for step in self.steps if step not in same]
        self.steps.append(Step(width, stores=(*(s for step in same for s in step.stores), store)))


def _row_team(width: int, most_threads: int) -> int:
    return max(
        power_of_two(width / (2 * _BATCH), WARP_THREADS),
        power_of_two(width / _COLS_PER_THREAD, most_threads),
    )


def row_reduce_kernel(
    draft: RowReduceDraft, problem: Problem, results: dict[int, View], config: Config
) -> RowReduceKernel:
    nodes = problem.nodes
    reductions = [nodes[step.reduction] for step in draft.steps if not step.stores]
    widest = max(
        [step.width for step in draft.steps] + [node.groups * node.group for node in reductions]
    )
    small_states = max(map(state_bytes, reductions)) <= 8
    team, batch = _row_team(widest, MAX_CTA_THREADS if small_states else CTA_THREADS), _BATCH
    if widest <= CTA_THREADS and any(view.slices for view in problem.views):
        team, batch = power_of_two(widest, CTA_THREADS), 1  # a column is many loads already

    def laid_out(step: Step) -> Step:
        node = nodes[step.reduction]
        roots = [store.node for store in step.stores] or node.operands
        traffic = traffic_of(roots, step.stores, problem, results)
        if step.stores:
            lanes, run = 1, longest_run(step.width, [traffic * batch], step.width // team)
        else:
            # Lanes and runs order the sum. The team depends on which steps share the sweep, and
            # the run on how the rows are aligned.
            width, invariant = node.groups * node.group, config.batch_invariant
            lanes = power_of_two(
                node.group / batch, _row_team(width, CTA_THREADS) if invariant else team
            )
            most = math.gcd(node.group, power_of_two(node.group / lanes / 2, MAX_RUN))
            run = (
                1 if invariant or not small_states else longest_run(width, [traffic * batch], most)
            )
        return step._replace(
            lanes=lanes,
            run=run,
            reads=tuple(each.key for each in traffic if isinstance(each.key, int)),
            whole=frozenset(each.key for each in traffic if each.is_whole(run)),
        )

    steps = tuple(map(laid_out, draft.steps))
    spec = RowReduceSpec(
        Elements.of(problem, config), steps, tuple(sorted(draft.outer)), team, batch
    )
    return RowReduceKernel(spec, problem, results)
