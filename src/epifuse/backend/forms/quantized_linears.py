"""Turns `F.linear(x, weight)` and `x @ weight.T` into fused calls, if the weight is a QTensor.

PyTorch's operators see a QTensor's dequantized values. So this rewrites Dynamo's graph, where the
weight is still one tensor. `explicit` later gives each call its epilogue.
"""

import logging

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from epifuse.api.matmul import matmul
from epifuse.backend.graph.dynamo_nodes import (
    bound,
    called_name,
    example,
    insert_call,
    takes_derivatives,
)
from epifuse.backend.target import Target
from epifuse.dispatch.args.config_json import config_from_text, config_text
from epifuse.formats.qtensor import QTensor
from epifuse.plan.config import Config
from epifuse.torch_compat import FakeTensor

_log = logging.getLogger(__name__)


def _linear(x: Tensor, b: Tensor, bias: Tensor | None, config: str) -> Tensor:
    epilogue = () if bias is None else (torch.add, bias)
    return matmul(x, b, *epilogue, config=config_from_text(config))  # type: ignore[no-any-return]


# A graph that calls an operator can be cached, unlike one that calls a Python function.
torch.library.define("epifuse::linear", "(Tensor x, Tensor b, Tensor? bias, str config) -> Tensor")
torch.library.impl("epifuse::linear", "CompositeImplicitAutograd", _linear)


def fuse_quantized_linears(module: GraphModule, config: Config) -> None:
    """Replace the linear layers of `module` whose weights are frozen QTensors."""
    if takes_derivatives(module):
        return
    for submodule in module.modules():
        if isinstance(submodule, GraphModule):
            layers = [node for node in submodule.graph.nodes if _is_quantized_layer(node, config)]
            for node in layers:
                _replace(node, config)
            if layers:
                submodule.recompile()


def _operands(node: Node) -> tuple[Node, Node, Node | None]:
    arguments = bound(node, "input", "weight", "bias")
    weight = arguments.get("weight") or arguments.get("other") or arguments["mat2"]
    return arguments["input"], weight, arguments.get("bias")


def _is_quantized_layer(node: Node, config: Config) -> bool:
    if called_name(node) not in ("linear", "matmul", "mm") or "out" in node.kwargs:
        return False
    x, weight, bias = map(example, _operands(node))
    if type(weight) is not QTensor or weight.dim() != 2 or weight.requires_grad:
        return False
    is_plain = type(x) is FakeTensor and x.dim() > 1 and x.layout == torch.strided
    has_plain_bias = bias is None or (type(bias) is FakeTensor and bias.dim() == 1)
    is_narrow = example(node).dtype in (torch.bfloat16, torch.float16)
    return is_plain and has_plain_bias and is_narrow and bool(Target.of(x.device, config))


def _replace(node: Node, config: Config) -> None:
    x, weight, bias = _operands(node)
    try:
        a = insert_call(node, "to", x, example(node).dtype)  # autocast's, if it was on
        b = insert_call(node, "t", weight) if called_name(node) == "linear" else weight
        fused = insert_call(node, torch.ops.epifuse.linear.default, a, b, bias, config_text(config))
    except Exception:  # the call refuses the weight, perhaps for blocks that do not run along K
        _log.info("Left %s to multiply by a dequantized weight.", node, exc_info=True)
        return
    node.replace_all_uses_with(fused)
    node.graph.erase_node(node)
