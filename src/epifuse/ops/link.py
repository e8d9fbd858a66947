"""A traced stage of a chain, and its share of the chain's tensors and numbers."""

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any, NamedTuple, TypeVar

import torch

from epifuse.ops.operands import product_sizes
from epifuse.ops.stage import Narrowing
from epifuse.program.derivative import Derivative
from epifuse.program.graph import Program, frozen

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class Link:
    program: Program
    derivative: Derivative | None  # if anything up to this stage required grad
    a_places: tuple[int, ...]  # for each product, which of the stage's distinct A's it has
    number_count: int
    accumulates: tuple[bool, ...]  # for each product, whether its B has a buffer for its gradient
    recomputes: bool
    narrowing: Narrowing | None  # of the backward products' operands

    def operands(self, lefts: Sequence[Item], rights: Sequence[Item]) -> list[Item]:
        pairs = zip(self.a_places, rights, strict=True)
        return [operand for place, b in pairs for operand in (lefts[place], b)]

    def stand_in(self, operands: Sequence[torch.Tensor]) -> torch.Tensor:
        """Has the type and shape of the first result, for a stage that is planned before that."""
        result = self.program.results[0]
        shape = self.program.shape(result.dims, *product_sizes(operands))
        return torch.empty((), dtype=result.dtype, device=operands[0].device).expand(shape)


class Share(NamedTuple):
    """A stage's part of a chain's tensors, or of anything that there is one of for each."""

    lefts: list[Any]  # the first stage's distinct A's
    rights: list[Any]
    tensors: list[Any]
    buffers: list[Any]  # one for each product, or None


def shares_of(links: Sequence[Link], items: Sequence[Any]) -> Iterator[Share]:
    rest = iter(items)
    for position, link in enumerate(links):
        counts = (max(link.a_places) + 1) * (position == 0), len(link.a_places)
        lefts, rights, tensors = ([*islice(rest, n)] for n in (*counts, len(link.program.tensors)))
        yield Share(
            lefts, rights, tensors, [next(rest) if own else None for own in link.accumulates]
        )


def numbers_of(links: Sequence[Link], numbers: Sequence[Any]) -> list[list[Any]]:
    """Each stage's, followed by those of the later ones, which it never reads."""
    starts = accumulate((link.number_count for link in links[:-1]), initial=0)
    return [[*numbers[start:]] for start in starts]


def links_text(links: Sequence[Link]) -> str:
    return json.dumps(
        [
            [
                *(link.program.text, link.derivative and link.derivative.text),
                *(link.a_places, link.number_count, link.accumulates),
                *(link.recomputes, link.narrowing),
            ]
            for link in links
        ]
    )


@functools.lru_cache(maxsize=1024)
def links_from_text(text: str) -> tuple[Link, ...]:
    return tuple(
        Link(Program.from_text(program), derivative and Derivative.from_text(derivative), *rest)
        for program, derivative, *rest in frozen(json.loads(text))
    )
