"""Computes a gate's product again in the backward pass, instead of saving it.

A gated MLP saves both factors, for each other's gradients, and their product, for the next weight's
gradient. The epilogue that multiplies the product's gradient by each factor has loaded both, so one
more store gives the product back. That spares a fifth of a Llama layer's saved activations.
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
    users,
    value,
)
from epifuse.backend.target import Target
from epifuse.plan.config import Config

aten = torch.ops.aten

Path = tuple[Node, ...]  # the views and casts that lead from a product, and last their reader


def recompute_products(joint_graph: Graph, config: Config) -> None:
    """Give the backward matmuls that read a gate's product a copy that the backward pass makes."""
    for product in joint_graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        # Under a checkpoint, the forward epilogue runs again and stores the product anyway.
        if "recompute" in product.meta or not (is_forward(product) and _has_like_factors(product)):
            continue
        paths = [*_paths(product)]
        backward = [path for path in paths if not is_forward(path[-1])]
        if not backward or not all(matmul_of(path[-1]) for path in paths):
            continue
        use = _use_of_gradient(product)
        if use and Target.of(value(product).device, config):
            _recompute(product, use, backward)


def _has_like_factors(product: Node) -> bool:
    """Whether `product` has two distinct factors, each with its shape, layout and dtype."""
    factors = [*filter(is_tensor, product.all_input_nodes)]
    forms = {
        (shape(node), element_count(node), memory_order(node), value(node).dtype)
        for node in (product, *factors)
    }
    return len(factors) == 2 and len(forms) == 1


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
    return min(filter(_has_like_factors, uses), default=None)


def _recompute(product: Node, use: Node, paths: list[Path]) -> None:
    (first, second), gradient = product.all_input_nodes, use.all_input_nodes[0]
    waiting = dependents_before([path[-1] for path in paths], use)
    if gradient in waiting:  # as in `product @ product.T`
        return
    # This selection is the first factor, but depends on the gradient. The partitioner must then
    # leave it to the backward pass, and fusion finds it among the readers of the gradient.
    always = call(use, aten.full.default, [], True, dtype=torch.bool, device=value(use).device)
    again = call(use, aten.mul.Tensor, call(use, aten.where.self, always, first, gradient), second)
    for node in waiting:
        use.prepend(node)
    for *steps, matmul in paths:
        original, copy = product, again
        for step in steps:
            arguments = copy, *step.args[1:]
            original, copy = step, call(matmul, step.target, *arguments, **step.kwargs)  # type: ignore[arg-type]
        matmul.replace_input_with(original, copy)
        erase_unused([original])
