"""Copies that make a call's plan, and so its bits, independent of how a rank's tensors lie."""

from collections.abc import Sequence

import torch
from torch import Tensor

from epifuse.dispatch.args.checks import PLAIN_TYPES
from epifuse.plan.problem.layout import TMA_ALIGNMENT_BYTES


def dense_arguments(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [
        own
        if own.is_contiguous() and own.data_ptr() % TMA_ALIGNMENT_BYTES == 0
        else own.clone(memory_format=torch.contiguous_format)
        for own in tensors
    ]


def dense_batches(operands: Sequence[Tensor]) -> list[Tensor]:
    """Their strides decide which leading axes become rows. An A that stands twice still does."""
    if all(own.dim() == 2 for own in operands):
        return [*operands]
    distinct = {(id(own), slot % 2): own for slot, own in enumerate(operands)}
    dense = {key: _dense_batch(own, is_b=bool(key[1])) for key, own in distinct.items()}
    return [dense[id(own), slot % 2] for slot, own in enumerate(operands)]


def _dense_batch(operand: Tensor, is_b: bool) -> Tensor:
    if operand.dim() == 2 or type(operand) not in PLAIN_TYPES:
        return operand
    return operand if is_b and operand.mT.is_contiguous() else operand.contiguous()
