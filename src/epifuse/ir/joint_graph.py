"""The joint graph: an epilogue and its gradients in one Program, as in AOTAutograd.

`autodiff` builds the joint graph and partitions it into a forward and a backward Program. A
*cotangent* is the gradient that autograd passes in for one of the epilogue's results.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress
from typing import Any, NamedTuple

import torch

from epifuse.ir.graph import Program, frozen

# An argument of a Deferred call is a scalar, a string, None or a Reference. A Reference is a tuple
# that starts with one of these tags.
RESULT = "result"  # followed by an index among the Program's results
DEFERRED = "deferred"  # followed by the index of an earlier call, and of one of its results
LIST = "list"  # followed by the list's items
TORCH = "torch"  # followed by the name of a dtype, a layout or a memory format
DEVICE = "device"  # the device that the backward pass runs on

Reference = tuple[Any, ...]


class Deferred(NamedTuple):
    """An ATen call of the backward pass that cannot be fused, so PyTorch runs it after the kernel.

    An example is the scatter-add into the gradient of an embedding table.
    """

    name: str
    overload: str
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class JointGraph:
    """A Program that computes an epilogue's results and gradients, and how to find the gradients.

    The Program's results are the epilogue's results, followed by those that the gradients need. Its
    tensors are the epilogue's tensors, a random seed, and an fp32 cotangent for each of the
    epilogue's results.
    """

    program: Program
    # For each of the epilogue's results, the indices in `gradients` that autograd reaches from that
    # result. The Program cannot tell, since a gradient of zeros reads no cotangent.
    reaches: tuple[tuple[int, ...], ...]
    # Where to find the gradient of each accumulator, and then of each tensor. An entry is None if
    # no result depends on that input, or its gradient was not wanted.
    gradients: tuple[Reference | None, ...]
    wanted: tuple[bool, ...]  # for each of the epilogue's tensors, whether it requires grad
    deferred: tuple[Deferred, ...]  # in the order in which they must run
    fixes_rows: bool  # whether some gradient holds the number of rows as a constant

    @property
    def first_cotangent(self) -> int:
        """The index of the first cotangent among the Program's tensors."""
        return len(self.wanted) + 1

    @cached_property
    def text(self) -> str:
        """The canonical JSON that represents this object in compiled and exported graphs."""
        fields = [self.program.text, self.reaches, self.gradients, self.wanted, self.deferred]
        return json.dumps([*fields, self.fixes_rows], separators=(",", ":"))

    @classmethod
    def from_text(cls, text: str) -> "JointGraph":
        """Parse the JSON that `text` gives."""
        program, reaches, gradients, wanted, deferred, fixes_rows = frozen(json.loads(text))
        calls = tuple(Deferred(*call) for call in deferred)
        # A program that release 0.1.0 exported says only whether each result has a gradient.
        places = tuple(place for place, gradient in enumerate(gradients) if gradient)
        reaches = tuple({True: places, False: ()}.get(entry, entry) for entry in reaches)
        return cls(Program.from_text(program), reaches, gradients, wanted, calls, fixes_rows)

    def __hash__(self) -> int:
        return hash(self.text)

    def among_reached(self, needed: Sequence[bool], arrived: Sequence[bool]) -> tuple[bool, ...]:
        """Return `needed`, cleared for each gradient that no cotangent that `arrived` leads to."""
        reached = {place for places in compress(self.reaches, arrived) for place in places}
        return tuple(need and place in reached for place, need in enumerate(needed))

    def results_for(self, needed: Sequence[bool]) -> list[int]:
        """Return the indices of the Program's results that the `needed` gradients come from."""
        wanted = [ref for ref, need in zip(self.gradients, needed, strict=True) if ref and need]
        if self.defers(needed):
            for call in self.deferred:
                wanted += _references((LIST, *call.arguments, *dict(call.keywords).values()))
        return sorted({ref[1] for ref in wanted if ref[0] == RESULT})

    def finished(
        self, results: dict[int, torch.Tensor], needed: Sequence[bool], device: torch.device
    ) -> list[torch.Tensor | None]:
        """Run the deferred calls, and return each gradient that is `needed`, or else None.

        `results` maps the indices from `results_for` to the tensors that the kernel stored.
        """
        outcomes: list[Sequence[torch.Tensor]] = []
        decoded = partial(_decoded, results, outcomes, device)
        wanted = [ref if need else None for ref, need in zip(self.gradients, needed, strict=True)]
        for call in self.deferred if self.defers(needed) else ():
            op = getattr(getattr(torch.ops.aten, call.name), call.overload)
            keywords = {name: decoded(item) for name, item in call.keywords}
            outcome = op(*map(decoded, call.arguments), **keywords)
            outcomes.append(outcome if isinstance(outcome, tuple | list) else [outcome])
        return [*map(decoded, wanted)]

    def defers(self, needed: Sequence[bool]) -> bool:
        """Whether any of the `needed` gradients comes from a deferred call."""
        pairs = zip(self.gradients, needed, strict=True)
        return any(ref and need and ref[0] == DEFERRED for ref, need in pairs)


def _decoded(
    results: dict[int, torch.Tensor],
    outcomes: Sequence[Sequence[torch.Tensor]],
    device: torch.device,
    item: Any,
) -> Any:
    """Return the value of an argument or Reference. `outcomes` has the earlier calls' results.

    This function is not a closure in `finished`, because a recursive closure is a reference cycle,
    which would keep the gradients alive.
    """
    if type(item) is not tuple:
        return item
    tag, *rest = item
    if tag == RESULT:
        return results.get(rest[0])
    if tag == DEFERRED:
        return outcomes[rest[0]][rest[1]]
    if tag == LIST:
        return [_decoded(results, outcomes, device, element) for element in rest]
    return getattr(torch, rest[0]) if tag == TORCH else device


def _references(item: Any) -> list[Reference]:
    """Return the References in an argument, with lists flattened."""
    if type(item) is not tuple:
        return []
    return (
        [ref for element in item[1:] for ref in _references(element)] if item[0] == LIST else [item]
    )
