"""Replaces a linear layer and its cross-entropy with the fused loss, which stores no logits.

This rewrites Dynamo's graph, ahead of autograd, because it changes what the backward pass saves.
"""

import logging
import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from epifuse.backend.dynamo_nodes import (
    bound,
    called_name,
    example,
    insert_call,
    may_write,
)
from epifuse.backend.logits import Logits, Step, follow, path_to
from epifuse.backend.roles import Unfusable
from epifuse.backend.sizes import hints
from epifuse.backend.target import Target
from epifuse.dispatch.args.config_json import config_text
from epifuse.formats.numerics.dtypes import dtype_name
from epifuse.formats.numerics.recipes import VALUE_DTYPES
from epifuse.loss import op  # noqa: F401 (it defines the operator)
from epifuse.loss.chunks import chunk_rows
from epifuse.plan.config import Config
from epifuse.torch_compat import FakeTensor

# A linear layer's node, and None if it was fused, or else why it was not.
Outcome = tuple[Node, str | None]

_log = logging.getLogger(__name__)

_LOSSES = ("cross_entropy", "nll_loss")
_PARAMETERS = (
    *("input", "target", "weight", "size_average", "ignore_index"),
    *("reduce", "reduction", "label_smoothing"),
)
_FUSED_LOSS = torch.ops.epifuse.linear_cross_entropy.default

# The fused loss takes this long on the host, and this much more for each chunk of tokens.
_HOST_US, _HOST_US_PER_CHUNK = 500, 700
_EXPOSED_SHARE = 0.5  # of that time; the rest passes while the GPU finishes earlier layers
_FLOPS_PER_US = 600e6
# Fusing saves about three passes over the logits. It adds about four and a half over the weight's
# gradient, which each chunk adds to, and the backward pass scales.
_LOGIT_PASSES, _GRADIENT_PASSES = 3, 4.5
_WIDEST_RECOMPUTED = 1024  # with a larger K, a fourth matmul takes longer than the saved passes


def fuse_cross_entropy(module: GraphModule, config: Config) -> list[Outcome]:
    """Fuse each loss in `module` that follows a linear layer, and say what became of each layer.

    A layer's node has its matmul's M, N and K in `meta["sizes"]`, since fusing erases the node.
    """
    outcomes: list[Outcome] = []
    for submodule, is_checkpointed in _with_checkpoints(module, is_checkpointed=False):
        for loss in [*submodule.graph.nodes]:
            if not (path := _path_to_loss(loss)):
                continue
            *tokens, classes = hints(example(path[0]).shape)
            width = hints(example(bound(path[0], "input")["input"]).shape)[-1]
            path[0].meta["sizes"] = math.prod(tokens), classes, width
            try:
                _fuse(loss, follow(path), config, is_checkpointed)
                submodule.recompile()
                outcomes.append((path[0], None))
            except Unfusable as refusal:
                outcomes.append((path[0], str(refusal)))
            except Exception as error:  # the loss is replaced last, so the graph is still right
                _log.warning("Left %s to Inductor, after an error in epifuse.", loss, exc_info=True)
                outcomes.append((path[0], f"of an error in epifuse: {error!r}"))
    return outcomes


def keep_losses(joint_graph: Graph) -> None:
    """Exempt fused losses from activation checkpointing.

    Such a loss saves one number for each token, and its backward pass recomputes the logits.
    """
    for node in joint_graph.find_nodes(op="call_function", target=_FUSED_LOSS):
        wants_early_gradients = any(node.args[-1])
        if "recompute" in node.meta and not wants_early_gradients:
            for part in node, *node.users:
                part.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _with_checkpoints(
    module: GraphModule, is_checkpointed: bool
) -> Iterator[tuple[GraphModule, bool]]:
    """Yield `module`, and the bodies of its activation checkpoints."""
    yield module, is_checkpointed
    for node in module.graph.nodes:
        if getattr(node.target, "__name__", None) == "tag_activation_checkpoint":
            yield from _with_checkpoints(getattr(module, node.args[0].target), is_checkpointed=True)


def _path_to_loss(node: Node) -> list[Node]:
    functions = (getattr(torch.nn.functional, name) for name in _LOSSES)
    if not any(node.target is function for function in functions) or example(node) is None:
        return []
    return path_to(bound(node, *_PARAMETERS)["input"])


def _fuse(loss: Node, logits: Logits, config: Config, is_checkpointed: bool) -> None:
    """Replace `loss`. Raises `Unfusable`, with the graph unchanged, if the loss should stay."""
    arguments = bound(loss, *_PARAMETERS)
    target = Target.of(example(loss).device, config)
    if target is None:
        raise Unfusable(f"there are no fused kernels for {example(loss).device}")
    _check_meaning(loss, logits, arguments)
    reduction = arguments.get("reduction", "mean")
    # Gradients that are computed along with the loss must be kept, which checkpointing is to avoid.
    is_early = reduction != "none" and not is_checkpointed
    trains = example(loss).requires_grad
    if not target.fuses_regardless:
        _check_speed(logits, trains, is_early, is_checkpointed)

    x, weight, bias, softcap = _operands(loss, logits)
    if not trains:  # the layer may have run under `no_grad`, and the loss outside it
        x, weight, bias = (item and insert_call(loss, "detach", item) for item in (x, weight, bias))
    early = [
        bool(is_early and trains and item and example(item).requires_grad)
        for item in (logits.x, logits.weight, logits.bias)
    ]
    results = insert_call(
        loss,
        _FUSED_LOSS,
        *(x, weight, bias),
        insert_call(loss, "long", insert_call(loss, "flatten", arguments["target"])),
        arguments.get("weight"),
        arguments.get("ignore_index", -100),
        reduction,
        arguments.get("label_smoothing", 0.0),
        softcap,
        example(logits.nodes[0]).dtype,  # autocast's, if it was on
        config_text(config),
        early,
    )
    result = insert_call(loss, operator.getitem, results, 0)
    if reduction == "none":
        result = insert_call(loss, "view_as", result, arguments["target"])
    loss.replace_all_uses_with(insert_call(loss, "to", result, example(loss).dtype))
    loss.graph.erase_node(loss)
    _erase(logits)


def _check_meaning(loss: Node, logits: Logits, arguments: dict[str, Any]) -> None:
    """Raise `Unfusable` unless the fused loss would compute the same as `loss`."""
    tensors = [*logits.operands, *filter(None, map(arguments.get, ("target", "weight")))]
    if any(type(example(tensor)) is not FakeTensor for tensor in tensors):
        raise Unfusable("one of its tensors is of a subclass, or is under a transform such as vmap")
    if any(example(tensor).layout != torch.strided for tensor in tensors):
        raise Unfusable("one of its tensors is sparse")
    for node in *logits.operands, logits.nodes[0], loss:
        if example(node).dtype not in VALUE_DTYPES:
            raise Unfusable(f"it computes in {dtype_name(example(node).dtype)}")
    if example(arguments["target"]).is_floating_point():
        raise Unfusable("the loss's targets are probabilities")
    if any(arguments.get(name) is not None for name in ("size_average", "reduce")):
        raise Unfusable("the loss is given the deprecated `size_average` or `reduce`")
    if logits.class_axis != 1:
        raise Unfusable("the loss does not take the layer's outputs as its classes")
    if called_name(loss) == "nll_loss" and not logits.is_normalized:
        raise Unfusable("its results go to `nll_loss` without a `log_softmax`")
    if any(0 in hints(example(node).shape) for node in (logits.x, *logits.nodes)):
        raise Unfusable("it is empty, or its sizes depend on a tensor's values")
    nodes = [*loss.graph.nodes]
    if any(node.target is torch.autograd.grad for node in nodes):
        raise Unfusable("the graph takes gradients itself, perhaps of the second order")
    between = nodes[nodes.index(logits.nodes[0]) : nodes.index(loss)]
    if any(may_write(node, logits.operands) for node in between if node not in logits.nodes):
        raise Unfusable("one of its operands may be written to before the loss")
    if example(loss).requires_grad and not all(example(n).requires_grad for n in logits.nodes):
        raise Unfusable("only a bias that is added after it has a gradient")


def _check_speed(logits: Logits, trains: bool, is_early: bool, is_checkpointed: bool) -> None:
    """Raise `Unfusable` if the fused loss is estimated to be slower than Inductor's."""
    _, classes, width = logits.nodes[0].meta["sizes"]
    tokens = math.prod(hints(example(logits.nodes[-1]).shape)) // classes
    dtype, weight = example(logits.nodes[0]).dtype, example(logits.weight)
    if dtype.itemsize > 2 or width % 8:
        raise Unfusable("the fused loss is fast only in 16 bits, with a K that is a multiple of 8")
    gradients = trains * sum(example(node).requires_grad for node in (logits.x, logits.weight))
    chunks = math.ceil(tokens / chunk_rows(tokens, classes)) if trains else 0
    gpu_us = 2 * tokens * classes * width * (1 + gradients) / _FLOPS_PER_US
    if gpu_us < _EXPOSED_SHARE * (_HOST_US + chunks * _HOST_US_PER_CHUNK):
        raise Unfusable("the loss is so small that launching its fused kernels would take longer")
    if trains and not (is_early or is_checkpointed) and width > _WIDEST_RECOMPUTED:
        raise Unfusable("a loss for each token would have to compute the logits twice")
    gradient_bytes = width * (2 if weight.dtype == torch.bfloat16 else 4)
    is_short = _LOGIT_PASSES * tokens * dtype.itemsize < _GRADIENT_PASSES * gradient_bytes
    if trains and weight.requires_grad and is_short:
        raise Unfusable("with so few tokens, storing the logits is faster than the fused loss")


def _operands(loss: Node, logits: Logits) -> tuple[Any, Any, Any, float | None]:
    """Add the nodes for the fused loss's `x`, weight and bias. Return those, and its soft cap."""
    x, weight, bias = logits.x, logits.weight, logits.bias
    width = _size(loss, x, -1)
    for node, step in logits.rearranged:
        if step is Step.RESHAPE:
            sizes = [_size(loss, node, dim) for dim in range(example(node).dim() - 1)]
            x = insert_call(loss, "reshape", x, [*sizes, width])
        else:
            x = insert_call(loss, node.target, x, *node.args[1:], **node.kwargs)
    x = insert_call(loss, "flatten", insert_call(loss, "movedim", x, 1, -1), 0, -2)
    if logits.is_weight_transposed:
        weight = insert_call(loss, "t", weight)

    scale, softcap = 1.0, None
    factors = logits.inner_factors
    if logits.outer_factors is not None:
        # a * tanh(b * z) is the soft cap of |a| on a * b * z. A kernel has its cap compiled in.
        outer = _product(logits.outer_factors)
        scale, softcap, factors = outer * _product(factors), abs(outer), []
    scale *= _product([factor for factor in factors if not isinstance(factor[0], Node)])
    factors = [factor for factor in factors if isinstance(factor[0], Node)]
    for factor, exponent in factors if math.isclose(scale, 1) else [(scale, 1), *factors]:
        apply = operator.mul if exponent == 1 else operator.truediv
        x = insert_call(loss, apply, x, factor)
        bias = bias and insert_call(loss, apply, insert_call(loss, "float", bias), factor)
    return x, weight, bias, softcap


def _product(factors: list[tuple[Any, int]]) -> float:
    """Multiply `factors`. This guards on the value of any that is symbolic."""
    return math.prod(float(example(factor)) ** exponent for factor, exponent in factors)


def _size(before: Node, tensor: Node, dim: int) -> Node | int:
    size = example(tensor).shape[dim]
    return size if isinstance(size, int) else insert_call(before, "size", tensor, dim)


def _erase(logits: Logits) -> None:
    """Erase the logits' nodes. If a shape is still read, an empty tensor replaces the layer."""
    linear, *rest = logits.nodes
    for node in reversed(rest):
        if not node.users:
            node.graph.erase_node(node)
    if linear.users:
        sizes = [_size(linear, logits.x, dim) for dim in range(example(linear).dim() - 1)]
        sizes.append(_size(linear, logits.weight, int(logits.is_weight_transposed)))
        dtype = example(linear).dtype
        linear.replace_all_uses_with(insert_call(linear, "new_empty", logits.x, sizes, dtype=dtype))
    linear.graph.erase_node(linear)
