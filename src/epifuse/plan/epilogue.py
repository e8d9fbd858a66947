"""What a Program asks of a kernel, whatever the sizes."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from epifuse.plan.addressing import store_obstacle
from epifuse.plan.problem import Problem, Varies
from epifuse.program.analysis import issue_slots
from epifuse.program.graph import Program

# Past this many issue slots an element, unrolling over the whole tile costs seconds to compile
# and overflows the instruction cache.
MAX_UNROLLED_COST = 26


class Input(NamedTuple):
    node: int
    batch_mask: int  # the batch axes along which it is not broadcast
    by_value: bool


def batch_mask(batch: tuple[int, ...], strides: tuple[int, ...]) -> int:
    # An axis of size 1 counts as not broadcast, so that a batch of one needs no kernel of its own.
    pairs = enumerate(zip(batch, strides, strict=True))
    return sum(1 << axis for axis, (size, stride) in pairs if stride or size == 1)


@dataclass(frozen=True)
class EpilogueSpec:
    program: Program
    variation: tuple[Varies, ...]
    inputs: tuple[Input, ...]
    direct_stores: tuple[bool, ...]  # for each result, whether TMA cannot write it

    @classmethod
    def of(cls, problem: Problem) -> "EpilogueSpec":
        inputs = (
            Input(
                node,
                batch_mask(problem.batch, view.batch_strides)
                if view.varies is Varies.BY_ELEMENT
                else 0,
                view.by_value,
            )
            for node, view in problem.inputs.items()
        )
        direct = (store_obstacle(view) is not None for view in problem.outputs)
        return cls(problem.program, problem.variation, tuple(inputs), tuple(direct))

    def nodes(self, varies: Varies) -> list[int]:
        return [index for index, own in enumerate(self.variation) if own is varies]

    def inputs_that_vary(self, varies: Varies) -> list[Input]:
        return [read for read in self.inputs if self.variation[read.node] is varies]

    def element_bytes(self, node: int) -> int:
        return self.program.nodes[node].dtype.itemsize

    @cached_property
    def stored_nodes(self) -> tuple[int, ...]:
        """Each result before its last cast, which the sink makes on two elements at once."""
        nodes = self.program.nodes
        return tuple(
            nodes[result].operands[0] if nodes[result].op == "cast" else result
            for result in self.program.results
        )

    @cached_property
    def shared_vectors(self) -> tuple[int, ...]:
        """The per-row and per-column values that the work on each element reads."""
        used = set(self.stored_nodes).union(
            *(self.program.nodes[index].operands for index in self.nodes(Varies.BY_ELEMENT))
        )
        return tuple(
            i for i in sorted(used) if self.variation[i] in (Varies.BY_ROW, Varies.BY_COLUMN)
        )

    @cached_property
    def source_bytes(self) -> tuple[int, ...]:
        return tuple(
            self.element_bytes(read.node) for read in self.inputs_that_vary(Varies.BY_ELEMENT)
        )

    @cached_property
    def sink_bytes(self) -> tuple[int, ...]:
        return tuple(map(self.element_bytes, self.program.results))

    @cached_property
    def cost(self) -> int:
        """Issue slots for each element."""
        return sum(issue_slots(self.program, index) for index in self.nodes(Varies.BY_ELEMENT))

    @property
    def unrolled(self) -> bool:
        return self.cost <= MAX_UNROLLED_COST
