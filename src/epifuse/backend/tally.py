"""Counts what the backend fuses in a graph, even if the graph comes from Inductor's cache.

No pass runs for a cached graph. But Inductor stores with each graph what it added to Inductor's
counters, and adds that again on loading it. So the counts are kept there.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch.fx import Node

from epifuse.backend.forms.matmuls import Matmul
from epifuse.backend.fusion.choice import Choice
from epifuse.backend.graph.fp8_operators import FP8_MM, label_of
from epifuse.backend.graph.operations import name_of, operation_of
from epifuse.torch_compat.backend import counters

_FUSED, _OPERATION, _LEFT = "epifuse_fused", "epifuse_operation:", "epifuse_left:"
_EXPERTS, _FP8_EXPERTS = "epifuse_experts", "epifuse_fp8_experts"
_FP8, _NOT_FP8 = "epifuse_fp8:", "epifuse_not_fp8:"


class Tally(NamedTuple):
    """The matmuls of a forward graph and of its backward graph."""

    fused_count: int
    operations: tuple[str, ...]  # in their epilogues
    left: Counter[str]  # the other matmuls, by why each stays with Inductor
    has_experts: bool  # their fused calls were in the graph already, and are not counted
    has_fp8_experts: bool
    in_fp8: Counter[str]  # the matmuls that run in fp8, by the name of their layer
    not_in_fp8: tuple[tuple[str, str], ...]  # in a graph for fp8, each other layer's name and why


def count(matmuls: Sequence[Matmul], choice: Choice | None, reason: str | None) -> None:
    """The `Observer` that counts."""
    if not matmuls[0].HAS_PRODUCT:
        return
    for matmul in matmuls:
        layer, why_not_fp8 = label_of(matmul.node) or ("", None)
        if matmul.node.target is FP8_MM:
            counters["inductor"][_FP8 + layer] += 1
        elif why_not_fp8:
            counters["inductor"][f"{_NOT_FP8}{layer}:{why_not_fp8}"] += 1
    if reason or choice is None:
        counters["inductor"][f"{_LEFT}{reason}"] += len(matmuls)
    else:
        counters["inductor"][_FUSED] += len(matmuls)
        counters["inductor"].update(_OPERATION + name for name in fused_operations(matmuls, choice))


def count_experts(in_fp8: bool) -> None:
    counters["inductor"].update([_EXPERTS, _FP8_EXPERTS] if in_fp8 else [_EXPERTS])


def start_tally() -> Counter[str]:
    """Return the present counts, for `tally_since`.

    The layers' names are dropped first. A Counter keeps the order in which its keys first came, so
    an earlier model would otherwise decide the order in which a report lists this one's layers.
    """
    for key in [key for key in counters["inductor"] if key.startswith((_FP8, _NOT_FP8))]:
        del counters["inductor"][key]
    return counters["inductor"].copy()


def tally_since(earlier: Counter[str]) -> Tally:
    """Return what has been compiled since `start_tally` returned `earlier`."""
    added = counters["inductor"] - earlier

    def under(prefix: str) -> Counter[str]:
        keys = (key for key in added if key.startswith(prefix))
        return Counter({key.removeprefix(prefix): added[key] for key in keys})

    operations = tuple(sorted(under(_OPERATION)))
    others = tuple(key.partition(":")[::2] for key in under(_NOT_FP8))
    experts = _EXPERTS in added, _FP8_EXPERTS in added
    return Tally(added[_FUSED], operations, under(_LEFT), *experts, under(_FP8), others)


def fused_operations(matmuls: Sequence[Matmul], choice: Choice) -> tuple[str, ...]:
    """Return the names of the operations in the epilogue of a fused call."""
    nodes = {matmul.node for matmul in matmuls}
    names = ["bias" for matmul in matmuls if matmul.bias and matmul.HAS_PRODUCT]
    names += [
        name_of(node) for node in choice.epilogue.computed if node not in nodes and computes(node)
    ]
    names += ["quantize" for _ in choice.epilogue.quantizers]
    return tuple(dict.fromkeys(names))


def computes(node: Node) -> bool:
    operation = operation_of(node)
    return not (operation and operation.kind.is_view)
