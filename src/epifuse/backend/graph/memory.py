"""Estimates how much memory a graph holds at each node, so that a rewrite can keep its peak."""

import itertools
import math

from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from epifuse.backend.graph.aliases import storages
from epifuse.backend.graph.operations import (
    Kind,
    is_tensor,
    needs_memory,
    operation_of,
    producing_call,
    runs_in_a_library,
    size_bytes,
    value,
)
from epifuse.backend.graph.sizes import hints

# The names of the inputs that the caller keeps. A backward graph frees its other inputs.
_KEPT_INPUTS = ("arg", "primals", "tangents")


def storage_bytes(node: Node) -> int:
    """Return the size of the memory that the node keeps alive, in the call that was traced."""
    return math.prod(hints([value(node).untyped_storage().nbytes()]))


def is_library_result(node: Node) -> bool:
    return runs_in_a_library(producing_call(node))


class Headroom:
    """The bytes by which the memory at each node is below the graph's peak.

    Only inputs, outputs and the tensors of libraries' kernels count, since Inductor keeps most
    other values in registers. It may store a reduction's operand, which therefore takes from the
    headroom but does not add to the peak. Nodes that are added later have no place in the estimate.
    """

    def __init__(self, graph: Graph) -> None:
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        births: dict[StorageWeakRef, tuple[int, int]] = {}  # the place and the size
        deaths: dict[StorageWeakRef, int] = {}
        for node, place in self._places.items():
            sources = filter(is_tensor, node.all_input_nodes)
            deaths |= dict.fromkeys(storages(node, *sources), place)
            if _is_stored(node):
                birth = self._places[producing_call(node)]
                for storage in storages(node):
                    births.setdefault(storage, (birth, storage_bytes(node)))
        inputs = graph.find_nodes(op="placeholder")
        kept = storages(*(node for node in inputs if node.name.startswith(_KEPT_INPUTS)))
        changes = [0] * (len(self._places) + 1)
        for storage, (place, size) in births.items():
            if storage not in kept:
                changes[place] += size
                changes[deaths[storage] + 1] -= size
        held = [*itertools.accumulate(changes)]
        peak = max(held)
        self._spare = [peak - size for size in held]
        for node, place in self._places.items():
            if (operation := operation_of(node)) and operation.kind is Kind.REDUCTION:
                operand = operation.operands[0]
                self._spare[place] -= 0 if _is_stored(operand) else size_bytes(operand)

    def take(self, size: int, first: Node, last: Node) -> bool:
        """Hold `size` more bytes from `first` until `last`, unless that would raise the peak."""
        span = slice(self._places[first], self._places[last])
        if min(self._spare[span]) < size:
            return False
        self._spare[span] = [spare - size for spare in self._spare[span]]
        return True

    def at(self, node: Node) -> int:
        return self._spare[self._places[node]]


def _is_stored(node: Node) -> bool:
    if not is_tensor(node):
        return False
    return node.op == "placeholder" or is_library_result(node) or needs_memory(node)
