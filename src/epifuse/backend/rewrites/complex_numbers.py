"""Rewrites products of complex tensors in real arithmetic.

RoPE is often written as `view_as_real(view_as_complex(x) * freqs)`. Inductor generates no code for
complex numbers, so each such product would be a kernel of its own, between two casts. On the joint
graph, the rewrite also keeps the backward pass from saving complex tensors.
"""

from typing import Any, TypeGuard

import torch
from torch.fx import Graph, Node

from epifuse.backend.graph.edits import call, erase_unused, permuted
from epifuse.backend.graph.operations import is_tensor, operator_name, value
from epifuse.backend.graph.sizes import hints

aten = torch.ops.aten

_Parts = tuple[Node, Node]  # the real part and the imaginary part

_COPIES = (aten.clone.default, aten.alias.default, aten.detach.default, aten.resolve_conj.default)
_CONJUGATES = ("_conj", "conj_physical", "_conj_physical")
# Each of these treats the two parts alike, and its other arguments are not complex.
_REARRANGEMENTS = (
    *("view", "reshape", "_unsafe_view", "unsqueeze", "squeeze", "expand", "permute"),
    *("slice", "select", "index"),
)


def to_real_arithmetic(graph: Graph) -> None:
    """Replace each `view_as_real` of a product with a stack of its real and imaginary parts."""
    sources = {
        end: _ancestors(end.all_input_nodes[0])
        for end in graph.find_nodes(op="call_function", target=aten.view_as_real.default)
    }
    ends = [end for end, nodes in sources.items() if any(map(_is_product, nodes))]
    parts: dict[Node, _Parts] = {}
    for node in sorted(set().union(*map(sources.__getitem__, ends))):
        for operand in _complex_operands(node):
            if operand not in parts:
                parts[operand] = _stored_parts(node, operand)
        parts[node] = _computed_parts(node, parts)
    for end in ends:
        end.replace_all_uses_with(_stacked(end, parts[end.all_input_nodes[0]]))
    erase_unused(ends)


def _complex_operands(node: Node) -> list[Node]:
    return [item for item in node.all_input_nodes if is_tensor(item) and value(item).is_complex()]


def _is_product(node: Node) -> bool:
    """Whether the node multiplies two complex tensors of one dtype."""
    return node.target is aten.mul.Tensor and all(
        _is_true_tensor(item) and value(item).dtype == value(node).dtype for item in node.args
    )


def _is_true_tensor(item: Any) -> TypeGuard[Node]:
    """Whether `item` is a tensor, and not a Python number's conjugate, which is traced as one."""
    if not (isinstance(item, Node) and is_tensor(item)):
        return False
    return operator_name(item) not in _CONJUGATES or isinstance(item.args[0], Node)


def _ancestors(last: Node) -> set[Node]:
    """Return the nodes, from `last` backward, that can be computed in real arithmetic."""
    nodes, pending = set(), [last]
    while pending:
        node = pending.pop()
        is_known = (
            node.target in (aten.view_as_complex.default, *_COPIES)
            or (
                operator_name(node) in (*_CONJUGATES, *_REARRANGEMENTS)
                and node.target != aten.view.dtype
            )
            or _is_product(node)
        )
        if is_known and node not in nodes and getattr(node.target, "namespace", "") == "aten":
            nodes.add(node)
            pending += _complex_operands(node)
    return nodes


def _stored_parts(before: Node, tensor: Node) -> _Parts:
    """Return the parts of a complex tensor that is in memory, such as a table of frequencies."""
    if value(tensor).is_conj():
        tensor = call(before, aten.clone.default, tensor)
    return _unstacked(before, call(before, aten.view_as_real.default, tensor))


def _unstacked(before: Node, pairs: Node) -> _Parts:
    last = value(pairs).dim() - 1
    real, imaginary = (call(before, aten.select.int, pairs, last, index) for index in (0, 1))
    return real, imaginary


def _computed_parts(node: Node, parts: dict[Node, _Parts]) -> _Parts:
    """Add the real arithmetic for `node`, given the `parts` of its operands."""
    first, *others = node.args
    assert isinstance(first, Node)
    if node.target is aten.view_as_complex.default:
        return _unstacked(node, first)
    a, b = parts[first]
    if node.target in _COPIES:
        return a, b
    if operator_name(node) in _CONJUGATES:
        return a, call(node, aten.neg.default, b)
    if _is_product(node):
        c, d = parts[node.all_input_nodes[-1]]
        ac, bd, ad, bc = (
            call(node, aten.mul.Tensor, *pair) for pair in ((a, c), (b, d), (a, d), (b, c))
        )
        return call(node, aten.sub.Tensor, ac, bd), call(node, aten.add.Tensor, ad, bc)
    # A part has other strides than its complex tensor, so a view of it may need a copy.
    target = aten.reshape.default if operator_name(node).endswith("view") else node.target
    assert callable(target)
    real, imaginary = (call(node, target, part, *others, **node.kwargs) for part in (a, b))
    return real, imaginary


def _stacked(end: Node, parts: _Parts) -> Node:
    """Return the two parts side by side, laid out as `end` is, since views of it rely on that."""
    *strides, _ = hints(value(end).stride())
    last = len(strides)
    order = [*range(last)]
    if not value(end).is_contiguous():
        order.sort(key=lambda dim: -strides[dim])
    columns = [
        call(end, aten.unsqueeze.default, permuted(end, part, order), last) for part in parts
    ]
    pairs = call(end, aten.cat.default, columns, last)
    return permuted(end, pairs, [*map(order.index, range(last)), last])
