"""The meaning of the op table's rows that PyTorch has no operator for."""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def ordered_float(order: Tensor) -> Tensor:
    return (order ^ (order >> 31 & 0x7FFFFFFF)).view(torch.float32)


def float_order(x: Tensor) -> Tensor:
    """An int32 that sorts as the float does, with NaN on top and both zeros equal."""
    bits = (x + 0.0).view(torch.int32)
    return ordered_float(bits).view(torch.int32).masked_fill(x.isnan(), 0x7FFFFFFF)


def key(order: Tensor, position: Tensor) -> Tensor:
    return order.long() << 32 | (~position.long() & _WORD)


def in_range_unchecked(index: Tensor, size: Tensor) -> Tensor:
    """The index, or -1."""
    return torch.where((index >= 0) & (index < size), index, -1).int()


def in_range(index: Tensor, size: Tensor) -> Tensor:
    """The index, with an assertion. Only a CPU can raise instead without waiting for its device."""
    position = in_range_unchecked(index, size)
    inside = position >= 0
    if index.is_cpu and not inside.all():
        raise IndexError(
            f"The epilogue has index {index.expand_as(inside)[~inside][0].item()} for a dimension "
            f"of size {size.item()}. Clamp the index first."
        )
    torch._assert_async(inside.all(), "epifuse: an index in the epilogue is out of range")
    return position


def philox(counter: Tensor, seed: Tensor) -> Tensor:
    """Philox2x32-10 (Salmon et al., 2011), as a multiple of 2^-24 below 1."""
    low, high = counter & _WORD, counter >> 32 & _WORD
    for lap in range(10):
        product = low * 0xD256D193
        low, high = (product >> 32 ^ high ^ (seed + lap * 0x9E3779B9)) & _WORD, product & _WORD
    return (low >> 8).float() * 2**-24
