"""Tensors with the strides and alignment of a call's own, for trials to read and write."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from epifuse.formats.k_blocked import KBlocked
from epifuse.formats.numerics.encodings import FP32_BIAS, Table
from epifuse.formats.numerics.packing import pack
from epifuse.formats.numerics.recipes import recipe_of
from epifuse.formats.qtensor import QTensor
from epifuse.plan.problem.layout import Layout, ceil_div

_ALIGNMENT_BYTES = 256
_LARGEST_CODE = 15
# fp8 tensor cores keep about 14 bits of a sum of 128 products, and every format holds 0 to 4.
_LARGEST_NARROW_CODE = 4
_LEAST_EXPONENT = -6  # of a normal e4m3
_SMALL_M = 256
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


def _each_part(change: Callable[[torch.Tensor], torch.Tensor], operand: Any) -> Any:
    if isinstance(operand, KBlocked):
        return KBlocked(change(operand.blocks), operand.k, operand.transposed)
    return operand._mapped(change) if isinstance(operand, QTensor) else change(operand)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    own = twin(tensor)
    memory_of(own).copy_(memory_of(tensor))
    return own


def exact_operands(operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Random operands whose products sum exactly in any order, and are near 1 if they can be.

    So a sound kernel's accumulator has the library's bits, even in TF32, and an `argmax` or a mask
    agrees too. The caller's data might also be all zeros, which would hide any fault.
    """
    made: dict[int, torch.Tensor] = {}
    for slot, operand in enumerate(operands):
        if id(operand) in made:
            continue
        own = made[id(operand)] = _each_part(_copy, operand)  # indices must stay valid
        k = operands[slot - slot % 2].shape[-1]
        # A code is about 8 in size, and a sum of K products is sqrt(K) times one of them.
        exponent = -(3 + (k.bit_length() // 2) * (slot % 2))
        narrow_exponent = max(exponent + 2, _LEAST_EXPONENT)
        if isinstance(own, QTensor):
            _fill_quantized(own, narrow_exponent)
        elif own.dtype.itemsize == 1:
            scale = 2.0**narrow_exponent if own.is_floating_point() else 1
            memory = memory_of(own)
            memory.copy_(_drawn(memory, -_LARGEST_NARROW_CODE, _LARGEST_NARROW_CODE) * scale)
        else:
            held = own.blocks if isinstance(own, KBlocked) else own
            memory_of(held).random_(-_LARGEST_CODE, _LARGEST_CODE + 1).mul_(2.0**exponent)
            if held is not own and k % held.shape[-1]:
                held[..., -1, :, k % held.shape[-1] :] = 0
    return [made[id(operand)] for operand in operands]


def _writable(tensor: torch.Tensor) -> torch.Tensor:
    """Without the repeats of an expanded tensor."""
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]


def _drawn(like: torch.Tensor, low: int, high: int) -> torch.Tensor:
    return torch.randint(low, high + 1, like.shape, dtype=torch.float32, device=like.device)


def _fill_quantized(operand: QTensor, exponent: int) -> None:
    """Each scale is that power of two or the next."""
    encoding = recipe_of(operand.format).encoding
    parts = {name: _writable(own) for name, own in operand._held.present().items()}
    codes, scale = parts["codes"], parts["scale"]
    top = 1 if isinstance(encoding, Table) else _LARGEST_NARROW_CODE  # its other values are long
    count = ceil_div(codes.shape[-1] * 8, min(encoding.bits, 8))
    values = _drawn(codes[..., :1].expand(*codes.shape[:-1], count), -top, top)
    if encoding.bits <= 8:
        values = pack(encoding.encode(values), encoding.bits)[..., : codes.shape[-1]]
    codes.copy_(values)
    powers = _drawn(scale, exponent, exponent + 1)
    scale.copy_(powers + FP32_BIAS if scale.dtype is torch.uint8 else powers.exp2())
    if "zero" in parts:
        parts["zero"].copy_(_drawn(parts["zero"], 0, 2))
    if "global_scale" in parts:
        parts["global_scale"].fill_(1)


def rotated_operands(
    operands: Sequence[torch.Tensor], weight_bytes: int, rows_per_b: int, l2_bytes: int
) -> list[list[torch.Tensor]]:
    """Operands to take in turn. A model reads a few-rows product's weights from memory, not L2."""
    count = min(ceil_div(2 * l2_bytes, max(weight_bytes, 1)), _MAX_COPIES)
    turns = [list(operands) for _ in range(count if rows_per_b <= _SMALL_M else 1)]
    for turn in turns[1:]:
        turn[1::2] = [_each_part(_copy, b) for b in operands[1::2]]
    return turns
