"""Keeps a graph's fake values true to which of its tensors share memory.

PyTorch reads that from their storages. It lets a backward pass overwrite a saved tensor that no
result shares memory with, and it removes a copy of a tensor that no result shows.
"""

import operator

import torch
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from epifuse.backend.graph.edits import fake_value
from epifuse.torch_compat import OpOverload, tree_leaves

aten = torch.ops.aten


def storages(*nodes: Node) -> set[StorageWeakRef]:
    values = tree_leaves([node.meta.get("val") for node in nodes])
    tensors = (item for item in values if isinstance(item, torch.Tensor))
    return {StorageWeakRef(t.untyped_storage()) for t in tensors if t.layout == torch.strided}


def is_view(node: Node) -> bool:
    """Whether the node may be a view of its first argument, or is one of several such views."""
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    takes_a_tensor = node.args and isinstance(node.args[0], Node)  # `conj` also takes a number
    return bool(takes_a_tensor and isinstance(node.target, OpOverload) and node.target.is_view)


def update_views(graph: Graph) -> None:
    """Compute the fake value of each view again, if a rewrite has replaced its base."""
    for node in filter(is_view, graph.nodes):
        has_moved = not storages(node) <= storages(node.all_input_nodes[0])
        if has_moved and "unbacked_bindings" not in node.meta:
            # The new base may have strides that `view` refuses, as the slice of a matmul that
            # Inductor has padded does. Inductor runs every `view` as a `reshape`, which can copy.
            target = aten.reshape.default if node.target is aten.view.default else node.target
            node.meta["val"] = fake_value(target, node.args, node.kwargs)
