"""Lets a graph return the logits of a fused loss, at no cost to a backward pass that ignores them.

A compiled backward pass takes a gradient for each output that requires one, and autograd makes
zeros for any that it lacks. So the graph returns the logits detached, with the layer's operands,
and an autograd node outside it joins them again. That node runs only if the logits get a gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from epifuse.backend.graph.dynamo_nodes import (
    called_name,
    example,
    insert_call,
    may_write,
    shares_memory,
    tensors_of,
)
from epifuse.backend.graph.roles import Unfusable
from epifuse.backend.rewrites.logits import Logits
from epifuse.routes.loss_rows import VECTOR
from epifuse.routes.reference import without_autocast

_TRANSPOSES = ("t", "T", "mT", "numpy_T")


class ReturnedLogits(NamedTuple):
    """Where a graph's detached logits are, and what they were computed from."""

    positions: list[int]  # among the outputs
    weight: int  # its position among the inputs
    is_weight_transposed: bool
    operands: slice  # the outputs that were added: any copy of the weight, `x`, and any bias
    has_weight_copy: bool
    softcap: float | None


def check_returnable(logits: Logits, returned: Node) -> None:
    """Raise `Unfusable` unless the node `returned` can be detached and joined again."""
    if not torch.is_grad_enabled():  # an operand that views an input would come back detached
        raise Unfusable("the graph returns its logits, and is called under `no_grad`")
    nodes = [*returned.graph.nodes]
    later = (node for node in nodes[nodes.index(logits.nodes[0]) : -1] if node not in logits.nodes)
    if any(may_write(node, logits.operands) for node in later):
        raise Unfusable("the graph returns its logits, and may write to one of its operands")
    if _has_view_without_gradient(nodes, logits.operands):
        raise Unfusable("the graph returns its logits, and views an operand under `no_grad`")
    weight, _ = _weight_input(logits)
    is_detached = example(weight).requires_grad != example(logits.weight).requires_grad
    if weight.op != "placeholder" or is_detached:
        raise Unfusable("the graph returns its logits, and computes its weight")
    if example(returned).shape[-1] % VECTOR:
        raise Unfusable(f"the graph returns its logits, whose rows are not a multiple of {VECTOR}")


def _has_view_without_gradient(nodes: Sequence[Node], operands: Sequence[Node]) -> bool:
    """Whether a view of an operand was taken under `no_grad`, which stops its gradient.

    Such a view claims to require a gradient. As a result of the graph it would really pass one on.
    """
    inputs = {id(example(node)) for node in nodes if node.op == "placeholder"}
    views = (view for node in nodes if shares_memory(node, operands) for view in tensors_of(node))
    return any(view.requires_grad and view.is_leaf and id(view) not in inputs for view in views)


def _weight_input(logits: Logits) -> tuple[Node, bool]:
    """Return the weight before any transposes, and whether it is (K, classes) there."""
    weight: Any = logits.weight
    is_transposed = logits.is_weight_transposed
    while called_name(weight) in _TRANSPOSES:
        weight, is_transposed = weight.args[0], not is_transposed
    return weight, is_transposed


def return_detached(
    logits: Logits,
    returned: Node,
    detached: Node,
    loss_operands: tuple[Node, Node, Node | None],
    softcap: float | None,
) -> ReturnedLogits:
    """Have the graph return `detached` in place of `returned`, and operands after the rest.

    `loss_operands` are the fused loss's `x`, weight and bias. If that weight is a copy, as under
    autocast, the gradient must read the copy, since the user may overwrite the original.
    """
    x, used_weight, bias = loss_operands
    operands = [x, *filter(None, [bias])]
    if has_weight_copy := not shares_memory(used_weight, [logits.weight]):
        operands.insert(0, insert_call(detached, "detach", used_weight))
    output: Any = returned.graph.output_node()
    results = [*output.args[0]]
    positions = [position for position, result in enumerate(results) if result is returned]
    output.args = ((*(detached if item is returned else item for item in results), *operands),)
    weight, is_transposed = _weight_input(logits)
    position = returned.graph.find_nodes(op="placeholder").index(weight)
    added = slice(len(results), len(results) + len(operands))
    return ReturnedLogits(positions, position, is_transposed, added, has_weight_copy, softcap)


def reattaching(
    compiled: Callable[..., Any], returned: Sequence[ReturnedLogits]
) -> Callable[..., Any]:
    """Return a function with the outputs that the graph had before `return_detached`."""

    def run(*inputs: Any) -> Any:
        outputs = [*compiled(*inputs)]
        with torch.enable_grad():  # the graph may have ended by turning it off
            for each in returned:
                weight = inputs[each.weight].T if each.is_weight_transposed else inputs[each.weight]
                operands = outputs[each.operands]
                used_weight = operands.pop(0) if each.has_weight_copy else weight.detach()
                detached = outputs[each.positions[0]]
                logits = _Reattach.apply(detached, each.softcap, used_weight, weight, *operands)  # type: ignore[no-untyped-call]
                for position in each.positions:
                    outputs[position] = logits
        return outputs[: returned[0].operands.start]

    return run if returned else compiled


class _Reattach(torch.autograd.Function):
    """Gives logits that are already computed the gradient of their linear layer and soft cap."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        softcap: float | None,
        used_weight: Tensor,
        weight: Tensor,
        x: Tensor,
        *bias: Tensor,
    ) -> Tensor:
        """`weight` gets the gradient, and `used_weight` has its values in the dtype of `x`."""
        ctx.softcap, ctx.dtype, ctx.classes = softcap, x.dtype, len(weight)
        if softcap is None:  # save no more than eager PyTorch, so that the rest may be changed
            ctx.save_for_backward(
                used_weight if x.requires_grad else None, x if weight.requires_grad else None
            )
        else:
            ctx.save_for_backward(used_weight, x, *bias)
        return logits.detach()  # autograd would forbid writing to an input that is returned

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, x, *bias = ctx.saved_tensors
        _, _, _, of_weight, of_x, *of_bias = ctx.needs_input_grad
        with without_autocast(grad.device):
            grad = grad.reshape(-1, ctx.classes)
            if ctx.softcap is not None:
                uncapped = F.linear(x, weight, *(item.to(x.dtype) for item in bias))
                grad = torch.ops.aten.tanh_backward(grad, (uncapped / ctx.softcap).tanh())
            grad = grad.to(ctx.dtype)
            return (
                *(None, None, None),
                grad.T @ x if of_weight else None,
                grad @ weight if of_x else None,
                *(grad.sum(0, dtype=torch.float32) if wanted else None for wanted in of_bias),
            )
