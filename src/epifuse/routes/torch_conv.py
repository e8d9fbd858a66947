"""Convolutions that PyTorch computes, for the routes that have no GEMM kernel of their own."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from epifuse.ir.graph import ConvParams
from epifuse.ir.passes.conv import result_pixels


def convolved(a: Tensor, b: Tensor, conv_params: ConvParams, by_image: bool) -> Tensor:
    """Return a convolution, or its weight gradient, as a contiguous fp32 accumulator.

    PyTorch's result has its operands' dtype, so they are converted to fp32 first. PyTorch also
    picks its kernel by the batch size, which `by_image` prevents by convolving one image at a time.
    """
    channels, width = a.shape[-1] // conv_params.groups, b.shape[-1]
    rows = (
        (*conv_params.size, channels)
        if conv_params.along_k
        else result_pixels(conv_params, a.shape)
    )
    if not (a.numel() and b.numel()):
        return a.new_zeros(*rows, width, dtype=torch.float32)
    x, padding = _as_fp32(a.permute(0, 3, 1, 2)), conv_params.before
    if conv_params.before != conv_params.after or min(padding) < 0:
        x, padding = _padded(x, conv_params), (0, 0)
    options = conv_params.stride, padding, conv_params.dilation, conv_params.groups
    if conv_params.along_k:
        shape = width, channels, *conv_params.size
        gradient = _as_fp32(
            b.reshape(*result_pixels(conv_params, a.shape), width).permute(0, 3, 1, 2)
        )
        total: Tensor = conv2d_weight(x, shape, gradient, *options)
        return total.permute(2, 3, 1, 0).contiguous()
    weight = _as_fp32(b.permute(3, 2, 0, 1))
    weight = weight.flip(2, 3) if conv_params.flipped else weight
    if by_image:
        images = (image.clone(memory_format=torch.contiguous_format) for image in x.split(1))
        total = torch.cat([F.conv2d(image, weight, None, *options) for image in images])
    else:
        total = F.conv2d(x, weight, None, *options)
    return total.permute(0, 2, 3, 1).contiguous()


def _as_fp32(tensor: Tensor) -> Tensor:
    """Return an fp32 copy with standard strides.

    An axis of size 1 may have any stride, and PyTorch's CPU kernels misread some such strides.
    """
    layout = torch.contiguous_format if tensor.is_cpu else torch.channels_last
    return torch.empty_like(tensor, dtype=torch.float32, memory_format=layout).copy_(tensor)


def _padded(x: Tensor, conv_params: ConvParams) -> Tensor:
    """Pad `x`, and then crop it wherever the padding is negative.

    The order matters, because a crop may reach into the other side's padding.
    """
    sides = (
        conv_params.before[1],
        conv_params.after[1],
        conv_params.before[0],
        conv_params.after[0],
    )
    return F.pad(
        F.pad(x, [max(amount, 0) for amount in sides]), [min(amount, 0) for amount in sides]
    )
