"""Moves constant factors across matmuls, to where they cost nothing.

LoRA multiplies its tail by a constant. Forward, that keeps the tail out of its base matmul's
accumulator. Backward, it takes a pass over the gradient, which only matmuls then read. bf16 and
fp32 have so wide a range that the order of the factors cannot cause an overflow.
"""

import torch
from torch.fx import Graph, Node

from epifuse.backend.forms.matmuls import Matmul, matmul_of
from epifuse.backend.graph.edits import call
from epifuse.backend.graph.operations import (
    CAST,
    Kind,
    element_count,
    is_tensor,
    operation_of,
    users,
    users_through_views,
    value,
    viewed,
)
from epifuse.backend.target import Target
from epifuse.plan.config import Config

aten = torch.ops.aten


def move_scales(graph: Graph, config: Config) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        scaled, factor = node.args
        if type(factor) not in (int, float) or not 2**-16 <= abs(factor) <= 2**16:
            continue
        if not (isinstance(scaled, Node) and is_tensor(scaled)):  # `torch.mul` takes two numbers
            continue
        tensor = value(node)
        if (
            tensor.dtype not in (torch.bfloat16, torch.float32)
            or value(scaled).dtype != tensor.dtype
        ):
            continue
        if Target.of(tensor.device, config) and (
            _move_to_operand(node, factor) or _move_to_results(node, factor)
        ):
            node.replace_all_uses_with(scaled)
            graph.erase_node(node)


def _bare_matmul(node: Node) -> Matmul | None:
    matmul = matmul_of(node)
    is_bare = matmul and node.target in (aten.mm.default, aten.bmm.default)
    return matmul if is_bare and value(node).dtype != torch.float16 else None


def _move_to_operand(product: Node, factor: float) -> bool:
    """Scale the A of the matmul behind `product` instead, if A is much smaller than the result."""
    node = product
    while (operation := operation_of(node)) and (
        node is product or operation.kind is Kind.RESHAPE or operation.target is CAST
    ):
        node = operation.operands[0]
        if len([*users(node)]) > 1 or value(node).dtype not in (torch.bfloat16, torch.float32):
            return False
    matmul = _bare_matmul(node)
    # Only an A that an epilogue computes can be scaled for free.
    if not matmul or 4 * element_count(matmul.a) > element_count(node):
        return False
    if not matmul_of(viewed(matmul.a)):
        return False
    node.update_arg(0, call(node, aten.mul.Tensor, matmul.a, factor))
    return True


def _move_to_results(product: Node, factor: float) -> bool:
    """Scale the results of the matmuls that read `product` instead, if nothing else reads it."""
    readers = [*dict.fromkeys(users_through_views(product))]
    matmuls = [*filter(None, map(_bare_matmul, readers))]
    if len(matmuls) < len(readers) or any(viewed(m.a) is viewed(m.b) for m in matmuls):
        return False
    if 4 * sum(map(element_count, readers)) > element_count(product):
        return False
    for node in readers:
        later = [*node.users]
        scaled = call(node.next, aten.mul.Tensor, node, factor)
        for user in later:
            user.replace_input_with(node, scaled)
    return True
