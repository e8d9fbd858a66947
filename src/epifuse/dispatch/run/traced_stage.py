"""A traced stage of a chain, and its share of the chain's tensors and numbers."""

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any, NamedTuple, TypeVar

import torch

from epifuse.dispatch.args.group_indices import Indices, grouped
from epifuse.dispatch.args.shapes import call_sizes, result_shapes
from epifuse.dispatch.args.stage import Narrowing
from epifuse.dispatch.run.matmul_op import run_program
from epifuse.dispatch.run.moe_rows import summed_rows
from epifuse.ir.graph import ConvParams, Program, frozen
from epifuse.ir.joint_graph import JointGraph
from epifuse.ir.passes.conv import windowed
from epifuse.plan.config import Config

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class TracedStage:
    program: Program
    derivative: JointGraph | None  # if anything up to this stage required grad
    a_places: tuple[int, ...]  # for each product, which of the stage's distinct A's it has
    number_count: int
    accumulates: tuple[bool, ...]  # for each product, whether its B has a buffer for its gradient
    recomputes: bool
    narrowing: Narrowing | None  # of the backward products' operands
    has_indices: tuple[bool, ...] = ()  # for each of the Indices, if the stage is grouped
    per_group: tuple[int, ...] = ()
    keeps_groups: bool = False  # its rows are those of the stage before, in the same groups
    window: ConvParams | None = None

    def operands(self, lefts: Sequence[Item], rights: Sequence[Item]) -> list[Item]:
        pairs = zip(self.a_places, rights, strict=True)
        return [operand for place, b in pairs for operand in (lefts[place], b)]

    def bound(
        self, program: Program, lefts: Sequence[torch.Tensor], share: "StageArgs"
    ) -> tuple[Program, list[torch.Tensor], list[torch.Tensor]]:
        """What `run_program` takes, for the stage's own Program or one with more results."""
        operands, tensors = self.operands(lefts, share.rights), share.tensors
        if indices := share.indices:
            scatter = () if indices.extent is None else (indices.scatter, indices.extent)
            program, tensors = grouped(
                *(program, tensors, indices.offsets, indices.gather),
                scatter=scatter,
                per_group=self.per_group,
                scattered=len(self.program.results) * bool(scatter),
            )
        return windowed(program, self.window), operands, tensors

    def run(
        self,
        program: Program,
        lefts: Sequence[torch.Tensor],
        share: "StageArgs",
        numbers: Sequence[Any],
        config: Config,
    ) -> list[torch.Tensor]:
        return share.summed(run_program(*self.bound(program, lefts, share), numbers, config))

    def stand_in(self, lefts: Sequence[torch.Tensor], share: "StageArgs") -> torch.Tensor:
        """Has the type and shape of the first result, for a stage that is planned before that."""
        program, operands, tensors = self.bound(self.program, lefts, share)
        every = operands + tensors
        shape = result_shapes(program, every, call_sizes(program, every))[0]
        if share.indices and share.indices.scatter_inverse is not None:
            shape = share.indices.scatter_inverse.shape[0], *shape[1:]
        return torch.empty((), dtype=program.results[0].dtype, device=every[0].device).expand(shape)

    def indices(self, items: Iterator[Any]) -> Indices | None:
        """Takes as many as the stage has."""
        if not self.has_indices:
            return None
        return Indices(*[next(items) if own else None for own in self.has_indices])


class StageArgs(NamedTuple):
    """A stage's part of a chain's tensors, or of anything that there is one of for each."""

    lefts: list[Any]  # the first stage's distinct A's
    rights: list[Any]
    tensors: list[Any]
    buffers: list[Any]  # one for each product, or None
    indices: Indices | None = None

    def summed(self, results: list[torch.Tensor]) -> list[torch.Tensor]:
        """With the first one's rows added up, if the stage scatters them to the same places."""
        if self.indices and self.indices.scatter_inverse is not None:
            results[0] = summed_rows(results[0], self.indices.scatter_inverse)
        return results


def shares_of(links: Sequence[TracedStage], items: Sequence[Any]) -> Iterator[StageArgs]:
    rest = iter(items)
    for position, link in enumerate(links):
        counts = (max(link.a_places) + 1) * (position == 0), len(link.a_places)
        lefts, rights, tensors = ([*islice(rest, n)] for n in (*counts, len(link.program.tensors)))
        buffers = [next(rest) if own else None for own in link.accumulates]
        yield StageArgs(lefts, rights, tensors, buffers, link.indices(rest))


def numbers_of(links: Sequence[TracedStage], numbers: Sequence[Any]) -> list[list[Any]]:
    """Each stage's, followed by those of the later ones, which it never reads."""
    starts = accumulate((link.number_count for link in links[:-1]), initial=0)
    return [[*numbers[start:]] for start in starts]


def links_text(links: Sequence[TracedStage]) -> str:
    return json.dumps(
        [
            [
                *(link.program.text, link.derivative and link.derivative.text),
                *(link.a_places, link.number_count, link.accumulates),
                *(link.recomputes, link.narrowing),
                *(link.has_indices, link.per_group, link.keeps_groups, link.window),
            ]
            for link in links
        ]
    )


@functools.lru_cache(maxsize=1024)
def links_from_text(text: str) -> tuple[TracedStage, ...]:
    links = []
    for program, derivative, *rest in frozen(json.loads(text)):
        rest[-1] = rest[-1] and ConvParams(*rest[-1])
        programs = Program.from_text(program), derivative and JointGraph.from_text(derivative)
        links.append(TracedStage(*programs, *rest))
    return tuple(links)
