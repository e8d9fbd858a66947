"""Quantizes an input once for all the W8A8 layers that read it, such as Q, K and V.

Those layers can then share a kernel. Calibration gives them equal static scales, but a graph cannot
know that, so they all take the largest, which clips no more than any of them would.
"""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from epifuse.api.quantize import quantize
from epifuse.backend.graph.dynamo_nodes import insert_call, may_write


def _quantize_input(
    x: Tensor, format: str, block: list[int] | None, scale: Tensor | None
) -> Tensor:
    sizes = None if block is None else (block[0], block[1])
    return quantize(x, format, sizes, scale=None if scale is None else scale.float().reshape(()))


# This is `ef.quantize`, for a result that only a matmul reads. `scale` has one element.
torch.library.define(
    "epifuse::quantize_input", "(Tensor x, str format, int[]? block, Tensor? scale) -> Tensor"
)
torch.library.impl("epifuse::quantize_input", "CompositeImplicitAutograd", _quantize_input)
QUANTIZE_INPUT = torch.ops.epifuse.quantize_input.default


def share_quantized_inputs(module: GraphModule) -> None:
    """Merge the calls of `epifuse::quantize_input` that quantize one tensor in one way."""
    for submodule in module.modules():
        if isinstance(submodule, GraphModule):
            firsts: dict[tuple[object, ...], Node] = {}
            for node in submodule.graph.find_nodes(op="call_function", target=QUANTIZE_INPUT):
                x, format, block, scale = node.args
                first = firsts.setdefault(key := (x, format, str(block), scale is None), node)
                if first is not node and _may_merge(first, node):
                    _merge(first, node)
                else:
                    firsts[key] = node
            if firsts:
                submodule.recompile()


def _may_merge(first: Node, later: Node) -> bool:
    """Whether the operands of `later` exist, and have their final values, at `first`."""
    operands, node = later.all_input_nodes, first
    while (node := node.next) is not later:
        changes_grad_mode = "grad_enabled" in str(node.target)
        if node in operands or changes_grad_mode or may_write(node, operands):
            return False
    return True


def _merge(first: Node, later: Node) -> None:
    if later.args[3] is not None:
        first.update_arg(3, insert_call(first, torch.maximum, first.args[3], later.args[3]))
    later.replace_all_uses_with(first)
    later.graph.erase_node(later)
