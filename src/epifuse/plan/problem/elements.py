"""What both kinds of sweep share: how one element is read and computed."""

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
LOADS_IN_FLIGHT = 36  # of one thread, in registers
FEW_SLICES = 8  # so many of a split product's are summed without a loop


class Elements(NamedTuple):
    """A Problem without its sizes, addresses and stores."""

    nodes: tuple[Node, ...]
    axis_count: int
    accesses: tuple[Access, ...]
    approximated: frozenset[int]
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
    """What an element of the roots needs, as far back as the results of reductions."""
    return ancestors(nodes, roots, {index for index, node in enumerate(nodes) if node.op == "pick"})


def slices_at_once(view: View) -> int:
    """Only two sizes, so that a new count seldom needs a new kernel."""
    if not view.slices:
        return 0
    return FEW_SLICES if view.slices[0] <= FEW_SLICES else LOADS_IN_FLIGHT


def power_of_two(at_least: float, limit: int) -> int:
    return min(1 << max(math.ceil(at_least) - 1, 0).bit_length(), limit)
