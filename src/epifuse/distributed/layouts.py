"""Copies that make a call's plan, and so its exact result, independent of a rank's layouts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from epifuse.formats.subclass import PLAIN_TYPES
from epifuse.plan.problem.layout import TMA_ALIGNMENT_BYTES


def dense_arguments(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return `tensors`, copying any that is not contiguous and aligned for TMA."""
    return [
        tensor
        if tensor.is_contiguous() and tensor.data_ptr() % TMA_ALIGNMENT_BYTES == 0
        else tensor.clone(memory_format=torch.contiguous_format)
        for tensor in tensors
    ]


def dense_batches(operands: Sequence[Tensor]) -> list[Tensor]:
    """Return `operands` with each batched operand dense.

    The operands' strides decide which leading axes the planner merges into rows. An A that appears
    twice is copied once, so that the planner still sees a shared operand.
    """
    if all(operand.dim() == 2 for operand in operands):
        return [*operands]
    distinct = {(id(operand), slot % 2): operand for slot, operand in enumerate(operands)}
    dense = {key: _dense_batch(operand, is_b=bool(key[1])) for key, operand in distinct.items()}
    return [dense[id(operand), slot % 2] for slot, operand in enumerate(operands)]


def _dense_batch(operand: Tensor, is_b: bool) -> Tensor:
    if operand.dim() == 2 or type(operand) not in PLAIN_TYPES:
        return operand
    return operand if is_b and operand.mT.is_contiguous() else operand.contiguous()
