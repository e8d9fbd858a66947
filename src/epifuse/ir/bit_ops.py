"""PyTorch implementations of the ops in the op table that have no ATen operator."""

import torch
from torch import Tensor

from epifuse.torch_compat import assert_async

_WORD = 0xFFFFFFFF


def ordered_float(order: Tensor) -> Tensor:
    """Return the float that `float_order` mapped to the int32 `order`."""
    return (order ^ (order >> 31 & 0x7FFFFFFF)).view(torch.float32)


def float_order(x: Tensor) -> Tensor:
    """Map fp32 to an int32 that sorts the same way, with NaN largest and both zeros equal."""
    bits = (x + 0.0).view(torch.int32)
    return ordered_float(bits).view(torch.int32).masked_fill(x.isnan(), 0x7FFFFFFF)


def key(order: Tensor, position: Tensor) -> Tensor:
    """Pack a value's `order` and its `position` into an int64 sort key, for top-k and argmax.

    The position is inverted, so that among equal values the first has the largest key.
    """
    return order.long() << 32 | (~position.long() & _WORD)


def in_range_unchecked(index: Tensor, size: Tensor) -> Tensor:
    """Return `index` as int32 where it lies in [0, size), and -1 elsewhere."""
    return torch.where((index >= 0) & (index < size), index, -1).int()


def in_range(index: Tensor, size: Tensor) -> Tensor:
    """Return `index` as int32, and check that it lies in [0, size).

    On a CPU a bad index raises IndexError. On a GPU that would need a synchronization, so the check
    is a device-side assertion.
    """
    position = in_range_unchecked(index, size)
    inside = position >= 0
    if index.is_cpu and not inside.all():
        raise IndexError(
            f"The epilogue has index {index.expand_as(inside)[~inside][0].item()} for a dimension "
            f"of size {size.item()}. Clamp the index first."
        )
    assert_async(inside.all(), "epifuse: an index in the epilogue is out of range")
    return position


def philox(counter: Tensor, seed: Tensor) -> Tensor:
    """Return a uniform multiple of 2^-24 in [0, 1), by Philox2x32-10 (Salmon et al., 2011)."""
    low, high = counter & _WORD, counter >> 32 & _WORD
    for step in range(10):
        product = low * 0xD256D193
        low, high = (product >> 32 ^ high ^ (seed + step * 0x9E3779B9)) & _WORD, product & _WORD
    return (low >> 8).float() * 2**-24
