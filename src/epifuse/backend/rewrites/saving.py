"""Steers the choice of the tensors that a training graph saves for its backward pass.

PyTorch's partitioner takes a matmul's result to be in memory, and the residual stream to be cheap
to recompute from it. Once the addition is fused, the opposite holds: the sum is stored, and saving
the matmul's result would cost another store. A table that an epilogue loads, such as RoPE's
cosines, is stored too, and Inductor would compute it again for each head and each sequence.
"""

import torch
from torch.fx import Graph, Node

from epifuse.backend.forms.matmuls import matmul_of
from epifuse.backend.graph.edits import call
from epifuse.backend.graph.operations import (
    Kind,
    element_count,
    is_tensor,
    operation_of,
    size_bytes,
    users,
    users_through_views,
    value,
)
from epifuse.backend.target import Target
from epifuse.plan.config import Config

aten = torch.ops.aten

# The identity. The partitioner neither recomputes an unknown operator, nor expects it to be fused.
torch.library.define("epifuse::stored", "(Tensor x) -> Tensor")
torch.library.impl("epifuse::stored", "default", torch.clone)
torch.library.register_fake("epifuse::stored", torch.empty_like)
_STORED = torch.ops.epifuse.stored.default


_COSTLY = (aten.sin.default, aten.cos.default, aten.exp.default)
_TABLE_REPEATS = 8  # a table is broadcast at least this many times


def mark_stored_values(joint_graph: Graph, config: Config) -> None:
    """Mark the residual stream and the tables of the forward pass as stored."""
    stored = []
    for node in joint_graph.nodes:
        if node.meta.get("partitioner_tag") == "is_forward":
            stored.append(_table(node) if node.target in _COSTLY else None)
            stored.append(_residual_sum(node) if matmul_of(node) else None)
    for node in dict.fromkeys(filter(None, stored)):
        readers = [*node.users]
        is_free = "recompute" not in node.meta and all(reader.op != "output" for reader in readers)
        if is_free and Target.of(value(node).device, config):
            marked = call(node.next, _STORED, node)
            marked.meta = {"val": value(marked), "partitioner_tag": "is_forward"}
            for reader in readers:
                reader.replace_input_with(node, marked)


def remove_marks(graph: Graph) -> None:
    """Undo `mark_stored_values` in a forward or backward graph."""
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
    if not operation or operation.target is not aten.add.Tensor:
        return None
    terms = [term for term in operation.operands if element_count(term) == element_count(matmul)]
    is_residual = len(terms) == 2 and size_bytes(node) == max(map(size_bytes, terms))
    return node if is_residual else None


def _table(node: Node) -> Node | None:
    """Follow `node` through its scaling and casts, and return the end if that is only broadcast."""
    readers = [*users_through_views(node)]
    operation = operation_of(readers[0]) if len(readers) == 1 else None
    if operation and operation.kind is Kind.POINTWISE and len(operation.operands) == 1:
        return _table(readers[0])
    least = _TABLE_REPEATS * element_count(node)
    is_broadcast = all(is_tensor(each) and element_count(each) >= least for each in readers)
    return node if readers and least and is_broadcast else None
