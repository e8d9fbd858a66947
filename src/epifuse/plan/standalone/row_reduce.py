"""Plans the standalone kernels that reduce along rows.

A kernel gives each *job*, which is one index along its outer axes, to a group of `threads_per_row`
threads. The group runs the steps in order. Every reduction goes to a workspace, where later steps
and later kernels read it.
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
from epifuse.plan.standalone.vectorize import MAX_VECTOR_WIDTH, traffic_of, widest_vector

_BATCH = 4
_COLS_PER_THREAD = 32  # when several warps share a row, to pay for their barriers


class Step(NamedTuple):
    """One reduction, or some stores of one width."""

    width: int
    reduction: int = -1
    stores: tuple[Store, ...] = ()
    lanes: int = 1  # the threads that share each of a reduction's results
    vector_width: int = 1  # the adjacent columns that a thread takes at a time
    reads: tuple[int, ...] = ()  # the nodes that can be loaded ahead
    # The reads and stores that move a whole vector at once.
    vectorized: frozenset[int | Store] = frozenset()


@dataclass(frozen=True)
class RowReduceSpec:
    """Everything that decides the source of a row reduction kernel."""

    elements: Elements
    steps: tuple[Step, ...]
    outer: tuple[int, ...]  # the axes along which the jobs lie
    threads_per_row: int
    batch: int  # the vectors that a thread loads before it uses any

    @property
    def threads(self) -> int:
        return max(self.threads_per_row, CTA_THREADS)

    @property
    def shared_bytes(self) -> int:
        """Room for a reduction state from each thread, if several warps share a row."""
        nodes = self.elements.nodes
        states = [state_bytes(nodes[step.reduction]) for step in self.steps if not step.stores]
        return self.threads * max(states) * (self.threads_per_row > WARP_THREADS)


class RowReduceKernel(NamedTuple):
    """A row reduction kernel with the sizes and workspaces of one launch."""

    spec: RowReduceSpec
    problem: Problem
    reductions: dict[int, View]  # each reduction's workspace, by node

    @property
    def depends_on_rows(self) -> bool:
        """Whether another number of rows may need another kernel."""
        return False

    @property
    def jobs(self) -> int:
        return math.prod(self.problem.sizes[axis] for axis in self.spec.outer)

    @property
    def ctas(self) -> int:
        return ceil_div(self.jobs * self.spec.threads_per_row, self.spec.threads)

    @property
    def written_views(self) -> list[View]:
        steps = self.spec.steps
        stored = [self.problem.views[store.view] for step in steps for store in step.stores]
        return stored + [self.reductions[step.reduction] for step in steps if not step.stores]


@dataclass
class RowReduceDraft:
    """The work that the planner has given to one row reduction kernel so far."""

    outer: frozenset[int]
    steps: list[Step] = field(default_factory=list)

    def add_store(self, store: Store) -> None:
        """Add `store` to a last step, which takes over the earlier stores of the same width."""
        width = store.columns.width
        same = [step for step in self.steps if step.stores and step.width == width]
        self.steps = [step for step in self.steps if step not in same]
        self.steps.append(Step(width, stores=(*(s for step in same for s in step.stores), store)))


def _threads_for_row(width: int, most_threads: int) -> int:
    """Return how many threads should share a row of `width` columns."""
    return max(
        power_of_two(width / (2 * _BATCH), WARP_THREADS),
        power_of_two(width / _COLS_PER_THREAD, most_threads),
    )


def row_reduce_kernel(
    draft: RowReduceDraft, problem: Problem, results: dict[int, View], config: Config
) -> RowReduceKernel:
    """Choose the thread layout for `draft`. `results` has the reductions' workspaces."""
    nodes = problem.nodes
    reductions = [nodes[step.reduction] for step in draft.steps if not step.stores]
    widest = max(
        [step.width for step in draft.steps] + [node.groups * node.group for node in reductions]
    )
    small_states = max(map(state_bytes, reductions)) <= 8
    threads_per_row, batch = (
        _threads_for_row(widest, MAX_CTA_THREADS if small_states else CTA_THREADS),
        _BATCH,
    )
    if any(view.slices for view in problem.views):
        # A column of split-K slices is many loads in turn, so each thread takes few columns.
        most_threads = 2 * CTA_THREADS if small_states else CTA_THREADS
        threads_per_row, batch = max(power_of_two(widest, most_threads), threads_per_row), 1

    def laid_out(step: Step) -> Step:
        node = nodes[step.reduction]
        roots = [store.node for store in step.stores] or node.operands
        traffic = traffic_of(roots, step.stores, problem, results)
        if step.stores:
            lanes, vector_width = (
                1,
                widest_vector(step.width, [traffic * batch], step.width // threads_per_row),
            )
        else:
            # The lanes and the vector width decide the order of the sum. The threads for each row
            # depend on which steps share the kernel, and the vector width on how the rows are
            # aligned, so a batch-invariant kernel uses neither.
            width, invariant = node.groups * node.group, config.batch_invariant
            lanes = power_of_two(
                node.group / batch,
                _threads_for_row(width, CTA_THREADS) if invariant else threads_per_row,
            )
            most = math.gcd(node.group, power_of_two(node.group / lanes / 2, MAX_VECTOR_WIDTH))
            vector_width = (
                1
                if invariant or not small_states
                else widest_vector(width, [traffic * batch], most)
            )
        return step._replace(
            lanes=lanes,
            vector_width=vector_width,
            reads=tuple(move.key for move in traffic if isinstance(move.key, int)),
            vectorized=frozenset(move.key for move in traffic if move.is_vectorized(vector_width)),
        )

    steps = tuple(map(laid_out, draft.steps))
    spec = RowReduceSpec(
        Elements.of(problem, config), steps, tuple(sorted(draft.outer)), threads_per_row, batch
    )
    return RowReduceKernel(spec, problem, results)
