"""`ef.matmul`."""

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
    """Compute `epilogue(a.float() @ b.float(), *args)`, rounded once at the store.

    Args:
        a: Shape (..., M, K), in bfloat16, float16, float32, fp8 or int8, or a QTensor.
        b: Shape (K, N) or (..., K, N), likewise. Two of 16 bits or more have the same dtype.
            Batch axes broadcast. A tuple of b's gives the epilogue one product for each, and a
            tuple of a's pairs with them. A b may be the transpose of a weight from `ef.block_k`
            or `ef.sparsify`.
        epilogue: A pure PyTorch function of the fp32 product and `args`, which returns a tensor
            or a tuple of them. It may reduce anything, and rearrange columns.
        *args: Tensors, which are widened to fp32 and broadcast as in PyTorch, and any other values.
        out: Where to write each result. It may be one of the epilogue's tensors, but no tensor
            of the call may require grad.
        out_dtype: The dtype of each result, or one for all the floating ones. The default is
            that of an explicit cast at the epilogue's end, fp32 for reductions, or else `a`'s.
            Integer and bool results keep their own.
        grad: Options for the backward pass, which is derived from the epilogue.
        config: Overrides for the planner.

    Returns:
        A tensor, or a tuple of them if the epilogue returns one.

    Raises:
        UnsupportedEpilogue: If the epilogue cannot be fused. This is the same on every device.

    Example:
        >>> y = ef.matmul(x, weight.T, lambda acc, bias: F.gelu(acc + bias), bias)
    """
    if torch.compiler.is_dynamo_compiling():
        from epifuse.compile.dynamo import run_in_dynamo  # importing Dynamo takes seconds

        return run_in_dynamo(a, [Stage(b, epilogue, *args, grad=grad)], out, out_dtype, config)
    return run_eagerly(a, b, epilogue, args, out, out_dtype, grad, config)
