"""`ef.grouped_matmul`."""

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
    """`ef.matmul` for groups of rows that each have their own weight, in one launch.

    The host never reads `offsets`, so a CUDA graph may be replayed with new ones. Rows that are
    past the last group, or that no row is scattered to, are zero in every result.

    Args:
        a: Shape (rows, K), in any format of `ef.matmul`.
        b: Shape (G, K, N), with up to 1,024 groups.
        offsets: Each group's end row, as G int32 or int64 on the operands' device. Group g has
            the rows from `offsets[g - 1]` to `offsets[g]`, which may be none.
        epilogue: As in `ef.matmul`. Its product is one matrix, with the rows of all the groups.
        *args: A per-row one follows the product's rows. `ef.per_group` marks one for each group.
        gather: Row i of the product reads `a[gather[i]]`, or zeros for -1.
        scatter: Row i of each result goes to row `scatter[i]`, or nowhere for -1. No two may go to
            the same row.
        out_rows: How many rows a scattered result has. The default is the product's.
        out: As in `ef.matmul`, like the rest.

    Example:
        >>> y = ef.grouped_matmul(x, w.mT, offsets, torch.add, ef.per_group(bias), gather=tokens)
    """
    stage = grouped_stage(b, offsets, epilogue, args, gather, scatter, out_rows, grad)
    if torch.compiler.is_dynamo_compiling():
        from epifuse.compile.dynamo import run_in_dynamo  # importing Dynamo takes seconds

        return run_in_dynamo(a, [stage], out, out_dtype, config)
    return run_grouped_eagerly(a, stage, out, out_dtype, config)


def grouped_stage(b: Any, offsets: Any, epilogue: Any, args: tuple[Any, ...], *rest: Any) -> Stage:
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
