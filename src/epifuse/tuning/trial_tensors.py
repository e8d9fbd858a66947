"""Tensors with the strides and alignment of a call's own, for tuning trials to read and write."""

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
_LARGEST_QUANT_CODE = 4
_MIN_EXPONENT = -6  # of a normal e4m3
_SMALL_M = 256
_MAX_COPIES = 64  # a timed replay must have enough calls to visit them all


def empty_with_layout(tensor: torch.Tensor) -> torch.Tensor:
    """Return an uninitialized tensor with the layout of `tensor`. Fill it through `memory_of`."""
    size = tensor.element_size()
    offset = tensor.data_ptr() % _ALIGNMENT_BYTES // size
    memory = tensor.new_empty(offset + Layout.of(tensor).span_bytes // size)
    return memory.as_strided(tensor.shape, tensor.stride(), offset)


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a flat view from the tensor's first element to its last.

    Unlike an expanded tensor, this view can be written.
    """
    return tensor.as_strided([Layout.of(tensor).span_bytes // tensor.element_size()], [1])


def _each_part(change: Callable[[torch.Tensor], torch.Tensor], operand: Any) -> Any:
    """Apply `change` to a plain operand, or to each tensor inside a subclass."""
    if isinstance(operand, KBlocked):
        return KBlocked(change(operand.blocks), operand.k, operand.transposed)
    return operand._map_parts(change) if isinstance(operand, QTensor) else change(operand)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    copy = empty_with_layout(tensor)
    memory_of(copy).copy_(memory_of(tensor))
    return copy


def exact_operands(operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return random operands whose matmuls are exact in any order, and near 1 where possible.

    A correct kernel's accumulator then has the library's bits, even in TF32, so an `argmax` or a
    mask agrees too. The caller's own data would not do: it might be all zeros, which hides faults.
    """
    trials: dict[int, torch.Tensor] = {}
    for slot, operand in enumerate(operands):
        if id(operand) in trials:
            continue
        trial = trials[id(operand)] = _each_part(_copy, operand)  # indices must stay valid
        k = operands[slot - slot % 2].shape[-1]
        # A code is about 8 in size, and a sum of K products is sqrt(K) times one of them.
        exponent = -(3 + (k.bit_length() // 2) * (slot % 2))
        quantized_exponent = max(exponent + 2, _MIN_EXPONENT)
        if isinstance(trial, QTensor):
            _fill_quantized(trial, quantized_exponent)
        elif trial.dtype.itemsize == 1:
            scale = 2.0**quantized_exponent if trial.is_floating_point() else 1
            memory = memory_of(trial)
            memory.copy_(
                _random_integers(memory, -_LARGEST_QUANT_CODE, _LARGEST_QUANT_CODE) * scale
            )
        else:
            dense = trial.blocks if isinstance(trial, KBlocked) else trial
            memory_of(dense).random_(-_LARGEST_CODE, _LARGEST_CODE + 1).mul_(2.0**exponent)
            if dense is not trial and k % dense.shape[-1]:
                dense[..., -1, :, k % dense.shape[-1] :] = 0
    return [trials[id(operand)] for operand in operands]


def _writable(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view without the repeats of an expanded tensor, so that it can be written."""
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]


def _random_integers(like: torch.Tensor, low: int, high: int) -> torch.Tensor:
    return torch.randint(low, high + 1, like.shape, dtype=torch.float32, device=like.device)


def _fill_quantized(operand: QTensor, exponent: int) -> None:
    """Fill a `QTensor` with small random codes. Each scale is `2**exponent` or twice that."""
    encoding = recipe_of(operand.format).encoding
    parts = {name: _writable(part) for name, part in operand._raw_parts.present().items()}
    codes, scale = parts["codes"], parts["scale"]
    # The other values of a table such as NF4 have too many bits to sum exactly.
    top = 1 if isinstance(encoding, Table) else _LARGEST_QUANT_CODE
    count = ceil_div(codes.shape[-1] * 8, min(encoding.bits, 8))
    values = _random_integers(codes[..., :1].expand(*codes.shape[:-1], count), -top, top)
    if encoding.bits <= 8:
        values = pack(encoding.encode(values), encoding.bits)[..., : codes.shape[-1]]
    codes.copy_(values)
    powers = _random_integers(scale, exponent, exponent + 1)
    scale.copy_(powers + FP32_BIAS if scale.dtype is torch.uint8 else powers.exp2())
    if "zero" in parts:
        parts["zero"].copy_(_random_integers(parts["zero"], 0, 2))
    if "global_scale" in parts:
        parts["global_scale"].fill_(1)


def rotated_operands(
    operands: Sequence[torch.Tensor], weight_bytes: int, rows_per_b: int, l2_bytes: int
) -> list[list[torch.Tensor]]:
    """Return sets of operands for timed calls to use in rotation.

    In a model, a small-M matmul reads its weights from memory rather than from L2. Such a matmul
    therefore gets enough copies of its weights to overflow L2.
    """
    count = min(ceil_div(2 * l2_bytes, max(weight_bytes, 1)), _MAX_COPIES)
    operand_sets = [list(operands) for _ in range(count if rows_per_b <= _SMALL_M else 1)]
    for operand_set in operand_sets[1:]:
        operand_set[1::2] = [_each_part(_copy, b) for b in operands[1::2]]
    return operand_sets
