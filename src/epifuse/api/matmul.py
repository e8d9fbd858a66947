"""`ef.matmul`: one matmul with a fused epilogue."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from epifuse.dispatch.args.stage import Grad, Stage
from epifuse.dispatch.eager import run_eagerly
from epifuse.plan.config import Config


def matmul(
    a: torch.Tensor | Sequence[torch.Tensor],
    b: torch.Tensor | Sequence[torch.Tensor],
    epilogue: Callable[..., Any] | None = None,
    *args: Any,
    out: torch.Tensor | Sequence[torch.Tensor | None] | None = None,
    out_dtype: torch.dtype | Sequence[torch.dtype | None] | None = None,
    grad: Grad | None = None,
    config: Config | None = None,
) -> Any:
    """Multiply two matrices, and apply an epilogue to the result inside the GEMM kernel.

    The result is `epilogue(a.float() @ b.float(), *args)`, rounded once when it is stored. The
    backward pass is derived from the epilogue.

    Args:
        a: The left operand, of shape (..., M, K), in bfloat16, float16, float32, fp8 or int8, or an
            `ef.QTensor`.
        b: The right operand, of shape (K, N) or (..., K, N), in any of the same formats, or the
            transpose of a weight from `ef.block_k` or `ef.sparsify`. If both operands have 16 bits
            or more, their dtypes must match. Batch axes broadcast. If `b` is a tuple, the epilogue
            gets one accumulator for each entry, and `a` may be a tuple that pairs with it.
        epilogue: A pure PyTorch function `epilogue(acc, *args)` that returns a tensor or a tuple of
            tensors. `acc` is the matmul's fp32 accumulator, of shape (..., M, N). The function may
            reduce along any axis, and rearrange columns. None is the identity.
        *args: The epilogue's other arguments, which may be any values. Floating-point tensors are
            widened to fp32, and tensors broadcast as in PyTorch.
        out: A tensor to write the result to, or a tensor or None for each result. An `out` tensor
            may also be one of `args`. With `out`, no tensor of the call may require grad.
        out_dtype: The dtype of each result, or one dtype for all floating-point results. By
            default, a result that ends in an explicit cast has that dtype, a reduction is fp32, and
            any other result has `a`'s dtype. Integer and bool results keep their dtypes.
        grad: An `ef.Grad` with options for the backward pass.
        config: An `ef.Config` that overrides the planner's choices.

    Returns:
        A tensor, or a tuple of tensors if the epilogue returns a tuple.

    Raises:
        UnsupportedEpilogue: If the epilogue cannot be fused. Every device, the CPU included,
            accepts the same epilogues.

    Examples:
        >>> y = ef.matmul(x, weight.T, lambda acc, bias: F.gelu(acc + bias), bias)
    """
    if torch.compiler.is_dynamo_compiling():
        from epifuse.compile.dynamo import run_in_dynamo  # importing Dynamo takes seconds

        return run_in_dynamo(a, [Stage(b, epilogue, *args, grad=grad)], out, out_dtype, config)
    return run_eagerly(a, b, epilogue, args, out, out_dtype, grad, config)
