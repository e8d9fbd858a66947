"""`ef.grouped_matmul`: the grouped GEMM of a mixture-of-experts layer, with an epilogue."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from epifuse.dispatch.args.stage import Grad, Stage
from epifuse.dispatch.eager import run_grouped_eagerly
from epifuse.plan.config import Config


def grouped_matmul(
    a: torch.Tensor | Sequence[torch.Tensor],
    b: torch.Tensor | Sequence[torch.Tensor],
    offsets: torch.Tensor,
    epilogue: Callable[..., Any] | None = None,
    *args: Any,
    gather: torch.Tensor | None = None,
    scatter: torch.Tensor | None = None,
    out_rows: int | None = None,
    out: torch.Tensor | Sequence[torch.Tensor | None] | None = None,
    out_dtype: torch.dtype | Sequence[torch.dtype | None] | None = None,
    grad: Grad | None = None,
    config: Config | None = None,
) -> Any:
    """Multiply each group of rows by its own weight and apply an epilogue, in one launch.

    The host never reads `offsets`, so a CUDA graph may be replayed with new offsets. In every
    result, rows past the last group are zero, and so are rows to which nothing is scattered.

    Args:
        a: The rows of all groups, of shape (rows, K), in any format of `ef.matmul`.
        b: The weights, of shape (G, K, N), for up to 1,024 groups.
        offsets: Each group's end row: G int32 or int64 values on the operands' device. Group g has
            the rows from `offsets[g - 1]` up to `offsets[g]`, and may be empty.
        epilogue: A pure PyTorch function `epilogue(acc, *args)` that returns a tensor or a tuple of
            tensors. `acc` is one fp32 matrix with the rows of all groups. None is the identity.
        *args: The epilogue's other arguments. A per-row tensor is indexed by the rows of `acc`.
            Wrap a tensor in `ef.per_group` if it has an entry for each group.
        gather: Row indices into `a`. Row i of the matmul reads `a[gather[i]]`, or zeros for -1.
        scatter: Row indices into the results. Row i is stored at row `scatter[i]`, or dropped for
            -1. No two rows may have the same destination.
        out_rows: The number of rows in a scattered result. The default is the number in `acc`.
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
        >>> y = ef.grouped_matmul(x, w.mT, offsets, torch.add, ef.per_group(bias), gather=tokens)
    """
    stage = grouped_stage(b, offsets, epilogue, args, gather, scatter, out_rows, grad)
    if torch.compiler.is_dynamo_compiling():
        from epifuse.compile.dynamo import run_in_dynamo  # importing Dynamo takes seconds

        return run_in_dynamo(a, [stage], out, out_dtype, config)
    return run_grouped_eagerly(a, stage, out, out_dtype, config)


def grouped_stage(b: Any, offsets: Any, epilogue: Any, args: tuple[Any, ...], *rest: Any) -> Stage:
    """Build the `Stage` of a grouped call. `rest` is `gather`, `scatter`, `out_rows`, `grad`."""
    if offsets is None:
        raise TypeError("`offsets` is None, and must be a tensor of each group's end row.")
    gather, scatter, out_rows, grad = rest
    return Stage(
        b,
        epilogue,
        *args,
        offsets=offsets,
        gather=gather,
        scatter=scatter,
        out_rows=out_rows,
        grad=grad,
    )
