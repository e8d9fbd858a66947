"""Keeps a graph from reading a tensor after the user's code has overwritten it.

Eager PyTorch often saves a copy, such as autocast's, or does not need the tensor at all. A program
may then change the original before the backward pass, as it does with a codebook or a queue.
Inductor removes such copies before it chooses what to save.

A *snapshot* is a copy that lasts until that choice is made. If it is saved it becomes a `clone`,
which Inductor keeps only if its source is an input or a result of the graph. Any other snapshot
is removed, and costs nothing.
"""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

from epifuse.backend.graph.aliases import storages
from epifuse.backend.graph.dynamo_nodes import (
    called_name,
    insert_call,
    shares_memory,
    takes_derivatives,
    tensors_of,
)
from epifuse.backend.graph.edits import call, fake_value, hoist
from epifuse.backend.graph.identities import define_identity, read_through
from epifuse.backend.graph.operations import CAST, is_forward, value
from epifuse.torch_compat.backend import remove_identities

aten = torch.ops.aten

SNAPSHOT = define_identity("snapshot")


def snapshot_clones(module: GraphModule) -> None:
    """In Dynamo's graph, keep each `clone` of an input until the choice of what to save."""
    nodes, inputs = [*module.graph.nodes], module.graph.find_nodes(op="placeholder")
    if takes_derivatives(module) or not any(item.requires_grad for item in tensors_of(*nodes)):
        return
    for clone in (node for node in nodes if called_name(node) == "clone"):
        if tensors_of(clone) and shares_memory(clone.all_input_nodes[0], inputs):
            readers = [*clone.users]
            snapshot = insert_call(clone, SNAPSHOT, clone)
            clone.append(snapshot)
            for reader in readers:
                reader.replace_input_with(clone, snapshot)
    if module.graph.find_nodes(op="call_function", target=SNAPSHOT):
        module.recompile()


def snapshot_overwritten_inputs(joint_graph: Graph) -> None:
    """Have the graph read a snapshot of each input that its forward pass overwrites."""
    for write in joint_graph.find_nodes(op="call_function", target=aten.copy_.default):
        original = write.all_input_nodes[0]
        is_forward_write = write.meta.get("partitioner_tag") == "must_be_in_forward"
        if original.op != "placeholder" or not is_forward_write:
            continue
        readers = [user for user in original.users if _reads_elements(user, original)]
        if any(map(is_forward, readers)) and _is_dense(original):
            read_through(SNAPSHOT, original, readers, before=min(readers))


def _reads_elements(user: Node, original: Node) -> bool:
    is_write = user.target is aten.copy_.default and user.args[0] is original
    return not is_write and user.op != "output" and bool(storages(user))


def _is_dense(node: Node) -> bool:
    """Whether a copy has the strides of `node`, so that the same views can be taken of it."""
    return bool(fake_value(SNAPSHOT, (node,), {}).stride() == value(node).stride())


def remove_identity_casts(joint_graph: Graph) -> None:
    """Remove the casts that change nothing, except those of the graph's inputs and results.

    Inductor leaves such a cast where it folds a round trip through fp32. The partitioner would save
    both the tensor and that copy.
    """
    output = joint_graph.output_node()
    user_storages = storages(*joint_graph.find_nodes(op="placeholder"), *output.all_input_nodes)
    casts = joint_graph.find_nodes(op="call_function", target=CAST)
    kept = [cast for cast in casts if storages(*cast.all_input_nodes) & user_storages]
    # Inductor keeps a copy of an input or of a result, if that copy is a result too.
    results: Any = output.args[0]
    output.args = (type(results)([*results, *kept]),)
    remove_identities(joint_graph)
    output.args = (output.args[0][: len(results)],)  # type: ignore[index]


def snapshot_copied_inputs(graph: Graph) -> None:
    """Where one input is copied to another, read it before the graph overwrites it.

    The writes to inputs come last, in the order of the inputs and not of the user's code. This
    snapshot stays, since Inductor would remove a `clone`.
    """
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    first_writes: dict[StorageWeakRef, Node] = {}
    for write in writes:
        target, source = write.all_input_nodes[0], write.all_input_nodes[-1]
        if earlier := [first_writes[each] for each in storages(source) if each in first_writes]:
            hoist([source], earlier[0])
            write.update_arg(1, call(earlier[0], SNAPSHOT, source))
        first_writes = dict.fromkeys(storages(target), write) | first_writes


def resolve_snapshots(graph: Graph) -> None:
    """After partitioning, turn each saved snapshot into a `clone`, and remove the others."""
    saved = storages(*graph.output_node().all_input_nodes)
    for node in graph.find_nodes(op="call_function", target=SNAPSHOT):
        (source,) = node.all_input_nodes
        is_saved = storages(node) & saved
        node.replace_all_uses_with(call(node, aten.clone.default, source) if is_saved else source)
        graph.erase_node(node)
