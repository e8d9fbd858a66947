"""Decides which nodes may move to a matmul's place in the graph, where its fused call will be."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from epifuse.backend.graph.fp8_operators import FP8_COPIES
from epifuse.backend.graph.operations import operation_of, runs_in_a_library
from epifuse.torch_compat import OpOverload, schema_of

SEGMENT = "epifuse_segment"  # the key of `segment_of` in a node's metadata
# A value that takes a longer chain of nodes than this to compute is not worth moving.
_LONGEST_CHAIN = 32


def number_segments(graph: Graph) -> None:
    """Divide the graph into *segments*, at each node that writes to a tensor or has another effect.

    No node may move to another segment. Each stream has segments of its own.
    """
    barriers = 0
    for node in graph.nodes:
        barriers += _is_barrier(node)
        node.meta[SEGMENT] = barriers, node.meta.get("custom", {}).get("stream")


def segment_of(node: Node) -> Any:
    return node.meta.get(SEGMENT)


def _is_barrier(node: Node) -> bool:
    if isinstance(node.target, OpOverload):
        return bool(schema_of(node.target).is_mutable) or node.target.namespace == "streams"
    return getattr(node.target, "__name__", "") in ("with_effects", "control_deps")


class Horizon:
    """The values that could be computed ahead of `place`, without the nodes that are `fused`.

    A later value is within reach if only glue leads to it from earlier ones. No library's kernel
    moves, so a fused call never lengthens the life of a large tensor by much.
    """

    def __init__(self, place: Node, fused: Iterable[Node]) -> None:
        self._place, self._reaches = place, dict.fromkeys(fused, False)
        self._first = min(self._reaches)

    def add_fused(self, node: Node) -> None:
        self._reaches[node] = False

    def reaches(self, node: Node, chain: int = 0) -> bool:
        """Whether `node` is within reach. `chain` counts the nodes that would move with it."""
        if node < self._first:
            return True
        if node not in self._reaches:
            moves = node > self._place
            may_move = chain < _LONGEST_CHAIN and segment_of(node) == segment_of(self._place)
            self._reaches[node] = (not moves or (may_move and _is_glue(node))) and all(
                self.reaches(source, chain + moves) for source in node.all_input_nodes
            )
        return self._reaches[node]


def _is_glue(node: Node) -> bool:
    """Whether Inductor would generate the node's code, and may run it at any time.

    A quantizer is as cheap as such code, and moves likewise.
    """
    if node.op == "get_attr" or node.target in (operator.getitem, FP8_COPIES) or operation_of(node):
        return True
    if not isinstance(node.target, OpOverload):
        return isinstance(node.meta.get("val"), torch.SymInt)
    # Inductor's random numbers depend only on a seed, which is an operand.
    if node.target.name().startswith("prims::inductor_"):
        return True
    draws = torch.Tag.nondeterministic_seeded in node.target.tags
    is_static = "unbacked_bindings" not in node.meta
    return is_static and not (draws or runs_in_a_library(node) or node.is_impure())
