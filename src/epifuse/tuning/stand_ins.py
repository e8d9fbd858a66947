"""Tensors with the strides and alignment of a call's own, for trials to read and write."""

from collections.abc import Sequence

import torch

from epifuse.plan.layout import Layout, ceil_div

_ALIGNMENT_BYTES = 256
_LARGEST_CODE = 15
_FEW_ROWS = 256
_MAX_COPIES = 64  # a timed replay must have enough calls to visit them all


def twin(tensor: torch.Tensor) -> torch.Tensor:
    """Laid out like `tensor`, in memory of its own, which `memory_of` fills."""
    size = tensor.element_size()
    offset = tensor.data_ptr() % _ALIGNMENT_BYTES // size
    memory = tensor.new_empty(offset + Layout.of(tensor).span_bytes // size)
    return memory.as_strided(tensor.shape, tensor.stride(), offset)


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """All from its first element to its last. Unlike an expanded tensor, this can be written."""
    return tensor.as_strided([Layout.of(tensor).span_bytes // tensor.element_size()], [1])


def exact_operands(operands: Sequence[torch.Tensor], blocked: Sequence[int]) -> list[torch.Tensor]:
    """Random operands whose products are near 1 in size, and sum exactly in any order.

    So a sound kernel's accumulator has the library's bits, even in TF32, and an `argmax` or a mask
    agrees too. The caller's data might also be all zeros, which would hide any fault.
    """
    made: dict[int, torch.Tensor] = {}
    for slot, operand in enumerate(operands):
        if id(operand) in made:
            continue
        own = made[id(operand)] = twin(operand)
        k = operands[slot - slot % 2].shape[-1]
        # A code is about 8 in size, and a sum of K products is sqrt(K) times one of them.
        scale = 2.0 ** -(3 + (k.bit_length() // 2) * (slot % 2))
        memory_of(own).random_(-_LARGEST_CODE, _LARGEST_CODE + 1).mul_(scale)
        if slot in blocked and k % own.shape[-1]:
            own[..., -1, :, k % own.shape[-1] :] = 0
    return [made[id(operand)] for operand in operands]


def rotated_operands(
    operands: Sequence[torch.Tensor], rows_per_b: int, l2_bytes: int
) -> list[list[torch.Tensor]]:
    """Operands to take in turn. A model reads a few-rows product's weights from memory, not L2."""
    weight_bytes = sum(Layout.of(b).span_bytes for b in operands[1::2])
    count = min(ceil_div(2 * l2_bytes, max(weight_bytes, 1)), _MAX_COPIES)
    turns = [list(operands) for _ in range(count if rows_per_b <= _FEW_ROWS else 1)]
    for turn in turns[1:]:
        for slot in range(1, len(operands), 2):
            turn[slot] = twin(operands[slot])
            memory_of(turn[slot]).copy_(memory_of(operands[slot]))
    return turns
