"""Traced tensors, each held as a function from a place in the accumulator to a node.

Views then cost nothing: they only change which axis each dimension of an input runs along.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from epifuse.program.dtypes import compute_dtype
from epifuse.program.graph import Axes, Builder, Node
from epifuse.program.rules import Operand, Term
from epifuse.program.steps import StepError, refuse
from epifuse.program.table import OPS

Shape = tuple[int, ...]


def natural_axes(shape: Shape) -> Axes:
    """Where broadcasting puts each dimension."""
    return tuple(None if size == 1 else dim - len(shape) for dim, size in enumerate(shape))


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    sizes = []
    for dim in range(-max(map(len, shapes)), 0):
        distinct = {shape[dim] for shape in shapes if len(shape) >= -dim} - {1}
        if len(distinct) > 1:
            raise StepError(
                f"shapes {' and '.join(map(str, shapes))} do not broadcast. A per-column tensor "
                "has shape (N,), a per-row one (M, 1)",
                ValueError,
            )
        sizes.append(distinct.pop() if distinct else 1)
    return tuple(sizes)


class Value:
    def __init__(self, shape: Shape, dtype: torch.dtype, build: Callable[[Axes], int]) -> None:
        self.shape = shape
        self.dtype = dtype
        self._build = functools.cache(build)
        # Building now keeps the recursion shallow, and fails at the step that is to blame.
        self.node = self._build(natural_axes(shape))

    def at(self, axes: Axes) -> int:
        """The node for this value when it is broadcast to dimensions that run along `axes`."""
        own = axes[len(axes) - len(self.shape) :]
        pairs = zip(own, self.shape, strict=True)
        return self._build(tuple(None if size == 1 else axis for axis, size in pairs))

    def permuted(self, dims: Sequence[int]) -> "Value":
        order = [dim % len(self.shape) for dim in dims]
        return Value(
            tuple(self.shape[dim] for dim in order),
            self.dtype,
            lambda axes: self.at(tuple(axes[order.index(dim)] for dim in range(len(order)))),
        )

    def reshaped(self, shape: Shape) -> "Value":
        if [size for size in shape if size != 1] != [size for size in self.shape if size != 1]:
            raise refuse(
                f"it turns shape {self.shape} into {shape}, and an epilogue can only add or drop "
                "dimensions of size 1. Reshape or slice the tensor before the call"
            )

        def build(axes: Axes) -> int:
            kept = (axis for axis, size in zip(axes, shape, strict=True) if size != 1)
            return self.at(tuple(None if size == 1 else next(kept) for size in self.shape))

        return Value(shape, self.dtype, build)


@dataclass(frozen=True)
class NodeEmitter:
    """Applies rows of the op table to operands that PyTorch would promote to `dtype`."""

    builder: Builder
    dtype: torch.dtype
    number_slots: Mapping[float, int]  # the stand-in value of each run-time number

    def __call__(self, op: str, *operands: Operand) -> Term:
        compares, working = OPS[op].compares, compute_dtype(self.dtype)
        nodes = [
            operand.node
            if op == "where" and position == 0 and isinstance(operand, Term)
            else self._widened(operand, rounded=compares)
            for position, operand in enumerate(operands)
        ]
        return Term(self.builder.add(Node(op, torch.bool if compares else working, tuple(nodes))))

    def literal(self, value: float) -> Term:
        return Term(self.builder.constant(value, compute_dtype(self.dtype)))

    def node(self, operand: Operand) -> int:
        if isinstance(operand, Term):
            return operand.node
        if type(operand) is float and operand in self.number_slots:
            return self.builder.add(
                Node("number", torch.float32, source=self.number_slots[operand])
            )
        return self.literal(operand).node

    def _widened(self, operand: Operand, rounded: bool) -> int:
        # As in PyTorch, a number keeps its fp32 bits in 16-bit arithmetic, but not in a comparison.
        node = self.node(operand)
        if rounded:
            node = self.builder.cast(node, self.dtype)
        return self.builder.cast(node, compute_dtype(self.dtype))
