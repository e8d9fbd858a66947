"""Operators that copy their argument, and that PyTorch's compiler cannot see through.

Inductor does not remove an unknown operator. The partitioner neither recomputes one, nor expects it
to be fused. So such an operator steers what a training graph saves.
"""

from collections.abc import Iterable

import torch
from torch.fx import Node

from epifuse.backend.graph.edits import call
from epifuse.backend.graph.operations import value
from epifuse.torch_compat import OpOverload


def define_identity(name: str) -> OpOverload:
    """Define the operator `epifuse::<name>`, and return it."""
    qualified = f"epifuse::{name}"
    torch.library.define(qualified, "(Tensor x) -> Tensor")
    torch.library.impl(qualified, "default", torch.clone)
    torch.library.register_fake(qualified, torch.empty_like)
    torch.library.register_autograd(qualified, lambda _, grad: grad)
    operator: OpOverload = getattr(torch.ops.epifuse, name).default
    return operator


def read_through(identity: OpOverload, node: Node, readers: Iterable[Node], before: Node) -> None:
    """In a joint graph, have `readers` read `identity(node)` in place of `node`.

    The call goes ahead of the node `before`, and belongs to the forward pass.
    """
    copy = call(before, identity, node)
    copy.meta = {"val": value(copy), "partitioner_tag": "is_forward"}
    for reader in readers:
        reader.replace_input_with(node, copy)
