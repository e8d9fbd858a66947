"""An epilogue together with its gradients, as one Program."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress
from typing import Any, NamedTuple

import torch

from epifuse.ir.graph import Program, frozen

# An argument of a Deferred call is a number, a string, None, or one of these tags and what follows.
RESULT = "result"  # its index among the Program's results
DEFERRED = "deferred"  # the index of an earlier call, and of one of that call's results
LIST = "list"  # the items
TORCH = "torch"  # the name of a dtype, a layout or a memory format
DEVICE = "device"

Reference = tuple[Any, ...]


class Deferred(NamedTuple):
    """An ATen call that no kernel can hold, such as the scatter into a table's gradient."""

    name: str
    overload: str
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class JointGraph:
    """The Program's first results are the epilogue's.

    Its tensors are the epilogue's, a seed, and a cotangent for each of those results, in fp32.
    """

    program: Program
    # For each of the epilogue's results, the places in `gradients` that autograd reaches from it.
    # The Program cannot tell, since a gradient of zeros reads no cotangent.
    reaches: tuple[tuple[int, ...], ...]
    # For each product, then each tensor. None if no result depends on it, or it was not wanted.
    gradients: tuple[Reference | None, ...]
    wanted: tuple[bool, ...]  # for each tensor
    deferred: tuple[Deferred, ...]
    fixes_rows: bool  # whether some gradient holds the number of rows as a constant

    @property
    def first_cotangent(self) -> int:
        return len(self.wanted) + 1

    @cached_property
    def text(self) -> str:
        fields = [self.program.text, self.reaches, self.gradients, self.wanted, self.deferred]
        return json.dumps([*fields, self.fixes_rows], separators=(",", ":"))

    @classmethod
    def from_text(cls, text: str) -> "JointGraph":
        program, reaches, gradients, wanted, deferred, fixes_rows = frozen(json.loads(text))
        calls = tuple(Deferred(*call) for call in deferred)
        # A program that release 0.1.0 exported says only whether each result has a gradient.
        places = tuple(place for place, gradient in enumerate(gradients) if gradient)
        reaches = tuple({True: places, False: ()}.get(entry, entry) for entry in reaches)
        return cls(Program.from_text(program), reaches, gradients, wanted, calls, fixes_rows)

    def __hash__(self) -> int:
        return hash(self.text)

    def among_reached(self, needed: Sequence[bool], arrived: Sequence[bool]) -> tuple[bool, ...]:
        """`needed`, without the gradients that none of the cotangents that `arrived` leads to."""
        reached = {place for places in compress(self.reaches, arrived) for place in places}
        return tuple(need and place in reached for place, need in enumerate(needed))

    def results_behind(self, needed: Sequence[bool]) -> list[int]:
        """The results from which the needed gradients follow."""
        wanted = [own for own, need in zip(self.gradients, needed, strict=True) if own and need]
        if self.defers(needed):
            for call in self.deferred:
                wanted += _references((LIST, *call.arguments, *dict(call.keywords).values()))
        return sorted({own[1] for own in wanted if own[0] == RESULT})

    def finished(
        self, results: dict[int, torch.Tensor], needed: Sequence[bool], device: torch.device
    ) -> list[torch.Tensor | None]:
        """The needed gradients, given the results behind them."""
        outcomes: list[Sequence[torch.Tensor]] = []
        decoded = partial(_decoded, results, outcomes, device)
        wanted = [own if need else None for own, need in zip(self.gradients, needed, strict=True)]
        for call in self.deferred if self.defers(needed) else ():
            op = getattr(getattr(torch.ops.aten, call.name), call.overload)
            keywords = {name: decoded(item) for name, item in call.keywords}
            outcome = op(*map(decoded, call.arguments), **keywords)
            outcomes.append(outcome if isinstance(outcome, tuple | list) else [outcome])
        return [*map(decoded, wanted)]

    def defers(self, needed: Sequence[bool]) -> bool:
        pairs = zip(self.gradients, needed, strict=True)
        return any(own and need and own[0] == DEFERRED for own, need in pairs)


def _decoded(
    results: dict[int, torch.Tensor],
    outcomes: Sequence[Sequence[torch.Tensor]],
    device: torch.device,
    item: Any,
) -> Any:
    """Not a closure: one that calls itself is a cycle, which would keep the gradients alive."""
    if type(item) is not tuple:
        return item
    tag, *rest = item
    if tag == RESULT:
        return results.get(rest[0])
    if tag == DEFERRED:
        return outcomes[rest[0]][rest[1]]
    if tag == LIST:
        return [_decoded(results, outcomes, device, own) for own in rest]
    return getattr(torch, rest[0]) if tag == TORCH else device


def _references(item: Any) -> list[Reference]:
    if type(item) is not tuple:
        return []
    return [own for each in item[1:] for own in _references(each)] if item[0] == LIST else [item]
