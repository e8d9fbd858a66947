"""`Matrix`, which identifies a matmul's operand whatever views and casts lead to it.

Q, K and V each view their input, and under autocast each casts it. The backward pass transposes it.
"""

from typing import NamedTuple

import torch
from torch.fx import Node

from epifuse.backend.graph.operations import CAST, Kind, operation_of, shape, value
from epifuse.backend.graph.sizes import Shape
from epifuse.formats.numerics.recipes import VALUE_DTYPES


class Matrix(NamedTuple):
    """The elements of `base` in the shape `sizes`, and then perhaps transposed."""

    base: Node
    sizes: Shape
    is_transposed: bool

    @classmethod
    def of(cls, operand: Node) -> "Matrix":
        base, is_transposed = _steps_back(operand)[-1]
        sizes = shape(base)
        while source := _reshaped_or_converted(base):
            base = source
        return cls(base, sizes, is_transposed)

    @property
    def transposed(self) -> "Matrix":
        return self._replace(is_transposed=not self.is_transposed)


def earliest_form(operand: Node, is_transposed: bool) -> Node | None:
    """Return the first node that holds `operand`, or its transpose, ahead of any casts."""
    forms = (node for node, flipped in reversed(_steps_back(operand)) if flipped == is_transposed)
    return next(forms, None)


def _steps_back(operand: Node) -> list[tuple[Node, bool]]:
    """Follow transposes, copies and casts back. Each node comes with whether it is transposed."""
    steps = [(operand, False)]
    while True:
        node, is_transposed = steps[-1]
        operation, source = operation_of(node), _reshaped_or_converted(node)
        if operation and operation.kind is Kind.PERMUTE:
            swaps = operation.arguments["dims"][0] % 2 == 1
            steps.append((operation.operands[0], is_transposed != swaps))
        elif source and shape(source) == shape(node):
            steps.append((source, is_transposed))
        else:
            return steps


def _reshaped_or_converted(node: Node) -> Node | None:
    """Return the operand of `node`, if both have the same elements in the same order."""
    if not (operation := operation_of(node)):
        return None
    if operation.kind is Kind.RESHAPE or operation.target is torch.ops.aten.clone.default:
        return operation.operands[0]
    is_float_cast = operation.target is CAST and value(operation.operands[0]).dtype in VALUE_DTYPES
    return operation.operands[0] if is_float_cast else None
