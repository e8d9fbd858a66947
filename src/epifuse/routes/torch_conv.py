"""Convolutions that PyTorch computes, for the routes that have no GEMM kernel of their own."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from epifuse.ir.graph import ConvParams
from epifuse.ir.passes.conv import result_pixels


def convolved(a: Tensor, b: Tensor, window: ConvParams, by_image: bool) -> Tensor:
    """The contiguous fp32 product. PyTorch has no wider result, so the operands are widened.

    PyTorch picks its kernel by the batch's size, unless it goes `by_image`.
    """
    channels, width = a.shape[-1] // window.groups, b.shape[-1]
    rows = (*window.size, channels) if window.along_k else result_pixels(window, a.shape)
    if not (a.numel() and b.numel()):
        return a.new_zeros(*rows, width, dtype=torch.float32)
    x, padding = _widened(a.permute(0, 3, 1, 2)), window.before
    if window.before != window.after or min(padding) < 0:
        x, padding = _padded(x, window), (0, 0)
    sliding = window.stride, padding, window.dilation, window.groups
    if window.along_k:
        shape = width, channels, *window.size
        gradient = _widened(b.reshape(*result_pixels(window, a.shape), width).permute(0, 3, 1, 2))
        total: Tensor = conv2d_weight(x, shape, gradient, *sliding)
        return total.permute(2, 3, 1, 0).contiguous()
    weight = _widened(b.permute(3, 2, 0, 1))
    weight = weight.flip(2, 3) if window.flipped else weight
    if by_image:
        images = (own.clone(memory_format=torch.contiguous_format) for own in x.split(1))
        total = torch.cat([F.conv2d(own, weight, None, *sliding) for own in images])
    else:
        total = F.conv2d(x, weight, None, *sliding)
    return total.permute(0, 2, 3, 1).contiguous()


def _widened(tensor: Tensor) -> Tensor:
    """With the usual strides. PyTorch's CPU kernels misread some that a size of 1 allows."""
    layout = torch.contiguous_format if tensor.is_cpu else torch.channels_last
    return torch.empty_like(tensor, dtype=torch.float32, memory_format=layout).copy_(tensor)


def _padded(x: Tensor, window: ConvParams) -> Tensor:
    """Negative padding crops, and may crop more than there was before the other side's."""
    sides = (window.before[1], window.after[1], window.before[0], window.after[0])
    return F.pad(F.pad(x, [max(own, 0) for own in sides]), [min(own, 0) for own in sides])
