"""Removes a `cat` that only feeds matmuls, by multiplying its parts where they are.

The gradient of a fused QKV projection is such a `cat`, of attention's three gradients. The input's
gradient becomes a sum of three products, and the weight's gradient three matmuls with one operand
in common. Each of those is then one kernel again.
"""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from epifuse.backend.forms.matmuls import Matmul, matmul_of
from epifuse.backend.graph.edits import call, erase_unused, permuted, reshaped
from epifuse.backend.graph.operations import (
    Kind,
    arguments_of,
    element_count,
    nodes_in,
    operation_of,
    shape,
    users,
    value,
    viewed,
)
from epifuse.backend.graph.roles import Unfusable
from epifuse.backend.graph.sizes import Size, product
from epifuse.backend.target import Target
from epifuse.dispatch.args.operands import MAX_MATMULS
from epifuse.plan.config import Config

aten = torch.ops.aten

_PART_COLUMNS = 64  # each part is a multiple of this, and so has whole steps along K


class _Seam(NamedTuple):
    """Where the parts of a `cat` are in one of its views: the dimension, and each one's size."""

    dim: int
    sizes: tuple[Size, ...]


def split_joined_operands(graph: Graph, config: Config) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.cat.default):
        parts, tensor = nodes_in(node.args[0]), value(node)
        is_16_bit = tensor.dtype in (torch.bfloat16, torch.float16)
        if not (is_16_bit and Target.of(tensor.device, config) and _copies_a_stored_part(node)):
            continue
        dim = arguments_of(node)["dim"] % tensor.dim()
        seams = {node: _Seam(dim, tuple(shape(part)[dim] for part in parts))}
        try:
            readers = _readers(node, seams)
            if any(map(matmul_of, readers)):
                _rewrite(node, seams, readers)
        except Unfusable:
            continue


def _copies_a_stored_part(cat: Node) -> bool:
    """Whether some part is in memory anyway. Otherwise the `cat` is only where they are stored."""
    parts = nodes_in(cat.args[0])
    are_alike = all(value(part).dtype == value(cat).dtype and element_count(part) for part in parts)
    stored = (part for part in parts if not operation_of(viewed(part)))
    return 1 < len(parts) <= MAX_MATMULS and are_alike and any(stored)


def _readers(node: Node, seams: dict[Node, _Seam]) -> dict[Node, Node]:
    """Map each matmul or sum that reads a view of `node` to that view, and note the views' seams.

    Raises `Unfusable` if anything else needs the whole tensor.
    """
    readers, seam = {}, seams[node]
    for user in users(node):
        operation, matmul = operation_of(user), matmul_of(user)
        if operation and operation.kind is Kind.RESHAPE:
            seams[user] = _after_reshape(seam, node, user)
        elif operation and operation.kind is Kind.PERMUTE:
            order = [dim % value(node).dim() for dim in operation.arguments["dims"]]
            seams[user] = seam._replace(dim=order.index(seam.dim))
        elif user.target is aten.clone.default:
            seams[user] = seam
        elif (matmul and _can_split(matmul, node, seam)) or (
            user.target is aten.sum.dim_IntList and operation and seam.dim not in operation.dims
        ):
            readers[user] = node
            continue
        else:
            raise Unfusable("it is needed whole")
        for reader, view in _readers(user, seams).items():
            if reader in readers:
                raise Unfusable("it is multiplied by itself")
            readers[reader] = view
    return readers


def _after_reshape(seam: _Seam, old: Node, new: Node) -> _Seam:
    """Return the seam of `new`, if the parts are still whole ranges of one of its dimensions."""
    inner, span = (product(shape(old)[dim:]) for dim in (seam.dim + 1, seam.dim))
    for dim in reversed(range(value(new).dim())):
        if product(shape(new)[dim:]) == span:
            step = product(shape(new)[dim + 1 :])
            sizes = [part for size in seam.sizes if (part := size.times(inner).over(step))]
            if len(sizes) == len(seam.sizes):
                return _Seam(dim, tuple(sizes))
    raise Unfusable("its parts are interleaved")


def _can_split(matmul: Matmul, operand: Node, seam: _Seam) -> bool:
    """Whether the seam divides K of A, or else the small result of a weight's gradient."""
    are_whole = all(size.is_static and size.hint % _PART_COLUMNS == 0 for size in seam.sizes)
    if not are_whole or matmul.inputs.count(operand) > 1:
        return False
    if matmul.node.target is aten.addmm.default:
        return operand is matmul.a and seam.dim == 1 and matmul.alpha == matmul.beta == 1
    is_small = 2 * element_count(matmul.node) <= element_count(operand)
    along_k = seam.dim == (operand is matmul.a)
    return matmul.node.target is aten.mm.default and (operand is matmul.a if along_k else is_small)


def _rewrite(cat: Node, seams: dict[Node, _Seam], readers: dict[Node, Node]) -> None:
    parts = {cat: nodes_in(cat.args[0])}
    for view, (dim, sizes) in [*seams.items()][1:]:
        wholes = parts[view.all_input_nodes[0]]
        if view.target is aten.permute.default:
            order = [dim % value(view).dim() for dim in arguments_of(view)["dims"]]
            parts[view] = [permuted(view, part, order) for part in wholes]
        else:
            shapes = ((*shape(view)[:dim], size, *shape(view)[dim + 1 :]) for size in sizes)
            parts[view] = [*map(functools.partial(reshaped, view), wholes, shapes)]
    for reader, view in readers.items():
        reader.replace_all_uses_with(_by_parts(reader, view, parts[view], seams[view]))
    erase_unused([*readers, *(part for views in parts.values() for part in views)])


def _by_parts(reader: Node, view: Node, parts: list[Node], seam: _Seam) -> Node:
    """Add nodes that compute `reader` from the `parts` of its operand `view`."""
    matmul = matmul_of(reader)
    if not matmul or view is not matmul.a or seam.dim == 0:
        target: Any = reader.target
        calls = ([part if each is view else each for each in reader.args] for part in parts)
        results = [call(reader, target, *args, **reader.kwargs) for args in calls]
        operation = operation_of(reader)
        drops_dims = operation and value(reader).dim() < value(view).dim()
        dropped = sum(dim < seam.dim for dim in operation.dims) if operation and drops_dims else 0
        return call(reader, aten.cat.default, results, seam.dim - dropped)
    bounds = itertools.pairwise(itertools.accumulate((s.hint for s in seam.sizes), initial=0))
    terms = [
        call(reader, aten.mm.default, part, call(reader, aten.slice.Tensor, matmul.b, 0, *bound))
        for part, bound in zip(parts, bounds, strict=True)
    ]
    add = functools.partial(call, reader, aten.add.Tensor)
    return functools.reduce(add, [*terms, *filter(None, [matmul.bias])])
