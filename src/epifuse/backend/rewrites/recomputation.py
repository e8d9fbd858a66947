"""Computes an MLP's hidden values again in the backward pass, instead of saving them.

A gated MLP saves both factors, for each other's gradients, and their product, for the next weight's
gradient. The epilogue that multiplies the product's gradient by each factor has loaded both, so one
more store gives the product back. That spares a fifth of a Llama layer's saved activations.

The epilogue that differentiates a GELU or SiLU has loaded its input, so it can likewise store the
activation's result again.
"""

from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from epifuse.backend.forms.matmuls import matmul_of
from epifuse.backend.graph.edits import call, dependents_before, erase_unused
from epifuse.backend.graph.operations import (
    CAST,
    element_count,
    is_forward,
    is_tensor,
    memory_order,
    operation_of,
    shape,
    size_bytes,
    users,
    value,
)
from epifuse.backend.rewrites.activations import BACKWARD_OF_ACTIVATION
from epifuse.backend.target import Target
from epifuse.plan.config import Config

aten = torch.ops.aten

Path = tuple[Node, ...]  # the views and casts that lead from a value, and last their reader


def recompute_products(joint_graph: Graph, config: Config) -> None:
    """Give the backward matmuls that read a gate's product a copy that the backward pass makes."""
    for product in joint_graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        if is_forward(product) and _has_like_operands(product):
            paths = _backward_paths(product, config)
            if paths and (use := _use_of_gradient(product)):
                _recompute(product, use, paths)


def recompute_one_activation(joint_graph: Graph, config: Config) -> None:
    """Have the backward pass compute the largest activation again, if a graph saves several.

    A fused call holds all its results at once, which can raise the backward pass's peak of memory
    by one tensor. Saving one activation less makes up for that tensor, and computing more of them
    again would cost a store each. Of activations with equal sizes, the first is chosen.
    """
    candidates = [
        (activation, backward, paths)
        for activation in joint_graph.nodes
        if activation.target in BACKWARD_OF_ACTIVATION and is_forward(activation)
        if (paths := _backward_paths(activation, config))
        if (backward := _backward_of(activation))
    ]
    if len(candidates) > 1:
        _recompute(*max(candidates, key=lambda candidate: size_bytes(candidate[0])))


def _backward_paths(node: Node, config: Config) -> list[Path]:
    """Return the paths from `node` into the backward pass, if it is saved for matmuls alone."""
    # Under a checkpoint, the forward epilogue runs again and stores the value anyway.
    if "recompute" in node.meta or not Target.of(value(node).device, config):
        return []
    paths = [*_paths(node)]
    is_for_matmuls = all(matmul_of(path[-1]) for path in paths)
    return [path for path in paths if is_for_matmuls and not is_forward(path[-1])]


def _backward_of(activation: Node) -> Node | None:
    """Return the node that differentiates `activation`, if that node's operands are alike."""
    (operand,), target = activation.all_input_nodes, BACKWARD_OF_ACTIVATION[activation.target]
    for user in operand.users:
        is_its_backward = user.target is target and user.args[1] is operand and not is_forward(user)
        if is_its_backward and _has_like_operands(user):
            return user
    return None


def _has_like_operands(result: Node) -> bool:
    """Whether `result` has two distinct operands, each with its shape, layout and dtype."""
    operands = [*filter(is_tensor, result.all_input_nodes)]
    forms = {
        (shape(node), element_count(node), memory_order(node), value(node).dtype)
        for node in (result, *operands)
    }
    return len(operands) == 2 and len(forms) == 1


def _paths(node: Node, start: Path = ()) -> Iterator[Path]:
    for user in users(node):
        operation = operation_of(user)
        if operation and (operation.kind.is_whole_view or operation.target is CAST):
            yield from _paths(user, (*start, user))
        else:
            yield *start, user


def _use_of_gradient(product: Node) -> Node | None:
    """Return the first of two backward nodes that multiply one gradient by each factor."""
    first, second = (
        {
            user.args[0]: user
            for user in factor.users
            if user.target is aten.mul.Tensor and user.args[1] is factor and not is_forward(user)
        }
        for factor in product.all_input_nodes
    )
    uses = (side[gradient] for gradient in first.keys() & second.keys() for side in (first, second))
    return min(filter(_has_like_operands, uses), default=None)


def _recompute(hidden: Node, use: Node, paths: list[Path]) -> None:
    """Compute `hidden` again beside `use`, which is a backward node that reads its gradient."""
    (first, *others), gradient = hidden.args, use.all_input_nodes[0]
    waiting = dependents_before([path[-1] for path in paths], use)
    if gradient in waiting:  # as in `product @ product.T`
        return
    # This selection is the first operand, but depends on the gradient. The partitioner must then
    # leave it to the backward pass, and fusion finds it among the readers of the gradient.
    always = call(use, aten.full.default, [], True, dtype=torch.bool, device=value(use).device)
    selection = call(use, aten.where.self, always, first, gradient)
    again = call(use, hidden.target, selection, *others, **hidden.kwargs)  # type: ignore[arg-type]
    for node in waiting:
        use.prepend(node)
    for *steps, matmul in paths:
        original, copy = hidden, again
        for step in steps:
            arguments = copy, *step.args[1:]
            original, copy = step, call(matmul, step.target, *arguments, **step.kwargs)  # type: ignore[arg-type]
        matmul.replace_input_with(original, copy)
        erase_unused([original])
