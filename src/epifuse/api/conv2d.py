"""`ef.conv2d` and `ef.conv2d_weight_grad`: convolutions run as implicit GEMMs with an epilogue."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from epifuse.dispatch.args.conv_stage import Padding, Sizes, as_matmul, as_weight_gradient
from epifuse.dispatch.args.stage import Grad, Stage
from epifuse.dispatch.eager import run_stage_eagerly
from epifuse.plan.config import Config


def conv2d(
    x: Tensor,
    weight: Tensor,
    epilogue: Callable[..., Any] | None = None,
    *args: Any,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    out: Tensor | Sequence[Tensor | None] | None = None,
    out_dtype: torch.dtype | Sequence[torch.dtype | None] | None = None,
    grad: Grad | None = None,
    config: Config | None = None,
) -> Any:
    """Compute a 2D convolution and an epilogue on its result, as one implicit GEMM.

    The result is `epilogue(F.conv2d(x.float(), weight.float(), ...), *args)`, rounded once when it
    is stored. As in PyTorch, results are channels-last if `x` or `weight` is. Any other memory
    layout costs a copy.

    Args:
        x: The input, of shape (N, C, H, W), in bfloat16, float16 or float32.
        weight: The filters, of shape (O, C / groups, R, S), in the same dtype as `x`.
        epilogue: A pure PyTorch function `epilogue(acc, *args)` that returns a tensor or a tuple of
            tensors. `acc` is the convolution's fp32 output, of shape (N, O, H, W). Only its channel
            axis may be rearranged. None is the identity.
        *args: The epilogue's other arguments. Tensors broadcast as in PyTorch, so a per-channel
            tensor has shape (O, 1, 1).
        stride: The step between filter positions, as in `F.conv2d`.
        padding: The zeros added around the input, as in `F.conv2d`.
        dilation: The spacing between filter elements, as in `F.conv2d`.
        groups: The number of independent groups of channels, as in `F.conv2d`.
        out: A tensor to write the result to, or a tensor or None for each result. With `out`, no
            tensor of the call may require grad.
        out_dtype: The dtype of each result, or one dtype for all floating-point results. The
            defaults are those of `ef.matmul`.
        grad: An `ef.Grad` with options for the backward pass.
        config: An `ef.Config` that overrides the planner's choices.

    Returns:
        A tensor, or a tuple of tensors if the epilogue returns a tuple.

    Raises:
        UnsupportedEpilogue: If the epilogue cannot be fused.

    Examples:
        >>> y = ef.conv2d(x, w, lambda acc, b: (acc + b[:, None, None]).relu(), bias, padding=1)
    """
    a, stage = as_matmul(x, weight, epilogue, args, stride, padding, dilation, groups, grad)
    return _run(a, stage, out, out_dtype, config)


def conv2d_weight_grad(
    x: Tensor,
    grad_output: Tensor,
    kernel_size: Sizes,
    epilogue: Callable[..., Any] | None = None,
    *args: Any,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    out: Tensor | Sequence[Tensor | None] | None = None,
    out_dtype: torch.dtype | Sequence[torch.dtype | None] | None = None,
    config: Config | None = None,
) -> Any:
    """Compute the gradient of a convolution's weight (wgrad), and run an epilogue on it.

    Autograd differentiates `ef.conv2d` without this function, which is for backward passes written
    by hand. The function is therefore not differentiable itself.

    Args:
        x: The convolution's input, of shape (N, C, H, W).
        grad_output: The gradient of the convolution's output, of shape (N, O, H, W), in the same
            dtype as `x`.
        kernel_size: The filter's height and width (R, S), or one size for both.
        epilogue: A pure PyTorch function `epilogue(acc, *args)` that returns a tensor or a tuple of
            tensors. `acc` is the weight's fp32 gradient, of shape (O, C / groups, R, S). Only its O
            axis may be rearranged. None is the identity.
        *args: The epilogue's other arguments. Tensors broadcast as in PyTorch.
        stride: The forward convolution's stride.
        padding: The forward convolution's padding.
        dilation: The forward convolution's dilation.
        groups: The forward convolution's number of groups.
        out: A tensor to write the result to, or a tensor or None for each result.
        out_dtype: The dtype of each result, or one dtype for all floating-point results. The
            defaults are those of `ef.matmul`.
        config: An `ef.Config` that overrides the planner's choices.

    Returns:
        A tensor, or a tuple of tensors if the epilogue returns a tuple.

    Examples:
        >>> ef.conv2d_weight_grad(x, dy, 3, ef.fusions.linear_combination, 0.5, 1.0, c, groups=32)
    """
    geometry = stride, padding, dilation, groups
    a, stage = as_weight_gradient(x, grad_output, kernel_size, epilogue, args, *geometry)
    return _run(a, stage, out, out_dtype, config)


def _run(a: Tensor, stage: Stage, out: Any, out_dtype: Any, config: Config | None) -> Any:
    if torch.compiler.is_dynamo_compiling():
        from epifuse.compile.dynamo import run_in_dynamo  # importing Dynamo takes seconds

        return run_in_dynamo(a, [stage], out, out_dtype, config)
    return run_stage_eagerly(a, stage, out, out_dtype, config)
