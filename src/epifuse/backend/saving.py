"""Steers the choice of the tensors that a training graph saves for its backward pass.

PyTorch's partitioner takes a matmul's result to be in memory, and the residual stream to be cheap
to recompute from it. Once the addition is fused, the opposite holds: the sum is stored, and saving
the matmul's result would cost another store.
"""

import torch
from torch.fx import Graph, Node

from epifuse.backend.graph_edits import call
from epifuse.backend.matmuls import matmul_of
from epifuse.backend.operations import Kind, element_count, operation_of, size_bytes, users, value
from epifuse.backend.target import Target
from epifuse.plan.config import Config

# The identity. The partitioner neither recomputes an unknown operator, nor expects it to be fused.
torch.library.define("epifuse::stored", "(Tensor x) -> Tensor")
torch.library.impl("epifuse::stored", "default", torch.clone)
torch.library.register_fake("epifuse::stored", torch.empty_like)
_STORED = torch.ops.epifuse.stored.default


def mark_stored_sums(joint_graph: Graph, config: Config) -> None:
    """Mark the residual stream after each forward matmul as stored, for the partitioner."""
    for matmul in [*filter(None, map(matmul_of, joint_graph.nodes))]:
        is_forward = matmul.node.meta.get("partitioner_tag") == "is_forward"
        if not (is_forward and Target.of(value(matmul.node).device, config)):
            continue
        if (total := _residual_sum(matmul.node)) and "recompute" not in total.meta:
            readers = [*total.users]
            marked = call(total.next, _STORED, total)
            marked.meta["partitioner_tag"] = "is_forward"
            marked.meta.pop("recompute", None)
            marked.meta.pop("ac_graph_id", None)
            for reader in readers:
                reader.replace_input_with(total, marked)


def remove_marks(graph: Graph) -> None:
    """Undo `mark_stored_sums` in a forward or backward graph."""
    for node in graph.find_nodes(op="call_function", target=_STORED):
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)


def _residual_sum(matmul: Node) -> Node | None:
    """Return the sum that is the only use of `matmul`, if several nodes read it in turn."""
    node = matmul
    while len(readers := [*users(node)]) == 1:
        operation = operation_of(readers[0])
        if not operation or operation.kind not in (Kind.RESHAPE, Kind.POINTWISE):
            return None
        (node,) = readers
    operation = operation_of(node)
    if not operation or operation.target is not torch.ops.aten.add.Tensor:
        return None
    terms = [term for term in operation.operands if element_count(term) == element_count(matmul)]
    is_residual = len(terms) == 2 and size_bytes(node) == max(map(size_bytes, terms))
    return node if is_residual and all(reader.op != "output" for reader in readers) else None
