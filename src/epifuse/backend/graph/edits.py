"""Adds, moves and removes the nodes of an ATen graph, and keeps their fake values up to date."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from epifuse.backend.graph.operations import is_tensor, shape, value
from epifuse.backend.graph.ordering import SEGMENT
from epifuse.backend.graph.roles import Unfusable
from epifuse.backend.graph.sizes import Shape, Size
from epifuse.torch_compat import tree_leaves
from epifuse.torch_compat.backend import computing_fake_values, trace_with_decompositions

aten = torch.ops.aten

# What a new node takes over from the node that it replaces: the user's source line, the stream, and
# whether activation checkpointing recomputes the node.
_INHERITED = (
    *("stack_trace", "nn_module_stack", "original_aten", "custom", "seq_nr"),
    *("recompute", "ac_graph_id", "partitioner_tag", SEGMENT),
)
_SIZE_OPERATORS = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}


def fake_value(target: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Return the result of `target`, for the fake values of the nodes among its arguments."""
    fake_args, fake_kwargs = map_arg((args, kwargs), lambda node: node.meta["val"])
    with computing_fake_values():
        return target(*fake_args, **fake_kwargs)


def call(before: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """Add a call of `target` ahead of the node `before`."""
    fake = fake_value(target, args, kwargs)
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta.update({key: before.meta[key] for key in _INHERITED if key in before.meta}, val=fake)
    return node


def inline(graph: Graph, node: Node, function: Callable[..., Any], args: Sequence[Any]) -> Node:
    """Replace `node` with the ATen operators that `function(*args)` runs, and return the last.

    The operators are decomposed as Inductor would have them.
    """
    inputs = [*dict.fromkeys(item for item in tree_leaves(args) if isinstance(item, Node))]

    def of_inputs(*values: Any) -> Any:
        return function(*map_arg(tuple(args), dict(zip(inputs, values, strict=True)).__getitem__))

    with computing_fake_values():
        traced = trace_with_decompositions(of_inputs, [*map(value, inputs)])
    traced.graph.eliminate_dead_code()
    copies = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True))
    with graph.inserting_before(node):
        result = graph.graph_copy(traced.graph, copies)
    assert isinstance(result, Node)
    for copy in set(copies.values()).difference(inputs):
        copy.meta.update({key: node.meta[key] for key in _INHERITED if key in node.meta})
    node.replace_all_uses_with(result)
    graph.erase_node(node)
    return result


def reshaped(before: Node, node: Node, sizes: Shape) -> Node:
    """Return `node` in the shape `sizes`."""
    if shape(node) == sizes:
        return node
    return call(before, aten.reshape.default, node, [size_node(before, s.expr) for s in sizes])


def permuted(before: Node, node: Node, order: Sequence[int]) -> Node:
    if list(order) == sorted(order):
        return node
    return call(before, aten.permute.default, node, list(order))


def size_node(before: Node, expr: Any) -> Any:
    """Return the size `expr` as an int, or as a node that computes it from the graph's inputs."""
    if isinstance(expr, int) or expr.is_Integer:
        return int(expr)
    inputs = before.graph.find_nodes(op="placeholder")
    for node in inputs:
        if isinstance(size := node.meta.get("val"), torch.SymInt) and Size.of(size).expr == expr:
            return node
    for node in filter(is_tensor, inputs):
        for dim, size in enumerate(shape(node)):
            if size.expr == expr:
                return call(before, aten.sym_size.int, node, dim)
    if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
        combine, parts = operator.mul, [expr.base] * int(expr.exp)
    elif (name := type(expr).__name__) in _SIZE_OPERATORS:
        combine, parts = _SIZE_OPERATORS[name], expr.args
    else:
        raise Unfusable(f"the size {expr} does not follow from the graph's inputs")
    nodes = [size_node(before, part) for part in parts]
    return functools.reduce(functools.partial(call, before, combine), nodes)


def hoist(nodes: Iterable[Node], before: Node) -> None:
    """Move those of `nodes` that follow `before` ahead of it, with whatever they depend on."""
    late, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) > before and node not in late:
            late.add(node)
            pending += node.all_input_nodes
    for node in sorted(late):
        before.prepend(node)


def sink(nodes: Iterable[Node], before: Node) -> None:
    """Move whatever depends on `nodes` and is ahead of `before`, to just ahead of `before`."""
    readers = [user for node in nodes for user in node.users]
    for node in dependents_before(readers, before):
        before.prepend(node)


def dependents_before(nodes: Iterable[Node], end: Node) -> list[Node]:
    """Return `nodes` and whatever depends on them, as far as they are ahead of `end`, in order."""
    early, pending = set(), [*nodes]
    while pending:
        if (node := pending.pop()) < end and node not in early:
            early.add(node)
            pending += node.users
    return sorted(early)


def erase_unused(nodes: Iterable[Node]) -> None:
    """Erase those of `nodes` that have no user, and then the nodes that only they used."""
    pending, erased = list(nodes), set()
    while pending:
        node = pending.pop()
        if node in erased or node.users or node.op != "call_function" or node.is_impure():
            continue
        pending += node.all_input_nodes
        erased.add(node)
        node.graph.erase_node(node)
