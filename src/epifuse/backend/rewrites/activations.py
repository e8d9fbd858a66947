"""Keeps activations whole until their matmuls have been fused, and decomposes the rest afterwards.

An epilogue has fast forms of these operators, which it cannot recognize once decomposed.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph

from epifuse.backend.graph.aliases import update_views
from epifuse.backend.graph.edits import inline
from epifuse.torch_compat import OpOverload

aten = torch.ops.aten

BACKWARD_OF_ACTIVATION: dict[Any, OpOverload] = {
    aten.gelu.default: aten.gelu_backward.default,
    aten.silu.default: aten.silu_backward.default,
}
KEPT_WHOLE = tuple(operator for pair in BACKWARD_OF_ACTIVATION.items() for operator in pair)


def decompose(graph: Graph, operators: Iterable[OpOverload]) -> None:
    """Decompose the calls of `operators` that remain, as Inductor would have at the start."""
    for operator in operators:
        for node in graph.find_nodes(op="call_function", target=operator):
            inline(
                graph,
                node,
                lambda args, kwargs, operator=operator: operator(*args, **kwargs),
                [node.args, node.kwargs],
            )
    update_views(graph)
