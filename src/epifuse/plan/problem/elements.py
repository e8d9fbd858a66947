"""What row and column reduction kernels share: how one element is read and computed."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from epifuse.ir.analysis import approximated_nodes
from epifuse.ir.graph import Node, ancestors
from epifuse.plan.config import Config
from epifuse.plan.problem.addressing import Access, plain_access
from epifuse.plan.problem.layout import View
from epifuse.plan.problem.problem import Problem

CTA_THREADS = 256
LOADS_IN_FLIGHT = 36  # the most loads that one thread holds in registers
FEW_SLICES = 8  # up to this many split-K partial sums are added without a loop


class Elements(NamedTuple):
    """A standalone kernel's per-element work: a Problem without its sizes, addresses and stores."""

    nodes: tuple[Node, ...]
    axis_count: int
    accesses: tuple[Access, ...]  # one for each view
    approximated: frozenset[int]  # the nodes that may use fast approximate instructions
    batch_invariant: bool

    @classmethod
    def of(cls, problem: Problem, config: Config) -> "Elements":
        return cls(
            problem.nodes,
            len(problem.sizes),
            tuple(
                plain_access(view)._replace(slices_at_once=slices_at_once(view))
                for view in problem.views
            ),
            approximated_nodes(problem.nodes, tuple(store.node for store in problem.stores)),
            bool(config.batch_invariant),
        )


def computed(nodes: Sequence[Node], roots: Iterable[int]) -> list[int]:
    """Return the nodes that one element of `roots` needs, stopping at the results of reductions."""
    return ancestors(nodes, roots, {index for index, node in enumerate(nodes) if node.op == "pick"})


def slices_at_once(view: View) -> int:
    """Return how many split-K partial sums of one element are loaded together, or 0 for none.

    There are only two sizes, so that a new number of slices seldom needs a new kernel.
    """
    if not view.slices:
        return 0
    return FEW_SLICES if view.slices[0] <= FEW_SLICES else LOADS_IN_FLIGHT


def power_of_two(at_least: float, limit: int) -> int:
    """Return the smallest power of two that is `at_least` or more, capped at `limit`."""
    return min(1 << max(math.ceil(at_least) - 1, 0).bit_length(), limit)
