"""`ef.conv2d`, and its weight's gradient with an epilogue."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from epifuse.dispatch.args.conv_stage import Padding, Sizes, as_product, as_weight_gradient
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
    """Compute `epilogue(F.conv2d(x.float(), weight.float(), ...), *args)`, rounded once.

    Results are channels-last if `x` or `weight` is, as in PyTorch. Any other layout costs a copy.

    Args:
        x: Shape (N, C, H, W), in bfloat16, float16 or float32.
        weight: Shape (O, C / groups, R, S), in the same dtype.
        epilogue: As in `ef.matmul`. Its product is (N, O, H, W), and only channels can be
            rearranged.
        *args: As in `ef.matmul`. A per-channel one has shape (O, 1, 1).
        stride: As in `F.conv2d`, like `padding`, `dilation` and `groups`.
        out: As in `ef.matmul`, like the rest.

    Example:
        >>> y = ef.conv2d(x, w, lambda acc, b: (acc + b[:, None, None]).relu(), bias, padding=1)
    """
    a, stage = as_product(x, weight, epilogue, args, stride, padding, dilation, groups, grad)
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
    """Run an epilogue on the fp32 gradient of a convolution's weight, (O, C / groups, R, S).

    Autograd finds that gradient by itself. This is for a backward pass that is written by hand, so
    it has no gradient of its own.

    Args:
        x: The convolution's input, (N, C, H, W).
        grad_output: The gradient of its result, (N, O, H, W), in the same dtype.
        kernel_size: R and S, or one size for both.
        epilogue: As in `ef.conv2d`, like the rest. Only O can be rearranged.

    Example:
        >>> ef.conv2d_weight_grad(x, dy, 3, ef.fusions.linear_combination, 0.5, 1.0, c, groups=32)
    """
    sliding = stride, padding, dilation, groups
    a, stage = as_weight_gradient(x, grad_output, kernel_size, epilogue, args, *sliding)
    return _run(a, stage, out, out_dtype, config)


def _run(a: Tensor, stage: Stage, out: Any, out_dtype: Any, config: Config | None) -> Any:
    if torch.compiler.is_dynamo_compiling():
        from epifuse.compile.dynamo import run_in_dynamo  # importing Dynamo takes seconds

        return run_in_dynamo(a, [stage], out, out_dtype, config)
    return run_stage_eagerly(a, stage, out, out_dtype, config)
