"""Steers the choice of the tensors that a training graph saves for its backward pass.

PyTorch's partitioner takes a matmul's result to be in memory, and the residual stream to be cheap
to recompute from it. Once the addition is fused, the opposite holds: the sum is stored, and saving
the matmul's result would cost another store. A table that an epilogue loads, such as RoPE's
cosines, is stored too, and Inductor would compute it again for each head and each sequence.

A maximum's gradient goes to the elements that equal it. They must not be computed again, since an
epilogue and Inductor may differ in the last bit, and then none would be equal.
"""

import itertools
import operator

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from epifuse.backend.forms.matmuls import matmul_of
from epifuse.backend.graph.fp8_operators import FP8_MM
from epifuse.backend.graph.identities import define_identity, read_through
from epifuse.backend.graph.operations import (
    CAST,
    Kind,
    element_count,
    is_forward,
    is_tensor,
    operation_of,
    operator_name,
    size_bytes,
    users,
    users_through_views,
    value,
)
from epifuse.backend.target import Target
from epifuse.plan.config import Config

aten = torch.ops.aten

_STORED = define_identity("stored")
_COSTLY = (aten.sin.default, aten.cos.default, aten.exp.default)
_RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
_TABLE_REPEATS = 8  # a table is broadcast at least this many times
# These operators can return some of their operand's elements, which their gradients search for.
_SELECTIONS = (
    *("amax", "amin", "aminmax", "max", "min", "median", "nanmedian"),
    *("scatter_reduce", "index_reduce", "segment_reduce"),
)


def mark_stored_values(joint_graph: Graph, config: Config) -> None:
    """Mark the residual stream, the tables and the operands of maxima as stored."""
    stored, searched = [], []
    for node in joint_graph.nodes:
        if is_forward(node):
            stored.append(_table(node) if node.target in _COSTLY else None)
            stored.append(_residual_sum(node) if matmul_of(node) or node.target is FP8_MM else None)
        elif node.target is aten.eq.Tensor:
            searched.append(_searched(node))
    free = (
        node
        for node in filter(None, stored)
        if "recompute" not in node.meta and all(reader.op != "output" for reader in node.users)
    )
    for node in dict.fromkeys([*free, *filter(None, searched)]):
        if Target.of(value(node).device, config):
            readers = [reader for reader in node.users if reader.op != "output"]
            read_through(_STORED, node, readers, before=node.next)


def remove_marks(graph: Graph) -> None:
    """Undo `mark_stored_values` in a forward or backward graph."""
    for node in graph.find_nodes(op="call_function", target=_STORED):
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)


def _searched(comparison: Node) -> Node | None:
    """Return the forward value in which the backward node `comparison` searches for a maximum."""
    sides = []
    for node in comparison.all_input_nodes:
        while not is_forward(node) and node.all_input_nodes:
            node = node.all_input_nodes[0]
        sides.append(node)
    for elements, selected in itertools.permutations(sides, 2):
        if elements.op == "call_function" and is_tensor(elements) and _is_kept_selection(selected):
            return elements
    return None


def _is_kept_selection(node: Node) -> bool:
    """Whether `node` is a maximum or the like, perhaps cast, that no checkpoint computes again."""
    while operator_name(node) not in _SELECTIONS:
        operation = operation_of(node)
        is_passed_on = operation and (operation.kind.is_view or operation.target is CAST)
        if not (is_passed_on or node.target is operator.getitem):
            return False
        node = node.all_input_nodes[0]
    return not is_recomputed(node)


def is_recomputed(node: Node) -> bool:
    """Whether a checkpoint has the backward pass compute this node of a joint graph again."""
    return node.meta.get("recompute") in _RECOMPUTED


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
